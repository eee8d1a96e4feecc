//! How one user is served while another does their worst, and what doubts cost at rest.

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

const BYSTANDER: u32 = CULPRIT - 1;
/// Between two of the bystander's sessions.
const PAUSE: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_micros(500);
/// A new doubt is looked at again and again, for a little less than this.
const SETTLE: Duration = Duration::from_secs(15);

/// Runs `work` under the load, on a thread with a mount namespace of its own.
fn under<T: Send>(
    load: Load,
    binary: &Path,
    work: impl FnOnce(&Sandbox, &Monitor) -> Result<T> + Send,
) -> Result<T> {
    let run = || {
        mounts::unshare()?;
        let sandbox = Sandbox::of(binary.to_owned());
        sandbox.configure(CONFIG);
        let monitor = Monitor::start(&sandbox, &[]);
        load.during(&sandbox, &monitor, 1, || work(&sandbox, &monitor))
    };
    std::thread::scope(|threads| threads.spawn(run).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Milliseconds from a session's publication until both files are gone. It is killed as soon as its
/// user's look-up says that it is alive.
fn reclaim_newcomer(sandbox: &Sandbox, monitor: &Monitor, id: &str) -> Result<f64> {
    let (mut server, files) = (sandbox.actor(), [sandbox.record(id), sandbox.socket(id)]);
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
    let (mut slowest, mut largest) = (0.0_f64, 0.0_f64);
    for load in LOADS {
        let (delays, peak) = under(load, binary, |sandbox, monitor| {
            let delays =
                (0..samples).map(|n| reclaim_newcomer(sandbox, monitor, &format!("new{n}")));
            Ok((delays.collect::<Result<Vec<_>>>()?, usage::peak_mb(monitor)?))
        })?;
        let (typical, p99) = (median(&delays), percentile(&delays, 99));
        println!("| {} | {typical:.1} ms | {p99:.1} ms | {peak:.0} MB |", load.name);
        (slowest, largest) = (slowest.max(p99), largest.max(peak));
    }
    scores.at_most("Another user's reclaim, p99 under the worst load", slowest, " ms", 100.0);
    scores.at_most("Resident memory under the worst load", largest, " MB", 100.0);
    let idle = under(DOUBTS, binary, |_, monitor| {
        std::thread::sleep(SETTLE);
        usage::idle_percent(monitor)
    })?;
    scores.at_most(&format!("Idle CPU with {}", DOUBTS.name), idle, "%", 1.0);
    Ok(())
}
