//! The mailboxes to which the eBPF probes' reports are posted, one for each worker's `Watcher`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    sources::{Key, News, Report, Source, mailbox::Mailbox},
    sys::waker::Waker,
};

/// Says who wants a report: which watcher, and under which of its keys.
#[derive(Clone, Copy)]
pub struct WatchId {
    pub watcher: u32,
    pub key: Key,
}

#[derive(Default)]
pub struct Subscribers {
    /// The key is the watcher's number.
    mailboxes: BTreeMap<u32, Arc<Mailbox>>,
    last_number: u32,
}

impl Subscribers {
    /// Returns the number of the new watcher.
    pub fn add(&mut self, mailbox: Arc<Mailbox>) -> u32 {
        self.last_number += 1;
        self.mailboxes.insert(self.last_number, mailbox);
        self.last_number
    }

    pub fn remove(&mut self, watcher: u32) {
        self.mailboxes.remove(&watcher);
    }

    /// Posts one report. `monotonic_ns` is the time at which the probe ran.
    pub fn post(&self, to: WatchId, source: Source, monotonic_ns: u64, news: News, awake: &Waker) {
        if let Some(mailbox) = self.mailboxes.get(&to.watcher) {
            let at = Duration::from_nanos(monotonic_ns);
            mailbox.post(Report { key: to.key, source, at, news }, awake);
        }
    }

    pub fn post_job_control(&self, to: WatchId, awake: &Waker) {
        if let Some(mailbox) = self.mailboxes.get(&to.watcher) {
            mailbox.post_job_control(to.key, awake);
        }
    }

    /// Tells every worker that a report may have been lost, so that it checks all of its sessions.
    pub fn tell_all_of_loss(&self) {
        for mailbox in self.mailboxes.values() {
            mailbox.set_overflowed();
        }
    }
}
