//! Works out which tree each process is in, from what is known of its ancestors.
//!
//! A process inherits its parent's root when it is forked. That can be out of date, because a session
//! appears some time after its owner has started. So its list of ancestors is searched for roots too.

use alloc::{collections::BTreeMap, vec::Vec};

use super::{LINEAGE_DEPTH, Lineage};
use crate::Process;

/// A walk up the ancestors stops after this many steps, because a damaged state directory could make
/// a circle of them.
const STEP_LIMIT: usize = 4096;

pub(super) type Lineages = BTreeMap<Process, Lineage>;

/// The roots of all trees, each with those of its ancestors that started in the same clock tick as it did.
pub(super) type Roots<'a> = BTreeMap<Process, &'a [Process]>;

/// Returns those of the `running` processes that are in a tree, each with its innermost root.
/// `earlier` is the last result. It still counts, since a member may have forked and exited since.
pub(super) fn find_members(running: &Lineages, earlier: &Lineages, roots: &Roots) -> Lineages {
    let mut oldest_first: Vec<&Lineage> = running.values().collect();
    oldest_first.sort_by_key(|lineage| lineage.process.start);
    let mut members = Lineages::new();
    // A child can start in the same clock tick as its parent, and then may need another pass.
    let mut has_changed = true;
    while has_changed {
        has_changed = false;
        for lineage in &oldest_first {
            let member = |process: &Process| members.get(process).or_else(|| earlier.get(process));
            let root = if roots.contains_key(&lineage.process) {
                Some(lineage.process)
            } else {
                enclosing_root(lineage, member, roots)
            };
            if root.is_none() {
                continue;
            }
            let found = Lineage { root, ancestors: all_ancestors(lineage, member), ..**lineage };
            if members.get(&lineage.process) != Some(&found) {
                members.insert(lineage.process, found);
                has_changed = true;
            }
        }
    }
    members
}

/// Returns the nearest root among a process's ancestors.
pub(super) fn enclosing_root<'a>(
    lineage: &Lineage,
    member: impl Fn(&Process) -> Option<&'a Lineage>,
    roots: &Roots,
) -> Option<Process> {
    let of_ancestors = lineage.ancestors.iter().filter_map(|ancestor| member(ancestor)?.root);
    let candidates =
        lineage.root.into_iter().chain(of_ancestors).chain(lineage.ancestors.iter().copied());
    let mut nearest: Option<Process> = None;
    for root in candidates.filter(|root| *root != lineage.process && roots.contains_key(root)) {
        if nearest.is_none_or(|nearest| is_known_to_descend(root, nearest, lineage, roots)) {
            nearest = Some(root);
        }
    }
    nearest
}

/// Whether `root` is known to descend from `other`. Both are ancestors in this lineage, so the younger
/// one does. If they started in the same tick, only a list of ancestors can tell.
fn is_known_to_descend(root: Process, other: Process, lineage: &Lineage, roots: &Roots) -> bool {
    if root.start != other.start {
        return root.start > other.start;
    }
    let mut above_root = lineage.ancestors.iter().skip_while(|ancestor| **ancestor != root).skip(1);
    roots[&root].contains(&other) || above_root.any(|ancestor| *ancestor == other)
}

/// Returns a process's ancestors, continued with those of the last one if there is room.
fn all_ancestors<'a>(
    lineage: &Lineage,
    member: impl Fn(&Process) -> Option<&'a Lineage>,
) -> Vec<Process> {
    let mut ancestors = lineage.ancestors.clone();
    if let Some(last) = lineage.ancestors.last().and_then(member) {
        ancestors.extend(&last.ancestors);
        ancestors.truncate(LINEAGE_DEPTH);
    }
    ancestors
}

/// Returns the oldest ancestor that can be reached from a process through the lineages that `find`
/// knows. Nothing is known of that one's own ancestors.
pub(super) fn oldest_known_ancestor<'a>(
    mut lineage: &'a Lineage,
    find: impl Fn(&Process) -> Option<&'a Lineage>,
) -> Process {
    let mut oldest = lineage.process;
    for _ in 0..STEP_LIMIT {
        if let Some(last) = lineage.ancestors.last()
            && last.start <= oldest.start
        {
            oldest = *last;
        }
        match lineage.ancestors.iter().rev().find_map(&find) {
            Some(ancestor) => lineage = ancestor,
            None => break,
        }
    }
    oldest
}
