//! The queue between the threads that record events and the thread that writes them.
//!
//! It holds the changes that are not written yet, and the requests for the writer. It is part of
//! `LockedEventStore`, so that lock guards it. Adding to it never waits: if the disk hangs for so
//! long that the queue fills up, changes are dropped, and the writer later logs a `gap`.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Condvar;
use presenced_core::Place;

use super::{Row, WaiterRow, session_file::OpenFile};

/// The most memory that the queued entries may take.
pub const QUEUE_BYTES: usize = 64 << 20;
/// The disk counts as hung when it has not answered for this long.
pub const HUNG_AFTER: Duration = Duration::from_secs(2);

/// A position in the queue. Each entry and each request gets the next one.
pub type Ticket = u64;

/// An event with its number, as one line of JSON.
#[derive(Clone)]
pub struct EventLine {
    pub seq: u64,
    pub line: Bytes,
}

/// A uid, and a place in that user's queue for claims.
pub type WaiterKey = (u32, Place);

/// One change: an event, a session's new row, both of those, or a waiter's new row.
#[derive(Default)]
pub struct Entry {
    pub event: Option<EventLine>,
    pub row: Option<Arc<Row>>,
    /// The event ends the row's session, so it may use the room that is reserved for a full disk.
    pub is_ending: bool,
    /// A waiter that has no row has left the queue.
    pub waiter: Option<(WaiterKey, Option<Arc<WaiterRow>>)>,
}

impl Entry {
    /// Estimates the memory that this entry keeps in use.
    fn bytes(&self) -> usize {
        const ROW_BYTES: usize = 512;
        const LARGEST_META: usize = 4 << 10;
        let line = self.event.as_ref().map_or(0, |event| event.line.len());
        let row = match &self.row {
            Some(row) if row.session.meta.is_some() && line == 0 => ROW_BYTES + LARGEST_META,
            // An event repeats its row's `meta` and paths, so its length stands for theirs.
            Some(_) => ROW_BYTES + line,
            None if matches!(self.waiter, Some((_, Some(_)))) => ROW_BYTES + LARGEST_META,
            None => 0,
        };
        size_of::<Self>() + line + row
    }
}

/// All that the queue held at one moment, with what the writer needs to know about that moment.
pub struct Batch {
    pub entries: Vec<Entry>,
    /// `Some` if changes were dropped after the last entry, with how many of them were events.
    pub dropped_events: Option<u64>,
    pub last_seq: u64,
    /// How many sessions the table had. Room on disk is reserved for the ending of each.
    pub sessions: usize,
    /// The limit on the log's size.
    pub log_bytes: u64,
}

/// What the writer has been asked to do, besides writing the entries.
#[derive(Default)]
pub struct Requests {
    /// Check that the state directory, `sessions.jsonl` and `sequence.json` are still in place.
    pub check_directory: bool,
    /// Check that no other program has cut or moved the log.
    pub check_log: bool,
    /// Put this compacted copy of `sessions.jsonl` in the place of the current file.
    pub compacted: Option<std::io::Result<OpenFile>>,
    pub close: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    Disk,
    /// There is no writer. The `sweep` command takes the events out itself.
    Memory,
    /// The store has been closed, and ignores further changes.
    Closed,
}

#[derive(Clone, Copy, PartialEq)]
pub enum WriterState {
    /// It must be woken for the next entry.
    Asleep,
    /// It will check the queue in a moment, and needs waking only if a caller waits for it.
    Pausing,
    BusySince(Instant),
}

/// The callback of one `EventStore::when_written`.
pub type Callback = Box<dyn FnOnce(bool) + Send>;

struct Waiter {
    ticket: Ticket,
    deadline: Instant,
    done: Callback,
}

pub struct Queue {
    destination: Destination,
    entries: Vec<Entry>,
    bytes: usize,
    dropped_events: Option<u64>,
    requests: Requests,
    /// Oldest first.
    waiters: VecDeque<Waiter>,
    last_ticket: Ticket,
    /// Whether a caller waits for something that the writer has not taken yet.
    is_urgent: bool,
    /// Whether the files held everything when the writer last finished a batch.
    is_disk_in_order: bool,
    pub writer_state: WriterState,
    pub wake_writer: Arc<Condvar>,
}

impl Queue {
    pub fn new(destination: Destination) -> Self {
        Self {
            destination,
            entries: Vec::new(),
            bytes: 0,
            dropped_events: None,
            requests: Requests::default(),
            waiters: VecDeque::new(),
            last_ticket: 0,
            is_urgent: false,
            is_disk_in_order: false,
            writer_state: WriterState::Asleep,
            wake_writer: Arc::default(),
        }
    }

    pub fn destination(&self) -> Destination {
        self.destination
    }

    pub fn last_ticket(&self) -> Ticket {
        self.last_ticket
    }

    pub fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns false if the queue is full, and the entry was dropped.
    pub fn push(&mut self, mut entry: Entry) -> bool {
        match self.destination {
            Destination::Closed => return true,
            Destination::Memory => {
                entry.row = None;
                self.entries.push(entry);
                return true;
            }
            Destination::Disk => {}
        }
        self.last_ticket += 1;
        // A full queue stays full until it is emptied, so the dropped entries are all at its end.
        if self.bytes >= QUEUE_BYTES {
            *self.dropped_events.get_or_insert(0) += u64::from(entry.event.is_some());
            return false;
        }
        self.bytes += entry.bytes();
        self.entries.push(entry);
        if self.writer_state == WriterState::Asleep {
            self.wake_writer.notify_one();
        }
        true
    }

    /// Tells the writer that a caller waits for all that is queued. Returns the ticket to wait for.
    pub fn hurry(&mut self) -> Ticket {
        if !self.entries.is_empty() {
            self.wake_urgently();
        }
        self.last_ticket
    }

    pub fn add_waiter(&mut self, done: Callback) {
        self.requests.check_directory = true;
        let ticket = self.add_request();
        self.waiters.push_back(Waiter { ticket, deadline: Instant::now() + HUNG_AFTER, done });
    }

    pub fn request_log_check(&mut self) -> Ticket {
        self.requests.check_directory = true;
        self.requests.check_log = true;
        self.add_request()
    }

    pub fn hand_over_compacted(&mut self, file: std::io::Result<OpenFile>) {
        self.requests.check_directory = true;
        self.requests.compacted = Some(file);
        self.add_request();
    }

    pub fn request_close(&mut self) {
        self.requests.close = true;
        self.add_request();
    }

    fn add_request(&mut self) -> Ticket {
        if self.destination == Destination::Disk {
            self.last_ticket += 1;
            self.wake_urgently();
        }
        self.last_ticket
    }

    fn wake_urgently(&mut self) {
        self.is_urgent = true;
        // This makes no system call unless the writer is waiting.
        self.wake_writer.notify_one();
    }

    /// Makes callers of `hurry` wait for the writer's next batch, although no entry was added.
    pub fn skip_ticket(&mut self) {
        self.last_ticket += 1;
    }

    /// Returns the entries, and `Batch::dropped_events`.
    pub fn take_entries(&mut self) -> (Vec<Entry>, Option<u64>) {
        self.bytes = 0;
        (std::mem::take(&mut self.entries), self.dropped_events.take())
    }

    pub fn take_requests(&mut self) -> Requests {
        self.is_urgent = false;
        std::mem::take(&mut self.requests)
    }

    /// Notes that the writer has dealt with everything up to `ticket`. Returns the callbacks that
    /// waited for that, to be called once the lock is released.
    pub fn finish_up_to(&mut self, ticket: Ticket, is_disk_in_order: bool) -> Vec<Callback> {
        self.is_disk_in_order = is_disk_in_order;
        let count = self.waiters.partition_point(|waiter| waiter.ticket <= ticket);
        self.waiters.drain(..count).map(|waiter| waiter.done).collect()
    }

    /// Returns the callbacks that have waited too long, to be called once the lock is released.
    pub fn take_overdue(&mut self, now: Instant) -> Vec<Callback> {
        let count = self.waiters.partition_point(|waiter| waiter.deadline <= now);
        self.waiters.drain(..count).map(|waiter| waiter.done).collect()
    }

    /// Returns when the oldest callback will have waited too long.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.waiters.front().map(|waiter| waiter.deadline)
    }

    pub fn close(&mut self) {
        self.destination = Destination::Closed;
    }

    pub fn shrink(&mut self) {
        self.waiters.shrink_to_fit();
    }

    /// Returns how long the writer has been working on its current batch.
    pub fn writer_busy_for(&self) -> Duration {
        match self.writer_state {
            WriterState::BusySince(start) => start.elapsed(),
            WriterState::Asleep | WriterState::Pausing => Duration::ZERO,
        }
    }

    pub fn is_disk_hung(&self) -> bool {
        self.writer_busy_for() >= HUNG_AFTER
    }

    /// Says whether an entry that is pushed now can be expected to reach the disk.
    pub fn is_being_stored(&self) -> bool {
        self.destination == Destination::Disk
            && self.is_disk_in_order
            && self.bytes < QUEUE_BYTES
            && !self.is_disk_hung()
    }
}
