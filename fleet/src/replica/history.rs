//! The fleet's recent events, numbered alike on every host.

use std::collections::VecDeque;

use presenced_api::{
    Header,
    text::{json_line, parse_own_json},
};

/// A revision's last event has the revision times this as its `seq`, and its others count back from
/// there. The numbers just above it are for the events that only this host has.
const STRIDE: u64 = 1_000_000;
const BYTE_LIMIT: usize = 32 << 20;

#[derive(Default)]
pub struct History {
    /// Of the last event, or of the last revision if that had none.
    pub seq: u64,
    /// All the events after this are here.
    kept_after: u64,
    events: VecDeque<(Header, String)>,
    bytes: usize,
}

impl History {
    pub fn beginning_after(revision: i64) -> Self {
        let seq = revision as u64 * STRIDE;
        Self { seq, kept_after: seq, ..Self::default() }
    }

    /// An empty line takes a number and no more.
    pub fn add_revision(&mut self, revision: i64, lines: &[String]) {
        self.seq = self.seq.max((revision as u64 * STRIDE).saturating_sub(lines.len() as u64));
        lines.iter().for_each(|line| self.add(line));
    }

    pub fn add(&mut self, line: &str) {
        self.seq += 1;
        let Some(mut event) = parse_own_json(line.as_bytes()).ok().filter(|e| e.is_object()) else {
            return;
        };
        event["seq"] = self.seq.into();
        let line = json_line(&event);
        let Some(header) = Header::parse(line.as_bytes()) else { return };
        self.bytes += line.len();
        self.events.push_back((header, line));
        while let Some((oldest, line)) = self.events.pop_front_if(|_| self.bytes > BYTE_LIMIT) {
            (self.kept_after, self.bytes) = (oldest.seq, self.bytes - line.len());
        }
    }

    /// Whether all the events after `since` are here. 0 asks for whatever is.
    pub fn resumes(&self, since: u64) -> bool {
        since == 0 || (self.kept_after..self.seq / STRIDE * STRIDE + STRIDE / 2).contains(&since)
    }

    pub fn after(&self, since: u64) -> impl Iterator<Item = &(Header, String)> {
        self.events.range(self.events.partition_point(|(header, _)| header.seq <= since)..)
    }
}
