//! The host's one lease, and for how long its claims are sure.

use std::time::Duration;

use anyhow::{Result, bail};
use rustix::time::{ClockId, clock_gettime};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use crate::{
    etcd::{Etcd, PATIENCE, RETRY},
    fleet::{CLIENT_PATIENCE, Complaint, Fleet},
};

/// A host whose lease has gone keeps its claims for this long. If the lease was revoked while the
/// host was well, that lets it take a new one, or else tell its holders.
pub const GRACE: Duration = Duration::from_secs(1);

pub struct Lease {
    pub ttl: Duration,
    standing: watch::Sender<Standing>,
    prompt: Notify,
    trouble: Complaint,
}

/// Its times are since boot, so they count a suspension.
#[derive(Clone, Copy, Default)]
struct Standing {
    /// The lease that is being renewed.
    id: Option<i64>,
    /// When the last request that it was renewed by was sent.
    renewed: Duration,
    /// Until then, a silence of etcd is no reason to doubt the replica.
    in_contact_until: Option<Duration>,
    /// The lease that the host's key has.
    attached: Option<i64>,
    /// Until then, no other host can be given this host's claims.
    held_until: Option<Duration>,
}

fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

impl Lease {
    pub fn new(ttl: Duration) -> Self {
        let (standing, prompt, trouble) = Default::default();
        Self { ttl, standing, prompt, trouble }
    }

    pub async fn keep(&self, etcd: &Etcd) {
        loop {
            let (sent, id) = (now(), self.standing.borrow().id);
            let rest = match self.renew(etcd, id).await {
                Ok(_) if self.standing.borrow().id != id => continue,
                Ok(Some(id)) => {
                    self.note_renewal(id, sent);
                    (sent + self.ttl / 5).saturating_sub(now())
                }
                Ok(None) => {
                    log::warn!("etcd no longer has this host's lease");
                    self.doubt();
                    self.standing.send_modify(|standing| standing.id = None);
                    continue;
                }
                Err(error) => {
                    self.trouble.raise(&error);
                    sleep(RETRY).await;
                    continue;
                }
            };
            let _ = timeout(rest, self.prompt.notified()).await;
        }
    }

    /// Takes a new one if there is none. Returns `None` if it has lapsed or been revoked.
    async fn renew(&self, etcd: &Etcd, id: Option<i64>) -> Result<Option<i64>> {
        let member = etcd.member();
        let mut leases = member.client.lease_client();
        let request = async {
            let Some(id) = id else {
                return Ok(Some(leases.grant(self.ttl.as_secs() as i64, None).await?.id()));
            };
            match leases.keep_alive(id).await {
                Err(etcd_client::Error::LeaseKeepAliveError(_)) => Ok(None),
                renewed => renewed.map(|_| Some(id)),
            }
        };
        etcd.ask(&member, (self.ttl / 5).clamp(PATIENCE / 2, PATIENCE), request).await
    }

    /// etcd counts from when the request arrived, and a tenth is left for clocks that run apart.
    fn note_renewal(&self, id: i64, sent: Duration) {
        if self.trouble.withdraw() {
            log::info!("etcd answers again");
        }
        let until = Some(sent + self.ttl * 9 / 10);
        self.standing.send_modify(|standing| {
            (standing.id, standing.renewed, standing.in_contact_until) = (Some(id), sent, until);
            // A deadline that has passed stands, so that the holders are told.
            if standing.attached == Some(id) && standing.held_until > Some(now()) {
                standing.held_until = until;
            }
        });
    }

    /// A lease that etcd has just been seen to have.
    pub async fn confirmed(&self) -> Result<i64> {
        let (asked, mut standing) = (now(), self.standing.subscribe());
        self.prompt.notify_one();
        let renewal =
            standing.wait_for(|standing| standing.renewed >= asked && standing.id.is_some());
        match timeout(CLIENT_PATIENCE, renewal).await.map(|standing| standing.ok()?.id) {
            Ok(Some(id)) => Ok(id),
            _ => bail!("this host has no lease, as etcd has not answered"),
        }
    }

    /// The host's key now has this lease.
    pub fn attach(&self, id: i64) {
        self.standing.send_if_modified(|standing| {
            let may_attach =
                standing.id == Some(id) && standing.held_until.is_none_or(|t| t > now());
            if may_attach {
                (standing.attached, standing.held_until) = (Some(id), standing.in_contact_until);
            }
            may_attach
        });
    }

    /// Returns once the host's key must be written again.
    pub async fn detached(&self, id: i64) {
        let is_detached = |s: &Standing| (s.id, s.attached) != (Some(id), Some(id));
        let _ = self.standing.subscribe().wait_for(is_detached).await;
    }

    /// The host's key has gone, so the grace has begun.
    pub fn doubt(&self) {
        self.standing.send_modify(|standing| {
            standing.attached = None;
            standing.held_until = standing.held_until.min(Some(now() + GRACE / 2));
        });
    }

    /// Makes the host unreachable on purpose. If etcd does not hear of it, the lease lapses.
    /// Returns whether there was one to give up.
    pub async fn give_up(&self, etcd: &Etcd) -> bool {
        let Some(id) = self.standing.borrow().attached else { return false };
        self.doubt();
        self.standing.send_modify(|standing| standing.id = None);
        let member = etcd.member();
        let _ = etcd.ask(&member, PATIENCE, member.client.lease_client().revoke(id)).await;
        true
    }

    /// For how much longer this host's claims are sure.
    pub fn held_for(&self) -> Option<Duration> {
        self.standing.borrow().held_until?.checked_sub(now())
    }

    /// Why etcd is out of reach, once it has been for as long as the lease.
    pub fn cut_off(&self) -> Option<String> {
        self.trouble.latest().filter(|_| self.standing.borrow().in_contact_until.is_none())
    }

    /// Returns once the host is in contact with etcd, or once it is not.
    pub async fn contact(&self, wanted: bool) {
        let fits = |standing: &Standing| standing.in_contact_until.is_some() == wanted;
        let _ = self.standing.subscribe().wait_for(fits).await;
    }
}

/// Acts on the deadlines. It waits for neither etcd nor the monitor, and holders are told before
/// their streams end.
pub async fn keep_time(fleet: &Fleet) {
    let (lease, mut changes) = (&fleet.lease, fleet.lease.standing.subscribe());
    loop {
        let (standing, now) = (*changes.borrow_and_update(), now());
        let has_passed = |deadline: Option<Duration>| deadline.is_some_and(|time| time <= now);
        if has_passed(standing.held_until) {
            let mut lost = Vec::new();
            fleet.replica.send_modify(|replica| lost = replica.withdraw_claims_of(&fleet.host));
            lease.standing.send_modify(|s| (s.attached, s.held_until) = (None, None));
            if !lost.is_empty() {
                log::warn!("the lease may lapse: withdrew this host's claims ({})", lost.len());
                // So that they stay lost if this process is restarted.
                let monitor = fleet.monitor.clone();
                tokio::spawn(async move {
                    for claim in lost {
                        let _ = monitor.release(&claim.backing_id(), claim.backing).await;
                    }
                });
            }
        } else if has_passed(standing.in_contact_until) {
            lease.standing.send_modify(|standing| standing.in_contact_until = None);
        }
        let next = [standing.held_until, standing.in_contact_until].into_iter().flatten().min();
        let rest = next.map_or(Duration::MAX, |next| next.saturating_sub(now));
        let _ = timeout(rest, changes.changed()).await;
    }
}
