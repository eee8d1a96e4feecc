//! From a file to a session.

use std::{os::unix::ffi::OsStrExt, path::Path, sync::Arc};

use presenced_core::{Input, Kind, Session, Statement};
use rustix::{fs::FileType, io::Errno};

use super::{Worker, crew::Delivery, link::Message, tracked::Tracked};
use crate::{
    config::{Registry, Role},
    registry::{
        hidden::HiddenName,
        record::{Flaw, RecordFile},
    },
    sources::Key,
    sys::{
        self,
        dir::{Dir, DirId, file_type, is_absent},
        identity::{as_user, is_root, own_uid},
        mounts,
    },
};

enum Found {
    Nothing,
    /// Whose file it is, of what kind, and what it says.
    Session(u32, Kind, Statement),
    /// It is this user's, who has another worker.
    Elsewhere(u32),
}

impl Worker {
    pub(super) fn queue_file(&mut self, path: Arc<Path>, role: Role) {
        match self.sessions.at_path(&path) {
            Some(key) => self.agenda.queue_look(key),
            None => self.agenda.queue_file(path, role),
        }
    }

    pub(super) fn kind_for(&self, role: Role) -> Kind {
        match role {
            Role::Record => Kind::Record,
            Role::Socket if self.registry().records.is_empty() => Kind::Socket,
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
                match found {
                    Found::Session(uid, kind, statement) => (uid, kind, statement),
                    Found::Elsewhere(uid) => {
                        self.crew.post(
                            uid,
                            Message::Handover(path, role, legacy),
                            Delivery::Always,
                        );
                        return None;
                    }
                    Found::Nothing => return None,
                }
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

    fn identify(&mut self, path: &Arc<Path>, role: Role) -> Result<Found, (u32, Flaw)> {
        let kind = match (path.file_name().and_then(HiddenName::parse), role) {
            (Some(_), Role::Record) => Kind::Detached,
            (Some(_), Role::Socket) => Kind::Stray,
            // A reload may have come since it was queued.
            (None, _) if self.orders.plan.role_of(path) != Some(role) => return Ok(Found::Nothing),
            (None, _) => self.kind_for(role),
        };
        // Only its status is read with our own rights, to learn whose rights the rest is read with.
        let found = Dir::containing(path).and_then(|(dir, name)| {
            let (pin, stat) = dir.pin(name)?;
            // A filesystem that one user serves can call any user the owner.
            let is_forged = !self.users.contains(&stat.st_uid)
                && is_root()
                && mounts::filesystem_of(&pin)?.mounter.is_some_and(|uid| uid != stat.st_uid);
            let place = DirId::of(&dir.stat()?).place(name);
            if is_forged { Err(Errno::ACCESS) } else { Ok((stat, place)) }
        });
        let (stat, place) = match found {
            Ok(found) => found,
            Err(error) if is_absent(error) => return Ok(Found::Nothing),
            Err(error) => return Err((own_uid(), Flaw::Unreadable(error))),
        };
        let uid = stat.st_uid;
        if !self.users.contains(&uid) {
            return Ok(Found::Elsewhere(uid));
        }
        if kind == Kind::Stray && self.crew.places.is_guarded(place, uid, None) {
            return Ok(Found::Nothing);
        }
        if self.sessions.count_of(uid) >= self.orders.settings.limits.sessions_per_user {
            self.refuse(path, role, uid);
            return Ok(Found::Nothing);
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
        Ok(statement
            .map_err(|flaw| (uid, flaw))?
            .map_or(Found::Nothing, |s| Found::Session(uid, kind, s)))
    }

    pub(super) fn read_statement(&self, path: &Path, uid: u32) -> Result<Option<Statement>, Flaw> {
        match as_user(uid, || RecordFile::open(path)) {
            Ok(file) => file.parse(self.registry(), path),
            Err(error) if is_absent(error) => Ok(None),
            Err(error) => Err(Flaw::Unreadable(error)),
        }
    }
}
