//! Tests how the program treats its terminal.

use presenced_testkit::{suite::Suite, world::*};
use rustix::process::Signal;
use serde_json::json;

use crate::terminal::*;

pub fn register(suite: &mut Suite) {
    suite.once(however_it_ends_the_terminal_is_as_it_was);
    suite.once(it_exits_when_its_terminal_closes);
    suite.once(no_color_turns_colour_off);
    suite.once(it_fits_any_size_and_no_name_can_control_the_terminal);
    suite.once(it_refuses_a_pipe);
}

/// Returns the terminal's modes, whether it shows its other screen, and whether it shows the cursor.
fn state_of(world: &World, terminal: &Terminal) -> String {
    let device = terminal.tmux(&["display-message", "-p", "#{pane_tty}"]);
    let modes = Ran::of(world.program("stty").args(["-g", "-F", device.trim()])).says(0, &[]).out;
    modes + &terminal.tmux(&["display-message", "-p", "#{alternate_on} #{cursor_flag}"])
}

fn however_it_ends_the_terminal_is_as_it_was(world: World) {
    let _monitor = world.start(AGENTS);
    let terminal = Terminal::open(&world);
    // A shell may change the modes at its prompt, so they are compared while it runs `cat`.
    let state_after = |command: &str, end: &dyn Fn()| {
        terminal
            .keys(&[&format!("printf '\\033[2J'; {command}; echo \"status $?\"; cat"), "Enter"]);
        end();
        let status = terminal.expect("an exit status", |screen| {
            screen.lines().find(|line| line.starts_with("status ")).map(str::to_owned)
        });
        let state = state_of(&world, &terminal);
        terminal.keys(&["C-d", "printf '\\033[2J'", "Enter"]);
        terminal.expect_no("status ");
        (status, state)
    };
    let usual = state_after("true", &|| {});
    let started = || terminal.expect_line(&["Agents (0)"]);
    for key in ["q", "C-c"] {
        let press = || {
            started();
            terminal.keys(&[key]);
        };
        assert_eq!(state_after("$TOP", &press), usual, "{key}");
    }
    for signal in [Signal::TERM, Signal::INT, Signal::HUP] {
        let send = || {
            started();
            let top = terminal.program();
            top.signal(signal);
            top.await_end();
        };
        assert_eq!(state_after("$TOP", &send), usual, "{signal:?}");
    }

    let suspend = || {
        started();
        terminal.keys(&["C-z"]);
    };
    assert_eq!(state_after("$TOP", &suspend).1, usual.1);
    let quit = || {
        started();
        terminal.keys(&["q"]);
    };
    assert_eq!(state_after("fg", &quit), usual);
}

fn it_exits_when_its_terminal_closes(world: World) {
    let terminal = Terminal::with_top(&world);
    terminal.expect_line(&["Agents (0)"]);
    let top = terminal.program();
    drop(terminal);
    top.await_end();
}

fn no_color_turns_colour_off(world: World) {
    let monitor = world.start(AGENTS);
    kill(&world, &monitor, &agent(&world, "a", json!({})));
    let terminal = Terminal::open(&world);
    for (variable, is_coloured) in [("NO_COLOR=", true), ("NO_COLOR=1", false)] {
        terminal.keys(&[&format!("{variable} $TOP"), "Enter"]);
        terminal.expect_line(&["killed by SIGKILL"]);
        let screen = terminal.tmux(&["capture-pane", "-p", "-e"]);
        let mut codes =
            screen.split("\u{1b}[").skip(1).flat_map(|it| it.split_once('m').unwrap().0.split(';'));
        // These are the codes for reset, bold, reverse, and the default colours.
        assert_eq!(
            codes.any(|code| !["0", "1", "7", "39", "49"].contains(&code)),
            is_coloured,
            "{screen:?}"
        );
        terminal.keys(&["q"]);
        terminal.expect_no("SIGKILL");
    }
}

fn it_fits_any_size_and_no_name_can_control_the_terminal(world: World) {
    let monitor = world.start(AGENTS);
    let text = format!("\u{1b}]2;taken\u{7}\u{1b}[2J\n{}", "漢".repeat(60));
    let mut owner = agent(&world, &"id".repeat(40), json!({ "name": text, "status": text }));
    let _orphan = owner.fork();
    let _other = agent(&world, "other", json!({ "name": text }));
    let terminal = Terminal::with_top(&world);
    terminal.expect_line(&["reg/idid", "\\u{1b}]2;", "~/src/app", " MB", "%"]);
    terminal.keys(&["Enter"]);
    terminal.expect_line(&["\\u001b]2;taken"]);
    assert!(!terminal.tmux(&["display-message", "-p", "#{pane_title}"]).contains("taken"));

    kill(&world, &monitor, &owner);
    terminal.expect_line(&[" orphan "]);
    for (keys, shown) in [("k", "would kill"), ("n", "Processes (1)"), ("Left", "Agents (1)")] {
        terminal.keys(&[keys]);
        terminal.expect_line(&[shown]);
        for (columns, rows, first_line) in
            [("2", "2", "pr"), ("20", "6", "presenced"), ("200", "60", "orphans")]
        {
            terminal.tmux(&["resize-window", "-x", columns, "-y", rows]);
            terminal.expect("the top line", |screen| screen.lines().next()?.find(first_line));
        }
        terminal.expect("the last line", |screen| screen.lines().nth(59)?.find("  "));
    }
}

fn it_refuses_a_pipe(world: World) {
    Ran::of(&mut world.program(TOP)).says(2, &["needs a terminal", "presenced list"]);
}
