//! The names that sockets are bound to, in network namespaces that sock_diag cannot see into.

use std::collections::HashSet;

use rustix::io::{Errno, Result};

use crate::evidence::process;

pub struct NamedSocket {
    pub socket: u32,
    pub connected: bool,
    pub name: Vec<u8>,
}

/// Tells network namespaces apart. Unlike /proc/PID/ns/net, anyone may ask.
pub fn identify(pid: u32) -> Option<u64> {
    rustix::fs::stat(format!("/proc/{pid}/net/unix")).ok().map(|stat| stat.st_ino)
}

/// The named sockets in the namespace of `pid`.
pub fn entries(pid: u32) -> Result<Vec<NamedSocket>> {
    let parse = |line: &[u8]| {
        // Num RefCount Protocol Flags Type St Inode Path, with the inode padded by spaces.
        let fields: Vec<_> = line.splitn(7, |byte| *byte == b' ').collect();
        let mut rest = fields.get(6)?.trim_ascii_start().splitn(2, |byte| *byte == b' ');
        let socket = str::from_utf8(rest.next()?).ok()?.parse().ok()?;
        let connected = fields[5] == b"03" && fields[4] != b"0002";
        Some(NamedSocket { socket, connected, name: rest.next()?.to_vec() })
    };
    Ok(process::read(pid, "net/unix")?.split(|byte| *byte == b'\n').filter_map(parse).collect())
}

/// Every name that is bound in a namespace that has a process in it.
pub fn bound_names(pulse: &dyn Fn()) -> Result<HashSet<Vec<u8>>> {
    let (mut names, mut visited) = (HashSet::new(), HashSet::new());
    for pid in process::numbers_in("/proc")? {
        pulse();
        // A main thread that has exited is in no namespace, but its other threads are.
        let member = identify(pid).map(|id| (id, pid)).or_else(|| {
            process::running_thread(pid).and_then(|thread| Some((identify(thread)?, thread)))
        });
        let Some((id, member)) = member.filter(|(id, _)| !visited.contains(id)) else { continue };
        // Read twice, because a socket that closes in mid-listing can make it skip another.
        match entries(member).and_then(|first| Ok([first, entries(member)?])) {
            Ok(lists) => {
                names.extend(lists.into_iter().flatten().filter(|e| !e.connected).map(|e| e.name));
                visited.insert(id);
            }
            Err(Errno::SRCH) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(names)
}
