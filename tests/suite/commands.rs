//! Tests the command line as a person or a script uses it: what each command prints, its exit code,
//! and how it explains bad input. `says` asserts an exit code and some phrases of the output.
//!
//! An ending is the one `dead` or `withdrawn` event that a session gets.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record. `leave_dead_files` leaves the files of a killed
//! server. Dropping a monitor kills it, as a crash would.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use presenced_testkit::{actor::Process, wait_until};
use serde_json::{Value, json};

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(a_directory_is_a_registry);
    suite.once(check_answers_by_its_exit_code);
    suite.once(bad_input_names_its_cause_and_removes_nothing);
    suite.once(a_source_that_is_asked_for_must_start);
    suite.once(sweep_reports_what_it_did_and_left);
    suite.once(sweep_fails_if_a_removal_does);
    suite.once(events_can_be_filtered_and_read_offline);
    suite.once(following_rides_out_a_restart);
    suite.once(a_closed_pipe_is_no_error);
    suite.once(explain_says_why_a_file_is_there);
    suite.once(the_service_manager_is_told);
}

fn a_directory_is_a_registry(world: World) {
    let server = world.serve("a");
    let mut monitor = Process::spawn(
        world.presenced().args(["run", "reg/", "--state-dir", "run/state"]).stderr(Stdio::null()),
    );
    wait_until("the monitor", || world.cli(&["status"]).code == Some(0));
    world.cli(&["list"]).says(0, &["SESSION", "reg/a", "alive", &server.pid.to_string()]);
    assert_eq!(world.cli(&["list", "--json", "--state", "dead"]).lines()[0]["sessions"], json!([]));
    assert_eq!(world.cli(&["status", "--json"]).lines()[0]["registries"]["reg"]["alive"], 1);
    world.cli(&["list", "--registry", "nope"]).says(2, &["no registry `nope`"]);
    server.kill();
    world.expect_reclaimed("a", "process-exit");
    monitor.signal(rustix::process::Signal::TERM);
    assert_eq!(monitor.exit_code(), Some(0));
    assert_eq!(
        fs::read_dir(world.path("reg")).unwrap().count(),
        0,
        "a clean stop leaves nothing hidden"
    );
}

fn check_answers_by_its_exit_code(world: World) {
    world.cli(&["check", "reg/live"]).says(3, &["cannot reach the monitor"]);
    let _live = world.serve("live");
    let _doubtful = world.serve("doubtful");
    fs::remove_file(world.socket("doubtful")).unwrap();
    world.leave_dead_files("dead");
    let _monitor = world.start(REG);
    for (name, code, says) in [
        ("reg/live", 0, "alive"),
        ("reg/dead", 1, "found-dead"),
        ("reg/never", 1, "not known"),
        ("reg/doubtful", 3, "endpoint-missing"),
        ("nope/live", 2, "no registry"),
        ("live", 2, "REGISTRY/ID"),
    ] {
        world.cli(&["check", name]).says(code, &[says]);
    }
}

fn bad_input_names_its_cause_and_removes_nothing(world: World) {
    world.leave_dead_files("a");
    for (config, cause) in [
        (format!("sweep_intervall = '1s'\n{REG}"), "sweep_intervall"),
        (format!("sweep_interval = '0s'\n{REG}"), "sweep_interval"),
        (format!("{REG}grace = 'soon'"), "grace"),
        (format!("{REG}reep = true"), "reep"),
        (format!("{REG}pid = 'pid'"), "not a JSON pointer"),
        (format!("{REG}companions = ['../{{stem}}']"), "companion"),
        (format!("{REG}{REG}"), "two registries are named `reg`"),
        (REG.replace("'reg'", "'local'"), "reserved"),
        (REG.replace("@/reg/*.json", "reg/*.json"), "must start with"),
        (REG.replace("@/reg/*.json", "/."), "must name files"),
        (REG.replace("*.json", "[.json"), "[.json"),
        (format!("{REG}[[registry]]\npreset = 'gentle'"), "unknown preset `gentle`"),
        (format!("{REG}[[registry]]\npreset = 'instar'"), "per project, so it needs `records`"),
        ("[[registry".to_owned(), "line 1"),
    ] {
        world.configure(&config);
        world.cli(&["sweep", "--config", "config.toml"]).says(2, &[cause]);
        world
            .cli(&["run", "--config", "config.toml", "--state-dir", "run/state"])
            .says(2, &[cause]);
    }
    world.cli(&["sweep", "reg", "--config", "absent.toml"]).says(2, &["absent.toml"]);
    world.cli(&["sweep", "reg", "absent"]).says(2, &["absent: no such directory"]);
    world.cli(&["sweep", "reg", "config.toml"]).says(2, &["not a directory"]);
    world
        .cli(&["run", "reg", "--state-dir", "run/state", "--sources", "magic"])
        .says(2, &["magic"]);
    world.cli(&["run", "reg", "--state-dir", "config.toml"]).says(1, &["state directory"]);
    world.expect_only("reg", &["a.json", "a.sock"]);

    // A configuration with a byte order mark and Windows line endings is good input.
    world.configure(&format!("\u{feff}{}", REG.replace('\n', "\r\n")));
    world.cli(&["sweep", "--config", "config.toml"]).says(0, &["removed: 2 files"]);
}

fn a_source_that_is_asked_for_must_start(world: World) {
    need_root();
    world.serve_by(world.actor_of(ALICE), "a").kill();
    let arguments = ["run", "reg", "--state-dir", "run/state", "--sources", "ebpf-exit"];
    Ran::of(world.presenced_as(ALICE).args(arguments))
        .says(1, &["cannot start ebpf-exit: needs root"]);
    world.expect_only("reg", &["a.json", "a.sock"]);
}

fn sweep_reports_what_it_did_and_left(world: World) {
    let _live = world.serve("live");
    let _doubtful = world.serve("doubtful");
    fs::remove_file(world.socket("doubtful")).unwrap();
    world.leave_dead_files("dead");
    world.leave_dead_files("main");
    fs::write(world.record("broken"), "{").unwrap();
    let dry = world
        .cli(&["sweep", "reg", "--dry-run", "--json"])
        .says(0, &["kept: 4 files (4 dry-run)"])
        .lines();
    assert_eq!(
        dry.iter()
            .filter(|event| fits(event, &json!({ "type": "dead", "reason": "found-dead" })))
            .count(),
        2
    );
    world.configure(&format!("{REG}protected = ['main']"));
    world.cli(&["sweep", "--config", "config.toml"]).says(
        0,
        &[
            "scanned: 4 sessions (1 alive, 2 dead, 1 indeterminate)",
            "removed: 2 files (1 record, 1 socket)",
            "kept: 2 files (2 protected)",
            "unreadable: 1",
            "main.sock  protected",
            "broken.json  unreadable",
            "doubtful.json  endpoint-missing",
        ],
    );
    let left = presenced_testkit::sandbox::names_in(&world.path("reg"));
    assert_eq!(
        left,
        ["broken.json", "doubtful.json", "live.json", "live.sock", "main.json", "main.sock"]
    );
}

fn sweep_fails_if_a_removal_does(world: World) {
    world.serve_by(world.actor_of(ALICE), "a").kill();
    // The monitor removes a file with its owner's rights, and Alice may now not write to the
    // directory.
    fs::set_permissions(world.path("reg"), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    world.cli(&["sweep", "reg"]).says(1, &["remove-failed", "Permission denied"]);
    assert!(world.record("a").exists());
}

fn events_can_be_filtered_and_read_offline(world: World) {
    world.leave_dead_files("a");
    world.leave_dead_files("b");
    let monitor = world.start(REG);
    let events = |arguments: &[&str]| {
        world.cli(&[&["events", "--json"], arguments].concat()).says(0, &[]).lines()
    };
    let log = world.log();
    assert_eq!(events(&["--since", "5m"]), log);
    assert_eq!(events(&["--since", "2"]), log[2..]);
    assert_eq!(events(&["--since", log[3]["time"].as_str().unwrap()]), log[3..]);
    assert_eq!(events(&["--since", "2999-01-01"]), [] as [Value; 0]);
    assert_eq!(
        events(&["--registry", "reg", "--id", "b", "--type", "dead"]),
        world.events("dead", "b")
    );
    world.cli(&["events", "--since", "lately"]).says(2, &["lately"]);
    assert!(!world.cli(&["events"]).says(0, &[" dead reg/a found dead\n"]).out.contains('\x1b'));
    monitor.stop();
    assert_eq!(events(&["--state-dir", "run/state"]), world.log());
    assert_eq!(
        events(&["--state-dir", "run/state", "--id", "a", "--type", "dead"]),
        world.events("dead", "a")
    );
    world.cli(&["events", "--state-dir", "home"]).says(2, &["no event log"]);
}

fn following_rides_out_a_restart(world: World) {
    let server = world.serve("a");
    let monitor = world.start(REG);
    let mut follower = Process::spawn(
        world
            .presenced()
            .args(["events", "--follow", "--since", "0", "--json"])
            .stdout(Stdio::piped()),
    );
    let lines = BufReader::new(follower.child.as_mut().unwrap().stdout.take().unwrap()).lines();
    let mut events = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let mut seen: Vec<_> = events.by_ref().take(2).collect();
    drop(monitor);
    server.kill();
    let _monitor = world.start(REG);
    seen.extend(events.take(4));
    assert_eq!(seen, world.log());
}

fn a_closed_pipe_is_no_error(world: World) {
    let _monitor = world.start(REG);
    for command in ["events", "list", "status"] {
        // The reading end is dropped at once, so every write fails with EPIPE.
        let writer = std::io::pipe().unwrap().1;
        assert_eq!(Ran::of(world.presenced().arg(command).stdout(writer)).says(0, &[]).err, "");
    }
}

fn explain_says_why_a_file_is_there(world: World) {
    let server = world.serve("a");
    fs::write(world.record("broken"), "").unwrap();
    world.leave_dead_files("dead");
    world.configure(REG);
    world.cli(&["explain", "reg/dead.sock", "--config", "config.toml"]).says(0, &["found-dead"]);
    assert!(world.socket("dead").exists());
    let _monitor = world.start(REG);
    let running = format!("pid {} is running", server.pid);
    world
        .cli(&["explain", "reg/a.sock"])
        .says(0, &["registry: reg, as a socket", &running, "the session is alive"]);
    world
        .cli(&["explain", "home/../reg/a.json"])
        .says(0, &["as a record", "a socket is bound to it"]);
    world.cli(&["explain", "reg/broken.json"]).says(0, &["left alone: empty [unreadable]"]);
    world.cli(&["explain", "config.toml"]).says(1, &["no registry covers"]);
}

/// The test plays systemd, and receives the monitor's `sd_notify` messages.
fn the_service_manager_is_told(world: World) {
    let manager = std::os::unix::net::UnixDatagram::bind(world.path("run/notify")).unwrap();
    manager.set_read_timeout(Some(presenced_testkit::patience())).unwrap();
    let mut command = world.presenced();
    command.env("NOTIFY_SOCKET", world.path("run/notify")).env("WATCHDOG_USEC", "9000000");
    let monitor = world.start_with(command, REG, &[]);
    let expect_message = |word: &str| {
        let mut buffer = [0; 256];
        wait_until(word, || {
            manager
                .recv(&mut buffer)
                .map(|length| buffer[..length].starts_with(word.as_bytes()))
                .unwrap()
        });
    };
    expect_message("READY=1");
    monitor.process.signal(rustix::process::Signal::HUP);
    for word in ["RELOADING=1", "READY=1", "WATCHDOG=1"] {
        expect_message(word);
    }
    monitor.stop();
    expect_message("STOPPING=1");
}
