//! The cause of a death.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus};

use presenced_ebpf::Exited;
use serde::{Deserialize, Serialize};

use super::Actor;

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
    code: Option<i32>,
    signal: Option<String>,
    core: bool,
    oom: Option<bool>,
    sender: Option<Actor>,
}

impl ExitCause {
    /// From a wait status alone, which cannot tell the out-of-memory killer's SIGKILL from another.
    pub fn from_status(status: u32) -> Self {
        let status = ExitStatus::from_raw(status as i32);
        Self {
            code: status.code(),
            signal: status.signal().map(signal_name),
            core: status.core_dumped(),
            oom: (status.signal() != Some(libc::SIGKILL)).then_some(false),
            sender: None,
        }
    }

    pub fn from_probe(exited: &Exited) -> Self {
        let signal = ExitStatus::from_raw(exited.status as i32).signal();
        let last = exited.sender;
        let sender = (signal == Some(last.signal as i32) && last.pid != 0).then(|| Actor {
            pid: Some(last.pid),
            uid: last.uid,
            comm: Some(comm(&last.comm)),
        });
        // The kernel also marks a process that was dying anyway, to let it free its memory.
        let oom = exited.oom != 0 && signal == Some(libc::SIGKILL) && sender.is_none();
        Self { oom: Some(oom), sender, ..Self::from_status(exited.status) }
    }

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

pub fn comm(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into()
}

fn signal_name(number: i32) -> String {
    match nix::sys::signal::Signal::try_from(number) {
        Ok(signal) => signal.to_string(),
        Err(_) if number >= libc::SIGRTMIN() => format!("SIGRTMIN+{}", number - libc::SIGRTMIN()),
        Err(_) => format!("SIG{number}"),
    }
}
