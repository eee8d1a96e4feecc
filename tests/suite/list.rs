//! Tests what `presenced list` shows in a terminal, and that a pipe still gets the columns that scripts rely on.

use std::{
    fs::File,
    io::Read,
    process::Stdio,
    time::{Duration, Instant},
};

use presenced_testkit::{Actor, Op, wait_until};
use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcsetwinsize},
};
use serde_json::{Value, json};

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(a_terminal_shows_who_is_working_on_what);
    suite.once(the_age_is_the_owners_and_not_the_sessions);
    suite.once(it_fits_any_terminal_and_no_name_can_control_it);
}

const FIELDS: &str =
    "fields = { name = '/name', status = '/status', task = '/task' }\ntree = true\n";

/// Runs `list` in a terminal of this width, and returns its lines.
fn list_in_terminal(world: &World, width: u16) -> Vec<String> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap_or_else(|error| skip("pty", error));
    unlockpt(&master).unwrap();
    tcsetwinsize(&master, Winsize { ws_col: width, ws_row: 24, ws_xpixel: 0, ws_ypixel: 0 })
        .unwrap();
    let terminal = Stdio::from(ioctl_tiocgptpeer(&master, flags).unwrap());
    assert!(world.presenced().arg("list").stdout(terminal).status().unwrap().success());
    // A terminal that has been closed gives an error after its last byte.
    let mut output = Vec::new();
    let _ = File::from(master).read_to_end(&mut output);
    String::from_utf8(output).unwrap().lines().map(str::to_owned).collect()
}

fn work_in(world: &World, id: &str, directory: &str, mut record: Value) -> Actor {
    let mut agent = world.actor();
    agent.run(Op::ChangeDirectory(world.shared_dir(directory)));
    record["pid"] = agent.pid.into();
    agent.publish(&world.record(id), record);
    agent
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

fn a_terminal_shows_who_is_working_on_what(world: World) {
    let mut agent =
        work_in(&world, "a", "home/src/app", json!({ "name": "app-0c", "status": "busy" }));
    let mut child = agent.fork();
    child.run(Op::Allocate(100));
    let _worker = work_in(&world, "b", "home", json!({ "task": "index" }));
    std::fs::write(world.record("c"), json!({ "endpoint": world.socket("c") }).to_string())
        .unwrap();
    let _monitor = world.start(&format!("{REG}{FIELDS}"));

    let lines = list_in_terminal(&world, 120);
    let titles = ["SESSION", "NAME", "STATUS", "DIRECTORY", "AGE", "MEMORY", "PID", "DETAILS"];
    assert_eq!(words(&lines[0]), titles);
    let first = words(&lines[1]);
    assert_eq!(first[..4], ["reg/a", "app-0c", "busy", "~/src/app"]);
    assert!(first[5].parse::<u32>().unwrap() > 100 && first[6] == "MB", "{first:?}");
    let second = words(&lines[2]);
    assert_eq!((&second[..4], second[8]), (&["reg/b", "-", "alive", "~"][..], "task=index"));
    assert_eq!(words(&lines[3])[..3], ["reg/c", "-", "endpoint-missing?"]);

    let piped = world.cli(&["list"]).says(0, &[r#"{"name":"app-0c","status":"busy"}"#]).out;
    let titles = ["SESSION", "STATE", "UID", "PID", "COMMAND", "FOR", "REASON", "META"];
    assert_eq!(words(piped.lines().next().unwrap()), titles);
}

fn the_age_is_the_owners_and_not_the_sessions(world: World) {
    let began = Instant::now();
    let agent = work_in(&world, "a", "home", json!({}));
    wait_until("the agent to be 2 s old", || began.elapsed() > Duration::from_millis(2500));
    let _monitor = world.start(REG);
    world.expect_alive("a", &agent);
    let lines = list_in_terminal(&world, 120);
    let column = words(&lines[0]).iter().position(|title| *title == "AGE").unwrap();
    let seconds: u64 = words(&lines[1])[column].strip_suffix('s').unwrap().parse().unwrap();
    assert!((2..=began.elapsed().as_secs() + 1).contains(&seconds), "{lines:?}");
}

fn it_fits_any_terminal_and_no_name_can_control_it(world: World) {
    let name = format!("\u{1b}[2J\t\n{}", "漢".repeat(60));
    let directory = format!("home/{}/project", "deep".repeat(40));
    let _agent = work_in(&world, &"id".repeat(20), &directory, json!({ "name": name }));
    let _monitor = world.start(&format!("{REG}{FIELDS}"));
    for width in [20, 40, 80, 132] {
        let lines = list_in_terminal(&world, width);
        assert_eq!(lines.len(), 2, "{lines:?}");
        for line in &lines {
            let columns = line.chars().count() + line.matches('漢').count();
            assert!(columns <= width.into() && !line.contains(char::is_control), "{width}: {line}");
        }
        assert!(width < 80 || lines[1].contains("/project "), "{lines:?}");
    }
}
