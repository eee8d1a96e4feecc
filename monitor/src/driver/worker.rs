//! A worker thread. It sleeps until there is news, passes that to the driver of the user whom it
//! concerns, and runs the engines' jobs.
//!
//! The kernel's reports are served first, and all other work is done in short slices. So a death never
//! waits long, however much else is queued.
//!
//! A worker usually serves one user. Each user has an *engine*, which judges their sessions in
//! small *jobs*, and a *driver*, which does the engine's I/O. A *report* is the kernel's word that
//! a process has exited or a socket has closed.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use presenced_core::{Engine, Input, Moment};

use super::{
    Driver, Services,
    token::{self, ENGINE_LIMIT, EngineId, Watched},
    tools::Tools,
};
use crate::{
    catch_up::RegistryThreads,
    dir_watcher::DirWatcher,
    pool::{Message, Refusal, StartWorker, WatchConfig},
    registry::tree::{Change, Relist},
    sys::{self, file_path, identity, priority, raw},
};

/// An engine serves this many reports, or this many timers, before anything else gets a turn.
const TURN: usize = 16;
/// Queued jobs run for this long before the worker looks for new reports.
const TIME_SLICE: Duration = Duration::from_micros(250);
const HOUSEKEEPING_PERIOD: Duration = Duration::from_secs(30);

struct Worker {
    tools: Tools,
    drivers: BTreeMap<EngineId, Driver>,
    engine_ids: HashMap<u32, EngineId>,
    /// The drivers take turns, and this is the one that gets the next time slice.
    next_turn: EngineId,
    last_housekeeping: Instant,
    is_stopping: bool,
    /// The pool has been told that the last user is gone, and sends no more messages.
    has_left_pool: bool,
}

/// Returns the function with which a registry's pool starts each of its workers.
pub fn starter(services: Services, watcher: Arc<DirWatcher>) -> StartWorker {
    Box::new(move |pool, inbox, config| {
        let finder = services.finder.clone();
        let threads = RegistryThreads { watcher: watcher.clone(), pool: pool.clone(), finder };
        let worker = Worker {
            tools: Tools::new(services.clone(), threads, inbox, config)?,
            drivers: BTreeMap::new(),
            engine_ids: HashMap::new(),
            next_turn: 0,
            last_housekeeping: Instant::now(),
            is_stopping: false,
            has_left_pool: false,
        };
        std::thread::Builder::new().name("worker".into()).spawn(|| worker.run())?;
        Ok(())
    })
}

impl Worker {
    fn run(mut self) {
        if !self.tools.services.is_one_pass {
            priority::enable();
        }
        sys::enter_fd_dir();
        while !self.is_done() {
            self.sleep();
            // A reload that protects a file must apply before the next removal.
            if let Some(config) = self.tools.inbox.take_config() {
                self.apply_config(config);
            }
            self.serve_reports();
            self.serve_signals();
            self.read_inbox();
            self.serve_timers();
            self.run_queued_jobs();
            if self.last_housekeeping.elapsed() >= HOUSEKEEPING_PERIOD {
                self.do_housekeeping();
            }
        }
        // The monitor goes on without this registry, so its watches must not stay in the kernel.
        if self.tools.threads.pool.is_abandoned() {
            for driver in self.drivers.values_mut() {
                driver.watches.remove_all(&mut self.tools.watcher);
                driver.waiters.unwatch_all(&mut self.tools.watcher);
            }
        }
        self.tools.inbox.close();
        if self.has_left_pool {
            drop(self);
            raw::release_memory();
        }
    }

    fn is_done(&self) -> bool {
        let has_stopped = self.is_stopping && self.drivers.values().all(|d| d.engine.has_stopped());
        has_stopped || self.has_left_pool || self.tools.threads.pool.is_abandoned()
    }

    fn sleep(&mut self) {
        let inbox = &self.tools.inbox;
        let deadline = self.drivers.values().filter_map(Driver::next_deadline).min();
        // A report that this thread has read from the kernel by itself has not touched the eventfd.
        let timeout = if inbox.reports.is_empty() && !self.tools.remote_dirs.is_busy() {
            deadline.map_or(HOUSEKEEPING_PERIOD, |due: Moment| due.since(sys::now()))
        } else {
            Duration::ZERO
        };
        if !timeout.is_zero() {
            inbox.progress.begin_sleep();
            priority::rest();
        }
        self.tools.watcher.poll(timeout).expect("epoll_wait fails only when it is misused");
        inbox.progress.begin_step();
        priority::charge();
    }

    fn apply_config(&mut self, config: WatchConfig) {
        self.tools.set_config(config);
        for driver in self.drivers.values_mut() {
            let config = self.tools.engine_config(driver.uid);
            driver.feed(Input::Configure(config), &mut self.tools);
        }
    }

    fn serve_reports(&mut self) {
        for report in self.tools.inbox.reports.take_all() {
            let (engine_id, watched) = token::split(report.key);
            if let Some(driver) = self.drivers.get_mut(&engine_id) {
                driver.take_report(watched, &report, &mut self.tools);
            }
        }
        if self.tools.inbox.reports.take_overflowed() {
            self.feed_all(|| Input::HintsLost);
        }
        for driver in self.drivers.values_mut() {
            run_turn(driver, Engine::start_urgent_job, &mut self.tools);
        }
    }

    fn serve_signals(&mut self) {
        for token in self.tools.inbox.reports.take_job_control() {
            if let (engine_id, Watched::Session(key)) = token::split(token)
                && let Some(driver) = self.drivers.get_mut(&engine_id)
            {
                driver.hang_checks.note_signal(key);
            }
        }
    }

    fn serve_timers(&mut self) {
        for driver in self.drivers.values_mut() {
            run_turn(driver, Engine::start_timer_job, &mut self.tools);
            if !self.is_stopping {
                driver.run_hang_checks(TIME_SLICE, &self.tools);
            }
        }
    }

    fn run_queued_jobs(&mut self) {
        let began = Instant::now();
        for (engine_id, driver) in self.drivers.range_mut(self.next_turn..) {
            while driver.run_job(Engine::start_job, &mut self.tools) {
                if began.elapsed() >= TIME_SLICE {
                    self.next_turn = engine_id + 1;
                    if self.drivers.range(self.next_turn..).next().is_none() {
                        self.next_turn = 0;
                    }
                    return;
                }
            }
        }
        self.next_turn = 0;
    }

    fn read_inbox(&mut self) {
        // Requests and answers wait until all news of files is queued, so that they come after it.
        let mut deferred = Vec::new();
        loop {
            let delivered = self.tools.inbox.take_all();
            if let Some(config) = delivered.config {
                self.apply_config(config);
            }
            for message in delivered.messages {
                match message {
                    Message::Request(..) | Message::Answers(_) | Message::ListingFinished => {
                        deferred.push(message);
                    }
                    _ => self.take_message(message),
                }
            }
            if delivered.has_overflowed {
                self.feed_all(|| Input::FileNewsLost);
            }
            if !self.follow_remote_dirs() {
                break;
            }
        }
        for message in deferred {
            self.take_message(message);
        }
    }

    fn take_message(&mut self, message: Message) {
        match message {
            Message::AddUser { uid, is_first_scan } => self.add_user(uid, is_first_scan),
            Message::Change(uid, change) => self.take_change(uid, change),
            Message::EndpointChanged(uid, key) => self.feed(uid, Input::EndpointChanged(key)),
            Message::Processes { uid, pids, is_listing } => {
                if let Some((driver, tools)) = self.driver_of(uid) {
                    driver.take_processes(pids, is_listing, tools);
                }
            }
            Message::EverythingChanged => self.feed_all(|| Input::SubtreeChanged(b"/"[..].into())),
            Message::HandOver { uid, path, role, carry_over } => {
                self.feed(uid, Input::FileHandedOver(path, role, carry_over));
            }
            Message::ListingFinished => self.feed_all(|| Input::ListingFinished),
            Message::Answers(answers) => {
                for answered in answers {
                    if let Some((driver, tools)) = self.driver_of(answered.uid) {
                        driver.take_answer(answered, tools);
                    }
                }
            }
            Message::Request(uid, request, responder) => match self.driver_of(uid) {
                Some((driver, tools)) => driver.take_request(request, responder, tools),
                None => responder.respond(Err(Refusal::Stalled)),
            },
            Message::CallerLeft(uid, request) => {
                if let Some((driver, tools)) = self.driver_of(uid) {
                    driver.cancel_if_abandoned(request, tools);
                }
            }
            Message::Stop { withdraw } => {
                self.is_stopping = true;
                self.feed_all(|| Input::Stop { withdraw });
            }
        }
    }

    fn take_change(&mut self, uid: u32, change: Change) {
        match change {
            Change::File { path, role, notice } => {
                self.feed(uid, Input::File(file_path(&path), role, notice));
            }
            Change::Hidden { path, notice } => {
                self.feed(uid, Input::HiddenFile(file_path(&path), notice));
            }
            Change::Subtree(root) => self.feed(uid, Input::SubtreeChanged(file_path(&root))),
            Change::RemoteSubtree(subtree) => self.tools.remote_dirs.add_subtree(subtree),
            Change::SubtreeRemoved(path) => self.tools.remote_dirs.remove_subtree(&path),
        }
    }

    /// Does the directory watcher's work for the directories that it has left to this worker. Returns
    /// whether that has sent any news of files, some of which may be in our own inbox now.
    fn follow_remote_dirs(&mut self) -> bool {
        if self.tools.remote_dirs.read_events() {
            self.feed_all(|| Input::HintsLost);
            self.tools.threads.watcher.list_again(Relist::All);
        }
        let Tools { remote_dirs, threads, inbox, .. } = &mut self.tools;
        if !remote_dirs.is_empty() {
            remote_dirs.poll();
        }
        let errors_before = remote_dirs.obstacles_version();
        let mut has_news = false;
        loop {
            let changes = remote_dirs.take_changes();
            has_news |= !changes.is_empty();
            threads.pool.deliver(changes);
            if !remote_dirs.is_busy() {
                break;
            }
            inbox.progress.begin_step();
            remote_dirs.step();
        }
        if remote_dirs.obstacles_version() != errors_before {
            self.tools.publish_health();
        }
        has_news
    }

    fn add_user(&mut self, uid: u32, is_first_scan: bool) {
        let after_last = self.drivers.last_key_value().map_or(0, |(engine_id, _)| engine_id + 1);
        let mut candidates = (after_last..ENGINE_LIMIT).chain(0..after_last);
        let Some(engine_id) = candidates.find(|engine_id| !self.drivers.contains_key(engine_id))
        else {
            log::warn!("cannot watch the files of uid {uid}: one worker has {ENGINE_LIMIT} users");
            return;
        };
        self.engine_ids.insert(uid, engine_id);
        self.drivers
            .insert(engine_id, Driver::start(uid, engine_id, is_first_scan, &mut self.tools));
    }

    fn driver_of(&mut self, uid: u32) -> Option<(&mut Driver, &mut Tools)> {
        let driver = self.drivers.get_mut(self.engine_ids.get(&uid)?)?;
        Some((driver, &mut self.tools))
    }

    fn feed(&mut self, uid: u32, input: Input) {
        if let Some((driver, tools)) = self.driver_of(uid) {
            driver.feed(input, tools);
        }
    }

    fn feed_all(&mut self, input: impl Fn() -> Input) {
        for driver in self.drivers.values_mut() {
            driver.feed(input(), &mut self.tools);
        }
    }

    /// Drops what is no longer needed: abandoned requests, users who have nothing left, and free memory.
    fn do_housekeeping(&mut self) {
        self.last_housekeeping = Instant::now();
        identity::refresh_groups();
        for driver in self.drivers.values_mut() {
            driver.cancel_abandoned_requests(&mut self.tools);
        }
        if self.tools.remote_dirs.is_empty() && !self.drivers.is_empty() {
            let Tools { threads, inbox, .. } = &self.tools;
            self.drivers.retain(|_, driver| {
                !(driver.engine.is_unused() && threads.pool.remove_user(driver.uid, inbox))
            });
            self.engine_ids.retain(|_, engine_id| self.drivers.contains_key(engine_id));
            self.engine_ids.shrink_to_fit();
            self.has_left_pool = self.drivers.is_empty();
        }
        raw::release_memory();
    }
}

/// Runs up to `TURN` jobs of the kind that `start` starts.
fn run_turn(driver: &mut Driver, start: fn(&mut Engine, Moment) -> bool, tools: &mut Tools) {
    for _ in 0..TURN {
        if !driver.run_job(start, tools) {
            break;
        }
    }
}
