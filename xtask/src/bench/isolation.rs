//! Measures how fast one user is served while another keeps up each of the test kit's heavy loads.
//!
//! It also measures what many indeterminate sessions cost at rest.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use presenced_testkit::{
    Monitor, Op, Sandbox, as_user,
    loads::{CONFIG, CULPRIT, DOUBTS, LOADS, Load},
    mounts, patience, set_realtime,
};
use rustix::process::Signal;
use serde_json::json;

use super::{Scores, median, percentile, usage};

/// The user whose sessions are timed.
const BYSTANDER: u32 = CULPRIT - 1;
/// The pause between two of the bystander's sessions.
const PAUSE: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_micros(500);
/// The monitor checks a newly indeterminate session again and again, for a little less than this.
const SETTLE: Duration = Duration::from_secs(15);

/// Runs `work` under the load, on a thread with a mount namespace of its own.
fn under_load<T: Send>(
    load: Load,
    binary: &Path,
    work: impl FnOnce(&Sandbox, &Monitor) -> Result<T> + Send,
) -> Result<T> {
    mounts::in_private_namespace(|| {
        let sandbox = Sandbox::of(binary.to_owned());
        sandbox.configure(CONFIG);
        let monitor = Monitor::start(&sandbox, &[]);
        load.during(&sandbox, &monitor, 1, || work(&sandbox, &monitor))
    })?
}

/// Returns the milliseconds from a session's publication until both of its files are gone. Its owner is
/// killed as soon as a look-up says that it is alive.
fn reclaim_newcomer(sandbox: &Sandbox, monitor: &Monitor, id: &str) -> Result<f64> {
    let mut server = sandbox.actor();
    let files = [sandbox.record(id), sandbox.socket(id)];
    server.run(Op::User(BYSTANDER));
    server.listen(&files[1]);
    server.publish(&files[0], json!({ "endpoint": files[1] }));
    set_realtime(2)?;
    let started = Instant::now();
    let found = as_user(BYSTANDER, || monitor.get(&format!("/v1/sessions/reg/{id}")));
    ensure!(found["state"] == "alive", "a living session was given as {found}");
    server.signal(Signal::KILL);
    while files.iter().any(|file| file.exists()) && started.elapsed() < patience() {
        std::thread::sleep(POLL);
    }
    let delay = started.elapsed();
    set_realtime(0)?;
    ensure!(delay < patience(), "a session was never reclaimed");
    std::thread::sleep(PAUSE);
    Ok(delay.as_secs_f64() * 1000.0)
}

pub fn measure(binary: &Path, samples: usize, scores: &mut Scores) -> Result<()> {
    println!(
        "\n| One user's load | Another's reclaim, median | p99 | Peak resident |\n|---|---|---|---|"
    );
    let mut slowest = 0.0_f64;
    let mut largest = 0.0_f64;
    for load in LOADS {
        let (delays, peak) = under_load(load, binary, |sandbox, monitor| {
            let delays =
                (0..samples).map(|n| reclaim_newcomer(sandbox, monitor, &format!("new{n}")));
            Ok((delays.collect::<Result<Vec<_>>>()?, usage::peak_mb(monitor)?))
        })?;
        let typical = median(&delays);
        let p99 = percentile(&delays, 99);
        println!("| {} | {typical:.1} ms | {p99:.1} ms | {peak:.0} MB |", load.name);
        slowest = slowest.max(p99);
        largest = largest.max(peak);
    }
    scores.at_most("Another user's reclaim, p99 under the worst load", slowest, " ms", 100.0);
    scores.at_most("Resident memory under the worst load", largest, " MB", 100.0);
    let idle = under_load(DOUBTS, binary, |_, monitor| {
        std::thread::sleep(SETTLE);
        usage::idle_percent(monitor)
    })?;
    scores.at_most(&format!("Idle CPU with {}", DOUBTS.name), idle, "%", 1.0);
    Ok(())
}
