//! The fleet's recent events, which `GET /v1/events` serves. An event's number, `seq`, comes from
//! the etcd revision (transaction) that wrote it. So it is the same on every host, and a reader can
//! resume on any host from its *cursor*, the `seq` of the last event that it read.
//!
//! The exception is an *early loss*. A host that is cut off from etcd tells its own readers at once
//! that its claims are lost. Other hosts get that event later, under another number, and this host
//! then leaves that later copy out. A reader that moved here in between would never see the loss,
//! so its cursor is refused.
//!
//! With `N` for a revision times `STRIDE`, the numbers are used like this:
//!
//! - Up to and including `N` are the events of that revision.
//! - Above `N`, and below `N + STRIDE / 2`, are the early losses that this host added after it.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
};

use presenced_api::{
    Header,
    text::{json_line, parse_own_json},
};

/// The `seq` of a revision's last event is the revision times this, and its other events count back
/// from there. The numbers just above it are for early losses.
const STRIDE: u64 = 1_000_000;
/// The last revision whose numbers are all below 2^53, so that JavaScript reads them exactly.
pub const LAST_REVISION: i64 = (((1 << 53) - STRIDE / 2) / STRIDE) as i64;
/// The oldest events are dropped once all the lines together are longer than this.
const BYTE_LIMIT: usize = 32 << 20;

/// Returns the highest multiple of `STRIDE` that is not above `seq`.
fn round_down(seq: u64) -> u64 {
    seq / STRIDE * STRIDE
}

#[derive(Default)]
pub struct History {
    /// The `seq` of the last event, or of the last revision if that had no events.
    pub seq: u64,
    /// Every event after this `seq` is still kept.
    kept_after: u64,
    events: VecDeque<(Header, String)>,
    bytes: usize,
    /// The early losses, by the claim's generation. Each has the range of cursors from other hosts
    /// whose readers would miss it here, because this host leaves out the later copy.
    early_losses: HashMap<u64, Range<u64>>,
}

impl History {
    pub fn beginning_after(revision: i64) -> Self {
        let seq = revision.min(LAST_REVISION) as u64 * STRIDE;
        Self { seq, kept_after: seq, ..Self::default() }
    }

    /// Adds a revision's events. An empty line stands for an event that is left out, and only uses
    /// up a number.
    pub fn add_revision(&mut self, revision: i64, lines: &[String]) {
        if revision > LAST_REVISION {
            return;
        }
        self.seq = self.seq.max((revision as u64 * STRIDE).saturating_sub(lines.len() as u64));
        for line in lines {
            self.add(line);
        }
    }

    /// Adds an early loss. Its number is drawn at random, so that a cursor shows which host it came
    /// from.
    pub fn add_early_loss(&mut self, generation: u64, line: &str, rng: &mut fastrand::Rng) {
        self.note_unpublished_loss(generation, round_down(self.seq) + 1);
        if self.seq.is_multiple_of(STRIDE) {
            self.seq += rng.u64(..STRIDE / 4);
        }
        self.add(line);
    }

    /// Notes that a reader from another host, with a cursor of `start` or later, may not have seen
    /// this loss.
    pub fn note_unpublished_loss(&mut self, generation: u64, start: u64) {
        self.early_losses.retain(|_, cursors| cursors.end > self.kept_after);
        self.early_losses.insert(generation, start..u64::MAX);
    }

    /// Notes that the other hosts got this loss at this revision.
    pub fn note_loss_published(&mut self, generation: u64, revision: i64) {
        self.early_losses
            .entry(generation)
            .and_modify(|cursors| cursors.end = revision.min(LAST_REVISION) as u64 * STRIDE);
    }

    /// Numbers a line and keeps it. It is edited as plain JSON, so that it keeps unknown fields.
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
            self.kept_after = oldest.seq;
            self.bytes -= line.len();
        }
    }

    /// Returns whether a reader that has read up to `since`, on any host, would miss nothing by
    /// resuming here.
    pub fn can_resume_after(&self, since: u64) -> bool {
        // A reader whose cursor is one of our early losses has been reading from this host.
        let is_our_early_loss = (1..STRIDE / 2).contains(&(since % STRIDE))
            && self.events.binary_search_by_key(&since, |(header, _)| header.seq).is_ok();
        let may_miss_a_loss = self.early_losses.values().any(|cursors| cursors.contains(&since));
        self.has_all_after(since) && (is_our_early_loss || !may_miss_a_loss)
    }

    /// Returns whether all the events after `since` are kept. A `since` of 0 asks for whatever is
    /// kept.
    pub fn has_all_after(&self, since: u64) -> bool {
        since == 0 || (self.kept_after..round_down(self.seq) + STRIDE / 2).contains(&since)
    }

    pub fn after(&self, since: u64) -> impl Iterator<Item = &(Header, String)> {
        self.events.range(self.events.partition_point(|(header, _)| header.seq <= since)..)
    }
}

#[test]
fn a_cursor_from_another_host_cannot_pass_over_an_early_loss() {
    let mut history = History::beginning_after(5);
    let line = r#"{"type":"withdrawn"}"#;
    history.add_early_loss(3, line, &mut fastrand::Rng::with_seed(1));
    let own = history.seq;
    history.add_revision(6, &[line.to_owned()]);
    history.note_loss_published(3, 7);
    history.add_revision(7, &[String::new()]);
    let cursors = [0, 5 * STRIDE, own, own + 1, 6 * STRIDE, 7 * STRIDE];
    assert_eq!(
        cursors.map(|since| history.can_resume_after(since)),
        [true, true, true, false, false, true]
    );
}

#[test]
fn no_seq_is_too_high_for_javascript() {
    assert_eq!(LAST_REVISION, 9_007_199_254);
    let mut history = History::beginning_after(LAST_REVISION - 1);
    let lines = [r#"{"type":"alive"}"#.to_owned()];
    history.add_revision(LAST_REVISION, &lines);
    history.add_revision(LAST_REVISION + 1, &lines);
    history.add_early_loss(3, &lines[0], &mut fastrand::Rng::with_seed(1));
    assert_eq!(history.after(0).count(), 2);
    assert!(history.seq < 1 << 53);
}
