//! `GET /v1/sessions`, which lists the sessions that the caller may see.
//!
//! The listing is copied from the event store's table, and checks no process. It comes with `seq`,
//! the number of the last event that it reflects, so that a client can follow the events from
//! there.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{Query, State},
};
use presenced_api::text::json_line;
use presenced_server::{listing, request::Selection};

use super::{Account, Caller, Reply, WithMonitor, find_registry};
use crate::events::Row;

pub async fn list(
    State(monitor): WithMonitor,
    Extension(account): Extension<Arc<Account>>,
    caller: Caller,
    Query(query): Query<Selection>,
) -> Reply {
    if let Some(name) = query.registry() {
        find_registry(&monitor, name)?.scanned(caller.scope).await?;
    }
    let is_state_listed = query.states()?;
    let is_wanted = |row: &&Arc<Row>| {
        query.registry().is_none_or(|name| *name == *row.session.registry)
            && is_state_listed(row.session.state)
    };
    // The permit limits how many listings one user has in memory at a time.
    let permit = account.listing().await;
    let (seq, mut rows): (_, Vec<_>) = {
        let event_store = monitor.services.event_store.lock();
        (event_store.seq, event_store.table.rows(caller.scope).filter(is_wanted).cloned().collect())
    };
    // The table is ordered by user first, so only a listing of all users needs sorting by name.
    if caller.scope.is_none() {
        rows.sort_by_key(|row| (row.session.registry.clone(), row.session.id.clone()));
    }
    let line = move |row: &Arc<Row>| json_line(&caller.shown(&row.session));
    Ok(listing::reply(listing::sessions_head(seq), rows, line, permit).await)
}
