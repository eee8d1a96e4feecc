//! Whether a process is stopped or frozen.

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
    sync::LazyLock,
};

use presenced_core::{Halt, Process};

use super::process::{self, Stat};
use crate::sys::mounts::{self, CgroupVersion, Mount};

static FREEZERS: LazyLock<Vec<Mount>> = LazyLock::new(|| {
    let mounts = mounts::parse(&process::read("self", "mountinfo").unwrap_or_default());
    mounts.into_iter().filter(|mount| mount.freezer.is_some()).collect()
});

/// `None` also where it cannot be told.
pub fn of(process: Process) -> Option<Halt> {
    let mut stat = Stat::read(process.pid).ok().filter(|stat| stat.process == process)?;
    if stat.exiting {
        stat = Stat::read(process::running_thread(process.pid)?).ok()?;
    }
    if stat.is_stopped {
        return Some(Halt::Stopped);
    }
    process::read(stat.process.pid, "cgroup").ok()?.split(|byte| *byte == b'\n').find_map(freeze)
}

/// For one line of /proc/PID/cgroup.
fn freeze(line: &[u8]) -> Option<Halt> {
    let mut fields = line.splitn(3, |byte| *byte == b':').skip(1);
    let (controllers, cgroup) = (fields.next()?, Path::new(OsStr::from_bytes(fields.next()?)));
    let (version, file, frozen, halt) = match controllers {
        b"" => (CgroupVersion::V2, "cgroup.events", "frozen 1", Halt::Frozen),
        _ if controllers.split(|byte| *byte == b',').any(|name| name == b"freezer") => {
            (CgroupVersion::V1, "freezer.state", "FROZEN", Halt::FrozenAsleep)
        }
        _ => return None,
    };
    let state = fs::read_to_string(directory_of(cgroup, version)?.join(file)).ok()?;
    state.lines().any(|line| line == frozen).then_some(halt)
}

/// `None` for our own root, which cannot be frozen while we run, and for a cgroup outside it.
fn directory_of(cgroup: &Path, version: CgroupVersion) -> Option<PathBuf> {
    if cgroup == "/" || cgroup.components().any(|step| step == Component::ParentDir) {
        return None;
    }
    let mut mounts = FREEZERS.iter().filter(|mount| mount.freezer == Some(version));
    mounts.find_map(|mount| Some(mount.point.join(cgroup.strip_prefix(&mount.root).ok()?)))
}
