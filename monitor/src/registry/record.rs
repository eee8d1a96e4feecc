//! Opens and reads one version of a record or a companion.
//!
//! The file stays open from the check that judges it until its removal, so that no other file can get
//! its inode number in between. `content.rs` parses what was read, and the reaper removes the file.
//!
//! A *record* is a pidfile or the like, and a *companion* is a file that is removed along with one.
//! A file's *version* is a hash of its inode number, modification time, size and content.

use std::{
    ffi::OsStr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    time::Duration,
};

use presenced_api::text::digest;
use presenced_core::{FileVersion, Openers};
use rustix::{
    buffer::spare_capacity,
    fs::{self, FileType, Mode, OFlags, Stat},
    io::{Errno, pread},
    time::ClockId,
};

use crate::{
    config::Format,
    sys::{
        self,
        dir::{Dir, file_type, same_file},
        mounts::{self, Filesystem},
        raw,
    },
};

/// A file that is larger than this is not read.
pub const SIZE_LIMIT: usize = 256 << 10;

/// A file as /proc/locks names it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

/// A file as it was read. It stays open until this is dropped.
pub struct RecordFile {
    pub dir: Dir,
    pub stat: Stat,
    pub version: FileVersion,
    pub filesystem: Filesystem,
    /// The content of a symbolic link is its target, which is never followed.
    pub(super) content: Vec<u8>,
    /// A regular file is open for reading, and any other with `O_PATH`.
    pin: OwnedFd,
}

fn is_readable(stat: &Stat) -> bool {
    file_type(stat) == FileType::RegularFile && stat.st_size <= SIZE_LIMIT as i64
}

/// Returns the file's version and content, and makes `stat` agree with what was read.
fn read(file: &OwnedFd, stat: &mut Stat) -> rustix::io::Result<(FileVersion, Vec<u8>)> {
    let mut content = Vec::new();
    if is_readable(stat) {
        // The buffer has room for one more byte than `stat` gave. So a read of exactly that size has met
        // the end of the file, and needs no second read to confirm it.
        content.reserve(stat.st_size as usize + 1);
        while content.len() <= SIZE_LIMIT {
            let offset = content.len() as u64;
            let bytes_read = pread(file, spare_capacity(&mut content), offset)?;
            if bytes_read == 0 || content.len() as i64 == stat.st_size {
                break;
            }
            content.reserve(1);
        }
        stat.st_size = content.len() as i64;
    } else if file_type(stat) == FileType::Symlink {
        content = fs::readlinkat(file, "", content)?.into_bytes();
    }
    let numbers = [stat.st_ino, stat.st_mtime as u64, stat.st_mtime_nsec, stat.st_size as u64];
    Ok((digest(&[numbers.map(u64::to_le_bytes).as_flattened(), &content]), content))
}

impl AsFd for RecordFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pin.as_fd()
    }
}

impl RecordFile {
    pub fn open(path: &Path) -> rustix::io::Result<Self> {
        Dir::containing(path).and_then(|(dir, name)| Self::open_in(dir, name))
    }

    pub fn open_in(dir: Dir, name: &OsStr) -> rustix::io::Result<Self> {
        let (mut pin, mut stat) = dir.pin(name)?;
        // Only a regular file is opened, because opening a FIFO or a device has effects. One that is
        // too large to read is opened too, because a lease cannot be taken through an `O_PATH` descriptor.
        if file_type(&stat) == FileType::RegularFile {
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let open = |extra| fs::open(sys::fd_path(&pin), flags | extra, Mode::empty());
            // The kernel allows `O_NOATIME` only to the file's owner.
            pin = open(OFlags::NOATIME).or_else(|_| open(OFlags::empty()))?;
        }
        let (version, content) = read(&pin, &mut stat)?;
        Ok(Self { dir, stat, version, filesystem: mounts::filesystem_of(&pin)?, content, pin })
    }

    /// Whether `name`, in its directory, is now this very version of this very file.
    pub fn is_at(&self, name: &OsStr) -> rustix::io::Result<bool> {
        let mut stat = self.dir.stat_of(name)?;
        Ok(same_file(&stat, &self.stat) && read(&self.pin, &mut stat)?.0 == self.version)
    }

    /// Returns how long ago the file was last written, by the wall clock.
    pub fn age(&self) -> Duration {
        time_since(self.stat.st_mtime, self.stat.st_mtime_nsec as u32)
    }

    /// Returns how long ago the file was made, written or renamed. Unlike [`Self::age`], no program can
    /// set this back.
    pub fn time_since_change(&self) -> Duration {
        time_since(self.stat.st_ctime, self.stat.st_ctime_nsec as u32)
    }

    pub fn id(&self) -> FileId {
        FileId { device: self.filesystem.device, inode: self.stat.st_ino }
    }

    /// Finds out who else has the file open, by taking a lease and giving it up. Call it only for a file
    /// that is about to be removed, because the lease can hold up an `open` for a microsecond.
    ///
    /// No lease is tried on a network filesystem, since NFS and SMB refuse them for reasons of their
    /// own. `Unknown` does not mean that the file is unused: `search::usage` must then decide.
    pub fn openers(&self) -> Openers {
        if file_type(&self.stat) == FileType::Symlink {
            return Openers::Nobody;
        }
        if !self.filesystem.is_local {
            return Openers::Unknown;
        }
        // The kernel refuses a write lease if anyone else has the file open, and a read lease only if
        // someone has it open for writing.
        match raw::try_lease(&self.pin, true) {
            Ok(()) => Openers::Nobody,
            Err(Errno::AGAIN) if raw::try_lease(&self.pin, false).is_ok() => Openers::Readers,
            Err(Errno::AGAIN) => Openers::Writers,
            Err(_) => Openers::Unknown,
        }
    }

    /// Whether this type of file can be a record in this format. Only text can be a symbolic link.
    pub fn can_hold(&self, format: Format) -> bool {
        match file_type(&self.stat) {
            FileType::Symlink => format == Format::Text,
            other => other == FileType::RegularFile,
        }
    }
}

/// Returns how long ago one of a file's timestamps was, by the wall clock.
fn time_since(seconds: i64, nanoseconds: u32) -> Duration {
    sys::clock(ClockId::Realtime).saturating_sub(Duration::new(seconds.max(0) as u64, nanoseconds))
}
