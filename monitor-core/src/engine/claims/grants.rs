//! Takes a request from the moment when the claim is its claimant's, to the reply that says so.
//!
//! The reply waits until the claim is in the state directory. Otherwise a restart of the monitor could
//! grant it again.

use alloc::collections::BTreeMap;
use core::time::Duration;

use super::types::{ClaimRequest, Claimant};
use crate::{
    Action, Added, Query, Reply, RequestId, Session, SessionInfo, SessionKey, Withdrawal,
    engine::{
        queries::Waiter,
        requests::{Context, Next},
        scheduler::Scheduler,
        step::{Step, WhenToCheck},
        table::SessionTable,
        timer::Timer,
    },
    session::SessionInput,
};

/// `presenced claim` becomes its command right after the reply, so the process's name is read again
/// this much later.
const EXEC_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct Grant {
    key: SessionKey,
    is_new: bool,
    /// The request waits for the session to be written to the state directory.
    is_storing: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Disk {
    MayLackIt,
    HasIt,
}

pub struct Grants {
    uid: u32,
    by_request: BTreeMap<RequestId, Grant>,
    /// The claims that no reply has told of yet, and whether each is known to be on the disk. One can
    /// outlast its request, and a later request of the same claimant must then see it stored.
    unanswered: BTreeMap<SessionKey, Disk>,
}

impl Grants {
    pub fn new(uid: u32) -> Self {
        Self { uid, by_request: BTreeMap::new(), unanswered: BTreeMap::new() }
    }

    /// Makes the session of a new claim.
    pub fn begin(
        &mut self,
        id: RequestId,
        request: &ClaimRequest,
        claimant: Claimant,
        slot: u16,
        cx: &mut Context,
    ) -> SessionKey {
        let info = SessionInfo {
            id: request.id.clone(),
            pid: Some(claimant.process.pid),
            endpoint: request.endpoint.clone(),
            ..SessionInfo::default()
        };
        let policy = cx.table.share_policy(cx.config.rules.policy(&info, b""));
        let key =
            cx.table.add(Session::claim(self.uid, info, claimant.process, cx.scheduler.now()));
        self.by_request.insert(id, Grant { key, is_new: true, is_storing: false });
        self.unanswered.insert(key, Disk::MayLackIt);
        cx.scheduler.emit(Action::Add(key, Added::Claim { request: id, slot }));
        cx.scheduler.emit(Action::Adopt(key, Some(claimant.process)));
        if let Some(socket) = claimant.inherited_socket {
            tell(key, SessionInput::Inherit(socket), cx.scheduler);
        }
        tell(key, SessionInput::Configure(policy), cx.scheduler);
        cx.scheduler.check_again(key);
        cx.scheduler.do_later(Step::Request(id));
        key
    }

    pub fn renew(
        &mut self,
        id: RequestId,
        key: SessionKey,
        request: &ClaimRequest,
        claimant: Claimant,
        scheduler: &mut Scheduler,
    ) -> Next {
        let changes_claim = claimant.changes_details
            || claimant.inherited_socket.is_some()
            || request.endpoint.is_some();
        if changes_claim && !claimant.can_store {
            return Next::Reply(Reply::NotStored);
        }
        scheduler.emit(Action::Renew(key, id));
        if let Some(socket) = claimant.inherited_socket {
            tell(key, SessionInput::Inherit(socket), scheduler);
        }
        if let Some(endpoint) = request.endpoint.clone() {
            tell(key, SessionInput::Redirect(endpoint), scheduler);
        }
        scheduler.check_again(key);
        self.by_request.insert(id, Grant { key, is_new: false, is_storing: false });
        Next::CatchUp
    }

    /// Takes a grant one stage further. Returns `None` if this request has not been granted.
    pub fn advance(
        &mut self,
        id: RequestId,
        table: &SessionTable,
        scheduler: &mut Scheduler,
    ) -> Option<Next> {
        let grant = self.by_request.get_mut(&id)?;
        let key = grant.key;
        if grant.is_storing {
            return Some(Next::Wait);
        }
        let Some(session) = table.get(key).filter(|session| !session.has_ended()) else {
            return Some(Next::Reply(Reply::ClaimantGone));
        };
        if session.is_resolving() {
            // The claimant seems to be exiting, so the claim was not announced. A later check must not
            // announce it, since another may hold it by then.
            withdraw(key, scheduler);
            return Some(Next::Reply(Reply::ClaimantGone));
        }
        if self.unanswered.get(&key) == Some(&Disk::MayLackIt) {
            grant.is_storing = true;
            scheduler.ask(Waiter::Request(id), Query::Stored);
            return Some(Next::Wait);
        }
        self.unanswered.remove(&key);
        if !scheduler.deadlines().is_set(&Timer::Session(key)) {
            scheduler.set_timer_after(Timer::Session(key), EXEC_DELAY);
        }
        Some(Next::Reply(Reply::Granted { key, is_new: grant.is_new }))
    }

    pub fn take_stored(
        &mut self,
        id: RequestId,
        is_stored: bool,
        scheduler: &mut Scheduler,
    ) -> Next {
        let Some(grant) = self.by_request.get_mut(&id) else { return Next::Wait };
        // A failure does not matter if another request of the same holder has seen the claim stored.
        if let Some(disk) = self.unanswered.get_mut(&grant.key) {
            if is_stored {
                *disk = Disk::HasIt;
            }
            if *disk == Disk::MayLackIt {
                withdraw(grant.key, scheduler);
                return Next::Reply(Reply::NotStored);
            }
        }
        grant.is_storing = false;
        // The search for the process that has the claim's endpoint open may still be running. A close right
        // after the reply must be noticed, so the reply waits for that.
        Next::CatchUp
    }

    /// Withdraws the claim that this request was about to be told of, unless another request of the same
    /// claimant is about to be told of it too.
    pub fn cancel_grant(&mut self, id: RequestId, scheduler: &mut Scheduler) {
        let Some(Grant { key, .. }) = self.by_request.remove(&id) else { return };
        if self.is_unanswered(key) && !self.by_request.values().any(|other| other.key == key) {
            withdraw(key, scheduler);
        }
    }

    pub fn is_unanswered(&self, key: SessionKey) -> bool {
        self.unanswered.contains_key(&key)
    }

    pub fn note_ended(&mut self, key: SessionKey) {
        self.unanswered.remove(&key);
    }

    pub fn forget(&mut self, id: RequestId) {
        self.by_request.remove(&id);
    }
}

fn tell(key: SessionKey, input: SessionInput, scheduler: &mut Scheduler) {
    scheduler.do_in_order(Step::Tell(key, input, WhenToCheck::InThisJob));
}

pub fn withdraw(key: SessionKey, scheduler: &mut Scheduler) {
    tell(key, SessionInput::Withdraw(Withdrawal::Released), scheduler);
}
