//! One look at one session. Every source, timer and request leads here.

use std::time::{Duration, Instant};

use super::{
    Job, Timer, Worker,
    gather::Sight,
    reclaim::Ending,
    session::{Findings, Session},
};
use crate::{
    events::{Actor, Kind, Withdrawal},
    reaper::{FileKind, Keep},
    registry::Role,
    sources::Key,
    verdict::{Endpoint, Evidence, Owner, Reason, State, Verdict},
};

/// A source can report a close just before the unbind. After this long, it was another socket's.
const UNBIND_LAG: Duration = Duration::from_secs(1);

/// How soon to look again while waiting for something: after half the time waited so far, but no
/// sooner than `floor`. After `limit`, the sweep takes over.
#[derive(Clone, Copy)]
pub struct Backoff {
    floor: Duration,
    limit: Duration,
}

impl Backoff {
    pub const UNBIND: Self = Self { floor: Duration::from_micros(50), limit: Duration::MAX };
    pub const TEARDOWN: Self =
        Self { floor: Duration::from_micros(500), limit: Duration::from_secs(60) };
    pub const DOUBT: Self =
        Self { floor: Duration::from_millis(50), limit: Duration::from_secs(8) };
}

#[derive(PartialEq)]
pub enum Flow {
    Keep,
    /// Nothing is left to do for it.
    Done,
}

impl Worker {
    pub(super) fn look(&mut self, key: Key) {
        self.with_session(key, |worker, session| {
            session.queued = false;
            worker.examine(session, None)
        });
    }

    pub(super) fn with_session(
        &mut self,
        key: Key,
        work: impl FnOnce(&mut Self, &mut Session) -> Flow,
    ) {
        let Some(mut session) = self.sessions.take(key) else { return };
        match work(self, &mut session) {
            Flow::Keep => {
                self.sweeps.classify(&session);
                self.sessions.put_back(session);
            }
            Flow::Done => self.retire(session),
        }
    }

    /// With `operator`, that person's word stands in for the proof that indeterminate lacks.
    pub(super) fn examine(&mut self, session: &mut Session, operator: Option<&Actor>) -> Flow {
        let mut sight = self.gather(session);
        if session.kind == Kind::Stray
            && session
                .place
                .as_ref()
                .is_some_and(|(place, _)| self.sessions.is_named(*place, session.uid))
        {
            return Flow::Done;
        }
        if let Some(loss) = sight.loss.or_else(|| takeover(session, &sight)) {
            return self.lose(session, sight, loss);
        }
        self.take_note(session, &sight);
        if self.inquire(session, &mut sight) {
            return Flow::Keep;
        }
        session.evidence = Some(sight.evidence);
        if session.kind == Kind::Stray
            && sight.evidence.endpoint == Endpoint::Unbound
            && !session.has(|t| t.settled)
        {
            // Its owner may have written a record just before it died.
            self.catch_up_with_tree();
            self.jobs.push_back(Job::Settle(session.key));
            return Flow::Keep;
        }
        let mut evidence = sight.evidence;
        // A claim is its owner's alone, whatever has become of the endpoint.
        if session.kind == Kind::Claim && evidence.owner.has_ended() {
            (evidence.endpoint, evidence.distrust) = (Endpoint::None, None);
        }
        let ending = match session.life.judge(&evidence) {
            None => None,
            Some(Verdict::Dead(reason)) => Some(Ending::Dead(reason)),
            Some(Verdict::Indeterminate(_)) if operator.is_some() && session.life.end() => {
                Some(Ending::Withdrawn(Withdrawal::Reaped))
            }
            Some(verdict) => {
                self.carry_on(session, verdict, sight.evidence);
                return Flow::Keep;
            }
        };
        self.reclaim(session, sight, ending, operator)
    }

    /// Brings what we know up to the versions of the files that were just seen.
    fn take_note(&mut self, session: &mut Session, sight: &Sight) {
        let Evidence { owner, named, .. } = sight.evidence;
        if let Some(record) = sight.record.as_ref().filter(|record| record.stamp != session.vouched)
        {
            // Whoever rewrote it may be about to bind again.
            session.life.seen_bound &= !named;
            let is_unresolved = session.owner.is_none() && !session.life.has_ended();
            if !named || is_unresolved || (owner == Owner::Runs && is_the_writer(session, sight)) {
                session.vouched = record.stamp;
            }
        }
        let Some(file) = sight.socket_file() else { return };
        if session.socket != Some(file.id) {
            let rebound = session.socket.replace(file.id).is_some();
            session.life.seen_bound = false;
            session.holder = None;
            session.findings = Findings::default();
            if session.life.has_ended() && file.bound {
                self.keep_socket(session, Keep::Successor);
                session.trouble().socket_done = true;
            } else if rebound {
                let trouble = session.trouble();
                (trouble.rebound, trouble.closed, trouble.settled) = (true, false, false);
                self.rewatch(session);
            }
        }
        if file.bound {
            // Until the holder is known, the socket may be that of a predecessor yet to hand over.
            let was_searched = session.holder.is_some() || session.findings.searches > 0;
            session.life.saw_bound(!named || (was_searched && !session.findings.held_by_stranger));
        }
    }

    /// The session's file is gone, or is no longer the session's.
    fn lose(&mut self, session: &mut Session, mut sight: Sight, loss: Withdrawal) -> Flow {
        let Evidence { endpoint, owner, named, distrust } = sight.evidence;
        let same_socket = sight.socket_file().is_some_and(|file| session.socket == Some(file.id));
        let still_bound = same_socket && endpoint == Endpoint::Bound;
        let closed = session.has(|t| t.closed) || (same_socket && session.life.seen_bound);
        let died = session.has(|t| t.retracted)
            || (distrust.is_none() && owner.is_ending() && (named || !still_bound))
            || (distrust.is_none() && closed && !still_bound && loss == Withdrawal::Replaced);
        let ending = match died && loss != Withdrawal::StoppedMatching {
            true => Ending::Dead(session.life.cause_of_death(owner)),
            false => Ending::Withdrawn(loss),
        };
        let role = if session.is_its_socket() { Role::Socket } else { Role::Record };
        self.sessions.release_path(session);
        self.flaws.clear(&session.path);
        // One that was never announced ends as it began, unseen.
        if session.life.end() && session.row.is_some() {
            self.announce_ending(session, ending, None);
        }
        let is_dead = session
            .row
            .as_ref()
            .is_some_and(|row| row.session.reason.as_deref() != Some("withdrawn"));
        if loss == Withdrawal::Replaced {
            if is_dead {
                let about = session.about(&self.registry.name);
                self.log_kept(&about, &session.path, FileKind::from(role), Keep::Successor, None);
            }
            // At once, so that its endpoint is seen to be taken. But not within another such visit,
            // or a record that keeps changing would overflow the stack.
            if std::mem::replace(&mut self.replacing, true) {
                self.queue_file(session.path.clone(), role);
            } else {
                self.visit(session.path.clone(), role);
                self.replacing = false;
            }
        }
        if !is_dead || role == Role::Socket {
            return Flow::Done;
        }
        sight.record = None;
        self.take_note(session, &sight);
        match self.inquire(session, &mut sight) {
            true => Flow::Keep,
            false => self.reclaim(session, sight, None, None),
        }
    }

    /// Acts on a verdict that does not end the session.
    fn carry_on(&mut self, session: &mut Session, verdict: Verdict, evidence: Evidence) {
        let awaits_unbind = evidence.endpoint == Endpoint::Bound && session.has(|t| t.closed);
        if awaits_unbind
            && session.has(|t| t.waiting_since.is_none_or(|since| since.elapsed() < UNBIND_LAG))
        {
            return self.look_again(session, Backoff::UNBIND);
        }
        let reason = match verdict {
            Verdict::Indeterminate(reason) => Some(reason),
            Verdict::Alive => None,
            _ => return self.look_again(session, Backoff::TEARDOWN),
        };
        if awaits_unbind {
            session.holder = None;
            session.findings.searches = 0;
            session.trouble().closed = false;
            self.rewatch(session);
        }
        if reason.is_none() && evidence.owner == Owner::Gone {
            session.set_owner(None);
            self.rewatch(session);
        }
        self.announce(session, reason);
        match reason {
            Some(reason) => self.stay_in_doubt(session, reason),
            None => session.trouble = None,
        }
        if evidence.endpoint == Endpoint::Bound && session.wants_another_search() {
            self.look_again(session, Backoff::DOUBT);
        }
    }

    fn stay_in_doubt(&mut self, session: &mut Session, reason: Reason) {
        let earlier = session.row.as_ref().map_or(Duration::ZERO, |row| row.session.since.age());
        let trouble = session.trouble();
        trouble.wake = None;
        if trouble.indeterminate_since.is_none() {
            let now = Instant::now();
            trouble.indeterminate_since = Some(now.checked_sub(earlier).unwrap_or(now));
            self.after(
                self.settings.stuck_after.saturating_sub(earlier),
                Timer::Stuck(session.key),
            );
        }
        if !matches!(reason, Reason::NetworkFilesystem | Reason::EndpointNotSocket) {
            self.look_again(session, Backoff::DOUBT);
        }
    }

    pub(super) fn look_again(&mut self, session: &mut Session, backoff: Backoff) {
        let waited = session.trouble().waiting_since.get_or_insert_with(Instant::now).elapsed();
        if waited < backoff.limit {
            self.look_after(session, backoff.floor.max(waited / 2));
        }
    }

    pub(super) fn look_after(&mut self, session: &mut Session, delay: Duration) {
        let now = Instant::now();
        if session.trouble().next_look.is_none_or(|due| due > now + delay) {
            session.trouble().next_look = Some(self.after(delay, Timer::Look(session.key)));
        }
    }

    pub(super) fn look_when_due(&mut self, key: Key, due: Instant) {
        let Some(session) =
            self.sessions.get_mut(key).filter(|s| s.has(|t| t.next_look == Some(due)))
        else {
            return;
        };
        session.trouble().next_look = None;
        if session.has(|trouble| trouble.wake.is_some()) {
            return self.urgent.push_back(key);
        }
        if session.state() == Some(State::Indeterminate) {
            session.doubt_findings();
        }
        self.queue_look(key);
    }
}

/// Whether a new version of the record must be the running owner's. A pid from a container could
/// as well be its twin's in another, so it is resolved again when the owner ends.
fn is_the_writer(session: &Session, sight: &Sight) -> bool {
    let Some(owner) = session.process() else { return false };
    let holder =
        session.holder.and_then(|holder| holder.descriptor).map(|descriptor| descriptor.process);
    let holds_socket =
        holder == Some(owner) && sight.socket_file().map(|file| file.id) == session.socket;
    session.claim.pid.is_none_or(|pid| pid == owner.pid)
        || session.claim.start_time.is_some()
        || holds_socket
}

/// Whether the session's own file, though it reads the same, now stands for another session.
fn takeover(session: &Session, sight: &Sight) -> Option<Withdrawal> {
    let Evidence { endpoint, owner, named, .. } = sight.evidence;
    let new_socket = sight.socket_file().filter(|file| session.socket != Some(file.id));
    if session.is_its_socket() {
        let is_gone = matches!(endpoint, Endpoint::Missing);
        let is_other = endpoint == Endpoint::Unknown(Reason::EndpointNotSocket)
            || (new_socket.is_some() && session.socket.is_some())
            || sight.socket_file().is_some_and(|file| file.stat.st_uid != session.uid);
        return is_gone
            .then_some(Withdrawal::RecordRemoved)
            .or(is_other.then_some(Withdrawal::Replaced));
    }
    if !session.has_record() {
        return None;
    }
    let rewritten = sight.record.as_ref().is_some_and(|record| record.stamp != session.vouched);
    let rebound = new_socket.is_some_and(|file| file.bound);
    let taken = match session.life.has_ended() {
        true => (rebound && !named) || (named && owner == Owner::Runs && (rebound || rewritten)),
        false => rebound && !named && owner.is_ending(),
    };
    (taken || session.has(|trouble| trouble.superseded)).then_some(Withdrawal::Replaced)
}
