//! What the routes take.

use std::sync::Arc;

use axum::{body::Body, extract::Path, http::StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Period, State,
    server::{Error, PATIENCE},
};

const BODY_LIMIT: usize = 16 << 10;

/// A session's registry and id.
pub type Name = Path<(String, Arc<str>)>;

/// Of a listing. An empty value, as a form sends it, selects everything.
#[derive(Deserialize)]
pub struct Selection {
    registry: Option<String>,
    state: Option<String>,
}

impl Selection {
    pub fn registry(&self) -> Option<&str> {
        self.registry.as_deref().filter(|name| !name.is_empty())
    }

    /// Which states it lists.
    pub fn states(&self) -> Result<impl Fn(State) -> bool + use<>, Error> {
        let wanted = self.state.as_deref().filter(|name| !name.is_empty()).map(|name| {
            let unknown = |_| Error::bad_request("`state` is one of alive, indeterminate and dead");
            <State as clap::ValueEnum>::from_str(name, false).map_err(unknown)
        });
        let wanted = wanted.transpose()?;
        Ok(move |state| wanted.map_or(state != State::Dead, |wanted| wanted == state))
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Until {
    Ended,
    /// And then until it has an outcome, or can no longer get one.
    Exited,
}

#[derive(Deserialize)]
pub struct LookUp {
    pub generation: Option<u64>,
    pub wait: Option<Until>,
    pub timeout: Option<Period>,
}

/// Where a stream of events starts.
#[derive(Deserialize)]
pub struct Position {
    pub since: Option<u64>,
    #[serde(default)]
    pub follow: bool,
}

/// Of a release.
#[derive(Deserialize)]
pub struct Fence {
    pub generation: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClaimBody {
    pub pid: Option<Value>,
    pub endpoint: Option<String>,
    pub meta: Option<Value>,
    pub heartbeat: Option<Value>,
    pub inherit: Option<u32>,
    pub proxy: Option<Proxy>,
}

/// The client for which an observer asks.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proxy {
    pub uid: u32,
    /// In the observer's pid namespace.
    pub pid: u32,
}

impl ClaimBody {
    pub async fn read(body: Body) -> Result<Self, Error> {
        let late = |_| {
            let message = "the body did not arrive within 10 seconds";
            Error::new(StatusCode::REQUEST_TIMEOUT, "timeout", message)
        };
        let body = tokio::time::timeout(PATIENCE, axum::body::to_bytes(body, BODY_LIMIT));
        let body = body.await.map_err(late)?.map_err(|_| {
            Error::too_large("the body is cut short, or is past the limit of 16 KiB")
        })?;
        match body.trim_ascii() {
            b"" => Ok(Self::default()),
            text => serde_json::from_slice(text)
                .map_err(|error| Error::bad_request(format!("bad body: {error}"))),
        }
    }
}
