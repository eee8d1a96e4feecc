//! Holds what really happened during `cargo xtask chaos`, and compares the monitor's event log with it.
//!
//! Every session must have exactly one ending in the log, and none before it really ended.

use std::{
    collections::{BTreeMap, HashSet},
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail};
use serde_json::Value;

/// When one session really began and ended.
pub struct Life {
    began: SystemTime,
    /// This is taken just before the owner is told to end the session.
    ended: Option<SystemTime>,
    /// A later session took its files, or it removed them itself, maybe before the monitor looked.
    pub may_be_unseen: bool,
}

impl Life {
    pub fn begin() -> Self {
        Self { began: SystemTime::now(), ended: None, may_be_unseen: false }
    }

    pub fn end(&mut self) {
        self.ended = Some(SystemTime::now());
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_some()
    }

    pub fn length(&self) -> Duration {
        self.began.elapsed().unwrap_or_default()
    }
}

/// What really happened, as the processes themselves saw it.
#[derive(Default)]
pub struct Truth {
    /// Every session so far. A session's id is its index here.
    pub lives: Vec<Life>,
    pub crashes: usize,
    pub stops: usize,
    pub reused_pids: usize,
    pub clean_exits: usize,
    pub locks_taken: usize,
    pub reaps: usize,
    pub reaps_granted: usize,
    /// How often a living session's file was found absent, and came back.
    pub put_back: usize,
    /// This list and those below describe faults. These are living sessions that lost a file.
    pub lost: Vec<String>,
    /// Files that were still there after every session had ended.
    pub left: Vec<String>,
    /// Locks that two processes held at once.
    pub shared_locks: Vec<String>,
    /// Living sessions and held locks that the monitor agreed to reap.
    pub reaped_alive: Vec<String>,
    /// Closed sockets that were gone when their running program came to unlink them.
    pub overtaken: Vec<String>,
}

impl Truth {
    /// Prints a summary, and fails if there was any fault.
    pub fn judge(&self, log: &Path, took: Duration) -> Result<()> {
        let mut endings_by_generation = BTreeMap::<u64, u32>::new();
        let mut endings_by_session = vec![0; self.lives.len()];
        let mut premature = Vec::new();
        let mut disordered = Vec::new();
        let mut last_seq = 0;
        let mut with_outcome = HashSet::new();
        let mut wrong_outcomes = Vec::new();
        for line in BufReader::new(File::open(log)?).lines() {
            let line = line?;
            let event: Value = serde_json::from_str(&line)?;
            let seq = event["seq"].as_u64().context("an event has no seq")?;
            if seq <= last_seq {
                disordered.push(line.clone());
            }
            last_seq = seq;
            let Some(generation) = event["generation"].as_u64() else { continue };
            let endings = endings_by_generation.entry(generation).or_default();
            // A session may have only one outcome, and its `exited` event must come after its
            // ending.
            let is_exit = event["type"] == "exited";
            if (is_exit || event["outcome"].is_string())
                && (!with_outcome.insert(generation) || (is_exit && *endings == 0))
            {
                wrong_outcomes.push(line.clone());
            }
            if event["type"] == "dead" || event["type"] == "withdrawn" {
                *endings += 1;
                // A lock has many sessions under one id.
                if event["registry"] == "locks" {
                    continue;
                }
                let number: usize = event["id"].as_str().context("an ending has no id")?.parse()?;
                let time = event["time"].as_str().context("an event has no time")?;
                let time = std::time::SystemTime::from(time.parse::<jiff::Timestamp>()?);
                endings_by_session[number] += 1;
                if self.lives[number]
                    .ended
                    .is_none_or(|ended| time + Duration::from_micros(1) < ended)
                {
                    premature.push(line);
                }
            }
        }
        let miscounted = |is_wrong: fn(u32) -> bool| {
            let mut cases = Vec::new();
            for (generation, endings) in &endings_by_generation {
                if is_wrong(*endings) {
                    cases.push(format!("generation {generation}"));
                }
            }
            for (number, life) in self.lives.iter().enumerate() {
                if !life.may_be_unseen && is_wrong(endings_by_session[number]) {
                    cases.push(format!("session {number}"));
                }
            }
            cases
        };

        println!(
            "sessions: {} in {} s, of which the monitor saw {}",
            self.lives.len(),
            took.as_secs(),
            endings_by_session.iter().filter(|n| **n > 0).count()
        );
        for (what, count) in [
            ("monitor crashes", self.crashes),
            ("clean stops of the monitor", self.stops),
            ("clean stops of programs", self.clean_exits),
            ("pids reused", self.reused_pids),
            ("locks taken", self.locks_taken),
            ("reaps asked for", self.reaps),
            ("reaps granted", self.reaps_granted),
            ("live files absent for a moment", self.put_back),
        ] {
            println!("{what}: {count}");
        }
        let faults = [
            ("live files lost", &self.lost),
            ("locks with two holders", &self.shared_locks),
            ("live sessions or held locks reaped", &self.reaped_alive),
            ("sockets removed ahead of their owners", &self.overtaken),
            ("dead files left", &self.left),
            ("live sessions ended", &premature),
            ("endings missing", &miscounted(|endings| endings == 0)),
            ("endings repeated", &miscounted(|endings| endings > 1)),
            ("outcomes repeated, or ahead of their endings", &wrong_outcomes),
            ("events out of order", &disordered),
        ];
        report_faults(&faults, log)
    }
}

/// Prints how often each kind of fault was found. If there was any, it fails and keeps the event log.
pub fn report_faults(faults: &[(&str, &Vec<String>)], log: &Path) -> Result<()> {
    for (fault, cases) in faults {
        println!("{fault}: {}", cases.len());
        for case in cases.iter().take(10) {
            println!("  {case}");
        }
    }
    if faults.iter().any(|(_, cases)| !cases.is_empty()) {
        let (_, kept) = tempfile::Builder::new().prefix("presenced-chaos-").tempfile()?.keep()?;
        std::fs::copy(log, &kept)?;
        bail!("the chaos run found faults; its event log is {}", kept.display());
    }
    Ok(())
}
