//! The client's settings, and what every request goes through: connecting, the timeout, and turning
//! an error status into an [`Error`]. The routes themselves are in `routes.rs`.

use std::{
    fmt,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Method, Request, Response, StatusCode, body::Incoming, header::HOST};
use parking_lot::Mutex;
use presenced_api::{LOG_HEADER, reply::ErrorBody, request::HEAD_LIMIT};
use serde::de::DeserializeOwned;
use tokio::net::UnixStream;

use crate::{
    Error, Refusal, Unreachable, paths,
    route::Route,
    transport::{self, Connection},
};

/// How long a reply may take. It starts again whenever a starting monitor reports progress.
pub(crate) const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
/// How often a monitor that has not replied yet is asked whether its first scan is progressing.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// The kind of program that a client talks to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Server {
    Monitor,
    Fleet,
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Monitor => "the monitor",
            Self::Fleet => "the fleet",
        })
    }
}

/// A client of one server. By default, it opens a new connection for each request.
#[derive(Clone)]
pub struct Client {
    server: Server,
    sockets: Vec<PathBuf>,
    /// The one of `sockets` that was connected to first. Clones of this client share it.
    chosen_socket: Arc<OnceLock<PathBuf>>,
    /// If this is set, requests are about this host of the fleet only.
    host: Option<String>,
    /// If this is set, requests are about this user only.
    uid: Option<u32>,
    has_timeout: bool,
    /// If this is set, it keeps the last request's connection for the next request.
    kept_connection: Option<Arc<Mutex<Option<Connection>>>>,
}

/// A successful reply.
pub struct Reply<T> {
    pub value: T,
    /// The body exactly as the server sent it, including fields that `value` does not have.
    pub json: Bytes,
    /// The id of the event log that the reply's `seq` and generations belong to. An older server
    /// gives none.
    pub log: Option<String>,
}

impl Default for Client {
    fn default() -> Self {
        Self::new()
    }
}

impl Client {
    /// Makes a client of the monitor that the `presenced` command would ask: the one at
    /// `PRESENCED_SOCKET`, or else this user's own, or else the system's. It connects only when used.
    pub fn new() -> Self {
        Self::of_monitor(paths::monitor_sockets())
    }

    /// Makes a client of the monitor that listens on the first of `sockets` that can be connected to.
    ///
    /// It then keeps to that socket, even while the monitor restarts. Another monitor would know
    /// nothing of this one's sessions and claims, and so would seem to say that they have ended.
    pub fn of_monitor(sockets: Vec<PathBuf>) -> Self {
        Self {
            server: Server::Monitor,
            sockets,
            chosen_socket: Arc::default(),
            host: None,
            uid: None,
            has_timeout: true,
            kept_connection: None,
        }
    }

    /// Makes a client of `presenced-fleet`, which asks about one host or, with `None`, about all.
    pub fn of_fleet(socket: PathBuf, host: Option<String>) -> Self {
        Self { server: Server::Fleet, host, ..Self::of_monitor(vec![socket]) }
    }

    /// Returns a client that asks about this user only. Root and observers may name any user.
    pub fn for_user(&self, uid: Option<u32>) -> Self {
        Self { uid, ..self.clone() }
    }

    /// Turns off the 30-second timeout, for a caller that sets its own.
    pub fn without_timeout(self) -> Self {
        Self { has_timeout: false, ..self }
    }

    /// Returns a client that reuses its connection, which makes a request quicker. It suits requests
    /// that follow each other closely: an idle connection counts against the user's limit, and a
    /// request fails if the server closes the connection just then.
    pub fn keeping_its_connection(&self) -> Self {
        Self { kept_connection: Some(Arc::default()), ..self.clone() }
    }

    /// Returns the kind of program that this client talks to.
    pub fn server(&self) -> Server {
        self.server
    }

    /// Runs `request` under the client's timeout.
    pub(crate) async fn with_timeout<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        tokio::select! {
            reply = request => reply,
            () = self.time_out(), if self.has_timeout => {
                Err(self.unreachable(Unreachable::TimedOut))
            }
        }
    }

    /// Returns once the server has shown no progress for `REPLY_TIMEOUT`.
    async fn time_out(&self) {
        let mut last_progress = Instant::now();
        while let Some(left) = REPLY_TIMEOUT.checked_sub(last_progress.elapsed()) {
            let ask = async {
                tokio::time::sleep(PROGRESS_INTERVAL).await;
                self.progress().await
            };
            if let Ok(Ok(progress)) = tokio::time::timeout(left, ask).await
                && progress.value.advancing
            {
                last_progress = Instant::now();
            }
        }
    }

    /// Sends a request and parses its reply. It has no timeout.
    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        route: Route,
        body: Bytes,
    ) -> Result<Reply<T>, Error> {
        let response = self.send(method, route, body).await?;
        let log = header(&response, LOG_HEADER);
        let json = self.read_body(response).await?;
        Ok(Reply { value: self.parse(&json)?, json, log })
    }

    /// Sends a request, and returns a successful response whose body is still to be read.
    pub(crate) async fn send(
        &self,
        method: Method,
        mut route: Route,
        body: Bytes,
    ) -> Result<Response<Incoming>, Error> {
        if !route.has("uid") {
            route = route.number("uid", self.uid);
        }
        if !route.has("host") {
            route = route.param("host", self.host.as_ref());
        }
        if route.as_str().len() > HEAD_LIMIT {
            return Err(Error::RequestTooLong);
        }
        let request = Request::builder()
            .method(method)
            .uri(route.as_str())
            .header(HOST, "presenced")
            .body(Full::new(body))
            .expect("the route is percent-encoded and is not too long");
        let mut connection = self.kept_or_new_connection().await?;
        let sent = connection.send_request(request).await;
        let response = sent.map_err(|error| self.transport_error(error))?;
        if let Some(kept) = &self.kept_connection {
            *kept.lock() = Some(connection);
        }
        if response.status().is_success() {
            Ok(response)
        } else {
            Err(self.read_refusal(response).await?)
        }
    }

    /// Returns the kept connection if it is open and idle. Otherwise it opens a new one.
    async fn kept_or_new_connection(&self) -> Result<Connection, Error> {
        if let Some(kept) = &self.kept_connection
            && let Some(connection) = kept.lock().take_if(|connection| connection.is_ready())
        {
            return Ok(connection);
        }
        transport::open(self.connect().await?).await.map_err(|error| self.transport_error(error))
    }

    async fn connect(&self) -> Result<UnixStream, Error> {
        let mut attempts = Vec::new();
        let sockets = match self.chosen_socket.get() {
            Some(chosen) => std::slice::from_ref(chosen),
            None => &self.sockets,
        };
        for socket in sockets {
            match UnixStream::connect(socket).await {
                Ok(stream) => {
                    self.chosen_socket.get_or_init(|| socket.clone());
                    return Ok(stream);
                }
                Err(error) => attempts.push((socket.clone(), error)),
            }
        }
        Err(self.unreachable(Unreachable::CannotConnect(attempts)))
    }

    pub(crate) async fn read_body(&self, response: Response<Incoming>) -> Result<Bytes, Error> {
        match response.into_body().collect().await {
            Ok(body) => Ok(body.to_bytes()),
            Err(error) => Err(self.transport_error(error)),
        }
    }

    /// Returns the error that a response stands for. It fails if the body cannot be read.
    async fn read_refusal(&self, response: Response<Incoming>) -> Result<Error, Error> {
        let status = response.status();
        if matches!(status, StatusCode::URI_TOO_LONG | StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE)
        {
            return Ok(Error::RequestTooLong);
        }
        let json = self.read_body(response).await?;
        let ErrorBody { error: code, message, holder } = if json.is_empty() {
            ErrorBody { message: format!("{} said {status}", self.server), ..ErrorBody::default() }
        } else {
            self.parse(&json)?
        };
        // The connection is about to go, so callers should treat it as they treat a restart.
        if code == "stopping" {
            return Ok(self.unreachable(Unreachable::Stopping));
        }
        let refusal = Refusal { status: status.as_u16(), code, message, holder, json };
        Ok(Error::Refused(Box::new(refusal)))
    }

    fn parse<T: DeserializeOwned>(&self, json: &[u8]) -> Result<T, Error> {
        serde_json::from_slice(json)
            .map_err(|error| Error::BadReply(self.server, error.to_string()))
    }

    fn transport_error(&self, error: hyper::Error) -> Error {
        if error.is_parse() {
            Error::BadReply(self.server, error.to_string())
        } else {
            self.unreachable(Unreachable::ConnectionLost)
        }
    }

    fn unreachable(&self, cause: Unreachable) -> Error {
        Error::Unreachable(self.server, cause)
    }
}

/// Returns the value of one of a response's headers.
pub(crate) fn header(response: &Response<Incoming>, name: &str) -> Option<String> {
    Some(response.headers().get(name)?.to_str().ok()?.to_owned())
}
