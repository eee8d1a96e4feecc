//! Compares the monitor's listings and events, and what `kill-orphans` did, with who really forked whom.

use std::{
    collections::{BTreeSet, HashMap},
    path::Path,
};

use anyhow::Result;
use serde_json::Value;

use super::{Run, processes::Id};

#[derive(Default)]
pub struct Findings {
    pub crashes: usize,
    pub nested: usize,
    complete_listings: usize,
    other_listings: usize,
    killed: usize,
    events: usize,
    /// This list and those below describe faults.
    misplaced: Vec<String>,
    missed: Vec<String>,
    false_orphans: Vec<String>,
    wrongly_signalled: Vec<String>,
    survived: Vec<String>,
    reported_twice: Vec<String>,
}

impl Findings {
    /// Prints a summary, and fails if there was any fault.
    pub fn report(&self, log: &Path) -> Result<()> {
        for (what, count) in [
            ("nested sessions", self.nested),
            ("monitor crashes", self.crashes),
            ("listings that said complete", self.complete_listings),
            ("other listings", self.other_listings),
            ("orphans events", self.events),
            ("orphans killed", self.killed),
        ] {
            println!("{what}: {count}");
        }
        let faults = [
            ("processes under the wrong session", &self.misplaced),
            ("processes missed in a complete tree", &self.missed),
            ("orphans of a running owner", &self.false_orphans),
            ("processes signalled outside an ended tree", &self.wrongly_signalled),
            ("orphans that kill-orphans left", &self.survived),
            ("orphans reported twice", &self.reported_twice),
        ];
        crate::chaos::judge::report_faults(&faults, log)
    }
}

impl Run {
    fn owner_runs(&self, session: usize) -> bool {
        self.processes.running.contains_key(&self.owners[session])
    }

    /// Returns the running processes whose innermost session is this one.
    fn true_members(&self, session: usize) -> Vec<Id> {
        let is_member = |id: &Id| self.processes.sessions_around(*id).first() == Some(&session);
        self.processes.running.keys().copied().filter(is_member).collect()
    }

    fn describe(&self, id: Id) -> String {
        let pids: Vec<u32> =
            self.processes.line_of(id).map(|id| self.processes.all[id].pid).collect();
        format!("{pids:?} in sessions {:?}", self.processes.sessions_around(id))
    }

    /// Lists a session's tree, and returns whether the answer said that it is complete.
    pub(super) fn judge_listing(&mut self, session: usize) -> bool {
        let listing = self.monitor().get(&format!("/v1/processes?registry=reg&id={session}"));
        let is_complete = listing["complete"] == true;
        let mut listed = BTreeSet::new();
        for process in listing["processes"].as_array().into_iter().flatten() {
            let is_it = |id: &Id| {
                let born = &self.processes.all[*id];
                process["pid"] == born.pid && process["start_ticks"] == born.start
            };
            let Some(id) = self.processes.running.keys().copied().find(is_it) else {
                self.findings.misplaced.push(format!("no such process runs: {process}"));
                continue;
            };
            listed.insert(id);
            // Where forks were missed, a process may be listed under a session around its own.
            let around = self.processes.sessions_around(id);
            if !around.contains(&session) || (is_complete && around[0] != session) {
                self.findings.misplaced.push(format!("{} under {session}", self.describe(id)));
            }
            if process["orphan"] == true && self.owner_runs(session) {
                self.findings.false_orphans.push(process.to_string());
            }
        }
        if !is_complete {
            self.findings.other_listings += 1;
            return false;
        }
        self.findings.complete_listings += 1;
        for id in self.true_members(session) {
            if !listed.contains(&id) {
                self.findings.missed.push(self.describe(id));
            }
        }
        true
    }

    /// Checks each process that `kill-orphans` has ended, or says that it has signalled. `asked` is the
    /// session that it was given, if it was given one.
    pub(super) fn judge_signals(&mut self, asked: Option<usize>, output: &str) {
        let was_signalled = |id: &Id| {
            let pid = format!("[{}] of ", self.processes.all[*id].pid);
            output.lines().any(|line| line.starts_with("sent") && line.contains(&pid))
        };
        let running = self.processes.running.keys().copied();
        let mut victims: BTreeSet<Id> = running.filter(was_signalled).collect();
        let living: BTreeSet<usize> = self
            .processes
            .running
            .keys()
            .filter_map(|id| self.processes.all[*id].session)
            .collect();
        victims.extend(self.processes.take_ended());
        for id in victims {
            self.findings.killed += 1;
            let around = self.processes.sessions_around(id);
            let is_asked_for = asked.is_none_or(|asked| around.contains(&asked));
            let has_ended = around.first().is_some_and(|innermost| !living.contains(innermost));
            if !is_asked_for || !has_ended {
                self.findings.wrongly_signalled.push(format!("{}: {output}", self.describe(id)));
            }
        }
    }

    /// After `kill-orphans`, nothing may be left of a complete tree in which no owner runs.
    pub(super) fn judge_survivors(&mut self, session: usize) {
        // That includes nested sessions' owners, who can make the tree's orphans unverifiable.
        let is_nested_owner = |id: &Id| {
            self.processes.all[*id].session.is_some()
                && self.processes.sessions_around(*id).contains(&session)
        };
        if !self.processes.running.keys().any(is_nested_owner) {
            for id in self.true_members(session) {
                self.findings.survived.push(self.describe(id));
            }
        }
    }

    /// Checks that each process in an `orphans` event has descended from that session's owner.
    pub(super) fn judge_events(&mut self) {
        let all = self.processes.all.iter().enumerate();
        let ids: HashMap<_, _> =
            all.map(|(id, born)| ((born.pid.into(), born.start), id)).collect();
        let id_of = |process: &Value| {
            ids.get(&(process["pid"].as_u64()?, process["start_ticks"].as_u64()?)).copied()
        };
        let mut reported = BTreeSet::new();
        for event in self.sandbox.log().iter().filter(|event| event["type"] == "orphans") {
            self.findings.events += 1;
            let session = event["id"].as_str().and_then(|id| id.parse::<usize>().ok());
            let session = session.expect("a session's id is a number");
            if !reported.insert(session) {
                self.findings.reported_twice.push(event.to_string());
            }
            for process in event["processes"].as_array().into_iter().flatten() {
                let around = id_of(process).map(|id| self.processes.sessions_around(id));
                if !around.is_some_and(|around| around.contains(&session)) {
                    self.findings.misplaced.push(format!("{process} in an event"));
                }
            }
        }
    }
}
