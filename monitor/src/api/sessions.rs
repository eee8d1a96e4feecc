//! Looking up, waiting for and reaping sessions.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use axum::{
    extract::{Path, Query, State},
    http::StatusCode,
};
use presenced_core::Doubt;
use serde::Deserialize;

use super::{Caller, Error, Reply, WithMonitor, json, registry};
use crate::{
    config::{LOCAL, Period},
    events::{self, View, Words},
    monitor::Monitor,
    worker::{Handle, Refusal},
};

pub type Name = Path<(String, Arc<str>)>;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Until {
    Ended,
}

#[derive(Deserialize)]
pub struct Waiting {
    wait: Option<Until>,
    timeout: Option<Period>,
}

pub async fn look_up(
    State(monitor): WithMonitor,
    caller: Caller,
    Path((name, id)): Name,
    Query(query): Query<Waiting>,
) -> Reply {
    let handle = registry(&monitor, &name)?;
    let mut view = find(&monitor, &handle, &id, caller).await?;
    if let Some(Until::Ended) = query.wait {
        let mut ending = monitor.services.journal.lock().ending_of(&view);
        let _ = tokio::time::timeout(
            query.timeout.map_or(Duration::MAX, |period| period.0),
            ending.changed(),
        )
        .await;
        view = latest(&monitor, view);
    }
    if view.state != events::State::Dead && handle.is_stalled(Some(view.uid)) {
        (view.state, view.reason) =
            (events::State::Indeterminate, Some(Doubt::RegistryStalled.name().into()));
    }
    Ok(json(StatusCode::OK, &view))
}

pub async fn reap(State(monitor): WithMonitor, caller: Caller, Path((name, id)): Name) -> Reply {
    let handle = registry(&monitor, &name)?;
    // The dead are what it is for, so a search that falls short does not stop it.
    let searched = handle.search(id.clone(), caller.scope).await;
    let view = match best(&monitor, &handle, &id, caller)? {
        Some(view) => view,
        None => return Err(searched?.err().unwrap_or(Refusal::NotFound).into()),
    };
    handle.reap(id.clone(), view.uid, caller.actor()).await??;
    Ok(json(StatusCode::OK, &latest(&monitor, view)))
}

fn latest(monitor: &Monitor, view: View) -> View {
    monitor.services.journal.lock().table.get(&view).map_or(view.clone(), |row| row.session.clone())
}

/// The session, checked now. It is called gone only if no living one can have been missed.
async fn find(
    monitor: &Monitor,
    handle: &Handle,
    id: &Arc<str>,
    caller: Caller,
) -> Result<View, Error> {
    let best = || best(monitor, handle, id, caller);
    let is_alive = |view: &View| view.state == events::State::Alive;
    let is_fresh = match (best().ok().flatten().filter(is_alive), caller.scope) {
        (Some(known), _) => handle.recheck(id.clone(), known.uid).await.is_ok(),
        (None, Some(uid)) => handle.recheck_newest(id.clone(), uid).await.is_ok(),
        (None, None) => false,
    };
    // No file that is yet to be read can better this answer.
    if is_fresh && let Some(view) = best()?.filter(is_alive) {
        return Ok(view);
    }
    let searched = handle.search(id.clone(), caller.scope).await;
    let view = best()?;
    // Every claim is in the table.
    if view.as_ref().is_none_or(|view| view.state == events::State::Dead)
        && *handle.registry.name != *LOCAL
    {
        searched??;
    }
    Ok(view.ok_or(Refusal::NotFound)?)
}

/// Of the sessions with this id, the one in the best state, and of those the newest.
fn best(
    monitor: &Monitor,
    handle: &Handle,
    id: &Arc<str>,
    caller: Caller,
) -> Result<Option<View>, Error> {
    let journal = monitor.services.journal.lock();
    let rows: Vec<_> = journal.table.named(&handle.registry.name, id, caller.scope).collect();
    let views = rows.iter().map(|row| &row.session);
    let Some(best) = views.min_by_key(|view| (view.state, Reverse(view.generation))) else {
        return Ok(None);
    };
    // Another user's session that is over and done with does not count.
    if rows.iter().any(|row| row.session.uid != best.uid && row.memory.finished.is_none()) {
        return Err(Error::new(
            StatusCode::CONFLICT,
            "ambiguous",
            "several users have this id: name one's uid",
        ));
    }
    Ok(Some(best.clone()))
}
