//! Reads one of a registry's files as the monitor would, but changes nothing.
//!
//! `presenced doctor` and `presenced discover` use this to show what a configuration would find.

use std::path::Path;

use arcstr::ArcStr;
use presenced_core::SessionInfo;
use rustix::io::Errno;
use serde_json::Value;

use crate::{
    config::{Registry, Role},
    evidence::socket,
    registry::{content::FileError, record::RecordFile},
    sys::{
        dir::{Dir, is_absent},
        identity::{as_user, is_root, own_uid},
    },
};

/// What a file turned out to be.
pub enum Inspection {
    /// The value is the record's whole content. It can hold secrets, and must not be shown.
    Record(SessionInfo, Value),
    Socket {
        id: ArcStr,
        is_dead: bool,
    },
    /// The file fails the registry's `require` or `match`, or has gone.
    NoSession,
    Unreadable(FileError),
}

impl Inspection {
    /// Reads the file with the rights of its owner, `uid`.
    pub fn of(registry: &Registry, path: &Path, uid: u32, role: Role) -> Self {
        let result = match role {
            Role::Record => Self::of_record(registry, path, uid),
            Role::Socket => Self::of_socket(registry, path, uid),
        };
        match result {
            Ok(inspection) => inspection,
            Err(FileError::Unreadable(Errno::NOTSOCK)) => Self::Unreadable(FileError::NotSocket),
            Err(FileError::Unreadable(error)) if is_absent(error) => Self::NoSession,
            Err(error) => Self::Unreadable(error),
        }
    }

    fn of_record(registry: &Registry, path: &Path, uid: u32) -> Result<Self, FileError> {
        let file = as_user(uid, || RecordFile::open(path)).map_err(FileError::Unreadable)?;
        match file.parse(registry, path)? {
            Some(parsed) => Ok(Self::Record(parsed.info, file.to_json(registry)?)),
            None => Ok(Self::NoSession),
        }
    }

    fn of_socket(registry: &Registry, path: &Path, uid: u32) -> Result<Self, FileError> {
        let is_dead = is_dead_socket(path, uid).map_err(FileError::Unreadable)?;
        Ok(Self::Socket { id: registry.id_at(path), is_dead })
    }

    pub fn is_session(&self) -> bool {
        matches!(self, Self::Record(..) | Self::Socket { .. })
    }
}

/// Whether a file of this user's may be shown. Anyone but root is shown only their own files.
pub fn may_show(uid: u32) -> bool {
    is_root() || uid == own_uid()
}

/// Whether a connect probe finds nothing bound to the socket file. On a network filesystem that
/// proves nothing, so such a socket is never called dead.
pub fn is_dead_socket(path: &Path, uid: u32) -> rustix::io::Result<bool> {
    as_user(uid, || {
        let (dir, name) = Dir::containing(path)?;
        Ok(!socket::probe(&dir, name, None)?.bound && !dir.is_remote()?)
    })
}
