//! Limits what one user's requests can take of the server, so that no user can starve another.
//! `connections.rs` keeps one `Account` for each uid that is connected.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
};

use tokio::sync::{Mutex, Notify, OwnedSemaphorePermit, Semaphore};

use crate::Service;

/// How many listings a user may have open. Each one holds a copy of its sessions until it is read.
const LISTINGS: usize = 2;
/// How many `explain` requests a user may have under way. Each one takes a thread, which a hung
/// filesystem can block for ever.
const PATH_WALKS: usize = 4;
/// How many connections of all users may be waiting before only root's can. Each takes some memory.
const WAITING_LIMIT: usize = 16_384;

pub struct Account {
    /// This is held while one of the user's connections is polled.
    turn: Mutex<()>,
    listings: Arc<Semaphore>,
    pub path_walks: Arc<Semaphore>,
    /// How many of the user's connections are waiting, and how many of all users'.
    waiting: AtomicUsize,
    all_waiting: Arc<AtomicUsize>,
}

/// A connection that waits for a claim counts against another limit than the others, for as long as it
/// has one of these. So a long queue does not keep the user's other commands out.
pub struct Waiting(Arc<Account>);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
        self.0.all_waiting.fetch_sub(1, Relaxed);
    }
}

/// A waker that notifies `in_turns`, so that it queues for a turn only when there is work to do.
struct WakeSignal(Notify);

impl Wake for WakeSignal {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

impl Account {
    pub(crate) fn new(all_waiting: Arc<AtomicUsize>) -> Arc<Self> {
        Arc::new(Self {
            turn: Mutex::new(()),
            listings: Semaphore::new(LISTINGS).into(),
            path_walks: Semaphore::new(PATH_WALKS).into(),
            waiting: AtomicUsize::new(0),
            all_waiting,
        })
    }

    /// Returns `None` if too many of all users' connections are waiting already.
    pub fn begin_waiting(self: &Arc<Self>, uid: u32) -> Option<Waiting> {
        if uid != 0 && self.all_waiting.load(Relaxed) >= WAITING_LIMIT {
            return None;
        }
        self.waiting.fetch_add(1, Relaxed);
        self.all_waiting.fetch_add(1, Relaxed);
        Some(Waiting(self.clone()))
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    /// Waits until the user may open another listing.
    pub async fn listing(&self) -> OwnedSemaphorePermit {
        self.listings.clone().acquire_owned().await.expect("it is never closed")
    }

    /// Returns whether the account is unused, so that dropping it resets no limit.
    pub(crate) fn is_idle(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1 && self.path_walks.available_permits() == PATH_WALKS
    }

    /// Runs `work` one poll at a time. All of a user's connections take turns under one lock, so a
    /// user with many connections gets no more polls than a user with one.
    pub(crate) async fn in_turns<S: Service, T>(
        &self,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> T {
        let wake_signal = Arc::new(WakeSignal(Notify::new()));
        let waker = Waker::from(wake_signal.clone());
        loop {
            let turn = self.turn.lock().await;
            S::charge();
            let step = work.as_mut().poll(&mut Context::from_waker(&waker));
            tokio::task::yield_now().await;
            drop(turn);
            match step {
                Poll::Ready(done) => return done,
                Poll::Pending => wake_signal.0.notified().await,
            }
        }
    }
}
