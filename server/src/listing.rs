//! Writes a listing of sessions or processes in pieces, so that a long one is never in memory as a
//! whole.

use std::convert::Infallible;

use axum::{
    body::Body,
    http::header::{CONTENT_LENGTH, CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use tokio::sync::OwnedSemaphorePermit;

/// The number of rows in one piece.
const PIECE: usize = 16;

/// Returns the `head` of a listing of sessions that reflects the events up to `seq`.
pub fn sessions_head(seq: u64) -> String {
    format!("{{\"seq\":{seq},\"sessions\":[")
}

/// `head` is the reply's JSON up to the `[` before the rows. `line` returns a row's JSON. It is called
/// twice for each row, and must return the same text. `permit` is held until the client has read the
/// reply.
pub async fn reply<R: Send + Sync + 'static>(
    head: String,
    rows: Vec<R>,
    line: impl Fn(&R) -> String + Send + Sync + 'static,
    permit: OwnedSemaphorePermit,
) -> Response {
    let pieces = rows.len() / PIECE + 1;
    let piece = move |index: usize| {
        // This moves the permit into the closure, which lives as long as the body.
        let _permit = &permit;
        let mut text = String::new();
        if index == 0 {
            text += &head;
        }
        for (position, row) in rows.iter().enumerate().skip(index * PIECE).take(PIECE) {
            if position > 0 {
                text.push(',');
            }
            text += line(row).trim_end();
        }
        if index + 1 == pieces {
            text += "]}\n";
        }
        text
    };
    // The length is measured first, because a simple client relies on `Content-Length`.
    let mut length = 0;
    for index in 0..pieces {
        length += piece(index).len();
        if index % PIECE == PIECE - 1 {
            tokio::task::yield_now().await;
        }
    }
    let body = futures_util::stream::iter((0..pieces).map(piece).map(Ok::<_, Infallible>));
    let headers =
        [(CONTENT_TYPE, "application/json".to_owned()), (CONTENT_LENGTH, length.to_string())];
    (headers, Body::from_stream(body)).into_response()
}
