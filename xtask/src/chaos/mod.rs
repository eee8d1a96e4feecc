//! Real processes of several users bind, lock, fork, close, exit and replace each other at random,
//! while an operator reaps, and the monitor is killed or stopped and restarted. What they did is
//! written down, and judges what the monitor did.

mod judge;
mod locks;
mod operator;
mod sessions;

use std::{
    collections::{HashMap, VecDeque},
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

/// For root to act as. They need no account.
const OTHER_USERS: [u32; 2] = [61_001, 61_002];
const CROWD: usize = 32;
const SESSIONS_PER_CRASH: u32 = 200;
/// For a displaced file to be put back, or the last dead one to go.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 3000)]
    sessions: usize,
    /// Fixes the choices, though not the timing
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// For every start of the monitor [default: a new choice each time]
    #[arg(long, value_name = "A,B")]
    sources: Option<String>,
}

struct Chaos {
    rng: Rng,
    monitor: Option<Monitor>,
    sources: Vec<String>,
    parent: Actor,
    users: Vec<u32>,
    live: Vec<Session>,
    locks: [Lock; locks::COUNT],
    /// Processes that have closed their socket or been displaced, and still run.
    lingering: VecDeque<Actor>,
    /// The last session to have each name.
    names: HashMap<String, usize>,
    just_ended: VecDeque<String>,
    free_pids: VecDeque<u32>,
    truth: Truth,
    sandbox: Sandbox,
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    let sandbox = Sandbox::new(crate::product::binary(sh)?);
    sandbox.configure(CONFIG);
    sandbox.shared_dir("locks");
    let monitor = Monitor::start(&sandbox, &[]);
    let status = monitor.get("/v1/status");
    let active = status["sources"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, source)| source["active"] == true);
    let mut sources: Vec<String> = active.map(|(name, _)| name.clone()).collect();
    sources.extend(vec![sources.join(","); 3]);
    let own = rustix::process::geteuid();
    let others = OTHER_USERS.into_iter().filter(|_| own.is_root());
    let mut chaos = Chaos {
        rng: Rng::with_seed(args.seed),
        monitor: Some(monitor),
        sources: args.sources.map_or(sources, |given| vec![given]),
        parent: sandbox.actor(),
        users: others.chain([own.as_raw()]).collect(),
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
    println!("users: {}", chaos.users.len());
    chaos.crash();
    while chaos.truth.lives.len() < args.sessions {
        chaos.step();
    }
    chaos.finish();
    chaos.truth.judge(&chaos.sandbox.state().join("events.jsonl"), started.elapsed())
}

fn within_patience(mut condition: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}

impl Chaos {
    fn step(&mut self) {
        match self.rng.u32(..40) {
            0..4 => return self.step_a_lock(),
            4 => return self.reap_the_ended(),
            _ if self.rng.usize(..CROWD) < self.live.len() => return self.step_a_session(),
            _ => self.start(),
        }
        match self.rng.u32(..SESSIONS_PER_CRASH) {
            0 => self.crash(),
            1 if self.rng.bool() => self.stop_cleanly(),
            // Otherwise a monitor that is starting would miss most sessions altogether.
            2..20 => _ = self.monitor(),
            _ => {}
        }
    }

    /// A process of the user that `choice` picks, with `pid` if that can be had.
    fn fork_for(&mut self, choice: usize, pid: Option<u32>) -> Actor {
        let reused = pid.and_then(|pid| self.parent.fork_as(pid));
        self.truth.reused_pids += usize::from(reused.is_some());
        let mut process = reused.unwrap_or_else(|| self.parent.fork());
        process.run(Op::User(self.users[choice % self.users.len()]));
        process
    }

    fn finish(&mut self) {
        self.clear_locks();
        let monitor = self.monitor.take().expect("a monitor always runs").ready();
        for session in std::mem::take(&mut self.live) {
            self.inspect(&session);
            self.kill(session);
        }
        self.lingering.clear();
        let left = || ["reg", "locks"].map(|dir| names_in(&self.sandbox.path(dir))).concat();
        within_patience(|| left().is_empty() && monitor.sessions().is_empty());
        self.truth.left = left();
        monitor.stop();
    }
}
