//! Tests the promise that the dead are gone at once. However an owner dies or closes its socket,
//! its session must be reclaimed: it gets one `dead` event, and its record and socket file are
//! removed.
//!
//! A stray is a socket file that no record names. It is removed too once it is dead.
//!
//! A session's generation is a number that tells it from earlier sessions with the same id.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record, and `announce` starts one whose record has only
//! its pid. `leave_dead_files` leaves the files of a killed server. `expect_unharmed` asserts that
//! a session is alive, or `indeterminate` for the given reason, and has lost no file.
//!
//! `suite.each_source` repeats a test with each source of death reports (eBPF, pidfd, inotify and
//! so on). Its first argument says whether the test's deaths show as an exit or a close.

use std::{fs, os::unix::net::UnixStream};

use presenced_testkit::{Actor, Op, SocketKind, actor::stat_field, wait_until};
use serde_json::json;

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.each_source(EITHER, a_killed_server_is_reclaimed);
    suite.each_source(CLOSE, a_socket_closed_without_an_exit_is_reclaimed);
    suite.each_source(CLOSE, an_exec_that_drops_the_socket_is_reclaimed);
    suite.each_source(EITHER, a_crash_and_a_plain_exit_are_reclaimed);
    suite.each_source(EXIT, a_zombie_is_reclaimed);
    suite.each_source(EITHER, sixty_four_threads_die_once);
    suite.each_source(EITHER, what_died_before_the_start_is_found_dead);
    suite.each_source(EXIT, a_reused_pid_is_found_dead);
    suite.each_source(CLOSE, the_last_holder_to_let_go_ends_it);
    suite.each_source(EITHER, a_path_past_108_bytes_is_reclaimed);
    suite.each_source(EITHER, a_datagram_socket_is_reclaimed);
    suite.each_source(EITHER, a_socket_with_no_record_goes_with_no_session);
    suite.each_source(EITHER, a_registry_of_sockets_has_sessions);
    suite.each_source(EITHER, directories_are_followed_as_they_come_and_go);
    suite.each_source(EITHER, a_restart_at_the_same_paths_is_a_new_generation);
    suite.once(five_thousand_dead_sockets_go_and_the_live_one_stays);
    suite.once(an_unprivileged_monitor_does_the_job);
    suite.once(a_missing_endpoint_is_dead_only_with_reap_missing);
    suite.once(a_socket_named_through_a_link_becomes_a_stray_too);
}

fn a_killed_server_is_reclaimed(world: World) {
    let monitor = world.start(REG);
    let servers = ["a", "b", "c", "d"].map(|id| {
        let server = world.serve(id);
        world.expect_alive(id, &server);
        server
    });
    servers[1].kill();
    let dead = world.expect_reclaimed("b", "process-exit");
    let expected = if world.mode != Mode::All {
        Some(world.mode.name())
    } else if has_source("ebpf-exit") {
        Some("ebpf-exit")
    } else {
        None
    };
    // The periodic check, whose source is `probe`, finds the death exactly when no other source
    // can.
    assert_ne!(dead["source"] == "probe", world.unaided);
    assert!(expected.is_none_or(|source| dead["source"] == source), "{dead}");
    assert_eq!(dead["pid"], servers[1].pid);
    let ids: Vec<_> = monitor.sessions().iter().map(|session| session["id"].clone()).collect();
    assert_eq!(ids, ["a", "c", "d"]);
    world.expect(json!({ "type": "removed", "kind": "socket", "path": world.socket("b"), "origin": "autonomous" }));
    world.expect_only("reg", &["a.json", "a.sock", "c.json", "c.sock", "d.json", "d.sock"]);
}

/// Has two servers close their sockets through `close`, one with a pid in its record and one
/// without. Asserts that both sessions are reclaimed while the processes still run.
fn closing(world: &World, close: impl Fn(&mut Actor)) {
    let _monitor = world.start(REG);
    for (id, mut server) in
        [("held", world.serve("held")), ("named", world.serve_with_pid("named"))]
    {
        world.expect_alive(id, &server);
        close(&mut server);
        let dead = world.expect_reclaimed(id, "socket-closed");
        assert_fits(&dead, json!({ "exit": null }));
        assert!(
            !world.unaided || world.mode == Mode::All || dead["source"] == world.mode.name(),
            "{dead}"
        );
        assert_eq!(server.run(Op::Pid), u64::from(server.pid));
    }
}

fn a_socket_closed_without_an_exit_is_reclaimed(world: World) {
    closing(&world, |server| {
        server.run(Op::Close);
    });
}

fn an_exec_that_drops_the_socket_is_reclaimed(world: World) {
    closing(&world, Actor::exec);
}

fn a_crash_and_a_plain_exit_are_reclaimed(world: World) {
    let _monitor = world.start(REG);
    for (id, end, exit) in [
        ("segv", Op::Crash, json!({ "signal": "SIGSEGV" })),
        ("exit", Op::Exit(3), json!({ "code": 3 })),
    ] {
        let mut server = world.serve_with_pid(id);
        world.expect_alive(id, &server);
        server.tell(&end);
        assert_fits(&world.expect_reclaimed(id, "process-exit")["exit"], exit);
    }
}

/// A killed actor stays a zombie until it is dropped, since only then does the test wait for it.
fn a_zombie_is_reclaimed(world: World) {
    let early = world.announce("early");
    early.kill();
    let _monitor = world.start(REG);
    world.expect_reclaimed("early", "found-dead");
    let late = world.announce("late");
    world.expect_alive("late", &late);
    late.kill();
    world.expect_reclaimed("late", "process-exit");
    assert_eq!(stat_field(late.pid, 3).unwrap(), "Z");
}

fn sixty_four_threads_die_once(world: World) {
    let monitor = world.start(REG);
    let mut server = world.serve("a");
    server.run(Op::Threads(64));
    world.expect_alive("a", &server);
    server.kill();
    world.expect_reclaimed("a", "process-exit");
    monitor.get("/v1/sessions/reg/a");
    assert_eq!(world.events("dead", "a").len(), 1);
}

fn what_died_before_the_start_is_found_dead(world: World) {
    world.leave_dead_files("dead");
    let live = world.serve("live");
    let monitor = world.start(REG);
    assert!(!world.record("dead").exists(), "the API answered before the first scan was done");
    world.expect_reclaimed("dead", "found-dead");
    assert_eq!(world.expect_unharmed(&monitor, "live", None)["pid"], live.pid);
}

fn a_reused_pid_is_found_dead(world: World) {
    let mut other = world.actor();
    let start = other.run(Op::StartTime);
    fs::write(world.record("old"), json!({ "pid": other.pid, "start": start - 1 }).to_string())
        .unwrap();
    fs::write(
        world.record("new"),
        json!({ "pid": other.pid, "start": format!("linux:{start}") }).to_string(),
    )
    .unwrap();
    let monitor = world.start(&format!("{REG}start_time = '/start'"));
    world.expect_reclaimed("old", "found-dead");
    world.expect_unharmed(&monitor, "new", None);
}

fn the_last_holder_to_let_go_ends_it(world: World) {
    let monitor = world.start(REG);
    let mut parent = world.serve("a");
    world.expect_alive("a", &parent);
    let mut first = parent.fork();
    let mut last = parent.fork();
    parent.run(Op::Close);
    first.run(Op::Close);
    world.expect_unharmed(&monitor, "a", None);
    last.run(Op::Close);
    world.expect_reclaimed("a", "socket-closed");
}

/// A socket's address holds at most 108 bytes, so the monitor cannot connect to this path directly.
fn a_path_past_108_bytes_is_reclaimed(world: World) {
    let socket = world.shared_dir(&"long/".repeat(40)).join("a.sock");
    let monitor = world.start(REG);
    let mut server = world.actor();
    server.listen(&socket);
    server.publish(&world.record("a"), json!({ "endpoint": socket }));
    world.expect_alive("a", &server);
    world.expect_unharmed(&monitor, "a", None);
    server.kill();
    world.expect_reclaimed("a", "process-exit");
    world.expect_gone(&[socket]);
}

fn a_datagram_socket_is_reclaimed(world: World) {
    let _monitor = world.start(REG);
    let mut server = world.actor();
    server.run(Op::Bind(world.socket("a"), SocketKind::Datagram));
    server.publish(&world.record("a"), json!({ "endpoint": world.socket("a") }));
    world.expect_alive("a", &server);
    server.kill();
    world.expect_reclaimed("a", "process-exit");
}

fn a_socket_with_no_record_goes_with_no_session(world: World) {
    dead_socket(&world.socket("old"));
    let mut stray = world.actor();
    stray.listen(&world.socket("stray"));
    let monitor = world.start(REG);
    world.expect(json!({ "type": "removed", "path": world.socket("old"), "id": null }));

    let server = world.serve("a");
    world.expect_alive("a", &server);
    fs::remove_file(world.record("a")).unwrap();
    world.expect(json!({ "type": "withdrawn", "id": "a", "reason": "record-removed" }));
    world.cli(&["explain", "reg/a.sock"]).says(0, &["no record names it, and it is alive"]);
    UnixStream::connect(world.socket("stray")).unwrap();
    assert!(monitor.sessions().is_empty());
    server.kill();
    stray.kill();
    world.expect_only("reg", &[]);
    assert_eq!(world.count(json!({ "type": "dead" })), 0);
}

fn a_registry_of_sockets_has_sessions(world: World) {
    let monitor = world.start("[[registry]]\nname = 'reg'\nsockets = ['@/reg/*.sock']");
    let [killed, tidy] = ["killed", "tidy"].map(|id| {
        let mut server = world.actor();
        server.listen(&world.socket(id));
        world.expect_alive(id, &server);
        server
    });
    killed.kill();
    world.expect_reclaimed("killed", "process-exit");
    fs::remove_file(world.socket("tidy")).unwrap();
    world.expect(json!({ "type": "withdrawn", "id": "tidy", "pid": tidy.pid }));
    assert!(monitor.sessions().is_empty());
}

fn directories_are_followed_as_they_come_and_go(world: World) {
    let _monitor = world.start("[[registry]]\nname = 'reg'\nrecords = ['@/top/*/deep/*.json']");
    let serve = |id: &str, dir: &str| {
        let mut server = world.actor();
        server.listen(&world.socket(id));
        server.publish(
            &world.shared_dir(dir).join(format!("{id}.json")),
            json!({ "endpoint": world.socket(id) }),
        );
        server
    };
    let first = serve("first", "top/x/deep");
    world.expect_alive("first", &first);
    fs::remove_dir_all(world.path("top")).unwrap();
    world.expect(json!({ "type": "withdrawn", "id": "first" }));

    let _dotted = serve("dotted", "top/.y/deep");
    let moved = serve("moved", "elsewhere/deep");
    fs::rename(world.path("elsewhere"), world.path("top/x")).unwrap();
    world.expect_alive("moved", &moved);
    moved.kill();
    world.expect_reclaimed("moved", "process-exit");
    world.expect_only("top/x/deep", &[]);
    assert!(world.events("alive", "dotted").is_empty());
}

fn a_restart_at_the_same_paths_is_a_new_generation(world: World) {
    let monitor = world.start(REG);
    let first = world.serve("a");
    let generation = world.expect_alive("a", &first)["generation"].clone();
    monitor.process.freeze();
    first.kill();
    let second = world.serve("a");
    monitor.process.thaw();
    assert_eq!(world.expect_alive("a", &second)["predecessor"], generation);
    assert_eq!(world.count(json!({ "type": "dead", "generation": generation })), 1);
    world.expect(json!({ "type": "kept", "reason": "successor", "generation": generation }));
    world.expect_unharmed(&monitor, "a", None);
}

fn five_thousand_dead_sockets_go_and_the_live_one_stays(world: World) {
    for n in 0..5000 {
        dead_socket(&world.socket(&n.to_string()));
    }
    let _live = listener(&world.socket("2500-live"));
    let _monitor = world.start(REG);
    world.expect_only("reg", &["2500-live.sock"]);
    wait_until("each removal to be logged", || world.count(json!({ "type": "removed" })) == 5000);
}

fn an_unprivileged_monitor_does_the_job(world: World) {
    need_root();
    let monitor = world.start_with(world.presenced_as(ALICE), REG, &[]);
    let sources = presenced_testkit::as_user(ALICE, || monitor.get("/v1/status"))["sources"].take();
    assert_fits(&sources, json!({ "ebpf-exit": { "active": false }, "pidfd": { "active": true } }));
    assert!(sources["ebpf-exit"]["detail"].as_str().unwrap().contains("needs root"));
    let [killed, mut closed] =
        ["killed", "closed"].map(|id| world.serve_by(world.actor_of(ALICE), id));
    world.expect_alive("killed", &killed);
    world.expect_alive("closed", &closed);
    killed.kill();
    closed.run(Op::Close);
    assert_fits(
        &world.expect_reclaimed("killed", "process-exit"),
        json!({ "exit": { "signal": "SIGKILL" } }),
    );
    assert_eq!(world.expect_reclaimed("closed", "socket-closed")["source"], "inotify");
}

fn a_missing_endpoint_is_dead_only_with_reap_missing(world: World) {
    world.leave_dead_files("rebooted");
    let _cleaned = world.serve("cleaned");
    for id in ["rebooted", "cleaned"] {
        fs::remove_file(world.socket(id)).unwrap();
    }
    let monitor = world.start(REG);
    world.expect_unharmed(&monitor, "rebooted", Some("endpoint-missing"));
    monitor.stop();
    let monitor = world.start(&format!("{REG}reap_missing = true"));
    world.expect_reclaimed("rebooted", "found-dead");
    world.expect_unharmed(&monitor, "cleaned", Some("endpoint-missing"));
}

fn a_socket_named_through_a_link_becomes_a_stray_too(world: World) {
    std::os::unix::fs::symlink("reg", world.path("alias")).unwrap();
    let mut server = world.actor();
    server.listen(&world.socket("a"));
    server.publish(&world.record("a"), json!({ "endpoint": world.path("alias/a.sock") }));
    let _monitor = world.start(REG);
    fs::remove_file(world.record("a")).unwrap();
    world.expect(json!({ "type": "withdrawn" }));
    server.kill();
    world.expect_only("reg", &[]);
}
