//! A process that is known by its pid and its start time, so that a signal can never reach a later
//! process with the same pid.

use std::{
    fs::{self, File},
    io,
};

use rustix::{
    fs::{Mode, OFlags, openat},
    process::{Signal, pidfd_send_signal},
};

/// One process as `/proc` shows it. Its pids are those of `/proc`, which may belong to an outer pid
/// namespace.
#[derive(Clone, Copy)]
pub struct ProcEntry {
    pub pid: u32,
    /// Its parent when it was read.
    pub parent: u32,
    /// When it started, in clock ticks since the boot.
    pub start: u64,
}

impl ProcEntry {
    pub fn current() -> io::Result<Self> {
        Self::read_in(&File::open("/proc/self")?)
    }

    /// Returns every process that can be seen.
    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter_map(|pid| Self::read(pid).ok()).collect()
    }

    pub fn read(pid: u32) -> io::Result<Self> {
        Self::read_in(&directory(pid)?)
    }

    fn read_in(directory: &File) -> io::Result<Self> {
        let mut stat = Vec::new();
        let file = openat(directory, "stat", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
        io::Read::read_to_end(&mut File::from(file), &mut stat)?;
        Self::parse(&String::from_utf8_lossy(&stat)).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Parses `/proc/PID/stat`. The second field is a name in brackets, which may hold anything.
    fn parse(stat: &str) -> Option<Self> {
        let (pid, _) = stat.split_once(' ')?;
        let (_, after_name) = stat.rsplit_once(") ")?;
        let field = |number: usize| after_name.split(' ').nth(number - 3);
        Some(Self {
            pid: pid.parse().ok()?,
            parent: field(4)?.parse().ok()?,
            start: field(22)?.parse().ok()?,
        })
    }

    /// Opens its directory in `/proc`, which stays tied to this one process, and reads it again.
    fn open(self) -> Option<(File, Self)> {
        let directory = directory(self.pid).ok()?;
        let now = Self::read_in(&directory).ok()?;
        if now.start == self.start { Some((directory, now)) } else { None }
    }

    /// Reads it again. Returns `None` once it has been waited for.
    pub fn refresh(self) -> Option<Self> {
        Some(self.open()?.1)
    }

    /// Sends a signal, if the process is still there and may be signalled.
    pub fn signal(self, signal: Signal) {
        if let Some((directory, _)) = self.open() {
            let _ = pidfd_send_signal(directory, signal);
        }
    }
}

fn directory(pid: u32) -> io::Result<File> {
    File::open(format!("/proc/{pid}"))
}
