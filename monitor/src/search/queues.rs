//! Reads the connections that are waiting for each listening socket to accept them.
//!
//! The hang checks call [`Queues::read`] again and again, to find a server that has stopped accepting.
//! `monitor-core`'s [`Backlog`] compares one reading with the next. The readings come from `sock_diag`,
//! so they cover only the monitor's own network namespace.

use std::collections::HashMap;

use presenced_core::{Backlog, Moment, Queue, Wait};
use rustix::io::{Errno, Result};

use crate::sys::diag::{self, Diag, FileNumbers};

#[derive(Default)]
pub struct Queues {
    /// The listeners that have connections waiting, by the inode number of the socket. Each reading
    /// builds this afresh, so it shrinks when the queues empty.
    listeners: HashMap<u32, Listener>,
}

struct Listener {
    backlog: Backlog,
    /// The last reading did not list this listener.
    was_missed: bool,
}

impl Queues {
    pub fn read(&mut self, now: Moment) -> Result<()> {
        let mut earlier = std::mem::take(&mut self.listeners);
        let reading = read_queues(|idle_listener| {
            earlier.remove(&idle_listener);
        });
        let (queues, result) = match reading {
            Ok(queues) => (queues, Ok(())),
            Err(error) => (Vec::new(), Err(error)),
        };
        for (socket, queue) in queues {
            let backlog = match earlier.remove(&socket) {
                Some(listener) => listener.backlog.then(queue, now),
                None => Backlog::begin(queue, now),
            };
            self.listeners.insert(socket, Listener { backlog, was_missed: false });
        }
        // A reading can skip a socket while others close, so it takes two to show that one is gone.
        for (socket, listener) in earlier {
            if !listener.was_missed {
                self.listeners.insert(socket, Listener { was_missed: true, ..listener });
            }
        }
        result
    }

    /// Returns how long each listener's queue has not moved, by the inode number of the socket.
    pub fn waits(&self) -> HashMap<u32, Wait> {
        self.listeners.iter().map(|(socket, listener)| (*socket, listener.backlog.wait())).collect()
    }
}

/// Returns each listener that has connections waiting, and calls `on_idle` for each that has none.
fn read_queues(mut on_idle: impl FnMut(u32)) -> Result<Vec<(u32, Queue)>> {
    let diag = Diag::open()?;
    let mut busy = Vec::new();
    diag.listeners(|listener| {
        if listener.length == 0 {
            on_idle(listener.socket);
        } else {
            busy.push(listener);
        }
    })?;
    let mut listed = HashMap::new();
    if !busy.is_empty() {
        diag.waiting(None, |socket, clients| {
            listed.insert(socket, clients);
        })?;
    }

    let mut queues = Vec::new();
    // If the first client in a queue has closed its socket, it cannot be told from the next. Only the
    // connections that the listener has accepted can then show that the queue moves. This maps the
    // file of each such listener to its index in `queues`.
    let mut needs_accepted = HashMap::<FileNumbers, usize>::new();
    for listener in busy {
        let clients =
            listed.remove(&listener.socket).unwrap_or_else(|| clients_of(&listener, &diag));
        if clients.is_empty() {
            on_idle(listener.socket);
            continue;
        }
        let mut queue = Queue { clients, capacity: listener.capacity, accepted: None };
        if !queue.has_known_head() {
            queue.accepted = Some(Vec::new());
            needs_accepted.insert(listener.file, queues.len());
        }
        queues.push((listener.socket, queue));
    }
    if needs_accepted.is_empty() {
        return Ok(queues);
    }

    diag.accepted(|file, connection| {
        if let Some(&index) = needs_accepted.get(&file)
            && let Some(accepted) = &mut queues[index].1.accepted
        {
            accepted.push(connection);
        }
    })?;
    for (_, queue) in &mut queues {
        if let Some(accepted) = &mut queue.accepted {
            accepted.sort_unstable();
        }
    }
    Ok(queues)
}

/// Asks about one listener. The kernel's listing stops at a very long queue, and misses all after it.
fn clients_of(listener: &diag::Listener, diag: &Diag) -> Vec<u32> {
    let mut found = None;
    match diag.waiting(Some(listener.socket), |_, clients| found = Some(clients)) {
        // The queue is too long to list, so its clients cannot be told apart, as if all had left.
        Err(Errno::MSGSIZE) => vec![0; listener.length],
        _ => found.unwrap_or_default(),
    }
}
