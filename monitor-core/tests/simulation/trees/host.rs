//! A model of the host's processes, of /proc and of the fork probe. It knows who really descends from whom.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use presenced_core::{LINEAGE_DEPTH, Lineage, MissedForks, OsError, Process, TreeObserver};

/// There are few pids, so that they are often reused.
const PIDS: u32 = 48;
pub const USERS: [u32; 2] = [1000, 1001];
pub const INIT: Process = Process { pid: 1, start: 0 };

#[derive(Clone, Debug)]
pub struct Model {
    /// The process that forked it, and the one that /proc shows as its parent now.
    pub forker: Option<Process>,
    parent: Option<Process>,
    pub uid: u32,
    pub runs: bool,
    adopts_orphans: bool,
    has_reaped: bool,
    pub is_shared_server: bool,
    pub ignores_sigterm: bool,
    /// The process whose connection it has accepted.
    pub client: Option<Process>,
}

/// What the fork probe has in the kernel. It is lost when the monitor ends.
struct Probe {
    attached_at: u64,
    /// Each entry has the user of its tree.
    entries: BTreeMap<Process, (Lineage, Option<u32>)>,
    missed: MissedForks,
}

pub struct Host {
    pub rng: Rng,
    pub tick: u64,
    /// Every process that there has ever been.
    pub all: BTreeMap<Process, Model>,
    probe: Option<Probe>,
    pub limit: usize,
    /// Whether the kernel may skip the probe.
    pub skips: bool,
    /// Whether processes fork and exit while the monitor looks at them.
    pub is_racing: bool,
}

impl Host {
    pub fn new(seed: u64) -> Self {
        let init = Model {
            forker: None,
            parent: None,
            uid: 0,
            runs: true,
            adopts_orphans: true,
            has_reaped: true,
            is_shared_server: false,
            ignores_sigterm: false,
            client: None,
        };
        let mut rng = Rng::with_seed(seed);
        let limit = if rng.u8(..4) == 0 { 6 } else { 1000 };
        let skips = rng.u8(..8) == 0;
        Self {
            rng,
            tick: 1,
            all: [(INIT, init)].into(),
            probe: None,
            limit,
            skips,
            is_racing: false,
        }
    }

    pub fn restart_monitor(&mut self, has_ebpf: bool) {
        self.probe = None;
        if has_ebpf {
            let missed = MissedForks::default();
            self.probe = Some(Probe { attached_at: self.tick, entries: BTreeMap::new(), missed });
            self.tick += 1;
        }
    }

    pub fn running(&self) -> Vec<Process> {
        self.all.iter().filter(|(_, model)| model.runs).map(|(process, _)| *process).collect()
    }

    /// Returns a running process other than init. The newest is the likeliest, which makes long lines.
    pub fn pick(&mut self) -> Option<Process> {
        let running = self.running().split_off(1);
        if self.rng.bool() {
            return running.iter().copied().max_by_key(|process| self.line_of(*process).len());
        }
        self.rng.choice(running)
    }

    /// Returns the process and then all of its true ancestors.
    pub fn line_of(&self, process: Process) -> Vec<Process> {
        std::iter::successors(Some(process), |process| self.all[process].forker).collect()
    }

    pub fn step(&mut self) {
        if self.rng.u8(..3) == 0 {
            self.tick += 1;
        }
        match (self.rng.u8(..12), self.pick()) {
            (0, _) | (_, None) => self.fork(INIT),
            (1..7, Some(parent)) => self.fork(parent),
            (7, Some(server)) => {
                let client = self.rng.choice(self.running());
                self.all.entry(server).and_modify(|model| model.client = client);
            }
            _ => {
                let running = self.running().split_off(1);
                let victim = running[self.rng.usize(..running.len())];
                self.exit(victim);
            }
        }
    }

    fn fork(&mut self, forker: Process) {
        // The kernel cannot tell two processes apart that have the same pid and the same start time.
        let in_use =
            self.all.iter().filter(|(process, model)| model.runs || process.start == self.tick);
        let in_use: BTreeSet<u32> = in_use.map(|(process, _)| process.pid).collect();
        let free = Vec::from_iter((2..PIDS).filter(|pid| !in_use.contains(pid)));
        let Some(pid) = self.rng.choice(free) else { return };
        let process = Process { pid, start: self.tick };
        let uid = if forker == INIT { USERS[self.rng.usize(..2)] } else { self.all[&forker].uid };
        let model = Model {
            forker: Some(forker),
            parent: Some(forker),
            uid,
            runs: true,
            adopts_orphans: self.rng.u8(..8) == 0,
            has_reaped: false,
            is_shared_server: self.rng.u8(..12) == 0,
            ignores_sigterm: self.rng.u8(..4) == 0,
            client: None,
        };
        self.all.insert(process, model);
        // This is `CLONE_PARENT`. /proc has no trace of it, which is a known limit of `complete`.
        if forker != INIT && self.rng.u8(..12) == 0 {
            let grandparent = self.all[&forker].parent;
            self.all.entry(process).and_modify(|model| model.parent = grandparent);
            self.all.entry(forker).and_modify(|model| model.has_reaped = true);
        }
        self.record_fork(forker, process, uid);
    }

    fn record_fork(&mut self, parent: Process, process: Process, uid: u32) {
        let Some(probe) = &mut self.probe else { return };
        if self.skips && self.rng.u8(..100) == 0 {
            probe.missed.of_anyone = Some(self.tick);
            return;
        }
        let mut lineage = Lineage { process, root: None, uid, ancestors: Vec::new() };
        let mut user = None;
        if let Some((inherited, tree_user)) = probe.entries.get(&parent) {
            lineage.root = inherited.root;
            lineage.ancestors = inherited.ancestors.clone();
            user = *tree_user;
        }
        if lineage.ancestors.len() == LINEAGE_DEPTH {
            let last = LINEAGE_DEPTH - 1;
            let has_gone =
                |it: &Process| Some(*it) != lineage.root && !probe.entries.contains_key(it);
            let left_out = lineage.ancestors[..last].iter().rposition(has_gone);
            lineage.ancestors.remove(left_out.unwrap_or(last));
        }
        lineage.ancestors.insert(0, parent);
        if let Some(uid) = user
            && probe.entries.values().filter(|(_, other)| *other == user).count() >= self.limit
        {
            probe.missed.in_trees.insert(uid, self.tick);
            return;
        }
        probe.entries.insert(process, (lineage, user));
    }

    pub fn exit(&mut self, process: Process) {
        let parent = self.all[&process].parent;
        let mut above = std::iter::successors(parent, |process| self.all[process].parent);
        let adopter = above.find(|ancestor| self.all[ancestor].adopts_orphans);
        for (other, model) in &mut self.all {
            model.runs &= *other != process;
            model.has_reaped |= Some(*other) == parent;
            if model.parent == Some(process) {
                model.parent = adopter;
            }
        }
        if let Some(probe) = &mut self.probe {
            probe.entries.remove(&process);
        }
    }

    fn race(&mut self) {
        while self.is_racing && self.rng.u8(..3) == 0 {
            self.step();
        }
    }
}

impl TreeObserver for Host {
    fn recorded_after(&self) -> Option<u64> {
        Some(self.probe.as_ref()?.attached_at)
    }

    fn recorded(&mut self) -> Result<Vec<Lineage>, OsError> {
        self.race();
        if self.is_racing && self.rng.u8(..50) == 0 {
            return Err(OsError(12));
        }
        let entries = self.probe.iter().flat_map(|probe| probe.entries.values());
        Ok(entries.map(|(lineage, _)| lineage.clone()).collect())
    }

    fn scan(&mut self) -> Result<Vec<Lineage>, OsError> {
        let mut lineages = Vec::new();
        for process in self.running() {
            self.race();
            let Model { runs, uid, parent, .. } = self.all[&process];
            if runs {
                lineages.push(Lineage {
                    process,
                    root: None,
                    uid,
                    ancestors: Vec::from_iter(parent),
                });
            }
        }
        Ok(lineages)
    }

    fn has_exited(&mut self, process: Process) -> bool {
        self.race();
        !self.all[&process].runs
    }

    fn has_lost_no_child(&mut self, process: Process) -> bool {
        self.race();
        self.all[&process].runs && !self.all[&process].has_reaped
    }

    fn missed_forks(&mut self) -> MissedForks {
        self.probe.as_ref().map(|probe| probe.missed.clone()).unwrap_or_default()
    }

    fn missed_outside_trees(&mut self, _uid: u32) -> Option<u64> {
        None
    }

    fn mark(&mut self, lineage: &Lineage, user: Option<u32>) -> bool {
        self.race();
        if let Some(probe) = &mut self.probe
            && self.all[&lineage.process].runs
        {
            probe.entries.insert(lineage.process, (lineage.clone(), user));
        }
        true
    }
}
