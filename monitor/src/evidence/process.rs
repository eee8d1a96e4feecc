//! One process, as /proc and its pidfd show it.

use std::{
    fmt::Display,
    fs,
    io::Read,
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use presenced_api::text::shared;
use presenced_core::{Doubt, Liveness, Process};
use procfs::FromRead;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{CWD, Mode, OFlags, RawDir, readlinkat_raw},
    io::{Errno, Result},
    path::{Arg, DecInt},
    process::{Pid, PidfdFlags, pidfd_open},
};

use super::HOST;
use crate::sys::{doubt, errno};

const PF_EXITING: u32 = 0x4;
const PF_KTHREAD: u32 = 0x20_0000;

pub struct Stat {
    pub process: Process,
    pub comm: String,
    pub parent: u32,
    pub session: u32,
    pub is_kernel_thread: bool,
    /// These two are of the main thread only.
    pub exiting: bool,
    pub is_stopped: bool,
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

fn open(path: &str) -> Result<OwnedFd> {
    rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}

/// The numeric names in a directory of /proc, in order.
pub fn numbers_in(path: &str) -> Result<Vec<u32>> {
    open(path).map(|dir| numbers_of(&dir))
}

fn numbers_of(dir: &OwnedFd) -> Vec<u32> {
    let (mut buffer, mut numbers) = ([MaybeUninit::uninit(); 8192], Vec::new());
    let mut entries = RawDir::new(dir, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        numbers.extend(entry.file_name().to_str().ok().and_then(|name| name.parse::<u32>().ok()));
    }
    numbers
}

/// The inode of the socket that is at this descriptor now.
pub fn socket_at(thread: u32, fd: u32) -> Option<u32> {
    socket_behind(CWD, format!("/proc/{thread}/fd/{fd}"))
}

fn socket_behind(dir: impl AsFd, link: impl Arg) -> Option<u32> {
    let mut buffer = [MaybeUninit::uninit(); 24];
    let (target, _) = readlinkat_raw(dir, link, &mut buffer).ok()?;
    str::from_utf8(target).ok()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

/// A thread's descriptors, as they were listed.
pub struct Descriptors {
    pub thread: u32,
    pub numbers: Vec<u32>,
    dir: OwnedFd,
}

impl Descriptors {
    pub fn list(thread: u32) -> Result<Self> {
        let dir = open(&format!("/proc/{thread}/fd"))?;
        Ok(Self { thread, numbers: numbers_of(&dir), dir })
    }

    pub fn socket_at(&self, fd: u32) -> Option<u32> {
        socket_behind(&self.dir, DecInt::new(fd))
    }
}

/// The effective uid.
pub fn uid_of(pid: u32) -> Option<u32> {
    rustix::fs::stat(format!("/proc/{pid}")).ok().map(|stat| stat.st_uid)
}

/// Whether `uid` may learn about this process.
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
            wait_status: stat.exit_code.unwrap_or(0) as u32,
            comm: stat.comm,
        })
    }

    /// The status of a process that has begun to exit and is not yet reaped.
    pub fn wait_status(&self) -> Option<u32> {
        // /proc shows 0 to a reader that may not trace the process, as reading this link tests.
        let may_trace = || fs::read_link(format!("/proc/{}/ns/pid", self.process.pid)).is_ok();
        (self.exiting && (self.wait_status != 0 || may_trace())).then_some(self.wait_status)
    }
}

/// A process's pid in each namespace, from ours to its own.
pub struct Pids {
    pub pids: Vec<u32>,
}

impl Pids {
    pub fn read(who: impl Display) -> Result<Self> {
        let status = read(who, "status")?;
        let status = String::from_utf8_lossy(&status);
        let line =
            status.lines().find_map(|line| line.strip_prefix("NStgid:")).ok_or(Errno::SRCH)?;
        let pids: Vec<_> = line.split_whitespace().filter_map(|pid| pid.parse().ok()).collect();
        // A task that is released in mid-read shows no pid, or 0.
        if pids.is_empty() || pids.contains(&0) { Err(Errno::SRCH) } else { Ok(Self { pids }) }
    }
}

pub fn boottime_offset_ns(who: impl Display) -> i64 {
    let offsets = read(who, "timens_offsets").unwrap_or_default();
    let offsets = String::from_utf8_lossy(&offsets);
    let line = offsets.lines().find_map(|line| line.strip_prefix("boottime")).unwrap_or_default();
    let parts = line.split_whitespace().map(|part| part.parse::<i64>().unwrap_or(0));
    parts
        .zip([1_000_000_000, 1])
        .fold(0, |sum, (part, scale)| part.saturating_mul(scale).saturating_add(sum))
}

pub fn tick_ns() -> i64 {
    1_000_000_000 / rustix::param::clock_ticks_per_second() as i64
}

pub fn open_pidfd(pid: u32) -> Result<OwnedFd> {
    match pidfd_open(
        i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(Errno::SRCH)?,
        PidfdFlags::empty(),
    ) {
        // The number is now a thread's, or only a process group's.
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
    // When another thread calls `exec`, it takes the main thread's place. A poll that spans that
    // moment sees the old main thread, alone and dead. The next one sees the new.
    Ok(reads_as_exited()? && reads_as_exited()?)
}

/// Reads what /proc has for `pid`, or `None` if the process is over. ESRCH means that it is hidden.
pub fn unless_over<T>(pid: u32, read: impl Fn() -> Result<T>) -> Result<Option<T>> {
    match read() {
        Err(Errno::SRCH) if is_over(pid)? => Ok(None),
        // Its directory, too, is gone for an instant in such an `exec`.
        Err(Errno::SRCH) => match read() {
            Err(Errno::SRCH) if is_over(pid)? => Ok(None),
            again => again.map(Some),
        },
        first => first.map(Some),
    }
}

/// Its state, with what /proc says of it if it is still there.
pub fn check(process: Process) -> (Liveness, Option<Stat>) {
    let stat = match unless_over(process.pid, || Stat::read(process.pid)) {
        Ok(Some(stat)) if stat.process == process => stat,
        Ok(_) => return (Liveness::Gone, None),
        Err(Errno::SRCH) => return (Liveness::Unknown(Doubt::PidInvisible), None),
        Err(error) => return (Liveness::Unknown(doubt(error)), None),
    };
    let liveness = match stat.exiting.then(|| is_over(process.pid)) {
        None => Liveness::Runs,
        Some(Ok(true)) => Liveness::Gone,
        Some(Ok(false)) if running_thread(process.pid).is_some() => Liveness::Runs,
        Some(Ok(false)) => Liveness::Leaving,
        Some(Err(error)) => Liveness::Unknown(doubt(error)),
    };
    (liveness, Some(stat))
}

/// Its parent, and so on up.
pub fn ancestors(process: Process) -> Vec<Process> {
    let first = Stat::read(process.pid).ok().filter(|stat| stat.process == process);
    let lineage = std::iter::successors(first, |stat| Stat::read(stat.parent).ok());
    lineage.skip(1).take(64).map(|stat| stat.process).collect()
}

pub fn running_thread(pid: u32) -> Option<u32> {
    let threads = numbers_in(&format!("/proc/{pid}/task")).unwrap_or_default();
    let runs = |thread: &u32| {
        let stat = read(pid, &format!("task/{thread}/stat")).ok();
        let stat = stat.and_then(|stat| procfs::process::Stat::from_read(&stat[..]).ok());
        stat.is_some_and(|stat| stat.flags & PF_EXITING == 0)
    };
    threads.into_iter().find(runs)
}

/// When it started, counted from boot.
pub fn started(process: Process) -> Duration {
    Duration::from_nanos(process.start.saturating_mul(tick_ns() as u64))
}

/// Whether `start` is its start time, as we see it or as its own time namespace does.
pub fn started_at(process: Process, start: u64) -> bool {
    process.start == start || {
        let shift = boottime_offset_ns(process.pid).saturating_sub(HOST.boottime_offset_ns);
        shift != 0 && process.start.wrapping_add_signed(shift / tick_ns()).abs_diff(start) <= 1
    }
}

/// The path in the unified hierarchy, or in systemd's own on a host that uses cgroup v1.
pub fn cgroup(pid: u32) -> Option<Arc<str>> {
    let text = read(pid, "cgroup").ok()?;
    let text = String::from_utf8_lossy(&text);
    let path = |key| text.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(key));
    let unified = path(":");
    unified.filter(|path| *path != "/").or(path("name=systemd:")).or(unified).map(shared)
}
