//! What the monitor can find out about one session on the host.
//!
//! A check reads the session's *record* (a file such as a pidfile), sees whether its *owner* process runs,
//! and tries to connect to its *endpoint* (its UNIX socket file). This crate does no I/O, so an
//! [`Observer`] makes those calls, and an [`Observation`] collects the results. Each result has a way to
//! say "cannot tell", which must never be taken for "no".

use alloc::vec::Vec;
use core::time::Duration;

use crate::{
    Descriptor, DirectoryState, Doubt, FilePath, FileVersion, KeepReason, OsError, Process,
    SessionFile, SessionInfo, SocketId, Unreadable, lock_directory::LockDirectory,
};

/// A report from the kernel that makes a session worth checking now. It can be late, repeated or lost.
#[derive(Clone, Debug, PartialEq)]
pub enum Hint {
    /// The last thread of this process is exiting. `doomed` has the inode numbers of those of its
    /// sockets to which nothing else refers, so that they are certain to close with it.
    Exit { process: Process, doomed: Vec<u32> },
    /// The kernel's socket with this inode number was closed for the last time.
    Close(u32),
    /// The owner may have exited.
    MaybeExit,
}

/// What is at a record's path.
#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    /// No file is there.
    Missing,
    /// The file is another user's, or is of a type that a record cannot have.
    Foreign,
    /// The monitor could not read the file, so anything may be there.
    Failed(OsError),
    /// The file was read.
    File {
        version: FileVersion,
        inode: u64,
        /// The file was last written this long ago, by the wall clock.
        age: Duration,
        content: Content,
    },
}

/// What a record that could be read says.
#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    /// The file is the version that was parsed last, so it was not parsed again.
    Unchanged,
    /// The file describes this session.
    Parsed(SessionInfo),
    /// The file fails the registry's `require` or `match` setting, so it describes no session.
    NoSession,
    /// The file cannot be parsed, as happens in the middle of a rewrite.
    Unparsable(Unreadable),
}

/// What an attempt to connect to an endpoint's path has found there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConnectProbe {
    /// No file is there.
    Missing,
    /// The file is no socket, or it is another user's socket and the session has no record.
    Foreign,
    /// The connect probe failed, or its result cannot be trusted.
    Failed(Doubt),
    /// A socket file is there.
    Socket {
        id: SocketId,
        /// Some process still has the socket open. A crash leaves the file behind, but unbound.
        bound: bool,
    },
}

/// Whether a process still runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Liveness {
    /// The process exists and is not exiting. It may be stopped or frozen.
    Runs,
    /// /proc suggests that the process is exiting. That is no proof, because a race between its threads
    /// can give the same picture.
    SeemsExiting,
    /// The kernel has reported the exit of its last thread. Its descriptors may still be open.
    Exiting,
    /// The process has finished exiting.
    Gone,
    /// The process could not be checked.
    Unknown(Doubt),
}

impl Liveness {
    /// Whether it is proven that the process will never run again.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Exiting | Self::Gone)
    }

    /// Whether its exit seems to have begun, and is not complete.
    pub fn is_in_mid_exit(self) -> bool {
        matches!(self, Self::SeemsExiting | Self::Exiting)
    }

    /// Whether the process has ended or seems about to. That is enough to name the cause of a session's
    /// death, but not to prove the death.
    pub fn is_ending(self) -> bool {
        self.has_ended() || self == Self::SeemsExiting
    }
}

/// Whether any process holds a lock on a file, according to /proc/locks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Locks {
    /// A lock on the file is listed.
    Held,
    /// The list is complete, and has no lock on the file.
    Free,
    /// No lock on the file is listed, but the list may lack some.
    NoneSeen,
    /// The list could not be read.
    Failed,
}

/// What /proc/locks said about the file with this inode number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LockReport {
    pub inode: u64,
    pub locks: Locks,
}

/// Who else has a file open, as an attempt to take a lease on it shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Openers {
    /// No other process has the file open, so none has it locked either.
    Nobody,
    /// The file is open, but only for reading.
    Readers,
    /// Some process has the file open for writing.
    Writers,
    /// This filesystem gives no leases, so anyone may have the file open.
    Unknown,
}

/// Whether another process is using a file or a directory, as a search of /proc found it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Usage {
    /// It is locked, is open, or is a process's working or root directory.
    InUse,
    /// A complete search found nobody. Only this answer permits a removal.
    Unused,
    /// Nobody was found, but the search may have missed someone.
    Unknown(Doubt),
}

impl Usage {
    /// Combines the answers for several files. They count as unused only if each one is.
    pub fn of_all(answers: impl Iterator<Item = Self>) -> Self {
        let mut overall = Self::Unused;
        for answer in answers {
            if overall != Self::InUse && answer != Self::Unused {
                overall = answer;
            }
        }
        overall
    }
}

/// An `Observer` makes the system calls for one check of one session. The host can change between any
/// two of them, so `session/observe.rs` chooses their order with care.
pub trait Observer {
    /// Reads the session's record. If it is still the version `parsed`, it need not be parsed again.
    fn record(&mut self, parsed: Option<FileVersion>) -> Reading;

    /// Whether it is certain that nobody has locked the record that was just read. This is quick, and
    /// false proves nothing: only /proc/locks can show a lock.
    fn is_record_never_locked(&mut self) -> bool;

    /// Checks whether the process runs. This never returns `Exiting`, which only a [`Hint`] can show.
    fn process(&mut self, process: Process) -> Liveness;

    /// Makes a connect probe. `bind` creates a file a moment before it binds it, so the probe must wait
    /// for that, unless the file is `settled`, whose `bind` is known to have finished.
    fn endpoint(&mut self, path: &FilePath, settled: Option<SocketId>) -> ConnectProbe;

    /// Whether the latest call of `endpoint` found the directory that the endpoint should be in.
    fn found_endpoint_directory(&self) -> bool;

    /// Whether the file at `path` is still the socket file `id`. This is cheaper than a connect probe.
    fn is_still(&mut self, path: &[u8], id: SocketId) -> bool;

    /// Returns the inode number of the socket that is open at this descriptor now, or `None`
    /// if the descriptor is closed or is no socket.
    fn socket_at(&mut self, descriptor: Descriptor) -> Result<Option<u32>, OsError>;

    /// Whether any process has the file that the registry's `owner_lock` names open.
    fn owner_lock(&mut self) -> Usage;

    /// Lists a lock directory, and checks each file in it.
    fn directory(&mut self, path: &FilePath) -> DirectoryState;

    /// Whether this check has found the file on a filesystem that another host may write to.
    fn is_remote(&self, file: SessionFile) -> bool;

    /// Whether another session still [needs](crate::Session::guards_endpoint) the probed socket file.
    fn is_guarded(&self) -> bool;

    /// Returns the time since boot in clock ticks, the unit of a process's start time.
    fn tick(&self) -> u64;

    /// Returns the time since boot, including any that the host spent suspended.
    fn uptime(&self) -> Duration;
}

/// All that one check of a session has found. Only [`Engine::observe`](crate::Engine::observe) makes
/// one, because the order of the system calls decides what they prove.
#[derive(Debug)]
pub struct Observation {
    /// This is `None` if the session has no record.
    pub(crate) record: Option<Reading>,
    /// Whether it is certain that nobody has locked the record. This is `None` if that was not asked.
    pub(crate) is_never_locked: Option<bool>,
    /// This is `None` if the session names no owner, and no process has been found with its socket.
    pub(crate) owner: Option<Liveness>,
    /// This is `None` if the session has no endpoint.
    pub(crate) probe: Option<ConnectProbe>,
    /// The record was written during this boot, and its endpoint's directory does not exist. So it may
    /// have been written on another host, to which this one exports its files.
    pub(crate) is_new_without_directory: bool,
    /// The socket file is missing, and the process that had the socket open no longer has it at the
    /// same descriptor.
    pub(crate) holder_let_go: bool,
    /// This is for a claim: a name that `presenced claim` holds for a command. The claim has passed to
    /// a descendant of the command, which may have closed the inherited socket by which it holds it.
    pub(crate) inheritor_let_go: bool,
    /// This is the record's `mkdir` lock, or the reason why that must stay. It is `None` unless the
    /// directory may be about to go.
    pub(crate) lock_directory: Option<Result<LockDirectory, KeepReason>>,
    /// This says why the owner may be on another host, where no check of ours can see it.
    pub(crate) elsewhere: Option<Doubt>,
    /// The owner may be on another host, unless a process here has the record's pid and start time.
    pub(crate) elsewhere_unless_found: Option<Doubt>,
    /// Another session still needs the socket file, so this one may not remove it.
    pub(crate) guarded: bool,
    /// The check ended this many clock ticks after boot.
    pub(crate) tick: u64,
}

impl Observation {
    /// Returns the record's version, if it could be read and parsed.
    pub(crate) fn version(&self) -> Option<FileVersion> {
        match self.record {
            Some(Reading::File { content: Content::Unparsable(_), .. }) => None,
            Some(Reading::File { version, .. }) => Some(version),
            _ => None,
        }
    }

    pub(crate) fn record_inode(&self) -> Option<u64> {
        if let Some(Reading::File { inode, .. }) = self.record { Some(inode) } else { None }
    }

    /// Returns why the record could not be parsed, if that is so.
    pub(crate) fn record_problem(&self) -> Option<&Unreadable> {
        match &self.record {
            Some(Reading::File { content: Content::Unparsable(problem), .. }) => Some(problem),
            _ => None,
        }
    }

    /// Returns the socket file at the endpoint, and whether anything is bound to it.
    pub(crate) fn socket(&self) -> Option<(SocketId, bool)> {
        match self.probe {
            Some(ConnectProbe::Socket { id, bound }) => Some((id, bound)),
            _ => None,
        }
    }

    pub(crate) fn is_bound(&self) -> bool {
        matches!(self.socket(), Some((_, true)))
    }

    pub(crate) fn owner_has_ended(&self) -> bool {
        self.owner.is_some_and(Liveness::has_ended)
    }

    pub fn owner_is_ending(&self) -> bool {
        self.owner.is_some_and(Liveness::is_ending)
    }

    /// Returns why no verdict can rest on this observation, if that is so.
    pub(crate) fn distrust(&self) -> Option<Doubt> {
        match self.record {
            Some(Reading::Failed(fault)) => Some(Doubt::CheckFailed(fault)),
            _ => self.elsewhere,
        }
    }
}
