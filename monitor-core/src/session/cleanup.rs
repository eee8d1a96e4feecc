//! Removes the files of a session that has ended: its record, the record's companions, then its socket.
//!
//! Each check of such a session goes as far as it can. `may_remove.rs` gives the proof for a file, the
//! reaper acts on it, and the result comes back to `after_removal`. A record is *retracted*: the reaper
//! renames it to a hidden name, from which it can be put back if a *successor*, the next run of the
//! program, turns out to need it.

use alloc::{boxed::Box, vec};

use super::{
    Attempt, Phase, Session, SessionAction,
    ended::{Ended, Retraction, SocketFate},
    evidence::Findings,
    may_remove, polling,
    record::Record,
    socket::Socket,
    step::Step,
};
use crate::{
    CarryOver, ConnectProbe, Ending, Endpoint, KeepReason, Kind, Liveness, Observation, Origin,
    ReapRefusal, Removal, Role, SessionFile, Usage, Verdict, Withdrawal, time::Backoff,
};

impl Session {
    pub(super) fn clean_up(&mut self, found: Findings, step: &mut Step) {
        if self.waits.is_waiting_for_storage() {
            step.refuse_reap(ReapRefusal::Kept(KeepReason::Unverifiable));
            return;
        }
        if self.record.is_some() {
            let may_go_on = self.clean_up_record(found, step);
            if !may_go_on {
                return;
            }
        }
        self.follow_up_retraction(step);
        if let Phase::Ended(ended) = &mut self.phase {
            let owner = self.owner.process();
            ended.handover_mut().follow_exit(owner, found.seen.owner, &mut self.waits, step);
        }
        if self.ended().is_some_and(Ended::is_socket_pending) {
            self.clean_up_socket(found, step);
        }
        self.finish_if_done(step);
    }

    /// Returns whether this check may go on to the socket.
    fn clean_up_record(&mut self, found: Findings, step: &mut Step) -> bool {
        let seen = found.seen;
        // On some filesystems a successor's socket file cannot be told from the old one. The only sign
        // of the successor is then that the dead session seems alive again.
        if found.evidence.verdict() == Verdict::Alive {
            self.give_up_file(seen, Withdrawal::Replaced, step);
            return false;
        }
        if self.record.as_ref().is_some_and(|record| record.last_writer(seen).is_some()) {
            self.waits.poll(Backoff::DOUBT, step);
        }
        let Err(why) = self.try_to_remove_record(found, step) else {
            // The socket normally waits for the record, but not for one that may never go.
            return !step.is_reap() && self.ended().is_some_and(Ended::is_record_blocked);
        };
        if step.is_reap() {
            step.refuse_reap(ReapRefusal::Kept(why));
            return false;
        }
        match why {
            // The program is probably about to remove its own pidfile, or to exit.
            KeepReason::OwnerRuns if self.wait_for_owner_to_unlink(seen, step) => {}
            // The record was read, but could not be parsed. The engine logs that, if it lasts.
            KeepReason::Unreadable if seen.distrust().is_none() => {}
            KeepReason::Unreadable => self.keep_record(KeepReason::Unverifiable, step),
            why => self.keep_record(why, step),
        }
        true
    }

    /// Asks for the record's removal, or for the evidence that this still needs. Fails with the reason
    /// why the record must stay.
    pub(super) fn try_to_remove_record(
        &mut self,
        found: Findings,
        step: &mut Step,
    ) -> Result<(), KeepReason> {
        let origin = step.origin();
        let mut proof = may_remove::record(self, found, origin, step.now())?;
        let mut file = SessionFile::Record;
        if self.policy.lock_directory {
            let lock = match &found.seen.lock_directory {
                Some(examined) => examined.clone()?,
                // The session seemed alive when it was observed, so its directory was not listed.
                None if step.is_reap() => return Err(KeepReason::Unverifiable),
                None => {
                    step.check_again();
                    return Ok(());
                }
            };
            // Until its exit is complete, a search would find the owner itself using the directory.
            let is_exiting = found.evidence.owner.is_some_and(Liveness::is_in_mid_exit);
            if is_exiting && !step.is_reap() && self.waits.poll(Backoff::TEARDOWN, step) {
                return Ok(());
            }
            let Some(usage) = self.waits.usage_of(lock.version(), step.now()) else {
                self.waits.search_for_users(lock.version(), lock.paths_to_search_for(), step);
                return Ok(());
            };
            proof = proof.with_lock_directory(&lock, usage)?;
            file = SessionFile::LockDirectory;
        }
        let attempt = Attempt { file, origin, follows_lock_report: found.locks.is_some() };
        step.push(SessionAction::Remove(Box::new(proof), attempt));
        Ok(())
    }

    /// If the record was retracted since the last check, this puts it back or removes its companions.
    fn follow_up_retraction(&mut self, step: &mut Step) {
        let Some(ended) = self.ended_mut() else { return };
        let Some(retraction) = ended.take_retraction() else { return };
        // A successor bound the socket just as we took the record away. A record with no pid is as
        // true of the successor as it was of the dead, and the successor may not write it again.
        if retraction == Retraction::JustNow(Origin::Autonomous)
            && ended.is_socket_taken()
            && !self.names_owner()
        {
            step.push(SessionAction::PutBack);
            return;
        }
        // A lock directory was retracted with all its files, so any at those paths are a successor's.
        if self.kind == Kind::Record && self.policy.ban.is_none() && !self.policy.lock_directory {
            let (Retraction::JustNow(origin) | Retraction::BeforeRestart(origin)) = retraction;
            self.remove_companions(Role::Record, origin, step);
        }
    }

    fn remove_companions(&self, role: Role, origin: Origin, step: &mut Step) {
        let ended_at = self.ended().map_or(step.now(), Ended::first_seen_at);
        step.push(SessionAction::RemoveCompanions { role, origin, ended_at });
    }

    fn clean_up_socket(&mut self, found: Findings, step: &mut Step) {
        let seen = found.seen;
        // A detached record has lost its path to a successor, and the socket is that one's concern.
        if self.kind == Kind::Detached
            || matches!(seen.probe, None | Some(ConnectProbe::Missing | ConnectProbe::Foreign))
        {
            self.settle_socket(SocketFate::Gone, step);
            return;
        }
        let origin = step.origin();
        let proof = match may_remove::socket(self, found, origin, step.now()) {
            Ok(proof) => proof,
            Err(KeepReason::Bound) => {
                self.keep_bound_socket(found, step);
                return;
            }
            Err(why) => {
                self.keep_socket(why, step);
                return;
            }
        };
        // Someone may be rewriting the record. Without its socket, that record could be left in doubt.
        if self.record.is_some() && seen.version().is_none() {
            self.keep_socket(KeepReason::Unreadable, step);
            return;
        }
        if !step.is_reap() && self.wait_for_owner_to_unlink(seen, step) {
            return;
        }
        if seen.guarded {
            self.keep_socket(KeepReason::Successor, step);
            return;
        }
        if !step.is_reap()
            && let Some(until) = may_remove::left_to_stranger_until(self, step.now())
        {
            step.wake_at(until);
            return;
        }
        // The companions go first, since after a crash only the socket's name would lead to them.
        self.remove_companions(Role::Socket, origin, step);
        let attempt = Attempt { file: SessionFile::Socket, origin, follows_lock_report: false };
        step.push(SessionAction::Remove(Box::new(proof), attempt));
    }

    /// Waits for a socket that is about to be unbound, or else logs why it stays.
    fn keep_bound_socket(&mut self, found: Findings, step: &mut Step) {
        let was_close_reported = self.socket.as_ref().is_some_and(Socket::was_close_reported);
        if was_close_reported && self.waits.poll(Backoff::UNBIND, step) {
            return;
        }
        if found.seen.owner == Some(Liveness::Exiting) {
            // The close of a socket that is known to go with its owner is watched for, so polling is
            // only a backstop for that one, and can be slower.
            let is_watched = found.evidence.endpoint == Endpoint::Doomed;
            self.waits.poll(if is_watched { Backoff::DOUBT } else { Backoff::TEARDOWN }, step);
        } else if self.socket.as_ref().is_some_and(Socket::is_replacement) {
            self.keep_socket(KeepReason::Successor, step);
        } else {
            self.keep_socket(KeepReason::Bound, step);
        }
    }

    /// Returns whether the owner is being given time to remove its own files.
    fn wait_for_owner_to_unlink(&mut self, seen: &Observation, step: &mut Step) -> bool {
        let Some(until) = may_remove::left_to_owner_until(self, seen, step.now()) else {
            return false;
        };
        step.wake_at(until);
        if seen.owner_is_ending() {
            self.waits.poll(Backoff::TEARDOWN, step);
        }
        true
    }

    pub(super) fn after_removal(&mut self, attempt: Attempt, removal: Removal, step: &mut Step) {
        if attempt.file == SessionFile::Socket {
            self.after_socket_removal(removal, step);
            return;
        }
        let may_read_locks = !step.is_reap() && !attempt.follows_lock_report;
        match removal {
            Removal::Done => {
                // Only an operator removes the record of a session that has not ended.
                if !self.has_ended() {
                    self.end(Ending::Withdrawn(Withdrawal::Reaped), 0, step);
                }
                step.push(SessionAction::LogRemoved(SessionFile::Record, step.origin()));
                if attempt.file == SessionFile::LockDirectory {
                    step.push(SessionAction::LogRemoved(attempt.file, step.origin()));
                }
                self.note_retraction(Retraction::JustNow(step.origin()), step);
            }
            // The next check tells a successor's record from a last rewrite by the dead owner.
            Removal::Vanished | Removal::Changed => step.check_again(),
            // /proc/locks may show that whoever has the record open does not matter.
            Removal::InUse if may_read_locks => self.waits.read_locks(step),
            Removal::UseUnknown if may_read_locks && !self.waits.has_searched_for_users() => {
                self.waits.read_locks(step);
            }
            Removal::InUse => self.keep_record_after_attempt(KeepReason::LockFile, step),
            Removal::UseUnknown => self.find_users_of_record(step),
            Removal::Shared => self.keep_record_after_attempt(KeepReason::SharedDirectory, step),
            Removal::Failed(error) => {
                self.keep_record_after_attempt(KeepReason::RemoveFailed(error), step);
            }
        }
    }

    /// The filesystem gives no leases, so only a search of /proc can tell who has the record open.
    fn find_users_of_record(&mut self, step: &mut Step) {
        let version = self.record.as_ref().and_then(Record::parsed_version).unwrap_or(0);
        match self.waits.usage_of(version, step.now()) {
            None => self.waits.search_for_users(version, vec![self.path.clone()], step),
            Some(Usage::InUse) => self.keep_record_after_attempt(KeepReason::LockFile, step),
            Some(_) => self.keep_record_after_attempt(KeepReason::Unverifiable, step),
        }
    }

    fn keep_record_after_attempt(&mut self, why: KeepReason, step: &mut Step) {
        if step.is_reap() {
            step.refuse_reap(ReapRefusal::Kept(why));
            return;
        }
        // The socket was waiting for this attempt, so it needs a check of its own.
        if self.info.endpoint.is_some() && !self.ended().is_some_and(Ended::is_record_blocked) {
            step.check_again();
        }
        if let Some(ended) = self.ended_mut() {
            ended.note_record_blocked();
        }
        self.keep_record(why, step);
    }

    fn after_socket_removal(&mut self, removal: Removal, step: &mut Step) {
        match removal {
            Removal::Done => {
                step.push(SessionAction::LogRemoved(SessionFile::Socket, step.origin()));
                if self.policy.remove_empty_dir {
                    step.push(SessionAction::RemoveDirectory(step.origin()));
                }
            }
            Removal::Vanished => {}
            Removal::Failed(error) => {
                self.keep_socket(KeepReason::RemoveFailed(error), step);
                return;
            }
            Removal::Changed | Removal::InUse | Removal::UseUnknown | Removal::Shared => {
                step.check_again();
                return;
            }
        }
        self.settle_socket(SocketFate::Gone, step);
        self.finish_if_done(step);
    }

    pub(super) fn note_retraction(&mut self, retraction: Retraction, step: &mut Step) {
        self.record = None;
        if let Some(ended) = self.ended_mut() {
            ended.note_retraction(retraction);
        }
        step.push(SessionAction::Vacate(None));
        step.check_again();
    }

    fn keep_record(&mut self, why: KeepReason, step: &mut Step) {
        if let Some(ended) = self.ended_mut()
            && ended.keep_record(why)
        {
            step.push(SessionAction::LogKept(SessionFile::Record, why));
        }
        // A record that was seen locked stays for good, so another try would be of no use.
        if why != KeepReason::LockFile || !self.is_lock_file() {
            self.schedule_retry(why, step);
        }
    }

    pub(super) fn keep_socket(&mut self, why: KeepReason, step: &mut Step) {
        if self.kind.is_socket() {
            step.refuse_reap(ReapRefusal::Kept(why));
        }
        if let Some(ended) = self.ended_mut()
            && ended.keep_socket(why)
        {
            step.push(SessionAction::LogKept(SessionFile::Socket, why));
        }
        if why == KeepReason::Successor {
            self.settle_socket(SocketFate::Taken, step);
            if !self.kind.is_socket() {
                step.push(SessionAction::LeaveSocket(CarryOver::default()));
            }
        }
        self.schedule_retry(why, step);
    }

    /// Schedules another check, if the reason for keeping a file is one that may soon pass.
    fn schedule_retry(&mut self, why: KeepReason, step: &mut Step) {
        match why {
            KeepReason::Grace => step.wake_at(may_remove::end_of_grace(self, step.now())),
            KeepReason::Unverifiable
            | KeepReason::RemoveFailed(_)
            | KeepReason::LockFile
            | KeepReason::SharedDirectory => {
                self.waits.poll(Backoff::DOUBT, step);
            }
            _ => {}
        }
    }

    fn settle_socket(&mut self, fate: SocketFate, step: &mut Step) {
        if let Some(ended) = self.ended_mut() {
            ended.settle_socket(fate);
        }
        if self.record.is_some() {
            step.push(SessionAction::Watch(polling::process_awaited_by_kept_record(self), None));
        }
    }

    fn finish_if_done(&mut self, step: &mut Step) {
        if self.record.is_none() && self.ended().is_some_and(Ended::is_done) {
            self.finish(step);
        }
    }
}
