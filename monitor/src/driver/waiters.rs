//! Watches and stores the processes that wait for one user's claims. The engine says who they are, and
//! names each by its *place* in the queue.

use std::{collections::BTreeMap, sync::Arc};

use presenced_api::{LOCAL, Waiter};
use presenced_core::{ClaimWaiter, Outcome, PidView, Place, Process};

use super::{
    token::{self, EngineId},
    tools::Tools,
};
use crate::{
    events::WaiterRow,
    evidence::{HOST, process},
    sources::watcher::{Watcher, Watches},
};

struct Entry {
    shown: Waiter,
    watches: Watches,
}

pub struct Waiters {
    uid: u32,
    engine_id: EngineId,
    entries: BTreeMap<Place, Entry>,
}

impl Waiters {
    /// Also returns the waiters that an earlier run has stored, for the engine to take up.
    pub fn restore(
        uid: u32,
        engine_id: EngineId,
        tools: &Tools,
    ) -> (Self, Vec<(ClaimWaiter, PidView)>) {
        let mut waiters = Self { uid, engine_id, entries: BTreeMap::new() };
        let mut stored = Vec::new();
        if *tools.registry().name == *LOCAL {
            for row in tools.services.event_store.lock().table.waiters(Some(uid)) {
                let entry = Entry { shown: row.shown.clone(), watches: Watches::default() };
                waiters.entries.insert(row.waiter.place, entry);
                stored.push((row.waiter.clone(), row.view));
            }
        }
        (waiters, stored)
    }

    /// A waiter that asks again has been waiting since its first request.
    pub fn describe(&mut self, place: Place, shown: Waiter) {
        if let Some(entry) = self.entries.get_mut(&place) {
            entry.shown = Waiter { since: entry.shown.since, ..shown };
        } else {
            self.entries.insert(place, Entry { shown, watches: Watches::default() });
        }
    }

    pub fn store(&self, waiter: ClaimWaiter, tools: &Tools) {
        let Some(entry) = self.entries.get(&waiter.place) else { return };
        let view = HOST.pid_view();
        let row = WaiterRow { uid: self.uid, waiter, view, shown: entry.shown.clone() };
        if !tools.threads.pool.is_abandoned() {
            tools.services.event_store.lock().set_waiter(
                self.uid,
                row.waiter.place,
                Some(Arc::new(row)),
            );
        }
    }

    pub fn check(
        &mut self,
        place: Place,
        process: Process,
        watcher: &mut Watcher,
    ) -> Option<Outcome> {
        let watches = &mut self.entries.get_mut(&place)?.watches;
        watcher.replace(token::of_waiter(self.engine_id, place), watches, Some(process), None);
        let (liveness, _) = process::check(process);
        Some(Outcome::WaiterChecked { place, liveness, sees_exit: watches.sees_exit() })
    }

    pub fn remove(&mut self, place: Place, tools: &mut Tools) {
        if let Some(entry) = self.entries.remove(&place) {
            tools.watcher.unwatch(token::of_waiter(self.engine_id, place), entry.watches);
        }
        if !tools.threads.pool.is_abandoned() {
            tools.services.event_store.lock().set_waiter(self.uid, place, None);
        }
    }

    pub fn unwatch_all(&mut self, watcher: &mut Watcher) {
        for (place, entry) in std::mem::take(&mut self.entries) {
            watcher.unwatch(token::of_waiter(self.engine_id, place), entry.watches);
        }
    }
}
