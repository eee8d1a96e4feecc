//! A large set of real sessions, for the parts of the benchmark that measure scale.
//!
//! Each session is a socket and a record that has no pid. Up to 10,000 processes hold them.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use presenced_testkit::{Actor, Monitor, Op, Sandbox, wait_until};
use rustix::process::Signal;
use serde_json::json;

use super::{median, usage};

const CONFIG: &str = "limits.sessions_per_user = 200_000
    [[registry]]\nname = 'reg'\nrecords = ['@/reg/*.json']\nsockets = ['@/reg/*.sock']";
const PROCESSES: usize = 10_000;
const NEWCOMERS: usize = 50;

pub struct Swarm {
    parent: Actor,
    pub sandbox: Sandbox,
    sessions: usize,
}

impl Swarm {
    /// Starts the sessions, but no monitor. `keys` are added to the configuration of their registry.
    pub fn new(binary: &Path, sessions: usize, keys: &str) -> Self {
        let sandbox = Sandbox::of(binary.to_owned());
        sandbox.configure(&format!("{CONFIG}\n{keys}"));
        let mut parent = sandbox.actor();
        let processes = sessions.min(PROCESSES);
        let each = sessions / processes.max(1);
        parent.run(Op::Swarm { dir: sandbox.path("reg"), processes, each });
        Self { parent, sandbox, sessions }
    }

    /// Starts a monitor that has no stored state. Also returns the seconds until it answered.
    pub fn watch(&self, binary: &Path, arguments: &[&str]) -> Result<(Monitor, f64)> {
        if self.sandbox.state().exists() {
            fs::remove_dir_all(self.sandbox.state())?;
        }
        self.watch_again(binary, arguments)
    }

    /// Does the same, but leaves the monitor whatever the last one has stored.
    pub fn watch_again(&self, binary: &Path, arguments: &[&str]) -> Result<(Monitor, f64)> {
        fs::write(self.sandbox.path("monitor.log"), "")?;
        let started = Instant::now();
        let monitor = Monitor::launch(&self.sandbox, self.sandbox.program(binary), arguments);
        // The monitor logs nothing until it is ready or fails. This waits for that with no timeout,
        // since the largest start can take longer than `ready` allows.
        while monitor.stderr().is_empty() {
            std::thread::sleep(Duration::from_millis(2));
        }
        let monitor = monitor.ready();
        let seconds = started.elapsed().as_secs_f64();
        ensure!(self.is_all_alive(&monitor), "not all are alive: {}", monitor.get("/v1/status"));
        Ok((monitor, seconds))
    }

    fn is_all_alive(&self, monitor: &Monitor) -> bool {
        monitor.get("/v1/status")["registries"]["reg"]["alive"] == self.sessions
    }

    /// Returns the milliseconds of CPU time that the monitor spends on one new session, as a median.
    pub fn cost_of_one_more(&self, monitor: &Monitor) -> Result<f64> {
        let mut events = monitor.open("GET", "/v1/events?follow=true&type=alive", "");
        let sandbox = &self.sandbox;
        let mut costs = Vec::new();
        let mut newcomers = Vec::new();
        for id in (0..NEWCOMERS).map(|n| format!("new{n}")) {
            let mut server = sandbox.actor();
            let before = usage::cpu_seconds(monitor)?;
            server.listen(&sandbox.socket(&id));
            server.publish(&sandbox.record(&id), json!({ "endpoint": sandbox.socket(&id) }));
            events.next().context("the stream ended")?;
            costs.push((usage::cpu_seconds(monitor)? - before) * 1000.0);
            newcomers.push(server);
        }
        let removals = monitor.open("GET", "/v1/events?follow=true&type=removed", "");
        drop(events);
        drop(newcomers);
        ensure!(removals.take(2 * NEWCOMERS).count() == 2 * NEWCOMERS, "the stream ended");
        wait_until("the newcomers to go", || self.is_all_alive(monitor));
        Ok(median(&costs))
    }

    /// Kills every process. Returns the seconds until every file is gone, and how many of the deaths
    /// do not name the signal's sender.
    pub fn kill(&self, monitor: &Monitor) -> Result<(f64, usize)> {
        let mut events = monitor.open("GET", "/v1/events?follow=true&type=dead,removed", "");
        let started = Instant::now();
        let mut senders = 0;
        self.parent.signal(Signal::KILL);
        // Each session gives one death and two removals.
        for _ in 0..3 * self.sessions {
            let event = events.next().context("the stream ended")?;
            if event["exit"]["sender"].is_object() {
                senders += 1;
            }
        }
        Ok((started.elapsed().as_secs_f64(), self.sessions - senders))
    }
}
