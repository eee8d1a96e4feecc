//! The thread that has the `Forest`. It updates the forest when it is asked to, when a session comes or
//! goes, and now and then while processes in a tree do.
//!
//! An update takes time in proportion to the host's processes. So the thread runs at normal priority,
//! and rests after each update. No death waits for it, and the fork probe misses nothing meanwhile.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::Result;
use presenced_api::{KEPT_AFTER_ENDING, LOCAL, State, View};
use presenced_core::{Forest, Generation, Moment, Process, Tree};
use rustix::{io::Errno, time::ClockId};

use super::{
    Published, SessionName, SessionTree, Survey, SurveyRequest, Task, Trees,
    observer::{HostObserver, Recorder},
    report,
    store::StoredTrees,
};
use crate::{
    config::{Registry, Settings},
    sources::Source,
    sys::{self, clock},
};

/// The thread looks this often for forks and exits that nobody has told it of.
const TICK: Duration = Duration::from_millis(500);
/// After an update, the thread rests for this many times the CPU time that it took. The first factor
/// applies when a session needs the next update, and the second when only processes have changed.
const SHORT_REST: u32 = 10;
const LONG_REST: u32 = 200;
/// At most this many sessions whose trees have emptied are remembered.
const FINISHED_LIMIT: usize = 50_000;

struct FollowedSession {
    view: View,
    registry: Arc<Registry>,
    /// Every owner that it has had.
    roots: Vec<Process>,
}

struct TreeThread {
    shared: Arc<Trees>,
    recorder: Option<Recorder>,
    forest: Forest,
    sessions: BTreeMap<Generation, FollowedSession>,
    /// See [`StoredTrees::reports`].
    reports: BTreeMap<Generation, u64>,
    /// The sessions whose trees have emptied, oldest first, with the roots that they have had.
    finished_order: VecDeque<(Moment, Generation, Vec<Process>)>,
    /// The name of each of those, and whether its tree was complete.
    finished: HashMap<Generation, (SessionName, bool)>,
    limit: usize,
    /// The key `sweep_interval`.
    check_interval: Option<Duration>,
    /// A session has come or gone since the last update.
    has_news: bool,
    /// The fork probe's count of forks and exits at the last update.
    activity: u64,
    last_update: Moment,
    last_cost: Duration,
    /// A failed update is unlikely to work at once, so the next waits until this time.
    retry_at: Moment,
    next_tick: Moment,
}

/// Attaches the fork probe, takes up the stored trees, and starts the thread.
pub fn spawn(shared: &Arc<Trees>, stored: StoredTrees) -> Result<()> {
    shared.store.start(&stored)?;
    let mut thread = TreeThread {
        shared: shared.clone(),
        recorder: attach_probe(shared),
        forest: Forest::default(),
        sessions: BTreeMap::new(),
        reports: BTreeMap::new(),
        finished_order: VecDeque::new(),
        finished: HashMap::new(),
        limit: 0,
        check_interval: None,
        has_news: true,
        activity: 0,
        last_update: sys::now(),
        last_cost: Duration::ZERO,
        retry_at: Moment::ZERO,
        next_tick: sys::now(),
    };
    thread.restore(stored);
    std::thread::Builder::new().name("trees".into()).spawn(|| thread.run())?;
    Ok(())
}

fn attach_probe(shared: &Trees) -> Option<Recorder> {
    match shared.sources.probes_for(Source::EbpfExit)?.attach_forks() {
        Ok(probe) => {
            shared.recorded.get_or_init(|| probe.lineages.clone());
            Some(Recorder::new(probe))
        }
        Err(error) => {
            log::warn!("trees are followed by polling: {error:#}");
            None
        }
    }
}

impl TreeThread {
    fn restore(&mut self, stored: StoredTrees) {
        self.forest = Forest::restore(stored.forest);
        match self.shared.store.logged_reports(&stored.reports) {
            Ok(logged) => {
                for generation in logged {
                    self.forest.note_reported(generation);
                }
            }
            Err(error) => log::warn!("some orphans may be reported twice: {error:#}"),
        }
        for (generation, roots) in self.forest.sessions() {
            let Some(view) = stored.sessions.get(&generation).cloned() else {
                self.forest.unfollow(generation);
                continue;
            };
            for root in &roots {
                self.shared.add_name(*root, &view);
            }
            // The first task is the configuration, which gives each session its registry.
            self.sessions
                .insert(generation, FollowedSession { view, registry: Arc::default(), roots });
        }
        self.publish();
    }

    fn run(mut self) {
        loop {
            let mut surveys = Vec::new();
            for task in self.wait_for_tasks() {
                self.take_task(task, &mut surveys);
            }
            surveys.retain(|survey| !survey.reply.is_closed());
            if surveys.is_empty() && !self.is_update_due() {
                continue;
            }
            let updated = self.update();
            for survey in surveys {
                let result = updated.map(|()| self.survey(&survey));
                // This fails only if the caller has left.
                let _ = survey.reply.send(result);
            }
        }
    }

    fn wait_for_tasks(&self) -> Vec<Task> {
        self.shared.progress.begin_sleep();
        let wake_at =
            self.next_needed_update().map_or(self.next_tick, |due| due.min(self.next_tick));
        let mut tasks = self.shared.tasks.lock();
        if tasks.is_empty() {
            self.shared.has_tasks.wait_for(&mut tasks, wake_at.since(sys::now()));
        }
        self.shared.progress.begin_step();
        std::mem::take(&mut tasks)
    }

    fn take_task(&mut self, task: Task, surveys: &mut Vec<SurveyRequest>) {
        match task {
            Task::Configure(registries, settings) => self.configure(&registries, settings),
            Task::Follow(view, terms, registry) => {
                self.forest.follow(view.generation, terms);
                self.finished.remove(&view.generation);
                let earlier = self.sessions.remove(&view.generation);
                let mut roots = earlier.map(|session| session.roots).unwrap_or_default();
                roots.push(terms.owner);
                self.sessions
                    .insert(view.generation, FollowedSession { view: *view, registry, roots });
            }
            Task::Ended(Some(owner)) => self.forest.note_exit(owner),
            // The update reads from the event store which session it is.
            Task::Ended(None) => {}
            Task::Reported(generation) => {
                self.forest.note_reported(generation);
                self.reports.remove(&generation);
            }
            Task::Survey(request) => surveys.push(request),
        }
        self.has_news = true;
    }

    fn configure(&mut self, registries: &[Arc<Registry>], settings: Settings) {
        self.limit = settings.limits.processes_per_user;
        self.check_interval = settings.sweep_interval;
        if let Some(recorder) = &mut self.recorder {
            recorder.probe.set_limit(self.limit);
        }
        let mut unfollowed = Vec::new();
        for (generation, session) in &mut self.sessions {
            let View { registry: name, uid, .. } = &session.view;
            let has_trees = |it: &Registry| (it.tree && it.covers_user(*uid)) || *it.name == *LOCAL;
            match registries.iter().find(|it| it.name == *name && has_trees(it)) {
                Some(registry) => session.registry = registry.clone(),
                None => unfollowed.push(*generation),
            }
        }
        for generation in unfollowed {
            self.forest.unfollow(generation);
            self.finish(generation, false);
        }
    }

    /// Returns when a session next needs an update, allowing for the thread's rest.
    fn next_needed_update(&self) -> Option<Moment> {
        let due = if self.has_news { Moment::ZERO } else { self.forest.next_deadline()? };
        Some(due.max(self.last_update + self.last_cost * SHORT_REST).max(self.retry_at))
    }

    fn is_update_due(&mut self) -> bool {
        let now = sys::now();
        if self.next_needed_update().is_some_and(|due| now >= due) {
            return true;
        }
        if now < self.next_tick {
            return false;
        }
        self.next_tick = now + self.check_interval.unwrap_or(TICK).min(TICK);
        self.forget_finished_sessions(now);
        let has_changed = match &mut self.recorder {
            Some(recorder) => {
                self.has_news |= recorder.check_for_skips();
                recorder.probe.activity() != self.activity || self.forest.awaits_exit()
            }
            None => true,
        };
        let rest = (self.last_cost * LONG_REST).min(self.check_interval.unwrap_or(Duration::MAX));
        has_changed && !self.forest.is_empty() && now >= self.last_update + rest
    }

    fn update(&mut self) -> Result<(), Errno> {
        let began = clock(ClockId::ThreadCPUTime);
        self.has_news = false;
        self.activity = self.recorder.as_ref().map_or(0, |recorder| recorder.probe.activity());
        self.read_sessions();
        let mut observer = HostObserver::new(self.recorder.as_mut(), &self.shared.progress);
        let updated = self.forest.update(&mut observer, self.limit, sys::now());
        if updated.is_ok() {
            for (generation, is_complete) in self.forest.take_finished() {
                self.finish(generation, is_complete);
            }
            self.publish();
            self.save_and_report();
        }
        self.last_update = sys::now();
        self.last_cost = clock(ClockId::ThreadCPUTime) - began;
        updated.map_err(|error| {
            self.retry_at = sys::now() + TICK;
            Errno::from_raw_os_error(error.0.into())
        })
    }

    /// Copies each session's latest state from the event store. One that is not there has long ended.
    fn read_sessions(&mut self) {
        for (generation, session) in &mut self.sessions {
            if session.view.state != State::Dead {
                let row = self.shared.event_store.lock().table.get(&session.view).cloned();
                match row {
                    Some(row) => session.view = row.session.clone(),
                    None => session.view.state = State::Dead,
                }
            }
            if session.view.state == State::Dead {
                self.forest.note_ended(*generation);
            }
        }
    }

    fn finish(&mut self, generation: Generation, is_complete: bool) {
        let Some(session) = self.sessions.remove(&generation) else { return };
        self.reports.remove(&generation);
        self.finished.insert(generation, (SessionName::of(&session.view), is_complete));
        self.finished_order.push_back((sys::now(), generation, session.roots));
    }

    /// Forgets the sessions whose trees emptied long ago. Their names are kept until then, since a signal's
    /// sender may be gone before its victim is.
    fn forget_finished_sessions(&mut self, now: Moment) {
        while let Some((finished_at, generation, _)) = self.finished_order.front()
            && (now >= *finished_at + KEPT_AFTER_ENDING
                || self.finished_order.len() > FINISHED_LIMIT)
        {
            let generation = *generation;
            self.finished.remove(&generation);
            let roots = self.finished_order.pop_front().map(|(_, _, roots)| roots);
            // A session is followed again if its registry's `tree` is turned off and on.
            if !self.sessions.contains_key(&generation) {
                for root in roots.unwrap_or_default() {
                    self.shared.names.lock().remove(&(root, generation));
                }
            }
        }
    }

    fn publish(&self) {
        let skipped_forks = self.recorder.as_ref().map_or(0, Recorder::skipped_forks);
        self.shared.skipped_forks.store(skipped_forks, Relaxed);
        let mut published = Published::default();
        published.members.extend(self.forest.members().map(|it| (it.process, it.clone())));
        for tree in self.forest.trees(|_| true) {
            let View { uid, registry, .. } = &self.sessions[&tree.generation].view;
            let orphans = tree.members.iter().filter(|member| member.is_orphan).count();
            *published.orphans.entry((*uid, registry.clone())).or_default() += orphans as u64;
        }
        let earlier = std::mem::replace(&mut *self.shared.published.lock(), Arc::new(published));
        drop(earlier);
    }

    fn save_and_report(&mut self) {
        let due = self.forest.begin_reports(sys::now());
        let seq = self.shared.event_store.lock().seq;
        self.reports.extend(due.iter().map(|tree| (tree.generation, seq)));
        self.shared.store.save(StoredTrees {
            forest: self.forest.stored(),
            sessions: self.sessions.iter().map(|(key, it)| (*key, it.view.clone())).collect(),
            reports: self.reports.clone(),
        });
        report::start(&self.shared, due.into_iter().map(|tree| self.with_session(tree)).collect());
    }

    fn with_session(&self, tree: Tree) -> SessionTree {
        let FollowedSession { view, registry, .. } = &self.sessions[&tree.generation];
        SessionTree { session: view.clone(), registry: registry.clone(), tree }
    }

    fn survey(&self, request: &SurveyRequest) -> Survey {
        let filter = &request.filter;
        let trees = self.forest.trees(|generation| {
            filter.accepts(generation, &SessionName::of(&self.sessions[&generation].view))
        });
        let is_known = request.session.is_none_or(|generation| {
            self.sessions.contains_key(&generation) || self.finished.contains_key(&generation)
        });
        // A tree that was not complete can have members although it seemed to be empty.
        let may_have_dropped_members =
            self.finished.iter().any(|(generation, (name, is_complete))| {
                !is_complete && filter.accepts(*generation, name)
            });
        Survey {
            is_complete: self.recorder.is_some()
                && is_known
                && !may_have_dropped_members
                && trees.iter().all(|tree| tree.is_complete),
            trees: trees.into_iter().map(|tree| self.with_session(tree)).collect(),
        }
    }
}
