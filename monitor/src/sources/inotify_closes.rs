//! The `inotify` source: the sockets that one `Watcher` watches for their last close.
//!
//! An inotify watch on /proc/PID/fd/N is a watch on the socket itself. It fires when the last
//! descriptor of that socket is closed, in whichever process, and it needs no privilege.

use presenced_core::{CompactMap, Holder};
use rustix::{fs::inotify::WatchFlags, time::ClockId};

use super::{Key, News, Report, Source, mailbox::Mailbox};
use crate::{
    evidence::process::socket_at,
    sys::{clock, notify::InotifyQueue},
};

pub struct InotifyCloses {
    queue: InotifyQueue,
    /// For each watch descriptor and each key that uses it, this has the inode of the socket.
    sockets: CompactMap<(i32, Key), u32>,
}

impl InotifyCloses {
    pub fn new(queue: InotifyQueue) -> Self {
        Self { queue, sockets: CompactMap::default() }
    }

    /// Watches the holder's socket, and returns the watch descriptor. Returns `None` if the holder's
    /// descriptor is unknown or is no longer that socket, or if inotify refuses.
    pub fn add(&mut self, key: Key, holder: Holder) -> Option<i32> {
        let descriptor = holder.descriptor?;
        let path = format!("/proc/{}/fd/{}", descriptor.thread, descriptor.fd);
        let watch = self.queue.watch(&path, WatchFlags::CLOSE).ok()?;
        self.sockets.insert((watch, key), holder.socket);
        // The descriptor may have become another file since the holder was found.
        if socket_at(descriptor.thread, descriptor.fd) != Some(holder.socket) {
            self.remove(key, watch);
            return None;
        }
        Some(watch)
    }

    pub fn remove(&mut self, key: Key, watch: i32) {
        self.sockets.remove(&(watch, key));
        // The kernel keeps such a watch even after its socket has closed, so it must be removed.
        if self.users_of(watch).next().is_none() {
            self.queue.unwatch(watch);
        }
    }

    /// Turns the queued events into reports. The mailbox's own worker must be the caller.
    pub fn post_reports(&self, mailbox: &Mailbox) {
        let notifications = self.queue.take();
        if notifications.overflowed {
            mailbox.set_overflowed();
        }
        for event in notifications.events {
            for (key, socket) in self.users_of(event.watch) {
                let at = clock(ClockId::Monotonic);
                let report = Report { key, source: Source::Inotify, at, news: News::Close(socket) };
                mailbox.post(report, &mailbox.waker);
            }
        }
    }

    /// Returns each key that uses this watch descriptor, with the inode of its socket.
    fn users_of(&self, watch: i32) -> impl Iterator<Item = (Key, u32)> {
        let entries = self.sockets.range((watch, 0)..=(watch, Key::MAX));
        entries.map(|(&(_, key), &socket)| (key, socket))
    }
}
