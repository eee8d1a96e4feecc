//! Runs the `Forest`, and the decisions of `kill-orphans`, on a model of processes that fork and exit.
//!
//! Sessions appear late and nested, pids are reused, the fork probe is skipped or reaches its limit, and
//! the monitor crashes and comes back with or without eBPF. The engine knows nothing of trees, so this
//! model shares nothing with the rest of the simulation.

mod host;
mod killing;

use std::{
    collections::{BTreeMap, BTreeSet},
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use presenced_core::{Forest, Generation, Moment, Process, StoredForest, TreeTerms};

use self::host::{Host, USERS};

const STEPS_IN_A_RUN: usize = 400;

struct Session {
    owner: Process,
    /// Its registry has `tree`.
    has_tree: bool,
    has_ended: bool,
    reports: usize,
}

/// How often each thing has happened, which shows that the runs are not too tame.
#[derive(Debug, Default)]
struct Counts {
    sessions: usize,
    complete_listings: usize,
    incomplete_listings: usize,
    reports: usize,
    signals: usize,
    spared: usize,
}

struct Run {
    host: Host,
    forest: Forest,
    stored: StoredForest,
    sessions: BTreeMap<Generation, Session>,
    counts: Counts,
}

impl Run {
    fn now(&self) -> Moment {
        Moment::ZERO + Duration::from_millis(10 * self.host.tick)
    }

    fn step(&mut self) {
        match self.host.rng.u32(..400) {
            0 => self.restart_monitor(),
            1..4 => self.host.tick += 100,
            4..10 => {
                if let Some((generation, _)) = self.host.rng.choice(self.forest.sessions()) {
                    self.kill_orphans(generation);
                }
            }
            10..16 => self.end_a_session(),
            16..46 => self.begin_session(),
            46..66 => self.update(true),
            66..80 => self.update(false),
            _ => self.host.step(),
        }
    }

    fn begin_session(&mut self) {
        let Some(owner) = self.host.rng.choice(self.host.running().split_off(1)) else { return };
        let generation = self.sessions.len() as u64 + 1;
        let has_tree = self.host.rng.u8(..6) != 0;
        self.sessions.insert(generation, Session { owner, has_tree, has_ended: false, reports: 0 });
        self.follow(generation);
        self.counts.sessions += 1;
    }

    fn follow(&mut self, generation: Generation) {
        let Session { owner, has_tree, .. } = self.sessions[&generation];
        if has_tree {
            let orphans_after = Duration::from_millis(200);
            let terms = TreeTerms { uid: self.host.all[&owner].uid, owner, orphans_after };
            self.forest.follow(generation, terms);
        }
    }

    /// The session is withdrawn, and its owner runs on.
    fn end_a_session(&mut self) {
        let generation = self.host.rng.u64(..=self.sessions.len() as u64);
        self.sessions.entry(generation).and_modify(|session| session.has_ended = true);
    }

    fn restart_monitor(&mut self) {
        self.host.restart_monitor(false);
        for _ in 0..self.host.rng.u8(..10) {
            self.host.step();
        }
        let has_ebpf = self.host.rng.u8(..4) != 0;
        self.host.restart_monitor(has_ebpf);
        self.forest = Forest::restore(self.stored.clone());
        let living = self.sessions.iter().filter(|(_, session)| !session.has_ended);
        for generation in Vec::from_iter(living.map(|(generation, _)| *generation)) {
            self.follow(generation);
        }
    }

    /// With `is_racing`, processes come and go during the update, so its result is out of date at once.
    fn update(&mut self, is_racing: bool) {
        for (generation, session) in &mut self.sessions {
            session.has_ended |= !self.host.all[&session.owner].runs;
            if session.has_ended {
                self.forest.note_ended(*generation);
            }
        }
        let (limit, now) = (self.host.limit, self.now());
        self.host.is_racing = is_racing;
        let updated = self.forest.update(&mut self.host, limit, now);
        self.host.is_racing = false;
        if updated.is_err() {
            return;
        }
        self.judge_dropped_trees();
        self.judge_members();
        self.judge_kept_sessions();
        if !is_racing {
            self.judge_completeness();
        }
        for tree in self.forest.begin_reports(now) {
            assert!(tree.members.iter().all(|member| member.is_orphan));
            self.sessions.entry(tree.generation).and_modify(|session| session.reports += 1);
            assert_eq!(self.sessions[&tree.generation].reports, 1, "orphans are reported twice");
            self.forest.note_reported(tree.generation);
            self.counts.reports += 1;
        }
        self.stored = self.forest.stored();
    }

    /// A tree that is not complete can be dropped while it has members. They are still no other tree's.
    fn all_roots(&self) -> BTreeSet<Process> {
        self.sessions.values().filter(|it| it.has_tree).map(|it| it.owner).collect()
    }

    fn followed_roots(&self) -> BTreeSet<Process> {
        self.forest.sessions().into_iter().flat_map(|(_, roots)| roots).collect()
    }

    /// Returns the running processes whose innermost root, among `roots`, is this one.
    fn true_members(&self, root: Process, roots: &BTreeSet<Process>) -> BTreeSet<Process> {
        let innermost =
            |process| self.host.line_of(process).into_iter().find(|it| roots.contains(it));
        self.host
            .running()
            .into_iter()
            .filter(|process| innermost(*process) == Some(root))
            .collect()
    }

    /// These must hold even where forks were missed.
    fn judge_members(&self) {
        let mut listed = BTreeSet::new();
        for tree in self.forest.trees(|_| true) {
            let owner = self.sessions[&tree.generation].owner;
            for member in tree.members {
                let process = member.lineage.process;
                assert!(listed.insert(process), "{process:?} is listed twice");
                let line = self.host.line_of(process);
                assert!(line.contains(&owner), "{process:?} does not descend from {owner:?}");
                assert!(member.lineage.ancestors.iter().all(|ancestor| line.contains(ancestor)));
                assert!(
                    !member.is_orphan || !self.host.all[&owner].runs,
                    "a living owner has orphans"
                );
            }
        }
    }

    /// A complete tree has all of its members. So none of them is listed under another session either.
    fn judge_completeness(&mut self) {
        let roots = self.all_roots();
        for (generation, _) in self.forest.sessions() {
            let tree = self.forest.trees(|it| it == generation).remove(0);
            if !tree.is_complete {
                self.counts.incomplete_listings += 1;
                continue;
            }
            self.counts.complete_listings += 1;
            let owner = self.sessions[&generation].owner;
            let listed: BTreeSet<_> =
                tree.members.iter().map(|member| member.lineage.process).collect();
            let missed = &self.true_members(owner, &roots) - &listed;
            assert!(missed.is_empty(), "the tree of {owner:?} is complete, and lacks {missed:?}");
            let has_exited = !self.host.all[&owner].runs;
            assert!(tree.members.iter().all(|member| member.is_orphan == has_exited));
        }
    }

    /// Past a user's limit, each root keeps only one of its ended sessions.
    fn judge_kept_sessions(&self) {
        for uid in USERS {
            let kept = self.forest.sessions().into_iter().map(|(it, _)| &self.sessions[&it]);
            let ended = kept.filter(|it| it.has_ended && self.host.all[&it.owner].uid == uid);
            let owners = Vec::from_iter(ended.map(|session| session.owner));
            assert!(owners.len() <= self.host.limit + BTreeSet::from_iter(&owners).len());
        }
    }

    fn judge_dropped_trees(&mut self) {
        for (generation, is_complete) in self.forest.take_finished() {
            let owner = self.sessions[&generation].owner;
            if is_complete && !self.followed_roots().contains(&owner) {
                assert_eq!(
                    self.true_members(owner, &self.all_roots()),
                    [].into(),
                    "a tree is dropped early"
                );
            }
        }
    }
}

fn play(seed: u64, counts: Counts) -> Counts {
    let mut run = Run {
        host: Host::new(seed),
        forest: Forest::default(),
        stored: StoredForest::default(),
        sessions: BTreeMap::new(),
        counts,
    };
    run.restart_monitor();
    for _ in 0..STEPS_IN_A_RUN {
        run.step();
    }
    run.counts
}

#[test]
fn trees_are_true_and_only_unwanted_orphans_are_killed() {
    let mut counts = Counts::default();
    if let Some(seed) = crate::variable("SIMULATION_SEED") {
        play(seed, counts);
        return;
    }
    let mut seed = 0;
    // A session here takes longer to play than one of the engine's.
    while counts.sessions < crate::wanted_sessions() / 2 {
        let played = catch_unwind(AssertUnwindSafe(|| play(seed, counts)));
        counts = played.unwrap_or_else(|_| panic!("replay this with SIMULATION_SEED={seed}"));
        seed += 1;
    }
    println!("{counts:?}");
    let Counts { complete_listings, incomplete_listings, reports, signals, spared, .. } = counts;
    let all = [complete_listings, incomplete_listings, reports, signals, spared];
    assert!(all.iter().all(|count| *count > 100), "the runs are too tame");
}
