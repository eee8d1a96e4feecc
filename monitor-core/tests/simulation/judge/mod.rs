//! The judge. It knows who is alive and who uses which file from the world alone, and panics when
//! the monitor does harm or leaves work undone.
//!
//! Nothing that an engine says or believes can excuse it. Each excuse is a window that
//! docs/safety.md lists, and rests on what the programs did and on when the monitor made its system
//! calls.
//!
//! This file has the truth about programs, and the judge's notes. `removals.rs` judges changes to
//! files, `events.rs` the log and the replies, and `at_rest.rs` what is left when all is quiet.

mod at_rest;
mod claims;
mod events;
mod removals;

use std::time::Duration;

use arcstr::ArcStr;
use presenced_core::{
    Doubt, FilePath, KeepReason, Moment, NamedHost, ReapRefusal, Reply, Request, RequestId,
};
use strum::{EnumCount, VariantArray};

pub use self::{
    at_rest::{
        check_after_deaths, check_after_reaps, check_at_rest, check_endings,
        check_nothing_remembered,
    },
    claims::{
        Arrival, check_grant, check_turn, note_answered, note_asked, note_standby_over,
        note_waiting,
    },
    events::{ExitWait, check_announcement, check_ending, check_owner},
    removals::{check_hiding, check_put_back, check_rmdir, check_unlink},
};
use crate::{
    monitor::Store,
    world::{FileId, FileType, Format, Namespace, Program, ProgramId, Tick, World, paths},
};

/// What the judge counts, to show that the random runs reach each of these.
#[derive(Clone, Copy, Debug, PartialEq, EnumCount, VariantArray)]
pub enum Count {
    Starts,
    RecordsRemoved,
    SocketsRemoved,
    CompanionsRemoved,
    DirectoriesRemoved,
    FilesMovedByMistake,
    FilesPutBack,
    LockFilesKept,
    PidfilesKept,
    FilesKeptInUse,
    LockDirectoriesKeptInUse,
    FilesSkippedAtLimit,
    ReapsDone,
    ReapsRefused,
    ClaimsHandedOver,
    ClaimsInherited,
    WaitersServed,
    WaitersServedAfterRestart,
    StandbysServed,
    SlotsShared,
    HoldersGoneAhead,
    ExitsLogged,
    RecordsOfOtherHosts,
}

/// A moment at which the monitor was shown, truly, that a file was free.
#[derive(Clone, Copy)]
pub struct FoundFree {
    file: FileId,
    tick: Tick,
}

impl FoundFree {
    pub fn now(file: FileId, world: &World) -> Self {
        Self { file, tick: world.kernel.files.tick() }
    }
}

/// The monitor may act on such a finding for this long after the answer has reached it.
const FINDING_LASTS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Notes {
    pub counts: [usize; Count::COUNT],
    pub is_stopping: bool,
    /// A worker's inbox has overflowed, after which its engine may pause before it lists files
    /// again.
    pub has_lost_news: bool,
    /// The records and sockets that the monitor has taken away since this list was last cleared.
    pub removed: Vec<(FilePath, FileId)>,
    /// The records that a program has locked at some time.
    pub locked_paths: Vec<FilePath>,
    /// Each finding has the time at which it reached the engine.
    found_free: Vec<(FoundFree, Moment)>,
    last_inspection: Tick,
    /// When the reaper last checked a file, and for which user.
    last_check: Tick,
    last_check_uid: u32,
    /// When the monitor last had no news to read and no work to do.
    last_idle: Tick,
    /// The ids that an operator is waiting to have reaped.
    reap_orders: Vec<(RequestId, ArcStr)>,
    /// Those orders that were given while calls could fail, so that any session might be in doubt.
    hasty_orders: Vec<RequestId>,
    /// The programs whose record was taken away while such an order stood.
    reaped: Vec<ProgramId>,
    /// The hidden files that could not go back, because another file had their name.
    detached: Vec<FileId>,
    /// The lock directories that were hidden as their dead holders had left them.
    dead_directories: Vec<FileId>,
    /// The records that the log has shown to be lock files, which must stay from then on.
    known_lock_files: Vec<FileId>,
    /// The sockets that the log has shown to be their programs' own.
    known_sockets: Vec<FileId>,
    /// The versions of records whose pid the log has shown to be ambiguous.
    ambiguous_versions: Vec<Tick>,
    /// The namespace in which the monitor last started.
    last_namespace: Namespace,
    /// The programs whose record was there when the monitor restarted in another namespace.
    seen_from_two_namespaces: Vec<ProgramId>,
    /// Those of them whose socket was then still bound, by a process in the middle of its exit.
    exiting_across_namespaces: Vec<ProgramId>,
    /// The files that a reading of /proc/locks has shown to be locked.
    pub found_locked: Vec<FileId>,
    /// The files that were under hidden names when the monitor last started.
    hidden_before_start: Vec<FileId>,
    /// The files that were hidden while their user was at the limit.
    hidden_at_limit: Vec<FileId>,
    /// The sockets that were taken away while a record that names them was still there.
    removed_before_record: Vec<FileId>,
    /// The namespaces from which the monitor has seen each claimant.
    claimants: Vec<(ProgramId, Namespace)>,
}

fn count(world: &mut World, what: Count) {
    world.notes.counts[what as usize] += 1;
}

pub fn count_kept(world: &mut World, why: KeepReason) {
    match why {
        KeepReason::LockFile => count(world, Count::LockFilesKept),
        KeepReason::OwnerRuns => count(world, Count::PidfilesKept),
        KeepReason::InUse => count(world, Count::FilesKeptInUse),
        KeepReason::SharedDirectory => count(world, Count::LockDirectoriesKeptInUse),
        KeepReason::Limit => count(world, Count::FilesSkippedAtLimit),
        _ => {}
    }
}

/// Whether the program's record, socket or claim is still true, by the manual's table of verdicts.
pub fn is_alive(world: &World, program: ProgramId) -> bool {
    let program = &world.programs[program];
    let kernel = &world.kernel;
    let runs = kernel.runs(program.main);
    if program.has_forfeited {
        return false;
    }
    if let Some(inherited) = program.inherited_socket {
        return runs || kernel.is_in_use(inherited);
    }
    let Some(socket) = program.socket else { return runs };
    let is_served = kernel.is_in_use(socket);
    if world.registry.format == Format::Claims {
        runs && is_served
    } else if !names_its_owner(world, program) {
        is_served && !program.is_displaced
    } else if program.has_strangers_socket {
        runs
    } else {
        // A child may have taken the socket over, as when a daemon forks into the background.
        is_served && (runs || kernel.files[socket].path.is_some())
    }
}

fn names_its_owner(world: &World, program: &Program) -> bool {
    program.info.pid.is_some() || world.registry.policy.owner_env
}

/// Whether the monitor, where it runs now, has the means to tell the living from the dead.
fn can_tell(world: &World) -> bool {
    !world.kernel.is_monitor_blind()
        && !world.conditions.is_remote
        && !world.conditions.is_overlay_upper
}

/// Whether the program's record leaves no room for doubt while no call fails.
fn is_unmistakable(world: &World, program: &Program) -> bool {
    let is_here = program.info.host == NamedHost::This || !world.conditions.has_other_hosts;
    program.info.start_time.is_some()
        && program.info.endpoint.is_none()
        && is_here
        && can_tell(world)
}

/// Whether the program's record has a pid and no start time, and another process has had that pid
/// since the program started.
fn has_namesake(world: &World, program: &Program) -> bool {
    let Some(pid) = program.info.pid else { return false };
    let started = world.kernel.tasks[program.main].start;
    let mut others = world.kernel.tasks.iter().enumerate().filter(|(id, _)| *id != program.main);
    program.info.start_time.is_none()
        && others.any(|(_, task)| task.has_pid(pid) && task.gone_at > started)
}

/// Whether the program is its container's first process, whose record the host's init fits too.
fn could_be_init(program: &Program) -> bool {
    program.info.pid == Some(1) && program.info.start_time.is_none()
}

/// Whether so many of a user's files remain that they may keep another from being read.
fn is_at_limit(world: &World, uid: u32) -> bool {
    let files = &world.kernel.files;
    let mut used_room = 0;
    for (_, id) in files.names() {
        let file = &files[*id];
        let is_own = usize::from(file.uid == uid);
        if file.file_type == FileType::Record {
            used_room += is_own;
        } else if file.file_type == FileType::Socket {
            // A dead session takes up room until its socket has gone, even if that is another
            // user's. Such sessions pile up where no socket can be proven dead, and on a socket that
            // some other process keeps bound.
            let names_it = |it: &&Program| {
                it.uid == uid && it.info.endpoint.as_ref() == Some(&file.first_path)
            };
            let sessions = world.programs.iter().filter(names_it).count().max(is_own);
            let programs = world.programs.iter().filter(names_it);
            let dead_sessions = programs.filter(|it| !world.kernel.runs(it.main)).count();
            used_room += if !can_tell(world) {
                sessions
            } else if file.is_open() {
                sessions.min(1).max(dead_sessions)
            } else {
                sessions.min(1)
            };
        }
    }
    used_room > world.registry.session_limit
}

/// Whether a record remains that names this socket, or that may do so once it can be read.
fn is_named_by_a_record(world: &World, socket: FileId) -> bool {
    let files = &world.kernel.files;
    let record = files.at(&world.author_of(socket).record_path);
    record.is_some_and(|record| {
        files[record].content.as_ref().is_none_or(|info| info.endpoint.is_some())
    })
}

/// "Two containers that share one record, one endpoint and one pid are told apart only by a start
/// time. Otherwise whichever holds the socket is the owner."
fn shares_pid_and_endpoint(world: &World, program: &Program) -> bool {
    let (Some(pid), None, Some(_)) =
        (program.info.pid, program.info.start_time, &program.info.endpoint)
    else {
        return false;
    };
    let started = world.kernel.tasks[program.main].start;
    world.kernel.tasks.iter().enumerate().any(|(id, task)| {
        let has_bound = task.program.is_some_and(|other| {
            world.programs[other].id == program.id && world.programs[other].socket.is_some()
        });
        id != program.main && task.has_pid(pid) && task.gone_at > started && has_bound
    })
}

fn is_reap_ordered(world: &World, id: &str) -> bool {
    world.notes.reap_orders.iter().any(|(_, ordered)| **ordered == *id)
}

/// A new run of the monitor knows only what is in the state directory.
pub fn note_start(world: &mut World, store: &Store) {
    claims::note_restored_waiters(world, store.waiters());
    count(world, Count::Starts);
    let notes = &mut world.notes;
    notes.is_stopping = false;
    notes.found_free.clear();
    notes.last_idle = 0;
    notes.known_sockets.clear();
    notes.hidden_before_start.clear();
    for (path, id) in world.kernel.files.names() {
        let file = &world.kernel.files[*id];
        if paths::hidden_number(path).is_some() {
            notes.hidden_before_start.push(*id);
        }
        if file.content.is_some() && notes.last_namespace != world.kernel.namespace {
            notes.seen_from_two_namespaces.push(file.author);
            if let Some(socket) = world.programs[file.author].socket
                && world.kernel.files[socket].is_open()
                && !world.kernel.is_in_use(socket)
            {
                notes.exiting_across_namespaces.push(file.author);
            }
        }
    }
    notes.last_namespace = world.kernel.namespace;
    let open_rows = || store.rows().filter(|row| !row.is_finished);
    let files = &world.kernel.files;
    notes.known_lock_files.retain(|file| {
        let stored = Some(files[*file].inode);
        open_rows().any(|row| {
            row.session.facts.lock_file == stored && files.at(&row.session.path) == Some(*file)
        })
    });
    notes.ambiguous_versions.retain(|version| {
        open_rows().any(|row| {
            row.doubt == Some(Doubt::PidAmbiguous) && row.session.facts.version == *version
        })
    });
}

pub fn note_idle(world: &mut World) {
    let now = world.now;
    world.notes.last_idle = world.kernel.files.tick();
    world.notes.found_free.retain(|(_, delivered)| now.since(*delivered) <= FINDING_LASTS);
}

pub fn note_found_free(world: &mut World, found_free: Vec<FoundFree>) {
    for finding in found_free {
        world.notes.found_free.push((finding, world.now));
    }
}

pub fn note_inspection(world: &mut World) {
    world.notes.last_inspection = world.kernel.files.tick();
}

pub fn note_last_check(world: &mut World, uid: u32) {
    world.notes.last_check = world.kernel.files.tick();
    world.notes.last_check_uid = uid;
}

pub fn note_name_taken(world: &mut World, file: FileId) {
    world.notes.detached.push(file);
}

pub fn note_claimant_found(world: &mut World, program: ProgramId) {
    world.notes.claimants.push((program, world.kernel.namespace));
}

pub fn note_request(world: &mut World, id: RequestId, request: &Request) {
    if let Request::Reap(session) = request {
        world.notes.reap_orders.push((id, session.clone()));
        if !world.is_quiet() {
            world.notes.hasty_orders.push(id);
        }
    }
}

/// `reply` is `None` if the caller or the monitor has gone away.
pub fn note_request_over(world: &mut World, id: RequestId, reply: Option<Reply>) {
    // An operator's order also cuts short the time that an owner has to unlink its closed socket.
    if let Some(index) = world.notes.reap_orders.iter().position(|(order, _)| *order == id) {
        let (_, session) = world.notes.reap_orders.remove(index);
        let files = &world.kernel.files;
        world.notes.known_sockets.retain(|socket| {
            files[*socket].is_open() || *world.programs[files[*socket].author].id != *session
        });
    }
    world.notes.hasty_orders.retain(|order| *order != id);
    if let Some(Reply::NotReaped(ReapRefusal::Alive | ReapRefusal::Kept(_))) = reply {
        count(world, Count::ReapsRefused);
    }
}
