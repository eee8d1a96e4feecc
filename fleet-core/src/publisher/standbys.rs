//! The *standbys*: processes that wait for a fleet claim that another host holds.
//!
//! A standby keeps its *backing claim*, the claim that makes the local monitor watch it. So when it asks
//! again, the fleet claim's key can be created without first waiting for the monitor. All the backing
//! claims for one fleet claim have the same id, so only one process on a host can be its standby.

use std::collections::BTreeMap;

use presenced_api::{View, request::ClaimBody};

/// How many standbys one user may have on a host. Others wait with no backing claim.
const STANDBY_LIMIT: usize = 1000;

pub struct Standby {
    pub uid: u32,
    /// The body of its request, which names the process.
    pub body: Box<ClaimBody>,
    pub backing: View,
}

/// The standbys, by the id of the backing claim. Each is removed when that claim's ending is read. That
/// ending is what deletes a fleet claim's key, so no key may be created after it.
#[derive(Default)]
pub struct Standbys(BTreeMap<String, Standby>);

impl Standbys {
    pub fn has_room_for(&self, uid: u32, backing_id: &str) -> bool {
        let count = self.0.values().filter(|standby| standby.uid == uid).count();
        count < STANDBY_LIMIT && !self.0.contains_key(backing_id)
    }

    pub fn add(&mut self, standby: Standby) {
        self.0.insert(standby.backing.id.to_string(), standby);
    }

    pub fn take(&mut self, backing_id: &str) -> Option<Standby> {
        self.0.remove(backing_id)
    }

    /// Returns whether this backing claim is a standby's.
    pub fn has(&self, backing_id: &str, generation: u64) -> bool {
        self.0.get(backing_id).is_some_and(|standby| standby.backing.generation == generation)
    }

    /// Removes the standby whose backing claim has ended, if there is one.
    pub fn note_ending(&mut self, backing_id: &str, generation: u64) {
        if self.has(backing_id, generation) {
            self.0.remove(backing_id);
        }
    }

    pub fn backing_claims(&self) -> impl Iterator<Item = &View> {
        self.0.values().map(|standby| &standby.backing)
    }
}
