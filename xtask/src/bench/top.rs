//! Measures `presenced-top` among 10,000 sessions, each of which has a process and a tree of its own.

use std::{
    fs::File,
    io::{Read, Write},
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use presenced_testkit::{
    actor::{Process, stat_field},
    patience,
};
use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcsetwinsize},
};

use super::{Scores, median, percentile, swarm::Swarm, usage};

const SESSIONS: usize = 10_000;
const KEYS: usize = 200;
/// The keys are spread over enough time for some of them to meet a new listing.
const BETWEEN_KEYS: Duration = Duration::from_millis(150);
const UP: &[u8] = b"\x1b[A";
const DOWN: &[u8] = b"\x1b[B";
/// This is what marks the selected row. It is drawn again only when the selection moves.
const MARKER: &str = ">";

pub fn measure(binary: &Path, top: &Path, scores: &mut Scores) -> Result<()> {
    let swarm = Swarm::new(binary, SESSIONS, "tree = true");
    let (monitor, _) = swarm.watch(binary, &[])?;

    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    tcsetwinsize(&master, Winsize { ws_col: 80, ws_row: 24, ws_xpixel: 0, ws_ypixel: 0 })?;
    let device = || ioctl_tiocgptpeer(&master, flags).map(Stdio::from);
    let started = Instant::now();
    // With `setsid`, it cannot take the size of the benchmark's own terminal.
    let mut command = swarm.sandbox.program("setsid");
    let screen = Process::spawn(command.arg(top).stdin(device()?).stdout(device()?));
    let mut terminal = File::from(master);
    read_until(&mut terminal, MARKER)?;
    let first_screen = started.elapsed().as_secs_f64();

    let cpu_before = [total_cpu_seconds(&screen)?, total_cpu_seconds(&monitor.process)?];
    let began = Instant::now();
    let mut delays = Vec::new();
    for index in 0..KEYS {
        std::thread::sleep(BETWEEN_KEYS);
        let pressed = Instant::now();
        terminal.write_all(if index % 2 == 0 { DOWN } else { UP })?;
        read_until(&mut terminal, MARKER)?;
        delays.push(pressed.elapsed().as_secs_f64() * 1000.0);
    }
    let percent = |seconds: f64| seconds / began.elapsed().as_secs_f64() * 100.0;
    let own_cpu = percent(total_cpu_seconds(&screen)? - cpu_before[0]);
    let monitors_cpu = percent(total_cpu_seconds(&monitor.process)? - cpu_before[1]);
    let resident = usage::megabytes(&screen, "VmRSS:")?;
    let slowest = percentile(&delays, 99);

    println!("\n| First screen | A key, median | p99 | Its CPU | The monitor's CPU | Resident |");
    println!("|{}", "---|".repeat(6));
    println!(
        "| {first_screen:.2} s | {:.1} ms | {slowest:.1} ms | {own_cpu:.0}% | {monitors_cpu:.0}% | {resident:.0} MB |",
        median(&delays)
    );
    scores.at_most("A key in presenced-top among 10,000, p99", slowest, " ms", 50.0);
    Ok(())
}

fn read_until(terminal: &mut File, text: &str) -> Result<()> {
    let began = Instant::now();
    let mut output = Vec::new();
    let mut buffer = [0; 16 << 10];
    while !String::from_utf8_lossy(&output).contains(text) {
        ensure!(began.elapsed() < patience(), "presenced-top has not drawn {text:?}");
        let length = terminal.read(&mut buffer)?;
        output.extend_from_slice(&buffer[..length]);
    }
    Ok(())
}

/// Unlike `usage::cpu_seconds`, this includes the threads that have ended, as those of a listing do.
fn total_cpu_seconds(process: &Process) -> Result<f64> {
    let mut ticks = 0.0;
    // Fields 14 and 15 of /proc/PID/stat are the user and the system time.
    for field in [14, 15] {
        ticks += stat_field(process.pid, field).context("it has exited")?.parse::<f64>()?;
    }
    Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
}
