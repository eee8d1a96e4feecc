//! How much attention a session needs when no event has come for it. The engine's periodic check asks.
//!
//! Most sessions need none, because the kernel reports their owner's exit or their socket's close, and
//! inotify reports a change to their files. The rest must be polled.

use super::{Session, record::Record};
use crate::{Doubt, Endpoint, Evidence, KeepReason, Kind, Liveness, Moment, Process, SessionFile};

/// Whether the session could change with no event to say so. `sees_exit` and `sees_close` say whether
/// the kernel will report its owner's exit, and the close of its socket.
pub fn needs_polling(session: &Session, sees_exit: bool, sees_close: bool) -> bool {
    // The answer that it is waiting for will prompt a check.
    if session.is_waiting() {
        return false;
    }
    let Some(evidence) = session.evidence else { return false };

    // If the record could not be read, or its last writer is not known, the next run of the program
    // may have taken it over. That run would have no session until we try again.
    if matches!(evidence.distrust, Some(Doubt::CheckFailed(_)))
        || session.record.as_ref().is_some_and(Record::is_last_writer_unsettled)
    {
        return true;
    }
    if session.ended().is_some() {
        return is_cleanup_held_up(session, evidence);
    }
    // No event says that a doubt has lifted, or that a process has closed a claim's inherited socket.
    if !session.is_live() || session.has_passed_to_inheritor() {
        return true;
    }
    // If the owner was already exiting when we began to watch it, the report may never come.
    if evidence.owner.is_some_and(Liveness::is_in_mid_exit) {
        return true;
    }
    if evidence.endpoint == Endpoint::None {
        !sees_exit
    } else if session.kind == Kind::Claim {
        // A claim ends with its owner, even if another process keeps its endpoint open.
        !(sees_exit && sees_close)
    } else {
        !sees_close
    }
}

/// Whether a session that has ended is waiting for something that can pass with no event.
fn is_cleanup_held_up(session: &Session, evidence: Evidence) -> bool {
    // A lock directory waits for the end of its owner's exit.
    let awaits_exit =
        session.policy.lock_directory && evidence.owner.is_some_and(Liveness::is_in_mid_exit);
    session.is_handing_over()
        || awaits_exit
        || matches!(evidence.endpoint, Endpoint::Bound | Endpoint::Doomed | Endpoint::Unknown(_))
        || is_kept_for_now(session, SessionFile::Record)
        || is_kept_for_now(session, SessionFile::Socket)
}

fn is_kept_for_now(session: &Session, file: SessionFile) -> bool {
    match session.kept(file) {
        Some(
            KeepReason::Unverifiable
            | KeepReason::RemoveFailed(_)
            | KeepReason::OwnerRuns
            | KeepReason::SharedDirectory,
        ) => true,
        // A record that was seen locked stays for good. One that was only open goes once it is closed.
        Some(KeepReason::LockFile) => !session.is_lock_file(),
        _ => false,
    }
}

/// Whether it is enough to see that the owner runs and that the socket is bound. That is so for a
/// living session that has nothing else to find out.
pub fn allows_quick_check(session: &Session, now: Moment) -> bool {
    let must_find_holder =
        session.socket.as_ref().is_some_and(|socket| socket.is_holder_search_due(now));
    session.is_live()
        && !session.waits.is_polling()
        && !must_find_holder
        && !session.has_passed_to_inheritor()
}

/// A record that is kept after its session has ended may stay for long, so its watches are dropped.
/// The exception is a pidfile that goes when its process exits. This returns that process.
pub fn process_awaited_by_kept_record(session: &Session) -> Option<Process> {
    let has_exited =
        session.evidence.is_some_and(|evidence| evidence.owner.is_none_or(Liveness::has_ended));
    if session.policy.is_pidfile && !has_exited { session.owner() } else { None }
}
