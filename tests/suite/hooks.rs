//! Tests `events --cursor FILE --exec CMD`. That command, the runner, runs the hook CMD for each
//! event, and saves its position in the cursor file. Each event must reach the hook at least once
//! and in order, and the runner must say so if any were lost.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `announce` starts one whose record has only its pid. `leave_dead_files` leaves the files of a
//! killed server. Dropping a monitor kills it, as a crash would.

use std::{fs, os::unix::fs::MetadataExt, process::Stdio};

use presenced_testkit::{Op, actor::Process, sandbox::names_in, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(no_event_is_missed_across_restarts_of_either_side);
    suite.once(a_failure_stops_it_and_the_event_comes_again);
    suite.once(an_event_whose_hook_was_cut_short_comes_again);
    suite.once(it_runs_as_the_caller_and_text_stays_text);
    suite.once(it_says_when_events_were_lost);
    suite.once(a_cursor_notices_that_the_log_is_a_new_one);
    suite.once(a_follower_notices_that_the_log_is_a_new_one);
    suite.once(a_new_runner_waits_for_the_hook_of_a_killed_one);
    suite.once(a_daemon_that_a_hook_started_holds_up_no_runner);
    suite.once(a_cursor_reads_as_people_save_it_and_a_bad_one_is_left_alone);
    suite.once(the_example_releases_a_dead_agents_task);
}

/// Returns the arguments that run `script` for each `dead` event.
fn hook(script: &str) -> [&str; 7] {
    ["events", "--type", "dead", "--cursor", "run/cursor", "--exec", script]
}

/// Starts a runner that follows, and returns once it has written its cursor.
fn follow(world: &World, arguments: &[&str]) -> Process {
    let mut command = world.presenced();
    let follower = Process::spawn(command.args(arguments).arg("--follow").stderr(Stdio::null()));
    wait_until("the cursor", || cursor(world).is_some());
    follower
}

/// Returns the event number that is saved in the cursor file.
fn cursor(world: &World) -> Option<u64> {
    fs::read_to_string(world.path("run/cursor")).ok()?.split_whitespace().next()?.parse().ok()
}

/// Returns the ids of the events that hooks have appended to `run/seen`.
fn seen(world: &World) -> Vec<String> {
    let text = fs::read_to_string(world.path("run/seen")).unwrap_or_default();
    let events = text.lines().map_while(|line| serde_json::from_str::<Value>(line).ok());
    events.map(|event| event["id"].as_str().unwrap().to_owned()).collect()
}

/// Starts a session and kills it. Returns the `seq` of its `dead` event.
fn live_and_die(world: &World, id: &str) -> Option<u64> {
    let owner = world.announce(id);
    world.expect_alive(id, &owner);
    owner.kill();
    world.expect_reclaimed(id, "process-exit")["seq"].as_u64()
}

const APPEND: &str = "cat >> run/seen";

fn no_event_is_missed_across_restarts_of_either_side(world: World) {
    let monitor = world.start(REG);
    live_and_die(&world, "earlier");
    let follower = follow(&world, &hook(APPEND));
    world.cli(&hook(APPEND)).says(1, &["run/cursor", "another process"]);
    let seq = live_and_die(&world, "a");
    wait_until("the cursor to pass it", || cursor(&world) >= seq);
    drop(follower);
    live_and_die(&world, "b");
    monitor.stop();

    let _follower = follow(&world, &hook(APPEND));
    world.leave_dead_files("c");
    let monitor = world.start(REG);
    wait_until("three events", || seen(&world).len() == 3);
    drop(monitor);
    let _monitor = world.start(REG);
    live_and_die(&world, "d");
    wait_until("all, in order and once", || seen(&world) == ["a", "b", "c", "d"]);
}

fn a_failure_stops_it_and_the_event_comes_again(world: World) {
    let _monitor = world.start(REG);
    let [_, failed, _] = ["a", "b", "c"].map(|id| live_and_die(&world, id));
    // This hook fails for the session `b`.
    let picky = r#"tee -a run/seen | grep -qv '"id":"b"'"#;
    world.cli(&hook(picky)).says(1, &[&format!("at event {}", failed.unwrap()), "exit status: 1"]);
    world.cli(&hook(APPEND)).says(0, &[]);
    world.cli(&hook(APPEND)).says(0, &[]);
    assert_eq!(seen(&world), ["a", "b", "b", "c"]);

    // By the second try, the event is older than `--since`.
    fs::remove_file(world.path("run/cursor")).unwrap();
    let dead = &world.events("dead", "c")[0];
    world
        .cli(&[&hook("false")[..], &["--since", dead["time"].as_str().unwrap()]].concat())
        .says(1, &[]);
    world.cli(&[&hook(APPEND)[..], &["--since", "2999-01-01"]].concat()).says(0, &[]);
    assert_eq!(seen(&world)[4..], ["c"]);
}

fn an_event_whose_hook_was_cut_short_comes_again(world: World) {
    let _monitor = world.start(REG);
    live_and_die(&world, "a");
    assert_eq!(world.cli(&hook("cat >> run/seen; kill -9 $PPID")).code, None);
    world.cli(&hook(APPEND)).says(0, &[]);
    assert_eq!(seen(&world), ["a", "a"]);
}

fn it_runs_as_the_caller_and_text_stays_text(world: World) {
    let mut alice = world.actor_of(ALICE);
    let _monitor = world.start(&format!("{REG}id = '/id'"));
    let id = "'; touch run/a; `touch run/b` $(touch run/c) \"\n";
    alice.publish(&world.record("a"), json!({ "id": id, "pid": alice.pid }));
    world.expect_alive(id, &alice);
    alice.kill();
    world.actor().publish(&world.record("b"), json!({ "id": "root's", "pid": alice.pid }));
    wait_until("two deaths", || world.count(json!({ "type": "dead" })) == 2);
    Ran::of(world.presenced_as(ALICE).args(hook(APPEND))).says(0, &[]);
    assert_eq!(seen(&world), [id]);
    assert_eq!(fs::metadata(world.path("run/seen")).unwrap().uid(), ALICE);
    assert_eq!(names_in(&world.path("run")).iter().filter(|name| name.len() == 1).count(), 0);
}

fn it_says_when_events_were_lost(world: World) {
    for n in 0..200 {
        dead_socket(&world.socket(&n.to_string()));
    }
    let _monitor = world.start(&format!("limits.log_bytes = 16384\n{REG}"));
    live_and_die(&world, "a");
    world.cli(&["events", "--summary", "--since", "yesterday"]).says(0, &["may be short"]);
    fs::write(world.path("run/cursor"), "1\n").unwrap();
    world.cli(&hook(APPEND)).says(0, &["events were lost", "after 1 "]);
    assert_eq!(seen(&world), ["a"]);

    let earlier = cursor(&world);
    live_and_die(&world, "b");
    fs::write(world.state().join("events.jsonl"), "").unwrap();
    world.expect(json!({ "type": "gap" }));
    world.cli(&hook(APPEND)).says(0, &["events were lost"]);
    assert!(cursor(&world) > earlier);
}

/// Wipes the state directory, and starts a monitor whose log soon passes the old one's last `seq`.
/// The death of `early` has a lower number than that.
fn start_a_longer_log(world: &World) -> presenced_testkit::Monitor {
    let last_seq = world.log().last().unwrap()["seq"].as_u64();
    fs::remove_dir_all(world.state()).unwrap();
    let monitor = world.start(REG);
    assert!(live_and_die(world, "early") < last_seq);
    live_and_die(world, "next");
    assert!(live_and_die(world, "late") > last_seq);
    monitor
}

fn a_cursor_notices_that_the_log_is_a_new_one(world: World) {
    let monitor = world.start(REG);
    live_and_die(&world, "old");
    world.cli(&hook(APPEND)).says(0, &[]);
    let old_cursor = fs::read(world.path("run/cursor")).unwrap();
    monitor.stop();
    let monitor = start_a_longer_log(&world);
    world.cli(&hook(APPEND)).says(0, &["events were lost", "another log"]);
    assert_eq!(seen(&world), ["old", "early", "next", "late"]);

    // A restart, even after a crash, continues the same log.
    drop(monitor);
    let monitor = world.start(REG);
    assert_eq!(world.cli(&hook(APPEND)).says(0, &[]).err, "");
    monitor.stop();
    let offline = [&hook(APPEND)[..], &["--state-dir", "run/state"]].concat();
    assert_eq!(world.cli(&offline).says(0, &[]).err, "");
    assert_eq!(seen(&world).len(), 4);

    fs::write(world.path("run/cursor"), old_cursor).unwrap();
    world.cli(&offline).says(0, &["events were lost", "another log"]);
    assert_eq!(seen(&world)[4..], ["early", "next", "late"]);
}

fn a_follower_notices_that_the_log_is_a_new_one(world: World) {
    let monitor = world.start(REG);
    live_and_die(&world, "old");
    let mut command = world.presenced();
    command.args(["events", "--follow", "--since", "0"]);
    command.stdout(fs::File::create(world.path("run/out")).unwrap());
    command.stderr(fs::File::create(world.path("run/err")).unwrap());
    let mut follower = Process::spawn(&mut command);
    let read = |name| fs::read_to_string(world.path(name)).unwrap();
    wait_until("the follower", || read("run/out").contains("removed reg/old"));
    follower.freeze();
    monitor.stop();
    let _monitor = start_a_longer_log(&world);
    follower.thaw();
    assert_eq!(follower.exit_code(), Some(1));
    assert!(read("run/err").contains("events were lost"), "{}", read("run/err"));
}

fn a_new_runner_waits_for_the_hook_of_a_killed_one(world: World) {
    let _monitor = world.start(REG);
    live_and_die(&world, "a");
    let read = |name| fs::read_to_string(world.path(name)).unwrap_or_default();
    // The hook runs until `run/hold` is removed, which also happens if this test fails.
    let slow = hook(
        "echo begin >> run/steps; while [ -e run/hold ]; do sleep 0.02; done; echo end >> run/steps",
    );
    for signal in [Signal::TERM, Signal::KILL] {
        for name in ["run/cursor", "run/steps", "run/hold"] {
            fs::write(world.path(name), "").unwrap();
        }
        let first = Process::spawn(world.presenced().args(slow));
        wait_until("the first hook", || read("run/steps") == "begin\n");
        first.signal(signal);
        first.await_end();

        let stderr = fs::File::create(world.path("run/err")).unwrap();
        let mut second = Process::spawn(world.presenced().args(slow).stderr(stderr));
        wait_until("the second runner to wait or to start a hook", || {
            read("run/err").contains("waiting for the hook") || read("run/steps") != "begin\n"
        });
        fs::remove_file(world.path("run/hold")).unwrap();
        assert_eq!(second.exit_code(), Some(0));
        assert_eq!(read("run/steps"), "begin\nend\nbegin\nend\n");
    }
}

fn a_daemon_that_a_hook_started_holds_up_no_runner(world: World) {
    let _monitor = world.start(REG);
    live_and_die(&world, "a");
    let script = "sleep 600 > /dev/null 2>&1 & echo $! > run/daemon; kill -9 $PPID";
    assert_eq!(world.cli(&hook(script)).code, None);
    let pid = fs::read_to_string(world.path("run/daemon")).unwrap();
    let _daemon = Process::adopt(pid.trim().parse().unwrap());
    world.cli(&hook(APPEND)).says(0, &[]);
    assert_eq!(seen(&world), ["a"]);
}

fn a_cursor_reads_as_people_save_it_and_a_bad_one_is_left_alone(world: World) {
    let _monitor = world.start(REG);
    let [first, last] = ["a", "b"].map(|id| live_and_die(&world, id));
    let path = world.path("run/cursor");
    fs::write(&path, format!("\u{feff} {}\r\n\r\n", first.unwrap())).unwrap();
    world.cli(&hook(APPEND)).says(0, &[]);
    assert!(seen(&world) == ["b"] && cursor(&world) >= last);
    for content in ["my notes\n".to_owned(), "1".repeat(100)] {
        fs::write(&path, &content).unwrap();
        world.cli(&hook(APPEND)).says(2, &["run/cursor", "event's number"]);
        assert_eq!(fs::read_to_string(&path).unwrap(), content);
    }
    world.cli(&["events", "--cursor", "no/such/file"]).says(2, &["no/such/file"]);
}

fn the_example_releases_a_dead_agents_task(world: World) {
    let python = need_program("python3");
    fs::write(world.path("hook.py"), include_str!("../../examples/release-task.py")).unwrap();
    let taken = world.shared_dir("tasks/taken");
    world.shared_dir("tasks/open");
    let config = format!("{REG}fields = {{ task = '/task' }}");
    let monitor = world.start(&config);
    let script = format!("'{}' hook.py tasks > run/said", python.display());
    let hook = ["events", "--type", "dead,exited", "--cursor", "run/cursor", "--exec", &script];
    let _follower = follow(&world, &hook);
    // Each agent has taken a task. The hook must release those of `killed` and `tidy`. It must
    // leave that of `closer`, which still runs, and of `odd`, whose name leads out of the
    // directory.
    let [mut closer, odd, killed, mut tidy] = ["closer", "../odd", "killed", "tidy"].map(|task| {
        let mut agent = world.actor();
        let id = task.trim_start_matches("../");
        agent.listen(&world.socket(id));
        fs::write(taken.join(format!("{task}.{}", agent.pid)), "").unwrap();
        agent.publish(&world.record(id), json!({ "endpoint": world.socket(id), "task": task }));
        world.expect_alive(id, &agent);
        agent
    });
    monitor.stop();
    closer.run(Op::Close);
    let _monitor = world.start(&config);
    odd.kill();
    wait_until("two deaths", || world.count(json!({ "type": "dead" })) == 2);
    killed.kill();
    tidy.run(Op::Unlink(world.record("tidy")));
    tidy.exit(1);
    world.expect_only("tasks/open", &["killed", "tidy"]);
    assert_eq!(names_in(&taken), [format!("closer.{}", closer.pid)]);
    assert!(world.path(format!("tasks/odd.{}", odd.pid)).exists());
    // The hook gets every event again, as it would after a crash.
    world.cli(&["events", "--type", "dead,exited", "--exec", &script]).says(0, &[]);
}
