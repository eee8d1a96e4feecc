//! Carries out one engine's actions about the waiters for its claims.

use std::collections::BTreeMap;

use presenced_core::{ClaimWaiter, Outcome, PidView, Place, Process};

use super::{Shared, WaiterRow, observer};
use crate::world::{ProgramId, World};

struct Entry {
    program: ProgramId,
    watched: Option<Process>,
}

pub struct Waiters {
    uid: u32,
    entries: BTreeMap<Place, Entry>,
}

impl Waiters {
    pub fn new(uid: u32) -> Self {
        Self { uid, entries: BTreeMap::new() }
    }

    /// Returns the stored waiters, for the engine to take up.
    pub(super) fn restore(&mut self, shared: &Shared) -> Vec<(ClaimWaiter, PidView)> {
        let mut stored = Vec::new();
        let uid = self.uid;
        for row in shared.store.waiters().filter(|row| row.uid == uid) {
            self.describe(row.waiter.place, row.program);
            stored.push((row.waiter.clone(), row.view));
        }
        stored
    }

    pub fn describe(&mut self, place: Place, program: ProgramId) {
        let entry = self.entries.entry(place).or_insert(Entry { program, watched: None });
        assert_eq!(entry.program, program, "a waiter is given another's place");
    }

    pub(super) fn store(&self, waiter: ClaimWaiter, shared: &mut Shared, world: &World) {
        let (place, program) = (waiter.place, self.entries[&waiter.place].program);
        let arrival = world.programs[program].arrival;
        let row =
            WaiterRow { uid: self.uid, waiter, view: world.kernel.pid_view(), program, arrival };
        shared.store.set_waiter(self.uid, place, Some(row));
    }

    pub(super) fn check(
        &mut self,
        place: Place,
        process: Process,
        shared: &Shared,
        world: &mut World,
    ) -> Outcome {
        self.entries.get_mut(&place).expect("the waiter has been described").watched =
            Some(process);
        let sees_exit = shared.sources.exit_probe || shared.sources.pidfd;
        Outcome::WaiterChecked {
            place,
            liveness: observer::check_process(process, world),
            sees_exit,
        }
    }

    pub(super) fn remove(&mut self, place: Place, shared: &mut Shared) {
        self.entries.remove(&place).expect("the waiter has been described");
        shared.store.set_waiter(self.uid, place, None);
    }

    pub fn watching(&self, process: Process) -> impl Iterator<Item = Place> {
        let entries = self.entries.iter().filter(move |(_, entry)| entry.watched == Some(process));
        entries.map(|(place, _)| *place)
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}
