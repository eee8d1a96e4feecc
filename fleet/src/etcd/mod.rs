//! Carries out the engine's requests to one member of etcd, over gRPC.

mod convert;
mod credentials;
mod failure;

use std::sync::Arc;

use etcd_client::{Client, LeaseKeepAliveStream, LeaseKeeper, WatchOptions, WatchStream};
use presenced_fleet_core::{
    Input, RequestId,
    etcd::{Failure, KeyValue, LeaseInfo, MemberInfo, Reply, Request},
};
use tokio::{
    sync::{
        Mutex, OnceCell,
        mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    },
    task::{AbortHandle, JoinSet},
};

pub use self::credentials::{CredentialFiles, Credentials};
use self::failure::classify;
use crate::fleet::Fleet;

/// One connection. Dropping it ends its requests and its streams.
pub struct Connection {
    member: Arc<Member>,
    tasks: JoinSet<()>,
    /// The task that has the watch, and the way to ask it for the next changes.
    watch: Option<(AbortHandle, UnboundedSender<RequestId>)>,
}

struct Member {
    url: String,
    credentials: Credentials,
    /// The first request connects, and logs in.
    client: OnceCell<Client>,
    /// All of a lease's renewals use one stream, since etcd counts a dropped stream as a failed request.
    renewals: Mutex<Option<(LeaseKeeper, LeaseKeepAliveStream)>>,
    fleet: Arc<Fleet>,
}

impl Connection {
    pub fn new(url: String, credentials: Credentials, fleet: Arc<Fleet>) -> Self {
        let member =
            Member { url, credentials, client: OnceCell::new(), renewals: Mutex::new(None), fleet };
        Self { member: member.into(), tasks: JoinSet::new(), watch: None }
    }

    /// Starts a request. Its reply goes to the engine.
    pub fn start(&mut self, id: RequestId, request: Request) {
        while self.tasks.try_join_next().is_some() {}
        let member = self.member.clone();
        match request {
            Request::Watch { prefix, start_revision } => {
                let (reads, receiver) = unbounded_channel();
                let task = self.tasks.spawn(member.watch(id, prefix, start_revision, receiver));
                if let Some((earlier, _)) = self.watch.replace((task, reads)) {
                    earlier.abort();
                }
            }
            Request::NextChanges => {
                if let Some((_, reads)) = &self.watch {
                    let _ = reads.send(id);
                }
            }
            request => {
                self.tasks.spawn(async move { member.reply(id, member.call(request).await) });
            }
        }
    }
}

impl Member {
    fn reply(&self, id: RequestId, result: Result<Reply, Failure>) {
        self.fleet.handle(Input::Etcd(id, result));
    }

    async fn client(&self) -> Result<&Client, Failure> {
        self.client.get_or_try_init(|| self.credentials.connect(&self.url)).await
    }

    fn classify(&self, error: etcd_client::Error) -> Failure {
        classify(error, self.credentials.has_login())
    }

    async fn call(&self, request: Request) -> Result<Reply, Failure> {
        let client = self.client().await?;
        self.call_with(client, request).await.map_err(|error| self.classify(error))
    }

    async fn call_with(
        &self,
        client: &Client,
        request: Request,
    ) -> Result<Reply, etcd_client::Error> {
        Ok(match request {
            Request::Txn(txn) => {
                let mut keys = client.kv_client().max_decoding_message_size(usize::MAX);
                convert::txn_reply(&keys.txn(convert::txn(txn)).await?)
            }
            Request::Grant { ttl } => {
                let granted = client.lease_client().grant(ttl.as_secs() as i64, None).await?;
                let lease = LeaseInfo { id: granted.id(), ..LeaseInfo::default() };
                Reply { lease, ..convert::header(granted.header()) }
            }
            Request::KeepAlive { lease: id } => {
                let seconds_left = self.keep_alive(client, id).await?;
                let lease = LeaseInfo { id, seconds_left, ..LeaseInfo::default() };
                Reply { lease, ..Reply::default() }
            }
            Request::Revoke { lease } => {
                convert::header(client.lease_client().revoke(lease).await?.header())
            }
            Request::TimeToLive { lease: id } => {
                let found = client.lease_client().time_to_live(id, None).await?;
                let lease = LeaseInfo {
                    id,
                    seconds_left: found.ttl(),
                    seconds_granted: found.granted_ttl(),
                };
                Reply { lease, ..convert::header(found.header()) }
            }
            Request::Status => {
                let found = client.maintenance_client().status().await?;
                let is_full = found.errors().iter().any(|error| error.contains("NOSPACE"));
                let status = MemberInfo { version: found.version().to_owned(), is_full };
                Reply { status, ..convert::header(found.header()) }
            }
            Request::Watch { .. } | Request::NextChanges => unreachable!("`start` takes these"),
        })
    }

    /// Renews a lease. Returns a positive number if it still exists.
    async fn keep_alive(&self, client: &Client, lease: i64) -> Result<i64, etcd_client::Error> {
        let mut renewals = self.renewals.lock().await;
        // The stream is put back only after a reply, so no reply can be taken for a later request's.
        let Some((mut keeper, mut replies)) =
            renewals.take().filter(|(keeper, _)| keeper.id() == lease)
        else {
            // Opening the stream renews the lease once.
            return match client.lease_client().keep_alive(lease).await {
                Ok(stream) => {
                    *renewals = Some(stream);
                    Ok(1)
                }
                Err(etcd_client::Error::LeaseKeepAliveError(_)) => Ok(0),
                Err(error) => Err(error),
            };
        };
        keeper.keep_alive().await?;
        let Some(reply) = replies.message().await? else {
            return Err(std::io::Error::other("it has ended the stream of renewals").into());
        };
        *renewals = Some((keeper, replies));
        Ok(reply.ttl())
    }

    /// Opens the watch, and then answers each request for its next changes.
    async fn watch(
        self: Arc<Self>,
        id: RequestId,
        prefix: String,
        start_revision: i64,
        mut reads: UnboundedReceiver<RequestId>,
    ) {
        let mut stream = match self.open_watch(prefix, start_revision).await {
            Ok(stream) => stream,
            Err(failure) => {
                self.reply(id, Err(failure));
                return;
            }
        };
        self.reply(id, Ok(Reply::default()));
        // The first failure is kept for the engine's next request.
        let failure = loop {
            let changes = match self.next_changes(&mut stream).await {
                Ok(changes) => changes,
                Err(failure) => break failure,
            };
            // The engine gets one revision at a time, so that a long replay does not hold up the lease.
            for changes in changes.chunk_by(|one, next| one.revision == next.revision) {
                let Some(id) = reads.recv().await else { return };
                self.reply(id, Ok(Reply { keys: changes.to_vec(), ..Reply::default() }));
            }
        };
        if let Some(id) = reads.recv().await {
            self.reply(id, Err(failure));
        }
    }

    async fn open_watch(
        &self,
        prefix: String,
        start_revision: i64,
    ) -> Result<WatchStream, Failure> {
        let options = WatchOptions::new().with_prefix().with_start_revision(start_revision);
        let mut watches = self.client().await?.watch_client().max_decoding_message_size(usize::MAX);
        watches.watch(prefix, Some(options)).await.map_err(|error| self.classify(error))
    }

    async fn next_changes(&self, stream: &mut WatchStream) -> Result<Vec<KeyValue>, Failure> {
        let Some(reply) = stream.message().await.map_err(|error| self.classify(error))? else {
            return Err(Failure::Unreachable("it has ended the watch".to_owned()));
        };
        if reply.compact_revision() > 0 {
            return Err(Failure::NoSuchRevision);
        }
        if reply.canceled() {
            return Err(Failure::Refused(format!("the watch: {}", reply.cancel_reason())));
        }
        Ok(reply.events().iter().filter_map(|event| event.kv()).map(convert::key_value).collect())
    }
}
