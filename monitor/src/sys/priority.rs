//! Runs the monitor's urgent threads at real-time priority, within a budget of CPU time.
//!
//! At normal priority, a thread that the kernel wakes for a death waits behind the dying process for
//! milliseconds. So such a thread sleeps at real-time priority. To keep it from starving the host, it
//! drops to normal priority when it has worked for longer than its budget allows.
//!
//! A thread calls [`enable`] once, [`rest`] before it sleeps, and [`charge`] before each piece of work.

use std::{
    cell::RefCell,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use rustix::time::ClockId;

use super::{clock, raw};

/// A thread can save up at most this much CPU time.
const BURST: Duration = Duration::from_millis(10);
/// A thread's budget grows by the time that passes, divided by this.
const SHARE: u32 = 20;
/// The budget that all threads share grows by the time that passes, divided by this. So many users,
/// with a thread each, cannot take a whole CPU between them.
const COMMON_SHARE: u32 = 4;
/// Work shorter than this is charged later, which spares the hot path a system call.
const GRAIN: Duration = Duration::from_micros(500);

struct Budget {
    /// Whether the thread has real-time priority now.
    realtime: bool,
    /// The CPU time that it may still use at that priority.
    left: Duration,
    /// When `left` was last brought up to date, and the thread's CPU time at that moment.
    charged_at: Instant,
    cpu: Duration,
}

/// This is the shared budget, kept as the time at which it will be full again, in nanoseconds on the
/// monotonic clock. Spending moves that time further into the future.
static SHARED_BUDGET_FULL_AT: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// This is `None` in a thread that never has real-time priority.
    static BUDGET: RefCell<Option<Budget>> = const { RefCell::new(None) };
}

/// Puts this thread on the budget, and gives it real-time priority, if that is permitted.
pub fn enable() {
    if raw::set_realtime(true) {
        BUDGET.set(Some(Budget {
            realtime: true,
            left: BURST,
            charged_at: Instant::now(),
            cpu: clock(ClockId::ThreadCPUTime),
        }));
    }
}

/// Drops this thread to normal priority if its budget is used up. Call it before each piece of work.
pub fn charge() {
    BUDGET.with_borrow_mut(|budget| {
        let Some(budget) = budget else { return };
        if budget.realtime && (budget.left.is_zero() || budget.charged_at.elapsed() >= GRAIN) {
            budget.update();
            if budget.left < GRAIN && raw::set_realtime(false) {
                budget.realtime = false;
            }
        }
    });
}

/// Returns this thread to real-time priority, so that it is woken promptly. Call it before sleeping.
pub fn rest() {
    BUDGET.with_borrow_mut(|budget| {
        let Some(budget) = budget else { return };
        if !budget.realtime {
            budget.update();
            budget.realtime = raw::set_realtime(true);
        }
    });
}

impl Budget {
    /// Adds what the thread has earned since the last update, and subtracts what it has spent.
    fn update(&mut self) {
        let now = Instant::now();
        let cpu = clock(ClockId::ThreadCPUTime);
        let earned = (now - self.charged_at) / SHARE;
        let spent = if self.realtime { cpu - self.cpu } else { Duration::ZERO };
        self.left = (self.left + earned).saturating_sub(spent).min(BURST);
        self.charged_at = now;
        self.cpu = cpu;
        if !spend_in_common(spent) {
            self.left = Duration::ZERO;
        }
    }
}

/// Subtracts `spent` from the budget that all threads share, and returns whether that had any left.
fn spend_in_common(spent: Duration) -> bool {
    let nanos = |duration: Duration| duration.as_nanos() as u64;
    let now = nanos(clock(ClockId::Monotonic));
    SHARED_BUDGET_FULL_AT.fetch_max(now, Relaxed);
    let full_again_at = SHARED_BUDGET_FULL_AT.fetch_add(nanos(spent * COMMON_SHARE), Relaxed);
    // The shared budget is empty when it would take this long to fill.
    full_again_at < now + nanos(BURST * SHARE)
}
