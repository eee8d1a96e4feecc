//! Signals a process that the monitor has listed, and no later process that has its pid.

use std::{
    collections::BTreeSet,
    fs, io,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
};

use anyhow::{Context, Result, ensure};
use presenced_core::{KillSignal, Process};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};

use crate::process::ProcEntry;

/// A `Target` is a process to signal. It keeps no pidfd open, because there may be more orphans than the
/// command may have descriptors.
pub struct Target(pub Process);

impl Target {
    /// Returns a pidfd for the process, or `None` if it has gone.
    fn open(&self) -> io::Result<Option<OwnedFd>> {
        let Some(pid) = i32::try_from(self.0.pid).ok().and_then(Pid::from_raw) else {
            return Ok(None);
        };
        let pidfd = match pidfd_open(pid, PidfdFlags::empty()) {
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            pidfd => pidfd?,
        };
        // The start time is read after the pidfd is opened. If it is still the same, so is the process.
        match ProcEntry::read(self.0.pid) {
            Ok(entry) if entry.start == self.0.start => Ok(Some(pidfd)),
            Ok(_) => Ok(None),
            Err(error)
                if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::SRCH)) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Returns false if the process has gone.
    pub fn signal(&self, signal: KillSignal) -> io::Result<bool> {
        let Some(pidfd) = self.open()? else { return Ok(false) };
        let signal = match signal {
            KillSignal::Term => Signal::TERM,
            KillSignal::Kill => Signal::KILL,
        };
        match pidfd_send_signal(pidfd, signal) {
            Ok(()) => Ok(true),
            Err(Errno::SRCH) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Whether its exit is complete, so that its ports are free.
    pub fn has_exited(&self) -> bool {
        match self.open() {
            Ok(Some(pidfd)) => {
                poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
            }
            Ok(None) => true,
            Err(_) => false,
        }
    }
}

/// Fails unless this command and its `/proc` are in the monitor's pid namespace, so that the listed pids
/// mean the same here. The argument is the inode number of that namespace.
pub fn check_namespace(monitor_namespace: u64) -> Result<()> {
    let own = fs::metadata("/proc/self/ns/pid").context("cannot read /proc/self/ns/pid")?.ino();
    ensure!(
        own == monitor_namespace && ProcEntry::current()?.pid == std::process::id(),
        "nothing is killed: this command is in another pid namespace than the monitor"
    );
    Ok(())
}

/// Returns this process and its ancestors.
pub fn self_and_ancestors() -> Result<BTreeSet<Process>> {
    // An ancestor that exits during the walk hides those above it. Its children then get another parent.
    for _attempt in 0..100 {
        if let Some(found) = walk_to_init(ProcEntry::current().context("cannot read /proc/self")?) {
            return Ok(found);
        }
    }
    anyhow::bail!("nothing is killed: this command's own ancestors cannot be read in /proc")
}

fn walk_to_init(mut entry: ProcEntry) -> Option<BTreeSet<Process>> {
    let mut found = BTreeSet::new();
    loop {
        found.insert(Process { pid: entry.pid, start: entry.start });
        match ProcEntry::read(entry.parent) {
            Ok(parent) if parent.start <= entry.start => entry = parent,
            // It has no parent that /proc shows us, and so none that we could signal.
            _ if entry.refresh()?.parent == entry.parent => return Some(found),
            _ => return None,
        }
    }
}
