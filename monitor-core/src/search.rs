//! The questions that a session asks of a search of the whole host, and their answers.
//!
//! An ordinary check reads one record (a file such as a pidfile), one process and one socket file. It
//! cannot find the *owner*, the process that the record names, or the *holder*, a process that has the
//! socket open. That takes a slow search of /proc, which runs on another thread. So a session sends a
//! [`SearchRequest`], and gets a [`SearchResult`] later, when its files may already have changed.

use alloc::vec::Vec;
use core::num::NonZeroU32;

use arcstr::ArcStr;

use crate::{Doubt, FileVersion, InheritedSocket, OwnerSearch, Process, SocketId};

/// How things stood when a search was asked for. The result brings this back, so that the session can
/// tell what the result applies to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SearchContext {
    /// The record had this version.
    pub(crate) version: Option<FileVersion>,
    /// This socket file was at the session's endpoint.
    pub(crate) socket: Option<SocketId>,
    /// That socket was bound, so the record's pid is not the only sign of life.
    pub(crate) bound: bool,
    /// The owner may not have been started yet, so finding none proves nothing.
    pub(crate) early: bool,
    /// The owner had ended, so a process that is found belongs to a later run of the program.
    pub(crate) owner_ended: bool,
    /// Only a process that started after this clock tick can be that later run. An older one may be a
    /// child of the dead owner.
    pub(crate) after: Option<u64>,
    /// The record was written before the host last booted, so no process can be its owner.
    pub(crate) is_from_earlier_boot: bool,
    /// This doubt stands unless some process has the record's pid and its start time.
    pub(crate) doubt_unless_found: Option<Doubt>,
}

/// How a record names its owner.
#[derive(Clone, Debug, PartialEq)]
pub enum Naming {
    /// The record gives a pid, which may be from any pid namespace, and perhaps a start time.
    Pid {
        pid: u32,
        start_time: Option<u64>,
        /// The pid is the process's own in the pid namespace that has this inode number.
        namespace: Option<NonZeroU32>,
        /// The record names this host. So if no process here is in its namespace, that has ended.
        names_this_host: bool,
        /// This process is known to have the record's socket open, so it is worth trying first.
        holder: Option<Process>,
        /// The search must leave this process out. It is the old owner, which may still be exiting.
        except: Option<Process>,
    },
    /// The owner was started with the record's id in an environment variable.
    Environment { id: ArcStr },
}

/// The questions for one search. Any number of them can be asked at once.
#[derive(Clone, Debug, PartialEq)]
pub struct SearchRequest {
    pub context: SearchContext,
    /// This asks which processes fit the way in which the record names its owner.
    pub owner: Option<Naming>,
    /// This asks which process holds the socket that is bound to the session's socket file.
    pub holder: bool,
    /// This asks whether the socket file is in an overlay's upper directory, where even a live socket
    /// seems unbound.
    pub overlay: bool,
    /// This asks whether a socket is still bound to the endpoint's path, although its file is missing.
    pub name: bool,
    /// This asks which process still has the socket that a claim's command handed down to its
    /// descendants.
    pub inheritor: Option<InheritedSocket>,
}

/// The answers to a [`SearchRequest`]. Each is `None` unless the field of the same name asked for it.
#[derive(Clone, Debug, PartialEq)]
pub struct SearchResult {
    pub context: SearchContext,
    pub owner: Option<OwnerSearch>,
    pub holder: Option<HolderSearch>,
    pub overlay: Option<Result<bool, Doubt>>,
    pub name: Option<NameSearch>,
    pub inheritor: Option<InheritorSearch>,
}

/// The result of a search for the process that has a session's socket open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HolderSearch {
    /// `None` proves nothing, because the holder may be hidden from the monitor, or be another user's.
    pub found: Option<Holder>,
    /// These are the holder's ancestors, if the record names an owner and that is another process. They
    /// show whether the holder descends from the owner.
    pub ancestors: Vec<Process>,
}

/// The kernel's socket that is bound to a socket file, and where it is open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Holder {
    /// This is the inode number of the kernel's socket, which is not that of its file.
    pub socket: u32,
    /// The socket was matched to the file by its device and its whole inode number. Any other match may
    /// be wrong.
    pub exact: bool,
    /// This is `None` if no process was found with the socket open.
    pub descriptor: Option<Descriptor>,
}

impl Holder {
    pub fn process(self) -> Option<Process> {
        self.descriptor.map(|descriptor| descriptor.process)
    }
}

/// One open file descriptor of one process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Descriptor {
    pub process: Process,
    /// /proc shows the descriptor under this thread. It is the main thread, unless that has exited.
    pub thread: u32,
    pub fd: u32,
}

/// Whether a socket is still bound to a path whose file is missing. Deleting the file does not unbind a
/// socket, and the kernel goes on listing it under that path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NameSearch {
    /// The kernel lists a socket under the path.
    Bound,
    /// Every network namespace was read, and none has such a socket.
    Free,
    /// No such socket was found, but some network namespaces could not be seen.
    NoneSeen,
    /// The search could not be made.
    Failed(Doubt),
}

/// The result of a search for a process that still has a claim's [`InheritedSocket`] open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InheritorSearch {
    /// A process of the claim's user has the socket at this descriptor.
    Found(Descriptor),
    /// The socket is still open, but in no process of the claim's user that the monitor can see.
    Unseen,
    /// The kernel no longer has the socket, so every process that had it has closed it or exited.
    Closed,
    /// The search could not tell whether the socket is still open.
    Failed(Doubt),
}
