//! Runs the `Engine` that ships on a model of a Linux host.
//!
//! - `world/` models the kernel, the files and the watched programs. It knows the truth.
//! - `monitor/` runs one engine for each user, and carries out their actions. It decides nothing.
//! - `judge/` compares what happens to the world with the truth, and panics at the first wrong.
//! - `host.rs` joins the three, and has the methods with which a test scripts them.
//! - `scenarios/` has the scripted tests, and `random_runs.rs` the seeded ones.
//!
//! `SIMULATION_SESSIONS=N` runs longer, and `SIMULATION_SEED=N` replays one run with a trace.

mod hang_checks;
mod host;
mod judge;
mod monitor;
mod random_runs;
mod scenarios;
mod trace;
mod trees;
mod world;

const DEFAULT_SESSIONS: usize = 20_000;

/// Returns how many sessions the random runs are to play.
fn wanted_sessions() -> usize {
    variable("SIMULATION_SESSIONS").unwrap_or(DEFAULT_SESSIONS)
}

fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}
