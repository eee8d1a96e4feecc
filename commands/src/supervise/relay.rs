//! The outer supervisor's loop, which passes signals on to its child until that exits.

use std::{io, os::unix::process::ExitStatusExt, process::ExitStatus};

use rustix::process::{Pid, WaitOptions, getppid, wait};

use super::signals::{Signals, leads_its_own_group, queue_for_child, signal_child};

/// Returns the child's exit status, or `None` as soon as `parent`, if there is one, has died.
pub fn relay(child: Pid, parent: Option<Pid>, signals: &Signals) -> io::Result<Option<ExitStatus>> {
    loop {
        while let Some((pid, status)) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)? {
            if pid != child {
                continue;
            }
            if !status.stopped() {
                return Ok(Some(ExitStatus::from_raw(status.as_raw())));
            }
            // A stopped supervisor would not notice the loss of the claim.
            signal_child(child, libc::SIGCONT);
        }
        if parent.is_some() && getppid() != parent {
            return Ok(None);
        }
        let signal = signals.next()?;
        if signal.is_from_terminal() {
            // The terminal does not signal the inner supervisor, which is in another session and
            // must decide whether the command has got this signal. Sending it with `sigqueue`
            // instead of `kill` tells that supervisor that it came from the terminal.
            if leads_its_own_group(child) {
                queue_for_child(child, signal.number);
            }
        } else if !signal.is_about_this_process() {
            signal_child(child, signal.number);
        }
    }
}
