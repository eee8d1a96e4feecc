//! Everything that an [`Engine`](crate::Engine) can ask of its driver.

use alloc::{boxed::Box, vec::Vec};

use arcstr::ArcStr;

use crate::{
    CarryOver, ClaimWaiter, Doubt, Ending, FileKind, FilePath, GlobQuery, HiddenFile, Holder,
    KeepReason, Origin, Place, Process, Proof, QueryId, ReapRefusal, RequestId, Role,
    SearchRequest, SessionKey, SocketId,
};

/// The driver carries out each action before it takes the next. Where a comment names an
/// [`Outcome`](crate::Outcome), the driver gives that to the engine at once.
///
/// The driver may keep the files that it opens for `Observe` and `Inspect` until the engine has no
/// more actions, so that no other file can be given their inode numbers before they are removed.
#[derive(Debug)]
pub enum Action {
    /// Find out whose file this is and what it says. The outcome is `Identified`.
    Identify(NewFile),
    /// Call [`Engine::observe`](crate::Engine::observe). The outcome is `Observed`.
    Observe(SessionKey),
    /// Call [`Engine::confirm`](crate::Engine::confirm). The outcome is `Confirmed`.
    Confirm(SessionKey),
    /// Check cheaply that these sessions' owners run and their sockets are bound. The outcome is
    /// `QuickChecked`.
    QuickCheck(Vec<QuickCheck>),
    /// Look at a companion, a directory or a hidden file. The outcome is `Inspected`.
    Inspect(Box<Inspect>),
    /// Look in these files' directories for the same files under hidden names. The outcome is
    /// `HiddenFilesFound`.
    FindHiddenFiles(Vec<FilePath>, FileKind),
    /// Read what this hidden name says about an interrupted removal. The outcome is `HiddenNameRead`.
    ReadHiddenName(FilePath),
    /// Look at the owner of a session that has ended. The outcome is `ExitChecked`.
    CheckExit(SessionKey, Process),
    /// Find the process for which a claim is asked, which may be one of these sessions' owners. The
    /// outcome is `Claimant`.
    FindClaimant {
        request: RequestId,
        holders: Vec<SessionKey>,
    },
    /// Watch the process of a waiter for a claim, and then check it. The outcome is `WaiterChecked`.
    CheckWaiter(Place, Process),

    /// Prepare a query for a background thread. Its answer comes later, as an input.
    Query(QueryId, Query),
    /// Send off the queries that have been prepared, so that one pass over /proc serves them all.
    StartQueries,

    /// Give this proof to the reaper. The outcome is `Removed`.
    Remove(Box<Proof>),
    /// Rename this file back. The outcome is `PutBack`.
    PutBack(Box<HiddenFile>),
    /// The engine is done with this hidden file, so the link that may hold its long name can go.
    ForgetHiddenFile(Box<HiddenFile>),

    /// The engine has a new session. Other actions may name its key until `Forget` does.
    Add(SessionKey, Added),
    /// The session has a new owner, or no longer a known one.
    Adopt(SessionKey, Option<Process>),
    /// Watch this process and this socket in place of what was watched. The outcome is `Watching`.
    Watch(SessionKey, Option<Process>, Option<Holder>),
    /// Send a hint when this exiting process has closed its descriptors.
    WatchExitCompletion(SessionKey, Process),
    /// The session now [guards](crate::EndpointIndex) its endpoint, or no longer does.
    Guard(SessionKey, bool),
    /// The holder of this claim has asked for it again, which also counts as a heartbeat.
    Renew(SessionKey, RequestId),
    /// This claim is about to end, and its claimant has never been told of it. So it is no predecessor.
    NoteUnused(SessionKey),
    /// The next removals for this session are those that this request's operator has ordered.
    BeginReap(SessionKey, RequestId),
    /// The session's record and socket have been dealt with, so it needs no watches any more.
    Finish(SessionKey),
    /// No action will name this key again.
    Forget(SessionKey),

    /// Store the session as alive, or as indeterminate for this reason, and log that if it is news.
    Announce(SessionKey, Option<Doubt>),
    /// Log that the session has been indeterminate for too long.
    AnnounceStuck(SessionKey),
    /// Store and log the session's ending. If `wait_for` names a process, and the driver does not
    /// know how that exited, the driver watches it and gives the outcome `WaitingForExit`.
    End {
        key: SessionKey,
        ending: Ending,
        wait_for: Option<Process>,
    },
    /// Stop waiting for the owner's exit, and log `exited` if it came.
    EndExitWait {
        key: SessionKey,
        has_exited: bool,
    },
    /// Store the session again as it stands, if it has been announced.
    Store(SessionKey),
    LogRemoved(LoggedFile, Origin),
    /// Log that a file stays. The text, if there is one, replaces the reason's usual explanation.
    LogKept(LoggedFile, KeepReason, Option<ArcStr>),

    /// Keep what a listing will say of this request's claimant, which has this place among the waiters.
    DescribeWaiter(Place, RequestId),
    /// Store a waiter that has been described, or that an earlier run has stored.
    StoreWaiter(ClaimWaiter),
    /// The waiter has left the queue, so it is no longer watched or stored.
    RemoveWaiter(Place),
    /// This request may stay open for days. Cancel it as soon as its caller leaves.
    Postpone(RequestId),

    /// Pass this file on to the engine of the user with this uid.
    HandOver {
        uid: u32,
        path: FilePath,
        role: Role,
        carry_over: CarryOver,
    },
    /// The session has left its socket behind, and no glob matches the path that its record gave.
    /// If a glob matches another path to the same file, hand the file over under that one.
    HandOverSocket(SessionKey, CarryOver),
    /// Give `EndpointChanged` to each other session, of any user, whose socket has the same name.
    CheckOthersAtEndpoint(SessionKey),
    /// Have all of this user's files reported again.
    ListFilesAgain,
    /// Have the processes that the registry finds by name listed again.
    ListProcessesAgain,
    /// Some of this user's files or processes are unread because of a limit, or none are any more.
    SetOverLimit(Limited, bool),
    Reply(RequestId, Reply),
}

/// What a user can have too many of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limited {
    Files,
    Processes,
}

/// A file that the registry's globs match, and that is no session yet.
#[derive(Clone, Debug, PartialEq)]
pub struct NewFile {
    pub path: FilePath,
    pub role: Role,
    /// It is a socket in a registry that has records, so a session may be guarding it.
    pub is_stray: bool,
    /// Also find the inode number of the socket that this record names.
    pub wants_endpoint_inode: bool,
}

/// What shows that a session which was alive at its last check is still alive.
#[derive(Clone, Debug, PartialEq)]
pub struct QuickCheck {
    pub key: SessionKey,
    pub owner: OwnerCheck,
    /// This very file must still be at this path, and be bound.
    pub socket: Option<(FilePath, SocketId)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OwnerCheck {
    /// The bound socket is evidence enough.
    None,
    /// Some process must have this pid. The owner's exit would have been reported, so it is the owner.
    Pid(u32),
    PidAndStartTime(Process),
}

/// Where a new session comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Added {
    /// It is the file that the driver has just identified.
    File,
    Claim {
        request: RequestId,
        slot: u16,
    },
    /// It is a process that was found by its name.
    Process,
    /// It is the stored session with this generation.
    Restored {
        generation: u64,
        /// The stored owner's pid means nothing here, so the owner will be searched for again.
        forgets_owner: bool,
    },
}

/// The file that an event is about.
#[derive(Clone, Debug, PartialEq)]
pub struct LoggedFile {
    /// This is `None` for a file that belongs to no session.
    pub session: Option<SessionKey>,
    pub path: FilePath,
    pub kind: FileKind,
}

/// What to look at, in the order of these fields. See [`Inspection`](crate::Inspection).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inspect {
    pub owner: Option<Process>,
    pub file: Option<FilePath>,
    /// Also parse that file as one of the registry's records.
    pub parse_file: bool,
    pub directory: Option<FilePath>,
    /// Look at each file in that directory. Otherwise its listing only shows whether it is empty.
    pub open_files_in_directory: bool,
    /// The record or socket that a companion goes with.
    pub main_file: Option<FilePath>,
    /// The name that a hidden companion had.
    pub original_name: Option<FilePath>,
}

/// A question whose answer can take milliseconds or more, so that no death must wait behind it.
#[derive(Debug)]
pub enum Query {
    /// Search /proc for a session that has just been observed.
    Search(SessionKey, Box<SearchRequest>),
    /// Read /proc/locks for this session's record.
    LocksOnRecord(SessionKey),
    /// Read /proc/locks for a hidden record that has just been inspected.
    LocksOnHiddenFile(FilePath),
    /// Read /proc/locks, and say which of these sessions' records are locked.
    LockedRecords(Vec<SessionKey>),
    /// Is any process using any of these files, which have just been observed or inspected?
    Usage(Vec<FilePath>),
    /// Find the files that a dead record's or socket's globs of companions match.
    CompanionGlobs(GlobQuery),
    /// Answer once this engine and root's have been told of every record that exists now.
    RecordsDelivered,
    /// Answer once everything that has been announced so far is in the state directory.
    Stored,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    /// The engine has done what was asked.
    Done,
    /// The files kept changing, so some session's state is still not up to date.
    Behind,
    /// The monitor is stopping.
    Stopping,
    NotFound,
    NotReaped(ReapRefusal),
    /// The claimant holds the claim, as this session.
    Granted {
        key: SessionKey,
        is_new: bool,
    },
    /// This other session holds the claim, or one that is in its way.
    Held(SessionKey),
    /// The wait has timed out while the claim was being kept for a waiter that has yet to ask again.
    KeptForWaiter,
    /// Those who hold the claim or wait for it have given it this number of slots.
    SlotsDiffer(u16),
    /// A release has named no holder, and there are several.
    SeveralHolders,
    /// `FindClaimant` has found no process that may have the claim. The driver tells the caller why.
    NoClaimant,
    /// The claimant exited while its request was handled.
    ClaimantGone,
    /// The user is at `limits.sessions_per_user`.
    TooManyClaims,
    /// The request would have to wait, and the user is at `limits.waiters_per_user`.
    TooManyWaiters,
    /// The claim could not be stored, so a restart would have granted it again.
    NotStored,
}
