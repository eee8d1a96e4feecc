//! Tests of how news of files becomes sessions.

use super::{config, session, take_actions};
use crate::{
    CarryOver, Config, Identity, Kind, Notice, Role, SessionInfo,
    engine::{
        discovery::{Context, Discovery, NewSession},
        queue::Job,
        scheduler::Scheduler,
        table::SessionTable,
        timer::Timer,
    },
    test_support::path,
};

const LOCKED: CarryOver = CarryOver { lock_file: Some(5), contested: None, socket: None };

struct Fixture {
    discovery: Discovery,
    config: Config,
    table: SessionTable,
    scheduler: Scheduler,
}

impl Fixture {
    fn new() -> Self {
        Self {
            discovery: Discovery::default(),
            config: config(),
            table: SessionTable::default(),
            scheduler: Scheduler::default(),
        }
    }

    fn parts(&mut self) -> (&mut Discovery, Context<'_>) {
        let Self { discovery, config, table, scheduler } = self;
        (discovery, Context { config, table, scheduler })
    }

    /// Plays a driver that has found this file to be a session.
    fn identify(&mut self, file: &str, role: Role) -> Option<NewSession> {
        let identity = Identity::Session { info: SessionInfo::default(), socket_inode: None };
        let (discovery, cx) = self.parts();
        discovery.identified(&path(file), role, identity, cx)
    }

    fn keep(&mut self, file: &str, carry_over: CarryOver) {
        self.discovery.keep_carry_over(&path(file), carry_over, &self.table);
    }
}

#[test]
fn what_a_session_knew_of_its_file_goes_to_the_next_session_there() {
    let mut fixture = Fixture::new();
    fixture.keep("/a.pid", LOCKED);
    assert_eq!(fixture.identify("/a.pid", Role::Record).unwrap().carry_over, LOCKED);
    assert_eq!(fixture.identify("/a.pid", Role::Record).unwrap().carry_over, CarryOver::default());
}

#[test]
fn nothing_is_kept_for_a_path_that_has_its_next_session_already() {
    let mut fixture = Fixture::new();
    fixture.table.add(session(Kind::Record, "/a.pid", "a"));
    fixture.keep("/a.pid", LOCKED);
    let (discovery, cx) = fixture.parts();
    discovery.notice(path("/a.pid"), Role::Record, Notice::Removed, cx);
    assert!(fixture.scheduler.queue().is_empty());
}

#[test]
fn a_file_under_a_hidden_name_is_a_session_that_users_do_not_see() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.identify("/a.pid.hidden", Role::Record).unwrap().kind, Kind::Detached);
    assert_eq!(fixture.identify("/a.sock.hidden", Role::Socket).unwrap().kind, Kind::Stray);
}

#[test]
fn skipped_files_wait_until_the_queued_ones_have_taken_their_room() {
    let mut fixture = Fixture::new();
    fixture.config.session_limit = 0;
    assert!(fixture.identify("/a.pid", Role::Record).is_none());
    assert_eq!(take_actions(&mut fixture.scheduler), ["LogKept", "SetOverLimit(Files, true)"]);

    fixture.config.session_limit = 1;
    fixture.scheduler.queue_job(Job::File(path("/b.pid"), Role::Record));
    for _ in 0..2 {
        let (discovery, cx) = fixture.parts();
        discovery.use_free_room(cx);
        assert_eq!(fixture.scheduler.queue().file_count(), 1);
        fixture.scheduler.queue_mut().pop();
    }
}

#[test]
fn a_stray_socket_that_must_wait_for_records_is_tried_again() {
    let mut scheduler = Scheduler::default();
    Discovery::default().postpone_stray(1, &mut scheduler);
    assert!(scheduler.deadlines().is_set(&Timer::SkippedFiles));
}
