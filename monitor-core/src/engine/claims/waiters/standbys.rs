//! Gives a place in the queue to a client that knows nothing of it, such as one of an earlier release.
//!
//! Such a *standby* asks for the claim, is refused, waits for the holder's session to end, and asks again.
//! It gets a place once it has begun that wait, because a refusal alone does not show that it will come
//! back. The place is the one that it had when it was refused.

use alloc::vec::Vec;

use super::{State, Waiters};
use crate::{Action, ClaimRequest, Place, Process, RequestId, engine::scheduler::Scheduler};

/// No more refusals are remembered while this many waiters have no request open.
const IDLE_LIMIT: usize = 4096;

impl Waiters {
    /// Notes that a request is being refused for now. A standby keeps its place, or may still get one.
    pub fn note_refused(&mut self, place: Place, scheduler: &mut Scheduler) {
        let Some(entry) = self.entries.get(&place) else { return };
        let State::Asking { request, .. } = entry.state else { return };
        if entry.waiter.standby.is_none() {
            return;
        }
        let has_room = self.entries.len() - self.by_request.len() < IDLE_LIMIT;
        if entry.is_stored {
            self.set_state(place, State::BetweenRequests, scheduler);
        } else if has_room {
            self.describe(place, request, scheduler);
            self.set_state(place, State::Refused, scheduler);
        }
    }

    /// Notes that a client has begun to wait for the ending of this claim's holder. `callers` are its
    /// process and that one's nearest ancestors. Returns false if none of them has just been refused.
    pub fn stand_by(
        &mut self,
        request: RequestId,
        id: &str,
        callers: &[Process],
        scheduler: &mut Scheduler,
    ) -> bool {
        let mut places = callers.iter().flat_map(|caller| self.standbys_of(id, *caller));
        let found = places.find(|place| {
            matches!(
                self.entries[place].state,
                State::Refused | State::BetweenRequests | State::Restored
            )
        });
        let Some(place) = found else { return false };
        let waiter = &self.entries[&place].waiter;
        // Others may have taken the claim with another number of slots since the refusal.
        if self.queue.slot_count(id).is_some_and(|slots| slots != waiter.exclusion.slot_count()) {
            return false;
        }
        let exclusion = waiter.exclusion;
        self.set_state(place, State::StandingBy(request), scheduler);
        self.store(place, scheduler);
        self.queue.note_changed(id, exclusion);
        scheduler.emit(Action::Postpone(request));
        true
    }

    /// A refusal gives no right to a place unless the next thing that the client does is to stand by.
    pub(super) fn forget_refusal(
        &mut self,
        request: &ClaimRequest,
        process: Process,
        scheduler: &mut Scheduler,
    ) {
        for place in self.standbys_of(&request.id, process) {
            let entry = &self.entries[&place];
            if entry.state == State::Refused && entry.waiter.process == process {
                self.remove(place, scheduler);
            }
        }
    }

    fn standbys_of(&self, id: &str, process: Process) -> Vec<Place> {
        let entries = self.standbys.range((process, 0)..=(process, Place::MAX));
        let places = entries.map(|(_, place)| *place);
        places.filter(|place| *self.entries[place].waiter.id == *id).collect()
    }
}
