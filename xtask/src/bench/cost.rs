//! What the probes add to the exits, closes and signals of processes that are not watched.

use std::{os::unix::net::UnixStream, path::Path, time::Instant};

use anyhow::Result;
use presenced_testkit::{Monitor, Op, Sandbox};
use rustix::{
    process::{Signal, getpid, kill_process},
    thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity},
};

use super::{Scores, median};

const ROUNDS: usize = 15;
const BATCHES: usize = 30;
const BATCH: u32 = 200;

/// The exit probe runs for each thread, and a thread's end is the cheapest exit there is.
const OPERATIONS: [(&str, fn()); 3] = [
    ("exit", || drop(std::thread::spawn(|| ()).join())),
    ("socket close", || drop(UnixStream::pair())),
    ("signal", || _ = kill_process(getpid(), Signal::URG)),
];

/// Microseconds for each operation in the fastest batch, which noise can only have slowed.
fn fastest(operation: fn()) -> f64 {
    let batch = |_| {
        let started = Instant::now();
        (0..BATCH).for_each(|_| operation());
        started.elapsed().as_secs_f64() * 1e6 / f64::from(BATCH)
    };
    (0..BATCHES).map(batch).fold(f64::INFINITY, f64::min)
}

pub fn measure(binary: &Path, scores: &mut Scores) -> Result<()> {
    let sandbox = Sandbox::new(binary);
    sandbox.configure("[[registry]]\nname = 'reg'\nrecords = ['@/reg/*.json']");
    let mut swarm = sandbox.actor();
    swarm.run(Op::Swarm { dir: sandbox.path("reg"), processes: 100, each: 1 });
    let (everywhere, mut here) = (sched_getaffinity(None)?, CpuSet::new());
    here.set(sched_getcpu());
    sched_setaffinity(None, &here)?;
    let (mut rounds, mut hooks_close) = (Vec::new(), false);
    for _ in 0..ROUNDS {
        let without = OPERATIONS.map(|(_, operation)| fastest(operation));
        let monitor = Monitor::start(&sandbox, &[]);
        hooks_close = monitor.get("/v1/status")["sources"]["ebpf-close"]["active"] == true;
        rounds.push((without, OPERATIONS.map(|(_, operation)| fastest(operation))));
        monitor.stop();
    }
    sched_setaffinity(None, &everywhere)?;

    println!("\n| Unwatched operation | Without the monitor | Added |\n|---|---|---|");
    for (index, (name, _)) in OPERATIONS.iter().enumerate() {
        // A pair is two sockets.
        let count = if index == 1 { 2.0 } else { 1.0 };
        let without: Vec<_> = rounds.iter().map(|(without, _)| without[index] / count).collect();
        let added: Vec<_> =
            rounds.iter().map(|(without, with)| (with[index] - without[index]) / count).collect();
        let note =
            if index == 1 && !hooks_close { " (no hook: this kernel refuses it)" } else { "" };
        println!("| {name}{note} | {:.2} µs | {:.2} µs |", median(&without), median(&added));
        scores.at_most(&format!("Added to an unwatched {name}{note}"), median(&added), " µs", 1.0);
    }
    Ok(())
}
