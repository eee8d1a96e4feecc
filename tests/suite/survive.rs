//! Tests the promise that the living are never harmed. Each test makes a living server look dead,
//! or races a removal against a successor, which is a new server at the same paths. Its files must
//! stay.
//!
//! The monitor retracts a dead record by renaming it to a hidden name, and unlinks it a second
//! later. "The probe" here is the `connect` with which it checks whether a socket is bound.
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
//! `suite.only` runs a test with just the named source.

use std::{
    fs::{self, File, FileTimes},
    io::Write,
    os::unix::{fs::PermissionsExt, net::UnixStream},
    time::{Duration, SystemTime},
};

use presenced_testkit::{Op, Publish, SocketKind, actor::stat_field, wait_until};
use rustix::{
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
    process::{Pid, Resource, Rlimit, prlimit},
};
use serde_json::json;

use crate::{Suite, clock::WallClock, world::*};

pub fn register(suite: &mut Suite) {
    suite.each_source(EITHER, a_stopped_full_or_not_yet_listening_server_is_alive);
    suite.each_source(EITHER, sockets_probed_as_they_appear_are_never_moved);
    suite.each_source(EITHER, a_displaced_server_leaves_its_successors_files);
    suite.each_source(EITHER, a_successor_at_full_speed_loses_nothing);
    suite.each_source(EITHER, a_record_rewritten_in_place_after_retraction_is_put_back);
    suite.each_source(EITHER, a_record_written_before_the_bind_waits_for_it);
    suite.each_source(EITHER, closing_a_copy_or_a_connection_changes_nothing);
    suite.each_source(EXIT, a_daemon_that_forks_passes_to_its_child);
    suite.each_source(SILENT, a_socket_that_outlives_the_records_pid_is_indeterminate);
    suite.each_source(EXIT, threads_come_and_go_and_the_main_one_exits_first);
    suite.each_source(EITHER, a_socket_renamed_after_bind_is_alive);
    suite.each_source(EXIT, a_deleted_socket_file_is_indeterminate);
    suite.each_source(EITHER, a_refused_probe_is_indeterminate);
    suite.each_source(SILENT, running_out_of_descriptors_is_indeterminate);
    suite.each_source(EITHER, times_that_are_a_day_off_change_nothing);
    suite.each_source(EITHER, a_server_never_sees_the_probe);
    suite.only(Mode::EbpfExit, a_step_of_the_wall_clock_changes_nothing);
    suite.each_source(EITHER, a_successor_is_not_blamed_for_its_predecessors_socket);
    suite.once(a_successor_that_binds_in_mid_rewrite_keeps_the_record);
}

fn a_stopped_full_or_not_yet_listening_server_is_alive(world: World) {
    let stopped = world.serve("stopped");
    let _full = world.serve("full");
    let mut early = world.actor();
    stopped.freeze();
    let connect = || {
        let client = net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
            None,
        )
        .unwrap();
        net::connect(&client, &SocketAddrUnix::new(world.socket("full")).unwrap())
            .ok()
            .map(|()| client)
    };
    // These connections fill the server's accept queue.
    let _backlog: Vec<_> = std::iter::from_fn(connect).collect();
    early.run(Op::Bind(world.socket("early"), SocketKind::NotListening));
    early.publish(&world.record("early"), json!({ "endpoint": world.socket("early") }));
    let monitor = world.start(REG);
    for id in ["stopped", "full", "early"] {
        assert!(world.expect_unharmed(&monitor, id, None)["pid"].is_u64());
    }
}

fn sockets_probed_as_they_appear_are_never_moved(world: World) {
    let monitor = world.start("[[registry]]\nname = 'reg'\nsockets = ['@/reg/*.sock']");
    let mut server = world.actor();
    for n in 0..300 {
        server.listen(&world.socket(&n.to_string()));
    }
    wait_until("all to be listed", || monitor.sessions().len() == 300);
    assert!(world.log().iter().all(|event| event["type"] == "alive" || event["type"] == "started"));
}

fn a_displaced_server_leaves_its_successors_files(world: World) {
    let monitor = world.start(REG);
    for (id, serve) in
        [("held", World::serve as fn(&World, &str) -> _), ("named", World::serve_with_pid)]
    {
        let displaced = serve(&world, id);
        world.expect_alive(id, &displaced);
        let successor = serve(&world, id);
        displaced.kill();
        world.expect_alive(id, &successor);
        assert_eq!(world.expect_unharmed(&monitor, id, None)["pid"], successor.pid);
        UnixStream::connect(world.socket(id)).unwrap();
    }
}

fn a_successor_at_full_speed_loses_nothing(world: World) {
    let monitor = world.start(REG);
    let mut supervisor = world.actor();
    for round in 0..150 {
        let mut server = supervisor.fork();
        let content = json!({ "pid": server.pid, "endpoint": world.socket("a") }).to_string();
        server.listen(&world.socket("a"));
        server.run(Op::Write(
            world.record("a"),
            content.clone(),
            [Publish::Rename, Publish::InPlace][round % 2],
        ));
        let has_its_files = || {
            fs::read_to_string(world.record("a")).is_ok_and(|text| text == content)
                && world.socket("a").exists()
        };
        wait_until("the successor's files", has_its_files);
        // A removal that was meant for the predecessor may still come, so two rounds in three wait
        // for the monitor. In the third, the server is killed before the monitor need have seen it.
        if round % 3 != 1 {
            wait_until("the monitor to catch up", || {
                let (_, session) = monitor.call("GET", "/v1/sessions/reg/a", "");
                fits(&session, &json!({ "state": "alive", "pid": server.pid }))
            });
            if round % 75 == 74 {
                // This also waits until every hidden file has been unlinked or put back.
                world.expect_only("reg", &["a.json", "a.sock"]);
            }
            assert!(has_its_files(), "round {round}");
            UnixStream::connect(world.socket("a")).unwrap();
            assert_eq!(server.run(Op::Accept), 1);
            assert_eq!(world.count(json!({ "type": "dead", "pid": server.pid })), 0);
        }
        server.kill();
    }
    world.expect_only("reg", &[]);
    assert_eq!(world.count(json!({ "reason": "remove-failed" })), 0);
}

fn a_record_rewritten_in_place_after_retraction_is_put_back(world: World) {
    let monitor = world.start(REG);
    let first = world.serve("a");
    let second = world.actor();
    world.expect_alive("a", &first);
    let mut writer = File::options().write(true).open(world.record("a")).unwrap();
    first.signal(rustix::process::Signal::KILL);
    wait_until("the retraction", || !world.record("a").exists());
    writer.set_len(0).unwrap();
    writer.write_all(json!({ "pid": second.pid }).to_string().as_bytes()).unwrap();
    world.expect(json!({ "type": "kept", "reason": "successor", "path": world.record("a") }));
    world.expect_alive("a", &second);
    world.expect_unharmed(&monitor, "a", None);
}

fn a_record_written_before_the_bind_waits_for_it(world: World) {
    let socket = world.shared_dir("unwatched").join("a.sock");
    let mut server = world.actor();
    dead_socket(&socket);
    server.publish(&world.record("a"), json!({ "pid": server.pid, "endpoint": socket }));
    let monitor = world.start(REG);
    let generation =
        world.expect_unharmed(&monitor, "a", Some("endpoint-unbound"))["generation"].clone();
    assert!(socket.exists());
    server.listen(&socket);
    assert_eq!(world.expect_alive("a", &server)["generation"], generation);
}

fn closing_a_copy_or_a_connection_changes_nothing(world: World) {
    let monitor = world.start(REG);
    let mut server = world.serve("a");
    world.expect_alive("a", &server);
    server.fork().run(Op::Close);
    let mut child = server.fork();
    drop(UnixStream::connect(world.socket("a")).unwrap());
    assert_eq!(child.run(Op::Accept), 1);
    child.exit(0);
    world.expect_unharmed(&monitor, "a", None);
    assert_eq!(world.count(json!({ "id": "a" })), 1);
}

fn a_daemon_that_forks_passes_to_its_child(world: World) {
    let monitor = world.start(REG);
    let mut parent = world.serve("a");
    let generation = world.expect_alive("a", &parent)["generation"].clone();
    let child = parent.fork();
    parent.exit(0);
    assert_eq!(world.expect_alive("a", &child)["generation"], generation);
    world.expect_unharmed(&monitor, "a", None);
    child.kill();
    assert_eq!(world.expect_reclaimed("a", "process-exit")["pid"], child.pid);
}

fn a_socket_that_outlives_the_records_pid_is_indeterminate(world: World) {
    let monitor = world.start(REG);
    let mut parent = world.serve_with_pid("a");
    world.expect_alive("a", &parent);
    let child = parent.fork();
    parent.kill();
    world.expect_unharmed(&monitor, "a", Some("socket-outlived-owner"));
    child.kill();
    world.expect_reclaimed("a", "process-exit");
}

fn threads_come_and_go_and_the_main_one_exits_first(world: World) {
    let monitor = world.start(REG);
    let mut servers = [("held", world.serve("held")), ("named", world.announce("named"))];
    for (id, server) in &mut servers {
        world.expect_alive(id, server);
        server.run(Op::Churn(50));
        server.run(Op::EndMainThread);
        wait_until("the main thread to end", || stat_field(server.pid, 3).unwrap() == "Z");
        server.run(Op::Churn(50));
        world.expect_unharmed(&monitor, id, None);
    }
    monitor.stop();
    let _monitor = world.start(REG);
    for (id, server) in &servers {
        assert_eq!(world.count(json!({ "id": id })), 1);
        server.kill();
        world.expect_reclaimed(id, "process-exit");
    }
}

fn a_socket_renamed_after_bind_is_alive(world: World) {
    let monitor = world.start(&format!("{REG}reap_missing = true"));
    let mut server = world.actor();
    server.listen(&world.path("reg/a.sock.tmp"));
    fs::rename(world.path("reg/a.sock.tmp"), world.socket("a")).unwrap();
    server.publish(&world.record("a"), json!({ "endpoint": world.socket("a") }));
    assert_eq!(world.expect_unharmed(&monitor, "a", None)["pid"], server.pid);
    fs::remove_file(world.socket("a")).unwrap();
    world.expect_unharmed(&monitor, "a", Some("endpoint-missing"));
}

fn a_deleted_socket_file_is_indeterminate(world: World) {
    let monitor = world.start(&format!("{REG}reap_missing = true"));
    let server = world.serve("a");
    world.expect_alive("a", &server);
    fs::remove_file(world.socket("a")).unwrap();
    world.expect(json!({ "type": "indeterminate", "id": "a", "reason": "endpoint-missing" }));
    world.expect_unharmed(&monitor, "a", Some("endpoint-missing"));
    server.kill();
    world.expect_reclaimed("a", "process-exit");
}

fn a_refused_probe_is_indeterminate(world: World) {
    let server = world.serve_by(world.actor_of(ALICE), "a");
    fs::set_permissions(world.socket("a"), fs::Permissions::from_mode(0o000)).unwrap();
    server.kill();
    let monitor = world.start(REG);
    world.expect_unharmed(&monitor, "a", Some("permission-denied"));
    fs::set_permissions(world.socket("a"), fs::Permissions::from_mode(0o700)).unwrap();
    world.expect_reclaimed("a", "found-dead");
}

fn running_out_of_descriptors_is_indeterminate(world: World) {
    let monitor = world.start(REG);
    let servers = [("held", world.serve("held")), ("named", world.announce("named"))];
    for (id, server) in &servers {
        world.expect_alive(id, server);
    }
    let pid = Pid::from_raw(monitor.process.pid as i32);
    let hard = rustix::process::getrlimit(Resource::Nofile).maximum;
    // With a limit of three descriptors, the monitor can open nothing.
    let before =
        prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), maximum: hard }).unwrap();
    for (id, _) in &servers {
        world.expect(json!({ "type": "indeterminate", "id": id, "reason": "too-many-open-files" }));
    }
    prlimit(pid, Resource::Nofile, before).unwrap();
    for (id, _) in &servers {
        world.expect_unharmed(&monitor, id, None);
    }
}

fn times_that_are_a_day_off_change_nothing(world: World) {
    let monitor = world.start(REG);
    let day = Duration::from_secs(86_400);
    let server = world.announce("a");
    world.expect_alive("a", &server);
    for time in [SystemTime::now() - day, SystemTime::now() + day] {
        File::open(world.record("a"))
            .unwrap()
            .set_times(FileTimes::new().set_modified(time))
            .unwrap();
        world.expect_unharmed(&monitor, "a", None);
    }
    assert_eq!(world.count(json!({ "id": "a" })), 1);
}

fn a_server_never_sees_the_probe(world: World) {
    let mut server = world.serve("a");
    let monitor = world.start(REG);
    for _ in 0..5 {
        world.expect_unharmed(&monitor, "a", None);
    }
    assert_eq!(server.run(Op::Accept), 0);
}

fn a_step_of_the_wall_clock_changes_nothing(world: World) {
    let clock = WallClock::take();
    let monitor = world.start(&format!("{REG}grace = '1h'"));
    let live = world.announce("live");
    let dead = world.announce("dead");
    world.expect_alive("dead", &dead);
    dead.kill();
    world.expect(json!({ "type": "kept", "reason": "grace" }));
    for seconds in [86_400, -86_400] {
        clock.step(seconds);
        assert_eq!(world.expect_unharmed(&monitor, "live", None)["pid"], live.pid);
        monitor.get("/v1/sessions/reg/dead");
        assert!(world.record("dead").exists());
    }
}

fn a_successor_is_not_blamed_for_its_predecessors_socket(world: World) {
    let old = world.serve_with_pid("a");
    let mut new = world.actor();
    let monitor = world.start(REG);
    new.publish(&world.record("a"), json!({ "pid": new.pid, "endpoint": world.socket("a") }));
    world.expect_alive("a", &new);
    old.kill();
    world.expect_unharmed(&monitor, "a", Some("endpoint-unbound"));
    new.listen(&world.socket("a"));
    world.expect_unharmed(&monitor, "a", None);
}

fn a_successor_that_binds_in_mid_rewrite_keeps_the_record(world: World) {
    world.leave_dead_files("a");
    let monitor = world.start(&format!("{REG}grace = '1h'"));
    let mut new = world.actor();
    fs::write(world.record("a"), "").unwrap();
    new.listen(&world.socket("a"));
    monitor.get("/v1/sessions/reg/a");
    fs::write(world.record("a"), json!({ "endpoint": world.socket("a") }).to_string()).unwrap();
    world.expect_alive("a", &new);
}
