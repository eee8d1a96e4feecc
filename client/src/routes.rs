//! One method of [`Client`] for each route in `docs/api.md`.

use std::{os::unix::ffi::OsStrExt, path::Path, time::Duration};

use bytes::Bytes;
use hyper::Method;
use presenced_api::{
    FLEET, Filter, LOCAL, Outline, Processes, State,
    reply::{Claims, Explanation, Listing, Progress, Session, Status},
    request::{ClaimBody, ClaimQuery, Position, ProcessQuery, ReleaseQuery, Until},
};
use serde::de::DeserializeOwned;

use crate::{Client, Error, EventStream, Reply, Server, route::Route};

/// How long to pause between attempts to reach a server that is restarting.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Names the session that a request is about. The optional fields choose among sessions of one id.
#[derive(Clone, Default)]
pub struct SessionKey {
    pub registry: String,
    pub id: String,
    pub generation: Option<u64>,
    pub uid: Option<u32>,
    pub host: Option<String>,
}

impl SessionKey {
    /// Names exactly this session, and not a later one with the same id.
    pub fn of(session: &Session) -> Self {
        Self {
            registry: session.view.registry.to_string(),
            id: session.view.id.to_string(),
            generation: Some(session.view.generation),
            uid: Some(session.view.uid),
            host: session.host.clone(),
        }
    }

    fn route(&self) -> Route {
        session_route(&self.registry, &self.id)
            .number("generation", self.generation)
            .number("uid", self.uid)
            .param("host", self.host.as_ref())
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

    /// Waits until the session has ended, and asks again whenever the server restarts or is busy.
    /// It returns `None` if the server no longer knows the session.
    pub async fn wait_across_restarts(
        &self,
        key: &SessionKey,
        until: Until,
    ) -> Result<Option<Reply<Session>>, Error> {
        loop {
            match self.wait(key, until, None).await {
                Ok(reply) if reply.value.has_ended() => return Ok(Some(reply)),
                Err(error) if error.has_code("unknown-session") => return Ok(None),
                Err(error) if !error.is_temporary() => return Err(error),
                Ok(_) | Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        }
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

    /// Returns the registry that holds this server's claims.
    pub fn claim_registry(&self) -> &'static str {
        match self.server() {
            Server::Monitor => LOCAL,
            Server::Fleet => FLEET,
        }
    }

    /// Takes a claim, or updates one that the same claimant holds. If another holds it, the error has
    /// the code `held`. The client's timeout does not apply to a request that waits.
    pub async fn claim(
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
            .number("pid", which.pid);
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

    /// Opens a stream of events. If those after `position.since` are no longer all kept, the error
    /// has the code `gone`. A reader that resumes must also check [`EventStream::is_other_log_than`].
    /// The client's timeout does not apply.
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
