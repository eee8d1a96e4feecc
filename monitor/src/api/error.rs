//! Every error is `{"error": "<code>", "message": "…"}` with a fitting status.

use axum::{
    http::{
        HeaderValue, StatusCode,
        header::{ALLOW, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};
use presenced_core::{Doubt, Objection};
use serde::Serialize;

use crate::{
    events::{View, Words},
    sys::doubt,
    worker::{Refusal, Stalled},
};

#[derive(Serialize)]
pub struct Error {
    #[serde(skip)]
    status: StatusCode,
    error: &'static str,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    holder: Option<Box<View>>,
}

impl Error {
    pub fn new(status: StatusCode, error: &'static str, message: impl Into<String>) -> Self {
        Self { status, error, message: message.into(), holder: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad-request", message)
    }

    pub fn forbidden(message: &str) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message)
    }

    pub fn too_large(message: &str) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too-large", message)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        super::json(self.status, &self)
    }
}

impl From<Stalled> for Error {
    fn from(Stalled: Stalled) -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "registry-stalled",
            Doubt::RegistryStalled.explanation(),
        )
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        use StatusCode as S;
        match refusal {
            Refusal::NotFound => {
                Self::new(S::NOT_FOUND, "unknown-session", "there is no such session")
            }
            Refusal::Held(holder) => {
                let pid = holder.pid.map_or(String::new(), |pid| format!(" by pid {pid}"));
                let message = format!("it is held{pid}, as generation {}", holder.generation);
                Self { holder: Some(holder), ..Self::new(S::CONFLICT, "held", message) }
            }
            Refusal::NoSuchProcess => {
                Self::new(S::BAD_REQUEST, "no-such-process", "that process is not running")
            }
            Refusal::OtherUsersProcess => Self::forbidden("that process is another user's"),
            Refusal::NoBaton => {
                Self::bad_request("`inherit` must be the owner's descriptor of a UNIX socket")
            }
            Refusal::TooMany(limit) => Self::new(
                S::TOO_MANY_REQUESTS,
                "too-many-sessions",
                format!("a user may hold {limit} claims"),
            ),
            Refusal::NotStored => {
                let message = "the state directory cannot be written, so no claim can be stored";
                Self::new(S::SERVICE_UNAVAILABLE, "storage-failed", message)
            }
            Refusal::Behind => {
                let message = "some files that could hold the answer have not been read: see `presenced status`";
                Self::new(S::SERVICE_UNAVAILABLE, "behind", message)
            }
            Refusal::NotReaped(Objection::Alive) => {
                Self::new(S::CONFLICT, "alive", "the session is alive")
            }
            Refusal::NotReaped(Objection::Kept(keep)) => {
                Self::new(S::CONFLICT, keep.into(), keep.explanation())
            }
            Refusal::Failed(error) => {
                Self::new(S::SERVICE_UNAVAILABLE, "check-failed", doubt(error).explanation())
            }
        }
    }
}

/// Puts the router's own refusals, which are plain text, into the same form.
pub async fn as_json(response: Response) -> Response {
    let status = response.status();
    if status.is_success()
        || response.headers().get(CONTENT_TYPE)
            == Some(&HeaderValue::from_static("application/json"))
    {
        return response;
    }
    let (parts, body) = response.into_parts();
    let text = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    let mut response = match status {
        StatusCode::NOT_FOUND => Error::new(status, "unknown-route", "there is no such route"),
        StatusCode::METHOD_NOT_ALLOWED => {
            Error::new(status, "method-not-allowed", "this route has no such method")
        }
        _ => Error::bad_request(String::from_utf8_lossy(&text)),
    }
    .into_response();
    response.headers_mut().extend(parts.headers.get(ALLOW).map(|methods| (ALLOW, methods.clone())));
    response
}
