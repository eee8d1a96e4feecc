//! The periodic probe: the only source that needs nothing, and the backstop for all the others.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    path::Path,
    time::{Duration, Instant},
};

use super::{Job, Timer, Worker, session::Session};
use crate::{
    evidence::{process, socket::Prober},
    sources::Key,
    sys::{
        dir::{Dir, DirId},
        identity::{self, as_user},
        raw,
    },
    verdict::{Endpoint, Owner, State},
};

const COVERED: Duration = Duration::from_secs(30);
const UNCOVERED: Duration = Duration::from_secs(1);
/// Sessions checked between two looks at the sources.
const BATCH: usize = 32;
/// Doubts are surveyed again only after this many times what the last survey took.
const SURVEY_REST: u32 = 100;

pub struct Sweeps {
    /// Sessions whose end no source would report.
    uncovered: BTreeSet<Key>,
    last_full: Instant,
    last_scan: Instant,
    next: Option<Instant>,
    next_survey: Instant,
    batches_left: usize,
}

impl Sweeps {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            uncovered: BTreeSet::new(),
            last_full: now,
            last_scan: now,
            next: None,
            next_survey: now,
            batches_left: 0,
        }
    }

    pub fn classify(&mut self, session: &Session) {
        let covered = match session.evidence.map(|evidence| evidence.endpoint) {
            _ if session.inquiring => true,
            // Only a change to its files, which is an event, can free them.
            Some(endpoint) if session.life.has_ended() => {
                matches!(endpoint, Endpoint::None | Endpoint::Unbound | Endpoint::Missing)
            }
            _ if session.state() == Some(State::Indeterminate) => false,
            Some(Endpoint::None) => session.watches.sees_exit(),
            _ => session.watches.sees_close(),
        };
        match covered {
            true => self.forget(session.key),
            false => drop(self.uncovered.insert(session.key)),
        }
    }

    pub fn forget(&mut self, key: Key) {
        self.uncovered.remove(&key);
    }

    pub fn surveyed(&mut self, took: Duration) {
        self.next_survey = Instant::now() + (took * SURVEY_REST).min(COVERED);
    }
}

impl Worker {
    pub(super) fn schedule_sweep(&mut self) {
        self.sweeps.next =
            Some(self.after(self.settings.sweep_interval.unwrap_or(UNCOVERED), Timer::Sweep));
    }

    pub(super) fn sweep(&mut self, due: Instant) {
        if self.sweeps.next != Some(due) {
            return;
        }
        self.schedule_sweep();
        if self.sweeps.batches_left > 0 || self.first_scan {
            return;
        }
        let is_full =
            self.settings.sweep_interval.is_some() || self.sweeps.last_full.elapsed() >= COVERED;
        let mut keys = if is_full {
            self.sessions.keys()
        } else {
            self.sweeps.uncovered.iter().copied().collect()
        };
        keys.sort_by_cached_key(|key| self.sessions.get(*key).and_then(probe_order));
        self.sweeps.batches_left = keys.len().div_ceil(BATCH);
        self.jobs.extend(keys.chunks(BATCH).map(|batch| Job::Check(batch.to_vec())));
        self.flaws.failed_reads().into_iter().for_each(|(path, role)| self.queue_file(path, role));

        if self.sweeps.last_full.elapsed() >= COVERED {
            self.sweeps.last_full = Instant::now();
            self.tidy();
        }
        let relieved = self.lift_refusals();
        let since_scan = self.sweeps.last_scan.elapsed();
        if since_scan >= COVERED || relieved || (since_scan >= UNCOVERED && self.tree.is_blind()) {
            self.sweeps.last_scan = Instant::now();
            self.scan(relieved);
        }
    }

    fn tidy(&mut self) {
        identity::refresh_groups();
        if let Some(probes) = &self.shared.sources.probes {
            probes.check_for_drops();
        }
        for key in self.sweeps.uncovered.clone() {
            if let Some(session) =
                self.sessions.get_mut(key).filter(|s| s.life.seen_bound && s.lacks_holder())
            {
                session.findings.searches = 0;
                self.queue_look(key);
            }
        }
        self.timers.shrink_to_fit();
        raw::release_memory();
    }

    /// Confirms the living with as few calls as possible, and gives any other a full look.
    pub(super) fn check(&mut self, keys: &[Key]) {
        self.sweeps.batches_left -= 1;
        let sessions: Vec<&Session> =
            keys.iter().filter_map(|key| self.sessions.get(*key)).collect();
        let mut confirmed = Vec::new();
        for group in sessions.chunk_by(|a, b| a.uid == b.uid && socket_dir(a) == socket_dir(b)) {
            let living: Vec<_> = group.iter().filter(|session| owner_still_runs(session)).collect();
            let Some(dir) = socket_dir(group[0]) else {
                confirmed.extend(living.iter().map(|session| session.key));
                continue;
            };
            let _ = as_user(group[0].uid, || {
                let (dir, prober) = (Dir::open(Path::new(dir))?, Prober::new()?);
                let is_bound = |session: &Session| {
                    let name = session.claim.endpoint.as_ref().and_then(|path| path.file_name());
                    name.zip(session.socket)
                        .is_some_and(|(name, id)| prober.confirms(&dir, name, id))
                };
                confirmed.extend(
                    living.iter().filter(|session| is_bound(session)).map(|session| session.key),
                );
                Ok(())
            });
        }
        let may_survey = Instant::now() >= self.sweeps.next_survey;
        for &key in keys.iter().filter(|key| !confirmed.contains(key)) {
            if let Some(session) = self.sessions.get_mut(key).filter(|_| may_survey) {
                session.doubt_findings();
            }
            self.queue_look(key);
        }
    }
}

/// The kernel finds a socket by walking one of 256 lists, picked by its file's inode number.
/// Probing one list's sockets together keeps that list in the cache.
fn probe_order(session: &Session) -> Option<(DirId, u8)> {
    Some((session.place.as_ref()?.0.dir(), session.socket?.inode as u8))
}

fn socket_dir(session: &Session) -> Option<&OsStr> {
    session.claim.endpoint.as_ref()?.parent().map(Path::as_os_str)
}

fn owner_still_runs(session: &Session) -> bool {
    let was_alive =
        session.trouble.is_none() && (session.is_quiet() || session.state() == Some(State::Alive));
    was_alive
        && match session.process() {
            None => session.claim.endpoint.is_some(),
            Some(owner) if !session.watches.sees_exit() => owner.check().0 == Owner::Runs,
            // Its pid cannot be reused without the watch firing, so no start time need be read.
            Some(owner) => {
                session.claim.endpoint.is_some() || process::is_over(owner.pid) == Ok(false)
            }
        }
}
