//! One method of [`Client`] for each route in `docs/api.md`.

use std::{os::unix::ffi::OsStrExt, path::Path, time::Duration};

use bytes::Bytes;
use hyper::Method;
use presenced_api::{
    FLEET, Filter, LOCAL, Outline, Processes, State,
    reply::{Claims, Explanation, Listing, Progress, Session, Status, Whoami},
    request::{ClaimBody, ClaimQuery, Position, ProcessQuery, ReleaseQuery, Until},
};
use serde::de::DeserializeOwned;

use crate::{Client, Error, EventStream, Reply, Server, route::Route};

/// Names the session that a request is about. The optional fields choose among sessions of one id.
#[derive(Clone, Default)]
pub struct SessionKey {
    pub registry: String,
    pub id: String,
    pub generation: Option<u64>,
    pub uid: Option<u32>,
    pub host: Option<String>,
    /// The id of the event log that `generation` is from, since a new log counts from 1 again.
    pub log: Option<String>,
}

impl SessionKey {
    /// Names the session that has this id now, or that had it last.
    pub fn new(registry: impl Into<String>, id: impl Into<String>) -> Self {
        Self { registry: registry.into(), id: id.into(), ..Self::default() }
    }

    /// Names exactly this session, and not a later one with the same id.
    pub fn of(session: &Session) -> Self {
        Self {
            registry: session.view.registry.to_string(),
            id: session.view.id.to_string(),
            generation: Some(session.view.generation),
            uid: Some(session.view.uid),
            host: session.host.clone(),
            log: None,
        }
    }

    /// Does the same as [`Self::of`], and also rules out a session of a monitor that has since lost its state.
    pub fn of_reply(reply: &Reply<Session>) -> Self {
        Self { log: reply.log.clone(), ..Self::of(&reply.value) }
    }

    fn route(&self) -> Route {
        session_route(&self.registry, &self.id)
            .number("generation", self.generation)
            .number("uid", self.uid)
            .param("host", self.host.as_ref())
            .param("log", self.log.as_ref())
    }
}

fn session_route(registry: &str, id: &str) -> Route {
    Route::new("/v1/sessions").segment(registry).segment(id)
}

/// Rounds up, so that the server does not give up before its client would.
fn milliseconds(duration: Duration) -> String {
    format!("{}ms", duration.as_nanos().div_ceil(1_000_000))
}

impl Client {
    async fn get<T: DeserializeOwned>(&self, route: Route) -> Result<Reply<T>, Error> {
        self.with_timeout(self.call(Method::GET, route, Bytes::new())).await
    }

    /// Lists sessions. With no `state`, it lists those that have not ended.
    pub async fn list(
        &self,
        registry: Option<&str>,
        state: Option<State>,
    ) -> Result<Reply<Listing>, Error> {
        let route = Route::new("/v1/sessions")
            .param("registry", registry)
            .param("state", state.map(<&str>::from));
        self.get(route).await
    }

    /// Returns one session, which a monitor checks first.
    pub async fn look_up(&self, key: &SessionKey) -> Result<Reply<Session>, Error> {
        self.get(key.route()).await
    }

    /// Returns the session once `until` holds or the server has waited for `limit`. The server also
    /// replies early when it stops, so check the session's state. The client's timeout does not apply.
    pub async fn wait(
        &self,
        key: &SessionKey,
        until: Until,
        limit: Option<Duration>,
    ) -> Result<Reply<Session>, Error> {
        let route = key
            .route()
            .param("wait", Some(<&str>::from(until)))
            .param("timeout", limit.map(milliseconds));
        self.call(Method::GET, route, Bytes::new()).await
    }

    /// Removes the files of a session that the monitor would otherwise keep.
    pub async fn reap(&self, registry: &str, id: &str) -> Result<Reply<Session>, Error> {
        let route = session_route(registry, id).segment("reap");
        self.with_timeout(self.call(Method::POST, route, Bytes::new())).await
    }

    /// Lists the processes in sessions' trees, as they are now.
    pub async fn processes(&self, query: &ProcessQuery) -> Result<Reply<Processes>, Error> {
        let mut route = Route::new("/v1/processes")
            .param("registry", query.registry.as_ref())
            .param("id", query.id.as_ref())
            .number("generation", query.generation);
        if query.orphans {
            route = route.param("orphans", Some("true"));
        }
        self.get(route).await
    }

    /// Asks a monitor under which session this process runs.
    pub async fn whoami(&self) -> Result<Reply<Whoami>, Error> {
        self.get(Route::new("/v1/whoami")).await
    }

    /// Returns the registry that holds this server's claims.
    pub fn claim_registry(&self) -> &'static str {
        match self.server() {
            Server::Monitor => LOCAL,
            Server::Fleet => FLEET,
        }
    }

    /// Sends one request for a claim, which updates the claim if the same claimant holds it. If another
    /// does, the error has the code `held`. The client's timeout does not apply to a request that waits.
    ///
    /// Most programs want [`Client::claim`] instead.
    pub async fn request_claim(
        &self,
        id: &str,
        query: &ClaimQuery,
        body: &ClaimBody,
    ) -> Result<Reply<Session>, Error> {
        let route = session_route(self.claim_registry(), id)
            .param("wait", query.wait.map(|wait| wait.to_string()))
            .param("timeout", query.timeout.map(|limit| milliseconds(limit.0)))
            .param("comm", query.comm.as_ref());
        let body = serde_json::to_vec(body).expect("a claim's body has only string keys");
        let call = self.call(Method::PUT, route, body.into());
        if query.wait == Some(true) { call.await } else { self.with_timeout(call).await }
    }

    /// Releases a claim, if the holder that `which` names has it.
    pub async fn release(&self, id: &str, which: ReleaseQuery) -> Result<(), Error> {
        let mut route = session_route(self.claim_registry(), id)
            .number("generation", which.generation)
            .number("pid", which.pid)
            .param("ticket", which.ticket);
        if which.any {
            route = route.param("any", Some("true"));
        }
        self.with_timeout(self.send(Method::DELETE, route, Bytes::new())).await?;
        Ok(())
    }

    /// Lists who holds each of a monitor's claims, and who waits for it.
    pub async fn claims(&self) -> Result<Reply<Claims>, Error> {
        self.get(Route::new("/v1/claims")).await
    }

    /// Has the fleet drop a lost host, and its sessions.
    pub async fn forget_host(&self, host: &str) -> Result<(), Error> {
        let route = Route::new("/v1/hosts").segment(host);
        self.with_timeout(self.send(Method::DELETE, route, Bytes::new())).await?;
        Ok(())
    }

    /// Opens one stream of events. If those after `position.since` are no longer all kept, the error
    /// has the code `gone`. The client's timeout does not apply.
    ///
    /// The stream ends when the server stops. [`Client::follow`] goes on from there.
    pub async fn events(&self, position: Position, filter: &Filter) -> Result<EventStream, Error> {
        let mut route = Route::new("/v1/events")
            .number("since", position.since)
            .param("registry", filter.registry.as_ref())
            .param("id", filter.id.as_ref())
            .param("type", filter.r#type.as_ref())
            .param("outcome", filter.outcome.as_ref())
            .param("host", filter.host.as_ref());
        if position.follow {
            route = route.param("follow", Some("true"));
        }
        let response = self.send(Method::GET, route, Bytes::new()).await?;
        Ok(EventStream::new(self.server(), response))
    }

    /// Asks which registries cover the file at an absolute path, and why it is still there.
    pub async fn explain(&self, path: &Path) -> Result<Reply<Explanation>, Error> {
        self.get(Route::new("/v1/explain").param("path", Some(path.as_os_str().as_bytes()))).await
    }

    /// Asks which sources work, and how each registry is doing.
    pub async fn status(&self) -> Result<Reply<Status>, Error> {
        self.get(Route::new("/v1/status")).await
    }

    /// Asks a monitor for what no event reports. Only root and observers may.
    pub async fn outline(&self) -> Result<Reply<Outline>, Error> {
        self.get(Route::new("/v1/outline")).await
    }

    /// Asks whether the server has finished starting. The client's timeout does not apply.
    pub async fn progress(&self) -> Result<Reply<Progress>, Error> {
        self.call(Method::GET, Route::new("/v1/progress"), Bytes::new()).await
    }

    /// Returns the metrics in Prometheus's text format.
    pub async fn metrics(&self) -> Result<Bytes, Error> {
        self.with_timeout(async {
            let response = self.send(Method::GET, Route::new("/metrics"), Bytes::new()).await?;
            self.read_body(response).await
        })
        .await
    }
}
