//! Removing a file that a successor may be replacing at this moment.
//!
//! Linux cannot unlink "only if it is still this file". So a file is first renamed to a hidden name,
//! where no one else will touch it, and is unlinked only if it proves to be the one that was judged.

use std::{ffi::OsStr, path::Path, sync::Arc, time::Duration};

use rustix::{
    fs::{self, AtFlags, RenameFlags, Stat},
    io::{Errno, Result},
};

use super::{FileKind, HiddenName, Permit};
use crate::{
    evidence::socket::{self, SocketFile},
    registry::record::{RecordFile, Stamp},
    sys::{
        dir::{Dir, is_absent, same_file},
        identity::as_user,
    },
};

/// How long a retracted record is kept, in case a successor had it open to rewrite it in place.
pub const HOLD: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
pub enum Outcome<T = ()> {
    Done(T),
    /// Someone else removed it first.
    Vanished,
    /// The name is another file's now, and that file is in place.
    Successor,
    /// Another file was moved by mistake, and cannot go back because its name was taken again.
    Detached(Arc<Path>),
    Failed(Errno),
}

/// A file under its hidden name.
#[derive(Debug, PartialEq)]
pub struct Held {
    uid: u32,
    pub kind: FileKind,
    pub hidden: Arc<Path>,
    stamp: Stamp,
}

impl Permit {
    /// Takes a record or a companion out of sight.
    pub fn retract(&self, path: &Path, file: &RecordFile, kind: FileKind) -> Outcome<Held> {
        act(self.uid, || {
            if !is_current(&file.dir, path, &file.stat)? {
                return Ok(Outcome::Successor);
            }
            self.retract_unchecked(path, file, kind)
        })
    }

    fn retract_unchecked(
        &self,
        path: &Path,
        file: &RecordFile,
        kind: FileKind,
    ) -> Result<Outcome<Held>> {
        let held = self.hide(&file.dir, path, kind, file.stamp)?;
        match held.is_the_judged_version() {
            Ok(false) => held.restore(&file.dir),
            // If we cannot tell now, the end of the hold asks again.
            _ => Ok(Outcome::Done(held)),
        }
    }

    pub fn unlink_socket(&self, dir: &Dir, path: &Path, file: &SocketFile) -> Outcome {
        assert!(!file.bound, "a bound socket is never unlinked");
        act(self.uid, || {
            if !is_current(dir, path, &file.stat)? {
                return Ok(Outcome::Successor);
            }
            self.unlink_socket_unchecked(dir, path, file)
        })
    }

    fn unlink_socket_unchecked(
        &self,
        dir: &Dir,
        path: &Path,
        file: &SocketFile,
    ) -> Result<Outcome> {
        let held = self.hide(dir, path, FileKind::Socket, 0)?;
        let hidden = name(&held.hidden);
        let is_ours = dir.stat_of(hidden).is_ok_and(|moved| same_file(&moved, &file.stat));
        // A successor's socket that has died too must not go back: it would break the next `bind`.
        if is_ours || socket::probe(dir, hidden, None).is_ok_and(|other| !other.bound) {
            return fs::unlinkat(dir, hidden, AtFlags::empty()).map(Outcome::Done);
        }
        held.restore(dir)
    }

    /// Removes `dir` if it is empty, and says whether it did.
    pub fn remove_empty(&self, dir: &Dir, path: &Path) -> bool {
        let removal = as_user(self.uid, || {
            let (parent, name) = Dir::containing(path)?;
            match same_file(&parent.stat_of(name)?, &dir.stat()?) {
                true => fs::unlinkat(&parent, name, AtFlags::REMOVEDIR),
                false => Err(Errno::NOENT),
            }
        });
        removal.is_ok()
    }

    /// Takes over a file that an interrupted removal left under its hidden name.
    pub fn resume(&self, hidden: Arc<Path>) -> Option<Held> {
        let HiddenName { kind, stamp, .. } = HiddenName::parse(name(&hidden))?;
        Some(Held { uid: self.uid, kind, hidden, stamp })
    }

    fn hide(&self, dir: &Dir, path: &Path, kind: FileKind, stamp: Stamp) -> Result<Held> {
        let hidden = HiddenName { original: name(path), kind, stamp }.unique();
        match fs::renameat_with(dir, name(path), dir, &hidden, RenameFlags::NOREPLACE) {
            // NFS and some FUSE filesystems have no such flag. The nonce keeps the name free.
            Err(Errno::INVAL) => fs::renameat(dir, name(path), dir, &hidden)?,
            renamed => renamed?,
        }
        Ok(Held { uid: self.uid, kind, hidden: path.with_file_name(hidden).into(), stamp })
    }
}

impl Held {
    /// Where it came from, unless that name was too long to keep.
    pub fn original(&self) -> Option<Arc<Path>> {
        let original = HiddenName::parse(name(&self.hidden))?.original;
        (!original.is_empty()).then(|| self.hidden.with_file_name(original).into())
    }

    /// Whether it is still the file that was judged dead.
    pub fn is_unchanged(&self) -> Result<bool> {
        as_user(self.uid, || self.is_the_judged_version())
    }

    fn is_the_judged_version(&self) -> Result<bool> {
        if self.kind == FileKind::Socket {
            let (dir, hidden) = Dir::containing(&self.hidden)?;
            return match socket::probe(&dir, hidden, None) {
                Err(Errno::NOTSOCK) => Ok(false),
                probed => Ok(!probed?.bound),
            };
        }
        Ok(RecordFile::open(&self.hidden)?.stamp == self.stamp)
    }

    /// Unlinks it, or puts it back if it has changed.
    pub fn finish(&self) -> Outcome {
        act(self.uid, || {
            let (dir, hidden) = Dir::containing(&self.hidden)?;
            match self.is_the_judged_version()? {
                true => fs::unlinkat(&dir, hidden, AtFlags::empty()).map(Outcome::Done),
                false => self.restore(&dir),
            }
        })
    }

    pub fn put_back(&self) -> Outcome {
        act(self.uid, || self.restore(&Dir::containing(&self.hidden)?.0))
    }

    fn restore<T>(&self, dir: &Dir) -> Result<Outcome<T>> {
        let hidden = name(&self.hidden);
        let moved =
            self.original().ok_or(Errno::EXIST).and_then(|original| {
                match fs::renameat_with(dir, hidden, dir, name(&original), RenameFlags::NOREPLACE) {
                    Err(Errno::INVAL) => {
                        fs::linkat(dir, hidden, dir, name(&original), AtFlags::empty())?;
                        fs::unlinkat(dir, hidden, AtFlags::empty())
                    }
                    renamed => renamed,
                }
            });
        match moved {
            Ok(()) => Ok(Outcome::Successor),
            Err(Errno::EXIST) => Ok(Outcome::Detached(self.hidden.clone())),
            Err(error) => Err(error),
        }
    }
}

fn act<T>(uid: u32, removal: impl FnOnce() -> Result<Outcome<T>>) -> Outcome<T> {
    match as_user(uid, removal) {
        Ok(outcome) => outcome,
        Err(error) if is_absent(error) => Outcome::Vanished,
        Err(error) => Outcome::Failed(error),
    }
}

/// Narrows the window in which a successor's file can be moved, which the rename then closes.
fn is_current(dir: &Dir, path: &Path, judged: &Stat) -> Result<bool> {
    let now = dir.stat_of(name(path))?;
    Ok(same_file(&now, judged)
        && (now.st_mtime, now.st_mtime_nsec) == (judged.st_mtime, judged.st_mtime_nsec))
}

fn name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

#[cfg(test)]
#[path = "races.rs"]
mod races;
