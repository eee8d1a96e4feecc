//! Decides what `presenced kill-orphans` sends to whom, and when it is done.
//!
//! The command lists the orphans again and again, and gives each listing to [`KillPlan::step`]. A signal
//! goes only to a process that the latest listing shows as an orphan which is not spared.

use alloc::{
    collections::{BTreeMap, BTreeSet},
    vec::Vec,
};
use core::time::Duration;

use super::Spared;
use crate::{Moment, Process};

/// An orphan that is still there this long after the first SIGKILL counts as a survivor.
const KILL_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KillSignal {
    Term,
    Kill,
}

/// One orphan in the monitor's listing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ListedOrphan {
    pub pid: u32,
    /// The caller is not told the start time of another user's process.
    pub start: Option<u64>,
    pub spared: Option<Spared>,
}

#[derive(Debug, PartialEq)]
pub enum KillStep {
    /// Send these signals, if there are any, wait a moment, and list the orphans again.
    Continue(Vec<(Process, KillSignal)>),
    /// These pids should have gone, and have not.
    Done { survivors: Vec<u32> },
}

pub struct KillPlan {
    /// Orphans that are in use are killed too.
    is_forced: bool,
    /// The command's own process and its ancestors.
    own_line: BTreeSet<Process>,
    timeout: Duration,
    first_signal_at: Option<Moment>,
    first_kill_at: Option<Moment>,
    sent: BTreeMap<Process, KillSignal>,
    /// The kernel has refused to signal these.
    refused: BTreeSet<Process>,
    /// The last listing had nothing that can be killed.
    was_clear: bool,
}

impl KillPlan {
    pub fn new(is_forced: bool, timeout: Duration, own_line: BTreeSet<Process>) -> Self {
        Self {
            is_forced,
            own_line,
            timeout,
            first_signal_at: None,
            first_kill_at: None,
            sent: BTreeMap::new(),
            refused: BTreeSet::new(),
            was_clear: false,
        }
    }

    /// Whether this is the command itself, or one of its ancestors.
    pub fn is_own(&self, orphan: &ListedOrphan) -> bool {
        orphan.process().is_some_and(|process| self.own_line.contains(&process))
    }

    /// Whether this orphan is meant to go.
    pub fn is_target(&self, orphan: &ListedOrphan) -> bool {
        let is_spared = match orphan.spared {
            None => false,
            Some(Spared::InUse) => !self.is_forced,
            Some(_) => true,
        };
        !is_spared && !self.is_own(orphan)
    }

    pub fn note_refused(&mut self, process: Process) {
        self.refused.insert(process);
    }

    pub fn step(&mut self, orphans: &[ListedOrphan], now: Moment) -> KillStep {
        let targets: Vec<_> = orphans.iter().filter(|orphan| self.is_target(orphan)).collect();
        let mut reachable: Vec<_> = targets.iter().filter_map(|orphan| orphan.process()).collect();
        reachable.retain(|process| !self.refused.contains(process));

        // A process that forks and exits can slip through one listing, so two must agree.
        let is_clear = reachable.is_empty();
        let has_given_up = self.first_kill_at.is_some_and(|first| now >= first + KILL_WAIT);
        if (is_clear && self.was_clear) || has_given_up {
            return KillStep::Done { survivors: targets.iter().map(|orphan| orphan.pid).collect() };
        }
        self.was_clear = is_clear;
        if is_clear {
            return KillStep::Continue(Vec::new());
        }

        let is_overdue = self.first_signal_at.is_some_and(|first| now >= first + self.timeout);
        self.first_signal_at.get_or_insert(now);
        let mut signal = KillSignal::Term;
        if is_overdue {
            signal = KillSignal::Kill;
            self.first_kill_at.get_or_insert(now);
        }
        // Parents come first, so that none has the time to start a child again.
        reachable.sort_by_key(|process| (process.start, process.pid));
        let mut signals = Vec::new();
        for process in reachable {
            if self.sent.insert(process, signal) != Some(signal) {
                signals.push((process, signal));
            }
        }
        KillStep::Continue(signals)
    }
}

impl ListedOrphan {
    fn process(&self) -> Option<Process> {
        Some(Process { pid: self.pid, start: self.start? })
    }
}
