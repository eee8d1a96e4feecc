//! Judges what is left once the world is quiet and the monitor has had time to catch up. These
//! checks return their complaint, so that a run can give the monitor more time before it fails.

use presenced_core::{FilePath, Kind, NamedHost, Role, Rules, StoredState};

use super::{
    can_tell, could_be_init, has_namesake, is_alive, is_at_limit, is_named_by_a_record,
    is_unmistakable, names_its_owner,
};
use crate::{
    monitor::{Monitor, Row},
    world::{FileId, FileType, Format, ROOT, USER, World, paths, registry},
};

type Verdict = Result<(), String>;

fn require(holds: bool, path: &[u8], complaint: &str) -> Verdict {
    if holds { Ok(()) } else { Err(format!("{} {complaint}", paths::text(path))) }
}

/// Checks that every request is answered, nothing stays hidden, and the log agrees with the truth.
pub fn check_at_rest(world: &World, monitor: &Monitor) -> Verdict {
    require(monitor.requests().are_all_answered_or_postponed(), b"a request", "is never answered")?;
    super::claims::check_waiters(world, monitor)?;
    for uid in [ROOT, USER] {
        require(!monitor.engine(uid).is_in_first_scan(), b"the first scan", "never ends")?;
    }
    for (path, file) in world.kernel.files.names() {
        if paths::hidden_number(path).is_some() {
            require(may_stay_hidden(world, path, *file), path, "stays hidden")?;
        } else if world.registry.role_of(path).is_some() {
            check_session_of(world, monitor, path, *file)?;
        }
    }
    for row in monitor.store().rows() {
        if row.session.kind == Kind::Claim && !row.has_ended() && is_claimant_in_sight(world, row) {
            let program = &world.programs[row.programs[0]];
            let is_inherited =
                program.inherited_socket.is_some_and(|it| world.kernel.is_in_use(it));
            let is_held = world.kernel.runs(program.main) || is_inherited;
            require(
                is_held,
                program.id.as_bytes(),
                "is still claimed, and all its holders are gone",
            )?;
        }
    }
    Ok(())
}

fn may_stay_hidden(world: &World, path: &FilePath, file: FileId) -> bool {
    // After a crash, only a glob or a stored session can lead the monitor to a hidden file.
    let cannot_be_found = !world.registry.watches_directory_of(path);
    let is_used_directory = world.kernel.files[file].file_type == FileType::Directory
        && (world.kernel.files[file].is_open() || world.kernel.is_monitor_blind());
    world.notes.detached.contains(&file) || cannot_be_found || is_used_directory
}

/// Checks the log's view of a file that the globs match.
fn check_session_of(world: &World, monitor: &Monitor, path: &FilePath, id: FileId) -> Verdict {
    let file = &world.kernel.files[id];
    let is_session = file.content.is_some() || world.registry.format == Format::Sockets;
    if !is_session || is_at_limit(world, file.uid) {
        return Ok(());
    }
    let is_read = monitor.engine(file.uid).unreadable_file(path).is_none();
    require(is_read, path, "is taken for unreadable")?;
    let is_at_path =
        |row: &&Row| row.session.path == *path && row.uid == file.uid && !row.is_finished;
    let Some(row) = monitor.store().rows().rev().find(is_at_path) else {
        return require(false, path, "is no session");
    };
    let program = world.author_of(id);
    let is_alive = is_alive(world, file.author);
    let may_have_ended = program.is_disturbed || row.programs.len() > 1;
    require(
        !(is_alive && row.has_ended()) || may_have_ended,
        path,
        "is alive, and its session has ended",
    )?;
    if is_unmistakable(world, program) && !program.has_forfeited {
        let is_listed_alive = row.session.state == StoredState::Alive;
        require(is_listed_alive == is_alive, path, "is listed in the wrong state")?;
    }
    Ok(())
}

/// A monitor cannot check a claimant that it met in another pid namespace.
fn is_claimant_in_sight(world: &World, row: &Row) -> bool {
    let mut sightings =
        world.notes.claimants.iter().filter(|(program, _)| *program == row.programs[0]);
    sightings.all(|(_, namespace)| *namespace == world.kernel.namespace)
}

/// Once every process is gone, a file may stay only for a reason that the manual gives.
pub fn check_after_deaths(world: &World, monitor: &Monitor) -> Verdict {
    check_at_rest(world, monitor)?;
    if !can_tell(world) || is_at_limit(world, ROOT) || is_at_limit(world, USER) {
        return Ok(());
    }
    let files = &world.kernel.files;
    for (path, id) in files.names() {
        let may_stay = match files[*id].file_type {
            FileType::Record => may_record_stay(world, *id),
            FileType::Socket => !world.registry.has_socket_glob || is_named_by_a_record(world, *id),
            _ => true,
        };
        require(may_stay, path, "is dead, and stays")?;
    }
    for (path, id) in &world.notes.removed {
        check_nothing_left_of(world, path, *id)?;
    }
    Ok(())
}

fn may_record_stay(world: &World, id: FileId) -> bool {
    let files = &world.kernel.files;
    let program = world.author_of(id);
    let Some(info) = &files[id].content else { return true };
    let may_be_elsewhere = world.conditions.has_other_hosts && info.host != NamedHost::This;
    let lacks_socket = info.endpoint.as_ref().is_some_and(|path| files.at(path).is_none());
    let has_no_evidence =
        lacks_socket && !names_its_owner(world, program) && !world.registry.policy.reap_missing;
    let is_lock_file =
        world.conditions.has_lock_files && world.notes.locked_paths.contains(&files[id].first_path);
    may_be_elsewhere
        || could_be_init(program)
        || has_no_evidence
        || is_lock_file
        || was_confused_with_locked_file(world, id)
}

/// Whether a reading of /proc/locks has shown a lock on the inode number of an earlier record at
/// this one's path, which another file had by then.
fn was_confused_with_locked_file(world: &World, record: FileId) -> bool {
    let files = &world.kernel.files;
    let path = &files[record].first_path;
    world.notes.found_locked.iter().any(|locked| {
        let had_its_inode =
            |it: FileId| files[it].first_path == *path && files[it].inode == files[*locked].inode;
        files[*locked].first_path != *path && files.all().any(had_its_inode)
    })
}

/// A record or socket that was removed while nothing was in use must take its other files with it.
fn check_nothing_left_of(world: &World, path: &FilePath, id: FileId) -> Verdict {
    let files = &world.kernel.files;
    let role = match files[id].file_type {
        _ if paths::before_hiding(path).is_some() => return Ok(()),
        // An empty record is no session. It can only have gone as another record's companion.
        FileType::Record if files[id].content.is_some() => Role::Record,
        FileType::Socket => Role::Socket,
        _ => return Ok(()),
    };
    let uid = files[id].uid;
    let program = world.author_of(id);
    // The monitor removes another user's socket for a record, but not that user's other files.
    if role == Role::Socket && world.programs.iter().any(|it| it.id == program.id && it.uid != uid)
    {
        return Ok(());
    }
    for companion in world.registry.companions_of(role, path) {
        let Some(left) = files.at(&companion) else { continue };
        let is_shared = files.names().iter().any(|(other, _)| {
            world.registry.role_of(other) == Some(role)
                && world.registry.companions_of(role, other).contains(&companion)
        });
        // A record has the companions of the socket that it names, and a skipped one may have any.
        let may_be_shared = world.notes.removed_before_record.contains(&id)
            || world.notes.hidden_at_limit.contains(&left);
        let may_stay = is_shared
            || may_be_shared
            || files[left].uid != uid
            || files[left].file_type == FileType::Record;
        require(may_stay, &companion, "stays, although it is an unused companion of the dead")?;
    }
    if role == Role::Record && program.info.endpoint.is_some() {
        let socket = registry::socket_path(program.id);
        let is_left = program.socket.is_some() && files.at(&socket) == program.socket;
        require(
            !is_left || program.is_disturbed,
            &socket,
            "stays, although its dead record has gone",
        )?;
    }
    if role == Role::Socket && world.registry.policy.remove_empty_dir {
        let directory = paths::parent(path);
        let is_left_empty = files.at(directory).is_some() && files.list(directory).is_empty();
        // After a crash, or once a file could not be put back, the monitor does not know that this
        // hidden file was all that kept the directory.
        let mut resumed = world.notes.hidden_before_start.iter().chain(&world.notes.detached);
        let was_blocked = resumed.any(|it| paths::parent(&files[*it].first_path) == directory);
        require(
            !is_left_empty || was_blocked,
            directory,
            "stays, although it is empty and unused",
        )?;
    }
    Ok(())
}

/// An operator can remove whatever record is left, after which every session must have ended.
pub fn check_after_reaps(world: &World, monitor: &Monitor) -> Verdict {
    check_at_rest(world, monitor)?;
    let files = &world.kernel.files;
    // With no leases and no sight of /proc, nothing can show that a file is unused.
    let lacks_leases = world.conditions.lacks_leases || world.conditions.is_remote;
    if world.kernel.is_monitor_blind() && (lacks_leases || world.registry.policy.lock_directory) {
        return Ok(());
    }
    for (path, id) in files.names() {
        let is_record =
            world.registry.role_of(path) == Some(Role::Record) && files[*id].content.is_some();
        require(!is_record, path, "cannot be reaped")?;
    }
    for row in monitor.store().rows().filter(|row| !row.has_ended()) {
        let remains = files.at(&row.session.path).is_some();
        let is_in_doubt = row.doubt.is_some() || row.session.kind == Kind::Record;
        require(remains && is_in_doubt, row.session.info.id.as_bytes(), "never ends")?;
    }
    Ok(())
}

/// Once the last session is over, the monitor must free all that it has kept for them.
pub fn check_nothing_remembered(world: &World, monitor: &Monitor) -> Verdict {
    let files = &world.kernel.files;
    require(!monitor.has_unforgotten_sessions(), b"a session", "is never forgotten")?;
    let is_watched =
        |id: FileId| matches!(files[id].file_type, FileType::Record | FileType::Socket);
    if !files.names().iter().any(|(_, id)| is_watched(*id)) {
        for uid in [ROOT, USER] {
            require(
                monitor.engine(uid).is_unused(),
                b"an engine",
                "has no files, and is still in use",
            )?;
        }
    }
    Ok(())
}

/// Checks that the log has at most one ending for each program that nobody disturbed.
pub fn check_endings(world: &World, monitor: &Monitor) {
    for (id, program) in world.programs.iter().enumerate() {
        let is_its_ending = |row: &&Row| row.programs == [id] && row.has_ended();
        let endings = monitor.store().rows().filter(is_its_ending).count();
        // "A record that was rewritten as its owner died, while another process has its pid, is
        // taken for that process's." A program that goes on without its socket also begins another
        // session.
        let may_be_mistaken = has_namesake(world, program) || world.registry.policy.owner_env;
        let has_second_session =
            program.records_written > 1 && (may_be_mistaken || program.socket_closed_at.is_some());
        // A claimant asks again if its request fails, and each attempt may have been a session.
        let has_asked_again = world.notes.claimants.iter().filter(|(it, _)| *it == id).count() > 1;
        // A monitor that restarts in another namespace cannot check the owner that it has stored.
        let is_pidfile_with_socket =
            world.registry.policy.is_pidfile && program.info.endpoint.is_some();
        let was_still_bound = world.notes.exiting_across_namespaces.contains(&id);
        let is_judged_again = world.notes.seen_from_two_namespaces.contains(&id)
            && (is_pidfile_with_socket || was_still_bound || program.records_written > 1);
        let may_end_again =
            program.is_disturbed || has_second_session || has_asked_again || is_judged_again;
        assert!(endings <= 1 || may_end_again, "program {id} has {endings} endings");
    }
}
