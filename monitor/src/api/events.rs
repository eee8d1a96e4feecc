//! The event stream: what the log has, then what happens, in order and with none missing.

use std::{io, sync::Arc};

use axum::{
    body::Body,
    extract::{Query, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::broadcast::error::RecvError;

use super::{Caller, Error, Reply, WithMonitor, registry};
use crate::{
    events::{Filter, Header, Journal, Subscription},
    text::json_line,
};

#[derive(Deserialize)]
pub struct Position {
    since: Option<u64>,
    #[serde(default)]
    follow: bool,
}

pub async fn stream(
    State(monitor): WithMonitor,
    caller: Caller,
    Query(position): Query<Position>,
    Query(filter): Query<Filter>,
) -> Reply {
    let given = |value: Option<String>| value.filter(|text| !text.is_empty());
    let filter = Filter {
        registry: given(filter.registry),
        id: given(filter.id),
        r#type: given(filter.r#type),
    };
    if let Some(name) = &filter.registry {
        registry(&monitor, name)?;
    }
    if let Some(message) = filter.unknown_type() {
        return Err(Error::bad_request(message));
    }
    let journal = monitor.services.journal.clone();
    let (cursor, subscription) = {
        let mut locked = journal.lock();
        let cursor = position.since.unwrap_or(if position.follow { locked.seq } else { 0 });
        (cursor, locked.subscribe(cursor))
    };
    let gone = format!(
        "the events after {cursor} are not kept: list the sessions again, and follow from that `seq`"
    );
    let subscription = subscription.ok_or(Error::new(StatusCode::GONE, "gone", gone))?;
    let reader = Reader { journal, caller, filter, follow: position.follow, cursor, subscription };
    let lines = futures_util::stream::try_unfold(reader, async |mut reader| {
        io::Result::Ok(reader.next().await?.map(|lines| (lines, reader)))
    });
    let headers = [
        (CONTENT_TYPE.as_str(), "application/x-ndjson".to_owned()),
        ("presenced-since", cursor.to_string()),
    ];
    Ok((headers, Body::from_stream(lines)).into_response())
}

struct Reader {
    journal: Arc<Journal>,
    caller: Caller,
    filter: Filter,
    follow: bool,
    /// The last event that was sent or passed over.
    cursor: u64,
    subscription: Subscription,
}

impl Reader {
    async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        while let Some(batch) = self.next_batch().await? {
            let mut visible = Vec::new();
            batch
                .split_inclusive(|byte| *byte == b'\n')
                .for_each(|line| self.pass(line, &mut visible));
            if !visible.is_empty() {
                return Ok(Some(visible));
            }
        }
        Ok(None)
    }

    async fn next_batch(&mut self) -> io::Result<Option<Bytes>> {
        loop {
            if let Some(batch) = self.subscription.history.next() {
                tokio::task::yield_now().await;
                return Ok(Some(batch?.into()));
            }
            if self.subscription.gap.is_some() || !self.follow {
                return Ok(self.subscription.gap.take());
            }
            match self.subscription.feed.recv().await {
                Ok(line) => return Ok(Some(line)),
                Err(RecvError::Closed) => return Ok(None),
                // It catches up from the log. If even that has moved on, it is cut off, visibly.
                Err(RecvError::Lagged(_)) => {
                    let subscription = self.journal.lock().subscribe(self.cursor);
                    self.subscription = subscription
                        .ok_or(io::Error::other("the subscriber fell behind the log"))?;
                }
            }
        }
    }

    fn pass(&mut self, line: &[u8], visible: &mut Vec<u8>) {
        let Some(event) = Header::parse(line).filter(|event| event.seq > self.cursor) else {
            return;
        };
        self.cursor = event.seq;
        if event.uid.is_none_or(|uid| self.caller.sees(uid)) && self.filter.admits(&event) {
            let redacted = (self.caller.peer.uid != 0 && event.r#type == "dead")
                .then(|| self.redact(line))
                .flatten();
            visible.extend(redacted.as_ref().map_or(line, |line| line.as_bytes()));
        }
    }

    /// The line without its sender, if that is another user's process.
    fn redact(&self, line: &[u8]) -> Option<String> {
        let mut event = serde_json::from_slice::<Value>(line).ok()?;
        let sender = event
            .pointer_mut("/exit/sender")
            .filter(|s| s.is_object() && s["uid"] != self.caller.peer.uid)?;
        *sender = Value::Null;
        Some(json_line(&event))
    }
}
