//! The connection to etcd: one member at a time, and the next when that fails.

use std::{error::Error as _, fs, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use etcd_client::{
    Certificate, Client, ConnectOptions, GetOptions, GetResponse, Identity, TlsOptions, Txn,
    TxnResponse,
};
use tokio::sync::watch;
use tonic::Code;

use crate::Args;

/// For an answer that a well member gives in milliseconds.
pub const PATIENCE: Duration = Duration::from_secs(2);
/// Between attempts that fail.
pub const RETRY: Duration = Duration::from_millis(100);

pub struct Etcd {
    urls: Vec<String>,
    options: ConnectOptions,
    member: watch::Sender<Member>,
}

#[derive(Clone)]
pub struct Member {
    /// How many were given up before it.
    turn: usize,
    pub client: Client,
}

/// The revision that was asked for has been compacted away.
#[derive(Debug)]
pub struct Compacted;

impl std::error::Error for Compacted {}

impl std::fmt::Display for Compacted {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("etcd no longer has the revision that was asked for")
    }
}

/// A member that is well has said no, as one does whose database is full.
#[derive(Debug)]
pub struct Refused(String);

impl std::error::Error for Refused {}

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "etcd refuses: {}", self.0)
    }
}

const REFUSALS: [Code; 4] =
    [Code::InvalidArgument, Code::PermissionDenied, Code::ResourceExhausted, Code::Unauthenticated];

impl Etcd {
    /// Checks the arguments. It connects at the first request.
    pub async fn new(args: &Args) -> Result<Self> {
        let read =
            |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        // A member with no leader then refuses at once, and ends its watches.
        let mut options = ConnectOptions::new().with_require_leader(true);
        if let Some(authority) = &args.cacert {
            let mut tls = TlsOptions::new().ca_certificate(Certificate::from_pem(read(authority)?));
            if let Some((cert, key)) = args.cert.as_ref().zip(args.key.as_ref()) {
                tls = tls.identity(Identity::from_pem(read(cert)?, read(key)?));
            }
            options = options.with_tls(tls);
        }
        let mut urls: Vec<_> = args.etcd.iter().map(|url| url.trim().to_owned()).collect();
        // So that the hosts spread over the members.
        fastrand::shuffle(&mut urls);
        let mut clients = Vec::new();
        for url in &urls {
            ensure!(args.cacert.is_some() || !url.starts_with("https:"), "{url} needs --cacert");
            let client = Client::connect([url], Some(options.clone())).await.map_err(explained);
            clients.push(client.with_context(|| format!("cannot use etcd at `{url}`"))?);
        }
        let member = Member { turn: 0, client: clients.swap_remove(0) };
        Ok(Self { urls, options, member: watch::Sender::new(member) })
    }

    pub fn member(&self) -> Member {
        self.member.borrow().clone()
    }

    pub fn url(&self, member: &Member) -> &str {
        &self.urls[member.turn % self.urls.len()]
    }

    /// Returns once `member` has been given up.
    pub async fn left(&self, member: &Member) {
        let _ = self.member.subscribe().wait_for(|current| current.turn != member.turn).await;
    }

    /// Runs a request on `member`, which is given up if it fails or is late.
    pub async fn ask<T>(
        &self,
        member: &Member,
        patience: Duration,
        request: impl Future<Output = Result<T, etcd_client::Error>>,
    ) -> Result<T> {
        let answer = tokio::select! {
            biased;
            answer = tokio::time::timeout(patience, request) => answer,
            () = self.left(member) => return Err(anyhow!("cannot reach etcd at {}", self.url(member))),
        };
        let error = match answer {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(etcd_client::Error::GRpcStatus(s))) if s.code() == Code::OutOfRange => {
                return Err(Compacted.into());
            }
            Ok(Err(etcd_client::Error::GRpcStatus(s))) if REFUSALS.contains(&s.code()) => {
                return Err(Refused(s.message().to_owned()).into());
            }
            Ok(Err(error)) => explained(error),
            Err(_) => anyhow!("no answer within {patience:?}"),
        };
        // With a new connection, as one that has been cut can stay silent for minutes.
        let next = Member { turn: member.turn + 1, ..member.clone() };
        let client = Client::connect([self.url(&next)], Some(self.options.clone())).await?;
        if self.member().turn == member.turn {
            self.member.send_replace(Member { client, ..next });
        }
        Err(error.context(format!("cannot reach etcd at {}", self.url(member))))
    }

    pub async fn get(
        &self,
        key: String,
        options: GetOptions,
        patience: Duration,
    ) -> Result<GetResponse> {
        let member = self.member();
        let mut keys = member.client.kv_client().max_decoding_message_size(usize::MAX);
        self.ask(&member, patience, keys.get(key, Some(options))).await
    }

    /// After an error, it may or may not have been carried out.
    pub async fn commit(&self, txn: Txn) -> Result<TxnResponse> {
        let member = self.member();
        self.ask(&member, PATIENCE, member.client.kv_client().txn(txn)).await
    }
}

/// The innermost cause, which is the one that says what to mend.
fn explained(error: etcd_client::Error) -> anyhow::Error {
    let (summary, cause) = match &error {
        etcd_client::Error::GRpcStatus(status) => (status.message().to_owned(), status.source()),
        etcd_client::Error::TransportError(transport) => (error.to_string(), transport.source()),
        _ => (error.to_string(), None),
    };
    let innermost = std::iter::successors(cause, |cause| (*cause).source()).last();
    anyhow!(innermost.map_or(summary, |cause| cause.to_string()))
}
