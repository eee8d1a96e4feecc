//! Tests that the monitor loses no session and repeats no ending through its own faults: crashes,
//! damaged state files, a full disk, log rotation, and overflows of the kernel's queues.
//!
//! The monitor retracts a record by renaming it to a hidden name, and unlinks it a second later. It
//! stores its events in `events.jsonl` and its sessions in `sessions.jsonl`.
//!
//! A session's generation is a number that tells it from earlier sessions with the same id. An
//! ending is the one `dead` or `withdrawn` event that a session gets.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record, and `announce` starts one whose record has only
//! its pid. `leave_dead_files` leaves the files of a killed server. `expect_unharmed` asserts that
//! a session is alive, or `indeterminate` for the given reason, and has lost no file. Dropping a
//! monitor kills it, as a crash would.
//!
//! `suite.each_source` repeats a test with each source of death reports (eBPF, pidfd, inotify and
//! so on). Its first argument says whether the test's deaths show as an exit or a close.
//! `suite.only` runs a test with just the named source.

use std::{fs, io::Write, path::PathBuf};

use presenced_testkit::{Op, sandbox::names_in, wait_for, wait_until};
use serde_json::json;

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.each_source(EITHER, a_restart_keeps_generations_and_repeats_no_ending);
    suite.once(a_crash_between_retraction_and_logging_loses_no_ending);
    suite.once(a_successors_files_hidden_at_a_crash_are_restored);
    suite.once(a_session_of_an_earlier_boot_is_found_dead);
    suite.once(torn_last_lines_are_mended);
    suite.once(an_event_that_missed_the_log_is_recovered);
    suite.once(a_newer_format_is_refused_by_name);
    suite.each_source(EITHER, a_full_disk_leaves_a_gap_and_reaping_goes_on);
    suite.once(the_log_rotates_and_since_reads_across);
    suite.once(the_log_rotates_in_a_state_directory_that_is_named_relatively);
    suite.once(a_second_monitor_is_refused);
    suite.only(Mode::EbpfExit, an_overflow_of_the_ring_misses_nothing);
    suite.once(an_overflow_of_inotify_misses_nothing);
}

fn rewrite(path: PathBuf, change: impl FnOnce(String) -> String) {
    fs::write(&path, change(fs::read_to_string(&path).unwrap())).unwrap();
}

/// Asserts that each logged event has a higher number than the one before it.
pub fn assert_seq_only_rises(world: &World) {
    let numbers: Vec<_> = world.log().iter().map(|event| event["seq"].as_u64().unwrap()).collect();
    assert!(numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
}

fn a_restart_keeps_generations_and_repeats_no_ending(world: World) {
    let config = format!("{REG}protected = ['before']");
    let monitor = world.start(&config);
    let [live, before, meanwhile] = ["live", "before", "meanwhile"].map(|id| {
        let server = world.serve(id);
        world.expect_alive(id, &server);
        server
    });
    before.kill();
    world.expect(json!({ "type": "kept", "id": "before", "kind": "socket" }));
    let generation = monitor.sessions()[0]["generation"].clone();
    drop(monitor);
    meanwhile.kill();
    let monitor = world.start(&config);
    assert_eq!(world.expect_reclaimed("meanwhile", "found-dead")["pid"], meanwhile.pid);
    assert_eq!(world.expect_unharmed(&monitor, "live", None)["generation"], generation);
    assert_eq!((world.events("alive", "live").len(), world.events("dead", "before").len()), (1, 1));
    live.kill();
    world.expect_reclaimed("live", "process-exit");
    assert_seq_only_rises(&world);
}

fn a_crash_between_retraction_and_logging_loses_no_ending(world: World) {
    let monitor = world.start(&format!("{REG}companions = ['{{stem}}.html']"));
    let mut server = world.serve("a");
    world.expect_alive("a", &server);
    let files = ["events.jsonl", "sessions.jsonl"].map(|name| world.state().join(name));
    let before = files.each_ref().map(|path| fs::read(path).unwrap());
    server.run(Op::Close);
    let hidden = wait_for("the retraction", || {
        names_in(&world.path("reg")).into_iter().find(|name| name.starts_with(".a.json"))
    });
    // A second link keeps the hidden record, however slow we are.
    fs::hard_link(world.path("reg").join(&hidden), world.path("saved")).unwrap();
    drop(monitor);
    fs::rename(world.path("saved"), world.path("reg").join(&hidden)).unwrap();
    // Putting the old state files back makes it look as if the crash came before the death was
    // stored.
    for (path, content) in files.iter().zip(before) {
        fs::write(path, content).unwrap();
    }
    fs::write(world.path("reg/a.html"), "").unwrap();
    // These files make the scan slow to find the hidden record.
    let clutter = || (0..5000).map(|n| world.path(format!("reg/{n}")));
    for path in clutter() {
        fs::hard_link(world.path("reg/a.html"), path).unwrap();
    }
    let _monitor = world.start(&format!("{REG}companions = ['{{stem}}.html']"));
    world.expect_reclaimed("a", "found-dead");
    for path in clutter() {
        fs::remove_file(path).unwrap();
    }
    world.expect_only("reg", &[]);
}

fn a_successors_files_hidden_at_a_crash_are_restored(world: World) {
    // This gives a file the hidden name that the monitor would: `r` marks a record, and `s` a
    // socket.
    let hide = |name: &str, kind: char| {
        let hidden = world.path(format!("reg/.{name}.presenced-{kind}{:024x}", 1));
        fs::rename(world.path("reg").join(name), &hidden).map(|()| hidden).unwrap()
    };
    let _restored = world.serve("a");
    let detached = world.announce("b");
    dead_socket(&world.socket("dead"));
    hide("a.json", 'r');
    hide("a.sock", 's');
    let once = hide("dead.sock", 's');
    hide(once.file_name().unwrap().to_str().unwrap(), 's');
    let hidden = hide("b.json", 'r');
    // The hidden `b.json` cannot be put back, because another record now has its name.
    let _successor = world.announce("b");
    let monitor = world.start(REG);
    world.expect_unharmed(&monitor, "a", None);
    world.expect(json!({ "type": "kept", "reason": "detached", "path": hidden }));
    assert!(hidden.exists());
    detached.kill();
    world.expect_only("reg", &["a.json", "a.sock", "b.json"]);
}

fn a_session_of_an_earlier_boot_is_found_dead(world: World) {
    // The process stands for one that has the same pid in this boot, and even the same start time.
    let _same_pid = world.announce("a");
    world.start(REG).stop();
    // This changes the stored id of the boot in which the owner ran.
    rewrite(world.state().join("sessions.jsonl"), |text| {
        let (before, after) = text.split_once("\"boot\":").unwrap();
        format!("{before}\"boot\":1{}", after.trim_start_matches(|c: char| c.is_ascii_digit()))
    });
    let _monitor = world.start(REG);
    world.expect_reclaimed("a", "found-dead");
}

fn torn_last_lines_are_mended(world: World) {
    let _server = world.serve("a");
    let generation = world.start(REG).sessions()[0]["generation"].clone();
    for name in ["events.jsonl", "sessions.jsonl"] {
        fs::File::options()
            .append(true)
            .open(world.state().join(name))
            .unwrap()
            .write_all(b"{\"v\":1,\"seq\":9")
            .unwrap();
    }
    assert_eq!(
        world.cli(&["events", "--json", "--state-dir", "run/state"]).says(0, &[]).lines().len(),
        2
    );
    let monitor = world.start(REG);
    assert_eq!(monitor.sessions()[0]["generation"], generation);
    assert_eq!(monitor.open("GET", "/v1/events", "").collect::<Vec<_>>(), world.log());
    assert_eq!(world.count(json!({ "type": "started" })), 2);
}

fn an_event_that_missed_the_log_is_recovered(world: World) {
    let _server = world.serve("a");
    drop(world.start(REG));
    let logged = world.log();
    rewrite(world.state().join("events.jsonl"), |text| {
        text.split_inclusive('\n').next().unwrap().to_owned()
    });
    let _monitor = world.start(REG);
    assert_eq!(world.log()[..2], logged);
}

fn a_newer_format_is_refused_by_name(world: World) {
    world.start(REG).stop();
    for name in ["events.jsonl", "sessions.jsonl", "sequence.json"] {
        let path = world.state().join(name);
        let original = fs::read_to_string(&path).unwrap();
        let newer = original.replace("\"v\":1", "\"v\":2");
        fs::write(&path, &newer).unwrap();
        world.cli(&["run", "reg", "--state-dir", "run/state"]).says(1, &[name, "format version 2"]);
        assert_eq!(fs::read_to_string(&path).unwrap(), newer);
        fs::write(&path, original).unwrap();
    }
}

fn a_full_disk_leaves_a_gap_and_reaping_goes_on(mut world: World) {
    world.mount("tmpfs", "tmpfs", &world.state(), c"size=256k,mode=700");
    let monitor = world.start(REG);
    let live = world.serve("live");
    let generation = world.expect_alive("live", &live)["generation"].clone();
    let mut follower = monitor.open("GET", "/v1/events?follow=true&type=dead", "");
    assert!(fs::write(world.state().join("filler"), vec![0; 1 << 20]).is_err());
    for n in 0..12 {
        let id = n.to_string();
        let server = world.serve(&n.to_string());
        assert_eq!(monitor.get(&format!("/v1/sessions/reg/{id}"))["state"], "alive");
        server.kill();
        world.expect_gone(&[world.record(&id), world.socket(&id)]);
        assert_eq!(follower.next().unwrap()["id"], id);
    }
    assert_eq!(monitor.open("GET", "/v1/events", "").last().unwrap()["type"], "gap");
    fs::remove_file(world.state().join("filler")).unwrap();
    assert!(world.expect(json!({ "type": "gap" }))["lost"].as_u64() > Some(0));
    drop(monitor);
    let monitor = world.start(REG);
    assert_eq!(
        monitor.sessions().iter().map(|session| &session["generation"]).collect::<Vec<_>>(),
        [&generation]
    );
    assert_eq!(world.count(json!({ "type": "withdrawn" })), 0);
    assert_seq_only_rises(&world);
}

fn the_log_rotates_and_since_reads_across(world: World) {
    let _server = world.serve("live");
    let config = format!("limits.log_bytes = 16384\n{REG}");
    let generation = world.start(&config).sessions()[0]["generation"].clone();
    for n in 0..200 {
        dead_socket(&world.socket(&n.to_string()));
    }
    let monitor = world.start(&config);
    let kept = world.log();
    let files = names_in(&world.state()).into_iter().filter(|name| name.starts_with("events"));
    let sizes: Vec<_> =
        files.map(|name| fs::metadata(world.state().join(name)).unwrap().len()).collect();
    assert!(sizes.len() == 4 && sizes.iter().sum::<u64>() <= 16384, "{sizes:?}");
    assert_eq!(monitor.open("GET", "/v1/events?since=0", "").collect::<Vec<_>>(), kept);
    assert_eq!(
        monitor
            .open("GET", &format!("/v1/events?since={}", kept[3]["seq"]), "")
            .collect::<Vec<_>>(),
        kept[4..]
    );
    assert_eq!(monitor.call("GET", "/v1/events?since=1", "").0, 410);
    assert_eq!(monitor.call("GET", "/v1/events?since=9007199254740991", "").0, 410);
    assert_eq!(monitor.sessions()[0]["generation"], generation);
}

fn the_log_rotates_in_a_state_directory_that_is_named_relatively(world: World) {
    for n in 0..100 {
        dead_socket(&world.socket(&n.to_string()));
    }
    world.write_config(&format!("limits.log_bytes = 16384\n{REG}"));
    let arguments = ["run", "--config", "config.toml", "--state-dir", "run/state"];
    let _monitor = presenced_testkit::actor::Process::spawn(
        world.presenced().args(arguments).stderr(std::process::Stdio::null()),
    );
    world.expect_only("reg", &[]);
    assert_eq!(world.cli(&["status", "--json"]).lines()[0]["drops"]["log"], 0);
    assert!(world.state().join("events.jsonl.1").exists());
}

fn a_second_monitor_is_refused(world: World) {
    let monitor = world.start(REG);
    world.cli(&["run", "reg", "--state-dir", "run/other"]).says(1, &["run/api", "another monitor"]);
    world
        .cli(&["run", "reg", "--state-dir", "run/state", "--socket", "run/second"])
        .says(1, &["run/state", "another monitor"]);
    let _foreign = listener(&world.path("run/foreign"));
    world
        .cli(&["run", "reg", "--state-dir", "run/other", "--socket", "run/foreign"])
        .says(1, &["another program"]);
    assert!(world.path("run/foreign").exists());
    assert_eq!(monitor.open("GET", "/v1/events", "").count(), 1);
}

fn an_overflow_of_the_ring_misses_nothing(world: World) {
    let monitor = world.start(&format!("limits.ring_bytes = 4096\n{REG}"));
    let mut parent = world.actor();
    let servers: Vec<_> = (0..80).map(|n| world.serve_by(parent.fork(), &n.to_string())).collect();
    wait_until("all to be listed", || monitor.sessions().len() == servers.len());
    monitor.process.freeze();
    for server in &servers {
        server.kill();
    }
    monitor.process.thaw();
    world.expect_only("reg", &[]);
    let with_sender =
        json!({ "type": "dead", "exit": { "sender": { "pid": std::process::id() } } });
    assert_eq!(world.count(with_sender), servers.len());
    assert!(monitor.get("/v1/status")["drops"]["ring"].as_u64() > Some(0));
}

fn an_overflow_of_inotify_misses_nothing(world: World) {
    let length: usize = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    let withdrawn = world.announce("withdrawn");
    let noise = ["reg/x", "reg/y"].map(|name| world.path(name));
    let monitor = world.start(REG);
    monitor.process.freeze();
    let noise = noise.map(|path| fs::File::create(path).unwrap());
    // The writes alternate between two files, because inotify merges equal events that are
    // adjacent.
    for n in 0..=length {
        (&noise[n % 2]).write_all(b".").unwrap();
    }
    world.leave_dead_files("dead");
    let live = world.serve("live");
    fs::remove_file(world.record("withdrawn")).unwrap();
    monitor.process.thaw();
    world.expect_reclaimed("dead", "found-dead");
    world.expect_alive("live", &live);
    world.expect(json!({ "type": "withdrawn", "pid": withdrawn.pid }));
    assert_eq!(monitor.get("/v1/status")["drops"]["inotify"], 1);
}
