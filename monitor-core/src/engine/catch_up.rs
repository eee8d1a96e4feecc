//! The one way in which a request waits until the engine has caught up.
//!
//! The wait goes in rounds. A round ends when every query that was out at its start has been answered,
//! and every job that was queued by then has run. One answer can raise the next question, so several
//! rounds may be needed. Files that never stop changing would need rounds without end, so there is a
//! limit, and a wait that reaches it says so.

use alloc::{collections::VecDeque, vec::Vec};

use arcstr::ArcStr;

use super::{queue::Job, scheduler::Scheduler, table::SessionTable};
use crate::{FilePath, QueryId, RequestId, SessionKey};

const ROUNDS_FOR_ALL: u8 = 24;
const ROUNDS_FOR_SOME: u8 = 8;

/// Which sessions a request waits for.
pub(super) enum Scope {
    /// All the engine's work. The key is that of the newest session when the wait began.
    All(SessionKey),
    Id(ArcStr),
    /// These sessions, and whichever is at this path.
    File(Vec<SessionKey>, Option<FilePath>),
}

impl Scope {
    pub fn sessions(&self, table: &SessionTable) -> Vec<SessionKey> {
        match self {
            Self::All(_) => Vec::new(),
            Self::Id(id) => table.with_id(id),
            Self::File(keys, path) => {
                let at_path = path.as_ref().and_then(|path| table.at_path(path));
                keys.iter().copied().chain(at_path).collect()
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Progress {
    CaughtUp,
    NeedsAnotherRound,
    /// The last round is over, and some session's state is still not up to date.
    Behind,
}

pub(super) struct Wait {
    scope: Scope,
    rounds_left: u8,
}

impl Wait {
    pub fn new(scope: Scope) -> Self {
        let rounds_left = match scope {
            Scope::All(_) => ROUNDS_FOR_ALL,
            _ => ROUNDS_FOR_SOME,
        };
        Self { scope, rounds_left }
    }

    /// Says how the wait stands at the end of a round.
    pub fn end_round(&mut self, table: &SessionTable, scheduler: &Scheduler) -> Progress {
        if !self.has_work(table, scheduler) {
            return Progress::CaughtUp;
        }
        if self.rounds_left > 0 {
            self.rounds_left -= 1;
            return Progress::NeedsAnotherRound;
        }
        let Scope::All(newest) = self.scope else { return Progress::Behind };
        // A busy engine is never idle. It is enough that each session of that time has had a verdict.
        let mut earlier = table.iter().take_while(|(key, _)| *key <= newest);
        if earlier.any(|(_, session)| session.is_resolving() && session.is_waiting()) {
            Progress::Behind
        } else {
            Progress::CaughtUp
        }
    }

    fn has_work(&self, table: &SessionTable, scheduler: &Scheduler) -> bool {
        if matches!(self.scope, Scope::All(_)) {
            return !scheduler.queue().has_only_requests() || !scheduler.queries().is_empty();
        }
        self.scope.sessions(table).into_iter().any(|key| {
            let is_waiting = table.get(key).is_some_and(|session| session.is_waiting());
            is_waiting || scheduler.queue().has_check(key)
        })
    }
}

/// The requests that are in the middle of a round.
#[derive(Default)]
pub(super) struct Rounds {
    /// Each request has the newest query that must be answered before it goes on.
    waiting: VecDeque<(QueryId, RequestId)>,
}

impl Rounds {
    pub fn begin(&mut self, request: RequestId, scheduler: &mut Scheduler) {
        self.waiting.push_back((scheduler.queries().last_id(), request));
        self.queue_finished(scheduler);
    }

    /// Queues the requests whose queries have all been answered, behind those answers.
    pub fn queue_finished(&mut self, scheduler: &mut Scheduler) {
        while let Some(&(query, request)) = self.waiting.front() {
            if !scheduler.queries().are_answered_up_to(query) {
                break;
            }
            self.waiting.pop_front();
            scheduler.queue_job(Job::Request(request));
        }
    }
}
