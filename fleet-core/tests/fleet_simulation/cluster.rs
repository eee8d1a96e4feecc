//! A model of three members of etcd 3.4, with what makes a single member's word worthless.
//!
//! - Only the leader times the leases, in its own memory. A follower passes a renewal on to the member
//!   that it takes for the leader, and no quorum is asked.
//! - A member whose disk has stalled learns nothing new. If it was the leader, it goes on renewing and
//!   expiring leases, and its revocations are carried out when it recovers.
//! - A request that cannot be served waits, and may be carried out long after its sender has left.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use presenced_fleet_core::{
    RequestId,
    etcd::{Failure, KeyValue, LeaseInfo, MemberInfo, Reply, Request},
};

use crate::store::Store;

/// Followers wait between one and two of these for a leader. A new leader adds one to every lease.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Condition {
    #[default]
    Healthy,
    Stalled,
    /// It reaches its clients, but no other member.
    Partitioned,
    Down,
}

/// One connection of one host.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub host: usize,
    pub number: u64,
    pub member: usize,
}

pub struct Call {
    pub link: Link,
    pub id: RequestId,
    pub request: Request,
}

pub type Response = (Link, RequestId, Result<Reply, Failure>);

#[derive(Default)]
struct Member {
    condition: Condition,
    /// How fast its clock runs.
    rate: f64,
    /// These three are as it last knew them.
    revision: i64,
    term: u64,
    leader: usize,
    /// When each lease expires, for as long as this member believes that it leads.
    timers: Option<BTreeMap<i64, Duration>>,
    /// The leases that it has expired, and not yet had revoked.
    expired: BTreeSet<i64>,
}

pub struct Cluster {
    pub store: Store,
    members: [Member; 3],
    pub leader: usize,
    term: u64,
    /// When the members stop waiting for the leader, while it does not serve.
    election_at: Option<Duration>,
    /// When the leader last began to serve, or a watch last lost an event.
    pub stable_since: Duration,
    waiting: Vec<Call>,
    /// The next revision of each connection's watch.
    watches: BTreeMap<Link, i64>,
    has_faulty_watches: bool,
    /// The next watch that reaches this revision leaves it out.
    pub revision_to_lose: Option<i64>,
    last_lease: i64,
    rng: fastrand::Rng,
    pub stale_renewals: u64,
    pub stale_revocations: u64,
}

impl Cluster {
    pub fn new(store: Store, has_faulty_watches: bool, mut rng: fastrand::Rng) -> Self {
        let member = |_| Member { rate: crate::world::clock_rate(&mut rng), ..Member::default() };
        let mut cluster = Self {
            store,
            members: std::array::from_fn(member),
            leader: 0,
            term: 0,
            election_at: None,
            stable_since: Duration::ZERO,
            waiting: Vec::new(),
            watches: BTreeMap::new(),
            has_faulty_watches,
            revision_to_lose: None,
            last_lease: 0,
            rng,
            stale_renewals: 0,
            stale_revocations: 0,
        };
        cluster.elect(Duration::ZERO);
        cluster
    }

    fn healthy(&self) -> Vec<usize> {
        (0..3).filter(|index| self.members[*index].condition == Condition::Healthy).collect()
    }

    pub fn is_serving(&self) -> bool {
        let healthy = self.healthy();
        healthy.len() >= 2
            && healthy.contains(&self.leader)
            && self.members[self.leader].timers.is_some()
    }

    /// Returns whether this member can get an answer from a quorum.
    pub fn is_usable(&self, member: usize) -> bool {
        self.is_serving() && self.members[member].condition == Condition::Healthy
    }

    pub fn set_condition(&mut self, index: usize, condition: Condition) {
        let member = &mut self.members[index];
        member.condition = condition;
        if condition == Condition::Down {
            member.timers = None;
            member.expired.clear();
        }
    }

    /// Makes a healthy member the leader of a new term, if there is a quorum.
    pub fn elect(&mut self, now: Duration) {
        let healthy = self.healthy();
        if healthy.len() < 2 {
            return;
        }
        self.term += 1;
        self.leader = healthy[self.rng.usize(..healthy.len())];
        self.election_at = None;
        self.stable_since = now;
        let leader = &mut self.members[self.leader];
        let expiry = |ttl: &Duration| now + (*ttl + ELECTION_TIMEOUT).div_f64(leader.rate);
        leader.timers =
            Some(self.store.leases.iter().map(|(id, ttl)| (*id, expiry(ttl))).collect());
    }

    /// Starts the cluster again from a backup. Its terms start again too.
    pub fn restore(&mut self, backup: Store, now: Duration) -> Vec<Response> {
        let mut responses = Vec::new();
        for index in 0..3 {
            self.set_condition(index, Condition::Down);
        }
        responses.extend(self.run(now));
        self.store = backup;
        self.term = 0;
        for index in 0..3 {
            self.set_condition(index, Condition::Healthy);
        }
        self.elect(now);
        responses
    }

    pub fn submit(&mut self, call: Call) {
        self.waiting.push(call);
    }

    /// Ends a connection. A write that the member has already received may still be carried out.
    pub fn close(&mut self, link: Link) {
        self.watches.remove(&link);
        let rng = &mut self.rng;
        self.waiting.retain(|call| {
            call.link != link || (!matches!(call.request, Request::NextChanges) && rng.bool())
        });
    }

    /// Does all that is due, and returns the replies.
    pub fn run(&mut self, now: Duration) -> Vec<Response> {
        self.run_elections(now);
        self.expire_leases(now);
        let mut responses = Vec::new();
        loop {
            let before = responses.len();
            for call in std::mem::take(&mut self.waiting) {
                self.replicate();
                match self.serve(&call, now) {
                    None => self.waiting.push(call),
                    Some(result) => {
                        self.replicate();
                        let Member { revision, term, .. } = self.members[call.link.member];
                        let result = result.map(|reply| Reply { revision, term, ..reply });
                        responses.push((call.link, call.id, result));
                    }
                }
            }
            if responses.len() == before {
                self.replicate();
                return responses;
            }
        }
    }

    fn run_elections(&mut self, now: Duration) {
        if self.is_serving() {
            if self.election_at.take().is_some() {
                self.stable_since = now;
            }
            return;
        }
        let delay = ELECTION_TIMEOUT.mul_f64(1.0 + self.rng.f64());
        if *self.election_at.get_or_insert(now + delay) > now {
            return;
        }
        // A leader that hears from no quorum steps down, unless it is too stuck to notice.
        let leader = &mut self.members[self.leader];
        if leader.condition != Condition::Stalled {
            leader.timers = None;
            leader.expired.clear();
        }
        self.election_at = None;
        self.elect(now);
    }

    fn expire_leases(&mut self, now: Duration) {
        for index in 0..3 {
            let member = &mut self.members[index];
            let timers = member.timers.iter().flatten();
            member.expired.extend(timers.filter(|(_, expiry)| **expiry <= now).map(|(id, _)| *id));
            if !self.is_usable(index) {
                continue;
            }
            for lease in std::mem::take(&mut self.members[index].expired) {
                if self.revoke(lease) && index != self.leader {
                    self.stale_revocations += 1;
                }
            }
        }
    }

    pub fn revoke(&mut self, lease: i64) -> bool {
        if let Some(timers) = &mut self.members[self.leader].timers {
            timers.remove(&lease);
        }
        self.store.revoke(lease)
    }

    /// Brings up to date the members that hear from the leader.
    fn replicate(&mut self) {
        for index in 0..3 {
            if self.is_usable(index) {
                let member = &mut self.members[index];
                member.revision = self.store.revision;
                member.term = self.term;
                member.leader = self.leader;
                if index != self.leader {
                    member.timers = None;
                }
            }
        }
    }

    /// Returns `None` if the request has to wait.
    fn serve(&mut self, call: &Call, now: Duration) -> Option<Result<Reply, Failure>> {
        let member = call.link.member;
        if self.members[member].condition == Condition::Down {
            return Some(Err(Failure::Unreachable("Connection refused".to_owned())));
        }
        let lease_reply = |lease| Ok(Reply { lease, ..Reply::default() });
        Some(match call.request {
            Request::KeepAlive { lease } => lease_reply(self.renew(member, lease, now)?),
            Request::Status => {
                let status =
                    MemberInfo { version: "3.4.23".to_owned(), is_full: self.store.is_full };
                Ok(Reply { status, ..Reply::default() })
            }
            Request::Watch { start_revision, .. } => {
                self.watches.insert(call.link, start_revision);
                // A read of the watch that this one replaces is never answered.
                self.waiting.retain(|other| {
                    other.link != call.link || !matches!(other.request, Request::NextChanges)
                });
                Ok(Reply::default())
            }
            Request::NextChanges => {
                self.next_changes(call.link, now)?.map(|keys| Reply { keys, ..Reply::default() })
            }
            _ if !self.is_usable(member) => return None,
            Request::Txn(ref txn) => self.store.txn(txn),
            Request::Grant { .. } if self.store.is_full => Err(Failure::Full),
            Request::Grant { ttl } => {
                self.last_lease += 1;
                self.store.leases.insert(self.last_lease, ttl);
                let leader = &mut self.members[self.leader];
                leader.timers.as_mut()?.insert(self.last_lease, now + ttl.div_f64(leader.rate));
                lease_reply(LeaseInfo { id: self.last_lease, ..LeaseInfo::default() })
            }
            Request::Revoke { lease } => {
                self.revoke(lease);
                Ok(Reply::default())
            }
            Request::TimeToLive { lease: id } => {
                let expiry = self.members[self.leader].timers.as_ref()?.get(&id);
                lease_reply(LeaseInfo {
                    id,
                    seconds_left: expiry.map_or(-1, |at| at.saturating_sub(now).as_secs() as i64),
                    seconds_granted: self
                        .store
                        .leases
                        .get(&id)
                        .map_or(0, |ttl| ttl.as_secs() as i64),
                })
            }
        })
    }

    fn renew(&mut self, member: usize, id: i64, now: Duration) -> Option<LeaseInfo> {
        let target = self.members[member].leader;
        let is_cut_off = |index: usize| self.members[index].condition == Condition::Partitioned;
        if target != member && (is_cut_off(member) || is_cut_off(target)) {
            return None;
        }
        let ttl = self.store.leases.values().next().copied().unwrap_or_default();
        let leader = &mut self.members[target];
        let Some(expiry) = leader.timers.as_mut()?.get_mut(&id) else {
            return Some(LeaseInfo::default());
        };
        // The renewal of a lease that has expired waits for its revocation.
        if *expiry <= now {
            return None;
        }
        *expiry = now + ttl.div_f64(leader.rate);
        if target != self.leader {
            self.stale_renewals += 1;
        }
        Some(LeaseInfo { id, seconds_left: ttl.as_secs() as i64, ..LeaseInfo::default() })
    }

    fn next_changes(
        &mut self,
        link: Link,
        now: Duration,
    ) -> Option<Result<Vec<KeyValue>, Failure>> {
        let next = self.watches.get_mut(&link)?;
        if *next < self.store.compacted {
            return Some(Err(Failure::NoSuchRevision));
        }
        let known = self.members[link.member].revision;
        let (&revision, changes) =
            self.store.history.range(*next..).next().filter(|it| *it.0 <= known)?;
        *next = revision + 1;
        if self.revision_to_lose.take_if(|lost| *lost == revision).is_some() {
            return None;
        }
        let has_events = changes.iter().any(|change| change.key.ends_with(b"/journal"));
        if self.has_faulty_watches {
            match self.rng.u8(..100) {
                0 if has_events => {
                    self.stable_since = now;
                    return None;
                }
                1..5 => *next = (revision - self.rng.i64(0..5)).max(self.store.compacted),
                _ => {}
            }
        }
        Some(Ok(changes.clone()))
    }
}
