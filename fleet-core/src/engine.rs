//! The engine owns all the parts, and runs them. It only routes, and decides nothing itself.
//!
//! Each part has a method `step`, which makes at most one change of state and returns whether it did.
//! After each input the engine calls them in a fixed order, and starts again from the first whenever
//! one has moved, until none does. So an earlier part always sees a change before a later one acts on it.

use std::time::Duration;

use arcstr::ArcStr;

use crate::{
    backing::Releases,
    clock::Now,
    config::Config,
    context::Context,
    etcd::Failure,
    full_etcd::FullEtcd,
    guarantee::{self, Guarantee},
    health::Health,
    lease::Lease,
    lost_hosts::LostHosts,
    member_status::MemberStatus,
    membership::{self, Membership},
    messages::{Action, Input},
    mirror::Mirror,
    publisher::{self, Publisher},
    quorum::Quorum,
    replica::{Replica, RowKey},
    requests::{self, Requests, why_cut_off, why_not_current, why_view_is_unreliable},
};

pub struct Engine {
    cx: Context,
    guarantee: Guarantee,
    quorum: Quorum,
    mirror: Mirror,
    lost_hosts: LostHosts,
    membership: Membership,
    lease: Lease,
    releases: Releases,
    publisher: Publisher,
    full_etcd: FullEtcd,
    member_status: MemberStatus,
    requests: Requests,
}

impl Engine {
    /// Makes an engine, which has its first actions ready.
    pub fn new(config: Config, now: Now) -> Self {
        let mut engine = Self {
            guarantee: Guarantee::new(now.uptime),
            quorum: Quorum::new(config.highest_revision),
            mirror: Mirror::default(),
            lost_hosts: LostHosts::default(),
            membership: Membership::default(),
            lease: Lease::default(),
            releases: Releases::default(),
            publisher: Publisher::default(),
            full_etcd: FullEtcd::default(),
            member_status: MemberStatus::default(),
            requests: Requests::default(),
            cx: Context::new(config, now),
        };
        engine.handle(Input::Tick, now);
        engine
    }

    /// Takes an input, and does all that follows from it and from the time. The getters below answer as
    /// of this `now`, so a driver gives a `Tick` before it reads them for a client.
    pub fn handle(&mut self, input: Input, now: Now) {
        self.cx.clock.start_round(now);
        match input {
            Input::Tick => {}
            Input::Etcd(id, result) => self.cx.etcd.receive(id, result),
            Input::Monitor(id, reply) => self.cx.monitor.receive(id, reply),
            Input::Request(id, request) => self.requests.add(id, request, &self.cx),
            Input::Cancel(id) => self.requests.remove(id, &mut self.releases),
            Input::CredentialsChanged => self.cx.etcd.reconnect(),
        }
        while self.step() {
            self.cx.clock.start_round(now);
        }
        // Readers of the event stream must be told when the replica is no longer trusted. Asking the clock
        // makes that time a deadline, so that the engine is run then.
        self.cx.clock.has_reached(self.quorum.trusted_until(&self.cx));
        self.mirror.replica.table.expire(now.wall);
    }

    fn step(&mut self) -> bool {
        self.step_guarantee()
            || self.cx.etcd.step(&mut self.cx.clock)
            || self.cx.monitor.step(&mut self.cx.clock, &mut self.cx.obstacle)
            || self.mirror.step(&mut self.quorum, &mut self.cx)
            || self.lost_hosts.step(&self.mirror.replica, &mut self.cx)
            || self.step_membership()
            || self.lease.step(&mut self.quorum, &mut self.cx)
            || self.releases.step(&mut self.cx)
            || self.step_publisher()
            || self.full_etcd.step(&self.mirror, &mut self.cx)
            || self.member_status.step(&self.quorum, &mut self.cx)
            || self.step_requests()
            // The quorum is last, so that all the parts that need a check share one.
            || self.quorum.step(&mut self.cx)
    }

    fn step_guarantee(&mut self) -> bool {
        let parts = guarantee::Parts {
            mirror: &mut self.mirror,
            lease: &mut self.lease,
            membership: &mut self.membership,
            releases: &mut self.releases,
        };
        self.guarantee.step(parts, &mut self.cx)
    }

    fn step_membership(&mut self) -> bool {
        let parts = membership::Parts {
            quorum: &mut self.quorum,
            mirror: &self.mirror,
            lease: &mut self.lease,
            lost_hosts: &mut self.lost_hosts,
            has_guarantee: self.guarantee.is_active(),
        };
        self.membership.step(parts, &mut self.cx)
    }

    fn step_publisher(&mut self) -> bool {
        let parts = publisher::Parts {
            mirror: &self.mirror,
            revisions: &self.quorum.revisions,
            membership: &mut self.membership,
            guarantee: &mut self.guarantee,
            releases: &mut self.releases,
        };
        self.publisher.step(parts, &mut self.cx)
    }

    fn step_requests(&mut self) -> bool {
        let parts = requests::Parts {
            quorum: &mut self.quorum,
            mirror: &self.mirror,
            guarantee: &self.guarantee,
            publisher: &mut self.publisher,
            releases: &mut self.releases,
            lost_hosts: &mut self.lost_hosts,
            member_status: &mut self.member_status,
        };
        self.requests.step(parts, &mut self.cx)
    }

    pub fn next_action(&mut self) -> Option<Action> {
        (self.cx.etcd.next_action())
            .or_else(|| self.cx.monitor.next_action())
            .or_else(|| self.cx.actions.pop_front())
    }

    /// Returns the uptime at which the engine needs a `Tick`, if no other input comes first.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.cx.clock.next_deadline()
    }

    pub fn host(&self) -> &ArcStr {
        &self.cx.config.host
    }

    pub fn replica(&self) -> &Replica {
        &self.mirror.replica
    }

    /// Returns the uids that the local monitor lets read every user's sessions.
    pub fn observers(&self) -> &[u32] {
        self.cx.monitor.observers()
    }

    /// Returns whether this is a claim that this host holds, as far as the replica shows.
    pub fn holds(&self, key: &RowKey) -> bool {
        let claim = self.replica().claim_at(key);
        key.host == *self.host() && claim.is_some_and(|claim| !self.replica().is_lost_early(claim))
    }

    /// Returns for how much longer no other host can get this claim. It is `None` unless this host holds
    /// the claim and can vouch for it.
    pub fn held_for(&self, key: &RowKey) -> Option<Duration> {
        if self.holds(key) { self.guarantee.time_left(&self.cx) } else { None }
    }

    /// Returns whether the replica is following the truth, so that its silence means that nothing has
    /// happened.
    pub fn is_in_contact(&self) -> bool {
        self.quorum.trusted_until(&self.cx) > self.cx.clock.now()
            && why_view_is_unreliable(&self.quorum, &self.lost_hosts, &self.cx).is_none()
    }

    /// Returns whether this host has joined the fleet, and is publishing.
    pub fn is_ready(&self) -> bool {
        self.guarantee.time_left(&self.cx).is_some() && self.obstacle().is_none()
    }

    fn obstacle(&self) -> Option<String> {
        if let Some(cause) = why_cut_off(&self.quorum, &self.cx) {
            return Some(cause);
        }
        if self.cx.etcd.is_full {
            return Some(Failure::Full.to_string());
        }
        self.quorum.revisions.past_limit().or_else(|| Some(self.cx.obstacle.latest()?.to_owned()))
    }

    pub fn health(&self) -> Health {
        let cx = &self.cx;
        let revisions = &self.quorum.revisions;
        let is_current =
            cx.etcd.problem.latest().is_none() && self.quorum.trusted_until(cx) > cx.clock.now();
        let warnings =
            [self.member_status.warning(), revisions.warning(), self.lost_hosts.problem()];
        Health {
            member: cx.etcd.url().to_owned(),
            etcd_version: self.member_status.version().map(str::to_owned),
            etcd_revision: revisions.current(),
            etcd_problem: if is_current { None } else { Some(why_not_current(&self.mirror, cx)) },
            is_etcd_full: cx.etcd.is_full,
            went_back: revisions.went_back().map(str::to_owned),
            obstacle: self.obstacle(),
            warnings: warnings.into_iter().flatten().map(str::to_owned).collect(),
            member_failures: cx.etcd.failures(),
            lost_claims: self.guarantee.lost_claims(),
        }
    }
}
