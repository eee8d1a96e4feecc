//! Decides the requests for claims. A claim is a name or a path that a process holds until it exits.
//!
//! A granted claim is a session like any other. This file takes a request to its answer: a renewal, a
//! grant, a refusal, or a wait for its turn. The work is shared out like this:
//!
//! - `queue.rs` knows who holds and who waits, and has the rules of order.
//! - `waiters/` keeps a waiter's place, and wakes it.
//! - `grants.rs` makes the session, and sees that it is stored before the claimant is told.
//! - `paths.rs` says which paths are above and below a path, and `types.rs` has what the driver sees.

mod grants;
mod paths;
mod queue;
mod types;
mod waiters;

use alloc::{collections::BTreeMap, vec::Vec};

use self::{
    grants::Grants,
    queue::ClaimHolder,
    waiters::{WaitMode, Waiters},
};
pub use self::{
    paths::{PATH_PREFIX, ids_above, prefix_below},
    types::{ClaimRequest, ClaimWait, ClaimWaiter, Claimant, Exclusion, Place, WhichHolder},
    waiters::{KEPT_AFTER_RESTART, KEPT_BETWEEN_REQUESTS},
};
use super::{
    requests::{Context, Next},
    scheduler::Scheduler,
    table::SessionTable,
};
use crate::{Action, Hint, Liveness, Process, Reply, RequestId, Session, SessionKey};

pub(super) struct Claims {
    waiters: Waiters,
    grants: Grants,
    /// A refusal names a holder only after a fresh check of it. For each request that is about to be refused
    /// because of another path, this is the holder that has been checked.
    checked: BTreeMap<RequestId, SessionKey>,
    /// The waiters whose turn has come, until their requests have been answered.
    granted_waiters: BTreeMap<RequestId, ClaimWaiter>,
}

impl Claims {
    pub fn new(uid: u32) -> Self {
        Self {
            waiters: Waiters::default(),
            grants: Grants::new(uid),
            checked: BTreeMap::new(),
            granted_waiters: BTreeMap::new(),
        }
    }

    pub fn advance(&mut self, id: RequestId, request: &ClaimRequest, cx: Context) -> Next {
        if let Some(next) = self.grants.advance(id, cx.table, cx.scheduler) {
            return next;
        }
        let holders = self.holders_with_ticket(request).collect();
        cx.scheduler.emit(Action::FindClaimant { request: id, holders });
        Next::Wait
    }

    /// Decides a request, now that the driver has found the process that it is for. A request that waits
    /// comes here again each time it is woken.
    pub fn decide(
        &mut self,
        id: RequestId,
        request: &ClaimRequest,
        claimant: Claimant,
        mut cx: Context,
    ) -> Next {
        let waiter = self.waiters.of_request(id);
        // The claimant has exited during the wait, and another process has been given its pid.
        if waiter.is_some_and(|waiter| waiter.process != claimant.process) {
            return Next::Reply(Reply::ClaimantGone);
        }
        let place = waiter.map(|waiter| waiter.place);
        let own_claim = self.claim_to_renew(request, claimant.process, cx.table);

        // A renewal need not repeat the number of slots.
        if (own_claim.is_none() || request.exclusion.slots.is_some())
            && let Some(slots) = self.waiters.queue.slot_count(&request.id)
            && slots != request.exclusion.slot_count()
        {
            return Next::Reply(Reply::SlotsDiffer(slots));
        }
        if let Some(key) = own_claim {
            self.waiters.note_held(id, request, claimant.process, cx.scheduler);
            self.waiters.wake_ready(cx.scheduler);
            return self.grants.renew(id, key, request, claimant, cx.scheduler);
        }

        let is_new = place.is_none();
        let place = match place {
            Some(place) => place,
            None => self.waiters.join(id, request, claimant, cx.scheduler),
        };
        let next = if self.waiters.queue.is_turn_of(place) {
            self.grant(id, place, request, claimant, &mut cx)
        } else if let Some(next) = self.try_to_refuse(id, place, request, cx.scheduler) {
            next
        } else {
            self.waiters.sleep(place, is_new, cx.scheduler);
            Next::Wait
        };
        self.waiters.wake_ready(cx.scheduler);
        next
    }

    fn holders_with_ticket(&self, request: &ClaimRequest) -> impl Iterator<Item = SessionKey> {
        let queue = &self.waiters.queue;
        queue.living_holders(&request.id).filter(|key| {
            queue.holder(*key).is_some_and(|it| it.exclusion.ticket == request.exclusion.ticket)
        })
    }

    fn claim_to_renew(
        &self,
        request: &ClaimRequest,
        process: Process,
        table: &SessionTable,
    ) -> Option<SessionKey> {
        self.holders_with_ticket(request).find(|key| {
            let Some(holder) = self.waiters.queue.holder(*key) else { return false };
            let Some(session) = table.get(*key) else { return false };
            // A process that inherited the claim may renew its heartbeat. Any other request of its
            // would start a second job beside the first one's workers.
            let may_renew = request.has_heartbeat || !session.has_passed_to_inheritor();
            // A claim that was taken by the name `path:/a` excludes no other path, so it cannot stand
            // for a claim on that path.
            let excludes_enough = holder.exclusion.is_path || !request.exclusion.is_path;
            session.owner() == Some(process) && may_renew && excludes_enough
        })
    }

    fn grant(
        &mut self,
        id: RequestId,
        place: Place,
        request: &ClaimRequest,
        claimant: Claimant,
        cx: &mut Context,
    ) -> Next {
        if cx.table.shown_count() >= cx.config.session_limit {
            return Next::Reply(Reply::TooManyClaims);
        }
        if let Some(waiter) = self.waiters.stored_waiter(place) {
            self.granted_waiters.insert(id, waiter);
        }
        if !claimant.can_store {
            self.keep_place(id, cx.scheduler);
            return Next::Reply(Reply::NotStored);
        }
        let holder = ClaimHolder {
            id: request.id.clone(),
            exclusion: request.exclusion,
            slot: self.waiters.queue.first_free_slot(&request.id),
            process: Some(claimant.process),
            has_ended: false,
        };
        let key = self.grants.begin(id, request, claimant, holder.slot, cx);
        self.waiters.note_held(id, request, claimant.process, cx.scheduler);
        self.waiters.queue.add_holder(key, holder);
        Next::Wait
    }

    /// Returns how to refuse a request whose turn has not come, or `None` if it is to wait.
    fn try_to_refuse(
        &mut self,
        id: RequestId,
        place: Place,
        request: &ClaimRequest,
        scheduler: &mut Scheduler,
    ) -> Option<Next> {
        let mode = self.waiters.wait_mode(place)?;
        if mode == WaitMode::Waits {
            if !request.may_wait {
                return Some(Next::Reply(Reply::TooManyWaiters));
            }
            return None;
        }
        let queue = &self.waiters.queue;
        let Some(key) = queue.holder_in_the_way(place) else {
            if mode == WaitMode::NoWait {
                return None;
            }
            let reply = queue.exiting_holder(place).map_or(Reply::KeptForWaiter, Reply::Held);
            return Some(Next::Reply(reply));
        };
        // The holders of the request's own id have been checked already.
        let has_other_id = queue.holder(key).is_some_and(|holder| holder.id != request.id);
        if has_other_id && self.checked.get(&id) != Some(&key) {
            self.checked.insert(id, key);
            return Some(Next::Check(key));
        }
        self.waiters.note_refused(place, scheduler);
        Some(Next::Reply(Reply::Held(key)))
    }

    pub fn take_stored(
        &mut self,
        id: RequestId,
        is_stored: bool,
        scheduler: &mut Scheduler,
    ) -> Next {
        let next = self.grants.take_stored(id, is_stored, scheduler);
        if matches!(next, Next::Reply(Reply::NotStored)) {
            self.keep_place(id, scheduler);
        }
        next
    }

    /// A disk that fails must not cost a waiter its turn.
    fn keep_place(&mut self, id: RequestId, scheduler: &mut Scheduler) {
        if let Some(waiter) = self.granted_waiters.remove(&id) {
            self.waiters.keep_for_retry(waiter, id, scheduler);
        }
    }

    /// Gives a place to a client that has just been refused, and now waits for the holder's ending. The
    /// request then stays open until its caller leaves, and keeps the place for that long.
    pub fn stand_by(
        &mut self,
        id: RequestId,
        claim_id: &str,
        callers: &[Process],
        scheduler: &mut Scheduler,
    ) -> Next {
        if !self.waiters.stand_by(id, claim_id, callers, scheduler) {
            return Next::Reply(Reply::NotFound);
        }
        self.waiters.wake_ready(scheduler);
        Next::Wait
    }

    pub fn release(&self, claim_id: &str, holder: WhichHolder, cx: Context) -> Next {
        let holders: Vec<_> = self.waiters.queue.living_holders(claim_id).collect();
        let Some(&newest) = holders.last() else { return Next::Reply(Reply::NotFound) };
        if holder == WhichHolder::OnlyHolder && holders.len() > 1 {
            return Next::Reply(Reply::SeveralHolders);
        }
        let owner_of = |key| cx.table.get(key).and_then(Session::owner);
        let ticket_of = |key| self.waiters.queue.holder(key).and_then(|it| it.exclusion.ticket);
        let chosen = holders.into_iter().rfind(|&key| match holder {
            WhichHolder::Session(expected) => key == expected,
            WhichHolder::Process(process) => owner_of(key) == Some(process),
            WhichHolder::Ticket(process, ticket) => {
                owner_of(key) == Some(process) && ticket_of(key) == Some(ticket)
            }
            WhichHolder::OnlyHolder => true,
            WhichHolder::Nobody => false,
        });
        let Some(key) = chosen else { return Next::Reply(Reply::Held(newest)) };
        grants::withdraw(key, cx.scheduler);
        Next::Reply(Reply::Done)
    }

    /// Forgets a request that has had its reply, or whose caller has left.
    pub fn forget(&mut self, id: RequestId, scheduler: &mut Scheduler) {
        self.checked.remove(&id);
        self.granted_waiters.remove(&id);
        self.grants.forget(id);
        self.waiters.end_request(id, scheduler);
        self.waiters.wake_ready(scheduler);
    }

    /// A waiter has given up. If its turn came just then, it must not hold a claim that it knows nothing of.
    pub fn cancel_grant(&mut self, id: RequestId, scheduler: &mut Scheduler) {
        self.grants.cancel_grant(id, scheduler);
    }

    /// Whether this session is a claim that its claimant has not been told of yet.
    pub fn is_unanswered(&self, key: SessionKey) -> bool {
        self.grants.is_unanswered(key)
    }

    /// Takes up a claim that an earlier run of the monitor has stored.
    pub fn restore_holder(
        &mut self,
        key: SessionKey,
        session: &Session,
        exclusion: Exclusion,
        slot: u16,
    ) {
        let process = if session.has_passed_to_inheritor() { None } else { session.owner() };
        let id = session.info().id.clone();
        let holder = ClaimHolder { id, exclusion, slot, process, has_ended: session.has_ended() };
        self.waiters.queue.add_holder(key, holder);
    }

    /// Lets the next waiter go on if this claim's session has ended and is now out of the way.
    pub fn note_session(&mut self, key: SessionKey, session: &Session, scheduler: &mut Scheduler) {
        if !session.has_ended() {
            return;
        }
        self.grants.note_ended(key);
        if session.is_handing_over() {
            self.waiters.queue.note_ended(key);
        } else {
            self.waiters.queue.remove_holder(key);
        }
        self.waiters.wake_ready(scheduler);
    }

    pub fn restore_waiter(&mut self, waiter: ClaimWaiter, scheduler: &mut Scheduler) {
        self.waiters.restore(waiter, scheduler);
    }

    pub fn start_restore_timers(&self, scheduler: &mut Scheduler) {
        self.waiters.start_restore_timers(scheduler);
    }

    pub fn reach_deadline(&mut self, place: Place, scheduler: &mut Scheduler) {
        self.waiters.reach_deadline(place, scheduler);
        self.waiters.wake_ready(scheduler);
    }

    pub fn check_waiter(&self, place: Place, scheduler: &mut Scheduler) {
        self.waiters.check(place, scheduler);
    }

    pub fn take_waiter_hint(&mut self, place: Place, hint: &Hint, scheduler: &mut Scheduler) {
        if let Hint::Exit { process, .. } = hint
            && self.waiters.process_of(place) == Some(*process)
        {
            let sees_exit = true;
            self.take_waiter_check(place, Liveness::Exiting, sees_exit, scheduler);
        } else {
            self.check_waiter(place, scheduler);
        }
    }

    pub fn take_waiter_check(
        &mut self,
        place: Place,
        liveness: Liveness,
        sees_exit: bool,
        scheduler: &mut Scheduler,
    ) {
        self.waiters.take_check(place, liveness, sees_exit, scheduler);
        self.waiters.wake_ready(scheduler);
    }

    /// The waiters are forgotten with no word to the driver, so that their places stay stored.
    pub fn stop(&mut self) {
        self.waiters = Waiters::default();
    }
}
