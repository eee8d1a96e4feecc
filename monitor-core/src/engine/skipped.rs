//! The files that were not read because their user is at a limit. They are read once there is room.

use alloc::{collections::BTreeMap, vec::Vec};
use core::time::Duration;

use super::{queries::Waiter, scheduler::Scheduler, timer::Timer};
use crate::{Action, Config, FilePath, KeepReason, Limited, LoggedFile, Moment, Query, Role};

/// The pause before a user's files are listed again starts at the first of these, and doubles up to
/// the second while the user keeps flooding us.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// `limits.sessions_per_user` applies to each of these apart. Otherwise a socket that is found
/// before its record could take the room that the record needs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Quota {
    /// The sessions that users see.
    Shown,
    /// Stray sockets and detached records.
    NotShown,
    Unreadable,
}

#[derive(Default)]
struct Waiting {
    files: BTreeMap<FilePath, Role>,
    /// There were too many to remember, so only a new listing can find the rest.
    has_overflowed: bool,
}

#[derive(Default)]
pub(super) struct SkippedFiles {
    waiting: BTreeMap<Quota, Waiting>,
    /// News of files was dropped before anyone knew what they were.
    has_lost_news: bool,
    /// When lost news last led to a listing, and how long to pause before the next.
    last_listing: Option<(Moment, Duration)>,
    /// This many listings have yet to report the files that are no longer remembered here.
    awaited_listings: usize,
    /// What the driver was last told.
    is_reported: bool,
}

impl SkippedFiles {
    pub fn skip(
        &mut self,
        path: &FilePath,
        role: Role,
        quota: Quota,
        config: &Config,
        scheduler: &mut Scheduler,
    ) {
        if self.waiting.is_empty() {
            let file = LoggedFile { session: None, path: path.clone(), kind: role.into() };
            scheduler.emit(Action::LogKept(file, KeepReason::Limit, None));
        }
        let waiting = self.waiting.entry(quota).or_default();
        if waiting.files.len() < config.queue_limit() {
            waiting.files.insert(path.clone(), role);
        } else {
            waiting.has_overflowed = true;
        }
        self.report(scheduler);
    }

    pub fn note_lost_news(&mut self, scheduler: &mut Scheduler) {
        self.has_lost_news = true;
        self.report(scheduler);
    }

    /// Drops a file that has been deleted, so that it no longer counts as unread.
    pub fn forget(&mut self, path: &[u8]) {
        for waiting in self.waiting.values_mut() {
            waiting.files.remove(path);
        }
    }

    /// Drops everything, because a new configuration brings a new listing.
    pub fn clear(&mut self, scheduler: &mut Scheduler) {
        if self.may_have_records() {
            self.await_listing(scheduler);
        }
        self.waiting.clear();
        self.has_lost_news = false;
        self.report(scheduler);
    }

    fn await_listing(&mut self, scheduler: &mut Scheduler) {
        self.awaited_listings += 1;
        scheduler.ask(Waiter::Listing, Query::RecordsDelivered);
    }

    pub fn awaits_listing(&self) -> bool {
        self.awaited_listings > 0
    }

    /// A listing that is not known to be complete is made again.
    pub fn finish_listing(&mut self, is_complete: bool, scheduler: &mut Scheduler) {
        self.awaited_listings -= 1;
        if !is_complete {
            self.note_lost_news(scheduler);
        }
    }

    /// Whether some files are waiting for room under this quota.
    pub fn has_files(&self, quota: Quota) -> bool {
        self.waiting.get(&quota).is_some_and(|waiting| !waiting.files.is_empty())
    }

    /// Takes out up to `count` of the files that wait for room under this quota.
    pub fn take(&mut self, quota: Quota, count: usize) -> Vec<(FilePath, Role)> {
        let Some(waiting) = self.waiting.get_mut(&quota) else { return Vec::new() };
        core::iter::from_fn(|| waiting.files.pop_first()).take(count).collect()
    }

    /// Whether one of the unread files may be a record.
    pub fn may_have_records(&self) -> bool {
        self.has_lost_news
            || self.waiting.contains_key(&Quota::Shown)
            || self.waiting.contains_key(&Quota::Unreadable)
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && !self.has_lost_news
    }

    /// Drops the quotas under which no file waits any more, and has the user's files listed again if
    /// some were not remembered. The caller's queue must have room for a listing.
    pub fn catch_up(&mut self, scheduler: &mut Scheduler) {
        let mut needs_listing = false;
        self.waiting.retain(|_, waiting| {
            needs_listing |= waiting.files.is_empty() && waiting.has_overflowed;
            !waiting.files.is_empty()
        });
        let now = scheduler.now();
        if self.has_lost_news && self.pause_left(now).is_zero() {
            let pause = match self.last_listing {
                Some((listed, pause)) if now.since(listed) < 2 * LONGEST_PAUSE => 2 * pause,
                _ => 2 * SHORTEST_PAUSE,
            };
            self.last_listing = Some((now, pause.min(LONGEST_PAUSE)));
            self.has_lost_news = false;
            needs_listing = true;
        }
        if needs_listing {
            scheduler.emit(Action::ListFilesAgain);
            self.await_listing(scheduler);
        }
        self.report(scheduler);
    }

    fn pause_left(&self, now: Moment) -> Duration {
        match self.last_listing {
            Some((listed, pause)) => (listed + pause).since(now),
            None => Duration::ZERO,
        }
    }

    /// Tells the driver of a change, and keeps the timer running for as long as files are unread.
    pub fn report(&mut self, scheduler: &mut Scheduler) {
        let is_over_limit = !self.is_empty();
        if is_over_limit != self.is_reported {
            self.is_reported = is_over_limit;
            scheduler.emit(Action::SetOverLimit(Limited::Files, is_over_limit));
        }
        if is_over_limit && !scheduler.deadlines().is_set(&Timer::SkippedFiles) {
            scheduler.set_timer_after(Timer::SkippedFiles, SHORTEST_PAUSE);
        }
    }
}
