//! Whether a session's file is still its own, and whether a session that has lost its file had died.
//!
//! When a program restarts, its next run, the *successor*, uses the same paths. We may see that before
//! we learn of the old run's death, or after. Either way the old session must give the file up, or its
//! death would remove a living program's file. `check.rs` asks this first on every check, and nothing
//! here changes the session.
//!
//! A session is *named* if its record says which process owns it. Otherwise its owner is whoever has
//! its socket open.

use super::{Session, record::Record};
use crate::{
    ConnectProbe, Content, FileVersion, Liveness, NamedHost, Observation, Reading, SessionInfo,
    Withdrawal,
};

/// Returns how the session has lost its record, or its socket if it is only a socket. Returns `None`
/// if the file is still its own, or could not be checked.
pub fn how_file_was_lost(session: &Session, seen: &Observation) -> Option<Withdrawal> {
    if session.kind.is_socket() {
        how_socket_was_lost(session, seen.probe?)
    } else {
        how_record_was_lost(session, session.record.as_ref()?, seen)
    }
}

fn how_socket_was_lost(session: &Session, probe: ConnectProbe) -> Option<Withdrawal> {
    match probe {
        ConnectProbe::Missing => Some(Withdrawal::RecordRemoved),
        ConnectProbe::Foreign => Some(Withdrawal::Replaced),
        ConnectProbe::Socket { id, .. } if session.socket().is_some_and(|known| known != id) => {
            Some(Withdrawal::Replaced)
        }
        // The session ended before any check had seen its file, so this one may be a successor's.
        ConnectProbe::Socket { .. } if session.has_ended() && session.socket().is_none() => {
            Some(Withdrawal::Replaced)
        }
        ConnectProbe::Socket { .. } | ConnectProbe::Failed(_) => None,
    }
}

fn how_record_was_lost(
    session: &Session,
    record: &Record,
    seen: &Observation,
) -> Option<Withdrawal> {
    let is_replaced = match seen.record.as_ref()? {
        Reading::Missing => return Some(Withdrawal::RecordRemoved),
        Reading::File { content: Content::NoSession, .. } => {
            return Some(Withdrawal::StoppedMatching);
        }
        Reading::Foreign => true,
        Reading::File { content: Content::Parsed(new), version, .. } => {
            describes_another_session(session, record, new, *version, seen.probe)
        }
        Reading::File { .. } | Reading::Failed(_) => false,
    };
    if is_replaced || record.is_successors() || is_taken_over(session, seen) {
        Some(Withdrawal::Replaced)
    } else {
        None
    }
}

/// Whether what the record says now (`new`, parsed from `version`) cannot be about this session.
fn describes_another_session(
    session: &Session,
    record: &Record,
    new: &SessionInfo,
    version: FileVersion,
    probe: Option<ConnectProbe>,
) -> bool {
    let old = &session.info;
    // An unchanged file can be read differently after an upgrade or a reload, as when the parser has
    // learnt a new form of endpoint. A field that only appears in that way is no sign of a successor.
    let is_same_file = version == record.owners_version();

    let has_gained_pid =
        is_same_file && old.pid.is_none() && new.pid == session.owner().map(|owner| owner.pid);
    if new.id != old.id || (new.pid != old.pid && !has_gained_pid) {
        return true;
    }

    // A program may also add its endpoint once it has bound that, and take it out once it has unlinked it.
    let is_same_run =
        new.start_time.is_some() && new.start_time == old.start_time && !session.has_ended();
    let has_gained_endpoint = old.endpoint.is_none() && (is_same_file || is_same_run);
    let has_dropped_endpoint =
        new.endpoint.is_none() && is_same_run && probe == Some(ConnectProbe::Missing);
    if new.endpoint != old.endpoint && !has_gained_endpoint && !has_dropped_endpoint {
        return true;
    }
    let has_changed_host = (new.host == NamedHost::Other) != (old.host == NamedHost::Other);
    if has_changed_host && !is_same_file {
        return true;
    }
    if old.pid_namespace.is_some_and(|old| new.pid_namespace.is_some_and(|new| new != old)) {
        return true;
    }
    match (old.start_time, new.start_time) {
        (Some(old), Some(new)) => old != new,
        (None, Some(new)) => {
            !is_same_file && session.owner().is_none_or(|owner| owner.start != new)
        }
        (_, None) => false,
    }
}

/// Whether the record now stands for another run of the program, although it says the same as before.
fn is_taken_over(session: &Session, seen: &Observation) -> bool {
    let has_new_bound_socket =
        seen.socket().is_some_and(|(id, bound)| bound && session.socket() != Some(id));
    if !session.has_ended() {
        // A record with no pid is true of whoever binds the path. An owner that is on its way out did
        // not bind the new socket, so a successor did.
        return !session.names_owner() && has_new_bound_socket && seen.owner_is_ending();
    }

    let is_rewritten = session.is_rewritten(seen);
    if !session.names_owner() {
        return has_new_bound_socket || (is_rewritten && !has_original_socket(session, seen));
    }

    // The owner closed its socket, which ended the session, but it lives on and has now bound another
    // or written its record again. That begins a new session.
    if has_new_bound_socket && !seen.owner_has_ended() {
        return true;
    }
    if is_rewritten && seen.owner == Some(Liveness::Runs) {
        return true;
    }
    // The owner has died, and someone has rewritten the record. Normally a search of /proc tells who.
    // It is needless if the writer has also bound a new socket, and useless if the writer may be on
    // another host.
    let is_bound_by_writer = seen.is_bound() && !has_original_socket(session, seen);
    is_rewritten && (is_bound_by_writer || seen.elsewhere.is_some())
}

/// Whether the file at the endpoint is still the one that the session had while it lived.
fn has_original_socket(session: &Session, seen: &Observation) -> bool {
    let Some(socket) = &session.socket else { return false };
    !socket.is_replacement() && seen.socket().is_some_and(|(id, _)| id == socket.id())
}

/// Whether there is proof that the session died before it lost its file. If there is none, it is only
/// reported as withdrawn.
pub fn died_before_loss(session: &Session, seen: &Observation, loss: Withdrawal) -> bool {
    // A record that stops matching was rewritten to say that the session is over, which is no crash.
    if seen.distrust().is_some() || loss == Withdrawal::StoppedMatching {
        return false;
    }
    let may_still_be_bound = match seen.probe {
        Some(ConnectProbe::Socket { id, bound }) => bound && session.socket() == Some(id),
        Some(ConnectProbe::Failed(_)) => true,
        _ => false,
    };
    // A session that is not named lives on in any child that still has its socket.
    if seen.owner_has_ended() && (session.names_owner() || !may_still_be_bound) {
        return true;
    }
    // A program that closes its socket and removes its own record is shutting down in good order. The
    // close counts as a death only if the record was left behind for a successor to replace.
    let was_closed = session.socket.as_ref().is_some_and(|socket| {
        let is_unbound = seen.socket() == Some((socket.id(), false));
        socket.was_bound_by_owner() && (socket.was_close_reported() || is_unbound)
    });
    loss == Withdrawal::Replaced && was_closed && !may_still_be_bound
}
