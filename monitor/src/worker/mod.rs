//! One thread for each registry, so that a hung filesystem stalls no other.
//!
//! Hints from the sources are served first. All other work waits in one queue and is done in small
//! pieces, so that a death is never long behind it.

mod announce;
mod discover;
mod explain;
mod gather;
mod handle;
mod holds;
mod inquiry;
mod look;
mod reclaim;
mod requests;
mod session;
mod sessions;
mod sweep;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, HashSet, VecDeque},
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

pub use explain::Explanation;
pub use handle::{Handle, Stalled};
pub use requests::{ClaimRequest, Claimed, Refusal};

use self::{
    discover::Flaws, handle::Link, holds::Hold, inquiry::Inquiry, session::Session,
    sessions::Sessions, sweep::Sweeps,
};
use crate::{
    config::{Registry, Settings},
    events::Journal,
    evidence::survey::Surveyor,
    reaper::Policy,
    registry::{Role, tree::Tree},
    sources::{
        Key, Sources,
        watcher::{Ready, Watcher},
    },
    sys::{self, priority},
};

/// How many hints are served before anything else gets a turn.
const HINTS_PER_TURN: usize = 16;
/// With more jobs than this, changes wait in the kernel's queue, whose overflow costs one rescan.
const JOB_LIMIT: usize = 1 << 16;
/// How often the first scan lets the work that it caused go ahead of its end.
const SCAN_ROUNDS: u8 = 6;

/// What all workers have in common.
#[derive(Clone)]
pub struct Shared {
    pub journal: Arc<Journal>,
    pub sources: Arc<Sources>,
    pub dry_run: bool,
    /// One pass, with no time to wait and see.
    pub once: bool,
}

type Request = Box<dyn FnOnce(&mut Worker) + Send>;

enum Job {
    File(Arc<Path>, Role),
    Look(Key),
    /// A stray's turn has come, behind every record that could name it.
    Settle(Key),
    Survey,
    Check(Vec<Key>),
    Rescan,
    Scanned(u8),
    Request(Request),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Look(Key),
    Stuck(Key),
    File(Arc<Path>, Role),
    Hold(Arc<Path>),
    Sweep,
}

struct Worker {
    shared: Shared,
    link: Arc<Link>,
    registry: Arc<Registry>,
    settings: Settings,

    tree: Tree,
    watcher: Watcher,
    surveyor: Surveyor,

    sessions: Sessions,
    flaws: Flaws,
    holds: BTreeMap<Arc<Path>, Hold>,
    held_companions: HashSet<Arc<Path>>,
    sweeps: Sweeps,

    ready: Ready,
    urgent: VecDeque<Key>,
    jobs: VecDeque<Job>,
    queued_files: HashSet<Arc<Path>>,
    rescan_queued: bool,
    inquiries: Vec<Inquiry>,
    timers: BinaryHeap<Reverse<(Instant, Timer)>>,
    replacing: bool,
    first_scan: bool,
    stopping: bool,
}

impl Worker {
    fn new(
        shared: Shared,
        link: Arc<Link>,
        registry: Arc<Registry>,
        settings: Settings,
    ) -> std::io::Result<Self> {
        let tree = Tree::new(registry.clone(), settings.limits.sessions_per_user)?;
        Ok(Self {
            watcher: Watcher::new(shared.sources.clone(), link.mailbox.clone(), &tree.inotify)?,
            shared,
            link,
            registry,
            settings,
            tree,
            surveyor: Surveyor::default(),
            sessions: Sessions::default(),
            flaws: Flaws::default(),
            holds: BTreeMap::new(),
            held_companions: HashSet::new(),
            sweeps: Sweeps::new(),
            ready: Ready::default(),
            urgent: VecDeque::new(),
            jobs: VecDeque::new(),
            queued_files: HashSet::new(),
            rescan_queued: false,
            inquiries: Vec::new(),
            timers: BinaryHeap::new(),
            replacing: false,
            first_scan: true,
            stopping: false,
        })
    }

    fn run(mut self) {
        if !self.shared.once {
            priority::enable();
        }
        sys::enter_fd_dir();
        self.restore();
        self.jobs.push_back(Job::Scanned(0));
        self.schedule_sweep();
        while !self.stopping {
            self.wait(self.idle_for());
            self.serve_hints();
            if std::mem::take(&mut self.ready.tree) && self.jobs.len() < JOB_LIMIT {
                self.read_tree(1);
            }
            if std::mem::take(&mut self.ready.mounts) {
                self.queue_rescan();
            }
            self.take_requests();
            self.fire_timers();
            if let Some(job) = self.jobs.pop_front() {
                self.perform(job);
            }
        }
        self.finish_holds();
    }

    fn idle_for(&self) -> Duration {
        // A survey polls as it goes, so it may have taken the wake-up for a request or a mount.
        let was_woken = self.link.has_requests() || self.ready.mounts;
        let is_idle = self.urgent.is_empty() && self.jobs.is_empty() && !was_woken;
        let next = self.timers.peek().filter(|_| is_idle);
        next.map_or(Duration::ZERO, |Reverse((due, _))| {
            due.saturating_duration_since(Instant::now())
        })
    }

    fn wait(&mut self, timeout: Duration) {
        if !timeout.is_zero() {
            self.link.set_busy(false);
            priority::rest();
        }
        let ready = self.watcher.poll(timeout).expect("epoll_wait fails only when misused");
        self.ready =
            Ready { tree: self.ready.tree | ready.tree, mounts: self.ready.mounts | ready.mounts };
        self.link.set_busy(true);
        priority::charge();
    }

    fn serve_hints(&mut self) {
        self.collect_hints(None);
        for _ in 0..HINTS_PER_TURN {
            let Some(key) = self.urgent.pop_front() else { break };
            self.look(key);
        }
    }

    /// `current` is a session that is out of the table for a look.
    fn collect_hints(&mut self, mut current: Option<&mut Session>) {
        for hint in self.link.mailbox.take_all() {
            let key = hint.key;
            let session = current.as_deref_mut().filter(|session| session.key == key);
            if let Some(session) = session.or_else(|| self.sessions.get_mut(key)) {
                session.take_hint(hint);
                self.urgent.push_back(key);
            }
        }
        if self.link.mailbox.take_overflowed() {
            self.look_at_all();
        }
    }

    fn take_requests(&mut self) {
        let requests = self.link.take_requests();
        if !requests.is_empty() {
            // What the caller did to its files before asking is then ahead of it in the queue.
            if self.jobs.len() < JOB_LIMIT {
                self.catch_up_with_tree();
            }
            self.jobs.extend(requests.into_iter().map(Job::Request));
        }
    }

    fn fire_timers(&mut self) {
        let now = Instant::now();
        for _ in 0..HINTS_PER_TURN {
            let next = self.timers.peek_mut().filter(|next| next.0.0 <= now);
            let Some(Reverse((due, timer))) = next.map(std::collections::binary_heap::PeekMut::pop)
            else {
                break;
            };
            match timer {
                Timer::Look(key) => self.look_when_due(key, due),
                Timer::Stuck(key) => self.report_stuck(key),
                Timer::File(path, role) => self.queue_file(path, role),
                Timer::Hold(hidden) => self.end_hold(&hidden),
                Timer::Sweep => self.sweep(due),
            }
        }
    }

    fn perform(&mut self, job: Job) {
        match job {
            Job::File(path, role) => {
                self.queued_files.remove(&path);
                self.visit(path, role);
            }
            Job::Look(key) => self.look(key),
            Job::Settle(key) => {
                self.sessions
                    .get_mut(key)
                    .into_iter()
                    .for_each(|stray| stray.trouble().settled = true);
                self.look(key);
            }
            Job::Survey => self.survey(),
            Job::Check(keys) => self.check(&keys),
            Job::Rescan => {
                self.rescan_queued = false;
                self.scan(false);
            }
            Job::Scanned(round) if round < SCAN_ROUNDS && !self.jobs.is_empty() => {
                self.jobs.push_back(Job::Scanned(round + 1));
            }
            Job::Scanned(_) => {
                self.first_scan = false;
                self.queued_files.shrink_to_fit();
                self.jobs.shrink_to_fit();
                self.link.set_scanned();
            }
            Job::Request(request) => request(self),
        }
    }

    fn after(&mut self, delay: Duration, timer: Timer) -> Instant {
        let due = Instant::now() + delay;
        self.timers.push(Reverse((due, timer)));
        due
    }

    fn queue_look(&mut self, key: Key) {
        if self
            .sessions
            .get_mut(key)
            .is_some_and(|session| !std::mem::replace(&mut session.queued, true))
        {
            self.jobs.push_back(Job::Look(key));
        }
    }

    fn look_at_all(&mut self) {
        self.sessions.keys().into_iter().for_each(|key| self.queue_look(key));
    }

    fn policy(&self) -> Policy<'_> {
        Policy { registry: &self.registry, dry_run: self.shared.dry_run }
    }
}
