//! The engine's timers.

use super::{holds::HoldId, leftovers::LeftoverId};
use crate::{FilePath, Place, Role, SessionKey};

/// What to do when a deadline comes. Each timer has at most one deadline.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// Check this session again.
    Session(SessionKey),
    /// Look at this file, which is no session yet.
    File(FilePath, Role),
    Hold(HoldId),
    Leftover(LeftoverId),
    /// See whether the owner of this ended session has exited.
    ExitWait(SessionKey),
    /// This waiter for a claim has timed out, or has not asked again in time.
    WaiterDeadline(Place),
    /// See whether this waiter's process still runs.
    WaiterCheck(Place),
    PeriodicCheck,
    /// Try again to read the files that were skipped.
    SkippedFiles,
}
