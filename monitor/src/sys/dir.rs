//! Opens directories safely, although any user may have put symbolic links in the path.
//!
//! The monitor reaches every watched file through a [`Dir`], which is an open descriptor, so the
//! directory cannot be swapped between a check and a removal. To "pin" a file is to open it with
//! `O_PATH`. That reads nothing, but keeps the file's inode number from being reused.

use std::{
    ffi::{OsStr, OsString},
    mem::MaybeUninit,
    ops::RangeInclusive,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::{OsStrExt, OsStringExt},
    },
    path::{Path, PathBuf},
};

use presenced_api::text::digest;
use rustix::{
    fs::{
        self, AtFlags, CWD, FileType, Mode, OFlags, RawDir, ResolveFlags, SeekFrom, Stat,
        StatxAttributes, StatxFlags,
    },
    io::{Errno, Result},
};

use super::mounts::filesystem_of;

const PIN: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// A path may lead through this many symbolic links, which is the kernel's own limit.
const LINK_LIMIT: u32 = 40;

pub struct Dir {
    fd: OwnedFd,
    /// If the path went through a user's symbolic link, this is that user, and only their files can be
    /// used here. Otherwise anyone could point a registry at root's files.
    pub link_owner: Option<u32>,
}

/// The result of [`Dir::open_warily`].
pub enum Reached {
    Local(Dir),
    /// The path leads onto a filesystem that can hang, so it was not opened. Only the thread that works
    /// for the user with this uid should open it, so that a hang holds up nobody else.
    MayHang(u32),
}

/// An iterator over the names in a directory, without `.` and `..`.
pub struct Entries(fs::Dir);

impl Iterator for Entries {
    type Item = Result<OsString>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let entry = match self.0.next()? {
                Ok(entry) => entry,
                Err(error) => return Some(Err(error)),
            };
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                return Some(Ok(name.to_owned()));
            }
        }
    }
}

/// Identifies a directory, whatever path leads to it. It is a hash of the device and inode numbers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DirId(u64);

/// Identifies a name in a directory, whatever path leads there. The name is hashed, so two names can
/// collide, which costs one needless check.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DirEntryId(DirId, u64);

impl DirEntryId {
    pub fn new(dir: DirId, name_hash: u64) -> Self {
        Self(dir, name_hash)
    }

    pub fn dir(self) -> DirId {
        self.0
    }

    pub fn name_hash(self) -> u64 {
        self.1
    }
}

impl DirId {
    pub fn of(stat: &Stat) -> Self {
        Self(digest(&[&stat.st_dev.to_le_bytes(), &stat.st_ino.to_le_bytes()]))
    }

    pub fn entry(self, name: &OsStr) -> DirEntryId {
        DirEntryId(self, digest(&[name.as_bytes()]))
    }

    /// Returns the range that holds every entry of this directory, for searching an ordered map.
    pub fn entries(self) -> RangeInclusive<DirEntryId> {
        DirEntryId(self, 0)..=DirEntryId(self, u64::MAX)
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Dir {
    /// Opens an absolute path. One system call is enough unless the path has a symbolic link in it.
    pub fn open(path: &Path) -> Result<Self> {
        let flags = PIN | OFlags::DIRECTORY;
        match fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
            // A last component that is a link gives ENOTDIR.
            Err(Errno::LOOP | Errno::NOTDIR) => match Self::walk(path, false)? {
                Reached::Local(dir) => Ok(dir),
                Reached::MayHang(_) => unreachable!("the walk was not told to stop at a mount"),
            },
            opened => Ok(Self { fd: opened?, link_owner: None }),
        }
    }

    /// Opens an absolute path, but stops at any filesystem that is not local, so it cannot hang.
    pub fn open_warily(path: &Path) -> Result<Reached> {
        let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        match fs::openat2(CWD, path, PIN | OFlags::DIRECTORY, Mode::empty(), resolve) {
            Err(Errno::LOOP | Errno::NOTDIR | Errno::XDEV) => Self::walk(path, true),
            opened => Ok(Reached::Local(Self { fd: opened?, link_owner: None })),
        }
    }

    /// Opens the directory of `path`, and returns it with the file's name.
    pub fn containing(path: &Path) -> Result<(Self, &OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
        Ok((Self::open(parent)?, name))
    }

    /// Opens the subdirectory `name`. It fails if `name` is a symbolic link.
    pub fn child(&self, name: &OsStr) -> Result<Self> {
        let fd = fs::openat(self, name, PIN | OFlags::DIRECTORY, Mode::empty())?;
        Ok(Self { fd, link_owner: self.link_owner })
    }

    /// Returns the status of the file at `path`. If that is a symbolic link, it is not followed.
    pub fn stat_at(path: &Path) -> Result<Stat> {
        Self::containing(path).and_then(|(dir, name)| dir.stat_of(name))
    }

    /// Opens a path one name at a time, in order to see who made each symbolic link in it. It refuses
    /// a path through the links of two different users. It also refuses the links in /proc, which our
    /// capabilities would open where the user's would not.
    fn walk(path: &Path, local_only: bool) -> Result<Reached> {
        let steps = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<_>>();
        let mut dir = Self { fd: fs::open("/", PIN, Mode::empty())?, link_owner: None };
        // This is a stack, with the next name on top.
        let mut ahead = steps(path);
        let mut links = 0;
        while let Some(name) = ahead.pop() {
            let next = fs::openat(&dir, &name, PIN, Mode::empty())?;
            if local_only && !filesystem_of(&next)?.is_local {
                let user = match dir.link_owner {
                    Some(link_owner) => link_owner,
                    None => dir.user_of(&name).unwrap_or(0),
                };
                return Ok(Reached::MayHang(user));
            }
            let stat = fs::fstat(&next)?;
            match file_type(&stat) {
                FileType::Directory => dir.fd = next,
                FileType::Symlink if fs::fstatfs(&next)?.f_type == fs::PROC_SUPER_MAGIC => {
                    return Err(Errno::ACCESS);
                }
                FileType::Symlink if links < LINK_LIMIT => {
                    links += 1;
                    // A link of root's counts as its directory's owner's, who could have moved it there.
                    let maker = if stat.st_uid == 0 { dir.stat()?.st_uid } else { stat.st_uid };
                    if maker != 0 {
                        if dir.link_owner.is_some_and(|earlier| earlier != maker) {
                            return Err(Errno::ACCESS);
                        }
                        dir.link_owner = Some(maker);
                    }
                    let target = fs::readlinkat(&next, "", Vec::new())?.into_bytes();
                    ahead.extend(steps(&PathBuf::from(OsString::from_vec(target))));
                }
                FileType::Symlink => return Err(Errno::LOOP),
                _ => return Err(Errno::NOTDIR),
            }
        }
        Ok(Reached::Local(dir))
    }

    /// Returns the owner of `name`. If a user has mounted a FUSE filesystem on it, returns that user
    /// instead. The mounted filesystem is not asked, so this cannot hang in it.
    pub fn user_of(&self, name: &OsStr) -> Result<u32> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        let owner = match fs::statx(self, name, flags, StatxFlags::UID) {
            Ok(stat) if stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => {
                Ok(stat.stx_uid)
            }
            // FUSE refuses everyone but its own user, unless it is told otherwise.
            Err(Errno::ACCESS) => Err(Errno::ACCESS),
            Ok(ordinary_file) => return Ok(ordinary_file.stx_uid),
            Err(error) => return Err(error),
        };
        let mount_point = fs::openat(self, name, PIN, Mode::empty())?;
        match filesystem_of(mount_point)?.mounter {
            Some(mounter) => Ok(mounter),
            None => owner,
        }
    }

    pub fn stat(&self) -> Result<Stat> {
        fs::fstat(self)
    }

    /// Returns the status of `name`. If that is a symbolic link, it is not followed.
    pub fn stat_of(&self, name: &OsStr) -> Result<Stat> {
        self.check_owner(fs::statat(self, name, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// Pins `name`, and returns its status. Its inode number cannot be reused until the pin is dropped.
    pub fn pin(&self, name: &OsStr) -> Result<(OwnedFd, Stat)> {
        let pin = fs::openat(self, name, PIN, Mode::empty())?;
        let stat = self.check_owner(fs::fstat(&pin)?)?;
        Ok((pin, stat))
    }

    /// Refuses a file that does not belong to the user whose symbolic link led here.
    fn check_owner(&self, stat: Stat) -> Result<Stat> {
        match self.link_owner {
            Some(link_owner) if link_owner != stat.st_uid => Err(Errno::ACCESS),
            _ => Ok(stat),
        }
    }

    pub fn names(&self) -> Result<Entries> {
        fs::Dir::new(self.open_for_reading()?).map(Entries)
    }

    /// Returns once every `bind` that has made its file here has finished. `bind` holds the
    /// directory's lock until its socket can be found, and reading a directory takes that lock.
    pub fn wait_for_binds(&self) -> Result<()> {
        let dir = self.open_for_reading()?;
        let mut buffer = [MaybeUninit::uninit(); 16];
        // A read takes the lock wherever it starts, and is cheapest at the end of the directory.
        let _ = fs::seek(&dir, SeekFrom::End(0));
        match RawDir::new(dir, &mut buffer).next() {
            // EINVAL means that no entry fits the buffer, and ENOENT that the directory is deleted. The
            // kernel finds out both while it holds the lock.
            None | Some(Ok(_) | Err(Errno::INVAL | Errno::NOENT)) => Ok(()),
            Some(Err(error)) => Err(error),
        }
    }

    /// Whether this is on a filesystem that another host may also write to.
    pub fn is_remote(&self) -> Result<bool> {
        Ok(!filesystem_of(self)?.is_local)
    }

    fn open_for_reading(&self) -> Result<OwnedFd> {
        fs::openat(self, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
    }
}

pub fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// Whether two statuses are of one file. The answer can be trusted only while that file is pinned.
pub fn same_file(a: &Stat, b: &Stat) -> bool {
    (a.st_dev, a.st_ino) == (b.st_dev, b.st_ino)
}

/// Whether `path` still leads to this open file.
pub fn is_still_at(file: impl AsFd, path: &Path) -> bool {
    fs::fstat(file).is_ok_and(|open| fs::stat(path).is_ok_and(|named| same_file(&open, &named)))
}

/// Whether an error says that there is no such file, rather than that we could not look.
pub fn is_absent(error: Errno) -> bool {
    matches!(error, Errno::NOENT | Errno::NOTDIR)
}
