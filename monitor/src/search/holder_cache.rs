//! Remembers which process held each bound socket during one scan of all processes.
//!
//! When the monitor starts with many sessions, the search for holders scans /proc once, while the
//! records are still being read, and answers the later jobs from this cache. An entry only says where
//! to look: the descriptor is checked again when it is used. The cache is filled once and then only
//! shrinks, since each entry is removed when it is used.

use std::collections::HashMap;

use super::holder::{all_pids_by_likelihood, sockets_down_to};
use crate::{evidence::process, sys::diag::Diag};

/// The scan leaves out the standard streams, which are most descriptors of a small process and seldom
/// a bound socket. A holder that the cache lacks is found by an ordinary search.
const FIRST_DESCRIPTOR: u32 = 3;

/// A socket at one of a process's descriptors.
#[derive(Clone, Copy)]
pub struct OpenSocket {
    /// The socket's own inode number, which is not that of its file.
    pub socket: u32,
    pub pid: u32,
    /// The thread whose descriptor table was read.
    pub thread: u32,
    pub fd: u32,
}

pub struct CachedHolder {
    pub open: OpenSocket,
    /// The scan came to the socket more than once, so the holder's parent may have it too.
    pub is_shared: bool,
}

#[derive(Default)]
pub struct HolderCache {
    /// Maps a file's device and inode to the socket that was bound to it.
    sockets: HashMap<(u64, u64), u32>,
    /// Maps each of those sockets to the first holder that the scan came to, if it came to one.
    holders: HashMap<u32, Option<CachedHolder>>,
}

impl HolderCache {
    /// Scans the processes that `uid` may see. What cannot be read is left out.
    pub fn scan(uid: u32, progress: &dyn Fn()) -> Self {
        let mut cache = Self::default();
        let Ok(diag) = Diag::open() else { return cache };
        let _ = diag.query(None, |bound| {
            progress();
            cache.sockets.insert((bound.file_device, bound.file_inode.into()), bound.socket);
            cache.holders.insert(bound.socket, None);
        });
        for pid in all_pids_by_likelihood(&[]) {
            progress();
            if process::is_visible_to(pid, uid) {
                for open in sockets_down_to(FIRST_DESCRIPTOR, pid, usize::MAX, progress) {
                    cache.add_holder(open);
                }
            }
        }
        cache
    }

    fn add_holder(&mut self, open: OpenSocket) {
        match self.holders.get_mut(&open.socket) {
            Some(Some(first)) => first.is_shared = true,
            Some(unknown) => *unknown = Some(CachedHolder { open, is_shared: false }),
            // The socket is not bound to a file.
            None => {}
        }
    }

    /// Removes the entry for the socket file with this device and inode, and returns its holder.
    pub fn take(&mut self, device: u64, inode: u64) -> Option<CachedHolder> {
        let socket = self.sockets.remove(&(device, inode))?;
        let holder = self.holders.remove(&socket)?;
        if self.sockets.len() < self.sockets.capacity() / 16 {
            self.sockets.shrink_to_fit();
            self.holders.shrink_to_fit();
        }
        holder
    }
}
