//! `GET /v1/sessions`, written out a piece at a time.

use std::{convert::Infallible, sync::Arc};

use axum::{
    Extension,
    body::Body,
    extract::{Query, State},
    http::header::{CONTENT_LENGTH, CONTENT_TYPE},
    response::IntoResponse,
};
use serde::Deserialize;

use super::{Caller, Error, Reply, WithMonitor, account::Account, registry};
use crate::{
    events::{self, Row},
    text::json_line,
};

/// Sessions in a piece.
const PIECE: usize = 16;

#[derive(Deserialize)]
pub struct Selection {
    registry: Option<String>,
    state: Option<String>,
}

struct Listing {
    caller: Caller,
    seq: u64,
    rows: Vec<Arc<Row>>,
}

impl Listing {
    fn pieces(&self) -> usize {
        self.rows.len() / PIECE + 1
    }

    fn piece(&self, index: usize) -> String {
        let mut text = String::new();
        if index == 0 {
            text += &format!("{{\"seq\":{},\"sessions\":[", self.seq);
        }
        for (position, row) in self.rows.iter().enumerate().skip(index * PIECE).take(PIECE) {
            text.extend((position > 0).then_some(','));
            text += json_line(&self.caller.shown(&row.session)).trim_end();
        }
        text.extend((index + 1 == self.pieces()).then_some("]}\n"));
        text
    }
}

pub async fn list(
    State(monitor): WithMonitor,
    Extension(account): Extension<Arc<Account>>,
    caller: Caller,
    Query(query): Query<Selection>,
) -> Reply {
    let name = query.registry.filter(|name| !name.is_empty());
    if let Some(name) = &name {
        registry(&monitor, name)?.scanned(caller.scope).await?;
    }
    let state = query.state.filter(|name| !name.is_empty()).map(|name| {
        let unknown = |_| Error::bad_request("`state` is one of alive, indeterminate and dead");
        <events::State as clap::ValueEnum>::from_str(&name, false).map_err(unknown)
    });
    let state = state.transpose()?;
    let wanted = |row: &&Arc<Row>| {
        name.as_deref().is_none_or(|name| *name == *row.session.registry)
            && state.map_or(row.session.state != events::State::Dead, |s| s == row.session.state)
    };
    let permit = account.listings.clone().acquire_owned().await;
    let mut listing = {
        let journal = monitor.services.journal.lock();
        let rows = journal.table.rows(caller.scope).filter(wanted).cloned().collect();
        Listing { caller, seq: journal.seq, rows }
    };
    let name = |row: &Arc<Row>| (row.session.registry.clone(), row.session.id.clone());
    if caller.scope.is_none() {
        listing.rows.sort_by_key(name);
    }
    // Measured first, because a simple client reads as many bytes as it is told.
    let mut length = 0;
    for index in 0..listing.pieces() {
        length += listing.piece(index).len();
        if index % PIECE == PIECE - 1 {
            tokio::task::yield_now().await;
        }
    }
    let pieces = (0..listing.pieces()).map(move |index| {
        let _until_it_is_read = &permit;
        Ok::<_, Infallible>(listing.piece(index))
    });
    let headers =
        [(CONTENT_TYPE, "application/json".to_owned()), (CONTENT_LENGTH, length.to_string())];
    Ok((headers, Body::from_stream(futures_util::stream::iter(pieces))).into_response())
}
