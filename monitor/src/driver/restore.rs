//! Reads the rows that an earlier run of the monitor has stored, in the form in which the engine takes
//! them up. `row.rs` goes the other way.
//!
//! A *row* is one stored session, and the *engine* is the part that judges sessions. A stored pid
//! has a meaning only in the boot and the namespaces in which it was seen, so those are stored with
//! it.

use std::sync::{Arc, LazyLock};

use presenced_api::{State, WITHDRAWN, text::digest};
use presenced_core::{
    Doubt, NamedHost, PidView, Process, SessionInfo, StoredFacts, StoredSession, StoredState,
};

use super::tools::Tools;
use crate::{
    events::{KnownOwner, Reason, Row},
    evidence::HOST,
    registry::start_time,
};

/// The boot id is stored as a hash.
static BOOT: LazyLock<u64> = LazyLock::new(|| digest(&[HOST.boot_id.as_bytes()]));

/// Returns this user's stored sessions that still have files to be watched or removed.
pub fn stored_rows(uid: u32, tools: &Tools) -> Vec<Arc<Row>> {
    let store = tools.services.event_store.lock();
    store.table.unfinished(&tools.registry().name, Some(uid)).cloned().collect()
}

pub fn stored_session(row: &Row) -> StoredSession {
    let Row { session: view, memory } = row;
    let reason = view.reason.as_deref();
    let info = SessionInfo {
        id: view.id.clone(),
        pid: memory.named_pid,
        pid_namespace: None,
        start_time: memory.named_start,
        endpoint: memory.endpoint.as_ref().map(|path| path.0.0.clone()),
        starting: false,
        host: if memory.other_host { NamedHost::Other } else { NamedHost::Unnamed },
    };
    let state = match view.state {
        State::Alive => StoredState::Alive,
        State::Indeterminate => StoredState::Indeterminate(view.since.age()),
        State::Dead if reason == Some(WITHDRAWN) => StoredState::Withdrawn,
        State::Dead => StoredState::Dead,
    };
    let contested = match memory.contested {
        Some(version) => Some(version.get()),
        // Release 0.1 stored no such field, but gave this reason.
        None if reason == Some(Doubt::PidAmbiguous.name()) => Some(memory.version),
        None => None,
    };
    let facts = StoredFacts {
        socket: memory.socket,
        own_socket: memory.seen_bound,
        version: memory.version,
        contested,
        stuck: memory.stuck,
        lock_file: memory.lock_file.map(u64::from),
        inheritance: memory.terms.as_ref().and_then(|terms| terms.inheritance),
    };
    let owner = memory.owner.as_ref().map(|owner| {
        (owner.process, pid_view(owner.boot, owner.pid_namespace, owner.boottime_offset_ns))
    });
    StoredSession {
        generation: view.generation,
        kind: memory.kind,
        path: memory.path.0.0.clone(),
        info,
        state,
        age: view.since.age(),
        owner,
        facts,
        exclusion: memory.exclusion(),
        slot: view.slot.unwrap_or(0),
        has_dubious_start_time: memory.named_start.is_some_and(start_time::may_be_wall_clock_time),
    }
}

/// Returns the boot and the namespaces in which this monitor sees processes.
pub fn own_pid_view() -> PidView {
    pid_view(*BOOT, HOST.pid_namespace, HOST.boottime_offset_ns)
}

fn pid_view(boot: u64, pid_namespace: u64, boottime_offset_ns: i64) -> PidView {
    // A boot id that could not be read is empty.
    let boot = if boot == digest(&[b""]) { None } else { Some(boot) };
    PidView { boot, pid_namespace, boottime_offset_ns }
}

/// Returns an owner as it is stored, with the boot and the namespaces in which its pid has a meaning.
pub fn known_owner(
    process: Process,
    is_another_users: bool,
    cgroup: Option<Arc<str>>,
) -> KnownOwner {
    KnownOwner {
        process,
        boot: *BOOT,
        pid_namespace: HOST.pid_namespace,
        boottime_offset_ns: HOST.boottime_offset_ns,
        foreign: is_another_users,
        cgroup,
    }
}
