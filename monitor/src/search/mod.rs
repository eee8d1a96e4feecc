//! The searches of /proc, and of the kernel's other tables, that cover the whole host.
//!
//! A session asks for one when it lacks a fact, such as which process its record's pid means, or who
//! holds its socket. A worker passes those [`SearchJob`]s to its [`Searcher`] in batches, on a thread of
//! their own, so that one pass serves many sessions. A search reports what it found, and why it may have
//! missed something. It concludes nothing: `monitor-core` does that.

pub mod companions;
pub mod connections;
mod environ;
mod holder;
mod holder_cache;
mod inherited;
pub mod locks;
pub mod named;
mod netns;
mod overlay;
pub mod parents;
mod pid_index;
mod pids;
pub mod queues;
mod reach;
pub mod usage;

use std::{path::PathBuf, sync::Arc};

use presenced_api::text::BytePath;
use presenced_core::{
    Doubt, Holder, HolderSearch, NameSearch, Naming, OwnerSearch, Search, SearchRequest,
    SearchResult,
};
use rustix::io::Result;

use self::{
    environ::EnvSearch,
    holder::{HolderFinder, WantedSocket},
    netns::BoundNames,
    overlay::UpperDirs,
    pids::{PidQuery, PidSearch},
};
pub use self::{
    holder::holders_of,
    inherited::{inherited_socket_at, oldest_holder},
    pid_index::{shrink_pid_index, translate, unused_pids},
};
use crate::{
    config::Registry,
    evidence::{HOST, process},
    registry::record::FileId,
    sys::doubt,
};

/// One session's request for a search, with what the search needs to know of its files.
pub struct SearchJob {
    pub request: SearchRequest,
    pub registry: Arc<Registry>,
    /// The session's user. Only processes that this user may see can be given as a holder.
    pub uid: u32,
    /// When the record was last written, in nanoseconds since boot. It is negative before that.
    pub written: i128,
    /// The record's path, with no symbolic link in it. It is read only in a registry with `containers`.
    pub record: Result<PathBuf>,
    /// The file that the record's owner keeps open, if the registry has `owner_lock` and that file exists.
    pub owner_lock: Option<FileId>,
    /// The path of the session's socket file.
    pub endpoint: BytePath,
    /// The device and inode of that file.
    pub socket_file: (u64, u64),
    /// The directory of that file, by a path with no symbolic link in it.
    pub socket_dir: Result<PathBuf>,
    /// The pid of the session's known owner, or else the pid that its record names.
    pub expected_pid: Option<u32>,
    /// The record names its owner, so it matters whether the socket's holder descends from that.
    pub named: bool,
    /// The monitor is starting, and many more jobs will follow.
    pub is_one_of_many: bool,
}

/// Carries out one worker's searches.
#[derive(Default)]
pub struct Searcher {
    holders: HolderFinder,
}

impl Searcher {
    /// Calls `deliver` with the index and the result of each job, the quick ones first. It calls
    /// `progress` between small steps, to show that it is not stuck in a filesystem.
    pub fn run(
        &mut self,
        jobs: &[SearchJob],
        progress: &dyn Fn(),
        deliver: &mut dyn FnMut(usize, SearchResult),
    ) {
        let mut batch = Batch::new(progress);
        // Finding a socket's holder is the slow part, so it is done for all such jobs together.
        let mut waiting_jobs = Vec::new();
        let mut wanted_sockets = Vec::new();
        for (index, job) in jobs.iter().enumerate() {
            if !job.request.holder {
                deliver(index, batch.finish_job(job, None));
                continue;
            }
            if job.is_one_of_many {
                self.holders.fill_cache(job.uid, progress);
            }
            let wanted = WantedSocket::of(job);
            if let Some(holder) = self.holders.find_cached(&wanted) {
                deliver(index, batch.finish_job(job, Some(holder)));
            } else {
                waiting_jobs.push(index);
                wanted_sockets.push(wanted);
            }
        }
        let holders = self.holders.find(&wanted_sockets, progress);
        for (index, holder) in waiting_jobs.into_iter().zip(holders) {
            deliver(index, batch.finish_job(&jobs[index], holder));
        }
    }
}

/// The listings that one batch of jobs shares. Each is made when a job first needs it.
struct Batch<'a> {
    pids: PidSearch,
    environments: EnvSearch,
    upper_dirs: Option<Result<UpperDirs>>,
    bound_names: Option<Result<BoundNames>>,
    progress: &'a dyn Fn(),
}

impl<'a> Batch<'a> {
    fn new(progress: &'a dyn Fn()) -> Self {
        Self {
            pids: PidSearch::default(),
            environments: EnvSearch::default(),
            upper_dirs: None,
            bound_names: None,
            progress,
        }
    }

    /// Answers all that the job asks. `holder` is what was found if it asks for its socket's holder.
    fn finish_job(&mut self, job: &SearchJob, holder: Option<Holder>) -> SearchResult {
        (self.progress)();
        let request = &job.request;
        let mut result = SearchResult {
            context: request.context,
            owner: None,
            holder: None,
            overlay: None,
            name: None,
            inheritor: None,
        };
        if request.holder {
            result.holder = Some(with_ancestors(job, holder));
        }
        if let Some(naming) = &request.owner {
            result.owner = Some(self.find_owner(job, naming, holder));
        }
        if request.overlay {
            result.overlay = Some(self.is_in_upper_dir(job).map_err(doubt));
        }
        if request.name {
            result.name = Some(self.find_bound_name(job));
        }
        if let Some(socket) = request.inheritor {
            result.inheritor = Some(inherited::search(socket, job.uid, self.progress));
        }
        result
    }

    fn find_owner(
        &mut self,
        job: &SearchJob,
        naming: &Naming,
        found_holder: Option<Holder>,
    ) -> OwnerSearch {
        match naming {
            &Naming::Pid {
                pid,
                start_time,
                namespace,
                names_this_host,
                holder: known_holder,
                except,
            } => {
                let holder = if job.request.holder {
                    found_holder.and_then(|holder| holder.process())
                } else {
                    known_holder
                };
                let query =
                    PidQuery { pid, start_time, namespace, names_this_host, holder, except };
                let search = self.pids.candidates(&query, job, self.progress);
                // Even from inside a container, the monitor sees all of its own pid namespace.
                if query.is_in_our_namespace() {
                    return OwnerSearch::Pid(search);
                }
                OwnerSearch::Pid(note_hidden_processes(search, job))
            }
            Naming::Environment { id } => {
                let search = self.environments.matches(id, job, self.progress);
                OwnerSearch::Environment(note_hidden_processes(search, job))
            }
        }
    }

    /// Whether the job's socket file is in the upper directory of an overlay.
    fn is_in_upper_dir(&mut self, job: &SearchJob) -> Result<bool> {
        let socket_dir = job.socket_dir.as_ref().map_err(|error| *error)?;
        match self.upper_dirs.get_or_insert_with(|| UpperDirs::find(self.progress)) {
            Ok(upper_dirs) => Ok(upper_dirs.contain(socket_dir, job.uid)),
            Err(error) => Err(*error),
        }
    }

    /// Looks for a socket that is bound to the endpoint's path, although no file may be there.
    fn find_bound_name(&mut self, job: &SearchJob) -> NameSearch {
        let name = &*job.endpoint.0;
        match self.bound_names.get_or_insert_with(|| netns::bound_names(self.progress)) {
            Err(error) => NameSearch::Failed(doubt(*error)),
            Ok(bound) if bound.names.contains(name) => NameSearch::Bound,
            Ok(bound) if !bound.is_complete || may_miss_processes(&job.registry) => {
                NameSearch::NoneSeen
            }
            // /proc cannot list a name that has a newline in it.
            Ok(_) if name.contains(&b'\n') => NameSearch::NoneSeen,
            Ok(_) => NameSearch::Free,
        }
    }
}

/// If the holder is not the process that the record names, this adds its ancestors. They show whether
/// it inherited the socket from that process.
fn with_ancestors(job: &SearchJob, found: Option<Holder>) -> HolderSearch {
    let mut ancestors = Vec::new();
    if job.named
        && let Some(holder) = found.and_then(|holder| holder.process())
        && Some(holder.pid) != job.expected_pid
    {
        ancestors = process::ancestors(holder);
    }
    HolderSearch { found, ancestors }
}

/// Whether the record's writer may be in a pid namespace that the monitor cannot see into.
fn may_miss_processes(registry: &Registry) -> bool {
    HOST.in_container() && !registry.assume_local
}

/// Marks the search as incomplete if the monitor cannot see every process.
fn note_hidden_processes<T>(mut search: Search<T>, job: &SearchJob) -> Search<T> {
    if search.gap.is_none() && may_miss_processes(&job.registry) {
        search.gap = Some(Doubt::PidInvisible);
    }
    search
}
