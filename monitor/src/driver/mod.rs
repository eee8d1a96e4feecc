//! The driver connects a `presenced_core::Engine` to the real host. It decides nothing.
//!
//! A [`Driver`] serves one user in one registry. It gives the engine its inputs, and carries out each
//! action that the engine returns by calling one of the other files here. `worker.rs` has the thread
//! that runs it.
//!
//! The engine does no I/O. It judges *sessions*: each is one running program, known by its *record* (a
//! pidfile or the like), by its socket, by its process name, or by a *claim* that it holds. The session's
//! *owner* is that program's process. The engine names each session by a `SessionKey`.

mod background;
mod batch_thread;
mod claimant;
mod details;
mod exit_status;
mod explain;
mod hidden_files;
mod identify;
mod inspect;
mod observer;
mod programs;
mod queries;
mod quick_check;
mod reporter;
mod requests;
mod restore;
mod row;
mod rules;
mod token;
mod tools;
mod tree_roots;
mod waiters;
mod watches;
mod worker;

use std::{collections::HashMap, sync::Arc, time::Duration};

use presenced_core::{
    Action, Added, Answer, Doubt, Ending, Engine, Input, Kind, Moment, Outcome, Process, Proof,
    Removal, SessionKey, Target, Thresholds, Withdrawal,
};

pub use self::{
    explain::{describe_holder, locate},
    tools::Services,
    worker::starter,
};
use self::{
    observer::SessionObserver,
    reporter::Reporter,
    requests::Requests,
    token::{EngineId, Watched},
    tools::Tools,
    tree_roots::TreeRoots,
    waiters::Waiters,
    watches::SessionWatches,
};
use crate::{
    events::Row,
    evidence::{HOST, open_files::OpenFiles},
    hang_checks::{Announced, HangChecks},
    pool::{Answered, Finding},
    reaper,
    sources::Report,
    sys::{self, as_path},
};

pub struct Driver {
    uid: u32,
    engine: Engine,
    /// The files that the engine has just had us look at. They stay open until its job is over.
    open_files: OpenFiles,
    watches: SessionWatches,
    reporter: Reporter,
    requests: Requests,
    waiters: Waiters,
    hang_checks: HangChecks,
    tree_roots: TreeRoots,
    /// The owners, found by name, that have exited with 0. The engine is told when its job is over.
    clean_exits: Vec<Process>,
    /// The stored rows that the engine is about to take up, by generation.
    restored_rows: HashMap<u64, Arc<Row>>,
}

impl Driver {
    /// Makes the engine for this user, and gives it the sessions that an earlier run has stored.
    fn start(uid: u32, engine_id: EngineId, is_first_scan: bool, tools: &mut Tools) -> Self {
        let rows = restore::stored_rows(uid, tools);
        let stored = rows.iter().map(|row| restore::stored_session(row)).collect();
        let (waiters, stored_waiters) = Waiters::restore(uid, engine_id, tools);
        let config = tools.engine_config(uid);
        let mut driver = Self {
            uid,
            engine: Engine::new(uid, HOST.pid_view(), config, is_first_scan, sys::now()),
            open_files: OpenFiles::default(),
            watches: SessionWatches::new(engine_id),
            reporter: Reporter::new(uid, tools),
            requests: Requests::default(),
            waiters,
            hang_checks: HangChecks::new(&tools.services.hang_state),
            tree_roots: TreeRoots::default(),
            clean_exits: Vec::new(),
            restored_rows: rows.into_iter().map(|row| (row.session.generation, row)).collect(),
        };
        driver.feed(Input::Restore(stored), tools);
        driver.restored_rows = HashMap::new();
        driver.feed(Input::RestoreWaiters(stored_waiters), tools);
        driver
    }

    /// Gives the engine one input, and carries out all that follows from it.
    fn feed(&mut self, input: Input, tools: &mut Tools) {
        self.engine.handle(input, sys::now());
        self.perform_actions(tools);
    }

    /// Has the engine start one job with `start`, and carries it out. Returns false if there was none.
    fn run_job(&mut self, start: fn(&mut Engine, Moment) -> bool, tools: &mut Tools) -> bool {
        let has_started = start(&mut self.engine, sys::now());
        self.perform_actions(tools);
        has_started
    }

    fn perform_actions(&mut self, tools: &mut Tools) {
        while let Some(action) = self.engine.next_action() {
            tools.inbox.progress.begin_step();
            if let Some(outcome) = self.perform(action, tools) {
                self.engine.handle(Input::Outcome(outcome), sys::now());
            }
        }
        self.open_files.close_all();
        if let Some(owner) = self.clean_exits.pop() {
            self.feed(Input::CleanExit(owner), tools);
        }
    }

    /// Carries out one action. Returns its result, if the engine expects one.
    fn perform(&mut self, action: Action, tools: &mut Tools) -> Option<Outcome> {
        let uid = self.uid;
        match action {
            Action::Identify(file) => {
                let identity =
                    identify::identify(&file, uid, &self.engine, &mut self.open_files, tools);
                return Some(Outcome::Identified(file.path, file.role, identity));
            }
            Action::Observe(key) => return self.observe(key, tools),
            Action::Confirm(key) => return self.confirm(key, tools),
            Action::QuickCheck(checks) => {
                let failed = quick_check::failed(&checks, uid);
                let may_search = tools.background.have_searches_rested();
                return Some(Outcome::QuickChecked { failed, may_search });
            }
            Action::Inspect(what) => {
                let seen = inspect::inspect(&what, uid, tools.registry(), &mut self.open_files);
                return Some(Outcome::Inspected(seen));
            }
            Action::FindHiddenFiles(paths, kind) => {
                let found = hidden_files::find(&paths, kind, uid, &tools.inbox.progress);
                return Some(Outcome::HiddenFilesFound(found));
            }
            Action::ReadHiddenName(path) => {
                return hidden_files::read(&path, uid, &tools.config.plan);
            }
            Action::CheckExit(key, owner) => {
                let exit = &mut self.reporter.details_mut(key).dying_mut().exit;
                let (owner, has_status) = exit.check(owner, self.watches.tokens(key), tools);
                return Some(Outcome::ExitChecked { key, owner, has_status });
            }
            Action::FindClaimant { request, holders } => {
                let holders = holders.into_iter().map(|key| self.reporter.details(key).profile());
                let claimant = self.requests.find_claimant(request, uid, holders, tools);
                return Some(Outcome::Claimant(request, claimant));
            }
            Action::CheckWaiter(place, process) => {
                return self.waiters.check(place, process, &mut tools.watcher);
            }

            Action::Query(id, query) => queries::prepare(id, query, self, tools),
            Action::StartQueries => tools.background.start_queries(),

            Action::Remove(proof) => return Some(self.remove(*proof, tools)),
            Action::PutBack(file) => return Some(Outcome::PutBack(reaper::put_back(uid, &file))),
            Action::ForgetHiddenFile(file) => reaper::drop_name_link(uid, &file),

            Action::Add(key, added) => self.add(key, added),
            Action::Adopt(key, owner) => {
                let session = self.engine.session(key)?;
                self.reporter.adopt(key, session, owner, self.engine.is_in_first_scan());
            }
            Action::Watch(key, owner, holder) => {
                return Some(self.watches.replace(key, owner, holder, &mut tools.watcher));
            }
            Action::WatchExitCompletion(key, owner) => {
                self.watches.watch_exit_completion(key, owner, &mut tools.watcher);
            }
            Action::Guard(key, guards) => {
                self.watches.set_guard(uid, key, guards, tools.endpoints())
            }
            Action::Renew(key, request) => {
                self.hang_checks.note_heartbeat(key);
                self.reporter.details_mut(key).update_claim(self.requests.claim(request)?);
            }
            Action::NoteUnused(key) => {
                self.reporter.details_mut(key).profile_mut().was_unused = true
            }
            Action::BeginReap(key, request) => {
                self.reporter.begin_reap(key, self.requests.operator(request)?);
            }
            Action::Finish(key) => {
                self.reporter.finish(key);
                self.watches.remove(uid, key, tools);
            }
            Action::Forget(key) => {
                self.reporter.forget(key);
                self.tree_roots.forget(key);
            }

            Action::Announce(key, doubt) => self.announce(key, doubt, tools),
            Action::AnnounceStuck(key) => {
                self.reporter.announce_stuck(key, self.engine.session(key)?)
            }
            Action::End { key, ending, wait_for } => return self.end(key, ending, wait_for, tools),
            Action::EndExitWait { key, has_exited } => {
                self.reporter.end_exit_wait(key, has_exited);
                self.watches.end_exit_wait(key, &mut tools.watcher);
                self.note_ending(key, tools);
            }
            Action::Store(key) => self.reporter.store(key, self.engine.session(key)?),
            Action::LogRemoved(file, origin) => self.reporter.log_removed(&file, origin),
            Action::LogKept(file, why, cause) => {
                self.reporter.log_kept(&file, why, cause.as_deref(), tools.registry());
            }

            Action::DescribeWaiter(place, request) => {
                self.waiters.describe(place, self.requests.as_waiter(request)?);
            }
            Action::StoreWaiter(waiter) => self.waiters.store(waiter, tools),
            Action::RemoveWaiter(place) => self.waiters.remove(place, tools),
            Action::Postpone(request) => self.requests.postpone(request, uid, tools),

            Action::HandOver { uid, path, role, carry_over } => {
                tools.hand_over(uid, path, role, carry_over);
            }
            Action::HandOverSocket(key, carry_over) => {
                let path = as_path(self.engine.session(key)?.info().endpoint.as_ref()?);
                tools.hand_over_socket(uid, path, self.watches.endpoint(key)?, carry_over);
            }
            Action::CheckOthersAtEndpoint(key) => {
                tools.check_others_at(self.watches.endpoint(key)?, (uid, key));
            }
            Action::ListFilesAgain => tools.list_files_again(uid),
            Action::ListProcessesAgain => tools.threads.finder.list_again(),
            Action::SetOverLimit(what, is_over) => tools.set_over_limit(uid, what, is_over),
            Action::Reply(id, reply) => {
                let sessions =
                    explain::Sessions::of(&self.engine, &self.reporter, &self.watches, uid);
                self.requests.reply(id, reply, &sessions, tools);
            }
        }
        None
    }

    /// Checks a session's record, owner and socket, and keeps what events will need of that.
    fn observe(&mut self, key: SessionKey, tools: &mut Tools) -> Option<Outcome> {
        let session = self.engine.session(key)?;
        self.reporter.accept_new_fields(key, session);
        let endpoint = self.watches.endpoint_mut(key);
        let mut observer =
            SessionObserver::new(key, session, endpoint, &mut self.open_files, tools);
        let seen = self.engine.observe(key, &mut observer)?;
        let extras = observer.finish();
        if let Some(version) = extras.record_version {
            self.hang_checks.note_record(key, version);
        }
        if seen.owner_is_ending()
            && let Some(owner) = session.owner()
        {
            let details = self.reporter.details_mut(key);
            details.learn_cause(owner, extras.owner.as_ref(), self.watches.tokens(key), tools);
        }
        let neighbours = extras.sessions_at_new_endpoint.clone();
        self.reporter.take_extras(key, extras);
        Some(Outcome::Observed { key, seen: Box::new(seen), neighbours })
    }

    fn confirm(&mut self, key: SessionKey, tools: &Tools) -> Option<Outcome> {
        let session = self.engine.session(key)?;
        let cannot_miss_close = self.watches.cannot_miss_close(key);
        let endpoint = self.watches.endpoint_mut(key);
        let mut observer =
            SessionObserver::new(key, session, endpoint, &mut self.open_files, tools);
        let is_confirmed = self.engine.confirm(key, cannot_miss_close, &mut observer);
        self.reporter.take_extras(key, observer.finish());
        Some(Outcome::Confirmed(key, is_confirmed))
    }

    fn remove(&mut self, proof: Proof, tools: &Tools) -> Outcome {
        // The monitor gave up on this worker while it was stuck, so it may no longer remove
        // anything.
        if tools.threads.pool.is_abandoned() {
            return Outcome::Removed(Removal::Changed, None);
        }
        let is_record = matches!(proof.target(), Target::Record(_) | Target::LockDirectory { .. });
        let (removal, hidden) = reaper::remove(proof, &self.open_files);
        if is_record && removal == Removal::Done {
            self.reporter.note_retraction();
        }
        Outcome::Removed(removal, hidden)
    }

    fn add(&mut self, key: SessionKey, added: Added) {
        let details = self.reporter.add(key);
        match added {
            Added::File | Added::Process => {}
            Added::Claim { request, slot } => {
                let Some(claim) = self.requests.claim(request) else { return };
                details.begin_claim(claim, slot);
                if let Some(shown) = claim.comm.clone()
                    && let Some(found) = self.requests.claimant(request)
                {
                    self.reporter.show_name_early(key, found.comm.clone(), shown);
                }
            }
            Added::Restored { generation, forgets_owner } => {
                if let Some(row) = self.restored_rows.remove(&generation) {
                    details.restore(row, forgets_owner);
                }
            }
        }
    }

    /// Logs that a session is alive or in doubt, and updates the checks for whether its owner
    /// hangs.
    fn announce(&mut self, key: SessionKey, doubt: Option<Doubt>, tools: &Tools) {
        let Some(session) = self.engine.session(key) else { return };
        let earlier_version = self.reporter.details(key).row().map(|row| row.memory.version);
        self.reporter.announce(key, session, doubt);

        let details = self.reporter.details(key);
        self.tree_roots.update(key, session.owner(), details, tools);
        let profile = details.profile();
        let registry = tools.registry();
        let heartbeat = match session.kind() {
            Kind::Claim => profile.heartbeat,
            Kind::Record => registry.heartbeat.0,
            _ => Duration::ZERO,
        };
        let thresholds = if tools.services.is_one_pass {
            Thresholds::default()
        } else {
            Thresholds { unresponsive_after: registry.unresponsive_after.0, heartbeat }
        };
        let has_heartbeat_file =
            registry.heartbeat_file.is_some() && !thresholds.heartbeat.is_zero();
        let heartbeat_version = if has_heartbeat_file {
            // A missing file counts as version 0, so that its creation is a heartbeat.
            observer::heartbeat_version(session, registry).unwrap_or(0)
        } else {
            session.stored_facts().version
        };
        let is_record_rewritten = !has_heartbeat_file
            && earlier_version.is_some_and(|earlier| earlier != heartbeat_version);
        let announced = Announced {
            thresholds,
            owner: profile.visible_owner().and(session.owner()),
            listener: session.bound_socket(),
            heartbeat_version,
            has_heartbeat_file,
            is_record_rewritten,
            symptom: details.row().and_then(|row| row.session.unresponsive),
        };
        let symptom = self.hang_checks.update(key, &announced);
        self.reporter.announce_symptom(key, session, symptom);
    }

    /// Logs a session's ending. With `wait_for`, it may go on to watch for that process's exit, so
    /// that a later event can give the exit status.
    fn end(
        &mut self,
        key: SessionKey,
        ending: Ending,
        wait_for: Option<Process>,
        tools: &mut Tools,
    ) -> Option<Outcome> {
        self.hang_checks.forget(key);
        let session = self.engine.session(key)?;
        let waits = self.reporter.announce_ending(key, session, ending, wait_for.is_some());
        // An owner that has died before it was announced may have left orphans too.
        if ending != Ending::Withdrawn(Withdrawal::Unwatched) {
            self.tree_roots.update(key, session.owner(), self.reporter.details(key), tools);
        }
        if session.kind() == Kind::Record && !tools.services.is_one_pass {
            let record = self.open_files.plain(session.path());
            let ended = self.reporter.details(key).ended_record(ending, record);
            tools.threads.pool.early_exits.note(&tools.registry().name, self.uid, ended);
        }
        self.note_ending(key, tools);
        if !waits {
            return None;
        }
        // The session still has its own watch at this point, so no exit can fall between the two.
        let sees_exit = self.watches.begin_exit_wait(key, wait_for?, &mut tools.watcher);
        Some(Outcome::WaitingForExit { key, ending, sees_exit })
    }

    /// Tells those who need to know that a session has ended, or that its owner has exited since.
    fn note_ending(&mut self, key: SessionKey, tools: &Tools) {
        let details = self.reporter.details(key);
        self.tree_roots.note_ending(key, details, tools);
        if let Some(row) = details.row()
            && row.memory.kind == Kind::Process
            && row.session.outcome == Some(presenced_api::Outcome::Clean)
        {
            self.clean_exits.extend(row.memory.owner.as_ref().map(|owner| owner.process));
        }
    }

    /// Passes on what a kernel source has reported about one session or waiter.
    fn take_report(&mut self, watched: Watched, report: &Report, tools: &mut Tools) {
        match watched {
            Watched::Session(key) => {
                if self.reporter.note_report(key, report) {
                    self.feed(Input::Hint(key, report.hint()), tools);
                }
            }
            Watched::Waiter(place) => self.feed(Input::WaiterHint(place, report.hint()), tools),
        }
    }

    fn take_answer(&mut self, answered: Answered, tools: &mut Tools) {
        let answer = match answered.finding {
            Finding::Search { key, result, holder } => {
                if let Some(holder) = holder {
                    self.reporter.note_holder(key, holder);
                }
                Answer::Search(Box::new(result))
            }
            Finding::Other(answer) => answer,
        };
        self.feed(Input::Answer(answered.query, answer), tools);
    }

    fn run_hang_checks(&mut self, time_slice: Duration, tools: &Tools) {
        if self.hang_checks.deadline().is_none_or(|due| sys::now() < due) {
            return;
        }
        if self.engine.is_in_first_scan() {
            self.hang_checks.postpone(Duration::from_millis(100));
            return;
        }
        let read_version =
            |key| observer::heartbeat_version(self.engine.session(key)?, tools.registry());
        let unresponsive_after = tools.registry().unresponsive_after.0;
        for (key, symptom) in self.hang_checks.run(unresponsive_after, time_slice, &read_version) {
            if let Some(session) = self.engine.session(key) {
                self.reporter.announce_symptom(key, session, symptom);
            }
        }
    }

    /// Returns when the driver next has something to do by itself.
    fn next_deadline(&self) -> Option<Moment> {
        if self.engine.has_jobs() {
            return Some(Moment::ZERO);
        }
        self.engine.next_deadline().into_iter().chain(self.hang_checks.deadline()).min()
    }
}
