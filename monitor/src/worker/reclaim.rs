//! Taking an ended session's files to the reaper: the record, its companions, then the socket.

use std::time::Instant;

use rustix::time::ClockId;

use super::{
    Worker,
    gather::Sight,
    look::{Backoff, Flow},
    session::Session,
};
use crate::{
    events::{Actor, Kind, Withdrawal},
    reaper::{FileKind, Held, Keep, Origin, Outcome, Permit},
    registry::Role,
    sys::clock,
    verdict::{Endpoint, Reason},
};

#[derive(Clone, Copy)]
pub enum Ending {
    Dead(Reason),
    Withdrawn(Withdrawal),
}

impl Worker {
    /// `ending` is set if the session ended in this very look.
    pub(super) fn reclaim(
        &mut self,
        session: &mut Session,
        sight: Sight,
        ending: Option<Ending>,
        by: Option<&Actor>,
    ) -> Flow {
        let dead_for = session.trouble().dead_since.get_or_insert_with(Instant::now).elapsed();
        let origin = if by.is_some() { Origin::Operator } else { Origin::Autonomous };
        let permit = self.policy().permit(session.uid, &session.claim.id, dead_for, origin);
        // A verdict from an earlier look is acted on only if this one can rule out a successor.
        let in_doubt = sight.evidence.distrust.is_some()
            || matches!(sight.evidence.endpoint, Endpoint::Unknown(Reason::CheckFailed(_)));
        let record_permit = match &permit {
            Ok(_) if in_doubt && by.is_none() => Err(Keep::Unverifiable),
            other => other.as_ref().map_err(|keep| *keep),
        };
        let retract = |session: &Session| {
            let (permit, file) = record_permit.ok().zip(sight.record.as_ref())?;
            Some((permit.retract(&session.path, file, FileKind::Record), clock(ClockId::Monotonic)))
        };

        // A session that the state directory knows is retracted first, for speed: after a crash,
        // the next start would find its hidden record and log the ending. Any other is logged first.
        let retraction = if session.row.is_some() { retract(session) } else { None };
        if let Some(ending) = ending {
            self.announce_ending(session, ending, by);
        }
        match (retraction.or_else(|| retract(session)), record_permit) {
            (Some((outcome, at)), _) => self.record_retracted(session, outcome, at, by),
            (None, Err(keep)) if session.has_record() => self.keep_record(session, keep),
            _ => {}
        }
        let hold = session.trouble().hold.take();
        if let Some((hold, permit)) = hold.as_ref().zip(permit.as_ref().ok()) {
            self.retract_companions(session, hold, permit, by);
        }
        let rebound =
            self.reclaim_socket(session, &sight, permit.as_ref().map_err(|keep| *keep), by);
        // With no pid in it, the record is as true of the successor as it was of the dead.
        if let Some(hold) = hold.filter(|_| rebound && !sight.evidence.named) {
            self.undo_hold(&hold);
        }

        let socket_done = session.has(|trouble| trouble.socket_done);
        if !session.has_record() && socket_done {
            return Flow::Done;
        }
        if socket_done || sight.evidence.endpoint != Endpoint::Bound {
            self.rewatch(session);
            session.trouble().wake = None;
        }
        if matches!(permit, Err(Keep::Grace)) {
            self.look_after(session, self.registry.grace.0 - dead_for);
        } else if in_doubt {
            self.look_again(session, Backoff::DOUBT);
        }
        Flow::Keep
    }

    fn record_retracted(
        &mut self,
        session: &mut Session,
        outcome: Outcome<Held>,
        at: std::time::Duration,
        by: Option<&Actor>,
    ) {
        let about = session.about(&self.registry.name);
        match outcome {
            Outcome::Done(held) => {
                self.log_removed(&about, &session.path, FileKind::Record, by);
                if let Some((_, woken)) = session.trouble().wake {
                    self.shared.journal.lock().observe_delay(&about, at.saturating_sub(woken));
                }
                session.trouble().hold = Some(held.hidden.clone());
                self.hold(held, about);
            }
            Outcome::Failed(error) => {
                self.keep_record(session, Keep::RemoveFailed(error));
                return self.look_again(session, Backoff::DOUBT);
            }
            // The next look tells a successor's record from a last rewrite by the dead.
            Outcome::Successor => return self.urgent.push_back(session.key),
            Outcome::Detached(hidden) => self.detach(&about, hidden, FileKind::Record),
            Outcome::Vanished => {}
        }
        self.sessions.release_path(session);
    }

    /// Returns whether a successor has just bound the endpoint.
    fn reclaim_socket(
        &mut self,
        session: &mut Session,
        sight: &Sight,
        permit: Result<&Permit, Keep>,
        by: Option<&Actor>,
    ) -> bool {
        let Some(path) = session.claim.endpoint.clone().filter(|_| session.kind != Kind::Detached)
        else {
            session.trouble().socket_done = true;
            return false;
        };
        if session.has(|trouble| trouble.socket_done) {
            return false;
        }
        let Some((dir, file)) = &sight.socket else {
            match sight.evidence.endpoint {
                Endpoint::Unknown(Reason::CheckFailed(_)) => {
                    self.keep_socket(session, Keep::Unverifiable)
                }
                _ => session.trouble().socket_done = true,
            }
            return false;
        };
        let is_shared = session
            .place
            .as_ref()
            .is_some_and(|(place, _)| self.sessions.is_named(*place, file.stat.st_uid));
        let permit = match permit {
            Ok(_)
                if file.bound
                    && session.has(|trouble| trouble.exit.is_some() || trouble.closed)
                    && by.is_none() =>
            {
                self.await_unbind(session);
                return false;
            }
            Ok(_) if file.bound => Err(Keep::Bound),
            Ok(_) if sight.evidence.distrust.is_some() => Err(Keep::Unverifiable),
            // The record stays for now, and must not be left to look like a missing endpoint's.
            Ok(_) if session.has_record() && sight.record.is_none() => Err(Keep::Unreadable),
            Ok(_) if is_shared => Err(Keep::Successor),
            other => other,
        };
        let permit = match permit {
            Ok(permit) => permit,
            Err(keep) => {
                self.keep_socket(session, keep);
                session.trouble().socket_done = keep == Keep::Successor;
                return false;
            }
        };
        let about = session.about(&self.registry.name);
        let outcome = permit.unlink_socket(dir, &path, file);
        session.trouble().socket_done = !matches!(outcome, Outcome::Failed(_));
        match &outcome {
            Outcome::Done(()) => {
                self.log_removed(&about, &path, FileKind::Socket, by);
                let parent = path.parent().filter(|_| self.registry.remove_empty_dir);
                if let Some(parent) = parent.filter(|parent| permit.remove_empty(dir, parent)) {
                    self.log_removed(&about, &parent.into(), FileKind::Directory, by);
                }
            }
            Outcome::Successor => {
                self.keep_socket(session, Keep::Successor);
                self.jobs.push_back(super::Job::File(path, Role::Socket));
            }
            Outcome::Detached(hidden) => self.detach(&about, hidden.clone(), FileKind::Socket),
            Outcome::Failed(error) => {
                self.keep_socket(session, Keep::RemoveFailed(*error));
                self.look_again(session, Backoff::DOUBT);
            }
            Outcome::Vanished => {}
        }
        matches!(outcome, Outcome::Successor | Outcome::Detached(_))
    }

    /// The kernel releases a dying process's sockets only after its memory.
    fn await_unbind(&mut self, session: &mut Session) {
        match session.has(|trouble| trouble.closed) {
            true => self.look_again(session, Backoff::UNBIND),
            false if session.watches.sees_close() => self.look_again(session, Backoff::DOUBT),
            false => self.look_again(session, Backoff::TEARDOWN),
        }
    }

    fn keep_record(&mut self, session: &mut Session, why: Keep) {
        if session.trouble().kept_record.replace(why) != Some(why) {
            self.log_kept(
                &session.about(&self.registry.name),
                &session.path,
                FileKind::Record,
                why,
                None,
            );
        }
    }

    pub(super) fn keep_socket(&mut self, session: &mut Session, why: Keep) {
        if session.trouble().kept_socket.replace(why) != Some(why)
            && let Some(path) = &session.claim.endpoint
        {
            self.log_kept(&session.about(&self.registry.name), path, FileKind::Socket, why, None);
        }
    }
}
