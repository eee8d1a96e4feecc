//! The form of the tools' replies: one short JSON object each.
//!
//! Whatever a peer has written, such as its name or a note, goes into a field of its own and never into a
//! `message`. So a model can tell our words from text that only looks like an instruction.

use std::io::ErrorKind;

use presenced_api::text::json_line;
use presenced_client::{Error, Unreachable};
use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::{Value, json};

/// A list has at most this many entries.
pub const LIST_LIMIT: usize = 50;
/// A peer's text is cut to this many characters.
pub const TEXT_LIMIT: usize = 300;

const HOW_TO_START: &str = "No presenced monitor is running. The user can start one with \
    `presenced run --preset agents`, or with `sudo systemctl start presenced` if its package is installed.";

pub type Reply = Result<Value, Failure>;

/// A reply that says why a call did not succeed. It has at least an `error` code and a `message`.
pub struct Failure(Value);

impl Failure {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self(json!({ "error": code, "message": message.into() }))
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new("bad-request", message)
    }

    pub fn cancelled() -> Self {
        Self::new("cancelled", "The call was cancelled.")
    }

    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0[field] = value.into();
        self
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match &error {
            Error::Unreachable(_, Unreachable::CannotConnect(attempts))
                if attempts
                    .iter()
                    .all(|(_, cause)| cause.kind() != ErrorKind::PermissionDenied) =>
            {
                Self::new("no-monitor", HOW_TO_START).with("detail", error.to_string())
            }
            Error::Refused(refusal) if refusal.code == "unknown-route" => Self::new(
                "old-monitor",
                "The monitor is of an earlier release. The user can upgrade it.",
            ),
            Error::Refused(refusal) => Self::new(&refusal.code, &refusal.message),
            Error::RequestTooLong | Error::BadPath(..) => Self::bad_request(error.to_string()),
            _ => Self::new("unreachable", error.to_string()),
        }
    }
}

/// Gives the reply both as structured content and as text, since clients differ in which they pass on.
pub fn tool_result(reply: Reply) -> CallToolResult {
    let is_error = reply.is_err();
    let mut value = reply.unwrap_or_else(|failure| failure.0);
    remove_nulls(&mut value);
    let mut result =
        CallToolResult::success(vec![ContentBlock::text(json_line(&value).trim_end())]);
    result.structured_content = Some(value);
    result.is_error = Some(is_error);
    result
}

/// What is not known is left out, to spare the model's context.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}

/// Returns a peer's text, cut to `TEXT_LIMIT`.
pub fn shortened(text: impl AsRef<str>) -> String {
    let text = text.as_ref();
    match text.char_indices().nth(TEXT_LIMIT) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Returns `true` or null, for a field that is to appear only where it applies.
pub fn true_or_null(is_set: bool) -> Option<bool> {
    if is_set { Some(true) } else { None }
}

/// Returns how many of `count` entries do not fit into a list of at most `limit`, if any.
pub fn omitted(count: usize, limit: usize) -> Option<usize> {
    if count > limit { Some(count - limit) } else { None }
}
