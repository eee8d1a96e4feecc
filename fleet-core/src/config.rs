//! The engine's settings, and the periods that more than one of its parts depend on.

use std::time::Duration;

use arcstr::ArcStr;

/// Other hosts leave a host's claims alone for this long after its lease key has gone. Every release
/// must use the same period.
pub const GRACE: Duration = Duration::from_secs(1);
/// A holder that has been told of its loss gets at least this long to stop, before the claim passes on.
pub const TIME_TO_STOP: Duration = Duration::from_millis(500);
/// A client's request waits this long for etcd, which is enough for an election.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause after a failed attempt.
pub const RETRY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Config {
    /// This host's name in the fleet.
    pub host: ArcStr,
    /// A random id from the state directory. Only the same installation may take over the sessions
    /// that a host has in etcd.
    pub installation: String,
    /// The value of this host's lease key. It differs between boots and between copies of the state
    /// directory, so a lease key with this value was written by this host, and not by a clone of it.
    pub registration: String,
    /// The user that takes the backing claims.
    pub uid: u32,
    /// The length of the lease, in whole seconds.
    pub ttl: Duration,
    pub forget_after: Duration,
    /// Where the fleet's keys are in etcd.
    pub prefix: String,
    /// The URLs of etcd's members, in the order in which they are tried.
    pub members: Vec<String>,
    /// The last value of `Action::StoreRevision`, or 0.
    pub highest_revision: i64,
    pub seed: u64,
}

impl Config {
    pub(crate) fn renewal_interval(&self) -> Duration {
        self.ttl / 5
    }

    /// Returns for how long an answer from etcd's quorum is relied on. The last tenth of the lease is
    /// left for clocks that run at different rates.
    pub(crate) fn trusted_for(&self) -> Duration {
        self.ttl * 9 / 10
    }

    /// Returns the timeout for a request that a healthy member answers in milliseconds. It is short
    /// enough to try other members before the lease runs out.
    pub(crate) fn request_timeout(&self) -> Duration {
        self.renewal_interval().clamp(Duration::from_secs(1), Duration::from_secs(2))
    }
}
