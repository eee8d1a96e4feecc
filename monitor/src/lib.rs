//! presenced retracts the presence records and UNIX sockets of dead processes.
//!
//! Data flows one way: `registry` and `sources` say where to look, `evidence` looks, `verdict`
//! decides, `reaper` removes, and `events` tells. A `worker` drives these stages for one registry.
//!
//! The command line and the socket API are the interface. This library exists so that the manual
//! pages and completions can be made from [`cli::Cli`].

mod api;
pub mod cli;
mod config;
mod events;
mod evidence;
mod monitor;
mod reaper;
mod registry;
mod sources;
mod sys;
mod text;
mod verdict;
mod worker;
