//! Tests of the engine's smaller parts, each by itself. Whatever needs files or processes is tested
//! through the whole engine, in `tests/simulation/scenarios`.

mod catch_up;
mod claims;
mod discovery;
mod holds;
mod indexes;
mod leftovers;
mod periodic;
mod queue;
mod reaps;
mod routing;
mod scheduler;
mod skipped;
mod stored;
mod unreadable;

use alloc::{format, string::String, sync::Arc, vec::Vec};

use super::scheduler::Scheduler;
use crate::{
    CarryOver, Config, DirectoryState, FileKind, FileState, HiddenFile, Inspection, Kind, Moment,
    Origin, PidView, Session, SessionInfo, StoredFacts, StoredSession, StoredState,
    test_support::{OWNER, RulesBySuffix, UID, path},
};

fn config() -> Config {
    Config {
        rules: Arc::new(RulesBySuffix),
        session_limit: 10,
        check_interval: None,
        is_one_pass: false,
    }
}

fn session(kind: Kind, file: &str, id: &str) -> Session {
    let info = SessionInfo { id: id.into(), pid: Some(7), ..SessionInfo::default() };
    Session::new(UID, path(file), kind, info, CarryOver::default(), Moment::ZERO)
}

const VIEW: PidView = PidView { boot: Some(1), pid_namespace: 1, boottime_offset_ns: 0 };

/// Returns a living session with the id `a`, which `OWNER` owns.
fn stored(kind: Kind, file: &str) -> StoredSession {
    StoredSession {
        generation: 1,
        kind,
        path: path(file),
        info: SessionInfo { id: "a".into(), pid: Some(OWNER.pid), ..SessionInfo::default() },
        state: StoredState::Alive,
        age: core::time::Duration::ZERO,
        owner: Some((OWNER, VIEW)),
        facts: StoredFacts::default(),
        exclusion: Default::default(),
        slot: 0,
        has_dubious_start_time: false,
    }
}

fn restore(stored: StoredSession) -> Session {
    Session::restore(UID, stored, VIEW, Moment::ZERO)
}

fn restored(kind: Kind, file: &str, facts: StoredFacts) -> Session {
    restore(StoredSession { facts, ..stored(kind, file) })
}

/// Returns the file that was at `original` until the reaper hid it.
fn hidden(original: &str, kind: FileKind) -> HiddenFile {
    HiddenFile {
        kind,
        origin: Origin::Autonomous,
        version: 1,
        path: path(&format!("{original}.hidden")),
        original: Some(path(original)),
        lock_directory: None,
    }
}

/// Returns an inspection that has found nothing.
fn inspection() -> Inspection {
    Inspection {
        owner: None,
        file: FileState::Missing,
        may_be_record: false,
        directory: DirectoryState::Missing,
        main_file_may_exist: false,
        original_name_is_taken: false,
    }
}

/// Takes the actions that have been emitted, as text. An event about a file is given only by its name.
fn take_actions(scheduler: &mut Scheduler) -> Vec<String> {
    let mut actions = Vec::new();
    while let Some(action) = scheduler.pop_action() {
        let text = format!("{action:?}");
        actions.push(if text.starts_with("LogKept") { "LogKept".into() } else { text });
    }
    actions
}
