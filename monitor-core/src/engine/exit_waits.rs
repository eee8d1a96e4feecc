//! The sessions that have ended while their owner still ran, or before its exit status was known.
//! If the owner exits soon, an `exited` event gives the session its outcome.

use alloc::{
    collections::{BTreeMap, BTreeSet},
    vec::Vec,
};

use arcstr::ArcStr;

use super::{scheduler::Scheduler, timer::Timer};
use crate::{
    Action, Ending, Liveness, Process, Session, SessionKey,
    exit_wait::{ExitWait, ExitWaitAction},
};

struct Entry {
    wait: ExitWait,
    owner: Process,
    id: ArcStr,
}

#[derive(Default)]
pub(super) struct ExitWaits {
    entries: BTreeMap<SessionKey, Entry>,
    by_owner: BTreeSet<(Process, SessionKey)>,
}

impl ExitWaits {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn keys(&self) -> Vec<SessionKey> {
        self.entries.keys().copied().collect()
    }

    pub fn begin(
        &mut self,
        key: SessionKey,
        session: &Session,
        ending: Ending,
        sees_exit: bool,
        scheduler: &mut Scheduler,
    ) {
        let Some(owner) = session.owner() else { return };
        let wait = ExitWait::begin(ending, sees_exit, scheduler.now());
        self.entries.insert(key, Entry { wait, owner, id: session.info().id.clone() });
        self.by_owner.insert((owner, key));
        scheduler.retain(key);
        self.check_soon(key, scheduler);
    }

    pub fn check_soon(&self, key: SessionKey, scheduler: &mut Scheduler) {
        if self.entries.contains_key(&key) {
            scheduler.set_timer(Timer::ExitWait(key), scheduler.now());
        }
    }

    pub fn check(&self, key: SessionKey, scheduler: &mut Scheduler) {
        if let Some(entry) = self.entries.get(&key) {
            scheduler.emit(Action::CheckExit(key, entry.owner));
        }
    }

    /// Handles the driver's answer to `check`. With `is_last_check`, the wait ends either way.
    pub fn checked(
        &mut self,
        key: SessionKey,
        owner: Liveness,
        has_status: bool,
        is_last_check: bool,
        scheduler: &mut Scheduler,
    ) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        match entry.wait.step(owner, has_status, scheduler.now()) {
            ExitWaitAction::CheckAgainAt(due) if !is_last_check => {
                scheduler.set_timer(Timer::ExitWait(key), due);
            }
            action => self.end(key, action == ExitWaitAction::LogExit, scheduler),
        }
    }

    /// A program that restarts in place ends one session and begins another under the same id. Its
    /// exit is then the outcome of the new session, and must not be counted for the old one too.
    pub fn note_successor(
        &mut self,
        key: SessionKey,
        session: &Session,
        scheduler: &mut Scheduler,
    ) {
        let Some(owner) = session.owner() else { return };
        let earlier = self.by_owner.range((owner, 0)..(owner, key));
        let earlier: Vec<_> = earlier.map(|(_, key)| *key).collect();
        for key in earlier {
            if self.entries[&key].id == session.info().id {
                self.end(key, false, scheduler);
            }
        }
    }

    fn end(&mut self, key: SessionKey, has_exited: bool, scheduler: &mut Scheduler) {
        let Some(entry) = self.entries.remove(&key) else { return };
        self.by_owner.remove(&(entry.owner, key));
        scheduler.clear_timer(Timer::ExitWait(key));
        scheduler.emit(Action::EndExitWait { key, has_exited });
        scheduler.release(key);
    }
}
