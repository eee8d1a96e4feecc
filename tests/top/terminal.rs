//! A terminal of 80 by 24 with a shell in it, and the agents that the tests show there.

use std::{path::PathBuf, process::Stdio, time::Instant};

use presenced_testkit::{Actor, Monitor, Op, actor::Process, patience, wait_until, world::*};
use serde_json::{Value, json};

pub const TOP: &str = env!("CARGO_BIN_EXE_presenced-top");

/// Configures `reg` as the agents' presets are.
pub const AGENTS: &str = "[[registry]]\nname = 'reg'\nrecords = ['@/reg/*.json']
    fields = { name = '/name', status = '/status' }\ntree = true\norphans_after = '50ms'\n";

pub struct Terminal<'a> {
    world: &'a World,
    tmux: PathBuf,
    _server: Process,
}

impl<'a> Terminal<'a> {
    /// Opens a terminal, and runs `presenced-top` in it.
    pub fn with_top(world: &'a World) -> Self {
        let terminal = Self::open(world);
        terminal.keys(&["$TOP", "Enter"]);
        terminal
    }

    /// Opens a terminal whose shell has the program's path in `TOP`.
    pub fn open(world: &'a World) -> Self {
        let tmux = need_program("tmux");
        let mut command = world.program(&tmux);
        command.args(["-u", "-S", "tmux", "-f", "/dev/null", "-D"]).stdout(Stdio::null());
        command.env("TOP", TOP).env("LANG", "C.UTF-8").env_remove("NO_COLOR").env_remove("TMUX");
        let terminal = Self { world, tmux, _server: Process::spawn(&mut command) };
        wait_until("tmux to listen", || {
            std::os::unix::net::UnixStream::connect(world.path("tmux")).is_ok()
        });
        terminal.tmux(&[
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "24",
            "env",
            "PS1=ready>",
            "sh",
            "-i",
        ]);
        terminal.expect_line(&["ready>"]);
        terminal
    }

    pub fn tmux(&self, arguments: &[&str]) -> String {
        let mut command = self.world.program(&self.tmux);
        Ran::of(command.args(["-u", "-S", "tmux"]).args(arguments)).says(0, &[]).out
    }

    /// Presses keys, which have tmux's names. Any other word is typed as it is.
    pub fn keys(&self, keys: &[&str]) {
        self.tmux(&[&["send-keys"], keys].concat());
    }

    pub fn screen(&self) -> String {
        self.tmux(&["capture-pane", "-p"])
    }

    /// Waits until `find` finds something on the screen.
    #[track_caller]
    pub fn expect<T>(&self, what: &str, find: impl Fn(&str) -> Option<T>) -> T {
        let began = Instant::now();
        loop {
            let screen = self.screen();
            if let Some(found) = find(&screen) {
                return found;
            }
            assert!(began.elapsed() < patience(), "timed out waiting for {what}:\n{screen}");
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
    }

    /// Waits for a line that has all of these texts, and returns it.
    #[track_caller]
    pub fn expect_line(&self, texts: &[&str]) -> String {
        self.expect(&format!("{texts:?}"), |screen| {
            screen
                .lines()
                .find(|line| texts.iter().all(|text| line.contains(text)))
                .map(str::to_owned)
        })
    }

    #[track_caller]
    pub fn expect_no(&self, text: &str) {
        self.expect(&format!("{text:?} to go"), |screen| {
            if screen.contains(text) { None } else { Some(()) }
        });
    }

    /// Returns the program that the shell is running.
    pub fn program(&self) -> Process {
        let shell = self.tmux(&["display-message", "-p", "#{pane_pid}"]);
        let children = format!("/proc/{0}/task/{0}/children", shell.trim());
        Process::adopt(std::fs::read_to_string(children).unwrap().trim().parse().unwrap())
    }
}

/// Starts the agent `reg/ID`, which works in `~/src/app`, and waits until it is alive.
pub fn agent(world: &World, id: &str, mut record: Value) -> Actor {
    let mut agent = world.actor();
    agent.run(Op::ChangeDirectory(world.shared_dir("home/src/app")));
    record["pid"] = agent.pid.into();
    agent.publish(&world.record(id), record);
    world.expect_alive(id, &agent);
    agent
}

/// Kills an agent once the monitor knows its tree. Without eBPF, it is the listing that finds the members.
pub fn kill(world: &World, monitor: &Monitor, agent: &Actor) {
    monitor.get("/v1/processes");
    agent.kill();
    world.expect(json!({ "type": "dead", "registry": "reg", "pid": agent.pid }));
}
