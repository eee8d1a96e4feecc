//! Finds out what is true of etcd as a whole. A reply from one member proves nothing: a member whose
//! disk has stalled goes on renewing leases, and its watch stays open and silent.
//!
//! The proof is a *check*: a linearizable read of a few keys, which a member can answer only once a
//! quorum has told it how far the log goes. A check is *confirmed* once the replica has all the events
//! that it showed, which proves the watch too.
//!
//! A part that needs proof asks for a check and gets its number, and later looks for the result. Parts
//! that ask while a read is under way share the next one.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use crate::{
    connection::EtcdReply,
    context::Context,
    etcd::{Failure, Get, KeyValue, Op, Reply, Txn},
    keys::{FORMAT, Key},
    messages::Action,
    revisions::Revisions,
};

/// Past this many unconfirmed checks, a new one replaces the newest.
const MOST_UNCONFIRMED: usize = 64;

/// The number of a check. They are numbered in the order in which they are sent.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct CheckNumber(u64);

#[derive(Default)]
pub struct Check {
    number: CheckNumber,
    pub sent: Duration,
    pub answered: Duration,
    /// The connection that it was answered on.
    pub connection: u64,
    pub term: u64,
    pub revision: i64,
    /// The last revision that wrote events, or 0.
    pub events_revision: i64,
    pub has_log_id: bool,
    /// The lease key that has this host's name.
    pub lease_key: Option<KeyValue>,
    /// The host key that has this host's name.
    pub host_key: Option<KeyValue>,
}

pub struct Quorum {
    pub revisions: Revisions,
    last_sent: CheckNumber,
    /// Reads go on until one with this number has been answered.
    wanted: CheckNumber,
    read: Option<Read>,
    paused_until: Duration,
    answered: Option<Arc<Check>>,
    /// The checks that the replica has not reached yet, oldest first.
    unconfirmed: VecDeque<Arc<Check>>,
    confirmed: Option<Arc<Check>>,
}

struct Read {
    reply: EtcdReply,
    sent: Duration,
    highest_revision: i64,
}

impl Quorum {
    pub fn new(highest_revision: i64) -> Self {
        Self {
            revisions: Revisions::new(highest_revision),
            last_sent: CheckNumber::default(),
            wanted: CheckNumber::default(),
            read: None,
            paused_until: Duration::ZERO,
            answered: None,
            unconfirmed: VecDeque::new(),
            confirmed: None,
        }
    }

    /// Asks for a new check. It is tried again, on one member after another, until it is answered.
    pub fn ask(&mut self) -> CheckNumber {
        self.wanted = CheckNumber(self.last_sent.0 + 1);
        self.wanted
    }

    /// Returns the latest check, if it has this number or a higher one.
    pub fn answered(&self, check_number: CheckNumber) -> Option<Arc<Check>> {
        self.answered.clone().filter(|check| check.number >= check_number)
    }

    /// Returns the latest confirmed check, if it has this number or a higher one.
    pub fn confirmed(&self, check_number: CheckNumber) -> Option<Arc<Check>> {
        self.confirmed.clone().filter(|check| check.number >= check_number)
    }

    pub fn latest(&self) -> Option<&Check> {
        self.answered.as_deref()
    }

    pub fn oldest_unconfirmed(&self) -> Option<&Check> {
        self.unconfirmed.front().map(Arc::as_ref)
    }

    /// Returns until when the replica can be trusted to be following etcd.
    pub fn trusted_until(&self, cx: &Context) -> Duration {
        self.confirmed.as_ref().map_or(Duration::ZERO, |check| check.sent + cx.config.trusted_for())
    }

    /// Confirms the checks whose events the replica has. Returns whether there were any.
    pub fn confirm_up_to(&mut self, events_revision: i64, cx: &mut Context) -> bool {
        let is_reached = |check: &Arc<Check>| check.events_revision <= events_revision;
        let Some(last) = self.unconfirmed.iter().rposition(is_reached) else { return false };
        self.confirmed = self.unconfirmed.drain(..=last).next_back();
        if cx.etcd.problem.clear() {
            log::info!("etcd answers again, at {}", cx.etcd.url());
        }
        true
    }

    pub fn step(&mut self, cx: &mut Context) -> bool {
        let Some(read) = &mut self.read else {
            if !self.is_read_needed(cx) || !cx.clock.has_reached(self.paused_until) {
                return false;
            }
            self.send(cx);
            return true;
        };
        let Some(result) = read.reply.take() else { return false };
        let Read { sent, highest_revision, .. } = *read;
        self.read = None;
        match result {
            Ok(reply) => {
                self.revisions.note_current(reply.revision, highest_revision);
                self.take_reply(reply, sent, cx);
            }
            Err(failure) => {
                if matches!(failure, Failure::Refused(_)) {
                    cx.etcd.problem.raise(&failure);
                }
                self.paused_until = cx.after(failure.pause());
            }
        }
        true
    }

    fn is_read_needed(&self, cx: &mut Context) -> bool {
        if self.answered(self.wanted).is_none() {
            return true;
        }
        // While the replica is behind, as during a long snapshot, the lease waits and sends nothing.
        // Checks go on all the same, so that a member which fails meanwhile is left in time.
        let interval = cx.config.renewal_interval();
        self.unconfirmed.back().is_some_and(|check| cx.clock.has_reached(check.answered + interval))
    }

    fn send(&mut self, cx: &mut Context) {
        let host = &cx.config.host;
        let keys = [Key::Format, Key::LogId, Key::Lease(host), Key::Host(host)];
        let mut reads: Vec<_> = keys.into_iter().map(|key| cx.keys.get(key)).collect();
        let events = Get { key: cx.keys.name(Key::Events), omits_value: true, ..Get::default() };
        reads.push(Op::Get(events));
        self.last_sent.0 += 1;
        self.read = Some(Read {
            reply: cx.commit(Txn { then: reads, ..Txn::default() }),
            sent: cx.clock.now(),
            highest_revision: self.revisions.highest(),
        });
    }

    fn take_reply(&mut self, reply: Reply, sent: Duration, cx: &mut Context) {
        let mut check = Check {
            number: self.last_sent,
            sent,
            answered: cx.clock.now(),
            connection: cx.etcd.number(),
            term: reply.term,
            revision: reply.revision,
            ..Check::default()
        };
        for found in reply.keys {
            match cx.keys.parse(&found.key) {
                Some(Key::Format) if found.value != FORMAT.as_bytes() => {
                    // Nothing is written without a check, so dropping this one leaves the keys alone.
                    let other = String::from_utf8_lossy(&found.value);
                    cx.actions.push_back(Action::Exit(format!(
                        "the keys under {} have format {other}, and this release reads {FORMAT}",
                        cx.keys.prefix
                    )));
                    self.paused_until = Duration::MAX;
                    return;
                }
                Some(Key::Events) => check.events_revision = found.revision,
                Some(Key::LogId) => check.has_log_id = true,
                Some(Key::Lease(_)) => check.lease_key = Some(found),
                Some(Key::Host(_)) => check.host_key = Some(found),
                _ => {}
            }
        }
        self.revisions.note_events(check.events_revision, cx);
        let check = Arc::new(check);
        if self.unconfirmed.len() == MOST_UNCONFIRMED {
            self.unconfirmed.pop_back();
        }
        self.unconfirmed.push_back(check.clone());
        self.answered = Some(check);
    }
}
