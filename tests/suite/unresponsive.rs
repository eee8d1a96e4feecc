//! Tests the reports of owners that are alive but do not respond: they are stopped, are frozen,
//! accept no connections, or miss their heartbeat. Such an owner gets an `unresponsive` event, and
//! keeps its session, its files and its claims. An owner that is only busy or idle must not be
//! reported.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record, and `announce` starts one whose record has only
//! its pid. `expect_unharmed` asserts that a session is alive, or `indeterminate` for the given
//! reason, and has lost no file. Dropping a monitor kills it, as a crash would.
//!
//! `suite.each_source` repeats a test with each source of death reports (eBPF, pidfd, inotify and
//! so on). Its first argument says whether the test's deaths show as an exit or a close.

use std::{
    fs,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::Path,
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant, SystemTime},
};

use presenced_testkit::{Actor, Monitor, Op, actor::Process, as_user, mounts, wait_until};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde_json::{Value, json};

use crate::{Suite, clock::WallClock, world::*};

pub fn register(suite: &mut Suite) {
    suite.each_source(EITHER, a_stopped_owner_is_reported_and_left_alone);
    suite.once(a_stopped_holder_keeps_its_claim);
    suite.once(a_stopped_owner_whose_main_thread_has_gone_is_reported);
    suite.once(a_frozen_owner_is_reported);
    suite.once(a_server_that_does_not_accept_is_reported);
    suite.once(so_is_one_whose_clients_have_given_up);
    suite.once(a_node_server_in_an_endless_loop_is_reported);
    suite.once(a_busy_server_and_an_idle_one_are_responsive);
    suite.once(an_overloaded_server_whose_clients_leave_is_responsive);
    suite.once(a_spinning_server_whose_queue_is_full_is_reported);
    suite.once(a_full_queue_that_a_worker_shares_is_only_backlog_full);
    suite.only(Mode::EbpfExit, one_very_long_queue_hides_no_other);
    suite.once(a_record_that_is_not_touched_is_silent);
    suite.once(another_file_can_have_the_heartbeat);
    suite.once(a_claim_beats_by_repeating_its_request);
    suite.once(the_time_for_which_the_monitor_was_paused_does_not_count);
    suite.once(a_step_of_the_wall_clock_silences_no_one);
    suite.once(a_restart_neither_repeats_nor_forgets_it);
    suite.once(it_is_off_until_it_is_asked_for);
    suite.once(another_users_process_is_not_examined);
}

/// This key turns the checks on. At the top of the configuration it applies to claims, and after a
/// registry to that registry.
const QUICK: &str = "unresponsive_after = '200ms'\n";

fn start(world: &World) -> Monitor {
    world.start(&format!("{QUICK}{REG}{QUICK}"))
}

fn expect_symptom(world: &World, id: &str, reason: &str) -> Value {
    world.expect(json!({ "type": "unresponsive", "id": id, "reason": reason }))
}

/// Waits until the monitor has run its checks for `rounds` times `QUICK`'s threshold, so that a
/// test can assert that something was not reported. Each round stops a process that has a claim,
/// and waits for its report.
fn wait_for_checks(world: &World, monitor: &Monitor, rounds: u32) {
    for _ in 0..rounds {
        let witness = world.actor();
        let route = format!("/v1/sessions/local/witness{}", witness.pid);
        assert_eq!(monitor.call("PUT", &route, &json!({ "pid": witness.pid }).to_string()).0, 201);
        witness.freeze();
        world.expect(json!({ "type": "unresponsive", "registry": "local", "pid": witness.pid }));
    }
}

fn reports_in_reg(world: &World) -> usize {
    world.count(json!({ "type": "unresponsive", "registry": "reg" }))
}

fn a_stopped_owner_is_reported_and_left_alone(world: World) {
    let mut server = world.serve("a");
    let monitor = start(&world);
    world.cli(&["check", "--responsive", "reg/a"]).says(0, &[]);
    server.freeze();
    assert_fits(&expect_symptom(&world, "a", "stopped"), json!({ "pid": server.pid }));
    assert_eq!(world.expect_unharmed(&monitor, "a", None)["unresponsive"], "stopped");
    world.cli(&["check", "reg/a"]).says(0, &["alive but unresponsive (stopped)"]);
    world.cli(&["check", "--responsive", "reg/a"]).says(1, &[]);
    world.cli(&["reap", "reg/a"]).says(1, &["alive"]);
    world.cli(&["list"]).says(0, &["UNRESPONSIVE", "stopped"]);
    world.cli(&["status"]).says(0, &["unresponsive in reg: 1 stopped"]);
    world.cli(&["explain", "reg/a.json"]).says(0, &["unresponsive: ", "[stopped]"]);
    let gauge = r#"presenced_unresponsive_sessions{reason="stopped",registry="reg"}"#;
    world.cli(&["metrics"]).says(0, &[&format!("{gauge} 1\n")]);
    let status = fs::read_to_string(format!("/proc/{}/status", server.pid)).unwrap();
    let has = |line: &str| status.lines().any(|found| found == line);
    assert!(has("State:\tT (stopped)") && has("ShdPnd:\t0000000000000000"), "{status}");

    server.thaw();
    assert_eq!(server.run(Op::Accept), 0, "a connection was made to it");
    world.cli(&["check", "--responsive", "reg/a"]).says(0, &[]);
    world.expect(json!({ "type": "responsive", "id": "a" }));
    world.cli(&["metrics"]).says(0, &[&format!("{gauge} 0\n")]);

    server.freeze();
    wait_until("a second report", || reports_in_reg(&world) == 2);
    server.kill();
    world.expect_reclaimed("a", "process-exit");
    assert_eq!(monitor.get("/v1/sessions/reg/a")["unresponsive"], Value::Null);
}

fn a_stopped_holder_keeps_its_claim(world: World) {
    let monitor = start(&world);
    let holder = world.actor();
    monitor.call("PUT", "/v1/sessions/local/job", &json!({ "pid": holder.pid }).to_string());
    holder.freeze();
    expect_symptom(&world, "job", "stopped");
    wait_for_checks(&world, &monitor, 2);
    let (status, refusal) = monitor.call("PUT", "/v1/sessions/local/job", "");
    assert_eq!(status, 409);
    assert_fits(&refusal["holder"], json!({ "state": "alive", "unresponsive": "stopped" }));
    world.cli(&["reap", "local/job"]).says(1, &["alive"]);
}

fn a_stopped_owner_whose_main_thread_has_gone_is_reported(world: World) {
    let mut server = world.serve("a");
    let _monitor = start(&world);
    server.run(Op::EndMainThread);
    server.signal(rustix::process::Signal::STOP);
    expect_symptom(&world, "a", "stopped");
}

fn a_frozen_owner_is_reported(world: World) {
    need_guest("it makes and freezes a cgroup");
    let server = world.serve("a");
    let monitor = start(&world);
    fs::create_dir_all("/sys/fs/cgroup/cold/inner").unwrap();
    fs::write("/sys/fs/cgroup/cold/inner/cgroup.procs", server.pid.to_string()).unwrap();
    fs::write("/sys/fs/cgroup/cold/cgroup.freeze", "1").unwrap();
    expect_symptom(&world, "a", "frozen");
    world.expect_unharmed(&monitor, "a", None);
    fs::write("/sys/fs/cgroup/cold/cgroup.freeze", "0").unwrap();
    world.expect(json!({ "type": "responsive", "id": "a" }));
}

fn a_server_that_does_not_accept_is_reported(world: World) {
    let mut server = world.serve("a");
    let monitor = start(&world);
    let _client = UnixStream::connect(world.socket("a")).unwrap();
    expect_symptom(&world, "a", "not-accepting");
    world.expect_unharmed(&monitor, "a", None);
    assert_eq!(server.run(Op::Accept), 1);
    world.expect(json!({ "type": "responsive", "id": "a" }));
}

fn so_is_one_whose_clients_have_given_up(world: World) {
    let _server = world.serve("a");
    let _monitor = start(&world);
    // These two connections fill the server's accept queue.
    for _ in 0..2 {
        drop(UnixStream::connect(world.socket("a")).unwrap());
    }
    expect_symptom(&world, "a", "not-accepting");
}

fn a_node_server_in_an_endless_loop_is_reported(world: World) {
    let _monitor = world.start(&format!("{SOCKETS}{QUICK}"));
    let script = "require('net').createServer(() => { for (;;); }).listen('reg/a.sock')";
    let mut node = world.program(need_program("node"));
    let server = Process::spawn(node.args(["-e", script]).stdout(Stdio::null()));
    world.expect(json!({ "type": "alive", "pid": server.pid }));
    wait_until("it to listen", || UnixStream::connect(world.socket("a")).is_ok());
    drop(UnixStream::connect(world.socket("a")).unwrap());
    expect_symptom(&world, "a", "not-accepting");
}

/// Runs `work` over and over, for as long as `meanwhile` takes.
fn repeating(mut work: impl FnMut() + Send, meanwhile: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    std::thread::scope(|threads| {
        threads.spawn(|| {
            while !is_over.load(Relaxed) {
                work();
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        let _stop = Stop(&is_over);
        meanwhile();
    });
}

/// This threshold is long enough for a test's own threads to be late without being reported.
const SLACK: &str = "1500ms";
/// This many rounds of [`wait_for_checks`] take longer than [`SLACK`].
const ROUNDS: u32 = 10;

fn a_busy_server_and_an_idle_one_are_responsive(world: World) {
    let _idle = world.serve("idle");
    let paths = ["patient", "hasty"].map(|id| world.socket(id));
    let servers = paths.each_ref().map(|path| listener(path));
    let monitor = world.start(&format!("{QUICK}{SOCKETS}unresponsive_after = '{SLACK}'"));
    let connect = |path| -> OwnedFd {
        let flags = SocketFlags::CLOEXEC;
        let client =
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).unwrap();
        net::connect(&client, &SocketAddrUnix::new(path).unwrap()).unwrap();
        client
    };
    // Each accept queue always has three or four connections. The clients of `patient` stay
    // connected, and those of `hasty` leave at once.
    let mut clients = std::collections::VecDeque::new();
    let mut served = std::collections::VecDeque::new();
    let serve = || {
        clients.push_back(connect(&paths[0]));
        drop(connect(&paths[1]));
        if clients.len() > 3 {
            clients.pop_front();
            served = servers.iter().map(|server| server.accept().unwrap()).collect();
        }
    };
    repeating(serve, || wait_for_checks(&world, &monitor, ROUNDS));
    assert_eq!(reports_in_reg(&world), 0);
    for id in ["patient", "hasty"] {
        drop(expect_symptom(&world, id, "not-accepting"));
    }
    assert_eq!(world.events("unresponsive", "idle"), Vec::<Value>::new());
}

fn an_overloaded_server_whose_clients_leave_is_responsive(world: World) {
    let server = listener(&world.socket("a"));
    let monitor = world.start(&format!("{QUICK}{SOCKETS}unresponsive_after = '{SLACK}'"));
    let connect = || drop(UnixStream::connect(world.socket("a")));
    // The server accepts one connection for every two, so its queue only grows. No client stays
    // connected.
    let fall_behind = || {
        for _ in 0..2 {
            connect();
        }
        server.accept().unwrap();
        std::thread::sleep(Duration::from_millis(20));
    };
    repeating(fall_behind, || wait_for_checks(&world, &monitor, ROUNDS));
    assert_eq!(reports_in_reg(&world), 0);
}

/// Connects and leaves at once. It does nothing if the queue is full.
fn knock(path: &Path) {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let client = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).unwrap();
    let _ = net::connect(&client, &SocketAddrUnix::new(path).unwrap());
}

fn a_spinning_server_whose_queue_is_full_is_reported(world: World) {
    let mut server = world.serve("a");
    for _ in 0..2 {
        knock(&world.socket("a"));
    }
    let monitor = world.start(&format!("{REG}unresponsive_after = '{SLACK}'"));
    repeating(|| _ = server.run(Op::Pid), || _ = expect_symptom(&world, "a", "backlog-full"));
    assert_eq!(world.expect_unharmed(&monitor, "a", None)["unresponsive"], "backlog-full");
    server.run(Op::Accept);
    world.expect(json!({ "type": "responsive", "id": "a" }));
}

fn a_full_queue_that_a_worker_shares_is_only_backlog_full(world: World) {
    let mut parent = world.serve_with_pid("a");
    let _worker = parent.fork();
    let monitor = start(&world);
    // This is all that can be seen of an overloaded worker whose clients leave: a full queue of zeros.
    for _ in 0..2 {
        knock(&world.socket("a"));
    }
    expect_symptom(&world, "a", "backlog-full");
    wait_for_checks(&world, &monitor, ROUNDS);
    assert_eq!(reports_in_reg(&world), 1);
}

fn one_very_long_queue_hides_no_other(world: World) {
    need_guest("it raises the kernel's limit on the length of a queue");
    mounts::leave_network().unwrap_or_else(|error| skip("namespaces", error));
    fs::write("/proc/sys/net/core/somaxconn", "20000").unwrap();
    // The kernel lists sockets in the order of a hash, so some of these come after a long queue.
    let ids = Vec::from_iter((0..16).map(|number| format!("s{number}")));
    let _servers = Vec::from_iter(ids.iter().map(|id| listener(&world.socket(id))));
    let _clients =
        Vec::from_iter(ids[2..].iter().map(|id| UnixStream::connect(world.socket(id)).unwrap()));
    for id in &ids[..2] {
        for _ in 0..9000 {
            knock(&world.socket(id));
        }
    }
    let _monitor = world.start(&format!("{SOCKETS}{QUICK}"));
    for id in &ids {
        expect_symptom(&world, id, "not-accepting");
    }
}

fn another_file_can_have_the_heartbeat(world: World) {
    let _owners = ["healthy", "hung", "beatless"].map(|id| world.announce(id));
    fs::write(world.path("reg/hung.beat"), "").unwrap();
    let keys = format!("heartbeat = '{SLACK}'\nheartbeat_file = '{{stem}}.beat'");
    let monitor = world.start(&format!("{QUICK}{REG}{keys}"));
    let beat = || {
        fs::write(world.path("reg/healthy.beat"), "").unwrap();
        touch(&world, "hung");
    };
    repeating(beat, || {
        expect_symptom(&world, "hung", "silent");
        expect_symptom(&world, "beatless", "silent");
        wait_for_checks(&world, &monitor, ROUNDS);
    });
    assert_eq!(world.events("unresponsive", "healthy"), Vec::<Value>::new());
    fs::write(world.path("reg/hung.beat"), "1").unwrap();
    world.expect(json!({ "type": "responsive", "id": "hung" }));
}

fn touch(world: &World, id: &str) {
    fs::File::open(world.record(id)).unwrap().set_modified(SystemTime::now()).unwrap();
}

fn a_record_that_is_not_touched_is_silent(world: World) {
    let _silent = world.announce("silent");
    let _toucher = world.announce("toucher");
    let mut writer = world.announce("writer");
    let monitor = world.start(&format!("{QUICK}{REG}heartbeat = '{SLACK}'"));
    let beat = || {
        touch(&world, "toucher");
        writer.publish(&world.record("writer"), json!({ "pid": writer.pid }));
    };
    repeating(beat, || {
        expect_symptom(&world, "silent", "silent");
        wait_for_checks(&world, &monitor, 2);
        assert_eq!(reports_in_reg(&world), 1);
    });
    world.expect_unharmed(&monitor, "silent", None);
    touch(&world, "silent");
    world.expect(json!({ "type": "responsive", "id": "silent" }));
    assert_eq!(world.count(json!({ "type": "alive", "registry": "reg" })), 3);
}

fn a_claim_beats_by_repeating_its_request(world: World) {
    let monitor = start(&world);
    let owner = world.actor();
    let put = |body: Value| monitor.call("PUT", "/v1/sessions/local/job", &body.to_string());
    let beat = || put(json!({ "pid": owner.pid, "heartbeat": SLACK }));
    assert_eq!(beat().0, 201);
    repeating(|| assert_eq!(beat().0, 200), || wait_for_checks(&world, &monitor, ROUNDS));
    assert_eq!(world.events("unresponsive", "job"), Vec::<Value>::new());
    expect_symptom(&world, "job", "silent");
    assert_fits(&put(json!({})).1["holder"], json!({ "pid": owner.pid, "unresponsive": "silent" }));
    assert_eq!(beat().1["unresponsive"], Value::Null);
    let (status, refusal) = put(json!({ "pid": owner.pid, "heartbeat": "soon" }));
    assert!(status == 400 && refusal["message"].as_str().unwrap().contains("heartbeat"));
}

/// The test stops the monitor, to which a paused virtual machine looks the same. A second monitor
/// measures out the pause.
fn the_time_for_which_the_monitor_was_paused_does_not_count(world: World) {
    let clock = World::new(Mode::All, EITHER);
    let timekeeper = start(&clock);
    let heartbeat = Duration::from_secs(2);
    let monitor = world.start(&format!("{QUICK}{REG}heartbeat = '{heartbeat:?}'"));
    let began = Instant::now();
    let owner = world.announce("a");
    world.expect_alive("a", &owner);
    monitor.process.freeze();
    let frozen = Instant::now();
    // On a slow machine its next check can be seconds away, and the pause has to last past that.
    wait_for_checks(&clock, &timekeeper, 2 * ROUNDS);
    let pause = frozen.elapsed();
    monitor.process.thaw();
    expect_symptom(&world, "a", "silent");
    assert!(began.elapsed() - pause >= heartbeat, "{:?} of {:?}", pause, began.elapsed());
}

fn a_step_of_the_wall_clock_silences_no_one(world: World) {
    let clock = WallClock::take();
    let _owner = world.announce("a");
    let monitor = world.start(&format!("{QUICK}{REG}heartbeat = '1h'\nunresponsive_after = '1s'"));
    for seconds in [86_400, -86_400] {
        clock.step(seconds);
        wait_for_checks(&world, &monitor, 3);
    }
    assert_eq!(reports_in_reg(&world), 0);
}

fn a_restart_neither_repeats_nor_forgets_it(world: World) {
    let ids = ["stopped", "not-accepting", "recovered"];
    let servers: [Actor; 3] = ids.map(|id| world.serve(id));
    let monitor = start(&world);
    let _client = UnixStream::connect(world.socket("not-accepting")).unwrap();
    for server in [&servers[0], &servers[2]] {
        server.freeze();
    }
    wait_until("three reports", || reports_in_reg(&world) == 3);
    drop(monitor);
    servers[2].thaw();
    let monitor = start(&world);
    world.expect(json!({ "type": "responsive", "id": "recovered" }));
    wait_for_checks(&world, &monitor, 3);
    for id in &ids[..2] {
        assert_eq!(monitor.get(&format!("/v1/sessions/reg/{id}"))["unresponsive"], *id);
    }
    assert_eq!((reports_in_reg(&world), world.count(json!({ "type": "responsive" }))), (3, 1));
}

fn it_is_off_until_it_is_asked_for(world: World) {
    let server = world.serve("a");
    let monitor = world.start(&format!("{QUICK}{REG}"));
    let reload = |keys: &str| {
        world.write_config(&format!("{QUICK}{REG}{keys}"));
        monitor.process.signal(rustix::process::Signal::HUP);
    };
    server.freeze();
    wait_for_checks(&world, &monitor, 3);
    assert_eq!(reports_in_reg(&world), 0);
    reload(QUICK);
    expect_symptom(&world, "a", "stopped");
    reload("unresponsive_after = '0s'");
    world.expect(json!({ "type": "responsive", "id": "a" }));
}

/// Bob's record names Alice's process, which must not tell him that it is stopped.
fn another_users_process_is_not_examined(world: World) {
    let mut mallory = world.actor_of(BOB);
    let alice = world.actor_of(ALICE);
    mallory.publish(&world.record("spy"), json!({ "pid": alice.pid }));
    let monitor = start(&world);
    alice.freeze();
    wait_for_checks(&world, &monitor, 3);
    assert_fits(
        &as_user(BOB, || monitor.sessions())[0],
        json!({ "id": "spy", "unresponsive": null }),
    );
}
