//! Measures the delay from `kill -9` of a Node process until a waiting observer wakes.
//!
//! The same is measured for presenced's peers: an ideal pidfd watcher, D-Bus and etcd. The observer is
//! the same real-time thread for each of them, and they take turns.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader, Read},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use presenced_testkit::{Monitor, Op, Sandbox, actor::Process, patience, wait_until};
use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::inotify,
    process::Signal,
};
use serde_json::json;

use super::{Scores, dbus::Bus, etcd::Etcd, median, percentile};

const GONE: &str = "presenced: record gone";
const BASELINE: &str = "baseline: record gone";
const TOLD: &str = "presenced: subscriber told";
const FALLBACK: &str = "presenced without eBPF: record gone";
const IDEAL: &str = "ideal pidfd reaper: record gone";
const DBUS: &str = "D-Bus: subscriber told";
const ETCD: &str = "etcd: watcher told";
const CLOSED: &str = "presenced: record gone after a close";

/// This pause before a kill lets the victim's start-up threads come to rest.
pub const SETTLE: Duration = Duration::from_millis(30);
/// etcd gets few samples, because each takes two seconds.
const ETCD_SAMPLES: usize = 5;

/// The delays in milliseconds, by the name of what was measured.
type Samples = BTreeMap<&'static str, Vec<f64>>;

/// The monitors and the peers that are measured.
struct Setup {
    ebpf: (Monitor, Sandbox),
    fallback: (Monitor, Sandbox),
    baseline: Option<(Monitor, Sandbox)>,
    bus: Option<Bus>,
    etcd: Option<Etcd>,
    unmonitored: Sandbox,
}

fn monitored(binary: &Path, arguments: &[&str]) -> (Monitor, Sandbox) {
    let sandbox = Sandbox::of(binary.to_owned());
    sandbox.configure("[[registry]]\npreset = 'gentle-pi'\nrecords = ['@/reg/*.json']\nsockets = ['@/home/*.sock']");
    (Monitor::start(&sandbox, arguments), sandbox)
}

fn with_ebpf(binary: &Path) -> Result<(Monitor, Sandbox)> {
    let (monitor, sandbox) = monitored(binary, &[]);
    let source = monitor.get("/v1/status")["sources"]["ebpf-exit"].take();
    ensure!(
        source["active"] == true,
        "ebpf-exit is not running in {}: {}",
        binary.display(),
        source["detail"]
    );
    Ok((monitor, sandbox))
}

/// Starts a Node agent like gentle-pi's, with `mib` MiB of extra memory, and waits until it has also run
/// `script`. Returns the process and the path of its record.
pub fn victim(
    sandbox: &Sandbox,
    mib: usize,
    script: &str,
    stdin: Stdio,
) -> Result<(Process, std::path::PathBuf)> {
    let ballast = format!(
        "globalThis.ballast = Array.from({{ length: {mib} / 64 }}, () => Buffer.alloc(64 << 20, 1));"
    );
    let source = format!(
        "{}\n{ballast}\nserver.on('listening', async () => {{ {script}; console.log(`${{sessionId}}.${{token}}.json`); }});",
        crate::product::AGENT
    );
    fs::write(sandbox.path("victim.js"), source)?;
    let mut command = sandbox.program("node");
    let mut process = Process::spawn(
        command.args(["victim.js", "reg", "home", "v"]).stdin(stdin).stdout(Stdio::piped()),
    );
    let mut name = String::new();
    BufReader::new(
        process.child.as_mut().and_then(|child| child.stdout.take()).expect("it is piped"),
    )
    .read_line(&mut name)?;
    ensure!(!name.is_empty(), "the Node process failed to start");
    Ok((process, sandbox.path("reg").join(name.trim())))
}

/// Returns an inotify descriptor that becomes readable when a record is renamed away.
fn watch_removals(sandbox: &Sandbox) -> Result<OwnedFd> {
    let watcher = inotify::init(inotify::CreateFlags::CLOEXEC)?;
    inotify::add_watch(&watcher, sandbox.path("reg"), inotify::WatchFlags::MOVED_FROM)?;
    Ok(watcher)
}

/// Returns the milliseconds from `act` until each of `descriptors` is readable.
pub fn time<const N: usize>(act: impl FnOnce(), descriptors: [BorrowedFd; N]) -> Result<[f64; N]> {
    std::thread::sleep(SETTLE);
    presenced_testkit::set_realtime(2)?;
    let started = Instant::now();
    let mut times = [None; N];
    act();
    while times.contains(&None) {
        let waiting: Vec<_> = (0..N).filter(|index| times[*index].is_none()).collect();
        let mut polled: Vec<_> =
            waiting.iter().map(|index| PollFd::new(&descriptors[*index], PollFlags::IN)).collect();
        ensure!(poll(&mut polled, Some(&patience().try_into()?))? > 0, "nothing happened");
        let now = started.elapsed().as_secs_f64() * 1000.0;
        for (index, fd) in waiting.iter().zip(&polled) {
            if !fd.revents().is_empty() {
                times[*index] = Some(now);
            }
        }
    }
    presenced_testkit::set_realtime(0)?;
    Ok(times.map(Option::unwrap_or_default))
}

impl Setup {
    fn new(binary: &Path, baseline: Option<&Path>) -> Result<Self> {
        let ebpf = with_ebpf(binary)?;
        let unmonitored = Sandbox::new(binary);
        let absent = |peer: &str, error: anyhow::Error| println!("{peer} is left out: {error:#}");
        Ok(Self {
            ebpf,
            baseline: baseline.map(with_ebpf).transpose()?,
            fallback: monitored(binary, &["--sources", "pidfd,inotify"]),
            bus: Bus::start(&unmonitored).map_err(|error| absent("D-Bus", error)).ok(),
            etcd: Etcd::start(&unmonitored, 1).map_err(|error| absent("etcd", error)).ok(),
            unmonitored,
        })
    }

    fn measure(&self, rounds: usize, mib: usize) -> Result<Samples> {
        let mut samples = Samples::new();
        for round in 0..rounds {
            let mut note = |measure, time| samples.entry(measure).or_default().push(time);
            // This build and the baseline take turns to go first, since what ran before affects a kill.
            for is_ours in [round % 2 == 0, round % 2 == 1] {
                if is_ours {
                    let [gone, told] = kill_monitored(&self.ebpf, mib)?;
                    note(GONE, gone);
                    note(TOLD, told);
                } else if let Some(baseline) = &self.baseline {
                    note(BASELINE, kill_monitored(baseline, mib)?[0]);
                }
            }
            note(FALLBACK, kill_monitored(&self.fallback, mib)?[0]);
            note(IDEAL, self.kill_with_ideal_reaper(mib)?);
            if let Some(bus) = &self.bus {
                // The victim inherits a connection, so its end is the connection's.
                let (process, _) =
                    victim(&self.unmonitored, mib, "", OwnedFd::from(bus.connect()?).into())?;
                let subscriber = bus.subscribe()?;
                note(DBUS, time(|| process.signal(Signal::KILL), [subscriber.as_fd()])?[0]);
            }
            if let Some(etcd) = &self.etcd
                && round < ETCD_SAMPLES.min(rounds / 10 + 1)
            {
                note(ETCD, kill_leased(&self.unmonitored, etcd, mib)?);
            }
            if mib == 0 {
                note(CLOSED, self.close()?);
            }
        }
        Ok(samples)
    }

    /// The ideal reaper waits on a pidfd at real-time priority, and unlinks with no check at all.
    fn kill_with_ideal_reaper(&self, mib: usize) -> Result<f64> {
        let (process, record) = victim(&self.unmonitored, mib, "", Stdio::null())?;
        let watcher = watch_removals(&self.unmonitored)?;
        inotify::add_watch(&watcher, self.unmonitored.path("reg"), inotify::WatchFlags::DELETE)?;
        std::thread::scope(|threads| {
            threads.spawn(|| {
                presenced_testkit::set_realtime(1)?;
                process.await_end();
                fs::remove_file(&record)
            });
            Ok(time(|| process.signal(Signal::KILL), [watcher.as_fd()])?[0])
        })
    }

    /// Returns the delay from the close of a socket until its record is gone.
    fn close(&self) -> Result<f64> {
        let (monitor, sandbox) = &self.ebpf;
        let mut server = sandbox.actor();
        let socket = sandbox.path("home/c.sock");
        server.listen(&socket);
        server.publish(&sandbox.record("c"), json!({ "sessionId": "c", "endpoint": socket }));
        wait_until("the session", || {
            monitor.sessions().iter().any(|session| session["pid"] == server.pid)
        });
        let watcher = watch_removals(sandbox)?;
        Ok(time(|| server.tell(&Op::Close), [watcher.as_fd()])?[0])
    }
}

/// Returns the delay from a kill until etcd reports that the process's lease has lapsed.
pub fn kill_leased(sandbox: &Sandbox, etcd: &Etcd, mib: usize) -> Result<f64> {
    let (process, _) = victim(sandbox, mib, &etcd.lease_script(), Stdio::null())?;
    let watcher = etcd.watch()?;
    Ok(time(|| process.signal(Signal::KILL), [watcher.as_fd()])?[0])
}

/// Returns the delays from a kill until the record is gone, and until a subscriber is told.
fn kill_monitored((monitor, sandbox): &(Monitor, Sandbox), mib: usize) -> Result<[f64; 2]> {
    let (process, _) = victim(sandbox, mib, "", Stdio::null())?;
    wait_until("the session", || {
        monitor.sessions().iter().any(|session| session["pid"] == process.pid)
    });
    let watcher = watch_removals(sandbox)?;
    let mut subscriber = monitor.open("GET", "/v1/events?follow=true&type=dead", "").body;
    let times =
        time(|| process.signal(Signal::KILL), [watcher.as_fd(), subscriber.get_ref().as_fd()])?;
    ensure!(subscriber.read(&mut [0; 1])? == 1, "the stream ended");
    drop(process);
    wait_until("the socket to go", || {
        fs::read_dir(sandbox.path("home")).is_ok_and(|mut dir| dir.next().is_none())
    });
    Ok(times)
}

fn with_every_core_busy<T>(work: impl FnOnce() -> T) -> Result<T> {
    let done = AtomicBool::new(false);
    let cores = std::thread::available_parallelism()?;
    Ok(std::thread::scope(|threads| {
        for _ in 0..cores.get() {
            threads.spawn(|| {
                while !done.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        done.store(true, Relaxed);
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }))
}

fn score_against_baseline(samples: &Samples, case: &str, scores: &mut Scores) {
    if let Some(baseline) = samples.get(BASELINE) {
        let ratio = median(baseline) / median(&samples[GONE]);
        scores.at_least(
            &format!("Record gone, sooner than the baseline, {case}"),
            ratio,
            "×",
            1.25,
        );
    }
}

/// Measures the delays for a process with no extra memory, on a quiet host and on a busy one.
pub fn idle(
    binary: &Path,
    baseline: Option<&Path>,
    rounds: usize,
    scores: &mut Scores,
) -> Result<()> {
    let setup = Setup::new(binary, baseline)?;
    let quiet = setup.measure(rounds, 0)?;
    let busy = with_every_core_busy(|| setup.measure(rounds, 0))??;
    println!(
        "\n| Delay (ms) | Samples | Quiet, median | p99 | Busy, median | p99 |\n|---|---|---|---|---|---|"
    );
    for measure in [GONE, BASELINE, TOLD, CLOSED, FALLBACK, IDEAL, DBUS, ETCD]
        .into_iter()
        .filter(|m| quiet.contains_key(m))
    {
        let cells = [&quiet, &busy].map(|samples| {
            format!("{:.2} | {:.2}", median(&samples[measure]), percentile(&samples[measure], 99))
        });
        println!("| {measure} | {} | {} |", quiet[measure].len(), cells.join(" | "));
    }
    let ratio = |slow, fast| median(&quiet[slow]) / median(&quiet[fast]);
    scores.at_least("Record gone, sooner than the ideal reaper", ratio(IDEAL, GONE), "×", 11.0);
    if quiet.contains_key(DBUS) {
        scores.at_least("Subscriber told, sooner than by D-Bus", ratio(DBUS, TOLD), "×", 3.0);
    }
    scores.at_most("Without eBPF, against the ideal reaper", ratio(FALLBACK, IDEAL), "×", 1.5);
    score_against_baseline(&quiet, "quiet", scores);
    Ok(())
}

/// For each measure, the median in milliseconds at each extra size in MiB.
pub type Curves = Vec<(&'static str, Vec<(usize, f64)>)>;

/// Measures the delays for processes with up to `largest` MiB of extra memory.
pub fn by_memory(
    binary: &Path,
    baseline: Option<&Path>,
    rounds: usize,
    largest: usize,
    scores: &mut Scores,
) -> Result<Curves> {
    let setup = Setup::new(binary, baseline)?;
    let sizes = [0, largest / 16, largest / 4, largest / 2, largest];
    let runs = sizes.iter().map(|mib| setup.measure(rounds, *mib)).collect::<Result<Vec<_>>>()?;
    let measures = [GONE, BASELINE, TOLD, FALLBACK, IDEAL, DBUS, ETCD]
        .into_iter()
        .filter(|measure| runs[0].contains_key(measure));
    let curve = |measure| {
        sizes.iter().zip(&runs).map(|(mib, samples)| (*mib, median(&samples[measure]))).collect()
    };
    let mut curves: Curves = measures.map(|measure| (measure, curve(measure))).collect();
    println!(
        "\n| Median delay (ms) | {} |\n|---|{}",
        sizes.map(|mib| format!("+{mib} MiB")).join(" | "),
        "---|".repeat(sizes.len())
    );
    for (measure, points) in &curves {
        println!(
            "| {measure} | {} |",
            points.iter().map(|(_, time)| format!("{time:.2}")).collect::<Vec<_>>().join(" | ")
        );
    }
    let last = &runs[sizes.len() - 1];
    if largest >= 2048 {
        scores.at_least(
            &format!("Record gone, sooner than the ideal reaper, with {largest} MiB"),
            median(&last[IDEAL]) / median(&last[GONE]),
            "×",
            100.0,
        );
    }
    score_against_baseline(last, &format!("with {largest} MiB"), scores);
    // The plot compares presenced with its peers, and not with an earlier release.
    curves.retain(|(measure, _)| *measure != BASELINE);
    Ok(curves)
}
