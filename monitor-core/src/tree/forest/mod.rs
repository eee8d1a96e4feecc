//! The [`Forest`] has the trees of all sessions.
//!
//! Its caller tells it of sessions, and calls [`Forest::update`] whenever processes may have come or
//! gone. A tree outlasts its session, for as long as any of its members runs.

mod completeness;
mod nesting;

use alloc::{
    collections::{BTreeMap, BTreeSet},
    vec::Vec,
};
use core::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Generation, Lineage, TreeObserver,
    descent::{self, Lineages, Roots},
};
use crate::{Moment, OsError, Process};

/// A tree is dropped once it has seemed empty for this long. One look is not enough, because a process
/// that forks and exits at the right moment can slip through it.
const EMPTY_FOR: Duration = Duration::from_secs(1);

/// What the forest needs to know of a session.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TreeTerms {
    pub uid: u32,
    pub owner: Process,
    /// How long after the owner's exit its orphans are reported.
    pub orphans_after: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Followed {
    terms: TreeTerms,
    /// Its owner and its earlier owners, for as long as their trees have members.
    roots: BTreeSet<Process>,
    has_ended: bool,
    /// Its orphans have been reported, or there were none.
    is_reported: bool,
    #[serde(skip)]
    is_being_reported: bool,
    /// When its owner was first known to have exited.
    #[serde(skip)]
    owner_exited_at: Option<Moment>,
    /// An earlier owner's tree has been dropped, and was not complete.
    #[serde(skip)]
    has_missed_forks: bool,
}

/// A root may have forked before its tree was followed. This says how far the search for those
/// descendants has come.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Seeding {
    /// The root's descendants have not been looked for yet.
    Due,
    /// Some were found and marked in the last update. They may have forked just before that.
    UnderWay,
    Done,
}

#[derive(Debug)]
struct Root {
    /// Its members count against this user's limit.
    uid: u32,
    /// One process can own several sessions, which then share its tree.
    sessions: BTreeSet<Generation>,
    /// The root's ancestors that started in the same clock tick as it did. Their start times cannot show
    /// that their trees are around this one.
    same_tick_ancestors: Vec<Process>,
    /// The roots of the trees that this one has been seen to be inside of.
    enclosing: BTreeSet<Process>,
    /// The members that started at this time or later may be those of a living session inside the tree.
    doubtful_from: Option<u64>,
    seeding: Seeding,
    is_complete: bool,
    has_exited: bool,
    empty_since: Option<Moment>,
}

/// The processes that are listed under one session.
#[derive(Clone, Debug, PartialEq)]
pub struct Tree {
    pub generation: Generation,
    /// This is false if a fork may have been missed.
    pub is_complete: bool,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub lineage: Lineage,
    pub is_orphan: bool,
    /// Every session that has this process in its tree has ended. One can go on after its owner's exit,
    /// as when a child keeps its socket open.
    pub has_session_ended: bool,
    /// Forks have been missed, and it may descend from the owner of a living session inside this tree.
    pub may_be_nested: bool,
}

/// What a forest stores for the next run of the monitor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredForest {
    sessions: BTreeMap<Generation, Followed>,
    members: Vec<Lineage>,
    /// Each pair has a root, and the root of a tree around it.
    nesting: Vec<(Process, Process)>,
}

/// What one update has read of the host.
struct HostView {
    running: Lineages,
    /// Those of the running processes that the fork probe has recorded.
    recorded: Lineages,
    /// Each process's present parent, if /proc was read.
    parents: BTreeMap<Process, Process>,
}

#[derive(Debug, Default)]
pub struct Forest {
    sessions: BTreeMap<Generation, Followed>,
    roots: BTreeMap<Process, Root>,
    /// The members of all trees, as of the last update.
    members: Lineages,
    /// The sessions whose trees have emptied since the caller last asked, and whether each was complete.
    finished: Vec<(Generation, bool)>,
}

impl Forest {
    /// Nothing followed the forks while the monitor was down, so no restored tree is complete.
    pub fn restore(stored: StoredForest) -> Self {
        let mut forest = Self::default();
        for (generation, session) in &stored.sessions {
            for process in &session.roots {
                forest.add_root(*process, session.terms.uid, *generation).is_complete = false;
            }
        }
        for (inner, outer) in stored.nesting {
            if let Some(root) = forest.roots.get_mut(&inner) {
                root.enclosing.insert(outer);
            }
        }
        forest.sessions = stored.sessions;
        forest.members = stored.members.into_iter().map(|it| (it.process, it)).collect();
        forest
    }

    pub fn stored(&self) -> StoredForest {
        let members = self.members.values().cloned().collect();
        let mut nesting = Vec::new();
        for (inner, root) in &self.roots {
            nesting.extend(root.enclosing.iter().map(|outer| (*inner, *outer)));
        }
        StoredForest { sessions: self.sessions.clone(), members, nesting }
    }

    /// Follows a session's tree. If the session had another owner, that one's tree stays its own too.
    pub fn follow(&mut self, generation: Generation, terms: TreeTerms) {
        self.add_root(terms.owner, terms.uid, generation);
        let session = self.sessions.entry(generation).or_insert(Followed {
            terms,
            roots: BTreeSet::new(),
            has_ended: false,
            is_reported: false,
            is_being_reported: false,
            owner_exited_at: None,
            has_missed_forks: false,
        });
        if session.terms.owner != terms.owner {
            session.owner_exited_at = None;
        }
        session.terms = terms;
        session.roots.insert(terms.owner);
    }

    fn add_root(&mut self, process: Process, uid: u32, generation: Generation) -> &mut Root {
        let root = self.roots.entry(process).or_insert(Root {
            uid,
            sessions: BTreeSet::new(),
            same_tick_ancestors: Vec::new(),
            enclosing: BTreeSet::new(),
            doubtful_from: None,
            seeding: Seeding::Due,
            is_complete: true,
            has_exited: false,
            empty_since: None,
        });
        root.sessions.insert(generation);
        root
    }

    /// Stops following a session. Its trees go too, unless another session shares them.
    pub fn unfollow(&mut self, generation: Generation) {
        let Some(session) = self.sessions.remove(&generation) else { return };
        for process in session.roots {
            let Some(root) = self.roots.get_mut(&process) else { continue };
            root.sessions.remove(&generation);
            if !root.sessions.is_empty() {
                continue;
            }
            let dropped = BTreeMap::from_iter(self.roots.remove_entry(&process));
            self.pass_on_enclosing_trees(&dropped);
            // Its members now belong to the tree around it, if their ancestors still show which that is.
            for (other, root) in &mut self.roots {
                if other.start <= process.start {
                    root.is_complete = false;
                }
            }
        }
    }

    pub fn note_ended(&mut self, generation: Generation) {
        if let Some(session) = self.sessions.get_mut(&generation) {
            session.has_ended = true;
        }
    }

    /// Notes that the kernel has reported this owner's exit. /proc shows that only once the process's
    /// memory has been freed.
    pub fn note_exit(&mut self, owner: Process) {
        if let Some(root) = self.roots.get_mut(&owner) {
            root.has_exited = true;
        }
    }

    /// Finds the members of every tree. `limit` is how many one user's trees may have together. If the
    /// host cannot be read, nothing changes.
    pub fn update(
        &mut self,
        observer: &mut impl TreeObserver,
        limit: usize,
        now: Moment,
    ) -> Result<(), OsError> {
        let mut host = self.read_host(observer)?;
        for (process, root) in &mut self.roots {
            if let Some(own) = host.running.get(process) {
                let is_same_tick = |ancestor: &&Process| ancestor.start == process.start;
                root.same_tick_ancestors =
                    own.ancestors.iter().filter(is_same_tick).copied().collect();
            } else if !root.has_exited {
                root.has_exited = observer.has_exited(*process);
            }
            if root.has_exited {
                host.running.remove(process);
            }
        }
        self.members = descent::find_members(&host.running, &self.members, &self.all_roots());
        self.note_enclosing_trees(&host);
        self.enforce_limit(limit);
        self.judge_completeness(&host, observer);
        self.mark_members(&host.recorded, observer);
        self.note_owner_exits(now);
        self.drop_superseded_sessions();
        self.drop_excess_sessions(limit);
        self.drop_empty_trees(now);
        self.judge_nesting();
        Ok(())
    }

    fn all_roots(&self) -> Roots<'_> {
        self.roots.iter().map(|(process, root)| (*process, &root.same_tick_ancestors[..])).collect()
    }

    fn read_host(&self, observer: &mut impl TreeObserver) -> Result<HostView, OsError> {
        let by_process = |lineages: Vec<Lineage>| -> Lineages {
            lineages.into_iter().map(|lineage| (lineage.process, lineage)).collect()
        };
        let mut recorded = by_process(observer.recorded()?);
        let recorded_after = observer.recorded_after();
        let needs_scan = |(process, root): (&Process, &Root)| {
            let is_recorded = recorded.contains_key(process)
                && recorded_after.is_some_and(|tick| process.start > tick);
            root.seeding == Seeding::Due && !is_recorded
        };
        let mut running = Lineages::new();
        let mut parents = BTreeMap::new();
        let must_poll = recorded_after.is_none() && !self.roots.is_empty();
        if must_poll || self.roots.iter().any(needs_scan) {
            running = by_process(observer.scan()?);
            for (process, lineage) in &mut running {
                parents.extend(lineage.ancestors.first().map(|parent| (*process, *parent)));
                // What is remembered of a member is more than /proc still shows.
                if let Some(remembered) = self.members.get(process) {
                    lineage.clone_from(remembered);
                }
            }
            recorded = by_process(observer.recorded()?);
        }
        running.extend(recorded.clone());
        Ok(HostView { running, recorded, parents })
    }

    /// Drops the youngest members of a user who has too many. A root always stays.
    fn enforce_limit(&mut self, limit: usize) {
        if self.members.len() <= limit {
            return;
        }
        let mut by_user = BTreeMap::<u32, Vec<Process>>::new();
        for lineage in self.members.values() {
            by_user.entry(self.root_of(lineage).uid).or_default().push(lineage.process);
        }
        by_user.retain(|_, processes| processes.len() > limit);
        for processes in by_user.values_mut() {
            processes.sort_by_key(|process| (!self.roots.contains_key(process), process.start));
            for process in &processes[limit..] {
                if !self.roots.contains_key(process) {
                    self.members.remove(process);
                }
            }
        }
        for root in self.roots.values_mut() {
            if by_user.contains_key(&root.uid) {
                root.is_complete = false;
            }
        }
    }

    fn root_of(&self, member: &Lineage) -> &Root {
        &self.roots[&member.root.expect("a member has a root")]
    }

    /// Corrects the fork probe's entries, so that new children inherit the right root.
    fn mark_members(&mut self, recorded: &Lineages, observer: &mut impl TreeObserver) {
        let mut marked_in = BTreeSet::new();
        let mut failed_in = BTreeSet::new();
        if observer.recorded_after().is_some() {
            for (process, member) in &self.members {
                if recorded.get(process) != Some(member) {
                    marked_in.extend(member.root);
                    if !observer.mark(member, Some(self.root_of(member).uid)) {
                        failed_in.extend(member.root);
                    }
                }
            }
        }
        for lineage in recorded.values() {
            if lineage.root.is_some_and(|root| !self.roots.contains_key(&root))
                && !self.members.contains_key(&lineage.process)
            {
                observer.mark(&Lineage { root: None, ..lineage.clone() }, None);
            }
        }
        for (process, root) in &mut self.roots {
            if failed_in.contains(process) {
                root.is_complete = false;
            }
            if root.seeding == Seeding::Done || !marked_in.contains(process) {
                root.seeding = Seeding::Done;
            } else {
                root.seeding = Seeding::UnderWay;
            }
        }
    }

    fn note_owner_exits(&mut self, now: Moment) {
        for session in self.sessions.values_mut() {
            if self.roots.get(&session.terms.owner).is_none_or(|root| root.has_exited) {
                session.owner_exited_at.get_or_insert(now);
            }
        }
    }

    /// A program that restarts in place ends one session and begins the next, which takes over the tree.
    fn drop_superseded_sessions(&mut self) {
        let mut superseded = Vec::new();
        for (generation, session) in &self.sessions {
            if session.owner_exited_at.is_none() && self.has_handed_over_its_trees(*generation) {
                superseded.push(*generation);
            }
        }
        for generation in superseded {
            self.unfollow(generation);
            self.finished.push((generation, true));
        }
    }

    /// One orphan keeps all the sessions that its root has owned. So a user who has more than `limit`
    /// ended ones loses the oldest of those whose members a later session lists.
    fn drop_excess_sessions(&mut self, limit: usize) {
        let mut kept_by_user = BTreeMap::<u32, usize>::new();
        let mut excess = Vec::new();
        for (generation, session) in self.sessions.iter().rev().filter(|(_, it)| it.has_ended) {
            let kept = kept_by_user.entry(session.terms.uid).or_default();
            if *kept >= limit && self.has_handed_over_its_trees(*generation) {
                excess.push(*generation);
            } else {
                *kept += 1;
            }
        }
        for generation in excess {
            self.unfollow(generation);
            self.finished.push((generation, false));
        }
    }

    /// Whether a session has ended, and each of its trees is also a later session's of the same user.
    fn has_handed_over_its_trees(&self, generation: Generation) -> bool {
        let session = &self.sessions[&generation];
        let has_successor = |root: &Process| {
            let mut later = self.roots[root].sessions.range(generation + 1..);
            later.any(|later| self.sessions[later].terms.uid == session.terms.uid)
        };
        session.has_ended && session.roots.iter().all(has_successor)
    }

    fn drop_empty_trees(&mut self, now: Moment) {
        let inhabited: BTreeSet<Process> = self.members.values().filter_map(|it| it.root).collect();
        let emptied = self.roots.extract_if(.., |process, root| {
            if !root.has_exited || inhabited.contains(process) {
                root.empty_since = None;
                return false;
            }
            now >= *root.empty_since.get_or_insert(now) + EMPTY_FOR
        });
        let emptied = BTreeMap::from_iter(emptied);
        self.pass_on_enclosing_trees(&emptied);
        for (process, root) in emptied {
            for generation in root.sessions {
                let Some(session) = self.sessions.get_mut(&generation) else { continue };
                session.roots.remove(&process);
                session.has_missed_forks |= !root.is_complete;
                if session.roots.is_empty() {
                    self.finished.push((generation, !session.has_missed_forks));
                    self.sessions.remove(&generation);
                }
            }
        }
    }

    /// Returns the sessions that have been dropped since the last call, and whether each was complete.
    pub fn take_finished(&mut self) -> Vec<(Generation, bool)> {
        core::mem::take(&mut self.finished)
    }

    /// Returns when an update is next needed, even if no process comes or goes.
    pub fn next_deadline(&self) -> Option<Moment> {
        let of_roots = self.roots.values().filter_map(|root| match root.seeding {
            Seeding::Done => Some(root.empty_since? + EMPTY_FOR),
            _ => Some(Moment::ZERO),
        });
        of_roots.chain(self.sessions.values().filter_map(Followed::report_due_at)).min()
    }

    /// Returns the trees of the sessions that `is_wanted` accepts. A process that is in several of them,
    /// because they have one owner, is listed under the newest.
    pub fn trees(&self, is_wanted: impl Fn(Generation) -> bool) -> Vec<Tree> {
        let mut trees = BTreeMap::new();
        for (generation, session) in &self.sessions {
            if is_wanted(*generation) {
                let is_complete = !session.has_missed_forks
                    && session.roots.iter().all(|root| self.roots[root].is_complete);
                let members = Vec::new();
                trees.insert(*generation, Tree { generation: *generation, is_complete, members });
            }
        }
        let mut by_root = BTreeMap::<Process, Vec<&Lineage>>::new();
        for lineage in self.members.values() {
            by_root.entry(lineage.root.expect("a member has a root")).or_default().push(lineage);
        }
        for (process, lineages) in by_root {
            // Between two updates, a member's root may have been unfollowed.
            let Some(root) = self.roots.get(&process) else { continue };
            let newest = root.sessions.iter().rfind(|generation| trees.contains_key(*generation));
            let Some(tree) = newest.and_then(|generation| trees.get_mut(generation)) else {
                continue;
            };
            let sessions = || root.sessions.iter().map(|generation| &self.sessions[generation]);
            let is_orphan = root.has_exited && sessions().all(|it| it.owner_exited_at.is_some());
            let has_session_ended = sessions().all(|session| session.has_ended);
            for lineage in lineages {
                let may_be_nested =
                    root.doubtful_from.is_some_and(|it| lineage.process.start >= it);
                let lineage = lineage.clone();
                tree.members.push(Member { lineage, is_orphan, has_session_ended, may_be_nested });
            }
        }
        trees.into_values().collect()
    }

    /// Returns the trees whose orphans are to be reported now, with their orphans only. The caller must
    /// call [`Self::note_reported`] for each, once the report is stored.
    pub fn begin_reports(&mut self, now: Moment) -> Vec<Tree> {
        let mut due_by_user = BTreeMap::<u32, BTreeSet<Generation>>::new();
        for (generation, session) in &self.sessions {
            if session.report_due_at().is_some_and(|due| now >= due) {
                due_by_user.entry(session.terms.uid).or_default().insert(*generation);
            }
        }
        let mut reports = Vec::new();
        for (uid, due) in due_by_user {
            // The user's other sessions are included, so that each orphan is reported under one only.
            for mut tree in self.trees(|generation| self.sessions[&generation].terms.uid == uid) {
                if !due.contains(&tree.generation) {
                    continue;
                }
                tree.members.retain(|member| member.is_orphan);
                if tree.members.is_empty() {
                    self.note_reported(tree.generation);
                } else {
                    self.sessions
                        .entry(tree.generation)
                        .and_modify(|it| it.is_being_reported = true);
                    reports.push(tree);
                }
            }
        }
        reports
    }

    pub fn note_reported(&mut self, generation: Generation) {
        if let Some(session) = self.sessions.get_mut(&generation) {
            session.is_reported = true;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sessions.is_empty()
    }

    /// Whether some root has left the fork probe's map and is not proven to have exited. The rest of its
    /// exit then changes nothing in that map.
    pub fn awaits_exit(&self) -> bool {
        self.roots
            .iter()
            .any(|(process, root)| !root.has_exited && !self.members.contains_key(process))
    }

    /// Returns each session, with the roots of its trees.
    pub fn sessions(&self) -> Vec<(Generation, Vec<Process>)> {
        let roots_of = |session: &Followed| session.roots.iter().copied().collect();
        self.sessions.iter().map(|(generation, session)| (*generation, roots_of(session))).collect()
    }

    /// Returns the members of all trees, as of the last update.
    pub fn members(&self) -> impl Iterator<Item = &Lineage> {
        self.members.values()
    }
}

impl Followed {
    fn report_due_at(&self) -> Option<Moment> {
        if self.is_reported || self.is_being_reported {
            return None;
        }
        Some(self.owner_exited_at? + self.terms.orphans_after)
    }
}
