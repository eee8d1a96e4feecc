//! Every session as of the latest event.

use std::{
    borrow::Borrow,
    cmp::Ordering,
    collections::{BTreeSet, HashMap, VecDeque},
    num::NonZeroU64,
    ops::Bound::{Included, Unbounded},
    sync::Arc,
    time::Instant,
};

use presenced_api::{View, text::digest};

use super::Row;

/// How many ids are remembered beyond that, to name a later session's predecessor.
const LINEAGE_LIMIT: usize = 50_000;

/// The uid comes first, so that no user's question walks another's sessions.
type RowKey<'a> = (u32, &'a str, &'a str, u64);

/// Lets a set of rows be searched by key, with no copy of each key beside its row.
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
    pub lineage: HashMap<u64, u64>,
}

fn name_digest(view: &View) -> u64 {
    digest(&[view.registry.as_bytes(), view.id.as_bytes(), &view.uid.to_le_bytes()])
}

impl Table {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    fn onward(&self, uid: u32) -> impl Iterator<Item = &Arc<Row>> {
        let first: &dyn Keyed = &(uid, "", "", 0);
        self.rows.range::<dyn Keyed, _>((Included(first), Unbounded)).map(|entry| &entry.0)
    }

    fn generations<'a>(
        &'a self,
        uid: u32,
        registry: &str,
        id: &str,
    ) -> impl DoubleEndedIterator<Item = &'a Arc<Row>> + use<'a> {
        let (first, last): (&dyn Keyed, &dyn Keyed) =
            (&(uid, registry, id, 0), &(uid, registry, id, u64::MAX));
        self.rows.range::<dyn Keyed, _>((Included(first), Included(last))).map(|entry| &entry.0)
    }

    /// One user, or all who have a session.
    fn users(&self, user: Option<u32>) -> impl Iterator<Item = u32> {
        let first_from = |uid| Some(self.onward(uid).next()?.session.uid);
        let next = move |uid: &u32| first_from(uid.checked_add(1).filter(|_| user.is_none())?);
        std::iter::successors(user.or_else(|| first_from(0)), next)
    }

    pub fn rows(&self, user: Option<u32>) -> impl Iterator<Item = &Arc<Row>> {
        let rows = self.onward(user.unwrap_or(0));
        rows.take_while(move |row| user.is_none_or(|uid| uid == row.session.uid))
    }

    pub fn unfinished(&self, registry: &str, user: Option<u32>) -> impl Iterator<Item = &Arc<Row>> {
        self.rows(user)
            .filter(move |row| row.memory.finished.is_none() && *row.session.registry == *registry)
    }

    pub fn named(
        &self,
        registry: &Arc<str>,
        id: &Arc<str>,
        user: Option<u32>,
    ) -> impl Iterator<Item = &Arc<Row>> {
        self.users(user).flat_map(move |uid| self.generations(uid, registry, id))
    }

    pub fn get(&self, view: &View) -> Option<&Arc<Row>> {
        self.rows.get::<dyn Keyed>(view).map(|entry| &entry.0)
    }

    pub fn predecessor(&self, view: &View) -> Option<NonZeroU64> {
        let latest = self
            .generations(view.uid, &view.registry, &view.id)
            .next_back()
            .map(|row| row.session.generation);
        latest.max(self.lineage.get(&name_digest(view)).copied()).and_then(NonZeroU64::new)
    }

    pub fn put(&mut self, row: Arc<Row>) {
        let earlier = self.rows.replace(Entry(row.clone()));
        let is_queued = earlier.is_some_and(|Entry(row)| row.memory.finished.is_some());
        if let Some(finished) = row.memory.finished.filter(|_| !is_queued) {
            let due = Instant::now() + presenced_api::AFTERLIFE.saturating_sub(finished.age());
            self.finished.entry(row.session.uid).or_default().push_back((due, row));
        }
    }

    /// Forgets finished sessions whose time is up, and a user's oldest beyond `per_user`.
    pub fn expire(&mut self, per_user: usize) {
        let now = Instant::now();
        self.finished.retain(|_, queue| {
            while queue.len() > per_user || queue.front().is_some_and(|(due, _)| *due <= now) {
                let Some((_, row)) = queue.pop_front() else { break };
                self.rows.remove::<dyn Keyed>(&row.session);
                let latest = self.lineage.entry(name_digest(&row.session)).or_default();
                *latest = row.session.generation.max(*latest);
            }
            !queue.is_empty()
        });
        if self.lineage.len() > 2 * LINEAGE_LIMIT {
            let mut generations: Vec<u64> = self.lineage.values().copied().collect();
            let surplus = generations.len() - LINEAGE_LIMIT;
            let oldest_kept = *generations.select_nth_unstable(surplus).1;
            self.lineage.retain(|_, generation| *generation >= oldest_kept);
        }
    }
}
