//! `--summary`: how the sessions of each name have ended.

use std::{
    collections::{BTreeMap, HashMap},
    io::Write,
};

use presenced_api::{Header, Outcome, text::json_line};
use serde_json::{Value, json};
use strum::VariantNames;

use crate::narrate;

const UNKNOWN: &str = "unknown";

type Generation = (Option<String>, Option<u64>);

#[derive(Default)]
pub struct Summary {
    /// By registry and id, the outcome of each session. An `exited` overrides its ending's.
    sessions: BTreeMap<(String, String), HashMap<Generation, Option<String>>>,
}

impl Summary {
    pub fn count(&mut self, header: Header, event: &Value) {
        if let ("dead" | "withdrawn" | "exited", Some(name)) =
            (&*header.r#type, header.registry.zip(header.id))
        {
            self.sessions
                .entry(name)
                .or_default()
                .insert((header.host, event["generation"].as_u64()), header.outcome);
        }
    }

    pub fn print(&self, as_json: bool) -> std::io::Result<()> {
        let columns = || Outcome::VARIANTS.iter().copied().chain([UNKNOWN]);
        let mut rows = self.sessions.iter().map(|((registry, id), outcomes)| {
            let mut row = json!({ "registry": registry, "id": id });
            for column in columns() {
                let fits =
                    |outcome: &&Option<String>| outcome.as_deref().unwrap_or(UNKNOWN) == column;
                row[column] = outcomes.values().filter(fits).count().into();
            }
            row
        });
        if as_json {
            return rows
                .try_for_each(|row| std::io::stdout().write_all(json_line(&row).as_bytes()));
        }
        let header = ["session"].into_iter().chain(columns()).map(str::to_uppercase);
        let cells = |row: Value| {
            let counts = columns().map(|column| row[column].to_string());
            [narrate::name(&row)].into_iter().chain(counts).collect::<Vec<_>>()
        };
        narrate::table(header.collect::<Vec<_>>(), rows.map(cells))
    }
}
