//! Every host's sessions.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use presenced_api::{AFTERLIFE, State, Time, View, text::json_line};

/// How much JSON each user's ended sessions may come to.
const ENDED_BYTES_LIMIT: usize = 16 << 20;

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
    /// By uid.
    ended: BTreeMap<u32, Ended>,
}

#[derive(Default)]
struct Ended {
    /// Oldest first, each with its size.
    queue: VecDeque<(Time, RowKey, usize)>,
    bytes: usize,
}

impl Table {
    pub fn get(&self, key: &RowKey) -> Option<&Arc<Row>> {
        self.rows.get(key)
    }

    pub fn put(&mut self, row: Row) {
        let key = row.key();
        if row.has_ended() && !self.get(&key).is_some_and(|earlier| earlier.has_ended()) {
            let (ended, size) =
                (self.ended.entry(key.uid).or_default(), json_line(&row.session).len());
            ended.queue.push_back((Time::now(), key.clone(), size));
            ended.bytes += size;
        }
        self.rows.insert(key, row.into());
    }

    pub fn expire(&mut self) {
        self.ended.retain(|_, Ended { queue, bytes }| {
            while let Some((_, key, size)) = queue
                .pop_front_if(|(time, ..)| *bytes > ENDED_BYTES_LIMIT || time.age() > AFTERLIFE)
            {
                *bytes -= size;
                // A monitor that has lost its state may have given the same generation again.
                if self.rows.get(&key).is_some_and(|row| row.has_ended()) {
                    self.rows.remove(&key);
                }
            }
            !queue.is_empty()
        });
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
