//! One registry's thread. It observes for the sessions' machines and carries out their actions, and
//! decides nothing.
//!
//! Reports from the sources are served first. All other work waits in one queue, and searches of
//! /proc are made on other threads, so that a death is never long behind either.

mod agenda;
mod announce;
mod claims;
mod discover;
mod drive;
mod errand;
mod explain;
mod flaws;
mod handle;
mod holds;
mod remove;
mod requests;
mod restore;
mod senses;
mod sessions;
mod surveys;
mod sweep;
mod tracked;

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

pub use claims::{ClaimRequest, Claimed};
pub use explain::Explanation;
pub use handle::{Handle, Stalled};
use presenced_core::{Input, Keep, Policy};
pub use requests::Refusal;

use self::{
    agenda::{Agenda, Job, Timer},
    flaws::Flaws,
    handle::Link,
    holds::Held,
    sessions::Sessions,
    surveys::Surveys,
    sweep::Sweeps,
};
use crate::{
    config::{Registry, Settings},
    events::Journal,
    evidence::HOST,
    registry::tree::Tree,
    sources::{Sources, watcher::Watcher},
    sys::{self, priority},
};

/// How many reports, or timers, are served before anything else gets a turn.
const TURN: usize = 16;
/// With more jobs than this, changes wait in the kernel's queue, whose overflow costs one rescan.
const JOB_LIMIT: usize = 1 << 16;
/// How often the first scan lets the work that it caused go ahead of its end.
const SCAN_ROUNDS: u8 = 12;

/// What all workers have in common.
#[derive(Clone)]
pub struct Services {
    pub journal: Arc<Journal>,
    pub sources: Arc<Sources>,
    pub dry_run: bool,
    /// One pass, with no time to wait and see.
    pub once: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Scanning,
    Watching,
    Stopping,
    Stopped,
}

struct Worker {
    services: Services,
    link: Arc<Link>,
    registry: Arc<Registry>,
    settings: Settings,
    stage: Stage,

    tree: Tree,
    watcher: Watcher,
    surveys: Surveys,

    sessions: Sessions,
    flaws: Flaws,
    /// By hidden path.
    holds: BTreeMap<Arc<Path>, Held>,

    agenda: Agenda,
    sweeps: Sweeps,
}

impl Worker {
    fn new(
        services: Services,
        link: Arc<Link>,
        registry: Arc<Registry>,
        settings: Settings,
    ) -> std::io::Result<Self> {
        let tree = Tree::new(registry.clone(), settings.limits.sessions_per_user)?;
        Ok(Self {
            watcher: Watcher::new(services.sources.clone(), link.mailbox.clone(), &tree.inotify)?,
            surveys: Surveys::start(&link)?,
            services,
            link,
            registry,
            settings,
            stage: Stage::Scanning,
            tree,
            sessions: Sessions::default(),
            flaws: Flaws::default(),
            holds: BTreeMap::new(),
            agenda: Agenda::default(),
            sweeps: Sweeps::new(),
        })
    }

    fn run(mut self) {
        if !self.services.once {
            priority::enable();
        }
        sys::enter_fd_dir();
        self.restore();
        self.agenda.push(Job::Scanned(0));
        self.schedule_sweep();
        while self.stage < Stage::Stopping {
            // Reports that this thread drained from the ring itself came with no bell.
            let patience = match self.link.mailbox.is_empty() {
                true => self.agenda.patience(sys::now()),
                false => Duration::ZERO,
            };
            if !patience.is_zero() {
                self.link.pulse.rest();
                priority::rest();
            }
            let ready = self.watcher.poll(patience).expect("epoll_wait fails only when misused");
            self.link.pulse.beat();
            priority::charge();
            if let Some((registry, settings)) = self.link.take_configuration() {
                self.reconfigure(registry, settings);
            }
            self.serve_reports();
            if ready.tree && self.agenda.len() < JOB_LIMIT {
                self.read_tree(1);
            }
            if ready.mounts {
                self.agenda.queue_rescan();
            }
            self.surveys.collect(&mut self.agenda);
            self.take_requests();
            self.fire_timers();
            if let Some(job) = self.agenda.pop() {
                self.perform(job);
            }
        }
        self.finish_holds();
    }

    fn serve_reports(&mut self) {
        for report in self.link.mailbox.take_all() {
            if let Some(tracked) = self.sessions.get_mut(report.key) {
                tracked.note(&report);
                if self.drive(report.key, Some(Input::Hint(report.hint())), None).look {
                    self.agenda.urgent.push_back(report.key);
                }
            }
        }
        if self.link.mailbox.take_overflowed() {
            self.look_at_all();
        }
        for _ in 0..TURN {
            let Some(key) = self.agenda.urgent.pop_front() else { break };
            self.look(key);
        }
    }

    fn take_requests(&mut self) {
        let requests = self.link.take_requests();
        // What the caller did to its files before asking is then ahead of it in the queue.
        if !requests.is_empty() && self.agenda.len() < JOB_LIMIT {
            self.catch_up_with_tree();
        }
        requests.into_iter().for_each(|request| self.agenda.push(Job::Request(request)));
    }

    fn fire_timers(&mut self) {
        let now = sys::now();
        for _ in 0..TURN {
            let Some(timer) = self.agenda.pop_due(now) else { break };
            match timer {
                Timer::Session(key) => {
                    // One that a source has woken is in mid-death, and does not wait in the queue.
                    let is_dying = self.sessions.get(key).is_some_and(|t| t.woken_by().is_some());
                    match is_dying {
                        true => self.tell(key, Input::Recheck),
                        false => self.tell_in_turn(key, Input::Recheck),
                    }
                }
                Timer::File(path, role) => self.queue_file(path, role),
                Timer::Hold(hidden) => self.look_at_hold(&hidden, None),
                Timer::Sweep => self.sweep(),
            }
        }
    }

    fn perform(&mut self, job: Job) {
        match job {
            Job::File(path, role) => self.visit(path, role),
            Job::Look(key) => self.look(key),
            Job::Tell(key, input) => self.tell(key, *input),
            Job::HoldLocks(hidden, locks) => self.look_at_hold(&hidden, Some(locks)),
            Job::Survey => self.surveys.send(),
            Job::Check(keys) => self.check(&keys),
            Job::Rescan => self.scan(false),
            Job::Scanned(round)
                if round < SCAN_ROUNDS && (self.agenda.len() > 0 || !self.surveys.is_idle()) =>
            {
                self.surveys.then(Job::Scanned(round + 1), &mut self.agenda);
            }
            Job::Scanned(_) => {
                self.agenda.shrink();
                self.enter(Stage::Watching);
            }
            Job::Request(request) => request(self),
        }
    }

    fn enter(&mut self, stage: Stage) {
        if stage > self.stage {
            self.stage = stage;
            self.link.set_stage(stage);
        }
    }

    fn after(&mut self, delay: Duration, timer: Timer) {
        self.agenda.set_timer(timer, sys::now() + delay);
    }

    fn look_at_all(&mut self) {
        self.sessions.keys().into_iter().for_each(|key| self.agenda.queue_look(key));
    }

    /// What the configuration says of the session with this id.
    fn policy(&self, id: &str) -> Policy {
        let registry = &self.registry;
        let bans = [
            (!registry.reap, Keep::ObserveOnly),
            (self.services.dry_run, Keep::DryRun),
            (HOST.is_too_old, Keep::OldKernel),
        ];
        Policy {
            ban: bans.into_iter().find_map(|(applies, ban)| applies.then_some(ban)),
            old_kernel: HOST.is_too_old,
            protected: registry.protected.contains(id),
            grace: registry.grace.0,
            close_grace: registry.close_grace.0,
            stuck_after: self.settings.stuck_after,
            owner_env: registry.owner_env.is_some(),
            reap_missing: registry.reap_missing,
            remove_empty_dir: registry.remove_empty_dir,
        }
    }
}
