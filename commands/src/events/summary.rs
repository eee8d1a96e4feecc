//! `presenced events --summary`, which counts how the sessions of each name have ended.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, Write},
};

use arcstr::ArcStr;
use presenced_api::{About, Envelope, Event, Outcome, text::json_line};
use serde_json::json;
use strum::VariantNames;

use crate::narrate;

/// The column for sessions that ended with no outcome.
const UNKNOWN: &str = "unknown";

/// A registry and an id.
type Name = (ArcStr, ArcStr);
/// A host and a generation, which tell apart the sessions of one name.
type Instance = (Option<ArcStr>, Option<u64>);

#[derive(Default)]
pub struct Summary {
    outcomes: BTreeMap<Name, HashMap<Instance, Option<Outcome>>>,
    /// For each name, host and pid, the last session that ended by closing its socket while its
    /// process ran on.
    closed: HashMap<(Name, Option<ArcStr>, u32), Instance>,
}

impl Summary {
    /// An `exited` event follows its session's ending, so its outcome replaces that of the ending.
    pub fn count(&mut self, envelope: Envelope) {
        let Envelope { host, about, event, .. } = envelope;
        if !matches!(event, Event::Dead { .. } | Event::Withdrawn { .. } | Event::Exited { .. }) {
            return;
        }
        let Some(About { registry, id: Some(id), generation, pid, .. }) = about else { return };
        let name = (registry, id);
        let instance = (host.clone(), generation);
        let sessions = self.outcomes.entry(name.clone()).or_default();
        sessions.insert(instance.clone(), event.outcome());

        // A server that restarts in place ends one session and begins another. If that one ends too,
        // the two have a single exit between them, which must count once.
        let Some(pid) = pid else { return };
        let process = (name, host, pid);
        if let Some(earlier) = self.closed.remove(&process)
            && earlier != instance
        {
            sessions.remove(&earlier);
        }
        if matches!(&event, Event::Dead { reason, .. } if *reason == "socket-closed") {
            self.closed.insert(process, instance);
        }
    }

    pub fn print(&self, as_json: bool) -> io::Result<()> {
        if as_json { self.print_json() } else { self.print_table() }
    }

    fn print_json(&self) -> io::Result<()> {
        for ((registry, id), sessions) in &self.outcomes {
            let mut row = json!({ "registry": registry, "id": id });
            for column in columns() {
                row[column] = count_in(column, sessions).into();
            }
            io::stdout().write_all(json_line(&row).as_bytes())?;
        }
        Ok(())
    }

    fn print_table(&self) -> io::Result<()> {
        let mut rows = Vec::new();
        for ((registry, id), sessions) in &self.outcomes {
            let mut row = vec![narrate::name(registry, Some(id))];
            row.extend(columns().map(|column| count_in(column, sessions).to_string()));
            rows.push(row);
        }
        narrate::table(["session"].into_iter().chain(columns()).map(str::to_uppercase), rows)
    }
}

fn columns() -> impl Iterator<Item = &'static str> {
    Outcome::VARIANTS.iter().copied().chain([UNKNOWN])
}

fn count_in(column: &str, sessions: &HashMap<Instance, Option<Outcome>>) -> usize {
    sessions.values().filter(|outcome| outcome.map_or(UNKNOWN, <&str>::from) == column).count()
}
