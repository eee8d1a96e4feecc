//! The values of the maps with which the fork probe records who descends from whom.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ProcessKey;

/// The probes record this many of a process's ancestors.
pub const ANCESTOR_SLOTS: usize = 8;

/// The fork probe records at most this many processes, of all users together.
pub const LINEAGE_LIMIT: u32 = 1 << 17;

/// Each recorded process counts against a quota, so that no user can fill the map. The first quotas are
/// for the processes that are in no tree, and the monitor gives each of the rest to one user's trees.
pub const QUOTAS: u32 = 4096;
pub const QUOTAS_OUTSIDE_TREES: u32 = 1024;

/// Each quota for processes that are in no tree allows this many.
pub const LIMIT_OUTSIDE_TREES: i64 = 1 << 14;

/// Returns the quota for this user's processes that are in no tree.
#[inline(always)]
pub fn quota_outside_trees(uid: u32) -> u32 {
    uid % QUOTAS_OUTSIDE_TREES
}

/// Where one process comes from. This is the value of the `LINEAGES` map.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Lineage {
    /// This repeats the map's key. It must stay first: see `forks::copy_of` in the probes.
    pub process: ProcessKey,
    /// The root of the tree that it is in, or 0. A child gets its parent's.
    pub root: ProcessKey,
    /// The real uid with which it was forked.
    pub uid: u32,
    pub quota: u32,
    /// The process that forked it, the one that forked that, and so on. They stay here when they exit,
    /// but a full list that is passed to a child drops those first. The unused slots come last, and are 0.
    pub ancestors: [ProcessKey; ANCESTOR_SLOTS],
}

/// The value of the `USAGE` array, whose index is a quota. Only the probes write there.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct QuotaUsage {
    /// How many entries the probes have added to `LINEAGES`, and how many they have deleted.
    pub added: u64,
    pub deleted: u64,
    /// The last process that could not be recorded, or 0.
    pub last_lost: ProcessKey,
}
