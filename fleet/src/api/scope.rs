//! What most routes start with: they wait until the replica, this host's copy of the fleet's keys, is
//! up to date, and check the registry and the host that the request names.

use std::collections::BTreeSet;

use arcstr::ArcStr;
use presenced_api::FLEET;
use presenced_fleet_core::{Refusal, Replica, Request, Row};
use presenced_server::Error;
use serde::Deserialize;

use super::refusals::error_for;
use crate::fleet::Fleet;

/// The `host` parameter, which narrows a request to one host.
#[derive(Deserialize)]
pub struct OnHost {
    host: Option<String>,
}

impl OnHost {
    pub fn name(&self) -> Option<&str> {
        self.host.as_deref().filter(|name| !name.is_empty())
    }

    pub fn admits(&self, row: &Row) -> bool {
        self.name().is_none_or(|name| *name == *row.host)
    }
}

/// Returns the names of all hosts' registries, sorted.
pub fn registries(replica: &Replica) -> Vec<ArcStr> {
    let mut names = BTreeSet::from([ArcStr::from(FLEET)]);
    for host in replica.hosts.values() {
        names.extend(host.value.registries.iter().cloned());
    }
    names.into_iter().collect()
}

/// Fails if the fleet has no such host, and its recent events name none.
pub fn check_host(replica: &Replica, host: Option<&str>) -> Result<(), Error> {
    let Some(host) = host else { return Ok(()) };
    let mut events = replica.history.after(0);
    if replica.hosts.contains_key(host)
        || events.any(|(event, _)| event.host.as_deref() == Some(host))
    {
        return Ok(());
    }
    Err(error_for(Refusal::UnknownHost(host.into())))
}

pub async fn catch_up_and_check_names(
    fleet: &Fleet,
    registry: Option<&str>,
    host: Option<&str>,
) -> Result<(), Error> {
    fleet.ask(Request::CatchUp).await.map_err(error_for)?;
    let engine = fleet.engine();
    let replica = engine.replica();
    check_host(replica, host)?;
    let Some(name) = registry else { return Ok(()) };
    let mut known = replica.hosts.values().flat_map(|host| &host.value.registries);
    if name == FLEET || known.any(|known| **known == *name) {
        return Ok(());
    }
    Err(Error::unknown_registry(name, &registries(replica)))
}
