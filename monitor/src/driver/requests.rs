//! Turns the API's requests into the engine's, and the engine's replies into responses. The parts of a
//! request that the engine has no use for wait here in the meantime.
//!
//! The *engine* makes the decisions for one user's sessions. A *claim* is a name or a path that a
//! process holds until it exits, and a *reap* is an operator's order to remove a session's files.

use std::collections::BTreeMap;

use presenced_api::{Actor, Time, Waiter, request::ReleaseQuery, text::shared};
use presenced_core::{self as core, Claimant, Input, Reply, RequestId, WhichHolder};

use super::{Driver, claimant, details::Profile, explain::Sessions, tools::Tools};
use crate::{
    evidence::process::Stat,
    pool::{
        ClaimRequest, Claimed, Postponed, Refusal, Request, Responder, Response, Success,
        ticket_digest,
    },
    sys::file_path,
};

struct Pending {
    request: Request,
    responder: Responder,
    /// The process for which a claim is asked, once it has been found.
    claimant: Option<Stat>,
    /// Why that process was not found, or may not have the claim. The caller is told only when the engine
    /// replies, because a listing shows it as a waiter until then.
    refusal: Option<Refusal>,
}

#[derive(Default)]
pub struct Requests {
    last_id: RequestId,
    pending: BTreeMap<RequestId, Pending>,
}

impl Driver {
    pub(super) fn take_request(
        &mut self,
        request: Request,
        responder: Responder,
        tools: &mut Tools,
    ) {
        if responder.has_caller_left() {
            return;
        }
        let for_engine = match &request {
            // The worker has passed on all news of files before it takes up any request.
            Request::DeliverFiles => {
                responder.respond(Ok(Success::Done));
                return;
            }
            Request::FinishQueue => core::Request::FinishQueue,
            Request::FinishAll => core::Request::FinishAll,
            Request::CheckId(id) => core::Request::CheckId(id.clone()),
            Request::Explain(file, role) => {
                let sessions = Sessions::of(&self.engine, &self.reporter, &self.watches, self.uid);
                core::Request::CheckFile {
                    sessions: sessions
                        .concerned(file, tools)
                        .into_iter()
                        .map(|(key, _)| key)
                        .collect(),
                    file: role.map(|role| (file_path(&file.path), role)),
                }
            }
            Request::Reap(id, _) => core::Request::Reap(id.clone()),
            Request::Claim(claim) => core::Request::Claim(core::ClaimRequest {
                id: claim.id.clone(),
                exclusion: claim.exclusion,
                wait: claim.wait,
                may_wait: claim.may_wait,
                endpoint: claim.endpoint.clone(),
                has_heartbeat: claim.heartbeat.is_some(),
            }),
            Request::StandBy { id, caller } => core::Request::StandBy {
                id: id.clone(),
                callers: claimant::with_ancestors(*caller),
            },
            Request::Release { id, which, caller } => match self.which_holder(id, which, *caller) {
                Ok(holder) => core::Request::Release { id: id.clone(), holder },
                Err(refusal) => {
                    responder.respond(Err(refusal));
                    return;
                }
            },
        };
        let id = self.requests.add(request, responder);
        self.feed(Input::Request(id, for_engine), tools);
    }

    fn which_holder(
        &self,
        id: &str,
        which: &ReleaseQuery,
        caller: Option<u32>,
    ) -> Result<WhichHolder, Refusal> {
        let holder = if let Some(generation) = which.generation {
            let sessions = self.engine.sessions_with_id(id);
            self.reporter.find_generation(sessions, generation).map(WhichHolder::Session)
        } else if let (Some(pid), Some(caller)) = (which.pid, caller) {
            claimant::find_by_pid(pid, caller)?.map(WhichHolder::Process)
        } else if let (Some(ticket), Some(caller)) = (&which.ticket, caller) {
            Some(WhichHolder::Ticket(claimant::find_caller(caller)?, ticket_digest(ticket)))
        } else if which.any {
            Some(WhichHolder::OnlyHolder)
        } else {
            None
        };
        Ok(holder.unwrap_or(WhichHolder::Nobody))
    }

    pub(super) fn cancel_if_abandoned(&mut self, id: RequestId, tools: &mut Tools) {
        if self.requests.pending.get(&id).is_some_and(|it| it.responder.has_caller_left()) {
            self.requests.pending.remove(&id);
            self.feed(Input::Cancel(id), tools);
        }
    }

    /// A request can wait long for a handover, and must not take up room once its caller has left.
    pub(super) fn cancel_abandoned_requests(&mut self, tools: &mut Tools) {
        let ids: Vec<_> = self.requests.pending.keys().copied().collect();
        for id in ids {
            self.cancel_if_abandoned(id, tools);
        }
    }
}

impl Requests {
    fn add(&mut self, request: Request, responder: Responder) -> RequestId {
        self.last_id += 1;
        let pending = Pending { request, responder, claimant: None, refusal: None };
        self.pending.insert(self.last_id, pending);
        self.last_id
    }

    /// Tells the caller that the response will take long, and through what it will come.
    pub fn postpone(&mut self, id: RequestId, uid: u32, tools: &Tools) {
        let Some(pending) = self.pending.get_mut(&id) else { return };
        let (postponed, responder) = Postponed::new(tools.inbox.clone(), uid, id);
        let first = std::mem::replace(&mut pending.responder, responder);
        first.respond(Ok(Success::Postponed(postponed)));
    }

    pub fn claimant(&self, id: RequestId) -> Option<&Stat> {
        self.pending.get(&id)?.claimant.as_ref()
    }

    /// Returns what a listing would show of this request's claimant, if it began to wait now.
    pub fn as_waiter(&self, id: RequestId) -> Option<Waiter> {
        let request = self.claim(id)?;
        let claimant = self.claimant(id)?;
        Some(Waiter {
            pid: claimant.process.pid,
            comm: Some(request.comm.clone().unwrap_or_else(|| shared(&claimant.comm))),
            meta: request.meta.clone(),
            since: Time::now(),
        })
    }

    pub fn claim(&self, id: RequestId) -> Option<&ClaimRequest> {
        match &self.pending.get(&id)?.request {
            Request::Claim(claim) => Some(claim),
            _ => None,
        }
    }

    pub fn operator(&self, id: RequestId) -> Option<&Actor> {
        match &self.pending.get(&id)?.request {
            Request::Reap(_, operator) => Some(operator),
            _ => None,
        }
    }

    /// Returns `None` if the request must be refused, or if its caller has left.
    /// `holders` are the profiles of the claims that it may be meant to renew.
    pub fn find_claimant(
        &mut self,
        id: RequestId,
        uid: u32,
        mut holders: impl Iterator<Item = Profile>,
        tools: &Tools,
    ) -> Option<Claimant> {
        if self.pending.get(&id)?.responder.has_caller_left() {
            self.pending.remove(&id);
            return None;
        }
        let request = self.claim(id)?;
        let found = claimant::find_process(request, uid).and_then(|stat| {
            let process = stat.process;
            let own = holders.find(|it| it.owner.as_ref().is_some_and(|it| it.process == process));
            let claimant = Claimant {
                process,
                sender: claimant::find_sender(request, process),
                inherited_socket: claimant::find_inherited_socket(request, process)?,
                changes_details: own.is_some_and(|own| own.is_changed_by(request)),
                can_store: !tools.threads.pool.is_abandoned()
                    && tools.services.event_store.lock().can_store(),
            };
            Ok((claimant, stat))
        });
        match found {
            Ok((claimant, stat)) => {
                self.pending.get_mut(&id)?.claimant = Some(stat);
                Some(claimant)
            }
            Err(refusal) => {
                self.pending.get_mut(&id)?.refusal = Some(refusal);
                None
            }
        }
    }

    pub fn reply(&mut self, id: RequestId, reply: Reply, sessions: &Sessions, tools: &Tools) {
        let Some(pending) = self.pending.remove(&id) else { return };
        let response = match pending.refusal {
            Some(refusal) => Err(refusal),
            None => response(&pending.request, reply, sessions, tools),
        };
        pending.responder.respond(response);
    }
}

fn response(request: &Request, reply: Reply, sessions: &Sessions, tools: &Tools) -> Response {
    // A session has no view until it is announced, which fails only if its owner exits at once.
    let view = |key| sessions.view(key).ok_or(Refusal::NoSuchProcess);
    match (reply, request) {
        // An explanation says what the latest check found, which is true even if another is due.
        (Reply::Done | Reply::Behind, Request::Explain(file, _)) => {
            Ok(Success::Explained(sessions.explain(file, tools)))
        }
        (Reply::Done, _) => Ok(Success::Done),
        (Reply::Granted { key, is_new }, _) => {
            let view = view(key)?;
            let last_holder = tools.services.event_store.lock().table.last_holder(&view).cloned();
            Ok(Success::Claimed(Box::new(Claimed { view, is_new, last_holder })))
        }
        (Reply::Held(key), _) => Err(Refusal::Held(Box::new(view(key)?))),
        (Reply::KeptForWaiter, _) => Err(Refusal::KeptForWaiter),
        (Reply::SlotsDiffer(slots), _) => Err(Refusal::SlotsDiffer(slots)),
        (Reply::SeveralHolders, _) => Err(Refusal::SeveralHolders),
        (Reply::Behind, _) => Err(Refusal::Behind),
        (Reply::Stopping, _) => Err(Refusal::Stopping),
        (Reply::NotFound, _) => Err(Refusal::NotFound),
        (Reply::NotReaped(why), _) => Err(Refusal::NotReaped(why)),
        (Reply::NoClaimant | Reply::ClaimantGone, _) => Err(Refusal::NoSuchProcess),
        (Reply::TooManyClaims, _) => {
            Err(Refusal::TooMany(tools.config.settings.limits.sessions_per_user))
        }
        (Reply::TooManyWaiters, _) => Err(Refusal::TooManyWaiters),
        (Reply::NotStored, _) => Err(Refusal::NotStored),
    }
}
