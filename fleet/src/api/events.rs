//! The fleet's `GET /v1/events`, which streams the recent events of all hosts.
//!
//! They come from the *replica*, this host's in-memory copy of what etcd has. Each event has a
//! number, `seq`. The numbers have a meaning only within one *log*, and a new log with a new id
//! begins if etcd is wiped. A stream that would skip events ends with an error instead.

use std::{io, sync::Arc};

use arcstr::ArcStr;
use axum::extract::{Query, State};
use presenced_api::{Filter, Header, request::Position};
use presenced_fleet_core::{Engine, Replica};
use presenced_server::{
    Caller, Error, Reply,
    stream::{self, Events},
};

use super::scope::catch_up_and_check_names;
use crate::fleet::{Fleet, WithFleet};

/// The most events in one piece of the reply.
const PIECE: usize = 64;

struct Reader {
    fleet: Arc<Fleet>,
    /// The `seq` of the last event that was read.
    cursor: u64,
    /// The id of the log that `cursor` belongs to.
    log_id: Option<ArcStr>,
    /// The `seq` at which the stream ends. A stream that follows has none.
    last: Option<u64>,
}

pub async fn stream(
    State(fleet): WithFleet,
    caller: Caller,
    Query(Position { since, follow }): Query<Position>,
    Query(filter): Query<Filter>,
) -> Reply {
    let filter = filter.without_blanks();
    filter.check().map_err(Error::bad_request)?;
    catch_up_and_check_names(&fleet, filter.registry.as_deref(), filter.host.as_deref()).await?;
    let (cursor, last) = {
        let engine = fleet.engine();
        let history = &engine.replica().history;
        let cursor = since.unwrap_or(if follow { history.seq } else { 0 });
        if since.is_some_and(|since| !history.can_resume_after(since)) {
            return Err(Error::gone(cursor));
        }
        let last = if follow { None } else { Some(history.seq) };
        (cursor, last)
    };
    let log_id = fleet.engine().replica().log_id.clone();
    Ok(stream::reply(fleet.clone(), caller, filter, Reader { fleet, cursor, log_id, last }))
}

impl Reader {
    /// Returns whether the cursor belongs to another log than the one with this id.
    fn is_other_log(&self, log_id: &Option<ArcStr>) -> bool {
        self.log_id.is_some() && self.log_id != *log_id
    }
}

impl Events for Reader {
    fn cursor(&self) -> u64 {
        self.cursor
    }

    /// If etcd goes out of reach or is full, the stream ends after the events that are here, so that silence
    /// is not mistaken for nothing happening.
    async fn read(&mut self, mut each: impl FnMut(&Header, &[u8]) + Send) -> io::Result<bool> {
        let has_news = |engine: &Engine| {
            let Replica { history, log_id, .. } = engine.replica();
            self.is_other_log(log_id)
                || !history.has_all_after(self.cursor)
                || history.after(self.cursor).next().is_some()
        };
        // Everything runs on one thread, so a long stream must let the other tasks have a turn.
        tokio::task::yield_now().await;
        if self.last.is_none() {
            tokio::select! {
                biased;
                () = self.fleet.until(has_news) => {}
                () = self.fleet.until(|engine| !engine.is_in_contact()) => return Ok(false),
                () = self.fleet.until_stopping() => return Ok(false),
            }
        }
        let engine = self.fleet.engine();
        let replica = engine.replica();
        // Reconnecting gives the reader the new id.
        if self.is_other_log(&replica.log_id) {
            return Err(io::Error::other("the fleet has begun a new log"));
        }
        let history = &replica.history;
        let start = self.cursor;
        if !history.has_all_after(start) {
            return Err(io::Error::other("the subscriber fell behind the history"));
        }
        let is_wanted =
            |(header, _): &&(Header, _)| self.last.is_none_or(|last| header.seq <= last);
        for (header, line) in history.after(start).take(PIECE).take_while(is_wanted) {
            each(header, line.as_bytes());
            self.cursor = header.seq;
        }
        Ok(self.last.is_none() || self.cursor > start)
    }
}
