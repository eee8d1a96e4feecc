//! presenced removes the files that dead processes leave behind: their UNIX sockets, and the
//! pidfiles and the like in which they announced themselves.
//!
//! Every decision is made in the crate `presenced-core`. This one observes the host for it, and
//! carries out what it decides.
//!
//! The command line and the socket API are the interface. This library exists so that the manual
//! pages and completions can be made from [`cli::Cli`].

mod api;
mod catch_up;
pub mod cli;
mod config;
mod dir_watcher;
mod driver;
mod events;
mod evidence;
mod hang_checks;
#[cfg(test)]
mod layers;
mod monitor;
mod pool;
mod process_finder;
mod reaper;
mod registry;
mod search;
mod sources;
mod sys;
mod trees;
