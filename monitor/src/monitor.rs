//! The running monitor: its workers, and what starts, reloads and stops them.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::Result;
use parking_lot::RwLock;
use presenced_core::Keep;
use serde::Serialize;

use crate::{
    config::{Config, LOCAL, Registry, Settings},
    events::{Time, Words},
    evidence::HOST,
    text::ShownPath,
    worker::{Explanation, Handle, Services},
};

pub struct Monitor {
    pub services: Services,
    pub started: Time,
    current: RwLock<Current>,
}

#[derive(Serialize)]
pub struct Explained {
    path: ShownPath,
    registries: Vec<Explanation>,
    stalled: Vec<Arc<str>>,
}

struct Current {
    settings: Settings,
    workers: BTreeMap<Arc<str>, Handle>,
}

impl Monitor {
    pub fn start(services: Services, config: Config) -> Result<Self> {
        let Config { settings, mut registries, .. } = config;
        if HOST.is_too_old {
            log::warn!("nothing will be removed: {}", Keep::OldKernel.explanation());
        }
        if !services.once {
            registries.push(Arc::new(Registry::local()));
        }
        let mut journal = services.journal.lock();
        let mut unwatched: Vec<_> =
            journal.table.rows().filter(|row| row.memory.finished.is_none()).cloned().collect();
        unwatched
            .retain(|row| registries.iter().all(|registry| registry.name != row.session.registry));
        unwatched.iter().for_each(|row| journal.abandon(row));
        drop(journal);
        let workers = registries
            .into_iter()
            .map(|r| Ok((r.name.clone(), Handle::spawn(services.clone(), r, settings)?)));
        let current = Current { settings, workers: workers.collect::<Result<_>>()? };
        Ok(Self { services, started: Time::now(), current: RwLock::new(current) })
    }

    pub fn settings(&self) -> Settings {
        self.current.read().settings
    }

    pub fn worker(&self, registry: &str) -> Option<Handle> {
        self.current.read().workers.get(registry).cloned()
    }

    pub fn workers(&self) -> Vec<Handle> {
        self.current.read().workers.values().cloned().collect()
    }

    /// Waits for every first scan, and returns the registries that hung instead.
    pub async fn scanned(&self) -> Vec<Arc<str>> {
        let mut stalled = Vec::new();
        for worker in self.workers() {
            if worker.scanned().await.is_err() {
                log::warn!(
                    "the registry `{}` is stalled: its filesystem is not answering",
                    worker.registry.name
                );
                stalled.push(worker.registry.name.clone());
            }
        }
        stalled
    }

    /// A registry that keeps its name keeps its worker, and with it every session and watch.
    /// Returns once the new configuration is in force, except in the stalled registries that it names.
    pub async fn reload(&self, config: Config) -> Result<Vec<Arc<str>>> {
        let Config { settings, registries, .. } = config;
        let mut old = self.current.read().workers.clone();
        let mut workers = BTreeMap::new();
        // What can fail comes first, so that a failure leaves the old configuration whole.
        for registry in registries.iter().filter(|registry| !old.contains_key(&registry.name)) {
            let spawned = Handle::spawn(self.services.clone(), registry.clone(), settings);
            let worker = spawned
                .inspect_err(|_| workers.values().for_each(|new: &Handle| new.stop(true)))?;
            workers.insert(registry.name.clone(), worker);
        }
        for registry in registries.into_iter().chain([old[LOCAL].registry.clone()]) {
            if let Some(mut worker) = old.remove(&registry.name) {
                worker.reconfigure(registry, settings);
                workers.insert(worker.registry.name.clone(), worker);
            }
        }
        self.services.journal.lock().set_limits(settings.limits);
        old.values().for_each(|worker| worker.stop(true));
        let mut stalled = Vec::new();
        for worker in workers.values() {
            if worker.caught_up().await.is_err() {
                stalled.push(worker.registry.name.clone());
            }
        }
        *self.current.write() = Current { settings, workers };
        for worker in old.values() {
            let _ = worker.stopped().await;
        }
        Ok(stalled)
    }

    /// `user` sees only their own files.
    pub async fn explain(&self, path: Arc<Path>, user: Option<u32>) -> Explained {
        let mut explained = Explained {
            path: ShownPath(path.clone()),
            registries: Vec::new(),
            stalled: Vec::new(),
        };
        for worker in self.workers() {
            match worker.explain(path.clone(), user).await {
                Ok(found) => explained.registries.extend(found),
                Err(_) => explained.stalled.push(worker.registry.name.clone()),
            }
        }
        explained
    }

    /// A worker that is stuck in a filesystem is left behind.
    pub async fn stop(&self) {
        let workers = self.workers();
        workers.iter().for_each(|worker| worker.stop(false));
        for worker in workers {
            let _ = worker.stopped().await;
        }
    }
}
