//! Sends requests to a registry's threads, and waits until those threads have caught up.
//!
//! A *registry* is one configured set of files. It has one *directory watcher* thread, which finds
//! the files, and a *worker* thread for each user, whose *engine* judges whether their owners live.
//! Before the monitor says that a session does not exist, it must know that no file is still on its
//! way.
//!
//! News of a file passes from the kernel to the directory watcher, then to a worker's inbox, then
//! through the engine's queue. A [`Depth`] says how far along that way everything that has happened
//! so far must have got. No wait here has a time limit. Each lasts for as long as the threads make
//! progress, and fails if one is *stalled*, which means stuck in a filesystem.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;

use crate::{
    dir_watcher::{Delivered, DirWatcher},
    pool::{Delivery, Message, Pool, Refusal, Request, Responder, Success},
    process_finder::ProcessFinder,
    sys::errno,
};

/// A waiting caller checks this often whether the thread that it waits for has stalled.
const STALL_POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Depth {
    /// The workers have been sent all that inotify has reported.
    Events,
    /// The workers have also been sent the files in the directories that were still being listed, or
    /// the processes that the registry finds by name.
    Files,
    /// The engines have also read those files.
    Queue,
    /// Each of those files has also had its verdict, and the dead ones have been removed.
    Verdicts,
}

/// The directory watcher and the workers of one registry.
#[derive(Clone)]
pub struct RegistryThreads {
    pub watcher: Arc<DirWatcher>,
    pub pool: Arc<Pool>,
    /// All registries share this.
    pub finder: Arc<ProcessFinder>,
}

impl RegistryThreads {
    /// Waits until the files of one user, or with `None` of all users, have got this far.
    pub async fn catch_up(&self, user: Option<u32>, depth: Depth) -> Result<(), Refusal> {
        if depth == Depth::Events {
            return self.wait_for_watcher(Delivered::Events).await;
        }
        // A stall does not end the wait yet, so that the threads that do work have caught up by then.
        let delivered = self.wait_for_files(user).await;
        let users = user.map_or_else(|| self.pool.users(), |uid| vec![uid]);
        let finished = match depth {
            Depth::Events | Depth::Files => Ok(()),
            Depth::Queue => self.ask_each(users, || Request::FinishQueue).await,
            Depth::Verdicts => self.ask_each(users, || Request::FinishAll).await,
        };
        delivered.and(finished)
    }

    async fn wait_for_watcher(&self, what: Delivered) -> Result<(), Refusal> {
        let delivered = self.watcher.when_delivered(what);
        let waited = unless_stalled(|| self.watcher.is_stalled(), delivered).await?;
        waited.or(Err(Refusal::Stopping))
    }

    async fn wait_for_files(&self, user: Option<u32>) -> Result<(), Refusal> {
        self.wait_for_watcher(Delivered::Listings).await?;
        if self.pool.config().plan.registry.processes.is_some() {
            let listed =
                self.finder.list(&self.pool).map_err(|error| Refusal::Failed(errno(error)))?;
            if listed.await != Ok(true) {
                return Err(Refusal::Behind);
            }
        }
        // A directory on a filesystem that can hang is listed by a worker, and not by the directory
        // watcher. One user's request waits here only for root's worker, which can find anyone's
        // files.
        let mut followers = if user.is_some() { vec![0] } else { self.pool.users() };
        followers.retain(|uid| {
            self.pool.worker_of(*uid).is_some_and(|inbox| inbox.has_remote_subtrees())
        });
        self.ask_each(followers, || Request::DeliverFiles).await
    }

    /// Sends the request to all of these users at once, and returns the first refusal if there is
    /// one.
    async fn ask_each(
        &self,
        users: Vec<u32>,
        request: impl Fn() -> Request,
    ) -> Result<(), Refusal> {
        let asked =
            users.into_iter().map(|uid| self.ask(uid, request(), Delivery::IfUserHasWorker));
        for response in join_all(asked).await {
            response?;
        }
        Ok(())
    }

    /// Sends a request to this user's worker. Returns `None` if they have none, and so have no sessions.
    pub async fn ask(
        &self,
        uid: u32,
        request: Request,
        when: Delivery,
    ) -> Result<Option<Success>, Refusal> {
        // A worker takes only so many requests at a time, and a permit stands for one of them.
        let mut permit = None;
        if let Some(inbox) = self.pool.worker_of(uid) {
            if inbox.is_stalled() {
                return Err(Refusal::Stalled);
            }
            permit = Some(unless_stalled(|| inbox.is_stalled(), inbox.admit_request()).await?);
        }
        let (responder, response) = Responder::new(permit);
        match self.pool.post(uid, Message::Request(uid, request, responder), when) {
            Some(inbox) => {
                let response = unless_stalled(|| inbox.is_stalled(), response).await?;
                // A worker that ends drops its requests unanswered.
                response.unwrap_or(Err(Refusal::Stopping)).map(Some)
            }
            None if self.pool.is_stopping() => Err(Refusal::Stopping),
            // The user needs a worker and none could be started. The directory watcher will try again.
            None if when == Delivery::Always => {
                self.watcher.wake();
                Err(Refusal::Stalled)
            }
            None if self.is_stalled(Some(uid)) => Err(Refusal::Stalled),
            None => Ok(None),
        }
    }

    /// Whether a thread that this user needs, or with `None` that any user needs, is stuck or missing.
    pub fn is_stalled(&self, user: Option<u32>) -> bool {
        let unserved = self.pool.unserved_users();
        let is_worker_stalled = match user {
            Some(uid) => {
                unserved.contains(&uid) || self.pool.worker_of(uid).is_some_and(|w| w.is_stalled())
            }
            None => !unserved.is_empty() || self.pool.workers().iter().any(|w| w.is_stalled()),
        };
        is_worker_stalled || self.watcher.is_stalled()
    }

    /// Waits for the workers to end, once they have been told to. A stalled one is left behind.
    pub async fn wait_until_stopped(&self) {
        for inbox in self.pool.workers() {
            if unless_stalled(|| inbox.is_stalled(), inbox.closed()).await.is_err() {
                let name = self.pool.config().plan.registry.name.clone();
                log::warn!("a worker of the registry `{name}` is stalled, and is left behind");
            }
        }
        self.pool.abandon();
    }
}

/// Waits for `work` for as long as the thread that does it makes progress.
pub async fn unless_stalled<T>(
    is_stalled: impl Fn() -> bool,
    work: impl Future<Output = T>,
) -> Result<T, Refusal> {
    let stall = async {
        while !is_stalled() {
            tokio::time::sleep(STALL_POLL).await;
        }
    };
    tokio::select! {
        biased;
        done = work => Ok(done),
        () = stall => Err(Refusal::Stalled),
    }
}
