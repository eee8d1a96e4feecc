//! Decides which members of a tree may really belong to a living session inside it.
//!
//! /proc shows a process's parent, which need not be the process that forked it: an ancestor can adopt
//! it, and `CLONE_PARENT` skips a generation. So where forks were missed, a process of a nested session
//! can seem to be the outer session's. It must not be killed with that one's orphans.

use alloc::{collections::BTreeMap, vec::Vec};

use super::{Forest, HostView, Root};
use crate::{Process, tree::descent};

/// A root's parents are followed for this many generations, to find the trees around it.
const GENERATIONS: usize = 64;

impl Forest {
    /// Adds to each root the trees that it is now seen to be inside of.
    pub(super) fn note_enclosing_trees(&mut self, host: &HostView) {
        let roots = self.all_roots();
        let mut found = Vec::new();
        for process in roots.keys() {
            let Some(own) = host.running.get(process) else { continue };
            let recorded = descent::enclosing_root(own, |it| self.members.get(it), &roots);
            let parents =
                core::iter::successors(host.parents.get(process), |it| host.parents.get(it));
            let shown = parents.take(GENERATIONS).filter_map(|it| self.members.get(it)?.root);
            found.extend(recorded.into_iter().chain(shown).map(|outer| (*process, outer)));
        }
        for (inner, outer) in found {
            if let Some(root) = self.roots.get_mut(&inner) {
                root.enclosing.insert(outer);
            }
        }
    }

    /// The trees inside one that has been dropped are still inside those around it.
    pub(super) fn pass_on_enclosing_trees(&mut self, dropped: &BTreeMap<Process, Root>) {
        for root in self.roots.values_mut() {
            let mut to_visit = Vec::from_iter(root.enclosing.iter().copied());
            while let Some(outer) = to_visit.pop() {
                for next in dropped.get(&outer).into_iter().flat_map(|it| &it.enclosing) {
                    if root.enclosing.insert(*next) {
                        to_visit.push(*next);
                    }
                }
            }
            root.enclosing.retain(|outer| !dropped.contains_key(outer));
        }
    }

    /// Sets each root's `doubtful_from`.
    pub(super) fn judge_nesting(&mut self) {
        let is_living = |root: &Root| {
            !root.has_exited || root.sessions.iter().any(|it| !self.sessions[it].has_ended)
        };
        let any_inside = self.oldest_inside(is_living);
        let incomplete_inside = self.oldest_inside(|root| !root.is_complete && is_living(root));
        for (process, root) in &mut self.roots {
            let oldest = if root.is_complete { &incomplete_inside } else { &any_inside };
            root.doubtful_from = oldest.get(process).copied();
        }
    }

    /// Returns for each tree the start time of the oldest wanted root inside it, at any depth.
    fn oldest_inside(&self, is_wanted: impl Fn(&Root) -> bool) -> BTreeMap<Process, u64> {
        let mut wanted = Vec::from_iter(self.roots.iter().filter(|(_, root)| is_wanted(root)));
        wanted.sort_by_key(|(process, _)| process.start);
        let mut oldest = BTreeMap::new();
        for (inner, root) in wanted {
            let mut to_visit = Vec::from_iter(&root.enclosing);
            while let Some(outer) = to_visit.pop() {
                if !oldest.contains_key(outer) {
                    oldest.insert(*outer, inner.start);
                    to_visit.extend(self.roots.get(outer).into_iter().flat_map(|it| &it.enclosing));
                }
            }
        }
        oldest
    }
}
