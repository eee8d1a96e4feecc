//! The replica is this host's copy of the fleet's keys as of one etcd revision, with the sessions
//! and events that follow from them. `mirror.rs` feeds it, and the API answers from it. It does no
//! I/O.
//!
//! A *revision* is etcd's number for a transaction. A host is *lost* once its lease has expired,
//! and its sessions are then shown as indeterminate. A *claim* is a name that one process holds
//! across all hosts. If this host cannot renew its lease, it declares its own claims lost before
//! etcd knows of that, which is called an *early loss*.

mod history;
mod table;

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use anyhow::{Context, Result};
use presenced_api::{
    Envelope, State, Time, View,
    text::{json_line, parse_own_json},
};

pub use self::table::{Row, RowKey};
use self::{history::History, table::Table};
use crate::{
    event::{self, HOST_UNREACHABLE},
    keys::{Claim, Host, Key},
};

#[derive(Default)]
pub struct Replica {
    /// This is 0 until the first snapshot has been loaded.
    pub revision: i64,
    /// The id of the fleet's log. There is none while only older releases have joined.
    pub log_id: Option<Arc<str>>,
    pub hosts: BTreeMap<Arc<str>, Versioned<Host>>,
    /// The value of each host's lease key. A host with no lease has no entry.
    pub leases: BTreeMap<Arc<str>, Versioned<String>>,
    /// The fleet claims, by uid and id.
    pub claims: HashMap<(u32, Arc<str>), Claim>,
    /// The generations of the claims that this host has declared lost, and that etcd still has.
    pub lost_early: HashSet<u64>,
    pub table: Table,
    pub history: History,
}

#[derive(Clone)]
pub struct Versioned<T> {
    /// The revision that last wrote the key.
    pub revision: i64,
    pub value: T,
}

/// A key that was written, or that was deleted if `value` is `None`.
pub struct Change<'a> {
    pub key: Key<'a>,
    pub value: Option<&'a [u8]>,
    /// The revision that created the key.
    pub created: i64,
    pub revision: i64,
}

impl Replica {
    /// Takes in one key of a snapshot.
    pub fn load(&mut self, change: &Change) {
        if change.key == Key::Events {
            self.history = History::beginning_after(change.revision);
        }
        self.store(change);
    }

    /// Takes in all the changes of one revision.
    pub fn advance(&mut self, revision: i64, changes: &[Change]) {
        self.revision = revision;
        let events = changes.iter().find(|change| change.key == Key::Events);
        let text =
            String::from_utf8_lossy(events.and_then(|change| change.value).unwrap_or_default());
        let mut lines: Vec<_> = text.lines().map(|line| self.apply_event(line, revision)).collect();
        // When a host is lost, returns or is forgotten, each of its sessions gets an event. Those
        // can be too many to store in etcd, so every replica makes them itself.
        let last = lines.last().and_then(|line| Envelope::parse(line.as_bytes()).ok());
        let time = last.map_or_else(Time::now, |event| event.time);
        for change in changes {
            let was_lost = self.is_lost_key(&change.key);
            self.store(change);
            let Key::Host(host) = change.key else { continue };
            let living = self.table.living_on(host);
            if change.value.is_none() {
                lines.extend(living.map(|row| event::forgotten(time, host, &row.session)));
                self.table.drop_host(host);
            } else if was_lost != self.is_lost_key(&change.key) {
                lines.extend(living.map(|row| event::of_state(time, host, &self.view(row))));
            }
        }
        if events.is_some() {
            self.history.add_revision(revision, &lines);
        }
    }

    /// Returns whether this is the host key of a host that is marked as unreachable.
    fn is_lost_key(&self, key: &Key) -> bool {
        matches!(key, Key::Host(host) if self.lost_since(host).is_some())
    }

    /// Applies an event, and returns the line to serve for it. The line is empty if the event is to
    /// be left out.
    fn apply_event(&mut self, line: &str, revision: i64) -> String {
        let Ok(mut event) = Envelope::parse(line.as_bytes()) else { return String::new() };
        let mut line = line.to_owned();
        // A claim's first event is stored with generation 0, which stands for its own revision.
        if let Some(about) = &mut event.about
            && about.generation == Some(0)
            && let Ok(mut value) = parse_own_json(line.as_bytes())
        {
            about.generation = Some(revision as u64);
            value["generation"] = revision.into();
            line = json_line(&value);
        }
        let Some(key) = key_of(&event) else { return line };
        // This host's readers have been told that the claim is lost, and must hear no more of it.
        if self.has_early_loss_at(&key) {
            return String::new();
        }
        let earlier = self.table.get(&key);
        if let Some(session) = event::apply(&event, earlier.map(|row| &row.session)) {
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
            (Key::Lease(host), Some(registration)) => {
                let value = String::from_utf8_lossy(registration).into();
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
                if !self.is_lost_early(&claim) {
                    self.table.put(claim.row());
                }
                self.claims.insert((*uid, (*id).into()), claim);
            }
            (Key::LogId, id) => self.log_id = id.map(|id| String::from_utf8_lossy(id).into()),
            (Key::Host(host), None) => {
                self.hosts.remove(*host);
            }
            (Key::Lease(host), None) => {
                self.leases.remove(*host);
            }
            (Key::Claim(uid, id), None) => {
                if let Some(claim) = self.claims.remove(&(*uid, (*id).into())) {
                    self.lost_early.remove(&claim.session.generation);
                    self.history.note_loss_published(claim.session.generation, revision);
                }
            }
            // A session's key goes with the event that ends it, or with its host.
            (Key::Session(..), None) | (Key::Format | Key::Events, _) => {}
        }
        Ok(())
    }

    pub fn lost_since(&self, host: &str) -> Option<Time> {
        self.hosts.get(host)?.value.lost
    }

    /// Returns the session as the API shows it. If its host is unreachable, it is indeterminate and
    /// not dead.
    pub fn view<'a>(&self, row: &'a Row) -> Cow<'a, View> {
        if row.has_ended() {
            return Cow::Borrowed(&row.session);
        }
        match self.lost_since(&row.host) {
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

    /// Returns the claim that this row stands for, while etcd has it.
    pub fn claim_at(&self, key: &RowKey) -> Option<&Claim> {
        self.claims.get(&(key.uid, key.id.clone())).filter(|claim| claim.row().key() == *key)
    }

    /// Returns whether this host has declared the claim lost before etcd knows of it.
    pub fn is_lost_early(&self, claim: &Claim) -> bool {
        self.lost_early.contains(&claim.session.generation)
    }

    /// Returns whether this row is a claim that this host has declared lost, and that etcd still has.
    pub fn has_early_loss_at(&self, key: &RowKey) -> bool {
        self.claim_at(key).is_some_and(|claim| self.is_lost_early(claim))
    }

    /// Copies from the replica that this one replaces which claims were declared lost, so that they
    /// stay lost.
    pub fn copy_early_losses_from(&mut self, earlier: &Self) {
        self.lost_early.clone_from(&earlier.lost_early);
        for claim in earlier.claims.values().filter(|claim| earlier.is_lost_early(claim)) {
            let session = View {
                state: State::Dead,
                reason: Some("withdrawn".into()),
                ..claim.session.clone()
            };
            self.table.put(Row { session, ..claim.row() });
            if self.claim_at(&claim.row().key()).is_some() {
                self.history.note_unpublished_loss(claim.session.generation, 1);
            }
        }
    }

    /// Declares a host's claims lost, to this host's readers only, and returns them. etcd may not
    /// hear of it for a long time.
    pub fn withdraw_claims_of(&mut self, host: &str) -> Vec<Claim> {
        let held: Vec<_> =
            self.claims_of(host).filter(|claim| !self.is_lost_early(claim)).cloned().collect();
        for claim in &held {
            let line = self.apply_event(&claim.loss_event(), self.revision);
            self.history.add_early_loss(claim.session.generation, &line);
            self.lost_early.insert(claim.session.generation);
        }
        held
    }
}

/// Returns the key of the session that an event is about, if it is about one.
fn key_of(event: &Envelope) -> Option<RowKey> {
    let about = event.about.clone()?;
    Some(RowKey {
        uid: about.uid,
        registry: about.registry,
        id: about.id?,
        host: event.host.clone()?,
        generation: about.generation?,
    })
}

impl Claim {
    pub fn row(&self) -> Row {
        Row { host: self.host.clone(), session: self.session.clone() }
    }

    pub fn key(&self) -> Key<'_> {
        Key::Claim(self.session.uid, &self.session.id)
    }

    /// Returns the event that ends the claim when its host's lease can no longer be relied on.
    pub fn loss_event(&self) -> String {
        event::withdrawal(Time::now(), &self.host, &self.session, "lease-lost")
    }
}
