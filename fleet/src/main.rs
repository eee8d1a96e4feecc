//! `presenced-fleet` publishes one host's sessions to etcd, and serves the API for all hosts.
//!
//! Every decision is made by the engine in `fleet-core`. `driver` carries out its actions, through
//! `etcd` and `monitor`, and `api` answers clients from its state. `run` starts them, on one thread.

#![forbid(unsafe_code)]

mod api;
mod args;
mod driver;
mod etcd;
mod fleet;
mod identity;
mod monitor;
mod revision_file;
mod run;

use clap::Parser;

use self::args::Args;

fn main() -> std::process::ExitCode {
    run::execute(&Args::parse())
}
