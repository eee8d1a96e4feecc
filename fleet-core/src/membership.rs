//! Joins the fleet: makes sure that no other host has this host's name, and then writes its lease key
//! and its host key. It joins again for each new lease, and whenever the publisher asks.
//!
//! Each join gives the lease key a new revision, and the publisher's writes are conditional on that
//! revision. So a join also makes sure that no earlier write can still take effect.

use std::time::Duration;

use crate::{
    config::{CLIENT_TIMEOUT, RETRY},
    connection::EtcdReply,
    context::Context,
    etcd::{Failure, KeyValue, Op, Request, Txn},
    keys::{FORMAT, Host, Key},
    lease::Lease,
    lost_hosts::LostHosts,
    messages::Action,
    mirror::Mirror,
    namesake::Namesake,
    quorum::{Check, CheckNumber, Quorum},
};

#[derive(Default)]
pub struct Membership {
    /// The last join that is known to have succeeded, while its lease key is not known to be gone.
    joined: Option<Joined>,
    /// Whether the publisher may write under that join.
    may_publish: bool,
    namesake: Option<Namesake>,
    step: Step,
}

#[derive(Clone, Copy)]
pub struct Joined {
    pub lease: i64,
    pub revision: i64,
}

#[derive(Default)]
enum Step {
    #[default]
    Idle,
    Paused {
        until: Duration,
    },
    Checking(CheckNumber),
    /// The lease of another holder of this name is being looked at.
    ReadingOtherLease(EtcdReply),
    Joining {
        reply: EtcdReply,
        lease: i64,
    },
    /// This host has given up its lease, and waits for the others to mark it as lost.
    Leaving {
        until: Duration,
    },
}

/// The other parts that a join depends on.
pub struct Parts<'a> {
    pub quorum: &'a mut Quorum,
    pub mirror: &'a Mirror,
    pub lease: &'a mut Lease,
    pub lost_hosts: &'a mut LostHosts,
    /// Whether this host's claims are still guaranteed by an earlier join.
    pub has_guarantee: bool,
}

impl Membership {
    pub fn joined(&self) -> Option<Joined> {
        self.joined
    }

    /// Returns the revision of the lease key that the publisher's writes must be conditional on.
    pub fn publishing_revision(&self) -> Option<i64> {
        if self.may_publish { Some(self.joined?.revision) } else { None }
    }

    /// Makes the publisher wait for a new join.
    pub fn stop_publishing(&mut self) {
        self.may_publish = false;
    }

    /// Forgets the last join, and any that is under way, because neither can be relied on.
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    /// Revokes the lease, to make this host unreachable on purpose. If etcd does not get the request,
    /// the lease expires instead.
    pub fn leave(&mut self, cx: &mut Context) {
        if let Some(joined) = self.joined {
            cx.ask_etcd(Request::Revoke { lease: joined.lease });
        }
        // Joining again at once would keep the other hosts from marking this one as lost.
        let until = cx.after(cx.config.ttl + CLIENT_TIMEOUT);
        *self = Self { step: Step::Leaving { until }, ..Self::default() };
    }

    pub fn step(&mut self, parts: Parts, cx: &mut Context) -> bool {
        if let Some(joined) = self.joined
            && has_key_gone(joined, &parts, cx)
        {
            log::warn!("this host's lease has gone");
            if parts.lease.current().is_some_and(|lease| lease.id == joined.lease) {
                parts.lease.discard();
            }
            self.joined = None;
            self.may_publish = false;
            return true;
        }
        self.step = match &mut self.step {
            Step::Idle => {
                if !self.should_join(&parts, cx) {
                    return false;
                }
                self.may_publish = false;
                Step::Checking(parts.quorum.ask())
            }
            Step::Paused { until } => {
                if !cx.clock.has_reached(*until) {
                    return false;
                }
                Step::Idle
            }
            Step::Checking(check_number) => {
                let Some(check) = parts.quorum.confirmed(*check_number) else { return false };
                self.take_check(&check, parts, cx)
            }
            Step::ReadingOtherLease(reply) => {
                let Some(result) = reply.take() else { return false };
                if let (Ok(reply), Some(namesake)) = (result, &mut self.namesake) {
                    namesake.note_time_to_live(reply.lease, cx.clock.now());
                }
                Step::Paused { until: cx.after(RETRY) }
            }
            Step::Joining { reply, lease } => match reply.take() {
                None => return false,
                Some(Ok(reply)) if reply.succeeded => {
                    self.joined = Some(Joined { lease: *lease, revision: reply.revision });
                    self.may_publish = true;
                    Step::Idle
                }
                // One of this host's keys has changed since the check.
                Some(Ok(_)) => Step::Idle,
                Some(Err(failure)) => {
                    if matches!(failure, Failure::Refused(_)) {
                        cx.obstacle.raise(&failure);
                    }
                    Step::Paused { until: cx.after(failure.pause()) }
                }
            },
            Step::Leaving { until } => {
                let replica = &parts.mirror.replica;
                let host = &cx.config.host;
                let is_lost =
                    replica.lost_since(host).is_some() && replica.claims_of(host).next().is_none();
                if !is_lost && !cx.clock.has_reached(*until) {
                    return false;
                }
                Step::Idle
            }
        };
        true
    }

    fn should_join(&self, parts: &Parts, cx: &Context) -> bool {
        let Some(lease) = parts.lease.current() else { return false };
        if cx.etcd.is_full || parts.quorum.revisions.past_limit().is_some() {
            return false;
        }
        let has_this_lease = self.joined.is_some_and(|joined| joined.lease == lease.id);
        // Claims move to a new lease even while the monitor is restarting.
        if !has_this_lease && parts.has_guarantee {
            return true;
        }
        // Otherwise a host that cannot publish must not make itself look reachable.
        cx.monitor.outline().is_some() && !(has_this_lease && self.may_publish)
    }

    fn take_check(&mut self, check: &Check, parts: Parts, cx: &mut Context) -> Step {
        let stored: Option<Host> =
            check.host_key.as_ref().and_then(|key| serde_json::from_slice(&key.value).ok());
        let is_ours =
            stored.as_ref().is_some_and(|host| host.installation == cx.config.installation);
        if let Some(key) = &check.lease_key
            && key.value != cx.config.registration.as_bytes()
        {
            return self.wait_for_namesake(key, check.term, is_ours, cx);
        }
        // Another installation had this name. Its sessions may still be alive, so they are forgotten
        // and not ended.
        if stored.is_some() && !is_ours {
            cx.obstacle.raise("waiting for an earlier host of this name to be forgotten");
            parts.lost_hosts.forget_soon(&cx.config.host);
            return Step::Paused { until: cx.after(RETRY) };
        }
        let Some(lease) = parts.lease.current() else { return Step::Idle };
        let host = stored.unwrap_or_else(|| Host {
            installation: cx.config.installation.clone(),
            cursor: None,
            log: None,
            registries: Vec::new(),
            lost: None,
        });
        let txn = join_transaction(check, &host, lease.id, cx);
        Step::Joining { reply: cx.commit(txn), lease: lease.id }
    }

    /// Deals with a lease key that has this host's name, and that this boot did not write.
    fn wait_for_namesake(
        &mut self,
        key: &KeyValue,
        term: u64,
        has_our_installation: bool,
        cx: &mut Context,
    ) -> Step {
        let earlier = self.namesake.take().filter(|namesake| namesake.is_about(term, key.lease));
        let namesake = earlier.unwrap_or_else(|| Namesake::new(term, key.lease, cx.clock.now()));
        if !has_our_installation || namesake.seems_renewed() {
            cx.actions.push_back(Action::Exit(format!(
                "another host is in the fleet as `{}`: give this one another name with --host",
                cx.config.host
            )));
            return Step::Paused { until: Duration::MAX };
        }
        self.namesake = Some(namesake);
        cx.obstacle.raise("waiting for the lease of this host's last boot to lapse");
        Step::ReadingOtherLease(cx.ask_etcd(Request::TimeToLive { lease: key.lease }))
    }
}

/// Returns whether the watch or a check shows that the lease key has gone since this join.
fn has_key_gone(joined: Joined, parts: &Parts, cx: &Context) -> bool {
    let replica = &parts.mirror.replica;
    if parts.mirror.has_reached(joined.revision) && !replica.leases.contains(&cx.config.host) {
        return true;
    }
    let is_ours = |key: &KeyValue| key.value == cx.config.registration.as_bytes();
    parts.quorum.latest().is_some_and(|check| {
        check.revision >= joined.revision && !check.lease_key.as_ref().is_some_and(is_ours)
    })
}

fn join_transaction(check: &Check, host: &Host, lease: i64, cx: &mut Context) -> Txn {
    let keys = &cx.keys;
    let name = &cx.config.host;
    let revision_of = |key: &Option<KeyValue>| key.as_ref().map_or(0, |key| key.revision);
    let mut when = vec![
        keys.is_at(Key::Lease(name), revision_of(&check.lease_key)),
        keys.is_at(Key::Host(name), revision_of(&check.host_key)),
    ];
    let registration = cx.config.registration.clone();
    let mut then = vec![
        keys.put_text(Key::Format, FORMAT.to_owned()),
        Op::Put { key: keys.name(Key::Lease(name)), value: registration, lease: Some(lease) },
        // Writing the host key, even unchanged, fails any transaction that would mark this host as lost.
        keys.put(Key::Host(name), host),
        keys.put_events(String::new()),
    ];
    // The first host to join gives the fleet's log its id.
    if !check.has_log_id {
        when.push(keys.is_at(Key::LogId, 0));
        then.push(keys.put_text(Key::LogId, format!("{:016x}", cx.rng.u64(..))));
    }
    Txn { when, then, ..Txn::default() }
}
