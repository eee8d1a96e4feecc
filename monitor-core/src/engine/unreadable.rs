//! The files that a registry's globs match, and that cannot be read as sessions. They are left alone,
//! and each is logged once.

use alloc::{
    collections::{BTreeMap, BTreeSet},
    vec::Vec,
};
use core::{ops::Bound, time::Duration};

use super::{companion_index::has_companion, scheduler::Scheduler, timer::Timer};
use crate::{
    Action, Config, FilePath, KeepReason, LoggedFile, Moment, Role, Rules, SessionKey, Unreadable,
    path,
};

/// A file that is being written looks broken for a moment. It is logged if it stays so this long.
const SETTLING_TIME: Duration = Duration::from_secs(1);

struct Entry {
    role: Role,
    problem: Unreadable,
    since: Moment,
    is_logged: bool,
    /// These are the hashes of its companions' paths, and of the beginnings of its globs for them.
    companions: Vec<u64>,
}

#[derive(Default)]
pub(super) struct UnreadableFiles {
    files: BTreeMap<FilePath, Entry>,
    /// The number is the hash of the path of one of that file's companions.
    by_companion: BTreeSet<(u64, FilePath)>,
    /// The periodic check retries a few files at a time, and goes on after this one.
    last_retried: Option<FilePath>,
}

impl UnreadableFiles {
    /// Notes that a file is unreadable now. `session` is set if the file is a known session's record.
    pub fn note(
        &mut self,
        path: &FilePath,
        role: Role,
        problem: Unreadable,
        session: Option<SessionKey>,
        config: &Config,
        scheduler: &mut Scheduler,
    ) {
        let now = scheduler.now();
        let entry = self.files.entry(path.clone()).or_insert_with(|| {
            scheduler.set_timer_after(Timer::File(path.clone(), role), SETTLING_TIME);
            Entry {
                role,
                problem: problem.clone(),
                since: now,
                is_logged: false,
                companions: Vec::new(),
            }
        });
        entry.problem = problem;
        // A reload may have given the file other companions.
        for hash in entry.companions.drain(..) {
            self.by_companion.remove(&(hash, path.clone()));
        }
        for companion in companions_to_protect(path, role, &*config.rules) {
            let hash = path::hash(&companion);
            entry.companions.push(hash);
            self.by_companion.insert((hash, path.clone()));
        }
        let has_settled = config.is_one_pass || now.since(entry.since) >= SETTLING_TIME;
        if has_settled && !entry.is_logged {
            entry.is_logged = true;
            let file = LoggedFile { session, path: path.clone(), kind: role.into() };
            let cause = Some(entry.problem.cause.clone());
            scheduler.emit(Action::LogKept(file, KeepReason::Unreadable, cause));
        }
    }

    pub fn remove(&mut self, path: &[u8]) {
        let Some((path, entry)) = self.files.remove_entry(path) else { return };
        for hash in entry.companions {
            self.by_companion.remove(&(hash, path.clone()));
        }
    }

    /// Returns the files that have this companion. Any of them may be a living program's.
    pub fn with_companion(&self, companion: &[u8], rules: &dyn Rules) -> Vec<(FilePath, Role)> {
        let mut files = Vec::new();
        for hash in path::hashes_of_prefixes(companion) {
            let from_hash = self.by_companion.range((hash, FilePath::default())..);
            for (_, path) in from_hash.take_while(|(other, _)| *other == hash) {
                let role = self.files[path].role;
                if has_companion(rules, role, path, companion) {
                    files.push((path.clone(), role));
                }
            }
        }
        files
    }

    pub fn get(&self, path: &[u8]) -> Option<(Role, &Unreadable)> {
        self.files.get(path).map(|entry| (entry.role, &entry.problem))
    }

    pub fn len(&self) -> usize {
        self.files.len()
    }

    /// Returns the files at or below `root`.
    pub fn under(&self, root: &[u8]) -> Vec<(FilePath, Role)> {
        let entries = path::under(root, |first| self.files.range(first.clone()..));
        entries.map(|(path, entry)| (path.clone(), entry.role)).collect()
    }

    /// Goes through the next `count` files, and returns those that may have become readable with no
    /// inotify event to say so.
    pub fn next_to_retry(&mut self, count: usize) -> Vec<(FilePath, Role)> {
        let start = self.last_retried.take().map_or(Bound::Unbounded, Bound::Excluded);
        let next: Vec<_> = self.files.range((start, Bound::Unbounded)).take(count).collect();
        if next.len() == count {
            self.last_retried = next.last().map(|(path, _)| FilePath::clone(path));
        }
        let temporary = next.into_iter().filter(|(_, entry)| entry.problem.may_be_temporary);
        temporary.map(|(path, entry)| (path.clone(), entry.role)).collect()
    }
}

/// Returns the companions of an unreadable file, and the beginnings of its globs for them.
fn companions_to_protect(path: &FilePath, role: Role, rules: &dyn Rules) -> Vec<FilePath> {
    // A file under a hidden name has lost its companions to whatever took its name.
    if rules.path_before_hiding(path).is_some() {
        return Vec::new();
    }
    let mut companions = rules.companions_of(role, path);
    // A wide glob can match two companions of one record, and then each seems to have the other. They
    // must not keep each other in place.
    companions.retain(|companion| {
        rules.role_of(companion) != Some(role)
            || !rules.companions_of(role, companion).contains(path)
    });
    companions.extend(rules.companion_glob_prefixes(role, path));
    companions
}
