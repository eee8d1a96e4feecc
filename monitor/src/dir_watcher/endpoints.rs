//! Watches the directories in which sessions have their sockets.
//!
//! A record can name a socket anywhere, also where no glob leads. So a worker asks here for an inotify
//! watch on the socket's directory, and notes which session is at which name in it. The directory
//! watcher then tells that session when the name is created, removed or replaced.

use std::{
    collections::{BTreeSet, HashMap},
    ffi::OsStr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::{Mutex, MutexGuard};
use presenced_core::{EndpointIndex, UserSession};
use rustix::fs::inotify::ReadFlags;

use crate::sys::{
    self,
    dir::{Dir, DirEntryId, DirId},
    notify::{ENTRIES, InotifyQueue},
};

pub struct Endpoints {
    inotify: InotifyQueue,
    /// No other lock is taken while this one is held.
    index: Mutex<EndpointIndex<DirEntryId>>,
    /// The key is the inotify watch descriptor. inotify's lock may be taken while this one is held.
    watches: Mutex<HashMap<i32, (DirId, Weak<DirectoryWatch>)>>,
    /// The watch that was last asked for, since the next session's socket is often in the same
    /// directory. No other lock is taken while this one is held.
    latest: Mutex<Option<(DirId, Weak<DirectoryWatch>)>>,
}

/// The directory stays watched until the last session that holds this has dropped it.
pub struct DirectoryWatch {
    pub id: DirId,
    endpoints: Arc<Endpoints>,
    /// This is `None` if inotify refused, so that only the periodic check sees changes there.
    descriptor: Option<i32>,
    /// The directory was deleted, and a new one may have been given its inode number.
    is_deleted: AtomicBool,
}

impl DirectoryWatch {
    pub fn is_active(&self) -> bool {
        self.descriptor.is_some() && !self.is_deleted.load(Relaxed)
    }
}

impl Drop for DirectoryWatch {
    fn drop(&mut self) {
        let Some(descriptor) = self.descriptor else { return };
        let mut watches = self.endpoints.watches.lock();
        // Another worker may have asked for the same directory since the last reference went.
        if watches.get(&descriptor).is_some_and(|(_, watch)| watch.strong_count() == 0) {
            watches.remove(&descriptor);
            self.endpoints.inotify.unwatch(descriptor);
            if watches.is_empty() {
                watches.shrink_to_fit();
            }
        }
    }
}

impl Endpoints {
    pub(super) fn new(inotify: InotifyQueue) -> Arc<Self> {
        Arc::new(Self {
            inotify,
            index: Mutex::default(),
            watches: Mutex::default(),
            latest: Mutex::default(),
        })
    }

    pub fn index(&self) -> MutexGuard<'_, EndpointIndex<DirEntryId>> {
        self.index.lock()
    }

    pub fn watch(self: &Arc<Self>, dir: &Dir, id: DirId) -> Arc<DirectoryWatch> {
        let latest = self.latest.lock().clone();
        if let Some((latest_id, watch)) = latest
            && latest_id == id
            && let Some(watch) = watch.upgrade()
            && watch.is_active()
        {
            return watch;
        }
        let watch = self.add_watch(dir, id);
        *self.latest.lock() = Some((id, Arc::downgrade(&watch)));
        watch
    }

    fn add_watch(self: &Arc<Self>, dir: &Dir, id: DirId) -> Arc<DirectoryWatch> {
        let new_watch = |descriptor| {
            let is_deleted = AtomicBool::new(false);
            Arc::new(DirectoryWatch { id, endpoints: self.clone(), descriptor, is_deleted })
        };
        loop {
            let Ok(descriptor) = self.inotify.watch(&sys::fd_path(dir), ENTRIES) else {
                return new_watch(None);
            };
            let mut watches = self.watches.lock();
            if let Some(shared) = watches.get(&descriptor).and_then(|(_, watch)| watch.upgrade()) {
                return shared;
            }
            // If another worker has dropped the same watch just now, it must be added once more.
            if self.inotify.has(descriptor) {
                let watch = new_watch(Some(descriptor));
                watches.insert(descriptor, (id, Arc::downgrade(&watch)));
                return watch;
            }
        }
    }

    /// Returns the sessions at this name in the directory that was last watched. That is only a guess
    /// at the directory, but it takes no system call.
    pub fn likely_sessions_at(&self, name: &OsStr) -> Vec<UserSession> {
        let latest = self.latest.lock().as_ref().map(|(dir, _)| dir.entry(name));
        match latest {
            Some(entry) => self.index().sessions_at(entry..=entry),
            None => Vec::new(),
        }
    }

    /// Returns the sessions at whose sockets something has happened, or `None` if events were lost.
    pub(super) fn take_touched_sessions(&self) -> Option<Vec<UserSession>> {
        let news = self.inotify.take();
        // This is a set, because many events may concern one name, and many sessions may be at it.
        let mut touched = BTreeSet::new();
        for event in news.events {
            let Some((dir, watch)) = self.watches.lock().get(&event.watch).cloned() else {
                continue;
            };
            if event.flags.contains(ReadFlags::IGNORED)
                && let Some(watch) = watch.upgrade()
            {
                watch.is_deleted.store(true, Relaxed);
            }
            if event.flags.intersects(ReadFlags::IGNORED | ReadFlags::MOVE_SELF) {
                touched.insert(dir.entries().into_inner());
            } else {
                let entry = dir.entry(&event.name);
                touched.insert((entry, entry));
            }
        }
        if news.overflowed {
            return None;
        }
        let mut sessions = Vec::new();
        for (first, last) in touched {
            sessions.extend(self.index().sessions_at(first..=last));
        }
        Some(sessions)
    }
}
