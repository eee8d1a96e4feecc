//! Tests that one user cannot spoil the monitor's service to another, by load, by a filesystem that
//! hangs, or by exceeding a limit. Where the monitor has not read a user's files, it must answer
//! "cannot tell" (exit code 3), and never "gone" (exit code 1).
//!
//! The test kit's `LOADS` are heavy loads that the user `CULPRIT` keeps up while Alice is served.
//!
//! An ending is the one `dead` or `withdrawn` event that a session gets.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record. `leave_dead_files` leaves the files of a killed
//! server. Dropping a monitor kills it, as a crash would.
//!
//! `suite.each_source` repeats a test with each source of death reports (eBPF, pidfd, inotify and
//! so on). Its first argument says whether the test's deaths show as an exit or a close.

use std::{fs, io::Read, os::unix::net::UnixStream};

use presenced_testkit::{
    Monitor, as_user,
    http::{self, Response},
    loads::{CONFIG, CULPRIT, LOADS, Load},
    wait_until,
};
use serde_json::{Value, json};

use crate::{Suite, world::*};

/// The loads are this many times smaller here than in the benchmark.
const REDUCTION: usize = 20;

pub fn register(suite: &mut Suite) {
    for load in LOADS {
        let name = format!("isolation::another_user_is_served::{}", load.name);
        suite.named(name, Mode::All, EITHER, move |world| another_user_is_served(world, load));
    }
    suite.once(a_user_whose_own_worker_hangs_is_told_cannot_tell);
    suite.once(a_session_past_the_limit_is_never_called_gone);
    suite.once(a_socket_that_is_found_first_leaves_room_for_its_record);
    suite.once(dead_sessions_past_the_limit_lose_both_files);
    suite.once(a_session_in_a_directory_past_the_limit_is_never_called_gone);
    suite.once(a_reload_in_mid_scan_hides_no_session);
    suite.once(a_hang_at_the_start_delays_only_its_own_user);
    suite.once(listings_wait_their_turn_and_come_whole);
    suite.once(updated_claims_keep_the_state_file_small);
    suite.once(any_meta_that_is_accepted_can_be_listed_and_restored);
    suite.once(a_reply_that_cannot_be_read_is_an_error);
    suite.each_source(EXIT, many_users_are_all_served);
}

/// Asserts that every command works for Alice, and that her server's death is reported with its
/// cause.
fn serves_alice(world: &World) {
    let cli = |arguments: &[&str]| Ran::of(world.presenced_as(ALICE).args(arguments));
    let server = world.serve_by(world.actor_of(ALICE), "a");
    cli(&["check", "reg/a"]).says(0, &["is alive"]);
    cli(&["check", "reg/b"]).says(1, &["not known"]);
    cli(&["wait", "reg/a", "--timeout", "10ms"]).says(3, &["timed out"]);
    cli(&["list"]).says(0, &["reg/a"]);
    cli(&["explain", "reg/a.json"]).says(0, &["is alive"]);
    cli(&["claim", "job", "--", "true"]).says(0, &[]);
    assert_eq!(cli(&["status", "--json"]).lines()[0]["registries"]["reg"]["stalled"], false);
    world.cli(&["check", "reg/a"]).says(0, &["is alive"]);
    server.kill();
    world.expect_gone(&[world.record("a"), world.socket("a")]);
    let endings = cli(&["events", "--json", "--type", "dead", "--id", "a"]).lines();
    assert_eq!(endings.len(), 1, "{endings:?}");
    assert_fits(&endings[0], json!({ "reason": "process-exit", "exit": { "signal": "SIGKILL" } }));
}

fn another_user_is_served(mut world: World, load: Load) {
    need_root();
    if load.hung_at.is_some() {
        // This enters a private mount namespace before the monitor starts, and skips the test
        // without FUSE.
        drop(world.hang("trial", CULPRIT));
    }
    let monitor = world.start(CONFIG);
    load.during(&world, &monitor, REDUCTION, || {
        serves_alice(&world);
        world.cli(&["list", "--json"]).says(0, &["\"sessions\""]);
    });
}

fn a_user_whose_own_worker_hangs_is_told_cannot_tell(mut world: World) {
    let hung = world.hang("hung", BOB);
    let monitor = world.start(REG);
    let mut bob = world.serve_by(world.actor_of(BOB), "old");
    world.expect_alive("old", &bob);
    // The monitor's thread for Bob gets stuck when it follows this record into the hung filesystem.
    bob.publish(&world.record("hung"), json!({ "endpoint": world.path("hung/a/a.sock") }));
    wait_until("the stall", || monitor.get("/v1/status")["registries"]["reg"]["stalled"] == true);
    let new = world.serve_by(world.actor_of(BOB), "new");
    for mut command in [world.presenced_as(BOB), world.presenced()] {
        Ran::of(command.args(["check", "reg/new"])).says(3, &["not answering"]);
    }
    Ran::of(world.presenced_as(BOB).args(["wait", "reg/new"])).says(3, &["not answering"]);
    Ran::of(world.presenced_as(BOB).args(["check", "reg/old"])).says(3, &["registry-stalled"]);
    drop(hung);
    world.expect_alive("new", &new);
}

fn a_session_past_the_limit_is_never_called_gone(world: World) {
    let first = world.serve_by(world.actor_of(BOB), "first");
    let _monitor = world.start(&format!("limits.sessions_per_user = 1\n{REG}"));
    let _second = world.serve_by(world.actor_of(BOB), "second");
    let ask = |uid, verb| Ran::of(world.presenced_as(uid).args([verb, "reg/second"]));
    for (uid, verb) in [(BOB, "check"), (BOB, "wait"), (0, "check")] {
        ask(uid, verb).says(3, &["have not been read"]);
    }
    ask(ALICE, "check").says(1, &["not known"]);
    first.kill();
    wait_until("room for it", || ask(BOB, "check").code == Some(0));
}

fn a_socket_that_is_found_first_leaves_room_for_its_record(world: World) {
    let mut server = world.actor();
    server.listen(&world.socket("a"));
    let _monitor = world.start(&format!("limits.sessions_per_user = 1\n{REG}"));
    server.publish(&world.record("a"), json!({ "endpoint": world.socket("a") }));
    world.expect_alive("a", &server);
}

fn dead_sessions_past_the_limit_lose_both_files(world: World) {
    for n in 0..6 {
        world.leave_dead_files(&n.to_string());
    }
    let _monitor = world.start(&format!("limits.sessions_per_user = 3\n{REG}"));
    world.expect_only("reg", &[]);
}

/// With a limit of 1, one directory is watched, the second is polled, and the third is left out.
fn a_session_in_a_directory_past_the_limit_is_never_called_gone(world: World) {
    need_root();
    world.shared_dir("dirs");
    let _monitor = world.start(&format!("limits.sessions_per_user = 1\n{CONFIG}"));
    let ask = |uid| Ran::of(world.presenced_as(uid).args(["check", "reg/new"]));
    for (name, code) in [("dirs/1", 1), ("dirs/2", 3), ("dirs/3", 3)] {
        as_user(BOB, || fs::create_dir(world.path(name)).unwrap());
        ask(BOB).says(code, &[]);
        ask(ALICE).says(1, &["not known"]);
    }
}

fn a_reload_in_mid_scan_hides_no_session(world: World) {
    let monitor = world.start(CONFIG);
    for n in 0..2000 {
        fs::create_dir_all(world.path(format!("new/{n}"))).unwrap();
    }
    let record = json!({ "pid": std::process::id() }).to_string();
    for n in 0..20 {
        fs::write(world.path(format!("new/{n}/{n}.json")), &record).unwrap();
    }
    fs::rename(world.path("new"), world.path("dirs")).unwrap();
    let ask = |n| http::send(&world.api(), "GET", &format!("/v1/sessions/reg/{n}"), "").unwrap();
    let questions: Vec<_> = (0..20).map(ask).collect();
    monitor.process.signal(rustix::process::Signal::HUP);
    for question in questions {
        assert_ne!(Response::read(question).unwrap().status, 404);
    }
}

fn a_hang_at_the_start_delays_only_its_own_user(mut world: World) {
    let _hung = world.hang("hung", BOB);
    let record = json!({ "endpoint": world.path("hung/a/a.sock") });
    world.actor_of(BOB).publish(&world.record("hung"), record);
    let monitor = world.start(REG);
    serves_alice(&world);
    monitor.stop();
}

fn claim(monitor: &Monitor, id: usize, meta: &str) -> u16 {
    monitor
        .open("PUT", &format!("/v1/sessions/local/{id}"), &format!(r#"{{"meta":{meta}}}"#))
        .status
}

/// A user can have two large listings unread, and a third waits until one of them has been read.
fn listings_wait_their_turn_and_come_whole(world: World) {
    const CLAIMS: usize = 200;
    let monitor = world.start("");
    let meta = format!("\"{:04000}\"", 0);
    for n in 0..CLAIMS {
        assert_eq!(claim(&monitor, n, &meta), 201);
    }
    let unread = [(); 2].map(|()| monitor.open("GET", "/v1/sessions", ""));
    let third = http::send(&world.api(), "GET", "/v1/sessions", "").unwrap();
    // The third listing is made only when its turn comes, so it includes this later claim.
    assert_eq!(claim(&monitor, CLAIMS, "1"), 201);
    let count = |listing: Response| listing.json().1["sessions"].as_array().unwrap().len();
    assert_eq!(unread.map(count), [CLAIMS; 2]);
    assert_eq!(count(Response::read(third).unwrap()), CLAIMS + 1);

    let mut reply = String::new();
    http::send(&world.api(), "GET", "/v1/sessions", "")
        .unwrap()
        .read_to_string(&mut reply)
        .unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    assert!(head.contains(&format!("content-length: {}\r", body.len())), "{head}");
}

fn updated_claims_keep_the_state_file_small(world: World) {
    let monitor = world.start("");
    let meta = |version: usize| format!("\"{version:04000}\"");
    // These updates write 6 MB, in too few lines for a limit on lines to make the file be
    // rewritten.
    for version in 0..1500 {
        claim(&monitor, version % 10, &meta(version));
    }
    let size = || fs::metadata(world.state().join("sessions.jsonl")).unwrap().len();
    wait_until("the file to be rewritten", || size() < 5 << 20);
    let claims = monitor.sessions();
    drop(monitor);
    let metas =
        |claims: Vec<Value>| claims.into_iter().map(|mut c| c["meta"].take()).collect::<Vec<_>>();
    assert_eq!(metas(world.start("").sessions()), metas(claims));
}

fn any_meta_that_is_accepted_can_be_listed_and_restored(world: World) {
    let monitor = world.start("");
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    // serde_json gives this key a special meaning, so the value could not be read back.
    let reserved = r#"{"$serde_json::private::RawValue":"not JSON"}"#;
    assert_eq!(claim(&monitor, 0, &nested(126)), 201);
    assert_eq!([claim(&monitor, 2, &nested(127)), claim(&monitor, 2, reserved)], [400; 2]);
    monitor.stop();
    let _monitor = world.start("");
    world.cli(&["list"]).says(0, &["local/0"]);
    world.cli(&["list", "--json"]).says(0, &[&nested(126)]);
    world.cli(&["check", "local/0"]).says(0, &["is alive"]);
}

fn a_reply_that_cannot_be_read_is_an_error(world: World) {
    // The test plays a monitor that cuts each reply short.
    let server = listener(&world.api());
    let commands: [&[&str]; 4] = [&["list"], &["status"], &["check", "a/b"], &["wait", "a/b"]];
    let results = std::thread::scope(|threads| {
        threads.spawn(|| {
            let answer = |mut stream: UnixStream| {
                assert_ne!(stream.read(&mut [0; 4096]).unwrap(), 0);
                std::io::Write::write_all(&mut stream, b"HTTP/1.0 200 OK\r\n\r\n{\"seq\":")
                    .unwrap();
            };
            for stream in server.incoming().take(commands.len()).flatten() {
                answer(stream);
            }
        });
        commands.map(|command| world.cli(command))
    });
    for ran in results {
        ran.says(3, &["cannot read the monitor's reply"]);
    }
}

/// Only the first two worker threads read the kernel's queues themselves. Each user has a worker,
/// so most users here get their reports through the monitor's relay thread.
fn many_users_are_all_served(world: World) {
    let monitor = world.start(REG);
    let serve = |uid: u32| (uid, world.serve_by(world.actor_of(uid), &uid.to_string()));
    let servers: Vec<_> = (ALICE..ALICE + 6).map(serve).collect();
    for (uid, server) in &servers {
        world.expect_alive(&uid.to_string(), server);
        assert_eq!(as_user(*uid, || monitor.sessions().len()), 1);
    }
    for (uid, server) in servers.iter().rev() {
        server.kill();
        assert_eq!(world.expect_reclaimed(&uid.to_string(), "process-exit")["uid"], *uid);
    }
}
