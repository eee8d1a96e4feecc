//! The fleet's `/v1/status` and `/v1/progress`. They answer whatever state etcd is in, since that is
//! when an operator needs them. A host is *lost*, or unreachable, once its etcd lease has expired.

use std::collections::BTreeMap;

use arcstr::ArcStr;
use axum::{
    extract::{Query, State},
    http::StatusCode,
};
use presenced_api::{Counts, Time};
use presenced_fleet_core::{Health, Replica, Request};
use presenced_server::{Caller, Error, Reply, json};
use serde::Serialize;
use serde_json::json;

use super::{
    refusals::error_for,
    scope::{OnHost, check_host, registries},
};
use crate::fleet::{Fleet, WithFleet};

#[derive(Serialize)]
pub struct HostStatus {
    pub reachable: bool,
    lost: Option<Time>,
    #[serde(flatten)]
    counts: Counts,
}

type ByName<T> = BTreeMap<ArcStr, T>;

/// Brings the engine up to date as far as etcd allows, and returns its health.
pub async fn check_health(fleet: &Fleet, on: &OnHost) -> Result<Health, Error> {
    fleet.ask(Request::CheckHealth).await.map_err(error_for)?;
    let engine = fleet.engine_now();
    let health = engine.health();
    // A replica that is out of date cannot show that there is no such host.
    if health.etcd_problem.is_none() {
        check_host(engine.replica(), on.name())?;
    }
    Ok(health)
}

/// Returns the hosts that the request is about, with no sessions counted yet.
pub fn hosts(replica: &Replica, health: &Health, on: &OnHost) -> ByName<HostStatus> {
    let mut hosts = ByName::new();
    for (name, host) in &replica.hosts {
        if on.name().is_none_or(|only| *only == **name) {
            let lost = host.value.lost;
            // A full etcd cannot mark a host as lost.
            let is_unmarked = health.is_etcd_full && !replica.leases.contains(name);
            let reachable = lost.is_none() && !is_unmarked;
            hosts.insert(name.clone(), HostStatus { reachable, lost, counts: Counts::default() });
        }
    }
    hosts
}

pub async fn status(State(fleet): WithFleet, caller: Caller, Query(on): Query<OnHost>) -> Reply {
    let health = check_health(&fleet, &on).await?;
    let engine = fleet.engine();
    let replica = engine.replica();
    let mut hosts = hosts(replica, &health, &on);
    let mut registries: ByName<_> =
        registries(replica).into_iter().map(|name| (name, Counts::default())).collect();
    for row in replica.table.rows(caller.scope) {
        let Some(host) = hosts.get_mut(&row.host) else { continue };
        let view = replica.view(row);
        host.counts.add(&view);
        registries.entry(view.registry.clone()).or_default().add(&view);
    }
    let status = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "pid": std::process::id(),
        "started": fleet.started,
        "seq": replica.history.seq,
        "host": fleet.host,
        "etcd": health.member,
        "etcd_version": health.etcd_version,
        "etcd_revision": health.etcd_revision,
        "etcd_reachable": health.etcd_problem.is_none(),
        "etcd_full": health.is_etcd_full,
        "obstacle": health.etcd_problem.or(health.obstacle),
        "warnings": health.went_back.into_iter().chain(health.warnings).collect::<Vec<_>>(),
        "hosts": hosts,
        "registries": registries,
    });
    Ok(json(StatusCode::OK, &status))
}

/// Says whether this host has joined the fleet. `advancing` is about the first scan of a monitor,
/// so here it is always false.
pub async fn progress(State(fleet): WithFleet) -> Reply {
    let ready = fleet.engine_now().is_ready();
    Ok(json(StatusCode::OK, &json!({ "ready": ready, "advancing": false })))
}
