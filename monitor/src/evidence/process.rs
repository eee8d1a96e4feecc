//! Finds out about one process, through /proc and a pidfd: whether it still runs, when it started, who
//! owns it and which sockets it has open.
//!
//! A pid can be reused, so a `Process` is a pid together with its start time. [`check`] gives the answer
//! that decides whether a session's owner is gone, and it reports a failed check as unknown.

use std::{
    fmt::Display,
    fs,
    io::Read,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    time::Duration,
};

use arcstr::ArcStr;
use presenced_api::text::shared;
use presenced_core::{Doubt, Liveness, Process};
use procfs::FromRead;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{CWD, Mode, OFlags, RawDir, readlinkat_raw},
    io::{Errno, Result},
    path::{Arg, DecInt},
    process::{Pid, PidfdFlags, pidfd_open},
    time::ClockId,
};

use super::HOST;
use crate::sys::{clock, doubt, errno};

// These are bits of the `flags` field in /proc/PID/stat.
const PF_EXITING: u32 = 0x4;
const PF_FORKNOEXEC: u32 = 0x40;
const PF_KTHREAD: u32 = 0x20_0000;

/// The fields of /proc/PID/stat that the monitor uses.
pub struct Stat {
    pub process: Process,
    pub comm: String,
    pub parent: u32,
    /// The session in the sense of setsid(2).
    pub session: u32,
    pub is_kernel_thread: bool,
    /// Whether the main thread has begun to exit. Other threads may still run.
    pub exiting: bool,
    /// Whether a signal or a debugger has stopped the main thread.
    pub is_stopped: bool,
    /// Whether it has called `exec` since it was forked.
    pub has_execed: bool,
    /// The device number of its controlling terminal.
    pub terminal: Option<u64>,
    pub rss_bytes: u64,
    /// The CPU time that its threads have used, in clock ticks.
    pub cpu_ticks: u64,
    /// The same for the children that it has waited for, and for theirs.
    pub children_cpu_ticks: u64,
    /// It has waited for a child, or it has the kernel do that by ignoring SIGCHLD.
    pub may_have_reaped: bool,
    wait_status: u32,
}

/// Reads a file under /proc/`who`. ESRCH means that /proc shows no such process.
pub fn read(who: impl Display, file: &str) -> Result<Vec<u8>> {
    let mut content = Vec::with_capacity(2048);
    // `take` keeps std from asking for a size that /proc does not know.
    let opened = fs::File::open(format!("/proc/{who}/{file}"));
    match opened.and_then(|file| file.take(u64::MAX).read_to_end(&mut content)).map_err(errno) {
        Ok(_) => Ok(content),
        Err(Errno::NOENT) => Err(Errno::SRCH),
        Err(error) => Err(error),
    }
}

/// Whether an error from /proc says that the process or thread has exited, or the descriptor was closed.
pub fn has_gone(error: Errno) -> bool {
    matches!(error, Errno::NOENT | Errno::SRCH)
}

/// Whether an error from /proc says that we lack the right to look, as under `hidepid=1`.
pub fn is_refused(error: Errno) -> bool {
    matches!(error, Errno::ACCESS | Errno::PERM)
}

fn open(path: &str) -> Result<OwnedFd> {
    rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

/// Lists the names that are numbers in a directory of /proc, such as pids or descriptors, in order.
/// A listing that breaks off is an error, since it would pass for a complete one.
pub fn numbers_in(path: &str) -> Result<Vec<u32>> {
    numbers_of(&open(path)?)
}

fn numbers_of(dir: &OwnedFd) -> Result<Vec<u32>> {
    let mut numbers = Vec::new();
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(dir, &mut buffer);
    while let Some(entry) = entries.next() {
        if let Ok(name) = entry?.file_name().to_str()
            && let Ok(number) = name.parse()
        {
            numbers.push(number);
        }
    }
    Ok(numbers)
}

/// Returns the inode of the socket that a thread has at this descriptor now, or `None` if the
/// descriptor is closed or is no socket.
pub fn check_descriptor(thread: u32, fd: u32) -> Result<Option<u32>> {
    match socket_behind(CWD, format!("/proc/{thread}/fd/{fd}")) {
        Err(Errno::NOENT | Errno::SRCH) => Ok(None),
        checked => checked,
    }
}

/// Like [`check_descriptor`], but a failure gives `None` too. That is safe for a caller that acts only on a
/// socket that it finds.
pub fn socket_at(thread: u32, fd: u32) -> Option<u32> {
    check_descriptor(thread, fd).ok()?
}

/// Reads a link in /proc/PID/fd, whose target is `socket:[INODE]` for a socket.
fn socket_behind(dir: impl AsFd, link: impl Arg) -> Result<Option<u32>> {
    let mut buffer = [MaybeUninit::uninit(); 24];
    let (target, _) = readlinkat_raw(dir, link, &mut buffer)?;
    Ok(socket_inode_in(target))
}

fn socket_inode_in(target: &[u8]) -> Option<u32> {
    str::from_utf8(target).ok()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

/// A listing of a thread's descriptors. It keeps /proc/PID/fd open, which makes reading each one cheap.
pub struct Descriptors {
    pub thread: u32,
    pub numbers: Vec<u32>,
    dir: OwnedFd,
}

impl Descriptors {
    pub fn list(thread: u32) -> Result<Self> {
        let dir = open(&format!("/proc/{thread}/fd"))?;
        Ok(Self { thread, numbers: numbers_of(&dir)?, dir })
    }

    pub fn socket_at(&self, fd: u32) -> Option<u32> {
        socket_behind(&self.dir, DecInt::new(fd)).ok()?
    }

    /// Returns the inodes of all the sockets. Unlike `socket_at`, it fails if a descriptor cannot be read.
    pub fn sockets(&self) -> Result<Vec<u32>> {
        let mut sockets = Vec::new();
        for fd in &self.numbers {
            match socket_behind(&self.dir, DecInt::new(*fd)) {
                Ok(socket) => sockets.extend(socket),
                Err(error) if has_gone(error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(sockets)
    }
}

/// Returns the process's effective uid.
pub fn uid_of(pid: u32) -> Option<u32> {
    rustix::fs::stat(format!("/proc/{pid}")).ok().map(|stat| stat.st_uid)
}

/// Whether `uid` may learn about this process. Root may learn about any, and a user about their own.
pub fn is_visible_to(pid: u32, uid: u32) -> bool {
    uid == 0 || uid_of(pid) == Some(uid)
}

impl Stat {
    pub fn read(pid: u32) -> Result<Self> {
        let stat =
            procfs::process::Stat::from_read(&read(pid, "stat")?[..]).or(Err(Errno::SRCH))?;
        Ok(Self {
            process: Process { pid, start: stat.starttime },
            parent: stat.ppid as u32,
            session: stat.session as u32,
            is_kernel_thread: stat.flags & PF_KTHREAD != 0,
            exiting: stat.flags & PF_EXITING != 0,
            is_stopped: matches!(stat.state, 'T' | 't'),
            has_execed: stat.flags & PF_FORKNOEXEC == 0,
            terminal: if stat.tty_nr == 0 { None } else { Some(stat.tty_nr as u32 as u64) },
            rss_bytes: stat.rss * rustix::param::page_size() as u64,
            cpu_ticks: stat.utime + stat.stime,
            children_cpu_ticks: (stat.cutime + stat.cstime) as u64,
            // Every child that has forked has had a page fault, which its parent's total then includes.
            may_have_reaped: stat.cminflt != 0 || stat.sigignore & (1 << (libc::SIGCHLD - 1)) != 0,
            wait_status: stat.exit_code.unwrap_or(0) as u32,
            comm: stat.comm,
        })
    }

    /// Returns the wait status of a process that has begun to exit and is not yet reaped.
    pub fn wait_status(&self) -> Option<u32> {
        if !self.exiting {
            return None;
        }
        // /proc shows 0 to a reader that may not trace the process. Reading this link needs the same
        // right, so it tells a real 0 from a hidden status.
        if self.wait_status == 0
            && fs::read_link(format!("/proc/{}/ns/pid", self.process.pid)).is_err()
        {
            return None;
        }
        Some(self.wait_status)
    }
}

/// A process's pid in each namespace, from ours to its own.
pub struct Pids {
    pub pids: Vec<u32>,
}

impl Pids {
    /// Whether the process is the init of its own pid namespace.
    pub fn is_init(&self) -> bool {
        self.pids.last() == Some(&1)
    }

    pub fn read(who: impl Display) -> Result<Self> {
        Self::parse(&read(who, "status")?, "NStgid:")
    }

    /// Asks a pidfd instead, which also works for a process that /proc refuses to show.
    pub fn read_through_pidfd(pid: u32) -> Result<Self> {
        let pidfd = open_pidfd(pid)?;
        Self::parse(&read("thread-self", &format!("fdinfo/{}", pidfd.as_raw_fd()))?, "NSpid:")
    }

    fn parse(text: &[u8], key: &str) -> Result<Self> {
        let text = String::from_utf8_lossy(text);
        let line = text.lines().find_map(|line| line.strip_prefix(key)).ok_or(Errno::SRCH)?;
        let pids: Vec<_> = line.split_whitespace().filter_map(|pid| pid.parse().ok()).collect();
        // A task that is released in mid-read shows no pid, 0 or -1.
        if pids.is_empty() || pids.contains(&0) { Err(Errno::SRCH) } else { Ok(Self { pids }) }
    }
}

/// Returns what the process's time namespace adds to the time since boot.
pub fn boottime_offset_ns(pid: u32) -> Result<i64> {
    let read_offset = |thread| parse_boottime_offset(&read(thread, "timens_offsets")?);
    match through_any_thread(pid, read_offset)? {
        Some(offset) => Ok(offset),
        // A kernel with no time namespaces has this file for no process, and shifts nobody's clock.
        None if matches!(rustix::fs::stat("/proc/self/timens_offsets"), Err(Errno::NOENT)) => Ok(0),
        None => Err(Errno::SRCH),
    }
}

/// Reads the line `boottime SECONDS NANOSECONDS`.
fn parse_boottime_offset(offsets: &[u8]) -> Result<i64> {
    // A thread that has exited is in no namespace, and its file is empty.
    if offsets.is_empty() {
        return Err(Errno::SRCH);
    }
    let offsets = String::from_utf8_lossy(offsets);
    let line = offsets.lines().find_map(|line| line.strip_prefix("boottime")).ok_or(Errno::IO)?;
    let mut numbers = line.split_whitespace().map(str::parse::<i64>);
    let (Some(Ok(seconds)), Some(Ok(nanoseconds))) = (numbers.next(), numbers.next()) else {
        return Err(Errno::IO);
    };
    Ok(seconds.saturating_mul(1_000_000_000).saturating_add(nanoseconds))
}

/// Returns the inode number of the process's own pid namespace.
pub fn pid_namespace(pid: u32) -> Result<u64> {
    Ok(rustix::fs::stat(format!("/proc/{pid}/ns/pid"))?.st_ino)
}

/// Returns the length of a clock tick, which is the unit of the start times in /proc.
pub fn tick_ns() -> i64 {
    1_000_000_000 / rustix::param::clock_ticks_per_second() as i64
}

/// Opens a pidfd. ESRCH means that no process has this pid.
pub fn open_pidfd(pid: u32) -> Result<OwnedFd> {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(Errno::SRCH)?;
    match pidfd_open(pid, PidfdFlags::empty()) {
        // These mean that the number now belongs to a thread, or only to a process group.
        Err(Errno::INVAL | Errno::NOENT) => Err(Errno::SRCH),
        other => other,
    }
}

/// Whether no process with this pid has a thread left. Unlike /proc, a pidfd cannot be fooled by a
/// main thread that exits first, by threads that hand over to each other, or by `hidepid`.
pub fn is_over(pid: u32) -> Result<bool> {
    let reads_as_exited = || match open_pidfd(pid) {
        Ok(pidfd) => {
            let mut polled = [PollFd::from_borrowed_fd(pidfd.as_fd(), PollFlags::IN)];
            Ok(poll(&mut polled, Some(&Timespec::default()))? > 0)
        }
        Err(Errno::SRCH) => Ok(true),
        Err(error) => Err(error),
    };
    // When another thread calls `exec`, it becomes the main thread. A poll at that moment sees the old
    // main thread, alone and dead. So a second poll must agree, and that one sees the new main thread.
    Ok(reads_as_exited()? && reads_as_exited()?)
}

/// Calls `read`, which reads one of the process's files in /proc. Returns `None` if that fails because
/// the process has exited. ESRCH means that the process exists, but that /proc hides it from us.
pub fn unless_over<T>(pid: u32, read: impl Fn() -> Result<T>) -> Result<Option<T>> {
    match read() {
        Err(Errno::SRCH) if is_over(pid)? => Ok(None),
        // The process's directory vanishes for an instant when a thread calls `exec`, so try again.
        Err(Errno::SRCH) => match read() {
            Err(Errno::SRCH) if is_over(pid)? => Ok(None),
            again => again.map(Some),
        },
        first => first.map(Some),
    }
}

/// Finds out whether the process still runs. It also returns /proc/PID/stat, if that is still there.
pub fn check(process: Process) -> (Liveness, Option<Stat>) {
    let stat = match unless_over(process.pid, || Stat::read(process.pid)) {
        Ok(Some(stat)) if stat.process == process => stat,
        // The process has exited, or its pid now belongs to another.
        Ok(_) => return (Liveness::Gone, None),
        Err(Errno::SRCH) => return (Liveness::Unknown(Doubt::PidInvisible), None),
        Err(error) => return (Liveness::Unknown(doubt(error)), None),
    };
    if !stat.exiting {
        return (Liveness::Runs, Some(stat));
    }
    // The main thread is exiting, but the process lives for as long as any other thread does.
    let liveness = match is_over(process.pid) {
        Ok(true) => Liveness::Gone,
        Ok(false) if matches!(running_thread(process.pid), Ok(Some(_))) => Liveness::Runs,
        // This proves no death, so it is also safe if the threads could not be read.
        Ok(false) => Liveness::SeemsExiting,
        Err(error) => Liveness::Unknown(doubt(error)),
    };
    (liveness, Some(stat))
}

/// Returns the process's parent, that one's parent and so on, up to 64 of them.
pub fn ancestors(process: Process) -> Vec<Process> {
    let mut ancestors = Vec::new();
    let mut parent = match Stat::read(process.pid) {
        Ok(stat) if stat.process == process => stat.parent,
        _ => return ancestors,
    };
    while ancestors.len() < 64 {
        let Ok(stat) = Stat::read(parent) else { break };
        ancestors.push(stat.process);
        parent = stat.parent;
    }
    ancestors
}

/// Returns the id of one of the process's threads that has not begun to exit.
pub fn running_thread(pid: u32) -> Result<Option<u32>> {
    let threads = match numbers_in(&format!("/proc/{pid}/task")) {
        Err(error) if has_gone(error) => return Ok(None),
        listed => listed?,
    };
    for thread in threads {
        let text = match read(pid, &format!("task/{thread}/stat")) {
            Err(Errno::SRCH) => continue,
            text => text?,
        };
        let Ok(stat) = procfs::process::Stat::from_read(&text[..]) else { continue };
        if stat.flags & PF_EXITING == 0 {
            return Ok(Some(thread));
        }
    }
    Ok(None)
}

/// Calls `read` with the id of the main thread. If that has exited, it shows none of the process's
/// namespaces, so another thread is tried. Returns `None` if no thread is left.
pub fn through_any_thread<T>(pid: u32, read: impl Fn(u32) -> Result<T>) -> Result<Option<T>> {
    let unless_gone = |thread| match read(thread) {
        Err(error) if has_gone(error) => Ok(None),
        result => result.map(Some),
    };
    if let Some(value) = unless_gone(pid)? {
        return Ok(Some(value));
    }
    match running_thread(pid)? {
        Some(thread) => unless_gone(thread),
        None => Ok(None),
    }
}

/// Returns how long after boot the process started.
pub fn started(process: Process) -> Duration {
    Duration::from_nanos(process.start.saturating_mul(tick_ns() as u64))
}

/// Returns how long ago the process started.
pub fn age(process: Process) -> Duration {
    clock(ClockId::Boottime).saturating_sub(started(process))
}

/// Returns the start time, in clock ticks, that a process would get now.
pub fn current_tick() -> u64 {
    clock(ClockId::Boottime).as_nanos() as u64 / tick_ns() as u64
}

/// Returns the process's working directory, unless `uid` may not learn about the process, as after it has
/// run a setuid program.
pub fn cwd_if_visible(pid: u32, uid: u32) -> Option<ArcStr> {
    let path = fs::read_link(format!("/proc/{pid}/cwd")).ok()?;
    // This is checked after the read, in case the process runs such a program in between.
    if !is_visible_to(pid, uid) {
        return None;
    }
    Some(shared(&path.to_string_lossy()))
}

/// Returns the arguments of a thread's process, up to 128 KiB of them. This reads that process's memory,
/// so it hangs if the memory is a file on a filesystem that hangs.
pub fn arguments(thread: u32) -> Result<Vec<String>> {
    let mut text = Vec::new();
    let file = fs::File::open(format!("/proc/{thread}/cmdline")).map_err(errno)?;
    file.take(128 << 10).read_to_end(&mut text).map_err(errno)?;
    // A program that shortens its command line fills the rest with zeros.
    let text = String::from_utf8_lossy(&text);
    Ok(text.trim_end_matches('\0').split_terminator('\0').map(str::to_owned).collect())
}

/// Whether `start`, in clock ticks, is the process's start time. A process in another time namespace
/// reads a shifted start time for itself, and that counts too.
pub fn started_at(process: Process, start: u64) -> Result<bool> {
    if process.start == start {
        return Ok(true);
    }
    let shift_ns = boottime_offset_ns(process.pid)?.saturating_sub(HOST.boottime_offset_ns);
    let start_as_it_sees_it = process.start.wrapping_add_signed(shift_ns / tick_ns());
    // The shift need not be a whole number of ticks, so the result may be off by one.
    Ok(shift_ns != 0 && start_as_it_sees_it.abs_diff(start) <= 1)
}

/// Returns the path of the process's cgroup. That is its cgroup v2, unless the host uses cgroup v1,
/// where systemd keeps its units in a hierarchy of its own.
pub fn cgroup(pid: u32) -> Option<ArcStr> {
    let text = read(pid, "cgroup").ok()?;
    let text = String::from_utf8_lossy(&text);
    // A line reads `ID:CONTROLLERS:PATH`, and the line for cgroup v2 has no controllers.
    let path_after = |key| text.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(key));
    let path = match path_after(":") {
        Some("/") => path_after("name=systemd:").unwrap_or("/"),
        Some(v2_path) => v2_path,
        None => path_after("name=systemd:")?,
    };
    Some(shared(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No process can have this pid.
    const NO_PID: u32 = 1 << 23;

    #[test]
    fn a_listing_that_breaks_off_is_an_error() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().to_str().unwrap().to_owned();
        fs::write(dir.path().join("7"), "").unwrap();
        assert_eq!(numbers_in(&path), Ok(vec![7]));
        // Reading a deleted directory fails in the same way as reading that of a reaped process.
        let opened = open(&path).unwrap();
        dir.close().unwrap();
        assert_eq!(numbers_of(&opened), Err(Errno::NOENT));
    }

    #[test]
    fn a_time_offset_that_cannot_be_read_is_not_zero() {
        assert_eq!(parse_boottime_offset(b"monotonic 1 0\nboottime  -2  5\n"), Ok(-1_999_999_995));
        assert_eq!(parse_boottime_offset(b""), Err(Errno::SRCH));
        assert_eq!(parse_boottime_offset(b"boottime 2\n"), Err(Errno::IO));
        let has_time_namespaces = fs::exists("/proc/self/timens_offsets").unwrap();
        let expected = if has_time_namespaces { Err(Errno::SRCH) } else { Ok(0) };
        assert_eq!(boottime_offset_ns(NO_PID), expected);
    }

    #[test]
    fn a_process_that_has_gone_is_no_failure() {
        assert_eq!(running_thread(NO_PID), Ok(None));
        assert_eq!(through_any_thread(NO_PID, |thread| read(thread, "stat")), Ok(None));
        let refused = through_any_thread(NO_PID, |_| Err::<(), _>(Errno::PERM));
        assert_eq!(refused, Err(Errno::PERM));
    }
}
