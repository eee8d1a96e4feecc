//! What a running monitor takes of the host.

use std::{fs, time::Duration};

use anyhow::{Context, Result};
use presenced_testkit::{Monitor, actor::Process};

/// Two rounds of the backstop probe.
const IDLE: Duration = Duration::from_secs(62);

pub fn resident_mb(monitor: &Monitor) -> Result<f64> {
    megabytes(&monitor.process, "VmRSS:")
}

pub fn peak_mb(monitor: &Monitor) -> Result<f64> {
    megabytes(&monitor.process, "VmHWM:")
}

pub fn megabytes(process: &Process, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid))?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)).context("it has exited")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1.024e-3)
}

/// Of the threads that it has now.
pub fn cpu_seconds(monitor: &Monitor) -> Result<f64> {
    let threads = fs::read_dir(format!("/proc/{}/task", monitor.process.pid))?;
    let nanoseconds = |thread: std::io::Result<fs::DirEntry>| {
        let stat = fs::read_to_string(thread?.path().join("schedstat"))?;
        anyhow::Ok(stat.split(' ').next().unwrap_or_default().parse::<f64>()?)
    };
    Ok(threads.map(nanoseconds).sum::<Result<f64>>()? / 1e9)
}

/// Of one core, while it is left alone.
pub fn idle_percent(monitor: &Monitor) -> Result<f64> {
    let before = cpu_seconds(monitor)?;
    std::thread::sleep(IDLE);
    Ok((cpu_seconds(monitor)? - before) / IDLE.as_secs_f64() * 100.0)
}
