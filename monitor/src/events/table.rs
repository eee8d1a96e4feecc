//! Every session as of the latest event.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Row, View};
use crate::text::digest;

/// How long an ended session can be looked up once its files are gone.
const AFTERLIFE: Duration = Duration::from_secs(600);
/// How many ids are remembered beyond that, to name a later session's predecessor.
const LINEAGE_LIMIT: usize = 50_000;

/// The uid comes first, so that no user's question walks another's sessions.
type RowKey = (u32, Arc<str>, Arc<str>, u64);

#[derive(Default)]
pub struct Table {
    rows: BTreeMap<RowKey, Arc<Row>>,
    /// Each user's finished sessions, oldest first, with the time that each is forgotten.
    finished: HashMap<u32, VecDeque<(Instant, Arc<Row>)>>,
    /// From the digest of a forgotten session's name to its generation.
    pub lineage: HashMap<u64, u64>,
}

fn key(view: &View) -> RowKey {
    (view.uid, view.registry.clone(), view.id.clone(), view.generation)
}

fn name_digest(view: &View) -> u64 {
    digest(&[view.registry.as_bytes(), view.id.as_bytes(), &view.uid.to_le_bytes()])
}

impl Table {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    fn onward(
        &self,
        uid: u32,
        registry: Arc<str>,
        id: Arc<str>,
    ) -> impl Iterator<Item = &Arc<Row>> {
        self.rows.range((uid, registry, id, 0)..).map(|(_, row)| row)
    }

    /// One user, or all who have a session.
    fn users(&self, user: Option<u32>) -> impl Iterator<Item = u32> {
        let first_from = |uid| Some(self.onward(uid, "".into(), "".into()).next()?.session.uid);
        let next = move |uid: &u32| first_from(uid.checked_add(1).filter(|_| user.is_none())?);
        std::iter::successors(user.or_else(|| first_from(0)), next)
    }

    pub fn rows(&self, user: Option<u32>) -> impl Iterator<Item = &Arc<Row>> {
        let rows = self.onward(user.unwrap_or(0), "".into(), "".into());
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
        self.users(user).flat_map(move |uid| {
            let bound = |generation| (uid, registry.clone(), id.clone(), generation);
            self.rows.range(bound(0)..=bound(u64::MAX)).map(|(_, row)| row)
        })
    }

    pub fn get(&self, view: &View) -> Option<&Arc<Row>> {
        self.rows.get(&key(view))
    }

    pub fn predecessor(&self, view: &View) -> Option<u64> {
        let bound = |generation| (view.uid, view.registry.clone(), view.id.clone(), generation);
        let latest = self.rows.range(bound(0)..=bound(u64::MAX)).next_back().map(|(key, _)| key.3);
        latest.max(self.lineage.get(&name_digest(view)).copied())
    }

    pub fn put(&mut self, row: Arc<Row>) {
        if let Some(finished) = row.memory.finished {
            let due = Instant::now() + AFTERLIFE.saturating_sub(finished.age());
            self.finished.entry(row.session.uid).or_default().push_back((due, row.clone()));
        }
        self.rows.insert(key(&row.session), row);
    }

    /// Forgets finished sessions whose time is up, and a user's oldest beyond `per_user`.
    pub fn expire(&mut self, per_user: usize) {
        let now = Instant::now();
        self.finished.retain(|_, queue| {
            while queue.len() > per_user || queue.front().is_some_and(|(due, _)| *due <= now) {
                let Some((_, row)) = queue.pop_front() else { break };
                self.rows.remove(&key(&row.session));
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
