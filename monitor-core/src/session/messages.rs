//! What the engine tells one session, and what the session asks of the engine in return.

use alloc::{boxed::Box, sync::Arc, vec::Vec};

use crate::{
    CarryOver, Doubt, Ending, FilePath, FileVersion, Hint, Holder, InheritedSocket, KeepReason,
    LockReport, Moment, Observation, Origin, Policy, Process, Proof, ReapRefusal, Removal, Role,
    SearchRequest, SearchResult, SessionFile, Usage, Withdrawal,
};

#[derive(Debug)]
pub(crate) enum SessionInput {
    /// The session's files and owner have just been observed. Only this and `Reap` can lead to a removal.
    Observed(Box<Observation>),
    /// Like `Observed`, with an operator's order to remove the session.
    Reap(Box<Observation>),
    /// This is the result of a `Confirm`.
    Confirmed(bool),
    Hint(Hint),
    /// Its deadline has come, or someone has asked about it. Whatever was in doubt is found out again.
    Recheck,
    SearchFinished(Box<SearchResult>),
    /// /proc/locks has just been read, whether the session asked for that or not.
    Locks(LockReport),
    /// This answers `SearchForUsers`.
    Usage(Usage),
    /// This answers `AwaitRecords`.
    RecordsRead,
    /// This answers `AwaitStored`. It also comes if the disk has failed, since removals must go on.
    Stored,
    /// This is the result of a `Remove`. It comes after the other actions of the same step.
    Removed(Attempt, Removal),
    /// An earlier run of the monitor left this version of the session's record under a hidden name.
    FoundRetracted(FileVersion, Origin),
    /// The configuration was read. This is each session's first input.
    Configure(Arc<Policy>),
    /// A claim's holder names another endpoint.
    Redirect(FilePath),
    /// A claim is to last while any process has this socket, as well as while its owner runs.
    Inherit(InheritedSocket),
    /// A session that was found by name belongs to this process, and not to the one that was found first.
    PassTo(Process),
    /// A claim is released, or the configuration no longer covers the session.
    Withdraw(Withdrawal),
}

/// The engine carries these out in order.
#[derive(Debug, PartialEq)]
pub(crate) enum SessionAction {
    /// Observe the session again now.
    Observe,
    /// Find out whether the owner runs and still has its socket. `Observe` may be done instead.
    Confirm,
    /// Send `Recheck` at this time. It replaces any earlier deadline.
    WakeAt(Moment),
    /// Send `Configure` again, because the policy and the companions depend on the session's endpoint.
    Reconfigure,
    Search(Box<SearchRequest>),
    ReadLocks,
    /// Find out whether any process is using any of these files.
    SearchForUsers(Vec<FilePath>),
    /// Say when every record that exists now has been read.
    AwaitRecords,
    /// Say when the session's ending has been written to the state directory.
    AwaitStored,
    /// The session has a new owner, or no longer a known one.
    Adopt(Option<Process>),
    /// Watch these in place of what was watched. `Observe` or `Confirm` follows, for a death just before
    /// the watch.
    Watch(Option<Process>, Option<Holder>),
    /// Send a hint when this exiting process has closed its descriptors.
    WatchExitCompletion(Process),

    /// Store the session as alive, or as indeterminate for this reason, and log that if it is news.
    Announce(Option<Doubt>),
    /// Log that the session has been indeterminate for too long.
    Stuck,
    /// Store and log the ending. This comes once.
    End(Ending),
    /// Store the session again as it stands, if it has been announced.
    Store,
    LogRemoved(SessionFile, Origin),
    LogKept(SessionFile, KeepReason),

    Remove(Box<Proof>, Attempt),
    /// The record has gone, or the socket is about to, so its companions may go if nobody uses them.
    RemoveCompanions {
        role: Role,
        origin: Origin,
        ended_at: Moment,
    },
    /// The socket has gone, so its directory may go if it is empty and nobody uses it.
    RemoveDirectory(Origin),
    /// Undo the retraction of the record.
    PutBack,
    /// Tell the operator why the reap did nothing.
    Refuse(ReapRefusal),

    /// The file at the session's path is no longer its own. With a carry-over, it is a successor's.
    Vacate(Option<CarryOver>),
    /// The socket at the endpoint is no longer the session's concern, and may be a stray from now on.
    LeaveSocket(CarryOver),
    /// Nothing is left to do.
    Finish,
}

/// The reaper consumes a proof, so this goes along with it to say afterwards what was attempted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Attempt {
    /// `LockDirectory` stands for a record together with its directory.
    pub file: SessionFile,
    pub origin: Origin,
    /// /proc/locks had just been read for this record.
    pub follows_lock_report: bool,
}
