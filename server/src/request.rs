//! Reads the parts of a request that the monitor's and the fleet's routes have in common.

use arcstr::ArcStr;
use axum::{body::Body, extract::Path, http::StatusCode};
use presenced_api::{State, request::ClaimBody};
use serde::Deserialize;

use crate::{CLIENT_TIMEOUT, Error};

const BODY_LIMIT: usize = 16 << 10;

/// A session's registry and id, from the request's path.
pub type Name = Path<(String, ArcStr)>;

/// The query of `GET /v1/sessions`. An empty value, as an HTML form sends it, selects everything.
#[derive(Deserialize)]
pub struct Selection {
    registry: Option<String>,
    state: Option<String>,
}

impl Selection {
    pub fn registry(&self) -> Option<&str> {
        self.registry.as_deref().filter(|name| !name.is_empty())
    }

    /// Returns a test for whether sessions in a state are listed. By default the dead are not.
    pub fn states(&self) -> Result<impl Fn(State) -> bool + use<>, Error> {
        let wanted = match self.state.as_deref() {
            None | Some("") => None,
            Some(name) => Some(name.parse::<State>().map_err(|_| {
                Error::bad_request("`state` is one of alive, indeterminate and dead")
            })?),
        };
        Ok(move |state| match wanted {
            Some(wanted) => state == wanted,
            None => state != State::Dead,
        })
    }
}

/// Reads the body of a claim's `PUT`, which may be empty.
pub async fn read_claim_body(body: Body) -> Result<ClaimBody, Error> {
    let reading = axum::body::to_bytes(body, BODY_LIMIT);
    let Ok(result) = tokio::time::timeout(CLIENT_TIMEOUT, reading).await else {
        let message = "the body did not arrive within 10 seconds";
        return Err(Error::new(StatusCode::REQUEST_TIMEOUT, "timeout", message));
    };
    let Ok(bytes) = result else {
        return Err(Error::too_large("the body is cut short, or is past the limit of 16 KiB"));
    };
    match bytes.trim_ascii() {
        b"" => Ok(ClaimBody::default()),
        text => serde_json::from_slice(text)
            .map_err(|error| Error::bad_request(format!("bad body: {error}"))),
    }
}
