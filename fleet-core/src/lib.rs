//! Every decision of `presenced-fleet`, as one state machine that does no I/O.
//!
//! A driver gives the [`Engine`] each [`Input`] with the time, and carries out the [`Action`]s that
//! come back. The real driver is in `fleet/src`. The one in `tests/fleet_simulation` runs three engines
//! against a model of etcd.
//!
//! These words are used throughout:
//!
//! | Word | Meaning |
//! |---|---|
//! | revision | etcd's number for a transaction |
//! | term | the number of etcd's current leader, which rises with each election |
//! | lease key | the one key of a host that etcd deletes when the host's lease expires |
//! | replica | this host's copy of the fleet's keys |
//! | fleet claim | a name that one process holds across all hosts |
//! | backing claim | the claim on the holder's own monitor, which reports the holder's death |
//!
//! `docs/architecture.md` has a table of the engine's parts.

#![forbid(unsafe_code)]

mod backing;
mod clock;
mod config;
mod connection;
mod context;
mod engine;
pub mod etcd;
mod event;
mod full_etcd;
mod guarantee;
mod health;
mod keys;
mod lease;
mod lost_hosts;
mod member_status;
mod membership;
mod messages;
mod mirror;
pub mod monitor;
mod monitor_link;
mod namesake;
mod pending;
mod problem;
mod publisher;
mod quorum;
mod replica;
mod requests;
mod revisions;
mod snapshot;
mod symptom_compat;

pub use self::{
    clock::Now,
    config::{CLIENT_TIMEOUT, Config},
    engine::Engine,
    event::HOST_UNREACHABLE,
    health::Health,
    keys::Claim,
    messages::{Action, Answer, Grant, Input, Refusal, Request, RequestId},
    publisher::CLAIM_LIMIT,
    replica::{Replica, Row, RowKey},
};
