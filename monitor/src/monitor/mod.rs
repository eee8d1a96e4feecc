//! The running monitor: it starts, reloads and stops its registries, and lets the API find them.
//!
//! A *registry* is one configured set of files to watch, and runs threads of its own behind a
//! [`Handle`]. Its *first scan* judges the files that exist when it starts. It is *stalled* while
//! one of its threads is stuck in a filesystem.

mod handle;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::Result;
use arcstr::ArcStr;
use futures_util::future::join_all;
use parking_lot::RwLock;
use presenced_api::{Time, text::ShownPath};
use presenced_core::KeepReason;
use serde::Serialize;
use tokio::sync::{Semaphore, oneshot};

pub use self::handle::Handle;
use crate::{
    config::{Config, Settings},
    driver::{self, Services},
    events::Reason,
    evidence::HOST,
    pool::{Explanation, Refusal, STALL},
};

type Handles = BTreeMap<ArcStr, Handle>;

pub struct Monitor {
    pub services: Services,
    pub started: Time,
    /// No other lock is taken while this one is held.
    current: RwLock<Current>,
    /// The first scan is over.
    is_ready: AtomicBool,
}

/// What a reload replaces.
struct Current {
    settings: Settings,
    observers: Vec<u32>,
    handles: Handles,
}

/// The reply of `GET /v1/explain`.
#[derive(Serialize)]
pub struct Explained {
    path: ShownPath,
    registries: Vec<Explanation>,
    stalled: Vec<ArcStr>,
}

impl Monitor {
    pub fn start(services: Services, config: Config) -> Result<Self> {
        let Config { settings, mut registries, claims, observers, .. } = config;
        if HOST.is_too_old {
            log::warn!("nothing will be removed: {}", KeepReason::OldKernel.explanation());
        }
        if services.is_one_pass {
            registries.retain(|registry| registry.has_files());
        } else {
            registries.push(claims);
        }
        end_stored_sessions(&services, |name| registries.iter().all(|r| *r.name != *name));
        if !services.is_one_pass {
            services.trees.configure(registries.clone(), settings);
        }
        let mut handles = Handles::new();
        for registry in registries {
            handles.insert(registry.name.clone(), Handle::start(&services, registry, settings)?);
        }
        let current = RwLock::new(Current { settings, observers, handles });
        Ok(Self { services, started: Time::now(), current, is_ready: AtomicBool::new(false) })
    }

    pub fn settings(&self) -> Settings {
        self.current.read().settings
    }

    /// Returns the uids that may read every user's sessions.
    pub fn observers(&self) -> Vec<u32> {
        self.current.read().observers.clone()
    }

    /// Returns the names of the registries.
    pub fn names(&self) -> Vec<ArcStr> {
        self.current.read().handles.keys().cloned().collect()
    }

    pub fn registry(&self, name: &str) -> Option<Handle> {
        self.current.read().handles.get(name).cloned()
    }

    pub fn registries(&self) -> Vec<Handle> {
        self.current.read().handles.values().cloned().collect()
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Relaxed)
    }

    /// Waits for the first scan of one user's files, or of all. A stalled registry is not waited for,
    /// and says so in the replies that concern it.
    pub async fn scanned(&self, user: Option<u32>) {
        if self.is_ready() {
            return;
        }
        join_all(self.registries().iter().map(|handle| handle.scanned(user))).await;
        if user.is_none() {
            self.is_ready.store(true, Relaxed);
        }
    }

    /// Logs the registries that are stalled, or whose first scan a stall has cut short. Returns whether
    /// there are any.
    pub fn report_stalls(&self) -> bool {
        let mut has_any_stalled = false;
        for handle in self.registries() {
            let name = &handle.registry.name;
            if handle.is_stalled(None) {
                log::warn!("the registry `{name}` is stalled: its filesystem is not answering");
                has_any_stalled = true;
            } else if handle.stalled_in_first_scan() {
                log::warn!(
                    "the registry `{name}` was stalled for a while, so some files may have no verdict yet"
                );
                has_any_stalled = true;
            }
        }
        has_any_stalled
    }

    /// Returns once the new configuration is in force, except in the stalled registries whose names it
    /// returns. A registry that keeps its name keeps its workers, and with them every session and watch.
    pub async fn reload(&self, config: Config) -> Result<Vec<ArcStr>> {
        let Config { settings, registries, claims, observers, .. } = config;
        let mut old = self.current.read().handles.clone();
        let mut handles = Handles::new();
        // What can fail comes first, so that a failure leaves the old configuration whole.
        for registry in registries.iter().filter(|registry| !old.contains_key(&registry.name)) {
            match Handle::start(&self.services, registry.clone(), settings) {
                Ok(handle) => {
                    handles.insert(registry.name.clone(), handle);
                }
                Err(error) => {
                    self.stop_watching(handles).await;
                    return Err(error);
                }
            }
        }
        let registries = [registries, vec![claims]].concat();
        self.services.trees.configure(registries.clone(), settings);
        for registry in registries {
            if let Some(mut handle) = old.remove(&registry.name) {
                handle.reconfigure(registry, settings);
                handles.insert(handle.registry.name.clone(), handle);
            }
        }
        self.services.event_store.lock().set_limits(settings.limits);
        *self.current.write() = Current { settings, observers, handles: handles.clone() };
        self.stop_watching(old).await;

        let results = join_all(handles.values().map(async |handle| {
            // A new registry has a first scan to finish. If it stalls in that, the next wait says so.
            let _ = handle.scanned(None).await;
            handle.catch_up(None).await
        }));
        let mut stalled = Vec::new();
        for (result, name) in results.await.into_iter().zip(handles.keys()) {
            // An engine that is only behind with its verdicts has the new configuration all the same.
            if matches!(result, Err(Refusal::Stalled)) {
                stalled.push(name.clone());
            }
        }
        Ok(stalled)
    }

    /// Ends the sessions of these registries, even those whose worker is stalled.
    async fn stop_watching(&self, handles: Handles) {
        for handle in handles.values() {
            handle.stop_and_end_sessions();
        }
        join_all(handles.values().map(Handle::stopped)).await;
        end_stored_sessions(&self.services, |name| handles.contains_key(name));
    }

    /// Says what each registry makes of a file. A `viewer` sees only their own files. `walks` limits how
    /// many of the caller's paths can be stuck in a filesystem at a time.
    pub async fn explain(
        &self,
        path: Arc<Path>,
        viewer: Option<u32>,
        walks: Arc<Semaphore>,
    ) -> Explained {
        let to_locate = path.clone();
        let file = on_thread(&walks, move || driver::locate(to_locate, viewer)).await;
        let mut explained =
            Explained { path: ShownPath(path), registries: Vec::new(), stalled: Vec::new() };
        for handle in self.registries() {
            let found = match &file {
                Some(file) => handle.explain(file).await,
                None => Err(Refusal::Stalled),
            };
            match found {
                Ok(found) => explained.registries.extend(found),
                Err(_) => explained.stalled.push(handle.registry.name.clone()),
            }
        }
        for explanation in &mut explained.registries {
            if let Some(socket) = explanation.outliving_socket {
                let line = on_thread(&walks, move || driver::describe_holder(socket, viewer)).await;
                explanation.evidence.extend(line);
            }
        }
        explained
    }

    /// Stops the registries. A worker that is stuck in a filesystem is left behind.
    pub async fn stop(&self) {
        let handles = self.registries();
        for handle in &handles {
            handle.stop_and_keep_sessions();
        }
        join_all(handles.iter().map(Handle::stopped)).await;
        self.services.trees.update().await;
    }
}

/// Does a part of an explanation on a thread of its own, since it can hang. The thread keeps one of
/// `walks`. Returns `None` if it does hang.
async fn on_thread<T: Send + 'static>(
    walks: &Arc<Semaphore>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let run = async {
        let permit = walks.clone().acquire_owned().await.ok()?;
        let (sender, receiver) = oneshot::channel();
        let work = move || {
            // This fails only if the caller has given up.
            let _ = sender.send(work());
            drop(permit);
        };
        std::thread::Builder::new().name("explain".into()).spawn(work).ok()?;
        receiver.await.ok()
    };
    tokio::time::timeout(STALL, run).await.ok()?
}

/// Ends the stored sessions of the registries that no worker will look at any more.
fn end_stored_sessions(services: &Services, is_unwatched: impl Fn(&str) -> bool) {
    let mut rows = Vec::new();
    for row in services.event_store.lock().table.rows(None) {
        if row.memory.finished().is_none() && is_unwatched(&row.session.registry) {
            rows.push(row.clone());
        }
    }
    // The lock is taken anew for each, so that a death elsewhere need not wait for them all.
    for row in rows {
        services.event_store.lock().abandon(&row);
    }
}
