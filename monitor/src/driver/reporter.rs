//! The `Reporter` tells the event store what one user's engine has decided. It keeps each session's
//! details, from which it makes the events.
//!
//! The *engine* judges whether sessions live. The *event store* logs the events, and keeps a *row*
//! with each session's latest state. A session ends as `dead` if its *owner*, the process behind
//! it, is proven gone, and otherwise as `withdrawn`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use arcstr::ArcStr;
use parking_lot::MutexGuard;
use presenced_api::{
    About, Actor, Appearance, Event, Meta, State, View, WITHDRAWN, label,
    text::{ShownPath, shared},
};
use presenced_core::{
    CompactMap, Death, Doubt, Ending, FileKind, FileVersion, KeepReason, Kind, Liveness,
    LoggedFile, Origin, Process, Session, SessionKey, Symptom, Withdrawal,
};
use rustix::time::ClockId;

use super::{details::Details, observer::Extras, row, tools::Tools};
use crate::{
    config::Registry,
    events::{EventStore, KnownOwner, LockedEventStore, Reason, Row},
    evidence::process,
    pool::{FoundHolder, Pool},
    registry::record::FileId,
    sources::{Report, Source},
    sys::{as_path, clock},
    trees::Trees,
};

pub struct Reporter {
    uid: u32,
    registry: ArcStr,
    event_store: Arc<EventStore>,
    pool: Arc<Pool>,
    trees: Arc<Trees>,
    sessions: CompactMap<SessionKey, Details>,
    /// The `fields` of rewritten records. They wait here until the engine knows that this version is
    /// the session's own, because a successor's must never appear in its predecessor's ending.
    new_fields: BTreeMap<SessionKey, (FileVersion, Option<Meta>)>,
    /// This is what a search has just read of the process that holds a session's socket. The next
    /// announcement drops it.
    found_holders: CompactMap<SessionKey, FoundHolder>,
    /// A new claim's owner may be shown under the name of the command that it is about to run. These are
    /// its own name, and the one to show for as long as it has that.
    early_names: BTreeMap<SessionKey, (String, ArcStr)>,
    /// When a record was last renamed out of sight, on the monotonic clock.
    last_retraction: Duration,
}

impl Reporter {
    pub fn new(uid: u32, tools: &Tools) -> Self {
        Self {
            uid,
            registry: tools.registry().name.clone(),
            event_store: tools.services.event_store.clone(),
            pool: tools.threads.pool.clone(),
            trees: tools.services.trees.clone(),
            sessions: CompactMap::default(),
            new_fields: BTreeMap::new(),
            found_holders: CompactMap::default(),
            early_names: BTreeMap::new(),
            last_retraction: Duration::ZERO,
        }
    }

    pub fn add(&mut self, key: SessionKey) -> &mut Details {
        self.sessions.insert(key, Details::new());
        self.details_mut(key)
    }

    pub fn forget(&mut self, key: SessionKey) {
        self.sessions.remove(&key);
        self.new_fields.remove(&key);
        self.found_holders.remove(&key);
        self.early_names.remove(&key);
    }

    pub fn show_name_early(&mut self, key: SessionKey, own: String, shown: ArcStr) {
        self.early_names.insert(key, (own, shown));
    }

    pub fn details(&self, key: SessionKey) -> &Details {
        self.sessions.get(&key).expect("the engine names a key only between Add and Forget")
    }

    pub fn details_mut(&mut self, key: SessionKey) -> &mut Details {
        self.sessions.get_mut(&key).expect("the engine names a key only between Add and Forget")
    }

    /// Returns the device and inode of every session's record. That is much faster than looking most of
    /// them up by key.
    pub fn all_records(&self) -> Vec<(SessionKey, FileId)> {
        self.sessions.iter().map(|(key, details)| (*key, details.record_id)).collect()
    }

    /// Returns the session that has this generation, among those in `keys`.
    pub fn find_generation(&self, keys: Vec<SessionKey>, generation: u64) -> Option<SessionKey> {
        let generation_of = |key| self.details(key).row().map(|row| row.session.generation);
        keys.into_iter().find(|key| generation_of(*key) == Some(generation))
    }

    /// Returns false if the report comes too late, for a session that is forgotten.
    pub fn note_report(&mut self, key: SessionKey, report: &Report) -> bool {
        let Some(details) = self.sessions.get_mut(&key) else { return false };
        details.note_report(report);
        true
    }

    pub fn note_holder(&mut self, key: SessionKey, holder: FoundHolder) {
        if self.sessions.contains_key(&key) {
            self.found_holders.insert(key, holder);
        }
    }

    /// Notes that a record has just been renamed out of sight, for the metric of how long that
    /// took.
    pub fn note_retraction(&mut self) {
        self.last_retraction = clock(ClockId::Monotonic);
    }

    pub fn begin_reap(&mut self, key: SessionKey, operator: &Actor) {
        self.details_mut(key).dying_mut().operator = Some(operator.clone());
    }

    /// Keeps what an observation has seen on its way that only events need.
    pub fn take_extras(&mut self, key: SessionKey, extras: Extras) {
        if let Some(owner) = &extras.owner {
            self.note_comm(key, &owner.comm);
        }
        let details = self.details_mut(key);
        if let Some(record_id) = extras.record_id {
            details.record_id = record_id;
        }
        let Some((version, meta)) = extras.fields else { return };
        if meta == details.profile().meta {
            self.new_fields.remove(&key);
        } else if details.row().is_none() {
            details.profile_mut().meta = meta;
        } else {
            self.new_fields.insert(key, (version, meta));
        }
    }

    fn note_comm(&mut self, key: SessionKey, comm: &str) {
        match self.early_names.get(&key) {
            Some((own, shown)) if own == comm => {
                let shown = shown.clone();
                self.details_mut(key).set_comm(&shown);
            }
            _ => {
                self.early_names.remove(&key);
                self.details_mut(key).set_comm(comm);
            }
        }
    }

    /// Applies a rewritten record's `fields` if the engine now takes that version for the session's own.
    pub fn accept_new_fields(&mut self, key: SessionKey, session: &Session) {
        let Some((version, _)) = self.new_fields.get(&key) else { return };
        let has_ended = self.details(key).row().is_none_or(|row| row.session.state == State::Dead);
        if *version == session.stored_facts().version
            && !has_ended
            && let Some((_, meta)) = self.new_fields.remove(&key)
        {
            self.details_mut(key).profile_mut().meta = meta;
        }
    }

    /// Notes which process owns the session from now on, if any is known.
    pub fn adopt(
        &mut self,
        key: SessionKey,
        session: &Session,
        owner: Option<Process>,
        is_first_scan: bool,
    ) {
        let uid = self.details(key).profile().proxy_for.unwrap_or(self.uid);
        let known = owner.map(|process| {
            let is_visible = process::is_visible_to(process.pid, uid);
            let cgroup = match self.found_holders.get(&key) {
                _ if !is_visible => None,
                Some(holder) if holder.process == process => holder.cgroup.clone(),
                _ => process::cgroup(process.pid),
            };
            KnownOwner { process, earlier_view: None, foreign: !is_visible, cgroup }
        });
        let trees = self.trees.clone();
        let details = self.details_mut(key);
        details.set_owner(known, session.kind() == Kind::Claim, &trees);
        // A session that is older than the monitor is as old as its owner, as far as anyone can tell.
        if let Some(owner) = owner
            && (is_first_scan || session.kind() == Kind::Process)
            && details.row().is_none()
        {
            details.began = process::started(owner).as_millis() as u64;
        }
    }

    /// Logs `alive`, or with a doubt `indeterminate`, if that is news.
    pub fn announce(&mut self, key: SessionKey, session: &Session, doubt: Option<Doubt>) {
        let holder = self.found_holders.remove(&key);
        self.details_mut(key).note_announcement(doubt.is_none());
        if session.evidence().is_some_and(|evidence| evidence.owner == Some(Liveness::Runs)) {
            self.details_mut(key).read_owner(session.uid(), holder);
        }
        let state = if doubt.is_some() { State::Indeterminate } else { State::Alive };
        let row = self.make_row(key, session, state, doubt.map(|doubt| shared(doubt.name())));
        match self.details(key).row() {
            Some(earlier) if **earlier == row => {}
            Some(earlier) if !is_news(&earlier.session, &row.session) => self.store_row(key, row),
            _ => self.record(key, row, |view| appearance(view, doubt)),
        }
    }

    /// Logs `stuck`, which says that the session has been indeterminate for too long.
    pub fn announce_stuck(&mut self, key: SessionKey, session: &Session) {
        if let Some(row) = self.remake_row(key, session) {
            self.record(key, row, |view| Event::Stuck {
                reason: view.reason_label(),
                since: view.since,
            });
        }
    }

    /// Logs `unresponsive` or `responsive`, if that is news.
    pub fn announce_symptom(
        &mut self,
        key: SessionKey,
        session: &Session,
        symptom: Option<Symptom>,
    ) {
        if self.details(key).row().is_none_or(|row| row.session.unresponsive == symptom) {
            return;
        }
        let Some(mut row) = self.remake_row(key, session) else { return };
        row.session.unresponsive = symptom;
        self.record(key, row, |view| match symptom {
            Some(symptom) => Event::Unresponsive {
                reason: label(symptom),
                detail: symptom.explanation(),
                context: view.context(),
            },
            None => Event::Responsive {},
        });
    }

    /// Logs `dead` or `withdrawn`. Returns whether an `exited` event may follow, which needs `may_wait`,
    /// an owner that the user may learn about, and an outcome that is still unknown.
    pub fn announce_ending(
        &mut self,
        key: SessionKey,
        session: &Session,
        ending: Ending,
        may_wait: bool,
    ) -> bool {
        let reason = match ending {
            Ending::Dead(death) => death.into(),
            Ending::Withdrawn(_) => WITHDRAWN,
        };
        let mut row = self.make_row(key, session, State::Dead, Some(shared(reason)));
        let details = self.details(key);
        let profile = details.profile();
        let has_exited = matches!(ending, Ending::Dead(Death::ProcessExit | Death::FoundDead));
        if matches!(ending, Ending::Dead(_)) && profile.failure.is_some() {
            row.session.set_exit(profile.failure.clone());
        } else if has_exited && profile.visible_owner().is_some() {
            row.session.set_exit(details.dying().and_then(|dying| dying.exit.cause(&self.trees)));
        }
        let event = ending_event(ending, &row.session, details);
        let waits = may_wait && row.session.outcome.is_none() && profile.visible_owner().is_some();

        let Some(mut store) = self.lock_store() else { return false };
        let row = store.record(row, |_| event);
        if waits {
            store.open_exit_wait(&row.session);
        }
        drop(store);
        self.details_mut(key).set_row(row);
        waits
    }

    /// Logs `exited` if the owner has exited. Either way, it wakes the requests that wait for that
    /// event.
    pub fn end_exit_wait(&mut self, key: SessionKey, has_exited: bool) {
        let details = self.details(key);
        let Some(ended) = details.row() else { return };
        let cause = details.dying().and_then(|dying| dying.exit.cause(&self.trees));
        let mut store = self.event_store.lock();
        store.close_exit_wait(&ended.session);
        if has_exited
            && !self.pool.is_abandoned()
            && let Some(row) = store.record_exit(&ended.session, cause)
        {
            drop(store);
            self.details_mut(key).set_row(row);
        }
    }

    /// Stores a session again, with no event, if it has been announced.
    pub fn store(&mut self, key: SessionKey, session: &Session) {
        if let Some(row) = self.remake_row(key, session) {
            self.store_row(key, row);
        }
    }

    /// Stores that no later run of the monitor has anything left to do for this session.
    pub fn finish(&mut self, key: SessionKey) {
        if let Some(row) = self.details(key).row() {
            let mut row = Row::clone(row);
            row.memory.finish();
            self.store_row(key, row);
        }
    }

    pub fn log_removed(&self, file: &LoggedFile, origin: Origin) {
        let dying = file.session.and_then(|key| self.details(key).dying());
        let by = match origin {
            Origin::Operator => dying.and_then(|dying| dying.operator.clone()),
            Origin::Autonomous => None,
        };
        let path = ShownPath(as_path(&file.path).into());
        let event = Event::Removed { path, kind: label(file.kind), origin: label(origin), by };
        let about = self.about(file.session);
        let Some(mut store) = self.lock_store() else { return };
        store.note(Some(&about), &event);
        if file.kind == FileKind::Record
            && let Some((_, reported)) = dying.and_then(|dying| dying.first_report)
        {
            store.observe_delay(&about, self.last_retraction.saturating_sub(reported));
        }
    }

    pub fn log_kept(
        &self,
        file: &LoggedFile,
        why: KeepReason,
        cause: Option<&str>,
        registry: &Registry,
    ) {
        let mut detail = cause.map_or_else(|| why.explanation(), str::to_owned);
        if why == KeepReason::DryRun && file.kind == FileKind::Record && registry.lock_directory {
            detail += "; its directory would go too, with every file in it";
        }
        let path = ShownPath(as_path(&file.path).into());
        let event = Event::Kept { path, kind: label(file.kind), reason: label(why.name()), detail };
        if let Some(mut store) = self.lock_store() {
            store.note(Some(&self.about(file.session)), &event);
        }
    }

    /// Returns whom an event concerns. Without an announced session, that is only the user.
    fn about(&self, key: Option<SessionKey>) -> About {
        match key.and_then(|key| self.details(key).row()) {
            Some(row) => row.session.about(),
            None => About { registry: self.registry.clone(), uid: self.uid, ..About::default() },
        }
    }

    fn make_row(
        &mut self,
        key: SessionKey,
        session: &Session,
        state: State,
        reason: Option<ArcStr>,
    ) -> Row {
        self.accept_new_fields(key, session);
        row::make(&self.registry, session, self.details(key), state, reason)
    }

    /// Makes a new row with the state that the last one had.
    fn remake_row(&mut self, key: SessionKey, session: &Session) -> Option<Row> {
        let View { state, reason, .. } = &self.details(key).row()?.session;
        Some(self.make_row(key, session, *state, reason.clone()))
    }

    /// Stores the row and logs an event. `store_row` stores one with no event.
    fn record(&mut self, key: SessionKey, row: Row, event: impl FnOnce(&View) -> Event) {
        let recorded = self.lock_store().map(|mut store| store.record(row, event));
        if let Some(row) = recorded {
            self.details_mut(key).set_row(row);
        }
    }

    fn store_row(&mut self, key: SessionKey, row: Row) {
        let stored = self.lock_store().map(|mut store| store.remember(row));
        if let Some(row) = stored {
            self.details_mut(key).set_row(row);
        }
    }

    /// Returns `None` once the monitor has given up on this worker, whose sessions are then no longer
    /// its own.
    fn lock_store(&self) -> Option<MutexGuard<'_, LockedEventStore>> {
        let store = self.event_store.lock();
        if self.pool.is_abandoned() { None } else { Some(store) }
    }
}

/// A new state, reason or pid is worth an event. Other changes are only stored.
fn is_news(earlier: &View, now: &View) -> bool {
    earlier.state != now.state || earlier.reason != now.reason || earlier.pid != now.pid
}

fn appearance(view: &View, doubt: Option<Doubt>) -> Event {
    let appearance = Appearance {
        reason: doubt.map(Doubt::name).map(label),
        detail: doubt.map(Doubt::explanation),
        predecessor: view.predecessor.map(u64::from),
        endpoint: view.endpoint.clone(),
        record: view.record.clone(),
        meta: view.meta.clone(),
        cwd: view.cwd.clone(),
        started: view.started,
        slot: view.slot,
    };
    if doubt.is_some() { Event::Indeterminate(appearance) } else { Event::Alive(appearance) }
}

fn ending_event(ending: Ending, view: &View, details: &Details) -> Event {
    let dying = details.dying();
    match ending {
        Ending::Dead(death) => {
            let now = clock(ClockId::Boottime).as_millis() as u64;
            let lifetime_ms = if death == Death::FoundDead {
                None
            } else {
                Some(now.saturating_sub(details.began))
            };
            let first_report = dying.and_then(|dying| dying.first_report);
            Event::Dead {
                reason: label(death),
                source: Some(label(first_report.map_or(Source::Probe, |(source, _)| source))),
                exit: view.exit.clone(),
                outcome: view.outcome,
                lifetime_ms,
                cgroup: details.profile().visible_owner().and_then(|owner| owner.cgroup.clone()),
                context: view.context(),
            }
        }
        Ending::Withdrawn(why) => {
            let by = match why {
                Withdrawal::Reaped => dying.and_then(|dying| dying.operator.clone()),
                _ => None,
            };
            Event::Withdrawn { reason: label(why), by, context: view.context() }
        }
    }
}
