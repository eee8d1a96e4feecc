//! Keeps an etcd lease, and knows until when etcd is certain not to expire it.
//!
//! etcd's leader renews a lease in its own memory, and tells no other member. A leader whose disk has
//! stalled does not notice that it has been replaced, which has two effects:
//!
//! - It goes on renewing leases that the new leader is about to expire. So a renewal counts only once a
//!   check, sent after its reply, shows that no other leader has taken over.
//! - It expires the leases that are now renewed with the new leader, and has them revoked when its disk
//!   recovers. So a lease is used only in the term that granted it. After an election this host takes
//!   a new lease, which no earlier leader knows of.

use std::time::Duration;

use crate::{
    connection::EtcdReply,
    context::Context,
    etcd::{Failure, Reply, Request},
    quorum::{Check, CheckNumber, Quorum},
};

#[derive(Default)]
pub struct Lease {
    current: Option<Granted>,
    step: Step,
}

#[derive(Clone, Copy)]
pub struct Granted {
    pub id: i64,
    term: u64,
    /// This counts from before a request was sent, which is before etcd starts counting.
    pub valid_until: Duration,
}

enum Step {
    /// A keep-alive is next.
    Resting {
        until: Duration,
    },
    /// A check is next. A member that cannot pass one must get no keep-alives, or it would keep this
    /// host's claims in etcd while this host cannot use them.
    Paused {
        until: Duration,
    },
    Renewing {
        reply: EtcdReply,
        sent: Duration,
    },
    /// `renewal` is when the keep-alive was sent that this check is to confirm, if there is one.
    Checking {
        check_number: CheckNumber,
        renewal: Option<Duration>,
    },
    Granting {
        reply: EtcdReply,
        since: Duration,
        term: u64,
    },
}

impl Default for Step {
    fn default() -> Self {
        Self::Paused { until: Duration::ZERO }
    }
}

impl Lease {
    pub fn current(&self) -> Option<Granted> {
        self.current
    }

    /// Stops renewing the lease, and takes a new one.
    pub fn discard(&mut self) {
        *self = Self::default();
    }

    pub fn step(&mut self, quorum: &mut Quorum, cx: &mut Context) -> bool {
        if self.current.take_if(|lease| cx.clock.has_reached(lease.valid_until)).is_some() {
            return true;
        }
        self.step = match &mut self.step {
            Step::Resting { until } | Step::Paused { until } if !cx.clock.has_reached(*until) => {
                return false;
            }
            Step::Resting { .. } => match self.current {
                Some(lease) => renew(lease, cx),
                None => Step::default(),
            },
            Step::Paused { .. } => Step::Checking { check_number: quorum.ask(), renewal: None },
            Step::Renewing { reply, sent } => match reply.take() {
                None => return false,
                Some(Ok(reply)) if reply.lease.seconds_left > 0 => {
                    Step::Checking { check_number: quorum.ask(), renewal: Some(*sent) }
                }
                Some(Ok(_)) => {
                    log::warn!("etcd no longer has this host's lease");
                    self.current = None;
                    Step::default()
                }
                Some(Err(failure)) => pause_after(&failure, cx),
            },
            Step::Checking { check_number, renewal } => {
                let Some(check) = quorum.confirmed(*check_number) else { return false };
                let renewal = *renewal;
                self.take_check(&check, renewal, cx)
            }
            Step::Granting { reply, since, term } => {
                let Some(result) = reply.take() else { return false };
                let (since, term) = (*since, *term);
                match result {
                    Ok(reply) => self.take_grant(&reply, since, term, cx),
                    Err(failure) => pause_after(&failure, cx),
                }
            }
        };
        true
    }

    fn take_check(&mut self, check: &Check, renewal: Option<Duration>, cx: &mut Context) -> Step {
        if self.current.take_if(|lease| lease.term != check.term).is_some() {
            log::info!("etcd has held an election, so this host takes a new lease");
        }
        let Some(lease) = &mut self.current else {
            let reply = cx.ask_etcd(Request::Grant { ttl: cx.config.ttl });
            return Step::Granting { reply, since: check.sent, term: check.term };
        };
        let Some(sent) = renewal else { return renew(*lease, cx) };
        lease.valid_until = sent + cx.config.trusted_for();
        Step::Resting { until: sent + cx.config.renewal_interval() }
    }

    /// A grant goes through etcd's log, so it needs no check after it.
    fn take_grant(&mut self, reply: &Reply, since: Duration, term: u64, cx: &Context) -> Step {
        // With an election in between, it is not known which leader granted the lease.
        if reply.term != term {
            return Step::default();
        }
        let valid_until = since + cx.config.trusted_for();
        self.current = Some(Granted { id: reply.lease.id, term, valid_until });
        Step::Resting { until: since + cx.config.renewal_interval() }
    }
}

fn renew(lease: Granted, cx: &mut Context) -> Step {
    let reply = cx.ask_etcd(Request::KeepAlive { lease: lease.id });
    Step::Renewing { reply, sent: cx.clock.now() }
}

fn pause_after(failure: &Failure, cx: &mut Context) -> Step {
    if matches!(failure, Failure::Refused(_)) {
        cx.obstacle.raise(format!("cannot keep a lease: {failure}"));
    }
    Step::Paused { until: cx.after(failure.pause()) }
}
