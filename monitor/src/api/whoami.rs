//! `GET /v1/whoami`, which tells a process under which session it runs.
//!
//! A hook or an MCP server needs that to act for its agent. It cannot work that out by itself, because
//! its pids may be those of a container.

use axum::{extract::State, http::StatusCode};
use presenced_api::{LOCAL, View, reply::Whoami};
use presenced_core::Process;

use super::{Caller, Reply, WithMonitor, has_caught_up, json, pid_of};
use crate::{
    evidence::process::{self, Pids, Stat},
    monitor::Monitor,
    pool::Refusal,
};

pub async fn whoami(State(monitor): WithMonitor, caller: Caller) -> Reply {
    let pid = pid_of(caller)?;
    // An agent may have announced itself only a moment before it started the caller.
    let has_seen_all = has_caught_up(&monitor, caller.peer.uid).await;
    let own = Stat::read(pid).map_err(Refusal::Failed)?.process;
    let mut candidates = vec![own];
    candidates.extend(process::ancestors(own));

    let mut reply = Whoami { session: None, pid: None };
    if let Some((session, owner)) = nearest_session(&monitor, caller.peer.uid, &candidates) {
        reply.session = Some(session);
        reply.pid = pid_as_seen_by(own, owner);
    } else if !has_seen_all {
        return Err(Refusal::Behind.into());
    }
    Ok(json(StatusCode::OK, &reply))
}

/// Returns the session of the first of `candidates` that owns one. Claims do not count, since an agent
/// and its children take them as they work. Nor do other users' sessions, whose records may name any pid.
fn nearest_session(monitor: &Monitor, uid: u32, candidates: &[Process]) -> Option<(View, Process)> {
    let event_store = monitor.services.event_store.lock();
    let mut found = Vec::new();
    for row in event_store.table.rows(Some(uid)) {
        if row.session.state != presenced_api::State::Dead
            && *row.session.registry != *LOCAL
            && let Some(owner) = &row.memory.owner
            && let Some(distance) = candidates.iter().position(|it| *it == owner.process)
        {
            found.push((distance, &row.session));
        }
    }
    // Of one process's several sessions, the newest is the one that lists its tree.
    let (distance, session) = found
        .into_iter()
        .min_by_key(|(distance, session)| (*distance, std::cmp::Reverse(session.generation)))?;
    Some((session.clone(), candidates[distance]))
}

/// Returns the pid of `ancestor` in the pid namespace of `viewer`, if it has one there.
fn pid_as_seen_by(viewer: Process, ancestor: Process) -> Option<u32> {
    let depth = Pids::read(viewer.pid).ok()?.pids.len();
    Pids::read(ancestor.pid).ok()?.pids.get(depth - 1).copied()
}
