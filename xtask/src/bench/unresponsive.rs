//! Measures what the hang checks cost among 10,000 sessions, and how soon they report a hung owner.

use std::{os::unix::net::UnixStream, path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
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
    let mut latest_stop = 0.0_f64;
    for (label, hung) in [("all are idle", 0), ("1,000 are not accepting", 1000)] {
        let reports = monitor.open("GET", "/v1/events?follow=true&type=unresponsive", "");
        for process in 0..hung {
            UnixStream::connect(swarm.sandbox.socket(&format!("{process}-0")))?;
        }
        let reported = reports.take(hung).count();
        ensure!(reported == hung, "the stream ended");
        let idle = usage::idle_percent(&monitor)?;
        let resident = usage::resident_mb(&monitor)?;
        let [stopped, not_accepting] = seconds_to_report(&swarm.sandbox, &monitor)?;
        println!(
            "| {label} | {idle:.2}% | {resident:.1} MB | {stopped:.1} s | {not_accepting:.0} s |"
        );
        worst = worst.max(idle);
        latest_stop = latest_stop.max(stopped);
    }
    scores.at_most("`stopped` is reported among 10,000", latest_stop, " s", 11.0);
    scores.at_most("Idle CPU at 10,000, with `unresponsive_after`", worst, "%", 0.5);
    Ok(())
}

/// Returns the seconds until a stopped owner is reported, and until one that accepts no connection is.
fn seconds_to_report(sandbox: &Sandbox, monitor: &Monitor) -> Result<[f64; 2]> {
    let [stopped, _hung] = ["stopped", "not-accepting"].map(|id| {
        let mut server = sandbox.actor();
        server.listen(&sandbox.socket(id));
        server.publish(&sandbox.record(id), json!({ "endpoint": sandbox.socket(id) }));
        monitor.get(&format!("/v1/sessions/reg/{id}"));
        server
    });
    let mut reports = monitor.open("GET", "/v1/events?follow=true&type=unresponsive", "");
    let started = Instant::now();
    let mut seconds = [0.0; 2];
    stopped.freeze();
    let _client = UnixStream::connect(sandbox.socket("not-accepting"))?;
    for _ in 0..2 {
        let report = reports.next().context("nothing was reported")?;
        let index = if report["reason"] == "stopped" { 0 } else { 1 };
        seconds[index] = started.elapsed().as_secs_f64();
    }
    Ok(seconds)
}
