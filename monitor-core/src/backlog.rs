//! Tells whether a server has stopped accepting, by comparing readings of its listener's accept queue.
//!
//! A queue that is never empty shows nothing, since a busy server always has clients waiting. What
//! matters is how long one and the same connection has been at its front. `hang_check/accept.rs`
//! compares that time with the configured threshold.
//!
//! The kernel's `sock_diag` lists a queue as the inode numbers of its clients' sockets, oldest first. A
//! client that has closed its socket stays in the queue, but is listed as 0. Such entries cannot be told
//! from each other, so a queue of zeros may be moving although it reads the same every time.

use alloc::vec::Vec;
use core::time::Duration;

use crate::Moment;

/// The kernel lists a client that has closed its socket under this number.
const CLOSED_CLIENT: u32 = 0;

/// One reading of an accept queue that is not empty.
#[derive(Clone, Debug, Default)]
pub struct Queue {
    /// These are the inode numbers of the waiting clients' sockets, oldest first.
    pub clients: Vec<u32>,
    /// This many connections can wait. Any further one is refused, or blocks.
    pub capacity: usize,
    /// These are the inode numbers of the connections that the server has accepted and still has open,
    /// in ascending order. They need to be read only if [`Queue::has_known_head`] is false.
    pub accepted: Option<Vec<u32>>,
}

/// How long the first connection in a queue seems to have been there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wait {
    /// The connection was first seen at the front at this time, which also tells it from a later one.
    pub began: Moment,
    /// This is the time from `began` to the latest reading.
    pub lasted: Duration,
    /// Since this time, no reading could be explained by a server that is only overloaded.
    pub proven_from: Moment,
    /// The queue has been full at every reading since this time, whether or not it has moved.
    pub full_since: Option<Moment>,
}

impl Wait {
    /// Returns the time of the latest reading.
    pub fn read_at(self) -> Moment {
        self.began + self.lasted
    }
}

/// A `Backlog` follows one listener's queue from one reading to the next.
#[derive(Clone, Debug)]
pub struct Backlog {
    last_reading: Queue,
    wait: Wait,
    /// The first client still had its socket open when the wait began.
    is_head_known: bool,
}

impl Backlog {
    /// Takes the first reading of a listener's queue.
    pub fn begin(queue: Queue, now: Moment) -> Self {
        let full_since = if queue.is_full() { Some(now) } else { None };
        let wait = Wait { began: now, lasted: Duration::ZERO, proven_from: now, full_since };
        Self { is_head_known: queue.has_known_head(), last_reading: queue, wait }
    }

    /// Takes the next reading of the same listener's queue. If the queue has moved, a new wait begins.
    pub fn then(mut self, queue: Queue, now: Moment) -> Self {
        let full_since = if queue.is_full() { self.wait.full_since.or(Some(now)) } else { None };
        if queue.has_moved_since(&self.last_reading) {
            self = Self::begin(queue, now);
        } else {
            if self.may_be_overloaded(&queue) {
                self.wait.proven_from = now;
            }
            self.wait.lasted = now.since(self.wait.began);
            self.last_reading = queue;
        }
        self.wait.full_since = full_since;
        self
    }

    pub fn wait(&self) -> Wait {
        self.wait
    }

    /// Whether the server may be accepting, although no move shows in this new reading. If clients
    /// write and close faster than a server accepts them, it has a queue of zeros that grows or stays
    /// nearly full, just as a stuck server has.
    fn may_be_overloaded(&self, queue: &Queue) -> bool {
        if self.is_head_known {
            return false;
        }
        let has_grown = queue.clients.len() > self.last_reading.clients.len();
        let is_over_half_full = 2 * queue.clients.len() > queue.capacity;
        has_grown || is_over_half_full
    }
}

impl Queue {
    /// Whether the first client still has its socket open, so that it can be told from the others.
    pub fn has_known_head(&self) -> bool {
        self.clients.first().is_some_and(|client| *client != CLOSED_CLIENT)
    }

    fn is_full(&self) -> bool {
        self.clients.len() >= self.capacity
    }

    /// Whether the server has certainly accepted a connection since the `earlier` reading.
    fn has_moved_since(&self, earlier: &Self) -> bool {
        // Only `accept` takes a connection out of a queue.
        let has_shrunk = self.clients.len() < earlier.clients.len();
        has_shrunk || self.has_shifted_since(earlier) || self.has_new_accepted_since(earlier)
    }

    /// Whether some place in the queue has another client now. An entry that has turned to 0 does not
    /// count, because it may be the same client, which has closed its socket.
    fn has_shifted_since(&self, earlier: &Self) -> bool {
        let mut places = earlier.clients.iter().zip(&self.clients);
        places.any(|(before, now)| *now != CLOSED_CLIENT && now != before)
    }

    /// Whether the server has a connection open that it did not have at the `earlier` reading.
    fn has_new_accepted_since(&self, earlier: &Self) -> bool {
        let (Some(before), Some(now)) = (&earlier.accepted, &self.accepted) else { return false };
        now.iter().any(|connection| before.binary_search(connection).is_err())
    }
}
