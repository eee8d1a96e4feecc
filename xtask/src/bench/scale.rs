//! Many sessions, each with a record that has no pid, and up to 10,000 processes to hold them.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use presenced_testkit::{Actor, Monitor, Op, Sandbox, wait_until};
use rustix::process::Signal;
use serde_json::json;

use super::{Scores, median, usage};

const CONFIG: &str = "limits.sessions_per_user = 200_000
    [[registry]]\nname = 'reg'\nrecords = ['@/reg/*.json']\nsockets = ['@/reg/*.sock']";
const PROCESSES: usize = 10_000;
const ROUNDS: usize = 3;
const NEWCOMERS: usize = 50;

struct Swarm {
    parent: Actor,
    sandbox: Sandbox,
    sessions: usize,
}

impl Swarm {
    fn new(binary: &Path, sessions: usize) -> Self {
        let sandbox = Sandbox::of(binary.to_owned());
        sandbox.configure(CONFIG);
        let (mut parent, processes) = (sandbox.actor(), sessions.min(PROCESSES));
        let each = sessions / processes.max(1);
        parent.run(Op::Swarm { dir: sandbox.path("reg"), processes, each });
        Self { parent, sandbox, sessions }
    }

    /// Starts a monitor that has no stored state. Also returns the seconds until it answered.
    fn watch(&self, binary: &Path, arguments: &[&str]) -> Result<(Monitor, f64)> {
        if self.sandbox.state().exists() {
            fs::remove_dir_all(self.sandbox.state())?;
            fs::remove_file(self.sandbox.path("monitor.log"))?;
        }
        let started = Instant::now();
        let monitor = Monitor::launch(&self.sandbox, self.sandbox.program(binary), arguments);
        // It says nothing until it is ready or fails, and the largest run can outlast a test's patience.
        while monitor.stderr().is_empty() {
            std::thread::sleep(Duration::from_millis(2));
        }
        let (monitor, seconds) = (monitor.ready(), started.elapsed().as_secs_f64());
        ensure!(self.is_all_alive(&monitor), "not all are alive: {}", monitor.get("/v1/status"));
        Ok((monitor, seconds))
    }

    fn is_all_alive(&self, monitor: &Monitor) -> bool {
        monitor.get("/v1/status")["registries"]["reg"]["alive"] == self.sessions
    }

    /// Milliseconds of the monitor's CPU time.
    fn cost_of_one_more(&self, monitor: &Monitor) -> Result<f64> {
        let mut events = monitor.open("GET", "/v1/events?follow=true&type=alive", "");
        let (mut costs, mut newcomers, sandbox) = (Vec::new(), Vec::new(), &self.sandbox);
        for id in (0..NEWCOMERS).map(|n| format!("new{n}")) {
            let (mut server, before) = (sandbox.actor(), usage::cpu_seconds(monitor)?);
            server.listen(&sandbox.socket(&id));
            server.publish(&sandbox.record(&id), json!({ "endpoint": sandbox.socket(&id) }));
            events.next().context("the stream ended")?;
            costs.push((usage::cpu_seconds(monitor)? - before) * 1000.0);
            newcomers.push(server);
        }
        let removals = monitor.open("GET", "/v1/events?follow=true&type=removed", "");
        drop((events, newcomers));
        ensure!(removals.take(2 * NEWCOMERS).count() == 2 * NEWCOMERS, "the stream ended");
        wait_until("the newcomers to go", || self.is_all_alive(monitor));
        Ok(median(&costs))
    }

    /// Seconds until every file is gone, and how many deaths have no sender.
    fn kill(&self, monitor: &Monitor) -> Result<(f64, usize)> {
        let mut events = monitor.open("GET", "/v1/events?follow=true&type=dead,removed", "");
        let (started, mut senders) = (Instant::now(), 0);
        self.parent.signal(Signal::KILL);
        // One death and two removals for each.
        for _ in 0..3 * self.sessions {
            let event = events.next().context("the stream ended")?;
            senders += usize::from(event["exit"]["sender"].is_object());
        }
        Ok((started.elapsed().as_secs_f64(), self.sessions - senders))
    }
}

struct Figures {
    startup: f64,
    /// Its start-up, and its resident memory.
    baseline: Option<(f64, f64)>,
    resident_mb: f64,
    idle_percent: Option<f64>,
    newcomer_ms: f64,
    reclaim: f64,
    senders_lost: usize,
}

#[derive(Clone, Copy, Default)]
struct Trial<'a> {
    sessions: usize,
    sources: Option<&'a str>,
    baseline: Option<&'a Path>,
    idles: bool,
}

fn run(binary: &Path, Trial { sessions, sources, baseline, idles }: Trial) -> Result<Figures> {
    let swarm = Swarm::new(binary, sessions);
    let arguments: Vec<_> = sources.into_iter().flat_map(|list| ["--sources", list]).collect();
    // The first walk of a new process's /proc directory is the slow one, so no timed start has it.
    swarm.watch(binary, &arguments)?;
    let measure = |old| {
        let (monitor, startup) = swarm.watch(old, &arguments)?;
        anyhow::Ok((startup, usage::resident_mb(&monitor)?))
    };
    let baseline = baseline.map(measure).transpose()?;
    let (monitor, startup) = swarm.watch(binary, &arguments)?;
    let resident_mb = usage::resident_mb(&monitor)?;
    let idle_percent = idles.then(|| usage::idle_percent(&monitor)).transpose()?;
    let newcomer_ms = swarm.cost_of_one_more(&monitor)?;
    let (reclaim, senders_lost) = swarm.kill(&monitor)?;

    let cell = |figure: Option<String>| figure.unwrap_or("-".to_owned());
    println!(
        "| {sessions} | {} | {startup:.2} s | {resident_mb:.1} MB | {} | {} | {newcomer_ms:.2} ms | {reclaim:.2} s | {} |",
        sources.unwrap_or("all"),
        cell(baseline.map(|(seconds, size)| format!("{seconds:.2} s, {size:.1} MB"))),
        cell(idle_percent.map(|percent| format!("{percent:.3}%"))),
        cell(sources.is_none().then(|| senders_lost.to_string())),
    );
    Ok(Figures { startup, baseline, resident_mb, idle_percent, newcomer_ms, reclaim, senders_lost })
}

pub fn measure(
    binary: &Path,
    baseline: Option<&Path>,
    huge: bool,
    scores: &mut Scores,
) -> Result<()> {
    println!(
        "\n| Sessions | Sources | Start-up | Resident | The baseline's | Idle CPU | CPU for one more | Mass kill to all gone | Senders lost |"
    );
    println!("|{}", "---|".repeat(9));
    let of = |sessions| Trial { sessions, ..Trial::default() };
    let (none, few) = (run(binary, Trial { baseline, ..of(0) })?, run(binary, of(1000))?);
    let (mut many, mut most) = (Vec::new(), None);
    for round in 0..ROUNDS {
        many.push(run(binary, Trial { baseline, idles: round == 0, ..of(10_000) })?);
        // Between the others, because a host's speed drifts.
        if huge && round == ROUNDS / 2 {
            most = Some(run(binary, Trial { idles: true, ..of(100_000) })?);
        }
    }
    run(binary, Trial { sources: Some("pidfd,inotify"), ..of(10_000) })?;

    let typical = |figure: fn(&Figures) -> Option<f64>| {
        median(&many.iter().filter_map(figure).collect::<Vec<_>>())
    };
    let each = (typical(|f| Some(f.resident_mb)) - none.resident_mb) / 10.0;
    scores.at_most("Memory per session, at 10,000", each, " KB", 1.4);
    scores.at_most("Idle CPU at 10,000", typical(|f| f.idle_percent), "%", 0.1);
    let newcomer = typical(|f| Some(f.newcomer_ms)) / few.newcomer_ms;
    scores.at_most("One more session, at 10,000 against 1,000", newcomer, "×", 5.0);
    let lost = many.iter().map(|f| f.senders_lost as f64).sum();
    scores.at_most("Senders lost in the mass kills of 10,000", lost, "", 0.0);
    if let Some((_, size)) = none.baseline {
        let ratio = none.resident_mb / size;
        scores.at_most("Resident memory with no sessions, against the baseline", ratio, "×", 1.0);
        let ratio = typical(|f| Some(f.baseline?.0 / f.startup));
        scores.at_least("Start-up at 10,000, faster than the baseline", ratio, "×", 2.0);
    }
    if let Some(Figures { startup, reclaim, .. }) = most {
        let ratios =
            [startup / typical(|f| Some(f.startup)), reclaim / typical(|f| Some(f.reclaim))];
        scores.at_most("Start-up, 100,000 against 10,000", ratios[0], "×", 12.0);
        scores.at_most("Mass kill, 100,000 against 10,000", ratios[1], "×", 12.0);
    }
    Ok(())
}
