//! Finds the processes that own a session which has not ended. Such a process is spared even if it is
//! another session's orphan.

use std::collections::HashSet;

use presenced_api::State;
use presenced_core::{Doubt, Process};

use crate::{
    events::{EventStore, Reason},
    evidence::process::{self, Pids},
};

#[derive(Default)]
pub struct LivingOwners {
    /// The owners that ran as their session's user when they were found. They may have changed uid since.
    known: HashSet<Process>,
    /// The pid that each session shows, with that session's user.
    pids: HashSet<(u32, u32)>,
    /// The same for the records whose pid may be that of any pid namespace.
    ambiguous_pids: HashSet<(u32, u32)>,
    /// These users have sessions whose owner could be any process, or may have some not found yet.
    unsure_users: HashSet<u32>,
}

impl LivingOwners {
    pub fn read(event_store: &EventStore, unsure_users: impl IntoIterator<Item = u32>) -> Self {
        let mut owners = Self::default();
        owners.unsure_users.extend(unsure_users);
        for row in event_store.lock().table.rows(None) {
            if row.session.state == State::Dead {
                continue;
            }
            let proxy_for = row.memory.terms().and_then(|terms| terms.proxy_for);
            let uid = proxy_for.unwrap_or(row.session.uid);
            let own = row.memory.owner.as_ref().filter(|owner| !owner.foreign);
            owners.known.extend(own.map(|owner| owner.process));
            owners.pids.extend(row.session.pid.map(|pid| (pid, uid)));
            let has_doubt = |doubt: Doubt| row.session.reason.as_deref() == Some(doubt.name());
            if has_doubt(Doubt::PidAmbiguous) {
                owners.ambiguous_pids.extend(row.memory.named_pid.map(|pid| (pid, uid)));
            } else if has_doubt(Doubt::OwnerAmbiguous) || has_doubt(Doubt::OwnerUnknown) {
                owners.unsure_users.insert(uid);
            }
        }
        owners
    }

    /// Whether a member of the tree of a session of `tree_uid` is such an owner. `None` is "cannot tell".
    ///
    /// Only the sessions of root, of that user and of the process's own count. Otherwise any user could
    /// keep another's orphans from being killed.
    pub fn includes(&self, process: Process, tree_uid: u32) -> Option<bool> {
        let users = [process::uid_of(process.pid)?, tree_uid, 0];
        let is_among =
            |set: &HashSet<_>, pid: u32| users.iter().any(|uid| set.contains(&(pid, *uid)));
        if self.known.contains(&process) || is_among(&self.pids, process.pid) {
            return Some(true);
        }
        if users.iter().any(|uid| self.unsure_users.contains(uid)) {
            return None;
        }
        if !self.ambiguous_pids.is_empty() {
            let pids = Pids::read(process.pid).ok()?.pids;
            if pids.iter().any(|pid| is_among(&self.ambiguous_pids, *pid)) {
                return None;
            }
        }
        Some(false)
    }
}
