//! The watches that each of one user's sessions has: on its owner's exit, on its socket's close, and on
//! the directory that its socket is in.

use std::{collections::BTreeMap, sync::Arc};

use presenced_core::{CompactMap, Holder, Outcome, Process, SessionKey};

use super::{
    token::{EngineId, Tokens},
    tools::Tools,
};
use crate::{
    dir_watcher::{DirectoryWatch, Endpoints},
    sources::{
        Source,
        watcher::{Watcher, Watches},
    },
    sys::dir::DirEntryId,
};

/// The name at which a session has its socket, with the watch on that name's directory.
pub struct EndpointWatch {
    /// `directory` has the other half of the name's `DirEntryId`, so a session need not keep that twice.
    pub name_hash: u64,
    pub directory: Arc<DirectoryWatch>,
}

impl EndpointWatch {
    pub fn entry(&self) -> DirEntryId {
        DirEntryId::new(self.directory.id, self.name_hash)
    }
}

#[derive(Default)]
struct Entry {
    kernel: Watches,
    endpoint: Option<EndpointWatch>,
}

pub struct SessionWatches {
    engine_id: EngineId,
    sessions: CompactMap<SessionKey, Entry>,
    /// These are on the owners of sessions that have ended, and outlast the sessions' own.
    exit_waits: BTreeMap<SessionKey, Watches>,
}

impl SessionWatches {
    pub fn new(engine_id: EngineId) -> Self {
        Self { engine_id, sessions: CompactMap::default(), exit_waits: BTreeMap::new() }
    }

    pub fn tokens(&self, key: SessionKey) -> Tokens {
        Tokens::new(self.engine_id, key)
    }

    /// Makes the kernel watch this owner and the socket that this holder has open, instead of the
    /// earlier ones.
    pub fn replace(
        &mut self,
        key: SessionKey,
        owner: Option<Process>,
        holder: Option<Holder>,
        watcher: &mut Watcher,
    ) -> Outcome {
        let token = self.tokens(key).session;
        let watches = &mut self.entry(key).kernel;
        watcher.replace(token, watches, owner, holder);
        Outcome::Watching { key, sees_exit: watches.sees_exit(), sees_close: watches.sees_close() }
    }

    pub fn watch_exit_completion(
        &mut self,
        key: SessionKey,
        owner: Process,
        watcher: &mut Watcher,
    ) {
        let token = self.tokens(key).session;
        watcher.watch_exit_completion(token, &self.entry(key).kernel, owner);
    }

    /// Returns whether some source will report the exit.
    pub fn begin_exit_wait(
        &mut self,
        key: SessionKey,
        owner: Process,
        watcher: &mut Watcher,
    ) -> bool {
        let watches = watcher.watch(self.tokens(key).exit_wait, Some(owner), None);
        self.exit_waits.entry(key).or_insert(watches).sees_exit()
    }

    pub fn end_exit_wait(&mut self, key: SessionKey, watcher: &mut Watcher) {
        if let Some(watches) = self.exit_waits.remove(&key) {
            watcher.unwatch(self.tokens(key).exit_wait, watches);
        }
    }

    /// Returns the sources that watch this session.
    pub fn sources(&self, key: SessionKey) -> Vec<Source> {
        self.sessions.get(&key).map(|entry| entry.kernel.sources()).unwrap_or_default()
    }

    pub fn cannot_miss_close(&self, key: SessionKey) -> bool {
        self.sessions.get(&key).is_some_and(|entry| entry.kernel.cannot_miss_close())
    }

    pub fn endpoint(&self, key: SessionKey) -> Option<DirEntryId> {
        Some(self.sessions.get(&key)?.endpoint.as_ref()?.entry())
    }

    pub fn endpoint_mut(&mut self, key: SessionKey) -> &mut Option<EndpointWatch> {
        &mut self.entry(key).endpoint
    }

    /// Notes whether the session guards its socket file, which keeps other sessions from removing
    /// it.
    pub fn set_guard(&self, uid: u32, key: SessionKey, guards: bool, endpoints: &Endpoints) {
        if let Some(entry) = self.endpoint(key) {
            endpoints.index().insert(entry, (uid, key), guards);
        }
    }

    pub fn remove(&mut self, uid: u32, key: SessionKey, tools: &mut Tools) {
        let Some(entry) = self.sessions.remove(&key) else { return };
        tools.watcher.unwatch(self.tokens(key).session, entry.kernel);
        if let Some(endpoint) = entry.endpoint {
            tools.endpoints().index().remove(endpoint.entry(), (uid, key));
        }
    }

    pub fn remove_all(&mut self, watcher: &mut Watcher) {
        for (key, entry) in std::mem::take(&mut self.sessions).iter_mut() {
            watcher.unwatch(self.tokens(*key).session, std::mem::take(&mut entry.kernel));
        }
        for (key, watches) in std::mem::take(&mut self.exit_waits) {
            watcher.unwatch(self.tokens(key).exit_wait, watches);
        }
    }

    fn entry(&mut self, key: SessionKey) -> &mut Entry {
        if !self.sessions.contains_key(&key) {
            self.sessions.insert(key, Entry::default());
        }
        self.sessions.get_mut(&key).expect("the entry has just been found or made")
    }
}
