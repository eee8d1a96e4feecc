//! Makes the row that the event store keeps for a session: what the API shows of it, and what the next
//! run of the monitor needs in order to know it again. `restore.rs` goes the other way.

use std::num::NonZeroU64;

use arcstr::ArcStr;
use presenced_api::{
    State, Time, View, WITHDRAWN,
    text::{BytePath, ShownPath},
};
use presenced_core::{Kind, NamedHost, Session};

use super::details::{Details, Profile};
use crate::events::{ClaimTerms, Memory, Row, UncommonFacts};

pub fn make(
    registry: &ArcStr,
    session: &Session,
    details: &Details,
    state: State,
    reason: Option<ArcStr>,
) -> Row {
    let profile = details.profile();
    let earlier = details.row().map(|row| &row.session);
    let since = match earlier {
        Some(earlier) if earlier.state == state => earlier.since,
        _ => Time::now(),
    };
    let is_record = session.kind() == Kind::Record;
    let mut view = View {
        registry: registry.clone(),
        id: session.info().id.clone(),
        generation: earlier.map_or(0, |view| view.generation),
        predecessor: earlier.and_then(|view| view.predecessor),
        state,
        reason,
        uid: session.uid(),
        pid: pid_of(session, &profile),
        comm: profile.comm.clone(),
        cwd: profile.cwd.clone(),
        started: profile.started,
        endpoint: session.info().endpoint.clone().map(|path| ShownPath(BytePath(path))),
        record: if is_record { Some(ShownPath(BytePath(session.path().clone()))) } else { None },
        since,
        meta: profile.meta.clone(),
        slot: profile.slot,
        unresponsive: if state == State::Dead {
            None
        } else {
            earlier.and_then(|v| v.unresponsive)
        },
        exit: earlier.and_then(|view| view.exit.clone()),
        outcome: earlier.and_then(|view| view.outcome),
    };
    // A dead inherited claim shows the outcome of its first owner that failed, so it names that one.
    let has_died = state == State::Dead && view.reason.as_deref() != Some(WITHDRAWN);
    if has_died && let Some(failed) = &profile.failed_process {
        view.pid = Some(failed.pid);
        view.comm = failed.comm.clone();
    }
    Row { session: view, memory: memory_of(session, profile, details.began) }
}

/// Returns the owner's pid, or until an owner is found, the pid that the record names.
pub fn pid_of(session: &Session, profile: &Profile) -> Option<u32> {
    profile.owner.as_ref().map(|owner| owner.process.pid).or(session.info().pid)
}

fn memory_of(session: &Session, profile: Profile, began: u64) -> Memory {
    let info = session.info();
    let facts = session.stored_facts();
    let terms = ClaimTerms {
        heartbeat: profile.heartbeat,
        inheritance: facts.inheritance,
        failure: profile.failure,
        failed_process: profile.failed_process,
        proxy_for: profile.proxy_for,
        tree: profile.tree,
        exclusion: profile.exclusion,
        was_unused: profile.was_unused,
    };
    let uncommon = UncommonFacts {
        named_start: info.start_time,
        contested: facts.contested.and_then(NonZeroU64::new),
        lock_file: facts.lock_file.and_then(NonZeroU64::new),
        terms: if terms == ClaimTerms::default() { None } else { Some(Box::new(terms)) },
        finished: None,
    };
    Memory {
        kind: session.kind(),
        named_pid: info.pid,
        owner: profile.owner,
        socket: facts.socket,
        seen_bound: facts.own_socket,
        version: facts.version,
        began,
        stuck: facts.stuck,
        other_host: info.host == NamedHost::Other,
        uncommon: uncommon.boxed(),
    }
}
