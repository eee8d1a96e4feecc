//! HTTP/1.1 and JSON on a UNIX socket. A caller sees only what is its own; root and observers see all.

mod account;
mod caller;
mod claims;
mod error;
mod events;
mod listing;
mod metrics;
pub mod server;
mod sessions;
pub mod socket;
mod status;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::{Next, from_fn_with_state, map_response},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::Serialize;

use self::{
    caller::{Caller, Peer},
    error::Error,
};
use crate::{monitor::Monitor, text::json_line, worker::Handle};

type WithMonitor = State<Arc<Monitor>>;
type Reply = Result<Response, Error>;

fn router(monitor: Arc<Monitor>) -> Router {
    Router::new()
        .route("/v1/sessions", get(listing::list))
        .route(
            "/v1/sessions/{registry}/{id}",
            get(sessions::look_up).put(claims::take).delete(claims::release),
        )
        .route("/v1/sessions/{registry}/{id}/reap", post(sessions::reap))
        .route("/v1/events", get(events::stream))
        .route("/v1/explain", get(status::explain))
        .route("/v1/status", get(status::status))
        .route("/metrics", get(metrics::scrape))
        .layer(from_fn_with_state(monitor.clone(), after_first_scan))
        .route("/v1/progress", get(status::progress))
        .layer(map_response(error::as_json))
        .with_state(monitor)
}

/// No caller waits for the scan of another user's files.
async fn after_first_scan(
    State(monitor): WithMonitor,
    caller: Caller,
    request: Request,
    next: Next,
) -> Response {
    monitor.scanned(caller.scope).await;
    next.run(request).await
}

fn json(status: StatusCode, body: &impl Serialize) -> Response {
    (status, [(CONTENT_TYPE, "application/json")], json_line(body)).into_response()
}

fn registry(monitor: &Monitor, registry: &str) -> Result<Handle, Error> {
    monitor.registry(registry).ok_or_else(|| {
        let names: Vec<_> =
            monitor.registries().iter().map(|handle| handle.registry.name.clone()).collect();
        let message = format!("there is no registry `{registry}`: there are {}", names.join(", "));
        Error::new(StatusCode::NOT_FOUND, "unknown-registry", message)
    })
}
