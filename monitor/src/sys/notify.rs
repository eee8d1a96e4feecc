//! Shares one inotify instance among many threads, because the kernel gives even root only 128.
//!
//! Each thread adds its watches through an [`InotifyQueue`] of its own. Some thread reads the kernel's
//! events with [`SharedInotify::pump`], which copies each one to the queues that have its watch and wakes
//! their threads. One instance watches a registry's directories, and another watches sockets close.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use parking_lot::{Mutex, MutexGuard};
use presenced_core::CompactMap;
use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    io::Result,
};

use super::waker::Waker;

/// Counts how often events were lost, because the kernel's queue or an [`InotifyQueue`] was full.
pub static OVERFLOWS: AtomicU64 = AtomicU64::new(0);

/// These flags report changes to the names in a directory, and a move of the directory itself.
pub const ENTRIES: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::MOVE_SELF);

/// This many reads are enough to empty the kernel's queue, if it has its default length.
pub const WHOLE_QUEUE: usize = 1200;
/// An [`InotifyQueue`] holds at most this many events. Further ones are lost.
const QUEUE_LIMIT: usize = 1 << 15;

/// One inotify event.
pub struct Notification {
    pub watch: i32,
    pub flags: ReadFlags,
    /// The name is empty if the event is about the watched file itself.
    pub name: OsString,
}

#[derive(Default)]
pub struct Notifications {
    pub events: Vec<Notification>,
    /// Whether some events were lost, so that the reader must check everything that it watches.
    pub overflowed: bool,
}

/// The part of an [`InotifyQueue`] that the reading thread writes to.
struct Subscriber {
    /// This lock guards the events that the queue's thread has not taken yet. No other lock may be
    /// taken while it is held.
    pending: Mutex<Notifications>,
    waker: Arc<Waker>,
}

pub struct SharedInotify {
    inotify: OwnedFd,
    /// This lock guards the table of who has which watch. It is also held while the kernel's events are
    /// read, which keeps them in order. Only a `Subscriber`'s lock may be taken while it is held.
    routes: Mutex<Routes>,
    /// Counts the watches that were removed from the kernel, so that `watch` can notice a race.
    removals: AtomicU64,
}

#[derive(Default)]
struct Routes {
    /// The key is the queue's number.
    subscribers: BTreeMap<u32, Arc<Subscriber>>,
    last_number: u32,
    /// Each pair is a watch descriptor, and the number of a queue that has that watch.
    watches: CompactMap<(i32, u32), ()>,
}

impl Routes {
    fn subscribers_of(&self, watch: i32) -> impl Iterator<Item = &Subscriber> {
        let pairs = self.watches.range((watch, 0)..=(watch, u32::MAX));
        pairs.map(|((_, number), ())| &*self.subscribers[number])
    }
}

impl AsFd for SharedInotify {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}

impl SharedInotify {
    pub fn new() -> Result<Arc<Self>> {
        let inotify = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC)?;
        Ok(Arc::new(Self { inotify, routes: Mutex::default(), removals: AtomicU64::new(0) }))
    }

    /// Makes a new queue, with no watches yet. `waker` is woken when the queue gets events.
    pub fn new_queue(self: &Arc<Self>, waker: &Arc<Waker>) -> InotifyQueue {
        let subscriber = Arc::new(Subscriber { pending: Mutex::default(), waker: waker.clone() });
        let routes = &mut *self.routes.lock();
        routes.last_number += 1;
        routes.subscribers.insert(routes.last_number, subscriber.clone());
        InotifyQueue { shared: self.clone(), number: routes.last_number, subscriber }
    }

    /// Copies the kernel's events to the queues, with at most `reads` calls of read(2). It never blocks.
    /// `awake` is the calling thread's own waker, so that no thread wakes itself.
    pub fn pump(&self, mut reads: usize, awake: &Waker) {
        let routes = self.routes.lock();
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        while reads > 0 {
            let Ok(event) = reader.next() else { break };
            let watch = event.wd();
            let flags = event.events();
            let name = OsStr::from_bytes(event.file_name().unwrap_or_default().to_bytes());
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                OVERFLOWS.fetch_add(1, SeqCst);
                for subscriber in routes.subscribers.values() {
                    subscriber.lock_and_wake(awake).overflowed = true;
                }
            }
            for subscriber in routes.subscribers_of(watch) {
                subscriber.post(Notification { watch, flags, name: name.into() }, awake);
            }
            if reader.is_buffer_empty() {
                reads -= 1;
            }
        }
    }
}

impl Subscriber {
    fn post(&self, event: Notification, awake: &Waker) {
        let mut pending = self.lock_and_wake(awake);
        if pending.events.len() < QUEUE_LIMIT {
            pending.events.push(event);
        } else if !pending.overflowed {
            OVERFLOWS.fetch_add(1, SeqCst);
            pending.overflowed = true;
        }
    }

    /// Locks the pending events in order to add to them. It wakes the queue's thread, unless something
    /// is pending already, for which that thread has been woken.
    fn lock_and_wake(&self, awake: &Waker) -> MutexGuard<'_, Notifications> {
        let pending = self.pending.lock();
        if pending.events.is_empty() && !pending.overflowed {
            self.waker.wake_unless(awake);
        }
        pending
    }
}

/// One thread's watches in a [`SharedInotify`], and their events. Dropping it removes the watches.
pub struct InotifyQueue {
    shared: Arc<SharedInotify>,
    number: u32,
    subscriber: Arc<Subscriber>,
}

impl InotifyQueue {
    /// Watches `path`, and returns the watch descriptor. The queue gets every event that happens after
    /// this returns. If another queue watches the same file, both get the events that either asked for.
    pub fn watch(&self, path: &str, flags: WatchFlags) -> Result<i32> {
        let shared = &*self.shared;
        // This call is made without the lock, because it can hang in a filesystem.
        let add_watch = || inotify::add_watch(&shared.inotify, path, flags | WatchFlags::MASK_ADD);
        let mut removals_before = shared.removals.load(SeqCst);
        let mut watch = add_watch()?;
        loop {
            shared.routes.lock().watches.insert((watch, self.number), ());
            let removals_after = shared.removals.load(SeqCst);
            if removals_after == removals_before {
                return Ok(watch);
            }
            // Another queue may have had the same watch, and removed it from the kernel before ours was
            // in the table. Adding it again tells: a watch that still exists keeps its descriptor.
            removals_before = removals_after;
            let again = add_watch();
            if again == Ok(watch) {
                return Ok(watch);
            }
            self.unwatch(watch);
            watch = again?;
        }
    }

    /// Gives up a watch. The kernel keeps it for as long as another queue has it.
    pub fn unwatch(&self, watch: i32) {
        let mut routes = self.shared.routes.lock();
        let was_ours = routes.watches.remove(&(watch, self.number)).is_some();
        if was_ours && routes.subscribers_of(watch).next().is_none() {
            // This fails if the kernel has dropped the watch already, as it does for a deleted directory.
            let _ = inotify::remove_watch(&self.shared.inotify, watch);
            self.shared.removals.fetch_add(1, SeqCst);
        }
    }

    /// Whether this queue has added the watch, and has not given it up.
    pub fn has(&self, watch: i32) -> bool {
        self.shared.routes.lock().watches.contains_key(&(watch, self.number))
    }

    /// Returns the events that have been copied to this queue, and empties it.
    pub fn take(&self) -> Notifications {
        std::mem::take(&mut self.subscriber.pending.lock())
    }
}

impl Drop for InotifyQueue {
    fn drop(&mut self) {
        let mut ours = Vec::new();
        for &(watch, number) in self.shared.routes.lock().watches.keys() {
            if number == self.number {
                ours.push(watch);
            }
        }
        for watch in ours {
            self.unwatch(watch);
        }
        self.shared.routes.lock().subscribers.remove(&self.number);
    }
}
