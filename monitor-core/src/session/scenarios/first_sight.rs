//! What a new session may skip before it is announced: /proc/locks, and its second check.

use super::*;

/// Returns a session whose first check is done, and whose search has not answered yet.
fn awaiting_search(mut scene: Scene) -> Scene {
    scene.is_never_locked = true;
    scene.is_slow = true;
    assert_eq!(scene.start(), "");
    scene.is_slow = false;
    scene
}

#[test]
fn a_record_that_was_never_locked_is_read_once_and_needs_no_table_of_locks() {
    for scene in [Scene::pid_only(), Scene::pid_and_socket(), Scene::no_pid()] {
        let mut scene = awaiting_search(scene);
        assert!(!scene.asked.contains("locks"), "{}", scene.asked);
        assert_eq!(scene.deliver(), "alive");
        assert_eq!(scene.record_readings, 1);
        assert_eq!(scene.watched.0, Some(OWNER));
    }
}

#[test]
fn a_confirmed_session_knows_that_its_owner_bound_the_socket() {
    let mut scene = awaiting_search(Scene::pid_and_socket());
    assert_eq!(scene.deliver(), "alive");
    scene.close();
    assert!(scene.check().contains("Dead(SocketClosed)"));
}

#[test]
fn an_owner_that_dies_just_before_its_watch_is_not_confirmed() {
    let mut scene = awaiting_search(Scene::pid_only());
    scene.kill();
    assert_eq!(scene.deliver(), FOUND_DEAD);
}

#[test]
fn a_socket_that_closes_just_before_its_watch_is_not_confirmed() {
    let mut scene = awaiting_search(Scene::no_pid());
    scene.close();
    scene.descriptor_closed = true;
    assert!(scene.deliver().starts_with("Dead(SocketClosed)"));
}

#[test]
fn a_holder_that_is_not_surely_the_owner_calls_for_a_whole_check() {
    let mut inexact = held_by(OWNER);
    inexact.found.as_mut().unwrap().exact = false;
    let child = Process { pid: OWNER.pid + 1, ..OWNER };
    for holder in [inexact, held_by(child), HolderSearch::default()] {
        let mut scene =
            awaiting_search(Scene::pid_and_socket().with(|scene| scene.holder = holder));
        assert_eq!(scene.deliver(), "alive");
        assert_eq!(scene.record_readings, 2);
    }
}

#[test]
fn a_record_that_is_locked_just_after_it_was_written_is_kept() {
    let mut scene = Scene::pid_only();
    scene.is_never_locked = true;
    scene.is_slow = true;
    scene.age = ms(0);
    scene.start();
    assert_eq!(scene.wake, Some(ms(5)));
    scene.is_slow = false;
    assert_eq!(scene.deliver(), "alive");

    scene.is_never_locked = false;
    scene.locks = Locks::Held;
    scene.after(5);
    scene.kill();
    scene.locks = Locks::Free;
    assert_eq!(scene.check(), "Dead(ProcessExit), kept Record LockFile");
}

#[test]
fn a_lock_that_comes_and_goes_before_the_second_look_keeps_a_record_that_a_rival_has_open() {
    let mut scene = Scene::pid_only();
    scene.is_never_locked = true;
    scene.age = ms(0);
    assert_eq!(scene.start(), "alive");

    scene.is_never_locked = false;
    scene.openers = Openers::Writers;
    scene.kill();
    assert!(scene.report_exit(&[]).ends_with("kept Record LockFile"));
}

#[test]
fn a_socket_file_that_goes_during_the_search_is_not_confirmed() {
    let mut scene = awaiting_search(Scene::pid_and_socket());
    scene.probe = ConnectProbe::Foreign;
    scene.is_slow = true;
    assert_eq!(scene.check(), "");
    assert_eq!(scene.deliver(), "EndpointNotSocket");
}
