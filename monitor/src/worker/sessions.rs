//! A worker's sessions, and the ways to find one.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::RangeInclusive,
    path::Path,
    sync::Arc,
};

use super::session::Session;
use crate::{
    registry::tree::{Lease, under},
    sources::Key,
    sys::dir::Place,
    text::digest,
};

#[derive(Default)]
pub struct Sessions {
    all: BTreeMap<Key, Box<Session>>,
    last_key: Key,
    by_path: BTreeMap<Arc<Path>, Key>,
    by_place: BTreeSet<(Place, Key)>,
    by_id: BTreeSet<(u64, Key)>,
    per_user: HashMap<u32, usize>,
}

fn id_digest(id: &str) -> u64 {
    digest(&[id.as_bytes()])
}

impl Sessions {
    pub fn add(&mut self, make: impl FnOnce(Key) -> Session) -> &mut Session {
        self.last_key += 1;
        let session = make(self.last_key);
        if session.holds_path
            && let Some(earlier) = self.by_path.insert(session.path.clone(), session.key)
            && let Some(earlier) = self.all.get_mut(&earlier)
        {
            earlier.holds_path = false;
        }
        self.by_id.insert((id_digest(&session.claim.id), session.key));
        *self.per_user.entry(session.uid).or_default() += 1;
        self.all.entry(session.key).or_insert(Box::new(session))
    }

    /// Takes a session out for a look. It is then put back or forgotten.
    pub fn take(&mut self, key: Key) -> Option<Box<Session>> {
        self.all.remove(&key)
    }

    pub fn put_back(&mut self, session: Box<Session>) {
        self.all.insert(session.key, session);
    }

    pub fn forget(&mut self, session: &mut Session) {
        self.release_path(session);
        self.set_place(session, None);
        self.by_id.remove(&(id_digest(&session.claim.id), session.key));
        self.per_user.entry(session.uid).and_modify(|count| *count -= 1);
    }

    pub fn release_path(&mut self, session: &mut Session) {
        if std::mem::take(&mut session.holds_path) {
            self.by_path.remove(&session.path);
        }
    }

    pub fn set_place(&mut self, session: &mut Session, place: Option<(Place, Lease)>) {
        if let Some((old, _)) = std::mem::replace(&mut session.place, place) {
            self.by_place.remove(&(old, session.key));
        }
        self.by_place.extend(session.place.as_ref().map(|(new, _)| (*new, session.key)));
    }

    pub fn get(&self, key: Key) -> Option<&Session> {
        self.all.get(&key).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, key: Key) -> Option<&mut Session> {
        self.all.get_mut(&key).map(Box::as_mut)
    }

    pub fn keys(&self) -> Vec<Key> {
        self.all.keys().copied().collect()
    }

    pub fn count_of(&self, uid: u32) -> usize {
        self.per_user.get(&uid).copied().unwrap_or(0)
    }

    pub fn at_path(&self, path: &Path) -> Option<Key> {
        self.by_path.get(path).copied()
    }

    pub fn under(&self, root: &Arc<Path>) -> Vec<Key> {
        under(&self.by_path, root).map(|(_, key)| *key).collect()
    }

    /// Those whose endpoint is at one of these places.
    pub fn at_places(&self, places: RangeInclusive<Place>) -> impl Iterator<Item = &Session> {
        let range = (*places.start(), 0)..=(*places.end(), Key::MAX);
        self.by_place.range(range).filter_map(|(_, key)| self.get(*key))
    }

    /// Whether a record stands between a socket of `uid` and its removal. No other user's does.
    pub fn is_named(&self, place: Place, uid: u32) -> bool {
        self.at_places(place..=place).any(|s| s.names_endpoint() && (s.uid == uid || s.uid == 0))
    }

    /// Those with this id, of one user or of all.
    pub fn with_id(&self, id: &str, uid: Option<u32>) -> Vec<Key> {
        let range = self.by_id.range((id_digest(id), 0)..=(id_digest(id), Key::MAX));
        let sessions = range.filter_map(|(_, key)| self.get(*key));
        let fits = |s: &&Session| {
            *s.claim.id == *id && uid.is_none_or(|uid| uid == s.uid) && !s.is_quiet()
        };
        sessions.filter(fits).map(|session| session.key).collect()
    }
}
