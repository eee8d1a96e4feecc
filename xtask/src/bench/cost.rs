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

    println!("\n| Unwatched operation | Without the monitor | Added | Ratio |\n|---|---|---|---|");
    for (index, (name, _)) in OPERATIONS.iter().enumerate() {
        let is_close = index == 1;
        if is_close && !hooks_close {
            println!("| {name} | not measured: this kernel refuses the hook | - | - |");
            continue;
        }
        // A pair is two sockets.
        let count = if is_close { 2.0 } else { 1.0 };
        let typical = |figure: &dyn Fn(f64, f64) -> f64| {
            let pairs = rounds.iter().map(|(without, with)| (without[index], with[index]));
            median(
                &pairs
                    .map(|(without, with)| figure(without / count, with / count))
                    .collect::<Vec<_>>(),
            )
        };
        let (without, added) =
            (typical(&|without, _| without), typical(&|without, with| with - without));
        let ratio = typical(&|without, with| with / without);
        println!("| {name} | {without:.2} µs | {added:.2} µs | {ratio:.3}× |");
        // Under emulation, only the ratio means anything.
        if !presenced_testkit::in_guest() {
            scores.at_most(&format!("Added to an unwatched {name}"), added, " µs", 1.0);
        }
    }
    Ok(())
}
