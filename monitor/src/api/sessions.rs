//! Selection, looking up, waiting for and reaping sessions.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use axum::{
    extract::{Path, Query, State},
    http::StatusCode,
};
use presenced_core::Doubt;
use serde::{Deserialize, Serialize};

use super::{Caller, Error, Reply, WithMonitor, json, worker};
use crate::{
    config::Period,
    events::{self, View, Words},
    monitor::Monitor,
    worker::{Handle, Refusal},
};

pub type Name = Path<(String, Arc<str>)>;

#[derive(Deserialize)]
pub struct Selection {
    registry: Option<String>,
    state: Option<String>,
}

pub async fn list(
    State(monitor): WithMonitor,
    caller: Caller,
    Query(query): Query<Selection>,
) -> Reply {
    #[derive(Serialize)]
    struct SessionList<'a> {
        seq: u64,
        sessions: Vec<&'a View>,
    }
    let registry = query.registry.filter(|name| !name.is_empty());
    if let Some(registry) = &registry {
        worker(&monitor, registry)?.scanned().await?;
    }
    let state = query.state.filter(|name| !name.is_empty()).map(|name| {
        let unknown = |_| Error::bad_request("`state` is one of alive, indeterminate and dead");
        <events::State as clap::ValueEnum>::from_str(&name, false).map_err(unknown)
    });
    let state = state.transpose()?;
    let wanted = |view: &View| {
        caller.sees(view.uid)
            && registry.as_deref().is_none_or(|name| *name == *view.registry)
            && state.map_or(view.state != events::State::Dead, |state| state == view.state)
    };
    let (seq, rows) = {
        let journal = monitor.services.journal.lock();
        (
            journal.seq,
            journal.table.rows().filter(|row| wanted(&row.session)).cloned().collect::<Vec<_>>(),
        )
    };
    Ok(json(
        StatusCode::OK,
        &SessionList { seq, sessions: rows.iter().map(|row| &row.session).collect() },
    ))
}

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
    Path((registry, id)): Name,
    Query(query): Query<Waiting>,
) -> Reply {
    let worker = worker(&monitor, &registry)?;
    let checked = worker.check(id.clone(), caller.scope).await;
    let mut view = match (best(&monitor, &worker, &id, caller), checked) {
        (Err(_), Err(stalled)) => return Err(stalled.into()),
        (view, _) => view?,
    };
    if let Some(Until::Ended) = query.wait {
        let mut ending = monitor.services.journal.lock().ending_of(&view);
        let _ = tokio::time::timeout(
            query.timeout.map_or(Duration::MAX, |period| period.0),
            ending.changed(),
        )
        .await;
        view = latest(&monitor, view);
    }
    if view.state != events::State::Dead && worker.is_stalled() {
        (view.state, view.reason) =
            (events::State::Indeterminate, Some(Doubt::RegistryStalled.name().into()));
    }
    Ok(json(StatusCode::OK, &view))
}

pub async fn reap(
    State(monitor): WithMonitor,
    caller: Caller,
    Path((registry, id)): Name,
) -> Reply {
    let worker = worker(&monitor, &registry)?;
    worker.check(id.clone(), caller.scope).await?;
    let view = best(&monitor, &worker, &id, caller)?;
    worker.reap(id.clone(), view.uid, caller.actor()).await??;
    Ok(json(StatusCode::OK, &latest(&monitor, view)))
}

fn latest(monitor: &Monitor, view: View) -> View {
    monitor.services.journal.lock().table.get(&view).map_or(view.clone(), |row| row.session.clone())
}

/// Of the sessions with this id, the one in the best state, and of those the newest.
fn best(monitor: &Monitor, worker: &Handle, id: &Arc<str>, caller: Caller) -> Result<View, Error> {
    let journal = monitor.services.journal.lock();
    let rows: Vec<_> = journal
        .table
        .named(&worker.registry.name, id)
        .filter(|row| caller.sees(row.session.uid))
        .collect();
    let best = rows
        .iter()
        .map(|row| &row.session)
        .min_by_key(|view| (view.state, Reverse(view.generation)));
    let best = best.ok_or(Refusal::NotFound)?;
    // Another user's session that is over and done with does not count.
    if rows.iter().any(|row| row.session.uid != best.uid && row.memory.finished.is_none()) {
        return Err(Error::new(
            StatusCode::CONFLICT,
            "ambiguous",
            "several users have this id: name one's uid",
        ));
    }
    Ok(best.clone())
}
