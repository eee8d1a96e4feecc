//! The queries and bodies that the routes take.
//!
//! A *claim* is a name that one process holds until it exits. A *generation* is a number that tells
//! a session or a claim from an earlier one of the same name.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Period;

/// The most bytes that a request's first line and headers may take together.
pub const HEAD_LIMIT: usize = 32 << 10;

/// What a look-up waits for before it replies.
#[derive(Clone, Copy, PartialEq, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Until {
    /// The session has ended.
    Ended,
    /// The session has ended, and it has an outcome or can no longer get one.
    Exited,
}

/// The query of `GET /v1/sessions/{registry}/{id}`.
#[derive(Deserialize)]
pub struct LookUp {
    pub generation: Option<u64>,
    pub wait: Option<Until>,
    pub timeout: Option<Period>,
}

/// The part of the query of `GET /v1/events` that says where the stream starts and whether it ends.
#[derive(Deserialize)]
pub struct Position {
    pub since: Option<u64>,
    #[serde(default)]
    pub follow: bool,
}

/// The query of `GET /v1/processes`.
#[derive(Clone, Default, Deserialize)]
pub struct ProcessQuery {
    pub registry: Option<String>,
    pub id: Option<String>,
    pub generation: Option<u64>,
    #[serde(default)]
    pub orphans: bool,
}

/// The query of a claim's `DELETE`. It names a generation, so that a late request cannot release
/// the next holder's claim.
#[derive(Deserialize)]
pub struct Fence {
    pub generation: u64,
}

/// The body of a claim's `PUT`. Empty fields are not sent, because an older monitor refuses a field
/// that it does not know.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClaimBody {
    /// The owner's pid, as a number or a string. The default is the caller.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<Value>,
    /// The path of a socket that is unlinked when the claim ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub meta: Option<Value>,
    /// How often the owner promises to repeat the request, as a duration or a number of seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heartbeat: Option<Value>,
    /// The owner's descriptor of a socket. The claim lasts while any process has that socket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inherit: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
    /// Whether to follow the processes that the owner starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tree: Option<bool>,
}

/// The process on whose behalf root or an observer, such as `presenced-fleet`, takes a claim.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    pub uid: u32,
    /// The process's pid in the observer's pid namespace.
    pub pid: u32,
}
