//! A [`Handle`] is how the API and the monitor talk to one running registry, which is one
//! configured set of files to watch.
//!
//! The registry has a directory watcher thread that finds the files, and a worker thread for each
//! user that judges them. Most methods here wait for the watcher and then send a request to a
//! worker. A question about one user never waits for another user's worker.
//!
//! Two refusals mean "cannot tell". `Stalled` says that a thread is stuck in a filesystem, and
//! `Behind` that some files have not been read.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use arcstr::ArcStr;
use futures_util::future::join_all;
use presenced_api::{Actor, Time, request::ReleaseQuery};
use presenced_core::ClaimWait;
use tokio::{sync::OnceCell, time::timeout};

use crate::{
    catch_up::{Depth, RegistryThreads, unless_stalled},
    config::{Registry, Settings},
    dir_watcher::{self, DirWatcher},
    driver::{self, Services},
    pool::{
        ClaimRequest, Claimed, Delivery, Explanation, Health, Located, Pool, Postponed, Refusal,
        Request, Success, WatchConfig,
    },
    registry::plan::Plan,
};

/// When root looks for an id among all users, it waits this long for each. After that, the answer is
/// "cannot tell", so that one slow user cannot hold up root's questions.
const WAIT_FOR_EACH_USER: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Handle {
    pub registry: Arc<Registry>,
    threads: RegistryThreads,
    /// How the wait for the first scan ended.
    first_scan: Arc<OnceCell<Result<(), Refusal>>>,
}

impl Handle {
    /// Starts the registry's directory watcher. Workers start as their users' files are found.
    pub fn start(services: &Services, registry: Arc<Registry>, settings: Settings) -> Result<Self> {
        let start_threads = || {
            let watcher = DirWatcher::new()?;
            // The directory watcher adds the home directories before it starts any worker.
            let config =
                WatchConfig { plan: Plan::with_homes(registry.clone(), Vec::new()), settings };
            let pool = Pool::new(config, driver::starter(services.clone(), watcher.clone()));
            dir_watcher::spawn(&watcher, &pool, &services.event_store, !services.is_one_pass)?;
            std::io::Result::Ok(RegistryThreads { watcher, pool, finder: services.finder.clone() })
        };
        let threads = start_threads()
            .with_context(|| format!("cannot watch the registry `{}`", registry.name))?;
        Ok(Self { registry, threads, first_scan: Arc::default() })
    }

    pub fn health(&self) -> Health {
        let mut health = self.threads.watcher.health();
        health.add(self.threads.pool.health());
        health
    }

    /// Returns the signs that the configuration may be wrong, each with the uid that it concerns.
    pub fn warnings(&self) -> Vec<(u32, String)> {
        self.threads.pool.early_exits.all()
    }

    pub fn last_scan(&self) -> Option<Time> {
        self.threads.watcher.last_scan()
    }

    /// Whether the first scan found a directory that the configuration names. Without one, `run` says
    /// that there is nothing to watch yet. A preset's directories, such as /tmp, do not count. A registry
    /// that finds processes by name needs none.
    pub fn found_configured_directory(&self) -> bool {
        let has_directory = self.registry.has_own_globs() && self.threads.watcher.has_directory();
        has_directory || self.registry.processes.is_some()
    }

    /// Whether the registry is stalled for this user, or with `None` for any.
    pub fn is_stalled(&self, user: Option<u32>) -> bool {
        self.threads.is_stalled(user)
    }

    /// The new configuration is in force once [`Self::catch_up`] has returned.
    pub fn reconfigure(&mut self, registry: Arc<Registry>, settings: Settings) {
        self.registry = registry.clone();
        self.threads.watcher.configure(registry, settings);
    }

    /// Returns once every file that exists now, of one user or of all, has had its verdict.
    pub async fn catch_up(&self, user: Option<u32>) -> Result<(), Refusal> {
        self.threads.catch_up(user, Depth::Verdicts).await
    }

    /// Returns once every file that was there at the start, of one user or of all, has had its verdict.
    ///
    /// Every request waits here, so a first scan that a stall or a flood cut short is not awaited again.
    /// After one, this fails only while the registry is stalled. A caller that must miss no file uses
    /// [`Self::search`] or [`Self::catch_up`].
    pub async fn scanned(&self, user: Option<u32>) -> Result<(), Refusal> {
        let was_complete = match self.first_scan.get() {
            Some(first_scan) => first_scan.is_ok(),
            None if user.is_some() => return self.catch_up(user).await,
            None => self.first_scan.get_or_init(|| self.wait_for_first_scan()).await.is_ok(),
        };
        if !was_complete && self.is_stalled(user) { Err(Refusal::Stalled) } else { Ok(()) }
    }

    /// Whether a stall ended the wait for the first scan. The registry may have recovered since.
    pub fn stalled_in_first_scan(&self) -> bool {
        matches!(self.first_scan.get(), Some(Err(Refusal::Stalled)))
    }

    async fn wait_for_first_scan(&self) -> Result<(), Refusal> {
        let scanned = self.catch_up(None).await;
        if matches!(scanned, Err(Refusal::Behind)) {
            let name = &self.registry.name;
            log::warn!(
                "some files of the registry `{name}` keep changing, and have no verdict yet"
            );
        }
        scanned
    }

    /// Returns once the event store has the present state of this user's known sessions with this id.
    pub async fn recheck(&self, id: ArcStr, uid: u32) -> Result<(), Refusal> {
        self.threads.ask(uid, Request::CheckId(id), Delivery::IfUserHasWorker).await?;
        Ok(())
    }

    /// Like [`Self::recheck`], but also for a file that has just appeared in a watched directory.
    pub async fn recheck_after_inotify(&self, id: ArcStr, uid: u32) -> Result<(), Refusal> {
        self.threads.catch_up(Some(uid), Depth::Events).await?;
        self.recheck(id, uid).await
    }

    /// Like [`Self::recheck`], but also for sessions that are yet to be found, of one user or of all.
    /// It succeeds only if none can have been missed.
    pub async fn search(&self, id: ArcStr, user: Option<u32>) -> Result<(), Refusal> {
        // A user who catches up during the search may have files that were queued after our request.
        let was_behind = self.health().is_behind(user);
        match user {
            Some(uid) => {
                let delivered = self.threads.catch_up(user, Depth::Files).await;
                self.recheck(id, uid).await.and(delivered)?;
            }
            None => self.search_all_users(id).await?,
        }
        if was_behind || self.health().is_behind(user) { Err(Refusal::Behind) } else { Ok(()) }
    }

    async fn search_all_users(&self, id: ArcStr) -> Result<(), Refusal> {
        let delivered =
            timeout(WAIT_FOR_EACH_USER, self.threads.catch_up(None, Depth::Files)).await;
        let users = self.threads.pool.users().into_iter();
        let checks = users.map(|uid| timeout(WAIT_FOR_EACH_USER, self.recheck(id.clone(), uid)));
        let checks = join_all(checks).await;
        if self.is_stalled(None) {
            return Err(Refusal::Stalled);
        }
        for check in checks.into_iter().chain([delivered]) {
            check.unwrap_or(Err(Refusal::Behind))?;
        }
        Ok(())
    }

    /// Removes, on an operator's order, the files of the sessions with this id that are not alive.
    /// Living sessions are skipped. It fails if all are alive, or if any other keeps its record or socket.
    pub async fn reap(&self, id: ArcStr, uid: u32, operator: Actor) -> Result<(), Refusal> {
        self.ask_existing(uid, Request::Reap(id, operator)).await
    }

    /// Asks for a claim, and waits in the queue if the request says so.
    pub async fn claim(&self, uid: u32, request: ClaimRequest) -> Result<Claimed, Refusal> {
        let wait = request.wait;
        let request = Request::Claim(Box::new(request));
        let mut success = self.threads.ask(uid, request, Delivery::Always).await?;
        if let Some(Success::Postponed(mut postponed)) = success {
            // The worker keeps the timeout. Looking for a stall before that would wake every waiter.
            let limit = if let ClaimWait::Yes(Some(limit)) = wait { limit } else { Duration::MAX };
            let response = match timeout(limit, postponed.response()).await {
                Ok(response) => response,
                Err(_) => {
                    unless_stalled(|| self.is_stalled(Some(uid)), postponed.response()).await?
                }
            };
            success = Some(response?);
        }
        match success {
            Some(Success::Claimed(claimed)) => Ok(*claimed),
            _ => unreachable!("a worker answers a claim with a session or a refusal"),
        }
    }

    /// Says that the process `caller` waits for the ending of this claim's holder. If it has just been
    /// refused the claim, it has a place in the queue for as long as the result is kept.
    pub async fn stand_by(&self, id: ArcStr, uid: u32, caller: u32) -> Option<Postponed> {
        let request = Request::StandBy { id, caller };
        match self.threads.ask(uid, request, Delivery::IfUserHasWorker).await {
            Ok(Some(Success::Postponed(postponed))) => Some(postponed),
            _ => None,
        }
    }

    pub async fn release(
        &self,
        id: ArcStr,
        uid: u32,
        which: ReleaseQuery,
        caller: Option<u32>,
    ) -> Result<(), Refusal> {
        self.ask_existing(uid, Request::Release { id, which, caller }).await
    }

    /// Sends a request about a session that must exist already.
    async fn ask_existing(&self, uid: u32, request: Request) -> Result<(), Refusal> {
        match self.threads.ask(uid, request, Delivery::IfUserHasWorker).await? {
            Some(_) => Ok(()),
            None => Err(Refusal::NotFound),
        }
    }

    /// Returns nothing if this registry has nothing to do with the file.
    pub async fn explain(&self, file: &Located) -> Result<Vec<Explanation>, Refusal> {
        let role = self.threads.pool.config().plan.role_of(&file.path);
        if role.is_some() {
            self.threads.catch_up(file.viewer.or(file.owner), Depth::Files).await?;
        }
        let mut explanations = Vec::new();
        for uid in self.users_concerned_with(file) {
            // Only its owner's engine can make the file a session.
            let (role, when) = match role {
                Some(role) if file.owner == Some(uid) => (Some(role), Delivery::Always),
                _ => (None, Delivery::IfUserHasWorker),
            };
            let response =
                self.threads.ask(uid, Request::Explain(file.clone(), role), when).await?;
            if let Some(Success::Explained(found)) = response {
                explanations.extend(found);
            }
        }
        if explanations.is_empty()
            && let Some(role) = role
        {
            let why = "no session that you may see is there: the file is missing, is another user's, \
                fails the registry's `require` or `match`, or is past its owner's limit";
            explanations.push(Explanation::of_file(
                &self.registry.name,
                role.into(),
                why.to_owned(),
            ));
        }
        Ok(explanations)
    }

    /// Returns the users whose sessions may have this file, as far as the viewer may know of them.
    fn users_concerned_with(&self, file: &Located) -> BTreeSet<u32> {
        if let Some(viewer) = file.viewer {
            return BTreeSet::from([viewer]);
        }
        let mut users = BTreeSet::from_iter(file.owner);
        if let Some(entry) = file.entry {
            let sessions = self.threads.watcher.endpoints.index().sessions_at(entry..=entry);
            users.extend(sessions.into_iter().map(|(uid, _)| uid));
        }
        users
    }

    /// Tells the threads to stop because the registry has left the configuration. Its sessions end.
    pub fn stop_and_end_sessions(&self) {
        self.stop(true);
    }

    /// Tells the threads to stop because the monitor is stopping. The next start takes up the sessions.
    pub fn stop_and_keep_sessions(&self) {
        self.stop(false);
    }

    fn stop(&self, withdraw: bool) {
        self.threads.pool.stop(withdraw);
        self.threads.watcher.stop();
    }

    /// Returns once the workers have ended. One that is stuck in a filesystem is left behind.
    pub async fn stopped(&self) {
        self.threads.wait_until_stopped().await;
    }
}
