//! The engine's sessions, and the indexes that find them by path and by id.

use alloc::{sync::Arc, vec::Vec};

use super::probe_order;
use crate::{CompactMap, FilePath, Policy, Session, path};

/// A `SessionKey` names one session of one engine. Keys count up from 1 and are never reused.
pub type SessionKey = u64;

/// A session, with what the engine notes about it.
pub(super) struct Entry {
    pub session: Session,
    /// Some source will report its owner's exit.
    pub sees_exit: bool,
    /// Some source will report the close of its socket.
    pub sees_close: bool,
    /// The kernel has reported on it since it was last announced, so it is probably dying. When its
    /// timer fires, it is then checked at once and not in the queue.
    pub has_hint: bool,
    /// No listing has shown its file since the configuration was last read.
    pub awaits_listing: bool,
    /// What the driver was last told of [`Session::guards_endpoint`].
    pub guards_endpoint: bool,
}

#[derive(Default)]
pub(super) struct SessionTable {
    entries: CompactMap<SessionKey, Entry>,
    last_key: SessionKey,
    by_path: CompactMap<FilePath, SessionKey>,
    /// The number is the hash of the id, which never changes during a session.
    by_id: CompactMap<(u64, SessionKey), ()>,
    /// How many of the sessions are of a kind that users see, which includes a program's hidden records. The
    /// rest are stray sockets and detached records.
    shown_count: usize,
    /// The few policies that are in use, so that a session needs no copy of its own.
    policies: Vec<Arc<Policy>>,
}

impl SessionTable {
    pub fn add(&mut self, session: Session) -> SessionKey {
        self.last_key += 1;
        let key = self.last_key;
        // Two stored sessions can have one path. The newer is restored first, and keeps it.
        if session.holds_path() && self.at_path(session.path()).is_none() {
            self.by_path.insert(session.path().clone(), key);
        }
        self.by_id.insert((path::hash(session.info().id.as_bytes()), key), ());
        if session.kind().can_be_shown() {
            self.shown_count += 1;
        }
        let entry = Entry {
            guards_endpoint: session.guards_endpoint(),
            session,
            sees_exit: false,
            sees_close: false,
            has_hint: false,
            awaits_listing: false,
        };
        self.entries.insert(key, entry);
        key
    }

    pub fn remove(&mut self, key: SessionKey) {
        self.release_path(key);
        let Some(entry) = self.entries.remove(&key) else { return };
        self.by_id.remove(&(path::hash(entry.session.info().id.as_bytes()), key));
        if entry.session.kind().can_be_shown() {
            self.shown_count -= 1;
        }
    }

    /// Frees the session's path for a successor. The session itself may stay for its socket.
    pub fn release_path(&mut self, key: SessionKey) {
        let Some(entry) = self.entries.get(&key) else { return };
        if self.by_path.get(entry.session.path()) == Some(&key) {
            self.by_path.remove(entry.session.path());
        }
    }

    pub fn share_policy(&mut self, policy: Policy) -> Arc<Policy> {
        if let Some(shared) = self.policies.iter().find(|shared| ***shared == policy) {
            return shared.clone();
        }
        self.policies.retain(|shared| Arc::strong_count(shared) > 1);
        let shared = Arc::new(policy);
        self.policies.push(shared.clone());
        shared
    }

    pub fn entry(&self, key: SessionKey) -> Option<&Entry> {
        self.entries.get(&key)
    }

    pub fn entry_mut(&mut self, key: SessionKey) -> Option<&mut Entry> {
        self.entries.get_mut(&key)
    }

    pub fn get(&self, key: SessionKey) -> Option<&Session> {
        Some(&self.entry(key)?.session)
    }

    pub fn iter(&self) -> impl Iterator<Item = (SessionKey, &Session)> {
        self.entries.iter().map(|(key, entry)| (*key, &entry.session))
    }

    pub fn entries_mut(&mut self) -> impl Iterator<Item = (SessionKey, &mut Entry)> {
        self.entries.iter_mut().map(|(key, entry)| (*key, entry))
    }

    pub fn keys(&self) -> Vec<SessionKey> {
        self.entries.keys().copied().collect()
    }

    pub fn keys_in_probe_order(&self) -> Vec<SessionKey> {
        let mut keys = self.keys();
        probe_order::sort(&mut keys, self);
        keys
    }

    pub fn keys_after(&self, key: SessionKey) -> impl Iterator<Item = SessionKey> {
        self.entries.iter_from(&(key + 1)).map(|(key, _)| *key)
    }

    pub fn last_key(&self) -> SessionKey {
        self.last_key
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn shown_count(&self) -> usize {
        self.shown_count
    }

    pub fn at_path(&self, path: &[u8]) -> Option<SessionKey> {
        self.by_path.get(path).copied()
    }

    /// Returns the sessions whose own file is at or below `root`. That is the record, or the socket of
    /// a session that has no record.
    pub fn under(&self, root: &[u8]) -> Vec<SessionKey> {
        path::under(root, |first| self.by_path.iter_from(first)).map(|(_, key)| *key).collect()
    }

    /// Returns the sessions that users know by this id, oldest first.
    pub fn with_id(&self, id: &str) -> Vec<SessionKey> {
        let hash = path::hash(id.as_bytes());
        let mut keys = Vec::new();
        for ((_, key), ()) in self.by_id.range((hash, 0)..=(hash, SessionKey::MAX)) {
            if self.get(*key).is_some_and(|it| *it.info().id == *id && it.is_shown()) {
                keys.push(*key);
            }
        }
        keys
    }
}
