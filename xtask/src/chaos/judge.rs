//! The record of what really happened, and the verdict on the monitor's log.

use std::{
    collections::{BTreeMap, HashSet},
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail};
use serde_json::Value;

pub struct Life {
    began: SystemTime,
    /// Taken just before it is told to go.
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

#[derive(Default)]
pub struct Truth {
    /// A session's id is its index.
    pub lives: Vec<Life>,
    pub crashes: usize,
    pub stops: usize,
    pub reused_pids: usize,
    pub clean_exits: usize,
    pub locks_taken: usize,
    pub reaps: usize,
    pub reaps_granted: usize,
    /// A live file was found absent, and came back.
    pub put_back: usize,
    pub lost: Vec<String>,
    pub left: Vec<String>,
    pub shared_locks: Vec<String>,
    pub reaped_alive: Vec<String>,
    /// A running program found its closed socket gone when it came to unlink it.
    pub overtaken: Vec<String>,
}

impl Truth {
    pub fn judge(&self, log: &Path, took: Duration) -> Result<()> {
        let mut by_generation = BTreeMap::<u64, u32>::new();
        let mut by_session = vec![0; self.lives.len()];
        let (mut premature, mut disordered, mut last_seq) = (Vec::new(), Vec::new(), 0);
        let (mut with_outcome, mut stray_outcomes) = (HashSet::new(), Vec::new());
        for line in BufReader::new(File::open(log)?).lines() {
            let line = line?;
            let event: Value = serde_json::from_str(&line)?;
            let seq = event["seq"].as_u64().context("an event has no seq")?;
            if std::mem::replace(&mut last_seq, seq) >= seq {
                disordered.push(line.clone());
            }
            let Some(generation) = event["generation"].as_u64() else { continue };
            let endings = by_generation.entry(generation).or_default();
            let is_exit = event["type"] == "exited";
            if (is_exit || event["outcome"].is_string())
                && (!with_outcome.insert(generation) || (is_exit && *endings == 0))
            {
                stray_outcomes.push(line.clone());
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
                by_session[number] += 1;
                if self.lives[number]
                    .ended
                    .is_none_or(|ended| time + Duration::from_micros(1) < ended)
                {
                    premature.push(line);
                }
            }
        }
        let miscounted = |is_wrong: fn(u32) -> bool| {
            let generations = by_generation
                .iter()
                .filter(|(_, n)| is_wrong(**n))
                .map(|(g, _)| format!("generation {g}"));
            let sessions = by_session
                .iter()
                .zip(&self.lives)
                .enumerate()
                .filter(|(_, (n, life))| !life.may_be_unseen && is_wrong(**n));
            generations
                .chain(sessions.map(|(number, _)| format!("session {number}")))
                .collect::<Vec<_>>()
        };

        println!(
            "sessions: {} in {} s, of which the monitor saw {}",
            self.lives.len(),
            took.as_secs(),
            by_session.iter().filter(|n| **n > 0).count()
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
            ("outcomes repeated, or ahead of their endings", &stray_outcomes),
            ("events out of order", &disordered),
        ];
        for (fault, cases) in faults {
            println!("{fault}: {}", cases.len());
            cases.iter().take(10).for_each(|case| println!("  {case}"));
        }
        if faults.iter().any(|(_, cases)| !cases.is_empty()) {
            let (_, kept) =
                tempfile::Builder::new().prefix("presenced-chaos-").tempfile()?.keep()?;
            std::fs::copy(log, &kept)?;
            bail!("the chaos run found faults; its event log is {}", kept.display());
        }
        Ok(())
    }
}
