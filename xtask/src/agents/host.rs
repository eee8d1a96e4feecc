//! A private host for the agent tools: mount and network namespaces with an empty /tmp and /run, only
//! loopback, a mock model, and one user whose uid nobody else has. That user runs the tools in tmux.
//!
//! Only the calling thread and its children are in these namespaces.

use std::{
    cell::Cell,
    ffi::OsStr,
    fs::{self, File},
    os::{
        fd::AsRawFd,
        unix::{
            fs::{MetadataExt, symlink},
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result};
use presenced_testkit::{Monitor, Sandbox, actor::Process, mounts, wait_until};
use rustix::mount::{MountFlags, mount, mount_bind};
use serde_json::{Value, json};

use super::tools::{self, INSTALLED, MODEL_PORT};

/// A tool takes text and an Enter that come close together for a paste, and does not submit it.
const PAUSE_IN_TYPING: Duration = Duration::from_millis(700);

pub struct Host {
    pub sandbox: Sandbox,
    pub uid: u32,
    pub project: PathBuf,
    pub home: PathBuf,
    /// Each prompt has a number of its own, so that its answer can be told on the screen.
    prompts: Cell<u32>,
    _model: Process,
}

impl Host {
    /// `installed` is the directory with the tools, the scripts and copies of our programs.
    pub fn enter(installed: &Path) -> Result<Self> {
        mounts::unshare().context("cannot make a mount namespace")?;
        mounts::leave_network().context("cannot make a network namespace")?;
        run(Command::new("ip").args(["link", "set", "lo", "up"]));
        // It is opened first, because it may be under a directory that is about to be covered.
        let installed = File::open(installed)?;
        for dir in ["/tmp", "/run", "/var/tmp", "/dev/shm"] {
            mount("tmpfs", dir, "tmpfs", MountFlags::empty(), c"mode=1777")?;
        }
        fs::create_dir(INSTALLED)?;
        mount_bind(format!("/proc/self/fd/{}", installed.as_raw_fd()), INSTALLED)?;

        let sandbox = Sandbox::of(Path::new(INSTALLED).join("presenced"));
        let uid = 2_100_000_000 + std::process::id();
        let home = sandbox.path("dev");
        let project = home.join("app");
        let passwd = format!("dev:*:{uid}:{uid}::{}:/bin/bash\n", home.display());
        for (name, text) in [("passwd", &*passwd), ("nsswitch.conf", "passwd: files\n")] {
            fs::write(sandbox.path(name), text)?;
            mount_bind(sandbox.path(name), Path::new("/etc").join(name))?;
        }
        for (name, text) in tools::settings(&project.to_string_lossy()) {
            fs::create_dir_all(home.join(name).parent().unwrap_or(&home))?;
            fs::write(home.join(name), text)?;
        }
        let runtime_dir = PathBuf::from(format!("/run/user/{uid}"));
        run(Command::new("mkdir").arg("-pm700").args([&project, &runtime_dir]));
        // The user's programs are not told where the monitor is, and must find it by themselves.
        fs::create_dir(runtime_dir.join("presenced"))?;
        symlink(sandbox.api(), runtime_dir.join("presenced/presenced.sock"))?;
        run(Command::new("chown")
            .arg("-R")
            .arg(format!("{uid}:{uid}"))
            .args([&home, &runtime_dir]));

        // A tool may kill the process group when the shell exits, so the shell must outlast `setsid`.
        let server = format!("setsid nohup node {INSTALLED}/server.js >/dev/null 2>&1 & sleep 1");
        let mut model = sandbox.program(format!("{INSTALLED}/node_modules/.bin/node"));
        model.args([format!("{INSTALLED}/model.js"), MODEL_PORT.to_string(), server]);
        model.current_dir(sandbox.shared_dir("calls"));
        let model = Process::spawn(model.stdout(File::create(sandbox.path("model.log"))?));
        Ok(Self { sandbox, uid, project, home, prompts: Cell::new(0), _model: model })
    }

    /// Returns a command that runs as the user, with nothing of our own environment.
    pub fn as_user(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(tools::environment());
        command.env("PATH", format!("{INSTALLED}:{INSTALLED}/node_modules/.bin:/usr/bin:/bin"));
        command.env("HOME", &self.home).env("XDG_RUNTIME_DIR", format!("/run/user/{}", self.uid));
        command.env("SHELL", "/bin/bash").env("LANG", "C.UTF-8");
        command.uid(self.uid).gid(self.uid).current_dir(&self.project).stdin(Stdio::null());
        command
    }

    /// Runs `presenced` as the user, and returns what it prints.
    pub fn presenced(&self, arguments: &[&str]) -> String {
        run(self.as_user(Path::new(INSTALLED).join("presenced")).args(arguments))
    }

    /// Runs a line of shell as the user.
    pub fn shell(&self, line: &str) -> String {
        run(self.as_user("sh").args(["-c", line]))
    }

    /// Starts a monitor as root, for this host's user only.
    pub fn start_monitor(&self) -> Monitor {
        let uid = self.uid;
        self.sandbox.configure(&format!(
            "[[registry]]\npreset = 'agents'\nusers = [{uid}]\norphans_after = '1s'"
        ));
        Monitor::start(&self.sandbox, &[])
    }

    /// Opens a terminal with a shell in it, and types a command there.
    pub fn open_terminal(&self, terminal: &str, command: &str) {
        self.tmux(&["new-session", "-d", "-s", terminal, "-x", "100", "-y", "50", "bash --norc"]);
        self.tmux(&["send-keys", "-t", terminal, command, "Enter"]);
    }

    pub fn screen(&self, terminal: &str) -> String {
        self.tmux(&["capture-pane", "-p", "-t", terminal])
    }

    pub fn wait_for_text(&self, terminal: &str, text: &str) {
        wait_until(&format!("{text:?} in {terminal}"), || self.screen(terminal).contains(text));
    }

    /// Presses a key once the screen has stopped changing. A spinner never stops, so it is pressed anyway.
    pub fn press(&self, terminal: &str, key: &str) {
        for _ in 0..8 {
            let earlier = self.screen(terminal);
            std::thread::sleep(PAUSE_IN_TYPING);
            if self.screen(terminal) == earlier {
                break;
            }
        }
        self.tmux(&["send-keys", "-t", terminal, key]);
    }

    pub fn submit(&self, terminal: &str, text: &str) {
        self.press(terminal, text);
        self.wait_for_text(terminal, text);
        self.press(terminal, "Enter");
    }

    /// Sends a prompt of a `kind` that `model.js` knows. Returns the answer once it is on the screen.
    pub fn prompt(&self, terminal: &str, kind: &str) -> String {
        let number = self.next_prompt();
        self.submit(terminal, &format!("{kind}-{number}"));
        self.wait_for_answer(terminal, &number)
    }

    /// Has the model call one of the agent's tools. Returns the number to give to `result_of`.
    pub fn begin_call(&self, terminal: &str, tool: &str, input: Value) -> String {
        let number = self.next_prompt();
        let call = json!({ "tool": tool, "input": input });
        fs::write(self.sandbox.path(format!("calls/{number}.json")), call.to_string()).unwrap();
        self.submit(terminal, &format!("call-{number}"));
        number
    }

    /// Returns what the model was sent after a call, as JSON with no spaces and no escapes.
    pub fn result_of(&self, terminal: &str, number: &str) -> String {
        self.wait_for_answer(terminal, number);
        fs::read_to_string(self.sandbox.path(format!("calls/{number}.result"))).unwrap()
    }

    /// Has the model call a tool, and asserts that the result has each of `texts`.
    pub fn call(&self, terminal: &str, tool: &str, input: Value, texts: &[&str]) {
        let result = self.result_of(terminal, &self.begin_call(terminal, tool, input));
        for text in texts {
            assert!(
                result.contains(&text.replace(' ', "")),
                "the result of {tool} lacks {text}: {result}"
            );
        }
    }

    fn next_prompt(&self) -> String {
        self.prompts.set(self.prompts.get() + 1);
        // With two digits, no answer is the beginning of another.
        format!("{:02}", self.prompts.get())
    }

    fn wait_for_answer(&self, terminal: &str, number: &str) -> String {
        let answer = format!("finished-{number}");
        self.wait_for_text(terminal, &answer);
        answer
    }

    /// Returns the user's files that match a pattern of `find -path`.
    pub fn files(&self, pattern: &str) -> Vec<String> {
        let mut find = Command::new("find");
        find.arg(&self.home).args(["/run/user", "-ignore_readdir_race", "-path", pattern]);
        String::from_utf8_lossy(&find.output().unwrap().stdout).lines().map(str::to_owned).collect()
    }

    /// Returns the pids of the user's processes that run this script.
    pub fn running(&self, script: &str) -> Vec<u32> {
        let end = format!("node\0{INSTALLED}/{script}\0");
        let mut pids = self.users_pids();
        pids.retain(|pid| {
            fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.ends_with(end.as_bytes()))
        });
        pids
    }

    fn users_pids(&self) -> Vec<u32> {
        let entries = fs::read_dir("/proc").unwrap().flatten();
        let own = entries.filter(|entry| entry.metadata().is_ok_and(|it| it.uid() == self.uid));
        own.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        run(self.as_user("tmux").args(arguments))
    }

    fn print_screens_and_logs(&self) {
        let listed = self.as_user("tmux").args(["list-sessions", "-F", "#S"]).output();
        for terminal in listed.iter().flat_map(|it| str::from_utf8(&it.stdout)).flat_map(str::lines)
        {
            eprintln!("== the terminal {terminal}\n{}", self.screen(terminal).trim_end());
        }
        for log in ["model.log", "monitor.log"] {
            eprintln!(
                "== {log}\n{}",
                fs::read_to_string(self.sandbox.path(log)).unwrap_or_default()
            );
        }
        for event in self.sandbox.log() {
            eprintln!("{event}");
        }
    }
}

impl Drop for Host {
    /// Kills the user's processes. We have started each of them, since nobody else has that uid.
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.print_screens_and_logs();
        }
        wait_until("the user's processes to end", || {
            let mut left: Vec<_> =
                self.users_pids().into_iter().flat_map(Process::try_adopt).collect();
            left.retain(|process| !process.has_ended());
            // Dropping a `Process` kills it.
            left.is_empty()
        });
    }
}

/// Runs a command that must succeed, and returns its standard output.
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{:?}: {errors}", Vec::from_iter(command.get_args()));
    String::from_utf8_lossy(&output.stdout).into_owned()
}
