//! What the drivers on one worker thread share: the kernel's sources, the background threads, and the
//! ways to reach the registry's other threads.
//!
//! A *driver* carries out the decisions for one user's files in one *registry*, which is one
//! configured set of globs. The *sources* are the kernel's ways to report a death.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use presenced_core::{CarryOver, Config, FilePath, Limited, Role, UserSession};

use super::{background::Background, rules::RegistryRules};
use crate::{
    catch_up::RegistryThreads,
    config::{Limits, Registry},
    dir_watcher::{Endpoints, LeftSocket},
    events::EventStore,
    hang_checks::SharedHangState,
    pool::{Delivery, Health, Inbox, Message, WatchConfig},
    process_finder::ProcessFinder,
    registry::tree::{DirTree, Relist},
    sources::{Sources, watcher::Watcher},
    sys::{self, dir::DirEntryId},
    trees::Trees,
};

/// What all the workers of all registries share.
#[derive(Clone)]
pub struct Services {
    pub event_store: Arc<EventStore>,
    pub sources: Arc<Sources>,
    pub hang_state: Arc<SharedHangState>,
    pub trees: Arc<Trees>,
    pub finder: Arc<ProcessFinder>,
    /// The runtime of the main thread, on which workers wait for other threads to catch up.
    pub runtime: tokio::runtime::Handle,
    pub dry_run: bool,
    /// The monitor makes one pass and ends, as for the `sweep` command.
    pub is_one_pass: bool,
}

impl Services {
    /// A monitor that makes one pass, as for `sweep`, needs no kernel source and stores nothing.
    pub fn for_one_pass(limits: Limits, dry_run: bool) -> Self {
        let event_store = Arc::new(EventStore::in_memory(limits));
        let sources = Arc::<Sources>::default();
        Self {
            trees: Trees::new(event_store.clone(), sources.clone(), None),
            finder: ProcessFinder::new(sources.clone()),
            event_store,
            sources,
            hang_state: Arc::default(),
            runtime: tokio::runtime::Handle::current(),
            dry_run,
            is_one_pass: true,
        }
    }
}

pub struct Tools {
    pub services: Services,
    pub threads: RegistryThreads,
    pub inbox: Arc<Inbox>,
    pub config: WatchConfig,
    pub watcher: Watcher,
    pub background: Background,
    /// The directories that the directory watcher leaves to us, because their filesystem can hang.
    pub remote_dirs: DirTree,
    /// These users have files or processes that are unread because of a limit.
    users_over_limit: BTreeSet<(u32, Limited)>,
}

impl Tools {
    pub fn new(
        services: Services,
        threads: RegistryThreads,
        inbox: Arc<Inbox>,
        config: WatchConfig,
    ) -> std::io::Result<Self> {
        let inotify = threads.watcher.inotify.new_queue(&inbox.reports.waker);
        let limit = config.settings.limits.sessions_per_user;
        Ok(Self {
            watcher: Watcher::new(services.sources.clone(), inbox.reports.clone())?,
            background: Background::start(&inbox)?,
            remote_dirs: DirTree::new(config.plan.clone(), limit, inotify, false),
            users_over_limit: BTreeSet::new(),
            services,
            threads,
            inbox,
            config,
        })
    }

    pub fn registry(&self) -> &Arc<Registry> {
        &self.config.plan.registry
    }

    pub fn endpoints(&self) -> &Arc<Endpoints> {
        &self.threads.watcher.endpoints
    }

    pub fn set_config(&mut self, config: WatchConfig) {
        self.remote_dirs.replan(config.plan.clone(), config.settings.limits.sessions_per_user);
        self.config = config;
        self.publish_health();
    }

    pub fn engine_config(&self, uid: u32) -> Config {
        let rules = RegistryRules {
            covers_user: self.registry().covers_user(uid),
            config: self.config.clone(),
            dry_run: self.services.dry_run,
            is_one_pass: self.services.is_one_pass,
        };
        Config {
            rules: Arc::new(rules),
            session_limit: self.config.settings.limits.sessions_per_user,
            check_interval: self.config.settings.sweep_interval,
            is_one_pass: self.services.is_one_pass,
        }
    }

    /// Sends a file to the worker of the user whose it is, with what is already known of it.
    pub fn hand_over(&self, uid: u32, path: FilePath, role: Role, carry_over: CarryOver) {
        let message = Message::HandOver { uid, path, role, carry_over };
        self.threads.pool.post(uid, message, Delivery::Always);
    }

    /// Hands a socket over under the path by which a glob matches it, if there is such a path.
    pub fn hand_over_socket(
        &self,
        uid: u32,
        path: &Path,
        entry: DirEntryId,
        carry_over: CarryOver,
    ) {
        match self.remote_dirs.socket_path(path, entry) {
            Some(path) => self.hand_over(uid, sys::file_path(&path), Role::Socket, carry_over),
            None => {
                let socket = LeftSocket { uid, path: path.into(), entry, carry_over };
                self.threads.watcher.hand_over(socket);
            }
        }
    }

    /// Has each session but `own` checked whose socket has this name.
    pub fn check_others_at(&self, entry: DirEntryId, own: UserSession) {
        let sessions = self.endpoints().index().sessions_at(entry..=entry);
        for (uid, key) in sessions {
            if (uid, key) != own {
                let message = Message::EndpointChanged(uid, key);
                self.threads.pool.post(uid, message, Delivery::IfUserHasWorker);
            }
        }
    }

    pub fn list_files_again(&self, uid: u32) {
        self.threads.watcher.list_again(Relist::Of(uid));
    }

    pub fn set_over_limit(&mut self, uid: u32, what: Limited, is_over_limit: bool) {
        if is_over_limit {
            self.users_over_limit.insert((uid, what));
        } else {
            self.users_over_limit.remove(&(uid, what));
        }
        self.publish_health();
    }

    pub fn publish_health(&self) {
        let mut health = Health::of(&self.remote_dirs);
        for uid in BTreeSet::from_iter(self.users_over_limit.iter().map(|(uid, _)| *uid)) {
            health.note_behind(uid, "is past limits.sessions_per_user");
        }
        self.inbox.set_health(health);
    }
}
