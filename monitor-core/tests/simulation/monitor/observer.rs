//! Shows a session its record, owner and socket, as the real system calls would, with their
//! failures.

use std::time::Duration;

use presenced_core::{
    ConnectProbe, Content, Descriptor, DirectoryState, EndpointIndex, FilePath, FileVersion,
    Liveness, Observer, OsError, OwnerCheck, Process, QuickCheck, Reading, Session, SessionFile,
    SessionKey, SocketId, Usage,
};

use super::{
    EntryName,
    driver::Details,
    inspect::{self, OpenFiles},
};
use crate::world::{Access, CHECK_FAILED, Call, FileId, INIT, State, World, paths};

pub struct SessionObserver<'a> {
    pub key: SessionKey,
    pub session: &'a Session,
    pub details: &'a mut Details,
    pub open_files: &'a mut OpenFiles,
    pub endpoints: &'a mut EndpointIndex<EntryName>,
    pub world: &'a mut World,
    /// If the socket is at a new name, these are the user's other sessions at that name.
    pub neighbours: Vec<SessionKey>,
    pub has_read_record: bool,
    pub found_directory: bool,
    /// The owner of the socket file that was probed last.
    pub socket_uid: Option<u32>,
}

impl SessionObserver<'_> {
    fn note_author(&mut self, file: FileId) {
        let author = self.world.kernel.files[file].author;
        if !self.details.programs.contains(&author) {
            self.details.programs.push(author);
        }
    }

    fn watch_endpoint(&mut self, name: EntryName) {
        if self.details.endpoint == Some(name) {
            return;
        }
        let own = (self.session.uid(), self.key);
        if let Some(earlier) = self.details.endpoint.replace(name) {
            self.endpoints.remove(earlier, own);
        }
        for (uid, key) in self.endpoints.sessions_at(name..=name) {
            if uid == own.0 {
                self.neighbours.push(key);
            }
        }
        self.endpoints.insert(name, own, self.session.guards_endpoint());
    }
}

impl Observer for SessionObserver<'_> {
    fn record(&mut self, parsed: Option<FileVersion>) -> Reading {
        let path = self.session.path();
        let id = match inspect::open(path, Call::Open, self.world) {
            Ok(Some(id)) => id,
            Ok(None) => return Reading::Missing,
            Err(error) => return Reading::Failed(error),
        };
        if self.world.kernel.files[id].uid != self.session.uid() {
            return Reading::Foreign;
        }
        self.open_files.keep(path, id, self.world);
        self.note_author(id);
        self.details.record = Some(id);
        self.has_read_record = true;
        let file = &self.world.kernel.files[id];
        let content = match &file.content {
            _ if parsed == Some(file.version) => Content::Unchanged,
            Some(info) => Content::Parsed(info.clone()),
            None => Content::Unparsable(inspect::unreadable(false)),
        };
        let age = self.world.now.since(file.written);
        Reading::File { version: file.version, inode: file.inode, age, content }
    }

    /// The real probe says so less often, because the kernel remembers a lock that has been released.
    fn is_record_never_locked(&mut self) -> bool {
        let Some(record) = self.details.record else { return false };
        self.world.conditions.has_lock_probe && !self.world.kernel.files[record].has(Access::Lock)
    }

    fn process(&mut self, process: Process) -> Liveness {
        check_process(process, self.world)
    }

    fn endpoint(&mut self, path: &FilePath, _: Option<SocketId>) -> ConnectProbe {
        let opened = inspect::open(path, Call::Connect, self.world);
        let directory = self.world.kernel.files.at(paths::parent(path));
        self.socket_uid = None;
        self.found_directory = directory.is_some();
        if let Some(directory) = directory {
            self.watch_endpoint((directory, paths::hash(path)));
        }
        let socket = match opened {
            Ok(Some(socket)) => socket,
            Ok(None) => return ConnectProbe::Missing,
            Err(_) => return ConnectProbe::Failed(CHECK_FAILED),
        };
        let uid = self.world.kernel.files[socket].uid;
        // A record may name another user's socket. A socket that is itself the session must be its
        // user's.
        if self.session.kind().is_socket() {
            if uid != self.session.uid() {
                return ConnectProbe::Foreign;
            }
            self.note_author(socket);
        }
        self.socket_uid = Some(uid);
        self.open_files.keep(path, socket, self.world);
        let id = self.world.kernel.files.socket_id(socket);
        ConnectProbe::Socket { id, bound: self.world.seems_bound(socket) }
    }

    fn found_endpoint_directory(&self) -> bool {
        self.found_directory
    }

    fn is_still(&mut self, path: &[u8], id: SocketId) -> bool {
        let opened = inspect::open(path, Call::Open, self.world);
        matches!(opened, Ok(Some(socket)) if self.world.kernel.files.socket_id(socket) == id)
    }

    fn socket_at(&mut self, descriptor: Descriptor) -> Result<Option<u32>, OsError> {
        self.world.call(Call::CheckProcess)?;
        let Some(task) = self.world.kernel.task_of(descriptor.process) else { return Ok(None) };
        // In the model, a descriptor's number and a socket's inode are both the socket's `FileId`.
        let is_held = self.world.kernel.files[descriptor.fd as FileId].is_used_by(task);
        Ok(if is_held { Some(descriptor.fd) } else { None })
    }

    fn owner_lock(&mut self) -> Usage {
        Usage::Unused
    }

    fn directory(&mut self, path: &FilePath) -> DirectoryState {
        inspect::directory(path, true, self.session.uid(), self.open_files, self.world)
    }

    fn is_remote(&self, file: SessionFile) -> bool {
        let conditions = &self.world.conditions;
        let is_shared = file != SessionFile::Socket && conditions.has_shared_records;
        conditions.is_remote || (is_shared && self.has_read_record)
    }

    fn is_guarded(&self) -> bool {
        let (Some(name), Some(uid)) = (self.details.endpoint, self.socket_uid) else {
            return false;
        };
        self.endpoints.is_guarded(name, uid, Some((self.session.uid(), self.key)))
    }

    fn tick(&self) -> u64 {
        self.world.kernel.files.tick()
    }

    fn uptime(&self) -> Duration {
        Duration::MAX
    }
}

pub fn check_process(process: Process, world: &mut World) -> Liveness {
    if world.call(Call::CheckProcess).is_err() {
        return Liveness::Unknown(CHECK_FAILED);
    }
    let state = match world.kernel.task_of(process) {
        Some(task) => world.kernel.tasks[task].state,
        None if process == INIT => State::Running,
        None => State::Gone,
    };
    match state {
        // A race between a process's threads can make /proc suggest an exit.
        State::Running if world.one_in(world.odds.failure) => Liveness::SeemsExiting,
        State::Running => Liveness::Runs,
        State::Exiting => Liveness::SeemsExiting,
        State::Gone => Liveness::Gone,
    }
}

/// Carries out one quick check, and returns whether it shows that the session is alive.
pub fn passes(check: &QuickCheck, world: &mut World) -> bool {
    let owner_runs = match check.owner {
        OwnerCheck::None => true,
        OwnerCheck::Pid(pid) => {
            let kernel = &world.kernel;
            let has_pid = |task| kernel.process_of(task).is_some_and(|process| process.pid == pid);
            kernel.present().any(|(task, _)| has_pid(task))
        }
        OwnerCheck::PidAndStartTime(process) => check_process(process, world) == Liveness::Runs,
    };
    let Some((path, id)) = &check.socket else { return owner_runs };
    let Ok(Some(socket)) = inspect::open(path, Call::Connect, world) else { return false };
    owner_runs && world.kernel.files.socket_id(socket) == *id && world.seems_bound(socket)
}
