//! Carries out one engine's actions on the model, each just as it is told.

use std::{collections::BTreeMap, time::Duration};

use presenced_core::{
    Action, Added, Answer, Doubt, Ending, Engine, Exclusion, Holder, Input, Kind, LoggedFile,
    NamedHost, Outcome, PidView, Process, Reply, Role, Rules, SessionKey, StoredSession,
    StoredState,
};

use super::{
    Caller, Crash, EntryName, Row, Shared,
    inspect::{self, OpenFiles},
    observer::{self, SessionObserver},
    queries::PendingQuery,
    reaper,
    waiters::Waiters,
};
use crate::{
    judge::{self, ExitWait},
    trace::trace,
    world::{FileId, ProgramId, World, paths},
};

/// What the driver keeps for a session between `Add` and `Forget`.
#[derive(Default)]
pub struct Details {
    /// The programs whose files the world has shown to this session.
    pub programs: Vec<ProgramId>,
    /// The record that it last read.
    pub record: Option<FileId>,
    pub endpoint: Option<EntryName>,
    owner: Option<(Process, PidView)>,
    /// Whom a claim excludes, and its slot.
    claim: (Exclusion, u16),
    row: Option<Row>,
    watched_process: Option<Process>,
    watched_socket: Option<Holder>,
    exit_wait: Option<ExitWait>,
}

pub struct Driver {
    pub uid: u32,
    pub engine: Engine,
    pub waiters: Waiters,
    sessions: BTreeMap<SessionKey, Details>,
    last_key: SessionKey,
    open_files: OpenFiles,
    /// These wait for `StartQueries`.
    prepared_queries: Vec<PendingQuery>,
    /// The program whose file was identified last.
    identified: Option<ProgramId>,
}

impl Driver {
    pub fn new(uid: u32, world: &World) -> Self {
        Self {
            uid,
            engine: Engine::new(
                uid,
                world.kernel.pid_view(),
                world.registry.config(),
                true,
                world.now,
            ),
            waiters: Waiters::new(uid),
            sessions: BTreeMap::new(),
            last_key: 0,
            open_files: OpenFiles::default(),
            prepared_queries: Vec::new(),
            identified: None,
        }
    }

    pub(super) fn carry_out(
        &mut self,
        action: Action,
        shared: &mut Shared,
        world: &mut World,
    ) -> Result<(), Crash> {
        trace!(world, "{} -> {action:?}", self.uid);
        if world.is_traced {
            shared.actions.push(crate::trace::with_paths_as_text(&format!("{action:?}")));
        }
        if let Some(outcome) = self.perform(action, shared, world)? {
            trace!(world, "      {outcome:?}");
            self.engine.handle(Input::Outcome(outcome), world.now);
        }
        Ok(())
    }

    fn perform(
        &mut self,
        action: Action,
        shared: &mut Shared,
        world: &mut World,
    ) -> Result<Option<Outcome>, Crash> {
        let uid = self.uid;
        let outcome = match action {
            Action::Identify(file) => {
                let identity = inspect::identify(&file, uid, &shared.endpoints, world);
                self.identified =
                    world.kernel.files.at(&file.path).map(|it| world.kernel.files[it].author);
                Outcome::Identified(file.path, file.role, identity)
            }
            Action::Observe(key) => {
                self.close_files(world);
                let (engine, mut observer) = self.observer(key, shared, world);
                let seen = Box::new(engine.observe(key, &mut observer).unwrap());
                Outcome::Observed { key, seen, neighbours: observer.neighbours }
            }
            Action::Confirm(key) => {
                let (engine, mut observer) = self.observer(key, shared, world);
                Outcome::Confirmed(key, engine.confirm(key, false, &mut observer))
            }
            Action::QuickCheck(checks) => {
                let mut failed = Vec::new();
                for check in checks {
                    if !observer::passes(&check, world) {
                        failed.push(check.key);
                    }
                }
                Outcome::QuickChecked { failed, may_search: world.is_quiet() || world.rng.bool() }
            }
            Action::Inspect(what) => {
                Outcome::Inspected(inspect::inspect(&what, uid, &mut self.open_files, world))
            }
            Action::FindHiddenFiles(paths, kind) => {
                Outcome::HiddenFilesFound(reaper::find_hidden(&paths, kind, world))
            }
            Action::ReadHiddenName(path) => return Ok(reaper::read_hidden_name(&path, uid, world)),
            Action::CheckExit(key, process) => {
                let owner = observer::check_process(process, world);
                // /proc can show a status for a process that only seems to be exiting.
                let has_status = owner.is_ending() && (world.is_quiet() || world.rng.bool());
                let wait =
                    self.details(key).exit_wait.as_mut().expect("the exit is being waited for");
                wait.note_check(owner, has_status);
                Outcome::ExitChecked { key, owner, has_status }
            }
            Action::FindClaimant { request, holders } => {
                for key in holders {
                    self.details(key);
                }
                Outcome::Claimant(request, shared.requests.find_claimant(request, world))
            }
            Action::CheckWaiter(place, process) => {
                self.waiters.check(place, process, shared, world)
            }
            Action::Remove(proof) => {
                let (removal, hidden) = reaper::remove(*proof, &self.open_files, world)?;
                Outcome::Removed(removal, hidden)
            }
            Action::PutBack(file) => Outcome::PutBack(reaper::put_back(&file, world)),
            Action::Watch(key, owner, holder) => {
                self.details(key).watched_process = owner;
                self.details(key).watched_socket = holder;
                let sees_exit =
                    owner.is_some() && (shared.sources.exit_probe || shared.sources.pidfd);
                Outcome::Watching {
                    key,
                    sees_exit,
                    sees_close: holder.is_some() && shared.sources.close_probe,
                }
            }
            Action::End { key, ending, wait_for } => {
                return Ok(self.end(key, ending, wait_for, shared, world));
            }
            action => {
                self.perform_without_outcome(action, shared, world);
                return Ok(None);
            }
        };
        Ok(Some(outcome))
    }

    fn perform_without_outcome(&mut self, action: Action, shared: &mut Shared, world: &mut World) {
        let uid = self.uid;
        match action {
            Action::Query(id, query) => {
                let query = PendingQuery::prepare(
                    uid,
                    id,
                    query,
                    &self.engine,
                    &self.sessions,
                    &self.open_files,
                    world,
                );
                self.prepared_queries.push(query);
            }
            Action::StartQueries => shared.queries.append(&mut self.prepared_queries),
            Action::ForgetHiddenFile(_) => {}

            Action::Add(key, added) => self.add(key, added, shared, world),
            Action::Adopt(key, owner) => {
                judge::check_owner(owner);
                self.details(key).owner = owner.map(|owner| (owner, world.kernel.pid_view()));
            }
            Action::WatchExitCompletion(key, owner) => {
                self.details(key).watched_process = Some(owner)
            }
            Action::Guard(key, guards) => {
                if let Some(name) = self.details(key).endpoint {
                    shared.endpoints.insert(name, (uid, key), guards);
                }
            }
            Action::Renew(key, _) | Action::BeginReap(key, _) | Action::NoteUnused(key) => {
                self.details(key);
            }
            Action::DescribeWaiter(place, request) => {
                self.waiters.describe(place, shared.requests.claimant(request));
            }
            Action::StoreWaiter(waiter) => self.waiters.store(waiter, shared, world),
            Action::RemoveWaiter(place) => self.waiters.remove(place, shared),
            Action::Postpone(request) => {
                let id = world.programs[shared.requests.claimant(request)].id;
                let mut holders = self.engine.sessions_with_id(id);
                holders.retain(|key| self.engine.session(*key).is_some_and(|it| !it.has_ended()));
                shared.requests.postpone(request, holders.pop(), world);
                self.end_standbys(None, shared, world);
            }
            Action::Finish(key) => self.finish(key, shared),
            Action::Forget(key) => {
                assert!(
                    self.details(key).exit_wait.is_none(),
                    "a session is forgotten during its exit wait"
                );
                assert!(
                    self.engine.session(key).is_none(),
                    "a session is forgotten before it has finished"
                );
                self.sessions.remove(&key);
            }

            Action::Announce(key, doubt) => self.announce(key, doubt, shared, world),
            Action::AnnounceStuck(key) => {
                self.store_again(key, shared);
                self.log_session(key, "stuck", "", shared, world);
            }
            Action::Store(key) => self.store_again(key, shared),
            Action::EndExitWait { key, has_exited } => {
                self.end_exit_wait(key, has_exited, shared, world)
            }
            Action::LogRemoved(file, _) => self.log_file(&file, "removed", "", shared, world),
            Action::LogKept(file, why, _) => {
                judge::count_kept(world, why);
                self.log_file(&file, "kept", why.into(), shared, world);
            }

            Action::HandOver { uid, path, role, carry_over } => {
                shared.post(uid, Input::FileHandedOver(path, role, carry_over));
            }
            Action::HandOverSocket(key, _) => {
                // The model has no links, so no other path leads to the socket.
                let endpoint = self.engine.session(key).and_then(|it| it.info().endpoint.clone());
                assert_ne!(world.registry.role_of(&endpoint.unwrap()), Some(Role::Socket));
            }
            Action::CheckOthersAtEndpoint(key) => {
                let Some(name) = self.details(key).endpoint else { return };
                for other in shared.endpoints.sessions_at(name..=name) {
                    if other != (uid, key) {
                        shared.post(other.0, Input::EndpointChanged(other.1));
                    }
                }
            }
            Action::ListFilesAgain => shared.watcher.list_files_of(uid),
            Action::ListProcessesAgain => unreachable!("the simulated registry names no processes"),
            Action::SetOverLimit(_, is_over) => {
                log(if is_over { "over-limit" } else { "within-limit" }, "", "", shared, world)
            }
            // A standby has left, and the engine has not heard that yet.
            Action::Reply(id, Reply::Stopping) if !shared.requests.is_open(id) => {}
            Action::Reply(id, reply) => {
                if let Reply::Granted { key, .. } | Reply::Held(key) = reply {
                    self.details(key);
                }
                if let Reply::Granted { key, .. } = reply {
                    world.programs[shared.requests.claimant(id)].slot = self.details(key).claim.1;
                }
                if let Caller::Query(uid, query) = shared.requests.finish(id, reply, world) {
                    shared.post(
                        uid,
                        Input::Answer(query, Answer::RecordsDelivered(reply == Reply::Done)),
                    );
                }
            }
            action => unreachable!("{action:?} has an outcome"),
        }
    }

    /// Every action that names a session comes through here, so a key that is out of date is
    /// caught.
    fn details(&mut self, key: SessionKey) -> &mut Details {
        self.sessions.get_mut(&key).expect("the engine names a key only between Add and Forget")
    }

    fn add(&mut self, key: SessionKey, added: Added, shared: &Shared, world: &mut World) {
        assert!(key > self.last_key, "a key is used twice");
        self.last_key = key;
        let mut details = Details::default();
        match added {
            Added::File | Added::Process => details.programs.extend(self.identified),
            Added::Claim { request, slot } => {
                let program = shared.requests.claimant(request);
                let held =
                    self.sessions.iter().filter(|(key, _)| self.engine.session(**key).is_some());
                let holders: Vec<_> = held.map(|(_, details)| details.programs[0]).collect();
                judge::check_turn(world, program, slot, &holders);
                details.programs.push(program);
                details.claim = (world.programs[program].exclusion, slot);
            }
            Added::Restored { generation, forgets_owner } => {
                let row = shared.store.row(generation);
                details.programs = row.programs.clone();
                details.owner = if forgets_owner { None } else { row.session.owner };
                details.claim = (row.session.exclusion, row.session.slot);
                details.row = Some(row.clone());
            }
        }
        self.sessions.insert(key, details);
    }

    fn end_standbys(&self, holder: Option<SessionKey>, shared: &mut Shared, world: &mut World) {
        for request in shared.requests.end_standbys(self.uid, holder, world) {
            shared.post(self.uid, Input::Cancel(request));
        }
    }

    fn observer<'a>(
        &'a mut self,
        key: SessionKey,
        shared: &'a mut Shared,
        world: &'a mut World,
    ) -> (&'a Engine, SessionObserver<'a>) {
        let observer = SessionObserver {
            key,
            session: self.engine.session(key).expect("the session to be observed exists"),
            details: self.sessions.get_mut(&key).expect("the session has been added"),
            open_files: &mut self.open_files,
            endpoints: &mut shared.endpoints,
            world,
            neighbours: Vec::new(),
            has_read_record: false,
            found_directory: false,
            socket_uid: None,
        };
        (&self.engine, observer)
    }

    fn announce(
        &mut self,
        key: SessionKey,
        doubt: Option<Doubt>,
        shared: &mut Shared,
        world: &mut World,
    ) {
        let state = if doubt.is_some() {
            StoredState::Indeterminate(Duration::ZERO)
        } else {
            StoredState::Alive
        };
        let earlier = self.details(key).row.as_ref();
        assert!(!earlier.is_some_and(Row::has_ended), "a session is announced after its ending");
        let is_news = earlier.is_none_or(|row| row.doubt != doubt);
        self.store(key, state, doubt, shared);
        judge::check_announcement(world, self.sessions[&key].row.as_ref().unwrap());
        match doubt {
            _ if !is_news => {}
            Some(doubt) => self.log_session(key, "indeterminate", doubt.into(), shared, world),
            None => self.log_session(key, "alive", "", shared, world),
        }
    }

    fn end(
        &mut self,
        key: SessionKey,
        ending: Ending,
        wait_for: Option<Process>,
        shared: &mut Shared,
        world: &mut World,
    ) -> Option<Outcome> {
        assert!(
            !self.details(key).row.as_ref().is_some_and(Row::has_ended),
            "a session ends twice"
        );
        let (state, event, reason) = match ending {
            Ending::Dead(death) => (StoredState::Dead, "dead", death.into()),
            Ending::Withdrawn(why) => (StoredState::Withdrawn, "withdrawn", why.into()),
        };
        self.store(key, state, None, shared);
        self.log_session(key, event, reason, shared, world);
        judge::check_ending(world, self.sessions[&key].row.as_ref().unwrap(), ending);
        self.end_standbys(Some(key), shared, world);

        let owner = wait_for?;
        let has_exited = world.kernel.task_of(owner).is_none_or(|task| !world.kernel.runs(task));
        // The exit probe reports the status along with the exit, so there is nothing to wait for.
        if has_exited && shared.sources.exit_probe && matches!(ending, Ending::Dead(_)) {
            return None;
        }
        self.details(key).exit_wait = Some(ExitWait::begin(owner, ending, world.now));
        let sees_exit = shared.sources.exit_probe || shared.sources.pidfd;
        Some(Outcome::WaitingForExit { key, ending, sees_exit })
    }

    fn end_exit_wait(
        &mut self,
        key: SessionKey,
        has_exited: bool,
        shared: &mut Shared,
        world: &mut World,
    ) {
        let wait = self.details(key).exit_wait.take().expect("the exit is being waited for");
        let mut later_sessions = self.sessions.range(key + 1..);
        let has_later_session =
            later_sessions.any(|(_, it)| it.owner.is_some_and(|(owner, _)| owner == wait.owner));
        wait.check_end(world, has_exited, has_later_session);
        if has_exited {
            self.log_session(key, "exited", "", shared, world);
        }
    }

    fn finish(&mut self, key: SessionKey, shared: &mut Shared) {
        let uid = self.uid;
        let details = self.details(key);
        details.watched_process = None;
        details.watched_socket = None;
        if let Some(name) = details.endpoint.take() {
            shared.endpoints.remove(name, (uid, key));
        }
        if let Some(row) = &mut details.row {
            assert!(row.has_ended(), "a session that was announced finishes with no ending");
            row.is_finished = true;
            shared.store.add(row.clone());
        }
    }

    fn store_again(&mut self, key: SessionKey, shared: &mut Shared) {
        if let Some(row) = &self.details(key).row {
            let (state, doubt) = (row.session.state, row.doubt);
            self.store(key, state, doubt, shared);
        }
    }

    fn store(
        &mut self,
        key: SessionKey,
        state: StoredState,
        doubt: Option<Doubt>,
        shared: &mut Shared,
    ) {
        let session = self.engine.session(key).expect("the session to be stored exists");
        let details = self.sessions.get_mut(&key).expect("the session has been added");
        let generation = match &details.row {
            Some(row) => row.session.generation,
            None => shared.store.next_generation(),
        };
        let mut info = session.info().clone();
        // The real store keeps only whether the host is another.
        if info.host == NamedHost::This {
            info.host = NamedHost::Unnamed;
        }
        let session = StoredSession {
            generation,
            kind: session.kind(),
            path: session.path().clone(),
            info,
            state,
            age: std::time::Duration::ZERO,
            owner: details.owner,
            facts: session.stored_facts(),
            exclusion: details.claim.0,
            slot: details.claim.1,
            has_dubious_start_time: false,
        };
        let row = Row {
            uid: self.uid,
            session,
            doubt,
            is_finished: false,
            programs: details.programs.clone(),
        };
        if details.row.as_ref() != Some(&row) {
            shared.store.add(row.clone());
            details.row = Some(row);
        }
    }

    fn log_session(
        &mut self,
        key: SessionKey,
        event: &str,
        reason: &str,
        shared: &mut Shared,
        world: &World,
    ) {
        let row = self.details(key).row.as_ref().expect("the session has been announced");
        log(event, &row.session.info.id, reason, shared, world);
    }

    fn log_file(
        &mut self,
        file: &LoggedFile,
        event: &str,
        reason: &str,
        shared: &mut Shared,
        world: &World,
    ) {
        if let Some(key) = file.session {
            self.details(key);
        }
        log(event, &paths::text(&file.path), reason, shared, world);
    }

    pub fn close_files(&mut self, world: &mut World) {
        self.open_files.close_all(world);
    }

    /// Returns the sessions that watch this process or this socket.
    pub fn sessions_watching(
        &self,
        process: Option<Process>,
        socket: Option<u32>,
    ) -> Vec<SessionKey> {
        let mut keys = Vec::new();
        for (key, details) in &self.sessions {
            let awaited = details.exit_wait.as_ref().map(|wait| wait.owner);
            let watches_process =
                process.is_some() && [details.watched_process, awaited].contains(&process);
            let watches_socket = details.watched_socket.is_some_and(|it| Some(it.socket) == socket);
            if watches_process || watches_socket {
                keys.push(*key);
            }
        }
        keys
    }

    /// Returns the latest claim that was made for this program.
    pub fn claim_of(&self, program: ProgramId) -> Option<SessionKey> {
        let is_claim = |key| self.engine.session(key).is_some_and(|it| it.kind() == Kind::Claim);
        let mut sessions = self.sessions.iter().rev();
        sessions.find(|(key, it)| it.programs == [program] && is_claim(**key)).map(|(key, _)| *key)
    }

    pub fn has_unforgotten_sessions(&self) -> bool {
        self.sessions.keys().any(|key| self.engine.session(*key).is_none())
            || !self.waiters.is_empty()
    }
}

fn log(event: &str, subject: &str, reason: &str, shared: &mut Shared, world: &World) {
    if world.is_traced {
        shared.log.push(format!("{event} {subject} {reason}").trim_end().to_owned());
    }
}
