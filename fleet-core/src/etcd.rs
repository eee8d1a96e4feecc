//! The part of etcd's API that the engine uses, as plain data. The driver turns it into gRPC.

use std::{fmt, time::Duration};

#[derive(Clone, Debug)]
pub enum Request {
    /// A transaction that only reads is linearizable: a quorum confirms that it misses no write.
    Txn(Txn),
    Grant {
        ttl: Duration,
    },
    KeepAlive {
        lease: i64,
    },
    Revoke {
        lease: i64,
    },
    TimeToLive {
        lease: i64,
    },
    /// Asks for the member's version and alarms.
    Status,
    /// Opens a watch, in place of any earlier one.
    Watch {
        prefix: String,
        start_revision: i64,
    },
    /// Waits for the watch's next changes, which are those of one or more whole revisions.
    NextChanges,
}

#[derive(Clone, Debug, Default)]
pub struct Txn {
    pub when: Vec<Condition>,
    pub then: Vec<Op>,
    pub otherwise: Vec<Op>,
}

/// A condition on the revision that created a key, or that last wrote it. For an absent key, both are 0.
#[derive(Clone, Debug)]
pub enum Condition {
    CreatedAt { key: String, revision: i64 },
    WrittenAt { key: String, revision: i64 },
    WrittenAtOrAfter { key: String, revision: i64 },
}

#[derive(Clone, Debug)]
pub enum Op {
    Get(Get),
    Put { key: String, value: String, lease: Option<i64> },
    Delete { key: String, is_prefix: bool },
}

#[derive(Clone, Debug, Default)]
pub struct Get {
    pub key: String,
    pub is_prefix: bool,
    pub omits_value: bool,
    /// Reads the key as it was at this revision, and not as it is now.
    pub at_revision: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeyValue {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    /// The revision that created the key.
    pub created: i64,
    /// The revision that last wrote the key, or that deleted it.
    pub revision: i64,
    /// How often the key has been written. In a watch, 0 means that it was deleted.
    pub version: i64,
    /// The lease that the key is attached to, or 0.
    pub lease: i64,
}

impl KeyValue {
    pub fn is_deleted(&self) -> bool {
        self.version == 0
    }
}

/// The reply to any request. The fields that do not apply to the request keep their defaults.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    /// The member's latest revision.
    pub revision: i64,
    /// The term of the last entry that the member has applied.
    pub term: u64,
    /// Whether a transaction's conditions held.
    pub succeeded: bool,
    /// What a transaction has read, or what has changed under a watch.
    pub keys: Vec<KeyValue>,
    pub lease: LeaseInfo,
    pub status: MemberInfo,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LeaseInfo {
    pub id: i64,
    /// The whole seconds that the lease has left. It is not positive if the lease is gone.
    pub seconds_left: i64,
    /// The seconds that it was granted for. Only `TimeToLive` gives it.
    pub seconds_granted: i64,
}

#[derive(Clone, Debug, Default)]
pub struct MemberInfo {
    pub version: String,
    /// Whether the NOSPACE alarm is raised.
    pub is_full: bool,
}

/// Why a request failed. A transaction that has failed may still have been carried out.
#[derive(Clone, Debug)]
pub enum Failure {
    /// The member cannot serve the request, and another one may.
    Unreachable(String),
    /// The member does not accept this host's password.
    LoginFailed(String),
    /// Any member would refuse the request, as for a lack of permission.
    Refused(String),
    /// etcd's database has reached its quota, so it takes no write but a deletion.
    Full,
    /// The revision that was asked for has been compacted away, or is in etcd's future.
    NoSuchRevision,
}

impl Failure {
    /// Returns how long to pause before trying again. It is longer where an operator has to act first.
    pub(crate) fn pause(&self) -> Duration {
        match self {
            Self::Unreachable(_) | Self::NoSuchRevision => crate::config::RETRY,
            Self::Refused(_) | Self::Full => Duration::from_millis(500),
            Self::LoginFailed(_) => Duration::from_secs(1),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unreachable(text) | Self::LoginFailed(text) => f.write_str(text),
            Self::Refused(text) => write!(f, "etcd refuses: {text}"),
            Self::Full => {
                f.write_str("etcd refuses writes, as it is full (database space exceeded)")
            }
            Self::NoSuchRevision => {
                f.write_str("etcd does not have the revision that was asked for")
            }
        }
    }
}

impl std::error::Error for Failure {}
