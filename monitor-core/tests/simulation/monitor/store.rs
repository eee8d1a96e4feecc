//! The model's event store. Rows reach the disk later, in order, and a crash loses those that have
//! not.

use std::collections::{BTreeMap, VecDeque};

use presenced_core::{ClaimWaiter, Doubt, PidView, Place, StoredSession, StoredState};

use crate::{judge::Arrival, world::ProgramId};

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub uid: u32,
    pub session: StoredSession,
    pub doubt: Option<Doubt>,
    pub is_finished: bool,
    /// The programs whose files the world has shown to this session. No engine learns this.
    pub programs: Vec<ProgramId>,
}

impl Row {
    pub fn has_ended(&self) -> bool {
        matches!(self.session.state, StoredState::Dead | StoredState::Withdrawn)
    }
}

pub struct WaiterRow {
    pub uid: u32,
    pub waiter: ClaimWaiter,
    pub view: PidView,
    /// These two are for the judge. No engine learns them.
    pub program: ProgramId,
    pub arrival: Arrival,
}

enum Change {
    Session(Row),
    Waiter((u32, Place), Option<WaiterRow>),
}

#[derive(Default)]
pub struct Store {
    /// The latest row of each generation that is on the disk.
    written: BTreeMap<u64, Row>,
    waiters: BTreeMap<(u32, Place), WaiterRow>,
    unwritten: VecDeque<Change>,
    last_generation: u64,
}

impl Store {
    pub fn next_generation(&mut self) -> u64 {
        self.last_generation += 1;
        self.last_generation
    }

    /// Returns how many sessions have been announced.
    pub fn session_count(&self) -> usize {
        self.last_generation as usize
    }

    pub fn add(&mut self, row: Row) {
        self.unwritten.push_back(Change::Session(row));
    }

    pub fn set_waiter(&mut self, uid: u32, place: Place, row: Option<WaiterRow>) {
        self.unwritten.push_back(Change::Waiter((uid, place), row));
    }

    /// Returns false if all is written already.
    pub fn write_one(&mut self) -> bool {
        match self.unwritten.pop_front() {
            None => return false,
            Some(Change::Session(row)) => drop(self.written.insert(row.session.generation, row)),
            Some(Change::Waiter(key, Some(row))) => drop(self.waiters.insert(key, row)),
            Some(Change::Waiter(key, None)) => drop(self.waiters.remove(&key)),
        }
        true
    }

    pub fn write_all(&mut self) {
        while self.write_one() {}
    }

    pub fn lose_unwritten(&mut self) {
        self.unwritten.clear();
    }

    pub fn rows(&self) -> impl DoubleEndedIterator<Item = &Row> {
        self.written.values()
    }

    /// Returns each user's waiters in the order of their places.
    pub fn waiters(&self) -> impl Iterator<Item = &WaiterRow> {
        self.waiters.values()
    }

    pub fn row(&self, generation: u64) -> &Row {
        &self.written[&generation]
    }

    pub fn unfinished(&self, uid: u32) -> Vec<StoredSession> {
        let rows = self.rows().filter(|row| row.uid == uid && !row.is_finished);
        rows.map(|row| row.session.clone()).collect()
    }
}
