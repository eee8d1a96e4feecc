//! Every host's sessions.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use presenced_api::{State, Time, View};

/// How long an ended session can be looked up, and how many can.
const AFTERLIFE: Duration = Duration::from_secs(600);
const ENDED_LIMIT: usize = 100_000;

/// The uid comes first, so that no user's question walks another's sessions.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowKey {
    pub uid: u32,
    pub registry: Arc<str>,
    pub id: Arc<str>,
    pub host: Arc<str>,
    pub generation: u64,
}

pub struct Row {
    pub host: Arc<str>,
    /// As its host last said, whether or not that is reachable.
    pub session: View,
}

impl Row {
    pub fn key(&self) -> RowKey {
        let View { uid, registry, id, generation, .. } = &self.session;
        let (registry, id, host) = (registry.clone(), id.clone(), self.host.clone());
        RowKey { uid: *uid, registry, id, host, generation: *generation }
    }

    pub fn has_ended(&self) -> bool {
        self.session.state == State::Dead
    }
}

#[derive(Default)]
pub struct Table {
    rows: BTreeMap<RowKey, Arc<Row>>,
    /// Oldest first.
    ended: VecDeque<(Time, RowKey)>,
}

impl Table {
    pub fn get(&self, key: &RowKey) -> Option<&Arc<Row>> {
        self.rows.get(key)
    }

    pub fn put(&mut self, row: Row) {
        let (key, has_ended) = (row.key(), row.has_ended());
        let earlier = self.rows.insert(key.clone(), row.into());
        if has_ended && !earlier.is_some_and(|row| row.has_ended()) {
            self.ended.push_back((Time::now(), key));
        }
    }

    pub fn expire(&mut self) {
        let mut surplus = self.ended.len().saturating_sub(ENDED_LIMIT);
        while let Some((_, key)) =
            self.ended.pop_front_if(|(time, _)| surplus > 0 || time.age() > AFTERLIFE)
        {
            surplus = surplus.saturating_sub(1);
            // A monitor that has lost its state may have given the same generation again.
            if self.get(&key).is_some_and(|row| row.has_ended()) {
                self.rows.remove(&key);
            }
        }
    }

    pub fn drop_host(&mut self, host: &str) {
        self.rows.retain(|key, row| *key.host != *host || row.has_ended());
    }

    /// One user's, or all.
    pub fn rows(&self, user: Option<u32>) -> impl Iterator<Item = &Arc<Row>> {
        let rows = self.rows.range(RowKey { uid: user.unwrap_or(0), ..RowKey::default() }..);
        rows.take_while(move |(key, _)| user.is_none_or(|uid| uid == key.uid)).map(|(_, row)| row)
    }

    /// A host's that have not ended.
    pub fn living_on<'a>(&'a self, host: &'a str) -> impl Iterator<Item = &'a Arc<Row>> {
        self.rows.values().filter(move |row| *row.host == *host && !row.has_ended())
    }

    pub fn named(&self, registry: &str, id: &str, user: Option<u32>) -> Vec<&Arc<Row>> {
        let first_from =
            |uid| Some(self.rows.range(RowKey { uid, ..RowKey::default() }..).next()?.0.uid);
        let next = |uid: &u32| first_from(uid.checked_add(1).filter(|_| user.is_none())?);
        let of_user = |uid| {
            let first =
                RowKey { uid, registry: registry.into(), id: id.into(), ..RowKey::default() };
            let is_named =
                move |key: &RowKey| (key.uid, &*key.registry, &*key.id) == (uid, registry, id);
            self.rows.range(first..).take_while(move |(key, _)| is_named(key)).map(|(_, row)| row)
        };
        std::iter::successors(user.or_else(|| first_from(0)), next).flat_map(of_user).collect()
    }
}
