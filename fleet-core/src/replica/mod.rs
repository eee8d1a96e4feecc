//! The replica is this host's copy of the fleet's keys as of one etcd revision, with the sessions
//! and events that follow from them. `mirror.rs` feeds it, and the API answers from it.
//!
//! A *revision* is etcd's number for a transaction. A host is *lost* once its lease has expired,
//! and its sessions are then shown as indeterminate. A *claim* is a name that one process holds
//! across all hosts. If this host cannot renew its lease, it declares its own claims lost before
//! etcd knows of that, which is called an *early loss*.

mod history;
mod table;

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::{Context, Result};
use arcstr::ArcStr;
use presenced_api::{
    Envelope, Event, State, Time, View,
    text::{json_line, parse_own_json},
};

use self::{history::History, table::Table};
pub use self::{
    history::LAST_REVISION,
    table::{Row, RowKey},
};
use crate::{
    etcd::KeyValue,
    event::{self, HOST_UNREACHABLE},
    keys::{Claim, Host, Key, Keys},
    symptom_compat,
};

#[derive(Default)]
pub struct Replica {
    /// This is 0 until the first snapshot has been loaded.
    pub revision: i64,
    /// The id of the fleet's log. There is none while only older releases have joined.
    pub log_id: Option<ArcStr>,
    /// The key that has the events, as it was last written.
    last_events: Option<KeyValue>,
    /// Whether etcd has the key `writable`.
    pub(crate) is_writable: bool,
    /// Whether a claim's key has been deleted by hand, and the mirror has not noted that yet.
    pub(crate) has_lost_a_claim_key: bool,
    pub hosts: BTreeMap<ArcStr, Versioned<Host>>,
    /// The hosts that have a lease key.
    pub leases: BTreeSet<ArcStr>,
    /// The fleet claims, by uid and id.
    claims: BTreeMap<(u32, ArcStr), Claim>,
    /// The claims that this host has declared lost, and that etcd still has.
    lost_early: BTreeSet<RowKey>,
    pub table: Table,
    pub history: History,
}

#[derive(Clone)]
pub struct Versioned<T> {
    /// The revision that last wrote the key.
    pub revision: i64,
    pub value: T,
}

impl Replica {
    /// Makes an empty replica, for the keys of a snapshot at this revision.
    pub(crate) fn at(revision: i64) -> Self {
        Self { revision, ..Self::default() }
    }

    /// Takes in some of the keys of a snapshot.
    pub(crate) fn load(&mut self, stored: &[KeyValue], keys: &Keys, now: Time) {
        for stored in stored {
            let Some(key) = keys.parse(&stored.key) else { continue };
            if key == Key::Events {
                self.history = History::beginning_after(stored.revision);
            }
            self.store(&key, stored, now);
        }
    }

    /// Takes in all the changes of one revision.
    pub(crate) fn advance(&mut self, changes: &[KeyValue], keys: &Keys, now: Time) {
        let revision = changes[0].revision;
        self.revision = revision;
        let events = find(changes, Key::Events, keys);
        let text = String::from_utf8_lossy(events.map_or(&[], |events| &events.value));
        let mut lines: Vec<_> =
            text.lines().map(|line| self.apply_event(line, revision, now)).collect();
        // When a host is lost, returns or is forgotten, each of its sessions gets an event. Those
        // can be too many to store in etcd, so every replica makes them itself.
        let last = lines.last().and_then(|line| Envelope::parse(line.as_bytes()).ok());
        let time = last.map_or(now, |event| event.time);
        for change in changes {
            let Some(key) = keys.parse(&change.key) else { continue };
            let was_lost = self.is_lost_key(&key);
            self.store(&key, change, now);
            let Key::Host(host) = key else { continue };
            let living = self.table.living_on(host);
            if change.is_deleted() {
                lines.extend(living.map(|row| event::forgotten(time, host, &row.session)));
                self.table.drop_host(host);
            } else if was_lost != self.is_lost_key(&key) {
                lines.extend(living.map(|row| event::of_state(time, host, &self.view(row))));
            }
        }
        if events.is_some() {
            self.history.add_revision(revision, &lines);
        }
    }

    /// Returns the last revision that wrote events, or 0.
    pub fn events_revision(&self) -> i64 {
        self.last_events.as_ref().map_or(0, |events| events.revision)
    }

    /// Returns whether some events were written between the replica's last ones and these changes.
    /// etcd counts the writes to each key, which shows that.
    pub(crate) fn would_skip_events(&self, changes: &[KeyValue], keys: &Keys) -> bool {
        let known_writes = self.last_events.as_ref().map_or(0, |events| events.version);
        find(changes, Key::Events, keys).is_some_and(|events| events.version > known_writes + 1)
    }

    /// Returns whether etcd's events and log id, as read at the replica's revision, are the replica's.
    pub(crate) fn has_same_history(&self, stored: &[KeyValue], keys: &Keys) -> bool {
        let log_id = find(stored, Key::LogId, keys).map(|id| String::from_utf8_lossy(&id.value));
        find(stored, Key::Events, keys) == self.last_events.as_ref()
            && log_id.as_deref() == self.log_id.as_deref()
    }

    /// Returns whether this is the host key of a host that is marked as unreachable.
    fn is_lost_key(&self, key: &Key) -> bool {
        matches!(key, Key::Host(host) if self.lost_since(host).is_some())
    }

    /// Applies an event, and returns the line to serve for it. The line is empty if the event is to
    /// be left out.
    fn apply_event(&mut self, line: &str, revision: i64, now: Time) -> String {
        let Ok(mut event) = Envelope::parse(line.as_bytes()) else { return String::new() };
        if matches!(event.event, Event::Unresponsive { .. })
            && let Ok(mut value) = parse_own_json(line.as_bytes())
            && symptom_compat::decode_event(&mut value)
        {
            return self.apply_event(&json_line(&value), revision, now);
        }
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
        if self.lost_early.contains(&key) {
            return String::new();
        }
        let earlier = self.table.get(&key);
        if let Some(session) = event::apply(&event, earlier.map(|row| &row.session)) {
            self.table.put(Row { host: key.host, session }, now);
        }
        line
    }

    fn store(&mut self, key: &Key, stored: &KeyValue, now: Time) {
        if stored.is_deleted() {
            self.remove(key, stored.revision, now);
        } else if let Err(error) = self.insert(key, stored, now) {
            log::warn!("ignoring {key:?} at revision {}: {error:#}", stored.revision);
        }
    }

    fn insert(&mut self, key: &Key, stored: &KeyValue, now: Time) -> Result<()> {
        match *key {
            Key::Host(host) => {
                let value = serde_json::from_slice(&stored.value).context("it is not a host")?;
                self.hosts.insert(host.into(), Versioned { revision: stored.revision, value });
            }
            Key::Lease(host) => {
                self.leases.insert(host.into());
            }
            Key::Session(host, _) => {
                let mut session =
                    serde_json::from_slice(&stored.value).context("it is not a session")?;
                symptom_compat::decode(&mut session, &stored.value);
                let known = self.hosts.get_key_value(host).map(|(name, _)| name.clone());
                self.table.put(Row { host: known.unwrap_or_else(|| host.into()), session }, now);
            }
            Key::Claim(uid, id) => {
                let claim = Claim::parse(stored)?;
                if !self.is_lost_early(&claim) {
                    self.table.put(claim.row(), now);
                }
                self.claims.insert((uid, id.into()), claim);
            }
            Key::Events => self.last_events = Some(stored.clone()),
            Key::LogId => self.log_id = Some(String::from_utf8_lossy(&stored.value).into()),
            Key::Writable => self.is_writable = true,
            Key::Format => {}
        }
        Ok(())
    }

    fn remove(&mut self, key: &Key, revision: i64, now: Time) {
        match *key {
            Key::Host(host) => {
                self.hosts.remove(host);
            }
            Key::Lease(host) => {
                self.leases.remove(host);
            }
            Key::Claim(uid, id) => {
                let Some(claim) = self.claims.remove(&(uid, id.into())) else { return };
                let row = claim.row();
                // A key that was deleted by hand has no event, and its holder must be told all the same.
                if self.table.get(&row.key()).is_some_and(|row| !row.has_ended()) {
                    self.has_lost_a_claim_key = true;
                    self.table
                        .put(Row { session: event::withdrawn(&row.session, now), ..row }, now);
                }
                self.lost_early.remove(&claim.row().key());
                self.history.note_loss_published(claim.session.generation, revision);
            }
            Key::Events => self.last_events = None,
            Key::LogId => self.log_id = None,
            Key::Writable => self.is_writable = false,
            // A session's key goes with the event that ends it, or with its host.
            Key::Session(..) | Key::Format => {}
        }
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

    /// Returns the claim that has this name in etcd.
    pub fn holder(&self, uid: u32, id: &ArcStr) -> Option<&Claim> {
        self.claims.get(&(uid, id.clone()))
    }

    /// Returns the claim that this row stands for, while etcd has it.
    pub(crate) fn claim_at(&self, key: &RowKey) -> Option<&Claim> {
        self.holder(key.uid, &key.id).filter(|claim| claim.row().key() == *key)
    }

    pub(crate) fn has_claim(&self, claim: &Claim) -> bool {
        self.claim_at(&claim.row().key()).is_some()
    }

    /// Returns whether this host has declared the claim lost before etcd knows of it.
    pub(crate) fn is_lost_early(&self, claim: &Claim) -> bool {
        self.lost_early.contains(&claim.row().key())
    }

    /// Copies from the replica that this one replaces which claims were declared lost, so that they
    /// stay lost.
    pub(crate) fn copy_early_losses_from(&mut self, earlier: &Self, now: Time) {
        for claim in earlier.claims.values().filter(|claim| earlier.is_lost_early(claim)) {
            let session = event::withdrawn(&claim.session, now);
            self.table.put(Row { session, ..claim.row() }, now);
            if self.has_claim(claim) {
                self.lost_early.insert(claim.row().key());
                self.history.note_unpublished_loss(claim.session.generation, 1);
            }
        }
    }

    /// Declares a host's claims lost, to this host's readers only, and returns them. etcd may not
    /// hear of it for a long time.
    pub(crate) fn withdraw_claims_of(
        &mut self,
        host: &str,
        now: Time,
        rng: &mut fastrand::Rng,
    ) -> Vec<Claim> {
        let held: Vec<_> =
            self.claims_of(host).filter(|claim| !self.is_lost_early(claim)).cloned().collect();
        for claim in &held {
            let line = self.apply_event(&claim.loss_event(now), self.revision, now);
            self.history.add_early_loss(claim.session.generation, &line, rng);
            self.lost_early.insert(claim.row().key());
        }
        held
    }
}

fn find<'a>(stored: &'a [KeyValue], key: Key, keys: &Keys) -> Option<&'a KeyValue> {
    stored.iter().find(|stored| keys.parse(&stored.key).as_ref() == Some(&key))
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

    /// Returns the event that ends the claim when its host's lease can no longer be relied on.
    pub(crate) fn loss_event(&self, now: Time) -> String {
        event::withdrawal(now, &self.host, &self.session, "lease-lost")
    }
}
