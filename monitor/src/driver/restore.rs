//! Reads the rows that an earlier run of the monitor has stored, in the form in which the engine takes
//! them up. `row.rs` goes the other way.
//!
//! A *row* is one stored session, and the *engine* is the part that judges sessions. A stored pid
//! has a meaning only in the boot and the namespaces in which it was seen, so those are stored with
//! it.

use std::sync::Arc;

use presenced_api::{State, WITHDRAWN};
use presenced_core::{Doubt, NamedHost, SessionInfo, StoredFacts, StoredSession, StoredState};

use super::tools::Tools;
use crate::{
    events::{Reason, Row},
    registry::start_time,
};

/// Returns this user's stored sessions that still have files to be watched or removed.
pub fn stored_rows(uid: u32, tools: &Tools) -> Vec<Arc<Row>> {
    let store = tools.services.event_store.lock();
    store.table.unfinished(&tools.registry().name, Some(uid)).cloned().collect()
}

pub fn stored_session(row: &Row) -> StoredSession {
    let Row { session: view, memory } = row;
    let uncommon = memory.uncommon.as_deref().cloned().unwrap_or_default();
    let reason = view.reason.as_deref();
    let info = SessionInfo {
        id: view.id.clone(),
        pid: memory.named_pid,
        pid_namespace: None,
        start_time: uncommon.named_start,
        endpoint: row.endpoint(),
        starting: false,
        host: if memory.other_host { NamedHost::Other } else { NamedHost::Unnamed },
    };
    let state = match view.state {
        State::Alive => StoredState::Alive,
        State::Indeterminate => StoredState::Indeterminate(view.since.age()),
        State::Dead if reason == Some(WITHDRAWN) => StoredState::Withdrawn,
        State::Dead => StoredState::Dead,
    };
    let contested = match uncommon.contested {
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
        lock_file: uncommon.lock_file.map(u64::from),
        inheritance: memory.terms().and_then(|terms| terms.inheritance),
    };
    let owner = memory.owner.as_ref().map(|owner| (owner.process, owner.view()));
    StoredSession {
        generation: view.generation,
        kind: memory.kind,
        path: row.path(),
        info,
        state,
        age: view.since.age(),
        owner,
        facts,
        exclusion: memory.exclusion(),
        slot: view.slot.unwrap_or(0),
        has_dubious_start_time: uncommon
            .named_start
            .is_some_and(start_time::may_be_wall_clock_time),
    }
}
