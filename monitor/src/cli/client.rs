//! Asking the monitor.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::anyhow;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    header::{CONTENT_TYPE, HOST},
};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::Value;
use tokio::net::UnixStream;

use super::{Exit, Failure};
use crate::{config::paths, text::parse_own_json};

/// For a reply. The time that a starting monitor spends getting on with its first scan is added.
const PATIENCE: Duration = Duration::from_secs(30);
/// Between questions to a monitor that has not replied yet.
const PROGRESS_POLL: Duration = Duration::from_secs(5);
/// Between attempts to reach a monitor that is restarting.
pub const RETRY: Duration = Duration::from_millis(100);

pub struct Client {
    sockets: Vec<PathBuf>,
}

/// A path and query, built up with everything escaped.
#[derive(Clone)]
pub struct Route(String);

impl Route {
    pub fn new(path: &str) -> Self {
        Self(path.to_owned())
    }

    /// To this very session, and not to a successor.
    pub fn to_session(session: &Value) -> Self {
        let name = |field: &str| session[field].as_str().unwrap_or_default();
        let route = Self::new("/v1/sessions").segment(name("registry")).segment(name("id"));
        let numbered = |route: Self, field| route.param(field, Some(session[field].to_string()));
        ["uid", "generation"].into_iter().fold(route, numbered)
    }

    pub fn segment(self, text: &str) -> Self {
        Self(format!("{}/{}", self.0, percent_encode(text.as_bytes(), NON_ALPHANUMERIC)))
    }

    pub fn param(self, name: &str, value: Option<impl AsRef<[u8]>>) -> Self {
        let Some(value) = value else { return self };
        let separator = if self.0.contains('?') { '&' } else { '?' };
        Self(format!(
            "{}{separator}{name}={}",
            self.0,
            percent_encode(value.as_ref(), NON_ALPHANUMERIC)
        ))
    }
}

pub struct ApiResponse {
    pub status: StatusCode,
    pub text: Bytes,
    pub json: Value,
}

impl ApiResponse {
    pub async fn read(response: Response<Incoming>) -> Result<Self, Failure> {
        let status = response.status();
        let kind = response.headers().get(CONTENT_TYPE);
        let is_metrics = kind.is_some_and(|kind| kind == prometheus::TEXT_FORMAT);
        let text = response.into_body().collect().await.map_err(unreachable)?.to_bytes();
        let unreadable =
            |error| Failure(Exit::CannotTell, anyhow!("cannot read the monitor's reply: {error}"));
        // Some refusals have a status and nothing else.
        let is_bare = text.is_empty() && !status.is_success();
        let json = if is_bare || is_metrics {
            Value::Null
        } else {
            parse_own_json(&text).map_err(unreadable)?
        };
        Ok(Self { status, json, text })
    }

    pub fn is(&self, error: &str) -> bool {
        self.json["error"] == error
    }

    pub fn success(self) -> Result<Self, Failure> {
        if self.status.is_success() { Ok(self) } else { Err(self.failure()) }
    }

    pub fn failure(&self) -> Failure {
        let exit = match self.status.as_u16() {
            _ if self.is("unknown-registry") => Exit::Usage,
            _ if self.is("ambiguous") => Exit::CannotTell,
            400 | 413 => Exit::Usage,
            429 | 500.. => Exit::CannotTell,
            _ => Exit::No,
        };
        let message = self.json["message"]
            .as_str()
            .map_or_else(|| format!("the monitor said {}", self.status), str::to_owned);
        Failure(exit, anyhow!(message))
    }
}

fn unreachable(cause: impl std::fmt::Display) -> Failure {
    Failure(Exit::CannotTell, anyhow!("cannot reach the monitor: {cause}"))
}

impl Client {
    pub fn new(socket: Option<PathBuf>) -> Self {
        Self { sockets: socket.map_or_else(paths::client_sockets, |socket| vec![socket]) }
    }

    async fn connect(&self) -> Result<UnixStream, Failure> {
        let mut causes = Vec::new();
        for socket in &self.sockets {
            match UnixStream::connect(socket).await {
                Ok(stream) => return Ok(stream),
                Err(error) => causes.push(format!("{}: {error}", socket.display())),
            }
        }
        Err(unreachable(format!("{}. Is `presenced run` running?", causes.join("; "))))
    }

    /// Waits for the reply's head for as long as it takes.
    pub async fn send(
        &self,
        method: Method,
        route: &Route,
        body: String,
    ) -> Result<Response<Incoming>, Failure> {
        let io = TokioIo::new(self.connect().await?);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(io).await.map_err(unreachable)?;
        tokio::spawn(connection);
        let request = Request::builder().method(method).uri(&route.0).header(HOST, "presenced");
        sender.send_request(request.body(Full::new(Bytes::from(body)))?).await.map_err(unreachable)
    }

    pub async fn call(
        &self,
        method: Method,
        route: &Route,
        body: String,
    ) -> Result<ApiResponse, Failure> {
        tokio::select! {
            reply = self.exchange(method, route, body) => reply,
            () = self.lose_patience() => Err(unreachable("no answer within 30 seconds")),
        }
    }

    async fn exchange(
        &self,
        method: Method,
        route: &Route,
        body: String,
    ) -> Result<ApiResponse, Failure> {
        ApiResponse::read(self.send(method, route, body).await?).await
    }

    async fn lose_patience(&self) {
        let (mut since, route) = (Instant::now(), Route::new("/v1/progress"));
        while let Some(left) = PATIENCE.checked_sub(since.elapsed()) {
            let ask = async {
                tokio::time::sleep(PROGRESS_POLL).await;
                self.exchange(Method::GET, &route, String::new()).await
            };
            if let Ok(Ok(progress)) = tokio::time::timeout(left, ask).await
                && progress.json["advancing"] == true
            {
                since = Instant::now();
            }
        }
    }

    pub async fn get(&self, route: &Route) -> Result<ApiResponse, Failure> {
        self.call(Method::GET, route, String::new()).await
    }

    /// Returns `session` once it has `ended` or `exited`, or `None` if the monitor has forgotten it.
    /// It rides out a restart of the monitor.
    pub async fn wait_until(
        &self,
        until: &str,
        session: &Value,
    ) -> Result<Option<ApiResponse>, Failure> {
        let route = Route::to_session(session).param("wait", Some(until));
        loop {
            match self.exchange(Method::GET, &route, String::new()).await {
                Ok(answer) if answer.is("unknown-session") => return Ok(None),
                Ok(answer) if answer.json["state"] == "dead" => return Ok(Some(answer)),
                Ok(answer)
                    if answer.status.is_client_error() && !answer.is("too-many-connections") =>
                {
                    return Err(answer.failure());
                }
                _ => tokio::time::sleep(RETRY).await,
            }
        }
    }
}
