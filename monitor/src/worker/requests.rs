//! What the API and the monitor ask of a worker.

use std::{path::Path, sync::Arc, time::Duration};

use super::{Handle, Stalled, Worker, look::Flow, reclaim::Ending, session::Session};
use crate::{
    config::{Registry, Settings},
    events::{Actor, Kind, Meta, View, Withdrawal},
    evidence::process::{self, Process, Stat},
    reaper::Keep,
    registry::record::Claim,
    sources::Key,
    verdict::{Owner, State},
};

/// `presenced claim` becomes its command right after the reply, which changes the owner's name.
const EXEC_LAG: Duration = Duration::from_millis(100);

pub struct ClaimRequest {
    pub id: Arc<str>,
    pub uid: u32,
    pub caller: u32,
    /// In the caller's pid namespace.
    pub pid: Option<u32>,
    pub endpoint: Option<Arc<Path>>,
    pub meta: Option<Meta>,
}

pub enum Claimed {
    New(View),
    Already(View),
}

pub enum Refusal {
    NotFound,
    Held(Box<View>),
    NoSuchProcess,
    OtherUsersProcess,
    TooMany(usize),
    /// The sequence number cannot be stored, so a generation would be no fencing token.
    NoFence,
    Alive,
    Kept(Keep),
    Failed(rustix::io::Errno),
}

type Reply<T> = Result<Result<T, Refusal>, Stalled>;

impl Handle {
    /// Returns once the journal has this id's state as of now.
    pub async fn check(&self, id: Arc<str>, uid: Option<u32>) -> Result<(), Stalled> {
        self.ask(move |worker| drop(worker.recheck(&id, uid))).await
    }

    pub async fn claim(&self, request: ClaimRequest) -> Reply<Claimed> {
        self.ask(|worker| worker.claim(request)).await
    }

    pub async fn release(&self, id: Arc<str>, uid: u32, generation: u64) -> Reply<()> {
        self.ask(move |worker| worker.release_claim(&id, uid, generation)).await
    }

    pub async fn reap(&self, id: Arc<str>, uid: u32, by: Actor) -> Reply<()> {
        self.ask(move |worker| worker.reap(&id, uid, &by)).await
    }

    pub fn reconfigure(&mut self, registry: Arc<Registry>, settings: Settings) {
        self.registry = registry.clone();
        self.tell(move |worker| {
            worker.tree.reconfigure(registry.clone(), settings.limits.sessions_per_user);
            (worker.registry, worker.settings) = (registry, settings);
            worker.flaws.refused.clear();
            worker.schedule_sweep();
            worker.adopt_configuration();
            worker.sessions.keys().into_iter().for_each(|key| worker.report_stuck(key));
        });
    }

    /// With `unwatch`, its sessions are withdrawn. Otherwise the next start takes them up.
    pub fn stop(&self, unwatch: bool) {
        self.tell(move |worker| {
            worker.stopping = true;
            for key in worker.sessions.keys().into_iter().filter(|_| unwatch) {
                worker.sessions.take(key).into_iter().for_each(|session| worker.abandon(session));
            }
        });
    }
}

impl Worker {
    /// Looks at the sessions with this id, and returns those that are left.
    fn recheck(&mut self, id: &str, uid: Option<u32>) -> Vec<Key> {
        for key in self.sessions.with_id(id, uid) {
            self.look_afresh(key);
        }
        self.conclude_inquiries();
        self.sessions.with_id(id, uid)
    }

    pub(super) fn look_afresh(&mut self, key: Key) {
        self.sessions.get_mut(key).into_iter().for_each(Session::doubt_findings);
        self.look(key);
    }

    fn view(&self, key: Key) -> Option<View> {
        Some(self.sessions.get(key)?.row.as_ref()?.session.clone())
    }

    fn holder(&mut self, id: &str, uid: u32) -> Option<(Key, View)> {
        let keys = self.recheck(id, Some(uid)).into_iter();
        keys.filter_map(|key| Some((key, self.view(key)?)))
            .find(|(_, view)| view.state != State::Dead)
    }

    fn claim(&mut self, request: ClaimRequest) -> Result<Claimed, Refusal> {
        let owner = self.claimant(&request)?;
        let ClaimRequest { id, uid, endpoint, meta, .. } = request;
        if let Some((key, holder)) = self.holder(&id, uid) {
            let Some(session) = self.sessions.get_mut(key).filter(|s| s.process() == Some(owner))
            else {
                return Err(Refusal::Held(Box::new(holder)));
            };
            session.meta = meta.or(session.meta.take());
            if endpoint.is_some() && endpoint != session.claim.endpoint {
                (session.claim.endpoint, session.socket, session.life.seen_bound) =
                    (endpoint, None, false);
            }
            return self
                .holder(&id, uid)
                .map(|(_, view)| Claimed::Already(view))
                .ok_or(Refusal::NoSuchProcess);
        }
        let limit = self.settings.limits.sessions_per_user;
        if self.sessions.count_of(uid) >= limit {
            return Err(Refusal::TooMany(limit));
        }
        if !self.shared.journal.lock().can_fence() {
            return Err(Refusal::NoFence);
        }
        let claim = Claim { id: id.clone(), pid: Some(owner.pid), endpoint, ..Claim::default() };
        let key = self
            .sessions
            .add(|key| Session::new(key, Kind::Claim, uid, Path::new("").into(), claim))
            .key;
        self.with_session(key, |worker, session| {
            session.meta = meta;
            session.set_owner(Some(owner));
            worker.rewatch(session);
            Flow::Keep
        });
        let Some((_, view)) = self.holder(&id, uid) else {
            // Its owner began to exit in the meantime. It must not come to life behind a new holder.
            self.with_session(
                key,
                |_, session| if session.row.is_some() { Flow::Keep } else { Flow::Done },
            );
            return Err(Refusal::NoSuchProcess);
        };
        self.with_session(key, |worker, session| {
            worker.look_after(session, EXEC_LAG);
            Flow::Keep
        });
        Ok(Claimed::New(view))
    }

    fn claimant(&mut self, request: &ClaimRequest) -> Result<Process, Refusal> {
        let failed = |error| match error {
            rustix::io::Errno::SRCH => Refusal::NoSuchProcess,
            other => Refusal::Failed(other),
        };
        let pid = match request.pid {
            Some(pid) => self.surveyor.translate(pid, request.caller).map_err(failed)?,
            None => Some(request.caller),
        };
        let process = Stat::read(pid.ok_or(Refusal::NoSuchProcess)?).map_err(failed)?.process;
        let uid = process::uid_of(process.pid);
        if process::is_over(process.pid).map_err(failed)? || process.check().0 != Owner::Runs {
            return Err(Refusal::NoSuchProcess);
        }
        if uid == Some(request.uid) { Ok(process) } else { Err(Refusal::OtherUsersProcess) }
    }

    fn release_claim(&mut self, id: &str, uid: u32, generation: u64) -> Result<(), Refusal> {
        let (key, holder) = self.holder(id, uid).ok_or(Refusal::NotFound)?;
        if holder.generation != generation {
            return Err(Refusal::Held(Box::new(holder)));
        }
        self.with_session(key, |worker, session| {
            session.life.end();
            worker.announce_ending(session, Ending::Withdrawn(Withdrawal::Released), None);
            Flow::Done
        });
        Ok(())
    }

    /// Succeeds if the id has a session that is not alive, and all such have lost their own file.
    fn reap(&mut self, id: &str, uid: u32, by: &Actor) -> Result<(), Refusal> {
        let keys = self.recheck(id, Some(uid));
        let is_alive = |worker: &Self, key: &Key| {
            worker.view(*key).is_none_or(|view| view.state == State::Alive)
        };
        let (alive, others): (Vec<_>, Vec<_>) =
            keys.into_iter().partition(|key| is_alive(self, key));
        if others.is_empty() && !alive.is_empty() {
            return Err(Refusal::Alive);
        }
        self.policy().permit_to_finish(uid).map_err(Refusal::Kept)?;
        for key in others {
            self.with_session(key, |worker, session| worker.examine(session, Some(by)));
            if let Some(session) = self.sessions.get(key).filter(|session| session.holds_path) {
                let trouble = session.trouble.as_deref();
                let kept = trouble
                    .and_then(|t| if session.has_record() { t.kept_record } else { t.kept_socket });
                let kept = kept.filter(|keep| !matches!(keep, Keep::Protected | Keep::Grace));
                return Err(if is_alive(self, &key) {
                    Refusal::Alive
                } else {
                    Refusal::Kept(kept.unwrap_or(Keep::Unreadable))
                });
            }
        }
        Ok(())
    }
}
