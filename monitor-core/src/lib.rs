//! This crate makes every decision of presenced: who lives, who owns a file, who succeeded whom, and
//! what may be removed. It has no `std`, so it can reach no file, process or clock.
//!
//! A program announces itself with a *record*, such as a pidfile, or with a UNIX socket, or both. That
//! is a [`Session`], and the process is its *owner*. When the owner dies, its files should go at once.
//! But a *successor*, the next run of the program, may be making files at the same paths just then.
//!
//! An [`Engine`] has all the sessions of one user in one *registry*, a configured set of such files.
//! Its caller, the *driver*, gives it each [`Input`], and carries out the [`Action`]s that it returns.
//! Start reading at `engine/mod.rs`. [`HangCheck`] stands apart from the engine: it reports owners that
//! live but do not respond, and can remove nothing. So does the [`Forest`], which follows the processes
//! that sessions start. `tree/mod.rs` says why only true orphans are ever killed.
//!
//! # Why no live file is removed
//!
//! 1. The *reaper*, the only code in the monitor that removes files, needs a [`Proof`] to do so.
//!    `proof.rs` has every way to make one, and none is public. A proof cannot be copied, and serves
//!    for one attempt.
//! 2. A proof names the user, and the path and version of each file that it covers. If the reaper finds
//!    another version there, that file stays.
//! 3. Each kind of file needs its own evidence:
//!    - A record needs the verdict `Dead` from the table in `verdict.rs`, or an operator's order for a
//!      session in doubt. It must also not be locked.
//!    - A socket file needs a connect probe that can be trusted, and that found nothing bound to it. Not
//!      even an operator can overrule that.
//!    - A *companion*, a further file that the configuration ties to a record or a socket, is considered
//!      only after its session's end (`engine/leftovers.rs`). Nobody may have it open, as a lease or a
//!      search of /proc must show.
//!    - An empty directory needs a search of /proc that found no process using it.
//!    - A `mkdir` lock needs its record's proof, a listing that shows nothing but a lock
//!      (`lock_directory.rs`), and such a search for the directory and its other files.
//! 4. The table is given only what was positively found. A check that failed, or a search that may have
//!    missed someone, arrives as a [`Doubt`] (`owner.rs`, `session/evidence.rs`).
//! 5. An owner's death counts only against the version of the record that it is known to have written
//!    (`session/record.rs`, `session/may_remove.rs`). When the file changes, its writer is searched for
//!    again, or the file is left to a successor (`session/succession.rs`).
//! 6. A record is first renamed to a hidden name. It is unlinked there only with a second proof, and is
//!    put back if a successor has written to it in the meantime (`engine/hold.rs`).
//!
//! The driver answers for three things. Its [`Observer`] calls a process gone, or a socket unbound, only
//! if it is. Its searches say when they may have missed someone. And its reaper removes only what the
//! proof names.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod backlog;
mod caught_signal;
mod compact_map;
mod config;
mod deadlines;
mod early_exits;
mod ending;
mod endpoint_index;
mod engine;
mod exit_wait;
mod files;
mod hang_check;
mod host;
mod lock_directory;
mod model;
mod observation;
mod owner;
mod path;
mod proof;
mod reason;
mod search;
mod session;
mod stored;
#[cfg(test)]
mod test_support;
mod time;
mod tree;
mod verdict;

pub use backlog::{Backlog, Queue, Wait};
pub use caught_signal::{ReceivedSignal, SignalSource, signal_that_began_exit};
pub use compact_map::CompactMap;
pub use config::{Config, Role, Rules, queue_limit};
pub use deadlines::Deadlines;
pub use early_exits::{EarlyExits, EndedRecord};
pub use ending::{CarryOver, Ending, ReapRefusal};
pub use endpoint_index::{EndpointIndex, UserSession};
pub use engine::{
    Action, Added, Answer, ClaimRequest, ClaimWait, ClaimWaiter, Claimant, Engine, Exclusion,
    FoundProcess, GlobMatch, GlobMatches, GlobQuery, HOLD, Identity, Input, Inspect, Inspection,
    KEPT_AFTER_RESTART, KEPT_BETWEEN_REQUESTS, Limited, LoggedFile, NewFile, Notice, Outcome,
    OwnerCheck, PATH_PREFIX, Place, ProcessListing, Query, QueryId, QuickCheck, Reply, Request,
    RequestId, SessionKey, WhichHolder, ids_above, prefix_below,
};
pub use exit_wait::EXIT_WAIT;
pub use files::{
    DirectoryState, FileState, HiddenFile, HiddenLockDirectory, Listing, PutBack, Removal,
    Unreadable,
};
pub use hang_check::{Halt, HangCheck, HangObserver, Symptom, Thresholds, Waiting};
pub use host::{NamedHost, ThisHost, Uuid, Writer, find_uuid, is_any_hosts_name};
pub use model::{
    FileKind, FileVersion, Inheritance, InheritedSocket, Kind, Origin, Policy, Process,
    SessionFile, SessionInfo, SocketId,
};
pub use observation::{
    ConnectProbe, Content, Hint, Liveness, LockReport, Locks, Observation, Observer, Openers,
    Reading, Usage,
};
pub use owner::{Candidate, EnvMatch, OwnerSearch, Search};
pub use path::FilePath;
pub use proof::{DeadSocket, Directory, PlainFile, Proof, Target};
pub use reason::{Death, Doubt, KeepReason, OsError, Withdrawal};
pub use search::{
    Descriptor, Holder, HolderSearch, InheritorSearch, NameSearch, Naming, SearchContext,
    SearchRequest, SearchResult,
};
pub use session::Session;
pub use stored::{PidView, StoredFacts, StoredSession, StoredState};
pub use time::{AwakeClock, Moment};
pub use tree::{
    Examined, Forest, Generation, KillPlan, KillSignal, KillStep, LINEAGE_DEPTH, Lineage,
    ListedOrphan, Member, MissedForks, Sockets, Spared, StoredForest, Tree, TreeObserver,
    TreeTerms, may_be_root, who_is_spared,
};
pub use verdict::{Endpoint, Evidence, Verdict};
