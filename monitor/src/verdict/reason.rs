//! Why a session is not alive.

use rustix::io::Errno;

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Reason {
    FoundDead,
    ProcessExit,
    SocketClosed,

    SocketOutlivedOwner,
    EndpointUnbound,
    EndpointMissing,
    EndpointNotSocket,
    PidAmbiguous,
    PidInvisible,
    OwnerAmbiguous,
    OwnerUnknown,
    NetworkFilesystem,
    OverlayUpper,
    RegistryStalled,
    /// One of our own calls failed.
    CheckFailed(Errno),
}

impl From<Errno> for Reason {
    fn from(error: Errno) -> Self {
        Self::CheckFailed(error)
    }
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::CheckFailed(Errno::ACCESS | Errno::PERM) => "permission-denied",
            Self::CheckFailed(Errno::MFILE | Errno::NFILE) => "too-many-open-files",
            Self::CheckFailed(Errno::NOMEM | Errno::NOBUFS) => "out-of-memory",
            other => other.into(),
        }
    }

    pub fn explanation(self) -> String {
        let text = match self {
            Self::FoundDead => "it was already dead when the monitor first looked",
            Self::ProcessExit => "its owner exited",
            Self::SocketClosed => "its socket was closed",
            Self::SocketOutlivedOwner => {
                "the record's process is gone, but another holds the socket"
            }
            Self::EndpointUnbound => "the record's process runs, and may be about to bind",
            Self::EndpointMissing => "the socket file is missing, and its owner may still run",
            Self::EndpointNotSocket => "the endpoint is not a socket",
            Self::PidAmbiguous => "processes in several pid namespaces have the record's pid",
            Self::PidInvisible => "the owner may be a process that the monitor cannot see",
            Self::OwnerAmbiguous => "several processes have the record's id in their environment",
            Self::OwnerUnknown => "no process can be named as the owner",
            Self::NetworkFilesystem => "the files are shared, so the owner may be on another host",
            Self::OverlayUpper => "live sockets probe as dead in an overlay's upper directory",
            Self::RegistryStalled => "the registry's filesystem is not answering",
            Self::CheckFailed(error) => return format!("the check failed: {error}"),
        };
        text.to_owned()
    }
}
