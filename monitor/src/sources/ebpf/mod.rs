//! The monitor's side of the eBPF probes, which are the sources `ebpf-exit` and `ebpf-close`.
//!
//! There is one [`Probes`] for the whole monitor. Each worker's `Watcher` tells it which processes and
//! sockets to watch. The kernel writes all reports to one ring buffer, and whichever thread wakes first
//! reads them all and posts each to the mailbox of the worker that asked for it.

mod btf;
mod closes;
mod drops;
mod exits;
mod forks;
mod layout;
mod loader;
mod locks;
mod names;
mod subscribers;
#[cfg(test)]
mod tests;

use std::{
    os::fd::{BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{MapData, RingBuf},
};
use aya_log::EbpfLogger;
pub use exits::ExitReport;
pub use forks::{ForkProbe, LineageReader};
pub use loader::Loader;
pub use names::NameProbe;
use parking_lot::{Mutex, RwLock};
use presenced_core::Process;
use presenced_ebpf::{Exited, HeldSocket, JobControlSignal, PID_BITS, ProcessKey, Released};
pub use subscribers::WatchId;
use zerocopy::FromBytes;

use self::{
    closes::CloseWatches,
    drops::{DropCounters, DropCounts, SpilledExits},
    exits::ExitWatches,
    subscribers::Subscribers,
};
use super::mailbox::Mailbox;
use crate::{
    evidence::{HOST, process::tick_ns},
    sys::waker::Waker,
};

/// Even the smallest ring buffer holds this many messages. If it held fewer, it has not overflowed.
const NEARLY_FULL: usize = 16;

/// Returns the process that a report is about, with its start time as /proc would show it to us.
pub fn process_of(exited: &Exited) -> Process {
    let start_ns = exited.start_boottime_ns.wrapping_add_signed(HOST.boottime_offset_ns);
    Process { pid: exited.pid, start: start_ns / tick_ns() as u64 }
}

/// Returns the number by which the probes know a process.
fn key_of(process: Process) -> ProcessKey {
    process.start << PID_BITS | u64::from(process.pid)
}

/// Returns the process that has this number in the probes' maps, where 0 stands for none.
pub fn process_with(key: ProcessKey) -> Option<Process> {
    if key == 0 {
        return None;
    }
    Some(Process { pid: (key % (1 << PID_BITS)) as u32, start: key >> PID_BITS })
}

/// The attached probes. Dropping this detaches them.
///
/// Several methods take `awake`, which is the calling thread's own waker. That thread is not woken for
/// the reports that it posts to itself, so it must check its mailbox before it sleeps.
pub struct Probes {
    /// This is readable when there is something for [`Self::drain`].
    pub report_ring: OwnedFd,
    /// This is readable when there is something for [`Self::flush_log`].
    pub log_ring: OwnedFd,
    counters: DropCounters,
    /// These are the counts that have been acted on. They are written under the lock, but read
    /// without it, so that neither the API nor a periodic check holds up a death.
    overflows: AtomicU64,
    losses: AtomicU64,
    skipped_runs: AtomicU64,
    /// This lock guards the reading of both ring buffers, and keeps the tables of watches in step
    /// with the kernel's maps. While it is held, only a `Mailbox`'s locks may be taken, that of
    /// the map of signals' origins, and the logger's in `flush_log`.
    state: Mutex<State>,
    /// These two are here until they are attached. No other lock is taken under any of these three.
    forks: Mutex<Option<ForkProbe>>,
    names: Mutex<Option<NameProbe>>,
    programs: RwLock<Ebpf>,
}

struct State {
    reports: RingBuf<MapData>,
    log: EbpfLogger<&'static dyn log::Log>,
    spilled: SpilledExits,
    subscribers: Subscribers,
    exits: ExitWatches,
    closes: CloseWatches,
}

impl Probes {
    /// Attaches the fork probe, and hands over its maps. Only the first call can succeed.
    pub fn attach_forks(&self) -> Result<ForkProbe> {
        let probe = self.forks.lock().take().context("the fork probe is not loaded")?;
        // Exits come first, so that no process is recorded and then never forgotten.
        self.attach(["forget", "fork"])?;
        Ok(probe)
    }

    /// Attaches the probes that report a process's new name, and hands over their maps. Only the first call
    /// can succeed.
    pub fn attach_names(&self) -> Result<NameProbe> {
        let probe = self.names.lock().take().context("the exec probe is not loaded")?;
        self.attach(["exec", "rename"])?;
        Ok(probe)
    }

    /// Attaching a program that is loaded needs no capability.
    fn attach(&self, names: [&str; 2]) -> Result<()> {
        let mut programs = self.programs.write();
        for name in names {
            let attached = loader::tracepoint(&mut programs, name)?.attach();
            attached.with_context(|| format!("attaching the probe `{name}`"))?;
        }
        Ok(())
    }

    /// Whether it is certain that nobody has locked this open file. False proves nothing.
    pub fn is_never_locked(&self, file: BorrowedFd) -> bool {
        locks::is_never_locked(&self.programs.read(), file)
    }

    /// Registers a watcher's mailbox, and returns the number to use in its [`WatchId`]s.
    pub fn subscribe(&self, mailbox: Arc<Mailbox>) -> u32 {
        self.state.lock().subscribers.add(mailbox)
    }

    /// Forgets a watcher's mailbox, and removes any watches that it still has.
    pub fn unsubscribe(&self, watcher: u32) {
        let mut state = self.state.lock();
        state.exits.remove_all_of(watcher);
        state.closes.remove_all_of(watcher);
        state.subscribers.remove(watcher);
    }

    /// Asks for a report when `process` exits, which also says whether `socket` closes with it. If the
    /// watch exists, only its socket is updated. Returns false if the kernel's map is full.
    pub fn watch_exit(
        &self,
        id: WatchId,
        process: Process,
        socket: HeldSocket,
        awake: &Waker,
    ) -> bool {
        let state = &mut *self.state.lock();
        state.exits.add(id, process, socket, &state.subscribers, awake)
    }

    pub fn unwatch_exit(&self, id: WatchId, process: Process) {
        self.state.lock().exits.remove(id, process);
    }

    /// Asks for a report when the socket with this inode is released. Returns false if the kernel's
    /// map is full.
    pub fn watch_close(&self, id: WatchId, socket: u32) -> bool {
        self.state.lock().closes.add(id, socket)
    }

    pub fn unwatch_close(&self, id: WatchId, socket: u32) {
        self.state.lock().closes.remove(id, socket);
    }

    /// Posts every report in the ring buffer to the mailboxes that wait for it.
    pub fn drain(&self, awake: &Waker) {
        let state = &mut *self.state.lock();
        let mut messages = 0;
        let mut was_told_of_overflow = false;
        while let Some(message) = state.reports.next() {
            messages += 1;
            if let Ok(exited) = Exited::read_from_bytes(&message) {
                state.exits.deliver(exited, &state.subscribers, awake);
            } else if let Ok(released) = Released::read_from_bytes(&message) {
                state.closes.deliver(released, &state.subscribers, awake);
            } else if let Ok(signal) = JobControlSignal::read_from_bytes(&message) {
                state.exits.deliver_signal(signal, &state.subscribers, awake);
            } else {
                // The probes send a message of yet another size after a report that did not fit.
                was_told_of_overflow = true;
            }
        }
        if was_told_of_overflow || messages >= NEARLY_FULL {
            self.recover_from_overflow(state, awake);
        }
    }

    /// Passes the probes' own log messages on to the monitor's log.
    pub fn flush_log(&self) {
        self.state.lock().log.flush();
    }

    /// Makes up for reports that never reached the ring buffer, because it was full or because the
    /// kernel skipped a probe. One thread should call this every few seconds. Unless something was
    /// dropped, it makes a few system calls and takes no lock.
    pub fn check_for_drops(&self, awake: &Waker) {
        let handled = DropCounts {
            overflows: self.overflows.load(Relaxed),
            losses: self.losses.load(Relaxed),
        };
        if self.counters.read_drops().is_some_and(|counts| counts != handled) {
            self.recover_from_overflow(&mut self.state.lock(), awake);
        }
        let skipped_runs = self.counters.read_skipped_runs();
        if skipped_runs > self.skipped_runs.load(Relaxed) {
            // The kernel does not say which exit or close was missed, so any session may be dead.
            let state = self.state.lock();
            self.skipped_runs.fetch_max(skipped_runs, Relaxed);
            state.subscribers.tell_all_of_loss();
        }
    }

    /// Returns how many reports have not fitted the ring buffer.
    pub fn dropped(&self) -> u64 {
        self.overflows.load(Relaxed)
    }

    /// Returns how often the kernel had skipped a probe at the last [`Self::check_for_drops`].
    pub fn skipped_runs(&self) -> u64 {
        self.skipped_runs.load(Relaxed)
    }

    /// Delivers the exits that did not fit the ring buffer. If any report was lost altogether, it has
    /// every session checked.
    fn recover_from_overflow(&self, state: &mut State, awake: &Waker) {
        let Some(counts) = self.counters.read_drops() else { return };
        if self.overflows.swap(counts.overflows, Relaxed) != counts.overflows {
            for exited in state.spilled.take_all() {
                state.exits.deliver(exited, &state.subscribers, awake);
            }
        }
        if self.losses.swap(counts.losses, Relaxed) != counts.losses {
            state.subscribers.tell_all_of_loss();
        }
    }
}
