//! The routes that take and release a claim: `PUT` and `DELETE` on `/v1/sessions/local/{id}`.
//!
//! A *claim* is a name that one of a user's processes holds until it exits, like a lock that needs
//! no file. Claims are the sessions of the built-in registry `local`. This file only validates the
//! request. The user's worker thread decides whether it is granted.

use std::time::Duration;

use axum::{
    body::Body,
    extract::{Path, Query, State},
    http::StatusCode,
    response::IntoResponse,
};
use presenced_api::{
    LOCAL, Meta, Period,
    request::{ClaimBody, Fence},
};
use presenced_server::request::{Name, read_claim_body};
use serde_json::Value;

use super::{Caller, Error, Reply, WithMonitor, find_registry, json};
use crate::{
    monitor::{Handle, Monitor},
    pool::ClaimRequest,
    registry::content::{ID_LIMIT, as_pid, is_endpoint, number},
};

/// Returns the registry that holds the claims, and refuses a request that names any other.
fn claims_registry(monitor: &Monitor, name: &str) -> Result<Handle, Error> {
    let handle = find_registry(monitor, name)?;
    if name != LOCAL {
        return Err(Error::not_allowed("claims are in the registry `local`"));
    }
    Ok(handle)
}

/// Takes a claim and answers 201, or renews one that the same process holds and answers 200.
pub async fn take(
    State(monitor): WithMonitor,
    caller: Caller,
    Path((registry, id)): Name,
    body: Body,
) -> Reply {
    let claims = claims_registry(&monitor, &registry)?;
    let caller = caller.acting()?;
    if id.len() > ID_LIMIT {
        return Err(Error::bad_request("an id is at most 255 bytes"));
    }
    let ClaimBody { pid, endpoint, meta, heartbeat, inherit, proxy, tree } =
        read_claim_body(body).await?;
    // With `proxy`, the caller claims on behalf of another user's process, as the fleet does.
    if proxy.is_some() && !caller.reads_all {
        return Err(Error::forbidden("only root and observers may give `proxy`"));
    }
    let endpoint = endpoint.filter(|path| !path.is_empty());
    let wants_tree = tree == Some(true);
    if proxy.is_some() && (endpoint.is_some() || wants_tree) {
        return Err(Error::bad_request("a claim by `proxy` can have no `endpoint` and no `tree`"));
    }
    if endpoint.as_deref().is_some_and(|path| !is_endpoint(path)) {
        return Err(Error::bad_request("`endpoint` must be an absolute path"));
    }
    let Some(caller_pid) = caller.peer.pid else {
        return Err(Error::forbidden("the caller is outside the monitor's pid namespace"));
    };
    let request = ClaimRequest {
        id,
        caller: caller_pid,
        pid: pid.map(parse_pid).transpose()?,
        endpoint: endpoint.map(|path| path.as_bytes().into()),
        meta: meta.map(parse_meta).transpose()?,
        heartbeat: heartbeat.map(parse_heartbeat).transpose()?,
        inherit,
        proxy,
        tree,
    };
    // Root may name another user. Everyone else claims as themselves.
    let uid = caller.scope.unwrap_or(caller.peer.uid);
    let trees = &monitor.services.trees;
    if wants_tree {
        trees.start();
    }
    let (view, is_new) = claims.claim(uid, request).await?;
    // The holder may fork as soon as it has the reply. If it is older than the fork probe, its tree can
    // be shown to be complete only before that.
    if wants_tree && is_new {
        trees.update().await;
    }
    let status = if is_new { StatusCode::CREATED } else { StatusCode::OK };
    Ok(json(status, &view))
}

fn parse_pid(value: Value) -> Result<u32, Error> {
    number(&value, "").and_then(as_pid).ok_or(Error::bad_request("`pid` is not a pid"))
}

fn parse_meta(value: Value) -> Result<Meta, Error> {
    Meta::new(&value).ok_or(Error::too_large("`meta` is at most 4 KiB"))
}

/// Reads a duration, which is either a string such as `"30s"` or a number of seconds.
fn parse_heartbeat(value: Value) -> Result<Duration, Error> {
    let text = match value {
        Value::String(text) => text,
        other => other.to_string(),
    };
    match text.parse() {
        Ok(Period(duration)) => Ok(duration),
        Err(error) => Err(Error::bad_request(format!("`heartbeat`: {error}"))),
    }
}

/// Releases a claim. The request gives the claim's generation, a number that is new for each
/// holder, so that a late request cannot release the next holder's claim.
pub async fn release(
    State(monitor): WithMonitor,
    caller: Caller,
    Path((registry, id)): Name,
    Query(fence): Query<Fence>,
) -> Reply {
    let uid = caller.acting()?.scope.unwrap_or(caller.peer.uid);
    claims_registry(&monitor, &registry)?.release(id, uid, fence.generation).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
