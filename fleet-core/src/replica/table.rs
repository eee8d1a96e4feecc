//! The replica's table of every host's sessions. An ended session stays in it for a while, so that
//! it can still be looked up.
//!
//! The *replica* is this host's copy of what all hosts have published to etcd. A session's
//! *generation* tells it from an earlier one with the same registry and id.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use arcstr::ArcStr;
use presenced_api::{KEPT_AFTER_ENDING, State, Time, View, text::json_line};

/// How much JSON each user's ended sessions may come to.
const ENDED_BYTES_LIMIT: usize = 16 << 20;
/// Even past that limit an ended session stays for this long, so that its waiters see how it ended.
const SHORTEST_STAY: Duration = Duration::from_secs(1);

/// The uid sorts first, so that a request about one user never walks through another user's
/// sessions.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowKey {
    pub uid: u32,
    pub registry: ArcStr,
    pub id: ArcStr,
    pub host: ArcStr,
    pub generation: u64,
}

pub struct Row {
    pub host: ArcStr,
    /// The session as its host last published it, whether or not that host is still reachable.
    pub session: View,
}

impl Row {
    pub fn key(&self) -> RowKey {
        let View { uid, registry, id, generation, .. } = &self.session;
        RowKey {
            uid: *uid,
            registry: registry.clone(),
            id: id.clone(),
            host: self.host.clone(),
            generation: *generation,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.session.state == State::Dead
    }
}

#[derive(Default)]
pub struct Table {
    rows: BTreeMap<RowKey, Arc<Row>>,
    /// The ended sessions that are waiting to be dropped, by uid.
    ended: BTreeMap<u32, Ended>,
}

#[derive(Default)]
struct Ended {
    /// When each session ended, its key, and its size as JSON. The oldest is first.
    queue: VecDeque<(Time, RowKey, usize)>,
    bytes: usize,
}

impl Table {
    pub fn get(&self, key: &RowKey) -> Option<&Arc<Row>> {
        self.rows.get(key)
    }

    pub(crate) fn put(&mut self, row: Row, now: Time) {
        let key = row.key();
        if row.has_ended() && !self.get(&key).is_some_and(|earlier| earlier.has_ended()) {
            let size = json_line(&row.session).len();
            let ended = self.ended.entry(key.uid).or_default();
            ended.queue.push_back((now, key.clone(), size));
            ended.bytes += size;
        }
        self.rows.insert(key, row.into());
    }

    /// Drops the ended sessions that are too old, or that are past their user's limit.
    pub(crate) fn expire(&mut self, now: Time) {
        self.ended.retain(|_, Ended { queue, bytes }| {
            while let Some((_, key, size)) = queue.pop_front_if(|(ended_at, ..)| {
                let age = now.since(*ended_at);
                age > KEPT_AFTER_ENDING || (*bytes > ENDED_BYTES_LIMIT && age > SHORTEST_STAY)
            }) {
                *bytes -= size;
                // A monitor that has lost its state may have given the same generation again.
                if self.rows.get(&key).is_some_and(|row| row.has_ended()) {
                    self.rows.remove(&key);
                }
            }
            !queue.is_empty()
        });
    }

    /// Drops a forgotten host's sessions that had not ended.
    pub(crate) fn drop_host(&mut self, host: &str) {
        self.rows.retain(|key, row| *key.host != *host || row.has_ended());
    }

    /// Returns one user's rows, or with `None` all rows.
    pub fn rows(&self, user: Option<u32>) -> impl Iterator<Item = &Arc<Row>> {
        let rows = self.rows.range(RowKey { uid: user.unwrap_or(0), ..RowKey::default() }..);
        rows.take_while(move |(key, _)| user.is_none_or(|uid| uid == key.uid)).map(|(_, row)| row)
    }

    /// Returns the rows of a host's sessions that have not ended.
    pub fn living_on<'a>(&'a self, host: &'a str) -> impl Iterator<Item = &'a Arc<Row>> {
        self.rows.values().filter(move |row| *row.host == *host && !row.has_ended())
    }

    /// Returns the rows with this registry and id, of one user or with `None` of all users.
    pub fn named(&self, registry: &str, id: &str, user: Option<u32>) -> Vec<&Arc<Row>> {
        let uids = match user {
            Some(uid) => vec![uid],
            None => self.uids(),
        };
        let mut found = Vec::new();
        for uid in uids {
            let first =
                RowKey { uid, registry: registry.into(), id: id.into(), ..RowKey::default() };
            for (key, row) in self.rows.range(first..) {
                if key.uid != uid || *key.registry != *registry || *key.id != *id {
                    break;
                }
                found.push(row);
            }
        }
        found
    }

    /// Returns the uids that have rows. It jumps from each to the next, without visiting their rows.
    fn uids(&self) -> Vec<u32> {
        let mut uids = Vec::new();
        let mut next = Some(0);
        while let Some(uid) = next
            && let Some((key, _)) = self.rows.range(RowKey { uid, ..RowKey::default() }..).next()
        {
            uids.push(key.uid);
            next = key.uid.checked_add(1);
        }
        uids
    }
}
