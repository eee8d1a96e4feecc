//! Finds out which agent this server works for, and notices when that has exited.
//!
//! The end of standard input usually says so too. But another process may have inherited the other end
//! of the pipe, and a dead agent's claims must not wait for that one.

use std::future::pending;

use presenced_api::reply::Session;
use presenced_client::{Client, Error};
use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, getppid, pidfd_open},
};
use tokio::{io::unix::AsyncFd, sync::watch};

pub struct OwnAgent {
    client: Client,
    /// The agent's process, once the monitor has named it. A wrapper may stand between it and us.
    process: watch::Sender<Option<Pid>>,
}

impl OwnAgent {
    pub fn new(client: Client) -> Self {
        Self { client, process: watch::Sender::new(None) }
    }

    /// Returns the agent's session, or `None` if the monitor knows of none or cannot tell.
    ///
    /// This is asked anew for each call, and not at the start. A new agent may start its servers before
    /// it announces itself, and the answer would then be the agent that started that one.
    pub async fn session(&self) -> Result<Option<Session>, Error> {
        let reply = match self.client.whoami().await {
            Ok(reply) => reply.value,
            Err(Error::Refused(_)) => return Ok(None),
            Err(error) => return Err(error),
        };
        if let Some(pid) = reply.pid {
            self.process.send_replace(Pid::from_raw(pid as i32));
        }
        Ok(reply.session)
    }

    /// Returns once the agent has exited, or the process that started this one.
    pub async fn exited(&self) {
        let parent = getppid();
        let mut process = self.process.subscribe();
        loop {
            let agent = *process.borrow_and_update();
            tokio::select! {
                () = exit_of(parent) => return,
                () = exit_of(agent) => return,
                _ = process.changed() => {}
            }
        }
    }
}

/// Returns once the process has exited. If it cannot be watched, that is never.
async fn exit_of(pid: Option<Pid>) {
    let Some(pid) = pid else { return pending().await };
    let pidfd = match pidfd_open(pid, PidfdFlags::empty()) {
        Ok(pidfd) => pidfd,
        Err(Errno::SRCH) => return,
        Err(_) => return pending().await,
    };
    #[expect(unsafe_code, reason = "tokio has no safe way to wait for a pidfd")]
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
    let registered = unsafe { AsyncFd::register(pidfd) };
    let Ok(pidfd) = registered else { return pending().await };
    if pidfd.readable().await.is_err() {
        pending().await
    }
}
