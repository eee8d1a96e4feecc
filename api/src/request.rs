//! The queries and bodies that the routes take.
//!
//! A *claim* is a name or a path that a process holds until it exits. A *generation* is a number that tells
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
    /// The id of the log that `generation` is from. A monitor that has another log does not know the session.
    pub log: Option<String>,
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

/// The query of a claim's `PUT`. A monitor of an earlier release ignores it, and so does the fleet.
#[derive(Clone, Default, Deserialize)]
pub struct ClaimQuery {
    /// Whether to wait in the queue. With `None`, a held claim is refused at once, but the client still gets
    /// a place in the queue if it then waits for the holder's end, as clients of earlier releases do.
    pub wait: Option<bool>,
    pub timeout: Option<Period>,
    /// The name to show for the owner until it changes its own, as it does by `exec`.
    pub comm: Option<String>,
}

/// The query of a claim's `DELETE`, which has one of these. A generation is the safest, since a late
/// request then cannot release the next holder's claim. The fleet takes only that.
#[derive(Clone, Default, Deserialize)]
pub struct ReleaseQuery {
    pub generation: Option<u64>,
    /// The holder's pid, in the caller's pid namespace.
    pub pid: Option<u32>,
    /// The ticket with which the caller took it. This also works for a grant whose reply was lost.
    pub ticket: Option<String>,
    /// Whether to release the claim whoever holds it, provided that it has only one holder.
    #[serde(default)]
    pub any: bool,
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
    /// How many may hold the claim at once. The type is wide so that a refusal can name the limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slots: Option<i64>,
    /// The absolute path that is claimed. It gives the claim its id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// A *ticket* is any text that the client picks. Requests of one process with different tickets exclude
    /// each other, as those of two processes do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ticket: Option<String>,
}

/// The process on whose behalf root or an observer, such as `presenced-fleet`, takes a claim.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    pub uid: u32,
    /// The process's pid in the observer's pid namespace.
    pub pid: u32,
}
