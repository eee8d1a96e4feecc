//! The fleet's route for looking one session up, and for waiting until it ends.
//!
//! It answers from the *replica*, this host's copy of etcd's keys, in which a *row* is one session
//! on one host. Several rows can have the same registry and id. Their user, their host and their
//! *generation*, a number that is new for each run of a program, tell them apart.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use axum::{
    extract::{Path, Query, State},
    http::StatusCode,
};
use presenced_api::request::{LookUp, Until};
use presenced_core::EXIT_WAIT;
use presenced_fleet_core::{
    CLIENT_TIMEOUT, Engine, HOST_UNREACHABLE, Refusal, Replica, Row, RowKey,
};
use presenced_server::{Caller, Error, Reply, json, request::Name};
use tokio::time::{sleep, timeout};

use super::{
    refusals::{error_for, unavailable},
    scope::{OnHost, catch_up_and_check_names},
    session::FleetSession,
};
use crate::fleet::{Fleet, WithFleet};

pub async fn look_up(
    State(fleet): WithFleet,
    caller: Caller,
    Path((registry, id)): Name,
    Query(query): Query<LookUp>,
    Query(on): Query<OnHost>,
) -> Reply {
    let find = || {
        let engine = fleet.engine_now();
        let mut rows = engine.replica().table.named(&registry, &id, caller.scope);
        rows.retain(|row| {
            on.admits(row) && query.generation.is_none_or(|g| g == row.session.generation)
        });
        best_match(engine.replica(), &rows)
    };
    // Two answers need no word from etcd: that a given generation has ended, and whether a claim of
    // this host is still held. So a holder is answered even while its host is cut off.
    let needs_no_etcd = |row: &Arc<Row>| {
        (query.generation.is_some() && row.has_ended()) || fleet.engine().holds(&row.key())
    };
    let mut row = find().ok().flatten();
    if !row.as_ref().is_some_and(needs_no_etcd) {
        catch_up_and_check_names(&fleet, Some(&registry), on.name()).await?;
        row = find()?;
    }
    let Some(row) = row else {
        // An unreachable host may have begun such a session since, so the answer is "cannot tell".
        if query.generation.is_none()
            && let Some(host) = on.name()
            && !is_reachable(fleet.engine().replica(), host)
        {
            let message = format!("{host} is unreachable, and may have it");
            return Err(unavailable(HOST_UNREACHABLE, message));
        }
        return Err(Error::unknown_session());
    };
    let key = row.key();
    if let Some(until) = query.wait {
        wait(&fleet, &key, until, query.timeout.map_or(Duration::MAX, |period| period.0)).await?;
    }
    reply(&fleet, &key, caller).await
}

fn is_reachable(replica: &Replica, host: &str) -> bool {
    replica.hosts.get(host).is_some_and(|host| host.value.lost.is_none())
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

fn has_ended(engine: &Engine, key: &RowKey) -> bool {
    engine.replica().table.get(key).is_none_or(|row| row.has_ended())
}

/// Waits for the session's end, or for `limit`. It fails if it cannot tell that the session lives.
async fn wait(fleet: &Fleet, key: &RowKey, until: Until, limit: Duration) -> Result<(), Error> {
    let cannot_tell = |engine: &Engine| {
        !engine.is_in_contact() && engine.held_for(key).is_none() && !has_ended(engine, key)
    };
    tokio::select! {
        biased;
        () = wait_for_end(fleet, key, until) => {}
        () = fleet.until(cannot_tell) => {}
        () = sleep(limit) => {}
        () = fleet.until_stopping() => {
            if !has_ended(&fleet.engine(), key) {
                return Err(error_for(Refusal::NoEtcd("presenced-fleet is stopping".to_owned())));
            }
        }
    }
    let is_known = {
        let engine = fleet.engine();
        has_ended(&engine, key) || engine.holds(key)
    };
    if is_known { Ok(()) } else { catch_up_and_check_names(fleet, None, None).await }
}

/// Returns once the session has ended, and with `Until::Exited` once it has an outcome or can no
/// longer get one.
async fn wait_for_end(fleet: &Fleet, key: &RowKey, until: Until) {
    fleet.until(|engine| has_ended(engine, key)).await;
    if until != Until::Exited {
        return;
    }
    let Some(ended) = fleet.engine().replica().table.get(key).cloned() else { return };
    // The owner of a session that was found dead had already gone, so no exit status can follow.
    if ended.session.reason.as_deref() == Some("found-dead") {
        return;
    }
    let has_outcome = |engine: &Engine| {
        engine.replica().table.get(key).is_none_or(|row| row.session.outcome.is_some())
    };
    let time_left = EXIT_WAIT.saturating_sub(ended.session.since.age());
    let _ = timeout(time_left, fleet.until(has_outcome)).await;
}

/// Shows the session. A claim of this host is shown as held only with the time for which that is
/// certain, so the reply waits while this host is joining.
async fn reply(fleet: &Fleet, key: &RowKey, caller: Caller) -> Reply {
    let is_settled = |engine: &Engine| !engine.holds(key) || engine.held_for(key).is_some();
    tokio::select! {
        biased;
        () = fleet.until(is_settled) => {}
        () = fleet.until_stopping() => {}
        () = sleep(CLIENT_TIMEOUT) => {}
    }
    let engine = fleet.engine_now();
    if !is_settled(&engine) {
        let obstacle = engine.health().obstacle.unwrap_or("it has yet to join".to_owned());
        let message = format!("this host cannot tell whether it still has the claim: {obstacle}");
        return Err(error_for(Refusal::NotJoined(message)));
    }
    let row = engine.replica().table.get(key).ok_or_else(Error::unknown_session)?;
    let view = engine.replica().view(row);
    let held_for_ms = engine.held_for(key).map(|left| left.as_millis());
    Ok(json(
        StatusCode::OK,
        &FleetSession { host: &row.host, session: &caller.shown(&view), held_for_ms },
    ))
}
