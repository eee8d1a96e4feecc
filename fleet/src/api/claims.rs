//! The routes that take and release a *fleet claim*: a name that only one process on all the hosts
//! can hold. They check the request, and the engine decides it.

use axum::{
    body::Body,
    extract::{Path, Query, State},
    http::StatusCode,
    response::IntoResponse,
};
use presenced_api::{
    FLEET, Granted, LastHolder, View,
    request::{Proxy, ReleaseQuery},
};
use presenced_fleet_core::{Grant, Request};
use presenced_server::{
    Caller, Error, Reply, json,
    request::{Name, read_claim_body},
};

use super::{refusals::error_for, session::FleetSession};
use crate::fleet::{Fleet, WithFleet};

/// The longest id. The holder's monitor has a claim for it too, whose id adds a prefix and must stay
/// within the monitor's limit.
const ID_LIMIT: usize = 200;

/// Returns the uid that the claim is for.
fn claimant(caller: Caller, registry: &str) -> Result<u32, Error> {
    if registry != FLEET {
        return Err(Error::not_allowed("the fleet's claims are in the registry `fleet`"));
    }
    Ok(caller.acting()?.scope.unwrap_or(caller.peer.uid))
}

/// Takes a claim and answers 201, or renews one that the same process holds and answers 200.
pub async fn take(
    State(fleet): WithFleet,
    caller: Caller,
    Path((registry, id)): Name,
    body: Body,
) -> Reply {
    let uid = claimant(caller, &registry)?;
    let mut body = read_claim_body(body).await?;
    if id.len() > ID_LIMIT {
        return Err(Error::bad_request("a fleet claim's id is at most 200 bytes"));
    }
    body.endpoint = body.endpoint.filter(|path| !path.is_empty());
    if body.endpoint.is_some() || body.proxy.is_some() {
        return Err(Error::bad_request(
            "a fleet claim has no `endpoint` and no `proxy`: put an address in `meta`",
        ));
    }
    if body.tree.take() == Some(true) {
        return Err(Error::bad_request("a fleet claim has no `tree`: trees are for one host"));
    }
    if body.slots.is_some() || body.path.is_some() {
        let message = "a fleet claim has no `slots` and no `path`: those are for one host";
        return Err(Error::bad_request(message));
    }
    let Some(pid) = caller.peer.pid else {
        return Err(Error::forbidden("the caller is outside the pid namespace of presenced-fleet"));
    };
    // This program takes the claim on the monitor, and `proxy` says whose process to watch.
    body.proxy = Some(Proxy { uid, pid });
    let answer =
        fleet.ask(Request::Claim { uid, id, body: body.into() }).await.map_err(error_for)?;
    let Grant { claim, is_new, held_for } = *answer.expect("a claim is answered with its grant");
    let status = if is_new { StatusCode::CREATED } else { StatusCode::OK };
    let held_for_ms = Some(held_for.as_millis());
    let session = &caller.shown(&claim.session);
    let session = FleetSession { host: &claim.host, session, held_for_ms };
    Ok(json(status, &Granted { session, last_holder: last_holder(&fleet, &claim.session) }))
}

fn last_holder(fleet: &Fleet, claim: &View) -> Option<LastHolder> {
    let generation = claim.predecessor?.get();
    let engine = fleet.engine();
    let rows = engine.replica().table.named(FLEET, &claim.id, Some(claim.uid));
    let last = rows.iter().find(|row| row.session.generation == generation && row.has_ended())?;
    Some(LastHolder::of(&last.session))
}

/// Releases a claim that this host holds, if it still has this generation.
pub async fn release(
    State(fleet): WithFleet,
    caller: Caller,
    Path((registry, id)): Name,
    Query(query): Query<ReleaseQuery>,
) -> Reply {
    let ReleaseQuery { generation: Some(generation), pid: None, ticket: None, any: false } = query
    else {
        return Err(Error::bad_request("a fleet claim is released by its `generation` alone"));
    };
    let uid = claimant(caller, &registry)?;
    fleet.ask(Request::Release { uid, id, generation }).await.map_err(error_for)?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
