//! The monitor's side of the fork probe: reading what it has recorded, and telling it which tree a process
//! is in.
//!
//! The probe counts each entry against a *quota*. Each user who has trees gets a quota of their own here,
//! so that only they are affected when they have too many processes.

use std::{collections::BTreeMap, fs::File, sync::Arc};

use aya::maps::{Array, HashMap, MapData};
use parking_lot::RwLock;
use presenced_core::{LINEAGE_DEPTH, Lineage, Process};
use presenced_ebpf::{
    self as ebpf, ANCESTOR_SLOTS, ProcessKey, QUOTAS, QUOTAS_OUTSIDE_TREES, QuotaUsage,
    quota_outside_trees,
};
use rustix::io::Result;
use zerocopy::transmute;

use super::{drops::recursion_misses, key_of, process_with};
use crate::sys::raw;

const _: () = assert!(LINEAGE_DEPTH == ANCESTOR_SLOTS);

// With these flags, an update of a map only adds an entry, or only replaces one.
const BPF_NOEXIST: u64 = 1;
const BPF_EXIST: u64 = 2;

type LineageMap = HashMap<MapData, ProcessKey, [u8; size_of::<ebpf::Lineage>()]>;
type UsageMap = Array<MapData, [u8; size_of::<QuotaUsage>()]>;

/// A handle with which any thread can look up one process. No other lock is taken under its lock.
#[derive(Clone)]
pub struct LineageReader(Arc<RwLock<LineageMap>>);

impl LineageReader {
    pub fn get(&self, process: Process) -> Option<Lineage> {
        decode(self.entry(process)?)
    }

    fn entry(&self, process: Process) -> Option<ebpf::Lineage> {
        let bytes = self.0.read().get(&key_of(process), 0).ok()?;
        Some(transmute!(bytes))
    }
}

pub struct ForkProbe {
    pub lineages: LineageReader,
    usage: UsageMap,
    allowances: Array<MapData, i64>,
    /// These are the fdinfo files of the programs that run at a fork and at an exit.
    fdinfo_files: [File; 2],
    /// The quota of each user's trees.
    quotas: BTreeMap<u32, u32>,
    limit: i64,
    /// For each quota, how many more entries we have added than deleted. The probe counts only its own.
    own_entries: BTreeMap<u32, i64>,
}

impl ForkProbe {
    pub(super) fn new(
        lineages: LineageMap,
        usage: UsageMap,
        allowances: Array<MapData, i64>,
        fdinfo_files: [File; 2],
    ) -> Self {
        Self {
            lineages: LineageReader(Arc::new(RwLock::new(lineages))),
            usage,
            allowances,
            fdinfo_files,
            quotas: BTreeMap::new(),
            limit: 0,
            own_entries: BTreeMap::new(),
        }
    }

    /// Sets how many processes each user's trees may have.
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit.try_into().unwrap_or(i64::MAX);
        for quota in Vec::from_iter(self.quotas.values().copied()) {
            self.count(quota, 0);
        }
    }

    pub fn read_all(&self) -> Result<Vec<Lineage>> {
        let entries = raw::map_values(&self.lineages.0.read())?;
        Ok(entries.into_iter().filter_map(|bytes| decode(transmute!(bytes))).collect())
    }

    /// Adds or replaces a process's entry, for a tree of this user's or for none. Returns whether the
    /// entry is new, or `None` if it could not be written.
    pub fn write(&mut self, lineage: &Lineage, user: Option<u32>) -> Option<bool> {
        let mut entry = ebpf::Lineage {
            process: key_of(lineage.process),
            root: lineage.root.map_or(0, key_of),
            uid: lineage.uid,
            quota: user.map_or(quota_outside_trees(lineage.uid), |uid| self.quota_of(uid)),
            ancestors: [0; ANCESTOR_SLOTS],
        };
        for (slot, ancestor) in entry.ancestors.iter_mut().zip(&lineage.ancestors) {
            *slot = key_of(*ancestor);
        }
        let earlier = self.lineages.entry(lineage.process);
        let flag = if earlier.is_some() { BPF_EXIST } else { BPF_NOEXIST };
        let bytes: [u8; size_of::<ebpf::Lineage>()] = transmute!(entry);
        self.lineages.0.write().insert(entry.process, bytes, flag).ok()?;
        if let Some(earlier) = earlier {
            self.count(earlier.quota, -1);
        }
        self.count(entry.quota, 1);
        Some(earlier.is_none())
    }

    /// Deletes the entry of a process whose exit the probe has not seen.
    pub fn delete(&mut self, process: Process) {
        if let Some(entry) = self.lineages.entry(process)
            && self.lineages.0.write().remove(&entry.process).is_ok()
        {
            self.count(entry.quota, -1);
        }
    }

    /// If there are more users than quotas, some share one.
    fn quota_of(&mut self, uid: u32) -> u32 {
        let next =
            self.quotas.len() as u32 % (QUOTAS - QUOTAS_OUTSIDE_TREES) + QUOTAS_OUTSIDE_TREES;
        let quota = *self.quotas.entry(uid).or_insert(next);
        // The allowance must be there before the first entry is, since that process may fork at once.
        self.count(quota, 0);
        quota
    }

    fn count(&mut self, quota: u32, change: i64) {
        let own_entries = self.own_entries.entry(quota).or_default();
        *own_entries += change;
        let limit = if quota < QUOTAS_OUTSIDE_TREES { 0 } else { self.limit };
        // A write to an array fails only for an index that it does not have.
        let _ = self.allowances.set(quota, limit.saturating_sub(*own_entries), 0);
    }

    /// Returns a number that changes whenever a process in any tree forks or exits.
    pub fn activity(&self) -> u64 {
        let usages = self.quotas.values().filter_map(|quota| self.usage_of(*quota));
        usages.fold(0, |sum, it| sum.wrapping_add(it.added + it.deleted).wrapping_add(it.last_lost))
    }

    /// Returns the start time of the last process that each user's trees had no room for.
    pub fn last_lost_in_trees(&self) -> BTreeMap<u32, u64> {
        self.quotas
            .iter()
            .filter_map(|(uid, quota)| Some((*uid, self.last_lost(*quota)?)))
            .collect()
    }

    pub fn last_lost_outside_trees(&self, uid: u32) -> Option<u64> {
        self.last_lost(quota_outside_trees(uid))
    }

    fn last_lost(&self, quota: u32) -> Option<u64> {
        Some(process_with(self.usage_of(quota)?.last_lost)?.start)
    }

    fn usage_of(&self, quota: u32) -> Option<QuotaUsage> {
        let bytes = self.usage.get(&quota, 0).ok()?;
        Some(transmute!(bytes))
    }

    /// Returns how often the kernel has skipped the probe for a fork, and how often for an exit.
    pub fn skipped_runs(&self) -> [u64; 2] {
        self.fdinfo_files.each_ref().map(|file| recursion_misses(file).unwrap_or(0))
    }
}

fn decode(entry: ebpf::Lineage) -> Option<Lineage> {
    Some(Lineage {
        process: process_with(entry.process)?,
        root: process_with(entry.root),
        uid: entry.uid,
        ancestors: entry.ancestors.into_iter().map_while(process_with).collect(),
    })
}
