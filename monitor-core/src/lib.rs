//! Every decision that presenced makes: who lives, who owns, who succeeded whom, and what may be
//! removed. Without `std`, it can reach no file, process or clock.
//!
//! [`Session::step`] takes an [`Input`] and returns [`Action`]s for the caller to carry out. A
//! [`Hold`] does the same for a file that has been moved to a hidden name. An [`Epilogue`] and a
//! [`Vigil`] only report: on an owner's exit after its session, and on an owner that hangs.
//!
//! # Why no live file is removed
//!
//! 1. A file is removed only with a [`Proof`]. `proof.rs` has every way to make one, and each takes
//!    the observation of that very step. An earlier death counts only while the record is still the
//!    version that was attributed to the dead, and nobody has taken it over (`session/succession.rs`).
//! 2. A proof names one version of one file. The reaper moves the file aside, and puts it back
//!    unless it is that version.
//! 3. A record's proof needs the verdict `Dead` from the table in `verdict.rs`, or an operator's
//!    order for a session in doubt. A socket's needs a probe that found nothing bound to it.
//!    Companions follow their record, and go back if a record comes to have its name.
//! 4. The table is given positive findings only. A check that failed or a search that may have
//!    missed someone arrives as a [`Doubt`] (`owner.rs`, `session/answers.rs`).
//! 5. A finding holds for the version of the file that it was made for. When the file changes, the
//!    finding is made again (`session/learning.rs`), or the file is left to a successor
//!    (`session/succession.rs`).
//!
//! The caller answers for three things: that [`Senses`] calls a process gone, or a socket unbound,
//! only if it is; that a search reports its gaps; and that the reaper checks the proof's version.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod backlog;
mod epilogue;
mod hold;
mod messages;
mod model;
mod observation;
mod owner;
mod proof;
mod reason;
mod session;
mod survey;
mod time;
mod verdict;
mod vigil;

pub use backlog::{Backlog, Queue, Wait};
pub use epilogue::{EPILOGUE, Epilogue, EpilogueAction};
pub use hold::{HOLD, HiddenFile, Hold, HoldAction, HoldInput};
pub use messages::{Action, Ending, Hint, Input, Legacy, Objection, Removal};
pub use model::{
    Baton, FileKind, Inheritance, Kind, NamedHost, Origin, Part, Policy, Process, SocketId, Stamp,
    Statement,
};
pub use observation::{
    Content, Liveness, LockReport, Locks, Observation, Openers, Probe, Reading, Senses,
};
pub use owner::{Candidate, Carrier, OwnerSearch, Search};
pub use proof::{Proof, Target};
pub use reason::{Death, Doubt, Fault, Keep, Withdrawal};
pub use session::{ClaimStatus, Remembered, Session, Standing, StoredOwner};
pub use survey::{
    Answer, Descriptor, HeirSearch, Holder, HolderSearch, NameSearch, Naming, Question, Subject,
};
pub use time::{AwakeClock, Moment};
pub use verdict::{Endpoint, Evidence, Verdict};
pub use vigil::{Halt, Symptom, Thresholds, Vigil, Vitals, Waiting};
