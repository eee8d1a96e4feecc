//! Answers the engines' queries, some time after they were asked. Searches can fail or miss
//! someone.

use std::collections::BTreeMap;

use presenced_core::{
    Answer, Candidate, Descriptor, Doubt, Engine, EnvMatch, FilePath, Holder, HolderSearch,
    InheritorSearch, Input, LockReport, Locks, Moment, NameSearch, Naming, OwnerSearch, Query,
    QueryId, Request, Search, SearchRequest, SearchResult, SessionKey, Usage,
};

use super::{Caller, Message, Shared, driver::Details, inspect::OpenFiles};
use crate::{
    judge::FoundFree,
    world::{Access, CHECK_FAILED, Call, FileId, FileType, INIT, ROOT, TaskId, World},
};

pub struct PendingQuery {
    uid: u32,
    id: QueryId,
    question: Question,
}

/// A query, with the facts about files that the driver added when it was asked.
enum Question {
    Search(Box<SearchJob>),
    /// The number is an inode's.
    Locks(u64),
    LockedRecords(Vec<(SessionKey, u64)>),
    /// This is `None` if one of the files could not be opened.
    Usage(Option<Vec<u64>>),
    RecordsDelivered,
    Stored,
}

struct SearchJob {
    request: SearchRequest,
    endpoint: Option<FilePath>,
    socket: Option<FileId>,
    record_written: Moment,
}

impl PendingQuery {
    pub fn prepare(
        uid: u32,
        id: QueryId,
        query: Query,
        engine: &Engine,
        sessions: &BTreeMap<SessionKey, Details>,
        open_files: &OpenFiles,
        world: &mut World,
    ) -> Self {
        let files = &world.kernel.files;
        let inode_of = |key| {
            let details =
                sessions.get(&key).expect("the engine names a key only between Add and Forget");
            details.record.map_or(0, |record| files[record].inode)
        };
        let question = match query {
            Query::Search(key, request) => {
                let session = engine.session(key).expect("a session asks while it is in the table");
                let endpoint = session.info().endpoint.clone();
                let socket = endpoint.as_ref().and_then(|path| open_files.get(path));
                let record = open_files.get(session.path());
                Question::Search(Box::new(SearchJob {
                    request: *request,
                    endpoint,
                    socket: socket.map(|socket| socket.id),
                    record_written: record.map_or(Moment::ZERO, |record| files[record.id].written),
                }))
            }
            Query::LocksOnRecord(key) => Question::Locks(inode_of(key)),
            Query::LocksOnHiddenFile(path) => Question::Locks(
                files[open_files.get(&path).expect("the file was just inspected").id].inode,
            ),
            Query::LockedRecords(keys) => {
                Question::LockedRecords(keys.into_iter().map(|key| (key, inode_of(key))).collect())
            }
            Query::Usage(paths) => Question::Usage(
                paths.iter().map(|path| Some(files[files.at(path)?].inode)).collect(),
            ),
            Query::CompanionGlobs(_) => unreachable!("the simulated registry has no globs"),
            Query::RecordsDelivered => Question::RecordsDelivered,
            Query::Stored => Question::Stored,
        };
        Self { uid, id, question }
    }

    /// Whether the directory watcher must have caught up before this query is answered.
    pub fn needs_all_news(&self) -> bool {
        matches!(self.question, Question::RecordsDelivered)
    }

    pub(super) fn answer(self, shared: &mut Shared, world: &mut World) {
        let mut found_free = Vec::new();
        let answer = match self.question {
            Question::Search(job) => Answer::Search(Box::new(search(&job, self.uid, world))),
            Question::Locks(inode) => {
                Answer::LocksOnRecord(read_locks(inode, &mut found_free, world))
            }
            Question::LockedRecords(records) => {
                let mut locked = Vec::new();
                for (key, inode) in records {
                    let report = read_locks(inode, &mut Vec::new(), world);
                    if report.locks == Locks::Held {
                        locked.push((key, report));
                    }
                }
                Answer::LockedRecords(locked)
            }
            Question::Usage(Some(inodes)) => {
                Answer::Usage(search_for_users(&inodes, &mut found_free, world))
            }
            Question::Usage(None) => Answer::Usage(Usage::Unknown(CHECK_FAILED)),
            Question::RecordsDelivered if world.one_in(world.odds.failure) => {
                Answer::RecordsDelivered(false)
            }
            Question::RecordsDelivered => {
                let request = shared.requests.add(ROOT, Caller::Query(self.uid, self.id));
                shared.post(ROOT, Input::Request(request, Request::FinishQueue));
                return;
            }
            Question::Stored => {
                let is_stored = world.call(Call::WriteStore).is_ok();
                if is_stored {
                    shared.store.write_all();
                }
                Answer::Stored(is_stored)
            }
        };
        shared.messages.push(Message {
            uid: self.uid,
            input: Input::Answer(self.id, answer),
            found_free,
        });
    }
}

/// Returns the file that has this inode number now.
fn file_with_inode(inode: u64, world: &World) -> Option<FileId> {
    world.kernel.files.all().rev().find(|file| world.kernel.files[*file].inode == inode)
}

fn read_locks(inode: u64, found_free: &mut Vec<FoundFree>, world: &mut World) -> LockReport {
    let has_failed = world.call(Call::ReadLocks).is_err();
    let locks = match file_with_inode(inode, world) {
        _ if has_failed => Locks::Failed,
        _ if world.kernel.is_monitor_blind() => Locks::NoneSeen,
        Some(file) if world.kernel.files[file].has(Access::Lock) => {
            world.notes.found_locked.push(file);
            Locks::Held
        }
        Some(file) => {
            found_free.push(FoundFree::now(file, world));
            Locks::Free
        }
        None => Locks::Free,
    };
    LockReport { inode, locks }
}

fn search_for_users(inodes: &[u64], found_free: &mut Vec<FoundFree>, world: &mut World) -> Usage {
    if world.call(Call::SearchForUsers).is_err() {
        return Usage::Unknown(CHECK_FAILED);
    }
    if world.kernel.is_monitor_blind() {
        return Usage::Unknown(Doubt::PidInvisible);
    }
    let files: Vec<_> = inodes.iter().filter_map(|inode| file_with_inode(*inode, world)).collect();
    if files.iter().any(|file| world.kernel.files[*file].is_open()) {
        return Usage::InUse;
    }
    for file in files {
        found_free.push(FoundFree::now(file, world));
    }
    Usage::Unused
}

fn search(job: &SearchJob, uid: u32, world: &mut World) -> SearchResult {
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
        result.holder = Some(find_holder(job.socket, uid, world));
    }
    if let Some(naming) = &request.owner {
        result.owner = Some(find_owner(naming, job.record_written, uid, world));
    }
    if request.overlay {
        let read = world.call(Call::SearchProcesses).map_err(Doubt::CheckFailed);
        result.overlay = Some(read.map(|()| world.conditions.is_overlay_upper));
    }
    if request.name {
        result.name =
            Some(find_name(job.endpoint.as_ref().expect("the session has an endpoint"), world));
    }
    if let Some(inherited) = request.inheritor {
        result.inheritor = Some(find_inheritor(inherited.socket as FileId, world));
    }
    result
}

fn descriptor(task: TaskId, socket: FileId, world: &World) -> Option<Descriptor> {
    Some(Descriptor { process: world.kernel.process_of(task)?, thread: 0, fd: socket as u32 })
}

fn find_holder(socket: Option<FileId>, uid: u32, world: &mut World) -> HolderSearch {
    let has_failed = world.call(Call::SearchProcesses).is_err();
    let kernel = &world.kernel;
    let Some(socket) = socket else { return HolderSearch::default() };
    if has_failed || kernel.is_monitor_blind() || !kernel.files[socket].is_open() {
        return HolderSearch::default();
    }
    let mut holders = kernel.files[socket].uses.iter().map(|it| it.task);
    let holder = holders.find(|task| kernel.tasks[*task].uid == uid);
    let mut ancestors = Vec::new();
    let mut ancestor = holder.and_then(|task| kernel.tasks[task].parent);
    while let Some(task) = ancestor
        && kernel.present().any(|(present, _)| present == task)
    {
        ancestors.extend(kernel.process_of(task));
        ancestor = kernel.tasks[task].parent;
    }
    let descriptor = holder.and_then(|task| descriptor(task, socket, world));
    HolderSearch {
        found: Some(Holder { socket: socket as u32, exact: true, descriptor }),
        ancestors,
    }
}

fn find_owner(naming: &Naming, record_written: Moment, uid: u32, world: &mut World) -> OwnerSearch {
    let mut gap = world.call(Call::SearchProcesses).err().map(Doubt::CheckFailed);
    if world.kernel.is_monitor_blind() {
        gap = Some(Doubt::PidInvisible);
    }
    match naming {
        Naming::Pid { .. } if gap.is_some() => OwnerSearch::Pid(Search { found: Vec::new(), gap }),
        Naming::Pid { pid, start_time, except, .. } => {
            // The wall clock may have been stepped since the record was written.
            let written =
                if world.one_in(world.odds.failure) { Moment::ZERO } else { record_written };
            let mut found = candidates(*pid, *start_time, written, world);
            found.retain(|candidate| Some(candidate.process) != *except);
            OwnerSearch::Pid(Search { found, gap })
        }
        Naming::Environment { id } => {
            let found = if gap.is_some() { Vec::new() } else { carriers(id, uid, world) };
            OwnerSearch::Environment(Search { found, gap })
        }
    }
}

fn candidates(pid: u32, start_time: Option<u64>, written: Moment, world: &World) -> Vec<Candidate> {
    let candidate =
        |process: presenced_core::Process, started: Moment, is_program: bool| Candidate {
            process,
            start_matches: start_time.map(|start| start == process.start),
            lateness: started.since(written),
            name_matches: is_program || !world.registry.has_comm,
            is_host_init: process == INIT,
            can_reach_record: true,
            is_found_by_name: false,
            has_owner_lock: None,
        };
    let mut found = Vec::new();
    for (id, task) in world.kernel.present() {
        if task.has_pid(pid)
            && let Some(process) = world.kernel.process_of(id)
        {
            found.push(candidate(process, task.started, task.program.is_some()));
        }
    }
    if pid == 1 {
        found.push(candidate(INIT, Moment::ZERO, false));
    }
    found
}

/// Returns the user's processes that have this id in their environment.
fn carriers(id: &str, uid: u32, world: &World) -> Vec<EnvMatch> {
    let kernel = &world.kernel;
    let mut found = Vec::new();
    for (task_id, task) in kernel.present() {
        let has_id = task.program.is_some_and(|program| world.programs[program].id == id);
        if has_id
            && task.uid == uid
            && kernel.runs(task_id)
            && let Some(process) = kernel.process_of(task_id)
        {
            let parent = task.parent.filter(|parent| kernel.runs(*parent));
            found.push(EnvMatch {
                process,
                parent: parent.and_then(|parent| kernel.process_of(parent)).unwrap_or(INIT).pid,
                is_launcher: false,
                is_orphan: task.parent.is_some() && parent.is_none(),
            });
        }
    }
    found
}

fn find_name(endpoint: &FilePath, world: &mut World) -> NameSearch {
    if world.call(Call::SearchProcesses).is_err() {
        return NameSearch::Failed(CHECK_FAILED);
    }
    let files = &world.kernel.files;
    let mut sockets =
        files.all().map(|file| &files[file]).filter(|file| file.file_type == FileType::Socket);
    if world.kernel.is_monitor_blind() {
        NameSearch::NoneSeen
    } else if sockets.any(|socket| socket.first_path == *endpoint && socket.is_open()) {
        NameSearch::Bound
    } else {
        NameSearch::Free
    }
}

fn find_inheritor(socket: FileId, world: &mut World) -> InheritorSearch {
    if world.call(Call::SearchProcesses).is_err() {
        return InheritorSearch::Failed(CHECK_FAILED);
    }
    let Some(holder) = world.kernel.files[socket].uses.first().map(|it| it.task) else {
        return InheritorSearch::Closed;
    };
    match descriptor(holder, socket, world) {
        Some(descriptor) if !world.one_in(world.odds.failure) => InheritorSearch::Found(descriptor),
        _ => InheritorSearch::Unseen,
    }
}
