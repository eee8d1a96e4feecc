//! Connects one session's `HangCheck`, which decides but does no I/O, to the real process and its files.
//!
//! A [`CheckedSession`] has its own copy of all that a check needs, so that checking thousands of sessions
//! touches no other memory.

use std::time::Duration;

use presenced_core::{
    FileVersion, Halt, HangCheck, HangObserver, Moment, Process, Symptom, Thresholds, Waiting,
};

use super::listeners::{Listeners, Waits};
use crate::{evidence::halt, sys::raw};

/// What the hang checks are told about a session whenever it is announced as alive or indeterminate.
pub struct Announced {
    pub thresholds: Thresholds,
    /// This is the session's process. It is `None` if that is unknown, or is another user's, about
    /// which the session's user may learn nothing.
    pub owner: Option<Process>,
    /// This is the inode number of the socket on which the session listens.
    pub listener: Option<u32>,
    /// This is the version of the session's record, or of its heartbeat file. Each new one is a heartbeat.
    pub heartbeat_version: FileVersion,
    /// Another file than the record has the heartbeat. Nothing reports its changes, so each check reads it.
    pub has_heartbeat_file: bool,
    /// The record has changed since it was last stored, perhaps by an earlier run of the monitor.
    pub is_record_rewritten: bool,
    /// This symptom was last stored for the session.
    pub symptom: Option<Symptom>,
}

/// One session that is checked for hangs.
pub struct CheckedSession {
    check: HangCheck,
    owner: Option<Process>,
    listener: Option<u32>,
    /// The owner may go this long without a heartbeat. Zero means that none is expected.
    heartbeat_threshold: Duration,
    /// This is the last version of the record, or of the heartbeat file, that was seen.
    heartbeat_version: FileVersion,
    has_heartbeat_file: bool,
}

impl CheckedSession {
    /// The caller must call [`Self::update`] before the first check.
    pub fn new(session: &Announced, now: Moment) -> Self {
        let mut check = HangCheck::begin(session.symptom, now);
        if session.is_record_rewritten {
            check.beat(now);
        }
        Self {
            check,
            owner: None,
            listener: None,
            heartbeat_threshold: Duration::ZERO,
            heartbeat_version: session.heartbeat_version,
            has_heartbeat_file: false,
        }
    }

    pub fn update(&mut self, session: &Announced) {
        self.owner = session.owner;
        self.listener = session.listener;
        self.has_heartbeat_file = session.has_heartbeat_file;
        self.heartbeat_threshold = session.thresholds.heartbeat;
    }

    pub fn symptom(&self) -> Option<Symptom> {
        self.check.symptom()
    }

    pub fn thresholds(&self, unresponsive_after: Duration) -> Thresholds {
        Thresholds { unresponsive_after, heartbeat: self.heartbeat_threshold }
    }

    pub fn has_listener(&self) -> bool {
        self.listener.is_some()
    }

    pub fn note_heartbeat(&mut self, now: Moment) {
        self.check.beat(now);
    }

    pub fn note_signal(&mut self) {
        self.check.note_signal();
    }

    pub fn time_until_halt_is_reported(
        &self,
        threshold: Duration,
        now: Moment,
    ) -> Option<Duration> {
        self.check.time_until_halt_is_reported(threshold, now)
    }

    /// Notes the record's present version, and returns whether that is a heartbeat.
    pub fn take_version(&mut self, version: FileVersion) -> bool {
        if self.has_heartbeat_file {
            return false;
        }
        let is_new = version != self.heartbeat_version;
        self.heartbeat_version = version;
        is_new
    }

    /// Checks the session, and returns whether [`Self::symptom`] has changed. `waits` is the latest reading
    /// of the accept queues. `read_version` reads the present version of the file that has the heartbeat.
    pub fn check(
        &mut self,
        unresponsive_after: Duration,
        is_thorough: bool,
        listeners: &Listeners,
        waits: Option<&Waits>,
        read_version: &dyn Fn() -> Option<FileVersion>,
        now: Moment,
    ) -> bool {
        let thresholds = self.thresholds(unresponsive_after);
        let earlier = self.symptom();
        let mut observer = HostObserver {
            owner: self.owner,
            listener: self.listener,
            heartbeat_version: &mut self.heartbeat_version,
            listeners,
            waits,
            read_version,
        };
        if self.has_heartbeat_file && observer.has_beaten() {
            self.check.beat(now);
        }
        self.check.check(&mut observer, thresholds, is_thorough, now);
        self.symptom() != earlier
    }
}

/// Answers a check's questions from the real process, its socket and its record.
struct HostObserver<'a> {
    owner: Option<Process>,
    listener: Option<u32>,
    heartbeat_version: &'a mut FileVersion,
    listeners: &'a Listeners,
    waits: Option<&'a Waits>,
    read_version: &'a dyn Fn() -> Option<FileVersion>,
}

impl HangObserver for HostObserver<'_> {
    fn cpu_time(&mut self) -> Option<u64> {
        let pid = self.owner?.pid;
        // The check only asks whether this number has changed. Mixing in the pid makes it change when
        // the session gets a new owner, even one that has used the same CPU time as the old.
        Some(raw::cpu_time(pid)? ^ (u64::from(pid) << 40))
    }

    fn halt(&mut self) -> Option<Halt> {
        halt::of(self.owner?)
    }

    fn waiting(&mut self) -> Waiting {
        let Some(listener) = self.listener else { return Waiting::Nobody };
        let Some(waits) = self.waits else { return Waiting::NotRead };
        match waits.get(&listener) {
            Some(wait) => Waiting::Somebody(*wait),
            None => Waiting::Nobody,
        }
    }

    fn has_listener_to_itself(&mut self) -> bool {
        let (Some(owner), Some(listener)) = (self.owner, self.listener) else { return false };
        self.listeners.is_only_holder(owner.pid, listener)
    }

    fn has_beaten(&mut self) -> bool {
        let Some(version) = (self.read_version)() else { return false };
        let is_new = version != *self.heartbeat_version;
        *self.heartbeat_version = version;
        is_new
    }
}
