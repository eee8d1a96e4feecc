//! The directory watcher: one thread for each registry, which finds the files that its globs match and
//! tells each file's worker.
//!
//! All of a registry's users depend on this thread. So it reads no file, works in small steps, and asks
//! nothing of a filesystem that can hang. It hands a directory on such a filesystem to the worker of
//! whoever mounted it. This file has the handle through which other threads reach it.

mod endpoints;
mod thread;

use std::{
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use presenced_api::Time;
use presenced_core::CarryOver;
use tokio::sync::oneshot;

pub use self::{
    endpoints::{DirectoryWatch, Endpoints},
    thread::spawn,
};
use crate::{
    config::{Registry, Settings},
    pool::{Health, Progress},
    registry::tree::Relist,
    sys::{dir::DirEntryId, notify::SharedInotify, waker::Waker},
};

/// A socket that a session has left behind, and that its record named by a path that no glob matches.
/// A glob may still match the same file by another path, such as one without a symbolic link in it.
pub struct LeftSocket {
    pub uid: u32,
    pub path: Arc<Path>,
    pub entry: DirEntryId,
    /// What the ended session knew of the socket, for the session that takes it over.
    pub carry_over: CarryOver,
}

/// How much the workers must have been told before a waiting thread goes on.
#[derive(Clone, Copy)]
pub enum Delivered {
    /// Everything that inotify has reported so far. This waits for no directory to be listed.
    Events,
    /// That, and every file in the directories that are still being listed.
    Listings,
}

/// What other threads have asked of the watcher since it last woke.
#[derive(Default)]
struct Tasks {
    configuration: Option<(Arc<Registry>, Settings)>,
    relist: Relist,
    left_sockets: Vec<LeftSocket>,
    waiters: Vec<(Delivered, oneshot::Sender<()>)>,
    must_stop: bool,
}

pub struct DirWatcher {
    /// The registry's one inotify instance, which its workers use too.
    pub inotify: Arc<SharedInotify>,
    pub endpoints: Arc<Endpoints>,
    waker: Arc<Waker>,
    progress: Progress,
    /// No other lock is taken while any of these three is held.
    tasks: Mutex<Tasks>,
    health: Mutex<Health>,
    last_scan: Mutex<Option<Time>>,
    has_directory: AtomicBool,
}

impl DirWatcher {
    /// Makes the handle. [`spawn`] starts the thread.
    pub fn new() -> std::io::Result<Arc<Self>> {
        let inotify = SharedInotify::new()?;
        let waker = Waker::new()?;
        Ok(Arc::new(Self {
            endpoints: Endpoints::new(inotify.new_queue(&waker)),
            inotify,
            waker,
            progress: Progress::default(),
            tasks: Mutex::default(),
            health: Mutex::default(),
            last_scan: Mutex::default(),
            has_directory: AtomicBool::new(false),
        }))
    }

    pub fn configure(&self, registry: Arc<Registry>, settings: Settings) {
        self.tasks.lock().configuration = Some((registry, settings));
        self.waker.wake();
    }

    /// Asks the watcher to report files again although they have not changed, because a worker has
    /// dropped the first reports.
    pub fn list_again(&self, whose: Relist) {
        let mut tasks = self.tasks.lock();
        tasks.relist = tasks.relist.and(whose);
        drop(tasks);
        self.waker.wake();
    }

    pub fn hand_over(&self, socket: LeftSocket) {
        self.tasks.lock().left_sockets.push(socket);
        self.waker.wake();
    }

    /// The channel gets a value once that much has been delivered. It closes if the watcher stops.
    pub fn when_delivered(&self, what: Delivered) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        let mut tasks = self.tasks.lock();
        if !tasks.must_stop {
            tasks.waiters.push((what, sender));
        }
        drop(tasks);
        self.waker.wake();
        receiver
    }

    /// Ends a long idle sleep, so that the watcher notices work that is due each second.
    pub fn wake(&self) {
        self.waker.wake();
    }

    pub fn stop(&self) {
        self.tasks.lock().must_stop = true;
        self.waker.wake();
    }

    pub fn is_stalled(&self) -> bool {
        self.progress.is_stalled()
    }

    pub fn health(&self) -> Health {
        self.health.lock().clone()
    }

    /// Returns when the globs were last expanded in full.
    pub fn last_scan(&self) -> Option<Time> {
        *self.last_scan.lock()
    }

    /// Whether the first scan found a directory that could hold one of the registry's files.
    pub fn has_directory(&self) -> bool {
        self.has_directory.load(Relaxed)
    }

    fn take_tasks(&self) -> Tasks {
        let mut tasks = self.tasks.lock();
        let must_stop = tasks.must_stop;
        std::mem::replace(&mut *tasks, Tasks { must_stop, ..Tasks::default() })
    }
}
