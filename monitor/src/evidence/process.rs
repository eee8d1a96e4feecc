//! One process, as /proc and its pidfd show it.

use std::{
    fmt::Display,
    fs,
    io::Read,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use procfs::FromRead;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{Errno, Result},
    process::{Pid, PidfdFlags, pidfd_open},
};
use serde::{Deserialize, Serialize};

use super::HOST;
use crate::{
    sys::errno,
    verdict::{Owner, Reason},
};

const PF_EXITING: u32 = 0x4;
const PF_KTHREAD: u32 = 0x20_0000;

/// A pid in our namespace, with the start time that tells it from others that had the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub start: u64,
}

pub struct Stat {
    pub process: Process,
    pub comm: String,
    pub parent: u32,
    pub session: u32,
    pub is_kernel_thread: bool,
    /// Of the main thread only.
    pub exiting: bool,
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

/// The numeric names in a directory of /proc, in order.
pub fn numbers_in(path: &str) -> Result<Vec<u32>> {
    let entries = fs::read_dir(path).map_err(errno)?.map_while(std::result::Result::ok);
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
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

pub struct Status {
    /// Its pid in each namespace, from ours to its own.
    pub pids: Vec<u32>,
}

impl Status {
    pub fn read(who: impl Display) -> Result<Self> {
        let status = read(who, "status")?;
        let status = String::from_utf8_lossy(&status);
        let line =
            status.lines().find_map(|line| line.strip_prefix("NStgid:")).ok_or(Errno::SRCH)?;
        Ok(Self { pids: line.split_whitespace().filter_map(|pid| pid.parse().ok()).collect() })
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
    match pidfd_open(Pid::from_raw(pid as i32).ok_or(Errno::SRCH)?, PidfdFlags::empty()) {
        // The number is now a thread's, or only a process group's.
        Err(Errno::INVAL | Errno::NOENT) => Err(Errno::SRCH),
        other => other,
    }
}

/// Whether no process with this pid has a thread left. Unlike /proc, a pidfd cannot be fooled by a
/// main thread that exits first, by threads that hand over to each other, or by `hidepid`.
pub fn is_over(pid: u32) -> Result<bool> {
    match open_pidfd(pid) {
        Ok(pidfd) => {
            let mut polled = [PollFd::from_borrowed_fd(pidfd.as_fd(), PollFlags::IN)];
            Ok(poll(&mut polled, Some(&Timespec::default()))? > 0)
        }
        Err(Errno::SRCH) => Ok(true),
        Err(error) => Err(error),
    }
}

impl Process {
    /// Its state, with what /proc says of it if it is still there.
    pub fn check(self) -> (Owner, Option<Stat>) {
        let stat = match Stat::read(self.pid) {
            Ok(stat) if stat.process != self => return (Owner::Gone, None),
            Ok(stat) if !stat.exiting => return (Owner::Runs, Some(stat)),
            Ok(stat) => Some(stat),
            Err(Errno::SRCH) => None,
            Err(error) => return (Owner::Unknown(error.into()), None),
        };
        let state = match is_over(self.pid) {
            Ok(true) => Owner::Gone,
            Ok(false) if stat.is_none() => Owner::Unknown(Reason::PidInvisible),
            Ok(false) if self.running_thread().is_some() => Owner::Runs,
            Ok(false) => Owner::Leaving,
            Err(error) => Owner::Unknown(error.into()),
        };
        (state, stat)
    }

    /// A process counts as its own descendant.
    pub fn descends_from(self, ancestor: Self) -> bool {
        let lineage =
            std::iter::successors(Stat::read(self.pid).ok(), |stat| Stat::read(stat.parent).ok());
        self == ancestor || lineage.take(64).any(|stat| stat.process == ancestor)
    }

    pub fn running_thread(self) -> Option<u32> {
        let threads = numbers_in(&format!("/proc/{}/task", self.pid)).unwrap_or_default();
        let runs = |thread: &u32| {
            let stat = read(self.pid, &format!("task/{thread}/stat")).ok();
            let stat = stat.and_then(|stat| procfs::process::Stat::from_read(&stat[..]).ok());
            stat.is_some_and(|stat| stat.flags & PF_EXITING == 0)
        };
        threads.into_iter().find(runs)
    }

    /// Whether `start` is its start time, as we see it or as its own time namespace does.
    pub fn started_at(self, start: u64) -> bool {
        self.start == start || {
            let shift = boottime_offset_ns(self.pid).saturating_sub(HOST.boottime_offset_ns);
            shift != 0 && self.start.wrapping_add_signed(shift / tick_ns()).abs_diff(start) <= 1
        }
    }

    /// The path in the unified hierarchy, or in systemd's own on a host that uses cgroup v1.
    pub fn cgroup(self) -> Option<Arc<str>> {
        let text = read(self.pid, "cgroup").ok()?;
        let text = String::from_utf8_lossy(&text);
        let path = |key| text.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(key));
        let unified = path(":");
        unified.filter(|path| *path != "/").or(path("name=systemd:")).or(unified).map(Arc::from)
    }
}
