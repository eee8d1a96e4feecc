//! Deals with hosts whose lease has gone. Such a host is marked as lost and loses its claims. After
//! `--forget-after`, or on request, its keys are deleted.
//!
//! Every host runs this. Each transaction is conditional on the lost host's keys being unchanged, so
//! only one host's attempt takes effect, and none does once the lost host has joined again.

use std::{collections::BTreeMap, time::Duration};

use arcstr::ArcStr;
use presenced_api::{Event, Time};

use crate::{
    config::{GRACE, RETRY},
    connection::EtcdReply,
    context::Context,
    etcd::{Failure, Op, Txn},
    event,
    keys::{Host, Key, Keys, TXN_BYTES, TXN_WRITES},
    problem::Problem,
    replica::{Replica, Versioned},
};

/// Each host waits this much longer than the one before it in the order of names, so that they do
/// not all try at once.
const STAGGER: Duration = Duration::from_millis(250);
/// Hosts past this position in the order all wait equally long.
const LAST_TURN: usize = 8;

#[derive(Default)]
pub struct LostHosts {
    absent: BTreeMap<ArcStr, Absence>,
    /// The revision of the replica when `absent` was last brought up to date.
    revision: i64,
    /// How much later than the first host this one acts.
    delay: Duration,
    /// The transaction that is under way, and the host that it is about.
    attempt: Option<(ArcStr, EtcdReply)>,
    problem: Problem,
}

/// What this host has seen of another that has no lease.
struct Absence {
    /// When the lease was first seen to be missing.
    since: Duration,
    /// The revision of the host's key.
    revision: i64,
    /// Whether the host has yet to be marked as lost, or still has claims.
    needs_marking: bool,
    /// Whether to forget the host without waiting for `--forget-after`.
    is_to_be_forgotten: bool,
    /// No transaction is tried before this, so that the result of the last one can arrive.
    paused_until: Duration,
}

impl LostHosts {
    /// Returns why etcd refuses to mark a host as lost. That host's sessions then still seem alive.
    pub fn problem(&self) -> Option<&str> {
        self.problem.latest()
    }

    /// Forgets a host as soon as it is marked as lost. It has no effect on a host that has a lease, or
    /// that takes one first.
    pub fn forget_soon(&mut self, name: &str) {
        if let Some(absence) = self.absent.get_mut(name) {
            absence.is_to_be_forgotten = true;
        }
    }

    pub fn step(&mut self, replica: &Replica, cx: &mut Context) -> bool {
        if self.revision != replica.revision {
            self.note_absences(replica, cx);
        }
        if let Some((name, reply)) = &mut self.attempt {
            let Some(result) = reply.take() else { return false };
            let pause = result.as_ref().err().map_or(RETRY, Failure::pause);
            if let Some(absence) = self.absent.get_mut(name) {
                absence.paused_until = cx.after(pause);
            }
            match result {
                Ok(_) => {
                    self.problem.clear();
                }
                // A refusal to mark a host as lost leaves its sessions looking alive, so it is reported.
                // A refusal to forget one does no such harm.
                Err(failure @ Failure::Refused(_))
                    if self.absent.get(name).is_some_and(|it| it.needs_marking) =>
                {
                    self.problem.raise(format!("cannot mark a host as lost: {failure}"));
                }
                Err(_) => {}
            }
            self.attempt = None;
            return true;
        }
        for (name, absence) in &self.absent {
            let Some(host) = replica.hosts.get(name) else { continue };
            let due = self.due_time(absence, &host.value, cx).max(absence.paused_until);
            if cx.clock.has_reached(due) {
                let txn = next_transaction(&cx.keys, replica, name, host, cx.clock.wall());
                self.attempt = Some((name.clone(), cx.commit(txn)));
                return true;
            }
        }
        false
    }

    fn note_absences(&mut self, replica: &Replica, cx: &Context) {
        self.revision = replica.revision;
        let mut earlier = std::mem::take(&mut self.absent);
        for (name, host) in &replica.hosts {
            if replica.leases.contains(name) {
                continue;
            }
            let needs_marking =
                host.value.lost.is_none() || replica.claims_of(name).next().is_some();
            let mut absence = match earlier.remove(name) {
                Some(absence) if absence.revision == host.revision || host.value.lost.is_some() => {
                    absence
                }
                // If the key was written and the host is not marked as lost, it was back in between,
                // so the wait starts again.
                _ => Absence {
                    since: cx.clock.now(),
                    revision: host.revision,
                    needs_marking,
                    is_to_be_forgotten: false,
                    paused_until: Duration::ZERO,
                },
            };
            absence.revision = host.revision;
            absence.needs_marking = needs_marking;
            self.absent.insert(name.clone(), absence);
        }
        // Another host may have done what etcd refused to this one.
        if !self.absent.values().any(|absence| absence.needs_marking) {
            self.problem.clear();
        }
        let hosts_before = replica.leases.iter().take_while(|name| **name < cx.config.host);
        self.delay = STAGGER * hosts_before.take(LAST_TURN).count() as u32;
    }

    fn due_time(&self, absence: &Absence, host: &Host, cx: &Context) -> Duration {
        let end_of_grace = absence.since + GRACE;
        let lost = match host.lost {
            Some(lost) if !absence.needs_marking => lost,
            // The host gets `GRACE` to take a new lease, or to tell its holders of their loss.
            _ => return end_of_grace + self.delay,
        };
        if absence.is_to_be_forgotten {
            return Duration::ZERO;
        }
        let kept_for = cx.config.forget_after.saturating_add(self.delay);
        let time_left = kept_for.saturating_sub(cx.clock.wall().since(lost));
        cx.clock.now().saturating_add(time_left).max(end_of_grace)
    }
}

/// Returns the next transaction for a host with no lease. The first ones mark it as lost and end its
/// claims, some at a time. Once that is done, the next one forgets the host.
fn next_transaction(
    keys: &Keys,
    replica: &Replica,
    name: &str,
    host: &Versioned<Host>,
    now: Time,
) -> Txn {
    let mut writes = Vec::new();
    let mut events = String::new();
    for claim in replica.claims_of(name).take(TXN_WRITES) {
        if events.len() < TXN_BYTES {
            writes.push(keys.delete(claim.key()));
            events += &claim.loss_event(now);
        }
    }
    if host.value.lost.is_some() && writes.is_empty() {
        events += &event::of_host(now, name, Event::Forgotten { context: None });
        writes.push(Op::Delete { key: keys.sessions_of(name), is_prefix: true });
        writes.push(keys.delete(Key::Host(name)));
    } else {
        if host.value.lost.is_none() {
            events += &event::of_host(now, name, Event::Unreachable {});
        }
        let marked = Host { lost: host.value.lost.or(Some(now)), ..host.value.clone() };
        writes.push(keys.put(Key::Host(name), &marked));
    }
    writes.push(keys.put_events(events));
    let when = vec![keys.is_at(Key::Lease(name), 0), keys.is_at(Key::Host(name), host.revision)];
    Txn { when, then: writes, ..Txn::default() }
}
