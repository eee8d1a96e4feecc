//! Whether a session's record is also used as a lock, with `flock` or `fcntl`.
//!
//! Such a file must outlive its owner. Another process may have it open, ready to lock it. If we
//! removed it, that process would lock the removed file while a third made and locked a new one, and
//! both would run. A lock shows in /proc/locks only while it is held, so this type remembers it.

use alloc::boxed::Box;

use crate::{LockReport, Locks};

#[derive(Clone, Debug)]
pub struct RecordLock {
    state: State,
    /// What /proc/locks has just said. It is soon out of date, so only the next check may use it.
    fresh_report: Option<Box<LockReport>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// /proc/locks has not been read for this record.
    Unchecked,
    /// /proc/locks need not be read yet, because the last check found that nobody had ever locked the file.
    /// `is_new` says that the file had only just been written, so its lock may be about to follow.
    NeverLocked { is_new: bool },
    /// The file with this inode was locked. The next check tells whether that file is the record.
    Reported(u64),
    /// The reading failed, could not show every lock, or came after the owner's death.
    Unsure,
    /// The record had no lock at a time when the session had not ended.
    NeverSeen,
    /// The record was locked at some time during the session, and now has this inode.
    Seen(u64),
}

impl RecordLock {
    /// `locked_inode` is set if the last session at the same path saw its record locked. Programs that
    /// lock their pidfile rewrite it in place, so the next session's record is often the same file.
    pub fn carried_over(locked_inode: Option<u64>) -> Self {
        Self { state: locked_inode.map_or(State::Unchecked, State::Reported), fresh_report: None }
    }

    /// `locked_inode` is what an earlier run of the monitor has stored for this very session.
    pub fn restore(locked_inode: Option<u64>) -> Self {
        Self { state: locked_inode.map_or(State::Unchecked, State::Seen), fresh_report: None }
    }

    pub fn locked_inode(&self) -> Option<u64> {
        match self.state {
            State::Seen(inode) | State::Reported(inode) => Some(inode),
            State::Unchecked | State::NeverLocked { .. } | State::Unsure | State::NeverSeen => None,
        }
    }

    pub fn is_unchecked(&self) -> bool {
        self.state == State::Unchecked
    }

    pub fn was_seen_locked(&self) -> bool {
        matches!(self.state, State::Seen(_))
    }

    /// Whether the record was found unlocked while the session lasted, and never found locked.
    pub fn was_seen_only_unlocked(&self) -> bool {
        matches!(self.state, State::NeverLocked { .. } | State::NeverSeen)
    }

    pub fn is_proc_locks_unread(&self) -> bool {
        matches!(self.state, State::Unchecked | State::NeverLocked { .. })
    }

    pub fn may_be_about_to_be_locked(&self) -> bool {
        self.state == State::NeverLocked { is_new: true }
    }

    /// Takes a check's finding that nobody has ever locked the file, or that someone may have.
    pub fn take_check(&mut self, is_never_locked: bool, is_new: bool) {
        self.state = match self.state {
            State::Unchecked | State::NeverLocked { .. } if !is_never_locked => State::Unchecked,
            State::Unchecked | State::NeverLocked { is_new: true } => State::NeverLocked { is_new },
            other => other,
        };
    }

    /// Takes what /proc/locks has just said. `check_follows` says that the session is about to be
    /// checked, so that the report will still be fresh then.
    pub fn take_report(&mut self, report: LockReport, check_follows: bool, session_ended: bool) {
        self.fresh_report = if check_follows { Some(Box::new(report)) } else { None };
        self.state = match (self.state, report.locks) {
            (
                State::Unchecked | State::NeverLocked { .. } | State::Unsure | State::NeverSeen,
                Locks::Held,
            ) => State::Reported(report.inode),
            // A dead owner's lock has been released, so finding none then says nothing.
            (State::Unchecked, Locks::Free) if !session_ended => State::NeverSeen,
            (State::Unchecked, _) => State::Unsure,
            (state, _) => state,
        };
    }

    /// Returns the fresh report if it is about the file with this `inode`, and forgets it either way.
    pub fn use_fresh_report(&mut self, inode: Option<u64>) -> Option<Locks> {
        let report = self.fresh_report.take()?;
        // If the record was replaced meanwhile, the report is about some other file.
        if Some(report.inode) == inode { Some(report.locks) } else { None }
    }

    /// Notes the inode that a check has found at the record's path. Returns whether that changed
    /// anything, in which case the session must be stored again.
    pub fn note_inode(&mut self, inode: u64) -> bool {
        let before = self.state;
        self.state = match before {
            State::Reported(locked) if locked == inode => State::Seen(inode),
            State::Reported(_) => State::Unchecked,
            // The same program has replaced its record, and is likely to lock the new one too.
            State::Seen(_) => State::Seen(inode),
            State::Unchecked | State::NeverLocked { .. } | State::Unsure | State::NeverSeen => {
                before
            }
        };
        self.state != before
    }
}
