//! A set of timers, each of which has one deadline.

use alloc::collections::{BTreeMap, BTreeSet};

use crate::Moment;

pub struct Deadlines<Timer> {
    by_timer: BTreeMap<Timer, Moment>,
    by_time: BTreeSet<(Moment, Timer)>,
}

impl<Timer> Default for Deadlines<Timer> {
    fn default() -> Self {
        Self { by_timer: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<Timer: Clone + Ord> Deadlines<Timer> {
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

    pub(crate) fn len(&self) -> usize {
        self.by_timer.len()
    }
}
