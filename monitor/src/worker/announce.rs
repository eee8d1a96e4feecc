//! Telling the journal what a look concluded.

use std::{path::Path, sync::Arc};

use rustix::time::ClockId;

use super::{Timer, Worker, reclaim::Ending, session::Session};
use crate::{
    events::{About, Actor, Appearance, Row, Time, View, What, exit::Exit},
    reaper::{FileKind, Keep, Origin},
    registry::Role,
    sources::{Key, Source},
    sys::clock,
    text::ShownPath,
    verdict::{Reason, State},
};

impl Worker {
    /// Logs `alive`, or with a reason `indeterminate`, if that is news.
    pub(super) fn announce(&mut self, session: &mut Session, reason: Option<Reason>) {
        if session.is_quiet() {
            return;
        }
        let state = if reason.is_some() { State::Indeterminate } else { State::Alive };
        session.stuck &= reason.is_some();
        let row = session.to_row(&self.registry.name, state, reason.map(Reason::name));
        let headline = |row: &Row| (row.session.state, row.session.reason.clone(), row.session.pid);
        session.row = Some(match session.row.as_deref() {
            Some(earlier) if *earlier == row => return,
            Some(earlier) if headline(earlier) == headline(&row) => {
                self.shared.journal.lock().remember(row)
            }
            _ => self.shared.journal.lock().record(row, |view| {
                let appearance = Appearance {
                    reason: reason.map(Reason::name),
                    detail: reason.map(Reason::explanation),
                    predecessor: view.predecessor,
                    endpoint: view.endpoint.clone(),
                    record: view.record.clone(),
                };
                if reason.is_some() {
                    What::Indeterminate(appearance)
                } else {
                    What::Alive(appearance)
                }
            }),
        });
    }

    pub(super) fn announce_ending(
        &mut self,
        session: &mut Session,
        ending: Ending,
        by: Option<&Actor>,
    ) {
        if session.is_quiet() {
            return;
        }
        let (reason, what) = match ending {
            Ending::Dead(reason) => (reason.name(), death(session, reason)),
            Ending::Withdrawn(reason) => ("withdrawn", What::Withdrawn { reason, by: by.cloned() }),
        };
        let row = session.to_row(&self.registry.name, State::Dead, Some(reason));
        session.row = Some(self.shared.journal.lock().record(row, |_| what));
    }

    pub(super) fn report_stuck(&mut self, key: Key) {
        let Some(session) = self.sessions.get_mut(key).filter(|session| !session.stuck) else {
            return;
        };
        let since = session.trouble.as_ref().and_then(|trouble| trouble.indeterminate_since);
        let row = session.row.as_deref().filter(|row| row.session.state == State::Indeterminate);
        let Some((since, row)) = since.zip(row) else { return };
        let left = self.settings.stuck_after.saturating_sub(since.elapsed());
        if !left.is_zero() {
            self.after(left, Timer::Stuck(key));
            return;
        }
        let mut row = row.clone();
        (row.memory.stuck, session.stuck) = (true, true);
        let stuck = |view: &View| What::Stuck { reason: view.reason.clone(), since: view.since };
        session.row = Some(self.shared.journal.lock().record(row, stuck));
    }

    pub(super) fn log_kept(
        &self,
        about: &About,
        path: &Arc<Path>,
        kind: FileKind,
        why: Keep,
        detail: Option<String>,
    ) {
        let detail = detail.unwrap_or_else(|| why.explanation());
        let kept = What::Kept { path: ShownPath(path.clone()), kind, reason: why.into(), detail };
        self.shared.journal.lock().note(Some(about), &kept);
    }

    pub(super) fn log_removed(
        &self,
        about: &About,
        path: &Arc<Path>,
        kind: FileKind,
        by: Option<&Actor>,
    ) {
        let origin = if by.is_some() { Origin::Operator } else { Origin::Autonomous };
        let removed =
            What::Removed { path: ShownPath(path.clone()), kind, origin, by: by.cloned() };
        self.shared.journal.lock().note(Some(about), &removed);
    }

    /// Lets go of a session that has ended and has no files left to deal with.
    pub(super) fn retire(&mut self, session: Box<Session>) {
        if let Some(row) = &session.row {
            let mut row = Row::clone(row);
            row.memory.finished = Some(Time::now());
            self.shared.journal.lock().remember(row);
        }
        // A socket that it leaves behind may be a stray from now on.
        let is_settled = session.has(|t| t.socket_done && t.kept_socket != Some(Keep::Successor));
        let endpoint =
            session.claim.endpoint.as_ref().filter(|path| !is_settled && **path != session.path);
        let left = endpoint
            .zip(session.place.as_ref())
            .and_then(|(path, (place, _))| self.tree.socket_path(path, *place));
        self.forget(session);
        left.into_iter().for_each(|path| self.queue_file(path, Role::Socket));
    }

    /// Lets go of a session that is no longer ours to watch.
    pub(super) fn abandon(&mut self, session: Box<Session>) {
        if let Some(row) = &session.row {
            self.shared.journal.lock().abandon(row);
        }
        self.forget(session);
    }

    fn forget(&mut self, mut session: Box<Session>) {
        self.watcher.unwatch(session.key, std::mem::take(&mut session.watches));
        self.sweeps.forget(session.key);
        self.sessions.forget(&mut session);
    }
}

fn death(session: &Session, reason: Reason) -> What {
    let trouble = session.trouble.as_deref();
    let owner = session.owner.as_ref().filter(|owner| !owner.foreign);
    let exit =
        trouble.filter(|_| owner.is_some() && reason != Reason::SocketClosed).and_then(|trouble| {
            trouble
                .exit
                .as_deref()
                .map(Exit::from_probe)
                .or(trouble.wait_status.map(Exit::from_status))
        });
    let lifetime = clock(ClockId::Boottime).saturating_sub(session.began);
    What::Dead {
        reason: reason.name(),
        source: trouble
            .and_then(|trouble| trouble.wake)
            .map_or(Source::Probe, |(source, _)| source),
        exit,
        lifetime_ms: (reason != Reason::FoundDead).then_some(lifetime.as_millis() as u64),
        cgroup: owner.and_then(|owner| owner.cgroup.clone()),
    }
}
