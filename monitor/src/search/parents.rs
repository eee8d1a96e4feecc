//! Lists every running process with its parent. That is all that /proc tells of who descends from whom.

use std::collections::{HashMap, HashSet};

use presenced_core::{Lineage, Liveness, Process};
use rustix::io::Result;

use crate::evidence::process::{self, Pids, Stat, has_gone, is_refused};

pub struct Scan {
    /// Each running process, with its parent as its one ancestor, or with none if that cannot be told.
    pub running: Vec<Lineage>,
    /// The pids of the processes that have a child which has exited and has not been waited for.
    pub parents_of_zombies: HashSet<u32>,
    /// The processes that may not descend from their parent. The init of a pid namespace also adopts the
    /// children of whoever has entered that from outside, as with `nsenter`.
    pub maybe_strangers: HashSet<Process>,
}

#[derive(Clone, Copy)]
struct Parent {
    process: Process,
    session: u32,
    /// It is the init of a pid namespace, or that cannot be told.
    is_init: bool,
}

impl Parent {
    fn of(stat: Stat) -> Self {
        let pids = Pids::read(stat.process.pid).ok();
        let is_init = pids.is_none_or(|pids| pids.is_init());
        Self { process: stat.process, session: stat.session, is_init }
    }
}

pub fn scan(progress: &dyn Fn()) -> Result<Scan> {
    let mut parents_of_zombies = HashSet::new();
    let mut children = Vec::new();
    for pid in process::numbers_in("/proc")? {
        progress();
        let Some(stat) = read_if_shown(pid)? else { continue };
        if stat.exiting && process::check(stat.process).0 == Liveness::Gone {
            parents_of_zombies.insert(stat.parent);
        } else if !stat.is_kernel_thread {
            children.push((stat.process, stat.parent, stat.session));
        }
    }

    // Each parent is read after its children. If its pid has been reused since, it is then too young.
    let mut parents = HashMap::<u32, Option<Parent>>::new();
    let mut maybe_strangers = HashSet::new();
    let mut lineages = Vec::new();
    for (process, parent_pid, session) in children {
        progress();
        let parent = match parents.get(&parent_pid) {
            Some(parent) => *parent,
            None => read_if_shown(parent_pid)?.map(Parent::of),
        };
        parents.insert(parent_pid, parent);
        let parent = parent.filter(|parent| parent.process.start <= process.start);
        // No process can join another's `setsid` session, so a child that is in init's has inherited it.
        if parent.is_some_and(|parent| parent.is_init && parent.session != session) {
            maybe_strangers.insert(process);
        }
        let ancestors = Vec::from_iter(parent.map(|parent| parent.process));
        let uid = process::uid_of(process.pid).unwrap_or(0);
        lineages.push(Lineage { process, root: None, uid, ancestors });
    }
    Ok(Scan { running: lineages, parents_of_zombies, maybe_strangers })
}

fn read_if_shown(pid: u32) -> Result<Option<Stat>> {
    match Stat::read(pid) {
        Ok(stat) => Ok(Some(stat)),
        Err(error) if has_gone(error) || is_refused(error) => Ok(None),
        Err(error) => Err(error),
    }
}
