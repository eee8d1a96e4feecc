//! Counts how long one connection has waited for a session's owner to accept it.
//!
//! `backlog.rs` compares readings of the listener's queue, and gives a [`Wait`]. But its times are on
//! the monotonic clock, which runs on while the monitor is paused, and it knows nothing of an owner that
//! was stopped for a while. So this file counts the same wait again, on the hang check's own clock.

use core::time::Duration;

use crate::{Moment, Wait};

#[derive(Clone, Debug, Default)]
pub struct AcceptCheck {
    /// This is `None` while no connection is waiting.
    wait: Option<CountedWait>,
}

/// What is known of the connection at the front of the queue.
#[derive(Clone, Copy, Debug)]
pub struct CountedWait {
    /// This copy of [`Wait::began`] tells the connection from a later one. It is `None` for a wait
    /// that an earlier run of the monitor reported, which is taken to be the next one that is read.
    began: Option<Moment>,
    /// The wait counts from this time, when a check first saw it or the owner last resumed.
    counted_from: Moment,
    /// This is a copy of the latest [`Wait::proven_from`].
    proven_from: Moment,
    /// A check first saw that value at this time.
    proof_counted_from: Moment,
    /// The queue has certainly stood still for a whole threshold. That stays true if it fills up later.
    is_proven_stuck: bool,
}

impl AcceptCheck {
    /// Takes a wait that an earlier run of the monitor reported, and so had already proven.
    pub fn restore(&mut self, since: Moment, now: Moment) {
        self.wait = Some(CountedWait {
            began: None,
            counted_from: since,
            proven_from: since,
            proof_counted_from: now,
            is_proven_stuck: true,
        });
    }

    /// Makes the present wait count from `now`.
    pub fn restart_count(&mut self, now: Moment) {
        if let Some(wait) = &mut self.wait {
            wait.counted_from = now;
            wait.is_proven_stuck = false;
        }
    }

    /// Takes the latest reading of a queue that is not empty, and returns what is now known.
    pub fn take_reading(&mut self, seen: Wait, threshold: Duration, now: Moment) -> CountedWait {
        let mut wait = match self.wait {
            Some(wait) if wait.is_same_connection(seen) => wait,
            _ => CountedWait::new(seen, now),
        };
        wait.began = Some(seen.began);
        wait.update_proof(seen, threshold, now);
        self.wait = Some(wait);
        wait
    }
}

impl CountedWait {
    fn new(seen: Wait, now: Moment) -> Self {
        Self {
            began: Some(seen.began),
            counted_from: now,
            proven_from: seen.proven_from,
            proof_counted_from: now,
            is_proven_stuck: false,
        }
    }

    pub fn waited_for(&self, now: Moment) -> Duration {
        now.since(self.counted_from)
    }

    pub fn is_proven_stuck(&self) -> bool {
        self.is_proven_stuck
    }

    fn is_same_connection(&self, seen: Wait) -> bool {
        self.began.is_none_or(|began| began == seen.began)
    }

    fn update_proof(&mut self, seen: Wait, threshold: Duration, now: Moment) {
        if self.proven_from != seen.proven_from {
            self.proven_from = seen.proven_from;
            self.proof_counted_from = now;
        }
        // The threshold must have passed on both clocks. The readings' clock includes pauses of the
        // monitor, and ours includes the time since the last reading.
        if seen.read_at().since(self.proven_from) >= threshold
            && now.since(self.proof_counted_from) >= threshold
        {
            self.is_proven_stuck = true;
        }
    }
}
