//! Measures how the time for a restart grows with the number of stored sessions.

use std::path::Path;

use anyhow::Result;

use super::{Scores, median, swarm::Swarm};

const ROUNDS: usize = 5;

/// Returns the median seconds until a monitor answers, if the last one has stored this many sessions.
fn time(binary: &Path, sessions: usize) -> Result<f64> {
    let swarm = Swarm::new(binary, sessions, "");
    swarm.watch(binary, &[])?.0.stop();
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let (monitor, seconds) = swarm.watch_again(binary, &[])?;
        monitor.stop();
        times.push(seconds);
    }
    let typical = median(&times);
    println!("| {sessions} | {typical:.2} s |");
    Ok(typical)
}

pub fn measure(binary: &Path, scores: &mut Scores) -> Result<()> {
    println!("\n| Stored sessions | Restart |\n|---|---|");
    let few = time(binary, 10_000)?;
    let many = time(binary, 100_000)?;
    scores.at_most("Restart, 100,000 against 10,000", many / few, "×", 12.0);
    Ok(())
}
