//! Judges what the monitor says in its events.

use presenced_core::{
    Death, Doubt, EXIT_WAIT, Ending, Kind, Liveness, Moment, Process, Withdrawal,
};

use super::{
    Count, could_be_init, count, has_namesake, is_alive, is_reap_ordered, shares_pid_and_endpoint,
};
use crate::{
    monitor::Row,
    world::{INIT, ProgramId, State, World},
};

pub fn check_owner(owner: Option<Process>) {
    assert_ne!(owner, Some(INIT), "the host's init is taken for an owner");
}

/// A session is announced as alive or indeterminate. What the log has shown, the monitor must not
/// forget.
pub fn check_announcement(world: &mut World, row: &Row) {
    let session = &row.session;
    let version = session.facts.version;
    match row.doubt {
        Some(Doubt::OtherHost) => count(world, Count::RecordsOfOtherHosts),
        Some(Doubt::PidAmbiguous) if session.facts.contested == Some(version) => {
            remember(&mut world.notes.ambiguous_versions, version);
        }
        None if session.info.endpoint.is_none() => assert!(
            !world.notes.ambiguous_versions.contains(&version),
            "a record with an ambiguous pid comes to life because one of the processes has died"
        ),
        _ => {}
    }
    if let Some(record) = world.kernel.files.at(&session.path)
        && session.facts.lock_file == Some(world.kernel.files[record].inode)
        && world.kernel.files[record].version == version
    {
        remember(&mut world.notes.known_lock_files, record);
    }
    if let (None, Some(socket), Some((owner, _))) = (row.doubt, session.facts.socket, session.owner)
    {
        let socket = socket.birth as usize;
        if world.kernel.process_of(world.author_of(socket).main) == Some(owner)
            && world.kernel.files[socket].is_open()
        {
            remember(&mut world.notes.known_sockets, socket);
        }
    }
}

fn remember<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

pub fn check_ending(world: &mut World, row: &Row, ending: Ending) {
    if ending == Ending::Withdrawn(Withdrawal::Reaped) {
        check_reap(world, row);
    } else if row.session.kind == Kind::Claim {
        check_claims_ending(world, row, ending);
    } else {
        let may_end = row.programs.iter().any(|program| may_end(world, *program, ending));
        assert!(may_end, "the living programs {:?} are ended: {ending:?}", row.programs);
    }
}

fn may_end(world: &World, id: ProgramId, ending: Ending) -> bool {
    let program = &world.programs[id];
    if !is_alive(world, id) || shares_pid_and_endpoint(world, program) {
        return true;
    }
    // "If a record is rewritten just as its owner dies, and another process has its pid, the record
    // is taken for that process's." The program is alive only because a child still has its socket.
    let is_rewritten = program.records_written > 1;
    let is_pid_shared = has_namesake(world, program) || could_be_init(program);
    if is_rewritten && is_pid_shared && !world.kernel.runs(program.main) {
        return true;
    }
    if matches!(ending, Ending::Withdrawn(_)) {
        return program.is_disturbed;
    }
    // A session that has lost its files ends with the process that owned it, though a child lives
    // on.
    let mut tasks = world.kernel.tasks.iter();
    let has_lost_a_process =
        tasks.any(|task| task.program == Some(id) && task.state != State::Running);
    program.is_disturbed && (has_lost_a_process || has_namesake(world, program))
}

fn check_reap(world: &mut World, row: &Row) {
    count(world, Count::ReapsDone);
    if row.session.kind == Kind::Claim {
        assert!(is_reap_ordered(world, &row.session.info.id), "a claim is reaped with no order");
        world.programs[row.programs[0]].has_forfeited = true;
    } else {
        let has_lost_record =
            row.programs.iter().any(|program| world.notes.reaped.contains(program));
        assert!(has_lost_record, "a reap that removed nothing has ended a session");
    }
}

fn check_claims_ending(world: &mut World, row: &Row, ending: Ending) {
    let id = row.programs[0];
    let program = &world.programs[id];
    // A claim that could not be granted is taken back before its claimant hears of it.
    if program.claim_granted_in.is_none() && matches!(ending, Ending::Withdrawn(_)) {
        return;
    }
    assert!(!is_alive(world, id), "the claim of the living program {id} is ended: {ending:?}");
    if let Some(socket) = program.inherited_socket
        && !program.has_forfeited
    {
        assert!(
            !world.kernel.files[socket].is_open(),
            "an inherited claim ends before its last holder is gone"
        );
        if row.session.facts.inheritance.is_some_and(|it| it.has_passed) {
            count(world, Count::ClaimsInherited);
        }
    }
}

/// The wait for the exit of an ended session's owner.
pub struct ExitWait {
    pub owner: Process,
    since: Moment,
    /// The ending said nothing of an exit, so one that follows must be logged.
    is_exit_news: bool,
    was_shown_exit: bool,
}

impl ExitWait {
    pub fn begin(owner: Process, ending: Ending, now: Moment) -> Self {
        let is_exit_news = ending == Ending::Dead(Death::SocketClosed);
        Self { owner, since: now, is_exit_news, was_shown_exit: false }
    }

    /// The monitor has checked the owner, and was shown this.
    pub fn note_check(&mut self, owner: Liveness, has_status: bool) {
        self.was_shown_exit = owner.has_ended();
        self.is_exit_news |= owner == Liveness::Runs || (owner.has_ended() && has_status);
    }

    /// `has_later_session` says that the same process has another session, whose outcome its exit
    /// is.
    pub fn check_end(&self, world: &mut World, has_exited: bool, has_later_session: bool) {
        if has_exited {
            let runs = world.kernel.task_of(self.owner).is_some_and(|task| world.kernel.runs(task));
            assert!(!runs, "a running process is said to have exited");
            count(world, Count::ExitsLogged);
        } else if self.was_shown_exit {
            assert!(!self.is_exit_news, "an exit is not logged");
        } else {
            let is_over = world.now >= self.since + EXIT_WAIT || world.notes.is_stopping;
            assert!(is_over || has_later_session, "the wait for an exit is cut short");
        }
    }
}
