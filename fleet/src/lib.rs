//! presenced-fleet publishes one host's sessions to etcd, and serves every host's.
//!
//! The command line and the socket API are the interface. This library exists so that the manual
//! page can be made from [`Args`].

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

pub use args::Args;
