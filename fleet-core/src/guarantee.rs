//! Knows for how long no other host can be given this host's claims, and withdraws them when that time
//! is up. It waits for nothing, so a holder is told in time whatever etcd and the monitor do.
//!
//! The guarantee ends at the earliest of these:
//!
//! - The lease that the lease key is attached to may expire.
//! - This host has been unable to publish for a whole lease. Other hosts would not hear of a death here,
//!   so it then gives up its lease, which makes its sessions indeterminate.
//! - The lease key has gone although the lease had time left, as when an operator revokes it, and this
//!   host has not joined again in time.
//! - etcd turns out to have been wiped or restored.

use std::time::Duration;

use crate::{
    backing::Releases,
    config::{GRACE, TIME_TO_STOP},
    context::Context,
    lease::Lease,
    membership::Membership,
    mirror::Mirror,
};

pub struct Guarantee {
    /// The deadline that follows from the lease. It is `None` while there is no guarantee.
    lease_deadline: Option<Duration>,
    /// When this host was last known to have nothing left to publish, or published something.
    last_progress: Duration,
    /// Whether the lease key has gone, and has not been written again yet.
    has_lost_its_key: bool,
    /// By this time, every holder that has been told of a loss has had time to stop.
    holders_stopped_at: Duration,
    lost_claims: u64,
}

/// The other parts that the guarantee depends on.
pub struct Parts<'a> {
    pub mirror: &'a mut Mirror,
    pub lease: &'a mut Lease,
    pub membership: &'a mut Membership,
    pub releases: &'a mut Releases,
}

impl Guarantee {
    pub fn new(now: Duration) -> Self {
        Self {
            lease_deadline: None,
            last_progress: now,
            has_lost_its_key: false,
            // The program's last run may have told a holder just before it ended.
            holders_stopped_at: now + TIME_TO_STOP,
            lost_claims: 0,
        }
    }

    pub fn is_active(&self) -> bool {
        self.lease_deadline.is_some()
    }

    fn deadline(&self, cx: &Context) -> Option<Duration> {
        Some(self.lease_deadline?.min(self.last_progress + cx.config.ttl))
    }

    /// Returns for how much longer this host's claims are guaranteed. It is `None` while that is not
    /// known, which is not the same as their being lost.
    pub fn time_left(&self, cx: &Context) -> Option<Duration> {
        if self.has_lost_its_key {
            return None;
        }
        self.deadline(cx)?.checked_sub(cx.clock.now())
    }

    pub fn holders_stopped_at(&self) -> Duration {
        self.holders_stopped_at
    }

    /// Returns how many claims have been withdrawn so far.
    pub fn lost_claims(&self) -> u64 {
        self.lost_claims
    }

    pub fn note_progress(&mut self, now: Duration) {
        self.last_progress = now;
    }

    pub fn step(&mut self, parts: Parts, cx: &mut Context) -> bool {
        // The end comes first, so that a deadline that has passed is never extended.
        let has_history_changed = parts.mirror.take_history_change();
        let has_run_out = self.deadline(cx).is_some_and(|time| cx.clock.has_reached(time));
        if has_history_changed || has_run_out {
            // If etcd is in order, then it is this host that cannot publish.
            let must_leave = !has_history_changed
                && !self.has_lost_its_key
                && self.lease_deadline > Some(cx.clock.now())
                && cx.etcd.problem.latest().is_none();
            if must_leave {
                log::warn!("this host has been unable to publish for a lease, and gives it up");
                parts.membership.leave(cx);
            } else {
                parts.membership.reset();
            }
            parts.lease.discard();
            self.end(parts, cx);
            return true;
        }
        let Some(joined) = parts.membership.joined() else { return self.note_key_gone(cx) };
        // The replica must have the join, because only then does it show which claims are left.
        let Some(lease) = parts.lease.current() else { return false };
        let is_proven = lease.id == joined.lease
            && lease.valid_until > cx.clock.now()
            && parts.mirror.has_reached(joined.revision);
        if !is_proven || (self.lease_deadline == Some(lease.valid_until) && !self.has_lost_its_key)
        {
            return false;
        }
        if self.lease_deadline.is_none() {
            self.last_progress = cx.clock.now();
        }
        self.lease_deadline = Some(lease.valid_until);
        self.has_lost_its_key = false;
        true
    }

    /// Shortens the guarantee because the lease key has gone. Other hosts wait for `GRACE` from then.
    fn note_key_gone(&mut self, cx: &Context) -> bool {
        if self.has_lost_its_key || self.lease_deadline.is_none() {
            return false;
        }
        self.has_lost_its_key = true;
        self.lease_deadline = self.lease_deadline.min(Some(cx.after(GRACE - TIME_TO_STOP)));
        true
    }

    fn end(&mut self, parts: Parts, cx: &mut Context) {
        self.lease_deadline = None;
        self.has_lost_its_key = false;
        let replica = &mut parts.mirror.replica;
        let lost = replica.withdraw_claims_of(&cx.config.host, cx.clock.wall(), &mut cx.rng);
        if lost.is_empty() {
            return;
        }
        log::warn!("the lease may lapse: withdrew this host's claims ({})", lost.len());
        self.lost_claims += lost.len() as u64;
        self.holders_stopped_at = cx.after(TIME_TO_STOP);
        // Releasing the backing claim keeps the fleet claim lost even if this program restarts.
        for claim in &lost {
            parts.releases.add_for(claim);
        }
    }
}
