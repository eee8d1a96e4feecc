//! A model of one host's monitor: its sessions and claims, and the log of their events.

use std::collections::BTreeMap;

use presenced_api::{
    Appearance, Envelope, Event, LOCAL, Outline, State, Time, View, text::json_line,
};
use presenced_fleet_core::monitor::{Claimed, Listing, Refusal, Reply, Request};

/// The user that `presenced-fleet` runs as.
pub const FLEET_UID: u32 = 900;
pub const USER: u32 = 1000;

#[derive(Default)]
pub struct Monitor {
    pub is_down: bool,
    /// The processes that exist.
    pub processes: Vec<u32>,
    /// All sessions, by generation.
    pub sessions: BTreeMap<u64, View>,
    log: Vec<String>,
    /// How many lines the open stream has delivered.
    pub stream: Option<usize>,
}

impl Monitor {
    pub fn living(&self) -> impl Iterator<Item = &View> {
        self.sessions.values().filter(|view| view.state != State::Dead)
    }

    pub fn announce(&mut self, registry: &str, id: &str, uid: u32, pid: u32, now: Time) -> View {
        let generation = self.log.len() as u64 + 1;
        let fields = serde_json::json!({
            "registry": registry, "id": id, "generation": generation, "state": "alive",
            "uid": uid, "pid": pid, "since": now,
        });
        let view: View = serde_json::from_value(fields).unwrap();
        let appearance = Appearance {
            reason: None,
            detail: None,
            predecessor: None,
            endpoint: None,
            record: None,
            meta: None,
            cwd: None,
            started: None,
            slot: None,
        };
        self.append(&view, Event::Alive(appearance), now);
        self.sessions.insert(generation, view.clone());
        view
    }

    /// Ends the sessions whose owners have died, unless the monitor is down.
    pub fn notice_deaths(&mut self, now: Time) {
        if self.is_down {
            return;
        }
        let is_ownerless =
            |view: &&View| view.pid.is_some_and(|pid| !self.processes.contains(&pid));
        for view in self.living().filter(is_ownerless).cloned().collect::<Vec<_>>() {
            let event = Event::Dead {
                reason: "exited".into(),
                source: None,
                exit: None,
                outcome: None,
                lifetime_ms: None,
                cgroup: None,
                context: view.context(),
            };
            self.end(view, "exited", event, now);
        }
    }

    fn end(&mut self, view: View, reason: &str, event: Event, now: Time) {
        self.append(&view, event, now);
        let ended = View { state: State::Dead, reason: Some(reason.into()), since: now, ..view };
        self.sessions.insert(ended.generation, ended);
    }

    fn append(&mut self, view: &View, event: Event, time: Time) {
        let seq = self.log.len() as u64 + 1;
        self.log.push(json_line(&Envelope {
            seq,
            time,
            host: None,
            about: Some(view.about()),
            event,
        }));
    }

    /// Returns `None` if the request has to wait.
    pub fn serve(&mut self, request: &Request, now: Time) -> Option<Reply> {
        if self.is_down {
            return Some(failure_of(request));
        }
        Some(match request {
            Request::Outline => Reply::Outline(Ok(Outline {
                registries: vec![LOCAL.into(), "reg".into()],
                observers: vec![FLEET_UID],
                edits: 0,
            })),
            Request::List(state) => {
                let is_listed = |view: &&View| (view.state == State::Dead) == state.is_some();
                let sessions = self.sessions.values().filter(is_listed).cloned().collect();
                Reply::List(Ok(Listing { seq: self.log.len() as u64, log: None, sessions }))
            }
            Request::Follow { since, .. } => {
                self.stream = Some(*since as usize);
                Reply::Follow(Ok(true))
            }
            Request::NextEvents => {
                let Some(sent) = &mut self.stream else { return Some(failure_of(request)) };
                let line = self.log.get(*sent)?;
                *sent += 1;
                Reply::NextEvents(Ok(line.clone().into_bytes()))
            }
            Request::Claim { id, body } => Reply::Claim(Ok(self.claim(id, body.proxy?.pid, now))),
            Request::Release { generation, .. } => {
                let held = self.living().find(|view| view.generation == *generation).cloned();
                if let Some(view) = held {
                    let context = view.context();
                    let event = Event::Withdrawn { reason: "released".into(), by: None, context };
                    self.end(view, "withdrawn", event, now);
                }
                Reply::Release(Ok(()))
            }
        })
    }

    fn claim(&mut self, id: &str, pid: u32, now: Time) -> Claimed {
        if !self.processes.contains(&pid) {
            let message = "there is no such process".to_owned();
            return Claimed::Refused(Refusal {
                status: 400,
                code: "bad-request".to_owned(),
                message,
            });
        }
        let holder = self.living().find(|view| *view.id == *id).cloned();
        match holder {
            Some(holder) if holder.pid == Some(pid) => Claimed::Granted(holder.into()),
            Some(holder) => Claimed::Held { generation: holder.generation },
            None => Claimed::Granted(self.announce(LOCAL, id, FLEET_UID, pid, now).into()),
        }
    }
}

/// Returns the reply for a request that the monitor has not answered.
pub fn failure_of(request: &Request) -> Reply {
    let cause = "cannot use the monitor".to_owned();
    match request {
        Request::Outline => Reply::Outline(Err(cause)),
        Request::List(_) => Reply::List(Err(cause)),
        Request::Follow { .. } => Reply::Follow(Err(cause)),
        Request::NextEvents => Reply::NextEvents(Err(cause)),
        Request::Claim { .. } => Reply::Claim(Err(cause)),
        Request::Release { .. } => Reply::Release(Err(cause)),
    }
}
