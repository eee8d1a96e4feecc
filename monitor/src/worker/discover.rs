//! From changes in the directories to sessions, and the files that are none.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use rustix::{fs::FileType, io::Errno};

use super::{Job, Timer, Worker, session::Session};
use crate::{
    config::Registry,
    events::{About, Kind, Time},
    reaper::{FileKind, HiddenName, Keep},
    registry::{
        Role,
        record::{Claim, Flaw, RecordFile},
        tree::{Change, Seen, under},
    },
    sources::watcher::INOTIFY_OVERFLOWS,
    sys::{
        dir::{Dir, DirId, file_type, is_absent},
        identity::{as_user, own_uid},
    },
};

/// A file that is being written looks flawed for a moment. It is reported if it stays so this long.
const PATIENCE: Duration = Duration::from_secs(1);
/// A new socket's record usually follows within this time, which spares treating it as a stray.
const RECORD_LAG: Duration = Duration::from_millis(50);
/// Enough buffers to empty inotify's queue at its default length.
const WHOLE_QUEUE: usize = 512;

pub struct Flawed {
    pub uid: u32,
    pub flaw: Flaw,
    role: Role,
    since: Instant,
    reported: bool,
}

#[derive(Default)]
pub struct Flaws {
    pub files: BTreeMap<Arc<Path>, Flawed>,
    per_user: HashMap<u32, usize>,
    /// Users who were told that they are past their limit.
    pub refused: HashSet<u32>,
}

impl Flaws {
    pub fn clear(&mut self, path: &Path) {
        if let Some(flawed) = self.files.remove(path) {
            self.per_user.entry(flawed.uid).and_modify(|count| *count -= 1);
        }
    }

    /// Those that may become readable with no event to say so.
    pub fn failed_reads(&self) -> Vec<(Arc<Path>, Role)> {
        let failed =
            self.files.iter().filter(|(_, flawed)| matches!(flawed.flaw, Flaw::Unreadable(_)));
        failed.map(|(path, flawed)| (path.clone(), flawed.role)).collect()
    }
}

impl From<Role> for FileKind {
    fn from(role: Role) -> Self {
        match role {
            Role::Record => Self::Record,
            Role::Socket => Self::Socket,
        }
    }
}

impl Worker {
    /// Takes up the sessions of an earlier run, and makes the first scan.
    pub(super) fn restore(&mut self) {
        let mut rows: Vec<_> = self.shared.journal.lock().table.rows().cloned().collect();
        rows.retain(|row| {
            row.session.registry == self.registry.name && row.memory.finished.is_none()
        });
        rows.sort_by_key(|row| row.session.generation);
        for row in rows {
            self.sessions.add(|key| Session::restored(key, row));
        }
        self.adopt_configuration();
    }

    /// Drops the sessions that the globs no longer cover, and looks at all the rest afresh.
    pub(super) fn adopt_configuration(&mut self) {
        let changes = self.tree.scan(true);
        for key in self.sessions.keys() {
            let Some(mut session) = self.sessions.take(key) else { continue };
            let kind = self.tree.role_of(&session.path).map(|role| self.kind_for(role));
            if session.holds_path && kind != Some(session.kind) {
                self.abandon(session);
                continue;
            }
            session.parsed = None;
            session.findings = Default::default();
            self.rewatch(&mut session);
            self.sessions.put_back(session);
        }
        for path in self.flaws.files.keys().cloned().collect::<Vec<_>>() {
            match self.tree.role_of(&path) {
                Some(role) => self.queue_file(path, role),
                None => self.flaws.clear(&path),
            }
        }
        self.look_at_all();
        self.apply(changes);
        self.publish_health();
    }

    pub(super) fn scan(&mut self, relist: bool) {
        let changes = self.tree.scan(relist);
        self.apply(changes);
        self.publish_health();
    }

    pub(super) fn queue_rescan(&mut self) {
        if !std::mem::replace(&mut self.rescan_queued, true) {
            self.jobs.push_back(Job::Rescan);
        }
    }

    pub(super) fn publish_health(&self) {
        let errors = self.tree.troubles.iter().map(|(path, trouble)| {
            let cause = match trouble.error {
                Errno::NOSPC => "no inotify watch is left, so it is polled".to_owned(),
                other => other.to_string(),
            };
            (trouble.uid, format!("{}: {cause}", path.display()))
        });
        let refusals = self
            .flaws
            .refused
            .iter()
            .map(|uid| (*uid, format!("uid {uid} is past limits.sessions_per_user")));
        let mut health = self.link.health.lock();
        health.errors = errors.chain(refusals).collect();
        health.last_scan = Some(Time::now());
    }

    pub(super) fn read_tree(&mut self, batches: usize) {
        let troubles = self.tree.troubles.len();
        let changes = self.tree.read(batches);
        self.apply(changes);
        if self.tree.troubles.len() != troubles {
            self.publish_health();
        }
    }

    pub(super) fn catch_up_with_tree(&mut self) {
        self.read_tree(WHOLE_QUEUE);
    }

    fn apply(&mut self, changes: Vec<Change>) {
        for change in changes {
            match change {
                Change::File { path, role, seen } => {
                    let is_known = self.sessions.at_path(&path).is_some()
                        || self.flaws.files.contains_key(&path);
                    match seen {
                        // Usually the echo of our own removal.
                        Seen::Removed if !is_known => {}
                        Seen::Changed if !is_known && self.kind_for(role) == Kind::Stray => {
                            self.after(RECORD_LAG, Timer::File(path, role));
                        }
                        _ => self.queue_file(path, role),
                    }
                }
                Change::Places(places) => {
                    let keys: Vec<_> =
                        self.sessions.at_places(places).map(|session| session.key).collect();
                    keys.into_iter().for_each(|key| self.queue_look(key));
                }
                Change::Hidden { path, seen } => self.hidden_file_seen(path, seen == Seen::Listed),
                Change::Subtree(root) => {
                    self.sessions.under(&root).into_iter().for_each(|key| self.queue_look(key));
                    let flawed = under(&self.flaws.files, &root)
                        .map(|(path, flawed)| (path.clone(), flawed.role));
                    flawed
                        .collect::<Vec<_>>()
                        .into_iter()
                        .for_each(|(path, role)| self.queue_file(path, role));
                }
                Change::Overflow => {
                    INOTIFY_OVERFLOWS.fetch_add(1, Relaxed);
                    self.look_at_all();
                    self.scan(true);
                }
            }
        }
    }

    pub(super) fn queue_file(&mut self, path: Arc<Path>, role: Role) {
        match self.sessions.at_path(&path) {
            Some(key) => self.queue_look(key),
            None if self.queued_files.insert(path.clone()) => {
                self.jobs.push_back(Job::File(path, role))
            }
            None => {}
        }
    }

    fn kind_for(&self, role: Role) -> Kind {
        match role {
            Role::Record => Kind::Record,
            Role::Socket if self.registry.records.is_empty() => Kind::Socket,
            Role::Socket => Kind::Stray,
        }
    }

    /// Looks at a file that may or may not be a session yet.
    pub(super) fn visit(&mut self, path: Arc<Path>, role: Role) {
        if let Some(key) = self.sessions.at_path(&path) {
            return self.look(key);
        }
        let kind = match (path.file_name().and_then(HiddenName::parse), role) {
            (Some(_), Role::Record) => Kind::Detached,
            (Some(_), Role::Socket) => Kind::Stray,
            // A reload may have come since it was queued.
            (None, _) if self.tree.role_of(&path) != Some(role) => return self.flaws.clear(&path),
            (None, _) => self.kind_for(role),
        };
        // Only its status is read with our own rights, to learn whose rights the rest is read with.
        let found = Dir::containing(&path)
            .and_then(|(dir, name)| Ok((dir.stat_of(name)?, DirId::of(&dir.stat()?).place(name))));
        let (stat, place) = match found {
            Ok(found) => found,
            Err(error) if is_absent(error) => return self.flaws.clear(&path),
            Err(error) => {
                return self.note_flaw(
                    &path,
                    role,
                    self.about_user(own_uid()),
                    Flaw::Unreadable(error),
                );
            }
        };
        let uid = stat.st_uid;
        if kind == Kind::Stray && self.sessions.is_named(place, uid) {
            return self.flaws.clear(&path);
        }
        if self.sessions.count_of(uid) >= self.settings.limits.sessions_per_user {
            return self.refuse(&path, role, uid);
        }
        let claim = match role {
            Role::Socket if file_type(&stat) != FileType::Socket => Err(Flaw::NotSocket),
            Role::Socket => {
                let id = Registry::default_id(role, &path).to_string_lossy().into();
                Ok(Some(Claim { id, endpoint: Some(path.clone()), ..Claim::default() }))
            }
            Role::Record => match as_user(uid, || RecordFile::open(&path)) {
                Ok(file) => file.parse(&self.registry, &path),
                Err(error) if is_absent(error) => Ok(None),
                Err(error) => Err(Flaw::Unreadable(error)),
            },
        };
        match claim {
            Err(flaw) => self.note_flaw(&path, role, self.about_user(uid), flaw),
            Ok(claim) => {
                self.flaws.clear(&path);
                if let Some(claim) = claim {
                    let key =
                        self.sessions.add(|key| Session::new(key, kind, uid, path, claim)).key;
                    self.look(key);
                }
            }
        }
    }

    pub(super) fn about_user(&self, uid: u32) -> About {
        About { registry: self.registry.name.clone(), uid, ..About::default() }
    }

    fn refuse(&mut self, path: &Arc<Path>, role: Role, uid: u32) {
        if self.flaws.refused.insert(uid) {
            self.log_kept(&self.about_user(uid), path, role.into(), Keep::Limit, None);
            self.publish_health();
        }
    }

    /// Returns whether a user who was past the limit has room again.
    pub(super) fn lift_refusals(&mut self) -> bool {
        let Flaws { refused, per_user, .. } = &mut self.flaws;
        let used =
            |uid: &u32| self.sessions.count_of(*uid).max(per_user.get(uid).copied().unwrap_or(0));
        refused.extract_if(|uid| used(uid) < self.settings.limits.sessions_per_user).count() > 0
    }

    pub(super) fn note_flaw(&mut self, path: &Arc<Path>, role: Role, about: About, flaw: Flaw) {
        let uid = about.uid;
        if self.flaws.files.get(path).is_none_or(|known| known.uid != uid) {
            self.flaws.clear(path);
            let count = self.flaws.per_user.entry(uid).or_default();
            if *count >= self.settings.limits.sessions_per_user {
                return self.refuse(path, role, uid);
            }
            *count += 1;
            let flawed =
                Flawed { uid, flaw: flaw.clone(), role, since: Instant::now(), reported: false };
            self.flaws.files.insert(path.clone(), flawed);
            self.after(PATIENCE, Timer::File(path.clone(), role));
        }
        let Some(flawed) = self.flaws.files.get_mut(path) else { return };
        let due = !flawed.reported && (self.shared.once || flawed.since.elapsed() >= PATIENCE);
        flawed.reported |= due;
        let detail = due.then(|| flaw.to_string());
        flawed.flaw = flaw;
        if due {
            self.log_kept(&about, path, role.into(), Keep::Unreadable, detail);
        }
    }
}
