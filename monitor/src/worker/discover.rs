//! From changes in the directories to sessions.

use std::{
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use presenced_core::{Input, Kind, Session, Statement};
use rustix::{fs::FileType, io::Errno};

use super::{Worker, agenda::Timer, tracked::Tracked};
use crate::{
    config::{Registry, Role},
    events::Time,
    registry::{
        hidden::HiddenName,
        record::{Flaw, RecordFile},
        tree::{Change, Notice, under},
    },
    sources::{Key, watcher::INOTIFY_OVERFLOWS},
    sys::{
        self,
        dir::{Dir, DirId, file_type, is_absent},
        identity::{as_user, own_uid},
    },
};

/// A new socket's record usually follows within this time, which spares treating it as a stray.
const RECORD_LAG: Duration = Duration::from_millis(50);
/// Enough buffers to empty inotify's queue at its default length.
const WHOLE_QUEUE: usize = 512;

/// Whose file it is, of what kind, and what it says.
type Found = (u32, Kind, Statement);

impl Worker {
    pub(super) fn scan(&mut self, relist: bool) {
        let changes = self.tree.scan(relist);
        self.apply(changes);
        self.publish_health();
    }

    pub(super) fn publish_health(&self) {
        let errors = self.tree.obstacles.iter().map(|(path, obstacle)| {
            let cause = match obstacle.error {
                Errno::NOSPC => "no inotify watch is left, so it is polled".to_owned(),
                other => other.to_string(),
            };
            (obstacle.uid, format!("{}: {cause}", path.display()))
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
        let obstacles = self.tree.obstacles.len();
        let changes = self.tree.read(batches);
        self.apply(changes);
        if self.tree.obstacles.len() != obstacles {
            self.publish_health();
        }
    }

    pub(super) fn catch_up_with_tree(&mut self) {
        self.read_tree(WHOLE_QUEUE);
    }

    pub(super) fn apply(&mut self, changes: Vec<Change>) {
        for change in changes {
            match change {
                Change::File { path, role, notice } => {
                    let is_known = self.sessions.at_path(&path).is_some()
                        || self.flaws.files.contains_key(&path);
                    match notice {
                        // Usually the echo of our own removal.
                        Notice::Removed if !is_known => {}
                        Notice::Changed if !is_known && self.kind_for(role) == Kind::Stray => {
                            let timer = Timer::File(path, role);
                            if self.agenda.deadline(&timer).is_none() {
                                self.after(RECORD_LAG, timer);
                            }
                        }
                        _ => self.queue_file(path, role),
                    }
                }
                Change::Places(places) => {
                    self.sessions
                        .at_places(places)
                        .for_each(|tracked| self.agenda.queue_look(tracked.key));
                }
                Change::Hidden { path, notice } => {
                    self.hidden_file_seen(path, notice == Notice::Listed)
                }
                Change::Subtree(root) => {
                    self.sessions
                        .under(&root)
                        .into_iter()
                        .for_each(|key| self.agenda.queue_look(key));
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
            Some(key) => self.agenda.queue_look(key),
            None => self.agenda.queue_file(path, role),
        }
    }

    pub(super) fn kind_for(&self, role: Role) -> Kind {
        match role {
            Role::Record => Kind::Record,
            Role::Socket if self.registry.records.is_empty() => Kind::Socket,
            Role::Socket => Kind::Stray,
        }
    }

    /// Looks at a file that may or may not be a session yet.
    pub(super) fn visit(&mut self, path: Arc<Path>, role: Role) {
        self.admit(path, role).into_iter().for_each(|key| self.look(key));
    }

    /// The session at `path`, made now if need be. The caller gives it a look.
    pub(super) fn admit(&mut self, path: Arc<Path>, role: Role) -> Option<Key> {
        if let Some(key) = self.sessions.at_path(&path) {
            return Some(key);
        }
        let legacy = self.sessions.take_legacy(&path);
        let (uid, kind, statement) = match self.identify(&path, role) {
            Ok(found) => {
                self.flaws.clear(&path);
                found?
            }
            Err((uid, flaw)) => {
                self.note_flaw(&path, role, self.about_user(uid), flaw);
                if self.flaws.files.contains_key(&path) {
                    self.sessions.bequeath(path, legacy);
                }
                return None;
            }
        };
        let policy = self.sessions.share(self.policy(&statement.id));
        let key = self.sessions.add(Tracked::new(
            Session::new(kind, statement, legacy, sys::now()),
            uid,
            path,
        ));
        self.drive(key, Some(Input::Configure(policy)), None);
        Some(key)
    }

    /// `None` if it is no session.
    fn identify(&mut self, path: &Arc<Path>, role: Role) -> Result<Option<Found>, (u32, Flaw)> {
        let kind = match (path.file_name().and_then(HiddenName::parse), role) {
            (Some(_), Role::Record) => Kind::Detached,
            (Some(_), Role::Socket) => Kind::Stray,
            // A reload may have come since it was queued.
            (None, _) if self.tree.role_of(path) != Some(role) => return Ok(None),
            (None, _) => self.kind_for(role),
        };
        // Only its status is read with our own rights, to learn whose rights the rest is read with.
        let found = Dir::containing(path)
            .and_then(|(dir, name)| Ok((dir.stat_of(name)?, DirId::of(&dir.stat()?).place(name))));
        let (stat, place) = match found {
            Ok(found) => found,
            Err(error) if is_absent(error) => return Ok(None),
            Err(error) => return Err((own_uid(), Flaw::Unreadable(error))),
        };
        let uid = stat.st_uid;
        if kind == Kind::Stray && self.sessions.is_guarded(place, uid) {
            return Ok(None);
        }
        if self.sessions.count_of(uid) >= self.settings.limits.sessions_per_user {
            self.refuse(path, role, uid);
            return Ok(None);
        }
        let statement = match role {
            Role::Socket if file_type(&stat) != FileType::Socket => Err(Flaw::NotSocket),
            Role::Socket => Ok(Some(Statement {
                id: Registry::default_id(role, path).to_string_lossy().into(),
                endpoint: Some(path.as_os_str().as_bytes().into()),
                ..Statement::default()
            })),
            Role::Record => self.read_statement(path, uid),
        };
        Ok(statement.map_err(|flaw| (uid, flaw))?.map(|statement| (uid, kind, statement)))
    }

    pub(super) fn read_statement(&self, path: &Path, uid: u32) -> Result<Option<Statement>, Flaw> {
        match as_user(uid, || RecordFile::open(path)) {
            Ok(file) => file.parse(&self.registry, path),
            Err(error) if is_absent(error) => Ok(None),
            Err(error) => Err(Flaw::Unreadable(error)),
        }
    }
}
