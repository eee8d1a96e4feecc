//! Lists the UNIX sockets of any network namespace, from `/proc/PID/net/unix`.
//!
//! `sock_diag` sees only the monitor's own namespace. The searches for a socket's holder, for a bound
//! name and for an inherited socket use this to see into containers.

use std::collections::HashSet;

use rustix::io::{Errno, Result};

use crate::{
    evidence::process,
    sys::identity::{is_root, own_uid},
};

/// One line of `/proc/PID/net/unix`.
pub struct ListedSocket {
    /// The socket's own inode number.
    pub socket: u32,
    /// The socket is one end of a connection. One that was accepted is listed with its listener's name.
    pub connected: bool,
    pub listening: bool,
    /// The name that it was bound to, which is empty if there is none.
    pub name: Vec<u8>,
}

/// Returns a number that tells this process's network namespace from others. Unlike
/// `/proc/PID/ns/net`, it needs no privilege.
pub fn identify(pid: u32) -> Option<u64> {
    namespace_of(pid).ok()
}

pub fn namespace_of(thread: u32) -> Result<u64> {
    Ok(rustix::fs::stat(format!("/proc/{thread}/net/unix"))?.st_ino)
}

/// Lists the sockets in the namespace of `pid`.
pub fn entries(pid: u32) -> Result<Vec<ListedSocket>> {
    let listing = process::read(pid, "net/unix")?;
    Ok(listing.split(|byte| *byte == b'\n').filter_map(parse_line).collect())
}

/// The columns are `Num RefCount Protocol Flags Type St Inode Path`. The inode is padded with spaces.
fn parse_line(line: &[u8]) -> Option<ListedSocket> {
    const SOCK_DGRAM: &[u8] = b"0002";
    const SS_CONNECTED: &[u8] = b"03";
    const SO_ACCEPTCON: &[u8] = b"00010000";
    let columns: Vec<_> = line.splitn(7, |byte| *byte == b' ').collect();
    let [_, _, _, flags, kind, state, rest] = columns[..] else { return None };
    let mut inode_and_path = rest.trim_ascii_start().splitn(2, |byte| *byte == b' ');
    Some(ListedSocket {
        socket: str::from_utf8(inode_and_path.next()?).ok()?.parse().ok()?,
        // A datagram socket can be connected and still be the one that is bound to its name.
        connected: state == SS_CONNECTED && kind != SOCK_DGRAM,
        listening: flags == SO_ACCEPTCON,
        name: inode_and_path.next().unwrap_or_default().to_vec(),
    })
}

/// Joins two listings, because a socket that closes during one can make it skip another socket.
pub fn entries_twice(pid: u32) -> Result<Vec<ListedSocket>> {
    let mut sockets = entries(pid)?;
    sockets.append(&mut entries(pid)?);
    Ok(sockets)
}

/// What can be found out about one process's network namespace.
pub enum Membership {
    /// The namespace can be listed through this thread of the process.
    Known { namespace: u64, thread: u32 },
    /// The process has exited, or belongs to a user whose sessions the monitor does not watch.
    Irrelevant,
    /// /proc refuses to say, so a search has a gap.
    Hidden,
}

pub fn membership(pid: u32) -> Result<Membership> {
    let read = |thread| Ok(Membership::Known { namespace: namespace_of(thread)?, thread });
    match process::through_any_thread(pid, read) {
        Ok(Some(known)) => Ok(known),
        Ok(None) => Ok(Membership::Irrelevant),
        // Under `hidepid=1`, an unprivileged monitor is refused every other user's process. If those
        // were gaps, none of its searches would ever be complete.
        Err(error) if process::is_refused(error) => {
            let is_watched = is_root() || process::uid_of(pid) == Some(own_uid());
            if is_watched && !process::is_over(pid)? {
                Ok(Membership::Hidden)
            } else {
                Ok(Membership::Irrelevant)
            }
        }
        Err(error) => Err(error),
    }
}

pub struct BoundNames {
    pub names: HashSet<Vec<u8>>,
    /// This is false if some process's namespace could not be read.
    pub is_complete: bool,
}

/// Returns every name that is bound in any namespace that has a process in it.
pub fn bound_names(progress: &dyn Fn()) -> Result<BoundNames> {
    let mut bound = BoundNames { names: HashSet::new(), is_complete: true };
    let mut listed_namespaces = HashSet::new();
    for pid in process::numbers_in("/proc")? {
        progress();
        let (namespace, thread) = match membership(pid)? {
            Membership::Known { namespace, thread } => (namespace, thread),
            Membership::Irrelevant => continue,
            Membership::Hidden => {
                bound.is_complete = false;
                continue;
            }
        };
        if listed_namespaces.contains(&namespace) {
            continue;
        }
        let sockets = match entries_twice(thread) {
            Ok(sockets) => sockets,
            Err(Errno::SRCH) => continue,
            Err(error) => return Err(error),
        };
        for socket in sockets {
            if !socket.connected {
                bound.names.insert(socket.name);
            }
        }
        listed_namespaces.insert(namespace);
    }
    Ok(bound)
}
