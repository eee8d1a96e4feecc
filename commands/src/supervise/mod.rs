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

mod claim_watch;
mod descendants;
mod inner;
mod process;
mod relay;
#[expect(unsafe_code, reason = "neither std nor rustix offers fork or signalfd")]
mod sys;

use std::{
    io,
    process::{Command, ExitStatus},
    time::Duration,
};

use anyhow::Context;
use presenced_client::Client;
use rustix::process::{Pid, Signal, getpid, set_child_subreaper, set_parent_process_death_signal};

pub use self::claim_watch::{Grant, uptime};
use self::{process::Process, relay::relay, sys::Signals};
use crate::{Completion, Exit};

pub struct Job {
    pub client: Client,
    pub grant: Grant,
    pub command: Command,
    /// The longest time between SIGTERM and SIGKILL.
    pub kill_after: Duration,
}

/// Fails if descendants could not be found here. It is called before the claim is taken.
pub fn check_host() -> anyhow::Result<()> {
    Process::current().context("--supervise needs /proc, to find the command's descendants")?;
    Ok(())
}

/// Runs the job, and ends this process as the command has ended. The caller must have only one thread.
pub fn run(job: Job) -> Completion {
    let first = Process::current()?;
    let signals = Signals::block_all()?;
    let mut parent = None;
    // A shell that execs us can leave us its children, such as a `tee` for its output. A subreaper
    // could not tell their orphans from the command's, so a new process becomes the outer supervisor.
    if descendants::any_left() {
        let this = getpid();
        if let Some(outer) = fork()? {
            return finish(relay(outer, None, &signals)?);
        }
        parent = Some(this);
    }
    let this = getpid();
    set_child_subreaper(Some(this))?;
    if let Some(inner) = fork()? {
        let status = relay(inner, parent, &signals);
        descendants::kill_all();
        return finish(status?);
    }
    set_child_subreaper(Some(getpid()))?;
    inner::run(job, first, this, signals)
}

fn finish(status: Option<ExitStatus>) -> Completion {
    match status {
        Some(status) => sys::exit_like(status),
        None => Ok(Exit::No),
    }
}

/// Forks, and returns the child's pid in the parent. The child is woken when its parent dies.
fn fork() -> io::Result<Option<Pid>> {
    let child = sys::fork()?;
    if child.is_none() {
        // SIGCONT also wakes a process that has been stopped.
        set_parent_process_death_signal(Some(Signal::CONT))?;
    }
    Ok(child)
}
