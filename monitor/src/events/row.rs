//! One session, or one waiter for a claim, as the event store's table holds it and `sessions.jsonl`
//! stores it.
//!
//! Workers make a new `Row` for each change. The field names are part of the stored format.

use std::{num::NonZeroU64, sync::Arc, time::Duration};

use presenced_api::{
    ExitCause, Time, View, Waiter,
    text::{BytePath, StoredPath},
};
use presenced_core::{
    ClaimWaiter, Exclusion, FileVersion, Inheritance, Kind, PidView, Process, SocketId,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Row {
    /// What the API shows.
    pub session: View,
    pub memory: Memory,
}

/// The facts that the API does not show, but that a restarted monitor needs to recognise the session.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub kind: Kind,
    /// The record or socket file by which the session was found. It is empty for a claim.
    pub path: StoredPath<BytePath>,
    pub endpoint: Option<StoredPath<BytePath>>,
    /// The pid that the record gives, which may be from another pid namespace.
    pub named_pid: Option<u32>,
    /// The process's start time, if the record gives one.
    pub named_start: Option<u64>,
    pub owner: Option<KnownOwner>,
    /// Tells the socket file at `endpoint` from a later one at the same path.
    pub socket: Option<SocketId>,
    /// Whether that socket was seen bound as this session's own.
    pub seen_bound: bool,
    /// The version of the record that `owner` and `seen_bound` hold for.
    #[serde(rename = "stamp")]
    pub version: FileVersion,
    /// When the session was first seen, in milliseconds since boot.
    pub began: u64,
    /// Whether the `stuck` event has been logged.
    pub stuck: bool,
    /// A version of the record whose pid matched several processes, in different pid namespaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contested: Option<NonZeroU64>,
    /// Whether the record says that it belongs to another host.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub other_host: bool,
    /// The record's inode, if it was seen locked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lock_file: Option<NonZeroU64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub terms: Option<Box<ClaimTerms>>,
    /// When the last of an ended session's files was dealt with. It is forgotten ten minutes later.
    /// The box keeps the rows of living sessions small.
    pub finished: Option<Box<Time>>,
}

impl Memory {
    pub fn exclusion(&self) -> Exclusion {
        self.terms.as_ref().map(|terms| terms.exclusion).unwrap_or_default()
    }
}

/// The options of a claim. They are stored only if it has any.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ClaimTerms {
    /// How often the owner promises to renew the claim, or zero if it makes no such promise.
    pub heartbeat: Duration,
    pub inheritance: Option<Inheritance>,
    /// The first exit of an inherited claim's owners that was not clean.
    pub failure: Option<ExitCause>,
    /// This is the process that `failure` is the exit of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_process: Option<FailedProcess>,
    /// The user whose process owns it, if an observer took it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy_for: Option<u32>,
    /// Whether its owner's tree of processes is followed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tree: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub exclusion: Exclusion,
    /// It ended before its claimant was told of it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub was_unused: bool,
}

/// A process that has a place in the queue for a claim.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct WaiterRow {
    pub uid: u32,
    pub waiter: ClaimWaiter,
    /// The boot and the namespaces in which its process has its meaning.
    pub view: PidView,
    /// What the API shows.
    pub shown: Waiter,
}

/// The process that owns a session.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct KnownOwner {
    pub process: Process,
    /// The boot and the pid namespace in which `process` has its meaning.
    pub boot: u64,
    pub pid_namespace: u64,
    /// What the monitor's time namespace added to the start time in `process`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub boottime_offset_ns: i64,
    /// Whether the process is another user's. If so, the session's user is told nothing about it.
    pub foreign: bool,
    pub cgroup: Option<Arc<str>>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct FailedProcess {
    pub pid: u32,
    pub comm: Option<Arc<str>>,
}
