//! Tests owners that run in other namespaces, and a monitor that runs inside a container.
//!
//! A pid or a path in a record may mean something else where the monitor runs. The monitor must
//! find the right process, or else call the session `indeterminate` and remove nothing.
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

use std::{fs, process::Command};

use libc::{CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWTIME};
use presenced_testkit::{Actor, Op, actor::Process};
use serde_json::json;

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.each_source(EITHER, a_listener_in_a_container_is_alive_and_then_reclaimed);
    suite.each_source(EXIT, two_containers_that_both_say_pid_1_are_told_apart);
    suite.each_source(EXIT, a_start_time_from_another_time_namespace_is_no_reuse);
    suite.once(a_name_bound_in_a_container_is_not_missing);
    suite.once(a_container_that_restarts_as_pid_1_keeps_its_record);
    suite.once(a_monitor_in_a_container_doubts_what_it_cannot_see);
    suite.once(assume_local_lets_a_monitor_in_a_container_judge);
    suite.once(a_twin_that_takes_over_the_record_keeps_it);
}

/// Starts a process in new pid, network and mount namespaces, where it is pid 1. Returns it and its
/// parent.
pub fn container(world: &World) -> (Actor, Actor) {
    need_root();
    let mut runtime = world.actor();
    (runtime.contain(CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWNS), runtime)
}

fn a_listener_in_a_container_is_alive_and_then_reclaimed(world: World) {
    let monitor = world.start(REG);
    let (server, _runtime) = container(&world);
    let server = world.serve_by(server, "a");
    world.expect_alive("a", &server);
    world.expect_unharmed(&monitor, "a", None);
    server.kill();
    world.expect_reclaimed("a", "process-exit");
}

fn two_containers_that_both_say_pid_1_are_told_apart(world: World) {
    let monitor = world.start(&format!("{REG}start_time = '/start'"));
    let (mut holder, _runtime) = container(&world);
    holder.listen(&world.socket("holder"));
    holder
        .publish(&world.record("holder"), json!({ "pid": 1, "endpoint": world.socket("holder") }));
    holder.publish(&world.record("bare"), json!({ "pid": 1 }));
    world.expect_alive("holder", &holder);
    world.expect_unharmed(&monitor, "bare", Some("pid-ambiguous"));

    // Start times are in hundredths of a second, so another test's container may have the same one.
    // This tries again until the start time is unique.
    let (timed, _runtime, id) = (0..)
        .find_map(|attempt| {
            let (mut timed, runtime) = container(&world);
            let id = format!("timed{attempt}");
            let start = timed.run(Op::StartTime);
            timed.publish(&world.record(&id), json!({ "pid": 1, "start": start }));
            let session = monitor.get(&format!("/v1/sessions/reg/{id}"));
            if session["reason"] == "pid-ambiguous" { None } else { Some((timed, runtime, id)) }
        })
        .unwrap();
    world.expect_alive(&id, &timed);
    timed.kill();
    world.expect_reclaimed(&id, "process-exit");
    world.expect_unharmed(&monitor, "holder", None);
}

fn a_start_time_from_another_time_namespace_is_no_reuse(world: World) {
    need_root();
    let mut runtime = world.actor();
    runtime
        .attempt(&Op::Unshare(CLONE_NEWTIME))
        .unwrap_or_else(|error| skip("time-namespaces", error));
    runtime.run(Op::ShiftClock(86_400));
    let mut owner = runtime.fork();
    let start = owner.run(Op::StartTime);
    owner.publish(&world.record("a"), json!({ "pid": owner.pid, "start": start }));
    let monitor = world.start(&format!("{REG}start_time = '/start'"));
    world.expect_unharmed(&monitor, "a", None);
    owner.kill();
    world.expect_reclaimed("a", "process-exit");
}

fn a_name_bound_in_a_container_is_not_missing(world: World) {
    let (server, _runtime) = container(&world);
    let server = world.serve_by(server, "a");
    // From outside, this is how a socket in the container's own /tmp looks.
    fs::remove_file(world.socket("a")).unwrap();
    let monitor = world.start(&format!("{REG}reap_missing = true"));
    world.expect_unharmed(&monitor, "a", Some("endpoint-missing"));
    server.kill();
    monitor.get("/v1/sessions/reg/a");
    world.expect_reclaimed("a", "found-dead");
}

fn a_container_that_restarts_as_pid_1_keeps_its_record(world: World) {
    let monitor = world.start(REG);
    let serve = || {
        let (mut server, runtime) = container(&world);
        server.publish(&world.record("a"), json!({ "pid": 1, "endpoint": world.socket("a") }));
        (server, runtime)
    };
    let (mut first, _runtime) = serve();
    first.listen(&world.socket("a"));
    let generation = world.expect_alive("a", &first)["generation"].clone();
    monitor.process.freeze();
    first.kill();
    let (mut second, _runtime) = serve();
    monitor.process.thaw();
    world.expect(json!({ "type": "dead", "generation": generation }));
    world.expect_unharmed(&monitor, "a", Some("pid-ambiguous"));
    second.listen(&world.socket("a"));
    world.expect_alive("a", &second);
}

/// Returns a command that runs `script` and then `presenced`, as the first process of a new pid
/// namespace.
pub fn contained(world: &World, script: &str) -> Command {
    need_root();
    let mut command = world.program(need_program("unshare"));
    let script = format!("{script}\nexec \"$0\" \"$@\"");
    command
        .args(["--pid", "--fork", "--mount-proc", "--net", "sh", "-c", &script])
        .arg(world.public_binary());
    command
}

/// Returns the process of a monitor that runs under `unshare`, so that it is killed when it is
/// dropped. Killing only `unshare` would leave it running.
pub fn inner(monitor: &presenced_testkit::Monitor) -> Process {
    let stream = monitor.open("GET", "/v1/status", "").body.into_inner();
    Process::adopt(rustix::net::sockopt::socket_peercred(stream).unwrap().pid.as_raw_pid() as u32)
}

fn a_monitor_in_a_container_doubts_what_it_cannot_see(world: World) {
    let _bare = world.announce("bare");
    let _named = world.serve_with_pid("named");
    let _held = world.serve("held");
    let _hidden = world.serve("hidden");
    fs::remove_file(world.socket("hidden")).unwrap();
    world.leave_dead_files("dead");
    let monitor =
        world.start_with(contained(&world, ""), &format!("{REG}reap_missing = true"), &[]);
    let _inner = inner(&monitor);
    world.expect_unharmed(&monitor, "bare", Some("pid-invisible"));
    world.expect_unharmed(&monitor, "named", Some("pid-invisible"));
    world.expect_unharmed(&monitor, "hidden", Some("endpoint-missing"));
    assert_fits(&world.expect_unharmed(&monitor, "held", None), json!({ "pid": null }));
    world.expect_reclaimed("dead", "found-dead");
}

fn assume_local_lets_a_monitor_in_a_container_judge(world: World) {
    rustix::fs::mkfifoat(rustix::fs::CWD, world.path("go"), rustix::fs::Mode::RWXU).unwrap();
    fs::write(world.record("old"), r#"{"pid": 30000}"#).unwrap();
    // The owner is a `cat` inside the container, which runs until the test writes to the FIFO `go`.
    let script = r#"cat go & echo "{\"pid\": $!}" > reg/a.json"#;
    let monitor =
        world.start_with(contained(&world, script), &format!("{REG}assume_local = true"), &[]);
    let _inner = inner(&monitor);
    world.expect_reclaimed("old", "found-dead");
    world.expect_unharmed(&monitor, "a", None);
    fs::write(world.path("go"), "").unwrap();
    assert_eq!(world.expect_reclaimed("a", "process-exit")["source"], "pidfd");
}

/// Twins are processes in two containers that have the same pid, so their records read the same.
fn a_twin_that_takes_over_the_record_keeps_it(world: World) {
    let twin = || {
        let (mut init, runtime) = container(&world);
        (init.fork_as(31_999).unwrap(), init, runtime)
    };
    let monitor = world.start(REG);
    let mut first = twin();
    first.0.publish(&world.record("a"), json!({ "pid": 31_999 }));
    let generation = monitor.get("/v1/sessions/reg/a")["generation"].clone();
    let mut second = twin();
    second.0.publish(&world.record("a"), json!({ "pid": 31_999 }));
    assert_eq!(monitor.get("/v1/sessions/reg/a")["generation"], generation);
    first.0.kill();
    assert_ne!(monitor.get("/v1/sessions/reg/a")["state"], "dead");
    assert!(world.record("a").exists());
}
