//! The fleet's routes for listing sessions, looking one up, and waiting for it to end.
//!
//! They answer from the *replica*, this host's copy of etcd's keys, in which a *row* is one session
//! on one host. Several rows can have the same registry and id. Their user, their host and their
//! *generation*, a number that is new for each run of a program, tell them apart.

use std::{borrow::Cow, cmp::Reverse, sync::Arc, time::Duration};

use axum::{
    Extension,
    extract::{Path, Query, State},
    http::StatusCode,
};
use presenced_api::{
    request::{LookUp, Until},
    text::json_line,
};
use presenced_core::EXIT_WAIT;
use presenced_server::{
    Account, Caller, Error, Reply, listing,
    request::{Name, Selection},
};
use tokio::time::timeout;

use super::{FleetSession, OnHost, WithFleet, no_etcd, unavailable};
use crate::{
    event::HOST_UNREACHABLE,
    fleet::Fleet,
    replica::{Replica, Row, RowKey},
};

pub async fn list(
    State(fleet): WithFleet,
    Extension(account): Extension<Arc<Account>>,
    caller: Caller,
    Query(query): Query<Selection>,
    Query(on): Query<OnHost>,
) -> Reply {
    let is_state_listed = query.states()?;
    let permit = account.listing().await;
    fleet.catch_up_and_check_names(query.registry(), on.name()).await?;
    let (seq, mut rows): (_, Vec<_>) = {
        let replica = fleet.replica.borrow();
        let is_selected = |row: &&Arc<Row>| {
            on.admits(row) && query.registry().is_none_or(|name| *name == *row.session.registry)
        };
        // `view` makes a changed copy only if the row's host is unreachable.
        let as_shown = |row: &Arc<Row>| match replica.view(row) {
            Cow::Borrowed(_) => row.clone(),
            Cow::Owned(session) => Row { host: row.host.clone(), session }.into(),
        };
        let rows = replica.table.rows(caller.scope).filter(is_selected).map(as_shown);
        (replica.history.seq, rows.filter(|row| is_state_listed(row.session.state)).collect())
    };
    rows.sort_by(|a, b| sort_key(a).cmp(&sort_key(b)));
    let line = move |row: &Arc<Row>| {
        json_line(&FleetSession {
            host: &row.host,
            session: &caller.shown(&row.session),
            held_for_ms: None,
        })
    };
    Ok(listing::reply(seq, rows, line, permit).await)
}

fn sort_key(row: &Row) -> (&str, &str, &str) {
    (&row.host, &row.session.registry, &row.session.id)
}

pub async fn look_up(
    State(fleet): WithFleet,
    caller: Caller,
    Path((registry, id)): Name,
    Query(query): Query<LookUp>,
    Query(on): Query<OnHost>,
) -> Reply {
    let find = || {
        let replica = fleet.replica.borrow();
        let mut rows = replica.table.named(&registry, &id, caller.scope);
        rows.retain(|row| {
            on.admits(row) && query.generation.is_none_or(|g| g == row.session.generation)
        });
        best_match(&replica, &rows)
    };
    // Two answers are certain without asking etcd: that a given generation has ended, and that a
    // claim is held while this host's lease still covers it.
    let is_certain = |row: &Arc<Row>| {
        (query.generation.is_some() && row.has_ended())
            || fleet.held_for_ms(&fleet.replica.borrow(), row).is_some()
    };
    let mut row = find().ok().flatten();
    if !row.as_ref().is_some_and(is_certain) {
        let catching_up = fleet.catch_up_and_check_names(Some(&registry), on.name());
        if let Some(row) = &row
            && query.generation.is_some()
        {
            unless_lost_early(&fleet, &row.key(), catching_up).await?;
        } else {
            catching_up.await?;
        }
        row = find()?;
    }
    let Some(row) = row else {
        let is_reachable = |host: &str| {
            fleet.replica.borrow().hosts.get(host).is_some_and(|host| host.value.lost.is_none())
        };
        // An unreachable host may have begun such a session since, so the answer is "cannot tell".
        if query.generation.is_none()
            && let Some(host) = on.name()
            && !is_reachable(host)
        {
            let message = format!("{host} is unreachable, and may have it");
            return Err(unavailable(HOST_UNREACHABLE, message));
        }
        return Err(Error::unknown_session());
    };
    let key = row.key();
    let latest = || fleet.replica.borrow().table.get(&key).cloned();
    if let Some(until) = query.wait {
        let limit = query.timeout.map_or(Duration::MAX, |period| period.0);
        tokio::select! {
            biased;
            () = wait(&fleet, &key, until) => {}
            () = fleet.until_out_of_date() => {}
            () = tokio::time::sleep(limit) => {}
        }
        // The wait was cut short, so the replica must be up to date before it says that the session
        // lives.
        if !latest().is_some_and(|row| row.has_ended() || is_certain(&row)) {
            if *fleet.is_stopping.borrow() {
                return Err(no_etcd("presenced-fleet is stopping"));
            }
            unless_lost_early(&fleet, &key, fleet.catch_up_and_check_names(None, None)).await?;
        }
    }
    fleet.reply(StatusCode::OK, &*latest().ok_or_else(Error::unknown_session)?, caller)
}

/// Runs `catching_up`, unless this host declares the claim at `key` lost meanwhile. It does that when
/// etcd is out of reach, so the holder must not wait for etcd to hear of it.
async fn unless_lost_early(
    fleet: &Fleet,
    key: &RowKey,
    catching_up: impl Future<Output = Result<(), Error>>,
) -> Result<(), Error> {
    tokio::select! {
        biased;
        () = fleet.until(|replica| replica.has_early_loss_at(key)) => Ok(()),
        result = catching_up => result,
    }
}

/// Chooses among rows: alive before indeterminate before dead, and then the newest. It fails with
/// `ambiguous` if another user also has one that has not ended.
fn best_match(replica: &Replica, rows: &[&Arc<Row>]) -> Result<Option<Arc<Row>>, Error> {
    let rank = |row: &&&Arc<Row>| {
        (replica.view(row).state, Reverse((row.session.since, row.session.generation)))
    };
    let Some(best) = rows.iter().min_by_key(rank) else { return Ok(None) };
    if rows.iter().any(|row| row.session.uid != best.session.uid && !row.has_ended()) {
        return Err(Error::ambiguous());
    }
    Ok(Some(Arc::clone(best)))
}

/// Returns once the session has ended, and with `Until::Exited` once it has an outcome or can no
/// longer get one.
async fn wait(fleet: &Fleet, key: &RowKey, until: Until) {
    fleet.until(|replica| replica.table.get(key).is_none_or(|row| row.has_ended())).await;
    if until != Until::Exited {
        return;
    }
    let Some(ended) = fleet.replica.borrow().table.get(key).cloned() else { return };
    // The owner of a session that was found dead had already gone, so no exit status can follow.
    if ended.session.reason.as_deref() == Some("found-dead") {
        return;
    }
    let has_outcome =
        |replica: &Replica| replica.table.get(key).is_none_or(|row| row.session.outcome.is_some());
    let time_left = EXIT_WAIT.saturating_sub(ended.session.since.age());
    let _ = timeout(time_left, fleet.until(has_outcome)).await;
}
