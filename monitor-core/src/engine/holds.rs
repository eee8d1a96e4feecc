//! All the files that are under hidden names: those of this run, and those that a crash left behind.
//! `hold.rs` decides about each one, and this file carries its decisions to the driver.

use alloc::{
    boxed::Box,
    collections::{BTreeMap, BTreeSet},
    vec::Vec,
};
use core::time::Duration;

use super::{
    companion_index::OtherSessions,
    hold::{HOLD, Hold, Next},
    leftovers::{Cause, Leftover},
    queries::Waiter,
    queue::Job,
    scheduler::Scheduler,
    step::{Caller, Step},
    timer::Timer,
};
use crate::{
    Action, Answer, FileKind, FilePath, HiddenFile, Inspect, Inspection, KeepReason, LoggedFile,
    PutBack, Query, Removal, Role, Rules, SessionKey, path,
};

/// How long to wait after a failure before the next try.
const RETRY: Duration = Duration::from_secs(30);

pub(super) type HoldId = u64;

/// What a hidden file belonged to.
#[derive(Default)]
pub(super) struct Belonging {
    pub session: Option<SessionKey>,
    /// For a companion, this is the record or socket that it went with.
    pub main_file: Option<FilePath>,
    /// The file may be all that keeps a removed socket's directory from going.
    pub blocks_directory: bool,
}

struct Entry {
    hold: Hold,
    belonging: Belonging,
    /// For a record that an earlier run hid, until its first inspection: the socket that it names.
    resumed_record: Option<Option<FilePath>>,
    /// Why it is being put back.
    reason: KeepReason,
    has_failed: bool,
}

pub(super) struct Holds {
    uid: u32,
    entries: BTreeMap<HoldId, Entry>,
    last_id: HoldId,
    /// The numbers are the hashes of the file's hidden path, and of the path that it had.
    by_hidden_path: BTreeSet<(u64, HoldId)>,
    by_original_path: BTreeSet<(u64, HoldId)>,
}

impl Holds {
    pub fn new(uid: u32) -> Self {
        Self {
            uid,
            entries: BTreeMap::new(),
            last_id: 0,
            by_hidden_path: BTreeSet::new(),
            by_original_path: BTreeSet::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether a clean stop must wait for some hold. It does not wait for one that has failed.
    pub fn delays_stop(&self) -> bool {
        self.entries.values().any(|entry| !entry.has_failed)
    }

    pub fn at_hidden_path(&self, path: &[u8]) -> Option<HoldId> {
        let hash = path::hash(path);
        let candidates = self.by_hidden_path.range((hash, 0)..=(hash, HoldId::MAX));
        candidates.map(|(_, id)| *id).rfind(|id| *self.file(*id).path == *path)
    }

    pub fn file(&self, id: HoldId) -> &HiddenFile {
        self.entries[&id].hold.file()
    }

    /// Returns the holds of the files that were at this path, oldest first.
    fn with_original_path(&self, original: &[u8]) -> Vec<HoldId> {
        let hash = path::hash(original);
        let range = self.by_original_path.range((hash, 0)..=(hash, HoldId::MAX));
        range.map(|(_, id)| *id).collect()
    }

    /// Begins the hold of a file that the reaper has just renamed. One that it did not mean to move
    /// is inspected at once, so that it can go back.
    pub fn begin(
        &mut self,
        file: HiddenFile,
        removal: Removal,
        belonging: Belonging,
        scheduler: &mut Scheduler,
    ) {
        if let Some(key) = belonging.session {
            scheduler.retain(key);
        }
        let id = self.insert(Hold::begin(self.uid, file, scheduler.now()), belonging, None);
        if removal == Removal::Done {
            scheduler.set_timer_after(Timer::Hold(id), HOLD);
        } else {
            scheduler.do_first(Step::InspectHold(id));
        }
    }

    /// Takes over a removal that a crash cut short. `endpoint` is the socket that a record names.
    pub fn resume(
        &mut self,
        file: HiddenFile,
        endpoint: Option<FilePath>,
        scheduler: &mut Scheduler,
    ) {
        let resumed_record = if file.kind == FileKind::Record { Some(endpoint) } else { None };
        let hold = Hold::resume(self.uid, file, scheduler.now());
        let id = self.insert(hold, Belonging::default(), resumed_record);
        scheduler.do_first(Step::InspectHold(id));
    }

    fn insert(
        &mut self,
        hold: Hold,
        belonging: Belonging,
        resumed_record: Option<Option<FilePath>>,
    ) -> HoldId {
        self.last_id += 1;
        let id = self.last_id;
        self.by_hidden_path.insert((path::hash(&hold.file().path), id));
        if let Some(original) = hold.file().original_file_path() {
            self.by_original_path.insert((path::hash(&original), id));
        }
        let reason = KeepReason::Successor;
        self.entries
            .insert(id, Entry { hold, belonging, resumed_record, reason, has_failed: false });
        id
    }

    /// Inspects the hidden files that had these paths, because someone wants them again.
    pub fn reconsider(&self, originals: &[FilePath], scheduler: &mut Scheduler) {
        for original in originals {
            for id in self.with_original_path(original) {
                scheduler.set_timer(Timer::Hold(id), scheduler.now());
            }
        }
    }

    /// Undoes the retraction of this session's record.
    pub fn put_back_record(&self, key: SessionKey, record: &[u8], scheduler: &mut Scheduler) {
        for id in self.with_original_path(record) {
            if self.entries[&id].belonging.session == Some(key) {
                scheduler.do_first(Step::PutBack(id, KeepReason::Successor));
            }
        }
    }

    pub fn inspect(&self, id: HoldId, scheduler: &mut Scheduler) {
        let Some(entry) = self.entries.get(&id) else { return };
        let file = entry.hold.file();
        let mut inspect = Inspect::default();
        if file.lock_directory.is_some() {
            inspect.directory = Some(file.path.clone());
            inspect.open_files_in_directory = true;
        } else {
            inspect.file = Some(file.path.clone());
        }
        inspect.main_file = entry.belonging.main_file.clone();
        if file.kind == FileKind::Companion || entry.resumed_record.is_some() {
            inspect.original_name = file.original_file_path();
        }
        scheduler.call(Caller::Hold(id), Action::Inspect(Box::new(inspect)));
    }

    /// `others` says whether other sessions have a companion at the path that the file had.
    pub fn inspected(
        &mut self,
        id: HoldId,
        seen: &Inspection,
        others: OtherSessions,
        rules: &dyn Rules,
        scheduler: &mut Scheduler,
    ) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let original = entry.hold.file().original_file_path();
        let next = entry.hold.judge(seen, others, rules, scheduler.now());
        if let Some(endpoint) = entry.resumed_record.take()
            && matches!(next, Next::InspectAt(_))
        {
            let HiddenFile { version, origin, .. } = *entry.hold.file();
            let path = if seen.original_name_is_taken { None } else { original };
            scheduler.do_first(Step::FoundHiddenRecord { path, version, origin, endpoint });
        }
        self.proceed(id, next, scheduler);
    }

    pub fn take_answer(&mut self, id: HoldId, answer: &Answer, scheduler: &mut Scheduler) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        match answer {
            Answer::LocksOnRecord(report) => entry.hold.take_locks(report.locks),
            Answer::Usage(usage) => entry.hold.take_usage(*usage),
            _ => {}
        }
        scheduler.do_first(Step::InspectHold(id));
    }

    pub fn unlinked(&mut self, id: HoldId, removal: Removal, scheduler: &mut Scheduler) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if removal == Removal::Done
            && entry.belonging.blocks_directory
            && let Some(directory) = path::parent(&entry.hold.file().path)
        {
            let session = entry.belonging.session;
            let cause = Cause { session, owner: None, origin: entry.hold.file().origin };
            // The hold ends only after the leftover has begun, so that the session is not forgotten.
            scheduler.do_first(Step::EndHold(id));
            scheduler.do_first(Leftover::directory(directory, cause));
            return;
        }
        let next = entry.hold.after_unlink(removal);
        self.proceed(id, next, scheduler);
    }

    pub fn put_back(&mut self, id: HoldId, reason: KeepReason, scheduler: &mut Scheduler) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        entry.reason = reason;
        scheduler.call(Caller::Hold(id), Action::PutBack(Box::new(entry.hold.file().clone())));
    }

    pub fn after_put_back(
        &mut self,
        id: HoldId,
        result: PutBack,
        rules: &dyn Rules,
        scheduler: &mut Scheduler,
    ) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let file = entry.hold.file().clone();
        let session = entry.belonging.session;
        match result {
            PutBack::Done => {
                let path = file.original_file_path().unwrap_or_else(|| file.file_path());
                let logged = LoggedFile { session, path: path.clone(), kind: file.kind };
                scheduler.emit(Action::LogKept(logged, entry.reason, None));
                if let Some(role) = role_of(file.kind) {
                    self.reconsider(&rules.companions_of(role, &path), scheduler);
                    // It was a detached file, and is under a hidden name once more.
                    if rules.path_before_hiding(&path).is_some() {
                        scheduler.queue_job(Job::File(path, role));
                    }
                }
            }
            PutBack::NameTaken if entry.hold.lose_name() => {
                scheduler.do_first(Step::InspectHold(id));
                return;
            }
            PutBack::NameTaken => {
                let logged = LoggedFile { session, path: file.file_path(), kind: file.kind };
                scheduler.emit(Action::LogKept(logged, KeepReason::Detached, None));
                // No glob matches a hidden name, so it is queued here, to be watched until it is dead.
                if let Some(role) = role_of(file.kind) {
                    scheduler.queue_job(Job::File(file.file_path(), role));
                }
            }
            PutBack::Vanished => {}
            PutBack::Failed(error) => {
                self.proceed(id, Next::Retry(KeepReason::RemoveFailed(error)), scheduler);
                return;
            }
        }
        self.end(id, scheduler);
    }

    fn proceed(&mut self, id: HoldId, next: Next, scheduler: &mut Scheduler) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        match next {
            Next::InspectAt(due) => {
                entry.hold.forget_evidence();
                scheduler.set_timer(Timer::Hold(id), due);
            }
            Next::Retry(why) => {
                entry.hold.forget_evidence();
                if !entry.has_failed {
                    entry.has_failed = true;
                    let HiddenFile { path, kind, .. } = entry.hold.file().clone();
                    let file = LoggedFile { session: entry.belonging.session, path, kind };
                    scheduler.emit(Action::LogKept(file, why, None));
                }
                scheduler.set_timer_after(Timer::Hold(id), RETRY);
            }
            Next::ReadLocks => {
                let query = Query::LocksOnHiddenFile(entry.hold.file().file_path());
                scheduler.ask(Waiter::Hold(id), query);
            }
            Next::SearchForUsers(paths) => scheduler.ask(Waiter::Hold(id), Query::Usage(paths)),
            Next::Unlink(proof) => {
                scheduler.call(Caller::Hold(id), Action::Remove(Box::new(proof)))
            }
            Next::PutBack(why) => self.put_back(id, why, scheduler),
            Next::Finish => self.end(id, scheduler),
        }
    }

    pub fn end(&mut self, id: HoldId, scheduler: &mut Scheduler) {
        let Some(entry) = self.entries.remove(&id) else { return };
        let file = entry.hold.file();
        self.by_hidden_path.remove(&(path::hash(&file.path), id));
        if let Some(original) = file.original_file_path() {
            self.by_original_path.remove(&(path::hash(&original), id));
        }
        scheduler.clear_timer(Timer::Hold(id));
        scheduler.emit(Action::ForgetHiddenFile(Box::new(file.clone())));
        if let Some(key) = entry.belonging.session {
            scheduler.release(key);
        }
    }
}

fn role_of(kind: FileKind) -> Option<Role> {
    match kind {
        FileKind::Record => Some(Role::Record),
        FileKind::Socket => Some(Role::Socket),
        FileKind::Companion | FileKind::Directory => None,
    }
}
