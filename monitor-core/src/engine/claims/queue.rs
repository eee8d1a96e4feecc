//! Who holds each claim, who waits for it, and whose turn it is. These are the rules:
//!
//! 1. Two claims *overlap* if they have one id, or if both are on paths and one path is below the other.
//! 2. A claim has no more holders than slots, and no two claimants hold overlapping paths. A holder that
//!    has died counts until its exit is complete.
//! 3. Nobody takes what an earlier waiter needs. So a waiter for a directory keeps out new claims below
//!    it, even while those paths are free.
//! 4. The exception is a claimant that already blocks that waiter. If it queued behind the waiter, each
//!    would wait for the other for ever.

use alloc::{
    collections::{BTreeMap, BTreeSet},
    vec,
    vec::Vec,
};
use core::{
    cell::LazyCell,
    ops::Bound::{Excluded, Unbounded},
};

use arcstr::ArcStr;

use super::{
    paths::{ids_above, prefix_below},
    types::{ClaimWaiter, Exclusion, Place},
};
use crate::{Process, SessionKey};

/// A process, and the ticket that it has given if any.
type ClaimantId = (Process, Option<u64>);

/// The holders' keys, or the waiters' places, by the id of their claim. No set is empty.
type ById = BTreeMap<ArcStr, BTreeSet<u64>>;

#[derive(Clone, Debug)]
pub struct ClaimHolder {
    pub id: ArcStr,
    pub exclusion: Exclusion,
    pub slot: u16,
    /// The process that took the claim, unless that is known to have exited or is out of sight.
    pub process: Option<Process>,
    /// The session has ended, and the claim waits only for the handover.
    pub has_ended: bool,
}

impl ClaimHolder {
    fn claimant(&self) -> Option<ClaimantId> {
        Some((self.process?, self.exclusion.ticket))
    }
}

impl ClaimWaiter {
    fn claimant(&self) -> ClaimantId {
        (self.process, self.exclusion.ticket)
    }
}

#[derive(Default)]
pub struct ClaimQueue {
    holders: BTreeMap<SessionKey, ClaimHolder>,
    holders_by_id: ById,
    holders_by_claimant: BTreeSet<(ClaimantId, SessionKey)>,
    waiters: BTreeMap<Place, ClaimWaiter>,
    waiters_by_id: ById,
    waiters_by_claimant: BTreeSet<(ClaimantId, Place)>,
    /// The ids whose waiters' turn may have come since `take_ready` was last called.
    changed: BTreeSet<ArcStr>,
}

impl ClaimQueue {
    pub fn add_holder(&mut self, key: SessionKey, holder: ClaimHolder) {
        self.holders_by_id.entry(holder.id.clone()).or_default().insert(key);
        if let Some(claimant) = holder.claimant() {
            self.holders_by_claimant.insert((claimant, key));
            if entries_of(&self.waiters_by_claimant, claimant).next().is_some() {
                self.note_all_changed();
            }
        }
        self.holders.insert(key, holder);
    }

    pub fn note_ended(&mut self, key: SessionKey) {
        if let Some(holder) = self.holders.get_mut(&key) {
            holder.has_ended = true;
        }
    }

    pub fn remove_holder(&mut self, key: SessionKey) {
        let Some(holder) = self.holders.remove(&key) else { return };
        remove_from(&mut self.holders_by_id, &holder.id, key);
        if let Some(claimant) = holder.claimant() {
            self.holders_by_claimant.remove(&(claimant, key));
        }
        self.note_changed(&holder.id, holder.exclusion);
    }

    pub fn add_waiter(&mut self, waiter: ClaimWaiter) {
        self.waiters_by_id.entry(waiter.id.clone()).or_default().insert(waiter.place);
        self.waiters_by_claimant.insert((waiter.claimant(), waiter.place));
        let is_last = self.waiters.last_key_value().is_none_or(|(last, _)| *last < waiter.place);
        if !is_last || entries_of(&self.holders_by_claimant, waiter.claimant()).next().is_some() {
            self.note_all_changed();
        }
        self.waiters.insert(waiter.place, waiter);
    }

    pub fn remove_waiter(&mut self, place: Place) {
        let Some(waiter) = self.waiters.remove(&place) else { return };
        remove_from(&mut self.waiters_by_id, &waiter.id, place);
        self.waiters_by_claimant.remove(&(waiter.claimant(), place));
        self.note_changed(&waiter.id, waiter.exclusion);
    }

    /// Has `take_ready` look at the waiters for this claim and for those that overlap it.
    pub fn note_changed(&mut self, id: &str, exclusion: Exclusion) {
        for (id, _) in overlapping(&self.waiters_by_id, id, exclusion.is_path) {
            self.changed.insert(id.clone());
        }
    }

    /// A claimant that both holds and waits links two queues, so rule 4 may now apply to anyone.
    fn note_all_changed(&mut self) {
        self.changed.extend(self.waiters_by_id.keys().cloned());
    }

    pub fn holder(&self, key: SessionKey) -> Option<&ClaimHolder> {
        self.holders.get(&key)
    }

    /// Returns the holders of this very id that have not ended, oldest first.
    pub fn living_holders(&self, id: &str) -> impl DoubleEndedIterator<Item = SessionKey> {
        let keys = self.holders_by_id.get(id).into_iter().flatten().copied();
        keys.filter(|key| !self.holders[key].has_ended)
    }

    /// Returns the places that this claimant has in the queue for this id.
    pub fn places_of(&self, id: &str, process: Process, ticket: Option<u64>) -> Vec<Place> {
        let places = entries_of(&self.waiters_by_claimant, (process, ticket));
        places.filter(|place| *self.waiters[place].id == *id).collect()
    }

    /// Returns how many slots this id has, if anyone holds it or waits for it.
    pub fn slot_count(&self, id: &str) -> Option<u16> {
        if let Some(key) = self.living_holders(id).next() {
            return Some(self.holders[&key].exclusion.slot_count());
        }
        let first = self.waiters_by_id.get(id)?.first()?;
        Some(self.waiters[first].exclusion.slot_count())
    }

    /// Returns the waiters whose turn has come, in the order of their arrival.
    pub fn take_ready(&mut self) -> Vec<Place> {
        let mut ready = Vec::new();
        for id in core::mem::take(&mut self.changed) {
            let Some(places) = self.waiters_by_id.get(&id) else { continue };
            let Some(first) = places.first() else { continue };
            // The search ends with the last free slot, so a long queue costs no more than a short one.
            let free = self.free_slots(&self.waiters[first]);
            ready.extend(places.iter().filter(|place| self.is_turn_of(**place)).take(free));
        }
        ready.sort_unstable();
        ready
    }

    pub fn is_turn_of(&self, place: Place) -> bool {
        let waiter = &self.waiters[&place];
        let free = self.free_slots(waiter);
        if free == 0 || self.holders_of_other_paths(waiter).next().is_some() {
            return false;
        }
        let blocked = LazyCell::new(|| self.blocked_by(waiter.claimant()));
        for (id, places) in overlapping(&self.waiters_by_id, &waiter.id, waiter.exclusion.is_path) {
            let mut ahead = self.ahead_of(waiter, places).filter(|it| !blocked.contains(it));
            // The waiters ahead need a slot each, and any that is left over may be taken.
            let spare = if *id == waiter.id { free - 1 } else { 0 };
            let has_too_many_ahead = ahead.nth(spare).is_some();
            if has_too_many_ahead {
                return false;
            }
        }
        true
    }

    /// Returns the lowest slot of this id that nobody has.
    pub fn first_free_slot(&self, id: &str) -> u16 {
        let keys = self.holders_by_id.get(id).into_iter().flatten();
        let taken: BTreeSet<u16> = keys.map(|key| self.holders[key].slot).collect();
        let mut slot = 0;
        while taken.contains(&slot) {
            slot += 1;
        }
        slot
    }

    /// Returns a living holder that keeps this waiter waiting, directly or through a waiter ahead of it.
    /// Without one, the waiter is held up only by a handover or by a place that is being kept.
    pub fn holder_in_the_way(&self, place: Place) -> Option<SessionKey> {
        let mut seen = BTreeSet::new();
        let mut places = vec![place];
        while let Some(place) = places.pop() {
            let waiter = &self.waiters[&place];
            if self.living_holders(&waiter.id).count() >= waiter.exclusion.slot_count().into() {
                return self.living_holders(&waiter.id).next_back();
            }
            let mut others = self.holders_of_other_paths(waiter);
            if let Some(key) = others.find(|key| !self.holders[key].has_ended) {
                return Some(key);
            }
            // The waiters for one id all wait for the same holders, so the first stands for the rest.
            let blocked = LazyCell::new(|| self.blocked_by(waiter.claimant()));
            for (_, others) in
                overlapping(&self.waiters_by_id, &waiter.id, waiter.exclusion.is_path)
            {
                let first = self.ahead_of(waiter, others).find(|it| !blocked.contains(it));
                if let Some(first) = first
                    && seen.insert(first)
                {
                    places.push(first);
                }
            }
        }
        None
    }

    /// Returns a holder that has died, and whose handover this waiter is waiting for.
    pub fn exiting_holder(&self, place: Place) -> Option<SessionKey> {
        let waiter = &self.waiters[&place];
        let of_same_id = self.holders_by_id.get(&waiter.id).into_iter().flatten().copied();
        let mut keys = of_same_id.chain(self.holders_of_other_paths(waiter));
        keys.find(|key| self.holders[key].has_ended)
    }

    fn free_slots(&self, waiter: &ClaimWaiter) -> usize {
        let slots = waiter.exclusion.slot_count();
        let Some(keys) = self.holders_by_id.get(&waiter.id) else { return slots.into() };
        // A dead holder took the claim with another number of slots, which holds until its handover.
        if keys.iter().any(|key| self.holders[key].exclusion.slot_count() != slots) {
            return 0;
        }
        usize::from(slots).saturating_sub(keys.len())
    }

    /// Returns the other claimants' claims on the paths above and below the waiter's.
    fn holders_of_other_paths(&self, waiter: &ClaimWaiter) -> impl Iterator<Item = SessionKey> {
        let ids = overlapping(&self.holders_by_id, &waiter.id, waiter.exclusion.is_path);
        let keys = ids.filter(|(id, _)| **id != waiter.id).flat_map(|(_, keys)| keys).copied();
        keys.filter(|key| {
            let holder = &self.holders[key];
            holder.exclusion.is_path && holder.claimant() != Some(waiter.claimant())
        })
    }

    /// Returns those of `places` that have arrived before the waiter, and that compete with it.
    fn ahead_of(
        &self,
        waiter: &ClaimWaiter,
        places: &BTreeSet<Place>,
    ) -> impl Iterator<Item = Place> {
        places.range(..waiter.place).copied().filter(|place| {
            let other = &self.waiters[place];
            other.claimant() != waiter.claimant()
                && (other.id == waiter.id || other.exclusion.is_path)
        })
    }

    /// Returns the waiters that wait for something which this claimant holds. That includes those who
    /// wait behind such a waiter, or for something that such a waiter holds.
    fn blocked_by(&self, claimant: ClaimantId) -> BTreeSet<Place> {
        let mut blocked = BTreeSet::new();
        let mut claimants = BTreeSet::from([claimant]);
        let mut obstacles = self.holdings_of(claimant);
        // The search behind an obstacle also covers each later one for the same claim.
        let mut searched = BTreeMap::new();
        while let Some(Obstacle { place, id, is_path }) = obstacles.pop_first() {
            if searched.get(&(id, is_path)).is_some_and(|earlier| *earlier <= place) {
                continue;
            }
            searched.insert((id, is_path), place);
            for (_, places) in overlapping(&self.waiters_by_id, id, is_path) {
                for &later in places.range((Excluded(place), Unbounded)) {
                    let waiter = &self.waiters[&later];
                    let is_path = waiter.exclusion.is_path;
                    if blocked.contains(&later) || (*waiter.id != *id && !is_path) {
                        continue;
                    }
                    blocked.insert(later);
                    obstacles.insert(Obstacle { place: later, id: &waiter.id, is_path });
                    if claimants.insert(waiter.claimant()) {
                        obstacles.extend(self.holdings_of(waiter.claimant()));
                    }
                }
            }
        }
        blocked
    }

    /// Returns the claims that this claimant holds.
    fn holdings_of(&self, claimant: ClaimantId) -> BTreeSet<Obstacle<'_>> {
        let mut obstacles = BTreeSet::new();
        for key in entries_of(&self.holders_by_claimant, claimant) {
            let holder = &self.holders[&key];
            obstacles.insert(Obstacle {
                place: 0,
                id: &holder.id,
                is_path: holder.exclusion.is_path,
            });
        }
        obstacles
    }
}

/// A holder or a waiter, which blocks the overlapping waiters that come after it. A holder is ahead of them
/// all, so its place is 0.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Obstacle<'a> {
    place: Place,
    id: &'a str,
    is_path: bool,
}

/// Returns the entry for `id`. For a claim on a path, the entries above and below that follow.
fn overlapping<'a>(
    map: &'a ById,
    id: &str,
    is_path: bool,
) -> impl Iterator<Item = (&'a ArcStr, &'a BTreeSet<u64>)> + use<'a> {
    let mut found = Vec::from_iter(map.get_key_value(id));
    let mut below = None;
    if is_path && !map.is_empty() {
        found.extend(ids_above(id).filter_map(|above| map.get_key_value(above)));
        let prefix = prefix_below(id);
        let from_prefix = map.range::<str, _>((Excluded(prefix.as_str()), Unbounded));
        below = Some(from_prefix.take_while(move |(other, _)| other.starts_with(&prefix)));
    }
    found.into_iter().chain(below.into_iter().flatten())
}

/// Returns a claimant's session keys, or its places.
fn entries_of(
    index: &BTreeSet<(ClaimantId, u64)>,
    claimant: ClaimantId,
) -> impl Iterator<Item = u64> {
    index.range((claimant, 0)..=(claimant, u64::MAX)).map(|(_, number)| *number)
}

fn remove_from(map: &mut ById, id: &str, number: u64) {
    let Some(numbers) = map.get_mut(id) else { return };
    numbers.remove(&number);
    if numbers.is_empty() {
        map.remove(id);
    }
}
