//! The fork probe, which records where each new process comes from, and the probe that forgets a
//! process when it exits. They wake nobody: the monitor reads the map when it needs to.
//!
//! A *tree* is a session's owner, which is its *root*, with all of its descendants. The monitor writes
//! the root into the owner's entry, and each child copies it from its parent. Processes that are in no
//! tree are recorded too. A program may start a daemon before it announces its session, and by then
//! /proc shows init as that daemon's parent.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    helpers::{bpf_get_current_task, bpf_get_current_uid_gid},
    macros::{btf_tracepoint, map},
    maps::{Array, HashMap},
    programs::BtfTracePointContext,
};
use presenced_ebpf::{
    ANCESTOR_SLOTS, LIMIT_OUTSIDE_TREES, LINEAGE_LIMIT, Lineage, PID_BITS, ProcessKey, QUOTAS,
    QUOTAS_OUTSIDE_TREES, QuotaUsage, quota_outside_trees,
};

use crate::kernel::{field, process_of};

/// The key has the process's start time. So if an exit is missed, the entry that stays behind cannot
/// pass to a stranger who gets the same pid.
#[map]
static LINEAGES: HashMap<ProcessKey, Lineage> =
    HashMap::with_max_entries(LINEAGE_LIMIT, BPF_F_NO_PREALLOC);

#[map]
static USAGE: Array<QuotaUsage> = Array::with_max_entries(QUOTAS, 0);

/// For each quota, how many more entries the probes may add than they have deleted. Only the monitor
/// writes here. For a quota outside trees, `LIMIT_OUTSIDE_TREES` is added to this.
#[map]
static ALLOWANCES: Array<i64> = Array::with_max_entries(QUOTAS, 0);

/// This probe runs in the parent, before the child can run.
#[btf_tracepoint(function = "sched_process_fork")]
fn fork(ctx: BtfTracePointContext) -> u32 {
    record_child(ctx.arg(0), ctx.arg(1));
    0
}

#[btf_tracepoint(function = "sched_process_exit")]
fn forget(_ctx: BtfTracePointContext) -> u32 {
    forget_current_process();
    0
}

/// Returns the root of the tree that this process is in, or 0.
#[inline(always)]
pub fn root_of(process: ProcessKey) -> ProcessKey {
    // SAFETY: the verifier keeps a map value valid until the program returns.
    unsafe { LINEAGES.get(process) }.map_or(0, |lineage| lineage.root)
}

#[inline(always)]
fn record_child(parent_task: u64, child_task: u64) -> Option<()> {
    let parent = process_of(parent_task)?;
    let process = process_of(child_task)?;
    let is_new_thread = (parent ^ process) & ((1 << PID_BITS) - 1) == 0;
    if is_new_thread {
        return None;
    }
    let uid = bpf_get_current_uid_gid() as u32;
    let mut child = Lineage { process, uid, quota: quota_outside_trees(uid), ..Lineage::default() };
    child.ancestors[0] = parent;
    if let Some(inherited) = copy_of(parent) {
        let left_out = ancestor_to_leave_out(&inherited);
        for index in 0..ANCESTOR_SLOTS - 1 {
            child.ancestors[index + 1] = if index < left_out {
                inherited.ancestors[index]
            } else {
                inherited.ancestors[index + 1]
            };
        }
        if inherited.root != 0 {
            child.root = inherited.root;
            child.quota = inherited.quota;
        }
    }

    let mut allowance = *ALLOWANCES.get(child.quota)?;
    if child.quota < QUOTAS_OUTSIDE_TREES {
        allowance += LIMIT_OUTSIDE_TREES;
    }
    // SAFETY: the value is valid until the program returns. Other CPUs only store whole words in it.
    let usage = unsafe { &mut *USAGE.get_ptr_mut(child.quota)? };
    let has_room = (usage.added.wrapping_sub(usage.deleted) as i64) < allowance;
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy takes scarce stack")]
    if has_room && LINEAGES.insert(process, &child, 0).is_ok() {
        increment(&mut usage.added);
    } else {
        usage.last_lost = process;
    }
    Some(())
}

/// Returns the index of the parent's ancestor for which the child has no room. Only a living process can
/// still become a root, so one that has exited goes first. The last may be older than this probe, and
/// then has no entry either way.
#[inline(always)]
fn ancestor_to_leave_out(parent: &Lineage) -> usize {
    const LAST: usize = ANCESTOR_SLOTS - 1;
    if parent.ancestors[LAST] == 0 {
        return LAST;
    }
    for index in (0..LAST).rev() {
        let ancestor = parent.ancestors[index];
        if ancestor != parent.root && LINEAGES.get_ptr(ancestor).is_none() {
            return index;
        }
    }
    LAST
}

/// Returns a copy of a process's entry.
///
/// If the monitor replaces the entry during the copy, the kernel may give its memory to another
/// process's entry at once. That overwrites the first field first, which is how it is noticed.
#[inline(always)]
fn copy_of(process: ProcessKey) -> Option<Lineage> {
    for _attempt in 0..2 {
        let entry = LINEAGES.get_ptr(process)?;
        // SAFETY: the verifier keeps a map value valid until the program returns.
        unsafe {
            let copy = entry.read_volatile();
            if (&raw const (*entry).process).read_volatile() == process {
                return Some(copy);
            }
        }
    }
    None
}

/// Runs in every exiting thread.
#[inline(always)]
fn forget_current_process() -> Option<()> {
    // SAFETY: the helper takes no arguments.
    let task = unsafe { bpf_get_current_task() };
    let signal: u64 = field!(task, task_signal)?;
    let live_threads: u32 = field!(signal, signal_live)?;
    if live_threads != 0 {
        return None;
    }
    let process = process_of(task)?;
    // SAFETY: the verifier keeps a map value valid until the program returns.
    let quota = unsafe { LINEAGES.get(process) }?.quota;
    // Racing threads can all get this far, and only one of them deletes the entry.
    LINEAGES.remove(process).ok()?;
    // SAFETY: as in `record_child`.
    increment(unsafe { &mut (*USAGE.get_ptr_mut(quota)?).deleted });
    Some(())
}

#[inline(always)]
fn increment(counter: &mut u64) {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, 1) };
}
