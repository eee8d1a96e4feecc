//! A session as an earlier run of the monitor has stored it, and what its stored owner means now.

use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Exclusion, FilePath, FileVersion, Inheritance, Kind, Process, SessionInfo, SocketId};

#[derive(Clone, Debug, PartialEq)]
pub struct StoredSession {
    /// The event store numbers sessions in the order in which they appear.
    pub generation: u64,
    pub kind: Kind,
    pub path: FilePath,
    pub info: SessionInfo,
    pub state: StoredState,
    /// The session has been in that state for this long.
    pub age: Duration,
    /// The owner, and the view in which the monitor saw it.
    pub owner: Option<(Process, PidView)>,
    pub facts: StoredFacts,
    /// If it is a claim, these are whom it excludes and the slot that it has.
    pub exclusion: Exclusion,
    pub slot: u16,
    /// The record's start time may be a wall-clock time. An earlier release compared such a value
    /// with clock ticks, and so could take a living owner for a stranger.
    pub has_dubious_start_time: bool,
}

/// What was last announced of a stored session.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StoredState {
    Alive,
    /// It has been indeterminate for this long.
    Indeterminate(Duration),
    Dead,
    Withdrawn,
}

/// What a session has found out, and could not find out again after a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StoredFacts {
    pub socket: Option<SocketId>,
    /// The session itself had bound that socket, while its record was at `version`.
    pub own_socket: bool,
    /// The version of the record that the owner was found for. It is 0 once the record has gone.
    pub version: FileVersion,
    /// A version of the record whose pid several processes had.
    pub contested: Option<FileVersion>,
    /// The `stuck` event has been logged.
    pub stuck: bool,
    /// The record's inode, if the record was seen locked.
    pub lock_file: Option<u64>,
    pub inheritance: Option<Inheritance>,
}

/// A pid and a start time name a process only within one boot, and as seen from one pid namespace and
/// one time namespace. The field names are part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PidView {
    /// A hash of the kernel's boot id, or `None` if that could not be read.
    pub boot: Option<u64>,
    pub pid_namespace: u64,
    /// What the time namespace adds to the start times in /proc.
    pub boottime_offset_ns: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StoredOwner {
    None,
    OfThisBoot(Process),
    OfEarlierBoot,
    /// The stored pid and start time mean nothing here, and the process may well be running.
    OfOtherNamespace,
}

impl PidView {
    /// Returns what a process that was seen in this view is in the view `now`.
    pub(crate) fn locate(self, process: Process, now: Self) -> StoredOwner {
        // A boot id that could not be read does not show a reboot, so the process itself is checked.
        if self.boot.is_some() && now.boot.is_some() && self.boot != now.boot {
            StoredOwner::OfEarlierBoot
        } else if self.pid_namespace != now.pid_namespace
            || self.boottime_offset_ns != now.boottime_offset_ns
        {
            StoredOwner::OfOtherNamespace
        } else {
            StoredOwner::OfThisBoot(process)
        }
    }
}

impl StoredSession {
    pub(crate) fn owner_seen_from(&self, now: PidView) -> StoredOwner {
        match self.owner {
            Some((process, then)) => then.locate(process, now),
            None => StoredOwner::None,
        }
    }

    /// A claim has no file from which its owner could be found again. It keeps its stored owner, for
    /// a later monitor that can see that process.
    pub(crate) fn must_find_owner_again(&self, now: PidView) -> bool {
        self.owner_seen_from(now) == StoredOwner::OfOtherNamespace && self.kind != Kind::Claim
    }

    /// Whether the session may have ended only because its socket closed, while its owner goes on
    /// running under a pid that means nothing here.
    pub(crate) fn may_have_ended_before_unseen_owner(&self, now: PidView) -> bool {
        let has_record = self.facts.version != 0;
        self.state == StoredState::Dead
            && has_record
            && self.info.endpoint.is_some()
            && self.must_find_owner_again(now)
    }

    /// Returns the stored state, except that a death which was never really proven does not count.
    pub(crate) fn trusted_state(&self) -> StoredState {
        let has_record = self.facts.version != 0;
        if self.state == StoredState::Dead
            && self.owner.is_none()
            && has_record
            && self.has_dubious_start_time
        {
            return StoredState::Withdrawn;
        }
        self.state
    }
}
