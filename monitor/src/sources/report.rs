//! The message that a source sends a worker when something has happened to one of its sessions.

use std::{sync::Arc, time::Duration};

use presenced_core::Hint;

use super::{
    Source,
    ebpf::{self, ExitReport},
};

/// A worker chooses a key for each thing that it watches, and gets it back in the reports. The sources
/// give it no meaning. A worker never reuses one, so a late report cannot reach the wrong session.
pub type Key = u64;

pub struct Report {
    pub key: Key,
    pub source: Source,
    /// The time at which the source saw it, on the monotonic clock.
    pub at: Duration,
    pub news: News,
}

pub enum News {
    /// The eBPF exit probe saw the last thread of the process begin to exit. The process's descriptors
    /// may still be open.
    Exit(Arc<ExitReport>),
    /// The socket with this inode was closed for the last time.
    Close(u32),
    /// The process has probably finished exiting. It needs a check, because an `exec` by another
    /// thread can also make a pidfd readable for an instant.
    PidfdReadable,
}

impl Report {
    /// Translates the report for `monitor-core`, which knows nothing of sources.
    pub fn hint(&self) -> Hint {
        match &self.news {
            News::Exit(report) => {
                let exit = &report.exited;
                let sockets = exit.sockets.iter().map(|socket| socket.inode);
                let doomed = sockets.filter(|socket| exit.dooms(*socket)).collect();
                Hint::Exit { process: ebpf::process_of(exit), doomed }
            }
            News::Close(socket) => Hint::Close(*socket),
            News::PidfdReadable => Hint::MaybeExit,
        }
    }
}
