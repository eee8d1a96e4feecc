//! `Discovery` turns news of files into sessions.
//!
//! It queues each new file, has the driver identify it, and then makes it a session, notes it as
//! unreadable, or skips it because its user is at a limit.

use alloc::{collections::BTreeMap, vec::Vec};
use core::time::Duration;

use super::{
    queries::{SharedQuery, Waiter},
    queue::Job,
    scheduler::Scheduler,
    skipped::{Quota, SkippedFiles},
    table::SessionTable,
    timer::Timer,
    unreadable::UnreadableFiles,
};
use crate::{
    Action, CarryOver, Config, FilePath, Identity, Kind, NewFile, Notice, Role, SessionInfo,
    SessionKey, Unreadable,
};

/// A new socket's record usually follows within this time, which spares treating it as a stray.
const RECORD_DELAY: Duration = Duration::from_millis(50);

/// How long stray sockets wait before they ask again whether every record has been read.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// What `Discovery` needs of the engine's other parts.
pub(super) struct Context<'a> {
    pub config: &'a Config,
    pub table: &'a SessionTable,
    pub scheduler: &'a mut Scheduler,
}

/// A file that is to become a session.
pub(super) struct NewSession {
    pub kind: Kind,
    pub info: SessionInfo,
    pub carry_over: CarryOver,
    pub socket_inode: Option<u64>,
}

#[derive(Default)]
pub(super) struct Discovery {
    /// What a session knew of its file, for the next session at the same path.
    carry_overs: BTreeMap<FilePath, CarryOver>,
    unreadable: UnreadableFiles,
    skipped: SkippedFiles,
    /// These stray sockets are dead, and stay because an unread record may name them. A record whose
    /// socket went first could never be proven dead.
    waiting_strays: Vec<SessionKey>,
}

impl Discovery {
    /// Handles news of a file at whose path there is no session.
    pub fn notice(&mut self, path: FilePath, role: Role, notice: Notice, cx: Context) {
        if self.unreadable.get(&path).is_some() {
            cx.scheduler.queue_job(Job::File(path, role));
        } else if notice == Notice::Removed {
            self.skipped.forget(&path);
            // The name may have been taken again, so only identifying it can drop its carry-over.
            if self.carry_overs.contains_key(&path) {
                cx.scheduler.queue_job(Job::File(path, role));
            }
        } else if cx.scheduler.backlog() >= cx.config.queue_limit() + cx.table.len() {
            self.skipped.note_lost_news(cx.scheduler);
        } else if notice == Notice::Changed && cx.config.kind_for(role) == Kind::Stray {
            let timer = Timer::File(path, role);
            if !cx.scheduler.deadlines().is_set(&timer) {
                cx.scheduler.set_timer_after(timer, RECORD_DELAY);
            }
        } else {
            cx.scheduler.queue_job(Job::File(path, role));
        }
    }

    pub fn note_lost_news(&mut self, scheduler: &mut Scheduler) {
        self.skipped.note_lost_news(scheduler);
    }

    pub fn keep_carry_over(
        &mut self,
        path: &FilePath,
        carry_over: CarryOver,
        table: &SessionTable,
    ) {
        if carry_over != CarryOver::default() && table.at_path(path).is_none() {
            self.carry_overs.insert(path.clone(), carry_over);
        }
    }

    /// Asks the driver what the file is, unless a reload has taken it out of the registry.
    pub fn identify(
        &mut self,
        path: FilePath,
        role: Role,
        wants_endpoint_inode: bool,
        cx: Context,
    ) {
        match kind_of(&path, role, cx.config) {
            Some(kind) => {
                let is_stray = kind == Kind::Stray;
                cx.scheduler.emit(Action::Identify(NewFile {
                    path,
                    role,
                    is_stray,
                    wants_endpoint_inode,
                }));
            }
            None => {
                self.carry_overs.remove(&path);
                self.unreadable.remove(&path);
            }
        }
    }

    /// Handles the driver's answer to `identify`.
    pub fn identified(
        &mut self,
        path: &FilePath,
        role: Role,
        identity: Identity,
        cx: Context,
    ) -> Option<NewSession> {
        let carry_over = self.carry_overs.remove(path).unwrap_or_default();
        let kind = kind_of(path, role, cx.config)?;
        if let Identity::Unreadable(problem) = identity {
            let table = cx.table;
            self.note_unreadable(path, role, problem, None, cx);
            self.keep_carry_over(path, carry_over, table);
            return None;
        }
        self.unreadable.remove(path);
        match identity {
            Identity::Session { info, socket_inode } => {
                let quota = if kind.can_be_shown() { Quota::Shown } else { Quota::NotShown };
                if self.room(quota, cx.config, cx.table) > 0 {
                    return Some(NewSession { kind, info, carry_over, socket_inode });
                }
                self.skipped.skip(path, role, quota, cx.config, cx.scheduler);
                self.keep_carry_over(path, carry_over, cx.table);
            }
            Identity::OtherUser(uid) => {
                cx.scheduler.emit(Action::HandOver { uid, path: path.clone(), role, carry_over });
            }
            Identity::NoSession | Identity::GuardedSocket | Identity::Unreadable(_) => {}
        }
        None
    }

    pub fn note_unreadable(
        &mut self,
        path: &FilePath,
        role: Role,
        problem: Unreadable,
        session: Option<SessionKey>,
        cx: Context,
    ) {
        let is_known = self.unreadable.get(path).is_some();
        if is_known || self.room(Quota::Unreadable, cx.config, cx.table) > 0 {
            self.unreadable.note(path, role, problem, session, cx.config, cx.scheduler);
        } else {
            self.skipped.skip(path, role, Quota::Unreadable, cx.config, cx.scheduler);
        }
    }

    pub fn note_readable(&mut self, path: &[u8]) {
        self.unreadable.remove(path);
    }

    pub fn unreadable(&self) -> &UnreadableFiles {
        &self.unreadable
    }

    /// Returns the next few unreadable files that are worth another try.
    pub fn next_to_retry(&mut self, count: usize) -> Vec<(FilePath, Role)> {
        self.unreadable.next_to_retry(count)
    }

    /// A new configuration may make any file readable, or lift a limit.
    pub fn reconfigure(&mut self, cx: Context) {
        self.skipped.clear(cx.scheduler);
        for (path, _) in self.unreadable.under(b"/") {
            match cx.config.rules.role_of(&path) {
                Some(role) => cx.scheduler.queue_job(Job::File(path, role)),
                None => self.unreadable.remove(&path),
            }
        }
    }

    /// Returns how many more files this quota allows.
    fn room(&self, quota: Quota, config: &Config, table: &SessionTable) -> usize {
        let used = match quota {
            Quota::Shown => table.shown_count(),
            Quota::NotShown => table.len() - table.shown_count(),
            Quota::Unreadable => self.unreadable.len(),
        };
        config.session_limit.saturating_sub(used)
    }

    /// Queues as many skipped files as there is room for now.
    pub fn use_free_room(&mut self, cx: Context) {
        // The files that are queued already will take some of the room.
        if self.skipped.is_empty() || cx.scheduler.queue().file_count() > 0 {
            return;
        }
        for quota in [Quota::Shown, Quota::NotShown, Quota::Unreadable] {
            if self.skipped.has_files(quota) {
                let room = self.room(quota, cx.config, cx.table);
                for (path, role) in self.skipped.take(quota, room) {
                    cx.scheduler.queue_job(Job::File(path, role));
                }
            }
        }
    }

    /// This runs each second while files are unread or stray sockets are waiting.
    pub fn retry_skipped(&mut self, cx: Context) {
        if cx.scheduler.backlog() <= cx.config.queue_limit() / 2 {
            self.skipped.catch_up(cx.scheduler);
        } else {
            self.skipped.report(cx.scheduler);
        }
        self.waiting_strays.retain(|key| cx.table.get(*key).is_some());
        if !self.skipped.may_have_records() {
            for key in core::mem::take(&mut self.waiting_strays) {
                cx.scheduler.ask_shared(Waiter::Session(key), SharedQuery::RecordsDelivered);
            }
        }
    }

    /// Whether a limit may have kept some record from being read.
    pub fn may_have_skipped_records(&self) -> bool {
        self.skipped.may_have_records()
    }

    /// Whether files that were skipped are being listed again, and have not all been reported yet.
    pub fn awaits_listing(&self) -> bool {
        self.skipped.awaits_listing()
    }

    pub fn finish_listing(&mut self, is_complete: bool, scheduler: &mut Scheduler) {
        self.skipped.finish_listing(is_complete, scheduler);
    }

    /// Has a dead stray socket ask again later whether every record has been read.
    pub fn postpone_stray(&mut self, key: SessionKey, scheduler: &mut Scheduler) {
        self.waiting_strays.push(key);
        if !scheduler.deadlines().is_set(&Timer::SkippedFiles) {
            scheduler.set_timer_after(Timer::SkippedFiles, RETRY_DELAY);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.unreadable.len() == 0 && self.skipped.is_empty()
    }
}

/// Returns the kind of session that a file would make, or `None` if no glob matches it any more.
fn kind_of(path: &[u8], role: Role, config: &Config) -> Option<Kind> {
    if config.rules.path_before_hiding(path).is_some() {
        return Some(if role == Role::Record { Kind::Detached } else { Kind::Stray });
    }
    if config.rules.role_of(path) != Some(role) {
        return None;
    }
    Some(config.kind_for(role))
}
