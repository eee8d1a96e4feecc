//! The third part of `cargo xtask chaos`: 50 processes compete for names, slots and paths, while holders,
//! waiters and the monitor are killed. The contenders write a ledger, which must show no overlap.

pub mod contender;
mod judge;

use std::{
    fs::File,
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use fastrand::Rng;
use presenced_testkit::{Monitor, Sandbox, actor::Process};
use rustix::process::Signal;

use self::judge::Judge;
use super::{Args, TIMEOUT, eventually};

const CONTENDERS: usize = 50;
/// On average, a contender is killed after the first number of grants, and the monitor is restarted after
/// the second.
const GRANTS_PER_KILL: usize = 50;
const GRANTS_PER_RESTART: usize = 2000;

struct Chaos {
    rng: Rng,
    contenders: Vec<Process>,
    monitor: Monitor,
    sources: Vec<String>,
    restarts: usize,
    judge: Judge,
    ledger: File,
    unread: BufReader<File>,
    /// The last line of the ledger, if it is not whole yet.
    line: String,
    binary: PathBuf,
    sandbox: Sandbox,
}

pub fn run(binary: &Path, args: &Args, mut sources: Vec<String>) -> Result<()> {
    if args.grants == 0 {
        return Ok(());
    }
    // With no source that reports exits, each dead holder would wait for the periodic check.
    if args.sources.is_none() {
        sources.retain(|names| names.contains("pidfd") || names.contains("ebpf-exit"));
    }
    let sandbox = Sandbox::new(binary);
    sandbox.configure("");
    let path = sandbox.shared_dir("claims").join("ledger");
    let mut chaos = Chaos {
        rng: Rng::with_seed(args.seed),
        contenders: Vec::new(),
        monitor: Monitor::start(&sandbox, &["--sources", &sources[0]]),
        sources,
        restarts: 0,
        judge: Judge::default(),
        ledger: File::options().append(true).create(true).open(&path)?,
        unread: BufReader::new(File::open(&path)?),
        line: String::new(),
        binary: binary.to_owned(),
        sandbox,
    };
    let started = Instant::now();
    let mut last_grant = started;
    while chaos.judge.grants < args.grants {
        chaos.replace_contenders()?;
        std::thread::sleep(Duration::from_millis(2));
        let grants = chaos.read_ledger()?;
        if grants > 0 {
            last_grant = Instant::now();
        }
        ensure!(last_grant.elapsed() < TIMEOUT, "nothing is granted: {}", chaos.claims());
        if chaos.rng.usize(..GRANTS_PER_KILL) < grants {
            chaos.kill_a_contender()?;
        }
        if chaos.rng.usize(..GRANTS_PER_RESTART) < grants {
            chaos.restart_monitor();
        }
    }
    chaos.finish(started)
}

impl Chaos {
    /// Starts a new contender for each one that has exited or been killed.
    fn replace_contenders(&mut self) -> Result<()> {
        let ended: Vec<_> = self.contenders.extract_if(.., |it| it.has_ended()).collect();
        for mut contender in ended {
            self.ledger.write_all(format!("{} gone\n", contender.pid).as_bytes())?;
            ensure!(contender.exit_code().is_none_or(|code| code == 0), "a contender has failed");
        }
        while self.contenders.len() < CONTENDERS {
            let mut command = self.sandbox.program(std::env::current_exe()?);
            command.arg("contend").arg(self.sandbox.api()).arg(self.sandbox.path("claims"));
            command.arg(&self.binary).arg(self.rng.u64(..).to_string());
            self.contenders.push(Process::spawn(&mut command));
        }
        Ok(())
    }

    /// Judges the new lines, and returns how many grants they show.
    fn read_ledger(&mut self) -> Result<usize> {
        let before = self.judge.grants;
        while self.unread.read_line(&mut self.line)? > 0 && self.line.ends_with('\n') {
            self.judge.read(&std::mem::take(&mut self.line))?;
        }
        Ok(self.judge.grants - before)
    }

    /// Most contenders are waiting at any moment, so holders are picked more often than their share.
    fn kill_a_contender(&mut self) -> Result<()> {
        let holder = if self.rng.bool() { self.rng.choice(self.judge.holders()) } else { None };
        let any = &self.contenders[self.rng.usize(..self.contenders.len())];
        let victim = self.contenders.iter().find(|it| Some(it.pid) == holder).unwrap_or(any);
        self.ledger.write_all(format!("{} kill\n", victim.pid).as_bytes())?;
        victim.signal(Signal::KILL);
        Ok(())
    }

    fn restart_monitor(&mut self) {
        // A monitor that has only just been started has no handler for SIGTERM yet, which does no harm.
        self.monitor.process.signal(if self.rng.u32(..4) == 0 {
            Signal::TERM
        } else {
            Signal::KILL
        });
        self.monitor.process.await_end();
        self.restarts += 1;
        let sources = &self.sources[self.rng.usize(..self.sources.len())];
        self.monitor =
            Monitor::launch(&self.sandbox, self.sandbox.presenced(), &["--sources", sources]);
    }

    fn claims(&self) -> serde_json::Value {
        self.monitor.get("/v1/claims")["claims"].take()
    }

    fn finish(mut self, started: Instant) -> Result<()> {
        self.read_ledger()?;
        let Judge { grants, holders_killed, others_killed, .. } = self.judge;
        println!("grants: {grants} in {} s, with no overlap", started.elapsed().as_secs());
        println!("holders killed: {holders_killed}, others killed: {others_killed}");
        println!("restarts of the monitor: {}", self.restarts);
        self.contenders.clear();
        self.monitor = self.monitor.ready();
        let is_empty = eventually(|| self.claims() == serde_json::json!([]));
        ensure!(is_empty, "the dead still hold or wait: {}", self.claims());
        self.monitor.stop();
        Ok(())
    }
}
