//! The HTTP server that `presenced` and `presenced-fleet` share. It speaks HTTP/1.1 and JSON on a
//! UNIX socket. Each program supplies its own routes and a [`Service`].
//!
//! The kernel tells the server each caller's uid. A caller sees only its own sessions, except that
//! root and the configured observers see all.

#![forbid(unsafe_code)]

mod account;
mod caller;
mod connections;
mod error;
pub mod listing;
pub mod request;
mod socket;
pub mod stream;

use std::time::Duration;

pub use account::Account;
use arcstr::ArcStr;
use axum::{
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
pub use caller::{Caller, Peer};
pub use connections::serve;
pub use error::Error;
use serde::Serialize;
pub use socket::{ApiSocket, Audience};

use presenced_api::text::json_line;

/// How long a client may take to send its request, or to make room for the next write.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

pub type Reply = Result<Response, Error>;

/// What the server needs to know from the program that it serves.
pub trait Service: Send + Sync + 'static {
    /// Returns whether this user may read every user's sessions, events and metrics.
    fn shows_all_to(&self, uid: u32) -> bool;

    fn connections_per_user(&self) -> usize;

    /// Returns the id of the event log. Every response has it in the `Presenced-Log` header.
    fn log_id(&self) -> Option<ArcStr>;

    /// The server calls this before each piece of work that a client causes, so that the program
    /// can limit the CPU time that clients get.
    fn charge() {}
}

/// Makes a response whose body is one line of JSON.
pub fn json(status: StatusCode, body: &impl Serialize) -> Response {
    (status, [(CONTENT_TYPE, "application/json")], json_line(body)).into_response()
}
