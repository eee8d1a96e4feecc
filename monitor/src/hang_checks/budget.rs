//! Keeps the hang checks of all users together within one budget of CPU time.
//!
//! Each user's checks run on that user's own thread. After some checks, the thread asks its [`Share`] how
//! long it must wait before the next ones. The more they cost, and the more users there are, the longer.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

/// All the hang checks together may use one part in this many of a core. Reading the listeners' accept
/// queues may use as much again.
pub const ONE_PART_IN: u32 = 500;

/// A `Budget` counts the users and the sessions that share it.
#[derive(Default)]
pub struct Budget {
    /// This counts the shares that have at least one session.
    users: AtomicUsize,
    /// This counts the sessions of all the shares together.
    sessions: AtomicUsize,
}

/// The part of the budget that one user has in one registry.
pub struct Share {
    budget: Arc<Budget>,
    /// The number of sessions for which this share is counted in the budget.
    sessions: usize,
}

impl Share {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { budget, sessions: 0 }
    }

    /// Returns how long to wait after checks that used `cost` of CPU time, for a user who now has this
    /// many `sessions`. Half of the budget is shared out by user and half by session, so neither a user
    /// with many sessions nor one with few is starved.
    pub fn rest_after(&mut self, cost: Duration, sessions: usize) -> Duration {
        let (all_users, all_sessions) = self.set_sessions(sessions);
        let fraction_by_user = 1.0 / all_users.max(1) as f64;
        let fraction_by_session = sessions as f64 / all_sessions.max(1) as f64;
        let fraction = (fraction_by_user + fraction_by_session) / 2.0;
        (cost * ONE_PART_IN).div_f64(fraction)
    }

    /// Updates this share's part of the budget's totals. Returns the new totals of users and sessions.
    fn set_sessions(&mut self, sessions: usize) -> (usize, usize) {
        let earlier = self.sessions;
        self.sessions = sessions;
        let was_user = usize::from(earlier > 0);
        let is_user = usize::from(sessions > 0);
        let all_users = replace_part(&self.budget.users, was_user, is_user);
        let all_sessions = replace_part(&self.budget.sessions, earlier, sessions);
        (all_users, all_sessions)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set_sessions(0);
    }
}

/// Replaces one share's part of `total`, and returns the new total.
fn replace_part(total: &AtomicUsize, old_part: usize, new_part: usize) -> usize {
    // A decrease wraps around, so one atomic addition serves for both directions.
    let change = new_part.wrapping_sub(old_part);
    total.fetch_add(change, Relaxed).wrapping_add(change)
}
