//! `presenced claim --supervise`, which runs the command as a child, and makes sure that none of its
//! descendants outlives the claim.
//!
//! ```text
//! outer supervisor     the process that the user started. It owns the claim   (relay.rs)
//! └─ inner supervisor  watches the claim, in a session of its own             (inner.rs)
//!    └─ command        in the outer one's process group, so it has the terminal
//! ```
//!
//! Both supervisors are subreapers, so a process whose parent dies stays their descendant. If either is
//! killed, the other kills all the rest. All of them have the claim's inherited socket, so the claim
//! lasts until the last one has gone.
//!
//! If the process that the user started already has children, it stays above the two supervisors as a
//! third process, which owns the claim and only passes signals on. [`run`] says why.

mod claim_watch;
mod descendants;
mod inner;
mod relay;
#[expect(unsafe_code, reason = "neither std nor rustix offers signalfd or sigqueue")]
mod signals;

use std::{
    fs::File,
    io,
    process::{Command, ExitStatus},
    time::Duration,
};

use anyhow::Context;
use presenced_client::Client;
use rustix::{
    process::{Pid, Signal, getpid, set_child_subreaper, set_parent_process_death_signal},
    stdio::{dup2_stdin, dup2_stdout},
};

pub use self::claim_watch::{Grant, uptime};
use self::{relay::relay, signals::Signals};
use crate::{Completion, Exit, process::ProcEntry};

pub struct Job {
    pub client: Client,
    pub grant: Grant,
    pub command: Command,
    /// The longest time between SIGTERM and SIGKILL.
    pub kill_after: Duration,
}

/// Fails if descendants could not be found here. It is called before the claim is taken.
pub fn check_host() -> anyhow::Result<()> {
    ProcEntry::current().context("--supervise needs /proc, to find the command's descendants")?;
    Ok(())
}

/// Runs the job, and ends this process as the command has ended. The caller must have only one thread.
pub fn run(job: Job) -> Completion {
    let owner = ProcEntry::current()?;
    let signals = Signals::block_all()?;
    let mut parent = None;
    // A shell that execs us can leave us its children, such as a `tee` for its output. A subreaper
    // could not tell their orphans from the command's, so a new process becomes the outer supervisor.
    if descendants::any_left() {
        let this = getpid();
        if let Some(outer) = fork()? {
            redirect_stdin_and_stdout_to_null();
            return finish(relay(outer, None, &signals)?);
        }
        parent = Some(this);
    }
    let this = getpid();
    set_child_subreaper(Some(this))?;
    if let Some(inner) = fork()? {
        redirect_stdin_and_stdout_to_null();
        let status = relay(inner, parent, &signals);
        descendants::kill_all();
        return finish(status?);
    }
    set_child_subreaper(Some(getpid()))?;
    inner::run(job, owner, this, signals)
}

/// Ends this process as its child has ended. With no status, its parent has died and nobody is waiting.
fn finish(status: Option<ExitStatus>) -> Completion {
    match status {
        Some(status) => signals::exit_like(status),
        None => Ok(Exit::No),
    }
}

/// Leaves standard input and output to the command, so that a pipe ends when the command closes it.
fn redirect_stdin_and_stdout_to_null() {
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        let _ = dup2_stdin(&null);
        let _ = dup2_stdout(&null);
    }
}

/// Forks, and returns the child's pid in the parent. The child is woken when its parent dies.
#[expect(unsafe_code, reason = "neither std nor rustix offers fork")]
fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: `presenced claim` has one thread, so the child can find no lock held.
    let child = Pid::from_raw(signals::check(unsafe { libc::fork() })?);
    if child.is_none() {
        // SIGCONT also wakes a process that has been stopped.
        set_parent_process_death_signal(Some(Signal::CONT))?;
    }
    Ok(child)
}
