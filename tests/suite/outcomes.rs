//! Tests the `outcome` that says how a session's owner ended, such as `clean`, `crashed` or
//! `killed`, and the commands that read it.
//!
//! It is normally part of the `dead` event. If the session ends first, because the owner removes
//! its record or closes its socket, a later `exited` event has it. It must be reported exactly
//! once.
//!
//! A session's generation is a number that tells it from earlier sessions with the same id.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record. `leave_dead_files` leaves the files of a killed
//! server.
//!
//! `suite.each_source` repeats a test with each source of death reports (eBPF, pidfd, inotify and
//! so on). Its first argument says whether the test's deaths show as an exit or a close.
//! `suite.only` runs a test with just the named source.

use std::{fs, process::Stdio};

use presenced_testkit::{Actor, Op, actor::Process, as_user, http, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.each_source(EITHER, each_way_to_end_has_its_outcome);
    suite.each_source(EITHER, an_exit_after_a_withdrawal_is_still_seen);
    suite.each_source(CLOSE, an_exit_after_a_close_is_still_seen);
    suite.once(programs_that_clean_up_as_they_crash_are_seen_to_crash);
    suite.once(a_released_claim_gets_its_owners_outcome);
    suite.once(outcomes_are_filtered_and_summed_up);
    suite.once(wait_gives_the_outcome);
    suite.once(an_outcome_survives_a_restart_and_is_not_repeated);
    suite.only(Mode::EbpfExit, another_users_sender_is_withheld_everywhere);
    suite.once(another_users_exit_is_not_reported);
}

/// Starts a server, and waits until the monitor has found it.
fn watched(world: &World, id: &str) -> Actor {
    let server = world.serve_with_pid(id);
    world.expect_alive(id, &server);
    server
}

/// Starts a server that then removes its record, and keeps running.
fn withdrawn(world: &World, id: &str) -> Actor {
    let mut server = watched(world, id);
    server.run(Op::Unlink(world.record(id)));
    world.expect(json!({ "type": "withdrawn", "id": id, "pid": server.pid }));
    server
}

/// Waits for the one event of this owner's that has an outcome.
#[track_caller]
pub fn outcome_of(world: &World, pid: u32) -> Value {
    let has_outcome = |event: &Value| event["pid"] == pid && event["outcome"].is_string();
    wait_until("an outcome", || world.log().iter().any(has_outcome));
    let mut events: Vec<_> = world.log().into_iter().filter(has_outcome).collect();
    assert_eq!(events.len(), 1, "{events:?}");
    events.remove(0)
}

fn each_way_to_end_has_its_outcome(world: World) {
    let monitor = world.start(REG);
    // `Ok` is a step that the server takes, and `Err` is a signal that it is sent.
    for (id, end, outcome) in [
        ("zero", Ok(Op::Exit(0)), "clean"),
        ("three", Ok(Op::Exit(3)), "failed"),
        ("fault", Ok(Op::Crash), "crashed"),
        ("abort", Err(Signal::ABORT), "crashed"),
        ("term", Err(Signal::TERM), "killed"),
        ("kill", Err(Signal::KILL), "killed"),
    ] {
        let mut server = watched(&world, id);
        match end {
            Ok(step) => server.tell(&step),
            Err(signal) => server.signal(signal),
        }
        let event = outcome_of(&world, server.pid);
        assert_eq!(event["outcome"], outcome, "{event}");
        assert_fits(
            &monitor.get(&format!("/v1/sessions/reg/{id}")),
            json!({ "state": "dead", "outcome": outcome, "exit": event["exit"] }),
        );
    }
    let metrics = monitor.open("GET", "/metrics", "").text();
    for (outcome, count) in [("clean", 1), ("failed", 1), ("crashed", 2), ("killed", 2), ("oom", 0)]
    {
        let line =
            format!(r#"presenced_outcomes_total{{outcome="{outcome}",registry="reg"}} {count}"#);
        assert!(metrics.lines().any(|found| found == line), "no {line} in\n{metrics}");
    }
}

fn an_exit_after_a_withdrawal_is_still_seen(world: World) {
    let monitor = world.start(REG);
    let mut server = withdrawn(&world, "a");
    assert_eq!(monitor.get("/v1/sessions/reg/a")["outcome"], Value::Null);
    server.tell(&Op::Crash);
    let generation = &world.events("withdrawn", "a")[0]["generation"];
    assert_fits(
        &outcome_of(&world, server.pid),
        json!({
            "type": "exited", "id": "a", "generation": generation, "outcome": "crashed",
            "exit": { "signal": "SIGSEGV" }, "record": world.record("a"), "endpoint": world.socket("a"),
        }),
    );
    assert_fits(
        &monitor.get("/v1/sessions/reg/a"),
        json!({ "reason": "withdrawn", "outcome": "crashed", "exit": { "signal": "SIGSEGV" } }),
    );
}

fn an_exit_after_a_close_is_still_seen(world: World) {
    let _monitor = world.start(REG);
    let mut server = watched(&world, "a");
    server.run(Op::Close);
    world.expect(json!({ "type": "dead", "reason": "socket-closed", "outcome": null }));
    server.exit(0);
    assert_fits(&outcome_of(&world, server.pid), json!({ "type": "exited", "outcome": "clean" }));
}

const NODE: &str = "const fs = require('fs');
    process.on('exit', () => fs.unlinkSync('reg/node.json'));
    fs.writeFileSync('reg/node.json', JSON.stringify({ pid: process.pid }));
    process.stdin.on('end', () => { throw new Error('oops') }).resume();";

const PYTHON: &str = "import atexit, json, os, pathlib, sys
atexit.register(os.unlink, 'reg/python3.json')
pathlib.Path('reg/python3.json').write_text(json.dumps({'pid': os.getpid()}))
sys.stdin.read()
raise ValueError";

fn programs_that_clean_up_as_they_crash_are_seen_to_crash(world: World) {
    let _monitor = world.start(REG);
    for (name, flag, script) in [("node", "-e", NODE), ("python3", "-c", PYTHON)] {
        let mut command = world.program(need_program(name));
        command.args([flag, script]).stdin(Stdio::piped()).stderr(Stdio::null());
        for _ in 0..5 {
            let mut program = Process::spawn(&mut command);
            world.expect(json!({ "type": "alive", "id": name, "pid": program.pid }));
            program.child.as_mut().unwrap().stdin = None;
            assert_fits(
                &outcome_of(&world, program.pid),
                json!({ "outcome": "failed", "exit": { "code": 1 } }),
            );
        }
    }
}

fn a_released_claim_gets_its_owners_outcome(world: World) {
    let monitor = world.start("");
    let mut owner = world.actor();
    let body = json!({ "pid": owner.pid, "meta": { "task": 7 } }).to_string();
    let generation = &monitor.call("PUT", "/v1/sessions/local/a", &body).1["generation"];
    monitor.call("DELETE", &format!("/v1/sessions/local/a?generation={generation}"), "");
    owner.exit(2);
    assert_fits(
        &outcome_of(&world, owner.pid),
        json!({ "type": "exited", "outcome": "failed", "meta": { "task": 7 } }),
    );
}

fn outcomes_are_filtered_and_summed_up(world: World) {
    world.leave_dead_files("b");
    let monitor = world.start(REG);
    for (id, end) in [("a", Op::Crash), ("a", Op::Exit(0)), ("b", Op::Exit(1))] {
        let mut server = watched(&world, id);
        server.tell(&end);
        outcome_of(&world, server.pid);
        world.expect_only("reg", &[]);
    }
    let mut tidy = withdrawn(&world, "a");
    tidy.tell(&Op::Crash);
    outcome_of(&world, tidy.pid);

    let outcomes = |events: Vec<Value>| -> Vec<_> {
        events.iter().map(|event| event["outcome"].as_str().unwrap().to_owned()).collect()
    };
    let events = |arguments: &[&str]| world.cli(&[&["events", "--json"], arguments].concat());
    let bad = ["crashed", "failed", "crashed"];
    assert_eq!(outcomes(events(&["--outcome", "crashed,failed"]).lines()), bad);
    assert_eq!(
        outcomes(monitor.open("GET", "/v1/events?outcome=failed,crashed", "").collect()),
        bad
    );
    assert_eq!(
        outcomes(events(&["--outcome", "crashed,failed", "--id", "reg/b"]).lines()),
        ["failed"]
    );
    assert_eq!(events(&["--id", "local/a"]).says(0, &[]).out, "");
    events(&["--outcome", "crash"]).says(2, &["no outcome `crash`", "crashed"]);
    assert_eq!(monitor.call("GET", "/v1/events?outcome=crash", "").0, 400);

    let row = |id, [clean, failed, crashed, unknown]: [u32; 4]| {
        json!({
            "registry": "reg", "id": id, "clean": clean, "failed": failed, "crashed": crashed,
            "killed": 0, "oom": 0, "unknown": unknown,
        })
    };
    let all = [row("a", [1, 0, 2, 0]), row("b", [0, 1, 0, 1])];
    assert_eq!(events(&["--summary", "--since", "yesterday"]).lines(), all);
    assert_eq!(events(&["--summary", "--state-dir", "run/state"]).lines(), all);
    assert_eq!(events(&["--summary", "--outcome", "crashed"]).lines(), [row("a", [0, 0, 2, 0])]);
    assert_eq!(events(&["--summary", "--since", "2999-01-01"]).says(0, &[]).out, "");
    events(&["--summary", "--since", "today"]).says(0, &[]);
    let table = world.cli(&["events", "--summary", "--id", "a"]).out;
    let words = "SESSION CLEAN FAILED CRASHED KILLED OOM UNKNOWN reg/a 1 0 2 0 0 0";
    assert!(table.split_whitespace().eq(words.split(' ')), "{table}");
}

fn wait_gives_the_outcome(world: World) {
    let _monitor = world.start(REG);
    let killed = watched(&world, "killed");
    killed.kill();
    let answer = world.cli(&["wait", "reg/killed", "--json"]).says(0, &[]).lines();
    assert_fits(&answer[0], json!({ "outcome": "killed", "exit": { "signal": "SIGKILL" } }));

    let mut tidy = withdrawn(&world, "tidy");
    assert_eq!(world.cli(&["wait", "reg/tidy", "--json"]).lines()[0]["outcome"], Value::Null);
    world.cli(&["wait", "reg/tidy", "--exited", "--timeout", "1ms"]).says(3, &["timed out"]);
    let waiting = http::send(&world.api(), "GET", "/v1/sessions/reg/tidy?wait=exited", "").unwrap();
    tidy.exit(4);
    assert_eq!(http::Response::read(waiting).unwrap().json().1["outcome"], "failed");
    world.cli(&["wait", "reg/tidy", "--exited"]).says(0, &["exited with code 4"]);
}

fn an_outcome_survives_a_restart_and_is_not_repeated(world: World) {
    let monitor = world.start(REG);
    let mut server = withdrawn(&world, "a");
    server.exit(5);
    outcome_of(&world, server.pid);
    monitor.stop();
    assert_fits(
        &world.start(REG).get("/v1/sessions/reg/a"),
        json!({ "outcome": "failed", "exit": { "code": 5 } }),
    );
    assert_eq!(world.count(json!({ "type": "exited" })), 1);
}

fn another_users_sender_is_withheld_everywhere(world: World) {
    let monitor = world.start(&format!("{REG}protected = ['a']"));
    let mut server = world.serve_by(world.actor_of(ALICE), "a");
    world.expect_alive("a", &server);
    server.run(Op::Close);
    assert_eq!(monitor.get("/v1/sessions/reg/a")["state"], "dead");
    server.kill();
    assert_eq!(outcome_of(&world, server.pid)["exit"]["sender"]["uid"], 0);
    let explain = format!("/v1/explain?path={}", world.record("a").display());
    for route in ["/v1/events", "/v1/sessions?state=dead", "/v1/sessions/reg/a", &explain] {
        let shown = as_user(ALICE, || monitor.open("GET", route, "").text());
        assert!(shown.contains(r#""sender":null"#) && !shown.contains(r#""sender":{"#), "{shown}");
        assert!(monitor.open("GET", route, "").text().contains(r#""sender":{"#), "{route}");
    }
}

/// Bob's record names Alice's process, which must not tell him how that process ended.
fn another_users_exit_is_not_reported(world: World) {
    let mut mallory = world.actor_of(BOB);
    let mut alice = world.actor_of(ALICE);
    let monitor = world.start(REG);
    mallory.publish(&world.record("spy"), json!({ "pid": alice.pid }));
    world.expect_alive("spy", &alice);
    fs::remove_file(world.record("spy")).unwrap();
    world.expect(json!({ "type": "withdrawn" }));
    alice.exit(3);
    assert_eq!(monitor.get("/v1/sessions/reg/spy?wait=exited")["exit"], Value::Null);
    assert_eq!(world.count(json!({ "type": "exited" })), 0);
}
