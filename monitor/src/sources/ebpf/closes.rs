//! The table of who waits for which socket to close, and the kernel map that tells the close probe so.
//! `Probes` keeps it under its lock.
//!
//! A watch stays in the table until its watcher removes it, even after the close has been reported.
//! Removing the last watch of a socket always deletes it from the map, so no entry is left behind.

use aya::maps::{HashMap, MapData};
use presenced_core::CompactMap;
use presenced_ebpf::Released;

use super::subscribers::{Subscribers, WatchId};
use crate::{
    sources::{Key, News, Source},
    sys::waker::Waker,
};

/// One watch. The order of the fields keeps all watches of one socket together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Watch {
    /// The socket's own inode.
    socket: u32,
    watcher: u32,
    key: Key,
}

impl Watch {
    fn id(self) -> WatchId {
        WatchId { watcher: self.watcher, key: self.key }
    }
}

pub struct CloseWatches {
    sockets_map: HashMap<MapData, u32, u32>,
    watches: CompactMap<Watch, ()>,
}

impl CloseWatches {
    pub fn new(sockets_map: HashMap<MapData, u32, u32>) -> Self {
        Self { sockets_map, watches: CompactMap::default() }
    }

    /// Returns false if the kernel refused.
    pub fn add(&mut self, id: WatchId, socket: u32) -> bool {
        if !self.is_watched(socket) && self.sockets_map.insert(socket, 0, 0).is_err() {
            return false;
        }
        self.watches.insert(Watch { socket, watcher: id.watcher, key: id.key }, ());
        true
    }

    pub fn remove(&mut self, id: WatchId, socket: u32) {
        self.watches.remove(&Watch { socket, watcher: id.watcher, key: id.key });
        if !self.is_watched(socket) {
            // This fails harmlessly if the close probe has deleted the entry already.
            let _ = self.sockets_map.remove(&socket);
        }
    }

    pub fn remove_all_of(&mut self, watcher: u32) {
        let its_watches: Vec<Watch> =
            self.watches.keys().filter(|watch| watch.watcher == watcher).copied().collect();
        for watch in its_watches {
            self.remove(watch.id(), watch.socket);
        }
    }

    /// Posts the close probe's report to everyone who watches that socket.
    pub fn deliver(&self, released: Released, subscribers: &Subscribers, awake: &Waker) {
        for watch in self.watches_of(released.inode) {
            let news = News::Close(released.inode);
            subscribers.post(watch.id(), Source::EbpfClose, released.monotonic_ns, news, awake);
        }
    }

    fn is_watched(&self, socket: u32) -> bool {
        self.watches_of(socket).next().is_some()
    }

    fn watches_of(&self, socket: u32) -> impl Iterator<Item = &Watch> {
        let first = Watch { socket, watcher: 0, key: 0 };
        let last = Watch { socket, watcher: u32::MAX, key: Key::MAX };
        self.watches.range(first..=last).map(|(watch, ())| watch)
    }

    /// Counts the entries in the kernel map and in the table.
    #[cfg(test)]
    pub fn entry_count(&self) -> usize {
        self.sockets_map.keys().count() + self.watches.len()
    }
}
