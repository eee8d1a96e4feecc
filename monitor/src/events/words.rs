//! Gives each of the core's reasons its two texts: the name in an event's `reason`, and the
//! sentence in its `detail`, which `explain` and the API's errors also use.

use presenced_core::{Doubt, KeepReason, OsError, Symptom};
use rustix::io::Errno;

pub trait Reason: Copy {
    /// Returns the name that programs match on. It must not change between releases.
    fn name(self) -> &'static str;
    /// Returns the explanation for a person.
    fn explanation(self) -> String;
}

fn errno(fault: OsError) -> Errno {
    Errno::from_raw_os_error(fault.0.into())
}

impl Reason for Doubt {
    fn name(self) -> &'static str {
        let Self::CheckFailed(fault) = self else { return self.into() };
        match errno(fault) {
            Errno::ACCESS | Errno::PERM => "permission-denied",
            Errno::MFILE | Errno::NFILE => "too-many-open-files",
            Errno::NOMEM | Errno::NOBUFS => "out-of-memory",
            _ => self.into(),
        }
    }

    fn explanation(self) -> String {
        let text = match self {
            Self::SocketOutlivedOwner => {
                "the record's process is gone, but another holds the socket"
            }
            Self::EndpointUnbound => "the record's process runs, and may be about to bind",
            Self::EndpointMissing => "the socket file is missing, and its owner may still run",
            Self::EndpointNotSocket => "the endpoint is not a socket",
            Self::PidAmbiguous => "the record's pid could mean processes in several pid namespaces",
            Self::PidInvisible => "the owner may be a process that the monitor cannot see",
            Self::PidReused => {
                "the process with the record's pid started long after it was written"
            }
            Self::OwnerAmbiguous => "several processes have the record's id in their environment",
            Self::OwnerUnknown => "no process can be named as the owner",
            Self::NetworkFilesystem => {
                "the files may be shared, so the owner may be on another host"
            }
            Self::OtherHost => "the record names another host",
            Self::OverlayUpper => "live sockets probe as dead in an overlay's upper directory",
            Self::OldKernel => "before Linux 5.14, a socket in the middle of `bind` probes as dead",
            Self::RegistryStalled => "the registry's filesystem is not answering",
            Self::CheckFailed(fault) => return format!("the check failed: {}", errno(fault)),
        };
        text.to_owned()
    }
}

impl Reason for KeepReason {
    fn name(self) -> &'static str {
        self.into()
    }

    fn explanation(self) -> String {
        let text = match self {
            Self::ObserveOnly => "the registry has `reap = false`",
            Self::DryRun => "the monitor runs with --dry-run",
            Self::OldKernel => "a safe removal needs Linux 5.14 or later",
            Self::Protected => "the id matches `protected`; `presenced reap` overrides that",
            Self::Grace => "it has not yet been dead for the registry's `grace`",
            Self::LockFile => {
                "it is locked, was seen locked, or is open for writing, and removing a lock file gives the lock two holders"
            }
            Self::OwnerRuns => "it is a pidfile, and its process still runs",
            Self::SharedDirectory => {
                "its lock directory is shared or in use, or holds more than its user's plain and unused files"
            }
            Self::InUse => "another process or session uses it, or that cannot be ruled out",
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
            Self::RemoveFailed(fault) => return format!("the removal failed: {}", errno(fault)),
        };
        text.to_owned()
    }
}

impl Reason for Symptom {
    fn name(self) -> &'static str {
        self.into()
    }

    fn explanation(self) -> String {
        let text = match self {
            Self::Stopped => "its owner is stopped by a signal or a debugger",
            Self::Frozen => "its owner's cgroup is frozen",
            Self::NotAccepting => "a connection to it is waiting, and is not being accepted",
            Self::BacklogFull => "its listener's queue is full, so new clients are refused",
            Self::Silent => "its heartbeat is overdue",
        };
        text.to_owned()
    }
}
