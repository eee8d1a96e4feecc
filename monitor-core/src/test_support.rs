//! Values and small constructors that the unit tests of this crate share.

use alloc::vec::Vec;
use core::time::Duration;

use arcstr::ArcStr;

use crate::{
    Content, Doubt, FilePath, FileState, FileVersion, Listing, Moment, Observation, OsError,
    Policy, Process, Reading, Role, Rules, SessionInfo, SocketId,
};

/// This user owns every session and every file, unless a test says otherwise.
pub const UID: u32 = 1000;
/// This process owns the session under test.
pub const OWNER: Process = Process { pid: 7, start: 70 };
pub const OTHER: Process = Process { pid: 8, start: 80 };
/// A test uses this error (EIO) wherever a system call is to fail.
pub const FAULT: OsError = OsError(5);
pub const FAILED: Doubt = Doubt::CheckFailed(FAULT);

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub fn at_ms(milliseconds: u64) -> Moment {
    Moment::ZERO + ms(milliseconds)
}

pub fn path(text: &str) -> FilePath {
    text.as_bytes().into()
}

/// All of these ids have one inode number, as happens when a socket file is removed and made again.
pub fn socket_id(birth: u64) -> SocketId {
    SocketId { inode: 1, birth, unique: true }
}

pub fn plain_file(version: FileVersion) -> FileState {
    FileState::Plain { version, is_link: false }
}

/// Returns the listing of an ordinary directory of `UID` that has these files in it.
pub fn listing(files: &[(&str, FileState)]) -> Listing {
    let files = files.iter().map(|(name, state)| (path(name), *state)).collect();
    Listing { inode: 2, version: 20, uid: UID, is_sticky: false, files }
}

/// Returns what the first check of a session sees: a record, and nothing of its owner.
pub fn unexamined_record() -> Observation {
    let content =
        Content::Parsed(SessionInfo { id: "a".into(), pid: Some(7), ..SessionInfo::default() });
    Observation {
        record: Some(Reading::File { version: 1, inode: 1, age: ms(0), content }),
        is_never_locked: None,
        owner: None,
        probe: None,
        is_new_without_directory: false,
        holder_let_go: false,
        inheritor_let_go: false,
        lock_directory: None,
        elsewhere: None,
        elsewhere_unless_found: None,
        guarded: false,
        tick: 0,
    }
}

/// A configuration in which the end of a file's name says what the file is.
pub struct RulesBySuffix;

impl Rules for RulesBySuffix {
    fn role_of(&self, path: &[u8]) -> Option<Role> {
        if path.ends_with(b"pid") {
            Some(Role::Record)
        } else if path.ends_with(b".sock") {
            Some(Role::Socket)
        } else {
            None
        }
    }

    fn has_globs(&self, _: Role) -> bool {
        true
    }

    fn is_excluded(&self, path: &[u8]) -> bool {
        path.ends_with(b".excluded")
    }

    fn is_in_other_registry(&self, path: &[u8]) -> bool {
        path.ends_with(b".other")
    }

    fn path_before_hiding(&self, path: &[u8]) -> Option<FilePath> {
        path.strip_suffix(b".hidden").map(FilePath::from)
    }

    fn id_of_socket(&self, _: &[u8]) -> ArcStr {
        "a".into()
    }

    /// The records `a.pid` and `a.oldpid` have the companion `a.lock`, and each has the other. The
    /// socket `a.sock` has `a.info`.
    fn companions_of(&self, role: Role, path: &[u8]) -> Vec<FilePath> {
        let stem = path.split(|byte| *byte == b'.').next().unwrap_or(path);
        let suffixes: &[&str] = match role {
            Role::Record => &[".lock", ".pid", ".oldpid"],
            Role::Socket => &[".info"],
        };
        let all = suffixes.iter().map(|suffix| FilePath::from([stem, suffix.as_bytes()].concat()));
        all.filter(|companion| **companion != *path).collect()
    }

    fn companion_glob_prefixes(&self, _: Role, _: &[u8]) -> Vec<FilePath> {
        Vec::new()
    }

    fn matches_companion_glob(&self, _: Role, _: &[u8], _: &[u8]) -> bool {
        false
    }

    fn policy(&self, _: &SessionInfo, _: &[u8]) -> Policy {
        Policy::default()
    }
}
