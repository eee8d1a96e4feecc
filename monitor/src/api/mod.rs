//! HTTP/1.1 and JSON on a UNIX socket. A caller sees only what is its own; root sees all.

mod account;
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
    extract::{FromRequestParts, Query, Request, State},
    http::{StatusCode, header::CONTENT_TYPE, request::Parts},
    middleware::{Next, from_fn_with_state, map_response},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::{Deserialize, Serialize};

use self::error::Error;
use crate::{
    events::Actor, evidence::process::Stat, monitor::Monitor, text::json_line, worker::Handle,
};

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

/// Who is at the other end, as the kernel says.
#[derive(Clone, Copy)]
struct Peer {
    uid: u32,
    /// `None` if it is outside our pid namespace.
    pid: Option<u32>,
}

#[derive(Clone, Copy)]
struct Caller {
    peer: Peer,
    /// Whose sessions it is asking about. `None` is everyone's.
    scope: Option<u32>,
}

impl Caller {
    fn sees(self, uid: u32) -> bool {
        self.scope.is_none_or(|scope| scope == uid)
    }

    fn actor(self) -> Actor {
        let comm = self.peer.pid.and_then(|pid| Stat::read(pid).ok()).map(|stat| stat.comm);
        Actor { pid: self.peer.pid, uid: self.peer.uid, comm }
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Narrowing {
            uid: Option<u32>,
        }
        let peer: Peer = *request.extensions.get().expect("the server attaches the peer");
        let Query(Narrowing { uid }) =
            Query::try_from_uri(&request.uri).map_err(|e| Error::bad_request(e.body_text()))?;
        match (peer.uid, uid) {
            (0, scope) => Ok(Self { peer, scope }),
            (own, Some(other)) if other != own => {
                Err(Error::forbidden("only root may ask about another uid"))
            }
            (own, _) => Ok(Self { peer, scope: Some(own) }),
        }
    }
}
