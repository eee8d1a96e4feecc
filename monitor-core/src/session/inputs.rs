//! `Session::step` takes one input from the engine, and returns the actions that follow from it.
//!
//! An observation goes on to `check.rs`, and the result of a removal to `cleanup.rs`. The inputs that
//! are handled here are reports from the kernel, answers to the session's questions, and orders. A
//! report or an answer is only noted, and followed by a new check, since it may be out of date already.
//!
//! The *owner* is the process whose death ends the session, and the *holder* is the process that has
//! its socket open. A *successor* is the next run of the same program, which uses the same paths.

use alloc::{boxed::Box, sync::Arc, vec::Vec};

use super::{
    Session, SessionAction, SessionInput, ended::Retraction, inherited::InheritedClaim,
    owner::Owner, record::Record, step::Step,
};
use crate::{
    Death, Ending, FilePath, FileVersion, Hint, HolderSearch, Inheritance, InheritedSocket,
    InheritorSearch, LockReport, Locks, Moment, Origin, OwnerSearch, Policy, SearchResult,
    Withdrawal, owner::Finding,
};

impl Session {
    pub(crate) fn step(&mut self, input: SessionInput, now: Moment) -> Vec<SessionAction> {
        let origin = match &input {
            SessionInput::Reap(_) => Origin::Operator,
            SessionInput::Removed(attempt, _) => attempt.origin,
            _ => Origin::Autonomous,
        };
        let mut step = Step::new(now, origin);
        // A removal must be logged even if the session has finished since it asked for it.
        if !self.is_finished() || matches!(input, SessionInput::Removed(..)) {
            self.take_input(input, &mut step);
        }
        step.into_actions(self.is_finished())
    }

    fn take_input(&mut self, input: SessionInput, step: &mut Step) {
        match input {
            SessionInput::Observed(seen) | SessionInput::Reap(seen) => self.check(&seen, step),
            SessionInput::Confirmed(is_confirmed) => self.take_confirmation(is_confirmed, step),
            SessionInput::Removed(attempt, removal) => self.after_removal(attempt, removal, step),
            SessionInput::FoundRetracted(version, origin) => {
                self.resume_after_retraction(version, origin, step);
            }
            SessionInput::Hint(hint) => self.take_hint(&hint, step),
            SessionInput::Recheck => self.recheck(step),
            SessionInput::SearchFinished(result) => self.take_search(&result, step),
            SessionInput::Locks(report) => self.take_lock_report(report, step),
            SessionInput::Usage(usage) => {
                self.waits.note_usage(usage, step.now());
                step.check_again();
            }
            SessionInput::Stored => {
                self.waits.note_stored();
                step.check_again();
            }
            SessionInput::RecordsRead => {
                self.waits.note_records_read();
                if let Some(socket) = &mut self.socket {
                    socket.note_records_read();
                }
                step.check_again();
            }
            SessionInput::Configure(policy) => self.configure(policy, step),
            SessionInput::Redirect(endpoint) => self.redirect(endpoint, step),
            SessionInput::Inherit(socket) => self.make_inherited(socket, step),
            SessionInput::PassTo(owner) => {
                self.adopt(Some(owner), step);
                self.watch(step);
            }
            SessionInput::Withdraw(why) => {
                self.end_if_announced(Ending::Withdrawn(why), 0, step);
                self.finish(step);
            }
        }
    }

    fn take_hint(&mut self, hint: &Hint, step: &mut Step) {
        match hint {
            Hint::Exit { process, doomed } if self.owner() == Some(*process) => {
                self.owner.note_exit_reported();
                if let Some(socket) = &mut self.socket {
                    socket.note_owner_exit(doomed);
                }
            }
            Hint::Close(closed) => {
                if let Some(socket) = &mut self.socket {
                    socket.note_close(*closed);
                }
            }
            // This may be one of the processes between which the last search could not choose.
            Hint::Exit { .. } | Hint::MaybeExit => self.owner.mark_doubt_stale(),
        }
        // Something has just happened, so earlier answers are stale, and more may happen very soon.
        self.waits.forget_answers();
        self.waits.stop_polling();
        step.check_again();
    }

    /// Forgets every answer that left a doubt, since time may have changed it.
    fn recheck(&mut self, step: &mut Step) {
        self.owner.mark_doubt_stale();
        if let Some(record) = &mut self.record {
            record.forget_last_writer();
        }
        if let Some(claim) = &mut self.inherited {
            claim.forget_inconclusive_search();
        }
        if let Some(socket) = &mut self.socket {
            socket.forget_overlay_doubt();
        }
        self.waits.forget_answers();
        step.check_again();
    }

    fn configure(&mut self, policy: Arc<Policy>, step: &mut Step) {
        self.policy = policy;
        // The new configuration may read the same record differently.
        if let Some(record) = &mut self.record {
            record.forget_parse();
        }
        self.watch(step);
        self.recheck(step);
    }

    fn redirect(&mut self, endpoint: FilePath, step: &mut Step) {
        if self.info.endpoint.as_ref() != Some(&endpoint) {
            self.info.endpoint = Some(endpoint);
            self.socket = None;
            self.watch(step);
        }
        step.check_again();
    }

    fn make_inherited(&mut self, inherited_socket: InheritedSocket, step: &mut Step) {
        // If the claim is asked for again, the first socket stands, since children may have it by now.
        if self.inherited.is_none() {
            let inheritance = Inheritance { inherited_socket, has_passed: false };
            self.inherited = Some(Box::new(InheritedClaim::new(inheritance)));
        }
        step.push(SessionAction::Store);
    }

    /// An earlier run of the monitor renamed this `version` of the record to a hidden name, and may
    /// have crashed before it stored the ending. The hidden file then stands for that ending.
    fn resume_after_retraction(&mut self, version: FileVersion, origin: Origin, step: &mut Step) {
        if self.record.as_ref().map(Record::owners_version) != Some(version) {
            return;
        }
        let ending = match origin {
            Origin::Autonomous => Ending::Dead(Death::FoundDead),
            Origin::Operator => Ending::Withdrawn(Withdrawal::Reaped),
        };
        self.end(ending, 0, step);
        self.note_retraction(Retraction::BeforeRestart(origin), step);
    }

    fn take_lock_report(&mut self, report: LockReport, step: &mut Step) {
        self.waits.note_locks_read();
        // A new session that still waits for its first search can do nothing with a check, and gets
        // one when that answers. But a lock must be matched with the record's inode at once.
        let awaits_first_search = self.is_resolving() && self.waits.is_waiting_for_search();
        let check_follows = report.locks == Locks::Held || !awaits_first_search;
        if check_follows {
            step.check_again();
        }
        let has_ended = self.has_ended();
        if let Some(record) = &mut self.record {
            record.lock_mut().take_report(report, check_follows, has_ended);
        }
    }

    fn take_search(&mut self, result: &SearchResult, step: &mut Step) {
        self.waits.note_search_finished(result);
        let owner_before = self.owner();
        let watched_before = (self.process_to_watch(), self.holder());

        // If the socket file was replaced during the search, what was found about it no longer applies.
        let is_same_socket = self.socket() == result.context.socket;
        if is_same_socket
            && let Some(socket) = &mut self.socket
            && let Some(is_upper) = result.overlay
        {
            socket.take_overlay_search(is_upper);
        }
        if let Some(search) = &result.owner {
            self.take_owner_search(search, result, is_same_socket, step);
        }
        if let Some(search) = result.inheritor {
            self.take_inheritor_search(search, step);
        }
        if is_same_socket && let Some(search) = &result.holder {
            self.take_holder_search(search, step);
        } else if self.owner() != owner_before
            && let Some(socket) = &mut self.socket
        {
            // The holder was compared with another owner, or with none, so it must be found again.
            socket.forget_holder(step.now());
        }

        if self.needs_only_confirmation(&result.context) {
            self.watch_and_confirm(step);
            return;
        }
        if self.owner() != owner_before
            || (self.process_to_watch(), self.holder()) != watched_before
        {
            self.watch(step);
        }
        step.check_again();
    }

    fn take_owner_search(
        &mut self,
        search: &OwnerSearch,
        result: &SearchResult,
        is_same_socket: bool,
        step: &mut Step,
    ) {
        let context = result.context;
        let owner = self.owner();
        let has_ended = self.has_ended();
        // The session has ended during the search, perhaps by closing its socket. If its owner wrote
        // the new version, it did so to begin another session, so that version is not this one's.
        if has_ended && !context.owner_ended {
            return;
        }
        let holder = match &result.holder {
            _ if !is_same_socket => None,
            Some(search) => search.found.and_then(|holder| holder.process()),
            None => self.holder_process(),
        };
        let Some(record) = &mut self.record else { return };
        let finding = record.take_search(search, context, holder, self.policy.containers);

        // A session never changes the owner that its record names. Another process is a successor.
        if owner.is_some() || context.owner_ended {
            record.decide_who_rewrote(finding, owner, context.owner_ended, has_ended);
            return;
        }
        record.note_first_owner_found();
        match finding {
            Finding::Owner(process) => {
                if search.is_found_by_name(process) {
                    self.make_part_of_program();
                }
                self.adopt(Some(process), step);
            }
            Finding::Nobody => self.owner = Owner::Nobody,
            Finding::Unsure(doubt) => self.owner = Owner::Unsure { doubt, is_stale: false },
        }
    }

    fn take_holder_search(&mut self, search: &HolderSearch, step: &mut Step) {
        let owner = self.owner();
        let names_owner = self.names_owner();
        let has_ended = self.has_ended();
        let Some(socket) = &mut self.socket else { return };
        socket.take_holder_search(search, step.now());
        if names_owner {
            socket.compare_holder_with_owner(owner, &search.ancestors);
            return;
        }

        // The session names no owner, so the holder is its owner.
        let holder = socket.holder_process();
        if holder.is_none() || holder == owner || has_ended {
            return;
        }
        // If another process has the same socket, it is a child that carries the session on. If it has
        // bound a new socket at the same path, it is a successor.
        if owner.is_some()
            && socket.is_replacement()
            && let Some(record) = &mut self.record
        {
            record.mark_as_successors();
        } else {
            self.adopt(holder, step);
        }
    }

    /// Passes an inherited claim to the descendant that the search has found, if it has found one.
    fn take_inheritor_search(&mut self, search: InheritorSearch, step: &mut Step) {
        if self.has_ended() {
            return;
        }
        let Some(claim) = &mut self.inherited else { return };
        let Some(inheritor) = claim.take_search(search) else { return };
        if self.owner() != Some(inheritor) {
            self.waits.stop_polling();
            self.adopt(Some(inheritor), step);
        }
    }
}
