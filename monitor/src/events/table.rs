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

type RowKey = (Arc<str>, Arc<str>, u32, u64);

#[derive(Default)]
pub struct Table {
    rows: BTreeMap<RowKey, Arc<Row>>,
    /// Each user's finished sessions, oldest first, with the time that each is forgotten.
    finished: HashMap<u32, VecDeque<(Instant, Arc<Row>)>>,
    /// From the digest of a forgotten session's name to its generation.
    pub lineage: HashMap<u64, u64>,
}

fn key(view: &View) -> RowKey {
    (view.registry.clone(), view.id.clone(), view.uid, view.generation)
}

fn name_digest(view: &View) -> u64 {
    digest(&[view.registry.as_bytes(), view.id.as_bytes(), &view.uid.to_le_bytes()])
}

impl Table {
    pub fn len(&self) -> usize {
        self.rows.len() + self.lineage.len()
    }

    pub fn rows(&self) -> impl Iterator<Item = &Arc<Row>> {
        self.rows.values()
    }

    pub fn named(&self, registry: &Arc<str>, id: &Arc<str>) -> impl Iterator<Item = &Arc<Row>> {
        let bound = |uid, generation| (registry.clone(), id.clone(), uid, generation);
        self.rows.range(bound(0, 0)..=bound(u32::MAX, u64::MAX)).map(|(_, row)| row)
    }

    pub fn get(&self, view: &View) -> Option<&Arc<Row>> {
        self.rows.get(&key(view))
    }

    pub fn predecessor(&self, view: &View) -> Option<u64> {
        let bound = |generation| (view.registry.clone(), view.id.clone(), view.uid, generation);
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
