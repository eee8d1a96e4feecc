//! The periodic check. It finds the deaths that no kernel source reports, and backs up those that do.

use alloc::{collections::BTreeSet, vec::Vec};
use core::time::Duration;

use super::{
    probe_order,
    queries::Waiter,
    queue::Job,
    scheduler::Scheduler,
    step::{Step, WhenToCheck},
    table::{Entry, SessionTable},
    timer::Timer,
};
use crate::{
    Action, Config, Moment, OwnerCheck, Query, QuickCheck, SessionKey, session::SessionInput,
};

/// Every tick checks each living session that no source watches, and a few of the doubtful ones.
const TICK: Duration = Duration::from_secs(1);
const DOUBTS_IN_A_TICK: usize = 6;
/// Every round also checks this many of all the sessions, in case a source has missed something.
const ROUND: Duration = Duration::from_secs(30);
const SESSIONS_IN_A_ROUND: usize = 256;
/// One job checks this many sessions, so that a death never waits long behind it.
const BATCH: usize = 32;

pub(super) struct PeriodicCheck {
    /// The living sessions whose end no source would report.
    unwatched: BTreeSet<SessionKey>,
    /// The sessions that wait for something that may bring no event.
    doubtful: BTreeSet<SessionKey>,
    /// The last doubtful session, and the last of all sessions, that has had its turn.
    last_doubtful: SessionKey,
    last_of_all: SessionKey,
    last_round: Moment,
    /// The batches that are queued now belong to a round.
    is_round: bool,
    last_read_of_locks: Moment,
    /// A session is new, and its program may lock the record only after it has written it.
    wants_locks: bool,
    queued_batches: usize,
    /// These sessions of the present batch need more than a quick check.
    needing_full_check: Vec<SessionKey>,
}

impl PeriodicCheck {
    pub fn new(now: Moment) -> Self {
        Self {
            unwatched: BTreeSet::new(),
            doubtful: BTreeSet::new(),
            last_doubtful: 0,
            last_of_all: 0,
            last_round: now,
            is_round: false,
            last_read_of_locks: now,
            wants_locks: false,
            queued_batches: 0,
            needing_full_check: Vec::new(),
        }
    }

    pub fn schedule(config: &Config, scheduler: &mut Scheduler) {
        scheduler.set_timer_after(Timer::PeriodicCheck, config.check_interval.unwrap_or(TICK));
    }

    /// Notes how often a session needs checking, after a change of its state or of its watches.
    pub fn classify(&mut self, key: SessionKey, entry: &Entry) {
        self.forget(key);
        if !entry.session.needs_polling(entry.sees_exit, entry.sees_close) {
            return;
        }
        if entry.session.is_live() {
            self.unwatched.insert(key);
        } else {
            self.doubtful.insert(key);
        }
    }

    pub fn forget(&mut self, key: SessionKey) {
        self.unwatched.remove(&key);
        self.doubtful.remove(&key);
    }

    pub fn read_locks_soon(&mut self) {
        self.wants_locks = true;
    }

    /// Queues this tick's checks, and returns how many unreadable files are to be tried again.
    /// If the last tick's checks are still queued, this tick is skipped, and returns `None`.
    pub fn tick(
        &mut self,
        config: &Config,
        table: &SessionTable,
        scheduler: &mut Scheduler,
    ) -> Option<usize> {
        if self.queued_batches > 0 {
            return None;
        }
        let now = scheduler.now();
        let checks_all = config.check_interval.is_some();
        let is_round = now.since(self.last_round) >= ROUND;
        self.is_round = is_round;
        if is_round {
            self.last_round = now;
            scheduler.queue_mut().shrink();
        }
        let mut keys = if checks_all { table.keys() } else { self.due_sessions(is_round, table) };
        probe_order::sort(&mut keys, table);
        for batch in keys.chunks(BATCH) {
            self.queued_batches += 1;
            scheduler.queue_job(Job::QuickCheck(batch.to_vec()));
        }
        let wants_locks = checks_all || is_round || self.wants_locks;
        if wants_locks && now.since(self.last_read_of_locks) >= TICK {
            self.read_locks(table, scheduler);
        }
        Some(if checks_all { usize::MAX } else { DOUBTS_IN_A_TICK })
    }

    fn due_sessions(&mut self, is_round: bool, table: &SessionTable) -> Vec<SessionKey> {
        let mut keys = self.unwatched.clone();
        let doubtful = self.doubtful.range(self.last_doubtful + 1..).copied();
        keys.extend(take_turns(&mut self.last_doubtful, doubtful, DOUBTS_IN_A_TICK));
        if is_round {
            let all = table.keys_after(self.last_of_all);
            keys.extend(take_turns(&mut self.last_of_all, all, SESSIONS_IN_A_ROUND));
        }
        keys.into_iter().collect()
    }

    /// Taking a lock causes no event, and a lock can be seen only while it is held.
    fn read_locks(&mut self, table: &SessionTable, scheduler: &mut Scheduler) {
        self.last_read_of_locks = scheduler.now();
        self.wants_locks = false;
        let mut keys = Vec::new();
        for (key, session) in table.iter() {
            if session.kind().has_record() && session.holds_path() && !session.is_lock_file() {
                keys.push(key);
            }
        }
        if !keys.is_empty() {
            scheduler.ask(Waiter::PeriodicCheck, Query::LockedRecords(keys));
        }
    }

    /// Has the driver give a quick check to the sessions that allow it. The others get a full check afterwards.
    pub fn start_batch(
        &mut self,
        keys: Vec<SessionKey>,
        table: &SessionTable,
        scheduler: &mut Scheduler,
    ) {
        self.queued_batches -= 1;
        let mut checks = Vec::new();
        for key in keys {
            let entry = table.entry(key);
            match entry.and_then(|entry| quick_check(key, entry, self.is_round, scheduler.now())) {
                Some(check) => checks.push(check),
                None => self.needing_full_check.push(key),
            }
        }
        scheduler.emit(Action::QuickCheck(checks));
    }

    /// With `may_search`, the full checks also search /proc again for whatever is in doubt.
    pub fn finish_batch(
        &mut self,
        failed: Vec<SessionKey>,
        may_search: bool,
        scheduler: &mut Scheduler,
    ) {
        for key in self.needing_full_check.drain(..).chain(failed) {
            if may_search {
                scheduler.do_in_order(Step::Tell(key, SessionInput::Recheck, WhenToCheck::InTurn));
            } else {
                scheduler.queue_job(Job::Check(key));
            }
        }
    }
}

/// Returns the quick check that would show this session to be alive, or `None` if only a full check can.
fn quick_check(key: SessionKey, entry: &Entry, is_round: bool, now: Moment) -> Option<QuickCheck> {
    let session = &entry.session;
    if !session.allows_quick_check(now) {
        return None;
    }
    let socket = match &session.info().endpoint {
        Some(path) => Some((path.clone(), session.socket()?)),
        None => None,
    };
    let owner = match session.owner() {
        Some(owner) if !entry.sees_exit => OwnerCheck::PidAndStartTime(owner),
        // If the report of an exit was lost, another process may have the pid or the socket by now.
        Some(owner) if is_round && session.names_owner() => OwnerCheck::PidAndStartTime(owner),
        _ if socket.is_some() => OwnerCheck::None,
        Some(owner) => OwnerCheck::Pid(owner.pid),
        None => return None,
    };
    Some(QuickCheck { key, owner, socket })
}

/// Returns the first `count` of `rest`, and moves `last` past them. At the end it goes back to 0.
fn take_turns(
    last: &mut SessionKey,
    rest: impl Iterator<Item = SessionKey>,
    count: usize,
) -> Vec<SessionKey> {
    let mut keys: Vec<_> = rest.take(count + 1).collect();
    *last = if keys.len() > count { keys[count - 1] } else { 0 };
    keys.truncate(count);
    keys
}
