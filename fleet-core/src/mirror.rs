//! Keeps the replica in step with etcd. It reads a snapshot and then watches for changes. After a
//! failure it resumes the watch if etcd's history is still the one that the replica was read from,
//! and otherwise it reads a new snapshot.
//!
//! etcd before 3.4.36 and 3.5.18 can repeat, rewind or lose a watch's events. A revision that the
//! replica has passed is ignored, and one that follows a gap leads to a new snapshot.

use std::time::Duration;

use crate::{
    connection::EtcdReply,
    context::Context,
    etcd::{Failure, Get, KeyValue, Op, Request, Txn},
    keys::Key,
    quorum::{Check, CheckNumber, Quorum},
    replica::Replica,
    snapshot::{LOAD_TIMEOUT, Snapshot},
};

/// The snapshot is taken this many revisions back, and the rest are replayed, so that subscribers
/// can resume across a restart.
const REPLAYED_REVISIONS: i64 = 1000;
/// A watch gets at least this long to deliver what a check has shown.
const SHORTEST_WATCH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Mirror {
    pub replica: Replica,
    /// A new snapshot whose later revisions are being replayed. It takes the replica's place only
    /// when it has caught up, so that no reader ever sees the past.
    replay: Option<Replay>,
    must_load: bool,
    /// Whether a replay has lost events too, so that the next snapshot must do without one.
    has_replay_failed: bool,
    /// Whether etcd has turned out to have another history, and nothing has been done about that yet.
    has_history_changed: bool,
    breaks: u64,
    step: Step,
    /// When the watch was opened, or last delivered something.
    last_delivery: Duration,
}

struct Replay {
    replica: Replica,
    /// The replay is over once the replica has the events of this revision.
    target: i64,
    /// Whether the watch has delivered any of it.
    has_begun: bool,
}

enum Step {
    Paused {
        until: Duration,
    },
    Checking(CheckNumber),
    /// The replica's last events are being read again from etcd's history.
    Verifying(EtcdReply),
    Loading {
        snapshot: Box<Snapshot>,
        target: i64,
    },
    Watching(EtcdReply),
}

impl Default for Step {
    fn default() -> Self {
        Self::Paused { until: Duration::ZERO }
    }
}

impl Mirror {
    /// Returns whether the replica is following etcd, and has this revision.
    pub fn has_reached(&self, revision: i64) -> bool {
        self.is_following() && self.replica.revision >= revision
    }

    pub fn is_following(&self) -> bool {
        matches!(self.step, Step::Watching(_)) && self.replay.is_none()
    }

    /// Returns how often the keys have changed with no event to explain it: a new snapshot was read, or
    /// a claim's key was deleted by hand. What the publisher believes etcd to have may then be wrong.
    pub fn breaks(&self) -> u64 {
        self.breaks
    }

    /// Returns true once each time that etcd turns out to have been wiped or restored.
    pub fn take_history_change(&mut self) -> bool {
        std::mem::take(&mut self.has_history_changed)
    }

    pub fn step(&mut self, quorum: &mut Quorum, cx: &mut Context) -> bool {
        if self.is_following() && quorum.confirm_up_to(self.replica.events_revision(), cx) {
            return true;
        }
        let next = match &mut self.step {
            Step::Paused { until } => {
                if !cx.clock.has_reached(*until) {
                    return false;
                }
                Ok(Step::Checking(quorum.ask()))
            }
            Step::Checking(check_number) => {
                let Some(check) = quorum.answered(*check_number) else { return false };
                Ok(self.load_or_verify(&check, cx))
            }
            Step::Verifying(reply) => {
                let Some(result) = reply.take() else { return false };
                result.map(|reply| self.resume(&reply.keys, cx))
            }
            Step::Loading { snapshot, target } => {
                let Some(result) = snapshot.poll(cx) else { return false };
                let target = *target;
                result.map(|replica| {
                    self.start_replay(Replay { replica, target, has_begun: false }, cx)
                })
            }
            Step::Watching(reply) => {
                let Some(result) = reply.take() else { return self.time_out_watch(quorum, cx) };
                result.map(|reply| self.apply(&reply.keys, quorum, cx))
            }
        };
        self.step = next.unwrap_or_else(|failure| self.pause_after(&failure, cx));
        true
    }

    fn pause_after(&mut self, failure: &Failure, cx: &mut Context) -> Step {
        self.replay = None;
        match failure {
            Failure::NoSuchRevision => {
                log::warn!("etcd has compacted what this host missed, so it reads the keys anew");
                self.must_load = true;
            }
            Failure::Refused(_) => cx.etcd.problem.raise(failure),
            _ => {}
        }
        Step::Paused { until: cx.after(failure.pause()) }
    }

    fn load_or_verify(&mut self, check: &Check, cx: &mut Context) -> Step {
        if !self.must_load && check.events_revision < self.replica.events_revision() {
            self.note_other_history();
        }
        if self.must_load || self.replica.revision == 0 {
            let back = if self.has_replay_failed { 0 } else { REPLAYED_REVISIONS };
            let snapshot = Box::new(Snapshot::start(check.revision, back, cx));
            return Step::Loading { snapshot, target: check.events_revision };
        }
        // A restored etcd may have grown past the replica's revision again, with other events.
        let at_revision = Some(self.replica.revision);
        let get = |key| Op::Get(Get { key: cx.keys.name(key), at_revision, ..Get::default() });
        let reads = vec![get(Key::Events), get(Key::LogId)];
        Step::Verifying(cx.commit(Txn { then: reads, ..Txn::default() }))
    }

    fn resume(&mut self, keys: &[KeyValue], cx: &mut Context) -> Step {
        if !self.replica.has_same_history(keys, &cx.keys) {
            self.note_other_history();
            return Step::default();
        }
        self.watch_from(self.replica.revision + 1, cx)
    }

    fn note_other_history(&mut self) {
        log::warn!("etcd no longer has what this host read from it, so it reads the keys anew");
        self.has_history_changed = true;
        self.must_load = true;
    }

    fn start_replay(&mut self, replay: Replay, cx: &mut Context) -> Step {
        let step = self.watch_from(replay.replica.revision + 1, cx);
        self.replay = Some(replay);
        self.finish_replay(cx);
        step
    }

    fn finish_replay(&mut self, cx: &Context) {
        let is_over = |replay: &mut Replay| replay.replica.events_revision() >= replay.target;
        let Some(Replay { mut replica, .. }) = self.replay.take_if(is_over) else { return };
        replica.copy_early_losses_from(&self.replica, cx.clock.wall());
        self.replica = replica;
        self.breaks += 1;
        self.must_load = false;
        self.has_replay_failed = false;
    }

    fn watch_from(&mut self, start_revision: i64, cx: &mut Context) -> Step {
        self.last_delivery = cx.clock.now();
        let prefix = cx.keys.prefix.clone();
        Step::Watching(cx.ask_etcd(Request::Watch { prefix, start_revision }))
    }

    fn apply(&mut self, changes: &[KeyValue], quorum: &mut Quorum, cx: &mut Context) -> Step {
        for changes in changes.chunk_by(|one, next| one.revision == next.revision) {
            let replica = match &mut self.replay {
                Some(replay) => {
                    replay.has_begun = true;
                    &mut replay.replica
                }
                None => &mut self.replica,
            };
            if changes[0].revision <= replica.revision {
                continue;
            }
            if replica.would_skip_events(changes, &cx.keys) {
                log::warn!("etcd's watch has lost events, so this host reads the keys anew");
                self.has_replay_failed = self.replay.take().is_some();
                self.must_load = true;
                return Step::default();
            }
            replica.advance(changes, &cx.keys, cx.clock.wall());
            self.last_delivery = cx.clock.now();
            self.finish_replay(cx);
        }
        if std::mem::take(&mut self.replica.has_lost_a_claim_key) {
            self.breaks += 1;
        }
        quorum.revisions.note_events(self.replica.events_revision(), cx);
        Step::Watching(cx.etcd.send(Request::NextChanges, cx.clock.now(), None))
    }

    /// Leaves a member whose watch does not deliver what a check has shown. Returns whether it did.
    fn time_out_watch(&mut self, quorum: &Quorum, cx: &mut Context) -> bool {
        let Some(check) = quorum.oldest_unconfirmed() else { return false };
        // etcd sends a replay as one message, which can be large. Silence after that means a lost event.
        let timeout = if self.replay.as_ref().is_some_and(|replay| !replay.has_begun) {
            LOAD_TIMEOUT
        } else {
            (cx.config.ttl / 2).max(SHORTEST_WATCH_TIMEOUT)
        };
        if !cx.clock.has_reached(check.answered.max(self.last_delivery) + timeout) {
            return false;
        }
        if self.replay.is_some() {
            self.has_replay_failed = true;
        }
        cx.etcd.leave_member("its watch has fallen silent");
        true
    }
}
