//! Everything that the driver can tell an [`Engine`](crate::Engine).

use alloc::{boxed::Box, vec::Vec};

use arcstr::ArcStr;

use crate::{
    CarryOver, ClaimRequest, ClaimWaiter, Claimant, Config, DirectoryState, Doubt, Ending,
    FilePath, FileState, FoundProcess, GlobMatches, HiddenFile, Hint, Liveness, LockReport,
    Observation, PidView, Place, Process, ProcessListing, PutBack, Removal, Role, SearchResult,
    SessionInfo, SessionKey, StoredSession, Unreadable, Usage, WhichHolder,
};

/// The engine numbers its queries, so that their answers can come back in any order.
pub type QueryId = u64;

/// The driver numbers its requests, from 1.
pub type RequestId = u64;

#[derive(Debug)]
pub enum Input {
    /// These sessions were stored by an earlier run of the monitor. This input comes first.
    Restore(Vec<StoredSession>),
    /// These waiters for claims were stored too, each with the view in which its process was seen.
    RestoreWaiters(Vec<(ClaimWaiter, PidView)>),
    /// The configuration has changed.
    Configure(Config),
    /// The kernel has reported on a session's owner or socket.
    Hint(SessionKey, Hint),
    /// The kernel has reported on the process of a waiter for a claim.
    WaiterHint(Place, Hint),
    /// A file that the registry's globs match may have appeared, changed or gone.
    File(FilePath, Role, Notice),
    /// A file that has one of the reaper's hidden names was found by a listing, or was written to.
    HiddenFile(FilePath, Notice),
    /// Another engine has found that this file belongs to our user, or a session has left it behind.
    FileHandedOver(FilePath, Role, CarryOver),
    /// The registry's `processes` and `command` match these, which may be new.
    ProcessesFound(Vec<FoundProcess>),
    /// All processes have been looked at, and the new ones have just been given as `ProcessesFound`.
    ProcessesListed(ProcessListing),
    /// This owner of a session that was found by name has exited with 0.
    CleanExit(Process),
    /// Something has happened to the name at which this session has its socket.
    EndpointChanged(SessionKey),
    /// Everything at or below this path may have changed or gone.
    SubtreeChanged(FilePath),
    /// The kernel or the driver has dropped reports, so any session may have changed.
    HintsLost,
    /// The driver has dropped news of files, so the user's files must be listed again.
    FileNewsLost,
    /// Every directory of the present configuration is now watched and has been listed.
    ListingFinished,
    Request(RequestId, Request),
    /// The caller of this request has gone away, so it needs no reply.
    Cancel(RequestId),
    /// The answer to an [`Action::Query`](crate::Action::Query).
    Answer(QueryId, Answer),
    /// The monitor is stopping. With `withdraw`, the registry is no longer watched, so its sessions
    /// end. Otherwise the next start takes them up.
    Stop {
        withdraw: bool,
    },
    /// What the driver found as it carried out the last action. It comes before any other input.
    Outcome(Outcome),
}

/// How the directory watcher came to notice a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notice {
    Listed,
    Changed,
    /// The file has gone, or now belongs to another user.
    Removed,
}

/// Each variant answers the [`Action`](crate::Action) that its comment names.
#[derive(Debug)]
pub enum Outcome {
    /// For `Identify`.
    Identified(FilePath, Role, Identity),
    /// For `Observe`.
    Observed {
        key: SessionKey,
        seen: Box<Observation>,
        /// If the session's socket was found at a new name, these are the other sessions at that name.
        neighbours: Vec<SessionKey>,
    },
    /// For `Confirm`.
    Confirmed(SessionKey, bool),
    /// For `Watch`. It says which of the two events some source will report.
    Watching { key: SessionKey, sees_exit: bool, sees_close: bool },
    /// For `QuickCheck`.
    QuickChecked {
        /// These sessions did not pass the quick check, and need a full one.
        failed: Vec<SessionKey>,
        /// Searches of /proc have lately taken so little time that doubts may be searched again.
        may_search: bool,
    },
    /// For `End`, and only if the driver now waits for the owner's exit.
    WaitingForExit { key: SessionKey, ending: Ending, sees_exit: bool },
    /// For `CheckExit`.
    ExitChecked { key: SessionKey, owner: Liveness, has_status: bool },
    /// For `Inspect`.
    Inspected(Inspection),
    /// For `Remove`. If a file is left under a hidden name after any result but `Done`, it is not the
    /// file that the proof named, and was moved by mistake.
    Removed(Removal, Option<HiddenFile>),
    /// For `PutBack`.
    PutBack(PutBack),
    /// For `FindHiddenFiles`.
    HiddenFilesFound(Vec<FilePath>),
    /// For `ReadHiddenName`, and only if the name is a valid one of our user's.
    HiddenNameRead {
        file: HiddenFile,
        /// For a record, this is the socket that it names.
        endpoint: Option<FilePath>,
    },
    /// For `FindClaimant`. It is `None` if no process may have the claim, or if the caller has left.
    Claimant(RequestId, Option<Claimant>),
    /// For `CheckWaiter`. `sees_exit` says whether some source will report the process's exit.
    WaiterChecked { place: Place, liveness: Liveness, sees_exit: bool },
}

/// What a file that the registry's globs match turns out to be.
#[derive(Debug)]
pub enum Identity {
    /// It is missing, or fails the registry's `require` or `match`.
    NoSession,
    /// It is a socket that a session [guards](crate::EndpointIndex).
    GuardedSocket,
    /// It belongs to the user with this uid.
    OtherUser(u32),
    Unreadable(Unreadable),
    Session {
        info: SessionInfo,
        /// The inode number of its socket file, if the action asked for that.
        socket_inode: Option<u64>,
    },
}

/// What the driver saw for an [`Action::Inspect`](crate::Action::Inspect), field by field. A field
/// that was not asked for is `Missing`, `None` or false.
#[derive(Clone, Debug, PartialEq)]
pub struct Inspection {
    pub owner: Option<Liveness>,
    pub file: FileState,
    /// The file's content is a session's record, or may be one in a form that we cannot read.
    pub may_be_record: bool,
    pub directory: DirectoryState,
    /// This is true unless the path is known to be free.
    pub main_file_may_exist: bool,
    /// This is true only if a file is known to be there.
    pub original_name_is_taken: bool,
}

/// Each variant answers the [`Query`](crate::Query) of the same name.
#[derive(Clone, Debug)]
pub enum Answer {
    Search(Box<SearchResult>),
    /// This also answers `LocksOnHiddenFile`.
    LocksOnRecord(LockReport),
    /// It lists only the records that are locked.
    LockedRecords(Vec<(SessionKey, LockReport)>),
    Usage(Usage),
    CompanionGlobs(Result<GlobMatches, Doubt>),
    /// It is false if a thread that had to catch up is stalled.
    RecordsDelivered(bool),
    /// It is false if something could not be written, or if the disk has not answered in time.
    Stored(bool),
}

/// A request gets exactly one [`Reply`], unless it is cancelled.
#[derive(Clone, Debug)]
pub enum Request {
    /// Reply once the work that is queued now has been started.
    FinishQueue,
    /// Reply once the work that is queued now is done, with all the work that follows from it.
    FinishAll,
    /// Check the sessions that have this id again, and reply once their state is up to date.
    CheckId(ArcStr),
    /// Do the same for these sessions, and for the file at a path, which may be new.
    CheckFile {
        sessions: Vec<SessionKey>,
        file: Option<(FilePath, Role)>,
    },
    /// An operator orders the sessions with this id removed.
    Reap(ArcStr),
    Claim(ClaimRequest),
    /// A client waits for the ending of this claim's holder. `callers` are its process and that one's
    /// nearest ancestors. The reply is `NotFound` unless one of them has just been refused the claim. If
    /// one has, there is no reply, and it keeps a place in the queue until the request is cancelled.
    StandBy {
        id: ArcStr,
        callers: Vec<Process>,
    },
    Release {
        id: ArcStr,
        holder: WhichHolder,
    },
}
