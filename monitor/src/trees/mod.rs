//! Follows the processes that sessions start, and reports those that they leave running.
//!
//! A session's *tree* is its owner, which is the tree's *root*, with all of its descendants. An *orphan*
//! is a member that still runs after the owner has exited. `presenced_core::Forest` makes every decision
//! about them. Nothing here starts until some session or registry needs it.
//!
//! | File | Job |
//! |---|---|
//! | this one | [`Trees`], the handle through which the workers and the API reach the rest |
//! | `thread.rs` | the thread that has the `Forest`, and decides when to update it |
//! | `observer.rs` | shows the `Forest` the host, through the fork probe or /proc |
//! | `store.rs` | `trees.json`, from which the next run of the monitor goes on |
//! | `living_owners.rs` | finds the processes that own a session, and so must not be killed |
//! | `examine.rs` | reads a member's name, memory and sockets, which can hang |
//! | `examiner.rs` | runs that on a thread for each user |
//! | `report.rs` | logs the `orphans` event |

mod examine;
mod examiner;
mod living_owners;
mod observer;
mod report;
mod store;
mod thread;

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, OnceLock, atomic::AtomicU64},
    time::Duration,
};

use arcstr::ArcStr;
use parking_lot::{Condvar, Mutex};
use presenced_api::View;
use presenced_core::{Generation, Lineage, Process, Tree, TreeTerms};
use rustix::io::Errno;
use tokio::sync::oneshot;

pub use self::examiner::Examiner;
use self::store::{StoredTrees, TreeStore};
use crate::{
    catch_up::unless_stalled,
    config::{Registry, Settings},
    events::EventStore,
    pool::{Progress, Refusal},
    sources::{Sources, ebpf::LineageReader},
};

/// One session's tree, with what is needed to show it.
#[derive(Clone)]
pub struct SessionTree {
    pub session: View,
    pub registry: Arc<Registry>,
    pub tree: Tree,
}

/// The answer to [`Trees::survey`].
pub struct Survey {
    pub trees: Vec<SessionTree>,
    /// No fork can have been missed in any of them, or in a tree that has lately seemed to be empty.
    pub is_complete: bool,
}

/// Chooses the sessions that a survey is about. `None` accepts any.
#[derive(Clone, Default)]
pub struct SessionFilter {
    pub uid: Option<u32>,
    pub registry: Option<String>,
    pub id: Option<String>,
    pub generation: Option<Generation>,
}

impl SessionFilter {
    fn accepts(&self, generation: Generation, name: &SessionName) -> bool {
        self.uid.is_none_or(|uid| uid == name.uid)
            && self.registry.as_deref().is_none_or(|registry| *registry == *name.registry)
            && self.id.as_deref().is_none_or(|id| *id == *name.id)
            && self.generation.is_none_or(|wanted| wanted == generation)
    }
}

/// What other threads tell the thread in `thread.rs`.
enum Task {
    Configure(Vec<Arc<Registry>>, Settings),
    Follow(Box<View>, TreeTerms, Arc<Registry>),
    /// A session has ended, or its owner has exited. With a process, the kernel has reported that exit.
    Ended(Option<Process>),
    /// This session's `orphans` event has been written.
    Reported(Generation),
    Survey(SurveyRequest),
}

struct SurveyRequest {
    filter: SessionFilter,
    /// The survey is complete only if this session's tree is or was followed.
    session: Option<Generation>,
    reply: oneshot::Sender<Result<Survey, Errno>>,
}

#[derive(Clone)]
struct SessionName {
    registry: ArcStr,
    id: ArcStr,
    uid: u32,
}

impl SessionName {
    fn of(session: &View) -> Self {
        Self { registry: session.registry.clone(), id: session.id.clone(), uid: session.uid }
    }
}

/// What the last update has found.
#[derive(Default)]
struct Published {
    members: BTreeMap<Process, Lineage>,
    /// The number of orphans, by user and by registry.
    orphans: BTreeMap<(u32, ArcStr), u64>,
}

/// Only `to_restore` is held while other locks are taken.
pub struct Trees {
    event_store: Arc<EventStore>,
    sources: Arc<Sources>,
    runtime: tokio::runtime::Handle,
    store: TreeStore,
    pub examiner: Examiner,
    /// What the last run has stored. It is `None` once the thread has started.
    to_restore: Mutex<Option<StoredTrees>>,
    tasks: Mutex<Vec<Task>>,
    has_tasks: Condvar,
    progress: Progress,
    /// This is set if the fork probe is attached.
    recorded: OnceLock<LineageReader>,
    /// How often the kernel had skipped the fork probe at the last look.
    pub skipped_forks: AtomicU64,
    /// The sessions of each root. Workers add to this themselves, so that it is never behind.
    names: Mutex<BTreeMap<(Process, Generation), SessionName>>,
    published: Mutex<Arc<Published>>,
}

impl Trees {
    /// A monitor that makes one pass has no `state_dir`, and never starts this.
    pub fn new(
        event_store: Arc<EventStore>,
        sources: Arc<Sources>,
        state_dir: Option<&Path>,
    ) -> Arc<Self> {
        let store = TreeStore::new(state_dir, event_store.log_id.clone());
        Arc::new(Self {
            to_restore: Mutex::new(Some(store.load())),
            store,
            event_store,
            sources,
            runtime: tokio::runtime::Handle::current(),
            examiner: Examiner::default(),
            tasks: Mutex::default(),
            has_tasks: Condvar::new(),
            progress: Progress::default(),
            recorded: OnceLock::new(),
            skipped_forks: AtomicU64::new(0),
            names: Mutex::default(),
            published: Mutex::default(),
        })
    }

    /// Gives the `trees` thread the registries, including that of the claims. The thread stops following
    /// the sessions of any other registry.
    pub fn configure(self: &Arc<Self>, registries: Vec<Arc<Registry>>, settings: Settings) {
        // Only recorded forks show that a detached helper belongs to a program that `processes` names.
        let is_needed = registries.iter().any(|it| it.tree || it.processes.is_some())
            || self.to_restore.lock().as_ref().is_some_and(|stored| !stored.sessions.is_empty());
        let mut tasks = self.tasks.lock();
        tasks.retain(|task| !matches!(task, Task::Configure(..)));
        tasks.insert(0, Task::Configure(registries, settings));
        drop(tasks);
        self.has_tasks.notify_one();
        if is_needed {
            self.start();
        }
    }

    /// Starts to record forks and to follow trees, unless that has been done. The first call takes some
    /// milliseconds. If it fails, the next call tries again.
    pub fn start(self: &Arc<Self>) {
        let mut to_restore = self.to_restore.lock();
        if let Some(stored) = &*to_restore {
            match thread::spawn(self, stored.clone()) {
                Ok(()) => *to_restore = None,
                Err(error) => log::error!("cannot follow trees: {error:#}"),
            }
        }
    }

    fn post(&self, task: Task) {
        self.tasks.lock().push(task);
        self.has_tasks.notify_one();
    }

    /// Follows the tree of a session's owner.
    pub fn follow(self: &Arc<Self>, session: &View, terms: TreeTerms, registry: Arc<Registry>) {
        self.start();
        self.add_name(terms.owner, session);
        self.post(Task::Follow(Box::new(session.clone()), terms, registry));
    }

    fn add_name(&self, root: Process, session: &View) {
        self.names.lock().insert((root, session.generation), SessionName::of(session));
    }

    /// Says that a session whose tree is followed has ended, or that its owner has exited since.
    pub fn note_ending(&self, reported_exit: Option<Process>) {
        self.post(Task::Ended(reported_exit));
    }

    /// Returns the name and the user of the innermost session that any of these processes owns. They
    /// must be ancestors of one process, with the youngest first if they started in the same clock tick.
    pub fn innermost_session(&self, ancestors: &[Process]) -> Option<(String, u32)> {
        let name = self.innermost_name(ancestors)?;
        Some((format!("{}/{}", name.registry, name.id), name.uid))
    }

    /// Whether the session that [`Self::innermost_session`] would name is in this registry.
    pub fn is_innermost_in(&self, ancestors: &[Process], registry: &str) -> bool {
        self.innermost_name(ancestors).is_some_and(|name| *name.registry == *registry)
    }

    fn innermost_name(&self, ancestors: &[Process]) -> Option<SessionName> {
        let names = self.names.lock();
        let newest_of =
            |root: &Process| names.range((*root, 0)..=(*root, Generation::MAX)).next_back();
        let sessions = ancestors.iter().rev().filter_map(newest_of);
        sessions.max_by_key(|((root, _), _)| root.start).map(|(_, name)| name.clone())
    }

    /// Returns what is known of a process's ancestors, which may include some that have exited.
    pub fn lineage_of(&self, process: Process) -> Option<Lineage> {
        let recorded = self.recorded.get().and_then(|recorded| recorded.get(process));
        recorded.or_else(|| self.published.lock().members.get(&process).cloned())
    }

    /// Returns how many orphans one user, or with `None` every user, had in a registry at the last update.
    pub fn orphan_count(&self, registry: &str, user: Option<u32>) -> u64 {
        let published = self.published.lock().clone();
        let counts = published
            .orphans
            .iter()
            .filter(|((uid, name), _)| **name == *registry && user.is_none_or(|user| user == *uid));
        counts.map(|(_, count)| count).sum()
    }

    /// Returns the trees as they are now, once they have been stored. If `session` has no tree, the
    /// survey is not complete.
    pub async fn survey(
        &self,
        filter: SessionFilter,
        session: Option<Generation>,
    ) -> Result<Survey, Refusal> {
        if self.to_restore.lock().is_some() {
            return Ok(Survey { trees: Vec::new(), is_complete: false });
        }
        let (reply, survey) = oneshot::channel();
        self.post(Task::Survey(SurveyRequest { filter, session, reply }));
        let survey = unless_stalled(|| self.progress.is_stalled(), survey).await;
        let survey =
            survey.or(Err(Refusal::Failed(Errno::TIMEDOUT)))?.or(Err(Refusal::Stopping))?;
        self.store.written().await;
        survey.map_err(Refusal::Failed)
    }

    /// Brings the trees up to date and stores them, but waits for a few seconds at most.
    pub async fn update(&self) {
        // No session has the generation 0.
        let nothing = SessionFilter { generation: Some(0), ..SessionFilter::default() };
        let _ = tokio::time::timeout(Duration::from_secs(5), self.survey(nothing, None)).await;
    }
}
