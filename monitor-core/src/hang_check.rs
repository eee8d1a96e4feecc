//! Decides whether one session's *owner*, the process that it belongs to, lives but does not respond.
//!
//! The monitor calls [`HangCheck::check`] at regular times. It never connects to the owner, and goes by
//! four signs:
//!
//! - The process is stopped or frozen (`hang_check/halt.rs`).
//! - A connection stays at the front of its listener's accept queue (`hang_check/accept.rs`).
//! - That queue stays full (`hang_check/full.rs`).
//! - Its heartbeat is late. A heartbeat is any write or touch of the session's record or heartbeat file.
//!
//! The result is only advice. No [`Session`](crate::Session) ever hears of it, so it can end no session
//! and remove no file.

mod accept;
mod full;
mod halt;

use core::time::Duration;

use serde::{Deserialize, Serialize};

use self::{accept::AcceptCheck, full::FullCheck, halt::HaltCheck};
use crate::{Moment, Wait};

/// Why a session is unresponsive. If several hold, the first in this list is reported.
#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Symptom {
    /// A signal or a debugger has stopped the owner.
    Stopped,
    /// The owner's cgroup is frozen, as by `docker pause`.
    Frozen,
    /// One connection has waited too long for the owner to accept it.
    NotAccepting,
    /// The listener's queue has stayed full, whether the server is stuck or only overloaded.
    BacklogFull,
    /// The owner's heartbeat is late.
    Silent,
}

/// How long each kind of trouble must last before it is reported. Zero turns that check off.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Thresholds {
    /// This applies to an owner that is stopped, frozen or not accepting, or whose queue is full.
    pub unresponsive_after: Duration,
    /// This is how long the owner may go without a heartbeat.
    pub heartbeat: Duration,
}

impl Thresholds {
    const CHECKS_PER_THRESHOLD: u32 = 10;
    const SHORTEST_PERIOD: Duration = Duration::from_millis(20);
    const LONGEST_PERIOD: Duration = Duration::from_secs(1);

    /// Returns the time between checks, or `None` if both thresholds are turned off.
    pub fn period(self) -> Option<Duration> {
        let thresholds = [self.unresponsive_after, self.heartbeat];
        let shortest = thresholds.into_iter().filter(|threshold| !threshold.is_zero()).min()?;
        let period = shortest / Self::CHECKS_PER_THRESHOLD;
        Some(period.clamp(Self::SHORTEST_PERIOD, Self::LONGEST_PERIOD))
    }
}

/// What keeps a process from running.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Halt {
    /// A signal or a debugger has stopped it.
    Stopped,
    /// Cgroup v2 has frozen it. That wakes the process, so its CPU time changes as it freezes.
    Frozen,
    /// Cgroup v1 has frozen it. That does not wake a sleeping process, so its CPU time shows neither
    /// the freeze nor the thaw.
    FrozenAsleep,
}

/// What is in the accept queue of a session's listener.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Waiting {
    /// The monitor has not read the queues yet.
    NotRead,
    /// No connection is known to be waiting, or the session has no listener.
    Nobody,
    /// A connection is waiting, and has been for this long.
    Somebody(Wait),
}

/// A `HangObserver` answers a check's questions about one session, from the real host.
pub trait HangObserver {
    /// Returns a number that changes whenever the owner uses CPU time, or `None` if there is no owner
    /// to check. Every check calls this, so it must be cheap.
    fn cpu_time(&mut self) -> Option<u64>;

    /// Returns what keeps the owner from running. This reads several files, so it is seldom called.
    fn halt(&mut self) -> Option<Halt>;

    /// Returns what the latest reading of the listener's accept queue showed.
    fn waiting(&mut self) -> Waiting;

    /// Whether the owner is known to be the only process that has the listener open. Finding that out
    /// takes a search of /proc, so the first calls may return false.
    fn has_listener_to_itself(&mut self) -> bool;

    /// Whether there has been a heartbeat that [`HangCheck::beat`] was not told of.
    fn has_beaten(&mut self) -> bool;
}

/// A `HangCheck` remembers what the earlier checks of one session have found.
///
/// Every `now` must come from an [`AwakeClock`](crate::AwakeClock), so that a pause of the monitor or
/// of the host does not count against the owner.
#[derive(Clone, Debug)]
pub struct HangCheck {
    symptom: Option<Symptom>,
    halt: HaltCheck,
    accept: AcceptCheck,
    full: FullCheck,
    last_heartbeat: Moment,
}

impl HangCheck {
    /// Begins to check a session. `symptom` is what an earlier run of the monitor reported for it. That
    /// stands for as long as its cause does, and need not last for the whole threshold again.
    pub fn begin(symptom: Option<Symptom>, now: Moment) -> Self {
        let mut check = Self {
            symptom,
            halt: HaltCheck::new(now),
            accept: AcceptCheck::default(),
            full: FullCheck::default(),
            last_heartbeat: now,
        };
        let long_ago = now - Duration::MAX;
        match symptom {
            Some(Symptom::Stopped) => check.halt.restore(Halt::Stopped, long_ago),
            Some(Symptom::Frozen) => check.halt.restore(Halt::Frozen, long_ago),
            Some(Symptom::NotAccepting) => check.accept.restore(long_ago, now),
            Some(Symptom::Silent) => check.last_heartbeat = long_ago,
            Some(Symptom::BacklogFull) | None => {}
        }
        check
    }

    /// Returns the result of the last check.
    pub fn symptom(&self) -> Option<Symptom> {
        self.symptom
    }

    /// Notes a heartbeat.
    pub fn beat(&mut self, now: Moment) {
        self.last_heartbeat = now;
    }

    /// Notes that a signal has stopped or continued the owner, so that the next check finds out which.
    pub fn note_signal(&mut self) {
        self.halt.note_signal();
    }

    /// If the owner is halted and that is not yet reported, returns how soon a check would report it.
    pub fn time_until_halt_is_reported(
        &self,
        threshold: Duration,
        now: Moment,
    ) -> Option<Duration> {
        self.halt.time_left(threshold, now).filter(|left| !left.is_zero())
    }

    /// Checks the session, and returns its symptom if it is unresponsive. A `thorough` check costs
    /// more: it examines an idle owner again, to find a freeze that did not change its CPU time.
    pub fn check(
        &mut self,
        observer: &mut impl HangObserver,
        thresholds: Thresholds,
        thorough: bool,
        now: Moment,
    ) -> Option<Symptom> {
        let mut symptom = self.check_owner(observer, thresholds.unresponsive_after, thorough, now);
        let is_silent = self.check_heartbeat(observer, thresholds.heartbeat, now);
        if symptom.is_none() && is_silent {
            symptom = Some(Symptom::Silent);
        }
        self.symptom = symptom;
        symptom
    }

    /// Returns a symptom if the owner, or its listener, has been in trouble for `threshold`.
    fn check_owner(
        &mut self,
        observer: &mut impl HangObserver,
        threshold: Duration,
        thorough: bool,
        now: Moment,
    ) -> Option<Symptom> {
        if threshold.is_zero() {
            // If a reload turns these checks on again, they start afresh.
            self.halt = HaltCheck::new(now);
            self.accept = AcceptCheck::default();
            self.full = FullCheck::default();
            return None;
        }

        let was_halted = self.halt.is_halted();
        self.halt.update(observer, threshold, thorough, now);
        if was_halted && !self.halt.is_halted() {
            // An owner that runs again gets the whole threshold to work off its queue.
            self.accept.restart_count(now);
            self.full = FullCheck::default();
        }

        // The queue is followed even while the owner is halted, so that no move of it is missed.
        let waiting = observer.waiting();
        let is_not_accepting = self.check_queue(observer, waiting, threshold, now);
        let is_full = self.check_fullness(waiting, threshold, now);
        match self.halt.symptom(threshold, now) {
            Some(symptom) => Some(symptom),
            None if is_not_accepting => Some(Symptom::NotAccepting),
            None if is_full => Some(Symptom::BacklogFull),
            None => None,
        }
    }

    /// Returns whether the listener's queue has been full for `threshold`.
    fn check_fullness(&mut self, waiting: Waiting, threshold: Duration, now: Moment) -> bool {
        // The readings start from zero when the monitor restarts, which must not withdraw a report.
        let was_reported = self.symptom == Some(Symptom::BacklogFull);
        match waiting {
            Waiting::NotRead => was_reported,
            Waiting::Nobody => {
                self.full = FullCheck::default();
                false
            }
            Waiting::Somebody(wait) => {
                let has_lasted = self.full.take_reading(wait, threshold, now);
                has_lasted || (was_reported && wait.full_since.is_some())
            }
        }
    }

    /// Returns whether the owner has not been accepting connections for `threshold`.
    fn check_queue(
        &mut self,
        observer: &mut impl HangObserver,
        waiting: Waiting,
        threshold: Duration,
        now: Moment,
    ) -> bool {
        let was_reported = self.symptom == Some(Symptom::NotAccepting);
        let wait = match waiting {
            Waiting::NotRead => return was_reported,
            Waiting::Nobody => {
                self.accept = AcceptCheck::default();
                return false;
            }
            Waiting::Somebody(wait) => wait,
        };
        let counted = self.accept.take_reading(wait, threshold, now);

        // The readings must span the threshold too, since the latest may be old. But they start from
        // zero when the monitor restarts, which must not withdraw what it had reported.
        let is_long_enough =
            counted.waited_for(now) >= threshold && (was_reported || wait.lasted >= threshold);
        if !is_long_enough {
            return false;
        }
        if counted.is_proven_stuck() {
            return true;
        }
        // The readings leave room for a server that is only overloaded. It cannot accept without using CPU
        // time, but that may be a worker's, while the owner sleeps.
        self.halt.idle_for(now) >= threshold && observer.has_listener_to_itself()
    }

    /// Returns whether the owner has had no heartbeat for `threshold`.
    fn check_heartbeat(
        &mut self,
        observer: &mut impl HangObserver,
        threshold: Duration,
        now: Moment,
    ) -> bool {
        if threshold.is_zero() || now.since(self.last_heartbeat) < threshold {
            return false;
        }
        // The news of a heartbeat can be late or lost, so we ask before we blame the owner.
        if observer.has_beaten() {
            self.beat(now);
            return false;
        }
        true
    }
}

#[cfg(test)]
mod tests;
