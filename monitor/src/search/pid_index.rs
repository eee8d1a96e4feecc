//! An index from a pid inside a container to the same process's pid in the monitor's namespace.
//!
//! A record holds the pid that its writer saw, which may be in a nested pid namespace. The kernel
//! offers no look-up in that direction, so this reads `NStgid` from each process's `/proc/PID/status`
//! and remembers it. A refresh normally reads only the processes that are new since the last one.
//! The search for a record's owner uses the index, and so does a claim that names a pid.

use std::{
    collections::{BTreeSet, HashMap},
    ops::RangeInclusive,
    sync::LazyLock,
};

use parking_lot::Mutex;
use rustix::{
    fs::{self, Mode, OFlags, SeekFrom},
    io::{Errno, Result},
};

use crate::evidence::process::{self, Pids, Stat};

/// A fork that is under way has its pid, but is not yet in /proc. So each partial listing starts this
/// many pids before the end of the last one.
const OVERLAP: u32 = 64;
/// The index may hold this many dead processes, beyond one for each living process.
const SLACK: usize = 1024;

/// All workers share one index, since it costs time and memory for every process on the host.
///
/// The lock guards the whole index, and is held while /proc is listed and the new processes' `status`
/// files are read. No other lock is taken under it, so a `progress` callback must take none.
static INDEX: LazyLock<Mutex<PidIndex>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct PidIndex {
    /// Maps the pid of each process that was read to the inode of its /proc directory. A new process
    /// with the same pid has another inode.
    known: HashMap<u32, u64>,
    /// Each pair is a pid in a nested namespace, and the same process's pid in ours.
    nested: BTreeSet<(u32, u32)>,
    /// The counters at the last refresh. `None` makes the next refresh list every process.
    last_refresh: Option<ForkCounters>,
    /// How many processes the last full listing had.
    process_count: usize,
}

/// The kernel's counters that show which pids have been handed out between two moments.
#[derive(Clone, Copy)]
struct ForkCounters {
    forks: u64,
    last_pid: u32,
}

impl ForkCounters {
    fn read() -> Option<Self> {
        let stat = std::fs::read_to_string("/proc/stat").ok()?;
        let forks = stat.lines().find_map(|line| line.strip_prefix("processes "))?.parse().ok()?;
        Some(Self { forks, last_pid: last_pid()? })
    }

    /// Returns a range that holds every pid handed out since `earlier`, or `None` if the pids may
    /// have wrapped around.
    fn new_pids_since(self, earlier: Self) -> Option<RangeInclusive<u32>> {
        let span = self.last_pid.checked_sub(earlier.last_pid)?;
        if self.forks - earlier.forks > u64::from(span + OVERLAP) {
            return None;
        }
        Some(earlier.last_pid.saturating_sub(OVERLAP)..=self.last_pid)
    }
}

/// Returns the pid that the kernel handed out last.
pub fn last_pid() -> Option<u32> {
    std::fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().last()?.parse().ok()
}

/// Returns how many threads there are on the host, which is at least the number of processes.
fn thread_count() -> Option<usize> {
    let loadavg = std::fs::read_to_string("/proc/loadavg").ok()?;
    let (_running, all) = loadavg.split_whitespace().nth(3)?.split_once('/')?;
    all.parse().ok()
}

/// Lists the processes in this range of pids, in order, each with the inode of its /proc directory.
pub fn list_processes(pids: RangeInclusive<u32>) -> Result<Vec<(u32, u64)>> {
    /// /proc lists a process at this position plus its pid, so a seek skips the lower pids.
    const TGID_OFFSET: u64 = 258;
    let proc = fs::open("/proc", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    if *pids.start() > 0 {
        fs::seek(&proc, SeekFrom::Start(TGID_OFFSET + u64::from(*pids.start())))?;
    }
    let mut processes = Vec::new();
    for entry in fs::Dir::new(proc)? {
        let entry = entry?;
        let name = entry.file_name().to_str().ok();
        let Some(pid) = name.and_then(|name| name.parse::<u32>().ok()) else { continue };
        if pid > *pids.end() {
            break;
        }
        processes.push((pid, entry.ino()));
    }
    Ok(processes)
}

/// How much of /proc a refresh lists.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Refresh {
    /// Only the pids that were handed out since the last refresh, if those can be told.
    NewProcesses,
    AllProcesses,
}

impl PidIndex {
    fn refresh(&mut self, extent: Refresh, progress: &dyn Fn()) -> Result<()> {
        let counters = ForkCounters::read();
        // This is taken, so that a refresh that fails is followed by a full one.
        let new_pids = match (self.last_refresh.take(), counters) {
            (Some(earlier), Some(now)) if extent == Refresh::NewProcesses => {
                now.new_pids_since(earlier)
            }
            _ => None,
        };
        let is_full_listing = new_pids.is_none();
        let listed = list_processes(new_pids.unwrap_or(0..=u32::MAX))?;
        for &(pid, inode) in &listed {
            if self.known.get(&pid) == Some(&inode) {
                continue;
            }
            let Some(status) = process::unless_over(pid, || pids_of(pid))? else { continue };
            for nested_pid in status.pids.into_iter().skip(1) {
                self.nested.insert((nested_pid, pid));
            }
            self.known.insert(pid, inode);
            progress();
        }
        if is_full_listing {
            self.forget_all_but(&listed);
        }
        // Only a full listing shows which processes have died, so one is due when they may be many.
        if self.known.len() < 2 * self.process_count + SLACK {
            self.last_refresh = counters;
        }
        Ok(())
    }

    /// `living` is a full listing of /proc.
    fn forget_all_but(&mut self, living: &[(u32, u64)]) {
        let is_living = |pid: &u32| living.binary_search_by_key(pid, |(pid, _)| *pid).is_ok();
        self.known.retain(|pid, _| is_living(pid));
        self.known.shrink_to(2 * living.len());
        self.nested.retain(|(_, pid)| is_living(pid));
        self.process_count = living.len();
    }

    fn shrink(&mut self) {
        if self.known.len() > SLACK
            && thread_count().is_some_and(|threads| self.known.len() > 2 * threads + SLACK)
            && let Ok(living) = list_processes(0..=u32::MAX)
        {
            self.forget_all_but(&living);
        }
    }

    /// Returns our pids for the processes that may have `pid` in our namespace or in a nested one.
    fn look_up(&self, pid: u32) -> Vec<u32> {
        let mut our_pids = Vec::new();
        for &(_, our_pid) in self.nested.range((pid, 0)..=(pid, u32::MAX)) {
            if our_pid != pid {
                our_pids.push(our_pid);
            }
        }
        our_pids.push(pid);
        our_pids
    }
}

/// A process that /proc refuses to show must be indexed too, or its record would seem to name nobody.
/// Only the searches for that process's own pids then end in doubt.
fn pids_of(pid: u32) -> Result<Pids> {
    match Pids::read(pid) {
        Err(error) if error == Errno::SRCH || process::is_refused(error) => {
            Pids::read_through_pidfd(pid)
        }
        result => result,
    }
}

/// Brings the index up to date. It calls `progress` for each process that it reads.
pub fn refresh(extent: Refresh, progress: &dyn Fn()) -> Result<()> {
    INDEX.lock().refresh(extent, progress)
}

/// Frees the memory of processes that have died, if they are most of the index.
///
/// Call this now and then, because a host that has come to rest has no refreshes. It waits for no
/// lock, and makes no system call while the index is small.
pub fn shrink_pid_index() {
    if let Some(mut index) = INDEX.try_lock() {
        index.shrink();
    }
}

/// Returns the running processes that have `pid` in any namespace, as of the last [`refresh`].
pub fn processes_with_pid(pid: u32) -> Result<Vec<Stat>> {
    // The lock is released before /proc/PID/stat is read, because that read hangs for as long as the
    // process's `exec` hangs in a filesystem.
    let our_pids = INDEX.lock().look_up(pid);
    let mut found = Vec::new();
    for our_pid in our_pids {
        let read = || Ok((Pids::read(our_pid)?.pids, Stat::read(our_pid)?));
        let Some((pids, stat)) = process::unless_over(our_pid, read)? else { continue };
        // /proc also answers for a thread's id, with the pids of the thread's process.
        let is_thread = pids.first() != Some(&our_pid);
        if is_thread || !pids.contains(&pid) || stat.is_kernel_thread {
            continue;
        }
        if stat.exiting && process::is_over(our_pid)? {
            continue;
        }
        found.push(stat);
    }
    Ok(found)
}

/// Returns those of these pids that no process has, in any namespace that we can see.
pub fn unused_pids(pids: impl Iterator<Item = u32>) -> Result<BTreeSet<u32>> {
    refresh(Refresh::AllProcesses, &|| ())?;
    Ok(pids.filter(|pid| processes_with_pid(*pid).is_ok_and(|found| found.is_empty())).collect())
}

/// Returns our pid for the process that has `pid` in the namespace of the process `caller`.
pub fn translate(pid: u32, caller: u32) -> Result<Option<u32>> {
    let is_in_our_namespace = Pids::read(caller)?.pids.len() == 1;
    if is_in_our_namespace {
        return Ok(Some(pid));
    }
    refresh(Refresh::AllProcesses, &|| ())?;
    let namespace_of = |pid| std::fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    for stat in processes_with_pid(pid)? {
        let our_pid = stat.process.pid;
        if Pids::read(our_pid).is_ok_and(|status| status.pids.last() == Some(&pid))
            && let Some(namespace) = namespace_of(our_pid)
            && namespace_of(caller) == Some(namespace)
        {
            return Ok(Some(our_pid));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_index_forgets_a_burst_of_dead_processes_with_no_refresh() {
        let mut index = PidIndex::default();
        index.refresh(Refresh::AllProcesses, &|| ()).unwrap();
        // No process can have these pids.
        let burst = 200_000;
        for pid in (1 << 23..).take(burst) {
            index.known.insert(pid, 0);
            index.nested.insert((1, pid));
        }
        index.shrink();
        assert!(index.known.capacity() < burst / 2);
        assert!(index.look_up(1).iter().all(|pid| *pid < 1 << 23));
        assert!(index.known.contains_key(&std::process::id()));
    }
}
