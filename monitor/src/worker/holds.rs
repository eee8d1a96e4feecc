//! Retracted files during their hold, and those that an interrupted removal left behind.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Job, Timer, Worker, session::Session};
use crate::{
    events::{About, Actor, Kind},
    reaper::{FileKind, HOLD, Held, Keep, Outcome, Permit},
    registry::{Role, record::RecordFile},
    sys::{
        dir::{Dir, is_absent},
        identity::as_user,
    },
};

const RETRY: Duration = Duration::from_secs(30);

pub struct Hold {
    pub about: About,
    file: Held,
    companions: Vec<Held>,
    until: Instant,
    failed: bool,
}

impl Worker {
    pub(super) fn hold(&mut self, file: Held, about: About) {
        let until = self.after(HOLD, Timer::Hold(file.hidden.clone()));
        self.holds.insert(
            file.hidden.clone(),
            Hold { about, file, companions: Vec::new(), until, failed: false },
        );
    }

    pub(super) fn retract_companions(
        &mut self,
        session: &Session,
        hold: &Path,
        permit: &Permit,
        by: Option<&Actor>,
    ) {
        if session.kind != Kind::Record {
            return;
        }
        let about = session.about(&self.registry.name);
        for path in self.registry.clone().companions_of(&session.path).map(Arc::<Path>::from) {
            let outcome = match as_user(session.uid, || RecordFile::open(&path)) {
                Ok(file) if file.is_regular() && file.stat.st_uid == session.uid => {
                    permit.retract(&path, &file, FileKind::Companion)
                }
                Err(error) if !is_absent(error) => Outcome::Failed(error),
                _ => Outcome::Vanished,
            };
            match outcome {
                Outcome::Done(held) => {
                    self.log_removed(&about, &path, FileKind::Companion, by);
                    if let Some(hold) = self.holds.get_mut(hold) {
                        self.held_companions.insert(held.hidden.clone());
                        hold.companions.push(held);
                    }
                }
                other => self.report(&about, &path, FileKind::Companion, other),
            }
        }
    }

    /// A file with one of our hidden names was written to, or turned up in a listing.
    pub(super) fn hidden_file_seen(&mut self, hidden: Arc<Path>, listed: bool) {
        if let Some(key) = self.sessions.at_path(&hidden) {
            self.queue_look(key);
        } else if let Some(hold) = self.holds.get(&hidden) {
            if hold.file.is_unchanged() == Ok(false) {
                self.undo_hold(&hidden);
            }
        } else if listed && !self.held_companions.contains(&hidden) {
            self.resume(hidden);
        }
    }

    /// Finishes or undoes a removal that a crash cut short.
    fn resume(&mut self, hidden: Arc<Path>) {
        let Ok(stat) = Dir::containing(&hidden).and_then(|(dir, name)| dir.stat_of(name)) else {
            return;
        };
        let permit = self.policy().permit_to_finish(stat.st_uid);
        let Some(file) = permit.ok().and_then(|permit| permit.resume(hidden.clone())) else {
            return;
        };
        let (about, original) = (self.about_user(stat.st_uid), file.original());
        // One that cannot be read is put back too, to be judged like any other file.
        if file.is_unchanged() != Ok(true) {
            return self.report(&about, &original.unwrap_or(hidden), file.kind, file.put_back());
        }
        let key = original
            .filter(|path| path.symlink_metadata().is_err())
            .and_then(|path| self.sessions.at_path(&path));
        if let Some(session) =
            key.and_then(|key| self.sessions.get_mut(key)).filter(|s| s.uid == stat.st_uid)
        {
            let trouble = session.trouble();
            (trouble.retracted, trouble.hold) = (true, Some(hidden));
        }
        self.hold(file, about);
    }

    /// Puts a record back, with its companions.
    pub(super) fn undo_hold(&mut self, hidden: &Path) {
        let Some(Hold { about, file, companions, .. }) = self.holds.remove(hidden) else { return };
        self.report(
            &about,
            &file.original().unwrap_or(file.hidden.clone()),
            file.kind,
            file.put_back(),
        );
        self.release(&about, companions, true);
    }

    pub(super) fn end_hold(&mut self, hidden: &Arc<Path>) {
        let Some(mut hold) = self.holds.remove(hidden) else { return };
        let outcome = hold.file.finish();
        let original = hold.file.original().unwrap_or(hidden.clone());
        if let Outcome::Failed(error) = outcome {
            if !std::mem::replace(&mut hold.failed, true) {
                self.log_kept(&hold.about, hidden, hold.file.kind, Keep::RemoveFailed(error), None);
            }
            self.after(RETRY, Timer::Hold(hidden.clone()));
            self.holds.insert(hidden.clone(), hold);
            return;
        }
        // A successor that has the record's name may have written the companions just before it.
        let has_successor = !hold.companions.is_empty() && original.symlink_metadata().is_ok();
        self.report(&hold.about, &original, hold.file.kind, outcome);
        self.release(&hold.about, hold.companions, has_successor);
    }

    fn release(&mut self, about: &About, companions: Vec<Held>, put_back: bool) {
        for companion in companions {
            self.held_companions.remove(&companion.hidden);
            let outcome = match put_back.then(|| companion.put_back()) {
                // The successor has written its own.
                None | Some(Outcome::Detached(_)) => companion.finish(),
                Some(outcome) => outcome,
            };
            self.report(
                about,
                &companion.original().unwrap_or(companion.hidden),
                FileKind::Companion,
                outcome,
            );
        }
    }

    /// Logs an outcome that left the file in being.
    fn report<T>(&mut self, about: &About, path: &Arc<Path>, kind: FileKind, outcome: Outcome<T>) {
        match outcome {
            Outcome::Done(_) | Outcome::Vanished => {}
            Outcome::Successor => self.log_kept(about, path, kind, Keep::Successor, None),
            Outcome::Detached(hidden) => self.detach(about, hidden, kind),
            Outcome::Failed(error) => {
                self.log_kept(about, path, kind, Keep::RemoveFailed(error), None)
            }
        }
    }

    /// Keeps a file that cannot go back, and watches it until it is proven dead.
    pub(super) fn detach(&mut self, about: &About, hidden: Arc<Path>, kind: FileKind) {
        self.log_kept(about, &hidden, kind, Keep::Detached, None);
        match kind {
            FileKind::Record => self.jobs.push_back(Job::File(hidden, Role::Record)),
            FileKind::Socket => self.jobs.push_back(Job::File(hidden, Role::Socket)),
            _ => {}
        }
    }

    /// Sits out the holds, so that a clean stop leaves nothing of ours behind.
    pub(super) fn finish_holds(&mut self) {
        let mut holds: Vec<_> =
            self.holds.iter().map(|(hidden, hold)| (hold.until, hidden.clone())).collect();
        holds.sort();
        for (until, hidden) in holds {
            std::thread::sleep(until.saturating_duration_since(Instant::now()));
            self.link.set_busy(true);
            self.end_hold(&hidden);
        }
    }
}
