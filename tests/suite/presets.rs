//! Tests the presets, which are built-in configurations, against the real programs that they are
//! for. After a kill, the monitor must remove what the preset says. A clean stop must draw no
//! complaint about a missing file from the program.
//!
//! Each program uses its default paths, in private namespaces where those lead to nothing real.
//!
//! A session's generation is a number that tells it from earlier sessions with the same id.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`.

use std::{
    fs::{self, File},
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use presenced_testkit::{Monitor, actor::Process, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Suite, host::*, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(neovim);
    suite.once(zellij);
    suite.once(vscode);
    suite.once(x11);
    suite.once(chromium);
    suite.once(ssh_control);
    suite.once(ssh_agent_before_openssh_10_1);
    suite.once(ssh_agent_from_openssh_10_1);
    suite.once(jupyter);
    suite.once(postgres);
}

/// A monitor of one preset, on a private host.
struct PresetTest {
    monitor: Monitor,
    world: World,
}

/// A program that is up, with the processes that it has started. All are killed when this is
/// dropped.
struct Running {
    owner: Process,
    session: Value,
    _other_processes: Vec<Process>,
}

impl Drop for PresetTest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}

impl PresetTest {
    fn new(world: World, preset: &str) -> Self {
        let world = private_host(world);
        Self { monitor: world.start_with(world.presenced(), "", &["--preset", preset]), world }
    }

    /// Returns a command whose output is added to the log.
    fn command(&self, program: impl AsRef<Path>, arguments: &[&str]) -> Command {
        let mut command = logged_in(&self.world, program.as_ref());
        let log = File::options().append(true).create(true).open(self.world.path("log")).unwrap();
        command.args(arguments).stdout(log.try_clone().unwrap()).stderr(log);
        command
    }

    fn run(&self, program: impl AsRef<Path>, arguments: &[&str]) {
        let status = self.command(program, arguments).status().unwrap();
        assert!(status.success(), "{arguments:?}: {}", self.log());
    }

    fn log(&self) -> String {
        fs::read_to_string(self.world.path("log")).unwrap_or_default()
    }

    /// Waits for the one session, and for `count` files that have one of `names` in their names.
    fn await_start(&self, started: Vec<Process>, (names, count): (&[&str], usize)) -> Running {
        let is_up = |session: &Value| session["state"] == "alive" && session["pid"].is_u64();
        let session = wait_for("a session", || self.monitor.sessions().into_iter().find(is_up));
        wait_until(&format!("{count} of {names:?}"), || files_named(names).len() == count);
        let owner = Process::adopt(session["pid"].as_u64().unwrap() as u32);
        let mut others: Vec<_> = started.iter().chain([&owner]).flat_map(descendants).collect();
        others.extend(started);
        Running { owner, session, _other_processes: others }
    }

    /// Counts the files that were removed. Directories are left out, since one can follow much later.
    fn removals(&self) -> usize {
        let removed = |pattern| self.world.count(pattern);
        removed(json!({ "type": "removed" }))
            - removed(json!({ "type": "removed", "kind": "directory" }))
    }

    fn kill(&self, running: Running) {
        running.owner.kill();
        let generation = &running.session["generation"];
        self.world.expect(json!({ "generation": generation, "outcome": "killed" }));
    }

    /// Starts the program, kills it, starts it again, and stops it cleanly. `files` gives parts of its
    /// files' names, and how many such files it has while it runs. Returns the first session's id, and how many
    /// files the monitor removed after the clean stop.
    fn check_life_cycle(
        &self,
        files: (&[&str], usize),
        start: impl Fn() -> Vec<Process>,
        stop: impl Fn(&Process),
    ) -> (String, usize) {
        let first = self.await_start(start(), files);
        let id = first.session["id"].as_str().unwrap().to_owned();
        self.kill(first);
        wait_until("its files to go", || files_named(files.0).is_empty());

        let second = self.await_start(start(), files);
        let removals = self.removals();
        stop(&second.owner);
        second.owner.await_end();
        wait_until("its files to go", || files_named(files.0).is_empty());
        wait_until("the session to end", || self.monitor.sessions().is_empty());
        let is_complaint = |line: &&str| {
            let words = ["error", "fail", "no such", "enoent", "cannot", "warn"];
            files.0.iter().any(|name| line.contains(name))
                && words.iter().any(|word| line.to_lowercase().contains(word))
        };
        assert_eq!(self.log().lines().find(is_complaint), None);
        (id, self.removals() - removals)
    }
}

/// Sends the signal once the process has a handler for it, and so will clean up.
fn stop_by(signal: Signal, process: &Process) {
    // Field 34 of /proc/PID/stat is the mask of the signals that have a handler.
    let caught = || presenced_testkit::actor::stat_field(process.pid, 34).unwrap().parse::<u64>();
    wait_until("a handler", || caught().unwrap() & 1 << (signal.as_raw() - 1) != 0);
    process.signal(signal);
}

fn terminate(process: &Process) {
    stop_by(Signal::TERM, process);
}

fn neovim(world: World) {
    let nvim = need_program("nvim");
    let test = PresetTest::new(world, "neovim");
    let start = || vec![Process::spawn(&mut test.command(&nvim, &["--headless", "--clean"]))];
    let quit = |owner: &Process| {
        let server = format!("/run/user/0/nvim.{}.0", owner.pid);
        test.run(&nvim, &["--headless", "--server", &server, "--remote-send", ":qa!<CR>"]);
    };
    let (id, left) = test.check_life_cycle((&["nvim."], 1), start, quit);
    assert!(left == 0 && id.starts_with("nvim.") && id.ends_with(".0"), "{id}");
}

fn zellij(world: World) {
    let zellij = need_program("zellij");
    let test = PresetTest::new(world, "zellij");
    let start = || {
        test.run(&zellij, &["attach", "--create-background", "my.work"]);
        Vec::new()
    };
    // Under load, `kill-session` can miss a session that has just started. The cause is not known.
    let quit = |_: &Process| {
        let mut kill = test.command(&zellij, &["kill-session", "my.work"]);
        wait_until("zellij to find its session", || kill.status().unwrap().success());
    };
    assert_eq!(test.check_life_cycle((&["my.work"], 1), start, quit), ("my.work".into(), 0));
}

fn vscode(world: World) {
    let server = need_program("code-server");
    let browser = need_program("chromium");
    let test = PresetTest::new(world, "vscode");
    let extensions = format!("--extensions-dir={}", test.world.shared_dir("ext").display());
    let arguments = ["--auth=none", "--disable-update-check", "--disable-telemetry", &extensions];
    let server = Process::spawn(&mut test.command(server, &arguments));
    wait_until("the server", || test.log().contains("HTTP server listening"));
    // The socket is made by the process that serves one window.
    let open_window = || {
        let arguments = [&HEADLESS[..], &["http://127.0.0.1:8080"]].concat();
        vec![Process::spawn(&mut test.command(&browser, &arguments))]
    };
    let kill_descendants = KillDescendants(&server);
    // `server` may be a script that has started the real Node process.
    let started = descendants(&server);
    let is_node =
        |it: &&Process| fs::read_link(format!("/proc/{}/exe", it.pid)).unwrap().ends_with("node");
    let node = [&server].into_iter().chain(started.iter().rev()).find(is_node).unwrap();
    let (id, _) = test.check_life_cycle((&["vscode-ipc"], 1), open_window, |_| terminate(node));
    assert!(id.starts_with("vscode-ipc-"), "{id}");
    drop(kill_descendants);
}

/// When this is dropped, it kills every process that the given one has started by then.
struct KillDescendants<'a>(&'a Process);

impl Drop for KillDescendants<'_> {
    fn drop(&mut self) {
        // Each process is killed as the returned list is dropped.
        descendants(self.0);
    }
}

fn x11(world: World) {
    let xvfb = need_program("Xvfb");
    let test = PresetTest::new(world, "x11");
    let start = || vec![Process::spawn(&mut test.command(&xvfb, &[":77"]))];
    assert_eq!(test.check_life_cycle((&["X77"], 2), start, terminate), ("77".into(), 0));
    assert!(Path::new("/tmp/.X11-unix").is_dir());
}

fn chromium(world: World) {
    let chromium = need_program("chromium");
    let test = PresetTest::new(world, "chromium");
    // A headless browser has no default profile.
    let profile = format!("--user-data-dir={}", test.world.path("home/.config/chromium").display());
    let arguments = [&HEADLESS[..], &[&profile]].concat();
    let start = || vec![Process::spawn(&mut test.command(&chromium, &arguments))];
    let quit = |owner: &Process| stop_by(Signal::INT, owner);
    assert_eq!(test.check_life_cycle((&["Singleton"], 5), start, quit), ("chromium".into(), 0));
    test.world.expect(json!({ "type": "removed", "kind": "directory" }));
}

fn ssh_control(world: World) {
    let sshd = need_program("sshd");
    let ssh = need_program("ssh");
    let test = PresetTest::new(world, "ssh-control");
    let dir = test.world.path("home/.ssh");
    for dir in [&dir.join("control"), Path::new("/run/sshd"), Path::new("/var/empty")] {
        fs::create_dir_all(dir).unwrap();
    }
    let key = dir.join("key").display().to_string();
    test.run("ssh-keygen", &["-q", "-t", "ed25519", "-N", "", "-f", &key]);
    let config = format!(
        "ProxyCommand {} -ie -f /dev/null -h {key} -o AuthorizedKeysFile={key}.pub -o StrictModes=no
        IdentityFile {key}\nStrictHostKeyChecking no\nBatchMode yes\nControlPath ~/.ssh/control/%r@%h:%p",
        sshd.display()
    );
    fs::write(dir.join("config"), config).unwrap();
    let start = || vec![Process::spawn(&mut test.command(&ssh, &["-MN", "-p2222", "10.0.0.1"]))];
    let quit = |_: &Process| test.run(&ssh, &["-O", "exit", "-p2222", "10.0.0.1"]);
    assert_eq!(
        test.check_life_cycle((&["root@"], 1), start, quit),
        ("root@10.0.0.1:2222".into(), 0)
    );
}

/// Finds the ssh-agent of an OpenSSH that does or does not keep its sockets in the home.
fn ssh_agent(feature: &str, uses_home: bool) -> PathBuf {
    let suits = |agent: &PathBuf| {
        let said = Ran::of(Command::new(agent.with_file_name("ssh")).arg("-V")).err;
        let numbers = said.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse::<u32>);
        numbers.take(2).ge([10, 1]) == uses_home
    };
    let found = programs_named("ssh-agent").into_iter().find(suits);
    found.unwrap_or_else(|| skip(feature, "no such ssh-agent is on PATH"))
}

fn ssh_agent_before_openssh_10_1(world: World) {
    let agent = ssh_agent("ssh-agent", false);
    let test = PresetTest::new(world, "ssh-agent");
    let start = || vec![Process::spawn(&mut test.command(&agent, &["-D"]))];
    let (id, left) = test.check_life_cycle((&["ssh-", "agent."], 2), start, terminate);
    assert!(left == 0 && id.starts_with("agent."), "{id}");
}

fn ssh_agent_from_openssh_10_1(world: World) {
    let agent = ssh_agent("openssh-10", true);
    let test = PresetTest::new(world, "ssh-agent");
    let start = || vec![Process::spawn(&mut test.command(&agent, &["-D"]))];
    let (id, left) = test.check_life_cycle((&[".agent."], 1), start, terminate);
    assert_eq!((id.split('.').count(), left), (4, 0), "{id}");
    assert!(test.world.path("home/.ssh/agent").is_dir());
}

fn jupyter(world: World) {
    let jupyter = need_program("jupyter-server");
    let curl = need_program("curl");
    let test = PresetTest::new(world, "jupyter");
    fs::write(test.world.path("notes.txt"), "").unwrap();
    let arguments = ["--allow-root", "--no-browser", "notes.txt"];
    let start = || vec![Process::spawn(&mut test.command(&jupyter, &arguments))];
    // Jupyter can hang on a signal that arrives before its event loop runs, so it must answer first.
    let quit = |owner: &Process| {
        let mut request = test.command(&curl, &["-fs", "--noproxy", "*", "localhost:8888/api"]);
        wait_until("Jupyter to answer", || request.status().unwrap().success());
        terminate(owner);
    };
    let (id, left) = test.check_life_cycle((&["jpserver"], 3), start, quit);
    assert!(left == 0 && id.starts_with("jpserver-"), "{id}");
}

fn postgres(world: World) {
    let program = need_program("postgres").canonicalize().unwrap();
    let mut test = PresetTest::new(world, "postgres");
    // PostgreSQL refuses to run as root, and another user may not reach where it is installed.
    let prefix = test.world.shared_dir("pg");
    rustix::mount::mount_bind(program.ancestors().nth(2).unwrap(), &prefix).unwrap();
    test.world.mounted(&prefix);
    let data = "/var/lib/postgresql/18/main";
    fs::create_dir_all(data).and_then(|()| chown(data, Some(ALICE), None)).unwrap();
    let as_alice = |name: &str, arguments: &[&str]| {
        let mut command = test.command(prefix.join("bin").join(name), &["-D", data]);
        command.args(arguments).env("LC_ALL", "C").uid(ALICE).gid(ALICE);
        command
    };
    assert!(as_alice("initdb", &["--no-sync"]).status().unwrap().success(), "{}", test.log());
    let lock = Path::new(data).join("postmaster.pid");
    let files = (&[".s.PGSQL"][..], 2);
    let start = |times| {
        let server = Process::spawn(&mut as_alice("postgres", &["-k", "/tmp"]));
        wait_until("the server", || test.log().matches("ready to accept").count() == times);
        test.await_start(vec![server], files)
    };

    let first = start(1);
    assert_fits(&first.session, json!({ "id": "18/main", "meta": { "port": "5432" } }));
    let backends = descendants(&first.owner);
    test.kill(first);
    for backend in &backends {
        backend.await_end();
    }
    test.world.expect(json!({ "type": "kept", "path": lock, "reason": "observe-only" }));
    let second = start(2);
    terminate(&second.owner);
    test.world.expect(json!({ "generation": second.session["generation"], "outcome": "clean" }));
    assert_eq!(test.world.count(json!({ "type": "removed" })), 0);
    let log = test.log();
    assert!(log.contains("automatic recovery in progress") && !log.contains("could not"), "{log}");
}
