//! The requests that are in progress.
//!
//! A request waits for its turn in the queue, so that it comes after whatever its caller did to its
//! files. It then has its sessions checked again, waits until their state is up to date, and only
//! then is decided. `reaps.rs` and `claims/` decide the requests that change something.

use alloc::{collections::BTreeMap, vec, vec::Vec};

use super::{
    catch_up::{Progress, Rounds, Scope, Wait},
    claims::Claims,
    queue::Job,
    reaps::Reaps,
    scheduler::Scheduler,
    step::{Step, WhenToCheck},
    table::SessionTable,
};
use crate::{
    Answer, ClaimWait, Claimant, Config, ReapRefusal, Reply, Request, RequestId, SessionKey,
    session::SessionInput,
};

/// What the requests, and `Programs`, need of the engine's other parts.
pub(super) struct Context<'a> {
    pub config: &'a Config,
    pub table: &'a mut SessionTable,
    pub scheduler: &'a mut Scheduler,
}

/// How a request goes on.
pub(super) enum Next {
    Reply(Reply),
    /// It waits until the sessions with its id are up to date.
    CatchUp,
    /// It has this session checked again, and waits for that.
    Check(SessionKey),
    /// It has scheduled its own next stage, or waits for an answer or for another session.
    Wait,
}

enum Stage {
    Queued,
    CatchingUp(Wait),
    Deciding,
}

struct Pending {
    request: Request,
    stage: Stage,
}

pub(super) struct Requests {
    pending: BTreeMap<RequestId, Pending>,
    /// A round is one wait for the queries and jobs that are outstanding now. See `catch_up.rs`.
    rounds: Rounds,
    reaps: Reaps,
    pub claims: Claims,
}

impl Requests {
    pub fn new(uid: u32) -> Self {
        Self {
            pending: BTreeMap::new(),
            rounds: Rounds::default(),
            reaps: Reaps::default(),
            claims: Claims::new(uid),
        }
    }

    pub fn ids(&self) -> Vec<RequestId> {
        self.pending.keys().copied().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn add(&mut self, id: RequestId, request: Request, scheduler: &mut Scheduler) {
        self.pending.insert(id, Pending { request, stage: Stage::Queued });
        scheduler.queue_job(Job::Request(id));
    }

    pub fn remove(&mut self, id: RequestId, scheduler: &mut Scheduler) {
        self.pending.remove(&id);
        self.reaps.forget(id);
        self.claims.forget(id, scheduler);
    }

    /// Ends a request whose caller has left.
    pub fn cancel(&mut self, id: RequestId, scheduler: &mut Scheduler) {
        if let Some(Pending { request: Request::Claim(claim), .. }) = self.pending.get(&id)
            && matches!(claim.wait, ClaimWait::Yes(_))
        {
            self.claims.cancel_grant(id, scheduler);
        }
        self.remove(id, scheduler);
    }

    /// Takes a request one stage further, and returns its reply if that was the last.
    pub fn advance(&mut self, id: RequestId, cx: Context) -> Option<Reply> {
        let pending = self.pending.get_mut(&id)?;
        let mut progress = Progress::CaughtUp;
        match &mut pending.stage {
            Stage::Queued
                if matches!(pending.request, Request::FinishQueue | Request::StandBy { .. }) => {}
            Stage::Queued => {
                let scope = check_again(&pending.request, cx.table, cx.scheduler);
                pending.stage = Stage::CatchingUp(Wait::new(scope));
                cx.scheduler.do_later(Step::Request(id));
                return None;
            }
            Stage::CatchingUp(wait) => progress = wait.end_round(cx.table, cx.scheduler),
            Stage::Deciding => {}
        }
        if progress == Progress::NeedsAnotherRound {
            self.rounds.begin(id, cx.scheduler);
            return None;
        }
        pending.stage = Stage::Deciding;
        let Context { config, table, scheduler } = cx;
        // A session that is not up to date refuses a reap, and counts as holding its claim.
        let next = match &pending.request {
            Request::Reap(name) => self.reaps.advance(id, name, table, scheduler),
            Request::Claim(claim) => {
                self.claims.advance(id, claim, Context { config, table, scheduler })
            }
            Request::StandBy { id: name, callers } => {
                self.claims.stand_by(id, name, callers, scheduler)
            }
            Request::Release { id, holder } => {
                self.claims.release(id, *holder, Context { config, table, scheduler })
            }
            _ if progress == Progress::Behind => Next::Reply(Reply::Behind),
            _ => Next::Reply(Reply::Done),
        };
        self.proceed(id, next, table, scheduler)
    }

    fn proceed(
        &mut self,
        id: RequestId,
        next: Next,
        table: &SessionTable,
        scheduler: &mut Scheduler,
    ) -> Option<Reply> {
        let scope = match next {
            Next::Reply(reply) => {
                self.remove(id, scheduler);
                return Some(reply);
            }
            Next::Wait => return None,
            Next::CatchUp => scope_of(&self.pending.get(&id)?.request, table),
            Next::Check(key) => {
                recheck(key, scheduler);
                Scope::File(vec![key], None)
            }
        };
        self.pending.get_mut(&id)?.stage = Stage::CatchingUp(Wait::new(scope));
        scheduler.do_later(Step::Request(id));
        None
    }

    /// Handles the answer to a query that a request asked itself.
    pub fn take_answer(&mut self, id: RequestId, answer: &Answer, cx: Context) -> Option<Reply> {
        let next = match answer {
            Answer::LocksOnRecord(report) => {
                self.reaps.take_locks(id, *report, cx.table, cx.scheduler)
            }
            Answer::Stored(is_stored) => self.claims.take_stored(id, *is_stored, cx.scheduler),
            _ => Next::Wait,
        };
        self.proceed(id, next, cx.table, cx.scheduler)
    }

    pub fn take_claimant(
        &mut self,
        id: RequestId,
        claimant: Claimant,
        cx: Context,
    ) -> Option<Reply> {
        let Request::Claim(claim) = &self.pending.get(&id)?.request else { return None };
        let Context { config, table, scheduler } = cx;
        let next = self.claims.decide(id, claim, claimant, Context { config, table, scheduler });
        self.proceed(id, next, table, scheduler)
    }

    /// Lets the requests go on whose round has ended with the latest answer.
    pub fn note_answer(&mut self, scheduler: &mut Scheduler) {
        self.rounds.queue_finished(scheduler);
    }

    /// Returns whether the present check of this session carries an operator's order to reap it, and
    /// if so notes that the order was delivered.
    pub fn deliver_reap_order(&mut self, key: SessionKey) -> bool {
        self.reaps.deliver_order(key)
    }

    pub fn refuse_reap(&mut self, refusal: ReapRefusal) {
        self.reaps.refuse(refusal);
    }
}

fn scope_of(request: &Request, table: &SessionTable) -> Scope {
    match request {
        Request::FinishQueue | Request::FinishAll => Scope::All(table.last_key()),
        Request::CheckId(id)
        | Request::Reap(id)
        | Request::StandBy { id, .. }
        | Request::Release { id, .. } => Scope::Id(id.clone()),
        Request::Claim(claim) => Scope::Id(claim.id.clone()),
        Request::CheckFile { sessions, file } => {
            Scope::File(sessions.clone(), file.as_ref().map(|(path, _)| path.clone()))
        }
    }
}

/// Schedules a fresh check of each session that the request is about, and returns which those are.
/// A request about all sessions checks none again, and only waits for the work that is queued.
fn check_again(request: &Request, table: &SessionTable, scheduler: &mut Scheduler) -> Scope {
    let scope = scope_of(request, table);
    for key in scope.sessions(table) {
        recheck(key, scheduler);
    }
    if let Request::CheckFile { file: Some((path, role)), .. } = request {
        scheduler.do_in_order(Step::Identify(path.clone(), *role));
    }
    scope
}

fn recheck(key: SessionKey, scheduler: &mut Scheduler) {
    scheduler.do_in_order(Step::Tell(key, SessionInput::Recheck, WhenToCheck::InThisJob));
}
