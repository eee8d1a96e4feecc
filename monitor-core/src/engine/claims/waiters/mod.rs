//! Keeps each waiter's place in the queue for as long as the waiter wants it, and wakes the waiter when
//! its turn has come. `queue.rs` says when that is.
//!
//! Most waiters have a request open, and leave the queue when that ends. Two kinds do not:
//!
//! - After a restart of the monitor, a stored waiter has a few seconds in which to ask again.
//! - A client of an earlier release waits with a series of requests. `standbys.rs` gives it a place.

mod standbys;

use alloc::{
    collections::{BTreeMap, BTreeSet},
    vec::Vec,
};
use core::time::Duration;

use super::{
    queue::ClaimQueue,
    types::{ClaimRequest, ClaimWait, ClaimWaiter, Claimant, Exclusion, Place},
};
use crate::{
    Action, Liveness, Process, RequestId,
    engine::{queue::Job, scheduler::Scheduler, step::Step, timer::Timer},
};

/// A stored waiter keeps its place for this long after a restart of the monitor.
pub const KEPT_AFTER_RESTART: Duration = Duration::from_secs(5);
/// A standby keeps its place for this long between two of its requests.
pub const KEPT_BETWEEN_REQUESTS: Duration = Duration::from_secs(2);
/// A waiter's process is checked this often if no source will report its exit.
const POLL_PERIOD: Duration = Duration::from_millis(500);
/// Otherwise it is checked this often, in case the report is lost.
const BACKSTOP_PERIOD: Duration = Duration::from_secs(30);

/// What a waiter that has a request open does while it is not its turn.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitMode {
    Waits,
    /// It waits only while there is no living holder to name in a refusal.
    NoWait,
    TimedOut,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// Its request for the claim is open. With `is_awake`, that request is about to be decided again.
    Asking { request: RequestId, mode: WaitMode, is_awake: bool },
    /// It has been refused, and may stand by. It is not in the queue until it does.
    Refused,
    /// It waits for the holder's ending, with this request.
    StandingBy(RequestId),
    /// It is between two requests.
    BetweenRequests,
    /// Its turn has come while it was not asking. Only a request for the claim can keep its place now.
    Reserved,
    /// An earlier run of the monitor has stored it.
    Restored,
}

struct Entry {
    waiter: ClaimWaiter,
    state: State,
    /// The driver has been told of it, and must be told when it leaves.
    is_known_to_driver: bool,
    is_stored: bool,
}

#[derive(Default)]
pub struct Waiters {
    pub queue: ClaimQueue,
    entries: BTreeMap<Place, Entry>,
    by_request: BTreeMap<RequestId, Place>,
    /// Those that may stand by, under their own process and under the one that sent their request.
    standbys: BTreeSet<(Process, Place)>,
    /// The waiters that have `WaitMode::NoWait`. There are some only during a handover, or while a
    /// place is being kept.
    non_waiting: BTreeSet<Place>,
    last_place: Place,
}

impl Waiters {
    /// Returns the waiter whose request this is.
    pub fn of_request(&self, request: RequestId) -> Option<&ClaimWaiter> {
        Some(&self.entries[self.by_request.get(&request)?].waiter)
    }

    pub fn process_of(&self, place: Place) -> Option<Process> {
        Some(self.entries.get(&place)?.waiter.process)
    }

    pub fn wait_mode(&self, place: Place) -> Option<WaitMode> {
        match self.entries.get(&place)?.state {
            State::Asking { mode, .. } => Some(mode),
            _ => None,
        }
    }

    /// Gives a request the place that is being kept for its claimant, or else the last one.
    pub fn join(
        &mut self,
        request_id: RequestId,
        request: &ClaimRequest,
        claimant: Claimant,
        scheduler: &mut Scheduler,
    ) -> Place {
        let may_stand_by =
            request.wait == ClaimWait::Unstated && request.exclusion == Exclusion::default();
        let waits = matches!(request.wait, ClaimWait::Yes(_));
        self.forget_refusal(request, claimant.process, scheduler);
        let mut kept = self.kept_places(request, claimant.process).into_iter();
        let kept = kept.find(|place| self.entries[place].waiter.exclusion == request.exclusion);
        let place = match kept {
            Some(place) if waits || may_stand_by => place,
            _ => {
                self.last_place += 1;
                self.last_place
            }
        };
        let waiter = ClaimWaiter {
            place,
            id: request.id.clone(),
            exclusion: request.exclusion,
            process: claimant.process,
            standby: if may_stand_by { Some(claimant.sender) } else { None },
        };
        let mode = if waits { WaitMode::Waits } else { WaitMode::NoWait };
        self.put(waiter, State::Asking { request: request_id, mode, is_awake: true }, scheduler);
        if let ClaimWait::Yes(Some(timeout)) = request.wait {
            scheduler.set_timer_after(Timer::WaiterDeadline(place), timeout);
        }
        place
    }

    /// Returns the places that this claimant has for this claim, and for which it is not asking now.
    fn kept_places(&self, request: &ClaimRequest, process: Process) -> Vec<Place> {
        let mut places = self.queue.places_of(&request.id, process, request.exclusion.ticket);
        places.retain(|place| !matches!(self.entries[place].state, State::Asking { .. }));
        places
    }

    /// Lets a request sleep until it is woken. If it is to wait for its turn, its place is stored.
    pub fn sleep(&mut self, place: Place, is_new_request: bool, scheduler: &mut Scheduler) {
        let Some(entry) = self.entries.get_mut(&place) else { return };
        let State::Asking { request, mode, is_awake } = &mut entry.state else { return };
        *is_awake = false;
        let request = *request;
        if *mode == WaitMode::Waits && is_new_request {
            self.describe(place, request, scheduler);
            self.store(place, scheduler);
            scheduler.emit(Action::Postpone(request));
        }
    }

    /// Returns the waiter, if it has really waited and so has a place to lose.
    pub fn stored_waiter(&self, place: Place) -> Option<ClaimWaiter> {
        let entry = self.entries.get(&place).filter(|entry| entry.is_stored)?;
        Some(entry.waiter.clone())
    }

    /// Keeps or restores the place of a waiter whose claim could not be stored, until it asks again.
    pub fn keep_for_retry(
        &mut self,
        waiter: ClaimWaiter,
        request: RequestId,
        scheduler: &mut Scheduler,
    ) {
        let place = waiter.place;
        self.put(waiter, State::Reserved, scheduler);
        self.describe(place, request, scheduler);
        self.store(place, scheduler);
    }

    /// Notes that a request is over, whether it has had its reply or its caller has left.
    pub fn end_request(&mut self, request: RequestId, scheduler: &mut Scheduler) {
        let Some(&place) = self.by_request.get(&request) else { return };
        if self.entries[&place].state == State::StandingBy(request) {
            self.set_state(place, State::BetweenRequests, scheduler);
        } else {
            self.remove(place, scheduler);
        }
    }

    /// The claimant has the claim, so it needs no place for it. Its other requests for it are renewals.
    pub fn note_held(
        &mut self,
        request_id: RequestId,
        request: &ClaimRequest,
        process: Process,
        scheduler: &mut Scheduler,
    ) {
        self.end_request(request_id, scheduler);
        for place in self.kept_places(request, process) {
            self.remove(place, scheduler);
        }
        for place in self.queue.places_of(&request.id, process, request.exclusion.ticket) {
            self.wake(place, scheduler);
        }
    }

    /// Wakes each waiter whose turn has come, and each that can now be refused.
    pub fn wake_ready(&mut self, scheduler: &mut Scheduler) {
        for place in self.queue.take_ready() {
            match self.entries[&place].state {
                State::Asking { .. } => self.wake(place, scheduler),
                State::StandingBy(_) => self.set_state(place, State::Reserved, scheduler),
                // `set_state` would start its time again. Standbys that never come back would then delay
                // the queue one after another.
                State::BetweenRequests => {
                    if let Some(entry) = self.entries.get_mut(&place) {
                        entry.state = State::Reserved;
                    }
                }
                State::Refused | State::Reserved | State::Restored => {}
            }
        }
        for place in self.non_waiting.clone() {
            let is_asleep =
                matches!(self.entries[&place].state, State::Asking { is_awake: false, .. });
            if is_asleep && self.queue.holder_in_the_way(place).is_some() {
                self.wake(place, scheduler);
            }
        }
    }

    fn wake(&mut self, place: Place, scheduler: &mut Scheduler) {
        if let Some(entry) = self.entries.get_mut(&place)
            && let State::Asking { request, is_awake, .. } = &mut entry.state
            && !*is_awake
        {
            *is_awake = true;
            scheduler.queue_job(Job::Request(*request));
        }
    }

    /// A request's timeout has passed, or a kept place has not been taken up in time.
    pub fn reach_deadline(&mut self, place: Place, scheduler: &mut Scheduler) {
        let Some(entry) = self.entries.get_mut(&place) else { return };
        if let State::Asking { mode, .. } = &mut entry.state {
            *mode = WaitMode::TimedOut;
            self.wake(place, scheduler);
        } else {
            self.remove(place, scheduler);
        }
    }

    /// Has the driver watch a waiter's process and check it. The connection does not show its death,
    /// since another process may have sent the request, or may have inherited the connection.
    pub fn check(&self, place: Place, scheduler: &mut Scheduler) {
        if let Some(entry) = self.entries.get(&place) {
            scheduler.emit(Action::CheckWaiter(place, entry.waiter.process));
        }
    }

    pub fn take_check(
        &mut self,
        place: Place,
        liveness: Liveness,
        sees_exit: bool,
        scheduler: &mut Scheduler,
    ) {
        let Some(entry) = self.entries.get(&place) else { return };
        if !liveness.has_ended() {
            let is_watched = liveness == Liveness::Runs && sees_exit;
            let delay = if is_watched { BACKSTOP_PERIOD } else { POLL_PERIOD };
            scheduler.set_timer_after(Timer::WaiterCheck(place), delay);
        } else if matches!(entry.state, State::Asking { .. }) {
            // The request is refused when the driver does not find its claimant.
            self.wake(place, scheduler);
        } else {
            self.remove(place, scheduler);
        }
    }

    /// Takes up a stored waiter. Its time to ask again begins with `start_restore_timers`.
    pub fn restore(&mut self, waiter: ClaimWaiter, scheduler: &mut Scheduler) {
        let place = waiter.place;
        self.last_place = self.last_place.max(place);
        self.put(waiter, State::Restored, scheduler);
        if let Some(entry) = self.entries.get_mut(&place) {
            entry.is_known_to_driver = true;
            entry.is_stored = true;
        }
        scheduler.set_timer(Timer::WaiterCheck(place), scheduler.now());
    }

    /// The monitor now answers requests, so the stored waiters can ask again.
    pub fn start_restore_timers(&self, scheduler: &mut Scheduler) {
        for (place, entry) in &self.entries {
            if entry.state == State::Restored {
                scheduler.set_timer_after(Timer::WaiterDeadline(*place), KEPT_AFTER_RESTART);
            }
        }
    }

    fn describe(&mut self, place: Place, request: RequestId, scheduler: &mut Scheduler) {
        if let Some(entry) = self.entries.get_mut(&place) {
            entry.is_known_to_driver = true;
            scheduler.emit(Action::DescribeWaiter(place, request));
        }
    }

    fn store(&mut self, place: Place, scheduler: &mut Scheduler) {
        let Some(entry) = self.entries.get_mut(&place) else { return };
        scheduler.emit(Action::StoreWaiter(entry.waiter.clone()));
        if !entry.is_stored {
            entry.is_stored = true;
            scheduler.set_timer(Timer::WaiterCheck(place), scheduler.now());
        }
    }

    fn set_state(&mut self, place: Place, state: State, scheduler: &mut Scheduler) {
        if let Some(entry) = self.entries.get(&place) {
            self.put(entry.waiter.clone(), state, scheduler);
        }
    }

    /// Adds a waiter or changes it, and brings the indexes, the queue and its deadline up to date.
    fn put(&mut self, waiter: ClaimWaiter, state: State, scheduler: &mut Scheduler) {
        let place = waiter.place;
        let earlier = self.take_entry(place);
        let was_queued = earlier.as_ref().is_some_and(|entry| entry.state != State::Refused);
        if state == State::Refused {
            self.queue.remove_waiter(place);
        } else if !was_queued {
            self.queue.add_waiter(waiter.clone());
        }

        if let State::Asking { request, .. } | State::StandingBy(request) = state {
            self.by_request.insert(request, place);
        }
        if let State::Asking { mode: WaitMode::NoWait, .. } = state {
            self.non_waiting.insert(place);
        }
        if let Some(sender) = waiter.standby {
            self.standbys.extend([(waiter.process, place), (sender, place)]);
        }
        if matches!(state, State::Refused | State::BetweenRequests | State::Reserved) {
            scheduler.set_timer_after(Timer::WaiterDeadline(place), KEPT_BETWEEN_REQUESTS);
        } else {
            scheduler.clear_timer(Timer::WaiterDeadline(place));
        }
        let is_known_to_driver = earlier.as_ref().is_some_and(|entry| entry.is_known_to_driver);
        let is_stored = earlier.as_ref().is_some_and(|entry| entry.is_stored);
        self.entries.insert(place, Entry { waiter, state, is_known_to_driver, is_stored });
    }

    fn remove(&mut self, place: Place, scheduler: &mut Scheduler) {
        let Some(entry) = self.take_entry(place) else { return };
        self.queue.remove_waiter(place);
        scheduler.clear_timer(Timer::WaiterDeadline(place));
        scheduler.clear_timer(Timer::WaiterCheck(place));
        if entry.is_known_to_driver {
            // If it has been granted the claim, that is stored first. A crash must not lose both.
            scheduler.do_later(Step::RemoveWaiter(place));
        }
    }

    /// Takes an entry out of the indexes, though not out of the queue.
    fn take_entry(&mut self, place: Place) -> Option<Entry> {
        let entry = self.entries.remove(&place)?;
        if let State::Asking { request, .. } | State::StandingBy(request) = entry.state {
            self.by_request.remove(&request);
        }
        self.non_waiting.remove(&place);
        if let Some(sender) = entry.waiter.standby {
            self.standbys.remove(&(entry.waiter.process, place));
            self.standbys.remove(&(sender, place));
        }
        Some(entry)
    }
}
