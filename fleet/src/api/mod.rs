//! The routes that `presenced-fleet` serves, which are the monitor's routes for all hosts at once.
//!
//! They answer from the engine's *replica*, this host's copy of the fleet's keys in etcd. Whatever
//! changes something is passed to the engine as a request.

mod claims;
mod events;
mod hosts;
mod list;
mod look_up;
mod metrics;
mod refusals;
mod scope;
mod session;
mod status;

use std::sync::Arc;

use arcstr::ArcStr;
use axum::{
    Router,
    routing::{delete, get, post},
};
use presenced_server::{Error, Reply, Service};

use crate::fleet::Fleet;

/// This is the same as the monitor's default.
const CONNECTIONS_PER_USER: usize = 256;

impl Service for Fleet {
    fn shows_all_to(&self, uid: u32) -> bool {
        uid == 0 || self.engine().observers().contains(&uid)
    }

    fn connections_per_user(&self) -> usize {
        CONNECTIONS_PER_USER
    }

    fn log_id(&self) -> Option<ArcStr> {
        self.engine().replica().log_id.clone()
    }
}

pub fn routes() -> Router<Arc<Fleet>> {
    Router::new()
        .route("/v1/sessions", get(list::list))
        .route(
            "/v1/sessions/{registry}/{id}",
            get(look_up::look_up).put(claims::take).delete(claims::release),
        )
        .route("/v1/sessions/{registry}/{id}/reap", post(for_one_host))
        .route("/v1/explain", get(for_one_host))
        .route("/v1/processes", get(for_one_host))
        .route("/v1/claims", get(for_one_host))
        .route("/v1/whoami", get(for_one_host))
        .route("/v1/events", get(events::stream))
        .route("/v1/hosts/{host}", delete(hosts::forget))
        .route("/v1/status", get(status::status))
        .route("/v1/progress", get(status::progress))
        .route("/metrics", get(metrics::metrics))
}

/// Refuses the routes that concern a host's files, processes or queues.
async fn for_one_host() -> Reply {
    Err(Error::not_allowed(
        "only a host's own monitor deals with its files, processes and queues: ask that one",
    ))
}
