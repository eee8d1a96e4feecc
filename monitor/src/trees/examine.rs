//! Reads what a listing shows of each member of a tree, and what `presenced_core::who_is_spared` needs.
//!
//! A command line is in its process's memory, and a user can make that hang. So this runs only on a
//! thread of the [`Examiner`](super::Examiner).

use std::collections::{HashMap, HashSet};

use presenced_api::{ListedProcess, TreeProcess, label};
use presenced_core::{Examined, Liveness, Member, Process, Spared, who_is_spared};
use rustix::io::Result;

use super::{SessionTree, living_owners::LivingOwners};
use crate::{
    evidence::process::{self, Pids},
    pool::Progress,
    search::{connections::SocketTables, parents},
};

/// One user's command lines share this many bytes of a listing, within the two limits for each.
const COMMAND_BYTES: usize = 8 << 20;
const SHORTEST_COMMAND_LIMIT: usize = 256;
const LONGEST_COMMAND_LIMIT: usize = 32 << 10;
/// At most this many of a process's addresses are listed.
const ADDRESS_LIMIT: usize = 16;

/// Returns the members of each tree that still run.
pub fn examine(
    trees: &[SessionTree],
    owners: &LivingOwners,
    progress: &Progress,
) -> Vec<Vec<ListedProcess>> {
    let count: usize = trees.iter().map(|it| it.tree.members.len()).sum();
    let mut reader = Reader {
        owners,
        progress,
        sockets: SocketTables::default(),
        children: None,
        command_limit: (COMMAND_BYTES / count.max(1))
            .clamp(SHORTEST_COMMAND_LIMIT, LONGEST_COMMAND_LIMIT),
    };
    let mut listings = Vec::new();
    for tree in trees {
        let members = tree.tree.members.iter().filter_map(|member| reader.read(tree, member));
        let (examined, mut listing): (Vec<_>, Vec<_>) = members.unzip();
        for (listed, spared) in listing.iter_mut().zip(who_is_spared(&examined)) {
            listed.process.spared = spared.map(label);
        }
        listing.sort_by_key(|listed| (listed.process.start_ticks, listed.process.pid));
        listings.push(listing);
    }
    listings
}

/// Returns what can be said of a tree's members without reading anything, for when that hangs.
pub fn unexamined(tree: &SessionTree) -> Vec<ListedProcess> {
    let describe = |member: &Member| {
        let spared = if member.is_orphan { Some(label(Spared::Unverifiable)) } else { None };
        let uid = process::uid_of(member.lineage.process.pid);
        ListedProcess::without_details(TreeProcess { uid, spared, ..outline(tree, member) })
    };
    tree.tree.members.iter().map(describe).collect()
}

fn outline(tree: &SessionTree, member: &Member) -> TreeProcess {
    let Process { pid, start } = member.lineage.process;
    TreeProcess {
        registry: tree.session.registry.clone(),
        id: tree.session.id.clone(),
        generation: tree.session.generation,
        pid,
        start_ticks: Some(start),
        orphan: member.is_orphan,
        ..TreeProcess::default()
    }
}

struct Reader<'a> {
    owners: &'a LivingOwners,
    progress: &'a Progress,
    sockets: SocketTables,
    /// The children of every process on the host. They are read when first needed.
    children: Option<Result<HashMap<Process, Vec<Process>>>>,
    command_limit: usize,
}

impl Reader<'_> {
    /// Returns `None` if the process has exited.
    fn read(&mut self, tree: &SessionTree, member: &Member) -> Option<(Examined, ListedProcess)> {
        self.progress.begin_step();
        let process = member.lineage.process;
        // A main thread that has exited shows no memory and no descriptors, so another is asked.
        let thread = match process::check(process) {
            (Liveness::Gone, _) => return None,
            (_, Some(stat)) if stat.exiting => process::running_thread(process.pid).ok().flatten(),
            _ => Some(process.pid),
        };
        let arguments = thread.and_then(|thread| process::arguments(thread).ok());
        let (sockets, listening) = thread.and_then(|it| self.sockets.sockets_of(it).ok()).unzip();
        let rss_bytes = thread.and_then(|it| process::Stat::read(it).ok()).map(|it| it.rss_bytes);
        let namespace_members =
            if member.is_orphan { self.namespace_members(process) } else { None };
        let uid = process::uid_of(process.pid);
        let owns_living_session = self.owners.includes(process, tree.session.uid);
        // This comes last, so that none of the above can be about a later process with the same pid.
        let (liveness, stat) = process::check(process);
        if matches!(liveness, Liveness::Gone | Liveness::SeemsExiting) {
            return None;
        }

        let spare = &tree.registry.spare;
        // A process has no command line for a moment during an `exec`.
        let known_arguments = arguments.as_deref().filter(|arguments| !arguments.is_empty());
        let examined = Examined {
            member: member.clone(),
            matches_spare: stat
                .as_ref()
                .zip(known_arguments)
                .map(|(stat, it)| spare.matches(&stat.comm, it)),
            owns_living_session,
            sockets,
            namespace_members,
        };
        let cpu_ms = stat.as_ref().map(|stat| milliseconds(stat.cpu_ticks));
        let children_cpu_ms = stat.as_ref().map(|stat| milliseconds(stat.children_cpu_ticks));
        let shown = TreeProcess {
            ppid: stat.as_ref().map(|stat| stat.parent),
            uid,
            comm: stat.map(|stat| stat.comm),
            rss_bytes,
            listening: listening.map(|all| all.into_iter().take(ADDRESS_LIMIT).collect()),
            ..outline(tree, member)
        };
        let command = arguments.map(|arguments| {
            let line = arguments.join(" ");
            line[..line.floor_char_boundary(self.command_limit)].to_owned()
        });
        Some((examined, ListedProcess { process: shown, command, cpu_ms, children_cpu_ms }))
    }

    /// If the process is the init of a pid namespace, returns the processes that would die with it.
    fn namespace_members(&mut self, init: Process) -> Option<Vec<Process>> {
        if !Pids::read(init.pid).ok()?.is_init() {
            return Some(Vec::new());
        }
        let progress = self.progress;
        let children =
            self.children.get_or_insert_with(|| children_of_all(progress)).as_ref().ok()?;
        // A process that has entered the namespace has its parent outside.
        let namespace = process::pid_namespace(init.pid).ok()?;
        let mut members: HashSet<Process> = children.values().flatten().copied().collect();
        members.retain(|member| process::pid_namespace(member.pid) == Ok(namespace));
        let mut to_visit = Vec::from_iter(members.iter().copied());
        while let Some(parent) = to_visit.pop() {
            for child in children.get(&parent).into_iter().flatten() {
                if members.insert(*child) {
                    to_visit.push(*child);
                }
            }
        }
        members.remove(&init);
        Some(members.into_iter().collect())
    }
}

fn milliseconds(ticks: u64) -> u64 {
    ticks * 1000 / rustix::param::clock_ticks_per_second()
}

fn children_of_all(progress: &Progress) -> Result<HashMap<Process, Vec<Process>>> {
    let mut children = HashMap::<Process, Vec<Process>>::new();
    for lineage in parents::scan(&|| progress.begin_step())?.running {
        if let Some(parent) = lineage.ancestors.first() {
            children.entry(*parent).or_default().push(lineage.process);
        }
    }
    Ok(children)
}
