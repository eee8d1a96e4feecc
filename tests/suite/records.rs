//! Tests how the monitor reads records that are untidy, broken, or not sessions at all. It must
//! leave alone any file that it does not understand, and never repeat its content.
//!
//! A record's start time, in clock ticks since boot, tells its owner from a later process with the
//! same pid. A value in another unit must never make a living owner look dead.
//!
//! A session's generation is a number that tells it from earlier sessions with the same id.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `announce` starts one whose record has only its pid. `leave_dead_files` leaves the files of a
//! killed server. `expect_unharmed` asserts that a session is alive, or `indeterminate` for the
//! given reason, and has lost no file.
//!
//! `suite.each_source` repeats a test with each source of death reports (eBPF, pidfd, inotify and
//! so on). Its first argument says whether the test's deaths show as an exit or a close.
//! `suite.polled` runs a test with the monitor's periodic check on.

use std::{
    fs,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use presenced_testkit::Op;
use rustix::fs::{CWD, FileType, Mode as Permissions, mknodat};
use serde_json::{Value, json};

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.each_source(EITHER, broken_files_are_left_alone_and_reported_once);
    suite.once(untidy_records_read_like_clean_ones);
    suite.polled(a_unix_url_is_the_path_that_it_names);
    suite.once(any_other_url_is_no_endpoint);
    suite.once(pidfiles_work_and_postmaster_pid_is_not_one);
    suite.once(a_rewrite_that_keeps_the_owner_keeps_the_generation);
    suite.once(a_record_that_is_half_written_as_its_owner_dies_stays);
    suite.once(one_id_can_have_several_records);
    suite.once(hostile_text_stays_text);
    suite.once(a_record_that_never_stops_changing_hurts_no_one);
    suite.once(a_dead_record_does_not_revive_with_its_pid);
    suite.once(a_value_that_cannot_be_a_start_time_makes_the_record_unreadable);
    suite.once(a_value_that_may_not_be_a_start_time_rules_out_no_process);
    suite.once(a_start_time_from_a_longer_earlier_boot_is_found_dead);
    suite.once(a_stored_death_that_rests_on_a_unix_time_is_judged_again);
}

fn broken_files_are_left_alone_and_reported_once(world: World) {
    let pid = world.dead_pid();
    let files = [
        ("empty", String::new()),
        ("half", format!(r#"{{"token":"SECRET","pid":{pid}"#)),
        ("huge", json!({ "pid": pid, "padding": "x".repeat(300_000) }).to_string()),
        ("deep", format!(r#"{{"pid":{pid},"x":{}{}}}"#, "[".repeat(200), "]".repeat(200))),
        ("newer", json!({ "version": 2, "pid": pid }).to_string()),
        ("idle", json!({ "token": "SECRET" }).to_string()),
        ("zero", json!({ "pid": 0 }).to_string()),
        ("negative", json!({ "pid": -1 }).to_string()),
        ("wordy", json!({ "pid": "SECRET" }).to_string()),
    ];
    for (id, content) in &files {
        fs::write(world.record(id), content).unwrap();
    }
    mknodat(CWD, world.record("fifo"), FileType::Fifo, Permissions::RWXU, 0).unwrap();
    std::os::unix::fs::symlink(world.record("newer"), world.record("link")).unwrap();
    fs::create_dir(world.record("directory")).unwrap();
    fs::write(world.socket("regular"), "").unwrap();
    world.leave_dead_files("neighbour");
    let monitor = world.start(&format!("{REG}supported = {{ '/version' = [1] }}"));
    world.expect_reclaimed("neighbour", "found-dead");

    let ids = files.iter().map(|(id, _)| *id).chain(["fifo", "link", "directory"]);
    for path in ids.map(|id| world.record(id)).chain([world.socket("regular")]) {
        let report = json!({ "type": "kept", "reason": "unreadable", "path": path });
        world.expect(report.clone());
        monitor.get(&format!("/v1/explain?path={}", path.display()));
        assert_eq!(world.count(report), 1);
        assert!(path.symlink_metadata().is_ok());
    }
    assert!(monitor.sessions().is_empty());
    assert!(!format!("{:?}{}", world.log(), monitor.stderr()).contains("SECRET"));
}

fn untidy_records_read_like_clean_ones(world: World) {
    let owner = world.actor();
    let pid = owner.pid;
    let forms = [
        format!("{{\r\n  \"pid\": {pid}\r\n}}\r\n").into_bytes(),
        format!("\u{feff}{{\"pid\":{pid}}}\n\n").into_bytes(),
        format!(r#"{{"pid":" {pid} ","endpoint":""}}"#).into_bytes(),
        format!(r#"{{"pid":{pid}.0,"endpoint":"relative.sock"}}"#).into_bytes(),
        [format!(r#"{{"pid":{pid},"endpoint":null,"name":"caf"#).as_bytes(), b"\xe9\"}"].concat(),
    ];
    for (n, form) in forms.iter().enumerate() {
        fs::write(world.record(&n.to_string()), form).unwrap();
    }
    let sessions = world.start(REG).sessions();
    assert_eq!(sessions.len(), forms.len());
    for session in &sessions {
        assert_fits(session, json!({ "state": "alive", "pid": pid, "endpoint": null }));
    }
}

fn a_unix_url_is_the_path_that_it_names(world: World) {
    let monitor = world.start(REG);
    for (id, scheme) in [("long", "unix://"), ("short", "unix:")] {
        let mut launcher = world.actor();
        let url = format!("{scheme}{}", world.socket(id).display());
        launcher.listen(&world.socket(id));
        launcher.publish(&world.record(id), json!({ "pid": launcher.pid, "endpoint": url }));
        let alive = world.expect_alive(id, &launcher);
        let child = launcher.fork();
        launcher.exit(0);
        world.expect_unharmed(&monitor, id, Some("socket-outlived-owner"));
        assert_fits(&alive, json!({ "endpoint": world.socket(id) }));
        child.kill();
        world.expect_reclaimed(id, "process-exit");
    }
}

fn any_other_url_is_no_endpoint(world: World) {
    let mut owner = world.actor();
    let socket = world.shared_dir("elsewhere").join("a.sock");
    dead_socket(&socket);
    let prefixes = ["ws://127.0.0.1:1", "http://localhost", "file://", "unixgram://", "unix:."];
    for (n, prefix) in prefixes.iter().enumerate() {
        let url = format!("{prefix}{}", socket.display());
        owner.publish(&world.record(&n.to_string()), json!({ "pid": owner.pid, "endpoint": url }));
    }
    let _monitor = world.start(REG);
    assert_eq!(world.count(json!({ "type": "alive", "endpoint": null })), prefixes.len());
    owner.kill();
    world.expect_only("reg", &[]);
    assert!(socket.exists());
}

fn pidfiles_work_and_postmaster_pid_is_not_one(world: World) {
    let daemon = world.actor();
    let dead = world.dead_pid();
    fs::write(world.path("reg/live.pid"), format!("{}\r\n", daemon.pid)).unwrap();
    fs::write(world.path("reg/dead.pid"), format!("   {dead}\n")).unwrap();
    fs::write(
        world.path("reg/postmaster.pid"),
        format!("{dead}\n/var/lib/postgresql\n1780000000\n5432\n"),
    )
    .unwrap();
    let _monitor =
        world.start("[[registry]]\nname = 'reg'\nrecords = ['@/reg/*.pid']\nformat = 'pidfile'");
    world.expect_alive("live", &daemon);
    daemon.kill();
    world.expect_only("reg", &["postmaster.pid"]);
    world.expect(json!({ "reason": "unreadable", "path": world.path("reg/postmaster.pid") }));
}

fn a_rewrite_that_keeps_the_owner_keeps_the_generation(world: World) {
    let monitor = world.start(REG);
    let mut owner = world.announce("a");
    let generation = world.expect_alive("a", &owner)["generation"].clone();
    owner.publish(&world.record("a"), json!({ "pid": owner.pid, "heartbeat": 1 }));
    assert_eq!(world.expect_unharmed(&monitor, "a", None)["generation"], generation);
    let other = world.announce("a");
    assert_eq!(world.expect_alive("a", &other)["predecessor"], generation);
    world.expect(json!({ "type": "withdrawn", "reason": "replaced", "generation": generation }));
}

fn a_record_that_is_half_written_as_its_owner_dies_stays(world: World) {
    let _monitor = world.start(REG);
    let owner = world.announce("a");
    world.expect_alive("a", &owner);
    fs::write(world.record("a"), "{\"pi").unwrap();
    owner.kill();
    world.expect(json!({ "type": "dead", "id": "a" }));
    world.expect(json!({ "type": "kept", "id": "a", "reason": "unreadable" }));
    assert_eq!(fs::read_to_string(world.record("a")).unwrap(), "{\"pi");
}

fn one_id_can_have_several_records(world: World) {
    let monitor = world.start(&format!("{REG}id = '/name'\nreap = false"));
    let [older, newer] = ["one", "two"].map(|file| {
        let mut owner = world.actor();
        owner.publish(&world.record(file), json!({ "name": "a/b c", "pid": owner.pid }));
        world.expect_alive("a/b c", &owner);
        owner
    });
    assert_eq!(monitor.get("/v1/sessions/reg/a%2Fb%20c")["pid"], newer.pid);
    newer.kill();
    assert_fits(
        &monitor.get("/v1/sessions/reg/a%2Fb%20c"),
        json!({ "pid": older.pid, "state": "alive" }),
    );
    world.cli(&["check", "reg/a/b c"]).says(0, &["alive"]);
}

/// The process's name and the file's name have terminal escapes, newlines and invalid UTF-8. No
/// command may print them raw.
fn hostile_text_stays_text(world: World) {
    use std::os::unix::ffi::OsStrExt;
    let mut owner = world.actor();
    owner.run(presenced_testkit::Op::Name(b"\x1b[31m\n) \xff\xc2\x9b".to_vec()));
    let record = world
        .path("reg")
        .join(std::ffi::OsStr::from_bytes(b"a\n\x1b]0;x\x07\t\xff\xe2\x80\xae%41.json"));
    fs::write(&record, json!({ "pid": owner.pid }).to_string()).unwrap();
    let monitor = world.start(REG);
    let generation = monitor.sessions()[0]["generation"].clone();
    monitor.stop();
    let monitor = world.start(REG);
    assert_eq!(monitor.sessions()[0]["generation"], generation);
    let mut outputs = vec![world.cli(&["list"]).out, world.cli(&["list", "--json"]).out];
    assert_eq!(outputs[0].lines().count(), 2);
    outputs.push(Ran::of(world.presenced().arg("explain").arg(&record)).says(0, &["is alive"]).out);
    owner.kill();
    world.expect(json!({ "type": "removed", "generation": generation }));
    assert!(!record.exists());
    outputs.extend([world.cli(&["events"]).out, world.cli(&["events", "--json"]).out]);
    assert_eq!(outputs[3].lines().count(), world.log().len());
    for output in outputs {
        assert!(
            !output.contains(|c: char| (c.is_control() && c != '\n') || c == '\u{202e}'),
            "{output:?}"
        );
    }
}

fn a_record_that_never_stops_changing_hurts_no_one(world: World) {
    use std::os::unix::fs::FileExt;
    let monitor = world.start(&format!("{REG}id = '/id'"));
    let owner = world.actor();
    let file = fs::File::create(world.record("a")).unwrap();
    let write = |n: u32| {
        file.write_all_at(format!(r#"{{"pid":{},"id":"{n:07}"}}"#, owner.pid).as_bytes(), 0)
            .unwrap()
    };
    for n in 0..=50_000 {
        write(n);
    }
    world.expect_alive("0050000", &owner);
    assert_eq!(monitor.sessions().len(), 1);
}

fn a_dead_record_does_not_revive_with_its_pid(world: World) {
    need_root();
    // The actor is dropped at once, which leaves the record of a dead process.
    let pid = world.announce("a").pid;
    let mut parent = world.actor();
    let config = format!("{REG}reap = false");
    world.start(&config).stop();
    let _process_with_same_pid = parent.fork_as(pid).expect("the pid is free");
    assert_eq!(world.start(&config).get("/v1/sessions/reg/a")["state"], "dead");
    assert_eq!(world.count(json!({ "type": "dead" })), 1);
}

const WITH_START: &str = "start_time = '/start'\n";

fn unix_time() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn uptime() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Boottime).try_into().unwrap()
}

fn write_with_start(world: &World, id: &str, pid: u32, start: impl Into<Value>) {
    fs::write(world.record(id), json!({ "pid": pid, "start": start.into() }).to_string()).unwrap();
}

fn backdate_to_before_boot(world: &World, id: &str) {
    let written = SystemTime::now() - uptime() - Duration::from_secs(3600);
    fs::File::open(world.record(id)).unwrap().set_modified(written).unwrap();
}

fn a_value_that_cannot_be_a_start_time_makes_the_record_unreadable(world: World) {
    let now = unix_time();
    if uptime() > Duration::from_secs(200 * 86_400) {
        skip("short-uptime", "Unix seconds may be a start time on a host that is up for so long");
    }
    let owner = world.actor();
    write_with_start(&world, "seconds", owner.pid, now);
    write_with_start(&world, "millis", owner.pid, now * 1000);
    write_with_start(&world, "fraction", owner.pid, now as f64 + 0.5);
    write_with_start(&world, "quoted", owner.pid, now.to_string());
    fs::write(world.path("reg/text.state"), format!("{} {now}\n", owner.pid)).unwrap();
    let monitor = world.start(&format!(
        "{REG}{WITH_START}
        [[registry]]\nname = 'text'\nrecords = ['@/reg/*.state']\nformat = 'text'
        pattern = '(?<pid>.+) (?<start_time>.+)'"
    ));
    let names = ["fraction.json", "millis.json", "quoted.json", "seconds.json", "text.state"];
    for name in names {
        let path = world.path("reg").join(name);
        world.expect(json!({ "type": "kept", "reason": "unreadable", "path": path }));
    }
    assert!(monitor.sessions().is_empty());
    world.expect_only("reg", &names);
    world.cli(&["doctor", "--config", "config.toml"]).says(
        1,
        &[
            "fail  registry reg: `start_time` makes 4 unreadable",
            "fail  registry text: `start_time` makes 1 unreadable",
            "seconds.json: /start is not a start time in clock ticks since boot: it is a Unix time",
            "it is too large, like a Unix time in milliseconds",
            "it is not a whole number",
        ],
    );
}

fn a_value_that_may_not_be_a_start_time_rules_out_no_process(world: World) {
    let owner = world.actor();
    write_with_start(&world, "zero", owner.pid, 0);
    write_with_start(&world, "future", owner.pid, (uptime().as_secs() + 3600) * 100);
    // This is how Unix seconds look once the clock has been set forward.
    write_with_start(&world, "stepped", owner.pid, unix_time());
    backdate_to_before_boot(&world, "stepped");
    let monitor = world.start(&format!("{REG}{WITH_START}"));
    world.expect_unharmed(&monitor, "zero", None);
    world.expect_unharmed(&monitor, "future", None);
    world.expect_unharmed(&monitor, "stepped", Some("pid-reused"));
    world.cli(&["doctor", "--config", "config.toml"]).says(0, &["may be a Unix time"]);
    owner.kill();
    world.expect_reclaimed("zero", "process-exit");
    world.expect_reclaimed("future", "process-exit");
}

fn a_start_time_from_a_longer_earlier_boot_is_found_dead(world: World) {
    let stranger = world.actor();
    write_with_start(&world, "a", stranger.pid, (uptime().as_secs() + 3600) * 100);
    backdate_to_before_boot(&world, "a");
    let _monitor = world.start(&format!("{REG}{WITH_START}"));
    world.expect_reclaimed("a", "found-dead");
}

fn a_stored_death_that_rests_on_a_unix_time_is_judged_again(world: World) {
    // This stores what an earlier release did: the session was found dead, and its record was kept.
    let mut owner = world.actor();
    let wrong_start = owner.run(Op::StartTime) - 1;
    write_with_start(&world, "a", owner.pid, wrong_start);
    let monitor = world.start(&format!("{REG}{WITH_START}reap = false"));
    world.expect(json!({ "type": "dead", "id": "a", "reason": "found-dead" }));
    monitor.stop();
    let path = world.state().join("sessions.jsonl");
    let stored = fs::read_to_string(&path).unwrap();
    let field = |start| format!("\"named_start\":{start}");
    assert!(stored.contains(&field(wrong_start)));
    fs::write(&path, stored.replace(&field(wrong_start), &field(unix_time()))).unwrap();

    // The operator has since removed `start_time`, as `doctor` advises.
    let _monitor = world.start(REG);
    world.expect_alive("a", &owner);
    assert_eq!(world.count(json!({ "type": "removed" })), 0);
}
