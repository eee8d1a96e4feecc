//! Real processes bind, fork, close, exit and replace each other at random, while the monitor is
//! killed and restarted. What they did is written down, and judges what the monitor did.

mod judge;

use std::{
    collections::{HashMap, VecDeque},
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;
use fastrand::Rng;
use presenced_testkit::{Actor, Monitor, Op, Publish, Sandbox, sandbox::names_in};
use rustix::{io::Errno, net, process::Signal};
use serde_json::json;
use xshell::Shell;

use self::judge::{Life, Truth};

const CONFIG: &str = "limits = { log_bytes = 8_000_000_000, sessions_per_user = 2000 }
    [[registry]]
    name = 'reg'
    records = ['@/reg/*.json']
    sockets = ['@/reg/*.sock']
    id = '/id'
    start_time = '/start'
    reap_missing = true";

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

struct Session {
    number: usize,
    /// Of its files, which a later session may take over.
    name: String,
    owner: Actor,
    has_pid: bool,
    has_socket: bool,
    record: String,
}

struct Chaos {
    rng: Rng,
    monitor: Option<Monitor>,
    sources: Vec<String>,
    parent: Actor,
    live: Vec<Session>,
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
    let monitor = Monitor::start(&sandbox, &[]);
    let status = monitor.get("/v1/status");
    let active = status["sources"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(_, source)| source["active"] == true);
    let mut sources: Vec<String> = active.map(|(name, _)| name.clone()).collect();
    sources.extend(vec![sources.join(","); 3]);
    let mut chaos = Chaos {
        rng: Rng::with_seed(args.seed),
        monitor: Some(monitor),
        sources: args.sources.map_or(sources, |given| vec![given]),
        parent: sandbox.actor(),
        live: Vec::new(),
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

/// A full backlog counts: the servers never accept.
fn is_listening(path: &Path) -> bool {
    let flags = net::SocketFlags::NONBLOCK | net::SocketFlags::CLOEXEC;
    let client = net::socket_with(net::AddressFamily::UNIX, net::SocketType::STREAM, flags, None);
    matches!(
        client.and_then(|client| net::connect(client, &net::SocketAddrUnix::new(path)?)),
        Ok(()) | Err(Errno::AGAIN)
    )
}

impl Chaos {
    fn step(&mut self) {
        if self.rng.usize(..CROWD) >= self.live.len() {
            self.start();
            match self.rng.u32(..SESSIONS_PER_CRASH) {
                0 => self.crash(),
                // Otherwise a monitor that is starting would miss most sessions altogether.
                1..20 => self.monitor = self.monitor.take().map(Monitor::ready),
                _ => {}
            }
            return;
        }
        let mut session = self.live.swap_remove(self.rng.usize(..self.live.len()));
        self.inspect(&session);
        match self.rng.u32(..10) {
            0 => _ = session.owner.fork().run(Op::Close),
            1 if !session.has_pid => {
                let child = session.owner.fork();
                std::mem::replace(&mut session.owner, child).tell(&Op::Exit(0));
            }
            2 => self.publish(&mut session),
            3 => _ = session.owner.run(Op::Churn(3)),
            choice => return self.end(session, choice),
        }
        self.live.push(session);
    }

    fn start(&mut self) {
        let number = self.truth.lives.len();
        let name = match self.rng.u32(..10) {
            0 if !self.live.is_empty() => {
                let displaced = self.live.swap_remove(self.rng.usize(..self.live.len()));
                self.inspect(&displaced);
                self.truth.lives[displaced.number].end();
                self.linger(displaced.owner);
                displaced.name
            }
            1..4 => self.just_ended.pop_back().unwrap_or_else(|| number.to_string()),
            _ => number.to_string(),
        };
        if let Some(earlier) = self.names.insert(name.clone(), number) {
            self.truth.lives[earlier].succeeded = true;
        }
        let reused = self.free_pids.pop_front().and_then(|pid| self.parent.fork_as(pid));
        self.truth.reused_pids += usize::from(reused.is_some());
        let mut owner = reused.unwrap_or_else(|| self.parent.fork());
        let (has_pid, has_socket) =
            [(true, true), (true, false), (false, true), (false, true)][self.rng.usize(..4)];
        let record = json!({
            "id": number.to_string(),
            "pid": has_pid.then_some(owner.pid),
            "start": has_pid.then(|| owner.run(Op::StartTime)),
            "endpoint": has_socket.then(|| self.sandbox.socket(&name)),
        });
        let mut session =
            Session { number, name, owner, has_pid, has_socket, record: record.to_string() };
        let record_first = has_pid && self.rng.bool();
        self.truth.lives.push(Life::begin());
        if record_first {
            self.publish(&mut session);
        }
        if has_socket {
            session.owner.listen(&self.sandbox.socket(&session.name));
        }
        if !record_first {
            self.publish(&mut session);
        }
        self.live.push(session);
    }

    fn publish(&mut self, session: &mut Session) {
        let how = if self.rng.bool() { Publish::Rename } else { Publish::InPlace };
        session.owner.run(Op::Write(
            self.sandbox.record(&session.name),
            session.record.clone(),
            how,
        ));
    }

    fn end(&mut self, mut session: Session, choice: u32) {
        let life = &mut self.truth.lives[session.number];
        life.end();
        match choice {
            4 if session.has_socket => {
                session.owner.run(Op::Close);
                self.linger(session.owner);
            }
            5 => session.owner.tell(&Op::Exit(1)),
            // A pid that is reused within one tick of the start-time clock is beyond anyone's telling.
            6 if life.length() > Duration::from_millis(20) => {
                session.owner.kill();
                self.free_pids.push_back(session.owner.pid);
            }
            _ => session.owner.signal(Signal::KILL),
        }
        self.just_ended.push_back(session.name);
        self.just_ended.drain(..self.just_ended.len().saturating_sub(CROWD));
    }

    fn linger(&mut self, process: Actor) {
        self.lingering.push_back(process);
        self.lingering.drain(..self.lingering.len().saturating_sub(CROWD));
    }

    fn inspect(&mut self, session: &Session) {
        let is_intact = || {
            let is_served = || is_listening(&self.sandbox.socket(&session.name));
            fs::read_to_string(self.sandbox.record(&session.name))
                .is_ok_and(|text| text == session.record)
                && (!session.has_socket || is_served())
        };
        if !is_intact() {
            match within_patience(is_intact) {
                true => self.truth.put_back += 1,
                false => self.truth.lost.push(format!("{}: {}", session.name, session.record)),
            }
        }
    }

    fn crash(&mut self) {
        drop(self.monitor.take());
        self.truth.crashes += 1;
        let sources = &self.sources[self.rng.usize(..self.sources.len())];
        self.monitor =
            Some(Monitor::launch(&self.sandbox, self.sandbox.presenced(), &["--sources", sources]));
    }

    fn finish(&mut self) {
        let monitor = self.monitor.take().expect("a monitor always runs").ready();
        for session in std::mem::take(&mut self.live) {
            self.inspect(&session);
            self.end(session, u32::MAX);
        }
        self.lingering.clear();
        let left = || names_in(&self.sandbox.path("reg"));
        within_patience(|| left().is_empty() && monitor.sessions().is_empty());
        self.truth.left = left();
        monitor.stop();
    }
}
