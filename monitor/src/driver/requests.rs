//! Turns the API's requests into the engine's, and the engine's replies into responses. The parts of a
//! request that the engine has no use for wait here in the meantime.
//!
//! The *engine* makes the decisions for one user's sessions. A *claim* is a name that one process
//! holds until it exits, and a *reap* is an operator's order to remove a session's files.

use std::collections::BTreeMap;

use presenced_api::Actor;
use presenced_core::{self as core, Claimant, Input, Reply, RequestId};

use super::{Driver, claimant, details::Profile, explain::Sessions, tools::Tools};
use crate::{
    pool::{ClaimRequest, Refusal, Request, Responder, Response, Success},
    sys::file_path,
};

struct Pending {
    request: Request,
    responder: Responder,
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
                endpoint: claim.endpoint.clone(),
                has_heartbeat: claim.heartbeat.is_some(),
            }),
            Request::Release { id, generation } => {
                let holder =
                    self.reporter.find_generation(self.engine.sessions_with_id(id), *generation);
                core::Request::Release { id: id.clone(), holder }
            }
        };
        let id = self.requests.add(request, responder);
        self.feed(Input::Request(id, for_engine), tools);
    }

    /// A request for a claim can wait long, and must not take up room once its caller has left.
    pub(super) fn cancel_abandoned_requests(&mut self, tools: &mut Tools) {
        for id in self.requests.remove_abandoned() {
            self.feed(Input::Cancel(id), tools);
        }
    }
}

impl Requests {
    fn add(&mut self, request: Request, responder: Responder) -> RequestId {
        self.last_id += 1;
        self.pending.insert(self.last_id, Pending { request, responder });
        self.last_id
    }

    fn remove_abandoned(&mut self) -> Vec<RequestId> {
        let abandoned =
            self.pending.extract_if(.., |_, pending| pending.responder.has_caller_left());
        abandoned.map(|(id, _)| id).collect()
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

    /// Returns `None` if the request is over, because it is refused here or its caller has left.
    /// `holder` is the profile of the session that holds the claim now.
    pub fn find_claimant(
        &mut self,
        id: RequestId,
        uid: u32,
        holder: Option<&Profile>,
        tools: &Tools,
    ) -> Option<Claimant> {
        if self.pending.get(&id)?.responder.has_caller_left() {
            self.pending.remove(&id);
            return None;
        }
        let request = self.claim(id)?;
        let found = claimant::find_process(request, uid).and_then(|process| {
            Ok(Claimant {
                process,
                inherited_socket: claimant::find_inherited_socket(request, process)?,
                changes_details: holder.is_some_and(|holder| holder.is_changed_by(request)),
                can_store: !tools.threads.pool.is_abandoned()
                    && tools.services.event_store.lock().can_store(),
            })
        });
        match found {
            Ok(claimant) => Some(claimant),
            Err(refusal) => {
                self.pending.remove(&id)?.responder.respond(Err(refusal));
                None
            }
        }
    }

    pub fn reply(&mut self, id: RequestId, reply: Reply, sessions: &Sessions, tools: &Tools) {
        if let Some(Pending { request, responder }) = self.pending.remove(&id) {
            responder.respond(response(&request, reply, sessions, tools));
        }
    }
}

fn response(request: &Request, reply: Reply, sessions: &Sessions, tools: &Tools) -> Response {
    // A session has no view until it is announced, which fails only if its owner exits at once.
    let view = |key| sessions.view(key).map(Box::new).ok_or(Refusal::NoSuchProcess);
    match (reply, request) {
        // An explanation says what the latest check found, which is true even if another is due.
        (Reply::Done | Reply::Behind, Request::Explain(file, _)) => {
            Ok(Success::Explained(sessions.explain(file, tools)))
        }
        (Reply::Done, _) => Ok(Success::Done),
        (Reply::Granted { key, is_new }, _) => Ok(Success::Claimed { view: view(key)?, is_new }),
        (Reply::Held(key), _) => Err(Refusal::Held(view(key)?)),
        (Reply::Behind, _) => Err(Refusal::Behind),
        (Reply::Stopping, _) => Err(Refusal::Stopping),
        (Reply::NotFound, _) => Err(Refusal::NotFound),
        (Reply::NotReaped(why), _) => Err(Refusal::NotReaped(why)),
        (Reply::ClaimantGone, _) => Err(Refusal::NoSuchProcess),
        (Reply::TooManyClaims, _) => {
            Err(Refusal::TooMany(tools.config.settings.limits.sessions_per_user))
        }
        (Reply::NotStored, _) => Err(Refusal::NotStored),
    }
}
