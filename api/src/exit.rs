//! How a process ended.

use serde::{Deserialize, Serialize};

/// The signals that dump core by default.
const CRASHES: [&str; 10] = [
    "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGQUIT", "SIGSEGV", "SIGSYS", "SIGTRAP", "SIGXCPU",
    "SIGXFSZ",
];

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

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ExitCause {
    pub code: Option<i32>,
    pub signal: Option<String>,
    pub core: bool,
    pub oom: Option<bool>,
    pub sender: Option<Actor>,
}

/// A process that did something: sent a signal, or asked for a removal.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Actor {
    pub pid: Option<u32>,
    pub uid: u32,
    pub comm: Option<String>,
}

impl ExitCause {
    pub fn outcome(&self) -> Outcome {
        match (self.code, self.signal.as_deref()) {
            _ if self.oom == Some(true) => Outcome::Oom,
            (_, Some(signal)) if CRASHES.contains(&signal) => Outcome::Crashed,
            (_, Some(_)) => Outcome::Killed,
            (Some(0), None) => Outcome::Clean,
            (_, None) => Outcome::Failed,
        }
    }

    /// As this user may see it: without a sender that is another user's process.
    pub fn redacted_for(&self, uid: u32) -> Self {
        Self { sender: self.sender.clone().filter(|sender| sender.uid == uid), ..self.clone() }
    }
}
