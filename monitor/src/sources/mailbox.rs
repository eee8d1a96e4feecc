//! A worker's queue of reports. Whichever thread reads a report from the kernel posts it here, and
//! wakes the worker.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use super::{Key, Report};
use crate::sys::waker::Waker;

pub struct Mailbox {
    /// This lock guards the reports that the worker has not taken yet. No other lock may be taken
    /// while it is held.
    reports: Mutex<Vec<Report>>,
    /// These keys' processes have been sent a signal that stops or continues them. It is a set, so that it
    /// cannot grow without end while the worker is stuck. No other lock may be taken under this one either.
    job_control: Mutex<BTreeSet<Key>>,
    /// This is set when a report may have been lost, so that the worker checks every session.
    overflowed: AtomicBool,
    pub waker: Arc<Waker>,
}

impl Mailbox {
    pub fn new() -> rustix::io::Result<Self> {
        let waker = Waker::new()?;
        Ok(Self {
            reports: Mutex::default(),
            job_control: Mutex::default(),
            overflowed: AtomicBool::new(false),
            waker,
        })
    }

    /// Adds a report. `awake` is the calling thread's own waker, so that no thread wakes itself.
    pub fn post(&self, report: Report, awake: &Waker) {
        let mut reports = self.reports.lock();
        let was_empty = reports.is_empty();
        reports.push(report);
        drop(reports);
        // If other reports were waiting, the worker has been woken for them already.
        if was_empty {
            self.waker.wake_unless(awake);
        }
    }

    pub fn take_all(&self) -> Vec<Report> {
        std::mem::take(&mut self.reports.lock())
    }

    /// Notes a signal that stops or continues a process. Unlike a report, that is no evidence of anything.
    pub fn post_job_control(&self, key: Key, awake: &Waker) {
        let is_new = self.job_control.lock().insert(key);
        if is_new {
            self.waker.wake_unless(awake);
        }
    }

    pub fn take_job_control(&self) -> BTreeSet<Key> {
        std::mem::take(&mut self.job_control.lock())
    }

    pub fn is_empty(&self) -> bool {
        let has_reports = !self.reports.lock().is_empty();
        !has_reports && self.job_control.lock().is_empty()
    }

    /// Calls `show` for each report with this key, and leaves them in the mailbox. `show` runs under
    /// the mailbox's lock, so it must not use the sources.
    pub fn peek(&self, key: Key, mut show: impl FnMut(&Report)) {
        for report in self.reports.lock().iter() {
            if report.key == key {
                show(report);
            }
        }
    }

    /// Tells the worker that a report may have been lost.
    pub fn set_overflowed(&self) {
        self.overflowed.store(true, Relaxed);
        self.waker.wake();
    }

    /// Whether a report may have been lost since the last call.
    pub fn take_overflowed(&self) -> bool {
        self.overflowed.swap(false, Relaxed)
    }
}
