//! Tells a clone of this host from this host's own last boot.
//!
//! Either leaves a lease key with this host's name and installation id, but another registration. Only
//! a clone renews its lease, so the test is whether that lease runs down.

use std::time::Duration;

use crate::etcd::LeaseInfo;

/// What has been seen of the other lease within one term. A new leader of etcd starts every lease
/// afresh, so nothing can be compared across an election.
pub struct Namesake {
    term: u64,
    lease: i64,
    first_seen: Duration,
    fewest_seconds_left: i64,
    seems_renewed: bool,
}

impl Namesake {
    pub fn new(term: u64, lease: i64, now: Duration) -> Self {
        Self { term, lease, first_seen: now, fewest_seconds_left: i64::MAX, seems_renewed: false }
    }

    pub fn is_about(&self, term: u64, lease: i64) -> bool {
        self.term == term && self.lease == lease
    }

    pub fn note_time_to_live(&mut self, lease: LeaseInfo, now: Duration) {
        let watched_for = (now - self.first_seen).as_secs() as i64;
        let has_outlasted_its_grant = lease.seconds_left > 0 && watched_for > lease.seconds_granted;
        if lease.seconds_left > self.fewest_seconds_left || has_outlasted_its_grant {
            self.seems_renewed = true;
        }
        self.fewest_seconds_left = lease.seconds_left;
    }

    /// Returns whether someone renews the lease. It is certain once a later check shows the same term.
    pub fn seems_renewed(&self) -> bool {
        self.seems_renewed
    }
}
