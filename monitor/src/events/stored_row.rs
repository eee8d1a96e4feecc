//! A session as `sessions.jsonl` stores it. The field names are part of the stored format.
//!
//! `row.rs` and `PidView` explain the fields. A [`Row`] has the same facts in less memory: it keeps each
//! path once, and shares the texts that many sessions have.

use std::num::NonZeroU64;

use arcstr::ArcStr;
use presenced_api::{
    Time, View,
    text::{BytePath, ShownPath, StoredPath, digest, shared},
};
use presenced_core::{FileVersion, Kind, PidView, Process, SocketId};
use serde::{Deserialize, Serialize};

use super::row::{ClaimTerms, KnownOwner, Memory, Row, UncommonFacts, is_default};
use crate::evidence::HOST;

#[derive(Serialize, Deserialize)]
pub(super) struct StoredRow {
    session: View,
    memory: StoredMemory,
}

#[derive(Serialize, Deserialize)]
struct StoredMemory {
    kind: Kind,
    /// The record or socket file by which the session was found. It is empty for a claim. This and
    /// `endpoint` read back exactly, unlike those in `session`, which lose any bytes that are not UTF-8.
    path: StoredPath<BytePath>,
    endpoint: Option<StoredPath<BytePath>>,
    named_pid: Option<u32>,
    named_start: Option<u64>,
    owner: Option<StoredOwner>,
    socket: Option<SocketId>,
    seen_bound: bool,
    #[serde(rename = "stamp")]
    version: FileVersion,
    began: u64,
    stuck: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    contested: Option<NonZeroU64>,
    #[serde(default, skip_serializing_if = "is_default")]
    other_host: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    lock_file: Option<NonZeroU64>,
    #[serde(default, skip_serializing_if = "is_default")]
    terms: Option<Box<ClaimTerms>>,
    finished: Option<Time>,
}

#[derive(Serialize, Deserialize)]
struct StoredOwner {
    process: Process,
    /// The hash of the boot id. An id that could not be read counts as empty.
    boot: u64,
    pid_namespace: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    boottime_offset_ns: i64,
    foreign: bool,
    cgroup: Option<ArcStr>,
}

impl From<Row> for StoredRow {
    fn from(row: Row) -> Self {
        let path = StoredPath(BytePath(row.path()));
        let endpoint = row.endpoint().map(|path| StoredPath(BytePath(path)));
        let Row { session, memory } = row;
        let uncommon = memory.uncommon.map(|facts| *facts).unwrap_or_default();
        let memory = StoredMemory {
            kind: memory.kind,
            path,
            endpoint,
            named_pid: memory.named_pid,
            named_start: uncommon.named_start,
            owner: memory.owner.map(StoredOwner::from),
            socket: memory.socket,
            seen_bound: memory.seen_bound,
            version: memory.version,
            began: memory.began,
            stuck: memory.stuck,
            contested: uncommon.contested,
            other_host: memory.other_host,
            lock_file: uncommon.lock_file,
            terms: uncommon.terms,
            finished: uncommon.finished,
        };
        Self { session, memory }
    }
}

impl From<StoredRow> for Row {
    fn from(StoredRow { mut session, memory }: StoredRow) -> Self {
        session.endpoint = memory.endpoint.map(|path| ShownPath(path.0));
        if memory.kind.has_record() {
            session.record = Some(ShownPath(memory.path.0));
        }
        session.registry = shared(&session.registry);
        session.comm = session.comm.as_deref().map(shared);
        session.cwd = session.cwd.as_deref().map(shared);
        let uncommon = UncommonFacts {
            named_start: memory.named_start,
            contested: memory.contested,
            lock_file: memory.lock_file,
            terms: memory.terms,
            finished: memory.finished,
        };
        let memory = Memory {
            kind: memory.kind,
            named_pid: memory.named_pid,
            owner: memory.owner.map(KnownOwner::from),
            socket: memory.socket,
            seen_bound: memory.seen_bound,
            version: memory.version,
            began: memory.began,
            stuck: memory.stuck,
            other_host: memory.other_host,
            uncommon: uncommon.boxed(),
        };
        Self { session, memory }
    }
}

fn unknown_boot() -> u64 {
    digest(&[b""])
}

impl From<KnownOwner> for StoredOwner {
    fn from(owner: KnownOwner) -> Self {
        let view = owner.view();
        Self {
            process: owner.process,
            boot: view.boot.unwrap_or_else(unknown_boot),
            pid_namespace: view.pid_namespace,
            boottime_offset_ns: view.boottime_offset_ns,
            foreign: owner.foreign,
            cgroup: owner.cgroup,
        }
    }
}

impl From<StoredOwner> for KnownOwner {
    fn from(owner: StoredOwner) -> Self {
        let view = PidView {
            boot: if owner.boot == unknown_boot() { None } else { Some(owner.boot) },
            pid_namespace: owner.pid_namespace,
            boottime_offset_ns: owner.boottime_offset_ns,
        };
        Self {
            process: owner.process,
            earlier_view: if view == HOST.pid_view() { None } else { Some(Box::new(view)) },
            foreign: owner.foreign,
            cgroup: owner.cgroup.as_deref().map(shared),
        }
    }
}
