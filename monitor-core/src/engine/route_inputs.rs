//! Routes each of the engine's inputs to the part that it concerns.

use alloc::vec::Vec;

use super::{
    Engine, Phase,
    companion_index::OtherSessions,
    holds::Belonging,
    periodic::PeriodicCheck,
    probe_order::kernel_list_of,
    queue::Job,
    step::{Caller, Step, WhenToCheck},
};
use crate::{
    Action, Added, Answer, ClaimWaiter, Config, FileKind, FilePath, HiddenFile, Hint, Identity,
    Input, Inspection, Kind, Moment, Notice, Outcome, PidView, QueryId, Removal, Reply, Request,
    RequestId, Role, Session, SessionInfo, SessionKey, StoredSession, path, session::SessionInput,
    stored::StoredOwner,
};

/// The engine asks this request of itself, to learn when its first scan is over.
const FIRST_SCAN: RequestId = 0;

impl Engine {
    pub fn handle(&mut self, input: Input, now: Moment) {
        self.scheduler.set_now(now);
        match input {
            Input::Outcome(outcome) => self.take_outcome(outcome),
            Input::Answer(id, answer) => self.queue_answer(id, answer),
            Input::HiddenFile(path, notice) => self.notice_hidden_file(path, notice),
            input if self.phase == Phase::Stopping => self.handle_while_stopping(input),

            Input::Restore(sessions) => self.restore(sessions),
            Input::RestoreWaiters(waiters) => self.restore_waiters(waiters),
            Input::Configure(config) => self.reconfigure(config),
            Input::Hint(key, hint) => self.take_hint(key, hint),
            Input::WaiterHint(place, hint) => {
                self.requests.claims.take_waiter_hint(place, &hint, &mut self.scheduler);
            }
            Input::File(path, role, notice) => self.notice_file(path, role, notice),
            Input::FileHandedOver(path, role, carry_over) => {
                self.discovery.keep_carry_over(&path, carry_over, &self.table);
                self.queue_file(path, role);
            }
            // News from before a reload can still arrive after it.
            Input::ProcessesFound(_) if self.config.rules.process_patterns().is_none() => {}
            Input::ProcessesFound(found) => {
                let (programs, cx) = self.programs();
                programs.take_found(found, cx);
            }
            Input::ProcessesListed(listing) => {
                let (programs, cx) = self.programs();
                programs.take_listing(&listing, cx);
            }
            Input::CleanExit(owner) => {
                let (programs, cx) = self.programs();
                programs.note_clean_exit(owner, cx);
            }
            Input::EndpointChanged(key) => self.scheduler.queue_job(Job::Check(key)),
            Input::SubtreeChanged(root) => {
                self.queue_checks(self.table.under(&root));
                for (path, role) in self.discovery.unreadable().under(&root) {
                    self.scheduler.queue_job(Job::File(path, role));
                }
            }
            Input::HintsLost => self.queue_checks(self.table.keys_in_probe_order()),
            Input::FileNewsLost => {
                self.queue_checks(self.table.keys_in_probe_order());
                self.discovery.note_lost_news(&mut self.scheduler);
            }
            Input::ListingFinished => self.finish_listing(),
            Input::Request(id, request) => self.requests.add(id, request, &mut self.scheduler),
            Input::Cancel(id) => self.requests.cancel(id, &mut self.scheduler),
            Input::Stop { withdraw } => self.stop(withdraw),
        }
    }

    /// No new work is begun, but the removals that are under way must not take a newcomer's companion.
    fn handle_while_stopping(&mut self, input: Input) {
        match input {
            Input::Request(id, _) => self.reply(id, Some(Reply::Stopping)),
            Input::File(path, role, Notice::Listed | Notice::Changed)
            | Input::FileHandedOver(path, role, _) => {
                self.protect_companions_of_unread(&path, role)
            }
            Input::FileNewsLost => self.companions.mark_incomplete(),
            _ => {}
        }
    }

    pub(super) fn protect_companions_of_unread(&mut self, path: &[u8], role: Role) {
        self.companions.add_unread(&*self.config.rules, role, path);
    }

    fn take_outcome(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Identified(path, role, identity) => self.admit(path, role, identity),
            Outcome::Observed { key, seen, mut neighbours } => {
                // A stray socket at the same name may be this session's, and then is no stray.
                neighbours
                    .retain(|key| self.table.get(*key).is_some_and(|s| !s.kind().can_be_shown()));
                self.queue_checks(neighbours);
                self.take_observation(key, seen);
            }
            Outcome::Confirmed(key, is_confirmed) => {
                self.tell(key, SessionInput::Confirmed(is_confirmed), WhenToCheck::InThisJob);
            }
            Outcome::Watching { key, sees_exit, sees_close } => {
                if let Some(entry) = self.table.entry_mut(key) {
                    entry.sees_exit = sees_exit;
                    entry.sees_close = sees_close;
                }
            }
            Outcome::QuickChecked { failed, may_search } => {
                self.periodic.finish_batch(failed, may_search, &mut self.scheduler);
            }
            Outcome::WaitingForExit { key, ending, sees_exit } => {
                if let Some(session) = self.table.get(key) {
                    self.exit_waits.begin(key, session, ending, sees_exit, &mut self.scheduler);
                }
            }
            Outcome::ExitChecked { key, owner, has_status } => {
                let is_last_check = self.phase == Phase::Stopping;
                self.exit_waits.checked(key, owner, has_status, is_last_check, &mut self.scheduler);
            }
            Outcome::Inspected(seen) => self.take_inspection(&seen),
            Outcome::Removed(removal, hidden) => self.take_removal(removal, hidden),
            Outcome::PutBack(result) => {
                if let Some(Caller::Hold(id)) = self.scheduler.take_caller() {
                    self.holds.after_put_back(id, result, &*self.config.rules, &mut self.scheduler);
                }
            }
            Outcome::HiddenFilesFound(paths) => {
                let steps = paths.into_iter().map(Step::HiddenFileListed).collect();
                self.scheduler.do_all_first(steps);
            }
            Outcome::HiddenNameRead { file, endpoint } => {
                let policy = self.config.rules.policy(&SessionInfo::default(), &file.path);
                if policy.ban.is_none() {
                    self.holds.resume(file, endpoint, &mut self.scheduler);
                }
            }
            Outcome::WaiterChecked { place, liveness, sees_exit } => {
                let claims = &mut self.requests.claims;
                claims.take_waiter_check(place, liveness, sees_exit, &mut self.scheduler);
            }
            Outcome::Claimant(id, None) => {
                self.requests.remove(id, &mut self.scheduler);
                self.reply(id, Some(Reply::NoClaimant));
            }
            Outcome::Claimant(id, Some(claimant)) => {
                let (requests, cx) = self.requests();
                let reply = requests.take_claimant(id, claimant, cx);
                self.reply(id, reply);
            }
        }
    }

    fn take_inspection(&mut self, seen: &Inspection) {
        match self.scheduler.take_caller() {
            Some(Caller::Hold(id)) => {
                let original = self.holds.file(id).original.as_deref().unwrap_or_default();
                let others = self.other_sessions_with(original);
                self.holds.inspected(id, seen, others, &*self.config.rules, &mut self.scheduler);
            }
            Some(Caller::Leftover(id)) => {
                let others = self.other_sessions_with(self.leftovers.path(id));
                let ban = self.config.rules.policy(&SessionInfo::default(), b"").ban;
                self.leftovers.inspected(id, seen, others, ban, &mut self.scheduler);
            }
            Some(Caller::Session(..)) | None => {}
        }
    }

    pub(super) fn other_sessions_with(&self, companion: &[u8]) -> OtherSessions {
        if !self.sessions_using(companion).is_empty()
            || self.companions.belongs_to_unread_file(companion)
            || !self.unreadable_files_with(companion).is_empty()
            || self.table.at_path(companion).is_some()
            || self.config.rules.is_in_other_registry(companion)
        {
            OtherSessions::Some
        } else if self.may_never_read_some_records() {
            OtherSessions::Unknown
        } else if self.discovery.awaits_listing() {
            OtherSessions::BeingListed
        } else if self.phase == Phase::FirstScan {
            OtherSessions::NotScanned
        } else if self.scheduler.queue().file_count() > 0 {
            OtherSessions::RecordsQueued
        } else {
            OtherSessions::None
        }
    }

    /// Queues a check of each session and each unreadable file that has this companion.
    pub(super) fn check_users_of(&mut self, companion: &[u8]) {
        self.queue_checks(self.sessions_using(companion));
        for (path, role) in self.unreadable_files_with(companion) {
            self.scheduler.queue_job(Job::File(path, role));
        }
    }

    fn unreadable_files_with(&self, companion: &[u8]) -> Vec<(FilePath, Role)> {
        self.discovery.unreadable().with_companion(companion, &*self.config.rules)
    }

    pub(super) fn may_never_read_some_records(&self) -> bool {
        self.companions.is_incomplete() || self.discovery.may_have_skipped_records()
    }

    fn take_removal(&mut self, removal: Removal, hidden: Option<HiddenFile>) {
        let scheduler = &mut self.scheduler;
        match scheduler.take_caller() {
            Some(Caller::Session(key, attempt)) => {
                if let Some(file) = hidden {
                    let blocks_directory = file.kind == FileKind::Socket
                        && self.table.get(key).is_some_and(|it| it.policy().remove_empty_dir);
                    let belonging =
                        Belonging { session: Some(key), main_file: None, blocks_directory };
                    self.holds.begin(file, removal, belonging, scheduler);
                }
                let input = SessionInput::Removed(attempt, removal);
                scheduler.do_in_order(Step::Tell(key, input, WhenToCheck::InThisJob));
            }
            Some(Caller::Leftover(id)) => {
                if let Some(file) = hidden {
                    self.holds.begin(file, removal, self.leftovers.belonging(id), scheduler);
                }
                self.leftovers.removed(id, removal, scheduler);
            }
            Some(Caller::Hold(id)) => self.holds.unlinked(id, removal, scheduler),
            None => {}
        }
    }

    /// An answer waits for its turn, because thousands can come at once.
    fn queue_answer(&mut self, id: QueryId, answer: Answer) {
        if let Some(waiter) = self.scheduler.finish_query(id) {
            self.scheduler.queue_job(Job::Answer(waiter, answer));
            self.requests.note_answer(&mut self.scheduler);
        }
    }

    fn take_hint(&mut self, key: SessionKey, hint: Hint) {
        self.exit_waits.check_soon(key, &mut self.scheduler);
        if let Some(entry) = self.table.entry_mut(key) {
            entry.has_hint = true;
            self.tell(key, SessionInput::Hint(hint), WhenToCheck::Urgently);
        }
    }

    fn queue_checks(&mut self, keys: Vec<SessionKey>) {
        for key in keys {
            self.scheduler.queue_job(Job::Check(key));
        }
    }

    pub(super) fn queue_file(&mut self, path: FilePath, role: Role) {
        match self.table.at_path(&path) {
            Some(key) => self.scheduler.queue_job(Job::Check(key)),
            None => self.scheduler.queue_job(Job::File(path, role)),
        }
    }

    fn notice_file(&mut self, path: FilePath, role: Role, notice: Notice) {
        let Some(key) = self.table.at_path(&path) else {
            let (discovery, cx) = self.discovery();
            discovery.notice(path, role, notice, cx);
            return;
        };
        if let Some(entry) = self.table.entry_mut(key) {
            entry.awaits_listing = false;
        }
        self.scheduler.queue_job(Job::Check(key));
    }

    pub(super) fn notice_hidden_file(&mut self, path: FilePath, notice: Notice) {
        if let Some(id) = self.holds.at_hidden_path(&path) {
            self.scheduler.do_first(Step::InspectHold(id));
        } else if let Some(key) = self.table.at_path(&path) {
            self.scheduler.queue_job(Job::Check(key));
        } else if let Some((role, _)) = self.discovery.unreadable().get(&path) {
            self.scheduler.queue_job(Job::File(path, role));
        } else if notice == Notice::Listed && self.phase != Phase::Stopping {
            if self.holds.len() < self.config.queue_limit() {
                self.scheduler.emit(Action::ReadHiddenName(path));
            } else {
                self.discovery.note_lost_news(&mut self.scheduler);
            }
        }
    }

    /// Makes a file that the driver has identified a session, if it is one and there is room.
    fn admit(&mut self, path: FilePath, role: Role, identity: Identity) {
        let (discovery, cx) = self.discovery();
        let Some(new) = discovery.identified(&path, role, identity, cx) else { return };
        // The old copy lies among short-lived ones, and would keep their memory pages resident.
        let path = FilePath::from(&*path);
        let now = self.scheduler.now();
        let has_session = self.has_program_session(&new.info);
        let mut session = Session::new(self.uid, path, new.kind, new.info, new.carry_over, now);
        if has_session {
            session.make_part_of_program();
        }
        if new.kind.has_record() {
            self.periodic.read_locks_soon();
        }
        let key = self.table.add(session);
        self.scheduler.emit(Action::Add(key, Added::File));
        self.configure(key, WhenToCheck::Never);
        match new.socket_inode {
            Some(inode) => self.scheduler.queue_mut().push_sorted_check(key, kernel_list_of(inode)),
            None => self.scheduler.check_first(key),
        }
    }

    /// Whether the program that wrote this record is a session already, by its name or by another record.
    /// Its death would otherwise be found once more for each record.
    fn has_program_session(&self, record: &SessionInfo) -> bool {
        let Some(pid) = record.pid else { return false };
        if self.config.rules.process_patterns().is_none() {
            return false;
        }
        let mut namesakes =
            self.table.with_id(&record.id).into_iter().flat_map(|key| self.table.get(key));
        self.programs.has_owner_with(pid)
            || namesakes.any(|other| other.info().pid == Some(pid) && !other.has_ended())
    }

    fn restore(&mut self, mut sessions: Vec<StoredSession>) {
        // Of two sessions that were stored with one path, the later has it, so it is added first.
        sessions.sort_by_key(|stored| core::cmp::Reverse(stored.generation));
        let mut sockets = Vec::new();
        let mut records = Vec::new();
        for stored in &sessions {
            sockets.extend(stored.info.endpoint.clone());
            if stored.kind == Kind::Record {
                records.push(stored.path.clone());
            }
        }
        let directories = records.iter().filter_map(|record| path::parent(record));
        let directories = directories.map(FilePath::from).collect();
        let policy = self.config.rules.policy(&SessionInfo::default(), b"");

        // All of this comes before the first check, which would take a record that we had hidden
        // for one that its owner withdrew.
        self.scheduler.do_in_order(Step::FindHiddenFiles(sockets, FileKind::Socket));
        self.scheduler.do_in_order(Step::Restore(sessions.into_iter()));
        if policy.lock_directory {
            self.scheduler.do_in_order(Step::FindHiddenFiles(directories, FileKind::Directory));
        }
        self.scheduler.do_in_order(Step::FindHiddenFiles(records, FileKind::Record));
    }

    fn restore_waiters(&mut self, waiters: Vec<(ClaimWaiter, PidView)>) {
        for (waiter, view) in waiters {
            // A waiter loses only its place if its process cannot be known again.
            if view.locate(waiter.process, self.pid_view) == StoredOwner::OfThisBoot(waiter.process)
            {
                self.requests.claims.restore_waiter(waiter, &mut self.scheduler);
            } else {
                self.scheduler.emit(Action::RemoveWaiter(waiter.place));
            }
        }
        if self.phase != Phase::FirstScan {
            self.requests.claims.start_restore_timers(&mut self.scheduler);
        }
    }

    fn reconfigure(&mut self, config: Config) {
        if config.rules.process_patterns().is_none() {
            let (programs, cx) = self.programs();
            programs.forget_all(cx);
        } else if config.rules.process_patterns() != self.config.rules.process_patterns() {
            self.programs.note_new_patterns();
        }
        self.config = config;
        PeriodicCheck::schedule(&self.config, &mut self.scheduler);
        self.scheduler.do_in_order(Step::Configure(self.table.keys_in_probe_order().into_iter()));
        let (discovery, cx) = self.discovery();
        discovery.reconfigure(cx);
    }

    fn finish_listing(&mut self) {
        // A file that the listing did not show may have gone while its directory had no watch.
        for (key, entry) in self.table.entries_mut() {
            if entry.awaits_listing {
                entry.awaits_listing = false;
                self.scheduler.queue_job(Job::Check(key));
            }
        }
        if self.phase == Phase::FirstScan {
            self.requests.add(FIRST_SCAN, Request::FinishAll, &mut self.scheduler);
        }
    }

    /// The reply goes out after the steps that the request has scheduled, so that it shows their effect.
    pub(super) fn reply(&mut self, id: RequestId, reply: Option<Reply>) {
        let Some(reply) = reply else { return };
        if id != FIRST_SCAN {
            self.scheduler.do_later(Step::Reply(id, reply));
        } else if self.phase == Phase::FirstScan {
            self.phase = Phase::Running;
            self.scheduler.queue_mut().shrink();
            self.requests.claims.start_restore_timers(&mut self.scheduler);
        }
    }

    fn stop(&mut self, withdraw: bool) {
        if self.phase == Phase::FirstScan || self.discovery.awaits_listing() {
            self.companions.mark_incomplete();
        }
        self.phase = Phase::Stopping;
        self.leftovers.stop();
        self.requests.claims.stop();
        for id in self.requests.ids() {
            self.requests.remove(id, &mut self.scheduler);
            self.reply(id, Some(Reply::Stopping));
        }
        for key in self.exit_waits.keys() {
            self.scheduler.do_in_order(Step::CheckExit(key));
        }
        if withdraw {
            self.scheduler.do_in_order(Step::Withdraw(self.table.keys().into_iter()));
        }
    }
}
