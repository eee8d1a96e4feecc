//! The routes that the monitor serves over HTTP on its UNIX socket. `docs/api.md` describes them,
//! and the crate `presenced-server` handles the connections.
//!
//! This file has the table of routes, and two waits that wrap every route but `/v1/progress`. A
//! request first waits for the *first scan*, in which a starting monitor judges the files that
//! already exist. Its reply then waits until the events that it reflects are on disk.

mod claim_listing;
mod claims;
mod error;
mod events;
mod listing;
mod metrics;
mod processes;
mod sessions;
mod status;
mod whoami;

use std::{sync::Arc, time::Duration};

use arcstr::ArcStr;
use axum::{
    Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::Response,
    routing::{get, post},
};
use futures_util::future::join_all;
use presenced_api::LOCAL;
use presenced_server::{Account, Caller, Error, Reply, Service, json};

use crate::{
    monitor::{Handle, Monitor},
    sys::priority,
};

/// A route waits this long for one user's new files to be judged.
const WAIT_TO_CATCH_UP: Duration = Duration::from_secs(5);

/// A route takes an argument of this type to get the running monitor.
type WithMonitor = State<Arc<Monitor>>;

impl Service for Monitor {
    fn shows_all_to(&self, uid: u32) -> bool {
        uid == 0 || self.observers().contains(&uid)
    }

    fn connections_per_user(&self) -> usize {
        self.settings().limits.connections_per_user
    }

    fn log_id(&self) -> Option<ArcStr> {
        self.services.event_store.log_id.clone()
    }

    fn charge() {
        priority::charge();
    }
}

pub fn routes(monitor: Arc<Monitor>) -> Router<Arc<Monitor>> {
    Router::new()
        .route("/v1/sessions", get(listing::list))
        .route(
            "/v1/sessions/{registry}/{id}",
            get(sessions::look_up).put(claims::take).delete(claims::release),
        )
        .route("/v1/sessions/{registry}/{id}/reap", post(sessions::reap))
        .route("/v1/claims", get(claim_listing::list))
        .route("/v1/processes", get(processes::list))
        .route("/v1/whoami", get(whoami::whoami))
        .route("/v1/events", get(events::stream))
        .route("/v1/explain", get(status::explain))
        .route("/v1/status", get(status::status))
        .route("/v1/outline", get(status::outline))
        .route("/metrics", get(metrics::scrape))
        .layer(from_fn_with_state(monitor.clone(), once_written))
        .layer(from_fn_with_state(monitor, after_first_scan))
        // A layer wraps only the routes above it, so this one answers during the first scan.
        .route("/v1/progress", get(status::progress))
}

/// Holds a request back until the first scan has covered the files that it is about. A request
/// about one user does not wait for another user's files.
async fn after_first_scan(
    State(monitor): WithMonitor,
    caller: Caller,
    request: Request,
    next: Next,
) -> Response {
    // A waiter for a claim has only seconds to ask again after a restart, so it waits for no files.
    if request.uri().path().starts_with("/v1/sessions/local/")
        && !monitor.is_ready()
        && let Some(claims) = monitor.registry(LOCAL)
    {
        // The route itself reports a stall.
        let _ = claims.scanned(caller.scope).await;
    } else {
        monitor.scanned(caller.scope).await;
    }
    next.run(request).await
}

/// Holds a reply back until what it shows is on disk, so that a crash cannot take it back.
async fn once_written(State(monitor): WithMonitor, request: Request, next: Next) -> Response {
    let response = next.run(request).await;
    monitor.services.event_store.written().await;
    response
}

/// Returns the running registry with this name, or the error that lists the names that exist.
fn find_registry(monitor: &Monitor, name: &str) -> Result<Handle, Error> {
    monitor.registry(name).ok_or_else(|| Error::unknown_registry(name, &monitor.names()))
}

/// Waits until this user's files and processes have been judged in every registry, and returns whether
/// they all were.
async fn has_caught_up(monitor: &Monitor, uid: u32) -> bool {
    let registries = monitor.registries();
    let waits = join_all(registries.iter().map(|handle| handle.catch_up(Some(uid))));
    let Ok(results) = tokio::time::timeout(WAIT_TO_CATCH_UP, waits).await else { return false };
    let is_behind = registries.iter().any(|handle| handle.health().is_behind(Some(uid)));
    results.iter().all(Result::is_ok) && !is_behind
}

/// Returns the caller's pid in the monitor's pid namespace.
fn pid_of(caller: Caller) -> Result<u32, Error> {
    caller.peer.pid.ok_or(Error::forbidden("the caller is outside the monitor's pid namespace"))
}
