//! The table of all sessions, as of the latest event.
//!
//! The API answers from it, and a worker that starts finds its stored sessions in it. An ended
//! session stays for ten minutes. After that only its id and generation are kept, so that the next
//! session with that id can name its predecessor. The table also has the waiters for claims, and each
//! claim's last holder.

use std::{
    borrow::Borrow,
    cmp::Ordering,
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    num::NonZeroU64,
    ops::Bound::{Included, Unbounded},
    sync::Arc,
    time::Instant,
};

use arcstr::ArcStr;
use presenced_api::{LastHolder, State, View, text::digest};
use presenced_core::ids_above;

use super::{
    Row, WaiterRow,
    last_holders::{EndedClaim, LastHolders},
    queue::WaiterKey,
};

/// At least this many ids of forgotten sessions are kept, and at most twice as many.
const FORGOTTEN_IDS: usize = 50_000;

/// A uid, a registry, an id and a generation. The uid comes first, so that a request about one
/// user's sessions never walks past another's.
type RowKey<'a> = (u32, &'a str, &'a str, u64);

/// This trait lets the set of rows be searched by key. A map would need a copy of each key beside
/// its row, which costs memory for every session.
trait Keyed {
    fn key(&self) -> RowKey<'_>;
}

impl Keyed for RowKey<'_> {
    fn key(&self) -> RowKey<'_> {
        *self
    }
}

impl Keyed for View {
    fn key(&self) -> RowKey<'_> {
        (self.uid, &self.registry, &self.id, self.generation)
    }
}

/// A row in the set, ordered by its key.
struct Entry(Arc<Row>);

impl Entry {
    fn key(&self) -> RowKey<'_> {
        self.0.session.key()
    }
}

impl<'a> Borrow<dyn Keyed + 'a> for Entry {
    fn borrow(&self) -> &(dyn Keyed + 'a) {
        &self.0.session
    }
}

macro_rules! order_by_key {
    ($($type:ty),*) => {$(
        impl Ord for $type {
            fn cmp(&self, other: &Self) -> Ordering {
                self.key().cmp(&other.key())
            }
        }
        impl PartialOrd for $type {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }
        impl PartialEq for $type {
            fn eq(&self, other: &Self) -> bool {
                self.key() == other.key()
            }
        }
        impl Eq for $type {}
    )*};
}

order_by_key!(Entry, dyn Keyed + '_);

#[derive(Default)]
pub struct Table {
    rows: BTreeSet<Entry>,
    /// Each user's finished sessions, oldest first, with the time that each is forgotten.
    finished: HashMap<u32, VecDeque<(Instant, Arc<Row>)>>,
    /// From the digest of a forgotten session's name to its generation.
    forgotten_ids: HashMap<u64, u64>,
    /// How many sessions have been forgotten since the start.
    forgotten: u64,
    waiters: BTreeMap<WaiterKey, Arc<WaiterRow>>,
    pub(super) last_holders: LastHolders,
}

/// A copy of the table, which is what `sessions.jsonl` stores.
#[derive(Default)]
pub struct Snapshot {
    pub rows: Vec<Arc<Row>>,
    pub forgotten_ids: Vec<(u64, u64)>,
    pub waiters: Vec<Arc<WaiterRow>>,
    pub last_holders: Vec<Arc<EndedClaim>>,
    /// How many sessions had been forgotten since the start.
    pub forgotten: u64,
}

/// The counts from which the writer decides whether `sessions.jsonl` is worth compacting.
#[derive(Clone, Copy)]
pub struct TableSize {
    /// This counts the sessions, the waiters and the last holders.
    pub rows: u64,
    pub forgotten_ids: u64,
    /// How many sessions have been forgotten since the start.
    pub forgotten: u64,
}

fn name_digest(view: &View) -> u64 {
    digest(&[view.registry.as_bytes(), view.id.as_bytes(), &view.uid.to_le_bytes()])
}

impl Table {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Returns the rows of this uid and of every higher one.
    fn rows_from(&self, uid: u32) -> impl Iterator<Item = &Arc<Row>> {
        let first: &dyn Keyed = &(uid, "", "", 0);
        self.rows.range::<dyn Keyed, _>((Included(first), Unbounded)).map(|entry| &entry.0)
    }

    /// Returns one user's sessions with this name, oldest first.
    fn generations<'a>(
        &'a self,
        uid: u32,
        registry: &str,
        id: &str,
    ) -> impl DoubleEndedIterator<Item = &'a Arc<Row>> + use<'a> {
        let first: &dyn Keyed = &(uid, registry, id, 0);
        let last: &dyn Keyed = &(uid, registry, id, u64::MAX);
        self.rows.range::<dyn Keyed, _>((Included(first), Included(last))).map(|entry| &entry.0)
    }

    /// Returns `user`, or for `None` every uid that has a session.
    fn users(&self, user: Option<u32>) -> impl Iterator<Item = u32> {
        let first_uid_from = |uid| self.rows_from(uid).next().map(|row| row.session.uid);
        let next_uid = move |uid: &u32| match user {
            Some(_) => None,
            None => first_uid_from(uid.checked_add(1)?),
        };
        std::iter::successors(user.or_else(|| first_uid_from(0)), next_uid)
    }

    /// Returns one user's rows, or for `None` everyone's.
    pub fn rows(&self, user: Option<u32>) -> impl Iterator<Item = &Arc<Row>> {
        let rows = self.rows_from(user.unwrap_or(0));
        rows.take_while(move |row| user.is_none_or(|uid| uid == row.session.uid))
    }

    /// Returns a registry's sessions that are not over, or whose files are still to be dealt with.
    pub fn unfinished(&self, registry: &str, user: Option<u32>) -> impl Iterator<Item = &Arc<Row>> {
        self.rows(user).filter(move |row| {
            row.memory.finished().is_none() && *row.session.registry == *registry
        })
    }

    /// Returns every generation of the sessions with this name.
    pub fn named(
        &self,
        registry: &ArcStr,
        id: &ArcStr,
        user: Option<u32>,
    ) -> impl Iterator<Item = &Arc<Row>> {
        self.users(user).flat_map(move |uid| self.generations(uid, registry, id))
    }

    pub fn get(&self, view: &View) -> Option<&Arc<Row>> {
        self.rows.get::<dyn Keyed>(view).map(|entry| &entry.0)
    }

    /// Returns the generation of the last session that had the same user and name, and the same slot.
    pub fn predecessor(&self, view: &View) -> Option<NonZeroU64> {
        if let Some(slot) = view.slot {
            return NonZeroU64::new(
                self.last_holders.of_slot(view.uid, &view.id, slot)?.generation,
            );
        }
        let latest_row = self.generations(view.uid, &view.registry, &view.id).next_back();
        let in_table = latest_row.map(|row| row.session.generation);
        let forgotten = self.forgotten_ids.get(&name_digest(view)).copied();
        in_table.max(forgotten).and_then(NonZeroU64::new)
    }

    /// Returns how the holder before this claim's ended.
    pub fn last_holder(&self, claim: &View) -> Option<&LastHolder> {
        let row = self.get(claim)?;
        // A claimant that has claimed below a path of its own has been told of those before that.
        let mut first_generation = 0;
        if row.memory.exclusion().is_path {
            for id in ids_above(&claim.id) {
                if let Some(outer) = self.generations(claim.uid, &claim.registry, id).next_back()
                    && outer.session.state != State::Dead
                    && outer.session.generation < claim.generation
                    && outer.memory.exclusion().is_path
                {
                    first_generation = first_generation.max(outer.session.generation);
                }
            }
        }
        self.last_holders.before(row, first_generation)
    }

    /// Returns one user's waiters for claims, or for `None` everyone's, in the order of their arrival.
    pub fn waiters(&self, user: Option<u32>) -> impl Iterator<Item = &Arc<WaiterRow>> {
        let first = (user.unwrap_or(0), 0);
        let last = (user.unwrap_or(u32::MAX), u64::MAX);
        self.waiters.range(first..=last).map(|(_, row)| row)
    }

    /// Returns whether that is a change.
    pub(super) fn set_waiter(&mut self, key: WaiterKey, row: Option<Arc<WaiterRow>>) -> bool {
        let earlier = match &row {
            Some(row) => self.waiters.insert(key, row.clone()),
            None => self.waiters.remove(&key),
        };
        earlier != row
    }

    /// Adds a session's row, or replaces its earlier one.
    pub(super) fn put(&mut self, row: Arc<Row>) {
        if let Some(claim) = EndedClaim::of(&row) {
            self.last_holders.add(Arc::new(claim));
        }
        let earlier = self.rows.replace(Entry(row.clone()));
        let was_finished = earlier.is_some_and(|Entry(row)| row.memory.finished().is_some());
        if let Some(finished) = row.memory.finished()
            && !was_finished
        {
            let due =
                Instant::now() + presenced_api::KEPT_AFTER_ENDING.saturating_sub(finished.age());
            self.finished.entry(row.session.uid).or_default().push_back((due, row));
        }
    }

    pub(super) fn has_finished_sessions(&self) -> bool {
        !self.finished.is_empty()
    }

    /// Forgets the finished sessions whose time is up, and each user's oldest beyond `per_user`.
    pub(super) fn expire(&mut self, per_user: usize, now: Instant) {
        for queue in self.finished.values_mut() {
            while queue.len() > per_user || queue.front().is_some_and(|(due, _)| *due <= now) {
                let Some((_, row)) = queue.pop_front() else { break };
                self.rows.remove::<dyn Keyed>(&row.session);
                let latest = self.forgotten_ids.entry(name_digest(&row.session)).or_default();
                *latest = row.session.generation.max(*latest);
                self.forgotten += 1;
            }
        }
        self.finished.retain(|_, queue| !queue.is_empty());
        if self.forgotten_ids.len() > 2 * FORGOTTEN_IDS {
            self.drop_oldest_ids();
        }
    }

    fn drop_oldest_ids(&mut self) {
        let surplus = self.forgotten_ids.len().saturating_sub(FORGOTTEN_IDS);
        if surplus == 0 {
            return;
        }
        let mut generations: Vec<u64> = self.forgotten_ids.values().copied().collect();
        let (_, oldest_kept, _) = generations.select_nth_unstable(surplus);
        self.forgotten_ids.retain(|_, generation| generation >= oldest_kept);
    }

    /// Frees all the memory that the table need not keep.
    pub(super) fn shrink(&mut self) {
        self.drop_oldest_ids();
        self.forgotten_ids.shrink_to_fit();
        self.finished.shrink_to_fit();
        for queue in self.finished.values_mut() {
            queue.shrink_to_fit();
        }
    }

    pub(super) fn size(&self) -> TableSize {
        TableSize {
            rows: (self.rows.len() + self.waiters.len() + self.last_holders.len()) as u64,
            forgotten_ids: self.forgotten_ids.len() as u64,
            forgotten: self.forgotten,
        }
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        Snapshot {
            rows: self.rows(None).cloned().collect(),
            forgotten_ids: self.forgotten_ids.iter().map(|(name, last)| (*name, *last)).collect(),
            waiters: self.waiters.values().cloned().collect(),
            last_holders: self.last_holders.all().cloned().collect(),
            forgotten: self.forgotten,
        }
    }

    /// Adds what an earlier run stored.
    pub(super) fn restore(&mut self, snapshot: Snapshot) {
        self.forgotten_ids.extend(snapshot.forgotten_ids);
        for row in snapshot.waiters {
            self.waiters.insert((row.uid, row.waiter.place), row);
        }
        for claim in snapshot.last_holders {
            self.last_holders.add(claim);
        }
        for row in snapshot.rows {
            self.put(row);
        }
    }
}
