//! What the driver reports about files other than a session's record and socket, and about removals.

use alloc::vec::Vec;

use arcstr::ArcStr;

use crate::{FileKind, FilePath, FileVersion, Origin, OsError, SocketId};

/// What is at one path. A symbolic link is never followed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileState {
    Missing,
    /// The monitor could not look, so anything may be there.
    Failed(OsError),
    /// A regular file or a symbolic link that belongs to the engine's user.
    Plain {
        version: FileVersion,
        is_link: bool,
    },
    /// `may_be_bound` is false only if a connect probe found nothing bound to this socket file, on a
    /// filesystem that no other kernel can use, or in a registry with `assume_local`.
    /// In a [`Listing`], another user's socket is `Other`.
    Socket {
        id: SocketId,
        may_be_bound: bool,
    },
    /// Another user's file, or a file of another type.
    Other,
}

/// What is at the path of a directory.
#[derive(Clone, Debug, PartialEq)]
pub enum DirectoryState {
    Missing,
    Failed(OsError),
    /// A symbolic link, or another file that is no directory.
    Other,
    Listed(Listing),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    pub inode: u64,
    /// This changes whenever a name is added or removed, and differs for another directory.
    pub version: FileVersion,
    pub uid: u32,
    pub is_sticky: bool,
    /// The first [`Listing::LIMIT`] files, by their full paths. Unless `open_files_in_directory` was
    /// asked for, this shows only whether the directory is empty: it has at most one file, as `Other`.
    pub files: Vec<(FilePath, FileState)>,
}

impl Listing {
    /// A lock directory may have a record and 32 other files. One more shows that it has too many.
    pub const LIMIT: usize = 34;
}

/// Why a file that a registry's globs match cannot be read as a session.
#[derive(Clone, Debug, PartialEq)]
pub struct Unreadable {
    /// The cause, in words for the log.
    pub cause: ArcStr,
    /// A system call failed, so a later try may succeed although the file has not changed.
    pub may_be_temporary: bool,
}

/// A file that the reaper has renamed to a hidden name in the same directory.
#[derive(Clone, Debug, PartialEq)]
pub struct HiddenFile {
    pub kind: FileKind,
    /// Whether the monitor or an operator decided on the removal.
    pub origin: Origin,
    /// The version that was judged dead.
    pub version: FileVersion,
    pub path: FilePath,
    /// Where it came from. This is `None` if a crash lost the link that held a very long name.
    pub original: Option<FilePath>,
    /// This is set if the two paths are those of a lock directory, which has the record in it.
    pub lock_directory: Option<HiddenLockDirectory>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HiddenLockDirectory {
    /// The low 32 bits of the inode number of the directory that was judged.
    pub inode: u32,
    /// The record's file name. This is `None` if the directory was found with no record in it.
    pub record: Option<FilePath>,
}

impl HiddenFile {
    /// Returns where the file itself is now. For a lock directory, that is its record.
    pub fn file_path(&self) -> FilePath {
        self.file_at(&self.path)
    }

    /// Returns where the file itself was before it was hidden.
    pub fn original_file_path(&self) -> Option<FilePath> {
        Some(self.file_at(self.original.as_ref()?))
    }

    fn file_at(&self, path: &FilePath) -> FilePath {
        match self.lock_directory.as_ref().and_then(|lock| lock.record.as_ref()) {
            Some(record) => [path, b"/".as_slice(), record].concat().into(),
            None => path.clone(),
        }
    }
}

/// What became of an attempt to remove something.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removal {
    /// The file has left the path that the proof names. It was given a hidden name, or was unlinked.
    Done,
    /// Someone else removed it first.
    Vanished,
    /// It is not the version that the proof names, so it stays.
    Changed,
    /// A process has it open, and the proof does not allow that.
    InUse,
    /// The proof requires that nobody has it open, and the filesystem cannot say.
    UseUnknown,
    /// A process has one of the other files in its lock directory open.
    Shared,
    Failed(OsError),
}

/// What became of an attempt to give a hidden file its name back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PutBack {
    Done,
    /// Another file has that name now, and is never overwritten.
    NameTaken,
    /// Someone else removed the hidden file.
    Vanished,
    Failed(OsError),
}
