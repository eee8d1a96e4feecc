//! Whether a session's record or socket file may be removed now. `cleanup.rs` asks, and nothing here
//! changes the session.
//!
//! `proof.rs` demands the evidence that every removal needs. This file adds what depends on the
//! registry's configuration, and on what the session has seen during its life.

use super::{Session, ended::Ended, evidence::Findings};
use crate::{
    KeepReason, Liveness, Moment, Observation, Origin, Proof,
    proof::{AllowedOpeners, RecordEvidence, allowed_openers},
};

/// Returns a proof for the record, or the reason why the record must stay.
pub fn record(
    session: &Session,
    found: Findings,
    origin: Origin,
    now: Moment,
) -> Result<Proof, KeepReason> {
    let Findings { seen, evidence, locks } = found;
    check_policy(session, origin, now)?;
    if origin == Origin::Autonomous && session.is_lock_file() {
        return Err(KeepReason::LockFile);
    }
    // A daemon that has closed its socket is no longer present. But scripts still read its pidfile to
    // signal it, or to avoid starting a second one.
    if session.policy.is_pidfile && session.names_owner() && owner_may_run(seen, origin) {
        return Err(KeepReason::OwnerRuns);
    }
    // The death that we know of is that of whoever wrote an earlier version.
    if origin == Origin::Autonomous && session.is_rewritten(seen) {
        return Err(KeepReason::Unverifiable);
    }
    let allowed = allowed_openers(locks, allowed_if_unlocked(session, origin))?;
    let usage = seen.version().and_then(|version| session.waits.usage_of(version, now));
    let known = RecordEvidence { seen, evidence, allowed, usage };
    Proof::for_record(session.uid, &session.path, known, origin)
}

/// Returns a proof for the socket file, or the reason why that file must stay.
pub fn socket(
    session: &Session,
    found: Findings,
    origin: Origin,
    now: Moment,
) -> Result<Proof, KeepReason> {
    check_policy(session, origin, now)?;
    let path = session.info.endpoint.clone().unwrap_or_default();
    Proof::for_socket(session.uid, &path, found.seen, found.evidence, origin)
}

fn check_policy(session: &Session, origin: Origin, now: Moment) -> Result<(), KeepReason> {
    session.policy.allows(origin, now.since(ended_at(session, now)))
}

/// An operator can reap a session that has not ended. It then counts as ending now.
fn ended_at(session: &Session, now: Moment) -> Moment {
    session.ended().map_or(now, Ended::since)
}

/// Returns when the registry's `grace`, for which a dead session's files are kept, is over.
pub fn end_of_grace(session: &Session, now: Moment) -> Moment {
    ended_at(session, now) + session.policy.grace
}

fn owner_may_run(seen: &Observation, origin: Origin) -> bool {
    match seen.owner {
        // If the process cannot be checked, we take an operator's word that it is gone.
        Some(Liveness::Unknown(_)) => origin == Origin::Autonomous,
        Some(owner) => !owner.has_ended(),
        None => false,
    }
}

/// Returns who may have the record open during its removal, given that it is not locked right now.
///
/// If we never saw the record while its owner lived, it may be a lock file whose lock was released at
/// the death. A process that has it open for writing may then be just about to lock it.
fn allowed_if_unlocked(session: &Session, origin: Origin) -> AllowedOpeners {
    let was_seen_unlocked =
        session.record.as_ref().is_some_and(|record| record.lock().was_seen_only_unlocked());
    let was_seen_alive = session.ended().is_some_and(|ended| !ended.was_found_dead());
    if origin == Origin::Operator || (was_seen_unlocked && was_seen_alive) {
        AllowedOpeners::Anyone
    } else {
        AllowedOpeners::Readers
    }
}

/// A program that closes its socket is often about to unlink its files, and complains if they are
/// gone. This returns until when they are left to it, or `None` if there is no need to wait.
pub fn left_to_owner_until(session: &Session, seen: &Observation, now: Moment) -> Option<Moment> {
    let may_run = match seen.owner {
        Some(owner) => !owner.has_ended(),
        // No process was ever found with the socket, which does not show that the program is gone.
        None => session.was_seen_living,
    };
    let until = ended_at(session, now) + session.policy.close_grace;
    if may_run && now < until { Some(until) } else { None }
}

/// If the file at the endpoint is not the one that the session had bound, an unknown program has made
/// it, and may also want to unlink it. This returns until when the file is left to that program.
pub fn left_to_stranger_until(session: &Session, now: Moment) -> Option<Moment> {
    let socket = session.socket.as_ref()?;
    let until = socket.first_seen_at() + session.policy.close_grace;
    if socket.is_replacement() && now < until { Some(until) } else { None }
}
