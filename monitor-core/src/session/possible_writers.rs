//! The processes that may have written a record, in a registry whose writers run in containers.
//!
//! Every container has a process with pid 1, so a pid says little. The possible writers are those that had
//! the record's pid, and could reach its file, when that version of it was first searched for. A
//! container that starts later cannot have written it, and does not keep it in place.

use alloc::vec::Vec;

use crate::{Candidate, FileVersion, Process, Search};

#[derive(Clone, Debug)]
pub struct PossibleWriters {
    version: FileVersion,
    /// Those that the last complete search still found running.
    remaining: Vec<Process>,
}

impl PossibleWriters {
    /// Takes the processes that cannot be the writer out of `search`, which was made for `version`.
    /// Returns what the next search must know.
    pub fn narrow(
        earlier: Option<Self>,
        search: &mut Search<Candidate>,
        version: FileVersion,
    ) -> Option<Self> {
        let earlier = earlier.filter(|earlier| earlier.version == version);
        search.found.retain(|found| match &earlier {
            // A process that has lost its way to the file since may still have written it.
            Some(earlier) => earlier.remaining.contains(&found.process),
            None => found.can_reach_record && found.may_be_owner(),
        });
        if search.gap.is_some() {
            return earlier;
        }
        let remaining = search.found.iter().map(|found| found.process).collect();
        Some(Self { version, remaining })
    }

    /// The record lives at least as long as any one of them, so it is enough to watch one at a time.
    pub fn one_to_watch(&self) -> Option<Process> {
        self.remaining.first().copied()
    }
}
