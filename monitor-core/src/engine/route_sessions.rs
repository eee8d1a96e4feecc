//! Gives each session its inputs, and routes the actions that it returns.
//!
//! A [`Session`] knows only itself. Whatever its actions mean for other sessions, for other files or
//! for the engine's indexes is worked out here.

use alloc::{boxed::Box, vec::Vec};

use super::{
    Engine,
    companion_index::has_companion,
    leftovers::{Cause, Leftover},
    queries::{SharedQuery, Waiter},
    queue::Job,
    step::{Caller, Step, WhenToCheck},
    timer::Timer,
};
use crate::{
    Action, Added, CarryOver, Ending, FilePath, FileVersion, Kind, LoggedFile, Moment, Observation,
    Origin, Query, Role, Session, SessionFile, SessionInfo, SessionKey, StoredSession, StoredState,
    Withdrawal, path,
    session::{SessionAction, SessionInput},
};

impl Engine {
    pub(super) fn tell(&mut self, key: SessionKey, input: SessionInput, when: WhenToCheck) {
        let Some(entry) = self.table.entry_mut(key) else { return };
        let mut steps = Vec::new();
        for action in entry.session.step(input, self.scheduler.now()) {
            match (action, when) {
                (SessionAction::Observe, WhenToCheck::Urgently) => {
                    self.scheduler.queue_mut().push_urgent(key);
                }
                (SessionAction::Observe, WhenToCheck::InTurn) => {
                    self.scheduler.queue_job(Job::Check(key));
                }
                (SessionAction::Observe, WhenToCheck::Never) => {}
                (action, _) => steps.push(Step::Act(key, action)),
            }
        }
        steps.push(Step::Reindex(key));
        self.scheduler.do_all_first(steps);
    }

    pub(super) fn take_observation(&mut self, key: SessionKey, seen: Box<Observation>) {
        let Some(session) = self.table.get(key) else { return };
        let path = session.path().clone();
        match seen.record_problem() {
            Some(problem) => {
                let (discovery, cx) = self.discovery();
                discovery.note_unreadable(&path, Role::Record, problem.clone(), Some(key), cx);
            }
            None if seen.version().is_some() => self.discovery.note_readable(&path),
            None => {}
        }
        let input = if self.requests.deliver_reap_order(key) {
            SessionInput::Reap(seen)
        } else {
            SessionInput::Observed(seen)
        };
        self.tell(key, input, WhenToCheck::InThisJob);
    }

    pub(super) fn act(&mut self, key: SessionKey, action: SessionAction) {
        let Some(entry) = self.table.entry_mut(key) else { return };
        let session = &entry.session;
        let scheduler = &mut self.scheduler;
        let waiter = Waiter::Session(key);
        match action {
            SessionAction::Observe => scheduler.check_again(key),
            // A check is queued if the files have changed, and then a confirmation would not do.
            SessionAction::Confirm if scheduler.queue().has_check(key) => {
                scheduler.check_again(key)
            }
            SessionAction::Confirm => scheduler.emit(Action::Confirm(key)),
            SessionAction::WakeAt(due) => scheduler.set_timer(Timer::Session(key), due),
            SessionAction::Reconfigure => self.configure(key, WhenToCheck::InThisJob),
            SessionAction::Search(request) => scheduler.ask(waiter, Query::Search(key, request)),
            SessionAction::ReadLocks => {
                scheduler.ask(waiter, Query::LocksOnRecord(key));
                self.periodic.read_locks_soon();
            }
            SessionAction::SearchForUsers(paths) => scheduler.ask(waiter, Query::Usage(paths)),
            SessionAction::AwaitRecords => {
                scheduler.ask_shared(waiter, SharedQuery::RecordsDelivered)
            }
            SessionAction::AwaitStored => scheduler.ask_shared(waiter, SharedQuery::Stored),
            SessionAction::Adopt(owner) => scheduler.emit(Action::Adopt(key, owner)),
            SessionAction::Watch(owner, holder) => {
                scheduler.emit(Action::Watch(key, owner, holder))
            }
            SessionAction::WatchExitCompletion(owner) => {
                scheduler.emit(Action::WatchExitCompletion(key, owner));
            }

            SessionAction::Announce(doubt) => {
                entry.has_hint = false;
                scheduler.emit(Action::Announce(key, doubt));
                self.exit_waits.note_successor(key, &entry.session, scheduler);
            }
            SessionAction::Stuck => scheduler.emit(Action::AnnounceStuck(key)),
            SessionAction::End(ending) => self.end(key, ending),
            SessionAction::Store => scheduler.emit(Action::Store(key)),
            SessionAction::LogRemoved(file, origin) => {
                if let Some(file) = logged_file(key, session, file) {
                    scheduler.emit(Action::LogRemoved(file, origin));
                }
            }
            SessionAction::LogKept(file, why) => {
                if let Some(file) = logged_file(key, session, file) {
                    scheduler.emit(Action::LogKept(file, why, None));
                }
            }

            SessionAction::Remove(proof, attempt) => {
                scheduler.call(Caller::Session(key, attempt), Action::Remove(proof));
            }
            SessionAction::RemoveCompanions { role, origin, ended_at } => {
                self.remove_companions(key, role, origin, ended_at)
            }
            SessionAction::RemoveDirectory(origin) => {
                let cause = Cause { session: Some(key), owner: session.owner(), origin };
                if let Some(directory) = session.info().endpoint.as_deref().and_then(path::parent) {
                    scheduler.do_first(Leftover::directory(directory, cause));
                }
            }
            SessionAction::PutBack => self.holds.put_back_record(key, session.path(), scheduler),
            SessionAction::Refuse(refusal) => self.requests.refuse_reap(refusal),

            SessionAction::Vacate(carry_over) => self.vacate(key, carry_over),
            SessionAction::LeaveSocket(carry_over) => self.leave_socket(key, carry_over),
            // The results of its last removals come first.
            SessionAction::Finish => scheduler.do_in_order(Step::ReportFinished(key)),
        }
    }

    fn end(&mut self, key: SessionKey, ending: Ending) {
        let Some(session) = self.table.get(key) else { return };
        self.exit_waits.note_successor(key, session, &mut self.scheduler);
        let may_wait = !self.config.is_one_pass
            && ending != Ending::Withdrawn(Withdrawal::Unwatched)
            && self.exit_waits.len() < self.config.session_limit;
        let wait_for = if may_wait { session.owner() } else { None };
        if self.requests.claims.is_unanswered(key) {
            self.scheduler.emit(Action::NoteUnused(key));
        }
        self.scheduler.emit(Action::End { key, ending, wait_for });
    }

    fn remove_companions(&mut self, key: SessionKey, role: Role, origin: Origin, ended_at: Moment) {
        let Some(session) = self.table.get(key) else { return };
        let Some(main_file) = main_file(session, role) else { return };
        let cause = Cause { session: Some(key), owner: session.owner(), origin };
        let rules = &*self.config.rules;
        let steps = Leftover::companions(main_file, role, cause, session.policy(), rules);
        self.scheduler.do_all_first(steps);
        if !rules.companion_glob_prefixes(role, main_file).is_empty() {
            self.companion_globs.search(
                main_file,
                role,
                cause,
                session,
                ended_at,
                &mut self.scheduler,
            );
        }
    }

    /// Returns the sessions that need this companion.
    pub(super) fn sessions_using(&self, companion: &[u8]) -> Vec<SessionKey> {
        let rules = &*self.config.rules;
        let mut keys = Vec::from_iter(self.companions.sessions_with(companion));
        keys.retain(|key| {
            let mut files = self.table.get(*key).into_iter().flat_map(files_with_companions);
            files.any(|(role, file)| has_companion(rules, role, file, companion))
        });
        keys
    }

    /// The file at the session's path is no longer its own. With a carry-over, it is a successor's.
    fn vacate(&mut self, key: SessionKey, carry_over: Option<CarryOver>) {
        self.table.release_path(key);
        let Some(session) = self.table.get(key) else { return };
        self.discovery.note_readable(session.path());
        if let Some(carry_over) = carry_over {
            let role = if session.kind().is_socket() { Role::Socket } else { Role::Record };
            self.discovery.keep_carry_over(session.path(), carry_over, &self.table);
            self.scheduler.do_later(Step::Identify(session.path().clone(), role));
        }
    }

    /// The socket at the session's endpoint is left to the other sessions that name it. Without any, it is
    /// a stray from now on, if a glob matches it.
    fn leave_socket(&mut self, key: SessionKey, carry_over: CarryOver) {
        let Some(entry) = self.table.entry_mut(key) else { return };
        let Some(endpoint) = &entry.session.info().endpoint else { return };
        let path = path::normalize(endpoint);
        // This comes first, or else another user's engine could still find the socket guarded.
        entry.guards_endpoint = false;
        self.scheduler.emit(Action::Guard(key, false));
        // Another dead session may be waiting for the socket to close, with no source to report that.
        self.scheduler.emit(Action::CheckOthersAtEndpoint(key));
        if !self.config.rules.has_globs(Role::Socket) {
            return;
        }
        if self.config.rules.role_of(&path) == Some(Role::Socket) {
            self.discovery.keep_carry_over(&path, carry_over, &self.table);
            self.queue_file(path, Role::Socket);
        } else {
            self.scheduler.emit(Action::HandOverSocket(key, carry_over));
        }
    }

    pub(super) fn reindex(&mut self, key: SessionKey) {
        let Some(entry) = self.table.entry_mut(key) else { return };
        if entry.guards_endpoint != entry.session.guards_endpoint() {
            entry.guards_endpoint = entry.session.guards_endpoint();
            self.scheduler.emit(Action::Guard(key, entry.guards_endpoint));
        }
        self.periodic.classify(key, entry);
        if entry.session.kind() == Kind::Claim {
            self.requests.claims.note_session(key, &entry.session, &mut self.scheduler);
        }
    }

    /// The session stays in the table until the driver has stored it for the last time.
    pub(super) fn finish(&mut self, key: SessionKey) {
        self.scheduler.emit(Action::Finish(key));
        self.scheduler.do_first(Step::RemoveFromTable(key));
    }

    pub(super) fn drop_session(&mut self, key: SessionKey) {
        self.table.remove(key);
        self.periodic.forget(key);
        self.companions.remove(key);
        self.scheduler.clear_timer(Timer::Session(key));
        self.scheduler.release(key);
    }

    pub(super) fn withdraw(&mut self, key: SessionKey, why: Withdrawal) {
        self.tell(key, SessionInput::Withdraw(why), WhenToCheck::Never);
    }

    /// Gives a session its policy, and notes which companions it has under the present rules.
    pub(super) fn configure(&mut self, key: SessionKey, when: WhenToCheck) {
        let Some(session) = self.table.get(key) else { return };
        let rules = &self.config.rules;
        let mut companions = Vec::new();
        for (role, file) in files_with_companions(session) {
            companions.extend(rules.companions_of(role, file));
            companions.extend(rules.companion_glob_prefixes(role, file));
        }
        self.companions.set(key, &companions);
        self.holds.reconsider(&companions, &mut self.scheduler);
        let policy = rules.policy(session.info(), session.path());
        let policy = self.table.share_policy(policy);
        self.tell(key, SessionInput::Configure(policy), when);
    }

    /// Withdraws a session that the globs no longer match, and checks any other again.
    pub(super) fn apply_new_config(&mut self, key: SessionKey) {
        let Some(entry) = self.table.entry_mut(key) else { return };
        let session = &entry.session;
        let rules = &self.config.rules;
        let kind = rules.role_of(session.path()).map(|role| self.config.kind_for(role));
        // A session that was found by name, and whose pid means nothing any more, is found anew.
        let is_lost_process = session.kind() == Kind::Process
            && (rules.process_patterns().is_none() || session.is_owner_unsought());
        if is_lost_process || (session.holds_path() && kind != Some(session.kind())) {
            self.withdraw(key, Withdrawal::Unwatched);
        } else if kind == Some(Kind::Socket)
            && session.info().id != rules.id_of_socket(session.path())
        {
            // A socket cannot be read again as a record can. The listing finds it under its new id.
            self.withdraw(key, Withdrawal::Replaced);
        } else {
            entry.awaits_listing = session.holds_path();
            self.configure(key, WhenToCheck::InTurn);
        }
    }

    pub(super) fn restore_session(&mut self, mut stored: StoredSession) {
        // A pidfile stays while its process runs. A withdrawn session leaves its record to a new
        // one, which searches for that process.
        if stored.may_have_ended_before_unseen_owner(self.pid_view)
            && self.config.rules.policy(&stored.info, &stored.path).is_pidfile
        {
            stored.state = StoredState::Withdrawn;
        }
        let StoredSession { generation, exclusion, slot, .. } = stored;
        let forgets_owner = stored.must_find_owner_again(self.pid_view);
        let session = Session::restore(self.uid, stored, self.pid_view, self.scheduler.now());
        let found_owner = if session.kind() == Kind::Process { session.owner() } else { None };
        let key = self.table.add(session);
        if let Some(session) = self.table.get(key)
            && session.kind() == Kind::Claim
        {
            self.requests.claims.restore_holder(key, session, exclusion, slot);
        }
        if let Some(owner) = found_owner
            && self.config.rules.process_patterns().is_some()
        {
            self.programs.restore(key, owner);
        }
        self.scheduler.emit(Action::Add(key, Added::Restored { generation, forgets_owner }));
    }

    /// Goes on from a record that an earlier run of the monitor hid, and whose name is still free.
    /// Returns whether a stored session has that record.
    pub(super) fn resume_record(
        &mut self,
        path: &FilePath,
        version: FileVersion,
        origin: Origin,
    ) -> bool {
        if let Some(key) = self.table.at_path(path) {
            self.tell(key, SessionInput::FoundRetracted(version, origin), WhenToCheck::InTurn);
            return true;
        }
        let rules = &*self.config.rules;
        let policy = rules.policy(&SessionInfo::default(), path);
        if !policy.lock_directory {
            let cause = Cause { session: None, owner: None, origin };
            let steps = Leftover::companions(path, Role::Record, cause, &policy, rules);
            self.scheduler.do_all_first(steps);
        }
        false
    }
}

/// Returns those of the session's record and socket whose companions must stay for its sake.
fn files_with_companions(session: &Session) -> Vec<(Role, &FilePath)> {
    let mut files = Vec::new();
    // Even if the session has ended, a successor may have rewritten the record since it was last read.
    if session.holds_path()
        && let Some(record) = main_file(session, Role::Record)
    {
        files.push((Role::Record, record));
    }
    if !session.has_ended()
        && let Some(socket) = main_file(session, Role::Socket)
    {
        files.push((Role::Socket, socket));
    }
    files
}

/// Returns the session's record or its socket. A detached record has lost both paths to a successor.
fn main_file(session: &Session, role: Role) -> Option<&FilePath> {
    match role {
        Role::Record if session.kind() == Kind::Record => Some(session.path()),
        Role::Record => None,
        Role::Socket if session.kind() == Kind::Detached => None,
        Role::Socket => session.info().endpoint.as_ref(),
    }
}

fn logged_file(key: SessionKey, session: &Session, file: SessionFile) -> Option<LoggedFile> {
    let path = match file {
        SessionFile::Record => session.path().clone(),
        SessionFile::LockDirectory => path::parent(session.path())?.into(),
        SessionFile::Socket => session.info().endpoint.clone()?,
    };
    Some(LoggedFile { session: Some(key), path, kind: file.kind() })
}
