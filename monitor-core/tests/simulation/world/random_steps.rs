//! What the programs, and the people around them, do in a random run.

use presenced_core::{FilePath, NamedHost, Role, Rules};

use super::{
    Access, FileType, Format, Program, ProgramId, ROOT, State, Step, TaskId, USER, World,
    claimants, paths,
    programs::{self, Description, WRITE_IN_PLACE},
    registry::{self, IDS},
};
use crate::{judge, trace::trace};

/// Claims need more programs, or else few of them would ever wait.
pub fn programs_in_a_run(world: &World) -> usize {
    if world.registry.format == Format::Claims { 24 } else { 12 }
}

pub fn take_one(world: &mut World) {
    let mut running = Vec::new();
    let mut exiting = None;
    for (id, task) in world.kernel.present() {
        if task.state == State::Exiting {
            exiting = Some(id);
        } else if let Some(program) = task.program {
            running.push((program, id));
            // A process that has several claims takes steps for each.
            let others =
                (program + 1..world.programs.len()).filter(|it| world.programs[*it].main == id);
            running.extend(others.map(|other| (other, id)));
        }
    }
    match (world.rng.choice(running), exiting) {
        (_, Some(task)) if world.one_in(3) => {
            trace!(world, "task {task} is gone");
            world.kernel.finish_exit(task);
        }
        (Some((program, task)), _) if !world.one_in(8) => run_task(world, program, task),
        _ if world.one_in(3) => meddle(world),
        _ if world.programs.len() < programs_in_a_run(world) => start_program(world),
        _ => {}
    }
}

fn start_program(world: &mut World) {
    let mut description = Description::new(IDS[world.rng.usize(..IDS.len())]);
    description.has_start_time = false;
    if world.one_in(5) {
        description.uid = ROOT;
    }
    let mut plan = match world.registry.format {
        Format::Records if world.conditions.has_lock_files => plan_lock_file(world),
        Format::Records => plan_record(world, &mut description),
        Format::LockDirectories => plan_lock_directory(world, description.id),
        Format::Sockets => {
            description.has_pid = false;
            plan_socket(world, &mut description)
        }
        Format::Claims => claimants::plan(world, &mut description),
    };
    let program = programs::start(world, description);
    plan.reverse();
    world.programs[program].plan = plan;
}

fn plan_lock_file(world: &mut World) -> Vec<Step> {
    if world.one_in(4) {
        vec![Step::OpenRecord, Step::TruncateRecord, Step::WriteRecord, Step::LockRecord]
    } else {
        vec![Step::OpenRecord, Step::LockRecord, Step::TruncateRecord, Step::WriteRecord]
    }
}

fn plan_record(world: &mut World, description: &mut Description) -> Vec<Step> {
    let publish = if world.rng.bool() { vec![Step::Publish] } else { WRITE_IN_PLACE.to_vec() };
    if world.registry.policy.owner_env {
        description.has_pid = false;
        return publish;
    }
    description.has_start_time = world.rng.bool();
    if world.one_in(4) {
        description.container_pid = Some(world.rng.u32(1..4));
    }
    let mut companion = Vec::new();
    let companions =
        world.registry.companions_of(Role::Record, &world.registry.record_path(description.id));
    if let Some(path) = companions.first()
        && world.rng.bool()
    {
        companion = plan_file(world, path.clone());
    }
    let parts = match world.rng.u32(..12) {
        0..3 => [companion, publish, Vec::new()],
        3..5 => [plan_socket(world, description), companion, publish],
        5..7 => [publish, plan_socket(world, description), companion],
        7 => {
            description.has_socket = true;
            [vec![Step::BindByStranger], publish, companion]
        }
        8 => {
            description.has_pid = false;
            [plan_socket(world, description), Vec::new(), Vec::new()]
        }
        _ => {
            description.has_pid = false;
            [plan_socket(world, description), publish, companion]
        }
    };
    if world.conditions.has_other_hosts {
        description.is_remote = !description.has_socket && world.rng.bool();
        description.host = if description.is_remote { NamedHost::Other } else { NamedHost::This };
        if world.conditions.has_shared_records && world.one_in(4) {
            description.host = NamedHost::Unnamed;
        }
    }
    parts.concat()
}

fn plan_socket(world: &mut World, description: &mut Description) -> Vec<Step> {
    description.has_socket = true;
    let socket = registry::socket_path(description.id);
    let mut plan = vec![Step::Bind];
    if let Some(companion) = world.registry.companions_of(Role::Socket, &socket).pop()
        && world.one_in(3)
    {
        plan.extend(plan_file(world, companion));
    }
    if world.registry.policy.remove_empty_dir && world.one_in(3) {
        plan.push(Step::Use(paths::parent(&socket).into(), Access::Read));
    }
    plan
}

fn plan_lock_directory(world: &mut World, id: &str) -> Vec<Step> {
    let directory = FilePath::from(paths::parent(&world.registry.record_path(id)));
    let mut plan = vec![Step::MakeLockDirectory, Step::WritePid];
    if world.rng.bool() {
        plan.extend(plan_file(world, paths::concat(&[&directory, b"/log"])));
    }
    if world.one_in(4) {
        plan.push(Step::Use(directory, random_access(world)));
    }
    plan
}

/// Returns the steps that make a file, and perhaps keep it open.
fn plan_file(world: &mut World, path: FilePath) -> Vec<Step> {
    let file_type = if world.one_in(3) { FileType::Large } else { FileType::Plain };
    let mut plan = vec![Step::Create(path.clone(), file_type)];
    if world.rng.bool() {
        plan.push(Step::Use(path, random_access(world)));
    }
    plan
}

fn random_access(world: &mut World) -> Access {
    [Access::Read, Access::Write, Access::Lock][world.rng.usize(..3)]
}

fn run_task(world: &mut World, program: ProgramId, task: TaskId) {
    let Program { main, inherited_socket, is_waiting_for_reply, .. } = world.programs[program];
    let is_busy = is_waiting_for_reply || !world.programs[program].plan.is_empty();
    // Claimants live longer than other programs, so that queues form behind them.
    let is_calm = world.registry.format == Format::Claims && !world.one_in(3);
    if task == main && is_busy && (is_calm || !world.one_in(25)) {
        if !is_waiting_for_reply && let Some(step) = world.programs[program].plan.pop() {
            programs::perform(world, program, step);
        }
        return;
    }
    match world.rng.u32(..24) {
        _ if is_calm => {}
        0..3 => exit(world, task),
        3 => fork(world, task),
        4 | 5 => {
            trace!(world, "task {task} closes its socket");
            programs::close_socket(world, program, task);
        }
        6..9 if inherited_socket.is_some() => fork(world, task),
        9 => {
            if let Some(socket) = inherited_socket {
                trace!(world, "task {task} closes its inherited socket");
                world.kernel.close(socket, task);
            }
        }
        10..15 if task == main && !is_busy => {
            world.programs[program].plan = plan_more(world, program);
            world.programs[program].plan.reverse();
        }
        _ => {}
    }
}

/// Returns what a program does next once it is up.
fn plan_more(world: &mut World, program: ProgramId) -> Vec<Step> {
    let record = world.kernel.files.at(&world.programs[program].record_path);
    let may_rewrite = record.is_some_and(|record| world.kernel.files[record].author == program)
        && judge::is_alive(world, program)
        && !world.conditions.has_lock_files;
    match (world.registry.format, world.rng.u32(..5)) {
        (Format::LockDirectories, 0 | 1) => {
            vec![Step::EmptyLockDirectory, Step::RemoveLockDirectory, Step::BeginExit]
        }
        (Format::LockDirectories, _) => Vec::new(),
        (Format::Claims, 0) => vec![Step::Release, Step::BeginExit],
        (Format::Claims, 4) if world.programs[program].socket.is_none() => vec![Step::Release],
        (Format::Claims, 1) if judge::is_alive(world, program) => vec![Step::Claim],
        (Format::Records, 0) if may_rewrite => vec![Step::Publish],
        (Format::Records, 1) if may_rewrite => WRITE_IN_PLACE.to_vec(),
        (_, 2) => vec![Step::CloseSocket, Step::UnlinkSocket, Step::RemoveRecord, Step::BeginExit],
        (_, 3) => vec![Step::RemoveRecord, Step::CloseSocket, Step::UnlinkSocket, Step::BeginExit],
        (_, 4) => vec![Step::UnlinkSocket, Step::CloseSocket],
        _ => Vec::new(),
    }
}

fn fork(world: &mut World, parent: TaskId) {
    // Each process forks at its own pace, so without a limit their number would grow without end.
    if world.kernel.present().count() < 12 {
        let child = world.kernel.fork(parent, world.now);
        trace!(world, "task {parent} forks task {child}, pid {}", world.kernel.tasks[child].pid);
    }
}

fn exit(world: &mut World, task: TaskId) {
    trace!(world, "task {task} exits");
    world.kernel.begin_exit(task);
    if world.rng.bool() {
        trace!(world, "task {task} is gone");
        world.kernel.finish_exit(task);
    }
}

/// Does what a cleaner, an administrator or an unrelated process might.
fn meddle(world: &mut World) {
    let Some((path, file)) = world.rng.choice(world.kernel.files.names()).cloned() else { return };
    if paths::before_hiding(&path).is_some() {
        return;
    }
    let file_type = world.kernel.files[file].file_type;
    let is_sessions_own = matches!(file_type, FileType::Record | FileType::Socket);
    match world.rng.u32(..6) {
        0 if is_sessions_own && !world.registry.policy.lock_directory => {
            trace!(world, "a cleaner removes {path:?}");
            world.kernel.files.unlink(&path);
            world.programs[world.kernel.files[file].author].is_disturbed = true;
        }
        1 | 2 if is_sessions_own => {
            trace!(world, "the mode of {path:?} changes");
            world.kernel.files[file].is_forbidden ^= true;
            world.kernel.files.touch(file);
        }
        0..4 => {
            let bystander = world.kernel.spawn(USER, None, world.now);
            if world.rng.bool() {
                world.kernel.tasks[bystander].own_pid = world.rng.u32(1..4);
            }
            trace!(
                world,
                "a bystander starts as task {bystander}: {:?}", world.kernel.tasks[bystander]
            );
            if file_type != FileType::Socket {
                let access = if is_sessions_own { Access::Read } else { random_access(world) };
                trace!(world, "task {bystander} uses {path:?}: {access:?}");
                programs::use_file(world, bystander, &path, access);
            }
        }
        _ => {
            let is_bystander = |task: &TaskId| world.kernel.tasks[*task].program.is_none();
            let mut running = (0..world.kernel.tasks.len()).filter(|task| world.kernel.runs(*task));
            if let Some(task) = running.find(is_bystander) {
                exit(world, task);
            }
        }
    }
}
