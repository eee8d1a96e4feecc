//! The processes in a session's tree, as `GET /v1/processes` and the `orphans` event show them.
//!
//! A *tree* is a session's owner with all of its descendants. An *orphan* is a member that still runs
//! after the owner has exited.

use arcstr::ArcStr;
use serde::{Deserialize, Serialize};

use crate::Label;

/// An `orphans` event lists at most this many processes.
pub const ORPHANS_IN_EVENT: usize = 32;

/// One member of a tree. `None` stands for what could not be read, or what the reader may not know.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TreeProcess {
    pub registry: ArcStr,
    pub id: ArcStr,
    pub generation: u64,
    pub pid: u32,
    pub ppid: Option<u32>,
    pub uid: Option<u32>,
    pub comm: Option<String>,
    /// When it started, in clock ticks since boot. That tells it from a later process with this pid.
    pub start_ticks: Option<u64>,
    pub rss_bytes: Option<u64>,
    /// The addresses at which it listens, such as `tcp:127.0.0.1:3000`.
    pub listening: Option<Vec<String>>,
    pub orphan: bool,
    /// Why `kill-orphans` leaves it alone.
    pub spared: Option<Label>,
}

impl TreeProcess {
    /// Returns the process as this user may see it. Of another user's process, that is only the pid.
    pub fn redacted_for(self, uid: u32) -> Self {
        if self.uid == Some(uid) {
            return self;
        }
        let Self { registry, id, generation, pid, orphan, .. } = self;
        Self { registry, id, generation, pid, orphan, ..Self::default() }
    }
}

/// A process in a listing. A command line can hold secrets, so only this type has one, and no event does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedProcess {
    #[serde(flatten)]
    pub process: TreeProcess,
    pub command: Option<String>,
    /// The CPU time that it has used.
    pub cpu_ms: Option<u64>,
    /// The CPU time of the children that it has waited for, which are no longer listed themselves.
    pub children_cpu_ms: Option<u64>,
}

impl ListedProcess {
    /// Lists a process whose details could not be read, or are not for this reader.
    pub fn without_details(process: TreeProcess) -> Self {
        Self { process, command: None, cpu_ms: None, children_cpu_ms: None }
    }
}

/// The reply to `GET /v1/processes`.
#[derive(Clone, Debug, Deserialize)]
pub struct Processes {
    /// This is false if a fork may have been missed.
    pub complete: bool,
    /// The inode number of the pid namespace in which the pids have their meaning.
    pub pid_namespace: u64,
    pub processes: Vec<ListedProcess>,
}

/// The fields of an `orphans` event.
#[derive(Clone, Debug, Serialize)]
pub struct Orphans {
    pub count: u64,
    pub rss_bytes: u64,
    /// The part of `rss_bytes` that is in processes of another user than the session's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub other_users_rss_bytes: Option<u64>,
    pub complete: bool,
    pub processes: Vec<TreeProcess>,
}
