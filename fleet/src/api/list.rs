//! The fleet's route for listing sessions.

use std::{borrow::Cow, sync::Arc};

use axum::{
    Extension,
    extract::{Query, State},
};
use presenced_api::text::json_line;
use presenced_fleet_core::Row;
use presenced_server::{Account, Caller, Reply, listing, request::Selection};

use super::{
    scope::{OnHost, catch_up_and_check_names},
    session::FleetSession,
};
use crate::fleet::WithFleet;

pub async fn list(
    State(fleet): WithFleet,
    Extension(account): Extension<Arc<Account>>,
    caller: Caller,
    Query(query): Query<Selection>,
    Query(on): Query<OnHost>,
) -> Reply {
    let is_state_listed = query.states()?;
    let permit = account.listing().await;
    catch_up_and_check_names(&fleet, query.registry(), on.name()).await?;
    let (seq, mut rows): (_, Vec<_>) = {
        let engine = fleet.engine();
        let replica = engine.replica();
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
    Ok(listing::reply(listing::sessions_head(seq), rows, line, permit).await)
}

fn sort_key(row: &Row) -> (&str, &str, &str) {
    (&row.host, &row.session.registry, &row.session.id)
}
