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

use super::{Services, Stage, Worker, agenda::Request};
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

/// When a thread's current step began, in milliseconds on the monotonic clock. 0 while it sleeps.
#[derive(Default)]
pub(super) struct Pulse(AtomicU64);

fn now_ms() -> u64 {
    clock(ClockId::Monotonic).as_millis() as u64
}

impl Pulse {
    pub fn beat(&self) {
        self.0.store(now_ms(), Relaxed);
    }

    pub fn rest(&self) {
        self.0.store(0, Relaxed);
    }

    fn has_stopped(&self) -> bool {
        let since = self.0.load(Relaxed);
        since != 0 && now_ms().saturating_sub(since) > STALL.as_millis() as u64
    }
}

pub(super) struct Link {
    pub mailbox: Arc<Mailbox>,
    pub health: Mutex<Health>,
    pub pulse: Pulse,
    pub survey_pulse: Arc<Pulse>,
    requests: Mutex<Vec<Request>>,
    /// Not a request, because it must come before all the work that is queued.
    configuration: Mutex<Option<(Arc<Registry>, Settings)>>,
    stage: watch::Sender<Stage>,
}

impl Link {
    pub fn set_stage(&self, stage: Stage) {
        self.stage.send_replace(stage);
    }

    pub fn take_configuration(&self) -> Option<(Arc<Registry>, Settings)> {
        self.configuration.lock().take()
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
    pub fn spawn(services: Services, registry: Arc<Registry>, settings: Settings) -> Result<Self> {
        let link = Arc::new(Link {
            mailbox: Arc::new(Mailbox::new()?),
            health: Mutex::default(),
            requests: Mutex::default(),
            pulse: Pulse(now_ms().into()),
            survey_pulse: Arc::default(),
            configuration: Mutex::default(),
            stage: watch::Sender::new(Stage::Scanning),
        });
        let handle = Self { registry: registry.clone(), link: link.clone() };
        let (report, started) = std::sync::mpsc::channel();
        std::thread::Builder::new().name("registry".into()).spawn(move || {
            match Worker::new(services, link.clone(), registry, settings) {
                Ok(worker) => {
                    let _ = report.send(Ok(()));
                    worker.run();
                }
                Err(error) => drop(report.send(Err(error))),
            }
            link.stage.send_replace(Stage::Stopped);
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
        self.link.pulse.has_stopped() || self.link.survey_pulse.has_stopped()
    }

    /// The worker takes it up before its next step, which [`Self::caught_up`] waits for.
    pub fn reconfigure(&mut self, registry: Arc<Registry>, settings: Settings) {
        self.registry = registry.clone();
        *self.link.configuration.lock() = Some((registry, settings));
        self.link.mailbox.ring();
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

    async fn reached(&self, stage: Stage) -> Result<(), Stalled> {
        let mut stages = self.link.stage.subscribe();
        self.unless_stalled(async { stages.wait_for(|now| *now >= stage).await.ok().map(drop) })
            .await
    }

    pub async fn scanned(&self) -> Result<(), Stalled> {
        self.reached(Stage::Watching).await
    }

    pub async fn caught_up(&self) -> Result<(), Stalled> {
        self.scanned().await?;
        self.ask(|_| ()).await
    }

    pub async fn stopped(&self) -> Result<(), Stalled> {
        self.reached(Stage::Stopped).await
    }

    pub(super) fn tell(&self, request: impl FnOnce(&mut Worker) + Send + 'static) {
        self.link.requests.lock().push(Box::new(request));
        self.link.mailbox.ring();
    }

    pub(super) async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Result<T, Stalled> {
        self.exchange(|worker, reply| drop(reply.send(question(worker)))).await
    }

    /// For a question that the worker may put aside, and answer later.
    pub(super) async fn exchange<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Worker, oneshot::Sender<T>) + Send + 'static,
    ) -> Result<T, Stalled> {
        if self.is_stalled() || *self.link.stage.borrow() == Stage::Stopped {
            return Err(Stalled);
        }
        let (reply, answer) = oneshot::channel();
        self.tell(move |worker| {
            // Nothing is done for a caller that has given up.
            if !reply.is_closed() {
                question(worker, reply);
            }
        });
        self.unless_stalled(async { answer.await.ok() }).await
    }
}
