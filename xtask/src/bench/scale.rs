//! Many sessions, each with a record that has no pid, and up to 10,000 processes to hold them.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use presenced_testkit::{Monitor, Op, Sandbox, wait_until};
use rustix::process::Signal;
use serde_json::json;

use super::{Scores, median};

const CONFIG: &str = "limits.sessions_per_user = 200_000
    [[registry]]\nname = 'reg'\nrecords = ['@/reg/*.json']\nsockets = ['@/reg/*.sock']";
const PROCESSES: usize = 10_000;
/// Two default sweeps.
const IDLE: Duration = Duration::from_secs(62);
const ROUNDS: usize = 3;
const NEWCOMERS: usize = 50;

struct Figures {
    startup: f64,
    resident_kb: f64,
    idle_percent: Option<f64>,
    newcomer_ms: f64,
    reclaim: f64,
}

fn resident_kb(monitor: &Monitor) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", monitor.process.pid))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

fn cpu_seconds(monitor: &Monitor) -> Result<f64> {
    let threads = fs::read_dir(format!("/proc/{}/task", monitor.process.pid))?;
    let nanoseconds = |thread: std::io::Result<fs::DirEntry>| {
        let stat = fs::read_to_string(thread?.path().join("schedstat"))?;
        anyhow::Ok(stat.split(' ').next().unwrap_or_default().parse::<f64>()?)
    };
    Ok(threads.map(nanoseconds).sum::<Result<f64>>()? / 1e9)
}

fn run(binary: &Path, sessions: usize, arguments: &[&str], watch_idle: bool) -> Result<Figures> {
    let sandbox = Sandbox::new(binary);
    sandbox.configure(CONFIG);
    let (mut swarm, processes) = (sandbox.actor(), sessions.min(PROCESSES));
    swarm.run(Op::Swarm { dir: sandbox.path("reg"), processes, each: sessions / processes.max(1) });

    let started = Instant::now();
    let monitor = Monitor::launch(&sandbox, sandbox.presenced(), arguments);
    // It says nothing until it is ready or fails, and the largest run outlasts a test's patience.
    while monitor.stderr().is_empty() {
        std::thread::sleep(Duration::from_millis(2));
    }
    let monitor = monitor.ready();
    let (startup, resident_kb) = (started.elapsed().as_secs_f64(), resident_kb(&monitor)?);
    let status = || monitor.get("/v1/status");
    anyhow::ensure!(
        status()["registries"]["reg"]["alive"] == sessions,
        "not all are alive: {}",
        status()
    );

    let mut idle_percent = None;
    if watch_idle {
        let before = cpu_seconds(&monitor)?;
        std::thread::sleep(IDLE);
        idle_percent = Some((cpu_seconds(&monitor)? - before) / IDLE.as_secs_f64() * 100.0);
    }

    let mut events = monitor.open("GET", "/v1/events?follow=true&type=alive", "");
    let mut costs = Vec::new();
    let mut newcomers = Vec::new();
    for id in (0..NEWCOMERS).map(|n| format!("new{n}")) {
        let (mut server, before) = (sandbox.actor(), cpu_seconds(&monitor)?);
        server.listen(&sandbox.socket(&id));
        server.publish(&sandbox.record(&id), json!({ "endpoint": sandbox.socket(&id) }));
        events.next().context("the stream ended")?;
        costs.push((cpu_seconds(&monitor)? - before) * 1000.0);
        newcomers.push(server);
    }
    drop((events, newcomers));
    wait_until("the newcomers to go", || status()["registries"]["reg"]["alive"] == sessions);

    let removals = monitor.open("GET", "/v1/events?follow=true&type=removed", "");
    let started = Instant::now();
    swarm.signal(Signal::KILL);
    let is_swarms =
        |event: &serde_json::Value| event["id"].as_str().is_some_and(|id| !id.starts_with("new"));
    anyhow::ensure!(
        removals.filter(is_swarms).take(2 * sessions).count() == 2 * sessions,
        "the stream ended"
    );
    let reclaim = started.elapsed().as_secs_f64();

    let idle = idle_percent.map_or("-".to_owned(), |percent| format!("{percent:.2}%"));
    let (sources, newcomer_ms) = (arguments.get(1).unwrap_or(&"all"), median(&costs));
    println!(
        "| {sessions} | {sources} | {startup:.2} s | {:.1} MB | {idle} | {newcomer_ms:.2} ms | {reclaim:.2} s | {} |",
        resident_kb * 1.024e-3,
        status()["drops"]["ring"]
    );
    Ok(Figures { startup, resident_kb, idle_percent, newcomer_ms, reclaim })
}

pub fn measure(binary: &Path, huge: bool, scores: &mut Scores) -> Result<()> {
    println!(
        "\n| Sessions | Sources | Start-up | Resident | Idle CPU | CPU for one more | Mass kill to all gone | Ring drops |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    if huge {
        return run(binary, 100_000, &[], true).map(drop);
    }
    let none = run(binary, 0, &[], false)?;
    // The sizes take turns, because a host's speed drifts.
    let round = |round| Ok([run(binary, 1000, &[], false)?, run(binary, 10_000, &[], round == 0)?]);
    let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    let ratio = |figure: fn(&Figures) -> f64| {
        median(&rounds.iter().map(|[few, many]| figure(many) / figure(few)).collect::<Vec<_>>())
    };
    let many = &rounds[0][1];
    run(binary, 10_000, &["--sources", "pidfd,inotify"], false)?;
    scores.at_most("Resident memory, no sessions", none.resident_kb * 1.024e-3, " MB", 15.0);
    scores.at_most(
        "Memory per session, at 10,000",
        (many.resident_kb - none.resident_kb) * 1.024e-4,
        " KB",
        2.0,
    );
    scores.at_most("Idle CPU at 10,000", many.idle_percent.unwrap_or(f64::NAN), "%", 0.5);
    scores.at_most("Start-up, 10,000 against 1,000", ratio(|figures| figures.startup), "×", 15.0);
    scores.at_most("Mass kill, 10,000 against 1,000", ratio(|figures| figures.reclaim), "×", 15.0);
    scores.at_most(
        "One more session, at 10,000 against 1,000",
        ratio(|figures| figures.newcomer_ms),
        "×",
        5.0,
    );
    Ok(())
}
