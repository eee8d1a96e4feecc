//! Counts how long a session's listener has had a full accept queue, so that new clients are refused.
//!
//! As in `accept.rs`, the readings' own times include pauses of the monitor. So the threshold must also
//! have passed on the hang check's clock.

use core::time::Duration;

use crate::{Moment, Wait};

#[derive(Clone, Debug, Default)]
pub struct FullCheck {
    /// A check first saw the queue full at this time. It is `None` while the queue has room.
    counted_from: Option<Moment>,
}

impl FullCheck {
    /// Takes the latest reading, and returns whether the queue has been full for `threshold`.
    pub fn take_reading(&mut self, seen: Wait, threshold: Duration, now: Moment) -> bool {
        let Some(full_since) = seen.full_since else {
            self.counted_from = None;
            return false;
        };
        let counted_from = *self.counted_from.get_or_insert(now);
        now.since(counted_from) >= threshold && seen.read_at().since(full_since) >= threshold
    }
}
