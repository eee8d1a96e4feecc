//! Decides which trees may lack a member, because a fork was missed or cannot be traced to the root.
//!
//! A tree that has once been incomplete stays so.

use alloc::vec::Vec;

use super::{Forest, HostView, Seeding};
use crate::{
    LINEAGE_DEPTH, Lineage, MissedForks, Process, TreeObserver,
    tree::descent::{self, Lineages, Roots},
};

impl Forest {
    pub(super) fn judge_completeness(&mut self, host: &HostView, observer: &mut impl TreeObserver) {
        // This is read after the processes, so that it covers every fork that they lack.
        let missed = observer.missed_forks();
        let roots = self.all_roots();
        let mut incomplete = Vec::new();
        for (process, root) in &self.roots {
            if root.is_complete && self.may_lack_members(*process, &roots, host, &missed, observer)
            {
                incomplete.push(*process);
            }
        }
        for process in incomplete {
            self.roots.entry(process).and_modify(|root| root.is_complete = false);
        }
    }

    fn may_lack_members(
        &self,
        process: Process,
        roots: &Roots,
        host: &HostView,
        missed: &MissedForks,
        observer: &mut impl TreeObserver,
    ) -> bool {
        let root = &self.roots[&process];
        let Some(recorded_after) = observer.recorded_after() else { return true };
        let is_in_lifetime = |tick: Option<u64>| tick.is_some_and(|tick| tick >= process.start);
        if is_in_lifetime(missed.of_anyone)
            || is_in_lifetime(missed.in_trees.get(&root.uid).copied())
        {
            return true;
        }
        if root.seeding == Seeding::Done {
            return false;
        }

        // Until now, the root's descendants have counted against the tree around it, or against none.
        // Only the users that they are likely to run as are considered, so that no other user's flood of
        // forks can make this tree incomplete.
        let own = host.running.get(&process);
        let uids = [root.uid, own.map_or(0, |lineage| lineage.uid), 0];
        let enclosing =
            own.and_then(|own| descent::enclosing_root(own, |it| self.members.get(it), roots));
        if uids.iter().any(|uid| is_in_lifetime(observer.missed_outside_trees(*uid)))
            || enclosing.is_some_and(|it| {
                is_in_lifetime(missed.in_trees.get(&self.roots[&it].uid).copied())
            })
        {
            return true;
        }
        let mut candidates = host.recorded.values().filter(|lineage| uids.contains(&lineage.uid));
        if candidates.any(|lineage| self.may_descend_unseen(lineage, process, &host.running)) {
            return true;
        }

        // The root is older than the fork probe, so /proc must have shown all of its descendants.
        if root.seeding == Seeding::Due && process.start <= recorded_after {
            let mut members = self.members.values().filter(|it| it.root == Some(process));
            return root.has_exited || !members.all(|it| observer.has_lost_no_child(it.process));
        }
        false
    }

    /// Whether a process that was not found in the tree of `root` may be in it all the same, because its
    /// list of ancestors has had no room for that root.
    fn may_descend_unseen(&self, lineage: &Lineage, root: Process, running: &Lineages) -> bool {
        let is_young = |process: &Process| process.start >= root.start;
        if !lineage.ancestors.first().is_some_and(is_young) {
            return false;
        }
        // A tree that is younger than the root is the innermost either way.
        let found_root = self.members.get(&lineage.process).and_then(|member| member.root);
        if found_root.is_some_and(|found| found == root || found.start > root.start) {
            return false;
        }
        if lineage.ancestors.len() == LINEAGE_DEPTH && !running.contains_key(&root) {
            return true;
        }
        is_young(&descent::oldest_known_ancestor(lineage, |process| running.get(process)))
    }
}
