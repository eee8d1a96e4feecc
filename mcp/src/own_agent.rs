//! Finds out which agent this server works for, and notices when that has exited.
//!
//! The end of standard input usually says so too. But another process may have inherited the other end
//! of the pipe, and a dead agent's claims must not wait for that one.

use std::future::pending;

use presenced_api::reply::{Session, Whoami};
use presenced_client::{Client, Error};
use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, getppid, pidfd_open},
};
use tokio::{io::unix::AsyncFd, sync::watch};

pub struct OwnAgent {
    client: Client,
    /// The monitor's answer, once that has named a session. The session's owner is not always this
    /// server's parent, because the agent may start the server through a wrapper.
    known: watch::Sender<Option<Whoami>>,
}

impl OwnAgent {
    pub fn new(client: Client) -> Self {
        Self { client, known: watch::Sender::new(None) }
    }

    /// Returns the agent's session, or `None` if the monitor knows of none or cannot tell.
    ///
    /// The server asks the monitor during a tool call, not at start-up. A new agent may start its servers
    /// before it announces itself, and the answer would then be the agent that started that one. The same
    /// would happen if its record were removed, so a later answer never changes the agent's process.
    pub async fn session(&self) -> Result<Option<Session>, Error> {
        match self.client.whoami().await {
            Ok(reply) => self.remember(reply.value),
            Err(Error::Refused(_)) => {}
            Err(error) => return Err(error),
        }
        Ok(self.known.borrow().as_ref().and_then(|known| known.session.clone()))
    }

    fn remember(&self, answer: Whoami) {
        let owner_in = |answer: &Whoami| answer.session.as_ref().map(|session| session.view.pid);
        let known_owner = self.known.borrow().as_ref().and_then(owner_in);
        if known_owner.is_none() || known_owner == owner_in(&answer) {
            self.known.send_replace(Some(answer));
        }
    }

    /// Returns once the agent or this process's parent has exited.
    pub async fn exited(&self) {
        let parent = getppid();
        let mut known = self.known.subscribe();
        loop {
            let pid = known.borrow_and_update().as_ref().and_then(|known| known.pid);
            let agent = pid.and_then(|pid| Pid::from_raw(pid as i32));
            tokio::select! {
                () = exit_of(parent) => return,
                () = exit_of(agent) => return,
                _ = known.changed() => {}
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
