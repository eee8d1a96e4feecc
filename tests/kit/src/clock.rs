//! Lets a test change the system's wall clock without disturbing the tests that run beside it.
//!
//! Every test's thread holds a shared lock. A test that sets the clock swaps that for the exclusive
//! lock, so it runs alone. It does so only in a throwaway QEMU guest.

use std::cell::RefCell;

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use rustix::time::{ClockId, Timespec, clock_gettime, clock_settime};

use crate::world::need_guest;

static CLOCK_LOCK: RwLock<()> = RwLock::new(());

thread_local! {
    static SHARED_GUARD: RefCell<Option<RwLockReadGuard<'static, ()>>> = const { RefCell::new(None) };
}

/// Keeps other tests from changing the clock for as long as this thread lives.
pub fn rely_on() {
    SHARED_GUARD.set(Some(CLOCK_LOCK.read()));
}

/// The right to change the clock. While a test has it, no other test runs.
pub struct WallClock {
    _alone: RwLockWriteGuard<'static, ()>,
}

impl WallClock {
    /// Waits until the other running tests have ended. Outside a guest, it skips the test.
    pub fn take() -> Self {
        need_guest("it sets the clock");
        SHARED_GUARD.take();
        Self { _alone: CLOCK_LOCK.write() }
    }

    /// Moves the clock forward by this many seconds, or back if the number is negative.
    pub fn step(&self, seconds: i64) {
        let now = clock_gettime(ClockId::Realtime);
        clock_settime(ClockId::Realtime, Timespec { tv_sec: now.tv_sec + seconds, ..now }).unwrap();
    }
}
