//! The fleet's keys as of one revision, and what follows from them. It does no I/O.

mod history;
mod table;

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use anyhow::{Context, Result};
use presenced_api::{
    State, Time, View,
    text::{json_line, parse_own_json},
};
use serde_json::json;

pub use self::table::{Row, RowKey};
use self::{history::History, table::Table};
use crate::{
    event::{self, Event, HOST_UNREACHABLE},
    keys::{Claim, Host, Key},
};

#[derive(Default)]
pub struct Replica {
    /// 0 until it has been loaded.
    pub revision: i64,
    pub hosts: BTreeMap<Arc<str>, Versioned<Host>>,
    /// The seat of each host that has a lease.
    pub leases: BTreeMap<Arc<str>, Versioned<String>>,
    /// By uid and id.
    pub claims: HashMap<(u32, Arc<str>), Claim>,
    /// The tokens of the claims that this host has ended ahead of etcd.
    pub told: HashSet<u64>,
    pub table: Table,
    pub history: History,
}

#[derive(Clone)]
pub struct Versioned<T> {
    /// That last wrote it.
    pub revision: i64,
    pub value: T,
}

/// A key that was written, or with no value, deleted.
pub struct Change<'a> {
    pub key: Key<'a>,
    pub value: Option<&'a [u8]>,
    pub created: i64,
    pub revision: i64,
}

impl Replica {
    /// Takes in one key of a snapshot.
    pub fn load(&mut self, change: &Change) {
        if change.key == Key::Journal {
            self.history = History::beginning_after(change.revision);
        }
        self.store(change);
    }

    /// Takes in all the changes of one revision.
    pub fn advance(&mut self, revision: i64, changes: &[Change]) {
        self.revision = revision;
        let journal = changes.iter().find(|change| change.key == Key::Journal);
        let text = String::from_utf8_lossy(journal.and_then(|j| j.value).unwrap_or_default());
        let mut lines: Vec<_> = text.lines().map(|line| self.follow(line, revision)).collect();
        // Each host works out the events of a host's loss and return, which can be too many to store.
        let last = lines.last().and_then(|line| serde_json::from_str::<Event>(line).ok());
        let time = last.map_or_else(Time::now, |event| event.time);
        for change in changes {
            let was_lost = self.is_lost_key(&change.key);
            self.store(change);
            let Key::Host(host) = change.key else { continue };
            let living = self.table.living_on(host);
            if change.value.is_none() {
                let forgotten = |row: &Arc<Row>| {
                    event::of_session("forgotten", time, host, &row.session, json!({}))
                };
                lines.extend(living.map(forgotten));
                self.table.drop_host(host);
            } else if was_lost != self.is_lost_key(&change.key) {
                lines.extend(living.map(|row| event::of_state(time, host, &self.view(row))));
            }
        }
        if journal.is_some() {
            self.history.add_revision(revision, &lines);
        }
    }

    fn is_lost_key(&self, key: &Key) -> bool {
        matches!(key, Key::Host(host) if self.lost_since(host).is_some())
    }

    /// Applies an event, and returns it as it is to be served.
    fn follow(&mut self, line: &str, revision: i64) -> String {
        let Ok(mut event) = serde_json::from_str::<Event>(line) else { return String::new() };
        let mut line = line.to_owned();
        if event.generation == Some(0)
            && let Ok(mut value) = parse_own_json(line.as_bytes())
        {
            (event.generation, value["generation"]) = (Some(revision as u64), revision.into());
            line = json_line(&value);
        }
        let Some(key) = key_of(&event) else { return line };
        if self.claim_at(&key).is_some_and(|claim| self.has_ended(claim)) {
            return String::new();
        }
        let earlier = self.table.get(&key);
        if let Some(session) = event.applied_to(earlier.map(|row| &row.session)) {
            self.table.put(Row { host: key.host, session });
        }
        line
    }

    fn store(&mut self, change: &Change) {
        if let Err(error) = self.try_store(change) {
            log::warn!("ignoring {:?} at revision {}: {error:#}", change.key, change.revision);
        }
    }

    fn try_store(&mut self, &Change { ref key, value, created, revision }: &Change) -> Result<()> {
        match (key, value) {
            (Key::Host(host), Some(value)) => {
                let value = serde_json::from_slice(value).context("it is not a host")?;
                self.hosts.insert((*host).into(), Versioned { revision, value });
            }
            (Key::Lease(host), Some(seat)) => {
                let value = String::from_utf8_lossy(seat).into();
                self.leases.insert((*host).into(), Versioned { revision, value });
            }
            (Key::Session(host, _), Some(value)) => {
                let session = serde_json::from_slice(value).context("it is not a session")?;
                let known = self.hosts.get_key_value(*host).map(|(name, _)| name.clone());
                self.table.put(Row { host: known.unwrap_or_else(|| (*host).into()), session });
            }
            (Key::Claim(uid, id), Some(value)) => {
                let mut claim: Claim =
                    serde_json::from_slice(value).context("it is not a claim")?;
                claim.session.generation = created as u64;
                if !self.has_ended(&claim) {
                    self.table.put(claim.row());
                }
                self.claims.insert((*uid, (*id).into()), claim);
            }
            (Key::Host(host), None) => _ = self.hosts.remove(*host),
            (Key::Lease(host), None) => _ = self.leases.remove(*host),
            (Key::Claim(uid, id), None) => {
                if let Some(claim) = self.claims.remove(&(*uid, (*id).into())) {
                    self.told.remove(&claim.session.generation);
                    self.history.settle_loss(claim.session.generation, revision);
                }
            }
            // A session's key goes with the event that ends it, or with its host.
            (Key::Session(..), None) | (Key::Format | Key::Journal, _) => {}
        }
        Ok(())
    }

    pub fn lost_since(&self, host: &str) -> Option<Time> {
        self.hosts.get(host)?.value.lost
    }

    /// The session as it is shown. A silent host is not a dead one.
    pub fn view<'a>(&self, row: &'a Row) -> Cow<'a, View> {
        match self.lost_since(&row.host).filter(|_| !row.has_ended()) {
            None => Cow::Borrowed(&row.session),
            Some(since) => Cow::Owned(View {
                state: State::Indeterminate,
                reason: Some(HOST_UNREACHABLE.into()),
                since,
                ..row.session.clone()
            }),
        }
    }

    pub fn claims_of<'a>(&'a self, host: &'a str) -> impl Iterator<Item = &'a Claim> {
        self.claims.values().filter(move |claim| *claim.host == *host)
    }

    /// The claim that this row stands for, while etcd has it.
    pub fn claim_at(&self, key: &RowKey) -> Option<&Claim> {
        self.claims.get(&(key.uid, key.id.clone())).filter(|claim| claim.row().key() == *key)
    }

    /// Whether this host has ended the claim ahead of etcd.
    pub fn has_ended(&self, claim: &Claim) -> bool {
        self.told.contains(&claim.session.generation)
    }

    /// What an earlier replica told stays told.
    pub fn keep_told(&mut self, earlier: &Self) {
        self.told.clone_from(&earlier.told);
        for claim in earlier.claims.values().filter(|claim| earlier.has_ended(claim)) {
            let session = View {
                state: State::Dead,
                reason: Some("withdrawn".into()),
                ..claim.session.clone()
            };
            self.table.put(Row { session, ..claim.row() });
            if self.claim_at(&claim.row().key()).is_some() {
                self.history.expect_loss(claim.session.generation, 1);
            }
        }
    }

    /// Tells this host's subscribers that its claims are lost, which etcd may not hear of for long.
    pub fn withdraw_claims_of(&mut self, host: &str) -> Vec<Claim> {
        let held: Vec<_> =
            self.claims_of(host).filter(|claim| !self.has_ended(claim)).cloned().collect();
        for claim in &held {
            let line = self.follow(&claim.loss(), self.revision);
            self.history.add_early_loss(claim.session.generation, &line);
            self.told.insert(claim.session.generation);
        }
        held
    }
}

fn key_of(event: &Event) -> Option<RowKey> {
    Some(RowKey {
        uid: event.uid?,
        registry: event.registry.clone()?,
        id: event.id.clone()?,
        host: event.host.clone()?,
        generation: event.generation?,
    })
}

impl Claim {
    pub fn row(&self) -> Row {
        Row { host: self.host.clone(), session: self.session.clone() }
    }

    pub fn key(&self) -> Key<'_> {
        Key::Claim(self.session.uid, &self.session.id)
    }

    /// The event that ends it when its host's lease can no longer be relied on.
    pub fn loss(&self) -> String {
        event::withdrawal(Time::now(), &self.host, &self.session, "lease-lost")
    }
}
