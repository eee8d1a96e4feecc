//! One session, or one waiter for a claim, as the event store's table holds it.
//!
//! Workers make a new `Row` for each change. `stored_row.rs` has the form in which `sessions.jsonl`
//! stores that. The other types here are stored as they are, so their field names are part of the format.

use std::{num::NonZeroU64, time::Duration};

use arcstr::ArcStr;
use presenced_api::{ExitCause, Time, View, Waiter};
use presenced_core::{
    ClaimWaiter, Exclusion, FilePath, FileVersion, Inheritance, Kind, PidView, Process, SocketId,
};
use serde::{Deserialize, Serialize};

use super::stored_row::StoredRow;
use crate::evidence::HOST;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredRow", into = "StoredRow")]
pub struct Row {
    /// What the API shows.
    pub session: View,
    pub memory: Memory,
}

impl Row {
    /// Returns the record or socket file by which the session was found. Without one, it is empty.
    pub fn path(&self) -> FilePath {
        let file = if self.memory.kind.is_socket() {
            &self.session.endpoint
        } else {
            &self.session.record
        };
        file.as_ref().map(|path| path.0.0.clone()).unwrap_or_default()
    }

    pub fn endpoint(&self) -> Option<FilePath> {
        self.session.endpoint.as_ref().map(|path| path.0.0.clone())
    }
}

/// The facts that the API does not show, but that a restarted monitor needs to recognise the session.
#[derive(Clone, PartialEq)]
pub struct Memory {
    pub kind: Kind,
    /// The pid that the record gives, which may be from another pid namespace.
    pub named_pid: Option<u32>,
    pub owner: Option<KnownOwner>,
    /// Tells the socket file at the endpoint from a later one at the same path.
    pub socket: Option<SocketId>,
    /// Whether that socket was seen bound as this session's own.
    pub seen_bound: bool,
    /// The version of the record that `owner` and `seen_bound` hold for.
    pub version: FileVersion,
    /// When the session was first seen, in milliseconds since boot.
    pub began: u64,
    /// Whether the `stuck` event has been logged.
    pub stuck: bool,
    /// Whether the record says that it belongs to another host.
    pub other_host: bool,
    /// This comes from [`UncommonFacts::boxed`].
    pub uncommon: Option<Box<UncommonFacts>>,
}

/// Most living sessions have none of these, so they are allocated apart.
#[derive(Clone, Default, PartialEq)]
pub struct UncommonFacts {
    /// The process's start time, if the record gives one.
    pub named_start: Option<u64>,
    /// A version of the record whose pid matched several processes, in different pid namespaces.
    pub contested: Option<NonZeroU64>,
    /// The record's inode, if it was seen locked.
    pub lock_file: Option<NonZeroU64>,
    pub terms: Option<Box<ClaimTerms>>,
    /// When the last of an ended session's files was dealt with. It is forgotten ten minutes later.
    pub finished: Option<Time>,
}

impl UncommonFacts {
    /// Returns `None` if there are none.
    pub fn boxed(self) -> Option<Box<Self>> {
        if self == Self::default() { None } else { Some(Box::new(self)) }
    }
}

impl Memory {
    pub fn terms(&self) -> Option<&ClaimTerms> {
        self.uncommon.as_ref()?.terms.as_deref()
    }

    pub fn exclusion(&self) -> Exclusion {
        self.terms().map(|terms| terms.exclusion).unwrap_or_default()
    }

    pub fn finished(&self) -> Option<Time> {
        self.uncommon.as_ref()?.finished
    }

    /// Notes that no run of the monitor has anything left to do for the session.
    pub fn finish(&mut self) {
        self.uncommon.get_or_insert_default().finished = Some(Time::now());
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
#[derive(Clone, PartialEq)]
pub struct KnownOwner {
    pub process: Process,
    /// This is set if `process` was seen in another boot, or from other namespaces, than this monitor's.
    pub earlier_view: Option<Box<PidView>>,
    /// Whether the process is another user's. If so, the session's user is told nothing about it.
    pub foreign: bool,
    pub cgroup: Option<ArcStr>,
}

impl KnownOwner {
    /// Returns the boot and the namespaces in which `process` has its meaning.
    pub fn view(&self) -> PidView {
        self.earlier_view.as_deref().copied().unwrap_or_else(|| HOST.pid_view())
    }
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct FailedProcess {
    pub pid: u32,
    pub comm: Option<ArcStr>,
}
