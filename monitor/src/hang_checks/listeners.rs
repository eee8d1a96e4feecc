//! Reads the accept queues of all listening UNIX sockets, on a thread of its own. One reading serves the
//! hang checks of every user, since the kernel lists all the sockets each time.

use std::{
    collections::HashMap,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use presenced_core::Wait;
use rustix::time::ClockId;

use super::budget::ONE_PART_IN;
use crate::{
    search::{holders_of, queues::Queues},
    sys::{self, clock},
};

/// Two searches for the holders of listeners are never further apart than this.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// This maps the inode number of each listener that has connections waiting to how long the first of
/// them has waited.
pub type Waits = Arc<HashMap<u32, Wait>>;

/// The latest reading of the queues, and the way to ask for another. No other lock is taken while
/// any of these three is held.
#[derive(Default)]
pub struct Listeners {
    /// This is the latest reading, with the time at which it was finished.
    latest: Mutex<Option<(Instant, Waits)>>,
    /// A message here wakes the thread. This is `None` until a reading is first needed, which starts
    /// it.
    requests: Mutex<Option<mpsc::SyncSender<()>>>,
    /// This has the pids that hold each listener that was asked about, or `None` until they have been
    /// searched for. An answer lasts until that listener's queue moves.
    holders: Mutex<HashMap<u32, Option<Vec<u32>>>>,
}

impl Listeners {
    /// Returns the latest reading, if there has been one.
    pub fn waits(&self) -> Option<Waits> {
        self.latest.lock().as_ref().map(|(_, waits)| waits.clone())
    }

    /// Whether this process alone has the listener open. The first call only asks for a search.
    pub fn is_only_holder(&self, pid: u32, listener: u32) -> bool {
        self.holders.lock().entry(listener).or_default().as_deref() == Some(&[pid])
    }

    /// Asks for a new reading, unless the last is younger than `age`. This does not wait for it.
    pub fn refresh(self: &Arc<Self>, age: Duration) {
        if self.latest.lock().as_ref().is_some_and(|(read, _)| read.elapsed() < age) {
            return;
        }
        let mut requests = self.requests.lock();
        if requests.is_none() {
            *requests = self.start_thread();
        }
        if let Some(requests) = &*requests {
            // This fails if a request is waiting already, which does just as well.
            let _ = requests.try_send(());
        }
    }

    /// Returns `None` if the thread cannot be started. The next refresh then tries again.
    fn start_thread(self: &Arc<Self>) -> Option<mpsc::SyncSender<()>> {
        let listeners = self.clone();
        let (sender, receiver) = mpsc::sync_channel(1);
        let thread = std::thread::Builder::new().name("listeners".into());
        thread.spawn(move || listeners.read_when_asked(&receiver)).ok()?;
        Some(sender)
    }

    fn read_when_asked(&self, requests: &mpsc::Receiver<()>) {
        let mut queues = Queues::default();
        let mut has_warned = false;
        let mut next_search = Instant::now();
        for () in requests {
            let cpu_time_before = clock(ClockId::ThreadCPUTime);
            if let Err(error) = queues.read(sys::now())
                && !has_warned
            {
                has_warned = true;
                log::warn!("cannot tell which listeners are not accepting: sock_diag: {error}");
            }
            let waits = Waits::from(queues.waits());
            let has_not_moved =
                |socket: &u32| waits.get(socket).is_some_and(|it| !it.lasted.is_zero());
            self.holders.lock().retain(|socket, _| has_not_moved(socket));
            *self.latest.lock() = Some((Instant::now(), waits));
            let cost = clock(ClockId::ThreadCPUTime) - cpu_time_before;

            // The search of /proc has its own CPU budget, so that its cost does not delay the next reading.
            if Instant::now() >= next_search {
                let search_cost = self.find_holders();
                next_search = Instant::now() + (search_cost * ONE_PART_IN).min(LONGEST_PAUSE);
            }
            // A reading costs more on a host with many sockets, so the sleep keeps it within budget.
            std::thread::sleep(cost * ONE_PART_IN);
        }
    }

    /// Answers the open questions about holders, and returns the CPU time that this took.
    fn find_holders(&self) -> Duration {
        let mut wanted = Vec::new();
        for (socket, pids) in self.holders.lock().iter() {
            if pids.is_none() {
                wanted.push(*socket);
            }
        }
        if wanted.is_empty() {
            return Duration::ZERO;
        }
        let cpu_time_before = clock(ClockId::ThreadCPUTime);
        for (socket, pids) in holders_of(&wanted).unwrap_or_default() {
            self.holders.lock().insert(socket, Some(pids));
        }
        clock(ClockId::ThreadCPUTime) - cpu_time_before
    }
}
