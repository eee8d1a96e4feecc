//! Reads the monitor's stream of events, and commits the publisher's transactions one at a time.
//!
//! To *absorb* an event is to add its changes to the next transaction. Events that arrive during a
//! commit wait here, and so go into the next one together.

use std::collections::VecDeque;

use anyhow::{Result, anyhow, ensure};
use arcstr::ArcStr;
use presenced_api::{EVENT_TYPES, Event};

use super::host_keys::HostKeys;
use crate::{
    connection::EtcdReply,
    context::Context,
    etcd::Condition,
    guarantee::Guarantee,
    keys::{Key, TXN_BYTES},
    monitor_link::MonitorReply,
};

pub struct Writer {
    pub host_keys: HostKeys,
    /// The revision of this host's lease key, which every write is conditional on.
    join_revision: i64,
    commit: Option<EtcdReply>,
    stream: Stream,
    /// The events that have been read and not absorbed.
    lines: VecDeque<Vec<u8>>,
    line_bytes: usize,
    /// Whether an event could not be used, so that only a listing can show what has changed.
    has_missed_a_change: bool,
}

enum Stream {
    Closed,
    Open,
    Reading(MonitorReply<Vec<u8>>),
    Failed(String),
}

impl Writer {
    pub fn new(host_keys: HostKeys, join_revision: i64) -> Self {
        Self {
            host_keys,
            join_revision,
            commit: None,
            stream: Stream::Closed,
            lines: VecDeque::new(),
            line_bytes: 0,
            has_missed_a_change: false,
        }
    }

    pub fn join_revision(&self) -> i64 {
        self.join_revision
    }

    /// Takes the replies of the monitor and of etcd, and reads ahead by one transaction's worth.
    pub fn step(&mut self, guarantee: &mut Guarantee, cx: &mut Context) -> Result<bool> {
        if let Some(result) = self.commit.as_mut().and_then(EtcdReply::take) {
            self.commit = None;
            ensure!(result?.succeeded, "this host's keys have changed under it, so it joins again");
            guarantee.note_progress(cx.clock.now());
            return Ok(true);
        }
        self.stream = match &mut self.stream {
            Stream::Open if self.line_bytes < TXN_BYTES => {
                Stream::Reading(cx.monitor.next_events())
            }
            Stream::Reading(reply) => match reply.take() {
                None => return Ok(false),
                Some(Ok(text)) => {
                    self.line_bytes += text.len();
                    self.lines.extend(text.split_inclusive(|byte| *byte == b'\n').map(Vec::from));
                    Stream::Open
                }
                Some(Err(cause)) => Stream::Failed(cause),
            },
            _ => return Ok(false),
        };
        Ok(true)
    }

    /// Drops the stream and its unread events, before another is opened from the cursor.
    pub fn close_stream(&mut self) {
        self.stream = Stream::Closed;
        self.lines.clear();
        self.line_bytes = 0;
    }

    pub fn note_stream_opened(&mut self) {
        self.stream = Stream::Open;
    }

    pub fn has_absorbed(&self, seq: u64) -> bool {
        self.host_keys.host.cursor >= Some(seq)
    }

    /// Absorbs the events that have come, up to `seq`, and commits if that fills a transaction.
    /// Returns whether there were any.
    pub fn absorb_until(&mut self, seq: u64, cx: &mut Context) -> Result<bool> {
        if self.lines.is_empty() {
            // The last events of a monitor that has stopped have been published by now.
            return match &self.stream {
                Stream::Failed(cause) => Err(anyhow!("{cause}")),
                _ => Ok(false),
            };
        }
        while !self.has_absorbed(seq)
            && !self.commit_if_full(cx)
            && let Some(line) = self.lines.pop_front()
        {
            self.line_bytes -= line.len();
            match self.host_keys.absorb(&line, cx.clock.wall())? {
                Event::Gap { .. } => self.has_missed_a_change = true,
                // The type is known but the fields could not be read.
                Event::Unknown { r#type, .. } if EVENT_TYPES.contains(&r#type.as_str()) => {
                    self.has_missed_a_change = true;
                }
                _ => {}
            }
        }
        Ok(true)
    }

    pub fn take_missed_change(&mut self) -> bool {
        std::mem::take(&mut self.has_missed_a_change)
    }

    /// Publishes the names of the monitor's registries, if they have changed.
    pub fn set_registries(&mut self, registries: Vec<ArcStr>, cx: &mut Context) {
        if self.host_keys.host.registries != registries {
            self.host_keys.host.registries = registries;
            self.commit(cx);
        }
    }

    /// Returns the condition that this host's lease key is still the one that it joined with.
    pub fn is_still_member(&self, cx: &Context) -> Condition {
        cx.keys.is_at(Key::Lease(&cx.config.host), self.join_revision)
    }

    pub fn is_committing(&self) -> bool {
        self.commit.is_some()
    }

    /// Commits the pending writes if they fill a transaction, and returns whether it did.
    pub fn commit_if_full(&mut self, cx: &mut Context) -> bool {
        let is_full = self.host_keys.fills_a_transaction();
        if is_full {
            self.commit(cx);
        }
        is_full
    }

    pub fn commit_if_any(&mut self, cx: &mut Context) {
        if self.host_keys.has_writes() {
            self.commit(cx);
        }
    }

    /// Commits the host key, together with any pending writes.
    pub fn commit(&mut self, cx: &mut Context) {
        assert!(!self.is_committing(), "two transactions could be carried out in either order");
        let mut txn = self.host_keys.take_transaction();
        txn.when.push(self.is_still_member(cx));
        self.commit = Some(cx.commit(txn));
    }
}
