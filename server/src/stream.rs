//! Writes the reply to `GET /v1/events`. The monitor or the fleet supplies the events, and this
//! file leaves out those that the caller did not ask for or may not see.

use std::{io, sync::Arc};

use axum::{
    body::Body,
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};

use crate::{Caller, Service};
use presenced_api::{
    Filter, Header, SINCE_HEADER,
    redact::{may_need_redacting, redact_event},
    text::{json_line, parse_own_json},
};

/// A source of events, which gives them in order and with none missing.
pub trait Events: Send + 'static {
    /// Returns the `seq` of the last event that was read.
    fn cursor(&self) -> u64;

    /// Calls `each` for the next few events, with their lines. Returns false once there are no
    /// more.
    fn read(
        &mut self,
        each: impl FnMut(&Header, &[u8]) + Send,
    ) -> impl Future<Output = io::Result<bool>> + Send;
}

pub fn reply(
    service: Arc<impl Service>,
    caller: Caller,
    filter: Filter,
    events: impl Events,
) -> Response {
    let headers = [
        (CONTENT_TYPE.as_str(), "application/x-ndjson".to_owned()),
        (SINCE_HEADER, events.cursor().to_string()),
    ];
    let stream = Stream { service, caller, filter, events };
    let lines = futures_util::stream::try_unfold(stream, async |mut stream| {
        io::Result::Ok(stream.next().await?.map(|lines| (lines, stream)))
    });
    (headers, Body::from_stream(lines)).into_response()
}

struct Stream<S, E> {
    service: Arc<S>,
    caller: Caller,
    filter: Filter,
    events: E,
}

impl<S: Service, E: Events> Stream<S, E> {
    /// Returns the next lines for the caller, or `None` at the end of the stream.
    async fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Self { service, caller, filter, events } = self;
        let mut visible = Vec::new();
        while visible.is_empty() {
            let has_read = events.read(|event, line| {
                if event.uid.is_none_or(|uid| caller.sees(uid)) && filter.admits(event) {
                    append_redacted(event, line, *caller, &mut visible);
                }
            });
            if !has_read.await? {
                return Ok(None);
            }
        }
        if caller.reads_all && !service.shows_all_to(caller.peer.uid) {
            return Err(io::Error::other("the subscriber is no longer an observer"));
        }
        Ok(Some(visible))
    }
}

/// Appends an event's line, without what it says of processes that the caller may not know of.
fn append_redacted(header: &Header, line: &[u8], caller: Caller, visible: &mut Vec<u8>) {
    if caller.reads_all || !may_need_redacting(&header.r#type) {
        visible.extend(line);
        return;
    }
    let Ok(whole) = parse_own_json(line) else { return };
    let mut event = whole.clone();
    redact_event(&mut event, caller.peer.uid);
    if event == whole {
        visible.extend(line);
    } else {
        visible.extend(json_line(&event).as_bytes());
    }
}
