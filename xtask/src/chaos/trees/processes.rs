//! Starts and ends the processes of the trees' part of `cargo xtask chaos`, and remembers who forked whom.

use std::{
    collections::{BTreeMap, VecDeque},
    path::PathBuf,
    time::{Duration, Instant},
};

use fastrand::Rng;
use presenced_testkit::{Actor, Op, Sandbox, actor::stat_field};

/// An index into [`Processes::all`].
pub type Id = usize;

/// What is known of a process that has been started. It is kept after the process has ended.
pub struct Born {
    pub pid: u32,
    /// Its start time, in clock ticks.
    pub start: u64,
    forker: Option<Id>,
    uid: u32,
    /// The init of its pid namespace, unless that is the host's.
    pub init: Option<Id>,
    /// The number of the session that it owns or has owned.
    pub session: Option<usize>,
    born_at: Instant,
}

pub struct Processes {
    /// Every process that there has been.
    pub all: Vec<Born>,
    pub running: BTreeMap<Id, Actor>,
    pub reused_pids: usize,
    /// This actor forks each process that descends from no other. It also adopts the orphans, so that none
    /// stays a zombie.
    parent: Actor,
    /// A program that is an actor too.
    program: PathBuf,
    users: Vec<u32>,
    free_pids: VecDeque<u32>,
    rng: Rng,
}

impl Processes {
    pub fn new(sandbox: &Sandbox, users: Vec<u32>, rng: Rng) -> Self {
        let mut parent = sandbox.actor();
        parent.run(Op::AdoptOrphans);
        Self {
            all: Vec::new(),
            running: BTreeMap::new(),
            reused_pids: 0,
            parent,
            program: sandbox.actor_named("tool"),
            users,
            free_pids: VecDeque::new(),
            rng,
        }
    }

    pub fn actor(&mut self, id: Id) -> &mut Actor {
        self.running.get_mut(&id).expect("the process runs")
    }

    /// Returns a running process. The newest is the likeliest, which makes long lines of descent.
    pub fn pick(&mut self) -> Option<Id> {
        if self.rng.bool() {
            return self.running.keys().next_back().copied();
        }
        self.rng.choice(self.running.keys()).copied()
    }

    /// Returns the process and then all of its ancestors, living or not.
    pub fn line_of(&self, id: Id) -> impl Iterator<Item = Id> {
        std::iter::successors(Some(id), |id| self.all[*id].forker)
    }

    /// Returns the numbers of the sessions whose trees the process is in, with the innermost first.
    pub fn sessions_around(&self, id: Id) -> Vec<usize> {
        self.line_of(id).filter_map(|ancestor| self.all[ancestor].session).collect()
    }

    /// Starts a process that descends from none of the others.
    pub fn start_stranger(&mut self) -> Id {
        let reused = self.free_pids.pop_front().and_then(|pid| self.parent.fork_as(pid));
        if reused.is_some() {
            self.reused_pids += 1;
        }
        let actor = reused.unwrap_or_else(|| self.parent.fork());
        let id = self.add(actor, None);
        self.change_user(id);
        id
    }

    /// Has this process start another, in one of the ways in which programs detach their children.
    pub fn start_child(&mut self, parent: Id) {
        let is_root = self.all[parent].uid == 0;
        let is_contained = self.all[parent].init.is_some();
        match self.rng.u32(..12) {
            0 => {
                let child = self.fork(parent);
                self.actor(child).run(Op::NewSession);
            }
            1 | 2 => {
                let middle = self.fork(parent);
                self.actor(middle).run(Op::NewSession);
                self.fork(middle);
                self.end(middle);
            }
            // The init of a pid namespace can have no sibling.
            3 if !is_contained => {
                let sibling = self.actor(parent).fork_sibling();
                self.add(sibling, Some(parent));
            }
            4 => {
                let program = self.program.clone();
                let child = self.actor(parent).spawn(&program, &[], true);
                self.add(child, Some(parent));
            }
            5 if is_root => {
                let child = self.fork(parent);
                self.change_user(child);
            }
            6 if is_root && !is_contained => self.contain(parent),
            7 => {
                let child = self.fork(parent);
                self.actor(child).run(Op::AdoptOrphans);
            }
            8 | 9 if is_root && !is_contained => {
                let pid = self.free_pids.pop_front();
                if let Some(child) = pid.and_then(|pid| self.actor(parent).fork_as(pid)) {
                    self.reused_pids += 1;
                    self.add(child, Some(parent));
                }
            }
            _ => {
                self.fork(parent);
            }
        }
    }

    fn fork(&mut self, parent: Id) -> Id {
        let child = self.actor(parent).fork();
        self.add(child, Some(parent))
    }

    /// Starts the init of new namespaces, if the host allows that.
    fn contain(&mut self, parent: Id) {
        let middle = self.fork(parent);
        let namespaces = libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
        if self.actor(middle).attempt(&Op::Unshare(namespaces)).is_ok() {
            let init = self.fork(middle);
            self.all[init].init = Some(init);
        }
        self.end(middle);
    }

    fn change_user(&mut self, id: Id) {
        let uid = self.users[self.rng.usize(..self.users.len())];
        self.actor(id).run(Op::User(uid));
        self.all[id].uid = uid;
    }

    fn add(&mut self, actor: Actor, forker: Option<Id>) -> Id {
        let start = stat_field(actor.pid, 22).and_then(|it| it.parse().ok());
        let inherited = forker.map(|forker| &self.all[forker]);
        self.all.push(Born {
            pid: actor.pid,
            start: start.expect("a new process has a start time"),
            forker,
            uid: inherited.map_or(0, |forker| forker.uid),
            init: inherited.and_then(|forker| forker.init),
            session: None,
            born_at: Instant::now(),
        });
        self.running.insert(self.all.len() - 1, actor);
        self.all.len() - 1
    }

    /// Has the process exit, or kills it. If it is an init, its whole pid namespace goes with it.
    pub fn end(&mut self, id: Id) {
        if self.rng.bool() {
            self.actor(id).exit(0);
        } else {
            self.actor(id).kill();
        }
        self.forget(id);
        for other in Vec::from_iter(self.running.keys().copied()) {
            if self.all[other].init == Some(id) {
                self.actor(other).await_end();
                self.forget(other);
            }
        }
    }

    /// Returns the processes that have ended without our doing, and forgets them.
    pub fn take_ended(&mut self) -> Vec<Id> {
        let ended = self.running.iter().filter(|(_, actor)| actor.has_ended());
        let ended: Vec<Id> = ended.map(|(id, _)| *id).collect();
        for id in &ended {
            self.forget(*id);
        }
        ended
    }

    fn forget(&mut self, id: Id) {
        self.running.remove(&id);
        // Nobody can tell two processes apart that had one pid within one clock tick.
        if self.all[id].born_at.elapsed() > Duration::from_millis(20) {
            self.free_pids.push_back(self.all[id].pid);
            self.free_pids.drain(..self.free_pids.len().saturating_sub(8));
        }
    }
}
