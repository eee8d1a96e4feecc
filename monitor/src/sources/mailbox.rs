//! How reports reach a worker from whichever thread read them.

use std::{
    os::fd::OwnedFd,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use super::{Key, Report};

pub struct Mailbox {
    reports: Mutex<Vec<Report>>,
    /// Reports were lost, so every session needs a look.
    overflowed: AtomicBool,
    pub bell: OwnedFd,
}

impl Mailbox {
    pub fn new() -> rustix::io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { reports: Mutex::default(), overflowed: AtomicBool::new(false), bell })
    }

    pub fn post(&self, report: Report) {
        self.reports.lock().push(report);
    }

    pub fn take_all(&self) -> Vec<Report> {
        std::mem::take(&mut self.reports.lock())
    }

    pub fn is_empty(&self) -> bool {
        self.reports.lock().is_empty()
    }

    /// Shows one session's reports, and leaves them to be taken.
    pub fn peek(&self, key: Key, show: impl FnMut(&Report)) {
        self.reports.lock().iter().filter(|report| report.key == key).for_each(show);
    }

    pub fn set_overflowed(&self) {
        self.overflowed.store(true, Relaxed);
        self.ring();
    }

    pub fn take_overflowed(&self) -> bool {
        self.overflowed.swap(false, Relaxed)
    }

    pub fn ring(&self) {
        // Fails only if the counter is full, and then the bell is ringing.
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
    }
}
