//! What the tasks share, and how a reader knows that the replica is current.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use etcd_client::GetOptions;
use parking_lot::Mutex;
use presenced_api::Time;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, timeout},
};

use crate::{
    etcd::{Etcd, PATIENCE, RETRY},
    identity::Identity,
    keys::{Key, Keys},
    lease::Lease,
    monitor::Monitor,
    publisher::Order,
    replica::Replica,
};

/// Before a client is told 503. It covers the election of a new leader by etcd.
pub const CLIENT_PATIENCE: Duration = Duration::from_secs(5);

pub struct Fleet {
    pub host: Arc<str>,
    pub identity: Identity,
    pub started: Time,
    pub forget_after: Duration,
    pub keys: Keys,
    pub etcd: Etcd,
    pub lease: Lease,
    pub monitor: Monitor,
    pub replica: watch::Sender<Replica>,
    /// The monitor's.
    pub observers: Mutex<Vec<u32>>,
    pub orders: mpsc::Sender<Order>,
    /// Why this host is not publishing.
    pub obstacle: Complaint,
    /// Why a host that has no lease is still shown as reachable.
    pub unmarked: Complaint,
    /// When etcd was last asked for the journal's revision, and what that was.
    pub latest: tokio::sync::Mutex<Option<(Instant, i64)>>,
    pub is_stopping: watch::Sender<bool>,
}

/// A trouble that lasts. It is logged when it changes, and not at every attempt.
#[derive(Default)]
pub struct Complaint(Mutex<Vec<String>>);

impl Complaint {
    /// One that is not logged.
    pub fn standing(text: &str) -> Self {
        Self(Mutex::new(vec![text.to_owned()]))
    }

    pub fn raise(&self, error: &anyhow::Error) {
        let (text, mut raised) = (format!("{error:#}"), self.0.lock());
        match raised.iter().position(|earlier| *earlier == text) {
            Some(index) => drop(raised.remove(index)),
            None => log::warn!("{text}"),
        }
        raised.push(text);
        let surplus = raised.len().saturating_sub(16);
        raised.drain(..surplus);
    }

    /// Returns whether there was one.
    pub fn withdraw(&self) -> bool {
        !std::mem::take(&mut *self.0.lock()).is_empty()
    }

    pub fn latest(&self) -> Option<String> {
        self.0.lock().last().cloned()
    }
}

impl Fleet {
    /// Returns once the replica has all that etcd had when this was called.
    pub async fn catch_up(&self) -> Result<()> {
        let (asked, mut cause) = (Instant::now(), anyhow!("etcd has not answered"));
        let attempts = async {
            loop {
                if let Some(trouble) = self.lease.cut_off() {
                    bail!(trouble);
                }
                match self.journal_revision(asked).await {
                    Ok(revision) => {
                        cause = anyhow!("the fleet's keys are still being read from etcd");
                        self.reach(revision.max(1)).await;
                        self.lease.contact(true).await;
                        return Ok(());
                    }
                    Err(error) => cause = error,
                }
                sleep(RETRY).await;
            }
        };
        timeout(CLIENT_PATIENCE, attempts).await.unwrap_or(Err(cause))
    }

    /// Those who ask while a request is out share the next one.
    async fn journal_revision(&self, asked: Instant) -> Result<i64> {
        let mut latest = self.latest.lock().await;
        if let Some((_, revision)) = latest.filter(|(sent, _)| *sent >= asked) {
            return Ok(revision);
        }
        let (sent, known) = (Instant::now(), self.replica.borrow().revision);
        let options = GetOptions::new().with_keys_only();
        let reply = self.etcd.get(self.keys.name(Key::Journal), options, PATIENCE).await?;
        let has_all = reply.header().is_some_and(|header| header.revision() >= known);
        ensure!(has_all, "etcd has gone back to an earlier revision");
        let revision = reply.kvs().first().map_or(0, |journal| journal.mod_revision());
        *latest = Some((sent, revision));
        Ok(revision)
    }

    pub async fn reach(&self, revision: i64) {
        self.until(|replica| replica.revision >= revision).await;
    }

    pub async fn until(&self, condition: impl FnMut(&Replica) -> bool) {
        let _ = self.replica.subscribe().wait_for(condition).await;
    }
}
