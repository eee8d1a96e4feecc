//! Every message that a worker can be sent, and the responses to those that are requests.
//!
//! A *worker* is a thread that judges one user's files, and its *engine* is the part of it that
//! decides. A *claim* is a name or a path that a process holds until it exits.

use std::{path::Path, sync::Arc, time::Duration};

use arcstr::ArcStr;
use presenced_api::{
    Actor, LastHolder, Meta, View,
    request::{Proxy, ReleaseQuery},
};
use presenced_core::{
    Answer, CarryOver, ClaimWait, Exclusion, FileKind, FilePath, Process, QueryId, ReapRefusal,
    RequestId, Role, SearchResult, SessionKey,
};
use rustix::io::Errno;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Postponed;
use crate::{registry::tree::Change, sys::dir::DirEntryId};

/// Where a variant has a uid, the message is for that user's engine.
pub enum Message {
    /// Make an engine for this user, and give it the sessions that are stored.
    AddUser {
        uid: u32,
        is_first_scan: bool,
    },
    /// A directory watcher has seen a file or a directory change.
    Change(u32, Change),
    /// Something has happened to the name at which this session has its socket.
    EndpointChanged(u32, SessionKey),
    /// These processes of the user's have a name that the registry looks for. With `is_listing`, no
    /// other process has.
    Processes {
        uid: u32,
        pids: Vec<u32>,
        is_listing: bool,
    },
    /// inotify has dropped events, so any file may have changed.
    EverythingChanged,
    /// Another engine has found that this file is this user's, or a session has left it behind.
    HandOver {
        uid: u32,
        path: FilePath,
        role: Role,
        carry_over: CarryOver,
    },
    /// Every directory of the present configuration is now watched and has been listed.
    ListingFinished,
    /// A background thread has answered some of the engines' queries.
    Answers(Vec<Answered>),
    Request(u32, Request, Responder),
    /// The caller of this postponed request has left.
    CallerLeft(u32, RequestId),
    /// With `withdraw`, the registry is no longer watched. Otherwise the whole monitor is stopping.
    Stop {
        withdraw: bool,
    },
}

impl Message {
    /// Users can cause any number of these, so a full inbox drops them and has the files listed again.
    pub fn is_news_of_files(&self) -> bool {
        matches!(
            self,
            Self::Change(..)
                | Self::EndpointChanged(..)
                | Self::Processes { .. }
                | Self::EverythingChanged
                | Self::HandOver { .. }
        )
    }
}

pub struct Answered {
    pub uid: u32,
    pub query: QueryId,
    pub finding: Finding,
}

#[expect(clippy::large_enum_variant, reason = "most findings are those of searches")]
pub enum Finding {
    /// The result is not boxed here. If the worker freed a box from the search thread's heap, glibc would
    /// reuse that memory for the worker's long-lived data, and that heap could then never shrink.
    Search {
        key: SessionKey,
        result: SearchResult,
        holder: Option<FoundHolder>,
    },
    Other(Answer),
}

/// The process that a search has found holding a session's socket. The search also reads what events
/// will say of it, to spare the worker the time if this process turns out to be the owner.
pub struct FoundHolder {
    pub process: Process,
    pub cgroup: Option<ArcStr>,
    pub cwd: Option<ArcStr>,
}

pub enum Request {
    /// Respond once the directories that this worker follows by itself have no news left to pass on.
    DeliverFiles,
    /// Respond once the engine has read the files that are queued.
    FinishQueue,
    /// Respond once those files have also had their verdicts.
    FinishAll,
    /// Check the sessions with this id now.
    CheckId(ArcStr),
    /// Say why a file is still there. With a role, the file may be a session that is not known yet.
    Explain(Located, Option<Role>),
    /// Remove the files of the sessions with this id, on the order of this operator.
    Reap(ArcStr, Actor),
    Claim(Box<ClaimRequest>),
    /// The process with this pid waits for the ending of a claim's holder, and may be a standby.
    StandBy {
        id: ArcStr,
        caller: u32,
    },
    /// `caller` is the pid of the process that asks, if that is in our pid namespace.
    Release {
        id: ArcStr,
        which: ReleaseQuery,
        caller: Option<u32>,
    },
}

pub struct ClaimRequest {
    pub id: ArcStr,
    /// The pid of the process at the other end of the API's socket.
    pub caller: u32,
    /// The process that is to hold the claim, in the caller's pid namespace, if it is not the caller.
    pub pid: Option<u32>,
    pub endpoint: Option<FilePath>,
    pub meta: Option<Meta>,
    pub heartbeat: Option<Duration>,
    /// The holder's descriptor for a socket that its descendants inherit, and with it the claim.
    pub inherit: Option<u32>,
    /// The caller acts for this process of another user, which then counts as the caller.
    pub proxy: Option<Proxy>,
    pub tree: Option<bool>,
    pub exclusion: Exclusion,
    pub wait: ClaimWait,
    /// The user has room for another waiter.
    pub may_wait: bool,
    /// The name to show for the holder until it changes its own.
    pub comm: Option<ArcStr>,
}

pub struct Claimed {
    pub view: View,
    pub is_new: bool,
    pub last_holder: Option<LastHolder>,
}

/// What one registry makes of a file, as `GET /v1/explain` shows it.
#[derive(Serialize)]
pub struct Explanation {
    pub registry: ArcStr,
    pub kind: FileKind,
    pub session: Option<View>,
    pub evidence: Vec<String>,
    /// The reason of the `kept` event that applies, if one does.
    pub kept: Option<&'static str>,
    pub why: String,
    /// The inode of a socket that has outlived its session's owner. Its holder is yet to be named.
    #[serde(skip)]
    pub outliving_socket: Option<u32>,
}

impl Explanation {
    /// Makes the explanation of a file that belongs to no session.
    pub fn of_file(registry: &ArcStr, kind: FileKind, why: String) -> Self {
        Self {
            registry: registry.clone(),
            kind,
            session: None,
            evidence: Vec::new(),
            kept: None,
            why,
            outliving_socket: None,
        }
    }
}

/// A path that is to be explained, with what a walk along it has found.
#[derive(Clone)]
pub struct Located {
    pub path: Arc<Path>,
    pub entry: Option<DirEntryId>,
    /// The file's owner.
    pub owner: Option<u32>,
    /// The user whose files the caller may see. `None` stands for all users.
    pub viewer: Option<u32>,
}

pub type Response = Result<Success, Refusal>;

pub enum Success {
    Done,
    Claimed(Box<Claimed>),
    /// The request waits in the queue for a claim, and its real response comes through this.
    Postponed(Postponed),
    Explained(Vec<Explanation>),
}

#[derive(Clone)]
pub enum Refusal {
    /// A thread that the request needs is stuck in a filesystem.
    Stalled,
    /// The monitor is stopping, or no longer watches the registry.
    Stopping,
    /// Some files that could hold the answer have not been read.
    Behind,
    NotFound,
    /// This other session holds the claim.
    Held(Box<View>),
    /// The wait has timed out while the claim was being kept for a waiter that has yet to ask again.
    KeptForWaiter,
    /// The claim has this number of slots, and the request gives another.
    SlotsDiffer(u16),
    /// A release names no holder, and there are several.
    SeveralHolders,
    /// The request would have to wait, and too many do already.
    TooManyWaiters,
    NoSuchProcess,
    OtherUsersProcess,
    /// The descriptor that `inherit` names is no UNIX socket.
    NoInheritedSocket,
    /// The user has as many claims as this limit allows.
    TooMany(usize),
    /// The claim cannot be stored, so a restart would grant it again.
    NotStored,
    NotReaped(ReapRefusal),
    Failed(Errno),
}

/// The way back to a request's caller. Dropping it unused tells the caller that the worker has stopped.
pub struct Responder {
    sender: oneshot::Sender<Response>,
    /// The request counts against its worker's limit for as long as this is held.
    _permit: Option<OwnedSemaphorePermit>,
}

impl Responder {
    pub fn new(permit: Option<OwnedSemaphorePermit>) -> (Self, oneshot::Receiver<Response>) {
        let (sender, receiver) = oneshot::channel();
        (Self { sender, _permit: permit }, receiver)
    }

    pub fn has_caller_left(&self) -> bool {
        self.sender.is_closed()
    }

    pub fn respond(self, response: Response) {
        // This fails only if the caller has left.
        let _ = self.sender.send(response);
    }
}

/// Returns the number that stands for a claim's ticket, which may be a text of any length.
pub fn ticket_digest(ticket: &str) -> u64 {
    presenced_api::text::digest(&[ticket.as_bytes()])
}
