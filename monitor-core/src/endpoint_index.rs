//! Which sessions have their socket at which name, across all the users of a registry.
//!
//! An unbound socket file may be one that another session's owner is about to bind again. So the session
//! of a record or a claim "guards" its socket's name, and nobody else may remove the file. It does so
//! until it has dealt with that file, even after its owner's death. Root's records can name any user's
//! socket, so this is the one table that the users' engines share. The driver holds it behind a lock.

use alloc::vec::Vec;
use core::ops::RangeInclusive;

use crate::{CompactMap, SessionKey};

/// A uid, and a session of that user's engine.
pub type UserSession = (u32, SessionKey);

/// `Name` identifies a directory entry, whichever path leads to it.
pub struct EndpointIndex<Name> {
    /// The value says whether the session guards the name.
    sessions: CompactMap<(Name, UserSession), bool>,
}

impl<Name> Default for EndpointIndex<Name> {
    fn default() -> Self {
        Self { sessions: CompactMap::default() }
    }
}

impl<Name: Copy + Ord> EndpointIndex<Name> {
    pub fn insert(&mut self, name: Name, session: UserSession, guards: bool) {
        self.sessions.insert((name, session), guards);
    }

    pub fn remove(&mut self, name: Name, session: UserSession) {
        self.sessions.remove(&(name, session));
    }

    /// Names sort by their directory, so a range can stand for one whole directory.
    pub fn sessions_at(&self, names: RangeInclusive<Name>) -> Vec<UserSession> {
        let first = (*names.start(), (0, 0));
        let last = (*names.end(), (u32::MAX, SessionKey::MAX));
        self.sessions.range(first..=last).map(|((_, session), _)| *session).collect()
    }

    /// Whether a session other than `except` guards a socket file that belongs to `uid`. Only that
    /// user's sessions and root's count. Otherwise anyone could keep others' dead sockets in place.
    pub fn is_guarded(&self, name: Name, uid: u32, except: Option<UserSession>) -> bool {
        [uid, 0].into_iter().any(|user| {
            let first = (name, (user, 0));
            let last = (name, (user, SessionKey::MAX));
            let mut sessions = self.sessions.range(first..=last);
            sessions.any(|((_, session), guards)| *guards && Some(*session) != except)
        })
    }
}
