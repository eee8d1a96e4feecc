//! The periodic probe: the only source that needs nothing, and the backstop for all the others.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    path::Path,
    time::{Duration, Instant},
};

use presenced_core::{Input, Liveness, Moment};

use super::{
    Stage, Worker,
    agenda::{Job, Timer},
    surveys::LockWatcher,
    tracked::Tracked,
};
use crate::{
    evidence::{process, socket::Prober},
    sources::Key,
    sys::{
        self,
        dir::{Dir, DirId},
        identity::{self, as_user},
        raw,
    },
};

const COVERED: Duration = Duration::from_secs(30);
const UNCOVERED: Duration = Duration::from_secs(1);
/// Sessions checked between two looks at the sources.
const BATCH: usize = 32;

pub struct Sweeps {
    /// Sessions whose end no source would report.
    uncovered: BTreeSet<Key>,
    last_full: Instant,
    last_scan: Instant,
    last_locks: Instant,
    /// A session is new, and its program may lock the record only after writing it.
    pub recheck_locks: bool,
    batches_left: usize,
}

impl Sweeps {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            uncovered: BTreeSet::new(),
            last_full: now,
            last_scan: now,
            last_locks: now,
            recheck_locks: false,
            batches_left: 0,
        }
    }

    pub fn classify(&mut self, Tracked { session, watches, key, .. }: &Tracked) {
        match session.needs_polling(watches.sees_exit(), watches.sees_close()) {
            true => _ = self.uncovered.insert(*key),
            false => self.forget(*key),
        }
    }

    pub fn forget(&mut self, key: Key) {
        self.uncovered.remove(&key);
    }
}

impl Worker {
    pub(super) fn schedule_sweep(&mut self) {
        self.after(self.settings.sweep_interval.unwrap_or(UNCOVERED), Timer::Sweep);
    }

    pub(super) fn sweep(&mut self) {
        self.schedule_sweep();
        if self.sweeps.batches_left > 0 || self.stage == Stage::Scanning {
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
        keys.chunks(BATCH).for_each(|batch| self.agenda.push(Job::Check(batch.to_vec())));
        if (is_full || self.sweeps.recheck_locks) && self.sweeps.last_locks.elapsed() >= UNCOVERED {
            self.look_for_locks();
        }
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

    /// Taking a lock is no event, and it can be seen only while it is held.
    fn look_for_locks(&mut self) {
        (self.sweeps.last_locks, self.sweeps.recheck_locks) = (Instant::now(), false);
        for tracked in
            self.sessions.iter().filter(|t| t.session.holds_path() && !t.session.is_lock_file())
        {
            if let Some(file) = tracked.file {
                self.surveys.ask_locks(LockWatcher::Sweep(tracked.key), file, &mut self.agenda);
            }
        }
    }

    fn tidy(&mut self) {
        identity::refresh_groups();
        if let Some(probes) = &self.services.sources.probes {
            probes.check_for_drops();
        }
        self.agenda.shrink();
        raw::release_memory();
    }

    /// Confirms the living with as few calls as possible, and gives any other a full look.
    pub(super) fn check(&mut self, keys: &[Key]) {
        self.sweeps.batches_left -= 1;
        let sessions: Vec<&Tracked> =
            keys.iter().filter_map(|key| self.sessions.get(*key)).collect();
        let (mut confirmed, now) = (Vec::new(), sys::now());
        for group in sessions.chunk_by(|a, b| a.uid == b.uid && socket_dir(a) == socket_dir(b)) {
            let living: Vec<_> =
                group.iter().filter(|tracked| owner_still_runs(tracked, now)).collect();
            let Some(dir) = socket_dir(group[0]) else {
                confirmed.extend(living.iter().map(|tracked| tracked.key));
                continue;
            };
            let _ = as_user(group[0].uid, || {
                let (dir, prober) = (Dir::open(Path::new(dir))?, Prober::new()?);
                let is_bound = |tracked: &Tracked| {
                    let name = tracked.endpoint().and_then(Path::file_name);
                    name.zip(tracked.session.socket())
                        .is_some_and(|(name, id)| prober.confirms(&dir, name, id))
                };
                confirmed.extend(
                    living.iter().filter(|tracked| is_bound(tracked)).map(|tracked| tracked.key),
                );
                Ok(())
            });
        }
        // A doubt is searched anew only after many times what the last search took.
        let may_survey = self.surveys.has_rested();
        for &key in keys.iter().filter(|key| !confirmed.contains(key)) {
            if may_survey {
                self.tell_in_turn(key, Input::Recheck)
            } else {
                self.agenda.queue_look(key)
            }
        }
    }
}

/// The kernel finds a socket by walking one of 256 lists, picked by its file's inode number.
/// Probing one list's sockets together keeps that list in the cache.
fn probe_order(tracked: &Tracked) -> Option<(DirId, u8)> {
    Some((tracked.place.as_ref()?.0.dir(), tracked.session.socket()?.inode as u8))
}

fn socket_dir(tracked: &Tracked) -> Option<&OsStr> {
    tracked.endpoint()?.parent().map(Path::as_os_str)
}

fn owner_still_runs(tracked: &Tracked, now: Moment) -> bool {
    let has_socket = tracked.endpoint().is_some();
    tracked.session.allows_quick_check(now)
        && match tracked.session.owner() {
            None => has_socket,
            Some(owner) if !tracked.watches.sees_exit() => {
                process::check(owner).0 == Liveness::Runs
            }
            // Its pid cannot be reused without the watch firing, so no start time need be read.
            Some(owner) => has_socket || process::is_over(owner.pid) == Ok(false),
        }
}
