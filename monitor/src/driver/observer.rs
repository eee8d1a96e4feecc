//! Looks at one session's real record, process and socket for the engine.
//!
//! Files are read with the rights of the session's user, and stay open afterwards, so that the reaper
//! removes the very file that was judged.
//!
//! The *engine* judges from this whether the session lives. The *record* is a pidfile or the like,
//! and the *endpoint* is the path of the session's socket. A *connect probe* tries to connect to
//! that file, to learn whether a socket is still bound to it.

use std::{ffi::OsStr, os::fd::AsFd, path::Path, time::Duration};

use presenced_api::{Meta, text::digest};
use presenced_core::{
    ConnectProbe, Content, Descriptor, DirectoryState, Doubt, FilePath, FileVersion, Kind,
    Liveness, Locks, Observer, Openers, OsError, Process, Reading, Session, SessionFile,
    SessionKey, SocketId, Usage,
};
use rustix::{io::Errno, time::ClockId};

use super::{identify, inspect, tools::Tools, watches::EndpointWatch};
use crate::{
    config::Registry,
    evidence::{
        open_files::{OpenFile, OpenFiles},
        process::{self, Stat},
        socket,
    },
    registry::{
        content::Parsed,
        hidden,
        record::{FileId, RecordFile},
    },
    search::locks::LockTable,
    sys::{
        as_path, clock,
        dir::{Dir, DirId, is_absent},
        doubt, fault,
        identity::as_user,
    },
};

/// What an observation sees on its way that the session itself has no use for.
#[derive(Default)]
pub struct Extras {
    pub record_id: Option<FileId>,
    pub record_version: Option<FileVersion>,
    /// The record's `fields`, if this version of it has just been parsed.
    pub fields: Option<(FileVersion, Option<Meta>)>,
    pub owner: Option<Stat>,
    /// If the session's socket is at a new name, these are the user's other sessions at that name.
    pub sessions_at_new_endpoint: Vec<SessionKey>,
}

pub struct SessionObserver<'a> {
    key: SessionKey,
    session: &'a Session,
    endpoint_watch: &'a mut Option<EndpointWatch>,
    open_files: &'a mut OpenFiles,
    tools: &'a Tools,
    /// The record was opened a moment ago to identify it, so it need not be opened again.
    identified_record: Option<RecordFile>,
    is_record_remote: bool,
    is_socket_remote: bool,
    found_endpoint_directory: bool,
    /// The owner of the socket file that was probed last.
    socket_uid: Option<u32>,
    extras: Extras,
}

impl<'a> SessionObserver<'a> {
    pub fn new(
        key: SessionKey,
        session: &'a Session,
        endpoint_watch: &'a mut Option<EndpointWatch>,
        open_files: &'a mut OpenFiles,
        tools: &'a Tools,
    ) -> Self {
        let identified_record = open_files.take_identified(session.path());
        open_files.close_all();
        Self {
            key,
            session,
            endpoint_watch,
            open_files,
            tools,
            identified_record,
            is_record_remote: false,
            is_socket_remote: false,
            found_endpoint_directory: false,
            socket_uid: None,
            extras: Extras::default(),
        }
    }

    pub fn finish(self) -> Extras {
        self.extras
    }

    /// Watches the name at which the socket is. This comes before the connect probe, so that no change
    /// can fall between the two.
    fn watch_endpoint(&mut self, dir: &Dir, name: &OsStr) -> rustix::io::Result<()> {
        let dir_id = DirId::of(&dir.stat()?);
        let entry = dir_id.entry(name);
        let earlier = self.endpoint_watch.as_ref();
        if earlier.is_some_and(|watch| watch.entry() == entry && watch.directory.is_active()) {
            return Ok(());
        }
        let earlier_entry = earlier.map(|watch| watch.entry());
        let endpoints = self.tools.endpoints();
        let own = (self.session.uid(), self.key);
        // The session is entered first, so that it is told if the directory is deleted just now.
        let mut index = endpoints.index();
        index.insert(entry, own, self.session.guards_endpoint());
        if earlier_entry != Some(entry) {
            if let Some(earlier_entry) = earlier_entry {
                index.remove(earlier_entry, own);
            }
            for (uid, key) in index.sessions_at(entry..=entry) {
                if uid == own.0 && key != own.1 {
                    self.extras.sessions_at_new_endpoint.push(key);
                }
            }
        }
        drop(index);
        *self.endpoint_watch = Some(EndpointWatch {
            name_hash: entry.name_hash(),
            directory: endpoints.watch(dir, dir_id),
        });
        Ok(())
    }

    /// This looks with the monitor's own rights, for when the user's do not reach the file.
    fn is_another_users(&self, path: &Path) -> bool {
        Dir::stat_at(path).is_ok_and(|stat| stat.st_uid != self.session.uid())
    }

    fn parse(&mut self, file: &RecordFile, path: &Path) -> Content {
        match file.parse(self.tools.registry(), path) {
            Ok(Some(Parsed { info, meta })) => {
                self.extras.fields = Some((file.version, meta));
                Content::Parsed(info)
            }
            Ok(None) => Content::NoSession,
            Err(error) => Content::Unparsable(identify::unreadable(&error)),
        }
    }
}

impl Observer for SessionObserver<'_> {
    fn record(&mut self, parsed: Option<FileVersion>) -> Reading {
        let uid = self.session.uid();
        let path = as_path(self.session.path());
        let opened = match self.identified_record.take() {
            Some(file) => Ok(file),
            None => as_user(uid, || RecordFile::open(path)),
        };
        let file = match opened {
            Ok(file) if file.stat.st_uid == uid && file.can_hold(self.tools.registry().format) => {
                file
            }
            Ok(_) => return Reading::Foreign,
            Err(error) if is_absent(error) => return Reading::Missing,
            Err(_) if self.is_another_users(path) => return Reading::Foreign,
            Err(error) => return Reading::Failed(fault(error)),
        };
        let version = file.version;
        let content =
            if parsed == Some(version) { Content::Unchanged } else { self.parse(&file, path) };
        let age = file.age();
        let inode = file.stat.st_ino;
        self.is_record_remote = !file.filesystem.is_local;
        self.extras.record_id = Some(file.id());
        self.extras.record_version = Some(version);
        self.open_files.keep(self.session.path().clone(), OpenFile::Plain(file));
        Reading::File { version, inode, age, content }
    }

    fn is_record_never_locked(&mut self) -> bool {
        let Some(probes) = &self.tools.services.sources.probes else { return false };
        let record = self.open_files.plain(self.session.path());
        record.is_some_and(|record| probes.is_never_locked(record.as_fd()))
    }

    fn process(&mut self, process: Process) -> Liveness {
        let (liveness, stat) = process::check(process);
        if stat.is_some() {
            self.extras.owner = stat;
        }
        liveness
    }

    fn endpoint(&mut self, endpoint: &FilePath, settled: Option<SocketId>) -> ConnectProbe {
        let path = as_path(endpoint);
        let uid = self.session.uid();
        self.socket_uid = None;
        self.found_endpoint_directory = false;
        let probed = as_user(uid, || {
            let (dir, name) = Dir::containing(path)?;
            self.found_endpoint_directory = true;
            self.watch_endpoint(&dir, name)?;
            self.is_socket_remote |= dir.is_remote()?;
            let file = socket::probe(&dir, name, settled)?;
            Ok((dir, file))
        });
        // A record may name another user's socket. A socket that is itself the session must be its user's.
        let must_be_own = self.session.kind().is_socket();
        match probed {
            Ok((_, file)) if must_be_own && file.stat.st_uid != uid => ConnectProbe::Foreign,
            Ok((dir, file)) => {
                let probe = ConnectProbe::Socket { id: file.id, bound: file.bound };
                self.socket_uid = Some(file.stat.st_uid);
                self.open_files.keep(endpoint.clone(), OpenFile::Socket(dir, file));
                probe
            }
            Err(error) if is_absent(error) => ConnectProbe::Missing,
            Err(Errno::NOTSOCK) => ConnectProbe::Foreign,
            Err(_) if must_be_own && self.is_another_users(path) => ConnectProbe::Foreign,
            Err(error) => ConnectProbe::Failed(doubt(error)),
        }
    }

    fn found_endpoint_directory(&self) -> bool {
        self.found_endpoint_directory
    }

    fn is_still(&mut self, path: &[u8], id: SocketId) -> bool {
        let found = as_user(self.session.uid(), || {
            let (dir, name) = Dir::containing(as_path(path))?;
            socket::identity(&dir, name)
        });
        found == Ok(id)
    }

    fn socket_at(&mut self, descriptor: Descriptor) -> Result<Option<u32>, OsError> {
        process::check_descriptor(descriptor.thread, descriptor.fd).map_err(fault)
    }

    fn owner_lock(&mut self) -> Usage {
        // Every death comes through here, and most registries have no such lock.
        if self.tools.registry().owner_lock.is_none() {
            return Usage::Unused;
        }
        let record = hidden::original_of(as_path(self.session.path()));
        match self.tools.registry().owner_lock_at(&record) {
            Some(lock) => usage_of_lock(&lock, self.session.uid()),
            None => Usage::Unused,
        }
    }

    fn directory(&mut self, path: &FilePath) -> DirectoryState {
        let registry = self.tools.registry();
        inspect::directory(path, true, self.session.uid(), registry, self.open_files)
    }

    fn is_remote(&self, file: SessionFile) -> bool {
        let is_remote = match file {
            SessionFile::Record | SessionFile::LockDirectory => self.is_record_remote,
            SessionFile::Socket => self.is_socket_remote,
        };
        is_remote && !self.tools.registry().assume_local
    }

    fn is_guarded(&self) -> bool {
        let (Some(watch), Some(socket_uid)) = (self.endpoint_watch.as_ref(), self.socket_uid)
        else {
            return false;
        };
        let own = (self.session.uid(), self.key);
        self.tools.endpoints().index().is_guarded(watch.entry(), socket_uid, Some(own))
    }

    fn tick(&self) -> u64 {
        process::current_tick()
    }

    fn uptime(&self) -> Duration {
        clock(ClockId::Boottime)
    }
}

fn usage_of_lock(path: &Path, uid: u32) -> Usage {
    let opened = as_user(uid, || RecordFile::open(path).map(|file| (file.openers(), file.id())));
    match opened {
        Ok((Openers::Nobody, _)) => Usage::Unused,
        Ok((Openers::Readers | Openers::Writers, _)) => Usage::InUse,
        Ok((Openers::Unknown, file)) => match LockTable::read().report(file).locks {
            Locks::Free => Usage::Unused,
            Locks::Held => Usage::InUse,
            Locks::NoneSeen | Locks::Failed => Usage::Unknown(Doubt::PidInvisible),
        },
        Err(error) if is_absent(error) => Usage::Unused,
        Err(error) => Usage::Unknown(doubt(error)),
    }
}

/// Reads the present version of the file whose changes are a session's heartbeat.
pub fn heartbeat_version(session: &Session, registry: &Registry) -> Option<FileVersion> {
    if session.kind() != Kind::Record {
        return None;
    }
    let record = as_path(session.path());
    let Some(file) = registry.heartbeat_file_at(record) else {
        return Some(as_user(session.uid(), || RecordFile::open(record)).ok()?.version);
    };
    // The file may be a large log, so it is not read.
    let stat = as_user(session.uid(), || Dir::stat_at(&file)).ok()?;
    let numbers = [stat.st_ino, stat.st_mtime as u64, stat.st_mtime_nsec, stat.st_size as u64];
    Some(digest(&[numbers.map(u64::to_le_bytes).as_flattened()]))
}
