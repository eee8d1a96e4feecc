//! The clients' requests, from their arrival to their answer. Each is answered within
//! `CLIENT_TIMEOUT` of its last step forward, whatever etcd and the monitor do.

use std::{collections::BTreeMap, time::Duration};

use arcstr::ArcStr;

use crate::{
    backing::Releases,
    config::CLIENT_TIMEOUT,
    context::Context,
    etcd::Failure,
    guarantee::Guarantee,
    keys::Claim,
    lost_hosts::LostHosts,
    member_status::MemberStatus,
    messages::{Action, Answer, Grant, Refusal, Request, RequestId},
    mirror::Mirror,
    pending::Pending,
    publisher::{ClaimRequest, Outcome, Publisher},
    quorum::{CheckNumber, Quorum},
};

#[derive(Default)]
pub struct Requests(BTreeMap<RequestId, Open>);

/// The other parts that a request depends on.
pub struct Parts<'a> {
    pub quorum: &'a mut Quorum,
    pub mirror: &'a Mirror,
    pub guarantee: &'a Guarantee,
    pub publisher: &'a mut Publisher,
    pub releases: &'a mut Releases,
    pub lost_hosts: &'a mut LostHosts,
    pub member_status: &'a mut MemberStatus,
}

struct Open {
    request: Request,
    stage: Stage,
    deadline: Duration,
}

enum Stage {
    New,
    CatchingUp(CheckNumber),
    AskingMember,
    /// The publisher has the request for a claim.
    Claiming(Pending<Outcome>),
    /// The claim is in etcd. Its holder is told only once the replica has it, because only then can the
    /// holder be told of its loss.
    Stored {
        claim: Box<Claim>,
        is_new: bool,
    },
    Releasing(Box<Claim>),
    Forgetting(ArcStr),
}

enum Next {
    Wait,
    Enter(Stage),
    Answer(Answer),
}

fn refuse(refusal: Refusal) -> Next {
    Next::Answer(Err(refusal))
}

const DONE: Next = Next::Answer(Ok(None));

impl Requests {
    pub fn add(&mut self, id: RequestId, request: Request, cx: &Context) {
        self.0.insert(id, Open { request, stage: Stage::New, deadline: cx.after(CLIENT_TIMEOUT) });
    }

    /// Drops a request. A new claim that its client will never hear of is released again.
    pub fn remove(&mut self, id: RequestId, releases: &mut Releases) {
        if let Some(Open { stage: Stage::Stored { claim, is_new: true }, .. }) = self.0.remove(&id)
        {
            releases.add_for(&claim);
        }
    }

    pub fn step(&mut self, mut parts: Parts, cx: &mut Context) -> bool {
        let mut has_moved = false;
        let mut answers = Vec::new();
        for (id, open) in &mut self.0 {
            match open.next(&mut parts, cx) {
                Next::Wait if cx.clock.has_reached(open.deadline) => {
                    answers.push((*id, open.answer_on_timeout(&parts, cx)));
                }
                Next::Wait => continue,
                Next::Enter(stage) => {
                    open.stage = stage;
                    open.deadline = cx.after(CLIENT_TIMEOUT);
                }
                Next::Answer(answer) => answers.push((*id, answer)),
            }
            has_moved = true;
        }
        for (id, answer) in answers {
            if answer.is_ok() {
                self.0.remove(&id);
            } else {
                self.remove(id, parts.releases);
            }
            cx.actions.push_back(Action::Answer(id, answer));
        }
        has_moved
    }
}

/// Returns why etcd cannot be reached, but only once that has lasted for about as long as a lease.
/// Until then a request waits, since the next member may well answer.
pub fn why_cut_off(quorum: &Quorum, cx: &Context) -> Option<String> {
    if quorum.trusted_until(cx) > cx.clock.now() {
        return None;
    }
    cx.etcd.problem.latest().map(str::to_owned)
}

/// Returns why even a replica that has all that etcd has may not show the truth.
pub fn why_view_is_unreliable(
    quorum: &Quorum,
    lost_hosts: &LostHosts,
    cx: &Context,
) -> Option<Refusal> {
    if let Some(cause) = quorum.revisions.past_limit() {
        return Some(Refusal::RevisionLimit(cause));
    }
    // No host can publish a death, or mark another as lost, so dead sessions would seem alive.
    if cx.etcd.is_full {
        return Some(Refusal::NoEtcd(Failure::Full.to_string()));
    }
    Some(Refusal::NoEtcd(lost_hosts.problem()?.to_owned()))
}

impl Open {
    fn next(&mut self, parts: &mut Parts, cx: &mut Context) -> Next {
        let replica = &parts.mirror.replica;
        match &mut self.stage {
            Stage::New => self.start(parts, cx),
            Stage::CatchingUp(check_number) => {
                if parts.quorum.confirmed(*check_number).is_some() {
                    return self.after_catching_up(parts, cx);
                }
                match why_cut_off(parts.quorum, cx) {
                    Some(_) if matches!(self.request, Request::CheckHealth) => DONE,
                    Some(cause) => refuse(Refusal::NoEtcd(self.with_other_causes(cause, cx))),
                    None => Next::Wait,
                }
            }
            Stage::AskingMember if parts.member_status.is_refreshing() => Next::Wait,
            Stage::AskingMember => DONE,
            Stage::Claiming(outcome) => match outcome.take() {
                Some(Outcome::Stored { claim, is_new }) => {
                    Next::Enter(Stage::Stored { claim, is_new })
                }
                Some(Outcome::Refused(refusal)) => refuse(refusal),
                None => why_no_claim(parts, cx).map_or(Next::Wait, refuse),
            },
            Stage::Stored { claim, is_new } => grant(claim, *is_new, parts, cx),
            Stage::Releasing(claim) if replica.has_claim(claim) => Next::Wait,
            Stage::Releasing(_) => DONE,
            Stage::Forgetting(host) => {
                if replica.leases.contains(host) {
                    return refuse(Refusal::HostIsReachable(host.clone()));
                }
                if replica.hosts.contains_key(host) { Next::Wait } else { DONE }
            }
        }
    }

    /// A claim needs the monitor as well as etcd, so its refusal names both if both have failed.
    fn with_other_causes(&self, cause: String, cx: &Context) -> String {
        match (&self.request, cx.monitor.failure()) {
            (Request::Claim { .. }, Some(failure)) => format!("{cause}; and {failure}"),
            _ => cause,
        }
    }

    fn start(&self, parts: &mut Parts, cx: &Context) -> Next {
        // A claim that seems free goes straight to the publisher, since its transaction is the test.
        // Any reason to refuse one is first checked with etcd.
        if let Request::Claim { uid, id, .. } = &self.request
            && holder_elsewhere(*uid, id, parts, cx).is_none()
            && why_no_claim(parts, cx).is_none()
        {
            return self.after_catching_up(parts, cx);
        }
        Next::Enter(Stage::CatchingUp(parts.quorum.ask()))
    }

    fn after_catching_up(&self, parts: &mut Parts, cx: &Context) -> Next {
        if !matches!(self.request, Request::CheckHealth)
            && let Some(refusal) = why_view_is_unreliable(parts.quorum, parts.lost_hosts, cx)
        {
            return refuse(refusal);
        }
        let replica = &parts.mirror.replica;
        match &self.request {
            Request::CatchUp => DONE,
            Request::CheckHealth => {
                parts.member_status.refresh();
                Next::Enter(Stage::AskingMember)
            }
            Request::Claim { uid, id, body } => {
                if let Some(holder) = holder_elsewhere(*uid, id, parts, cx) {
                    return refuse(Refusal::Held(holder.into()));
                }
                if let Some(refusal) = why_no_claim(parts, cx) {
                    return refuse(refusal);
                }
                let (responder, outcome) = Pending::new();
                let request =
                    ClaimRequest { uid: *uid, id: id.clone(), body: body.clone(), responder };
                parts.publisher.request_claim(request);
                Next::Enter(Stage::Claiming(outcome))
            }
            Request::Release { uid, id, generation } => {
                let Some(claim) = replica.holder(*uid, id) else {
                    return refuse(Refusal::UnknownClaim);
                };
                if claim.session.generation != *generation {
                    return refuse(Refusal::Held(claim.clone().into()));
                }
                if claim.host != cx.config.host {
                    return refuse(Refusal::OtherHost(claim.host.clone()));
                }
                // The monitor ends the backing claim, and the publisher copies that ending to etcd.
                parts.releases.add_for(claim);
                Next::Enter(Stage::Releasing(claim.clone().into()))
            }
            Request::Forget { host } => {
                if !replica.hosts.contains_key(host) {
                    return refuse(Refusal::UnknownHost(host.clone()));
                }
                parts.lost_hosts.forget_soon(host);
                Next::Enter(Stage::Forgetting(host.clone()))
            }
        }
    }

    fn answer_on_timeout(&self, parts: &Parts, cx: &Context) -> Answer {
        if matches!(self.request, Request::CheckHealth) {
            return Ok(None);
        }
        let etcd_problem = cx.etcd.problem.latest();
        match &self.stage {
            // The monitor has stored the release, so it will reach etcd in the end.
            Stage::Releasing(claim) if !parts.releases.is_pending_for(claim) => return Ok(None),
            Stage::Claiming(_) | Stage::Releasing(_) if etcd_problem.is_none() => {
                let obstacle = cx.obstacle.latest().unwrap_or("the monitor has not answered");
                return Err(Refusal::NotJoined(obstacle.to_owned()));
            }
            _ => {}
        }
        Err(Refusal::NoEtcd(why_not_current(parts.mirror, cx)))
    }
}

/// Returns why a check has not been confirmed in time.
pub fn why_not_current(mirror: &Mirror, cx: &Context) -> String {
    match cx.etcd.problem.latest() {
        Some(problem) => problem.to_owned(),
        None if mirror.is_following() => "etcd has not answered".to_owned(),
        None => "the fleet's keys are still being read from etcd".to_owned(),
    }
}

fn holder_elsewhere(uid: u32, id: &ArcStr, parts: &Parts, cx: &Context) -> Option<Claim> {
    parts.mirror.replica.holder(uid, id).filter(|claim| claim.host != cx.config.host).cloned()
}

/// Returns why no claim can be granted for now, if waiting a few seconds is unlikely to change that.
fn why_no_claim(parts: &Parts, cx: &Context) -> Option<Refusal> {
    if let Some(cause) = why_cut_off(parts.quorum, cx) {
        return Some(Refusal::NoEtcd(cause));
    }
    let refusal = why_view_is_unreliable(parts.quorum, parts.lost_hosts, cx);
    refusal.or_else(|| Some(Refusal::EtcdWentBack(parts.quorum.revisions.went_back()?.to_owned())))
}

/// Grants a claim that is in etcd, once the replica has it and it is guaranteed.
fn grant(claim: &Claim, is_new: bool, parts: &Parts, cx: &Context) -> Next {
    let replica = &parts.mirror.replica;
    if !parts.mirror.has_reached(claim.session.generation as i64) {
        return Next::Wait;
    }
    if !replica.has_claim(claim)
        || replica.is_lost_early(claim)
        || parts.releases.was_released(claim)
    {
        return refuse(Refusal::NoEtcd("the claim was lost as it was granted".to_owned()));
    }
    let Some(held_for) = parts.guarantee.time_left(cx) else { return Next::Wait };
    Next::Answer(Ok(Some(Grant { claim: claim.clone(), is_new, held_for }.into())))
}
