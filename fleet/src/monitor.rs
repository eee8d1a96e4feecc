//! Carries out the engine's requests to this host's monitor, with the lease's length as a timeout.

use std::{path::PathBuf, sync::Arc, time::Duration};

use futures_util::FutureExt;
use presenced_api::{
    Filter, State,
    request::{ClaimBody, ClaimQuery, Position, ReleaseQuery},
};
use presenced_client::{Client, Error, EventStream};
use presenced_fleet_core::{
    Input, RequestId,
    monitor::{Claimed, Listing, Refusal, Reply, Request},
};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    task::JoinHandle,
    time::timeout,
};

use crate::fleet::Fleet;

/// One reply of events stops growing at this size.
const EVENT_BYTES: usize = 256 << 10;

pub struct Monitor {
    caller: Caller,
    /// The task that has the stream of events, and the way to ask it for the next ones.
    stream: Option<(JoinHandle<()>, UnboundedSender<RequestId>)>,
}

#[derive(Clone)]
struct Caller {
    client: Client,
    socket: PathBuf,
    timeout: Duration,
    fleet: Arc<Fleet>,
}

impl Monitor {
    pub fn new(socket: PathBuf, timeout: Duration, fleet: Arc<Fleet>) -> Self {
        let client = Client::of_monitor(vec![socket.clone()]).without_timeout();
        // The engine's polls keep the connection in use, so it is open when a claim needs it.
        let client = client.keeping_its_connection();
        Self { caller: Caller { client, socket, timeout, fleet }, stream: None }
    }

    /// Starts a request. Its reply goes to the engine.
    pub fn start(&mut self, id: RequestId, request: Request) {
        let caller = self.caller.clone();
        match request {
            Request::Outline => self.spawn(id, async move {
                let outline = caller.run(caller.client.outline()).await;
                Reply::Outline(outline.map(|reply| reply.value))
            }),
            Request::List(state) => {
                self.spawn(id, async move { Reply::List(caller.run(caller.list(state)).await) });
            }
            Request::Claim { id: name, body } => {
                self.spawn(
                    id,
                    async move { Reply::Claim(caller.run(caller.claim(&name, &body)).await) },
                )
            }
            Request::Release { id: name, generation } => self.spawn(id, async move {
                Reply::Release(caller.run(caller.release(&name, generation)).await)
            }),
            Request::Follow { since, log } => {
                let (reads, receiver) = unbounded_channel();
                let task = tokio::spawn(caller.follow(id, since, log, receiver));
                if let Some((earlier, _)) = self.stream.replace((task, reads)) {
                    earlier.abort();
                }
            }
            Request::NextEvents => {
                if let Some((_, reads)) = &self.stream {
                    let _ = reads.send(id);
                }
            }
        }
    }

    fn spawn(&self, id: RequestId, request: impl Future<Output = Reply> + Send + 'static) {
        let fleet = self.caller.fleet.clone();
        tokio::spawn(async move { fleet.handle(Input::Monitor(id, request.await)) });
    }
}

impl Caller {
    /// Runs a request under the timeout, and names the socket in its error.
    async fn run<T>(&self, request: impl Future<Output = Result<T, Error>>) -> Result<T, String> {
        let cause = match timeout(self.timeout, request).await {
            Ok(Ok(reply)) => return Ok(reply),
            Ok(Err(Error::Unreachable(_, cause))) => cause.to_string(),
            Ok(Err(error)) if error.has_code("unknown-route") => {
                "it is too old for a fleet".to_owned()
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer within {:?}", self.timeout),
        };
        Err(format!("cannot use the monitor at {}: {cause}", self.socket.display()))
    }

    async fn list(&self, state: Option<State>) -> Result<Listing, Error> {
        let reply = self.client.list(None, state).await?;
        let sessions = reply.value.sessions.into_iter().map(|session| session.view).collect();
        Ok(Listing { seq: reply.value.seq, log: reply.log, sessions })
    }

    async fn claim(&self, name: &str, body: &ClaimBody) -> Result<Claimed, Error> {
        let refusal = match self.client.request_claim(name, &ClaimQuery::default(), body).await {
            Ok(reply) => return Ok(Claimed::Granted(reply.value.view.into())),
            Err(Error::Refused(refusal)) => *refusal,
            Err(error) => return Err(error),
        };
        if let Some(holder) = refusal.holder {
            return Ok(Claimed::Held { generation: holder.view.generation });
        }
        let presenced_client::Refusal { status, code, message, .. } = refusal;
        Ok(Claimed::Refused(Refusal { status, code, message }))
    }

    async fn release(&self, name: &str, generation: u64) -> Result<(), Error> {
        let which = ReleaseQuery { generation: Some(generation), ..ReleaseQuery::default() };
        match self.client.release(name, which).await {
            Err(error) if error.has_code("held") || error.has_code("unknown-session") => Ok(()),
            other => other,
        }
    }

    /// Opens the stream of events, and then answers each request for the next ones.
    async fn follow(
        self,
        id: RequestId,
        since: u64,
        log: Option<String>,
        mut reads: UnboundedReceiver<RequestId>,
    ) {
        let opened = self.run(self.open_stream(since, log.as_deref())).await;
        let is_open = opened.as_ref().map(Option::is_some).map_err(String::clone);
        self.fleet.handle(Input::Monitor(id, Reply::Follow(is_open)));
        let Ok(Some(mut stream)) = opened else { return };
        while let Some(id) = reads.recv().await {
            let events = next_events(&mut stream).await;
            self.fleet.handle(Input::Monitor(id, Reply::NextEvents(events)));
        }
    }

    async fn open_stream(
        &self,
        since: u64,
        log: Option<&str>,
    ) -> Result<Option<EventStream>, Error> {
        let position = Position { since: Some(since), follow: true };
        match self.client.events(position, &Filter::default()).await {
            Ok(stream) if stream.is_other_log_than(log) => Ok(None),
            Ok(stream) => Ok(Some(stream)),
            Err(error) if error.has_code("gone") => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// Waits for an event, and returns it with the others that have arrived, so that they can share a
/// transaction. The stream ends only when the monitor stops or cuts it off, so its end is an error.
async fn next_events(stream: &mut EventStream) -> Result<Vec<u8>, String> {
    let Ok(Some(first)) = stream.next_lines().await else {
        return Err("the monitor has ended its stream of events".to_owned());
    };
    let mut lines = first.to_vec();
    while lines.len() < EVENT_BYTES {
        // Yielding lets the connection's task read more from the socket.
        tokio::task::yield_now().await;
        let Some(Ok(Some(more))) = stream.next_lines().now_or_never() else { break };
        lines.extend(more);
    }
    Ok(lines)
}
