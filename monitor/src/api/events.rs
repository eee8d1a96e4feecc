//! `GET /v1/events`.

use std::{io, sync::Arc};

use axum::{
    body::Body,
    extract::{Query, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use serde::Deserialize;
use serde_json::Value;

use super::{Caller, Error, Reply, WithMonitor, registry};
use crate::{
    events::{Filter, Header, Reader},
    monitor::Monitor,
    text::{json_line, parse_own_json},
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
    Query(Position { since, follow }): Query<Position>,
    Query(filter): Query<Filter>,
) -> Reply {
    let filter = filter.without_blanks();
    if let Some(name) = &filter.registry {
        registry(&monitor, name)?;
    }
    filter.check().map_err(Error::bad_request)?;
    let reader =
        Reader::open(monitor.services.journal.clone(), since, follow).ok_or_else(|| {
            let advice = "list the sessions again, and follow from that `seq`";
            let gone = format!("the events after {} are not kept: {advice}", since.unwrap_or(0));
            Error::new(StatusCode::GONE, "gone", gone)
        })?;
    let headers = [
        (CONTENT_TYPE.as_str(), "application/x-ndjson".to_owned()),
        ("presenced-since", reader.cursor.to_string()),
    ];
    let stream = Stream { monitor, caller, filter, reader };
    let lines = futures_util::stream::try_unfold(stream, async |mut stream| {
        io::Result::Ok(stream.next().await?.map(|lines| (lines, stream)))
    });
    Ok((headers, Body::from_stream(lines)).into_response())
}

struct Stream {
    monitor: Arc<Monitor>,
    caller: Caller,
    filter: Filter,
    reader: Reader,
}

impl Stream {
    async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let (Self { monitor, caller, filter, reader }, mut visible) = (self, Vec::new());
        while visible.is_empty() {
            let has_read = reader.read(|event, line| {
                if event.uid.is_none_or(|uid| caller.sees(uid)) && filter.admits(event) {
                    show(event, line, *caller, &mut visible);
                }
            });
            if !has_read.await? {
                return Ok(None);
            }
        }
        if caller.reads_all && !monitor.shows_all_to(caller.peer.uid) {
            return Err(io::Error::other("the subscriber is no longer an observer"));
        }
        Ok(Some(visible))
    }
}

/// Adds the line, without its sender if that is a process that the caller may not know of.
fn show(header: &Header, line: &[u8], caller: Caller, visible: &mut Vec<u8>) {
    if caller.reads_all || !matches!(&*header.r#type, "dead" | "exited") {
        return visible.extend(line);
    }
    let Ok(mut event) = parse_own_json(line) else { return };
    let sender = event.pointer_mut("/exit/sender");
    match sender.filter(|sender| sender.is_object() && sender["uid"] != caller.peer.uid) {
        Some(sender) => *sender = Value::Null,
        None => return visible.extend(line),
    }
    visible.extend(json_line(&event).as_bytes());
}
