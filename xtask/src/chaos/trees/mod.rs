//! The second part of `cargo xtask chaos`, in which sessions grow random trees of processes.
//!
//! Sessions are nested and announce themselves late, pids are reused, and the monitor is killed and
//! restarted with and without eBPF. Meanwhile an operator lists the trees and runs `kill-orphans`.
//! `processes.rs` knows who really descends from whom, and `judge.rs` compares each answer with that.

mod judge;
mod processes;

use std::{path::Path, time::Instant};

use anyhow::Result;
use fastrand::Rng;
use presenced_testkit::{Monitor, Sandbox, wait_until};
use serde_json::json;

use self::{
    judge::Findings,
    processes::{Id, Processes},
};
use super::Args;

const CONFIG: &str = "limits.log_bytes = 8_000_000_000
    [[registry]]
    name = 'reg'
    records = ['@/reg/*.json']
    start_time = '/start'
    tree = true
    orphans_after = '20ms'";

/// About this many processes run at once.
const PROCESSES: usize = 24;
const SESSIONS_PER_CRASH: u32 = 150;

struct Run {
    rng: Rng,
    monitor: Option<Monitor>,
    /// Each start of the monitor picks one of these for `--sources`.
    sources: Vec<String>,
    processes: Processes,
    /// The owner of each session so far. A session's id is its index here.
    owners: Vec<Id>,
    findings: Findings,
    sandbox: Sandbox,
}

pub fn run(binary: &Path, args: &Args, sources: Vec<String>) -> Result<()> {
    let sandbox = Sandbox::new(binary);
    sandbox.configure(CONFIG);
    let mut rng = Rng::with_seed(args.seed);
    let mut run = Run {
        processes: Processes::new(&sandbox, super::users(), rng.fork()),
        rng,
        monitor: None,
        sources,
        owners: Vec::new(),
        findings: Findings::default(),
        sandbox,
    };
    let started = Instant::now();
    run.crash();
    while run.owners.len() < args.trees {
        run.step();
    }
    run.monitor.take().expect("a monitor always runs").ready().stop();
    run.judge_events();
    println!("sessions with trees: {} in {} s", run.owners.len(), started.elapsed().as_secs());
    println!("processes in them and beside them: {}", run.processes.all.len());
    println!("pids reused: {}", run.processes.reused_pids);
    run.findings.report(&run.sandbox.state().join("events.jsonl"))
}

impl Run {
    fn step(&mut self) {
        match self.rng.u32(..40) {
            0..5 => {
                self.begin_session();
                if self.rng.u32(..SESSIONS_PER_CRASH) == 0 {
                    self.crash();
                }
            }
            5..9 => {
                if let Some(session) = self.pick_session() {
                    self.judge_listing(session);
                }
            }
            9 => {
                if let Some(session) = self.pick_session() {
                    self.kill_orphans(session);
                }
            }
            _ => self.step_a_process(),
        }
    }

    /// The more processes there are, the more likely it is that one ends.
    fn step_a_process(&mut self) {
        let running = &self.processes.running;
        if self.rng.usize(..2 * PROCESSES) < running.len() {
            let id = *self.rng.choice(running.keys()).expect("some process runs");
            self.processes.end(id);
        } else if let Some(parent) = self.processes.pick()
            && self.rng.u32(..8) != 0
        {
            self.processes.start_child(parent);
        } else {
            self.processes.start_stranger();
        }
    }

    /// The owner is a new process, or one that may have descendants already and be in another's tree.
    fn begin_session(&mut self) {
        let running = self.processes.running.keys().copied();
        let may_own = |id: &Id| {
            let born = &self.processes.all[*id];
            born.session.is_none() && born.init.is_none()
        };
        let candidates: Vec<Id> = running.filter(may_own).collect();
        let owner = if let Some(existing) = self.rng.choice(candidates)
            && self.rng.u32(..3) != 0
        {
            existing
        } else {
            self.processes.start_stranger()
        };
        let session = self.owners.len();
        self.owners.push(owner);
        if !self.processes.sessions_around(owner).is_empty() {
            self.findings.nested += 1;
        }
        let born = &mut self.processes.all[owner];
        born.session = Some(session);
        let record = json!({ "pid": born.pid, "start": born.start });
        self.processes.actor(owner).publish(&self.sandbox.record(&session.to_string()), record);
        let route = format!("/v1/sessions/reg/{session}");
        let monitor = self.monitor();
        wait_until("a session to be alive", || {
            monitor.call("GET", &route, "").1["state"] == "alive"
        });
    }

    /// Returns a session, living or not, that has a running process in its tree.
    fn pick_session(&mut self) -> Option<usize> {
        let id = *self.rng.choice(self.processes.running.keys())?;
        self.rng.choice(self.processes.sessions_around(id))
    }

    /// Returns the monitor, after waiting for it if it is still starting.
    fn monitor(&mut self) -> &Monitor {
        let monitor = self.monitor.take().expect("a monitor always runs");
        self.monitor.insert(monitor.ready())
    }

    /// Kills the monitor, lets the processes go on without it, and starts another.
    fn crash(&mut self) {
        drop(self.monitor.take());
        self.findings.crashes += 1;
        for _ in 0..self.rng.u32(..10) {
            self.step_a_process();
        }
        let sources = &self.sources[self.rng.usize(..self.sources.len())];
        self.monitor =
            Some(Monitor::launch(&self.sandbox, self.sandbox.presenced(), &["--sources", sources]));
    }

    /// Runs the command on one session, which may be alive, or now and then on all.
    fn kill_orphans(&mut self, session: usize) {
        let is_for_all = self.rng.u32(..10) == 0;
        let was_complete = self.judge_listing(session);
        let name = if is_for_all { "--all".to_owned() } else { format!("reg/{session}") };
        let mut command = self.sandbox.presenced();
        command.args(["kill-orphans", &name, "--timeout", "20ms"]);
        let output = command.output().expect("presenced runs");
        let asked = if is_for_all { None } else { Some(session) };
        self.judge_signals(asked, &String::from_utf8_lossy(&output.stdout));
        if was_complete {
            self.judge_survivors(session);
        }
    }
}
