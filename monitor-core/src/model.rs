//! The plain values that describe a session, its files and the rules for removing them.
//!
//! A *session* is one program's presence on the host. It usually has a *record*, a file such as a pidfile
//! in which the program announces itself, and may have an *endpoint*, the UNIX socket file at which it
//! listens. Its *owner* is the process whose death ends it. A *registry* is a configured set of such
//! files. Several of these types are stored in the state directory, so their serde names must not change.

use core::{num::NonZeroU32, time::Duration};

use arcstr::ArcStr;
use serde::{Deserialize, Serialize};

use crate::{FilePath, KeepReason, NamedHost};

/// One process. Pids are reused, so it takes the start time too to tell it from all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
// A session keeps several of these, and packing makes each 12 bytes instead of 16.
#[repr(Rust, packed(4))]
pub struct Process {
    /// This is its number in the monitor's own pid namespace.
    pub pid: u32,
    /// It started this many clock ticks after boot.
    pub start: u64,
}

/// A digest of a file's inode number, modification time and content. It changes when the file is
/// written or replaced, but not when it is renamed.
pub type FileVersion = u64;

/// A `SocketId` tells a socket file from a later one that was given the same inode number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
// Packing saves four bytes in each of a session's two copies.
#[repr(Rust, packed(4))]
pub struct SocketId {
    pub inode: u64,
    /// This value is meant to differ between files that have had the same inode number.
    pub birth: u64,
    /// If this is set, `birth` comes from the file's handle, which no other file has. Otherwise it is a
    /// timestamp, which two files can share.
    pub unique: bool,
}

/// A UNIX socket that a claim's command hands down to its descendants. It carries no data. The claim
/// lasts for as long as any process has it open.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct InheritedSocket {
    /// This is the inode number of the kernel's socket.
    pub socket: u32,
    /// The kernel lists the socket in this network namespace.
    pub namespace: u64,
}

/// What is stored about a claim that was taken with `--inherit`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inheritance {
    /// State directories have this field under its earlier name, and must stay readable.
    #[serde(rename = "baton")]
    pub inherited_socket: InheritedSocket,
    /// The command is gone, and the claim's owner is now a descendant that had the socket open.
    pub has_passed: bool,
}

/// What a session is made from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// The session is a record, with the socket that it names, if any.
    Record,
    /// The session is a socket file in a registry that has no records.
    Socket,
    /// The session is a name or a path that a process took through the API, and holds until it exits.
    Claim,
    /// The session is a process that has no files, and was found by its name.
    Process,
    /// The session is a socket file that no record names, in a registry that has records.
    Stray,
    /// The session is a record that was renamed to a hidden name by mistake. It could not be put back,
    /// because another file had taken its name.
    Detached,
}

impl Kind {
    pub fn has_record(self) -> bool {
        matches!(self, Self::Record | Self::Detached)
    }

    /// Whether the socket file itself is the session.
    pub fn is_socket(self) -> bool {
        matches!(self, Self::Socket | Self::Stray)
    }

    /// Whether users see this as a session. A stray socket or a detached record is removed by the same
    /// rules when it is dead, but is never listed or announced.
    pub fn can_be_shown(self) -> bool {
        !matches!(self, Self::Stray | Self::Detached)
    }
}

/// What a record, a socket or a claim says about its session.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SessionInfo {
    /// Users know the session by this name.
    pub id: ArcStr,
    /// This is the owner's pid as the writer saw it, which may be in a container's pid namespace.
    pub pid: Option<u32>,
    /// This is the inode number of that namespace.
    pub pid_namespace: Option<NonZeroU32>,
    /// This is the owner's start time, which tells it from a later process with the same pid.
    pub start_time: Option<u64>,
    /// This is the path of the session's socket file.
    pub endpoint: Option<FilePath>,
    /// The record says that the owner may not have been started yet.
    pub starting: bool,
    pub host: NamedHost,
}

/// The settings that apply to one session, from the configuration and from the host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    /// If this is set, nothing at all may be removed, even by an operator, and this is why.
    pub ban: Option<KeepReason>,
    /// On this kernel the monitor cannot wait for a `bind` to finish. So a socket file that is unbound
    /// may be one that a living program is just binding.
    pub old_kernel: bool,
    /// Only an operator may remove the session's files.
    pub protected: bool,
    /// A dead session's files are kept for this long.
    pub grace: Duration,
    /// A program that has closed its socket, but still runs, has this long to remove its own files.
    pub close_grace: Duration,
    /// A session that is indeterminate for this long gets a `stuck` event.
    pub stuck_after: Duration,
    /// A record with no pid belongs to the process that has its id in its environment.
    pub owner_env: bool,
    /// The configuration promises that the program never has a record without its socket. So a record
    /// that names no owner is dead once its socket file is missing, and nothing is bound to that path.
    pub reap_missing: bool,
    /// The socket's directory is removed after the socket, if it is empty and unused.
    pub remove_empty_dir: bool,
    /// Scripts read the record to find the process, so it stays while that runs, even if the socket has
    /// closed.
    pub is_pidfile: bool,
    /// The record's directory is a `mkdir` lock, and is removed together with the record.
    pub lock_directory: bool,
    /// The configuration promises that every writer is on this host, and visible to the monitor.
    pub assume_local: bool,
    /// The configuration promises that every writer runs in a container.
    pub containers: bool,
    /// The registry's records may be symbolic links, and so may their companions.
    pub record_may_be_link: bool,
    /// Events are written to a state directory, from which a later run of the monitor goes on.
    pub has_state_directory: bool,
}

impl Policy {
    /// Checks whether the settings let `origin` remove the files of a session that ended `dead_for`
    /// ago. If they do not, the error says why.
    pub(crate) fn allows(&self, origin: Origin, dead_for: Duration) -> Result<(), KeepReason> {
        if let Some(ban) = self.ban {
            return Err(ban);
        }
        if origin == Origin::Operator {
            return Ok(());
        }
        if self.protected {
            return Err(KeepReason::Protected);
        }
        if dead_for < self.grace {
            return Err(KeepReason::Grace);
        }
        Ok(())
    }
}

/// The kinds of file that can be removed, as events name them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::IntoStaticStr, strum::VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum FileKind {
    Record,
    Socket,
    /// The configuration ties this file to a record or a socket, so that it goes after that one.
    Companion,
    /// This is a `mkdir` lock, or a directory that a removal has left empty.
    Directory,
}

/// The files whose removal a session asks for itself. The engine deals with companions and empty
/// directories.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SessionFile {
    Record,
    /// This is the directory of a record in a registry that has `lock_directory`.
    LockDirectory,
    Socket,
}

impl SessionFile {
    pub fn kind(self) -> FileKind {
        match self {
            Self::Record => FileKind::Record,
            Self::LockDirectory => FileKind::Directory,
            Self::Socket => FileKind::Socket,
        }
    }
}

/// On whose authority a file is removed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::IntoStaticStr, strum::VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Origin {
    /// The monitor decided by itself.
    Autonomous,
    /// Someone ordered it with `presenced reap`.
    Operator,
}
