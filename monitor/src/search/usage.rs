//! Finds out whether any other process is using a file or a directory, before it is removed.
//!
//! A lease answers that for most regular files at far less cost. This search is for directories, which
//! have no leases, and for files on which the kernel refuses one.
//!
//! A file is in use if /proc/locks lists a lock on it, or if a process has it as its working
//! directory, as its root directory, or at an open descriptor. The search reads one thread of each
//! process, so it misses what another thread has unshared, and it does not read memory maps. It
//! knows nothing of other hosts: on a network filesystem, the session has been found to be this host's.

use std::{collections::HashMap, os::fd::AsFd};

use presenced_core::{Doubt, Locks, Usage};
use rustix::{
    fs::{self, AtFlags, CWD, Mode, OFlags, StatxFlags},
    io::{Errno, Result},
};

use super::locks::LockTable;
use crate::{
    evidence::{
        HOST,
        process::{self, has_gone, is_refused},
    },
    registry::record::FileId,
    sys::{doubt, identity::is_root, mounts},
};

/// A file or directory to ask about. It is not kept open, so another file may get its inode number during
/// the search. The caller must use the answer only if it then finds the same version of the file.
#[derive(Clone, Copy)]
pub struct UsageQuery {
    /// The device and inode that `stat` gives.
    in_stat: FileId,
    /// The device and inode in /proc/locks, which names another device on btrfs and overlayfs.
    in_locks: FileId,
}

impl UsageQuery {
    pub fn of(file: impl AsFd) -> Result<Self> {
        let stat = fs::fstat(&file)?;
        let filesystem = mounts::filesystem_of(&file)?;
        Ok(Self {
            in_stat: FileId { device: stat.st_dev, inode: stat.st_ino },
            in_locks: FileId { device: filesystem.device, inode: stat.st_ino },
        })
    }
}

/// Answers each query, in order, with one pass over /proc.
///
/// Call it with the monitor's own rights, and not inside `as_user`. `assume_local` is the registry's
/// promise that no process out of sight uses its files. `progress` is called between small steps, to
/// show that the search is not stuck.
pub fn search(queries: &[UsageQuery], assume_local: bool, progress: &dyn Fn()) -> Vec<Usage> {
    let mut scan = Scan::new(queries.iter().map(|query| query.in_stat), progress);
    scan.inspect_all_processes();
    // Reading /proc/locks takes milliseconds, so it is skipped if every answer is known.
    let mut lock_table = None;
    let mut answers = Vec::new();
    for query in queries {
        if scan.is_open[&query.in_stat] {
            answers.push(Usage::InUse);
            continue;
        }
        let locks = lock_table.get_or_insert_with(LockTable::read).report(query.in_locks).locks;
        answers.push(usage_of_unopened(locks, scan.failure, assume_local));
    }
    answers
}

/// Whether this process has the file open. Returns `None` if its descriptors cannot all be read.
pub fn is_open_in(pid: u32, file: FileId) -> Option<bool> {
    let mut scan = Scan::new([file], &|| ());
    scan.inspect_process(pid).ok()?;
    if scan.failure.is_some() { None } else { Some(scan.is_open[&file]) }
}

/// The answer for a file that no process was seen to have open.
fn usage_of_unopened(locks: Locks, failure: Option<Errno>, assume_local: bool) -> Usage {
    if locks == Locks::Held {
        Usage::InUse
    } else if locks == Locks::Failed {
        Usage::Unknown(doubt(Errno::IO))
    } else if let Some(error) = failure {
        Usage::Unknown(doubt(error))
    } else if HOST.in_container() && !assume_local {
        Usage::Unknown(Doubt::PidInvisible)
    } else {
        Usage::Unused
    }
}

/// One pass over the processes in /proc.
struct Scan<'a> {
    /// Each file that was asked about, and whether a process was seen to have it.
    is_open: HashMap<FileId, bool>,
    /// The first read that failed. After one, finding nobody proves nothing.
    failure: Option<Errno>,
    progress: &'a dyn Fn(),
}

impl<'a> Scan<'a> {
    fn new(files: impl IntoIterator<Item = FileId>, progress: &'a dyn Fn()) -> Self {
        let is_open = files.into_iter().map(|file| (file, false)).collect();
        Self { is_open, failure: None, progress }
    }

    fn inspect_all_processes(&mut self) {
        let listed = for_each_number_in("/proc", |pid| {
            // The monitor itself opens these files in order to judge them, which does not count as a use.
            if pid != std::process::id()
                && let Err(error) = self.inspect_process(pid)
            {
                self.note_failure(pid, error);
            }
            Ok(())
        });
        if let Err(error) = listed {
            self.failure = Some(error);
        }
    }

    fn note_failure(&mut self, pid: u32, error: Errno) {
        // Every host has processes that only root may inspect, and some hosts shield a few of root's own,
        // such as init, even from root. If those counted as failures, no directory could ever be removed
        // there. Their locks still show in /proc/locks.
        let is_off_limits = is_refused(error) && (!is_root() || process::uid_of(pid) == Some(0));
        if !is_off_limits && !has_gone(error) {
            self.failure.get_or_insert(error);
        }
    }

    fn inspect_process(&mut self, pid: u32) -> Result<()> {
        if self.inspect_thread(&format!("/proc/{pid}"))? {
            return Ok(());
        }
        // The main thread has exited, but the process may live on in another.
        let mut is_inspected = false;
        for_each_number_in(&format!("/proc/{pid}/task"), |thread| {
            if !is_inspected {
                is_inspected = self.inspect_thread(&format!("/proc/{pid}/task/{thread}"))?;
            }
            Ok(())
        })
    }

    /// Returns false if the thread has exited, in which case its directory in /proc shows no files.
    fn inspect_thread(&mut self, thread_dir: &str) -> Result<bool> {
        let cwd = format!("{thread_dir}/cwd");
        if !self.follow_link(&cwd)? {
            return Ok(false);
        }
        self.follow_link(&format!("{thread_dir}/root"))?;
        let listed = for_each_number_in(&format!("{thread_dir}/fd"), |fd| {
            self.follow_link(&format!("{thread_dir}/fd/{fd}"))?;
            Ok(())
        });
        match listed {
            // The thread may have exited during the listing, which would have cut it short.
            Ok(()) => self.follow_link(&cwd),
            Err(error) if has_gone(error) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Notes the file that a link in /proc leads to. Returns false if the link is no longer there.
    fn follow_link(&mut self, link: &str) -> Result<bool> {
        (self.progress)();
        // With these flags and an empty mask, the kernel answers from its cache, so a FUSE or NFS
        // server that hangs cannot block the call. Another user's FUSE mount refuses any other mask.
        let flags = AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
        let stat = match fs::statx(CWD, link, flags, StatxFlags::empty()) {
            Ok(stat) => stat,
            Err(error) if has_gone(error) => return Ok(false),
            Err(error) => return Err(error),
        };
        let device = fs::makedev(stat.stx_dev_major, stat.stx_dev_minor);
        if stat.stx_mask & StatxFlags::INO.bits() == 0 {
            // Such a FUSE mount gives only its device, so the file could be any of those on it.
            if self.is_open.keys().any(|file| file.device == device) {
                self.failure.get_or_insert(Errno::ACCESS);
            }
        } else if let Some(is_open) = self.is_open.get_mut(&FileId { device, inode: stat.stx_ino })
        {
            *is_open = true;
        }
        Ok(true)
    }
}

/// Calls `visit` with each numeric name in a directory of /proc. A listing that breaks off is an error,
/// unless that is because the directory's process has exited.
fn for_each_number_in(path: &str, mut visit: impl FnMut(u32) -> Result<()>) -> Result<()> {
    let dir = fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    for entry in fs::Dir::new(dir)? {
        if let Ok(number) = entry?.file_name().to_string_lossy().parse() {
            visit(number)?;
        }
    }
    Ok(())
}
