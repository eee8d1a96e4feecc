//! The error replies of the API. Each is `{"error": "<code>", "message": "…"}` with a fitting
//! status, and `docs/api.md` lists the codes.

use std::borrow::Cow;

use arcstr::ArcStr;
use axum::{
    http::{
        HeaderValue, StatusCode,
        header::{ALLOW, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use presenced_api::{PATH_PREFIX, View};

#[derive(Serialize)]
pub struct Error {
    #[serde(skip)]
    status: StatusCode,
    error: Cow<'static, str>,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    holder: Option<Box<RawValue>>,
}

impl Error {
    pub fn new(
        status: StatusCode,
        error: impl Into<Cow<'static, str>>,
        message: impl Into<String>,
    ) -> Self {
        Self { status, error: error.into(), message: message.into(), holder: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad-request", message)
    }

    pub fn forbidden(message: &str) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", message)
    }

    pub fn not_allowed(message: &str) -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "method-not-allowed", message)
    }

    pub fn unknown_session() -> Self {
        Self::new(StatusCode::NOT_FOUND, "unknown-session", "there is no such session")
    }

    pub fn unknown_registry(name: &str, known: &[ArcStr]) -> Self {
        let message = format!("there is no registry `{name}`: there are {}", known.join(", "));
        Self::new(StatusCode::NOT_FOUND, "unknown-registry", message)
    }

    pub fn ambiguous() -> Self {
        Self::new(StatusCode::CONFLICT, "ambiguous", "several users have this id: name one's uid")
    }

    /// Refuses a claim because of `holder`. `shown` is the holder in the form that goes into the reply.
    pub fn held(holder: &View, host: Option<&str>, shown: &impl Serialize) -> Self {
        // The claim in the way may be on another path than the one that was asked for.
        let subject = holder.id.strip_prefix(PATH_PREFIX).filter(|path| path.starts_with('/'));
        let mut message = format!("{} is held", subject.unwrap_or("it"));
        if let Some(pid) = holder.pid {
            message += &format!(" by pid {pid}");
        }
        if let Some(host) = host {
            message += &format!(" on {host}");
        }
        message += &format!(", as generation {}", holder.generation);
        if let Some(slot) = holder.slot {
            message += &format!(", in slot {slot}");
        }
        if let Some(comm) = &holder.comm {
            message += &format!(", running `{comm}`");
        }
        if let Some(meta) = &holder.meta {
            message += &format!(", with meta {}", meta.as_json());
        }
        Self {
            holder: to_raw_value(shown).ok(),
            ..Self::new(StatusCode::CONFLICT, "held", message)
        }
    }

    /// Adds a sentence to the message.
    pub fn with_explanation(self, sentence: &str) -> Self {
        Self { message: format!("{}. {sentence}", self.message), ..self }
    }

    pub fn too_many_claims(limit: usize) -> Self {
        let message = format!("a user may hold {limit} claims");
        Self::new(StatusCode::TOO_MANY_REQUESTS, "too-many-sessions", message)
    }

    pub fn gone(since: u64) -> Self {
        let advice = "list the sessions again, and follow from that `seq`";
        Self::new(
            StatusCode::GONE,
            "gone",
            format!("the events after {since} are not kept: {advice}"),
        )
    }

    pub fn too_large(message: &str) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too-large", message)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        crate::json(self.status, &self)
    }
}

/// Rewrites axum's own refusals, which are plain text, as JSON errors.
pub(crate) async fn as_json(response: Response) -> Response {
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
        StatusCode::METHOD_NOT_ALLOWED => Error::not_allowed("this route has no such method"),
        _ => Error::bad_request(String::from_utf8_lossy(&text)),
    }
    .into_response();
    if let Some(methods) = parts.headers.get(ALLOW) {
        response.headers_mut().insert(ALLOW, methods.clone());
    }
    response
}
