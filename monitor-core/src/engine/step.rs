//! The small steps that a job is made of. They are how the engine's parts pass work to each other.

use alloc::{boxed::Box, vec, vec::Vec};

use super::{
    holds::HoldId,
    leftovers::{Leftover, LeftoverId},
};
use crate::{
    FileKind, FilePath, FileVersion, KeepReason, Origin, Place, Reply, RequestId, Role, SessionKey,
    StoredSession,
    session::{Attempt, SessionAction, SessionInput},
};

pub(super) enum Step {
    /// Have the driver observe this session.
    Check(SessionKey),
    /// Give a session an input.
    Tell(SessionKey, SessionInput, WhenToCheck),
    /// Carry out one of the actions that a session has returned.
    Act(SessionKey, SessionAction),
    /// A session's actions are done, so bring the indexes up to date with its new state.
    Reindex(SessionKey),
    /// Tell the driver that a session has finished.
    ReportFinished(SessionKey),
    /// Take a finished session out of the table.
    RemoveFromTable(SessionKey),

    /// Read this file now, ahead of the queue, to find out whether it is a session.
    Identify(FilePath, Role),
    /// Take up the next of these stored sessions, and then come back for the rest. After the last one,
    /// every session is given the present configuration.
    Restore(vec::IntoIter<StoredSession>),
    /// Give the next of these sessions the present configuration, and then come back for the rest.
    Configure(vec::IntoIter<SessionKey>),
    /// Withdraw the next of these sessions, and then come back for the rest.
    Withdraw(vec::IntoIter<SessionKey>),
    /// Look for what a crash may have left under hidden names beside these files.
    FindHiddenFiles(Vec<FilePath>, FileKind),
    /// A listing has found a file under a hidden name.
    HiddenFileListed(FilePath),
    /// An earlier run of the monitor hid this version of a record. `path` is where it was, unless
    /// another file is there now. `origin` says whether an operator ordered the removal, and
    /// `endpoint` is the socket that the record names.
    FoundHiddenRecord {
        path: Option<FilePath>,
        version: FileVersion,
        origin: Origin,
        endpoint: Option<FilePath>,
    },

    InspectHold(HoldId),
    PutBack(HoldId, KeepReason),
    EndHold(HoldId),
    AddLeftover(Box<Leftover>),
    InspectLeftover(LeftoverId),
    /// Undo one `Scheduler::retain`, so that the session can be forgotten.
    Release(SessionKey),
    /// Check again whoever else has this companion.
    CheckUsersOf(FilePath),
    /// Look at the owner of this ended session.
    CheckExit(SessionKey),
    /// Take this request one stage further.
    Request(RequestId),
    Reply(RequestId, Reply),
    /// Tell the driver that this waiter has left the queue for a claim.
    RemoveWaiter(Place),
}

/// When to check a session again, if its input leads it to ask for that.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WhenToCheck {
    InThisJob,
    /// The check goes ahead of all queued jobs.
    Urgently,
    InTurn,
    /// The caller schedules a check itself.
    Never,
}

/// The part of the engine that is waiting for the outcome of an action.
#[derive(Clone, Copy)]
pub(super) enum Caller {
    Session(SessionKey, Attempt),
    Hold(HoldId),
    Leftover(LeftoverId),
}
