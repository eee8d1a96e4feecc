//! Finds out whether the socket that a claim's command handed down is still open, and who has it.
//!
//! A claim that was taken with `--inherit` lasts until every process has closed that socket.

use presenced_core::{Descriptor, Doubt, InheritedSocket, InheritorSearch};
use rustix::io::{Errno, Result};

use super::{
    holder::sockets_of,
    netns::{self, Membership},
};
use crate::{
    evidence::{
        HOST,
        process::{self, Stat, socket_at},
    },
    sys::{diag::Diag, doubt},
};

/// Returns the socket at this descriptor of a process, if that is a UNIX socket of its network namespace.
pub fn inherited_socket_at(pid: u32, fd: u32) -> Result<Option<InheritedSocket>> {
    let Some((socket, namespace)) = socket_at(pid, fd).zip(netns::identify(pid)) else {
        return Ok(None);
    };
    let inherited_socket = InheritedSocket { socket, namespace };
    if is_open(inherited_socket, &|| ())? == Some(true) {
        Ok(Some(inherited_socket))
    } else {
        Ok(None)
    }
}

/// Looks for a process that has the socket, among those that `uid` may see.
pub fn search(inherited_socket: InheritedSocket, uid: u32, progress: &dyn Fn()) -> InheritorSearch {
    match try_search(inherited_socket, uid, progress) {
        Ok(result) => result,
        Err(error) => InheritorSearch::Failed(doubt(error)),
    }
}

fn try_search(
    inherited_socket: InheritedSocket,
    uid: u32,
    progress: &dyn Fn(),
) -> Result<InheritorSearch> {
    if ask_kernel(inherited_socket) == Some(false) {
        return Ok(InheritorSearch::Closed);
    }
    if let Some(inheritor) = oldest_holder(inherited_socket.socket, uid, progress)? {
        return Ok(InheritorSearch::Found(inheritor));
    }
    // No holder was seen, but the socket may be open in a process that was skipped.
    Ok(match is_open(inherited_socket, progress)? {
        Some(true) => InheritorSearch::Unseen,
        Some(false) => InheritorSearch::Closed,
        None => InheritorSearch::Failed(Doubt::PidInvisible),
    })
}

/// Whether the socket is open, or `None` if its network namespace may be out of sight.
fn is_open(inherited_socket: InheritedSocket, progress: &dyn Fn()) -> Result<Option<bool>> {
    match ask_kernel(inherited_socket) {
        Some(is_open) => Ok(Some(is_open)),
        None => is_listed(inherited_socket, progress),
    }
}

/// Whether the socket is open, if sock_diag can say. It sees only our own network namespace.
fn ask_kernel(inherited_socket: InheritedSocket) -> Option<bool> {
    if netns::identify(std::process::id()) != Some(inherited_socket.namespace) {
        return None;
    }
    Diag::open().and_then(|diag| diag.exists(inherited_socket.socket)).ok()
}

/// Looks for the socket in /proc/PID/net/unix of a process in its network namespace.
fn is_listed(inherited_socket: InheritedSocket, progress: &dyn Fn()) -> Result<Option<bool>> {
    let mut may_miss_processes = HOST.in_container();
    for pid in process::numbers_in("/proc")? {
        progress();
        let (namespace, thread) = match netns::membership(pid)? {
            Membership::Known { namespace, thread } => (namespace, thread),
            Membership::Irrelevant => continue,
            Membership::Hidden => {
                may_miss_processes = true;
                continue;
            }
        };
        if namespace != inherited_socket.namespace {
            continue;
        }
        match netns::entries_twice(thread) {
            Ok(listed) => {
                return Ok(Some(
                    listed.iter().any(|entry| entry.socket == inherited_socket.socket),
                ));
            }
            Err(Errno::SRCH) => {}
            Err(error) => return Err(error),
        }
    }
    // No process is left in the namespace, unless it is one that is hidden from us.
    if may_miss_processes { Ok(None) } else { Ok(Some(false)) }
}

/// Of the processes that have the socket with this inode, and that `uid` may see, returns the oldest.
/// That is the likeliest to stay.
pub fn oldest_holder(socket: u32, uid: u32, progress: &dyn Fn()) -> Result<Option<Descriptor>> {
    let mut holders = Vec::new();
    for pid in process::numbers_in("/proc")? {
        progress();
        if !process::is_visible_to(pid, uid) {
            continue;
        }
        let Ok(stat) = Stat::read(pid) else { continue };
        let sockets = sockets_of(pid, usize::MAX, progress);
        if let Some(open) = sockets.iter().find(|open| open.socket == socket) {
            holders.push(Descriptor { process: stat.process, thread: open.thread, fd: open.fd });
        }
    }
    Ok(holders.into_iter().min_by_key(|holder| (holder.process.start, holder.process.pid)))
}
