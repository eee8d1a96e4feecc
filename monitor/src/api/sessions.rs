//! The routes about one session: looking it up, waiting for it to end, and *reaping* it, which is
//! an operator's order to remove files that the monitor would otherwise keep.
//!
//! A session is named by its registry and its id. Several can have one name: those of different
//! users, and successive runs of a program, which their *generation* numbers tell apart.
//!
//! The answer is read from the event store's table. That may be a moment out of date, so the user's
//! worker thread is first asked to check the session. If a living session could have been missed,
//! the reply is an error that means "cannot tell", and never "dead" or "unknown".

use std::{cmp::Reverse, time::Duration};

use arcstr::ArcStr;
use axum::{
    extract::{Path, Query, State},
    http::StatusCode,
};
use presenced_api::{
    Actor, LOCAL, View, is_other_log,
    request::{LookUp, Until},
};
use presenced_core::{Doubt, EXIT_WAIT};
use presenced_server::request::Name;

use super::{Caller, Error, Reply, WithMonitor, find_registry, json};
use crate::{
    events::Reason,
    evidence::process::Stat,
    monitor::{Handle, Monitor},
    pool::Refusal,
};

/// Serves `GET /v1/sessions/{registry}/{id}`. With `wait`, it replies when the session ends or the
/// timeout passes, whichever comes first.
pub async fn look_up(
    State(monitor): WithMonitor,
    caller: Caller,
    Path((name, id)): Name,
    Query(query): Query<LookUp>,
) -> Reply {
    let handle = find_registry(&monitor, &name)?;
    // A monitor that has lost its state may have given that generation to another session.
    if is_other_log(query.log.as_deref(), monitor.services.event_store.log_id.as_deref()) {
        return Err(Refusal::NotFound.into());
    }
    let mut view = match query.generation {
        Some(generation) => find_generation(&monitor, &handle, &id, generation, caller).await?,
        None => find(&monitor, &handle, &id, caller).await?,
    };
    if let Some(until) = query.wait {
        // A client that was refused a claim, and waits here for its holder, gets a place in the queue.
        let _place = match caller.peer.pid {
            Some(pid) if name == LOCAL => handle.stand_by(id, view.uid, pid).await,
            _ => None,
        };
        let timeout = query.timeout.map_or(Duration::MAX, |period| period.0);
        let _ = tokio::time::timeout(timeout, wait(&monitor, &view, until)).await;
        view = latest(&monitor, view);
    }
    // A worker that is stuck in a filesystem would not notice a death, so "alive" cannot be
    // trusted.
    if view.state != presenced_api::State::Dead && handle.is_stalled(Some(view.uid)) {
        view.state = presenced_api::State::Indeterminate;
        view.reason = Some(Doubt::RegistryStalled.name().into());
    }
    Ok(json(StatusCode::OK, &caller.shown(&view)))
}

/// Returns once the session has ended. With `Until::Exited`, it then also waits for the owner's
/// exit status, which can come later. Each channel signals by closing, so its error is expected.
async fn wait(monitor: &Monitor, view: &View, until: Until) {
    let mut ending = monitor.services.event_store.lock().ending_of(view);
    let _ = ending.changed().await;
    if until == Until::Exited {
        let mut exit_wait = monitor.services.event_store.lock().exit_wait_of(view);
        // The worker closes this channel. The timeout is for a worker that is stuck.
        let _ = tokio::time::timeout(EXIT_WAIT, exit_wait.changed()).await;
    }
}

/// Serves `POST /v1/sessions/{registry}/{id}/reap`.
pub async fn reap(State(monitor): WithMonitor, caller: Caller, Path((name, id)): Name) -> Reply {
    let handle = find_registry(&monitor, &name)?;
    let caller = caller.acting()?;
    // A search fails if it may have missed a living session. That matters only if it found none,
    // because a session that is known can be reaped all the same.
    let searched = handle.search(id.clone(), caller.scope).await;
    let view = match best_match(&monitor, &handle, &id, caller)? {
        Some(view) => view,
        None => return Err(searched.err().unwrap_or(Refusal::NotFound).into()),
    };
    // The events of the removal will name the caller as the operator who ordered it.
    handle.reap(id.clone(), view.uid, actor(caller)).await?;
    Ok(json(StatusCode::OK, &caller.shown(&latest(&monitor, view))))
}

/// Describes the calling process, for the `by` field of events.
fn actor(Caller { peer, .. }: Caller) -> Actor {
    let comm = peer.pid.and_then(|pid| Stat::read(pid).ok()).map(|stat| stat.comm);
    Actor { pid: peer.pid, uid: peer.uid, comm }
}

/// Returns the session as the table has it now, or `view` itself if the table has dropped it.
fn latest(monitor: &Monitor, view: View) -> View {
    let event_store = monitor.services.event_store.lock();
    match event_store.table.get(&view) {
        Some(row) => row.session.clone(),
        None => view,
    }
}

/// Returns the session with this id and generation, after a new check unless it has ended.
async fn find_generation(
    monitor: &Monitor,
    handle: &Handle,
    id: &ArcStr,
    generation: u64,
    caller: Caller,
) -> Result<View, Error> {
    let view = {
        let event_store = monitor.services.event_store.lock();
        let mut rows = event_store.table.named(&handle.registry.name, id, caller.scope);
        rows.find(|row| row.session.generation == generation).map(|row| row.session.clone())
    };
    let view = view.ok_or(Refusal::NotFound)?;
    if view.state != presenced_api::State::Dead {
        // If this fails because the worker is stuck, `look_up` reports the session as
        // indeterminate.
        let _ = handle.recheck(id.clone(), view.uid).await;
    }
    Ok(latest(monitor, view))
}

/// Returns the best session with this id, after a new check. It gives a dead session, or says that
/// there is none, only if no living one can have been missed.
async fn find(
    monitor: &Monitor,
    handle: &Handle,
    id: &ArcStr,
    caller: Caller,
) -> Result<View, Error> {
    let best = || best_match(monitor, handle, id, caller);
    let is_alive = |view: &View| view.state == presenced_api::State::Alive;
    // The cheap way is tried first: it asks one worker, and waits for no directory to be listed.
    let was_checked = match (best().ok().flatten().filter(is_alive), caller.scope) {
        (Some(known), _) => handle.recheck(id.clone(), known.uid).await.is_ok(),
        (None, Some(uid)) => handle.recheck_after_inotify(id.clone(), uid).await.is_ok(),
        (None, None) => false,
    };
    // A session that is alive is the best answer, whatever the unread files may hold.
    if was_checked && let Some(view) = best()?.filter(is_alive) {
        return Ok(view);
    }
    let searched = handle.search(id.clone(), caller.scope).await;
    let view = best()?;
    let seems_gone = view.as_ref().is_none_or(|view| view.state == presenced_api::State::Dead);
    // Claims have no files to be found, so even a failed search cannot have missed one.
    let is_claim = *handle.registry.name == *LOCAL;
    if seems_gone && !is_claim {
        searched?;
    }
    Ok(view.ok_or(Refusal::NotFound)?)
}

/// Chooses among the sessions with this id: alive before indeterminate before dead, and then the
/// newest. It fails with `ambiguous` if the caller sees several users who have the id.
fn best_match(
    monitor: &Monitor,
    handle: &Handle,
    id: &ArcStr,
    caller: Caller,
) -> Result<Option<View>, Error> {
    let event_store = monitor.services.event_store.lock();
    let mut rows: Vec<_> =
        event_store.table.named(&handle.registry.name, id, caller.scope).collect();
    // Another user's session does not count once it has ended and its files have been dealt with.
    if let Some(unfinished) = rows.iter().find(|row| row.memory.finished().is_none()) {
        let uid = unfinished.session.uid;
        if rows.iter().any(|row| row.session.uid != uid && row.memory.finished().is_none()) {
            return Err(Error::ambiguous());
        }
        rows.retain(|row| row.session.uid == uid);
    }
    let views = rows.iter().map(|row| &row.session);
    Ok(views.min_by_key(|view| (view.state, Reverse(view.generation))).cloned())
}
