//! Checks of one thing at a time: a process, a socket file or a directory. The searches of the whole
//! host are in `search`. This file has the facts about the host that never change while the monitor runs.

pub mod directory;
pub mod halt;
pub mod open_files;
pub mod process;
pub mod socket;

use std::{fs, os::unix::fs::MetadataExt, sync::LazyLock};

use presenced_api::text::digest;
use presenced_core::PidView;
use procfs::KernelVersion;

/// Facts about this boot, the kernel and the monitor's own namespaces.
pub struct Host {
    /// This is empty if it cannot be read.
    pub boot_id: String,
    /// The inode number of our pid namespace. It is 0 if it cannot be read, which counts as a container.
    pub pid_namespace: u64,
    /// What our time namespace adds to the start times that /proc shows.
    pub boottime_offset_ns: i64,
    /// Before Linux 5.14, `bind` drops the directory's lock too soon for the connect probe to wait for it.
    pub is_too_old: bool,
}

pub static HOST: LazyLock<Host> = LazyLock::new(|| Host {
    boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .trim()
        .into(),
    pid_namespace: fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino()),
    // `check_proc` stops the monitor if this cannot be read.
    boottime_offset_ns: process::boottime_offset_ns(std::process::id()).unwrap_or(0),
    is_too_old: !is_at_least(5, 14),
});

static BOOT_HASH: LazyLock<u64> = LazyLock::new(|| digest(&[HOST.boot_id.as_bytes()]));

/// Whether the kernel is this version or a later one.
pub fn is_at_least(major: u8, minor: u8) -> bool {
    let release = rustix::system::uname().release().to_string_lossy().parse::<KernelVersion>();
    release.is_ok_and(|version| (version.major, version.minor) >= (major, minor))
}

pub fn is_wsl() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    release.to_lowercase().contains("microsoft")
}

impl Host {
    /// Returns the boot and the namespaces in which this monitor sees processes.
    pub fn pid_view(&self) -> PidView {
        let boot = if self.boot_id.is_empty() { None } else { Some(*BOOT_HASH) };
        PidView {
            boot,
            pid_namespace: self.pid_namespace,
            boottime_offset_ns: self.boottime_offset_ns,
        }
    }

    /// Whether the monitor is in a nested pid namespace, and so cannot see all of the host's processes.
    pub fn in_container(&self) -> bool {
        const PROC_PID_INIT_INO: u64 = 0xEFFF_FFFC;
        self.pid_namespace != PROC_PID_INIT_INO
    }

    /// Fails unless /proc is that of our own pid namespace, and says how our clock is shifted. Otherwise
    /// its pids and start times could not be compared with those from system calls and from records.
    pub fn check_proc() -> anyhow::Result<()> {
        let pids = process::Pids::read("self").map(|status| status.pids);
        anyhow::ensure!(
            pids == Ok(vec![std::process::id()]),
            "/proc is missing or belongs to another pid namespace: mount one for this namespace"
        );
        anyhow::ensure!(
            process::boottime_offset_ns(std::process::id()) == Ok(HOST.boottime_offset_ns),
            "cannot read /proc/self/timens_offsets"
        );
        Ok(())
    }
}
