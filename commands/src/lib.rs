//! The `presenced` commands that are clients of a running monitor or of the fleet.
//!
//! They run with their caller's rights, and this crate cannot reach the code that judges or removes
//! files. `monitor/src/cli` parses the command line and calls them. `presenced-mcp` and `presenced-top`
//! use parts of them too, so that all three programs say the same.

pub mod check;
pub mod claim;
pub mod claimants;
pub mod claims;
pub mod events;
mod failure;
pub mod forget;
pub mod kill_orphans;
pub mod list;
pub mod metrics;
pub mod narrate;
mod options;
mod process;
pub mod ps;
pub mod reap;
pub mod release;
pub mod status;
mod supervise;
pub mod wait;
pub mod whoami;
pub mod why;

pub use self::{
    failure::{Completion, Exit, Failure, usage},
    options::{Common, Named, parse_name},
};
