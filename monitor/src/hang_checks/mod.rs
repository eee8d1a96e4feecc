//! Finds the sessions whose process lives but does not respond: it is stopped, frozen, not accepting
//! connections, or late with its heartbeat.
//!
//! `presenced_core::HangCheck` decides for one session. This module runs those checks for one user, in
//! *passes* over all of their sessions. A pass shares its thread with the handling of deaths, so it runs
//! in short slices. It also *rests* afterwards, to stay within a budget of CPU time (`budget.rs`).
//!
//! Among thousands of sessions, the passes are seconds apart. So a session whose owner the eBPF signal
//! probe has seen stopped or continued gets *extra checks*: one soon, and one when the threshold is up.
//! These are outside the budget. The probe reports a process at most ten times a second, which bounds them.
//!
//! The result is only advice. The engine never hears of it, so it can end no session and remove no file.

mod budget;
mod checked_session;
mod listeners;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use presenced_core::{AwakeClock, Deadlines, FileVersion, Moment, SessionKey, Symptom, Thresholds};
use presenced_ebpf::JOB_CONTROL_INTERVAL_NS;
use rustix::time::ClockId;

pub use self::checked_session::Announced;
use self::{
    budget::{Budget, Share},
    checked_session::CheckedSession,
    listeners::Listeners,
};
use crate::sys::{self, clock};

/// In each pass, one session in this many gets a thorough check, which can find a freeze that does not
/// show in the process's CPU time. It costs more, so the sessions take turns.
const THOROUGH_ONE_IN: usize = 256;
/// Waking up for a pass costs about this much CPU time.
const WAKE_UP_COST: Duration = Duration::from_micros(20);
/// A pass that has used this much CPU time rests before it goes on.
const LONGEST_BURST: Duration = Duration::from_millis(25);
/// A pass reads the clock once for this many sessions, to see whether its slice is over.
const SESSIONS_PER_CLOCK_READING: usize = 8;

/// An extra check comes this long after the report of a signal. By then that signal has taken effect,
/// and so have any further ones that the probe has not reported because they followed too soon.
const AFTER_SIGNAL: Duration = Duration::from_nanos(2 * JOB_CONTROL_INTERVAL_NS);

/// What the hang checks of all users share.
#[derive(Default)]
pub struct SharedHangState {
    listeners: Arc<Listeners>,
    budget: Arc<Budget>,
}

/// A pass that is under way.
#[derive(Default)]
struct Pass {
    /// The pass goes on at the session with this key.
    next_key: SessionKey,
    /// The pass has used this much CPU time since it last rested.
    cost: Duration,
    thorough_checks_left: usize,
    /// This is the shortest time between checks that any of the sessions so far needs.
    period: Option<Duration>,
    /// Some session so far needs the listeners' accept queues to be read.
    needs_listeners: bool,
}

impl Pass {
    fn begin(sessions: usize) -> Self {
        Self { thorough_checks_left: sessions.div_ceil(THOROUGH_ONE_IN), ..Self::default() }
    }

    /// Notes what a session that has just been checked needs of the next pass.
    fn note_needs(&mut self, thresholds: Thresholds, has_listener: bool) {
        if let Some(period) = thresholds.period()
            && self.period.is_none_or(|shortest| period < shortest)
        {
            self.period = Some(period);
        }
        if has_listener && !thresholds.unresponsive_after.is_zero() {
            self.needs_listeners = true;
        }
    }
}

/// The hang checks of one user's sessions in one registry.
pub struct HangChecks {
    listeners: Arc<Listeners>,
    share: Share,
    sessions: BTreeMap<SessionKey, CheckedSession>,
    /// The checks go by this clock, which leaves out the time for which the monitor was paused.
    clock: AwakeClock,
    /// This is `None` between passes.
    pass: Option<Pass>,
    /// The next pass, or the next slice of this one, is due at this time.
    deadline: Option<Moment>,
    extra_checks: Deadlines<SessionKey>,
    /// The budget allows no pass before this time.
    rest_until: Moment,
    /// This session had the last thorough check, so it is the turn of those with higher keys.
    last_thorough: SessionKey,
}

impl HangChecks {
    pub fn new(shared: &SharedHangState) -> Self {
        Self {
            listeners: shared.listeners.clone(),
            share: Share::new(shared.budget.clone()),
            sessions: BTreeMap::new(),
            clock: AwakeClock::default(),
            pass: None,
            deadline: None,
            extra_checks: Deadlines::default(),
            rest_until: Moment::ZERO,
            last_thorough: 0,
        }
    }

    /// Returns when [`Self::run`] should next be called.
    pub fn deadline(&self) -> Option<Moment> {
        self.deadline.into_iter().chain(self.extra_checks.earliest()).min()
    }

    /// Begins or updates the checks of a session that has just been announced. Returns its symptom.
    pub fn update(&mut self, key: SessionKey, session: &Announced) -> Option<Symptom> {
        let Some(period) = session.thresholds.period() else {
            self.forget(key);
            return None;
        };
        let now = self.clock.read(sys::now());
        let is_new = !self.sessions.contains_key(&key);
        let checked = self.sessions.entry(key).or_insert_with(|| CheckedSession::new(session, now));
        checked.update(session);
        // A session's first check costs the most, so it is made here, outside the passes' budget. A
        // session that has a symptom is checked too, so that a look-up learns at once if that is over.
        if is_new || checked.symptom().is_some() {
            let waits = self.listeners.waits();
            let unresponsive_after = session.thresholds.unresponsive_after;
            checked.check(unresponsive_after, true, &self.listeners, waits.as_ref(), &|| None, now);
        }
        let symptom = checked.symptom();
        if self.pass.is_none() {
            self.schedule(period);
        }
        symptom
    }

    pub fn forget(&mut self, key: SessionKey) {
        self.sessions.remove(&key);
        self.extra_checks.clear(key);
    }

    /// Notes that the session's owner has been sent a signal that stops or continues it.
    pub fn note_signal(&mut self, key: SessionKey) {
        if self.sessions.contains_key(&key) {
            self.extra_checks.set(key, sys::now() + AFTER_SIGNAL);
        }
    }

    pub fn note_heartbeat(&mut self, key: SessionKey) {
        if let Some(checked) = self.sessions.get_mut(&key) {
            checked.note_heartbeat(self.clock.read(sys::now()));
        }
    }

    /// A new version of a session's record counts as a heartbeat.
    pub fn note_record(&mut self, key: SessionKey, version: FileVersion) {
        let Some(checked) = self.sessions.get_mut(&key) else { return };
        if checked.take_version(version) {
            self.note_heartbeat(key);
        }
    }

    /// Skips the checks that are due, and tries again after `delay`.
    pub fn postpone(&mut self, delay: Duration) {
        while let Some(key) = self.extra_checks.pop_due(sys::now()) {
            self.extra_checks.set(key, sys::now() + delay);
        }
        self.deadline = None;
        self.schedule(delay);
    }

    /// Makes the next check due after `delay`, unless one is due sooner or the budget forbids it.
    fn schedule(&mut self, delay: Duration) {
        let now = sys::now();
        let due = self.rest_until.max(now + delay);
        if self.deadline.is_none_or(|deadline| due < deadline) {
            // This reading settles any delay so far, before the clock is given its new due time.
            self.clock.read(now);
            self.clock.run_until(due);
            self.deadline = Some(due);
        }
    }

    /// Makes the checks that are due, for about `time_slice`. Returns the sessions whose symptom has
    /// changed. `read_version` reads the present version of the file that has a session's heartbeat.
    pub fn run(
        &mut self,
        unresponsive_after: Duration,
        time_slice: Duration,
        read_version: &dyn Fn(SessionKey) -> Option<FileVersion>,
    ) -> Vec<(SessionKey, Option<Symptom>)> {
        if self.deadline.is_some_and(|due| due <= sys::now()) {
            return self.run_pass(unresponsive_after, time_slice, read_version);
        }
        Vec::from_iter(self.run_extra_check(unresponsive_after, read_version))
    }

    /// Makes the next extra check that is due. Returns the session's symptom if that has changed.
    fn run_extra_check(
        &mut self,
        unresponsive_after: Duration,
        read_version: &dyn Fn(SessionKey) -> Option<FileVersion>,
    ) -> Option<(SessionKey, Option<Symptom>)> {
        let key = self.extra_checks.pop_due(sys::now())?;
        let checked = self.sessions.get_mut(&key)?;
        let now = self.clock.read(sys::now());
        let waits = self.listeners.waits();
        let is_thorough = false;
        checked.note_signal();
        let has_changed = checked.check(
            unresponsive_after,
            is_thorough,
            &self.listeners,
            waits.as_ref(),
            &|| read_version(key),
            now,
        );
        if let Some(delay) = checked.time_until_halt_is_reported(unresponsive_after, now) {
            self.extra_checks.set(key, sys::now() + delay);
        }
        if has_changed { Some((key, checked.symptom())) } else { None }
    }

    /// Goes on with the pass, or begins one.
    fn run_pass(
        &mut self,
        unresponsive_after: Duration,
        time_slice: Duration,
        read_version: &dyn Fn(SessionKey) -> Option<FileVersion>,
    ) -> Vec<(SessionKey, Option<Symptom>)> {
        let began = Instant::now();
        let cpu_time_before = clock(ClockId::ThreadCPUTime);
        let mut pass = self.pass.take().unwrap_or_else(|| Pass::begin(self.sessions.len()));
        let now = self.clock.read(sys::now());
        let waits = self.listeners.waits();
        let mut changes = Vec::new();
        let mut is_pass_complete = true;
        for (count, (&key, checked)) in self.sessions.range_mut(pass.next_key..).enumerate() {
            if (count + 1) % SESSIONS_PER_CLOCK_READING == 0 && began.elapsed() >= time_slice {
                pass.next_key = key;
                is_pass_complete = false;
                break;
            }
            let is_thorough = pass.thorough_checks_left > 0 && key > self.last_thorough;
            if is_thorough {
                pass.thorough_checks_left -= 1;
                self.last_thorough = key;
            }
            let read_version = || read_version(key);
            let has_changed = checked.check(
                unresponsive_after,
                is_thorough,
                &self.listeners,
                waits.as_ref(),
                &read_version,
                now,
            );
            if has_changed {
                changes.push((key, checked.symptom()));
            }
            pass.note_needs(checked.thresholds(unresponsive_after), checked.has_listener());
        }
        pass.cost += clock(ClockId::ThreadCPUTime) - cpu_time_before;
        self.deadline = None;
        if is_pass_complete {
            self.end_pass(&pass);
        } else {
            self.pause_pass(pass);
        }
        changes
    }

    /// Keeps an unfinished pass for the next call of `run`, which is due at once unless it must rest.
    fn pause_pass(&mut self, mut pass: Pass) {
        if pass.cost < LONGEST_BURST {
            self.deadline = Some(sys::now());
        } else {
            self.rest_after(pass.cost);
            pass.cost = Duration::ZERO;
            self.schedule(Duration::ZERO);
        }
        self.pass = Some(pass);
    }

    /// Schedules the next pass, unless no session needs one.
    fn end_pass(&mut self, pass: &Pass) {
        // Once every session has had its thorough check, the turns begin again.
        if self.sessions.range(self.last_thorough + 1..).next().is_none() {
            self.last_thorough = 0;
        }
        self.rest_after(pass.cost);
        if let Some(period) = pass.period {
            if pass.needs_listeners {
                self.listeners.refresh(period / 2);
            }
            self.schedule(period);
        }
    }

    /// Forbids further checks until the budget has made up for this much CPU time.
    fn rest_after(&mut self, cost: Duration) {
        self.rest_until =
            sys::now() + self.share.rest_after(WAKE_UP_COST + cost, self.sessions.len());
    }
}
