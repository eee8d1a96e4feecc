//! The outer supervisor's loop, which passes signals on to its child until that exits.

use std::{io, os::unix::process::ExitStatusExt, process::ExitStatus};

use rustix::process::{Pid, WaitOptions, getpid, getppid, wait};

use super::sys::{Received, Signals, signal_child};

/// The terminal sends these to a whole process group, so the command has got them already.
const FROM_THE_TERMINAL: [i32; 6] =
    [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGWINCH];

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
        pass_on(&signals.next()?, child);
    }
}

/// Passes a signal on to the child, unless it is not meant for the command or has reached it already.
pub fn pass_on(signal: &Received, child: Pid) {
    let is_from_terminal = signal.is_from_kernel && FROM_THE_TERMINAL.contains(&signal.number);
    // A write to a closed pipe raises SIGPIPE, with the writer as its sender.
    let is_our_own = signal.number == libc::SIGCHLD || signal.sender == Some(getpid());
    if !is_from_terminal && !is_our_own {
        signal_child(child, signal.number);
    }
}
