//! The wall clock, which all tests share.

use std::cell::RefCell;

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use rustix::time::{ClockId, Timespec, clock_gettime, clock_settime};

use crate::world::need_guest;

static USERS: RwLock<()> = RwLock::new(());

thread_local! {
    static SHARE: RefCell<Option<RwLockReadGuard<'static, ()>>> = const { RefCell::new(None) };
}

/// No other test steps the clock for as long as this thread lives.
pub fn rely_on() {
    SHARE.set(Some(USERS.read()));
}

/// While a test has it, no other runs.
pub struct WallClock {
    _alone: RwLockWriteGuard<'static, ()>,
}

impl WallClock {
    pub fn take() -> Self {
        need_guest("it sets the clock");
        SHARE.take();
        Self { _alone: USERS.write() }
    }

    pub fn step(&self, seconds: i64) {
        let now = clock_gettime(ClockId::Realtime);
        clock_settime(ClockId::Realtime, Timespec { tv_sec: now.tv_sec + seconds, ..now }).unwrap();
    }
}
