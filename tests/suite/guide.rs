//! Types the commands of `docs/guide.md` into a shell, and compares what they print with the guide.
//!
//! Those are its `console` blocks. The `sh` blocks need a real agent tool or a terminal, and
//! `cargo xtask agents-test` runs them.

use std::{
    fs,
    io::Write,
    os::unix::process::CommandExt,
    process::{ChildStdin, Stdio},
    time::Instant,
};

use presenced_testkit::{actor::Process, patience, wait_for};

use crate::{
    Suite,
    host::{descendants, private_host_with_user},
    world::*,
};

const GUIDE: &str = include_str!("../../docs/guide.md");

pub fn register(suite: &mut Suite) {
    suite.once(its_commands_print_what_it_shows);
}

/// Returns each command with the output that the guide shows for it.
fn steps() -> Vec<(&'static str, String)> {
    let mut steps = Vec::<(_, String)>::new();
    for block in GUIDE.split("```console\n").skip(1) {
        for line in block.lines().take_while(|line| *line != "```") {
            match line.strip_prefix("$ ") {
                Some(command) => steps.push((command, String::new())),
                None => steps.last_mut().unwrap().1 += &format!("{line}\n"),
            }
        }
    }
    steps
}

/// Returns the words of a text. Those with a digit are pids and times, so only their place counts.
fn shape_of(text: &str) -> Vec<&str> {
    let words = text.split_whitespace();
    words.map(|word| if word.contains(|c: char| c.is_ascii_digit()) { "N" } else { word }).collect()
}

struct Shell {
    process: Process,
    input: ChildStdin,
    commands_run: usize,
}

impl Shell {
    /// Returns what the command prints.
    fn run(&mut self, world: &World, command: &str) -> String {
        self.commands_run += 1;
        let output = world.shared_dir("output").join(self.commands_run.to_string());
        let path = output.display();
        writeln!(self.input, "{{ {command}\n}} >{path}.new 2>&1; mv {path}.new {path}").unwrap();
        wait_for(command, || fs::read_to_string(&output).ok())
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // Dropping a `Process` kills it.
        drop(descendants(&self.process));
    }
}

fn its_commands_print_what_it_shows(world: World) {
    let bash = need_program("bash");
    let uid = unused_uid();
    let world = private_host_with_user(world, "dev", uid);
    let programs = world.public_binary().parent().unwrap().to_owned();
    let mut command = world.program(bash);
    command.env_clear().env("HOME", world.path("dev"));
    command.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()));
    let mut process = Process::spawn(command.uid(uid).gid(uid).stdin(Stdio::piped()));
    let input = process.child.as_mut().unwrap().stdin.take().unwrap();
    let mut shell = Shell { process, input, commands_run: 0 };

    let steps = steps();
    assert!(steps.len() > 5, "the guide's commands were not found");
    for (command, shown) in steps {
        let began = Instant::now();
        let mut printed = shell.run(&world, command);
        if command.contains(" &") {
            continue;
        }
        // A person types more slowly than the commands in the background start.
        while !shown.is_empty()
            && shape_of(&printed) != shape_of(&shown)
            && began.elapsed() < patience()
        {
            printed = shell.run(&world, command);
        }
        assert_eq!(shape_of(&printed), shape_of(&shown), "`{command}` printed:\n{printed}");
    }
}
