//! The directory watcher's loop. `registry::tree` knows which directories there are. This file feeds
//! it inotify events, changes of the mount table and time, and sends what it finds to the workers.
//!
//! Each user's files are judged by a *worker* thread. A *scan* walks all of the registry's globs
//! from `/`, and inotify reports the changes in between. A *waiter* is another thread that has
//! asked to be told once the workers have been sent all that is known so far.

use std::{
    collections::{BTreeSet, VecDeque},
    fs::File,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use presenced_api::Time;
use presenced_core::Role;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::oneshot;

use super::{Delivered, DirWatcher, LeftSocket, Tasks};
use crate::{
    events::EventStore,
    pool::{Delivery, Health, Message, Pool, WatchConfig},
    registry::{
        plan::Plan,
        tree::{DirTree, Relist},
    },
    search,
    sys::{self, notify::WHOLE_QUEUE, priority},
};

const TICK: Duration = Duration::from_secs(1);
/// Each wake-up costs CPU time, so the thread sleeps up to this much longer than `TICK` when it has no
/// worker to start again and no directory to read.
const IDLE_DELAY: Duration = Duration::from_secs(4);

/// Events that follow each other closely are read this often, and not each with a wake-up of its own.
const READ_INTERVAL: Duration = Duration::from_millis(1);

/// One turn of the loop reads this many buffers of events, unless someone waits for all of them.
const READS_IN_A_TURN: usize = 8;

struct WatcherThread {
    shared: Arc<DirWatcher>,
    pool: Arc<Pool>,
    event_store: Arc<EventStore>,
    tree: DirTree,
    /// Polling /proc/self/mountinfo tells when something is mounted or unmounted.
    mount_table: File,
    /// Each waiter has the checkpoint that stands for the listings that it waits for.
    waiters: VecDeque<(u64, oneshot::Sender<()>)>,
    /// The checkpoint of the present configuration's first scan, until that is done.
    first_scan: Option<u64>,
    next_tick: Instant,
    last_read: Instant,
    /// What the published health was made from, so that it is made again only after a change.
    published_health: HealthVersion,
}

/// One of these two fields changes whenever the tree's errors may have.
#[derive(Default, PartialEq)]
struct HealthVersion {
    obstacles_version: u64,
    users_over_limit: Vec<u32>,
}

/// What has woken the thread, apart from its tasks.
struct Readiness {
    has_new_mounts: bool,
    has_events: bool,
}

/// Starts the thread. With `is_urgent`, it may use real-time priority.
pub fn spawn(
    shared: &Arc<DirWatcher>,
    pool: &Arc<Pool>,
    event_store: &Arc<EventStore>,
    is_urgent: bool,
) -> std::io::Result<()> {
    let WatchConfig { plan, settings } = pool.config();
    let watcher = WatcherThread {
        shared: shared.clone(),
        pool: pool.clone(),
        event_store: event_store.clone(),
        tree: DirTree::new(plan.clone(), 0, shared.inotify.new_queue(&shared.waker), true),
        mount_table: File::open("/proc/self/mountinfo")?,
        waiters: VecDeque::new(),
        first_scan: None,
        next_tick: Instant::now() + TICK,
        last_read: Instant::now(),
        published_health: HealthVersion::default(),
    };
    shared.configure(plan.registry.clone(), settings);
    std::thread::Builder::new().name("dir-watcher".into()).spawn(move || watcher.run(is_urgent))?;
    Ok(())
}

impl WatcherThread {
    fn run(mut self, is_urgent: bool) {
        if is_urgent {
            priority::enable();
        }
        sys::enter_fd_dir();
        loop {
            let readiness = self.sleep();
            let tasks = self.shared.take_tasks();
            if tasks.must_stop {
                self.shared.progress.begin_sleep();
                return;
            }
            self.take_turn(&readiness, tasks);
        }
    }

    fn take_turn(&mut self, readiness: &Readiness, tasks: Tasks) {
        if let Some((registry, settings)) = tasks.configuration {
            let plan = Plan::new(registry, self.users_with_stored_sessions());
            self.apply_config(WatchConfig { plan, settings });
        }
        let began = Instant::now();
        let has_waiters = !tasks.waiters.is_empty();
        if readiness.has_events || has_waiters {
            self.last_read = Instant::now();
            let reads = if has_waiters { WHOLE_QUEUE } else { READS_IN_A_TURN };
            self.shared.inotify.pump(reads, &self.shared.waker);
        }
        self.handle_events();
        self.deliver_changes();
        let time_for_events = began.elapsed();

        let has_new_mounts = readiness.has_new_mounts || (has_waiters && self.poll_mount_table());
        if has_new_mounts || tasks.relist != Relist::None {
            self.tree.scan(tasks.relist, true);
        }
        for socket in tasks.left_sockets {
            self.hand_over(socket);
        }
        for (what, waiter) in tasks.waiters {
            match what {
                Delivered::Events => notify(waiter),
                Delivered::Listings => self.waiters.push_back((self.tree.checkpoint(), waiter)),
            }
        }
        if Instant::now() >= self.next_tick {
            self.tick();
        }
        self.list_directories(time_for_events);
        self.publish();
    }

    fn sleep(&self) -> Readiness {
        let until_next_read = READ_INTERVAL.checked_sub(self.last_read.elapsed());
        let timeout = if self.tree.is_busy() {
            Duration::ZERO
        } else if let Some(until_next_read) = until_next_read {
            until_next_read
        } else {
            self.next_wake_up().saturating_duration_since(Instant::now())
        };
        if !timeout.is_zero() {
            self.shared.progress.begin_sleep();
            priority::rest();
        }
        let mut polled = [
            PollFd::new(&self.shared.waker, PollFlags::IN),
            PollFd::new(&self.mount_table, PollFlags::PRI),
            PollFd::new(&self.shared.inotify, PollFlags::IN),
        ];
        // inotify is left out of the poll until `READ_INTERVAL` has passed since it was last read.
        let count = if until_next_read.is_some() { 2 } else { 3 };
        // An interruption by a signal only costs one needless turn.
        let _ = poll(&mut polled[..count], timeout.try_into().ok().as_ref());
        self.shared.progress.begin_step();
        priority::charge();
        let [was_woken, has_new_mounts, has_events] = polled.map(|fd| !fd.revents().is_empty());
        if was_woken {
            self.shared.waker.reset();
        }
        Readiness { has_new_mounts, has_events }
    }

    /// Returns when the thread must wake up by itself, if no event or task wakes it sooner.
    fn next_wake_up(&self) -> Instant {
        if !self.pool.unserved_users().is_empty() {
            return self.next_tick;
        }
        self.tree.next_routine_work().clamp(self.next_tick, self.next_tick + IDLE_DELAY)
    }

    /// A waiter may have mounted something after the last `sleep` and before it asked.
    fn poll_mount_table(&self) -> bool {
        let mut polled = [PollFd::new(&self.mount_table, PollFlags::PRI)];
        poll(&mut polled, Some(&Timespec::default())) == Ok(1)
    }

    fn apply_config(&mut self, config: WatchConfig) {
        self.tree.replan(config.plan.clone(), config.settings.limits.sessions_per_user);
        self.pool.set_config(config);
        self.tree.scan(Relist::All, true);
        let checkpoint = self.tree.checkpoint();
        self.first_scan = Some(checkpoint);
        // The listings that they were waiting for were dropped with the old configuration.
        for (awaited, _) in &mut self.waiters {
            *awaited = checkpoint;
        }
        for uid in self.users_with_stored_sessions() {
            self.pool.serve(uid);
        }
    }

    fn users_with_stored_sessions(&self) -> BTreeSet<u32> {
        let name = self.pool.config().plan.registry.name.clone();
        let store = self.event_store.lock();
        let mut users: BTreeSet<_> =
            store.table.unfinished(&name, None).map(|row| row.session.uid).collect();
        if *name == *presenced_api::LOCAL {
            users.extend(store.table.waiters(None).map(|row| row.uid));
        }
        users
    }

    /// Expands `~` again, and returns whether the set of home directories has changed.
    fn refresh_homes(&mut self) -> bool {
        let WatchConfig { plan, settings } = self.pool.config();
        let Some(plan) = plan.renewed(self.pool.users()) else { return false };
        self.apply_config(WatchConfig { plan, settings });
        true
    }

    fn handle_events(&mut self) {
        let touched = self.shared.endpoints.take_touched_sessions();
        let has_overflowed = self.tree.read_events();
        // If inotify has lost events, any file may have changed.
        if has_overflowed || touched.is_none() {
            self.pool.broadcast(|| Message::EverythingChanged);
            self.tree.scan(Relist::All, true);
        }
        for (uid, key) in touched.unwrap_or_default() {
            self.pool.post(uid, Message::EndpointChanged(uid, key), Delivery::IfUserHasWorker);
        }
        if std::mem::take(&mut self.tree.has_new_accounts) {
            self.refresh_homes();
        }
    }

    fn deliver_changes(&mut self) {
        let changes = self.tree.take_changes();
        let plan = self.pool.config().plan;
        // A new user's home is watched first. Otherwise their socket would seem to have no record.
        let mut lacks_home = false;
        for uid in BTreeSet::from_iter(changes.iter().map(|(uid, _)| *uid)) {
            lacks_home |= plan.lacks_home_of(uid);
        }
        if lacks_home {
            self.refresh_homes();
        }
        self.pool.deliver(changes);
    }

    /// Listings get at least one step, and as much time as the events took, so that a flood of
    /// events cannot starve them.
    fn list_directories(&mut self, time: Duration) {
        let began = Instant::now();
        loop {
            self.tree.step();
            self.deliver_changes();
            if !self.tree.is_busy() || began.elapsed() >= time {
                return;
            }
        }
    }

    /// Passes a socket that an ended session has left behind to its user's worker, if a glob
    /// matches it.
    fn hand_over(&self, socket: LeftSocket) {
        let LeftSocket { uid, path, entry, carry_over } = socket;
        if let Some(path) = self.tree.socket_path(&path, entry) {
            let path = sys::file_path(&path);
            let message = Message::HandOver { uid, path, role: Role::Socket, carry_over };
            self.pool.post(uid, message, Delivery::Always);
        }
    }

    /// Does the work that may be due each second: it retries workers that could not start, polls the
    /// directories that inotify does not cover, and starts a routine scan if it is time.
    fn tick(&mut self) {
        self.next_tick = Instant::now() + TICK;
        self.waiters.retain(|(_, waiter)| !waiter.is_closed());
        for uid in self.pool.unserved_users() {
            if self.pool.serve(uid) {
                self.tree.scan(Relist::Of(uid), true);
            }
        }
        search::shrink_pid_index();
        self.tree.poll();
        if self.tree.is_due_a_scan() && !self.refresh_homes() {
            self.tree.scan(Relist::None, false);
        }
    }

    /// Shows other threads how the listings stand, and wakes those that were waiting for them.
    fn publish(&mut self) {
        if self.tree.take_scanned() {
            *self.shared.last_scan.lock() = Some(Time::now());
        }
        self.publish_health();
        if self.first_scan.is_some_and(|checkpoint| self.tree.is_done_up_to(checkpoint)) {
            self.first_scan = None;
            self.shared
                .has_directory
                .store(self.tree.globs_with_directory().next().is_some(), Relaxed);
            self.pool.finish_listing();
        }
        let tree = &self.tree;
        while let Some((_, waiter)) =
            self.waiters.pop_front_if(|(checkpoint, _)| tree.is_done_up_to(*checkpoint))
        {
            notify(waiter);
        }
    }

    /// Collecting the errors takes a pass over them all, so a busy watcher puts it off until it matters.
    fn publish_health(&mut self) {
        let current = HealthVersion {
            obstacles_version: self.tree.obstacles_version(),
            users_over_limit: self.tree.users_over_limit.keys().copied().collect(),
        };
        let is_waiter_due = self
            .waiters
            .front()
            .is_some_and(|(checkpoint, _)| self.tree.is_done_up_to(*checkpoint));
        let have_limits_changed =
            current.users_over_limit != self.published_health.users_over_limit;
        let matters_now = is_waiter_due || have_limits_changed || !self.tree.is_busy();
        if current != self.published_health && matters_now {
            self.published_health = current;
            *self.shared.health.lock() = Health::of(&self.tree);
        }
    }
}

fn notify(waiter: oneshot::Sender<()>) {
    // This fails only if the waiter has given up.
    let _ = waiter.send(());
}
