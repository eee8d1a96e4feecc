//! Real-time priority on a budget.
//!
//! At normal priority a thread is woken behind the dying process, milliseconds late. So it sleeps at
//! real-time priority, and keeps that while working only as long as its budget lasts.

use std::{
    cell::RefCell,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use rustix::time::ClockId;

use super::{clock, raw};

const BURST: Duration = Duration::from_millis(10);
/// A thread earns one part in this many of the time that passes.
const SHARE: u32 = 20;
/// All threads together earn one part in this many, however many users have one.
const COMMON_SHARE: u32 = 4;
/// Work shorter than this is charged later, which spares the hot path a system call.
const GRAIN: Duration = Duration::from_micros(500);

struct Budget {
    realtime: bool,
    left: Duration,
    charged_at: Instant,
    cpu: Duration,
}

/// When all that the threads have spent will have been earned, in nanoseconds on the monotonic clock.
static EARNED_BY: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static BUDGET: RefCell<Option<Budget>> = const { RefCell::new(None) };
}

/// Puts this thread on the budget, and says whether real-time priority is permitted.
pub fn enable() -> bool {
    let permitted = raw::set_realtime(true);
    BUDGET.set(permitted.then(|| Budget {
        realtime: true,
        left: BURST,
        charged_at: Instant::now(),
        cpu: clock(ClockId::ThreadCPUTime),
    }));
    permitted
}

/// Call before each piece of work.
pub fn charge() {
    BUDGET.with_borrow_mut(|budget| {
        let Some(budget) = budget else { return };
        if budget.realtime && (budget.left.is_zero() || budget.charged_at.elapsed() >= GRAIN) {
            budget.settle();
            if budget.left < GRAIN {
                budget.realtime = !raw::set_realtime(false);
            }
        }
    });
}

/// Call before blocking.
pub fn rest() {
    BUDGET.with_borrow_mut(|budget| {
        if let Some(budget) = budget.as_mut().filter(|budget| !budget.realtime) {
            budget.settle();
            budget.realtime = raw::set_realtime(true);
        }
    });
}

impl Budget {
    fn settle(&mut self) {
        let (now, cpu) = (Instant::now(), clock(ClockId::ThreadCPUTime));
        let spent = if self.realtime { cpu - self.cpu } else { Duration::ZERO };
        self.left = (self.left + (now - self.charged_at) / SHARE).saturating_sub(spent).min(BURST);
        (self.charged_at, self.cpu) = (now, cpu);
        if !spend_in_common(spent) {
            self.left = Duration::ZERO;
        }
    }
}

/// Returns whether anything is left.
fn spend_in_common(spent: Duration) -> bool {
    let nanos = |duration: Duration| duration.as_nanos() as u64;
    let now = nanos(clock(ClockId::Monotonic));
    EARNED_BY.fetch_max(now, Relaxed);
    EARNED_BY.fetch_add(nanos(spent * COMMON_SHARE), Relaxed) < now + nanos(BURST * SHARE)
}
