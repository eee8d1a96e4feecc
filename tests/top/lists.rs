//! Tests what the screen shows, and that it keeps up with the host.

use std::fs;

use presenced_testkit::{Op, actor::Process, suite::Suite, world::*};
use rustix::process::Signal;
use serde_json::json;

use crate::terminal::*;

pub fn register(suite: &mut Suite) {
    suite.once(one_screen_has_the_agents_claims_deaths_and_orphans);
    suite.once(it_follows_the_host_and_rides_out_a_restart);
    suite.once(a_session_opens_to_its_tree_and_then_its_story);
    suite.once(a_death_names_the_agent_that_caused_it);
    suite.once(a_busy_tree_shows_its_cpu);
    suite.once(any_of_ten_thousand_sessions_can_be_reached);
}

fn one_screen_has_the_agents_claims_deaths_and_orphans(world: World) {
    let monitor = world.start(AGENTS);
    let mut web = agent(&world, "web", json!({ "name": "app-0c", "status": "busy" }));
    let mut server = web.fork();
    let port = server.run(Op::ListenTcp).to_string();
    server.run(Op::Allocate(100));
    let docs = agent(&world, "docs", json!({}));
    let mut dead = agent(&world, "old", json!({}));
    let mut orphan = dead.fork();
    let orphans_port = orphan.run(Op::ListenTcp).to_string();
    kill(&world, &monitor, &dead);
    let take = |pid: u32| {
        let mut command = world.presenced();
        command.args([
            "claim",
            "build",
            "--wait",
            "--meta",
            r#"{"note":"a release"}"#,
            "--pid",
            &pid.to_string(),
        ]);
        command
    };
    Ran::of(&mut take(server.pid)).says(0, &[]);
    let _waiter = Process::spawn(&mut take(docs.pid));

    let terminal = Terminal::with_top(&world);
    let line = terminal.expect_line(&["reg/web", "app-0c", "busy", "~/src/app", " MB", "%", &port]);
    let megabytes = line.split(" MB").next().unwrap().rsplit(' ').next().unwrap();
    assert!(megabytes.parse::<u32>().unwrap() > 100, "{line}");
    terminal.expect_line(&["Agents (2)"]);
    terminal.expect_line(&["build", "holds", "reg/web", "a release"]);
    terminal.expect_line(&["build", "waits #1", "reg/docs"]);
    terminal.expect_line(&["reg/old", "killed by SIGKILL"]);
    terminal.expect_line(&["reg/old", &format!("[{}]", orphan.pid), &orphans_port]);
    assert!(terminal.screen().lines().nth(23).unwrap().ends_with("q quit"));
}

fn it_follows_the_host_and_rides_out_a_restart(world: World) {
    let terminal = Terminal::with_top(&world);
    terminal.expect_line(&["OUT OF DATE"]);
    terminal.expect("the advice", |screen| screen.find("running?"));
    let monitor = world.start(AGENTS);
    let mut first = agent(&world, "first", json!({ "status": "idle" }));
    terminal.expect_line(&["reg/first", "idle"]);
    // No event tells of a new status.
    let record = json!({ "pid": first.pid, "status": "busy" });
    first.publish(&world.record("first"), record);
    terminal.expect_line(&["reg/first", "busy"]);

    drop(monitor);
    terminal.expect_line(&["OUT OF DATE"]);
    let monitor = world.start(AGENTS);
    terminal.expect_no("OUT OF DATE");
    first.exit(3);
    terminal.expect_line(&["reg/first", "exited with code 3"]);
    terminal.expect_line(&["Agents (0)"]);

    // A monitor that has lost its state uses the same generations again.
    monitor.stop();
    fs::remove_dir_all(world.state()).unwrap();
    let _monitor = world.start(AGENTS);
    let second = agent(&world, "second", json!({}));
    terminal.expect_line(&["reg/second", "alive"]);
    terminal.expect_line(&["Deaths (0)"]);
    second.kill();
    terminal.expect_line(&["reg/second", "killed by SIGKILL"]);
}

fn a_session_opens_to_its_tree_and_then_its_story(world: World) {
    let monitor = world.start(AGENTS);
    let _other = agent(&world, "a", json!({}));
    let mut owner = agent(&world, "b", json!({}));
    let mut child = owner.fork();
    let sibling = owner.fork();
    let grandchild = child.fork();
    let terminal = Terminal::with_top(&world);
    terminal.expect_line(&["Agents (2)"]);
    terminal.keys(&["Down", "Enter"]);
    terminal.expect_line(&["reg/b is alive"]);
    terminal.expect_line(&["Processes (4)"]);
    let screen = terminal.screen();
    let rows = screen.lines().skip_while(|line| !line.contains("COMMAND")).skip(1).take(4);
    let pids = Vec::from_iter(
        rows.map(|row| row.split_whitespace().next().unwrap().parse::<u32>().unwrap()),
    );
    assert_eq!(pids, [owner.pid, child.pid, grandchild.pid, sibling.pid], "{screen}");

    kill(&world, &monitor, &owner);
    terminal.expect_line(&["reg/b was killed by SIGKILL"]);
    terminal.expect_line(&[&grandchild.pid.to_string(), "orphan"]);
    terminal.keys(&["Left"]);
    terminal.expect_line(&["Orphans (3)"]);
    terminal.keys(&["Tab", "Tab", "Enter"]);
    terminal.expect_line(&["orphans now:", "3"]);
}

fn a_death_names_the_agent_that_caused_it(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start(AGENTS);
    let [mut killer, victim] = ["killer", "victim"].map(|id| agent(&world, id, json!({})));
    monitor.get("/v1/processes");
    killer.run(Op::Signal(victim.pid, Signal::KILL.as_raw()));
    Terminal::with_top(&world).expect_line(&["reg/victim", "killed by SIGKILL from reg/killer"]);
}

fn a_busy_tree_shows_its_cpu(world: World) {
    let _monitor = world.start(AGENTS);
    let spinner = Process::spawn(world.program("sh").args(["-c", "while :; do :; done"]));
    fs::write(world.record("busy"), json!({ "pid": spinner.pid }).to_string()).unwrap();
    let _idle = agent(&world, "idle", json!({}));
    let terminal = Terminal::with_top(&world);
    terminal.expect_line(&["reg/idle", " 0%"]);
    terminal.expect("a share of a core", |screen| {
        screen
            .lines()
            .find(|line| line.contains("reg/busy") && line.contains('%') && !line.contains(" 0%"))
            .map(drop)
    });
}

fn any_of_ten_thousand_sessions_can_be_reached(world: World) {
    let owner = world.actor();
    for number in 0..10_000 {
        fs::write(world.record(&format!("{number:04}")), json!({ "pid": owner.pid }).to_string())
            .unwrap();
    }
    let _monitor = world.start(REG);
    let terminal = Terminal::with_top(&world);
    terminal.expect_line(&["Agents (10000)", "1 to 17 of 10000"]);
    terminal.keys(&["End"]);
    terminal.expect_line(&["> reg/9999"]);
    terminal.keys(&["PageUp"]);
    terminal.expect_line(&["> reg/9982"]);
    terminal.keys(&["/", "REG/432", "Enter"]);
    terminal.expect_line(&["Agents (10) with \"REG/432\""]);
    terminal.keys(&["Escape"]);
    terminal.expect_line(&["Agents (10000)"]);
    owner.kill();
    terminal.expect_line(&["Agents (0)"]);
    terminal.expect_line(&["Deaths (200)"]);
}
