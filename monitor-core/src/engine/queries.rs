//! The queries that are with background threads, and who is waiting for each answer.

use alloc::{collections::BTreeMap, vec::Vec};

use super::{companion_globs::GlobSearchId, holds::HoldId, leftovers::LeftoverId};
use crate::{CompactMap, QueryId, RequestId, SessionKey};

#[derive(Debug, PartialEq)]
pub(super) enum Waiter {
    Session(SessionKey),
    /// These all wait for the same thing, so they share one query.
    Group(Vec<Waiter>),
    PeriodicCheck,
    /// The files that were skipped are being listed again.
    Listing,
    Hold(HoldId),
    Leftover(LeftoverId),
    CompanionGlobs(GlobSearchId),
    Request(RequestId),
}

/// The queries whose answer is the same for everyone who asks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SharedQuery {
    RecordsDelivered,
    Stored,
}

#[derive(Default)]
pub(super) struct Queries {
    last_id: QueryId,
    waiters: CompactMap<QueryId, Waiter>,
    /// Further waiters may join these queries until they are started.
    open: BTreeMap<SharedQuery, QueryId>,
    has_unstarted: bool,
}

impl Queries {
    pub fn add(&mut self, waiter: Waiter) -> QueryId {
        self.last_id += 1;
        self.waiters.insert(self.last_id, waiter);
        self.last_id
    }

    pub fn join(&mut self, query: SharedQuery, waiter: Waiter) {
        let id = match self.open.get(&query) {
            Some(id) => *id,
            None => self.add(Waiter::Group(Vec::new())),
        };
        self.open.insert(query, id);
        if let Some(Waiter::Group(group)) = self.waiters.get_mut(&id) {
            group.push(waiter);
        }
    }

    /// Notes that there is a query to start, and returns whether it is the first since the last start.
    pub fn needs_start(&mut self) -> bool {
        !core::mem::replace(&mut self.has_unstarted, true)
    }

    /// Returns the shared queries, which nobody can join from now on.
    pub fn start(&mut self) -> BTreeMap<SharedQuery, QueryId> {
        self.has_unstarted = false;
        core::mem::take(&mut self.open)
    }

    /// Returns who was waiting for this query.
    pub fn finish(&mut self, id: QueryId) -> Option<Waiter> {
        self.waiters.remove(&id)
    }

    pub fn last_id(&self) -> QueryId {
        self.last_id
    }

    /// Whether every query up to and including `id` has been answered.
    pub fn are_answered_up_to(&self, id: QueryId) -> bool {
        self.waiters.keys().next().is_none_or(|oldest| *oldest > id)
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }
}
