//! The time as the driver last gave it, and the engine's next deadline.

use std::time::Duration;

use presenced_api::Time;

#[derive(Clone, Copy)]
pub struct Now {
    /// `CLOCK_BOOTTIME`, which keeps running while the host is suspended. All deadlines use it.
    pub uptime: Duration,
    /// The time of day, which events are stamped with.
    pub wall: Time,
}

pub struct Clock {
    now: Now,
    next_deadline: Option<Duration>,
}

impl Clock {
    pub fn new(now: Now) -> Self {
        Self { now, next_deadline: None }
    }

    /// Sets the time, and forgets the deadlines. Each part names its own again when it is next run.
    pub fn start_round(&mut self, now: Now) {
        *self = Self::new(now);
    }

    pub fn now(&self) -> Duration {
        self.now.uptime
    }

    pub fn wall(&self) -> Time {
        self.now.wall
    }

    /// Returns whether `deadline` has come. If it has not, the engine will be run again when it does.
    pub fn has_reached(&mut self, deadline: Duration) -> bool {
        if deadline <= self.now.uptime {
            return true;
        }
        if self.next_deadline.is_none_or(|next| deadline < next) {
            self.next_deadline = Some(deadline);
        }
        false
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.next_deadline
    }
}
