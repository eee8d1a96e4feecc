//! How other threads reach a worker.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::time::ClockId;
use tokio::sync::{oneshot, watch};

use super::{Request, Shared, Worker};
use crate::{
    config::{Registry, Settings},
    events::Time,
    sources::mailbox::Mailbox,
    sys::clock,
};

/// A worker that spends this long on one small step is stuck in a filesystem.
const STALL: Duration = Duration::from_secs(3);
const STALL_POLL: Duration = Duration::from_millis(250);

/// The worker is not getting on.
pub struct Stalled;

#[derive(Clone, Default)]
pub struct Health {
    pub last_scan: Option<Time>,
    /// Each with the uid that it concerns.
    pub errors: Vec<(u32, String)>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Scanning,
    Watching,
    Stopped,
}

pub(super) struct Link {
    pub mailbox: Arc<Mailbox>,
    pub health: Mutex<Health>,
    requests: Mutex<Vec<Request>>,
    /// When the current step began, in milliseconds on the monotonic clock. 0 while asleep.
    busy_since: AtomicU64,
    phase: watch::Sender<Phase>,
}

fn now_ms() -> u64 {
    clock(ClockId::Monotonic).as_millis() as u64
}

impl Link {
    pub fn set_busy(&self, busy: bool) {
        self.busy_since.store(if busy { now_ms() } else { 0 }, Relaxed);
    }

    pub fn set_scanned(&self) {
        self.phase.send_replace(Phase::Watching);
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.lock().is_empty()
    }

    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock())
    }
}

#[derive(Clone)]
pub struct Handle {
    pub registry: Arc<Registry>,
    link: Arc<Link>,
}

impl Handle {
    pub fn spawn(shared: Shared, registry: Arc<Registry>, settings: Settings) -> Result<Self> {
        let link = Arc::new(Link {
            mailbox: Arc::new(Mailbox::new()?),
            health: Mutex::default(),
            requests: Mutex::default(),
            busy_since: AtomicU64::new(now_ms()),
            phase: watch::Sender::new(Phase::Scanning),
        });
        let handle = Self { registry: registry.clone(), link: link.clone() };
        let (report, started) = std::sync::mpsc::channel();
        std::thread::Builder::new().name("registry".into()).spawn(move || {
            match Worker::new(shared, link.clone(), registry, settings) {
                Ok(worker) => {
                    let _ = report.send(Ok(()));
                    worker.run();
                }
                Err(error) => drop(report.send(Err(error))),
            }
            link.phase.send_replace(Phase::Stopped);
        })?;
        started
            .recv()?
            .with_context(|| format!("cannot watch the registry `{}`", handle.registry.name))?;
        Ok(handle)
    }

    pub fn health(&self) -> Health {
        self.link.health.lock().clone()
    }

    pub fn is_stalled(&self) -> bool {
        let since = self.link.busy_since.load(Relaxed);
        since != 0 && now_ms().saturating_sub(since) > STALL.as_millis() as u64
    }

    /// Waits for `work` for as long as the worker is getting on.
    async fn unless_stalled<T>(&self, work: impl Future<Output = Option<T>>) -> Result<T, Stalled> {
        let stall = async {
            while !self.is_stalled() {
                tokio::time::sleep(STALL_POLL).await;
            }
        };
        tokio::select! {
            biased;
            done = work => done.ok_or(Stalled),
            () = stall => Err(Stalled),
        }
    }

    async fn reached(&self, phase: Phase) -> Result<(), Stalled> {
        let mut phases = self.link.phase.subscribe();
        self.unless_stalled(async { phases.wait_for(|now| *now >= phase).await.ok().map(drop) })
            .await
    }

    pub async fn scanned(&self) -> Result<(), Stalled> {
        self.reached(Phase::Watching).await
    }

    pub async fn stopped(&self) -> Result<(), Stalled> {
        self.reached(Phase::Stopped).await
    }

    pub(super) fn tell(&self, request: impl FnOnce(&mut Worker) + Send + 'static) {
        self.link.requests.lock().push(Box::new(request));
        self.link.mailbox.ring();
    }

    pub(super) async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Result<T, Stalled> {
        if self.is_stalled() || *self.link.phase.borrow() == Phase::Stopped {
            return Err(Stalled);
        }
        let (reply, answer) = oneshot::channel();
        self.tell(move |worker| {
            // Nothing is done for a caller that has given up.
            if !reply.is_closed() {
                let _ = reply.send(question(worker));
            }
        });
        self.unless_stalled(async { answer.await.ok() }).await
    }
}
