//! Tests `presenced-mcp` through the protocol's own client, against a real monitor and real processes.
//! `tests/kit/src/suite.rs` is the harness.

mod agent;
mod claims;
mod hook;
mod peers;
mod server;

use presenced_testkit::{cargo, suite};

fn main() {
    suite::run(
        cargo::presenced,
        &[server::register, peers::register, claims::register, hook::register],
    );
}
