//! Measures the time from a record's publication until a look-up says that its session is alive.

use std::{fs, path::Path, time::Instant};

use anyhow::{Result, ensure};
use presenced_testkit::{Monitor, Sandbox, set_realtime, wait_until};
use serde_json::json;

use super::{Scores, delay::SETTLE, median, percentile};

const CONFIG: &str =
    "[[registry]]\nname = 'reg'\nrecords = ['@/reg/*.json']\nsockets = ['@/reg/*.sock']";

/// Returns the milliseconds from the rename that publishes a new process's record until the reply.
fn time(sandbox: &Sandbox, monitor: &Monitor, id: &str, has_pid: bool) -> Result<f64> {
    let mut server = sandbox.actor();
    let pid = if has_pid { Some(server.pid) } else { None };
    let socket = sandbox.socket(id);
    let draft = sandbox.path("draft");
    fs::write(&draft, json!({ "pid": pid, "endpoint": socket }).to_string())?;
    // The monitor has gone to sleep by then, as it would have on a real host.
    std::thread::sleep(SETTLE);
    server.listen(&socket);

    set_realtime(2)?;
    let started = Instant::now();
    fs::rename(&draft, sandbox.record(id))?;
    let found = monitor.get(&format!("/v1/sessions/reg/{id}"));
    let delay = started.elapsed();
    set_realtime(0)?;

    ensure!(found["state"] == "alive", "a living session was given as {found}");
    drop(server);
    wait_until("the socket to go", || !socket.exists());
    Ok(delay.as_secs_f64() * 1000.0)
}

pub fn measure(binary: &Path, samples: usize, scores: &mut Scores) -> Result<()> {
    println!("\n| From publication to `alive` (ms) | Samples | Median | p99 |\n|---|---|---|---|");
    let cases = [
        ("a record with a pid", true, true),
        ("a record with no pid", false, true),
        ("a record with a pid, without eBPF", true, false),
    ];
    let mut slowest = 0.0_f64;
    for (label, has_pid, has_ebpf) in cases {
        let sandbox = Sandbox::of(binary.to_owned());
        sandbox.configure(CONFIG);
        let arguments: &[&str] = if has_ebpf { &[] } else { &["--sources", "pidfd,inotify"] };
        let monitor = Monitor::start(&sandbox, arguments);
        let mut delays = Vec::new();
        for sample in 0..samples {
            delays.push(time(&sandbox, &monitor, &format!("new{sample}"), has_pid)?);
        }
        let typical = median(&delays);
        println!("| {label} | {samples} | {typical:.2} | {:.2} |", percentile(&delays, 99));
        if has_ebpf {
            slowest = slowest.max(typical);
        }
    }
    scores.at_most("From publication until a look-up says `alive`", slowest, " ms", 2.0);
    Ok(())
}
