//! Whether one and the same connection is still waiting in a listener's queue.
//!
//! The kernel lists a queue by its clients' sockets, oldest first. A client that has given up stays
//! in it as 0, so such entries cannot be told from each other.

use alloc::vec::Vec;
use core::time::Duration;

use crate::Moment;

/// One reading of a queue that is not empty.
#[derive(Clone, Debug, Default)]
pub struct Queue {
    pub clients: Vec<u32>,
    pub capacity: usize,
    /// The connections that the server has accepted and still has, in ascending order. They need
    /// be read only if the first client is 0.
    pub accepted: Option<Vec<u32>>,
}

/// How long the first connection in a queue has been there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wait {
    /// When it was first seen, which tells it from a later one.
    pub began: Moment,
    pub lasted: Duration,
    /// False if a saturated server, whose clients write and leave, would look the same.
    pub is_sure: bool,
}

#[derive(Clone, Debug)]
pub struct Backlog {
    queue: Queue,
    wait: Wait,
}

impl Backlog {
    pub fn begin(queue: Queue, now: Moment) -> Self {
        let is_sure = queue.has_known_head() || 2 * queue.clients.len() <= queue.capacity;
        Self { queue, wait: Wait { began: now, lasted: Duration::ZERO, is_sure } }
    }

    /// Takes the next reading of the same listener's queue.
    pub fn then(self, queue: Queue, now: Moment) -> Self {
        match queue.has_moved_since(&self.queue) {
            true => Self::begin(queue, now),
            false => Self { queue, wait: Wait { lasted: now.since(self.wait.began), ..self.wait } },
        }
    }

    pub fn wait(&self) -> Wait {
        self.wait
    }
}

impl Queue {
    pub fn has_known_head(&self) -> bool {
        self.clients.first().is_some_and(|client| *client != 0)
    }

    fn has_moved_since(&self, earlier: &Self) -> bool {
        let mut places = earlier.clients.iter().zip(&self.clients);
        let accepted = earlier.accepted.as_ref().zip(self.accepted.as_ref());
        self.clients.len() < earlier.clients.len()
            || places.any(|(then, now)| *now != 0 && now != then)
            || accepted.is_some_and(|(then, now)| {
                now.iter().any(|connection| then.binary_search(connection).is_err())
            })
    }
}
