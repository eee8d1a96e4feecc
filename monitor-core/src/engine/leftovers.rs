//! The files that are left over once a dead session's record or socket has gone: its companion files,
//! and the directory that its socket was in.
//!
//! The session's death says nothing about who else uses these, so each needs evidence of its own.

use alloc::{boxed::Box, collections::BTreeMap, vec, vec::Vec};

use super::{
    companion_index::OtherSessions,
    holds::Belonging,
    queries::{SharedQuery, Waiter},
    scheduler::Scheduler,
    step::{Caller, Step},
    timer::Timer,
};
use crate::{
    Action, Answer, Directory, DirectoryState, FileKind, FilePath, FileState, FileVersion, Inspect,
    Inspection, KeepReason, Liveness, LoggedFile, Moment, Origin, Policy, Process, Proof, Query,
    Removal, Role, Rules, SessionKey, Usage, time::Backoff,
};

pub(super) type LeftoverId = u64;

/// The session that has left files over.
#[derive(Clone, Copy)]
pub(super) struct Cause {
    /// This is `None` for a session of an earlier run of the monitor.
    pub session: Option<SessionKey>,
    /// While this process is in the middle of its exit, it may be the one that uses the file.
    pub owner: Option<Process>,
    pub origin: Origin,
}

pub(super) struct Leftover {
    path: FilePath,
    cause: Cause,
    /// This is `None` for a directory.
    companion: Option<Companion>,
    /// The version that was seen first. Any later one is a successor's.
    version: Option<FileVersion>,
    /// What a search of /proc has just found. It serves only the next inspection, even if that decides
    /// to wait, because a process may open the file during the wait.
    usage: Option<Usage>,
    /// Every record that existed when the leftover began has been read since.
    has_read_records: bool,
    /// The other sessions that have the same companion have been checked since the leftover began.
    has_checked_others: bool,
    is_owner_exiting: bool,
    since: Moment,
}

struct Companion {
    /// The record or socket that it goes with.
    main_file: FilePath,
    role: Role,
    may_be_link: bool,
    /// It may be all that keeps the socket's directory from being removed.
    blocks_directory: bool,
}

/// What to do about a leftover after new evidence.
enum Next {
    Remove(Proof),
    SearchForUsers,
    CheckOtherSessions,
    WaitForRecords,
    WaitForOwnersExit,
    Keep(KeepReason),
    Finish,
}

impl Leftover {
    /// Returns a leftover for each companion of this record or socket.
    pub fn companions(
        main_file: &FilePath,
        role: Role,
        cause: Cause,
        policy: &Policy,
        rules: &dyn Rules,
    ) -> Vec<Step> {
        let mut steps = Vec::new();
        for path in rules.companions_of(role, main_file) {
            steps.push(Self::companion(path, main_file, role, cause, policy).into_step());
        }
        steps
    }

    pub fn companion(
        path: FilePath,
        main_file: &FilePath,
        role: Role,
        cause: Cause,
        policy: &Policy,
    ) -> Self {
        let companion = Companion {
            main_file: main_file.clone(),
            role,
            may_be_link: role == Role::Socket || policy.record_may_be_link,
            blocks_directory: role == Role::Socket && policy.remove_empty_dir,
        };
        Self::new(path, cause, Some(companion))
    }

    /// Lets only this version of the file go.
    pub fn at_version(self, version: FileVersion) -> Self {
        Self { version: Some(version), ..self }
    }

    pub fn into_step(self) -> Step {
        Step::AddLeftover(Box::new(self))
    }

    /// Returns a leftover for a directory that may have become empty.
    pub fn directory(path: &[u8], cause: Cause) -> Step {
        Self::new(path.into(), cause, None).into_step()
    }

    fn new(path: FilePath, cause: Cause, companion: Option<Companion>) -> Self {
        Self {
            path,
            cause,
            companion,
            version: None,
            usage: None,
            has_read_records: false,
            has_checked_others: false,
            is_owner_exiting: false,
            since: Moment::ZERO,
        }
    }

    fn what_to_inspect(&self, rules: &dyn Rules) -> Inspect {
        let mut inspect = Inspect { owner: self.cause.owner, ..Inspect::default() };
        let Some(companion) = &self.companion else {
            inspect.directory = Some(self.path.clone());
            return inspect;
        };
        inspect.file = Some(self.path.clone());
        inspect.parse_file = rules.role_of(&self.path) == Some(Role::Record);
        // A socket's companions go just before it, so at the first try the dead socket is still there.
        if companion.role == Role::Record || self.version.is_some() {
            inspect.main_file = Some(companion.main_file.clone());
        }
        inspect
    }

    fn judge_companion(&mut self, uid: u32, seen: &Inspection, others: OtherSessions) -> Next {
        let usage = self.usage.take();
        let may_be_link = self.companion.as_ref().is_some_and(|companion| companion.may_be_link);
        let version = match seen.file {
            FileState::Plain { version, is_link } if may_be_link || !is_link => version,
            FileState::Failed(error) => return Next::Keep(KeepReason::RemoveFailed(error)),
            _ => return Next::Finish,
        };
        if *self.version.get_or_insert(version) != version || seen.main_file_may_exist {
            return Next::Keep(KeepReason::Successor);
        }
        if seen.may_be_record || (others == OtherSessions::Some && self.has_checked_others) {
            return Next::Keep(KeepReason::InUse);
        }
        // The other session may be over too, in a way that will remove none of its companions.
        if others == OtherSessions::Some {
            self.has_checked_others = true;
            return Next::CheckOtherSessions;
        }
        if matches!(others, OtherSessions::Unknown | OtherSessions::BeingListed)
            || (others != OtherSessions::None && !self.has_read_records)
        {
            return Next::WaitForRecords;
        }
        match Proof::for_companion(uid, &self.path, version, usage, self.cause.origin) {
            Ok(proof) => Next::Remove(proof),
            Err(why) => Next::Keep(why),
        }
    }

    fn judge_directory(&mut self, uid: u32, seen: &Inspection) -> Next {
        let usage = self.usage.take();
        let DirectoryState::Listed(listing) = &seen.directory else { return Next::Finish };
        let version = listing.version;
        if !listing.files.is_empty() || *self.version.get_or_insert(version) != version {
            return Next::Finish;
        }
        if self.is_owner_exiting {
            return Next::WaitForOwnersExit;
        }
        let Some(usage) = usage else { return Next::SearchForUsers };
        let directory = Directory { path: self.path.clone(), version };
        match Proof::for_empty_directory(uid, directory, usage, self.cause.origin) {
            Ok(proof) => Next::Remove(proof),
            Err(why) => Next::Keep(why),
        }
    }

    fn after_removal(&self, removal: Removal) -> Next {
        match removal {
            Removal::InUse | Removal::UseUnknown if self.is_owner_exiting => {
                Next::WaitForOwnersExit
            }
            Removal::InUse | Removal::Shared => Next::Keep(KeepReason::InUse),
            Removal::UseUnknown => Next::SearchForUsers,
            Removal::Failed(error) if self.companion.is_some() => {
                Next::Keep(KeepReason::RemoveFailed(error))
            }
            _ => Next::Finish,
        }
    }

    fn logged_file(&self) -> LoggedFile {
        let kind = if self.companion.is_some() { FileKind::Companion } else { FileKind::Directory };
        LoggedFile { session: self.cause.session, path: self.path.clone(), kind }
    }
}

pub(super) struct Leftovers {
    uid: u32,
    entries: BTreeMap<LeftoverId, Leftover>,
    last_id: LeftoverId,
    /// The monitor is stopping, so nothing may wait for an exit that could take long.
    is_stopping: bool,
}

impl Leftovers {
    pub fn new(uid: u32) -> Self {
        Self { uid, entries: BTreeMap::new(), last_id: 0, is_stopping: false }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    pub fn path(&self, id: LeftoverId) -> &FilePath {
        &self.entries[&id].path
    }

    pub fn add(&mut self, mut leftover: Leftover, scheduler: &mut Scheduler) {
        if let Some(key) = leftover.cause.session {
            scheduler.retain(key);
        }
        leftover.since = scheduler.now();
        self.last_id += 1;
        self.entries.insert(self.last_id, leftover);
        scheduler.do_first(Step::InspectLeftover(self.last_id));
    }

    pub fn inspect(&self, id: LeftoverId, rules: &dyn Rules, scheduler: &mut Scheduler) {
        if let Some(leftover) = self.entries.get(&id) {
            let inspect = leftover.what_to_inspect(rules);
            scheduler.call(Caller::Leftover(id), Action::Inspect(Box::new(inspect)));
        }
    }

    /// `others` says whether other sessions have the same file. `ban` is why the present configuration
    /// allows no removal, if that is so.
    pub fn inspected(
        &mut self,
        id: LeftoverId,
        seen: &Inspection,
        others: OtherSessions,
        ban: Option<KeepReason>,
        scheduler: &mut Scheduler,
    ) {
        let Some(leftover) = self.entries.get_mut(&id) else { return };
        leftover.is_owner_exiting = seen.owner.is_some_and(Liveness::is_in_mid_exit);
        let mut next = if leftover.companion.is_some() {
            leftover.judge_companion(self.uid, seen, others)
        } else {
            leftover.judge_directory(self.uid, seen)
        };
        // A reload may have come while the leftover was waiting.
        if let (Next::Remove(_), Some(ban)) = (&next, ban) {
            next = Next::Keep(ban);
        }
        self.proceed(id, next, scheduler);
    }

    pub fn take_answer(&mut self, id: LeftoverId, answer: &Answer, scheduler: &mut Scheduler) {
        let Some(leftover) = self.entries.get_mut(&id) else { return };
        match answer {
            Answer::Usage(usage) => leftover.usage = Some(*usage),
            Answer::RecordsDelivered(true) => leftover.has_read_records = true,
            _ => {
                self.retry_later(id, Backoff::RECORDS, KeepReason::Unverifiable, scheduler);
                return;
            }
        }
        scheduler.do_first(Step::InspectLeftover(id));
    }

    /// Inspects the leftover again soon. If it has waited too long already, it stays for this reason.
    fn retry_later(
        &mut self,
        id: LeftoverId,
        backoff: Backoff,
        why: KeepReason,
        scheduler: &mut Scheduler,
    ) {
        match backoff.delay(scheduler.now().since(self.entries[&id].since)) {
            Some(delay) if !self.is_stopping => {
                scheduler.set_timer_after(Timer::Leftover(id), delay)
            }
            _ => self.proceed(id, Next::Keep(why), scheduler),
        }
    }

    /// Returns what a hold needs to know about this leftover's file.
    pub fn belonging(&self, id: LeftoverId) -> Belonging {
        let leftover = &self.entries[&id];
        let companion = leftover.companion.as_ref();
        Belonging {
            session: leftover.cause.session,
            main_file: companion.map(|companion| companion.main_file.clone()),
            blocks_directory: companion.is_some_and(|companion| companion.blocks_directory),
        }
    }

    pub fn removed(&mut self, id: LeftoverId, removal: Removal, scheduler: &mut Scheduler) {
        let leftover = &self.entries[&id];
        if removal == Removal::Done {
            scheduler.emit(Action::LogRemoved(leftover.logged_file(), leftover.cause.origin));
        }
        self.proceed(id, leftover.after_removal(removal), scheduler);
    }

    fn proceed(&mut self, id: LeftoverId, next: Next, scheduler: &mut Scheduler) {
        let leftover = &self.entries[&id];
        match next {
            Next::Remove(proof) => {
                scheduler.call(Caller::Leftover(id), Action::Remove(Box::new(proof)));
            }
            Next::SearchForUsers => {
                scheduler.ask(Waiter::Leftover(id), Query::Usage(vec![leftover.path.clone()]));
            }
            Next::CheckOtherSessions => {
                scheduler.do_first(Step::CheckUsersOf(leftover.path.clone()));
                // The answer is queued behind those checks.
                self.proceed(id, Next::WaitForRecords, scheduler);
            }
            Next::WaitForRecords => {
                scheduler.ask_shared(Waiter::Leftover(id), SharedQuery::RecordsDelivered);
            }
            Next::WaitForOwnersExit => {
                self.retry_later(id, Backoff::TEARDOWN, KeepReason::InUse, scheduler);
            }
            Next::Keep(why) => {
                scheduler.emit(Action::LogKept(leftover.logged_file(), why, None));
                self.proceed(id, Next::Finish, scheduler);
            }
            Next::Finish => {
                if let Some(key) = leftover.cause.session {
                    scheduler.release(key);
                }
                self.entries.remove(&id);
            }
        }
    }
}
