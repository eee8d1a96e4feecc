//! The `pidfd` source: the pidfds that one `Watcher` holds, and the keys that wait for each.
//!
//! A pidfd becomes readable when its process has finished exiting. On newer kernels it also keeps the
//! exit status after the process is reaped, so it stays open for as long as any key waits for it.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    os::fd::OwnedFd,
};

use presenced_core::Process;
use rustix::{
    event::{
        PollFd, PollFlags, Timespec,
        epoll::{self, EventData, EventFlags},
        poll,
    },
    io::{Errno, Result},
};

use super::Key;
use crate::{
    evidence::process::open_pidfd,
    sys::{descriptors::Permit, raw},
};

/// A pidfd's epoll token names its process. The start time is in this many low bits, and the pid is
/// above them. No pid is 0, so the `Watcher` can use small tokens for its other descriptors.
const START_BITS: u32 = 41;

#[derive(Default)]
pub struct Pidfds {
    by_process: BTreeMap<Process, (OwnedFd, Permit)>,
    watches: BTreeSet<(Process, Key)>,
}

impl Pidfds {
    /// Makes `key` wait for `process`, whose pidfd is opened and added to `epoll` if it is new.
    /// `ESRCH` means that the process has been reaped already.
    pub fn add(&mut self, key: Key, process: Process, epoll: &OwnedFd) -> Result<()> {
        if let Entry::Vacant(entry) = self.by_process.entry(process) {
            let permit = Permit::take().ok_or(Errno::MFILE)?;
            let pidfd = open_pidfd(process.pid)?;
            let token = EventData::new_u64((u64::from(process.pid) << START_BITS) | process.start);
            // One shot would not do: an `exec` by a thread can make a pidfd readable for an instant,
            // and the real exit must still be reported after that.
            epoll::add(epoll, &pidfd, token, EventFlags::IN | EventFlags::ET)?;
            entry.insert((pidfd, permit));
        }
        self.watches.insert((process, key));
        Ok(())
    }

    pub fn remove(&mut self, key: Key, process: Process) {
        self.watches.remove(&(process, key));
        if self.keys_of(process).next().is_none() {
            self.by_process.remove(&process);
        }
    }

    /// Returns the keys that wait for the pidfd for which epoll has returned this token.
    pub fn keys_for_token(&self, token: u64) -> impl Iterator<Item = Key> {
        let pid = (token >> START_BITS) as u32;
        let start = token % (1 << START_BITS);
        self.keys_of(Process { pid, start })
    }

    /// Whether there is a pidfd for `process`, and it is readable now.
    pub fn is_readable(&self, process: Process) -> bool {
        let Some((pidfd, _)) = self.by_process.get(&process) else { return false };
        poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// Returns the wait status of a process that has been reaped, if its pidfd has kept it.
    pub fn exit_status(&self, process: Process) -> Option<u32> {
        let (pidfd, _) = self.by_process.get(&process)?;
        raw::pidfd_exit_status(pidfd)
    }

    fn keys_of(&self, process: Process) -> impl Iterator<Item = Key> {
        self.watches.range((process, 0)..=(process, Key::MAX)).map(|(_, key)| *key)
    }
}
