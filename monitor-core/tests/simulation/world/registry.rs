//! The configuration of the model's one registry, and where its programs put their files.
//!
//! | File | Path for the session `a.json` |
//! |---|---|
//! | record | `/run/a.json`, or in a lock directory `/run/a.json.d/pid` |
//! | its companions | `/run/a.lock` and `/run/a-worker.json` |
//! | socket | `/sock/a.json/s` |
//! | its companion | `/sock/a.json/s.info` |

use std::{sync::Arc, time::Duration};

use arcstr::ArcStr;
use presenced_core::{Config, FilePath, Policy, Role, Rules, SessionInfo};

use super::paths;

/// The ids of sessions. They are few, so that successors are common. The first two have the same
/// companions, one of which is the third's record.
pub const IDS: [&str; 3] = ["a.json", "a.pid", "a-worker.json"];
/// The ids of the claims on paths.
pub const PATH_IDS: [&str; 6] =
    ["path:/", "path:/a", "path:/a/x", "path:/a/y", "path:/a-b", "path:/a-b/x"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Records,
    LockDirectories,
    Sockets,
    Claims,
}

#[derive(Clone, Debug)]
pub struct Registry {
    pub format: Format,
    pub has_socket_glob: bool,
    pub has_companions: bool,
    /// The registry says what its program is called, which tells it from others with the same pid.
    pub has_comm: bool,
    /// The globs do not match this session's files.
    pub excluded: Option<&'static str>,
    pub policy: Policy,
    pub session_limit: usize,
    pub check_interval: Option<Duration>,
}

impl Registry {
    pub const USUAL_LIMIT: usize = 20_000;

    pub fn new(format: Format) -> Self {
        let policy = Policy {
            close_grace: Duration::from_secs(1),
            stuck_after: Duration::from_secs(20),
            assume_local: true,
            is_pidfile: format == Format::LockDirectories,
            lock_directory: format == Format::LockDirectories,
            has_state_directory: true,
            ..Policy::default()
        };
        Self {
            format,
            has_socket_glob: format == Format::Sockets,
            has_companions: matches!(format, Format::Records | Format::Sockets),
            has_comm: false,
            excluded: None,
            policy,
            session_limit: Self::USUAL_LIMIT,
            check_interval: None,
        }
    }

    pub fn config(&self) -> Config {
        Config {
            rules: Arc::new(self.clone()),
            session_limit: self.session_limit,
            check_interval: self.check_interval,
            is_one_pass: false,
        }
    }

    pub fn record_path(&self, id: &str) -> FilePath {
        if self.format == Format::LockDirectories {
            paths::concat(&[b"/run/", id.as_bytes(), b".d/pid"])
        } else {
            paths::concat(&[b"/run/", id.as_bytes()])
        }
    }

    /// Whether the directory watcher reports the hidden names in this file's directory.
    pub fn watches_directory_of(&self, path: &[u8]) -> bool {
        self.has_globs(if path.starts_with(b"/sock/") { Role::Socket } else { Role::Record })
    }
}

pub fn socket_path(id: &str) -> FilePath {
    paths::concat(&[b"/sock/", id.as_bytes(), b"/s"])
}

impl Rules for Registry {
    fn role_of(&self, path: &[u8]) -> Option<Role> {
        let role = if path.starts_with(b"/sock/") { Role::Socket } else { Role::Record };
        let matches = match (role, self.format) {
            (Role::Socket, _) => path.ends_with(b"/s"),
            (Role::Record, Format::LockDirectories) => path.ends_with(b".d/pid"),
            (Role::Record, _) => path.ends_with(b".json") || path.ends_with(b".pid"),
        };
        if matches && self.has_globs(role) && !self.is_excluded(path) { Some(role) } else { None }
    }

    fn has_globs(&self, role: Role) -> bool {
        match role {
            Role::Record => matches!(self.format, Format::Records | Format::LockDirectories),
            Role::Socket => self.has_socket_glob,
        }
    }

    fn is_excluded(&self, path: &[u8]) -> bool {
        self.excluded.is_some_and(|id| *path == *self.record_path(id) || *path == *socket_path(id))
    }

    fn is_in_other_registry(&self, _: &[u8]) -> bool {
        false
    }

    fn path_before_hiding(&self, path: &[u8]) -> Option<FilePath> {
        paths::before_hiding(path)
    }

    fn id_of_socket(&self, path: &[u8]) -> ArcStr {
        paths::text(paths::file_name(paths::parent(path))).into()
    }

    fn companions_of(&self, role: Role, path: &[u8]) -> Vec<FilePath> {
        if !self.has_companions {
            return Vec::new();
        }
        if role == Role::Socket {
            return vec![paths::concat(&[path, b".info"])];
        }
        let stem = &path[..path.iter().rposition(|byte| *byte == b'.').unwrap_or(path.len())];
        vec![paths::concat(&[stem, b".lock"]), paths::concat(&[stem, b"-worker.json"])]
    }

    fn companion_glob_prefixes(&self, _: Role, _: &[u8]) -> Vec<FilePath> {
        Vec::new()
    }

    fn matches_companion_glob(&self, _: Role, _: &[u8], _: &[u8]) -> bool {
        false
    }

    fn policy(&self, info: &SessionInfo, _: &[u8]) -> Policy {
        let remove_empty_dir = self.policy.remove_empty_dir && info.endpoint.is_some();
        Policy { remove_empty_dir, ..self.policy.clone() }
    }
}
