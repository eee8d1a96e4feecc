//! Tests `run --log-events`, which sends events to journald, or to standard error if there is none.
//! Each test mounts a /run of its own and plays journald there, so that the real one gets nothing.
//!
//! An ending is the one `dead` or `withdrawn` event that a session gets.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record. `leave_dead_files` leaves the files of a killed
//! server.

use std::{collections::HashMap, fs, os::unix::net::UnixDatagram, path::Path};

use presenced_testkit::{Monitor, Op, patience};
use serde_json::json;

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(journald_gets_each_ending_with_fields_and_a_priority);
    suite.once(journald_gets_a_caught_signal_and_the_orphans);
    suite.once(with_no_journald_events_go_to_standard_error);
    suite.once(a_journald_that_does_not_read_delays_no_death);
}

fn with_private_run(mut world: World) -> World {
    world.mount("tmpfs", "tmpfs", Path::new("/run"), c"mode=755");
    world
}

fn journald() -> UnixDatagram {
    fs::create_dir_all("/run/systemd/journal").unwrap();
    let socket = UnixDatagram::bind("/run/systemd/journal/socket").unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    socket
}

fn start(world: &World) -> Monitor {
    let config = format!("{REG}fields = {{ task = '/task' }}");
    world.start_with(world.presenced(), &config, &["--log-events"])
}

/// Receives one entry, and returns its fields. It fails if a record's text has injected a second
/// field of the same name.
fn next_entry(journald: &UnixDatagram) -> HashMap<String, String> {
    let mut bytes = vec![0; 1 << 16];
    let length = journald.recv(&mut bytes).unwrap();
    let mut entry = HashMap::new();
    for line in str::from_utf8(&bytes[..length]).unwrap().lines() {
        let (name, value) = line.split_once('=').unwrap();
        assert_eq!(entry.insert(name.to_owned(), value.to_owned()), None, "{name} is there twice");
    }
    entry
}

fn journald_gets_each_ending_with_fields_and_a_priority(world: World) {
    let world = with_private_run(world);
    let journald = journald();
    let monitor = start(&world);
    for (id, end, priority, outcome) in [
        ("a", Op::Crash, "3", "crashed"),
        ("b", Op::Exit(1), "4", "failed"),
        ("c\nPRIORITY=0", Op::Exit(0), "6", "clean"),
    ] {
        let mut owner = world.actor();
        owner.publish(&world.record(id), json!({ "pid": owner.pid, "task": "x\nPRIORITY=0" }));
        world.expect_alive(id, &owner);
        owner.tell(&end);
        let entry = next_entry(&journald);
        let fields = ["PRIORITY", "PRESENCED_OUTCOME", "PRESENCED_PID", "SYSLOG_IDENTIFIER"];
        assert_eq!(
            fields.map(|name| &*entry[name]),
            [priority, outcome, &owner.pid.to_string(), "presenced"]
        );
        assert!(entry["MESSAGE"].starts_with(&format!("dead reg/{}", entry["PRESENCED_ID"])));
        assert_eq!(entry["PRESENCED_META"], r#"{"task":"x\nPRIORITY=0"}"#);
    }
    let _doubtful = world.serve("d");
    monitor.get("/v1/sessions/reg/d");
    fs::remove_file(world.socket("d")).unwrap();
    let entry = next_entry(&journald);
    assert_eq!([&entry["PRIORITY"], &entry["PRESENCED_REASON"]], ["5", "endpoint-missing"]);
    assert!(!monitor.stderr().contains("dead reg/"));
}

fn journald_gets_a_caught_signal_and_the_orphans(world: World) {
    need_source("ebpf-exit");
    let world = with_private_run(world);
    let journald = journald();
    let _monitor = world.start_with(world.presenced(), crate::trees::TREES, &["--log-events"]);
    let mut owner = world.announce("a");
    world.expect_alive("a", &owner);
    let mut child = owner.spawn(&world.actor_named("tool"), &["SECRET"], true);
    owner.run(Op::ExitOn(libc::SIGTERM));
    child.run(Op::Signal(owner.pid, libc::SIGTERM));

    let dead = next_entry(&journald);
    assert_eq!(dead["PRESENCED_AFTER_SIGNAL"], "SIGTERM");
    assert_eq!(dead["PRESENCED_SENDER_PID"], child.pid.to_string());
    assert_eq!(dead["PRESENCED_SENDER_SESSION"], "reg/a");
    let orphans = next_entry(&journald);
    assert_eq!((&*orphans["PRIORITY"], &*orphans["PRESENCED_ORPHANS"]), ("4", "1"));
    assert!(orphans["MESSAGE"].contains("left 1 process"), "{orphans:?}");
    assert!(!format!("{orphans:?}").contains("SECRET"));
}

fn with_no_journald_events_go_to_standard_error(world: World) {
    let world = with_private_run(world);
    // The first monitor has no `--log-events`, so it must log nothing about the session `quiet`.
    for (id, monitor) in
        [("quiet", World::start as fn(&World, &str) -> Monitor), ("a", |world, _| start(world))]
    {
        world.leave_dead_files(id);
        monitor(&world, REG).stop();
    }
    let said = fs::read_to_string(world.path("monitor.log")).unwrap();
    assert!(said.contains("dead reg/a found dead") && !said.contains("quiet"), "{said}");
}

fn a_journald_that_does_not_read_delays_no_death(world: World) {
    let world = with_private_run(world);
    let _journald = journald();
    let monitor = start(&world);
    let dead_record = json!({ "pid": world.dead_pid() }).to_string();
    // This is more than the socket's queue and buffer can hold.
    for n in 0..1000 {
        fs::write(world.record(&n.to_string()), &dead_record).unwrap();
    }
    world.expect_only("reg", &[]);
    monitor.stop();
}
