//! The configuration of one registry, as the engine sees it.

use alloc::{sync::Arc, vec::Vec};
use core::{fmt, time::Duration};

use arcstr::ArcStr;

use crate::{FileKind, FilePath, Kind, Policy, SessionInfo};

/// Which of a registry's two lists of globs a file matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    Record,
    Socket,
}

impl From<Role> for FileKind {
    fn from(role: Role) -> Self {
        match role {
            Role::Record => Self::Record,
            Role::Socket => Self::Socket,
        }
    }
}

/// `Rules` answers the questions that take a registry's globs and templates. Every answer depends on
/// names alone, so no method may touch a file.
pub trait Rules: Send + Sync {
    /// Returns which of the registry's globs match this path, if any do.
    fn role_of(&self, path: &[u8]) -> Option<Role>;
    /// Whether the registry has any glob of this role.
    fn has_globs(&self, role: Role) -> bool;
    /// Whether the registry's `exclude` names this file.
    fn is_excluded(&self, path: &[u8]) -> bool;
    /// Whether a glob of some other registry may match this path.
    fn is_in_other_registry(&self, path: &[u8]) -> bool;
    /// Returns where a file was before a removal hid it, or `None` if this is no hidden name.
    fn path_before_hiding(&self, path: &[u8]) -> Option<FilePath>;
    /// Returns the id of a session that has a socket and no record.
    fn id_of_socket(&self, path: &[u8]) -> ArcStr;
    /// Returns this record's or socket's companions that have a fixed name. Globs are left out.
    fn companions_of(&self, role: Role, path: &[u8]) -> Vec<FilePath>;
    /// Returns, for each glob among this record's or socket's companions, the path up to its first
    /// wildcard.
    fn companion_glob_prefixes(&self, role: Role, path: &[u8]) -> Vec<FilePath>;
    /// Whether one of those globs matches `companion`.
    fn matches_companion_glob(&self, role: Role, path: &[u8], companion: &[u8]) -> bool;
    /// Returns the settings for the session that has this record or socket.
    fn policy(&self, info: &SessionInfo, path: &[u8]) -> Policy;
    /// Returns a digest of the registry's `processes`, `command` and `exclude_command`, if it finds this
    /// user's processes by name.
    fn process_patterns(&self) -> Option<u64> {
        None
    }
}

impl fmt::Debug for dyn Rules {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Rules")
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    pub rules: Arc<dyn Rules>,
    /// The key `limits.sessions_per_user`.
    pub session_limit: usize,
    /// The key `sweep_interval`. If it is set, every session is checked this often.
    pub check_interval: Option<Duration>,
    /// The engine makes one pass, as for the `sweep` command, so it cannot wait to see what happens.
    pub is_one_pass: bool,
}

/// Returns how many of one user's files may wait in a queue. There is room for all of that user's
/// records, sockets and hidden files at once.
pub fn queue_limit(session_limit: usize) -> usize {
    session_limit.saturating_mul(4).max(4096)
}

impl Config {
    pub(crate) fn queue_limit(&self) -> usize {
        queue_limit(self.session_limit)
    }

    /// Returns the kind of session that a file of this role makes.
    pub(crate) fn kind_for(&self, role: Role) -> Kind {
        match role {
            Role::Record => Kind::Record,
            Role::Socket if self.rules.has_globs(Role::Record) => Kind::Stray,
            Role::Socket => Kind::Socket,
        }
    }
}
