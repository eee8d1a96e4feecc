//! What the monitor has said of the host so far.

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

use presenced_api::{
    Envelope, Event, LOCAL, Processes,
    reply::{Claim, Listing, Session},
};
use presenced_commands::claimants::AgentsByPid;

use crate::{deaths::Deaths, usage::Usage};

#[derive(Default)]
pub struct Host {
    /// Why all the rest may be out of date.
    pub problem: Option<String>,
    pub claims: Vec<Claim>,
    pub deaths: Deaths,
    pub usage: Usage,
    /// This is true if the monitor may have missed a fork, or could not list the processes.
    pub may_lack_processes: bool,
    sessions: Vec<Session>,
    /// The `seq` of the last event that `sessions` reflects.
    listed_at: u64,
    /// The `seq` of each later ending, by its session's generation.
    ended: HashMap<u64, u64>,
}

impl Host {
    pub fn handle_sessions(&mut self, listing: Listing, claims: Vec<Claim>) {
        self.problem = None;
        self.ended.retain(|_, seq| *seq > listing.seq);
        self.listed_at = listing.seq;
        self.sessions = listing.sessions;
        self.claims = claims;
    }

    pub fn handle_processes(&mut self, listing: Option<Processes>) {
        self.may_lack_processes = listing.as_ref().is_none_or(|listing| !listing.complete);
        if let Some(listing) = listing {
            self.usage.update(listing, Instant::now());
        }
    }

    pub fn handle_event(&mut self, envelope: &Envelope) {
        self.deaths.handle_event(envelope);
        if matches!(envelope.event, Event::Dead { .. } | Event::Withdrawn { .. })
            && envelope.seq > self.listed_at
            && let Some(generation) = envelope.about.as_ref().and_then(|about| about.generation)
        {
            self.ended.insert(generation, envelope.seq);
        }
    }

    /// A new log uses the same generations for other sessions.
    pub fn forget_events(&mut self) {
        self.deaths = Deaths::default();
        self.ended.clear();
    }

    /// Returns the sessions that have not ended, with the claims among them.
    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        self.sessions.iter().filter(|session| !self.ended.contains_key(&session.view.generation))
    }

    /// Returns the sessions that count as agents. A claim does only if its tree is followed, as after
    /// `presenced claim --tree`.
    pub fn agents(&self) -> impl Iterator<Item = &Session> {
        self.sessions().filter(|Session { view, .. }| {
            *view.registry != *LOCAL || !self.usage.tree(view.generation).is_empty()
        })
    }

    /// Returns the agents of the processes that hold claims or wait for them.
    pub fn agents_of_claimants(&self) -> AgentsByPid {
        let mut pids = HashSet::new();
        for claim in &self.claims {
            pids.extend(claim.holders.iter().filter_map(|holder| holder.view.pid));
            pids.extend(claim.waiters.iter().map(|waiter| waiter.pid));
        }
        if pids.is_empty() {
            return AgentsByPid::default();
        }
        AgentsByPid::new(self.sessions(), self.usage.processes(), |pid| pids.contains(&pid))
    }
}
