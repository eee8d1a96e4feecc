//! Decides which members of one session's tree `kill-orphans` must leave alone.
//!
//! That a process descends from a dead agent does not show that nobody wants it. The agent may have been
//! the first to need a tmux server or a build daemon, or a person may be using the web server that it
//! started.

use alloc::{
    collections::{BTreeMap, BTreeSet},
    vec,
    vec::Vec,
};

use serde::Serialize;

use super::{Member, descent};
use crate::Process;

/// Why a process is spared. If there are several reasons, the one that is last here is given.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    strum::IntoStaticStr,
    strum::EnumString,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Spared {
    /// It has a client from outside the orphans, or its connections cannot be read. Only this reason
    /// can be overruled.
    InUse,
    /// One of the two reasons below could not be ruled out, for it or for a process that would die with it.
    Unverifiable,
    /// It matches the registry's `spare`.
    SharedServer,
    /// It owns a session that has not ended, or is listed under one.
    LivingSession,
}

/// A process's sockets, each named by its inode number.
#[derive(Clone, Debug, Default)]
pub struct Sockets {
    pub open: Vec<u64>,
    /// For each connection that it has accepted, the socket at the other end. That is `None` if it is on
    /// another host, or cannot be found.
    pub clients: Vec<Option<u64>>,
}

/// What has just been read of one member. `None` stands for "cannot tell".
#[derive(Clone, Debug)]
pub struct Examined {
    pub member: Member,
    pub matches_spare: Option<bool>,
    /// It is the owner of a session that has not ended, in any registry.
    pub owns_living_session: Option<bool>,
    pub sockets: Option<Sockets>,
    /// If it is the init of a pid namespace, the other processes there, which would die with it.
    pub namespace_members: Option<Vec<Process>>,
}

/// Returns why each process is spared, in the same order.
pub fn who_is_spared(processes: &[Examined]) -> Vec<Option<Spared>> {
    let index_of: BTreeMap<Process, usize> = processes
        .iter()
        .enumerate()
        .map(|(index, it)| (it.member.lineage.process, index))
        .collect();
    let mut spared: Vec<_> = processes.iter().map(own_reason).collect();
    // A process that is spared keeps its descendants, and the servers that any of them is a client of.
    loop {
        let before = spared.clone();
        spare_descendants(processes, &index_of, &mut spared);
        spare_servers(processes, &mut spared);
        if spared == before {
            break;
        }
    }
    spare_namespace_inits(processes, &index_of, &spared)
}

fn own_reason(process: &Examined) -> Option<Spared> {
    let Member { lineage, is_orphan, has_session_ended, may_be_nested } = &process.member;
    if !is_orphan {
        // An agent that is itself on the list does not make all of its tree a shared server.
        let is_root = lineage.root == Some(lineage.process);
        let is_shared = !is_root && process.matches_spare == Some(true);
        return if is_shared { Some(Spared::SharedServer) } else { None };
    }
    if !has_session_ended || process.owns_living_session == Some(true) {
        Some(Spared::LivingSession)
    } else if process.matches_spare == Some(true) {
        Some(Spared::SharedServer)
    } else if *may_be_nested
        || process.matches_spare.is_none()
        || process.owns_living_session.is_none()
    {
        Some(Spared::Unverifiable)
    } else if process.sockets.is_none() {
        Some(Spared::InUse)
    } else {
        None
    }
}

fn spare_descendants(
    processes: &[Examined],
    index_of: &BTreeMap<Process, usize>,
    spared: &mut [Option<Spared>],
) {
    let find = |process: &Process| Some(&processes[*index_of.get(process)?].member.lineage);
    // For each reason, this has the start of the oldest process that is spared for it.
    let mut oldest_spared = BTreeMap::<Spared, u64>::new();
    for (process, index) in index_of {
        if let Some(reason) = spared[*index] {
            let start = oldest_spared.entry(reason).or_insert(process.start);
            *start = process.start.min(*start);
        }
    }
    if oldest_spared.is_empty() {
        return;
    }
    for (index, process) in processes.iter().enumerate() {
        let lineage = &process.member.lineage;
        for ancestor in lineage.ancestors.iter().filter_map(|ancestor| index_of.get(ancestor)) {
            spared[index] = spared[index].max(spared[*ancestor]);
        }
        // Where too many generations have exited, any older process may be among the forgotten ones.
        let Some(root) = lineage.root else { continue };
        let oldest = descent::oldest_known_ancestor(lineage, find);
        let reaches_root = root == lineage.process
            || lineage.ancestors.contains(&root)
            || oldest == root
            || oldest.start < root.start;
        if !reaches_root {
            for (reason, start) in &oldest_spared {
                if *start <= oldest.start {
                    spared[index] = spared[index].max(Some(*reason));
                }
            }
        }
    }
}

/// Spares each orphan that has a client which is not about to be killed with it.
fn spare_servers(processes: &[Examined], spared: &mut [Option<Spared>]) {
    let mut closing = BTreeSet::<u64>::new();
    let mut staying = BTreeSet::<u64>::new();
    for (process, reason) in processes.iter().zip(&*spared) {
        let open = process.sockets.iter().flat_map(|sockets| &sockets.open);
        if process.member.is_orphan && reason.is_none() {
            closing.extend(open);
        } else {
            staying.extend(open);
        }
    }
    let is_wanted = |client: &Option<u64>| {
        client.is_none_or(|socket| !closing.contains(&socket) || staying.contains(&socket))
    };
    for (process, reason) in processes.iter().zip(spared) {
        let mut clients = process.sockets.iter().flat_map(|sockets| &sockets.clients);
        if process.member.is_orphan && clients.any(is_wanted) {
            *reason = (*reason).max(Some(Spared::InUse));
        }
    }
}

/// The kernel kills a whole pid namespace with its init. So that is spared for whatever must stay there,
/// which is no reason to spare its other descendants.
fn spare_namespace_inits(
    processes: &[Examined],
    index_of: &BTreeMap<Process, usize>,
    spared: &[Option<Spared>],
) -> Vec<Option<Spared>> {
    let mut result = vec![None; spared.len()];
    for (index, process) in processes.iter().enumerate() {
        result[index] = spared[index];
        if !process.member.is_orphan {
            continue;
        }
        let Some(namespace_members) = &process.namespace_members else {
            result[index] = result[index].max(Some(Spared::Unverifiable));
            continue;
        };
        for member in namespace_members {
            let reason = match index_of.get(member) {
                Some(index) if processes[*index].member.is_orphan => spared[*index],
                // It is another session's, or has come into the namespace from outside the tree.
                _ => Some(Spared::Unverifiable),
            };
            result[index] = result[index].max(reason);
        }
    }
    result
}
