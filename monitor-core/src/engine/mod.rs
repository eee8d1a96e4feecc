//! The `Engine` makes every decision about one user's sessions in one registry, and does no I/O.
//!
//! A driver runs it like this:
//!
//! 1. Give it an [`Input`] with [`Engine::handle`], or start a job with one of the `start_`
//!    methods, of which [`Engine::start_urgent_job`] goes first.
//! 2. Take each [`Action`] from [`Engine::next_action`] and carry it out, until there are no more.
//!    Many actions have an [`Outcome`](crate::Outcome), which goes back in as an input at once.
//! 3. When no job is left, sleep until there is news or [`Engine::next_deadline`] comes.
//!
//! The engine itself only routes. Each of its fields is a part with one job and private state, and
//! the parts pass work to each other through the scheduler. The routing is in three files:
//! `route_inputs.rs`, `route_jobs.rs` and `route_sessions.rs`.

mod action;
mod catch_up;
mod claims;
mod companion_globs;
mod companion_index;
mod discovery;
mod exit_waits;
mod hold;
mod holds;
mod input;
mod leftovers;
mod periodic;
mod probe_order;
mod programs;
mod queries;
mod queue;
mod reaps;
mod requests;
mod route_inputs;
mod route_jobs;
mod route_sessions;
mod scheduler;
mod skipped;
mod step;
mod table;
#[cfg(test)]
mod tests;
mod timer;
mod unreadable;

use alloc::vec::Vec;

pub use self::{
    action::{
        Action, Added, Inspect, Limited, LoggedFile, NewFile, OwnerCheck, Query, QuickCheck, Reply,
    },
    claims::{
        ClaimRequest, ClaimWait, ClaimWaiter, Claimant, Exclusion, KEPT_AFTER_RESTART,
        KEPT_BETWEEN_REQUESTS, PATH_PREFIX, Place, WhichHolder, ids_above, prefix_below,
    },
    companion_globs::{GlobMatch, GlobMatches, GlobQuery},
    hold::HOLD,
    input::{Answer, Identity, Input, Inspection, Notice, Outcome, QueryId, Request, RequestId},
    programs::{FoundProcess, ProcessListing},
    table::SessionKey,
};
use self::{
    companion_globs::CompanionGlobs, companion_index::CompanionIndex, discovery::Discovery,
    exit_waits::ExitWaits, holds::Holds, leftovers::Leftovers, periodic::PeriodicCheck,
    programs::Programs, requests::Requests, scheduler::Scheduler, table::SessionTable,
};
use crate::{
    Config, HiddenFile, Moment, Observation, Observer, PidView, Process, Role, Session, Unreadable,
};

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The files that were there when the monitor started have not all had a verdict yet.
    FirstScan,
    Running,
    /// Only the removals that have begun are finished.
    Stopping,
}

pub struct Engine {
    uid: u32,
    pid_view: PidView,
    config: Config,
    phase: Phase,
    scheduler: Scheduler,
    table: SessionTable,
    companions: CompanionIndex,
    companion_globs: CompanionGlobs,
    discovery: Discovery,
    holds: Holds,
    leftovers: Leftovers,
    exit_waits: ExitWaits,
    periodic: PeriodicCheck,
    programs: Programs,
    requests: Requests,
}

impl Engine {
    /// With `is_first_scan`, the registry's directories are still being listed, and
    /// [`Input::ListingFinished`] will say when that is done.
    pub fn new(
        uid: u32,
        pid_view: PidView,
        config: Config,
        is_first_scan: bool,
        now: Moment,
    ) -> Self {
        let mut scheduler = Scheduler::default();
        scheduler.set_now(now);
        PeriodicCheck::schedule(&config, &mut scheduler);
        Self {
            uid,
            pid_view,
            config,
            phase: if is_first_scan { Phase::FirstScan } else { Phase::Running },
            scheduler,
            table: SessionTable::default(),
            companions: CompanionIndex::default(),
            companion_globs: CompanionGlobs::default(),
            discovery: Discovery::default(),
            holds: Holds::new(uid),
            leftovers: Leftovers::new(uid),
            exit_waits: ExitWaits::default(),
            periodic: PeriodicCheck::new(now),
            programs: Programs::new(uid),
            requests: Requests::new(uid),
        }
    }

    /// Returns the next action, or `None` when the present input or job has been dealt with.
    pub fn next_action(&mut self) -> Option<Action> {
        loop {
            if let Some(action) = self.scheduler.pop_action() {
                return Some(action);
            }
            let step = self.scheduler.pop_step()?;
            self.run_step(step);
        }
    }

    /// Carries out an [`Action::Observe`]. The engine makes the calls to `observer` itself, because
    /// the order in which a record, a process and a socket are looked at decides what they prove.
    pub fn observe(&self, key: SessionKey, observer: &mut impl Observer) -> Option<Observation> {
        Some(self.table.get(key)?.observe(observer, &*self.config.rules))
    }

    /// Carries out an [`Action::Confirm`]. `cannot_miss_close` says that the session's socket was found open
    /// after the watch on it was set.
    pub fn confirm(
        &self,
        key: SessionKey,
        cannot_miss_close: bool,
        observer: &mut impl Observer,
    ) -> bool {
        self.table.get(key).is_some_and(|session| session.confirm(cannot_miss_close, observer))
    }

    /// Whether a job is queued, so that the driver must not sleep.
    pub fn has_jobs(&self) -> bool {
        !self.scheduler.queue().is_empty()
    }

    /// Returns when [`Engine::start_timer_job`] will next have a timer to serve.
    pub fn next_deadline(&self) -> Option<Moment> {
        self.scheduler.deadlines().earliest()
    }

    pub fn is_in_first_scan(&self) -> bool {
        self.phase == Phase::FirstScan
    }

    /// Whether it has been told to stop, and has left none of its hidden files behind.
    pub fn has_stopped(&self) -> bool {
        self.phase == Phase::Stopping
            && !self.holds.delays_stop()
            && self.leftovers.is_empty()
            && self.companion_globs.is_empty()
    }

    /// Whether it knows of no file and has nothing to do, so that the driver may drop it.
    pub fn is_unused(&self) -> bool {
        // The one timer that is always set is that of the periodic check.
        let has_work = self.has_jobs()
            || self.scheduler.backlog() > 1
            || !self.scheduler.queries().is_empty()
            || !self.requests.is_empty();
        let has_files = self.table.len() > 0
            || self.holds.len() > 0
            || !self.leftovers.is_empty()
            || !self.programs.is_empty()
            || !self.discovery.is_empty();
        self.phase == Phase::Running && !has_work && !has_files
    }

    pub fn session(&self, key: SessionKey) -> Option<&Session> {
        self.table.get(key)
    }

    /// Returns the sessions that users know by this id.
    pub fn sessions_with_id(&self, id: &str) -> Vec<SessionKey> {
        self.table.with_id(id)
    }

    /// Returns the sessions whose record, or whose socket if they have none, is at or below this path.
    pub fn sessions_under(&self, path: &[u8]) -> Vec<SessionKey> {
        self.table.under(path)
    }

    /// Returns why the file at this path cannot be read as a session, if that is so.
    pub fn unreadable_file(&self, path: &[u8]) -> Option<(Role, &Unreadable)> {
        self.discovery.unreadable().get(path)
    }

    /// Returns the file that is held under this hidden name.
    pub fn hidden_file(&self, path: &[u8]) -> Option<&HiddenFile> {
        Some(self.holds.file(self.holds.at_hidden_path(path)?))
    }

    /// Whether a listing need not examine this process again for [`Input::ProcessesFound`].
    pub fn knows_process(&self, process: Process) -> bool {
        self.programs.is_settled(process)
    }

    /// Returns the owners of the sessions that were found by name.
    pub fn found_owners(&self) -> Vec<Process> {
        self.programs.owners()
    }

    fn programs(&mut self) -> (&mut Programs, requests::Context<'_>) {
        let Self { programs, config, table, scheduler, .. } = self;
        (programs, requests::Context { config, table, scheduler })
    }

    fn discovery(&mut self) -> (&mut Discovery, discovery::Context<'_>) {
        let Self { discovery, config, table, scheduler, .. } = self;
        (discovery, discovery::Context { config, table, scheduler })
    }

    fn requests(&mut self) -> (&mut Requests, requests::Context<'_>) {
        let Self { requests, config, table, scheduler, .. } = self;
        (requests, requests::Context { config, table, scheduler })
    }
}
