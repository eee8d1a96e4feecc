//! Times how long a healthy contender is kept waiting, while etcd has a stable leader.

use std::time::{Duration, Instant, SystemTime};

use super::stage::Stage;

/// A leader writes to the ledger several times in this period.
const SILENCE: Duration = Duration::from_millis(300);

pub struct Waiting {
    /// The last fault, election or moment with no healthy host.
    since: Instant,
    /// etcd's leader and its term, while it has one.
    etcd_leader: Option<(usize, u64)>,
    /// Whether the claim ought to have a holder, because etcd has a leader and some host is healthy.
    is_owed: bool,
    /// For how long no leader has written.
    silence: Duration,
    pub longest: Duration,
}

impl Waiting {
    pub fn new() -> Self {
        Self {
            since: Instant::now(),
            etcd_leader: None,
            is_owed: false,
            silence: Duration::ZERO,
            longest: Duration::ZERO,
        }
    }

    /// Notes a new fault, which may call for a new failover.
    pub fn start_again(&mut self) {
        self.since = Instant::now();
    }

    /// Returns for how long a healthy contender has been waiting.
    pub fn observe(&mut self, stage: &Stage) -> Duration {
        let earlier = std::mem::replace(&mut self.etcd_leader, stage.etcd_leader());
        self.is_owed = self.etcd_leader.is_some() && stage.has_healthy_host();
        if !self.is_owed || self.etcd_leader != earlier {
            self.start_again();
        }
        self.silence =
            SystemTime::now().duration_since(stage.ledger.last_write()).unwrap_or_default();
        let waited = self.since.elapsed().min(self.silence);
        self.longest = self.longest.max(waited);
        waited
    }

    pub fn has_leader(&self) -> bool {
        self.silence < SILENCE
    }

    pub fn is_owed_a_leader(&self) -> bool {
        self.is_owed && !self.has_leader()
    }
}
