//! The end-to-end suite, which drives the real `presenced` against real processes, sockets and
//! kernels. `tests/kit/src/suite.rs` is its harness.

mod agents;
mod api;
mod causes;
mod claim_paths;
mod claim_queue;
mod claims;
mod client_errors;
mod closing;
mod commands;
mod companion_globs;
mod containers;
mod counting;
mod discover;
mod doctor;
mod early;
mod faults;
mod fields;
mod fileless;
mod filesystems;
mod fleet;
mod freezer;
mod guide;
mod handover;
mod hard_to_see;
mod hidden;
mod homes;
mod hooks;
mod host;
mod hung_disk;
mod in_use;
mod isolation;
mod jobs;
mod journald;
mod limits;
mod list;
mod lock_directories;
mod locks;
mod moves;
mod observers;
mod openapi;
mod outcomes;
mod owners;
mod policy;
mod predecessors;
mod presets;
mod proof;
mod reclaim;
mod records;
mod refusals;
mod restarts;
mod schedule;
mod shapes;
mod supervise;
mod survive;
mod tools;
mod trees;
mod unresponsive;
mod upgrade;
mod upkeep;
mod users;
mod whoami;
mod writers;

use presenced_testkit::{
    clock,
    suite::{self, Suite},
    world,
};

const MODULES: &[fn(&mut Suite)] = &[
    reclaim::register,
    survive::register,
    proof::register,
    locks::register,
    closing::register,
    owners::register,
    schedule::register,
    records::register,
    shapes::register,
    lock_directories::register,
    in_use::register,
    companion_globs::register,
    writers::register,
    early::register,
    causes::register,
    outcomes::register,
    trees::register,
    fileless::register,
    counting::register,
    fields::register,
    unresponsive::register,
    freezer::register,
    containers::register,
    hard_to_see::register,
    filesystems::register,
    users::register,
    faults::register,
    hidden::register,
    upgrade::register,
    upkeep::register,
    hung_disk::register,
    limits::register,
    isolation::register,
    api::register,
    openapi::register,
    claims::register,
    claim_queue::register,
    claim_paths::register,
    predecessors::register,
    handover::register,
    restarts::register,
    jobs::register,
    supervise::register,
    hooks::register,
    journald::register,
    observers::register,
    policy::register,
    refusals::register,
    commands::register,
    list::register,
    client_errors::register,
    doctor::register,
    discover::register,
    homes::register,
    tools::register,
    presets::register,
    agents::register,
    whoami::register,
    guide::register,
    fleet::register,
];

fn main() {
    suite::run(|| env!("CARGO_BIN_EXE_presenced").into(), MODULES);
}
