//! Tests of the routes that the simulation cannot reach, or whose effect its judge cannot see. Each
//! puts a whole engine into one state, and gives it one input.

use alloc::{boxed::Box, format, string::String, vec, vec::Vec};

use super::{VIEW, config, hidden, restore, session, stored};
use crate::{
    Action, Engine, FileKind, Input, Kind, Moment, Notice, Origin, Outcome, Query, Removal,
    Request, Role, SessionFile, SessionKey, StoredState, Unreadable,
    engine::{
        Phase,
        companion_index::OtherSessions,
        holds::Belonging,
        leftovers::{Cause, Leftover},
        queries::Waiter,
        queue::Job,
        scheduler::Scheduler,
        step::{Caller, Step},
    },
    session::{Attempt, SessionInput},
    test_support::{UID, path, unexamined_record},
};

fn engine() -> Engine {
    Engine::new(UID, VIEW, config(), false, Moment::ZERO)
}

/// Returns the actions that follow from the last input, as text. None of them gets its outcome.
fn actions(engine: &mut Engine) -> Vec<String> {
    core::iter::from_fn(|| engine.next_action()).map(|action| format!("{action:?}")).collect()
}

fn feed(engine: &mut Engine, input: Input) -> Vec<String> {
    engine.handle(input, Moment::ZERO);
    actions(engine)
}

/// Adds a stored session whose record is `/a.pid` and whose socket is `/a.sock`.
fn add(engine: &mut Engine, kind: Kind, state: StoredState) -> SessionKey {
    let mut stored = stored(kind, "/a.pid");
    stored.state = state;
    stored.info.endpoint = Some(path("/a.sock"));
    stored.facts.version = 1;
    engine.table.add(restore(stored))
}

/// Begins a hold whose timer is not in the engine's scheduler.
fn add_hold(engine: &mut Engine, original: &str) {
    let file = hidden(original, FileKind::Record);
    engine.holds.begin(file, Removal::Done, Belonging::default(), &mut Scheduler::default());
}

#[test]
fn an_engine_is_in_use_while_any_of_its_parts_has_something() {
    let changes: [fn(&mut Engine); 6] = [
        |engine| engine.scheduler.queue_job(Job::Check(1)),
        |engine| engine.requests.add(1, Request::FinishAll, &mut Scheduler::default()),
        |engine| {
            engine.scheduler.ask(Waiter::PeriodicCheck, Query::Stored);
            engine.scheduler.queue_mut().pop();
        },
        |engine| {
            add(engine, Kind::Record, StoredState::Alive);
        },
        |engine| add_hold(engine, "/a.pid"),
        |engine| {
            let cause = Cause { session: None, owner: None, origin: Origin::Autonomous };
            engine.run_step(Leftover::directory(b"/d", cause));
        },
    ];
    for change in changes {
        let mut engine = engine();
        assert!(engine.is_unused());
        change(&mut engine);
        assert!(!engine.is_unused());
    }
}

#[test]
fn a_release_is_passed_to_the_claims() {
    let mut engine = engine();
    feed(
        &mut engine,
        Input::Request(1, Request::Release { id: "a".into(), holder: crate::WhichHolder::Nobody }),
    );
    engine.start_job(Moment::ZERO);
    assert_eq!(actions(&mut engine), ["Reply(1, NotFound)"]);
}

#[test]
fn a_request_that_never_catches_up_is_told_so() {
    let mut engine = engine();
    let key = engine.table.add(session(Kind::Record, "/a.pid", "a"));
    // The session asks for searches, of which the engine does not hear, so no answer comes.
    let observed = SessionInput::Observed(Box::new(unexamined_record()));
    engine.table.entry_mut(key).unwrap().session.step(observed, Moment::ZERO);

    let mut all = feed(&mut engine, Input::Request(1, Request::CheckId("a".into())));
    while engine.start_job(Moment::ZERO) {
        all.extend(actions(&mut engine));
    }
    assert_eq!(all.last().unwrap(), "Reply(1, Behind)");
}

#[test]
fn a_stray_socket_is_checked_when_a_session_turns_out_to_name_it() {
    let mut engine = engine();
    let stray = engine.table.add(session(Kind::Stray, "/a.sock", "a"));
    let other = engine.table.add(session(Kind::Record, "/b.pid", "b"));
    let seen = Box::new(unexamined_record());
    let observed = Outcome::Observed { key: 9, seen, neighbours: vec![stray, other] };
    feed(&mut engine, Input::Outcome(observed));
    assert!(engine.scheduler.queue().has_check(stray));
    assert!(!engine.scheduler.queue().has_check(other));
}

#[test]
fn a_companion_may_be_anothers_own_file_or_that_of_a_queued_record() {
    let mut engine = engine();
    add(&mut engine, Kind::Record, StoredState::Alive);
    assert_eq!(engine.other_sessions_with(b"/b.lock"), OtherSessions::None);
    assert_eq!(engine.other_sessions_with(b"/a.pid"), OtherSessions::Some);
    assert_eq!(engine.other_sessions_with(b"/b.other"), OtherSessions::Some);
    engine.scheduler.queue_job(Job::File(path("/b.pid"), Role::Record));
    assert_eq!(engine.other_sessions_with(b"/b.lock"), OtherSessions::RecordsQueued);
}

#[test]
fn a_session_needs_only_the_companions_of_the_files_that_are_still_its_own() {
    for (kind, state, expected) in [
        (Kind::Record, StoredState::Alive, [true, true]),
        (Kind::Record, StoredState::Dead, [true, false]),
        (Kind::Detached, StoredState::Alive, [false, false]),
    ] {
        let mut engine = engine();
        let key = add(&mut engine, kind, state);
        let companions = [path("/a.lock"), path("/a.info")];
        engine.companions.set(key, &companions);
        assert_eq!(companions.map(|file| engine.sessions_using(&file) == [key]), expected);
    }
}

#[test]
fn whoever_else_has_a_companion_is_checked_before_it_is_kept_for_them() {
    let mut engine = engine();
    let key = add(&mut engine, Kind::Record, StoredState::Alive);
    engine.companions.set(key, &[path("/a.lock")]);
    let problem = Unreadable { cause: "it is empty".into(), may_be_temporary: false };
    let (discovery, cx) = engine.discovery();
    discovery.note_unreadable(&path("/a.oldpid"), Role::Record, problem, None, cx);

    engine.run_step(Step::CheckUsersOf(path("/a.lock")));
    assert!(engine.scheduler.queue().has_check(key));
    assert_eq!(engine.scheduler.queue().file_count(), 1);
}

#[test]
fn a_hidden_sockets_directory_stays_unless_the_registry_removes_it() {
    let mut engine = engine();
    let key = add(&mut engine, Kind::Record, StoredState::Dead);
    let origin = Origin::Autonomous;
    let attempt = Attempt { file: SessionFile::Socket, origin, follows_lock_report: false };
    // The action only stands for the removal, whose outcome follows.
    engine.scheduler.call(Caller::Session(key, attempt), Action::StartQueries);
    let file = Some(hidden("/d/a.sock", FileKind::Socket));
    feed(&mut engine, Input::Outcome(Outcome::Removed(Removal::Done, file)));

    engine.holds.unlinked(1, Removal::Done, &mut engine.scheduler);
    actions(&mut engine);
    assert!(engine.leftovers.is_empty());
}

#[test]
fn only_a_listing_makes_a_running_engine_take_over_a_hidden_file() {
    let takes_over = |engine: &mut Engine, notice| {
        let actions = feed(engine, Input::HiddenFile(path("/new.hidden"), notice));
        actions.iter().any(|action| action.starts_with("ReadHiddenName"))
    };
    let mut stopping = engine();
    feed(&mut stopping, Input::Stop { withdraw: false });
    assert!(!takes_over(&mut stopping, Notice::Listed));

    let mut running = engine();
    assert!(!takes_over(&mut running, Notice::Changed));
    assert!(takes_over(&mut running, Notice::Listed));
    // There is a limit to the number of holds.
    for _ in 0..config().queue_limit() {
        add_hold(&mut running, "/a.pid");
    }
    assert!(!takes_over(&mut running, Notice::Listed));
}

#[test]
fn a_stop_during_the_first_scan_leaves_any_companion_in_doubt() {
    let mut engine = Engine::new(UID, VIEW, config(), true, Moment::ZERO);
    feed(&mut engine, Input::Stop { withdraw: false });
    assert_eq!(engine.other_sessions_with(b"/a.lock"), OtherSessions::Unknown);
}

#[test]
fn only_a_very_large_first_scan_sorts_its_connect_probes() {
    let mut engine = engine();
    let mut next_file = 0..;
    let mut wants_inode = |engine: &mut Engine, files: usize| {
        // The file that is taken from the queue does not count, and the periodic check's timer does.
        while engine.scheduler.queue().file_count() < files {
            let name = format!("/{}.pid", next_file.next().unwrap());
            engine.scheduler.queue_job(Job::File(path(&name), Role::Record));
        }
        engine.start_job(Moment::ZERO);
        let Some(Action::Identify(file)) = engine.next_action() else { panic!() };
        file.wants_endpoint_inode
    };
    engine.phase = Phase::FirstScan;
    assert!(!wants_inode(&mut engine, 49_999));
    assert!(wants_inode(&mut engine, 50_000));
    engine.phase = Phase::Running;
    assert!(!wants_inode(&mut engine, 50_000));
}

#[test]
fn a_restored_sessions_files_are_looked_for_under_hidden_names() {
    let actions = feed(&mut engine(), Input::Restore(vec![stored(Kind::Record, "/a.pid")]));
    let searches: Vec<_> = actions.iter().filter(|it| it.starts_with("FindHiddenFiles")).collect();
    assert!(searches.len() == 1 && searches[0].ends_with("Record)"), "{searches:?}");
}

#[test]
fn the_driver_hears_only_of_a_change_in_whether_a_session_guards_its_socket() {
    let mut engine = engine();
    let key = add(&mut engine, Kind::Record, StoredState::Alive);
    engine.run_step(Step::Reindex(key));
    assert!(actions(&mut engine).is_empty());
    engine.table.entry_mut(key).unwrap().guards_endpoint = false;
    engine.run_step(Step::Reindex(key));
    assert_eq!(actions(&mut engine), ["Guard(1, true)"]);
}

#[test]
fn a_hidden_record_that_no_session_has_leads_to_its_hidden_socket() {
    let mut engine = engine();
    let endpoint = Some(path("/a.sock"));
    let origin = Origin::Autonomous;
    engine.run_step(Step::FoundHiddenRecord { path: None, version: 1, origin, endpoint });
    assert!(actions(&mut engine)[0].starts_with("FindHiddenFiles"));
}
