//! The programs that the monitor watches, and the steps that they can take.

use presenced_core::{ClaimWait, Exclusion, FilePath, HOLD, Moment, NamedHost, SessionInfo};

use super::{
    Access, FileId, FileType, Namespace, ROOT, State, TaskId, USER, World, lock_scripts, paths,
    registry,
};
use crate::{judge::Arrival, trace::trace};

pub type ProgramId = usize;

/// One run of a program, from its first file to its death. Each claim of a process is a program.
#[derive(Debug)]
pub struct Program {
    pub id: &'static str,
    pub uid: u32,
    pub main: TaskId,
    /// What it writes in its record, or asks for in its claim.
    pub info: SessionInfo,
    pub record_path: FilePath,
    /// The steps that it has yet to take, last first.
    pub plan: Vec<Step>,
    pub socket: Option<FileId>,
    pub socket_closed_at: Option<Moment>,
    /// A process of the other user has bound its socket.
    pub has_strangers_socket: bool,
    /// Its children inherit this socket, and with it its claim.
    pub inherited_socket: Option<FileId>,
    /// The record that it has open, and since when.
    pub open_record: Option<(FileId, Moment)>,
    pub records_written: u32,
    pub is_waiting_for_reply: bool,
    pub exclusion: Exclusion,
    pub wait: ClaimWait,
    pub stands_by: bool,
    pub arrival: Arrival,
    /// The slot that it was last told of.
    pub slot: u16,
    /// It has been told that the claim is its own, by a monitor in this namespace.
    pub claim_granted_in: Option<Namespace>,
    /// One of its files was removed or replaced while it ran, which may end its session early.
    pub is_disturbed: bool,
    /// Another socket has taken the name of its own.
    pub is_displaced: bool,
    /// It has no right to its session any more. It gave that up, an operator reaped it, or it
    /// fell into one of the windows that docs/safety.md lists.
    pub has_forfeited: bool,
}

/// What a new program's record or claim will say.
#[derive(Clone, Copy, Debug)]
pub struct Description {
    pub id: &'static str,
    pub uid: u32,
    pub has_pid: bool,
    pub has_start_time: bool,
    pub has_socket: bool,
    pub has_inherited_socket: bool,
    /// It runs in a container, where this is its pid.
    pub container_pid: Option<u32>,
    pub host: NamedHost,
    pub is_remote: bool,
    pub exclusion: Exclusion,
    pub wait: ClaimWait,
    /// When it is refused its claim, it waits for the holder's ending before it asks again.
    pub stands_by: bool,
    /// It is one more claim of this program's process.
    pub process_of: Option<ProgramId>,
}

impl Description {
    /// Describes an ordinary user's program, whose record gives its pid and start time.
    pub fn new(id: &'static str) -> Self {
        Self {
            id,
            uid: USER,
            has_pid: true,
            has_start_time: true,
            has_socket: false,
            has_inherited_socket: false,
            container_pid: None,
            host: NamedHost::Unnamed,
            is_remote: false,
            exclusion: Exclusion::default(),
            wait: ClaimWait::Unstated,
            stands_by: false,
            process_of: None,
        }
    }

    pub fn with_socket(self) -> Self {
        Self { has_socket: true, ..self }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Write the record under another name, and rename it into place.
    Publish,
    /// These five write the record in place.
    OpenRecord,
    LockRecord,
    TruncateRecord,
    WriteRecord,
    CloseRecord,
    RemoveRecord,

    Bind,
    /// Have a process of the other user bind the socket.
    BindByStranger,
    CloseSocket,
    UnlinkSocket,

    /// Make a companion or another file, or write to it if it is there.
    Create(FilePath, FileType),
    /// Open, lock or enter a file or directory, and keep it so.
    Use(FilePath, Access),

    /// These are the lines of a script that locks by `mkdir`. See `lock_scripts.rs`.
    MakeLockDirectory,
    WritePid,
    EmptyLockDirectory,
    RemoveLockDirectory,

    /// Ask for the claim, and ask again if another process holds it.
    Claim,
    /// Wait for the ending of the claim's holder.
    StandBy,
    Release,

    Fork,
    /// Exit, but keep all files open for now, as a process with much memory does.
    BeginExit,
    /// Exit completely.
    Exit,
}

pub const WRITE_IN_PLACE: [Step; 4] =
    [Step::OpenRecord, Step::TruncateRecord, Step::WriteRecord, Step::CloseRecord];

pub fn start(world: &mut World, description: Description) -> ProgramId {
    let Description { id, uid, .. } = description;
    let program = world.programs.len();
    let main = match description.process_of {
        Some(other) => world.programs[other].main,
        None => world.kernel.spawn(uid, Some(program), world.now),
    };
    let task = &mut world.kernel.tasks[main];
    task.own_pid = description.container_pid.unwrap_or(task.pid);
    task.is_remote = description.is_remote;
    let mut info = SessionInfo { id: id.into(), host: description.host, ..SessionInfo::default() };
    if description.has_pid {
        info.pid = Some(task.own_pid);
    }
    if description.has_pid && description.has_start_time {
        info.start_time = Some(task.start);
    }
    if description.has_socket {
        info.endpoint = Some(registry::socket_path(id));
    }
    let mut inherited_socket = None;
    if description.has_inherited_socket {
        let socket = world.kernel.files.create_unnamed(FileType::Socket, uid, program);
        world.kernel.files.open(socket, main, Access::Write);
        inherited_socket = Some(socket);
    }
    trace!(
        world,
        "program {program} starts as task {main}, pid {}: {description:?}",
        world.kernel.tasks[main].pid
    );
    world.programs.push(Program {
        id,
        uid,
        main,
        info,
        record_path: world.registry.record_path(id),
        plan: Vec::new(),
        socket: None,
        socket_closed_at: None,
        has_strangers_socket: false,
        inherited_socket,
        open_record: None,
        records_written: 0,
        is_waiting_for_reply: false,
        exclusion: description.exclusion,
        wait: description.wait,
        stands_by: description.stands_by,
        arrival: Arrival::default(),
        slot: 0,
        claim_granted_in: None,
        is_disturbed: world.registry.excluded == Some(id),
        is_displaced: false,
        has_forfeited: false,
    });
    program
}

pub fn perform_all(world: &mut World, program: ProgramId, steps: &[Step]) {
    for step in steps {
        perform(world, program, step.clone());
    }
}

/// A step that cannot be taken yet goes back into the program's plan.
pub fn perform(world: &mut World, program: ProgramId, step: Step) {
    trace!(world, "program {program}: {step:?}");
    let Program { id, uid, main, .. } = world.programs[program];
    let record_path = world.programs[program].record_path.clone();
    match step {
        Step::Publish => publish(world, program),
        Step::OpenRecord => {
            let files = &mut world.kernel.files;
            let record = match files.at(&record_path) {
                Some(record) if files[record].uid == uid => record,
                // It may not write to another user's file, so it replaces that.
                _ => replace_record(world, program),
            };
            world.kernel.files.open(record, main, Access::Write);
            world.programs[program].open_record = Some((record, world.now));
        }
        Step::LockRecord => {
            let record = open_record_of(world, program);
            if world.kernel.files[record].has(Access::Lock) {
                world.programs[program].plan.push(step);
            } else {
                world.kernel.files.open(record, main, Access::Lock);
                world.notes.locked_paths.push(record_path);
            }
        }
        Step::TruncateRecord => write_in_place(world, program, None),
        Step::WriteRecord => {
            write_in_place(world, program, Some(world.programs[program].info.clone()))
        }
        Step::CloseRecord => {
            world.kernel.close(open_record_of(world, program), main);
            world.programs[program].open_record = None;
        }
        Step::RemoveRecord => remove_own(world, program, &record_path),

        Step::Bind => bind(world, program, main),
        Step::BindByStranger => {
            let stranger =
                world.kernel.spawn(if uid == ROOT { USER } else { ROOT }, None, world.now);
            world.programs[program].has_strangers_socket = true;
            bind(world, program, stranger);
        }
        Step::CloseSocket => close_socket(world, program, main),
        Step::UnlinkSocket => remove_own(world, program, &registry::socket_path(id)),

        Step::Create(path, file_type) => create(world, program, &path, file_type),
        Step::Use(path, access) => use_file(world, main, &path, access),

        Step::MakeLockDirectory => lock_scripts::make_directory(world, program),
        Step::WritePid => lock_scripts::write_pid(world, program),
        Step::EmptyLockDirectory => lock_scripts::empty_directory(world, program),
        Step::RemoveLockDirectory => lock_scripts::remove_directory(world, program),

        Step::Claim | Step::StandBy | Step::Release => {
            world.programs[program].is_waiting_for_reply = true;
            world.programs[program].has_forfeited |= step == Step::Release;
            world.claim_calls.push((program, step));
        }

        Step::Fork => {
            world.kernel.fork(main, world.now);
        }
        Step::BeginExit => world.kernel.begin_exit(main),
        Step::Exit => world.kernel.kill(main),
    }
}

fn open_record_of(world: &World, program: ProgramId) -> FileId {
    world.programs[program].open_record.expect("the program has opened its record").0
}

pub fn publish(world: &mut World, program: ProgramId) {
    let record = replace_record(world, program);
    world.kernel.files.write(
        record,
        Some(world.programs[program].info.clone()),
        program,
        world.now,
    );
    world.programs[program].records_written += 1;
}

fn replace_record(world: &mut World, program: ProgramId) -> FileId {
    let path = world.programs[program].record_path.clone();
    note_overwrite(world, program, world.kernel.files.at(&path));
    world.kernel.files.create(&path, FileType::Record, world.programs[program].uid, program)
}

fn write_in_place(world: &mut World, program: ProgramId, content: Option<SessionInfo>) {
    let record = open_record_of(world, program);
    if world.kernel.files[record].path.is_some() {
        note_overwrite(world, program, Some(record));
    } else {
        // It has written to a file that nobody can find. The judge has seen to it that the monitor
        // unlinked that file only if the program had stalled for longer than the hold.
        world.programs[program].has_forfeited = true;
    }
    if content.is_some() {
        world.programs[program].records_written += 1;
    }
    world.kernel.files.write(record, content, program, world.now);
}

fn note_overwrite(world: &mut World, program: ProgramId, record: Option<FileId>) {
    // A program that writes its record after it has closed its socket begins another session.
    if !crate::judge::is_alive(world, program) {
        world.programs[program].is_disturbed = true;
    }
    let Some(record) = record else { return };
    let earlier = world.kernel.files[record].author;
    if earlier != program {
        world.programs[earlier].is_disturbed = true;
        world.programs[program].is_disturbed = true;
    }
}

fn bind(world: &mut World, program: ProgramId, task: TaskId) {
    let id = world.programs[program].id;
    for (index, other) in world.programs.iter_mut().enumerate() {
        if other.id == id && index != program {
            other.is_disturbed = true;
            other.is_displaced |= other.socket.is_some();
        }
    }
    let path = registry::socket_path(id);
    let uid = world.kernel.tasks[task].uid;
    let files = &mut world.kernel.files;
    if !files.has_directory(paths::parent(&path)) {
        files.create(&paths::parent(&path).into(), FileType::Directory, uid, program);
    }
    let socket = files.create(&path, FileType::Socket, uid, program);
    files.open(socket, task, Access::Write);
    world.programs[program].socket = Some(socket);
}

pub fn close_socket(world: &mut World, program: ProgramId, task: TaskId) {
    if let Some(socket) = world.programs[program].socket
        && world.kernel.close(socket, task)
    {
        world.programs[program].socket_closed_at = Some(world.now);
    }
}

fn remove_own(world: &mut World, program: ProgramId, path: &[u8]) {
    let files = &mut world.kernel.files;
    if files.at(path).is_some_and(|file| files[file].author == program) {
        files.unlink(path);
        world.programs[program].is_disturbed = true;
    }
}

fn create(world: &mut World, program: ProgramId, path: &FilePath, file_type: FileType) {
    let files = &mut world.kernel.files;
    let directory = paths::parent(path);
    // A script puts files only in a lock directory that is its own.
    let is_others_lock = world.registry.policy.lock_directory
        && files.at(directory).is_some_and(|directory| files[directory].author != program);
    if !files.has_directory(directory) || is_others_lock {
        return;
    }
    match files.at(path) {
        Some(file) => files.write(file, None, program, world.now),
        None => {
            files.create(path, file_type, world.programs[program].uid, program);
        }
    }
}

/// Nothing happens if the file is missing, or if the lock is taken.
pub fn use_file(world: &mut World, task: TaskId, path: &[u8], access: Access) {
    let files = &mut world.kernel.files;
    if let Some(file) = files.at(path)
        && !(access == Access::Lock && files[file].has(Access::Lock))
    {
        files.open(file, task, access);
    }
}

/// Has each program that is writing its record in place finish, unless it would still be well
/// within the hold at `moment`. A writer that stalls for longer loses its record, as the manual
/// says.
pub fn finish_writes_before(world: &mut World, moment: Moment) {
    for program in 0..world.programs.len() {
        while let Program { open_record: Some((_, since)), main, ref plan, .. } =
            world.programs[program]
            && moment.since(since) > HOLD / 2
            && world.kernel.tasks[main].state == State::Running
            && let Some(step) = plan.last().cloned()
            && WRITE_IN_PLACE.contains(&step)
        {
            world.programs[program].plan.pop();
            perform(world, program, step);
        }
    }
}
