//! Finds out whether a session's owner is *halted*, that is stopped or frozen, and since when.
//!
//! To *examine* a process, by reading its state and its cgroup's, costs too much to do at every check.
//! Its CPU time is cheap to read, and a halted process uses none. So an owner is examined when it is
//! first seen, after a signal that stops or continues it, and once each time that it has been idle for
//! the whole threshold.

use core::time::Duration;

use super::{Halt, HangObserver, Symptom};
use crate::Moment;

#[derive(Clone, Debug)]
pub struct HaltCheck {
    /// This is the owner's CPU time at the last check, if there was an owner to check.
    cpu_time: Option<u64>,
    /// The owner has used no CPU time since then.
    idle_since: Moment,
    /// The owner has been examined since it last used CPU time.
    was_examined: bool,
    /// The owner has been sent a signal that stops or continues it, so the next check examines it.
    had_job_control_signal: bool,
    halted: Option<Halted>,
}

#[derive(Clone, Copy, Debug)]
struct Halted {
    cause: Halt,
    since: Moment,
}

impl HaltCheck {
    pub fn new(now: Moment) -> Self {
        Self {
            cpu_time: None,
            idle_since: now,
            was_examined: false,
            had_job_control_signal: false,
            halted: None,
        }
    }

    /// Takes a halt that an earlier run of the monitor reported. The first check confirms or ends it.
    pub fn restore(&mut self, cause: Halt, since: Moment) {
        self.halted = Some(Halted { cause, since });
    }

    /// Whether the owner is known to be halted, for however short a time.
    pub fn is_halted(&self) -> bool {
        self.halted.is_some()
    }

    pub fn note_signal(&mut self) {
        self.had_job_control_signal = true;
    }

    /// Returns how much longer a halt must last to reach `threshold`, or `None` if there is no halt.
    pub fn time_left(&self, threshold: Duration, now: Moment) -> Option<Duration> {
        Some(threshold.saturating_sub(now.since(self.halted?.since)))
    }

    /// Returns for how long the owner has not been seen to use CPU time.
    pub fn idle_for(&self, now: Moment) -> Duration {
        now.since(self.idle_since)
    }

    /// Returns a symptom if the owner has been halted for at least `threshold`.
    pub fn symptom(&self, threshold: Duration, now: Moment) -> Option<Symptom> {
        let halted = self.halted?;
        if now.since(halted.since) < threshold {
            return None;
        }
        match halted.cause {
            Halt::Stopped => Some(Symptom::Stopped),
            Halt::Frozen | Halt::FrozenAsleep => Some(Symptom::Frozen),
        }
    }

    /// Reads the owner's CPU time, and examines the owner if that is due.
    pub fn update(
        &mut self,
        observer: &mut impl HangObserver,
        threshold: Duration,
        thorough: bool,
        now: Moment,
    ) {
        let cpu_time = observer.cpu_time();
        let is_first_reading = self.cpu_time.is_none();
        let has_changed = cpu_time != self.cpu_time;
        if has_changed {
            self.cpu_time = cpu_time;
            self.idle_since = now;
            self.was_examined = false;
        }

        let has_run = has_changed && !is_first_reading;
        if cpu_time.is_none() || has_run {
            self.halted = None;
        }
        let is_due = is_first_reading
            || self.had_job_control_signal
            || (!has_run && self.is_examination_due(threshold, thorough, now));
        self.had_job_control_signal = false;
        if cpu_time.is_some() && is_due {
            self.examine(observer, now);
        }
    }

    /// Whether to examine an owner that has used no CPU time since the last check.
    fn is_examination_due(&self, threshold: Duration, thorough: bool, now: Moment) -> bool {
        // A thaw by cgroup v1 does not show in the CPU time, so only an examination can find it.
        if self.halted.is_some_and(|halted| halted.cause == Halt::FrozenAsleep) {
            return true;
        }
        // A halt that began within the threshold would not be reported yet.
        if !self.is_halted() && self.idle_for(now) < threshold {
            return false;
        }
        thorough || !self.was_examined
    }

    fn examine(&mut self, observer: &mut impl HangObserver, now: Moment) {
        self.halted =
            observer.halt().map(|cause| Halted { cause, since: self.start_of(cause, now) });
        self.was_examined = true;
    }

    /// Returns when the halt that an examination has just found began.
    fn start_of(&self, cause: Halt, now: Moment) -> Moment {
        if let Some(halted) = self.halted {
            return halted.since;
        }
        // These halts came with no change in the CPU time, so they may have begun only just now.
        if self.was_examined || cause == Halt::FrozenAsleep {
            return now;
        }
        // It takes a little CPU time to stop, so stopping was the last thing that the owner did.
        self.idle_since
    }
}
