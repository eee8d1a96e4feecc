//! What looking for unresponsive owners costs among 10,000 sessions, and how soon it finds one.

use std::{os::unix::net::UnixStream, path::Path, time::Instant};

use anyhow::{Context, Result};
use presenced_testkit::{Monitor, Sandbox};
use serde_json::json;

use super::{Scores, swarm::Swarm, usage};

const SESSIONS: usize = 10_000;

pub fn measure(binary: &Path, scores: &mut Scores) -> Result<()> {
    println!(
        "\n| Of {SESSIONS} sessions | Idle CPU | Resident | One more is `stopped` after | `not-accepting` after |"
    );
    println!("|{}", "---|".repeat(5));
    let swarm = Swarm::new(binary, SESSIONS, "unresponsive_after = '10s'");
    let (monitor, _) = swarm.watch(binary, &[])?;
    let mut worst = 0.0_f64;
    for (label, wedged) in [("all are idle", 0), ("1,000 are not accepting", 1000)] {
        let reports = monitor.open("GET", "/v1/events?follow=true&type=unresponsive", "");
        for process in 0..wedged {
            UnixStream::connect(swarm.sandbox.socket(&format!("{process}-0")))?;
        }
        reports.take(wedged).for_each(drop);
        let (idle, resident) = (usage::idle_percent(&monitor)?, usage::resident_mb(&monitor)?);
        let [stopped, not_accepting] = seconds_to_report(&swarm.sandbox, &monitor)?;
        println!(
            "| {label} | {idle:.2}% | {resident:.1} MB | {stopped:.0} s | {not_accepting:.0} s |"
        );
        worst = worst.max(idle);
    }
    scores.at_most("Idle CPU at 10,000, with `unresponsive_after`", worst, "%", 0.5);
    Ok(())
}

fn seconds_to_report(sandbox: &Sandbox, monitor: &Monitor) -> Result<[f64; 2]> {
    let [stopped, _wedged] = ["stopped", "not-accepting"].map(|id| {
        let mut server = sandbox.actor();
        server.listen(&sandbox.socket(id));
        server.publish(&sandbox.record(id), json!({ "endpoint": sandbox.socket(id) }));
        monitor.get(&format!("/v1/sessions/reg/{id}"));
        server
    });
    let mut reports = monitor.open("GET", "/v1/events?follow=true&type=unresponsive", "");
    let (started, mut seconds) = (Instant::now(), [0.0; 2]);
    stopped.freeze();
    let _client = UnixStream::connect(sandbox.socket("not-accepting"))?;
    for _ in 0..2 {
        let report = reports.next().context("nothing was reported")?;
        seconds[usize::from(report["reason"] != "stopped")] = started.elapsed().as_secs_f64();
    }
    Ok(seconds)
}
