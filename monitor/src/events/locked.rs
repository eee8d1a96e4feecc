//! The part of the event store that is in memory, behind `EventStore::lock`.
//!
//! Workers record events here, and the API reads the table of sessions. Each change gets its number
//! and goes into the queue in one step, so the files get the changes in the same order as the table.
//! No method touches the disk.
//!
//! A *row* is one session's latest state, and its *generation* is the number of its first event. A
//! session's ending may be followed by an `exited` event, which gives its process's exit status.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use parking_lot::Condvar;
use presenced_api::{About, Event, ExitCause, State, Time, View, WITHDRAWN, label};
use presenced_core::{Place, Withdrawal};
use tokio::sync::watch;

use super::{
    Row, WaiterRow,
    metrics::Metrics,
    queue::{Batch, Destination, Entry, EventLine, Queue},
    table::Table,
};
use crate::config::Limits;

/// The room for events' lines is allocated in blocks of this size.
const LINE_BLOCK_BYTES: usize = 16 << 10;

pub struct LockedEventStore {
    /// The number of the latest event.
    pub seq: u64,
    pub table: Table,
    pub metrics: Metrics,
    /// How many events could not be stored, since the start.
    pub lost: u64,
    /// How many times a session has visibly changed without an event, since the start.
    pub edits: u64,
    pub(super) limits: Limits,
    pub(super) queue: Queue,
    /// Events' lines are cut from this. An allocation for each would leave gaps among the rows when freed.
    room_for_lines: BytesMut,
    /// The upkeep thread sleeps on this while it has nothing to watch over.
    pub(super) wake_upkeep: Arc<Condvar>,
    /// By generation. Dropping a sender wakes the requests that wait for that session to end.
    endings: HashMap<u64, watch::Sender<()>>,
    /// By generation. Dropping a sender wakes the requests that wait for that session's `exited`.
    exit_waits: HashMap<u64, watch::Sender<()>>,
}

impl LockedEventStore {
    pub(super) fn new(seq: u64, table: Table, limits: Limits, destination: Destination) -> Self {
        Self {
            seq,
            table,
            metrics: Metrics::default(),
            lost: 0,
            edits: 0,
            limits,
            queue: Queue::new(destination),
            room_for_lines: BytesMut::new(),
            wake_upkeep: Arc::default(),
            endings: HashMap::new(),
            exit_waits: HashMap::new(),
        }
    }

    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
    }

    /// Stores a session's new state, and logs the event that reports it. A session's generation is
    /// the number of its first event, so `event` is given the session with that filled in.
    pub fn record(&mut self, mut row: Row, event: impl FnOnce(&View) -> Event) -> Arc<Row> {
        if row.session.generation == 0 {
            row.session.predecessor = self.table.predecessor(&row.session);
            row.session.generation = self.seq + 1;
        }
        let event = self.number(Some(&row.session.about()), &event(&row.session));
        let is_ending = row.session.state == State::Dead;
        let row = self.store(row, Some(event), is_ending);
        if is_ending {
            self.endings.remove(&row.session.generation);
        }
        row
    }

    /// Logs an event that changes no session.
    pub fn note(&mut self, about: Option<&About>, event: &Event) {
        let event = self.number(about, event);
        self.enqueue(Entry { event: Some(event), ..Entry::default() });
    }

    /// Stores a change to a session that has no event of its own.
    pub fn remember(&mut self, row: Row) -> Arc<Row> {
        let is_visible = self.table.get(&row.session).is_some_and(|old| old.session != row.session);
        if is_visible && row.session.state != State::Dead {
            self.edits += 1;
        }
        self.store(row, None, false)
    }

    /// Stores a waiter for a claim, or with `None` that it has left the queue. There is no event for that.
    pub fn set_waiter(&mut self, uid: u32, place: Place, row: Option<Arc<WaiterRow>>) {
        if self.table.set_waiter((uid, place), row.clone()) {
            self.enqueue(Entry { waiter: Some(((uid, place), row)), ..Entry::default() });
        }
    }

    /// Ends a session that no worker will look at again.
    pub fn abandon(&mut self, row: &Row) {
        let mut row = row.clone();
        row.memory.finish();
        if row.session.state == State::Dead {
            self.remember(row);
            return;
        }
        row.session = View {
            state: State::Dead,
            reason: Some(WITHDRAWN.into()),
            since: Time::now(),
            unresponsive: None,
            ..row.session
        };
        let reason = label(Withdrawal::Unwatched);
        self.record(row, |view| Event::Withdrawn { reason, by: None, context: view.context() });
    }

    /// Notes that an `exited` event may still follow this session's ending.
    pub fn open_exit_wait(&mut self, view: &View) {
        self.exit_waits.entry(view.generation).or_default();
    }

    pub fn close_exit_wait(&mut self, view: &View) {
        self.exit_waits.remove(&view.generation);
    }

    /// Logs `exited`. Returns the session's new row, unless the session has been forgotten.
    pub fn record_exit(&mut self, ended: &View, exit: Option<ExitCause>) -> Option<Arc<Row>> {
        let mut session = ended.clone();
        session.set_exit(exit);
        let exited = Event::Exited {
            exit: session.exit.clone(),
            outcome: session.outcome,
            context: session.context(),
        };
        let Some(memory) = self.table.get(ended).map(|row| row.memory.clone()) else {
            self.note(Some(&session.about()), &exited);
            return None;
        };
        let event = self.number(Some(&session.about()), &exited);
        Some(self.store(Row { session, memory }, Some(event), false))
    }

    pub fn observe_delay(&mut self, about: &About, delay: Duration) {
        self.metrics.observe_delay(about, delay);
    }

    /// Says whether the disk was in good order when the writer last used it. This lets a claim be
    /// refused early. Only `EventStore::when_written` tells whether one was really stored.
    pub fn can_store(&self) -> bool {
        self.queue.is_being_stored()
    }

    /// Returns the events of an in-memory store since this was last called.
    pub fn take_events(&mut self) -> Vec<Bytes> {
        assert!(self.queue.destination() == Destination::Memory, "these events are the writer's");
        let entries = self.take_batch().entries;
        entries.into_iter().filter_map(|entry| entry.event).map(|event| event.line).collect()
    }

    /// Returns a channel that closes when this session ends.
    pub fn ending_of(&mut self, view: &View) -> watch::Receiver<()> {
        match self.table.get(view) {
            Some(row) if row.session.state != State::Dead => {
                self.endings.entry(view.generation).or_default().subscribe()
            }
            _ => closed_channel(),
        }
    }

    /// Returns a channel that closes when no `exited` can follow any more.
    pub fn exit_wait_of(&self, view: &View) -> watch::Receiver<()> {
        match self.exit_waits.get(&view.generation) {
            Some(sender) => sender.subscribe(),
            None => closed_channel(),
        }
    }

    /// Wakes every request that waits for a session, and the upkeep thread, so that they end.
    pub(super) fn end_all_waits(&mut self) {
        self.wake_upkeep.notify_one();
        self.endings.clear();
        self.exit_waits.clear();
    }

    /// Frees the room that the maps kept after they were at their largest.
    pub(super) fn shrink(&mut self) {
        self.table.shrink();
        self.queue.shrink();
        self.endings.shrink_to_fit();
        self.exit_waits.shrink_to_fit();
    }

    /// Empties the queue, for the writer.
    pub(super) fn take_batch(&mut self) -> Batch {
        let (entries, dropped_events) = self.queue.take_entries();
        Batch {
            entries,
            dropped_events,
            last_seq: self.seq,
            sessions: self.table.len(),
            log_bytes: self.limits.log_bytes,
        }
    }

    /// Gives the event its number, and counts it in the metrics.
    fn number(&mut self, about: Option<&About>, event: &Event) -> EventLine {
        self.seq += 1;
        if let Some(about) = about {
            self.metrics.count(about, event);
        }
        let line = event.line(self.seq, about);
        if self.room_for_lines.capacity() < line.len() {
            self.room_for_lines = BytesMut::with_capacity(LINE_BLOCK_BYTES);
        }
        self.room_for_lines.extend_from_slice(line.as_bytes());
        EventLine { seq: self.seq, line: self.room_for_lines.split().freeze() }
    }

    fn store(&mut self, row: Row, event: Option<EventLine>, is_ending: bool) -> Arc<Row> {
        let row = Arc::new(row);
        self.table.put(row.clone());
        self.enqueue(Entry { event, row: Some(row.clone()), is_ending, waiter: None });
        if row.memory.finished().is_some() {
            self.wake_upkeep.notify_one();
        }
        row
    }

    fn enqueue(&mut self, entry: Entry) {
        let has_event = entry.event.is_some();
        let is_queued = self.queue.push(entry);
        if has_event && !is_queued {
            self.lost += 1;
        }
    }
}

fn closed_channel() -> watch::Receiver<()> {
    let (_sender, receiver) = watch::channel(());
    receiver
}
