//! Decides what `presenced kill-orphans` sends to whom, and when it is done.
//!
//! The command lists the orphans again and again, and gives each listing to [`KillPlan::step`]. A signal
//! goes only to a process that the latest listing shows as an orphan which is not spared.

use alloc::{
    collections::{BTreeMap, BTreeSet},
    vec::Vec,
};
use core::time::Duration;

use super::{Generation, Spared};
use crate::{Moment, Process};

/// An orphan that is still there this long after SIGKILL counts as a survivor.
const KILL_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KillSignal {
    Term,
    Kill,
}

/// One orphan in the monitor's listing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ListedOrphan {
    /// The session that it is listed under.
    pub generation: Generation,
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

/// Orphans that share the time between SIGTERM and SIGKILL. A session's do, so that an orphan cannot
/// get away by forking again and again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Session(Generation),
    /// This process was spared at first, so its time begins later than the others'.
    Alone(Process),
}

struct Timer {
    first_signal_at: Moment,
    first_kill_at: Option<Moment>,
}

pub struct KillPlan {
    /// Orphans that are in use are killed too.
    is_forced: bool,
    /// The command's own process and its ancestors.
    self_and_ancestors: BTreeSet<Process>,
    timeout: Duration,
    timers: BTreeMap<Group, Timer>,
    once_spared: BTreeSet<Process>,
    sent: BTreeMap<Process, KillSignal>,
    /// The kernel has refused to signal these.
    refused: BTreeSet<Process>,
    /// The last listing had nothing that can be killed.
    was_clear: bool,
}

impl KillPlan {
    pub fn new(is_forced: bool, timeout: Duration, self_and_ancestors: BTreeSet<Process>) -> Self {
        Self {
            is_forced,
            self_and_ancestors,
            timeout,
            timers: BTreeMap::new(),
            once_spared: BTreeSet::new(),
            sent: BTreeMap::new(),
            refused: BTreeSet::new(),
            was_clear: false,
        }
    }

    /// Whether this is the command itself, or one of its ancestors.
    pub fn is_own(&self, orphan: &ListedOrphan) -> bool {
        orphan.process().is_some_and(|process| self.self_and_ancestors.contains(&process))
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
        let mut survivors = Vec::new();
        let mut reachable = Vec::new();
        for orphan in orphans {
            if !self.is_target(orphan) {
                self.once_spared.extend(orphan.process());
                continue;
            }
            survivors.push(orphan.pid);
            let Some(process) = orphan.process() else { continue };
            let mut group = Group::Session(orphan.generation);
            if self.once_spared.contains(&process) {
                group = Group::Alone(process);
            }
            if !self.refused.contains(&process) && !self.has_given_up(group, now) {
                reachable.push((process, group));
            }
        }

        // A process that forks and exits can slip through one listing, so two must agree.
        if reachable.is_empty() && self.was_clear {
            return KillStep::Done { survivors };
        }
        self.was_clear = reachable.is_empty();

        // Parents come first, so that none has the time to start a child again.
        reachable.sort_by_key(|(process, _)| (process.start, process.pid));
        let mut signals = Vec::new();
        for (process, group) in reachable {
            let signal = self.signal_for(group, now);
            if self.sent.insert(process, signal) != Some(signal) {
                signals.push((process, signal));
            }
        }
        KillStep::Continue(signals)
    }

    fn has_given_up(&self, group: Group, now: Moment) -> bool {
        let first_kill_at = self.timers.get(&group).and_then(|timer| timer.first_kill_at);
        first_kill_at.is_some_and(|first| now >= first + KILL_WAIT)
    }

    fn signal_for(&mut self, group: Group, now: Moment) -> KillSignal {
        let timer =
            self.timers.entry(group).or_insert(Timer { first_signal_at: now, first_kill_at: None });
        if now <= timer.first_signal_at + self.timeout {
            return KillSignal::Term;
        }
        timer.first_kill_at.get_or_insert(now);
        KillSignal::Kill
    }
}

impl ListedOrphan {
    fn process(&self) -> Option<Process> {
        Some(Process { pid: self.pid, start: self.start? })
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec;

    use super::{KillSignal::*, *};

    fn orphan(generation: Generation, pid: u32, spared: Option<Spared>) -> ListedOrphan {
        ListedOrphan { generation, pid, start: Some(0), spared }
    }

    fn plan() -> KillPlan {
        KillPlan::new(false, Duration::from_secs(5), BTreeSet::new())
    }

    fn at(seconds: u64) -> Moment {
        Moment::ZERO + Duration::from_secs(seconds)
    }

    fn sends(signals: &[(u32, KillSignal)]) -> KillStep {
        let with_process = |&(pid, signal)| (Process { pid, start: 0 }, signal);
        KillStep::Continue(signals.iter().map(with_process).collect())
    }

    #[test]
    fn a_late_target_gets_its_full_time_unless_it_was_forked_meanwhile() {
        let mut plan = plan();
        let stubborn = orphan(1, 10, None);
        let busy = orphan(1, 11, Some(Spared::InUse));
        assert_eq!(plan.step(&[stubborn, busy], at(0)), sends(&[(10, Term)]));

        let [idle, forked, of_another_session] =
            [orphan(1, 11, None), orphan(1, 12, None), orphan(2, 13, None)];
        assert_eq!(
            plan.step(&[stubborn, idle, forked, of_another_session], at(6)),
            sends(&[(10, Kill), (11, Term), (12, Kill), (13, Term)])
        );
        assert_eq!(plan.step(&[idle, of_another_session], at(10)), sends(&[]));
        assert_eq!(
            plan.step(&[idle, of_another_session], at(12)),
            sends(&[(11, Kill), (13, Kill)])
        );
    }

    #[test]
    fn an_orphan_that_outlasts_sigkill_is_a_survivor() {
        let mut plan = plan();
        let stuck = [orphan(1, 10, None)];
        assert_eq!(plan.step(&stuck, at(0)), sends(&[(10, Term)]));
        // A listing that takes long must not make the command give up before SIGKILL.
        assert_eq!(plan.step(&stuck, at(60)), sends(&[(10, Kill)]));
        assert_eq!(plan.step(&stuck, at(65)), sends(&[]));
        assert_eq!(plan.step(&stuck, at(65)), KillStep::Done { survivors: vec![10] });
    }
}
