//! The types of the socket API that `presenced` serves for one host, and `presenced-fleet` for many.
//!
//! This crate does no I/O. `presenced-server` serves the API, `presenced-client` calls it, and
//! `docs/api.md` describes it.

#![forbid(unsafe_code)]

mod claim;
mod event;
mod exit;
mod filter;
mod meta;
mod period;
mod process;
pub mod redact;
pub mod reply;
pub mod request;
mod session;
pub mod text;

pub use claim::{Granted, LastHolder, SLOT_LIMIT, Waiter, id_of_path};
pub use event::{Appearance, EVENT_TYPES, Envelope, Event, FORMAT, Label, label};
pub use exit::{Actor, AfterSignal, Ancestor, ExitCause, Outcome, Sender};
pub use filter::{Filter, Header};
pub use meta::{META_LIMIT, Meta};
pub use period::Period;
pub use presenced_core::{PATH_PREFIX, Symptom};
pub use process::{ListedProcess, ORPHANS_IN_EVENT, Orphans, Processes, TreeProcess};
pub use session::{About, Context, Counts, Outline, State, Time, View};

/// The registry that holds one host's claims.
pub const LOCAL: &str = "local";
/// The registry that holds the claims that are exclusive across hosts.
pub const FLEET: &str = "fleet";

/// The `reason` of a session that has ended with no proof of death.
pub const WITHDRAWN: &str = "withdrawn";

/// Where root's monitor listens by default.
pub const SYSTEM_SOCKET: &str = "/run/presenced/presenced.sock";
/// Where `presenced-fleet` listens by default.
pub const FLEET_SOCKET: &str = "/run/presenced-fleet/fleet.sock";

/// The `Content-Type` of `/metrics`.
pub const METRICS_TYPE: &str = "text/plain; version=0.0.4";

/// The header of an event stream that gives the `seq` after which the stream starts.
pub const SINCE_HEADER: &str = "presenced-since";
/// The header that gives the id of the server's event log. A `seq` has meaning only within one
/// log, and a log that starts again from 1 has a new id.
pub const LOG_HEADER: &str = "presenced-log";

/// How long a session can still be looked up after it has ended and its files have gone.
pub const KEPT_AFTER_ENDING: std::time::Duration = std::time::Duration::from_secs(600);

/// Returns whether two values of [`LOG_HEADER`] show that the logs differ. Older releases have no
/// ids, so a missing one shows nothing.
pub fn is_other_log(one: Option<&str>, other: Option<&str>) -> bool {
    matches!((one, other), (Some(one), Some(other)) if one != other)
}
