//! Works out what this host's keys in etcd should hold, from the monitor's events and listings, and
//! collects the writes for the next transaction.
//!
//! A backing claim is the monitor's `local` claim that watches a fleet claim's holder. It is never
//! published under its own name: its events become those of the fleet claim.
//!
//! A *fleet claim* is a name that one process holds across all hosts. A session's *generation* is
//! the number of its first event in the monitor's log. A session is *withdrawn* when it ends with
//! no proof that its owner died.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Result;
use presenced_api::{
    About, Envelope, Event, FLEET, State, Time, View,
    text::{json_line, parse_own_json},
};
use presenced_core::EXIT_WAIT;

use crate::{
    backing::is_backing,
    config::Config,
    context::Context,
    etcd::{Condition, Op, Txn},
    event::{self, withdrawn},
    keys::{Claim, Host, Key, Keys, TXN_BYTES, TXN_WRITES},
    replica::Replica,
    symptom_compat,
};

pub struct HostKeys {
    keys: Keys,
    config: Arc<Config>,
    /// The value of this host's own key, which every transaction writes.
    pub host: Host,
    /// This host's sessions that have not ended, by generation.
    sessions: BTreeMap<u64, View>,
    /// This host's fleet claims, by the generation of the backing claim.
    pub claims: BTreeMap<u64, Claim>,
    /// The claims that have ended, but whose `exited` event may still come.
    ended_claims: BTreeMap<u64, Claim>,
    /// The lines of the events that etcd does not have yet.
    events: String,
    /// The values that etcd does not have yet, by key. `None` deletes the key.
    writes: BTreeMap<String, Option<String>>,
    /// The generation of each claim among those writes, by key. If someone has deleted that key by
    /// hand, another host may hold the name by now, so each write is conditional on its generation.
    written_claims: BTreeMap<String, u64>,
}

/// Returns a backing claim's session under the name and generation of the fleet claim `named`.
pub fn renamed(backing: View, named: &View) -> View {
    let View { id, uid, generation, predecessor, .. } = named.clone();
    View { registry: FLEET.into(), id, uid, generation, predecessor, ..backing }
}

/// Rewrites a backing claim's event so that it is about the fleet claim `named`.
fn rename_event(json: &mut serde_json::Value, named: &View) {
    json["registry"] = FLEET.into();
    json["id"] = (*named.id).into();
    json["uid"] = named.uid.into();
    json["generation"] = named.generation.into();
    if let Some(field) = json.get_mut("predecessor") {
        *field = named.predecessor.map(u64::from).into();
    }
}

impl HostKeys {
    /// Starts from what etcd has for this host, as the replica (our copy of its keys) shows it.
    /// Returns `None` if that lacks the host key, which a join has always written.
    pub fn from_replica(replica: &Replica, cx: &Context) -> Option<Self> {
        let name = &cx.config.host;
        let host = replica.hosts.get(name)?.value.clone();
        let rows =
            replica.table.living_on(name).filter(|row| replica.claim_at(&row.key()).is_none());
        let sessions = rows.map(|row| (row.session.generation, row.session.clone())).collect();
        let claims = replica.claims_of(name).map(|claim| (claim.backing, claim.clone())).collect();
        Some(Self {
            keys: cx.keys.clone(),
            config: cx.config.clone(),
            host,
            sessions,
            claims,
            ended_claims: BTreeMap::new(),
            events: String::new(),
            writes: BTreeMap::new(),
            written_claims: BTreeMap::new(),
        })
    }

    /// Returns whether the pending writes fill a transaction.
    pub fn fills_a_transaction(&self) -> bool {
        let values: usize = self.writes.values().flatten().map(String::len).sum();
        self.writes.len() >= TXN_WRITES || values + self.events.len() >= TXN_BYTES
    }

    pub fn has_writes(&self) -> bool {
        !self.events.is_empty() || !self.writes.is_empty()
    }

    /// Returns the next transaction, which always writes the host key.
    pub fn take_transaction(&mut self) -> Txn {
        let mut when = Vec::new();
        for (key, generation) in std::mem::take(&mut self.written_claims) {
            when.push(Condition::CreatedAt { key, revision: generation as i64 });
        }
        let mut writes = Vec::new();
        for (key, value) in std::mem::take(&mut self.writes) {
            writes.push(match value {
                Some(value) => Op::Put { key, value: value.trim_end().to_owned(), lease: None },
                None => Op::Delete { key, is_prefix: false },
            });
        }
        writes.push(self.keys.put(Key::Host(&self.config.host), &self.host));
        writes.push(self.keys.put_events(std::mem::take(&mut self.events)));
        Txn { when, then: writes, ..Txn::default() }
    }

    /// Adds an event about this host as a whole.
    pub fn add_host_event(&mut self, event: Event, now: Time) {
        self.events += &event::of_host(now, &self.config.host, event);
    }

    /// Takes in one of the monitor's events, and returns it. The line that is published is edited
    /// as plain JSON, so that it keeps the fields that this release does not know.
    pub fn absorb(&mut self, line: &[u8], now: Time) -> Result<Event> {
        let envelope = Envelope::parse(line)?;
        let mut json = parse_own_json(line)?;
        self.host.cursor = Some(envelope.seq);
        json["host"] = (*self.config.host).into();
        if let Some(About { uid, registry, id: Some(id), generation: Some(generation), .. }) =
            &envelope.about
        {
            if is_backing(*uid, registry, id, &self.config) {
                let Some(claim) = self.claim_backed_by(*generation, id).cloned() else {
                    return Ok(envelope.event);
                };
                // A claim that has ended can still get its `exited` event, but no other.
                let is_held = self.claims.contains_key(&claim.backing);
                if !is_held && !matches!(envelope.event, Event::Exited { .. }) {
                    return Ok(envelope.event);
                }
                rename_event(&mut json, &claim.session);
                if is_held && let Some(session) = event::apply(&envelope, Some(&claim.session)) {
                    self.put_claim(
                        Claim { session: renamed(session, &claim.session), ..claim },
                        now,
                    );
                }
            } else {
                self.withdraw_if_reused(*generation, (*uid, registry, id), now);
                if let Some(session) = event::apply(&envelope, self.sessions.get(generation)) {
                    self.put_session(session);
                }
            }
        }
        symptom_compat::encode_event(&mut json);
        self.events += &json_line(&json);
        Ok(envelope.event)
    }

    /// Returns the fleet claim whose backing claim has this generation and id.
    pub fn claim_backed_by(&self, generation: u64, id: &str) -> Option<&Claim> {
        let claim = self.claims.get(&generation).or(self.ended_claims.get(&generation));
        claim.filter(|claim| claim.backing_id() == id)
    }

    /// Withdraws the known session that has this generation, if it has another name. That happens
    /// when a monitor loses its state and uses the same generations again.
    fn withdraw_if_reused(&mut self, generation: u64, name: (u32, &str, &str), now: Time) {
        let is_another = |view: &&View| (view.uid, &*view.registry, &*view.id) != name;
        if let Some(other) = self.sessions.get(&generation).filter(is_another) {
            self.correct(withdrawn(other, now), now);
        }
    }

    /// Queues the write of a session's key, or its deletion if the session has ended.
    fn put_session(&mut self, session: View) {
        let generation = session.generation;
        let key = self.keys.name(Key::Session(&self.config.host, generation));
        if session.state != State::Dead {
            self.writes.insert(key, Some(symptom_compat::encode(&session, |session| session)));
            self.sessions.insert(generation, session);
        } else if self.sessions.remove(&generation).is_some() {
            self.writes.insert(key, None);
        }
    }

    /// Queues the write of a claim's key, or its deletion if the claim has ended.
    fn put_claim(&mut self, claim: Claim, now: Time) {
        let name = self.keys.name(claim.key());
        self.written_claims.insert(name.clone(), claim.session.generation);
        if claim.session.state != State::Dead {
            self.writes.insert(name, Some(claim.encode()));
            self.claims.insert(claim.backing, claim);
        } else {
            self.writes.insert(name, None);
            self.claims.remove(&claim.backing);
            self.ended_claims.retain(|_, ended| now.since(ended.session.since) < 2 * EXIT_WAIT);
            if claim.session.outcome.is_none() {
                self.ended_claims.insert(claim.backing, claim);
            }
        }
    }

    /// Returns the claims that this host has declared lost, and that are still in etcd.
    pub fn claims_lost_early(&self, replica: &Replica) -> Vec<Claim> {
        self.claims.values().filter(|claim| replica.is_lost_early(claim)).cloned().collect()
    }

    /// Ends a claim whose holder has been told that it is lost.
    pub fn lose(&mut self, claim: &Claim, now: Time) {
        self.events += &claim.loss_event(now);
        self.put_claim(Claim { session: withdrawn(&claim.session, now), ..claim.clone() }, now);
    }

    /// Updates one session to match the listing. Returns false for a backing claim that belongs to
    /// no fleet claim.
    pub fn correct(&mut self, listed: View, now: Time) -> bool {
        if is_backing(listed.uid, &listed.registry, &listed.id, &self.config) {
            let claim = self.claims.get(&listed.generation);
            let Some(claim) = claim.filter(|claim| claim.backing_id() == *listed.id).cloned()
            else {
                return false;
            };
            if let Some(session) =
                self.note_change(Some(&claim.session), renamed(listed, &claim.session), now)
            {
                self.put_claim(Claim { session, ..claim }, now);
            }
        } else {
            self.withdraw_if_reused(
                listed.generation,
                (listed.uid, &listed.registry, &listed.id),
                now,
            );
            let known = self.sessions.get(&listed.generation).cloned();
            if let Some(session) = self.note_change(known.as_ref(), listed, now) {
                self.put_session(session);
            }
        }
        true
    }

    /// Returns the session to store, if `listed` differs from `known`. It adds an event for a
    /// change that the monitor would have logged.
    fn note_change(&mut self, known: Option<&View>, mut listed: View, now: Time) -> Option<View> {
        // The known `since` came from an event's time, which is a little later than the monitor's
        // own. That difference is no change.
        if let Some(known) = known
            && known.state == listed.state
        {
            listed.since = known.since;
        }
        let logged_fields = |view: &View| (view.state, view.reason.clone(), view.pid);
        if known.map(logged_fields) != Some(logged_fields(&listed)) {
            self.events += &event::of_state(now, &self.config.host, &listed);
        }
        if known == Some(&listed) { None } else { Some(listed) }
    }

    /// Returns whether the backing claim of some fleet claim is not among the `living`.
    pub fn has_claim_missing_from(&self, living: &[View]) -> bool {
        let is_backing_one = |view: &&View| {
            self.claims.get(&view.generation).is_some_and(|claim| claim.backing_id() == *view.id)
        };
        living.iter().filter(is_backing_one).count() < self.claims.len()
    }

    /// Returns the known sessions that `living` lacks, marked as withdrawn. A fleet claim is
    /// returned as its backing claim.
    pub fn missing_from(&self, living: &[View], now: Time) -> Vec<View> {
        let key = |view: &View| (view.generation, view.id.clone());
        let living: BTreeSet<_> = living.iter().map(key).collect();
        let mut missing = Vec::new();
        for session in self.sessions.values() {
            if !living.contains(&key(session)) {
                missing.push(withdrawn(session, now));
            }
        }
        for claim in self.claims.values() {
            let backing = View {
                registry: presenced_api::LOCAL.into(),
                id: claim.backing_id().into(),
                uid: self.config.uid,
                generation: claim.backing,
                ..claim.session.clone()
            };
            if !living.contains(&key(&backing)) {
                missing.push(withdrawn(&backing, now));
            }
        }
        missing
    }
}
