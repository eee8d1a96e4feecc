//! Spares a session the second of the two checks that it would need before it is announced as alive.
//!
//! The first check finds the files, and asks for a search. When that has found the owner, the kernel is
//! told to watch it, and something must then catch a death just before the watch. In the usual case that
//! need not be a whole check. A socket stays bound for as long as anyone has it open, and inotify reports
//! any change to the files. So it is enough to *confirm* that the owner runs and still has its socket.
//!
//! A confirmation can only announce a session as alive. If it fails, an ordinary check follows.

use super::{Phase, Session, SessionAction, step::Step};
use crate::{Endpoint, Evidence, Kind, Liveness, Observer, SearchContext};

impl Session {
    /// Whether a search that was asked for in this `context` has left nothing to find out.
    pub(super) fn needs_only_confirmation(&self, context: &SearchContext) -> bool {
        matches!(self.kind, Kind::Record | Kind::Socket)
            && matches!(self.phase, Phase::Resolving | Phase::Live)
            && self.owner().is_some()
            && !self.owner.was_exit_reported()
            && !context.owner_ended
            && !self.waits.is_any_answer_due()
            // A later check may have seen the files change, and `context` does not show that.
            && !self.waits.was_checked_since_search()
            && self.is_record_owners_and_unlocked(context)
            && self.is_socket_bound_by_owner(context)
    }

    fn is_record_owners_and_unlocked(&self, context: &SearchContext) -> bool {
        let Some(record) = &self.record else { return self.kind == Kind::Socket };
        context.version == Some(record.owners_version())
            && context.version == record.parsed_version()
            && !record.is_successors()
            && record.lock().was_seen_only_unlocked()
    }

    fn is_socket_bound_by_owner(&self, context: &SearchContext) -> bool {
        let Some(socket) = &self.socket else { return self.info.endpoint.is_none() };
        context.bound
            && context.socket == Some(socket.id())
            && socket.holder().is_some_and(|holder| holder.exact)
            && socket.holder_process() == self.owner()
            && !socket.is_replacement()
            && !socket.was_close_reported()
    }

    /// Whether the owner runs, and still has the session's socket open.
    pub(crate) fn confirm(&self, cannot_miss_close: bool, observer: &mut impl Observer) -> bool {
        let Some(owner) = self.owner() else { return false };
        if observer.process(owner) != Liveness::Runs {
            return false;
        }
        // The socket was looked for when its watch was set, so a second look would be redundant.
        if cannot_miss_close {
            return true;
        }
        let Some(holder) = self.holder() else { return true };
        holder
            .descriptor
            .is_some_and(|descriptor| observer.socket_at(descriptor) == Ok(Some(holder.socket)))
    }

    pub(super) fn take_confirmation(&mut self, is_confirmed: bool, step: &mut Step) {
        if !is_confirmed {
            step.check_again();
            return;
        }
        let named = self.names_owner();
        let mut endpoint = Endpoint::None;
        if let Some(socket) = &mut self.socket {
            socket.note_bound(named);
            endpoint = Endpoint::Bound;
        }
        self.evidence =
            Some(Evidence { endpoint, owner: Some(Liveness::Runs), named, distrust: None });
        self.was_seen_living = true;
        self.phase = Phase::Live;
        self.waits.stop_polling();
        self.announce(None, step);
    }

    /// Watches the owner and its socket, and asks for the confirmation.
    pub(super) fn watch_and_confirm(&self, step: &mut Step) {
        step.push(SessionAction::Watch(self.owner(), self.holder()));
        step.push(SessionAction::Confirm);
    }
}
