//! Acts on the verdict for a session that has not ended: announces it as alive or as indeterminate, or
//! ends it. `check.rs` calls this with the evidence, and `verdict.rs` has the table of verdicts.
//!
//! The methods that move a session from one phase to the next are here too.

use alloc::boxed::Box;
use core::time::Duration;

use super::{
    Phase, Session, SessionAction, ended::Ended, evidence::Findings, inherited::ClaimVerdict,
    owner::Owner, searches, step::Step,
};
use crate::{
    Death, Doubt, Ending, KeepReason, Kind, Liveness, Observation, Process, ReapRefusal, Verdict,
    Withdrawal, time::Backoff,
};

impl Session {
    pub(super) fn judge(&mut self, found: Findings, step: &mut Step) {
        let seen = found.seen;
        let Some(verdict) = self.verdict(found, step) else {
            step.refuse_reap(ReapRefusal::Kept(KeepReason::Unverifiable));
            return;
        };
        if verdict == Verdict::Dead {
            self.die(found, step);
            return;
        }
        if step.is_reap() && matches!(verdict, Verdict::Indeterminate(_)) {
            if let Err(why) = self.reap_despite_doubt(found, step) {
                step.refuse_reap(ReapRefusal::Kept(why));
            }
            return;
        }
        step.refuse_reap(ReapRefusal::Alive);

        if matches!(seen.owner, Some(Liveness::Runs | Liveness::SeemsExiting)) {
            self.was_seen_living = true;
        }
        if self.wait_for_unbind(seen, step) {
            return;
        }
        if verdict == Verdict::LookAgain {
            self.waits.poll(Backoff::TEARDOWN, step);
            return;
        }
        // A lock on the record shows only while the owner lives. Whoever hears the announcement may
        // kill the owner at once, so a reading of /proc/locks that is under way must come before it.
        if self.waits.is_waiting_for_locks() {
            return;
        }
        if let Verdict::Indeterminate(doubt) = verdict {
            self.stay_in_doubt(doubt, step);
        } else {
            self.live(seen, step);
        }
    }

    /// Returns `None` if the verdict must wait for a search, which happens only for an inherited claim.
    fn verdict(&mut self, found: Findings, step: &mut Step) -> Option<Verdict> {
        let Findings { seen, evidence, .. } = found;
        if self.kind != Kind::Claim {
            return Some(evidence.verdict());
        }
        if self.owner == Owner::OutOfSight {
            return Some(Verdict::Indeterminate(Doubt::PidInvisible));
        }
        let Some(claim) = &self.inherited else {
            // An ordinary claim ends with its owner, even if a child still has its socket open.
            return Some(if seen.owner_has_ended() { Verdict::Dead } else { evidence.verdict() });
        };
        match claim.verdict(seen, evidence) {
            ClaimVerdict::Known(verdict) => Some(verdict),
            ClaimVerdict::AfterFirstMiss(verdict) => {
                let will_search_again = self.waits.poll(Backoff::DOUBT, step);
                if will_search_again { None } else { Some(verdict) }
            }
            ClaimVerdict::NeedsSearch => {
                let socket = claim.inheritance().inherited_socket;
                let request = searches::for_inheritor(self, seen, socket, step.now());
                self.waits.search(request, step);
                None
            }
        }
    }

    fn die(&mut self, found: Findings, step: &mut Step) {
        // A stray is a socket that no record names. But its program may have written a record just
        // before it died, which we have not read yet. That record's session should remove the socket.
        if self.kind == Kind::Stray
            && self.socket.as_ref().is_some_and(|socket| !socket.were_records_read())
        {
            self.waits.await_records(step);
            return;
        }
        let was_stored = !self.is_resolving();
        self.end(Ending::Dead(self.cause_of_death(found.seen)), found.seen.tick, step);

        if was_stored {
            // If the monitor crashes now, its next run works out the ending again from the stored
            // session. So the record can go before the ending is even logged, which is faster.
            self.clean_up(found, step);
            step.remove_record_before_logging();
        } else if self.is_shown() && self.policy.has_state_directory && self.policy.ban.is_none() {
            // A session that was never announced is known only by its files. If they went first, a
            // crash of the monitor would lose the death, so they stay until the ending is written.
            self.waits.await_storage(step);
        } else {
            self.clean_up(found, step);
        }
    }

    pub(super) fn cause_of_death(&self, seen: &Observation) -> Death {
        // An owner that still runs was not found dead, even if we never saw its socket bound.
        if !self.was_seen_living && seen.owner != Some(Liveness::Runs) {
            Death::FoundDead
        } else if seen.owner_is_ending() {
            Death::ProcessExit
        } else {
            Death::SocketClosed
        }
    }

    /// Obeys an operator who says that a session in doubt is dead.
    fn reap_despite_doubt(&mut self, found: Findings, step: &mut Step) -> Result<(), KeepReason> {
        match self.kind {
            Kind::Claim | Kind::Process => {
                self.policy.allows(step.origin(), Duration::ZERO)?;
                self.end(Ending::Withdrawn(Withdrawal::Reaped), found.seen.tick, step);
                step.check_again();
                Ok(())
            }
            // A socket in doubt may be bound, and not even an operator can remove a bound socket.
            Kind::Socket | Kind::Stray => Err(self.policy.ban.unwrap_or(KeepReason::Unverifiable)),
            // The session ends only once its record has gone, so that a failed reap changes nothing.
            Kind::Record | Kind::Detached => self.try_to_remove_record(found, step),
        }
    }

    /// The kernel can report a socket's close just before a connect probe finds it unbound. This
    /// returns true if that may be so now, and arranges the next check.
    fn wait_for_unbind(&mut self, seen: &Observation, step: &mut Step) -> bool {
        let Some(socket) = &mut self.socket else { return false };
        if !seen.is_bound() || !socket.was_close_reported() {
            return false;
        }
        let is_still_waiting = self.waits.poll(Backoff::UNBIND, step);
        if !is_still_waiting {
            socket.dismiss_close_report(step.now());
            self.watch(step);
        }
        true
    }

    fn live(&mut self, seen: &Observation, step: &mut Step) {
        // The owner has exited, and a process that we could not find keeps the socket bound.
        if seen.owner == Some(Liveness::Gone) {
            self.adopt(None, step);
            self.watch(step);
        }
        self.phase = Phase::Live;
        self.waits.stop_polling();
        if seen.is_bound()
            && let Some(socket) = &mut self.socket
        {
            socket.note_session_lives();
            if let Some(due) = socket.second_search_at() {
                step.wake_at(due);
            }
        }
        self.announce(None, step);
    }

    fn stay_in_doubt(&mut self, doubt: Doubt, step: &mut Step) {
        let (since, was_stuck) = match self.phase {
            Phase::Doubt { since, is_stuck } => (since, is_stuck),
            _ => (step.now(), false),
        };
        let stuck_at = since + self.policy.stuck_after;
        let is_stuck = was_stuck || step.now() >= stuck_at;
        self.phase = Phase::Doubt { since, is_stuck };
        self.announce(Some(doubt), step);
        if self.is_shown() && !was_stuck {
            if is_stuck {
                step.push(SessionAction::Stuck);
            } else {
                step.wake_at(stuck_at);
            }
        }
        // Only a change to the files can lift these doubts, and inotify reports that.
        let needs_file_change =
            matches!(doubt, Doubt::NetworkFilesystem | Doubt::OtherHost | Doubt::EndpointNotSocket);
        if !needs_file_change {
            self.waits.poll(Backoff::DOUBT, step);
        }
    }

    /// Announces the session as alive, or as indeterminate if there is a `doubt`.
    pub(super) fn announce(&self, doubt: Option<Doubt>, step: &mut Step) {
        if self.is_shown() {
            step.push(SessionAction::Announce(doubt));
        }
    }

    /// Ends the session, unless it has ended already. `tick` is the time since boot, or 0 if unknown.
    pub(super) fn end(&mut self, ending: Ending, tick: u64, step: &mut Step) {
        if self.ended().is_some() {
            return;
        }
        self.phase = Phase::Ended(Box::new(Ended::new(self.kind, ending, step.now(), tick)));
        if self.is_shown() {
            step.push(SessionAction::End(ending));
        }
    }

    /// Nobody has heard of a session that was never announced, so its ending is not logged either.
    pub(super) fn end_if_announced(&mut self, ending: Ending, tick: u64, step: &mut Step) {
        if !self.is_resolving() {
            self.end(ending, tick, step);
        }
    }

    pub(super) fn finish(&mut self, step: &mut Step) {
        step.push(SessionAction::Finish);
        self.phase = Phase::Finished;
    }

    /// Makes this process the session's owner. With `None`, the session has no known owner any more.
    pub(super) fn adopt(&mut self, owner: Option<Process>, step: &mut Step) {
        self.owner = Owner::from_process(owner);
        step.push(SessionAction::Adopt(owner));
    }

    /// Asks the kernel to report the owner's exit and the socket's close. Either may have happened just
    /// before the watch was set, so another check follows.
    pub(super) fn watch(&self, step: &mut Step) {
        step.push(SessionAction::Watch(self.process_to_watch(), self.holder()));
        step.check_again();
    }
}
