//! Copies the local monitor's events and sessions to etcd, and takes the fleet claims that clients ask
//! for. One part does both, so that claims are in order with the events.
//!
//! Each transaction also moves this host's *cursor*, which is the `seq` of the last event published.
//! After any failure, the host joins again and the publisher continues from the cursor in etcd. So no
//! event is published twice, and none is left out.

mod claims;
mod host_keys;
mod reconcile;
mod writer;

use std::collections::VecDeque;

use anyhow::{Result, bail};
use presenced_api::Event;

pub use self::claims::{CLAIM_LIMIT, ClaimRequest, Outcome};
use self::{claims::Claiming, host_keys::HostKeys, reconcile::Reconciling, writer::Writer};
use crate::{
    backing::Releases, config::RETRY, context::Context, etcd::Failure, guarantee::Guarantee,
    membership::Membership, mirror::Mirror, revisions::Revisions,
};

#[derive(Default)]
pub struct Publisher {
    run: Option<Run>,
    /// The requests for claims, oldest first. The first stays here until it is decided, so that a
    /// failure does not lose it.
    claim_requests: VecDeque<ClaimRequest>,
    /// The number of the last poll of the monitor that has been acted on.
    last_poll: u64,
}

/// The other parts that the publisher depends on.
pub struct Parts<'a> {
    pub mirror: &'a Mirror,
    pub revisions: &'a Revisions,
    pub membership: &'a mut Membership,
    pub guarantee: &'a mut Guarantee,
    pub releases: &'a mut Releases,
}

/// The publisher's work under one join.
struct Run {
    writer: Writer,
    task: Task,
    /// The monitor's count of changes without an event, when its sessions were last listed.
    edits: u64,
    /// The mirror's count of breaks, when this run began.
    breaks: u64,
    has_caught_up: bool,
}

enum Task {
    Idle,
    Reconciling(Reconciling),
    /// The transaction that ends the first reconciliation is under way.
    Announcing,
    Claiming(Claiming),
}

impl Publisher {
    pub fn request_claim(&mut self, request: ClaimRequest) {
        // The first request may be under way, and is dropped only when that is over.
        let first = self.claim_requests.pop_front();
        self.claim_requests.retain(|request| !request.responder.is_canceled());
        if let Some(first) = first {
            self.claim_requests.push_front(first);
        }
        self.claim_requests.push_back(request);
    }

    pub fn step(&mut self, mut parts: Parts, cx: &mut Context) -> bool {
        let revision = parts.membership.publishing_revision();
        if let Some(run) = self.run.take_if(|run| Some(run.writer.join_revision()) != revision) {
            if let Task::Claiming(claiming) = &run.task {
                claiming.abandon(parts.releases);
            }
            return true;
        }
        if self.run.is_none() {
            return self.start(&mut parts, cx);
        }
        match self.continue_run(&mut parts, cx) {
            Ok(has_moved) => has_moved,
            Err(error) => {
                // A failure of etcd has been reported already, unless it is a refusal.
                if matches!(error.downcast_ref(), None | Some(Failure::Refused(_))) {
                    cx.obstacle.raise(error);
                    cx.monitor.poll_again_at(cx.after(RETRY));
                }
                parts.membership.stop_publishing();
                true
            }
        }
    }

    fn start(&mut self, parts: &mut Parts, cx: &mut Context) -> bool {
        // A full etcd is no reason to give up the lease, since no other host could take over.
        if cx.etcd.is_full && self.take_poll(cx) {
            parts.guarantee.note_progress(cx.clock.now());
            return true;
        }
        let Some(revision) = parts.membership.publishing_revision() else { return false };
        let Some(outline) = cx.monitor.outline().cloned() else { return false };
        let replica = &parts.mirror.replica;
        if !parts.mirror.has_reached(revision) || !parts.releases.is_empty() {
            return false;
        }
        let Some(mut host_keys) = HostKeys::from_replica(replica, cx) else { return false };
        host_keys.host.registries = outline.registries;
        self.run = Some(Run {
            writer: Writer::new(host_keys, revision),
            task: Task::Reconciling(Reconciling::start(cx)),
            edits: outline.edits,
            breaks: parts.mirror.breaks(),
            has_caught_up: false,
        });
        true
    }

    /// Returns whether the monitor has answered another poll.
    fn take_poll(&mut self, cx: &Context) -> bool {
        let earlier = std::mem::replace(&mut self.last_poll, cx.monitor.answered_polls());
        earlier != self.last_poll
    }

    fn continue_run(&mut self, parts: &mut Parts, cx: &mut Context) -> Result<bool> {
        if let Some(cause) = parts.revisions.past_limit() {
            bail!(cause);
        }
        let Some(run) = &mut self.run else { return Ok(false) };
        if run.breaks != parts.mirror.breaks() {
            parts.membership.stop_publishing();
            return Ok(true);
        }
        if run.writer.step(parts.guarantee, cx)? {
            return Ok(true);
        }
        if run.writer.is_committing() {
            return Ok(false);
        }
        match &mut run.task {
            Task::Idle => return self.find_work(parts, cx),
            Task::Reconciling(reconciling) if !reconciling.is_done() => {
                let replica = &parts.mirror.replica;
                return reconciling.step(
                    &mut run.writer,
                    replica,
                    parts.guarantee,
                    parts.releases,
                    cx,
                );
            }
            Task::Reconciling(_) => {
                run.finish_reconciling(cx);
                parts.guarantee.note_progress(cx.clock.now());
                // A poll that was answered during the reconciliation is skipped. Otherwise constant
                // changes would start one reconciliation after another, and leave no turn for claims.
                self.take_poll(cx);
            }
            Task::Announcing => {
                run.has_caught_up = true;
                run.task = Task::Idle;
                if cx.obstacle.clear() {
                    log::info!("this host is in the fleet, as {}", cx.config.host);
                }
            }
            Task::Claiming(claiming) => {
                let Some(outcome) = claiming.take_outcome() else {
                    let request = &self.claim_requests[0];
                    let replica = &parts.mirror.replica;
                    return claiming.step(
                        request,
                        &mut run.writer,
                        replica,
                        parts.revisions,
                        parts.releases,
                        cx,
                    );
                };
                run.task = Task::Idle;
                if let Some(request) = self.claim_requests.pop_front() {
                    request.answer(outcome, parts.releases);
                }
            }
        }
        Ok(true)
    }

    /// Acts on a poll, publishes the events that have come, and starts on a claim.
    fn find_work(&mut self, parts: &mut Parts, cx: &mut Context) -> Result<bool> {
        let has_new_poll = self.take_poll(cx);
        let Some(run) = &mut self.run else { return Ok(false) };
        if has_new_poll && let Some(outline) = cx.monitor.outline().cloned() {
            parts.guarantee.note_progress(cx.clock.now());
            run.writer.set_registries(outline.registries, cx);
            if run.writer.take_missed_change() || run.edits != outline.edits {
                run.edits = outline.edits;
                run.task = Task::Reconciling(Reconciling::start(cx));
            } else if cx.obstacle.clear() {
                log::info!("this host is in the fleet, as {}", cx.config.host);
            }
            return Ok(true);
        }
        let has_absorbed = run.writer.absorb_until(u64::MAX, cx)?;
        run.writer.commit_if_any(cx);
        while self.claim_requests.pop_front_if(|first| first.responder.is_canceled()).is_some() {}
        if self.claim_requests.is_empty() || !parts.releases.is_empty() {
            return Ok(has_absorbed);
        }
        run.task = Task::Claiming(Claiming::default());
        Ok(true)
    }
}

impl Run {
    fn finish_reconciling(&mut self, cx: &mut Context) {
        if self.has_caught_up {
            self.writer.commit_if_any(cx);
            self.task = Task::Idle;
            return;
        }
        // The host is marked as reachable only after catching up. Otherwise the sessions that died
        // meanwhile would seem alive for a moment.
        if self.writer.host_keys.host.lost.take().is_some() {
            self.writer.host_keys.add_host_event(Event::Reachable {}, cx.clock.wall());
        }
        self.writer.commit(cx);
        self.task = Task::Announcing;
    }
}
