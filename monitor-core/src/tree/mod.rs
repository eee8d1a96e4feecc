//! Decides which processes belong to which session, which of them are orphans, and which orphans may be
//! killed.
//!
//! A session's *tree* is its owner, which is the tree's *root*, and every process that descends from
//! that by `fork`. An *orphan* is a member that still runs after the owner has exited. Trees can be
//! nested and can cross from one user to another, so one [`Forest`] has them all, apart from the engines.
//!
//! | File | Decides |
//! |---|---|
//! | `forest/` | which trees there are, whether each is complete, and when its orphans are reported |
//! | `descent.rs` | which tree a process is in |
//! | `spare.rs` | which orphans someone may still want |
//! | `kill.rs` | what `kill-orphans` sends to the others, and when it is done |
//!
//! # Why no stranger is killed
//!
//! 1. A process is in a tree only if a chain of forks or of parents leads from it to the root. Each link
//!    has a start time, so a reused pid breaks the chain. Names and ages never count.
//! 2. A member is an orphan only once the root's exit is proven.
//! 3. An orphan is spared whenever a reason to spare it cannot be ruled out.

mod descent;
mod forest;
mod kill;
mod spare;

use alloc::{collections::BTreeMap, vec::Vec};

use serde::{Deserialize, Serialize};

pub use self::{
    forest::{Forest, Member, StoredForest, Tree, TreeTerms},
    kill::{KillPlan, KillSignal, KillStep, ListedOrphan},
    spare::{Examined, Sockets, Spared, who_is_spared},
};
use crate::{OsError, Process};

/// The number of a session's first event, which no other session has.
pub type Generation = u64;

/// A [`Lineage`] has at most this many ancestors.
pub const LINEAGE_DEPTH: usize = 8;

/// Where one running process comes from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    pub process: Process,
    /// The root of the tree that it is in, as far as that is known.
    pub root: Option<Process>,
    /// The uid with which it was forked.
    pub uid: u32,
    /// Its nearest ancestors, living or not, with the parent first. Some that had exited are left
    /// out of a list that is full, and of one that comes from /proc.
    pub ancestors: Vec<Process>,
}

/// The last forks that the kernel's fork probe has missed, each as a start time in clock ticks.
#[derive(Clone, Debug, Default)]
pub struct MissedForks {
    /// The kernel skipped the probe, and does not say for whom.
    pub of_anyone: Option<u64>,
    /// The trees of the user with this uid had reached their limit.
    pub in_trees: BTreeMap<u32, u64>,
}

/// How a [`Forest`] looks at the host.
pub trait TreeObserver {
    /// Returns the start time after which the fork probe has seen processes start, or `None` if there
    /// is no such probe.
    fn recorded_after(&self) -> Option<u64>;
    /// Returns what the fork probe has recorded of the processes that run now.
    fn recorded(&mut self) -> Result<Vec<Lineage>, OsError>;
    /// Returns every running process in /proc, each with its parent as its one ancestor.
    fn scan(&mut self) -> Result<Vec<Lineage>, OsError>;
    /// Whether the process is proven to have exited.
    fn has_exited(&mut self, process: Process) -> bool;
    /// Whether the process is known never to have had a child that has exited. If so, none of its
    /// grandchildren can have been given another parent.
    fn has_lost_no_child(&mut self, process: Process) -> bool;
    fn missed_forks(&mut self) -> MissedForks;
    /// Returns when a fork was last missed because this user had too many processes in no tree.
    fn missed_outside_trees(&mut self, uid: u32) -> Option<u64>;
    /// Tells the fork probe the lineage of a process, whose children then inherit it. `user` has the
    /// tree. Returns false if the process runs and the probe could not be told.
    fn mark(&mut self, lineage: &Lineage, user: Option<u32>) -> bool;
}

/// Whether a session's owner may be the root of a tree. A service manager can hold a socket for a
/// program that it has not started yet, and the rest of the host is not that program's to answer for.
pub fn may_be_root(pid: u32, comm: &str) -> bool {
    const SERVICE_MANAGERS: [&str; 8] =
        ["systemd", "init", "inetd", "xinetd", "runsvdir", "s6-svscan", "supervisord", "dinit"];
    pid != 1 && !SERVICE_MANAGERS.contains(&comm)
}
