//! Claims: locks that the kernel releases.

use axum::{
    body::Body,
    extract::{Path, Query, State},
    http::StatusCode,
    response::IntoResponse,
};
use serde::Deserialize;
use serde_json::Value;

use super::{Caller, Error, Reply, WithMonitor, json, registry, server::PATIENCE, sessions::Name};
use crate::{
    config::{LOCAL, Period},
    monitor::Monitor,
    registry::{
        content::{ID_LIMIT, as_pid, is_endpoint, number},
        meta::Meta,
    },
    worker::{ClaimRequest, Claimed, Handle},
};

const BODY_LIMIT: usize = 16 << 10;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct ClaimBody {
    pid: Option<Value>,
    endpoint: Option<String>,
    meta: Option<Value>,
    heartbeat: Option<Value>,
    inherit: Option<u32>,
}

fn local(monitor: &Monitor, name: &str) -> Result<Handle, Error> {
    let handle = registry(monitor, name)?;
    let refusal = || {
        Error::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "method-not-allowed",
            "claims are in the registry `local`",
        )
    };
    (name == LOCAL).then_some(handle).ok_or_else(refusal)
}

pub async fn take(
    State(monitor): WithMonitor,
    caller: Caller,
    Path((registry, id)): Name,
    body: Body,
) -> Reply {
    let (claims, caller) = (local(&monitor, &registry)?, caller.acting()?);
    if id.len() > ID_LIMIT {
        return Err(Error::bad_request("an id is at most 255 bytes"));
    }
    let ClaimBody { pid, endpoint, meta, heartbeat, inherit } = read_body(body).await?;
    let pid = pid.map(|pid| {
        number(&pid, "").and_then(as_pid).ok_or(Error::bad_request("`pid` is not a pid"))
    });
    let endpoint = endpoint.filter(|path| !path.is_empty());
    if endpoint.as_deref().is_some_and(|path| !is_endpoint(path)) {
        return Err(Error::bad_request("`endpoint` must be an absolute path"));
    }
    let meta = meta.map(|meta| Meta::new(&meta).ok_or(Error::too_large("`meta` is at most 4 KiB")));
    let heartbeat = heartbeat.map(|value| {
        let period = value.as_str().map_or_else(|| value.to_string().parse(), str::parse::<Period>);
        period.map_err(|error| Error::bad_request(format!("`heartbeat`: {error}")))
    });
    let request = ClaimRequest {
        id,
        uid: caller.scope.unwrap_or(caller.peer.uid),
        caller: caller
            .peer
            .pid
            .ok_or(Error::forbidden("the caller is outside the monitor's pid namespace"))?,
        pid: pid.transpose()?,
        endpoint: endpoint.map(|path| path.as_bytes().into()),
        meta: meta.transpose()?,
        heartbeat: heartbeat.transpose()?.map(|period| period.0),
        inherit,
    };
    Ok(match claims.claim(request).await?? {
        Claimed::New(view) => json(StatusCode::CREATED, &view),
        Claimed::Already(view) => json(StatusCode::OK, &view),
    })
}

async fn read_body(body: Body) -> Result<ClaimBody, Error> {
    let late = |_| {
        Error::new(
            StatusCode::REQUEST_TIMEOUT,
            "timeout",
            "the body did not arrive within 10 seconds",
        )
    };
    let body = tokio::time::timeout(PATIENCE, axum::body::to_bytes(body, BODY_LIMIT))
        .await
        .map_err(late)?;
    let body = body
        .map_err(|_| Error::too_large("the body is cut short, or is past the limit of 16 KiB"))?;
    match body.trim_ascii() {
        b"" => Ok(ClaimBody::default()),
        text => serde_json::from_slice(text)
            .map_err(|error| Error::bad_request(format!("bad body: {error}"))),
    }
}

#[derive(Deserialize)]
pub struct Fence {
    generation: u64,
}

pub async fn release(
    State(monitor): WithMonitor,
    caller: Caller,
    Path((registry, id)): Name,
    Query(fence): Query<Fence>,
) -> Reply {
    let uid = caller.acting()?.scope.unwrap_or(caller.peer.uid);
    local(&monitor, &registry)?.release(id, uid, fence.generation).await??;
    Ok(StatusCode::NO_CONTENT.into_response())
}
