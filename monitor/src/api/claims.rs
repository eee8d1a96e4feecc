//! The routes that take and release a claim: `PUT` and `DELETE` on `/v1/sessions/local/{id}`.
//!
//! A *claim* is a name or a path that one of a user's processes holds until it exits, like a lock that
//! needs no file. Claims are the sessions of the built-in registry `local`. This file validates the
//! request, and counts the connections that wait. The user's worker thread decides whether it is granted.

use std::{sync::Arc, time::Duration};

use arcstr::ArcStr;
use axum::{
    Extension,
    body::Body,
    extract::{Path, Query, State},
    http::{HeaderValue, StatusCode, header::CONNECTION},
    response::IntoResponse,
};
use presenced_api::{
    Granted, LOCAL, Meta, Period, SLOT_LIMIT, id_of_path,
    request::{ClaimBody, ClaimQuery, ReleaseQuery},
};
use presenced_core::{ClaimWait, Exclusion, prefix_below};
use presenced_server::request::{Name, read_claim_body};
use serde_json::Value;

use super::{Account, Caller, Error, Reply, WithMonitor, find_registry, json, pid_of};
use crate::{
    monitor::{Handle, Monitor},
    pool::{ClaimRequest, Claimed, Refusal, ticket_digest},
    registry::content::{ID_LIMIT, as_pid, is_endpoint, number},
    sys::descriptors,
};

/// The kernel cuts a process's name to this many bytes.
const COMM_LIMIT: usize = 15;

/// Returns the registry that holds the claims, and refuses a request that names any other.
fn claims_registry(monitor: &Monitor, name: &str) -> Result<Handle, Error> {
    let handle = find_registry(monitor, name)?;
    if name != LOCAL {
        return Err(Error::not_allowed("claims are in the registry `local`"));
    }
    Ok(handle)
}

/// Takes a claim and answers 201, or renews one that the same claimant holds and answers 200.
pub async fn take(
    State(monitor): WithMonitor,
    Extension(account): Extension<Arc<Account>>,
    caller: Caller,
    Path((registry, id)): Name,
    Query(query): Query<ClaimQuery>,
    body: Body,
) -> Reply {
    let claims = claims_registry(&monitor, &registry)?;
    let caller = caller.acting()?;
    let body = read_claim_body(body).await?;
    let may_wait = account.waiting() < monitor.settings().limits.waiters_per_user;
    let request = parse_request(id, query, body, caller, may_wait)?;
    // Root may name another user. Everyone else claims as themselves.
    let uid = caller.scope.unwrap_or(caller.peer.uid);
    // A request that waits counts as an ordinary connection only if all users together have used up the room
    // for waiters, or the descriptors.
    let mut permits = None;
    if may_wait
        && matches!(request.wait, ClaimWait::Yes(_))
        && let Some(descriptor) = descriptors::Permit::take()
        && let Some(waiting) = account.begin_waiting(caller.peer.uid)
    {
        permits = Some((descriptor, waiting));
    }
    let mut response = ask(&monitor, &claims, uid, request).await.into_response();
    // The connection has not been counted while it waited, so it must not go on to other requests.
    if permits.is_some() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}

async fn ask(monitor: &Monitor, claims: &Handle, uid: u32, request: ClaimRequest) -> Reply {
    let trees = &monitor.services.trees;
    let wants_tree = request.tree == Some(true);
    if wants_tree {
        trees.start();
    }
    let id = request.id.clone();
    let Claimed { view, is_new, last_holder } = match claims.claim(uid, request).await {
        Ok(claimed) => claimed,
        Err(Refusal::Held(holder)) if !overlap(&id, &holder.id) => {
            let why = "It keeps out an earlier waiter, for a path above or below this one";
            return Err(Error::from(Refusal::Held(holder)).with_explanation(why));
        }
        Err(refusal) => return Err(refusal.into()),
    };
    // The holder may fork as soon as it has the reply. If it is older than the fork probe, its tree can
    // be shown to be complete only before that.
    if wants_tree && is_new {
        trees.update().await;
    }
    let status = if is_new { StatusCode::CREATED } else { StatusCode::OK };
    Ok(json(status, &Granted { session: view, last_holder }))
}

/// Whether these two ids are the same, or one is below the other as a path.
fn overlap(one: &str, other: &str) -> bool {
    one == other || one.starts_with(&prefix_below(other)) || other.starts_with(&prefix_below(one))
}

fn parse_request(
    id: ArcStr,
    query: ClaimQuery,
    body: ClaimBody,
    caller: Caller,
    may_wait: bool,
) -> Result<ClaimRequest, Error> {
    let ClaimBody { pid, endpoint, meta, heartbeat, inherit, proxy, tree, slots, path, ticket } =
        body;
    let id = match &path {
        Some(path) => id_of_path(path).map_err(Error::bad_request)?.into(),
        None if id.len() > ID_LIMIT => {
            return Err(Error::bad_request("an id is at most 255 bytes"));
        }
        None => id,
    };
    let exclusion = Exclusion {
        slots: slots.map(parse_slots).transpose()?,
        is_path: path.is_some(),
        ticket: ticket.map(|ticket| ticket_digest(&ticket)),
    };
    if exclusion.is_path && exclusion.slot_count() > 1 {
        return Err(Error::bad_request(
            "a claim on a `path` has one holder, so it can have no `slots`",
        ));
    }
    // With `proxy`, the caller claims on behalf of another user's process, as the fleet does.
    if proxy.is_some() && !caller.reads_all {
        return Err(Error::forbidden("only root and observers may give `proxy`"));
    }
    let endpoint = endpoint.filter(|path| !path.is_empty());
    if proxy.is_some() && (endpoint.is_some() || tree == Some(true)) {
        return Err(Error::bad_request("a claim by `proxy` can have no `endpoint` and no `tree`"));
    }
    if endpoint.as_deref().is_some_and(|path| !is_endpoint(path)) {
        return Err(Error::bad_request("`endpoint` must be an absolute path"));
    }
    let wait = match (query.wait, query.timeout) {
        (Some(true), timeout) => ClaimWait::Yes(timeout.map(|period| period.0)),
        (Some(false), _) => ClaimWait::No,
        (None, _) => ClaimWait::Unstated,
    };
    Ok(ClaimRequest {
        id,
        caller: pid_of(caller)?,
        pid: pid.map(parse_pid).transpose()?,
        endpoint: endpoint.map(|path| path.as_bytes().into()),
        meta: meta.map(parse_meta).transpose()?,
        heartbeat: heartbeat.map(parse_heartbeat).transpose()?,
        inherit,
        proxy,
        tree,
        exclusion,
        wait,
        may_wait,
        comm: query.comm.map(|name| name[..name.floor_char_boundary(COMM_LIMIT)].into()),
    })
}

fn parse_slots(slots: i64) -> Result<u16, Error> {
    match u16::try_from(slots) {
        Ok(slots @ 1..=SLOT_LIMIT) => Ok(slots),
        _ => Err(Error::bad_request(format!("`slots` is from 1 to {SLOT_LIMIT}"))),
    }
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

/// Releases a claim, if the holder that the request names has it.
pub async fn release(
    State(monitor): WithMonitor,
    caller: Caller,
    Path((registry, id)): Name,
    Query(which): Query<ReleaseQuery>,
) -> Reply {
    let given =
        [which.generation.is_some(), which.pid.is_some(), which.ticket.is_some(), which.any];
    if given.into_iter().filter(|is_given| *is_given).count() != 1 {
        return Err(Error::bad_request(
            "a release takes one of `generation`, `pid`, `ticket` and `any=true`",
        ));
    }
    // A pid is in the caller's namespace, and a ticket is the caller's own. So neither means anything if
    // the caller is out of sight.
    if which.pid.is_some() || which.ticket.is_some() {
        pid_of(caller)?;
    }
    let uid = caller.acting()?.scope.unwrap_or(caller.peer.uid);
    claims_registry(&monitor, &registry)?.release(id, uid, which, caller.peer.pid).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
