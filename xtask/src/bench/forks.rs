//! Measures what following trees adds to a shell loop that does nothing but start processes.
//!
//! The loop and the monitor share one core, so the monitor's own work counts too.

use std::{
    io::{BufRead, BufReader, Write},
    path::Path,
    process::Stdio,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use presenced_testkit::{Monitor, Sandbox, actor::Process, wait_until};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use serde_json::json;

use super::{Scores, median, percentile};

const ROUNDS: usize = 41;
/// The shell waits for a line before the loop and after it, so that neither its start nor its exit is timed.
const SCRIPT: &str =
    "read x; i=0; while [ $i -lt 2000 ]; do /bin/true; i=$((i+1)); done; echo; read x";

#[derive(Clone, Copy, PartialEq)]
enum Place {
    NoMonitor,
    NoTrees,
    OutsideTree,
    InsideTree,
}

/// Returns the seconds that the loop took.
fn time_loop(binary: &Path, place: Place) -> Result<f64> {
    let sandbox = Sandbox::new(binary);
    let has_tree = matches!(place, Place::OutsideTree | Place::InsideTree);
    sandbox.configure(&format!(
        "[[registry]]\nname = 'reg'\nrecords = ['@/reg/*.json']\ntree = {has_tree}"
    ));
    let monitor =
        if place == Place::NoMonitor { None } else { Some(Monitor::start(&sandbox, &[])) };
    let mut command = sandbox.program("sh");
    let mut shell =
        Process::spawn(command.args(["-c", SCRIPT]).stdin(Stdio::piped()).stdout(Stdio::piped()));
    let mut other = sandbox.actor();
    if let Some(monitor) = &monitor {
        let is_active = monitor.get("/v1/status")["sources"]["ebpf-exit"]["active"] == true;
        ensure!(is_active, "the fork probe cannot be measured without ebpf-exit");
        let owner = if place == Place::InsideTree { shell.pid } else { other.pid };
        other.publish(&sandbox.record("a"), json!({ "pid": owner }));
        wait_until("the session to be alive", || !monitor.sessions().is_empty());
        if has_tree {
            let listing = monitor.get("/v1/processes");
            ensure!(listing["processes"][0]["pid"] == owner, "no tree is followed: {listing}");
        }
    }
    let child = shell.child.as_mut().context("the shell is a child")?;
    let mut output = BufReader::new(child.stdout.take().context("the shell has an output")?);
    let started = Instant::now();
    child.stdin.as_mut().context("the shell has an input")?.write_all(b"\n")?;
    output.read_line(&mut String::new())?;
    let took = started.elapsed().as_secs_f64();
    if let Some(monitor) = monitor {
        monitor.stop();
    }
    Ok(took)
}

pub fn measure(binary: &Path, scores: &mut Scores) -> Result<()> {
    const PLACES: [(Place, &str, Option<f64>); 4] = [
        (Place::NoMonitor, "with no monitor", None),
        (Place::NoTrees, "where no registry has `tree`", None),
        (Place::OutsideTree, "outside a tree", Some(2.0)),
        (Place::InsideTree, "inside a tree", Some(3.0)),
    ];
    let everywhere = sched_getaffinity(None)?;
    let mut here = CpuSet::new();
    here.set(sched_getcpu());
    sched_setaffinity(None, &here)?;
    let mut rounds = Vec::new();
    for round in 0..ROUNDS {
        let mut seconds = [0.0; PLACES.len()];
        // Each round begins with another place, so that the order favours none.
        for turn in 0..PLACES.len() {
            let index = (round + turn) % PLACES.len();
            seconds[index] = time_loop(binary, PLACES[index].0)?;
        }
        rounds.push(seconds);
    }
    sched_setaffinity(None, &everywhere)?;

    println!(
        "\n| A loop of 2,000 `/bin/true` | Median | Longer by | Quartiles |\n|---|---|---|---|"
    );
    for (index, (_, name, target)) in PLACES.into_iter().enumerate() {
        let seconds = median(&Vec::from_iter(rounds.iter().map(|round| round[index])));
        let percents = rounds.iter().map(|round| (round[index] / round[0] - 1.0) * 100.0);
        let percents = Vec::from_iter(percents);
        let [low, longer, high] = [25, 50, 75].map(|percent| percentile(&percents, percent));
        println!("| {name} | {seconds:.3} s | {longer:.1}% | {low:.1}% to {high:.1}% |");
        if let Some(target) = target {
            scores.at_most(&format!("A loop of forks {name}, longer by"), longer, "%", target);
        }
    }
    Ok(())
}
