//! Measures `presenced-fleet` beside etcd's own lease and lock: the delay until another host is told
//! of a death, the delay until a standby takes over, the load at rest, and a new host's start.
//!
//! The fleet's hosts are sandboxes on this machine.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    os::fd::AsFd,
    path::Path,
    process::{ChildStdout, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use presenced_testkit::{
    Actor, Sandbox, actor::Process, etcd::Member, fleet::Host, patience, wait_until,
};
use rustix::process::Signal;
use serde_json::json;

use super::{
    Scores,
    delay::{kill_leased, time, victim},
    etcd::Etcd,
    median, percentile, usage,
};

/// etcd's lease and lock get few samples, because each takes two seconds.
const LEASE_SAMPLES: usize = 10;
const SESSIONS: usize = 1000;
/// This is long enough for ten renewals of the default lease.
const REST: Duration = Duration::from_secs(20);
const JOINS: usize = 5;
/// The command that runs under the claim or the lock. It prints its pid when it starts.
const JOB: [&str; 4] = ["--", "sh", "-c", "echo $$; exec sleep 600"];

struct Setup<'a> {
    monitor: &'a Path,
    fleet: &'a Path,
    etcd: Etcd,
    unmonitored: Sandbox,
}

pub fn measure(monitor: &Path, fleet: &Path, rounds: usize, scores: &mut Scores) -> Result<()> {
    let setup = |members| {
        let unmonitored = Sandbox::new(monitor);
        anyhow::Ok(Setup { monitor, fleet, etcd: Etcd::start(&unmonitored, members)?, unmonitored })
    };
    println!("\n| Delay (ms) | etcd's members | Samples | Median | p99 |\n|---|---|---|---|---|");
    for members in [1, 3] {
        setup(members)?.delays(rounds, scores)?;
    }
    setup(3)?.at_rest(scores)?;
    setup(1)?.full_view(scores)
}

impl Setup<'_> {
    fn host(&self, name: &str, arguments: &[&str]) -> Host {
        let urls = Member::urls(&self.etcd.members);
        let arguments = [&["--etcd", &urls], arguments].concat();
        Host::new(Sandbox::new(self.monitor), self.fleet, &[], name, &arguments)
    }

    fn etcdctl(&self) -> Command {
        let mut command = self.unmonitored.program("etcdctl");
        command.args(["--endpoints", &Member::urls(&self.etcd.members)]);
        command
    }

    fn delays(&self, rounds: usize, scores: &mut Scores) -> Result<()> {
        let a = self.host("a", &[]).joined();
        let b = self.host("b", &[]).joined();
        let claim = |host: &Host| host.cli(&["claim", "job", "--wait"]);
        let lock = || {
            let mut command = self.etcdctl();
            command.args(["lock", "--ttl=1", "job"]);
            command
        };
        let members = self.etcd.members.len();
        let row = |measure: &str, count, sample: &dyn Fn(usize) -> Result<f64>| {
            let samples = (0..count).map(sample).collect::<Result<Vec<_>>>()?;
            let median = median(&samples);
            let worst = percentile(&samples, 99);
            println!("| {measure} | {members} | {count} | {median:.2} | {worst:.2} |");
            anyhow::Ok(median)
        };
        let told = row("presenced: subscriber on another host told", rounds, &|_| {
            time_until_told(&self.unmonitored, &a, &b)
        })?;
        let lapsed = row("etcd: watcher of a leased key told", LEASE_SAMPLES, &|_| {
            kill_leased(&self.unmonitored, &self.etcd, 0)
        })?;
        let claimed = row("presenced: standby on another host runs", rounds, &|_| {
            fail_over([claim(&a), claim(&b)], Duration::from_millis(50))
        })?;
        // The kills are spread over the time between two of etcdctl's keep-alives.
        let locked = row("`etcdctl lock`: standby runs", LEASE_SAMPLES, &|round| {
            fail_over([lock(), lock()], Duration::from_millis(100) * (round as u32 + 2))
        })?;
        let case = format!("with an etcd of {members}");
        let measure = format!("Another host told, sooner than by etcd's lease, {case}");
        scores.at_least(&measure, lapsed / told, "×", 200.0);
        let measure = format!("Standby runs, sooner than by `etcdctl lock`, {case}");
        scores.at_least(&measure, locked / claimed, "×", 200.0);
        Ok(())
    }

    fn at_rest(&self, scores: &mut Scores) -> Result<()> {
        let host = self.host("a", &[]).joined();
        let _stream = host.open("GET", "/v1/events?follow=true&type=dead", "")?;
        let requests = || {
            let counts = self.etcd.members.iter().map(Member::requests);
            counts.fold((0, 0), |sum, count| (sum.0 + count.0, sum.1 + count.1))
        };
        println!(
            "\n| A host's sessions | Keep-alives in {REST:?} | Other requests |\n|---|---|---|"
        );
        for sessions in [0, SESSIONS] {
            let _owner = populate(&host, sessions);
            wait_until("the sessions", || count_alive(&host) == sessions);
            let before = requests();
            sleep(REST);
            let after = requests();
            let renewals = after.0 - before.0;
            let others = after.1 - before.1;
            println!("| {sessions} | {renewals} | {others} |");
            let measure = format!("Requests for each renewal, at rest with {sessions} sessions");
            scores.at_most(&measure, (renewals + others) as f64 / renewals as f64, "", 2.0);
        }
        Ok(())
    }

    /// Measures how soon a new host sees a large fleet. To make that fleet, one real host publishes its
    /// sessions under each name in turn, and leaves a long lease behind.
    fn full_view(&self, scores: &mut Scores) -> Result<()> {
        let mut publisher = self.host("", &["--ttl", "1h"]);
        let mut newcomer = self.host("new", &[]);
        let _owner = populate(&publisher, SESSIONS);
        let mut hosts = 0;
        let mut medians = Vec::new();
        println!(
            "\n| Hosts of {SESSIONS} sessions | A new host's full view | Its memory |\n|---|---|---|"
        );
        for wanted in [10, 100] {
            while hosts < wanted {
                publisher.name = format!("h{hosts}");
                hosts += 1;
                self.compact()?;
                publisher.launch();
                publisher.await_joined();
            }
            publisher.daemon = None;
            self.compact()?;
            let times = (0..JOINS).map(|_| join(&mut newcomer, hosts * SESSIONS));
            let seconds = median(&times.collect::<Result<Vec<_>>>()?);
            let daemon = newcomer.daemon.take().context("it has not been started")?;
            println!(
                "| {hosts} | {seconds:.3} s | {:.0} MB |",
                usage::megabytes(&daemon, "VmRSS:")?
            );
            medians.push(seconds);
        }
        let measure = "A new host's full view, of 100 hosts against 10";
        scores.at_most(measure, medians[1] / medians[0], "×", 12.0);
        Ok(())
    }

    /// Compacts etcd's history. In a real fleet, too, the sessions did not all start within the last
    /// thousand revisions.
    fn compact(&self) -> Result<()> {
        let member = &self.etcd.members[0];
        let revision = member.post("maintenance/status", &json!({}))["header"]["revision"].take();
        let reply =
            member.post("kv/compaction", &json!({ "revision": revision, "physical": true }));
        ensure!(reply.is_object(), "etcd did not answer");
        Ok(())
    }
}

/// Gives the host this many sessions, and returns the process that owns them all.
fn populate(host: &Host, sessions: usize) -> Actor {
    let mut owner = host.actor();
    for n in 0..sessions {
        owner.publish(&host.record(&format!("s{n}")), json!({ "pid": owner.pid, "task": n }));
    }
    wait_until("the monitor", || host.monitor.iter().all(|it| it.sessions().len() == sessions));
    owner
}

fn count_alive(host: &Host) -> usize {
    let (_, status) = host.call("GET", "/v1/status", "");
    status["registries"]["reg"]["alive"].as_u64().unwrap_or(0) as usize
}

/// Restarts the host's daemon, and returns the seconds until it counts all the sessions.
fn join(host: &mut Host, sessions: usize) -> Result<f64> {
    host.daemon = None;
    let started = Instant::now();
    host.launch();
    while count_alive(host) != sessions {
        ensure!(started.elapsed() < patience(), "it has no full view: {}", host.fleet_log());
        sleep(Duration::from_millis(1));
    }
    Ok(started.elapsed().as_secs_f64())
}

/// Returns the milliseconds from the kill of a Node process on `a` until a subscriber on `b` is told.
fn time_until_told(unmonitored: &Sandbox, a: &Host, b: &Host) -> Result<f64> {
    let (process, _) = victim(unmonitored, 0, "", Stdio::null())?;
    fs::write(a.record("v"), json!({ "pid": process.pid }).to_string())?;
    wait_until("the session", || b.call("GET", "/v1/sessions/reg/v", "").1["pid"] == process.pid);
    let mut subscriber = b.open("GET", "/v1/events?follow=true&type=dead", "")?.body;
    let [told] = time(|| process.signal(Signal::KILL), [subscriber.get_ref().as_fd()])?;
    ensure!(subscriber.read(&mut [0; 1])? == 1, "the stream ended");
    wait_until("the record to go", || !a.record("v").exists());
    Ok(told)
}

/// Starts a holder and a standby, and kills the holder after `held_for`. Returns the milliseconds from
/// the kill until the standby's job prints.
fn fail_over([mut first, mut second]: [Command; 2], held_for: Duration) -> Result<f64> {
    let (holder, output) = start(&mut first)?;
    let _job = job_of(output)?;
    let (standby, output) = start(&mut second)?;
    sleep(held_for);
    let [runs] = time(|| holder.signal(Signal::KILL), [output.as_fd()])?;
    // The standby's job is ended first, so that etcdctl gives up the lock.
    job_of(output)?.kill();
    standby.await_end();
    Ok(runs)
}

fn start(command: &mut Command) -> Result<(Process, ChildStdout)> {
    let mut process =
        Process::spawn(command.args(JOB).stdout(Stdio::piped()).stderr(Stdio::null()));
    let output = process.child.as_mut().and_then(|child| child.stdout.take());
    Ok((process, output.context("it has no output")?))
}

fn job_of(output: ChildStdout) -> Result<Process> {
    let line = BufReader::new(output).lines().next().context("the job did not run")??;
    Ok(Process::adopt(line.parse()?))
}
