//! The engine's timers.

use alloc::collections::{BTreeMap, BTreeSet};

use super::{holds::HoldId, leftovers::LeftoverId};
use crate::{FilePath, Moment, Place, Role, SessionKey};

/// What to do when a deadline comes. Each timer has at most one deadline.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// Check this session again.
    Session(SessionKey),
    /// Look at this file, which is no session yet.
    File(FilePath, Role),
    Hold(HoldId),
    Leftover(LeftoverId),
    /// See whether the owner of this ended session has exited.
    ExitWait(SessionKey),
    /// This waiter for a claim has timed out, or has not asked again in time.
    WaiterDeadline(Place),
    /// See whether this waiter's process still runs.
    WaiterCheck(Place),
    PeriodicCheck,
    /// Try again to read the files that were skipped.
    SkippedFiles,
}

#[derive(Default)]
pub(super) struct Deadlines {
    by_timer: BTreeMap<Timer, Moment>,
    by_time: BTreeSet<(Moment, Timer)>,
}

impl Deadlines {
    /// Replaces any earlier deadline of the same timer.
    pub fn set(&mut self, timer: Timer, due: Moment) {
        if let Some(earlier) = self.by_timer.insert(timer.clone(), due) {
            self.by_time.remove(&(earlier, timer.clone()));
        }
        self.by_time.insert((due, timer));
    }

    pub fn clear(&mut self, timer: Timer) {
        if let Some(due) = self.by_timer.remove(&timer) {
            self.by_time.remove(&(due, timer));
        }
    }

    pub fn is_set(&self, timer: &Timer) -> bool {
        self.by_timer.contains_key(timer)
    }

    pub fn earliest(&self) -> Option<Moment> {
        self.by_time.first().map(|(due, _)| *due)
    }

    pub fn pop_due(&mut self, now: Moment) -> Option<Timer> {
        if self.earliest()? > now {
            return None;
        }
        let (_, timer) = self.by_time.pop_first()?;
        self.by_timer.remove(&timer);
        Some(timer)
    }

    pub fn len(&self) -> usize {
        self.by_timer.len()
    }
}
