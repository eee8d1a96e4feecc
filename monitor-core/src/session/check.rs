//! The second half of a check: what a session does with an observation from `observe.rs`.
//!
//! 1. If its file has gone, or now belongs to a *successor* (the next run of the same program), the
//!    session gives the file up.
//! 2. It forgets whatever held only for an earlier version of its record, or for an earlier socket file.
//! 3. It asks for any search of /proc that the verdict needs, and stops there until the answer comes.
//! 4. `judge.rs` acts on the verdict. If the session has already ended, `cleanup.rs` goes on instead.
//!
//! An operator's reap is the same check, with an order attached.

use core::time::Duration;

use super::{
    Phase, Session, SessionAction,
    ended::Ended,
    evidence::{self, Findings},
    record::LastWriter,
    searches,
    socket::Socket,
    step::Step,
    succession,
};
use crate::{
    CarryOver, ConnectProbe, Content, Doubt, Ending, Evidence, KeepReason, Kind, Liveness, Locks,
    Observation, Reading, ReapRefusal, SessionFile, SocketId, Verdict, Withdrawal,
};

/// A program may lock its record only just after it has written it. So a record that is younger than
/// `NEW_RECORD`, and has no lock, is checked again after `LOCK_LAG`.
const NEW_RECORD: Duration = Duration::from_secs(1);
const LOCK_LAG: Duration = Duration::from_millis(5);

impl Session {
    pub(super) fn check(&mut self, seen: &Observation, step: &mut Step) {
        self.waits.note_check();
        // A session that has had no verdict yet may be alive, so an operator cannot remove it.
        if step.is_reap() && self.is_resolving() {
            step.refuse_reap(ReapRefusal::Alive);
            return;
        }
        // A stray is a socket that no other session has as its endpoint. `guarded` says that one does
        // now, and that session takes over.
        if self.kind == Kind::Stray && seen.guarded {
            self.finish(step);
            return;
        }
        if let Some(loss) = succession::how_file_was_lost(self, seen) {
            self.give_up_file(seen, loss, step);
            return;
        }

        let locks = self.update_lock(seen, step);
        self.update_socket(seen, step);
        self.update_record(seen, step);
        // The record has gained or dropped its endpoint, so this check has probed the wrong thing.
        if seen.probe.is_some() != self.info.endpoint.is_some() {
            self.socket = None;
            step.push(SessionAction::Reconfigure);
            step.check_again();
            return;
        }

        let Some(evidence) = self.gather_evidence(seen, step) else {
            // A reap that has already removed the record has succeeded, whatever becomes of the socket.
            if self.holds_path() || !self.has_ended() {
                step.refuse_reap(ReapRefusal::Kept(KeepReason::Unverifiable));
            }
            return;
        };
        self.evidence = Some(evidence);
        let found = Findings { seen, evidence, locks };
        if self.has_ended() {
            self.clean_up(found, step);
        } else {
            self.judge(found, step);
        }
    }

    /// Returns what /proc/locks said about the record, if it was read just before this check.
    fn update_lock(&mut self, seen: &Observation, step: &mut Step) -> Option<Locks> {
        let lock = self.record.as_mut()?.lock_mut();
        let inode = seen.record_inode();
        if let Some(inode) = inode
            && lock.note_inode(inode)
        {
            step.push(SessionAction::Store);
        }
        lock.use_fresh_report(inode)
    }

    fn update_socket(&mut self, seen: &Observation, step: &mut Step) {
        let names_owner = self.names_owner();
        // A program that closes its socket and rewrites its record may be restarting in place, and
        // about to bind again. So an unbound socket no longer proves that the session is over.
        if names_owner
            && self.is_rewritten(seen)
            && let Some(socket) = &mut self.socket
        {
            socket.forget_who_bound_it();
        }

        let Some((id, is_bound)) = seen.socket() else { return };
        // The file is back, so the search for a socket that is bound to its missing path is out of date.
        self.waits.forget_name_search();
        if self.socket() != Some(id) {
            self.note_new_socket_file(id, is_bound, step);
        }
        let owner = self.owner();
        if is_bound && let Some(socket) = &mut self.socket {
            // If the record names no owner, whoever has bound the socket is the owner by definition.
            socket.note_bound(names_owner);
            self.was_seen_living = true;
            // The socket has outlived the process that we found with it, so a child must have it.
            let has_outlived_owner = owner.is_some() && seen.owner == Some(Liveness::Gone);
            if !names_owner && has_outlived_owner && socket.holder_process() == owner {
                socket.forget_holder(step.now());
            }
        }
    }

    fn note_new_socket_file(&mut self, id: SocketId, is_bound: bool, step: &mut Step) {
        let was_watching_socket = self.holder().is_some();
        let is_replacement = self.socket.is_some() || self.has_ended();
        self.socket = Some(Socket::new(id, is_replacement, step.now()));
        if was_watching_socket {
            self.watch(step);
        }
        if is_bound && self.has_ended() {
            self.keep_socket(KeepReason::Successor, step);
        }
    }

    fn update_record(&mut self, seen: &Observation, step: &mut Step) {
        if let Some(Reading::File { content: Content::Parsed(info), .. }) = &seen.record {
            self.info = info.clone();
        }
        let is_surely_owners = self.is_surely_written_by_owner(seen);
        let Some(record) = &mut self.record else { return };
        let Some(version) = seen.version() else { return };
        record.note_parsed(version, step.now());

        // A search found that this version's writer is gone, and the connect probe that has followed
        // found no successor's socket. So the version was the dead owner's last rewrite.
        let is_last_rewrite = record.last_writer(seen) == Some(LastWriter::Gone)
            && !matches!(seen.probe, Some(ConnectProbe::Failed(_)));
        if is_last_rewrite {
            step.push(SessionAction::Store);
        }
        if record.is_rewritten(seen) && (is_last_rewrite || is_surely_owners) {
            record.note_written_by_owner(version);
        }
    }

    /// Whether the observed record is the owner's, with no need for a search. A pid alone does not show
    /// that, because a process in another container can have the same pid. Nor does an id in the
    /// environment, which a successor has too.
    fn is_surely_written_by_owner(&self, seen: &Observation) -> bool {
        // A record that names no owner stands for whoever has the socket, no matter who wrote it.
        if !self.names_owner() {
            return true;
        }
        let holds_socket =
            seen.is_bound() && self.socket.as_ref().is_some_and(Socket::is_held_by_owner);
        let has_owners_start_time =
            self.owner().is_some_and(|owner| self.info.start_time == Some(owner.start));
        seen.owner == Some(Liveness::Runs) && (holds_socket || has_owners_start_time)
    }

    /// Asks for whatever is still unknown. Returns `None` if the verdict must wait for an answer.
    fn gather_evidence(&mut self, seen: &Observation, step: &mut Step) -> Option<Evidence> {
        let mut evidence = evidence::from_observation(self, seen);
        // No search of this host can lift a doubt such as that the owner is on another.
        if evidence.distrust.is_some() {
            return Some(evidence);
        }
        self.look_for_lock(seen, step);
        if let Some(socket) = evidence::socket_never_seen_bound(self, seen) {
            // On an old kernel, such a file may be one that a `bind` is still in the middle of making.
            if self.policy.old_kernel {
                evidence.distrust = Some(Doubt::OldKernel);
                return Some(evidence);
            }
            evidence.distrust = socket.overlay_doubt();
        }

        if let Some(wanted) = searches::wanted(self, seen, evidence.endpoint, step.now()) {
            self.waits.search(wanted.request, step);
            // A claim is granted without waiting, so that no rival can come in between.
            let is_being_granted = self.kind == Kind::Claim
                && self.is_resolving()
                && seen.owner == Some(Liveness::Runs);
            if wanted.blocks_verdict && !is_being_granted {
                return None;
            }
        }
        Some(evidence)
    }

    /// Asks for /proc/locks, unless this check or an earlier one has settled whether the record is locked.
    /// If its lock may be about to follow, this schedules another check instead.
    fn look_for_lock(&mut self, seen: &Observation, step: &mut Step) {
        if self.has_ended() {
            return;
        }
        let Some(record) = &mut self.record else { return };
        let second_look_at = record.first_read_at() + LOCK_LAG;
        let is_new = step.now() < second_look_at
            && matches!(seen.record, Some(Reading::File { age, .. }) if age < NEW_RECORD);
        let lock = record.lock_mut();
        if let Some(is_never_locked) = seen.is_never_locked {
            lock.take_check(is_never_locked, is_new);
        }
        if lock.is_unchecked() {
            self.waits.read_locks(step);
        } else if is_new && lock.may_be_about_to_be_locked() {
            step.wake_at(second_look_at);
        }
    }

    /// Ends the session, if it has not ended, because the file at its path has gone or is another's.
    pub(super) fn give_up_file(&mut self, seen: &Observation, loss: Withdrawal, step: &mut Step) {
        let has_successor = loss == Withdrawal::Replaced;
        let ending = if succession::died_before_loss(self, seen, loss) {
            Ending::Dead(self.cause_of_death(seen))
        } else {
            Ending::Withdrawn(loss)
        };
        // The session was found alive, and only waited for /proc/locks before it said so. It is
        // announced now, or else a short-lived program's crash would never be reported.
        let was_alive = self.evidence.is_some_and(|evidence| evidence.verdict() == Verdict::Alive);
        if self.is_resolving() && was_alive && !has_successor {
            self.phase = Phase::Live;
            self.announce(None, step);
        }
        self.end_if_announced(ending, seen.tick, step);

        let is_dead = self.ended().is_some_and(Ended::is_dead);
        if is_dead && has_successor && self.is_shown() {
            let file =
                if self.kind.is_socket() { SessionFile::Socket } else { SessionFile::Record };
            step.push(SessionAction::LogKept(file, KeepReason::Successor));
        }
        // The successor's session needs two facts about the file: the inode that was seen locked, and
        // the version whose pid several processes had.
        let facts = self.stored_facts();
        let carry_over =
            CarryOver { lock_file: facts.lock_file, contested: facts.contested, socket: None };
        self.record = None;
        step.push(SessionAction::Vacate(if has_successor { Some(carry_over) } else { None }));

        if self.kind.is_socket() {
            self.finish(step);
        } else if is_dead {
            // The socket waits for another check. By then the engine has read the successor's record,
            // which may name the same socket.
            step.check_again();
        } else {
            // With no proof of death the socket is not ours to remove. It may now be judged as a stray.
            let mut carry_over = CarryOver::default();
            if let Some(socket) = &self.socket
                && socket.was_bound()
            {
                carry_over.socket = Some((socket.id(), self.owner()));
            }
            step.push(SessionAction::LeaveSocket(carry_over));
            self.finish(step);
        }
    }
}
