//! What a session stores in the state directory, and how the next run of the monitor rebuilds it.
//!
//! Only what cannot be found out again is stored. For example, a dead owner's lock on its record no
//! longer shows anywhere, and its pid may belong to a stranger by then.

use alloc::boxed::Box;

use super::{
    Phase, Session, ended::Ended, inherited::InheritedClaim, owner::Owner, record::Record,
    socket::Socket,
};
use crate::{
    CarryOver, Death, Ending, Kind, Moment, PidView, StoredFacts, StoredSession, StoredState,
    Withdrawal, stored::StoredOwner,
};

pub fn facts_to_store(session: &Session) -> StoredFacts {
    let record = session.record.as_ref();
    StoredFacts {
        socket: session.socket(),
        own_socket: session.socket.as_ref().is_some_and(Socket::was_bound_by_owner),
        version: record.map_or(0, Record::owners_version),
        contested: record.and_then(Record::contested_version),
        stuck: matches!(session.phase, Phase::Doubt { is_stuck: true, .. }),
        lock_file: record.and_then(|record| record.lock().locked_inode()),
        inheritance: session.inherited.as_ref().map(|claim| claim.inheritance()),
    }
}

/// `view` has the boot and the namespaces in which the monitor runs now.
pub fn from_stored(uid: u32, stored: StoredSession, view: PidView, now: Moment) -> Session {
    let owner = stored.owner_seen_from(view);
    let state = stored.trusted_state();
    let StoredSession { kind, path, info, facts, age, .. } = stored;

    let mut session = Session::new(uid, path, kind, info, CarryOver::default(), now);
    session.phase = restored_phase(kind, state, facts.stuck, now);
    if let Some(ended) = session.ended_mut() {
        ended.backdate(now - age);
    }
    session.owner = restored_owner(kind, state, owner);
    session.socket = facts.socket.map(|id| Socket::known_from_before(id, facts.own_socket, now));

    // A claim's inherited socket does not survive a reboot, and its inode number may be in use again.
    if let Some(inheritance) = facts.inheritance
        && owner != StoredOwner::OfEarlierBoot
    {
        session.inherited = Some(Box::new(InheritedClaim::new(inheritance)));
    }

    let had_lost_record = session.has_ended() && facts.version == 0;
    session.record = None;
    if kind.has_record() && !had_lost_record {
        let mut record = Record::restore(&facts, now);
        // A withdrawn session was never proven dead, so it may remove no record. If there is one at
        // its path, a new session will judge it.
        if state == StoredState::Withdrawn {
            record.mark_as_successors();
        }
        session.record = Some(record);
    }
    session
}

fn restored_phase(kind: Kind, state: StoredState, is_stuck: bool, now: Moment) -> Phase {
    // The real ending was logged by the earlier run. Only whether it was a death matters now.
    let ending = match state {
        StoredState::Alive => return Phase::Live,
        StoredState::Indeterminate(age) => return Phase::Doubt { since: now - age, is_stuck },
        StoredState::Dead => Ending::Dead(Death::FoundDead),
        StoredState::Withdrawn => Ending::Withdrawn(Withdrawal::Reaped),
    };
    Phase::Ended(Box::new(Ended::new(kind, ending, now, 0)))
}

fn restored_owner(kind: Kind, state: StoredState, owner: StoredOwner) -> Owner {
    match owner {
        StoredOwner::OfThisBoot(process) => Owner::known(process),
        StoredOwner::OfEarlierBoot => Owner::FromEarlierBoot,
        // The session was proven dead, so a process that has its pid by now is a stranger.
        StoredOwner::None | StoredOwner::OfOtherNamespace if state == StoredState::Dead => {
            Owner::Nobody
        }
        // A claim has no file from which its owner could be found again.
        StoredOwner::OfOtherNamespace if kind == Kind::Claim => Owner::OutOfSight,
        StoredOwner::None | StoredOwner::OfOtherNamespace => Owner::Unsought,
    }
}
