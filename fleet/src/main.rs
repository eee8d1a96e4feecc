//! presenced-fleet publishes one host's sessions to etcd, and serves every host's.

#![forbid(unsafe_code)]

mod api;
mod args;
mod etcd;
mod event;
mod fleet;
mod identity;
mod keys;
mod lease;
mod mirror;
mod monitor;
mod publisher;
mod replica;
mod run;
mod steward;

use clap::Parser;

use self::args::Args;

fn main() -> std::process::ExitCode {
    Args::parse().execute()
}
