//! How other threads tell whether a thread is working, asleep, or stuck in a filesystem.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use rustix::time::ClockId;

use crate::sys::clock;

/// A thread that spends this long on one small step counts as stalled.
pub const STALL: Duration = Duration::from_secs(3);

/// The time at which any thread last began a step.
static LAST_STEP: AtomicU64 = AtomicU64::new(0);

/// The time at which a thread began its present step, in milliseconds on the monotonic clock. It is 0
/// while the thread sleeps.
#[derive(Default)]
pub struct Progress(AtomicU64);

impl Progress {
    pub fn begin_step(&self) {
        let now = now_ms();
        if self.0.swap(now, Relaxed) != now {
            LAST_STEP.store(now, Relaxed);
        }
    }

    pub fn begin_sleep(&self) {
        self.0.store(0, Relaxed);
    }

    pub fn is_stalled(&self) -> bool {
        let began = self.0.load(Relaxed);
        began != 0 && is_long_ago(began)
    }
}

/// Whether any thread that has a [`Progress`] has begun a step lately.
pub fn is_making_progress() -> bool {
    !is_long_ago(LAST_STEP.load(Relaxed))
}

fn is_long_ago(time_ms: u64) -> bool {
    now_ms().saturating_sub(time_ms) > STALL.as_millis() as u64
}

fn now_ms() -> u64 {
    clock(ClockId::Monotonic).as_millis() as u64
}
