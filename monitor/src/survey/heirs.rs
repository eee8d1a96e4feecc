//! Whether an inherited claim's baton is still open, and who has it.

use presenced_core::{Baton, Descriptor, HeirSearch};
use rustix::io::{Errno, Result};

use super::{holder::sockets_of, netns};
use crate::{
    evidence::process::{self, Stat, socket_at},
    sys::{diag::Diag, doubt},
};

/// The baton at this descriptor of a process, if that is a UNIX socket of its network namespace.
pub fn baton_at(pid: u32, fd: u32) -> Result<Option<Baton>> {
    let Some((socket, namespace)) = socket_at(pid, fd).zip(netns::identify(pid)) else {
        return Ok(None);
    };
    let baton = Baton { socket, namespace };
    Ok(ask_kernel(baton).map_or_else(|| is_listed(baton, &|| ()), Ok)?.then_some(baton))
}

pub fn search(baton: Baton, uid: u32, pulse: &dyn Fn()) -> HeirSearch {
    let search = || {
        if ask_kernel(baton) == Some(false) {
            return Ok(HeirSearch::Closed);
        }
        if let Some(heir) = oldest_holder(baton, uid, pulse)? {
            return Ok(HeirSearch::Found(heir));
        }
        let is_open = ask_kernel(baton).map_or_else(|| is_listed(baton, pulse), Ok)?;
        Ok(if is_open { HeirSearch::Unseen } else { HeirSearch::Closed })
    };
    search().unwrap_or_else(|error| HeirSearch::Failed(doubt(error)))
}

/// Whether it is open, if sock_diag can say.
fn ask_kernel(baton: Baton) -> Option<bool> {
    netns::identify(std::process::id()).filter(|ours| *ours == baton.namespace)?;
    Diag::open().and_then(|diag| diag.exists(baton.socket)).ok()
}

fn is_listed(baton: Baton, pulse: &dyn Fn()) -> Result<bool> {
    for pid in process::numbers_in("/proc")? {
        pulse();
        let Some((_, member)) = netns::member(pid).filter(|(id, _)| *id == baton.namespace) else {
            continue;
        };
        match netns::entries_twice(member) {
            Err(Errno::SRCH) => {}
            listed => return Ok(listed?.iter().any(|entry| entry.socket == baton.socket)),
        }
    }
    Ok(false)
}

/// Of a family that has it, the oldest is the likeliest to stay.
fn oldest_holder(baton: Baton, uid: u32, pulse: &dyn Fn()) -> Result<Option<Descriptor>> {
    let holding = |pid| {
        pulse();
        let process = process::is_visible_to(pid, uid).then(|| Stat::read(pid).ok())??.process;
        let sockets = sockets_of(pid, usize::MAX, pulse);
        let at = sockets.into_iter().find(|at| at.socket == baton.socket)?;
        Some(Descriptor { process, thread: at.thread, fd: at.fd })
    };
    let holders = process::numbers_in("/proc")?.into_iter().filter_map(holding);
    Ok(holders.min_by_key(|holder| (holder.process.start, holder.process.pid)))
}
