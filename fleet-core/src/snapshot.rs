//! Reads all of the fleet's keys as of one revision, into a new replica.
//!
//! Sessions are read host by host and not in pages, because one page of a range costs etcd as much as
//! the whole range.

use std::time::Duration;

use arcstr::ArcStr;

use crate::{
    connection::EtcdReply,
    context::Context,
    etcd::{Failure, Get, Op, Request, Txn},
    keys::Key,
    replica::Replica,
};

/// The timeout for a read of many keys.
pub const LOAD_TIMEOUT: Duration = Duration::from_secs(30);
const PARALLEL_READS: usize = 4;

pub struct Snapshot {
    newest: i64,
    replica: Replica,
    reads: Vec<EtcdReply>,
    /// The hosts whose sessions have not been asked for yet. It is `None` until the hosts are known.
    hosts_left: Option<Vec<ArcStr>>,
}

impl Snapshot {
    /// Starts reading the keys as they were `back` revisions before `newest`.
    pub fn start(newest: i64, back: i64, cx: &mut Context) -> Self {
        let revision = (newest - back).max(1);
        let mut prefixes = Vec::new();
        for key in [Key::Events, Key::LogId, Key::Writable, Key::Host(""), Key::Lease("")] {
            prefixes.push(cx.keys.name(key));
        }
        prefixes.push(cx.keys.all_claims());
        let replica = Replica::at(revision);
        Self { newest, replica, reads: vec![read(prefixes, revision, cx)], hosts_left: None }
    }

    /// Takes in the replies that have come. Returns the replica once it is complete.
    pub fn poll(&mut self, cx: &mut Context) -> Option<Result<Replica, Failure>> {
        let revision = self.replica.revision;
        for mut pending in std::mem::take(&mut self.reads) {
            match pending.take() {
                None => self.reads.push(pending),
                Some(Ok(reply)) => self.replica.load(&reply.keys, &cx.keys, cx.clock.wall()),
                // etcd has compacted that revision, so one half as far back is tried.
                Some(Err(Failure::NoSuchRevision)) if revision < self.newest => {
                    *self = Self::start(self.newest, (self.newest - revision) / 2, cx);
                    return None;
                }
                Some(Err(failure)) => return Some(Err(failure)),
            }
        }
        if self.hosts_left.is_none() && self.reads.is_empty() {
            self.hosts_left = Some(self.replica.hosts.keys().cloned().collect());
        }
        while self.reads.len() < PARALLEL_READS
            && let Some(host) = self.hosts_left.as_mut()?.pop()
        {
            self.reads.push(read(vec![cx.keys.sessions_of(&host)], revision, cx));
        }
        if !self.reads.is_empty() {
            return None;
        }
        Some(Ok(std::mem::take(&mut self.replica)))
    }
}

fn read(prefixes: Vec<String>, revision: i64, cx: &mut Context) -> EtcdReply {
    let get = |key| Get { key, is_prefix: true, at_revision: Some(revision), ..Get::default() };
    let txn = Txn { then: prefixes.into_iter().map(get).map(Op::Get).collect(), ..Txn::default() };
    cx.etcd.send(Request::Txn(txn), cx.clock.now(), Some(LOAD_TIMEOUT))
}
