//! Collects what the kernel says about how one session's owner exited.
//!
//! The owner is the session's process. The eBPF exit probe gives the most. Without it, the wait
//! status is read from /proc or from a pidfd.

use std::sync::Arc;

use presenced_api::ExitCause;
use presenced_core::{Liveness, Process};
use presenced_ebpf::Exited;

use super::{token::Tokens, tools::Tools};
use crate::{
    events::exit,
    evidence::process::{self, Stat},
    sources::{
        News, Report,
        ebpf::{self, ExitReport},
        watcher::Watcher,
    },
    trees::Trees,
};

#[derive(Default)]
pub struct ExitStatus {
    /// The eBPF exit probe's report, which also names the sender of a fatal signal.
    report: Option<Arc<ExitReport>>,
    /// The status as `wait` would give it, which is all that there is without that probe.
    wait_status: Option<u32>,
}

impl ExitStatus {
    /// Keeps a report, and returns it, if it is the exit probe's report on this owner.
    pub fn take_report(&mut self, report: &Report, owner: Option<Process>) -> Option<&Exited> {
        let News::Exit(exit) = &report.news else { return None };
        if owner != Some(ebpf::process_of(&exit.exited)) {
            return None;
        }
        Some(&self.report.insert(exit.clone()).exited)
    }

    /// Returns the process whose exit the eBPF probe has reported.
    pub fn reported_process(&self) -> Option<Process> {
        self.report.as_ref().map(|report| ebpf::process_of(&report.exited))
    }

    pub fn has_report(&self) -> bool {
        self.report.is_some()
    }

    /// /proc has the status until the process is reaped, and its pidfd has it after that.
    pub fn read_wait_status(&mut self, watcher: &Watcher, owner: Process, stat: Option<&Stat>) {
        let status = stat.and_then(Stat::wait_status).or_else(|| watcher.exit_status(owner));
        if status.is_some() {
            self.wait_status = status;
        }
    }

    pub fn cause(&self, trees: &Trees) -> Option<ExitCause> {
        match &self.report {
            Some(report) => {
                Some(exit::cause_in_report(report, &|ancestors| trees.innermost_session(ancestors)))
            }
            None => self.wait_status.map(exit::cause_in_status),
        }
    }

    /// Looks at the owner of a session that has ended. Returns its state, and whether its exit status
    /// is known.
    pub fn check(&mut self, owner: Process, tokens: Tokens, tools: &Tools) -> (Liveness, bool) {
        let (mut liveness, stat) = process::check(owner);
        if liveness != Liveness::Runs {
            self.read_wait_status(&tools.watcher, owner, stat.as_ref());
        }
        // The exit probe's report has more, and may have come in only now.
        tools.watcher.drain_probes();
        for token in [tokens.session, tokens.exit_wait] {
            tools.inbox.reports.peek(token, |report| {
                self.take_report(report, Some(owner));
            });
        }
        if self.has_report() {
            liveness = Liveness::Exiting;
        }
        (liveness, self.has_report() || self.wait_status.is_some())
    }
}
