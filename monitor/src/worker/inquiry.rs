//! What a look cannot find out by itself: it asks, and a survey answers for many sessions at once.

use std::time::{Duration, Instant, SystemTime};

use rustix::time::ClockId;

use super::{Job, Worker, gather::Sight, session::Session};
use crate::{
    events::Kind,
    evidence::{
        holder::Wanted,
        process::tick_ns,
        socket::SocketId,
        survey::{Answer, Naming, Question, Resolved},
    },
    registry::record::Stamp,
    sources::Key,
    sys::{self, clock},
    verdict::{Endpoint, Evidence, Owner, Reason},
};

/// A holder can slip through one search by forking at the right moment.
const SEARCHES: u8 = 2;
/// How long an `owner_env` record may be ahead of the process that it announces.
const SPAWN_LAG: Duration = Duration::from_secs(3);
/// How long a survey works before it lets hints through.
const SLICE: Duration = Duration::from_micros(100);

/// A question, and the versions of the files that it is about.
pub struct Inquiry {
    subject: Subject,
    question: Question,
}

#[derive(Clone, Copy)]
struct Subject {
    key: Key,
    stamp: Option<Stamp>,
    socket: Option<SocketId>,
    /// The owner may be yet to start, so finding none proves nothing.
    early: bool,
}

impl Session {
    /// Forgets the answers that time may have changed.
    pub fn doubt_findings(&mut self) {
        let findings = &mut self.findings;
        (findings.ownerless, findings.shadowed, findings.abandoned) = (None, None, None);
    }

    pub fn wants_another_search(&self) -> bool {
        self.lacks_holder() && self.findings.searches < SEARCHES
    }

    pub fn lacks_holder(&self) -> bool {
        self.holder.is_none_or(|holder| holder.descriptor.is_none())
    }
}

impl Worker {
    /// Completes the evidence from earlier answers. Returns true if it has to ask instead.
    pub(super) fn inquire(&mut self, session: &mut Session, sight: &mut Sight) -> bool {
        if sight.evidence.distrust.is_some() {
            return false;
        }
        let question = Question {
            uid: session.uid,
            owner: self.ask_for_owner(session, sight),
            holder: ask_for_holder(session, sight),
            shadowed: ask_if_shadowed(session, sight),
            abandoned: self.ask_if_abandoned(session, sight),
        };
        if question.is_empty() {
            return false;
        }
        if !std::mem::replace(&mut session.inquiring, true) {
            let is_fresh = sight.record.as_ref().is_some_and(|record| {
                let written = SystemTime::UNIX_EPOCH
                    + Duration::from_secs(record.stat.st_mtime.max(0) as u64);
                !written.elapsed().is_ok_and(|age| age > SPAWN_LAG)
            });
            let early = session.claim.starting
                || (is_fresh && clock(ClockId::Boottime) < session.began + SPAWN_LAG);
            if self.inquiries.is_empty() {
                self.jobs.push_back(Job::Survey);
            }
            let subject =
                Subject { key: session.key, stamp: session.parsed, socket: session.socket, early };
            self.inquiries.push(Inquiry { subject, question });
        }
        true
    }

    fn ask_for_owner(&self, session: &Session, sight: &Sight) -> Option<Naming> {
        let Evidence { owner, named, .. } = sight.evidence;
        // A record that was rewritten as its owner ended may be a successor's, with the same pid.
        let rewritten = sight.record.as_ref().is_some_and(|record| record.stamp != session.vouched);
        let is_open = match session.owner {
            None if session.life.has_ended() => rewritten,
            None => session.findings.ownerless.is_none() && session.has_record(),
            Some(_) => owner.has_ended() && rewritten,
        };
        (named && is_open && session.kind != Kind::Claim).then(|| match session.claim.pid {
            Some(pid) => {
                let holder = session.holder.and_then(|holder| {
                    holder.descriptor.filter(|d| d.socket() == Some(holder.socket))
                });
                Naming::Pid {
                    pid,
                    start_time: session.claim.start_time,
                    holder: holder.map(|d| d.process),
                }
            }
            None => Naming::Environment {
                id: session.claim.id.clone(),
                started_after: last_tick_alive(session),
            },
        })
    }

    fn ask_if_abandoned(
        &self,
        session: &Session,
        sight: &mut Sight,
    ) -> Option<std::sync::Arc<std::path::Path>> {
        let Evidence { endpoint, owner, named, .. } = sight.evidence;
        let applies = self.registry.reap_missing
            && endpoint == Endpoint::Missing
            && !named
            && !session.life.has_ended();
        // A holder that has let go of the socket is no longer its owner.
        let let_go = || {
            session
                .holder
                .is_some_and(|h| h.descriptor.is_some_and(|d| d.socket() != Some(h.socket)))
        };
        if !applies || !(owner == Owner::None || (owner == Owner::Runs && let_go())) {
            return None;
        }
        match session.findings.abandoned {
            None => return session.claim.endpoint.clone(),
            Some(Ok(true)) => sight.evidence.endpoint = Endpoint::Abandoned,
            Some(Ok(false)) => {}
            Some(Err(reason)) => sight.evidence.distrust = Some(reason),
        }
        None
    }

    pub(super) fn survey(&mut self) {
        let started = Instant::now();
        let inquiries = std::mem::take(&mut self.inquiries).into_iter();
        let (subjects, questions): (Vec<_>, Vec<_>) =
            inquiries.map(|i| (i.subject, i.question)).unzip();
        let (registry, mut surveyor) = (self.registry.clone(), std::mem::take(&mut self.surveyor));
        let mut sliced = started;
        let mut pause = |worker: &mut Self| {
            if sliced.elapsed() >= SLICE {
                worker.wait(Duration::ZERO);
                worker.serve_hints();
                sliced = Instant::now();
            }
        };
        let answers = surveyor.answer(&registry, &questions, &mut || pause(self));
        self.surveyor = surveyor;
        self.sweeps.surveyed(started.elapsed());
        drop(questions);
        for (subject, answer) in subjects.into_iter().zip(answers) {
            self.with_session(subject.key, |worker, session| {
                session.inquiring = false;
                if (session.parsed, session.socket) == (subject.stamp, subject.socket) {
                    worker.adopt(session, subject, answer);
                }
                worker.examine(session, None)
            });
            pause(self);
        }
    }

    /// Answers every open question now, and those that the answers raise.
    pub(super) fn conclude_inquiries(&mut self) {
        for _ in 0..3 {
            if !self.inquiries.is_empty() {
                self.survey();
            }
        }
    }

    fn adopt(&mut self, session: &mut Session, subject: Subject, answer: Answer) {
        session.findings.shadowed = answer.shadowed.or(session.findings.shadowed);
        session.findings.abandoned = answer.abandoned.or(session.findings.abandoned);
        let had_owner = session.owner.is_some();
        if let Some(resolved) = answer.owner {
            let by_environment = session.claim.pid.is_none();
            adopt_owner(session, resolved, subject.early && by_environment, by_environment);
        }
        if let Some(holder) = answer.holder {
            session.holder = holder;
            let process =
                holder.and_then(|holder| holder.descriptor).map(|descriptor| descriptor.process);
            session.findings.searches =
                if process.is_some() { 0 } else { session.findings.searches + 1 };
            let named = session.claim.pid.is_some()
                || self.registry.owner_env.is_some() && session.has_record();
            let both = process.zip(session.process()).filter(|_| named);
            session.findings.held_by_stranger =
                both.is_some_and(|(holder, owner)| !holder.descends_from(owner));
            if !named && process.is_some() && process != session.process() {
                match had_owner && session.has(|trouble| trouble.rebound) && session.has_record() {
                    true => session.trouble().superseded = true,
                    false => session.set_owner(process),
                }
            }
        }
        // What was there before the monitor is as old as its owner, as far as anyone can tell.
        if let Some(owner) = session.process().filter(|_| self.first_scan && session.row.is_none())
        {
            session.began = Duration::from_nanos(owner.start * tick_ns() as u64);
        }
        if !session.life.has_ended() {
            self.rewatch(session);
        }
    }

    pub(super) fn rewatch(&mut self, session: &mut Session) {
        self.watcher.unwatch(session.key, std::mem::take(&mut session.watches));
        if !session.life.has_ended() {
            session.watches = self.watcher.watch(session.key, session.process(), session.holder);
        }
    }
}

fn adopt_owner(session: &mut Session, resolved: Resolved, early: bool, by_environment: bool) {
    let stamp = session.parsed.unwrap_or(session.vouched);
    // An ended session is asked about only because its record was rewritten.
    match (resolved, session.owner.is_some() || session.life.has_ended()) {
        (Ok(Some(process)), false) => session.set_owner(Some(process)),
        (Ok(None), false) if early => session.findings.ownerless = Some(Err(Reason::OwnerUnknown)),
        (Ok(None), false) => session.findings.ownerless = Some(Ok(())),
        (Err(reason), false) => session.findings.ownerless = Some(Err(reason)),
        // The owner that we knew has ended, and no other has taken its place.
        (Ok(None), true) => session.vouched = stamp,
        (Ok(Some(process)), true) if Some(process) == session.process() => session.vouched = stamp,
        (Err(Reason::OwnerUnknown), true) if by_environment => session.vouched = stamp,
        _ => session.trouble().superseded = true,
    }
}

/// A process that started before this is the old owner's contemporary, not its successor.
fn last_tick_alive(session: &Session) -> Option<u64> {
    let dead_since = session.trouble.as_ref().and_then(|trouble| trouble.dead_since);
    let death = dead_since.map(|since| clock(ClockId::Boottime).saturating_sub(since.elapsed()));
    let death = death.map(|time| (time.as_nanos() as u64 / tick_ns() as u64).saturating_sub(1));
    session.process().map(|owner| death.unwrap_or(owner.start))
}

fn ask_for_holder(session: &mut Session, sight: &Sight) -> Option<Wanted> {
    let Evidence { owner, named, .. } = sight.evidence;
    let file = sight.socket_file().filter(|file| file.bound && !session.life.has_ended())?;
    if owner == Owner::Gone && !named && !session.lacks_holder() {
        (session.holder, session.findings.searches) = (None, 0);
    }
    let is_retry_due = session.has(|t| t.waiting_since.is_some() && t.next_look.is_none());
    let is_due =
        session.findings.searches == 0 || (is_retry_due && session.findings.searches < SEARCHES);
    // An exit is about to settle it, and must not wait for a survey.
    let is_moot = matches!(owner, Owner::Exiting { .. } | Owner::Leaving);
    (session.lacks_holder() && is_due && !is_moot).then(|| Wanted {
        uid: session.uid,
        path: session.claim.endpoint.clone().unwrap_or_else(|| session.path.clone()),
        device: file.stat.st_dev,
        inode: file.stat.st_ino,
        suspect: session.process().map(|process| process.pid).or(session.claim.pid),
    })
}

/// A socket that the probe has ever found bound shows that the probe works there.
fn ask_if_shadowed(session: &Session, sight: &mut Sight) -> Option<std::path::PathBuf> {
    let (dir, _) =
        sight.socket.as_ref().filter(|(_, file)| !file.bound && !session.life.seen_bound)?;
    sight.evidence.distrust = match session.findings.shadowed {
        None => match std::fs::read_link(sys::fd_path(dir)) {
            Ok(real) => return Some(real),
            Err(error) => Some(sys::errno(error).into()),
        },
        Some(Ok(shadowed)) => shadowed.then_some(Reason::OverlayUpper),
        Some(Err(reason)) => Some(reason),
    };
    None
}
