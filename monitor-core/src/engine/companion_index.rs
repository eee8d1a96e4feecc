//! Which sessions have which companion files.
//!
//! Two records can have the same companion, as `a.json` and `a.pid` both have `a.lock` under the
//! template `{stem}.lock`. The death of one must not take the file from the other.
//!
//! A glob is entered under its path up to the first wildcard. So a look-up tries each beginning of a
//! file's name, and whatever it finds must be confirmed with [`has_companion`].

use alloc::{
    collections::{BTreeMap, BTreeSet},
    vec::Vec,
};

use crate::{FilePath, Role, Rules, SessionKey, path};

/// Whether `companion` goes with this record or socket, by its name or by a glob.
pub(super) fn has_companion(rules: &dyn Rules, role: Role, file: &[u8], companion: &[u8]) -> bool {
    rules.companions_of(role, file).iter().any(|path| **path == *companion)
        || rules.matches_companion_glob(role, file, companion)
}

/// What the engine knows about other sessions that may have the same companion. `hold.rs` and
/// `leftovers.rs` each decide from this whether to wait, to keep the file or to remove it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum OtherSessions {
    None,
    /// The file is another session's record or companion, or may be one in another registry.
    Some,
    /// No session that has been found has it, but the first scan is not over.
    NotScanned,
    /// No session that has been found has it, but files that were skipped are being listed again.
    BeingListed,
    /// No session that has been found has it, but some records are still to be read.
    RecordsQueued,
    /// No session that has been found has it, but some records may never be read.
    Unknown,
}

/// Paths are kept as hashes. A collision only keeps a file that could have gone.
#[derive(Default)]
pub(super) struct CompanionIndex {
    by_path: BTreeSet<(u64, SessionKey)>,
    by_session: BTreeMap<SessionKey, Vec<u64>>,
    /// These belong to files that will not become sessions.
    unread: BTreeSet<u64>,
    /// These are the hashes of those files' globs, each up to its first wildcard.
    unread_prefixes: BTreeSet<u64>,
    is_incomplete: bool,
}

impl CompanionIndex {
    /// Replaces the companions, and the beginnings of globs, that are listed for this session.
    pub fn set(&mut self, key: SessionKey, companions: &[FilePath]) {
        self.remove(key);
        if companions.is_empty() {
            return;
        }
        let hashes: Vec<_> = companions.iter().map(|companion| path::hash(companion)).collect();
        self.by_path.extend(hashes.iter().map(|hash| (*hash, key)));
        self.by_session.insert(key, hashes);
    }

    pub fn remove(&mut self, key: SessionKey) {
        for hash in self.by_session.remove(&key).unwrap_or_default() {
            self.by_path.remove(&(hash, key));
        }
    }

    /// Notes the companions of a record or socket that will not be read, because the monitor is stopping.
    pub fn add_unread(&mut self, rules: &dyn Rules, role: Role, file: &[u8]) {
        self.unread.extend(rules.companions_of(role, file).iter().map(|it| path::hash(it)));
        let prefixes = rules.companion_glob_prefixes(role, file);
        self.unread_prefixes.extend(prefixes.iter().map(|it| path::hash(it)));
    }

    /// Notes that the monitor is stopping, and will never learn even the names of some records.
    pub fn mark_incomplete(&mut self) {
        self.is_incomplete = true;
    }

    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    pub fn belongs_to_unread_file(&self, companion: &[u8]) -> bool {
        self.unread.contains(&path::hash(companion))
            || path::hashes_of_prefixes(companion).any(|hash| self.unread_prefixes.contains(&hash))
    }

    /// Returns the sessions that may have this companion. Some may have no more use for it.
    pub fn sessions_with(&self, companion: &[u8]) -> BTreeSet<SessionKey> {
        let mut keys = BTreeSet::new();
        for hash in path::hashes_of_prefixes(companion) {
            keys.extend(
                self.by_path.range((hash, 0)..=(hash, SessionKey::MAX)).map(|(_, key)| key),
            );
        }
        keys
    }
}
