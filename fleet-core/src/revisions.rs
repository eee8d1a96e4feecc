//! Checks etcd's revision against two bounds.
//!
//! A claim's fencing token is a revision, so it must be above every revision that this host has seen.
//! That fails after etcd has been wiped or restored from a backup. An event's `seq` is a million times
//! a revision, so the revision must also stay low enough for JSON's numbers.

use crate::{context::Context, messages::Action, problem::Problem, replica::LAST_REVISION};

/// From this revision on there is a warning. A fleet that writes a thousand times a second has over
/// three weeks left by then.
const WARNING_REVISION: i64 = 7_000_000_000;

pub struct Revisions {
    /// The highest revision of the fleet's events that this host has seen, in any run.
    highest: i64,
    /// etcd's revision at the last quorum read.
    current: Option<i64>,
    went_back: Problem,
    near_limit: Problem,
}

impl Revisions {
    pub fn new(highest: i64) -> Self {
        Self {
            highest,
            current: None,
            went_back: Problem::default(),
            near_limit: Problem::default(),
        }
    }

    pub fn highest(&self) -> i64 {
        self.highest
    }

    pub fn current(&self) -> Option<i64> {
        self.current
    }

    /// Notes that the fleet has written events at this revision.
    pub fn note_events(&mut self, revision: i64, cx: &mut Context) {
        if revision > self.highest {
            self.highest = revision;
            cx.actions.push_back(Action::StoreRevision(revision));
        }
    }

    /// Takes the revision that a quorum read has shown. `seen_before` was the highest revision when
    /// that read was sent, so a sound etcd cannot show a lower one.
    pub fn note_current(&mut self, current: i64, seen_before: i64) {
        self.current = Some(current);
        if current < seen_before {
            self.went_back.raise(format!(
                "etcd has gone back to before revision {seen_before}, which this host has seen, so \
                 it grants no claim: fencing tokens would repeat. Raise etcd's revision past that. \
                 If no store relies on the old tokens, stop presenced-fleet and remove the file \
                 `revision` from its state directory instead"
            ));
        } else if self.went_back.clear() {
            log::info!("etcd has passed revision {seen_before}, so claims are granted again");
        }
        if current >= WARNING_REVISION {
            self.near_limit.raise(format!(
                "etcd is past revision {WARNING_REVISION}, and the fleet stops at revision \
                 {LAST_REVISION}: plan a move to a new etcd"
            ));
        } else {
            self.near_limit.clear();
        }
    }

    /// Returns why no claim may be granted, if etcd has gone back.
    pub fn went_back(&self) -> Option<&str> {
        self.went_back.latest()
    }

    pub fn warning(&self) -> Option<&str> {
        self.near_limit.latest()
    }

    /// Returns why the fleet has stopped, if etcd has reached the last revision that can be used.
    pub fn past_limit(&self) -> Option<String> {
        if self.current? < LAST_REVISION {
            return None;
        }
        Some(format!(
            "etcd has reached revision {LAST_REVISION}, past which an event's `seq` would be over \
             2^53, where JavaScript rounds it: move the fleet to a new etcd"
        ))
    }
}
