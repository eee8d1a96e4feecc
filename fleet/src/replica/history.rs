//! The fleet's recent events, numbered alike on every host.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
};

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
    /// By token, the claims whose loss this host told early, and so leaves out where others have it.
    early: HashMap<u64, Range<u64>>,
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

    /// Its number is drawn at random, so that a cursor shows which host it came from.
    pub fn add_early_loss(&mut self, token: u64, line: &str) {
        self.expect_loss(token, self.seq / STRIDE * STRIDE + 1);
        if self.seq.is_multiple_of(STRIDE) {
            self.seq += fastrand::u64(..STRIDE / 4);
        }
        self.add(line);
    }

    /// A reader who comes from another host, with a cursor from `start` on, may not have had it.
    pub fn expect_loss(&mut self, token: u64, start: u64) {
        self.early.retain(|_, cursors| cursors.end > self.kept_after);
        self.early.insert(token, start..u64::MAX);
    }

    /// The other hosts have it at this revision.
    pub fn settle_loss(&mut self, token: u64, revision: i64) {
        self.early.entry(token).and_modify(|cursors| cursors.end = revision as u64 * STRIDE);
    }

    fn add(&mut self, line: &str) {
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

    /// Whether a reader who has had all up to `since`, from any host, would miss nothing here.
    pub fn resumes(&self, since: u64) -> bool {
        let is_ours = (1..STRIDE / 2).contains(&(since % STRIDE))
            && self.events.binary_search_by_key(&since, |(header, _)| header.seq).is_ok();
        self.keeps(since)
            && (is_ours || !self.early.values().any(|cursors| cursors.contains(&since)))
    }

    /// Whether all the events after `since` are here. 0 asks for whatever is.
    pub fn keeps(&self, since: u64) -> bool {
        since == 0 || (self.kept_after..self.seq / STRIDE * STRIDE + STRIDE / 2).contains(&since)
    }

    pub fn after(&self, since: u64) -> impl Iterator<Item = &(Header, String)> {
        self.events.range(self.events.partition_point(|(header, _)| header.seq <= since)..)
    }
}

#[test]
fn a_cursor_from_another_host_cannot_pass_over_an_early_loss() {
    let (mut history, line) = (History::beginning_after(5), r#"{"type":"withdrawn"}"#);
    history.add_early_loss(3, line);
    let own = history.seq;
    history.add_revision(6, &[line.to_owned()]);
    history.settle_loss(3, 7);
    history.add_revision(7, &[String::new()]);
    let cursors = [0, 5 * STRIDE, own, own + 1, 6 * STRIDE, 7 * STRIDE];
    assert_eq!(cursors.map(|since| history.resumes(since)), [true, true, true, false, false, true]);
}
