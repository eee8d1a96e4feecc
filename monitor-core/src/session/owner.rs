//! What a session knows about its owner, the process whose death ends it.
//!
//! A record only gives a pid or an id. A search of /proc turns that into one process, when the session
//! first appears, and `crate::owner` has the rules for it. This file keeps the result.

use crate::{Doubt, Liveness, Observer, Process};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    /// No search has been made yet, or its result has been forgotten. If the record names no owner, this
    /// lasts until a process is found that has the socket open.
    Unsought,
    Known {
        process: Process,
        /// The eBPF exit probe has reported that its last thread is exiting.
        exit_was_reported: bool,
    },
    /// The owner was found before the host last booted, so it is certainly gone.
    FromEarlierBoot,
    /// A claim's owner was stored under another pid or time namespace, so it cannot be checked.
    OutOfSight,
    /// A search that could see every process found that none of them is the owner. A session that was
    /// stored as dead, with no owner that can be checked, also has this.
    Nobody,
    /// The search could not tell which process is the owner, if any is.
    Unsure {
        doubt: Doubt,
        /// Time has passed, and may have changed the answer, so the next check searches again.
        is_stale: bool,
    },
}

impl Owner {
    pub fn known(process: Process) -> Self {
        Self::Known { process, exit_was_reported: false }
    }

    pub fn from_process(process: Option<Process>) -> Self {
        process.map_or(Self::Unsought, Self::known)
    }

    pub fn process(self) -> Option<Process> {
        if let Self::Known { process, .. } = self { Some(process) } else { None }
    }

    /// Whether a search has ever found the owner, in this boot or in an earlier one.
    pub fn was_ever_found(self) -> bool {
        matches!(self, Self::Known { .. } | Self::FromEarlierBoot)
    }

    pub fn was_exit_reported(self) -> bool {
        matches!(self, Self::Known { exit_was_reported: true, .. })
    }

    pub fn note_exit_reported(&mut self) {
        if let Self::Known { exit_was_reported, .. } = self {
            *exit_was_reported = true;
        }
    }

    pub fn mark_doubt_stale(&mut self) {
        if let Self::Unsure { is_stale, .. } = self {
            *is_stale = true;
        }
    }

    /// Finds out whether the owner runs. This returns `None` if there is no process to check, because
    /// the session names no owner (`names_owner` is false) and nobody has been found with its socket.
    ///
    /// A reported exit is proof enough of death. So after such a report, /proc is read only if
    /// `awaits_end_of_exit` says that the caller must know whether the exit is complete.
    pub fn check(
        self,
        observer: &mut impl Observer,
        names_owner: bool,
        awaits_end_of_exit: bool,
    ) -> Option<Liveness> {
        let liveness = match self {
            Self::Known { process, exit_was_reported: false } => observer.process(process),
            Self::Known { process, exit_was_reported: true } => {
                if awaits_end_of_exit && observer.process(process) == Liveness::Gone {
                    Liveness::Gone
                } else {
                    Liveness::Exiting
                }
            }
            Self::FromEarlierBoot => Liveness::Gone,
            Self::OutOfSight => Liveness::Unknown(Doubt::PidInvisible),
            Self::Nobody | Self::Unsure { .. } | Self::Unsought if !names_owner => return None,
            Self::Nobody => Liveness::Gone,
            Self::Unsure { doubt, .. } => Liveness::Unknown(doubt),
            Self::Unsought => Liveness::Unknown(Doubt::OwnerUnknown),
        };
        Some(liveness)
    }
}
