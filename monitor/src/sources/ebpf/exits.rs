//! The table of who waits for which process's exit, and the kernel maps that the exit probe uses for that.
//! `Probes` keeps it under its lock.
//!
//! Several sessions can watch one process. A watch stays in the table until its watcher removes it, even
//! after the exit has been reported. Removing the last watch of a pid always deletes the pid from the maps,
//! so no entry is left behind, whichever way a watch and an exit have raced.

use std::{
    collections::BTreeMap,
    io::ErrorKind,
    ops::RangeInclusive,
    sync::{Arc, OnceLock},
};

use aya::maps::{HashMap, MapData, MapError};
use parking_lot::Mutex;
use presenced_core::{CompactMap, Process};
use presenced_ebpf::{
    Exited, HeldSocket, HeldSockets, JobControlSignal, ProcessKey, SOCKET_SLOTS, SignalHistory,
    SignalOrigin, SignalOrigins,
};
use zerocopy::transmute;

use super::{
    key_of, process_of, process_with,
    subscribers::{Subscribers, WatchId},
};
use crate::{
    sources::{Key, News, Source},
    sys::waker::Waker,
};

/// With this flag, the kernel refuses to replace an entry that exists.
const BPF_NOEXIST: u64 = 1;

/// The search for a process's sockets stops after this many watches, since it may have thousands.
const WATCHES_SEARCHED: usize = 8 * SOCKET_SLOTS;

/// One watch. The order of the fields keeps all watches of one pid, and of one process, together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Watch {
    pid: u32,
    start: u64,
    watcher: u32,
    key: Key,
}

impl Watch {
    fn new(id: WatchId, process: Process) -> Self {
        Self { pid: process.pid, start: process.start, watcher: id.watcher, key: id.key }
    }

    fn id(self) -> WatchId {
        WatchId { watcher: self.watcher, key: self.key }
    }

    fn all_of_process(Process { pid, start }: Process) -> RangeInclusive<Self> {
        let first = Self { pid, start, watcher: 0, key: 0 };
        let last = Self { pid, start, watcher: u32::MAX, key: Key::MAX };
        first..=last
    }

    /// A pid can have watches for several processes, if it was reused.
    fn all_of_pid(pid: u32) -> RangeInclusive<Self> {
        let first = Self { pid, start: 0, watcher: 0, key: 0 };
        let last = Self { pid, start: u64::MAX, watcher: u32::MAX, key: Key::MAX };
        first..=last
    }
}

pub type ProcessesMap = HashMap<MapData, u32, [u8; size_of::<SignalHistory>()]>;
pub type HeldSocketsMap = HashMap<MapData, u32, [u8; size_of::<HeldSockets>()]>;
pub type OriginsMap = HashMap<MapData, ProcessKey, [u8; size_of::<SignalOrigins>()]>;

/// All that the probes know of one exit.
pub struct ExitReport {
    pub exited: Exited,
    /// This is read when it is first needed, so that the record's removal does not wait for it.
    signals: OnceLock<Vec<SignalOrigin>>,
    origins_map: Arc<Mutex<OriginsMap>>,
}

impl ExitReport {
    /// Returns the last of each signal that the process has had, if the kernel had the memory to note it.
    pub fn signals(&self) -> &[SignalOrigin] {
        self.signals.get_or_init(|| {
            if self.exited.was_signalled == 0 {
                return Vec::new();
            }
            let key = key_of(process_of(&self.exited));
            let Ok(origins) = self.origins_map.lock().get(&key, 0) else { return Vec::new() };
            let origins: SignalOrigins = transmute!(origins);
            origins.into_iter().filter(|origin| origin.sender.signal != 0).collect()
        })
    }
}

pub struct ExitWatches {
    processes_map: ProcessesMap,
    held_sockets_map: HeldSocketsMap,
    /// No other lock is taken while this one is held.
    origins_map: Arc<Mutex<OriginsMap>>,
    /// The value is the socket that the watching session wants examined at the exit.
    watches: CompactMap<Watch, HeldSocket>,
    /// The kernel reports an exit only once. The report is kept while the process has any watch, so
    /// that a watch that is added just after the exit gets it too.
    reported: BTreeMap<Process, Arc<ExitReport>>,
}

impl ExitWatches {
    pub fn new(
        processes_map: ProcessesMap,
        held_sockets_map: HeldSocketsMap,
        origins_map: OriginsMap,
    ) -> Self {
        Self {
            processes_map,
            held_sockets_map,
            origins_map: Arc::new(Mutex::new(origins_map)),
            watches: CompactMap::default(),
            reported: BTreeMap::new(),
        }
    }

    /// Adds a watch, or updates the socket of one that exists. Returns false if the kernel refused.
    pub fn add(
        &mut self,
        id: WatchId,
        process: Process,
        socket: HeldSocket,
        subscribers: &Subscribers,
        awake: &Waker,
    ) -> bool {
        if !self.has_any(Watch::all_of_process(process)) && !self.create_entry(process.pid) {
            return false;
        }
        let previous_socket = self.watches.insert(Watch::new(id, process), socket);
        if let Some(exited) = self.reported.get(&process) {
            if previous_socket.is_none() {
                post(exited, id, subscribers, awake);
            }
        } else if socket != previous_socket.unwrap_or_default() {
            self.write_held_sockets(process.pid);
        }
        true
    }

    pub fn remove(&mut self, id: WatchId, process: Process) {
        let Some(socket) = self.watches.remove(&Watch::new(id, process)) else { return };
        if !self.has_any(Watch::all_of_pid(process.pid)) {
            // Either deletion fails harmlessly if there is no entry, as after the exit probe has run.
            let _ = self.processes_map.remove(&process.pid);
            let _ = self.held_sockets_map.remove(&process.pid);
        } else if socket.inode != 0 && !self.reported.contains_key(&process) {
            self.write_held_sockets(process.pid);
        }
        if !self.has_any(Watch::all_of_process(process)) {
            // A worker may still have the report, so its signals are read before they are deleted.
            if let Some(report) = self.reported.remove(&process) {
                report.signals();
            }
            let _ = self.origins_map.lock().remove(&key_of(process));
        }
    }

    pub fn remove_all_of(&mut self, watcher: u32) {
        let its_watches: Vec<Watch> =
            self.watches.keys().filter(|watch| watch.watcher == watcher).copied().collect();
        for watch in its_watches {
            self.remove(watch.id(), Process { pid: watch.pid, start: watch.start });
        }
    }

    /// Posts the exit probe's report to everyone who watches that process.
    pub fn deliver(&mut self, exited: Exited, subscribers: &Subscribers, awake: &Waker) {
        let process = process_of(&exited);
        // A second report can come if the entry was made anew between the two exit probes of an older
        // kernel. Only the first report knows the sender.
        if self.reported.contains_key(&process) || !self.has_any(Watch::all_of_process(process)) {
            return;
        }
        let origins_map = self.origins_map.clone();
        let exited = Arc::new(ExitReport { exited, signals: OnceLock::new(), origins_map });
        for (watch, _) in self.watches.range(Watch::all_of_process(process)) {
            post(&exited, watch.id(), subscribers, awake);
        }
        self.reported.insert(process, exited);
    }

    /// Posts the signal probe's report to everyone who watches that process.
    pub fn deliver_signal(
        &self,
        signal: JobControlSignal,
        subscribers: &Subscribers,
        awake: &Waker,
    ) {
        let Some(process) = process_with(signal.process) else { return };
        for (watch, _) in self.watches.range(Watch::all_of_process(process)) {
            subscribers.post_job_control(watch.id(), awake);
        }
    }

    fn has_any(&self, range: RangeInclusive<Watch>) -> bool {
        self.watches.range(range).next().is_some()
    }

    /// Makes sure that the kernel watches `pid`. An entry that exists is left as it is, because the
    /// signal probe keeps the senders in it.
    fn create_entry(&mut self, pid: u32) -> bool {
        match self.processes_map.insert(pid, [0; size_of::<SignalHistory>()], BPF_NOEXIST) {
            Ok(()) => true,
            Err(MapError::SyscallError(error)) => error.io_error.kind() == ErrorKind::AlreadyExists,
            Err(_) => false,
        }
    }

    /// Tells the exit probe which sockets to examine when `pid` exits.
    fn write_held_sockets(&mut self, pid: u32) {
        let watches = self.watches.range(Watch::all_of_pid(pid)).take(WATCHES_SEARCHED);
        let sockets = watches.map(|(_, socket)| *socket).filter(|socket| socket.inode != 0);
        let mut slots = HeldSockets::default();
        for (slot, socket) in slots.iter_mut().zip(sockets) {
            *slot = socket;
        }
        let value: [u8; size_of::<HeldSockets>()] = transmute!(slots);
        // If this fails, the record is removed a little later, once its socket is really closed.
        let _ = self.held_sockets_map.insert(pid, value, 0);
    }

    /// Counts the entries in the kernel maps and both tables.
    #[cfg(test)]
    pub fn entry_count(&self) -> usize {
        let in_kernel = self.processes_map.keys().count()
            + self.held_sockets_map.keys().count()
            + self.origins_map.lock().keys().count();
        in_kernel + self.watches.len() + self.reported.len()
    }
}

fn post(report: &Arc<ExitReport>, to: WatchId, subscribers: &Subscribers, awake: &Waker) {
    let news = News::Exit(report.clone());
    subscribers.post(to, Source::EbpfExit, report.exited.monotonic_ns, news, awake);
}
