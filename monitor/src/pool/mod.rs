//! The worker threads of one registry, and how other threads reach them.
//!
//! Each user who has files in the registry gets a worker thread of their own. So whatever one user's
//! files cost, in time or in a filesystem that hangs, no other user waits for it. The pool starts the
//! workers and routes messages to their inboxes. What a worker does is in `driver`.

mod early_exits;
mod health;
mod inbox;
mod message;
mod postponed;
mod progress;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

pub use self::{
    health::Health,
    inbox::Inbox,
    message::{
        Answered, ClaimRequest, Claimed, Explanation, Finding, FoundHolder, Located, Message,
        Refusal, Request, Responder, Response, Success, ticket_digest,
    },
    postponed::Postponed,
    progress::{Progress, STALL, is_making_progress},
};
use crate::{
    config::Settings,
    registry::{plan::Plan, tree::Change},
    sys::identity,
};

/// Users past this many share the last worker.
const WORKER_LIMIT: usize = 128;

/// The configuration that is in force for one registry.
#[derive(Clone)]
pub struct WatchConfig {
    pub plan: Arc<Plan>,
    pub settings: Settings,
}

/// Starts a worker thread that reads this inbox.
pub type StartWorker =
    Box<dyn Fn(&Arc<Pool>, Arc<Inbox>, WatchConfig) -> io::Result<()> + Send + Sync>;

/// Whether a message is worth starting a worker for.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    IfUserHasWorker,
    Always,
}

struct Roster {
    config: WatchConfig,
    workers: Vec<Arc<Inbox>>,
    by_user: BTreeMap<u32, Arc<Inbox>>,
    /// No worker could be started for these users. The directory watcher tries again each second.
    unserved: BTreeSet<u32>,
    is_closed: bool,
}

pub struct Pool {
    pub early_exits: early_exits::EarlyExitWarnings,
    start_worker: StartWorker,
    /// An inbox's lock may be taken while this one is held, and so may the locks that starting a worker
    /// needs. `docs/architecture.md` lists them.
    roster: Mutex<Roster>,
    is_in_first_scan: AtomicBool,
    is_abandoned: AtomicBool,
}

impl Pool {
    pub fn new(config: WatchConfig, start_worker: StartWorker) -> Arc<Self> {
        let roster = Roster {
            config,
            workers: Vec::new(),
            by_user: BTreeMap::new(),
            unserved: BTreeSet::new(),
            is_closed: false,
        };
        Arc::new(Self {
            early_exits: Default::default(),
            start_worker,
            roster: Mutex::new(roster),
            is_in_first_scan: AtomicBool::new(true),
            is_abandoned: AtomicBool::new(false),
        })
    }

    pub fn config(&self) -> WatchConfig {
        self.roster.lock().config.clone()
    }

    /// Each worker takes up the new configuration before it does anything else.
    pub fn set_config(&self, config: WatchConfig) {
        let mut roster = self.roster.lock();
        for inbox in &roster.workers {
            inbox.set_config(config.clone());
        }
        roster.config = config;
    }

    pub fn workers(&self) -> Vec<Arc<Inbox>> {
        self.roster.lock().workers.clone()
    }

    pub fn worker_of(&self, uid: u32) -> Option<Arc<Inbox>> {
        self.roster.lock().by_user.get(&uid).cloned()
    }

    /// Returns every user who has a worker.
    pub fn users(&self) -> Vec<u32> {
        self.roster.lock().by_user.keys().copied().collect()
    }

    pub fn unserved_users(&self) -> Vec<u32> {
        self.roster.lock().unserved.iter().copied().collect()
    }

    /// Sends a message to this user's worker, and returns that worker's inbox.
    pub fn post(
        self: &Arc<Self>,
        uid: u32,
        message: Message,
        when: Delivery,
    ) -> Option<Arc<Inbox>> {
        // The lock is held throughout, so that the worker cannot end before it has the message.
        let mut roster = self.roster.lock();
        let inbox = match roster.by_user.get(&uid) {
            Some(inbox) => inbox.clone(),
            None if when == Delivery::IfUserHasWorker || roster.unserved.contains(&uid) => {
                return None;
            }
            None => self.add_user(&mut roster, uid)?,
        };
        inbox.post(message);
        Some(inbox)
    }

    /// Sends each change to the worker of the user whom it concerns.
    pub fn deliver(self: &Arc<Self>, changes: Vec<(u32, Change)>) {
        for (uid, change) in changes {
            let when =
                if change.is_arrival() { Delivery::Always } else { Delivery::IfUserHasWorker };
            let is_subtree = matches!(change, Change::RemoteSubtree(_));
            let inbox = self.post(uid, Message::Change(uid, change), when);
            if is_subtree && let Some(inbox) = inbox {
                inbox.note_remote_subtree();
            }
        }
    }

    pub fn broadcast(&self, message: impl Fn() -> Message) {
        for inbox in &self.roster.lock().workers {
            inbox.post(message());
        }
    }

    /// Gives this user a worker unless they have one, and returns whether they have one now.
    pub fn serve(self: &Arc<Self>, uid: u32) -> bool {
        let mut roster = self.roster.lock();
        roster.by_user.contains_key(&uid) || self.add_user(&mut roster, uid).is_some()
    }

    fn add_user(self: &Arc<Self>, roster: &mut Roster, uid: u32) -> Option<Arc<Inbox>> {
        if roster.is_closed {
            return None;
        }
        // A monitor without root acts with one user's rights only, so it has no users to keep apart.
        let limit = if identity::is_root() { WORKER_LIMIT } else { 1 };
        if roster.workers.len() < limit {
            match self.new_worker(&roster.config) {
                Ok(inbox) => roster.workers.push(inbox),
                Err(error) => {
                    if roster.unserved.insert(uid) {
                        log::warn!("cannot start a worker for uid {uid}: {error}");
                    }
                    return None;
                }
            }
        }
        let inbox = roster.workers.last()?.clone();
        inbox.post(Message::AddUser { uid, is_first_scan: self.is_in_first_scan.load(Relaxed) });
        roster.unserved.remove(&uid);
        roster.by_user.insert(uid, inbox.clone());
        Some(inbox)
    }

    fn new_worker(self: &Arc<Self>, config: &WatchConfig) -> io::Result<Arc<Inbox>> {
        let inbox = Inbox::new(config)?;
        (self.start_worker)(self, inbox.clone(), config.clone())?;
        Ok(inbox)
    }

    /// A worker calls this for a user who has nothing left. It returns false if a message has come in
    /// the meantime. A worker whose last user is removed gets no more messages, and ends.
    pub fn remove_user(&self, uid: u32, inbox: &Arc<Inbox>) -> bool {
        let mut roster = self.roster.lock();
        if inbox.has_messages() {
            return false;
        }
        roster.by_user.remove(&uid);
        if !roster.by_user.values().any(|other| Arc::ptr_eq(other, inbox)) {
            roster.workers.retain(|other| !Arc::ptr_eq(other, inbox));
        }
        true
    }

    /// Tells the workers that every directory of the present configuration has been listed.
    pub fn finish_listing(&self) {
        let roster = self.roster.lock();
        self.is_in_first_scan.store(false, Relaxed);
        for inbox in &roster.workers {
            inbox.post(Message::ListingFinished);
        }
    }

    /// Tells every worker to stop. No new one starts after this.
    pub fn stop(&self, withdraw: bool) {
        self.roster.lock().is_closed = true;
        self.broadcast(|| Message::Stop { withdraw });
    }

    pub fn is_stopping(&self) -> bool {
        self.roster.lock().is_closed
    }

    /// Gives up on the workers that are stuck in a filesystem. If one wakes later, it must store and
    /// remove nothing, because its sessions may be another pool's by then.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Relaxed)
    }

    pub fn health(&self) -> Health {
        let mut health = Health::default();
        for inbox in self.workers() {
            health.add(inbox.health());
        }
        for uid in self.unserved_users() {
            health.note_behind(uid, "has no worker yet");
        }
        health
    }
}
