//! Scripted tests of the engine. `host.rs` has the methods that they use, and `world/programs.rs`
//! the steps that a program can take. `world/registry.rs` says where the files are.

mod claim_queue;
mod claims;
mod companions;
mod discovery;
mod exits;
mod late_work;
mod leftovers;
mod namespaces;
mod periodic;
mod reloads;
mod removals;
mod requests;
mod restarts;
mod shared_companions;
mod stopping;

use std::time::Duration;

use crate::{
    host::Host,
    world::{Format, ProgramId, Registry, Step, programs::Description},
};

/// This is long enough for a hidden file to be unlinked.
const AFTER_THE_HOLD: Duration = Duration::from_secs(2);

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn records() -> Registry {
    Registry::new(Format::Records)
}

/// Starts a program that publishes a record with its pid, and lets the monitor see it.
fn publish(host: &mut Host, id: &'static str) -> ProgramId {
    let program = host.start(Description::new(id), &[Step::Publish]);
    host.settle();
    program
}

/// Starts a program that binds a socket and publishes a record, and lets the monitor see it.
fn serve(host: &mut Host, id: &'static str) -> ProgramId {
    let program = host.start(Description::new(id).with_socket(), &[Step::Bind, Step::Publish]);
    host.settle();
    program
}

/// Returns as many different ids as a test wants.
fn many_ids(count: usize) -> Vec<&'static str> {
    (0..count).map(|number| &*format!("{number:03}.json").leak()).collect()
}
