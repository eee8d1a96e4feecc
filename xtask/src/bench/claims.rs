//! Measures claims: how soon one passes from a killed holder to the next waiter, beside `flock`, and how
//! long it takes to get a claim on a path while many others are held.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, PipeReader, PipeWriter, pipe},
    os::fd::AsFd,
    path::Path,
    process::Command,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use presenced_testkit::{
    Actor, Monitor, Sandbox,
    actor::{Process, stat_field},
    wait_until,
};
use rustix::process::Signal;
use serde_json::json;

use super::{
    Scores,
    delay::{SETTLE, time},
    median, percentile,
};

/// The command that runs under the claim or the lock. It prints its pid when it starts.
const JOB: [&str; 3] = ["sh", "-c", "echo $$; exec sleep 600"];

pub fn measure(binary: &Path, samples: usize, scores: &mut Scores) -> Result<()> {
    handovers(binary, samples, scores)?;
    paths(binary, samples, scores)
}

/// A holder, and a number of waiters that stays the same.
struct Queue {
    name: &'static str,
    waiters: usize,
    contenders: HashMap<u32, Process>,
    holder: u32,
    /// Every job prints to this one pipe, since `flock` does not say which will be next.
    output: (BufReader<PipeReader>, PipeWriter),
    /// This is `None` for `flock`.
    monitor: Option<Monitor>,
    sandbox: Sandbox,
}

impl Queue {
    fn new(binary: &Path, uses_flock: bool, waiters: usize) -> Result<Self> {
        let sandbox = Sandbox::new(binary);
        sandbox.configure("");
        let (reader, writer) = pipe()?;
        let mut queue = Self {
            name: if uses_flock { "`flock -F`" } else { "presenced" },
            waiters,
            contenders: HashMap::new(),
            holder: 0,
            output: (BufReader::new(reader), writer),
            monitor: if uses_flock { None } else { Some(Monitor::start(&sandbox, &[])) },
            sandbox,
        };
        for _ in 0..=waiters {
            queue.add_contender()?;
        }
        queue.read_holder()?;
        queue.await_waiters();
        Ok(queue)
    }

    fn command(&self) -> Command {
        let mut command;
        if self.monitor.is_some() {
            command = self.sandbox.presenced();
            command.args(["claim", "job", "--wait", "--"]);
        } else {
            command = self.sandbox.program("flock");
            command.args(["-F", "lock"]);
        }
        command.args(JOB);
        command
    }

    fn add_contender(&mut self) -> Result<()> {
        let process = Process::spawn(self.command().stdout(self.output.1.try_clone()?));
        wait_until("a contender to sleep", || stat_field(process.pid, 3).as_deref() == Some("S"));
        self.contenders.insert(process.pid, process);
        Ok(())
    }

    fn read_holder(&mut self) -> Result<()> {
        let mut line = String::new();
        self.output.0.read_line(&mut line)?;
        self.holder = line.trim().parse()?;
        Ok(())
    }

    fn await_waiters(&self) {
        if let Some(monitor) = &self.monitor {
            let count =
                || monitor.get("/v1/claims")["claims"][0]["waiters"].as_array().map(Vec::len);
            wait_until("all the waiters", || count() == Some(self.waiters));
        }
    }

    /// Returns the milliseconds from the holder's kill until the next job prints.
    fn hand_over(&mut self) -> Result<f64> {
        let holder = self.contenders.remove(&self.holder).context("a stranger has printed")?;
        let [runs] = time(|| holder.signal(Signal::KILL), [self.output.0.get_ref().as_fd()])?;
        self.read_holder()?;
        self.add_contender()?;
        Ok(runs)
    }
}

impl Drop for Queue {
    /// The holder goes last, so that no other job is started.
    fn drop(&mut self) {
        self.contenders.retain(|pid, _| *pid == self.holder);
    }
}

fn handovers(binary: &Path, samples: usize, scores: &mut Scores) -> Result<()> {
    let mut queues = Vec::new();
    for (uses_flock, waiters) in [(false, 1), (false, 200), (false, 1000), (true, 1), (true, 200)] {
        queues.push((Queue::new(binary, uses_flock, waiters)?, Vec::new()));
    }
    for _ in 0..samples {
        for (queue, times) in &mut queues {
            times.push(queue.hand_over()?);
        }
    }
    println!("\n| Handover (ms) | Waiters | Samples | Median | p99 |\n|---|---|---|---|---|");
    for (queue, times) in &queues {
        queue.await_waiters();
        let Queue { name, waiters, .. } = queue;
        let worst = percentile(times, 99);
        println!("| {name} | {waiters} | {samples} | {:.2} | {worst:.2} |", median(times));
    }
    let [one, some, many, _, flock] = [0, 1, 2, 3, 4].map(|index| median(&queues[index].1));
    scores.at_most("Handover with 200 waiters, against `flock -F`", some / flock, "×", 2.0);
    scores.at_most("Handover with 1,000 waiters, against one", many / one, "×", 1.5);

    let (longest, _) = &queues[2];
    let mut failures = 0.0;
    for arguments in [&["status"][..], &["claims"], &["claim", "other", "--wait", "--", "true"]] {
        if !longest.sandbox.presenced().args(arguments).output()?.status.success() {
            failures += 1.0;
        }
    }
    scores.at_most("Other commands that fail beside 1,000 waiters", failures, "", 0.0);
    Ok(())
}

/// A monitor at which one process holds many paths.
struct HeldPaths {
    count: usize,
    monitor: Monitor,
    _holder: Actor,
    _sandbox: Sandbox,
}

impl HeldPaths {
    fn new(binary: &Path, count: usize) -> Result<Self> {
        let sandbox = Sandbox::new(binary);
        sandbox.configure("");
        let monitor = Monitor::start(&sandbox, &[]);
        let holder = sandbox.actor();
        for number in 0..count {
            let path = format!("/work/project-{}/src/module-{number}", number % 100);
            let body = json!({ "path": path, "pid": holder.pid }).to_string();
            let (status, reply) = monitor.call("PUT", "/v1/sessions/local/path", &body);
            ensure!(status == 201, "{reply}");
        }
        Ok(Self { count, monitor, _holder: holder, _sandbox: sandbox })
    }

    /// Returns the milliseconds that this process takes to get a path among the others.
    fn take_one(&self, round: usize) -> Result<f64> {
        let path = format!("/work/project-{}/src/new-{round}", round % 100);
        let body = json!({ "path": path }).to_string();
        let started = Instant::now();
        let (status, claim) = self.monitor.call("PUT", "/v1/sessions/local/path", &body);
        let taken = started.elapsed().as_secs_f64() * 1000.0;
        ensure!(status == 201, "{claim}");
        let route = format!("/v1/sessions/local/path:{}?any=true", path.replace('/', "%2F"));
        ensure!(self.monitor.call("DELETE", &route, "").0 == 204, "it cannot be released");
        Ok(taken)
    }
}

fn paths(binary: &Path, samples: usize, scores: &mut Scores) -> Result<()> {
    let mut cases = Vec::new();
    for count in [10, 10_000] {
        cases.push((HeldPaths::new(binary, count)?, Vec::new()));
    }
    for round in 0..samples {
        for (held, times) in &mut cases {
            std::thread::sleep(SETTLE);
            times.push(held.take_one(round)?);
        }
    }
    println!(
        "\n| Taking a path (ms), while these are held | Samples | Median | p99 |\n|---|---|---|---|"
    );
    for (held, times) in &cases {
        let worst = percentile(times, 99);
        println!("| {} | {samples} | {:.2} | {worst:.2} |", held.count, median(times));
    }
    let ratio = median(&cases[1].1) / median(&cases[0].1);
    scores.at_most("Taking a path among 10,000 claims, against among 10", ratio, "×", 2.0);
    Ok(())
}
