//! The thread that finds the processes which a registry's `processes` names, and tells their users'
//! workers. One thread serves every registry, and starts when the first needs it.
//!
//! The exec probe reports such a process at once. /proc is listed as well, for a host without that probe
//! and for what the probe cannot see, such as a daemon's forked child. This thread reads only names,
//! which cannot hang. The rest of a process is examined by its own user's worker.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::{
    event::{PollFd, PollFlags, poll},
    time::ClockId,
};
use tokio::sync::oneshot;

use crate::{
    config::Registry,
    evidence::process,
    pool::{Delivery, Message, Pool},
    sources::{Source, Sources, ebpf::NameProbe},
    sys::{clock, identity, waker::Waker},
};

/// /proc is listed this often without the exec probe, and this soon after one of its reports.
const SHORT_INTERVAL: Duration = Duration::from_secs(1);
const LONG_INTERVAL: Duration = Duration::from_secs(10);
/// On a host with many processes, listings are further apart: this many times the CPU time of one.
const REST_FACTOR: u32 = 200;
const REPORTS_IN_A_TURN: usize = 256;

pub struct ProcessFinder {
    sources: Arc<Sources>,
    /// No other lock is taken while this one is held.
    tasks: Mutex<Tasks>,
}

#[derive(Default)]
struct Tasks {
    /// This wakes the thread, if that has been started.
    waker: Option<Arc<Waker>>,
    pools: Vec<Weak<Pool>>,
    /// Each is told whether the next listing has succeeded.
    waiters: Vec<oneshot::Sender<bool>>,
    wants_listing: bool,
}

/// A registry that has `processes`, with its workers.
struct Target {
    pool: Arc<Pool>,
    registry: Arc<Registry>,
}

struct FinderThread {
    shared: Arc<ProcessFinder>,
    waker: Arc<Waker>,
    probe: Option<NameProbe>,
    /// A listing is due at this time, but waits for the end of the rest after the last one.
    next_listing: Instant,
    rested_at: Instant,
}

impl ProcessFinder {
    pub fn new(sources: Arc<Sources>) -> Arc<Self> {
        Arc::new(Self { sources, tasks: Mutex::default() })
    }

    /// Finds processes for this pool's registry from now on. The channel gets true once its workers have
    /// been told of all that run now.
    pub fn list(self: &Arc<Self>, pool: &Arc<Pool>) -> io::Result<oneshot::Receiver<bool>> {
        let mut tasks = self.tasks.lock();
        let waker = match tasks.waker.clone() {
            Some(waker) => waker,
            None => tasks.waker.insert(self.start_thread()?).clone(),
        };
        let pool = Arc::downgrade(pool);
        tasks.pools.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&pool));
        tasks.pools.push(pool);
        let (sender, receiver) = oneshot::channel();
        tasks.waiters.push(sender);
        waker.wake();
        Ok(receiver)
    }

    /// Asks for a listing as soon as the thread has rested from the last.
    pub fn list_again(&self) {
        let mut tasks = self.tasks.lock();
        tasks.wants_listing = true;
        if let Some(waker) = &tasks.waker {
            waker.wake();
        }
    }

    fn start_thread(self: &Arc<Self>) -> io::Result<Arc<Waker>> {
        let waker = Waker::new()?;
        let now = Instant::now();
        let thread = FinderThread {
            shared: self.clone(),
            waker: waker.clone(),
            probe: None,
            next_listing: now,
            rested_at: now,
        };
        std::thread::Builder::new().name("process-finder".into()).spawn(|| thread.run())?;
        Ok(waker)
    }
}

impl FinderThread {
    fn run(mut self) {
        if let Some(probes) = self.shared.sources.probes_for(Source::EbpfExit) {
            match probes.attach_names() {
                Ok(probe) => self.probe = Some(probe),
                Err(error) => log::warn!("`processes` are found by polling: {error:#}"),
            }
        }
        loop {
            self.sleep();
            let mut tasks = self.shared.tasks.lock();
            let waiters = std::mem::take(&mut tasks.waiters);
            if std::mem::take(&mut tasks.wants_listing) {
                self.next_listing = Instant::now();
            }
            let pools = tasks.pools.clone();
            drop(tasks);

            let targets: Vec<_> = pools.iter().filter_map(Target::of).collect();
            self.pass_on_reports(&targets);
            if !waiters.is_empty() || Instant::now() >= self.next_listing.max(self.rested_at) {
                let is_listed = self.list(&targets);
                for waiter in waiters {
                    // This fails only if the waiter has given up.
                    let _ = waiter.send(is_listed);
                }
            }
        }
    }

    fn sleep(&self) {
        let timeout =
            self.next_listing.max(self.rested_at).saturating_duration_since(Instant::now());
        let mut polled = vec![PollFd::new(&self.waker, PollFlags::IN)];
        if let Some(probe) = &self.probe {
            polled.push(PollFd::new(probe, PollFlags::IN));
        }
        // An interruption by a signal only costs one needless turn.
        let _ = poll(&mut polled, timeout.try_into().ok().as_ref());
        self.waker.reset();
    }

    fn pass_on_reports(&mut self, targets: &[Target]) {
        let Some(probe) = &mut self.probe else { return };
        for report in probe.take_reports(REPORTS_IN_A_TURN) {
            self.next_listing = self.next_listing.min(Instant::now() + SHORT_INTERVAL);
            let Some(uid) = watched_user_of(report.pid) else { continue };
            let comm = report.comm.split(|byte| *byte == 0).next().unwrap_or_default();
            for Target { pool, registry } in targets {
                if registry.has_process_name(OsStr::from_bytes(comm), uid) {
                    let message =
                        Message::Processes { uid, pids: vec![report.pid], is_listing: false };
                    pool.post(uid, message, Delivery::Always);
                }
            }
        }
    }

    /// Returns false if /proc could not be listed.
    fn list(&mut self, targets: &[Target]) -> bool {
        let began = clock(ClockId::ThreadCPUTime);
        // The filter comes first, so that no process can start between the listing and the probe.
        let has_probe = self.update_filter(targets);
        let listed = deliver_listing(targets);
        if let Err(error) = listed {
            log::warn!("cannot list the processes: {error}");
        }
        let mut interval = if has_probe { LONG_INTERVAL } else { SHORT_INTERVAL };
        let mut rest = (clock(ClockId::ThreadCPUTime) - began) * REST_FACTOR;
        if let Some(configured) =
            targets.iter().find_map(|it| it.pool.config().settings.sweep_interval)
        {
            interval = interval.min(configured);
            rest = rest.min(configured);
        }
        self.next_listing = Instant::now() + interval;
        self.rested_at = Instant::now() + rest;
        listed.is_ok()
    }

    /// Returns whether the exec probe now reports every wanted name.
    fn update_filter(&mut self, targets: &[Target]) -> bool {
        let Some(probe) = &mut self.probe else { return false };
        let names = targets.iter().filter_map(|target| target.registry.processes.as_ref());
        let prefixes: BTreeSet<_> = names.flat_map(|names| names.prefixes.clone()).collect();
        probe.set_prefixes(&prefixes).is_ok()
    }
}

impl Target {
    fn of(pool: &Weak<Pool>) -> Option<Self> {
        let pool = pool.upgrade()?;
        let registry = pool.config().plan.registry.clone();
        if registry.processes.is_none() || pool.is_stopping() {
            return None;
        }
        Some(Self { pool, registry })
    }
}

/// Tells each worker which of its user's processes have a wanted name, even if none has.
fn deliver_listing(targets: &[Target]) -> rustix::io::Result<()> {
    if targets.is_empty() {
        return Ok(());
    }
    let mut found = Vec::new();
    for target in targets {
        found.push(BTreeMap::from_iter(
            target.pool.users().into_iter().map(|uid| (uid, Vec::new())),
        ));
    }
    for pid in process::numbers_in("/proc")? {
        let Some(uid) = watched_user_of(pid) else { continue };
        if !targets.iter().any(|target| target.registry.covers_user(uid)) {
            continue;
        }
        let comm = match process::read(pid, "comm") {
            Err(error) if process::has_gone(error) || process::is_refused(error) => continue,
            comm => comm?,
        };
        let comm = OsStr::from_bytes(comm.strip_suffix(b"\n").unwrap_or(&comm));
        for (target, by_user) in targets.iter().zip(&mut found) {
            if target.registry.has_process_name(comm, uid) {
                by_user.entry(uid).or_default().push(pid);
            }
        }
    }
    for (target, by_user) in targets.iter().zip(found) {
        for (uid, pids) in by_user {
            let when = if pids.is_empty() { Delivery::IfUserHasWorker } else { Delivery::Always };
            target.pool.post(uid, Message::Processes { uid, pids, is_listing: true }, when);
        }
    }
    Ok(())
}

/// Returns the user of a process. A monitor without root watches only its own user's.
fn watched_user_of(pid: u32) -> Option<u32> {
    process::uid_of(pid).filter(|uid| identity::is_root() || *uid == identity::own_uid())
}
