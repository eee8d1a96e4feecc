//! What one session is waiting for.
//!
//! Slow work, such as a search of /proc, is done on other threads. A session has at most one question
//! of each kind out at a time. The answer prompts a check, which asks again if there is still a need.
//! For a change that brings no event, the session polls, less and less often.

use alloc::{boxed::Box, vec::Vec};
use core::time::Duration;

use super::{SessionAction, step::Step};
use crate::{
    FilePath, FileVersion, Moment, NameSearch, SearchRequest, SearchResult, Usage, time::Backoff,
};

/// A finding that nobody uses a file permits a removal for this long.
const UNUSED_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub struct Waits {
    /// A search of /proc for the owner, the socket's holder or the like is under way.
    search: bool,
    /// The session has been checked again since it asked for its last search.
    was_checked_since_search: bool,
    /// /proc/locks is being read.
    locks: bool,
    /// The engine is reading every record that exists, in case one of them names this socket.
    records: bool,
    /// The session's ending is being written to the state directory.
    storage: bool,
    uncommon: Option<Box<UncommonWaits>>,
}

/// A session that is simply alive has none of these, so they are allocated apart.
#[derive(Clone, Debug, Default)]
struct UncommonWaits {
    usage: Option<UsageSearch>,
    name: Option<NameAnswer>,
    /// When the session began to poll.
    polling_since: Option<Moment>,
}

impl UncommonWaits {
    fn is_empty(&self) -> bool {
        self.usage.is_none() && self.name.is_none() && self.polling_since.is_none()
    }
}

/// A search of /proc for processes that use the record, or its lock directory and all that is in it.
#[derive(Clone, Debug)]
struct UsageSearch {
    /// The version of the record or of the directory that was asked about.
    version: FileVersion,
    /// What was found, and when that became known.
    answer: Option<(Usage, Moment)>,
}

/// Whether a socket was still bound to the endpoint's path, although the file there was missing.
#[derive(Clone, Debug)]
struct NameAnswer {
    found: NameSearch,
    /// The version that the record had when the search was asked for.
    version: Option<FileVersion>,
}

impl Waits {
    /// Changes the uncommon waits, and frees them if none is left.
    fn change(&mut self, change: impl FnOnce(&mut UncommonWaits)) {
        if let Some(waits) = &mut self.uncommon {
            change(waits);
        } else {
            // Most changes only clear a wait, and so need no allocation.
            let mut waits = UncommonWaits::default();
            change(&mut waits);
            if !waits.is_empty() {
                self.uncommon = Some(Box::new(waits));
            }
        }
        self.uncommon.take_if(|waits| waits.is_empty());
    }

    fn usage(&self) -> Option<&UsageSearch> {
        self.uncommon.as_ref()?.usage.as_ref()
    }

    fn polling_since(&self) -> Option<Moment> {
        self.uncommon.as_ref()?.polling_since
    }

    pub fn is_any_answer_due(&self) -> bool {
        self.search || self.locks || self.records || self.storage || self.is_waiting_for_usage()
    }

    /// Schedules another check, and returns true. If the session has already polled for longer than
    /// `backoff` allows, this does nothing and returns false.
    pub fn poll(&mut self, backoff: Backoff, step: &mut Step) -> bool {
        let since = self.polling_since().unwrap_or(step.now());
        self.change(|waits| waits.polling_since = Some(since));
        let Some(delay) = backoff.delay(step.now().since(since)) else { return false };
        step.wake_at(step.now() + delay);
        true
    }

    pub fn is_polling(&self) -> bool {
        self.polling_since().is_some()
    }

    /// After this, the next wait begins with short delays again.
    pub fn stop_polling(&mut self) {
        self.change(|waits| waits.polling_since = None);
    }

    /// Forgets the answers that time may have changed. A search that is still under way goes on.
    pub fn forget_answers(&mut self) {
        self.forget_name_search();
        if !self.is_waiting_for_usage() {
            self.change(|waits| waits.usage = None);
        }
    }

    pub fn search(&mut self, request: SearchRequest, step: &mut Step) {
        if !self.search {
            self.search = true;
            self.was_checked_since_search = false;
            step.push(SessionAction::Search(Box::new(request)));
        }
    }

    pub fn note_check(&mut self) {
        self.was_checked_since_search = true;
    }

    pub fn was_checked_since_search(&self) -> bool {
        self.was_checked_since_search
    }

    pub fn is_waiting_for_search(&self) -> bool {
        self.search
    }

    pub fn note_search_finished(&mut self, result: &SearchResult) {
        self.search = false;
        let version = result.context.version;
        self.change(|waits| waits.name = result.name.map(|found| NameAnswer { found, version }));
    }

    /// Returns what the last search found of a socket that is bound to the endpoint's missing path.
    /// `version` is the record's version now.
    pub fn name_search(&self, version: Option<FileVersion>) -> Option<NameSearch> {
        let answer = self.uncommon.as_ref()?.name.as_ref()?;
        // A program that has rewritten the record since the search may also have bound the path since.
        // So only the answer "still bound", which removes nothing, outlasts a rewrite.
        if answer.found == NameSearch::Bound || answer.version == version {
            Some(answer.found)
        } else {
            None
        }
    }

    pub fn forget_name_search(&mut self) {
        self.change(|waits| waits.name = None);
    }

    pub fn read_locks(&mut self, step: &mut Step) {
        if !self.locks {
            self.locks = true;
            step.push(SessionAction::ReadLocks);
        }
    }

    pub fn is_waiting_for_locks(&self) -> bool {
        self.locks
    }

    pub fn note_locks_read(&mut self) {
        self.locks = false;
    }

    pub fn await_records(&mut self, step: &mut Step) {
        if !self.records {
            self.records = true;
            step.push(SessionAction::AwaitRecords);
        }
    }

    pub fn note_records_read(&mut self) {
        self.records = false;
    }

    pub fn await_storage(&mut self, step: &mut Step) {
        self.storage = true;
        step.push(SessionAction::AwaitStored);
    }

    pub fn is_waiting_for_storage(&self) -> bool {
        self.storage
    }

    pub fn note_stored(&mut self) {
        self.storage = false;
    }

    /// Asks whether any process uses `paths`. The answer holds for this `version` of the first of them.
    pub fn search_for_users(
        &mut self,
        version: FileVersion,
        paths: Vec<FilePath>,
        step: &mut Step,
    ) {
        if !self.is_waiting_for_usage() {
            self.change(|waits| waits.usage = Some(UsageSearch { version, answer: None }));
            step.push(SessionAction::SearchForUsers(paths));
        }
    }

    pub fn has_searched_for_users(&self) -> bool {
        self.usage().is_some()
    }

    pub fn is_waiting_for_usage(&self) -> bool {
        self.usage().is_some_and(|search| search.answer.is_none())
    }

    pub fn note_usage(&mut self, usage: Usage, now: Moment) {
        if let Some(waits) = &mut self.uncommon
            && let Some(search) = &mut waits.usage
        {
            search.answer = Some((usage, now));
        }
    }

    /// Returns what the last search found for this version of the record or of its directory, unless
    /// that is too old to act on.
    pub fn usage_of(&self, version: FileVersion, now: Moment) -> Option<Usage> {
        let search = self.usage()?;
        let (usage, found_at) = search.answer?;
        let has_expired = usage == Usage::Unused && now.since(found_at) > UNUSED_FOR;
        if search.version != version || has_expired { None } else { Some(usage) }
    }
}
