//! How a process ended: the `exit` and `outcome` fields of sessions and events.

use serde::{Deserialize, Serialize};

/// The signals that dump core by default.
const CRASH_SIGNALS: [&str; 10] = [
    "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGQUIT", "SIGSEGV", "SIGSYS", "SIGTRAP", "SIGXCPU",
    "SIGXFSZ",
];

/// A one-word summary of an [`ExitCause`].
#[derive(
    Clone, Copy, PartialEq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Clean,
    Failed,
    Crashed,
    Killed,
    Oom,
}

/// A process's exit status, with what the kernel showed of its cause.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ExitCause {
    pub code: Option<i32>,
    pub signal: Option<String>,
    /// Whether it dumped core.
    pub core: bool,
    /// Whether the out-of-memory killer ended it. `None` means that the monitor cannot tell.
    pub oom: Option<bool>,
    /// The process that sent the fatal signal.
    pub sender: Option<Sender>,
    pub after_signal: Option<AfterSignal>,
    pub peak_rss_bytes: Option<u64>,
}

/// A signal that a process caught shortly before it exited by itself.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct AfterSignal {
    pub signal: String,
    /// A signal from a terminal has none.
    pub sender: Option<Sender>,
}

/// A process that sent a signal.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Sender {
    pub pid: Option<u32>,
    pub uid: u32,
    pub comm: Option<String>,
    /// The sender's ancestors at the time of the signal, with its parent first.
    #[serde(default)]
    pub ancestors: Vec<Ancestor>,
    /// `REGISTRY/ID` of the session whose tree it was in, and that session's user.
    pub session: Option<String>,
    pub session_uid: Option<u32>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Ancestor {
    pub pid: u32,
    pub uid: u32,
    pub comm: String,
}

/// A process that asked for a removal.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Actor {
    pub pid: Option<u32>,
    pub uid: u32,
    pub comm: Option<String>,
}

impl ExitCause {
    pub fn outcome(&self) -> Outcome {
        if self.oom == Some(true) {
            return Outcome::Oom;
        }
        match self.signal.as_deref() {
            Some(signal) if CRASH_SIGNALS.contains(&signal) => Outcome::Crashed,
            Some(_) => Outcome::Killed,
            None if self.code == Some(0) => Outcome::Clean,
            None => Outcome::Failed,
        }
    }

    /// Returns the cause as this user may see it, which is without other users' processes.
    pub fn redacted_for(&self, uid: u32) -> Self {
        let mut cause = self.clone();
        cause.sender = cause.sender.and_then(|sender| sender.redacted_for(uid));
        if let Some(caught) = &mut cause.after_signal {
            caught.sender = caught.sender.take().and_then(|sender| sender.redacted_for(uid));
        }
        cause
    }

    /// Returns the process whose signal ended this one, or made it exit. The signal that was caught
    /// comes first, because a process that raises it again is its own last sender.
    pub fn culprit(&self) -> Option<&Sender> {
        match &self.after_signal {
            Some(caught) => caught.sender.as_ref(),
            None => self.sender.as_ref(),
        }
    }
}

impl Sender {
    /// Returns what this user may know of the sender, which is nothing if it is another user's.
    pub fn redacted_for(mut self, uid: u32) -> Option<Self> {
        if self.uid != uid {
            return None;
        }
        self.ancestors.retain(|ancestor| ancestor.uid == uid);
        if self.session_uid != Some(uid) {
            self.session = None;
            self.session_uid = None;
        }
        Some(self)
    }
}
