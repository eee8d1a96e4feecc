//! The inner supervisor, which is the command's parent. It passes signals on, and stops all its
//! descendants when the command exits, when the claim is lost, or when the outer supervisor dies.

use std::{
    future::pending, io, os::unix::process::ExitStatusExt, pin::pin, process::ExitStatus,
    time::Duration,
};

use anyhow::anyhow;
use rustix::process::{Pid, Signal, WaitOptions, getppid, setsid, wait};
use tokio::time::sleep;

use super::{
    Job,
    claim_watch::uptime,
    descendants, redirect_stdin_and_stdout_to_null,
    signals::{Received, Signals, exit_like, leads_its_own_group, signal_child, signal_group_of},
};
use crate::{Completion, Exit, Failure, narrate, process::ProcEntry};

struct Supervisor {
    /// The process that the user started. It owns the claim, and a shell's job control sees its state.
    owner: ProcEntry,
    outer: Pid,
    /// The command, until it has been waited for. Its pid cannot be reused before that.
    command: Option<Pid>,
    /// What made the supervisor stop the descendants, once something has.
    reason: Option<Reason>,
    /// The uptime at which to send SIGKILL, once SIGTERM has been sent.
    kill_at: Option<Duration>,
}

enum Reason {
    CommandExited(ExitStatus),
    ClaimLost(&'static str),
}

pub fn run(mut job: Job, owner: ProcEntry, outer: Pid, signals: Signals) -> Completion {
    let name = narrate::session_name(&job.grant.reply.value);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if job.grant.has_run_out() {
        return Err(Failure(
            Exit::CannotTell,
            anyhow!("{name} may have been lost as it was granted"),
        ));
    }
    signals.prepare(&mut job.command);
    let child = job.command.spawn().map_err(|error| Failure::to_run(&job.command, &error))?;
    // A signal to the job's process group or session must not kill both supervisors.
    let _ = setsid();
    redirect_stdin_and_stdout_to_null();
    let command = Some(Pid::from_child(&child));
    let mut supervisor = Supervisor { owner, outer, command, reason: None, kill_at: None };
    let result = runtime.block_on(supervisor.until_time_to_kill(&job, signals));
    // The command needs no search, so it goes first.
    if let Some(command) = supervisor.command {
        signal_child(command, libc::SIGKILL);
    }
    descendants::kill_all();
    // The owner may have been stopped along with the command, and the claim lasts until it exits.
    owner.signal(Signal::CONT);
    result?;
    match supervisor.reason {
        Some(Reason::CommandExited(status)) => exit_like(status),
        // The message comes last, because a full pipe or a paused terminal can block a write.
        Some(Reason::ClaimLost(cause)) => Err(Failure(
            Exit::CannotTell,
            anyhow!("{name} {cause}, so its command has been stopped"),
        )),
        // The outer supervisor has died, so nobody is waiting for this status.
        None => Ok(Exit::No),
    }
}

impl Supervisor {
    /// Returns when no descendant is left, or when those that are must be killed.
    async fn until_time_to_kill(&mut self, job: &Job, signals: Signals) -> io::Result<()> {
        let signals = signals.into_async()?;
        let mut loss = pin!(job.grant.until_lost(&job.client, job.kill_after));
        let mut is_lost = false;
        loop {
            let status = self.wait_for_children();
            if getppid() != Some(self.outer) {
                return Ok(());
            }
            if let Some(status) = status {
                self.stop(Reason::CommandExited(status), uptime().saturating_add(job.kill_after));
            }
            if self.command.is_none() && !descendants::any_left() {
                return Ok(());
            }
            tokio::select! {
                biased;
                () = sleep_until(self.kill_at) => return Ok(()),
                loss = &mut loss, if !is_lost => {
                    is_lost = true;
                    self.stop(Reason::ClaimLost(loss.cause), loss.kill_at);
                }
                signal = signals.next() => self.pass_on(&signal?),
            }
        }
    }

    /// Passes a signal on to the command, unless it is not meant for that or has reached it already.
    fn pass_on(&self, signal: &Received) {
        let Some(command) = self.command else { return };
        // Some programs signal their parent when they are ready, and would die of that signal.
        if signal.is_about_this_process() || signal.sender == Some(command) {
            return;
        }
        // The outer supervisor uses `sigqueue` only for the signals that it got from the terminal.
        let is_from_terminal = signal.is_from_terminal() || signal.was_queued_by(self.outer);
        if !is_from_terminal {
            signal_child(command, signal.number);
        } else if leads_its_own_group(command) {
            // The command has left the terminal's foreground group, as `timeout` does.
            signal_group_of(command, signal.number);
        }
    }

    /// Waits for the children that have exited. Returns the command's status if it is one of them.
    fn wait_for_children(&mut self) -> Option<ExitStatus> {
        let mut exit_status = None;
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        while let Ok(Some((pid, status))) = wait(options) {
            if Some(pid) != self.command {
                continue;
            }
            // The owner stops and continues with the command, so that Ctrl-Z works in a shell.
            if status.stopped() {
                self.owner.signal(Signal::STOP);
            } else if status.continued() {
                self.owner.signal(Signal::CONT);
            } else {
                self.command = None;
                exit_status = Some(ExitStatus::from_raw(status.as_raw()));
            }
        }
        exit_status
    }

    /// Sends SIGTERM unless that has been done, and sees that SIGKILL follows by `kill_at`.
    fn stop(&mut self, reason: Reason, kill_at: Duration) {
        self.kill_at = Some(self.kill_at.map_or(kill_at, |earlier| earlier.min(kill_at)));
        if self.reason.is_none() {
            self.reason = Some(reason);
            if descendants::any_left() {
                descendants::terminate_all();
            }
        }
    }
}

async fn sleep_until(time: Option<Duration>) {
    match time {
        Some(time) => sleep(time.saturating_sub(uptime())).await,
        None => pending().await,
    }
}
