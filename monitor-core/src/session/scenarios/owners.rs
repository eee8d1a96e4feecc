//! Whom a record belongs to.

use super::*;

fn first_sight(candidates: &[Candidate], gap: Option<Doubt>) -> String {
    Scene::pid_only()
        .with(|scene| {
            scene.candidates = candidates.to_vec();
            scene.gap = gap;
        })
        .start()
}

#[test]
fn only_a_search_with_no_gap_shows_that_there_is_nobody() {
    let timed =
        |start_matches| Candidate { start_matches: Some(start_matches), ..candidate(OWNER) };
    let gap = Some(Doubt::PidInvisible);
    assert_eq!([first_sight(&[], None), first_sight(&[timed(false)], None)], [FOUND_DEAD; 2]);
    assert_eq!([first_sight(&[], gap), first_sight(&[candidate(OWNER)], gap)], ["PidInvisible"; 2]);
    assert_eq!(first_sight(&[timed(true)], gap), "alive");
}

#[test]
fn a_clock_alone_removes_nothing() {
    let late = |milliseconds, name_matches| Candidate {
        lateness: ms(milliseconds),
        name_matches,
        ..candidate(OWNER)
    };
    assert_eq!(first_sight(&[late(60_000, false)], None), "alive");
    assert_eq!(first_sight(&[late(60_001, true)], None), "PidReused");
    assert_eq!(first_sight(&[late(60_001, false)], None), FOUND_DEAD);
    assert_eq!(
        first_sight(&[Candidate { start_matches: Some(true), ..late(60_001, false) }], None),
        "alive"
    );
    Scene::pid_and_socket()
        .with(|scene| {
            scene.candidates = vec![late(60_001, true)];
            scene.holder = held_by(OTHER);
        })
        .alive();
    Scene::pid_and_socket().with(|scene| scene.candidates = vec![late(60_001, false)]).alive();
}

#[test]
fn a_bound_socket_is_no_less_alive_for_a_late_pid() {
    let late = Candidate { lateness: ms(60_001), name_matches: false, ..candidate(OWNER) };
    let mut scene = Scene::pid_and_socket().with(|scene| {
        scene.candidates = vec![late];
        scene.holder = held_by(OTHER);
    });
    assert_eq!(scene.start(), "SocketOutlivedOwner");
}

#[test]
fn init_is_an_owner_only_by_its_start_time_or_its_socket() {
    let init = Candidate { is_host_init: true, ..candidate(OWNER) };
    assert_eq!(first_sight(&[init], None), "PidAmbiguous");
    assert_eq!(first_sight(&[Candidate { start_matches: Some(true), ..init }], None), "alive");
    Scene::pid_and_socket().with(|scene| scene.candidates = vec![init]).alive();
    let stranger = Candidate { start_matches: Some(false), ..init };
    assert_eq!(
        Scene::pid_and_socket().with(|scene| scene.candidates = vec![stranger]).start(),
        "SocketOutlivedOwner"
    );
}

#[test]
fn the_last_twin_left_is_not_the_owner_until_it_writes() {
    let mut scene = Scene::pid_only().with(|scene| scene.candidates.push(candidate(OTHER)));
    assert_eq!(
        (&*scene.start(), &*scene.check(), &*scene.asked),
        ("PidAmbiguous", "PidAmbiguous", "")
    );
    scene.candidates.pop();
    assert_eq!((&*scene.after(1), &*scene.asked), ("PidAmbiguous", "owner"));
    scene.gap = Some(FAILED);
    assert_eq!(scene.after(1), format!("PidAmbiguous, {FAILED:?}"));
    scene.gap = None;
    assert_eq!(scene.restart(StoredState::Indeterminate(ms(0))), "PidAmbiguous");
    scene.rewrite();
    assert_eq!(scene.check(), "PidAmbiguous, alive");
}

#[test]
fn a_bind_tells_twins_apart() {
    let mut scene = Scene::pid_and_socket().with(|scene| {
        scene.candidates.push(candidate(OTHER));
        scene.probe = ConnectProbe::Missing;
    });
    assert_eq!(scene.start(), "PidAmbiguous");
    scene.probe = socket(1, true);
    assert_eq!((&*scene.check(), &*scene.asked), ("alive", "owner+holder"));
}

#[test]
fn a_holder_is_sought_again_for_an_owner_that_is_found_later() {
    let mut scene = Scene::pid_and_socket().with(|scene| {
        scene.candidates = vec![];
        scene.gap = Some(FAILED);
    });
    scene.start();
    scene.candidates = vec![candidate(OTHER), candidate(OWNER)];
    scene.gap = None;
    assert_eq!((scene.after(1), &*scene.asked), (format!("{FAILED:?}, alive"), "owner holder"));
    scene.close();
    assert_eq!(scene.check(), "try Record, Dead(SocketClosed), removed Record");
}

#[test]
fn only_the_owners_own_close_ends_it() {
    let child = HolderSearch { ancestors: vec![OWNER], ..held_by(OTHER) };
    let closed = "try Record, Dead(SocketClosed), removed Record";
    for (holder, then) in [
        (child, closed),
        (held_by(OTHER), "EndpointUnbound"),
        (HolderSearch::default(), "EndpointUnbound"),
    ] {
        let mut scene = Scene::pid_and_socket().with(|scene| scene.holder = holder).alive();
        scene.close();
        assert_eq!(scene.check(), then);
    }
}

#[test]
fn an_owner_that_rewrites_its_record_may_be_about_to_bind_again() {
    let mut scene = Scene::pid_and_socket().alive();
    scene.close();
    scene.rewrite();
    assert_eq!(scene.check(), "EndpointUnbound");

    let mut scene = Scene::pid_and_socket().alive();
    scene.rewrite();
    assert_eq!((&*scene.check(), &*scene.asked), ("alive", ""));
    scene.close();
    assert_eq!(scene.check(), "try Record, Dead(SocketClosed), removed Record");
}

#[test]
fn a_holder_that_is_missed_is_sought_soon_and_then_rarely() {
    let mut scene = Scene::no_pid().with(|scene| scene.holder = HolderSearch::default()).alive();
    assert_eq!((scene.wake, scene.adopted), (Some(ms(50)), None));
    assert_eq!((&*scene.after(49), &*scene.asked), ("alive", ""));
    assert_eq!(
        (&*scene.after(1), &*scene.asked, scene.wake, scene.watch_changes),
        ("alive", "holder", None, 0)
    );
    assert_eq!(
        [29_999, 30_000].map(|later| scene.session.allows_quick_check(scene.now + ms(later))),
        [true, false]
    );
    scene.holder = held_by(OWNER);
    assert_eq!((&*scene.after(30_000), scene.adopted, scene.wake), ("alive", Some(OWNER), None));

    let mut scene = Scene::no_pid().with(|scene| scene.holder = HolderSearch::default()).alive();
    scene.holder = held_by(OWNER);
    assert_eq!((&*scene.after(50), scene.wake), ("alive", None));
}

#[test]
fn an_exit_does_not_wait_for_a_holder() {
    let mut scene =
        Scene::pid_and_socket().with(|scene| scene.holder = HolderSearch::default()).alive();
    scene.owner = Liveness::SeemsExiting;
    assert_eq!((&*scene.after(50), &*scene.asked), ("", ""));
}

#[test]
fn a_socket_passes_to_the_child_that_has_it() {
    for (holder, inheritor) in [(held_by(OTHER), Some(OTHER)), (HolderSearch::default(), None)] {
        let mut scene = Scene::no_pid().alive();
        scene.owner = Liveness::Gone;
        scene.holder = holder;
        assert_eq!((&*scene.check(), &*scene.asked), ("alive", "holder"));
        assert_eq!((scene.adopted, scene.watched.0), (inheritor, inheritor));
    }
    let mut scene = Scene::pid_and_socket().alive();
    scene.owner = Liveness::Gone;
    assert_eq!((&*scene.check(), &*scene.asked), ("SocketOutlivedOwner", ""));
}

#[test]
fn the_topmost_carrier_that_is_no_launcher_or_orphan_is_the_owner() {
    let child = EnvMatch { parent: OWNER.pid, ..env_match(OTHER) };
    let launcher = EnvMatch { is_launcher: true, ..env_match(OTHER) };
    let orphan = EnvMatch { is_orphan: true, ..env_match(OTHER) };
    for (env_matches, said, owner) in [
        (vec![child, env_match(OWNER)], "alive", Some(OWNER)),
        (vec![launcher, EnvMatch { parent: OTHER.pid, ..env_match(OWNER) }], "alive", Some(OWNER)),
        (vec![env_match(OTHER), env_match(OWNER)], "OwnerAmbiguous", None),
        (vec![orphan], "OwnerUnknown", None),
        (vec![launcher], FOUND_DEAD, None),
    ] {
        let mut scene = Scene::by_environment().with(|scene| scene.env_matches = env_matches);
        assert_eq!((&*scene.start(), scene.adopted), (said, owner));
    }
    let unreadable = |scene: &mut Scene| {
        scene.env_matches = vec![];
        scene.gap = Some(FAILED);
    };
    assert_eq!(Scene::by_environment().with(unreadable).start(), format!("{FAILED:?}"));
}

#[test]
fn a_fresh_record_may_be_ahead_of_its_process() {
    let absent = |age| {
        Scene::by_environment().with(|scene| {
            scene.env_matches = vec![];
            scene.age = ms(age);
        })
    };
    assert_eq!(absent(3001).start(), FOUND_DEAD);
    let mut scene = absent(3000);
    assert_eq!((&*scene.start(), &*scene.after(2999)), ("OwnerUnknown", "OwnerUnknown"));
    assert_eq!(scene.after(1), "OwnerUnknown, try Record, Dead(FoundDead), removed Record, finish");
    assert_eq!(absent(3001).with(|scene| scene.info.starting = true).start(), "OwnerUnknown");
}

#[test]
fn the_holder_of_a_socket_that_was_replaced_during_the_search_is_not_taken_for_the_owner() {
    let mut scene = Scene::pid_and_socket();
    scene.candidates = vec![candidate(OWNER), candidate(OTHER)];
    scene.is_slow = true;
    scene.start();
    scene.probe = socket(2, true);
    scene.check();
    scene.deliver();
    scene.deliver();
    assert_eq!(scene.adopted, None);
}

#[test]
fn the_socket_that_a_search_finds_is_known_to_the_driver() {
    assert_eq!(Scene::pid_and_socket().alive().session.bound_socket(), Some(SOCKET));
}

#[test]
fn a_new_session_is_not_checked_again_until_its_first_search_has_answered() {
    let mut scene = Scene::pid_only().with(|scene| scene.is_slow = true);
    scene.start();
    let report = scene.lock_report();
    assert_eq!(scene.session.step(report, scene.now), []);
}

#[test]
fn a_record_that_has_just_come_to_name_another_host_proves_no_death_here() {
    let mut scene = Scene::pid_only().alive();
    scene.kill();
    scene.rewrite();
    scene.info.host = NamedHost::Other;
    assert!(scene.check().starts_with("Withdrawn(Replaced)"));
}

#[test]
fn only_the_containers_that_could_reach_a_record_at_first_keep_it_in_place() {
    let stranger = Process { pid: 9, start: 90 };
    let mut scene = Scene::pid_only().with(|scene| {
        scene.policy.containers = true;
        scene.candidates.push(candidate(OTHER));
        scene.candidates.push(Candidate { can_reach_record: false, ..candidate(stranger) });
    });
    assert_eq!((scene.start().as_str(), scene.watched.0), ("PidAmbiguous", Some(OWNER)));

    scene.candidates =
        vec![Candidate { can_reach_record: false, ..candidate(OTHER) }, candidate(stranger)];
    assert!(!scene.feed(SessionInput::Hint(Hint::MaybeExit)).contains("Dead"));
    assert_eq!(scene.watched.0, Some(OTHER));

    // A search that may have missed the last of them does not count it out.
    scene.candidates = vec![candidate(stranger)];
    scene.gap = Some(FAILED);
    assert!(!scene.feed(SessionInput::Recheck).contains("Dead"));
    scene.gap = None;
    scene.candidates.push(candidate(OTHER));
    assert!(!scene.feed(SessionInput::Recheck).contains("Dead"));
    scene.candidates.pop();
    assert!(scene.feed(SessionInput::Recheck).contains("removed Record"));
}

#[test]
fn the_record_of_a_program_that_is_found_by_name_is_removed_but_never_shown() {
    let mut scene = Scene::pid_only().with(|scene| scene.candidates[0].is_found_by_name = true);
    assert_eq!(scene.start(), "");
    scene.kill();
    assert_eq!(scene.check(), "try Record, removed Record, finish");
}
