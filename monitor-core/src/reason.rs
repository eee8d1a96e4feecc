//! The reasons that events give: why a session is in doubt, why it ended, and why a file was kept.
//!
//! A *session* is one program's presence: its *record* (a file such as a pidfile), its *endpoint* (a UNIX
//! socket file), and its *owner* (the process). A variant's name, in kebab case, is its word in the log
//! and in the API, so it must not be renamed.

use serde::Serialize;

/// The `errno` of one of the monitor's own system calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OsError(pub u16);

/// Why a session is indeterminate, that is neither proven alive nor proven dead. The monitor then
/// removes nothing by itself.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Doubt {
    /// The process that the record names is gone, but another one keeps its socket bound.
    SocketOutlivedOwner,
    /// Nothing is bound to the socket file, but the owner runs, and may be about to bind it.
    EndpointUnbound,
    /// The socket file is missing. It may not have been made yet, or may have been deleted while its
    /// server lives.
    EndpointMissing,
    /// The file at the endpoint is of another type, such as a symbolic link.
    EndpointNotSocket,
    /// The record's pid may be a container's. Several processes have or had that number, each in its
    /// own pid namespace, or only the host's init has it.
    PidAmbiguous,
    /// The owner may be hidden from the monitor, as when the monitor itself runs in a container.
    PidInvisible,
    /// The only process with the record's pid started long after the record was written. It is probably
    /// not the owner, but the wall clock alone proves nothing.
    PidReused,
    /// Several unrelated processes have the record's id in their environment.
    OwnerAmbiguous,
    /// No process has been identified as the owner, but there may be one.
    OwnerUnknown,
    /// The files are on a filesystem that another host may write to, so the owner may run there.
    NetworkFilesystem,
    /// The record names another host.
    OtherHost,
    /// The socket file is in an overlay's upper directory, where even a live socket seems unbound.
    OverlayUpper,
    /// The socket was never seen bound, and before Linux 5.14 that cannot be told from a `bind` that is
    /// still in progress.
    OldKernel,
    /// A filesystem under this user's files is not answering, so what is known may be out of date. Only
    /// the answer to a look-up gives this reason.
    RegistryStalled,
    /// One of the monitor's own system calls failed.
    CheckFailed(OsError),
}

/// How a session that is proven dead came to its end.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Death {
    /// The session has shown no sign of life since the monitor started.
    FoundDead,
    /// The owner has exited, or is exiting.
    ProcessExit,
    /// The session's socket was closed, and the owner was not seen to exit. It may still run.
    SocketClosed,
}

/// Why a session ended with no proof of death.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::IntoStaticStr, strum::VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Withdrawal {
    /// Someone else removed the record, or the socket of a session that has no record. That is usually
    /// the program itself.
    RecordRemoved,
    /// The record no longer meets the registry's `require` or `match` setting.
    StoppedMatching,
    /// The session's file now belongs to another session, such as the next run of the program.
    Replaced,
    /// The session was a claim, and was given up.
    Released,
    /// The session was in doubt, and an operator ended it with `presenced reap`.
    Reaped,
    /// The configuration no longer covers the session.
    Unwatched,
}

/// Why a file is left where it is.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum KeepReason {
    /// The registry is configured with `reap = false`.
    ObserveOnly,
    /// The monitor is making a dry run.
    DryRun,
    /// The kernel is older than Linux 5.14, on which nothing is removed.
    OldKernel,
    /// The configuration protects the session, so only an operator may remove its files.
    Protected,
    /// The registry's `grace`, for which a dead session's files are kept, is not over.
    Grace,
    /// The file is used as a lock, or may be. Removing it could give that lock two holders.
    LockFile,
    /// The file is a pidfile whose socket has closed, but whose process still runs.
    OwnerRuns,
    /// The record is in a `mkdir` lock, and that directory holds more than a lock, or is shared or in
    /// use.
    SharedDirectory,
    /// Another process or session uses this empty directory or companion (a further file that would go
    /// with a record or a socket).
    InUse,
    /// Another session, such as the next run of the program, has taken the file over.
    Successor,
    /// The file was renamed to a hidden name by mistake, and its own name has been taken since. It
    /// stays hidden until it is proven dead.
    Detached,
    /// Some process still has the socket open.
    Bound,
    /// A check failed or cannot be trusted, so it cannot be proven now that the file may go.
    Unverifiable,
    /// The file cannot be read as a record or a socket.
    Unreadable,
    /// The file's user has reached `limits.sessions_per_user`, so the file was not read. Or the file is one
    /// of too many that a glob of companions matches.
    Limit,
    /// A system call failed during the removal, which will be tried again.
    RemoveFailed(OsError),
}
