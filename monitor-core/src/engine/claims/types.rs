//! The types in which the engine and its driver speak of claims.

use core::time::Duration;

use arcstr::ArcStr;
use serde::{Deserialize, Serialize};

use crate::{FilePath, InheritedSocket, Process, SessionKey};

/// A waiter's place in the queue. The engine counts them up, so a lower one has arrived earlier.
pub type Place = u64;

/// The options that decide whom a claim excludes. The field names are part of the stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exclusion {
    /// How many may hold the claim at once, if the request has said so. Otherwise one may.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slots: Option<u16>,
    /// The id stands for a path, as `paths.rs` describes. The claim then also excludes those on the paths
    /// above and below it.
    #[serde(skip_serializing_if = "core::ops::Not::not")]
    pub is_path: bool,
    /// A digest of the request's ticket. Two tickets of one process are two claimants.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ticket: Option<u64>,
}

impl Exclusion {
    pub fn slot_count(self) -> u16 {
        self.slots.unwrap_or(1)
    }
}

/// What a request wants if the claim is held.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClaimWait {
    /// It wants to be refused.
    No,
    /// It has no `wait` parameter, like the requests of earlier releases. It is refused, and its client may
    /// then stand by.
    Unstated,
    /// It waits in the queue, for this long at most.
    Yes(Option<Duration>),
}

#[derive(Clone, Debug)]
pub struct ClaimRequest {
    pub id: ArcStr,
    pub exclusion: Exclusion,
    pub wait: ClaimWait,
    /// The user is below `limits.waiters_per_user`. Otherwise a request that would have to wait is refused.
    pub may_wait: bool,
    pub endpoint: Option<FilePath>,
    /// The request sets a heartbeat, and so may be meant only to renew one.
    pub has_heartbeat: bool,
}

/// The process that asks for a claim, as it is at the moment when the claim is decided.
#[derive(Clone, Copy, Debug)]
pub struct Claimant {
    pub process: Process,
    /// The process that has sent the request. It is another if the request names a pid.
    pub sender: Process,
    pub inherited_socket: Option<InheritedSocket>,
    /// The request changes the `meta` or the heartbeat of a claim that this process holds.
    pub changes_details: bool,
    /// The state directory can be written.
    pub can_store: bool,
}

/// A claimant that waits for its turn. The field names are part of the stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClaimWaiter {
    pub place: Place,
    pub id: ArcStr,
    pub exclusion: Exclusion,
    /// The process that is to hold the claim.
    pub process: Process,
    /// If the waiter may stand by, this is the process that has sent its request. `waiters/standbys.rs`
    /// says what a standby is.
    pub standby: Option<Process>,
}

/// Which of a claim's holders is to give it up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WhichHolder {
    Session(SessionKey),
    /// If the process holds several slots, it gives up the one that it took last.
    Process(Process),
    /// The one that this process took with the ticket that has this digest.
    Ticket(Process, u64),
    /// Whoever holds it, provided that there is only one.
    OnlyHolder,
    /// The request names a generation or a process that does not exist.
    Nobody,
}
