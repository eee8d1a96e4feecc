//! `cargo xtask chaos`: tests the monitor against real processes that act at random.
//!
//! Processes of several users bind, lock, fork, close, exit and replace each other, while an operator
//! reaps, and the monitor is killed or stopped and restarted. What really happened is written down, and
//! at the end `judge.rs` compares the monitor's event log with it. A second part, in `trees/`, does the
//! same for the processes that sessions start, and a third, in `claims/`, for claims.

pub mod claims;
mod judge;
mod locks;
mod operator;
mod sessions;
mod trees;

use std::{
    collections::{HashMap, VecDeque},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use fastrand::Rng;
use presenced_testkit::{Actor, Monitor, Op, Sandbox, sandbox::names_in};
use xshell::Shell;

use self::{judge::Truth, locks::Lock, sessions::Session};

const CONFIG: &str = "limits = { log_bytes = 8_000_000_000, sessions_per_user = 2000 }
    [[registry]]
    name = 'reg'
    records = ['@/reg/*.json']
    sockets = ['@/reg/*.sock']
    id = '/id'
    start_time = '/start'
    reap_missing = true
    [[registry]]
    name = 'locks'
    records = ['@/locks/*.pid']
    format = 'pidfile'";

/// When run as root, the processes also run as these users, who need no account.
const OTHER_USERS: [u32; 2] = [61_001, 61_002];
/// At most this many sessions are alive at once. It also bounds the lists of recent things.
const MAX_SESSIONS: usize = 32;
const SESSIONS_PER_CRASH: u32 = 200;
/// How long to wait for a file that was moved aside to be put back, or for the last dead file to go.
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Args {
    /// How many sessions have files and sockets, in the first part
    #[arg(long, default_value_t = 3000)]
    sessions: usize,
    /// How many sessions grow trees of processes, in the second part
    #[arg(long, default_value_t = 1000)]
    trees: usize,
    /// How many claims are granted, in the third part
    #[arg(long, default_value_t = 100_000)]
    grants: usize,
    /// The seed for the random choices. It does not fix the timing
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The sources for every start of the monitor [default: a new choice each time]
    #[arg(long, value_name = "A,B")]
    sources: Option<String>,
}

struct Chaos {
    rng: Rng,
    monitor: Option<Monitor>,
    /// Each start of the monitor picks one of these for `--sources`.
    sources: Vec<String>,
    /// All the other processes are forked from this one.
    parent: Actor,
    users: Vec<u32>,
    live: Vec<Session>,
    locks: [Lock; locks::COUNT],
    /// Processes that have closed their socket or been displaced, and still run.
    lingering: VecDeque<Actor>,
    /// Maps each file name to the number of the last session that had it.
    names: HashMap<String, usize>,
    /// The file names of sessions that ended lately, for new sessions to reuse.
    just_ended: VecDeque<String>,
    /// The pids of owners that were killed, for new sessions to reuse.
    free_pids: VecDeque<u32>,
    truth: Truth,
    sandbox: Sandbox,
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    let binary = crate::product::binary(sh)?;
    let sources = args.sources.clone().map_or_else(|| source_choices(&binary), |given| vec![given]);
    println!("users: {}", users().len());
    run_with_files(&binary, &args, sources.clone())?;
    trees::run(&binary, &args, sources.clone())?;
    claims::run(&binary, &args, sources)
}

/// Returns the values for `--sources` that work on this host.
fn source_choices(binary: &Path) -> Vec<String> {
    let sandbox = Sandbox::new(binary);
    sandbox.configure(CONFIG);
    let status = Monitor::start(&sandbox, &[]).get("/v1/status");
    let active = status["sources"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, source)| source["active"] == true);
    let mut sources: Vec<String> = active.map(|(name, _)| name.clone()).collect();
    // All the sources together are picked more often than any one alone.
    sources.extend(vec![sources.join(","); 3]);
    sources
}

/// Returns the uids that the processes run as.
fn users() -> Vec<u32> {
    let own = rustix::process::geteuid();
    let mut users = Vec::new();
    if own.is_root() {
        users.extend(OTHER_USERS);
    }
    users.push(own.as_raw());
    users
}

fn run_with_files(binary: &Path, args: &Args, sources: Vec<String>) -> Result<()> {
    let sandbox = Sandbox::new(binary);
    sandbox.configure(CONFIG);
    sandbox.shared_dir("locks");
    let mut chaos = Chaos {
        rng: Rng::with_seed(args.seed),
        monitor: None,
        sources,
        parent: sandbox.actor(),
        users: users(),
        live: Vec::new(),
        locks: Default::default(),
        lingering: VecDeque::new(),
        names: HashMap::new(),
        just_ended: VecDeque::new(),
        free_pids: VecDeque::new(),
        truth: Truth::default(),
        sandbox,
    };
    let started = Instant::now();
    chaos.crash();
    while chaos.truth.lives.len() < args.sessions {
        chaos.step();
    }
    chaos.finish();
    chaos.truth.judge(&chaos.sandbox.state().join("events.jsonl"), started.elapsed())
}

/// Polls `condition`, and returns false if it is not true within [`TIMEOUT`].
fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > TIMEOUT {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}

impl Chaos {
    fn step(&mut self) {
        match self.rng.u32(..40) {
            0..4 => self.step_a_lock(),
            4 => self.reap_an_ended_session(),
            // The more sessions there are, the less likely a new one is.
            _ if self.rng.usize(..MAX_SESSIONS) < self.live.len() => self.step_a_session(),
            _ => {
                self.start();
                self.maybe_restart_monitor();
            }
        }
    }

    fn maybe_restart_monitor(&mut self) {
        match self.rng.u32(..SESSIONS_PER_CRASH) {
            0 => self.crash(),
            1 if self.rng.bool() => self.stop_cleanly(),
            2..20 => {
                // This waits for a monitor that is starting, which would otherwise miss most sessions.
                self.monitor();
            }
            _ => {}
        }
    }

    /// Forks a process of the user that `choice` picks. It has `pid` if that can be had.
    fn fork_for(&mut self, choice: usize, pid: Option<u32>) -> Actor {
        let reused = pid.and_then(|pid| self.parent.fork_as(pid));
        if reused.is_some() {
            self.truth.reused_pids += 1;
        }
        let mut process = reused.unwrap_or_else(|| self.parent.fork());
        process.run(Op::User(self.users[choice % self.users.len()]));
        process
    }

    /// Ends every session, and notes which files the monitor then leaves behind.
    fn finish(&mut self) {
        self.clear_locks();
        let monitor = self.monitor.take().expect("a monitor always runs").ready();
        for session in std::mem::take(&mut self.live) {
            self.check_files(&session);
            self.kill(session);
        }
        self.lingering.clear();
        let left = || ["reg", "locks"].map(|dir| names_in(&self.sandbox.path(dir))).concat();
        eventually(|| left().is_empty() && monitor.sessions().is_empty());
        self.truth.left = left();
        monitor.stop();
    }
}
