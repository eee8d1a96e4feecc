//! Finds which socket is bound to a socket file, and which process holds that socket.
//!
//! The kernel's `sock_diag` says which socket is bound to a file, and `/proc/PID/fd` says who has it.
//! The likeliest processes are tried first, and only then are all of them scanned. The result only
//! says which process to watch. Whether the file is still bound is always settled by a connect probe.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use presenced_api::text::BytePath;
use presenced_core::{Descriptor, Holder};

use super::{
    SearchJob,
    holder_cache::{CachedHolder, HolderCache, OpenSocket},
    netns, pid_index,
};
use crate::{
    evidence::process::{self, Descriptors, Pids, Stat, socket_at},
    sys::diag::{Bound, Diag},
};

/// A new session's holder is usually a new process, and its socket is one of that process's last
/// descriptors. Guessing so spares a scan, and is tried for a batch of at most this many files.
const GUESS_BATCH_LIMIT: usize = 4;
/// Guessing looks for new processes among this many of the latest pids.
const GUESS_PID_RANGE: u32 = 256;
/// It tries at most this many processes.
const GUESS_PROCESS_LIMIT: usize = 32;
/// It reads this many of each process's last descriptors.
const GUESS_DESCRIPTORS_PER_PROCESS: usize = 32;
/// It asks the kernel about at most this many sockets of one process.
const GUESS_SOCKETS_PER_PROCESS: usize = 8;
/// It asks the kernel about at most this many sockets in all.
const GUESS_SOCKET_LIMIT: usize = 32;

/// A socket file whose holder is sought.
pub struct WantedSocket {
    /// Only processes that this user may see can be given as the holder.
    uid: u32,
    path: BytePath,
    device: u64,
    inode: u64,
    /// The pid of the session's known owner, or else the pid that its record names.
    expected_pid: Option<u32>,
}

/// Returns the sockets among a process's highest `count` descriptors, highest first. What cannot be
/// read is left out. That is safe, because a holder that is not found is never taken for a dead one.
pub fn sockets_of(pid: u32, count: usize, progress: &dyn Fn()) -> Vec<OpenSocket> {
    sockets_down_to(0, pid, count, progress)
}

/// Like [`sockets_of`], but does not read the descriptors below `lowest_fd`.
pub(super) fn sockets_down_to(
    lowest_fd: u32,
    pid: u32,
    count: usize,
    progress: &dyn Fn(),
) -> Vec<OpenSocket> {
    let mut sockets = Vec::new();
    let Some(descriptors) = descriptors_of(pid) else { return sockets };
    for &fd in descriptors.numbers.iter().rev().take(count) {
        if fd < lowest_fd {
            break;
        }
        progress();
        if let Some(socket) = descriptors.socket_at(fd) {
            sockets.push(OpenSocket { socket, pid, thread: descriptors.thread, fd });
        }
    }
    sockets
}

/// Returns the pids of all the processes that are seen to have each of these sockets open.
pub fn holders_of(sockets: &[u32]) -> rustix::io::Result<HashMap<u32, Vec<u32>>> {
    let mut holders =
        HashMap::<u32, Vec<u32>>::from_iter(sockets.iter().map(|it| (*it, Vec::new())));
    for pid in process::numbers_in("/proc")? {
        for open in sockets_of(pid, usize::MAX, &|| ()) {
            if let Some(pids) = holders.get_mut(&open.socket)
                && pids.last() != Some(&pid)
            {
                pids.push(pid);
            }
        }
    }
    Ok(holders)
}

fn descriptors_of(pid: u32) -> Option<Descriptors> {
    let list = |thread| Descriptors::list(thread).ok().filter(|list| !list.numbers.is_empty());
    if let Some(descriptors) = list(pid) {
        return Some(descriptors);
    }
    // A main thread that has exited shows no descriptors, but the process's other threads do.
    if !Stat::read(pid).ok()?.exiting {
        return None;
    }
    list(process::running_thread(pid).ok()??)
}

impl WantedSocket {
    pub fn of(job: &SearchJob) -> Self {
        let (device, inode) = job.socket_file;
        Self {
            uid: job.uid,
            path: job.endpoint.clone(),
            device,
            inode,
            expected_pid: job.expected_pid,
        }
    }

    fn file_name(&self) -> &[u8] {
        self.path.as_ref().file_name().unwrap_or_default().as_bytes()
    }

    /// If `bound` is the socket that is bound to this file, returns it with no process yet.
    fn match_with(&self, bound: &Bound) -> Option<Holder> {
        // sock_diag gives only the low 32 bits of the file's inode number.
        if bound.file_inode != self.inode as u32 {
            return None;
        }
        // On overlayfs and btrfs, `stat` and sock_diag give different devices, so the name has to do.
        // It may have a suffix, because ssh binds a temporary name and then links it.
        let same_device = bound.file_device == self.device;
        if !same_device && !base_name(&bound.name).starts_with(self.file_name()) {
            return None;
        }
        let exact = same_device && u64::from(bound.file_inode) == self.inode;
        Some(Holder { socket: bound.socket, exact, descriptor: None })
    }

    /// Chooses the process to watch, given one that has the socket open.
    ///
    /// A parent and its children often share a socket. This goes up through the parents that have it
    /// at the same descriptor, and stops at the expected pid, or else at the topmost. Without
    /// `may_be_shared`, a scan has shown that no parent has it.
    fn choose_holder(&self, open: OpenSocket, may_be_shared: bool) -> Option<Descriptor> {
        let OpenSocket { socket, pid, mut thread, fd } = open;
        let mut stat = Stat::read(pid).ok()?;
        while may_be_shared
            && socket_at(stat.parent, fd) == Some(socket)
            && !self.is_expected(stat.process.pid)
            && process::is_visible_to(stat.parent, self.uid)
            && let Ok(parent) = Stat::read(stat.parent)
        {
            thread = parent.process.pid;
            stat = parent;
        }
        // The pid may have been reused before its start time was read, so the socket is checked again.
        if socket_at(thread, fd) != Some(socket) {
            return None;
        }
        Some(Descriptor { process: stat.process, thread, fd })
    }

    /// Whether this process has the expected pid, in any of its pid namespaces.
    fn is_expected(&self, pid: u32) -> bool {
        let Some(expected) = self.expected_pid else { return false };
        pid == expected || Pids::read(pid).is_ok_and(|status| status.pids.contains(&expected))
    }
}

fn base_name(path: &[u8]) -> &[u8] {
    path.rsplit(|byte| *byte == b'/').next().unwrap_or_default()
}

/// Finds holders for one worker, and keeps what speeds up its later searches.
#[derive(Default)]
pub struct HolderFinder {
    /// The holder that was found last. It may well open more sockets.
    last_holder: Option<u32>,
    /// This is `None` until it has been filled.
    cache: Option<HolderCache>,
}

impl HolderFinder {
    /// Scans all processes for the holders of every bound socket, unless that has been done before.
    pub fn fill_cache(&mut self, uid: u32, progress: &dyn Fn()) {
        self.cache.get_or_insert_with(|| HolderCache::scan(uid, progress));
    }

    /// Returns the holder if the cache has it, and it still has the socket.
    pub fn find_cached(&mut self, wanted: &WantedSocket) -> Option<Holder> {
        let CachedHolder { mut open, is_shared } =
            self.cache.as_mut()?.take(wanted.device, wanted.inode)?;
        // The choice among processes that share the socket depends on which one it starts from.
        if let Some(pid) = wanted.expected_pid {
            open.pid = pid;
            open.thread = pid;
        }
        if !process::is_visible_to(open.pid, wanted.uid) {
            return None;
        }
        let descriptor = wanted.choose_holder(open, is_shared)?;
        Some(Holder { socket: open.socket, exact: true, descriptor: Some(descriptor) })
    }

    /// Returns a result for each of `wanted`: `None` if no socket was found bound to the file, and a
    /// holder with no descriptor if no process was found to have that socket.
    pub fn find(&mut self, wanted: &[WantedSocket], progress: &dyn Fn()) -> Vec<Option<Holder>> {
        let mut expected_pids: Vec<u32> = wanted.iter().filter_map(|it| it.expected_pid).collect();
        expected_pids.sort_unstable();
        expected_pids.dedup();
        let mut search = BatchSearch { wanted, found: vec![None; wanted.len()], progress };

        let diag = Diag::open().ok();
        if let Some(diag) = &diag
            && (1..=GUESS_BATCH_LIMIT).contains(&wanted.len())
        {
            search.guess(diag, &likely_holders(&expected_pids, self.last_holder));
        }
        if !search.found.iter().all(has_process) {
            let has_listed_our_netns = diag.is_some_and(|diag| search.match_bound_sockets(&diag));
            search.scan_processes(&expected_pids, has_listed_our_netns);
        }

        if let Some(last) = search.found.iter().rev().find_map(|holder| holder.as_ref()?.descriptor)
        {
            self.last_holder = Some(last.process.pid);
        }
        search.found
    }
}

fn has_process(holder: &Option<Holder>) -> bool {
    holder.is_some_and(|holder| holder.descriptor.is_some())
}

/// Returns the pids to guess at: the expected ones, the newest process, the last holder that was
/// found, and then the other new processes, newest first.
fn likely_holders(expected_pids: &[u32], last_holder: Option<u32>) -> Vec<u32> {
    let last_pid = pid_index::last_pid().unwrap_or(0);
    let recent = pid_index::list_processes(last_pid.saturating_sub(GUESS_PID_RANGE)..=last_pid);
    let mut newest_first = recent.unwrap_or_default().into_iter().rev().map(|(pid, _)| pid);
    let mut pids = expected_pids.to_vec();
    if let Some(newest) = newest_first.next() {
        pids.push(newest);
    }
    if let Some(last_holder) = last_holder {
        pids.push(last_holder);
    }
    pids.extend(newest_first);
    pids.truncate(GUESS_PROCESS_LIMIT);
    pids
}

/// Returns every pid on the host: the expected ones, which must be sorted, and then the newest first.
pub(super) fn all_pids_by_likelihood(expected_pids: &[u32]) -> Vec<u32> {
    let mut others = process::numbers_in("/proc").unwrap_or_default();
    others.retain(|pid| expected_pids.binary_search(pid).is_err());
    let last_pid = pid_index::last_pid().unwrap_or(0);
    others.sort_by_key(|pid| last_pid.wrapping_sub(*pid));
    [expected_pids, &others].concat()
}

/// One search for the holders of a batch of socket files.
struct BatchSearch<'a> {
    wanted: &'a [WantedSocket],
    /// The result so far for each of `wanted`.
    found: Vec<Option<Holder>>,
    progress: &'a dyn Fn(),
}

/// What a scan of the processes still has to find. The values are indices into the wanted files.
#[derive(Default)]
struct Unresolved<'a> {
    /// The files for which no bound socket is known, by file name.
    without_socket: HashMap<&'a [u8], Vec<usize>>,
    /// The files whose socket is known but has no known process, by socket.
    without_process: HashMap<u32, Vec<usize>>,
}

impl BatchSearch<'_> {
    /// Asks the kernel about the last few sockets of each of these processes.
    fn guess(&mut self, diag: &Diag, pids: &[u32]) {
        let mut sockets_tried = 0;
        for &pid in pids {
            if pid == std::process::id() {
                continue;
            }
            let sockets = sockets_of(pid, GUESS_DESCRIPTORS_PER_PROCESS, self.progress);
            for open in sockets.into_iter().take(GUESS_SOCKETS_PER_PROCESS) {
                // The query fails if the socket has closed, or is not a UNIX socket.
                let _ = diag.query(Some(open.socket), |bound| self.check_guess(open, &bound));
                sockets_tried += 1;
                if sockets_tried == GUESS_SOCKET_LIMIT || self.found.iter().all(Option::is_some) {
                    return;
                }
            }
        }
    }

    fn check_guess(&mut self, open: OpenSocket, bound: &Bound) {
        for (wanted, found) in self.wanted.iter().zip(&mut self.found) {
            if found.is_none()
                && let Some(holder) = wanted.match_with(bound)
                && process::is_visible_to(open.pid, wanted.uid)
            {
                *found = Some(Holder { descriptor: wanted.choose_holder(open, true), ..holder });
            }
        }
    }

    /// Lists every bound socket in our own network namespace, and matches each against the wanted
    /// files. Returns whether the listing succeeded.
    fn match_bound_sockets(&mut self, diag: &Diag) -> bool {
        let mut by_inode = HashMap::<u32, Vec<usize>>::new();
        for (index, wanted) in self.wanted.iter().enumerate() {
            by_inode.entry(wanted.inode as u32).or_default().push(index);
        }
        let listed = diag.query(None, |bound| {
            (self.progress)();
            let Some(indices) = by_inode.get(&bound.file_inode) else { return };
            for &index in indices {
                if let Some(holder) = self.wanted[index].match_with(&bound)
                    && self.found[index].is_none_or(|earlier| holder.exact && !earlier.exact)
                {
                    self.found[index] = Some(holder);
                }
            }
        });
        listed.is_ok()
    }

    /// Goes through the processes until every file has its socket and its holder.
    fn scan_processes(&mut self, expected_pids: &[u32], has_listed_our_netns: bool) {
        let mut unresolved = Unresolved::default();
        for (index, wanted) in self.wanted.iter().enumerate() {
            match self.found[index] {
                None => {
                    unresolved.without_socket.entry(wanted.file_name()).or_default().push(index)
                }
                Some(Holder { socket, descriptor: None, .. }) => {
                    unresolved.without_process.entry(socket).or_default().push(index);
                }
                Some(_) => {}
            }
        }
        let mut listed_namespaces = HashSet::new();
        if has_listed_our_netns && let Some(ours) = netns::identify(std::process::id()) {
            listed_namespaces.insert(ours);
        }
        let uids: HashSet<u32> = self.wanted.iter().map(|wanted| wanted.uid).collect();

        for pid in all_pids_by_likelihood(expected_pids) {
            (self.progress)();
            let lacks_sockets = !unresolved.without_socket.is_empty();
            if !lacks_sockets && unresolved.without_process.is_empty() {
                return;
            }
            if !uids.iter().any(|uid| process::is_visible_to(pid, *uid)) {
                continue;
            }
            if lacks_sockets
                && let Some(namespace) = netns::identify(pid)
                && listed_namespaces.insert(namespace)
            {
                self.match_by_name(pid, &mut unresolved);
            }
            if !unresolved.without_process.is_empty() {
                self.check_descriptors(pid, &mut unresolved);
            }
        }
    }

    /// Looks for the wanted files' sockets in the network namespace of `pid`. sock_diag cannot see
    /// into it, so this goes by the name that each socket was bound to.
    fn match_by_name(&mut self, pid: u32, unresolved: &mut Unresolved) {
        for listed in netns::entries(pid).unwrap_or_default() {
            if listed.connected {
                continue;
            }
            let Some(indices) = unresolved.without_socket.get_mut(base_name(&listed.name)) else {
                continue;
            };
            let Ok(file) = rustix::fs::lstat(as_seen_by(pid, &listed.name)) else { continue };
            let is_that_file = |index: &mut usize| {
                let wanted = &self.wanted[*index];
                wanted.device == file.st_dev && wanted.inode == file.st_ino
            };
            for index in indices.extract_if(.., is_that_file) {
                self.found[index] =
                    Some(Holder { socket: listed.socket, exact: false, descriptor: None });
                unresolved.without_process.entry(listed.socket).or_default().push(index);
            }
        }
        unresolved.without_socket.retain(|_, indices| !indices.is_empty());
    }

    /// Looks for the sockets that still lack a process among the descriptors of `pid`.
    fn check_descriptors(&mut self, pid: u32, unresolved: &mut Unresolved) {
        for open in sockets_of(pid, usize::MAX, self.progress) {
            let Some(indices) = unresolved.without_process.get_mut(&open.socket) else { continue };
            for &index in indices.iter() {
                let wanted = &self.wanted[index];
                if process::is_visible_to(pid, wanted.uid)
                    && let Some(holder) = &mut self.found[index]
                {
                    holder.descriptor = wanted.choose_holder(open, true);
                }
            }
            indices.retain(|index| !has_process(&self.found[*index]));
            if indices.is_empty() {
                unresolved.without_process.remove(&open.socket);
            }
        }
    }
}

/// Returns a path that leads us to the file that the process `pid` would reach by `name`.
fn as_seen_by(pid: u32, name: &[u8]) -> PathBuf {
    let (start, rest) = match name.strip_prefix(b"/") {
        Some(rest) => ("root", rest),
        None => ("cwd", name),
    };
    Path::new(&format!("/proc/{pid}/{start}")).join(OsStr::from_bytes(rest))
}
