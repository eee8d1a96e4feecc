//! Tests that the monitor looks after its own files. Its state directory fills up, and its log,
//! state and API socket are truncated, deleted or damaged. It must recover, or refuse and name the
//! cause, and it must mark lost events with a `gap` event. Bad reloads and a slow first scan are
//! tested too.
//!
//! A session's generation is a number that tells it from earlier sessions with the same id.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record. `leave_dead_files` leaves the files of a killed
//! server. `expect_unharmed` asserts that a session is alive, or `indeterminate` for the given
//! reason, and has lost no file. Dropping a monitor kills it, as a crash would.

use std::{
    fs,
    os::unix::net::UnixDatagram,
    process::Stdio,
    time::{Duration, Instant},
};

use presenced_testkit::{Monitor, actor::Process, fuzz::EXTREMES, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Suite, faults::assert_seq_only_rises, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(a_claim_that_cannot_be_stored_is_refused);
    suite.once(a_session_that_ends_on_a_full_disk_ends_once);
    suite.once(a_truncated_log_stays_clean_and_skips_nothing_silently);
    suite.once(a_log_that_is_cut_behind_older_files_gets_a_gap);
    suite.once(a_deleted_state_directory_is_made_again);
    suite.once(deleted_state_files_are_made_again);
    suite.once(a_deleted_api_socket_is_bound_again);
    suite.once(a_stalled_registry_that_is_removed_and_added_has_one_owner);
    suite.once(a_glob_too_large_to_compile_leaves_the_old_configuration);
    suite.once(the_sweep_interval_has_a_floor);
    suite.once(a_number_that_could_wrap_is_refused_by_name);
    suite.once(no_stored_number_aborts_the_monitor);
    suite.once(a_long_first_scan_is_waited_for);
}

fn claim(monitor: &Monitor, id: &str, pid: u32) -> (u16, Value) {
    monitor.call("PUT", &format!("/v1/sessions/local/{id}"), &json!({ "pid": pid }).to_string())
}

/// Leaves no room in the state directory, not even in the last pages of its files.
fn fill_disk(world: &World, monitor: &Monitor) {
    assert!(fs::write(world.state().join("filler"), vec![0; 1 << 20]).is_err());
    let mut ids = 0..;
    wait_until("a refusal", || {
        claim(monitor, &format!("filler{}", ids.next().unwrap()), std::process::id()).0 == 503
    });
}

fn on_a_small_disk(mut world: World) -> World {
    world.mount("tmpfs", "tmpfs", &world.state(), c"size=256k,mode=700");
    world
}

fn a_claim_that_cannot_be_stored_is_refused(world: World) {
    let world = on_a_small_disk(world);
    let monitor = world.start("");
    let holder = world.actor();
    let rival = world.actor();
    assert_eq!(claim(&monitor, "held", holder.pid).0, 201);
    fill_disk(&world, &monitor);
    assert_eq!(claim(&monitor, "new", holder.pid).1["error"], "storage-failed");
    assert_eq!(claim(&monitor, "held", holder.pid).0, 200);
    let granted = monitor.sessions().len();
    drop(monitor);
    let monitor = world.start("");
    assert_eq!((claim(&monitor, "held", rival.pid).0, monitor.sessions().len()), (409, granted));
    fs::remove_file(world.state().join("filler")).unwrap();
    wait_until("room again", || claim(&monitor, "new", rival.pid).0 == 201);
}

fn a_session_that_ends_on_a_full_disk_ends_once(world: World) {
    let world = on_a_small_disk(world);
    let config = format!("{REG}reap = false");
    let servers = ["a", "b"].map(|id| (id, world.serve(id)));
    let mut monitor = world.start(&config);
    fill_disk(&world, &monitor);
    // The second server dies under a monitor that began on the full disk.
    for (id, server) in servers {
        let mut follower = monitor.open("GET", "/v1/events?follow=true&type=dead", "");
        server.kill();
        assert_eq!(follower.next().unwrap()["id"], id);
        drop(monitor);
        monitor = world.start(&config);
        assert_eq!(monitor.get(&format!("/v1/sessions/reg/{id}"))["reason"], "process-exit");
    }
    fs::remove_file(world.state().join("filler")).unwrap();
    world.expect(json!({ "type": "gap" }));
    monitor.stop();
    let _monitor = world.start(&config);
    assert_eq!(world.count(json!({ "type": "dead" })), 0);
}

fn truncate_log(world: &World) {
    fs::File::create(world.state().join("events.jsonl")).unwrap();
}

fn a_truncated_log_stays_clean_and_skips_nothing_silently(world: World) {
    let monitor = world.start(REG);
    let server = world.serve("a");
    let alive = world.expect_alive("a", &server)["seq"].as_u64().unwrap();
    let mut follower = monitor.open("GET", "/v1/events?follow=true&type=dead", "");
    truncate_log(&world);
    server.kill();
    assert_eq!(follower.next().unwrap()["id"], "a");
    world.expect_reclaimed("a", "process-exit");
    world.cli(&["events"]).says(0, &["dead reg/a", "gap"]);
    world.cli(&["events", "--since", &(alive - 1).to_string()]).says(1, &["not kept"]);
    world.cli(&["events", "--since", &alive.to_string()]).says(0, &["dead reg/a"]);
    assert!(!fs::read(world.state().join("events.jsonl")).unwrap().contains(&0));
}

fn a_log_that_is_cut_behind_older_files_gets_a_gap(world: World) {
    for n in 0..30 {
        dead_socket(&world.socket(&n.to_string()));
    }
    let config = format!("limits.log_bytes = 16384\n{REG}");
    let gaps = |monitor: &Monitor| monitor.open("GET", "/v1/events?type=gap", "").count();
    let monitor = world.start(&config);
    assert!(world.state().join("events.jsonl.1").exists());
    truncate_log(&world);
    assert_eq!(gaps(&monitor), 1);
    monitor.stop();
    // Cutting the log while the monitor is stopped also gives a gap, and takes the first one away.
    truncate_log(&world);
    let monitor = world.start(&config);
    assert_eq!(gaps(&monitor), 1);
    monitor.stop();
    assert_eq!(gaps(&world.start(&config)), 1);
    assert_seq_only_rises(&world);
}

/// Checks that a claim survives `deletion` and a restart. Returns the events from before the deletion.
fn survives(world: &World, deletion: impl FnOnce()) -> Vec<Value> {
    let monitor = world.start("");
    let holder = world.actor();
    let rival = world.actor();
    let token = |(status, claim): (u16, Value)| {
        assert_eq!(status, 201);
        claim["generation"].as_u64().unwrap()
    };
    let first = token(claim(&monitor, "job", holder.pid));
    let before = world.log();
    // The monitor is stopped so that it does not make the files again while they are being deleted.
    monitor.process.freeze();
    deletion();
    monitor.process.thaw();
    monitor.stop();
    let monitor = world.start("");
    assert_eq!(claim(&monitor, "job", rival.pid).0, 409);
    holder.kill();
    assert!(token(claim(&monitor, "job", rival.pid)) > first);
    before
}

fn a_deleted_state_directory_is_made_again(world: World) {
    let before = survives(&world, || fs::remove_dir_all(world.state()).unwrap());
    assert!(world.log().starts_with(&before));
    assert_eq!(world.count(json!({ "type": "gap" })), 0);
}

fn deleted_state_files_are_made_again(world: World) {
    let files = || fs::read_dir(world.state()).unwrap().flatten();
    survives(&world, || {
        for file in files() {
            fs::remove_file(file.path()).unwrap();
        }
    });
    assert_eq!(world.log()[0]["type"], "gap");
}

fn a_deleted_api_socket_is_bound_again(world: World) {
    let monitor = world.start(REG);
    let _server = world.serve("a");
    let answers = || world.cli(&["check", "reg/a"]).code == Some(0);
    fs::remove_file(world.api()).unwrap();
    wait_until("the socket", answers);
    monitor.process.freeze();
    fs::remove_dir_all(world.path("run")).unwrap();
    monitor.process.thaw();
    wait_until("the socket and its directory", answers);
    world.cli(&["run", "reg", "--state-dir", "run/other"]).says(1, &["another monitor"]);
    // The monitor must not remove another file that has replaced its socket.
    fs::write(world.path("run/other"), "").unwrap();
    fs::rename(world.path("run/other"), world.api()).unwrap();
    monitor.stop();
    assert!(world.api().is_file());
}

/// Reloads this configuration, and returns what the monitor logs about that.
fn reload(world: &World, monitor: &Monitor, config: &str) -> String {
    let said = monitor.stderr().len();
    world.write_config(config);
    monitor.process.signal(Signal::HUP);
    wait_until("the reload", || monitor.stderr()[said..].contains("configuration"));
    monitor.stderr().split_off(said)
}

/// A worker thread is stuck in a hung filesystem while reloads remove its registry and add it
/// again. When it wakes, it must not act on the sessions that a new worker now has.
fn a_stalled_registry_that_is_removed_and_added_has_one_owner(mut world: World) {
    let hung = world.hang("hung", 0);
    let live = world.serve("live");
    let doomed = world.serve("doomed");
    let monitor = world.start(REG);
    let record = json!({ "endpoint": world.path("hung/a/a.sock") });
    fs::write(world.record("hung"), record.to_string()).unwrap();
    wait_until("the stall", || monitor.get("/v1/status")["registries"]["reg"]["stalled"] == true);
    fs::remove_file(world.record("hung")).unwrap();
    let threads = || fs::read_dir(format!("/proc/{}/task", monitor.process.pid)).unwrap().count();
    reload(&world, &monitor, "");
    reload(&world, &monitor, REG);
    let generation = world.expect_unharmed(&monitor, "live", None)["generation"].clone();
    doomed.kill();
    world.expect_gone(&[world.record("doomed"), world.socket("doomed")]);
    let with_the_old_worker = threads();
    drop(hung);
    wait_until("the old worker to wake and end", || threads() < with_the_old_worker);
    assert_eq!(world.expect_unharmed(&monitor, "live", None)["generation"], generation);
    live.kill();
    world.expect_only("reg", &[]);
    for id in ["live", "doomed"] {
        let generations = |kinds: &[&str]| {
            let events = world.log().into_iter().filter(|event| event["id"] == id);
            let events = events.filter(|event| kinds.iter().any(|kind| event["type"] == *kind));
            events.map(|mut event| event["generation"].take()).collect::<Vec<_>>()
        };
        assert_eq!(generations(&["withdrawn", "dead"]), generations(&["alive"]));
    }
}

fn a_glob_too_large_to_compile_leaves_the_old_configuration(world: World) {
    let monitor = world.start(REG);
    let server = world.serve("a");
    let nested = |depth| "{a,".repeat(depth) + &"}".repeat(depth);
    for glob in ["?".repeat(200_000), nested(100_000), nested(255)] {
        for key in ["records", "protected"] {
            let base = "[[registry]]\nname = 'reg'\nsockets = ['@/reg/*']";
            let said = reload(&world, &monitor, &format!("{base}\n{key} = ['/{glob}']"));
            assert!(said.contains("the old configuration stays"), "{said}");
        }
    }
    server.kill();
    world.expect_gone(&[world.record("a"), world.socket("a")]);
}

fn the_sweep_interval_has_a_floor(world: World) {
    world.configure(&format!("sweep_interval = '1ns'\n{REG}"));
    let server = world.serve("a");
    let monitor = Monitor::start(&world, &["--sources", "probe"]);
    assert!(monitor.stderr().contains("sweep_interval is raised to its floor of 10ms"));
    server.kill();
    world.expect_reclaimed("a", "process-exit");
}

fn a_number_that_could_wrap_is_refused_by_name(world: World) {
    let _server = world.serve("a");
    world.start(REG).stop();
    let files =
        [("sequence.json", "reserved"), ("events.jsonl", "seq"), ("sessions.jsonl", "generation")];
    for (name, field) in files {
        let path = world.state().join(name);
        let key = format!("\"{field}\":");
        let original = fs::read_to_string(&path).unwrap();
        let damaged = original.replace(&key, &format!("{key}1844674407370955161"));
        fs::write(&path, &damaged).unwrap();
        world.cli(&["run", "reg", "--state-dir", "run/state"]).says(1, &[name, field, "2^53"]);
        assert_eq!(fs::read_to_string(&path).unwrap(), damaged);
        fs::write(&path, original).unwrap();
    }
}

/// Replaces one in ten of the numbers and times in `value`. Paths stay, so that none leads out of the sandbox.
fn distort(value: &mut Value, rng: &mut fastrand::Rng) {
    let times = ["0001-01-01T00:00:00Z", "9999-01-01T00:00:00Z"];
    match value {
        Value::Number(_) if rng.u8(..10) == 0 => *value = json!(rng.choice(EXTREMES)),
        Value::String(text) if text.parse::<jiff::Timestamp>().is_ok() && rng.u8(..10) == 0 => {
            *value = json!(rng.choice(times))
        }
        Value::Object(fields) => {
            // A generation that could wrap is refused, which would leave the rest untried.
            let fields =
                fields.iter_mut().filter(|(key, _)| !["v", "generation"].contains(&&***key));
            for (_, field) in fields {
                distort(field, rng);
            }
        }
        _ => {}
    }
}

fn no_stored_number_aborts_the_monitor(world: World) {
    let config = format!("{REG}reap = false");
    let mut doubtful = world.actor();
    let _servers = (world.serve("a"), world.serve_with_pid("b"), world.leave_dead_files("c"));
    doubtful
        .publish(&world.record("d"), json!({ "pid": doubtful.pid, "endpoint": world.socket("d") }));
    let monitor = world.start(&config);
    assert_eq!(claim(&monitor, "job", doubtful.pid).0, 201);
    monitor.stop();
    let path = world.state().join("sessions.jsonl");
    let stored = fs::read_to_string(&path).unwrap();
    let rng = &mut fastrand::Rng::with_seed(0);
    let mut lines = stored.lines().cycle().map(|line| serde_json::from_str::<Value>(line).unwrap());
    // Each row gets a generation of its own, so that one start reads them all.
    let distorted = (0..1000).map(|generation| {
        let mut line =
            json!({ "row": lines.find_map(|mut line| line.get_mut("row").map(Value::take)) });
        distort(&mut line, rng);
        line["row"]["session"]["generation"] = json!(1000 + generation);
        format!("{line}\n")
    });
    fs::write(&path, stored.clone() + &distorted.collect::<String>()).unwrap();
    let monitor = world.start(&config);
    world.cli(&["list"]).says(0, &["reg/a", "reg/b", "reg/d"]);
    monitor.stop();
}

fn a_long_first_scan_is_waited_for(mut world: World) {
    /// This is a little longer than the commands wait for a monitor that makes no progress.
    const PATIENCE: Duration = Duration::from_secs(33);
    let backing = world.shared_dir("backing");
    let _alices = world.serve_by(world.actor_of(ALICE), "a");
    // Each record takes half a second to read.
    let record = format!("{:4096}", json!({ "pid": std::process::id() }).to_string());
    let records: Vec<_> = (0..500).map(|n| backing.join(format!("{n}.json"))).collect();
    for path in &records {
        fs::write(path, &record).unwrap();
    }
    let _server = world.bindfs(&backing, &world.shared_dir("dirs/slow"), &["--read-rate=8k"]);
    let systemd = UnixDatagram::bind(world.path("run/notify")).unwrap();
    systemd.set_read_timeout(Some(presenced_testkit::patience())).unwrap();
    let notice = || {
        let mut buffer = [0; 256];
        let length = systemd.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..length]).into_owned()
    };
    world.write_config(presenced_testkit::loads::CONFIG);
    let mut command = world.presenced();
    command.env("NOTIFY_SOCKET", world.path("run/notify"));
    let monitor = Monitor::launch(&world, command, &[]);
    assert!(notice().starts_with("EXTEND_TIMEOUT_USEC="));
    let mut list = Process::spawn(world.presenced().arg("list").stdout(Stdio::null()));
    let asked = Instant::now();
    Ran::of(world.presenced_as(ALICE).arg("list")).says(0, &["reg/a"]);
    while asked.elapsed() < PATIENCE {
        assert!(notice().starts_with("EXTEND_TIMEOUT_USEC="));
    }
    assert_eq!(monitor.get("/v1/progress"), json!({ "ready": false, "advancing": true }));
    for path in &records {
        fs::remove_file(path).unwrap();
    }
    while !notice().starts_with("READY=1") {}
    assert_eq!(list.exit_code(), Some(0));
}
