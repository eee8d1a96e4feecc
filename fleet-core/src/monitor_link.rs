//! The engine's requests to this host's monitor, and the poll that shows whether it answers.
//!
//! The poll asks for the monitor's *outline*, which has what no event reports: the registries, the
//! observers, and a count of the changes that had no event, such as a session's new `meta`.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use presenced_api::{Outline, State, request::ClaimBody};

use crate::{
    clock::Clock,
    config::RETRY,
    messages::{Action, RequestId},
    monitor::{Claimed, Listing, Reply, Request},
    pending::{Pending, Responder},
    problem::Problem,
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub type MonitorReply<T> = Pending<Result<T, String>>;

#[derive(Default)]
pub struct MonitorLink {
    last_id: RequestId,
    actions: VecDeque<Action>,
    outlines: InFlight<Outline>,
    listings: InFlight<Listing>,
    streams: InFlight<bool>,
    events: InFlight<Vec<u8>>,
    claims: InFlight<Claimed>,
    releases: InFlight<()>,

    poll: Option<MonitorReply<Outline>>,
    next_poll: Duration,
    /// The answer to the last poll, unless that failed.
    outline: Option<Outline>,
    /// Why the last poll failed, if it did.
    failure: Option<String>,
    /// How many polls have been answered.
    answered_polls: u64,
    /// The observers are remembered while the monitor is down, so that they can still read.
    observers: Vec<u32>,
}

/// The requests of one kind that the monitor has not answered yet.
struct InFlight<T>(BTreeMap<RequestId, Responder<Result<T, String>>>);

impl<T> Default for InFlight<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> InFlight<T> {
    fn add(&mut self, id: RequestId) -> MonitorReply<T> {
        // The driver never replies to a read of a stream that has been replaced.
        self.0.retain(|_, responder| !responder.is_canceled());
        let (responder, reply) = Pending::new();
        self.0.insert(id, responder);
        reply
    }

    fn complete(&mut self, id: RequestId, result: Result<T, String>) {
        if let Some(responder) = self.0.remove(&id) {
            let _ = responder.send(result);
        }
    }
}

impl MonitorLink {
    fn send(&mut self, request: Request) -> RequestId {
        self.last_id.0 += 1;
        self.actions.push_back(Action::Monitor(self.last_id, request));
        self.last_id
    }

    pub fn list(&mut self, state: Option<State>) -> MonitorReply<Listing> {
        let id = self.send(Request::List(state));
        self.listings.add(id)
    }

    pub fn follow(&mut self, since: u64, log: Option<String>) -> MonitorReply<bool> {
        let id = self.send(Request::Follow { since, log });
        self.streams.add(id)
    }

    pub fn next_events(&mut self) -> MonitorReply<Vec<u8>> {
        let id = self.send(Request::NextEvents);
        self.events.add(id)
    }

    pub fn claim(&mut self, name: String, body: Box<ClaimBody>) -> MonitorReply<Claimed> {
        let id = self.send(Request::Claim { id: name, body });
        self.claims.add(id)
    }

    pub fn release(&mut self, name: String, generation: u64) -> MonitorReply<()> {
        let id = self.send(Request::Release { id: name, generation });
        self.releases.add(id)
    }

    pub fn receive(&mut self, id: RequestId, reply: Reply) {
        match reply {
            Reply::Outline(result) => self.outlines.complete(id, result),
            Reply::List(result) => self.listings.complete(id, result),
            Reply::Follow(result) => self.streams.complete(id, result),
            Reply::NextEvents(result) => self.events.complete(id, result),
            Reply::Claim(result) => self.claims.complete(id, result),
            Reply::Release(result) => self.releases.complete(id, result),
        }
    }

    /// Polls the outline. A failure is raised in `obstacle`.
    pub fn step(&mut self, clock: &mut Clock, obstacle: &mut Problem) -> bool {
        let Some(poll) = &mut self.poll else {
            if !clock.has_reached(self.next_poll) {
                return false;
            }
            let id = self.send(Request::Outline);
            self.poll = Some(self.outlines.add(id));
            return true;
        };
        let Some(result) = poll.take() else { return false };
        self.poll = None;
        self.failure = result.as_ref().err().cloned();
        match result {
            Ok(outline) => {
                self.observers.clone_from(&outline.observers);
                self.outline = Some(outline);
                self.answered_polls += 1;
                self.next_poll = clock.now() + POLL_INTERVAL;
            }
            Err(cause) => {
                obstacle.raise(cause);
                self.outline = None;
                self.next_poll = clock.now() + RETRY;
            }
        }
        true
    }

    /// Forgets the outline and asks for it again, because the monitor may have stopped or restarted.
    pub fn poll_again_at(&mut self, time: Duration) {
        self.outline = None;
        self.next_poll = time;
    }

    /// Returns the outline, if the monitor is answering.
    pub fn outline(&self) -> Option<&Outline> {
        self.outline.as_ref()
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    pub fn answered_polls(&self) -> u64 {
        self.answered_polls
    }

    /// Returns the uids that the monitor lets read every user's sessions.
    pub fn observers(&self) -> &[u32] {
        &self.observers
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }
}
