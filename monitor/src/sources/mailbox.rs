//! How hints reach a worker from whichever thread read them.

use std::{
    os::fd::OwnedFd,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use super::Hint;

pub struct Mailbox {
    hints: Mutex<Vec<Hint>>,
    /// Hints were lost, so every session needs a look.
    overflowed: AtomicBool,
    pub bell: OwnedFd,
}

impl Mailbox {
    pub fn new() -> rustix::io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { hints: Mutex::default(), overflowed: AtomicBool::new(false), bell })
    }

    pub fn post(&self, hint: Hint) {
        self.hints.lock().push(hint);
    }

    pub fn take_all(&self) -> Vec<Hint> {
        std::mem::take(&mut self.hints.lock())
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
