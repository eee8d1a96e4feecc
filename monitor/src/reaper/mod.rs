//! The one place that removes files. Nothing is removed without a [`Permit`], which only the policy
//! here can grant.

mod hidden;
mod removal;

use std::time::Duration;

pub use hidden::HiddenName;
pub use removal::{HOLD, Held, Outcome};
use rustix::io::Errno;
use serde::Serialize;

use crate::config::Registry;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum FileKind {
    Record,
    Socket,
    Companion,
    Directory,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Origin {
    Autonomous,
    Operator,
}

/// Why a file is left where it is.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Keep {
    ObserveOnly,
    DryRun,
    Protected,
    Grace,
    Successor,
    Detached,
    Bound,
    Unverifiable,
    Unreadable,
    Limit,
    RemoveFailed(Errno),
}

impl Keep {
    pub fn explanation(self) -> String {
        let text = match self {
            Self::ObserveOnly => "the registry has `reap = false`",
            Self::DryRun => "the monitor runs with --dry-run",
            Self::Protected => "the id matches `protected`; `presenced reap` overrides that",
            Self::Grace => "it has not yet been dead for the registry's `grace`",
            Self::Successor => "another session has taken the file over",
            Self::Detached => {
                "its name was taken while it was set aside; it stays until proven dead"
            }
            Self::Bound => "a socket is still bound to it",
            Self::Unverifiable => "the probe failed or cannot be trusted here",
            Self::Unreadable => "it cannot be read as a session",
            Self::Limit => {
                "its owner is past `limits.sessions_per_user`, so further files are ignored"
            }
            Self::RemoveFailed(error) => return format!("the removal failed: {error}"),
        };
        text.to_owned()
    }
}

/// Leave to remove one session's files, with its owner's rights.
pub struct Permit {
    uid: u32,
}

#[derive(Clone, Copy)]
pub struct Policy<'a> {
    pub registry: &'a Registry,
    pub dry_run: bool,
}

impl Policy<'_> {
    pub fn permit(
        self,
        uid: u32,
        id: &str,
        dead_for: Duration,
        origin: Origin,
    ) -> Result<Permit, Keep> {
        let permit = self.permit_to_finish(uid)?;
        match origin {
            Origin::Autonomous if self.registry.protected.contains(id) => Err(Keep::Protected),
            Origin::Autonomous if dead_for < self.registry.grace.0 => Err(Keep::Grace),
            _ => Ok(permit),
        }
    }

    /// For a removal that was permitted before, and cut short.
    pub fn permit_to_finish(self, uid: u32) -> Result<Permit, Keep> {
        match (self.registry.reap, self.dry_run) {
            (false, _) => Err(Keep::ObserveOnly),
            (true, true) => Err(Keep::DryRun),
            (true, false) => Ok(Permit { uid }),
        }
    }
}
