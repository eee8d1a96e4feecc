//! The `World` that every test is given, and the helpers that the tests share.
//!
//! A `World` wraps a `Sandbox`, a temporary directory with its own home,
//! configuration, state directory and API socket. It starts monitors (`presenced run`) there, and
//! actors, which are child processes that bind sockets, write records, fork and exit on command.
//! Both are killed when they are dropped. Its `expect` methods wait for what the monitor should do,
//! and panic if that never happens.
//!
//! A source is a way for the monitor to learn of a death, such as an eBPF probe or a pidfd. A test
//! can be limited to one, with the periodic check off, so that nothing else hides a fault in it.

use std::{
    cell::Cell,
    ffi::CStr,
    fmt, fs,
    os::unix::{fs::MetadataExt, net::UnixListener, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Output},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use rustix::mount::{self, MountFlags, UnmountFlags};
use serde_json::{Value, json};

use crate::{
    Actor, Monitor, Op, Sandbox,
    actor::Process,
    mounts::{self, HungMount},
    sandbox::names_in,
    suite::presenced_binary,
    wait_for, wait_until,
};

/// `ALICE` and `BOB` are two unprivileged users, who need no account.
pub const ALICE: u32 = 61_001;
pub const BOB: u32 = 61_002;

/// Configures the registry `reg`, with JSON records and sockets. A test may append further keys.
/// `@/` stands for the sandbox.
pub const REG: &str =
    "[[registry]]\nname = 'reg'\nrecords = ['@/reg/*.json']\nsockets = ['@/reg/*.sock']\n";

/// Configures `reg` with no records, so that each socket is a session.
pub const SOCKETS: &str = "[[registry]]\nname = 'reg'\nsockets = ['@/reg/*.sock']\n";
/// Configures `reg` with pidfiles as its records.
pub const PIDFILES: &str =
    "[[registry]]\nname = 'reg'\nrecords = ['@/reg/*.pid']\nformat = 'pidfile'\n";

/// How the deaths in a test show: as the exit of a process, or as the close of a socket.
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    Exit,
    Close,
}

pub const EXIT: &[Sign] = &[Sign::Exit];
pub const CLOSE: &[Sign] = &[Sign::Close];
pub const EITHER: &[Sign] = &[Sign::Exit, Sign::Close];
/// No source reports the test's changes, so only the periodic check can find them.
pub const SILENT: &[Sign] = &[];

/// The sources that the monitor may use: all that work here, or just one. `Probe` leaves it only
/// the periodic check, with its connect probe.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    All,
    EbpfExit,
    EbpfClose,
    Pidfd,
    Inotify,
    Probe,
}

impl Mode {
    pub const ALL: [Self; 6] =
        [Self::All, Self::EbpfExit, Self::EbpfClose, Self::Pidfd, Self::Inotify, Self::Probe];

    /// Returns the name that `--sources` takes, which also ends the test's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::EbpfExit => "ebpf-exit",
            Self::EbpfClose => "ebpf-close",
            Self::Pidfd => "pidfd",
            Self::Inotify => "inotify",
            Self::Probe => "probe",
        }
    }

    fn reports(self, sign: Sign) -> bool {
        match self {
            Self::All => true,
            Self::EbpfExit | Self::Pidfd => sign == Sign::Exit,
            Self::EbpfClose | Self::Inotify => sign == Sign::Close,
            Self::Probe => false,
        }
    }
}

/// The panic payload with which a test says that it cannot run here.
pub struct Skip {
    feature: String,
    why: String,
}

impl Skip {
    pub fn is_required(&self) -> bool {
        std::env::var("PRESENCED_REQUIRE")
            .is_ok_and(|list| list.split(',').any(|feature| feature == self.feature))
    }
}

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "needs {}: {}", self.feature, self.why)
    }
}

thread_local! {
    /// Whether this thread is unwinding because of `skip`, and not because of a failure.
    static SKIPPING: Cell<bool> = const { Cell::new(false) };
}

/// Ends the test, which is then reported as ignored for lack of `feature`.
pub fn skip(feature: &str, why: impl ToString) -> ! {
    SKIPPING.set(true);
    std::panic::resume_unwind(Box::new(Skip { feature: feature.to_owned(), why: why.to_string() }))
}

pub fn need_root() {
    if !rustix::process::geteuid().is_root() {
        skip("root", "not running as root");
    }
}

/// Skips the test outside a throwaway QEMU guest. `why` says what it would do to a real host.
pub fn need_guest(why: &str) {
    if !crate::in_guest() {
        skip("guest", format!("{why}, so `cargo xtask vm-test` runs it"));
    }
}

/// Returns the program's path, or skips the test if it is not on PATH.
pub fn need_program(name: &str) -> PathBuf {
    need_program_for(name, name)
}

/// Does the same as `need_program`, but PRESENCED_REQUIRE knows the program as `feature`.
pub fn need_program_for(feature: &str, name: &str) -> PathBuf {
    let found = programs_named(name).into_iter().next();
    found.unwrap_or_else(|| skip(feature, format!("{name} is not on PATH")))
}

pub fn programs_named(name: &str) -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).map(|dir| dir.join(name)).filter(|file| file.is_file()).collect()
}

/// The `sources` field of a monitor's status, which says which sources work on this host.
static SOURCES: LazyLock<Value> = LazyLock::new(|| {
    let world = World::new(Mode::All, EITHER);
    world.start("").get("/v1/status")["sources"].take()
});

pub fn has_source(name: &str) -> bool {
    SOURCES[name]["active"] == true
}

pub fn need_source(name: &str) {
    if !has_source(name) {
        skip(name, SOURCES[name]["detail"].as_str().unwrap());
    }
}

/// Returns a uid that no other test has, nor any real user, for a test that matches processes by name.
pub fn unused_uid() -> u32 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    need_root();
    2_000_000_000 + std::process::id() % 1_000_000 * 100 + TAKEN.fetch_add(1, Relaxed)
}

pub struct World {
    pub mode: Mode,
    /// Whether the periodic check is off, so that only the chosen source can report a death.
    pub unaided: bool,
    /// These mount points are unmounted when the test ends.
    mounts: Vec<PathBuf>,
    sandbox: Sandbox,
}

impl std::ops::Deref for World {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // A test that fails prints the end of the monitor's output and of its event log.
        if std::thread::panicking() && !SKIPPING.get() {
            let tail = |path: PathBuf| {
                let text = fs::read_to_string(path).unwrap_or_default();
                text.lines()
                    .skip(text.lines().count().saturating_sub(25))
                    .collect::<Vec<_>>()
                    .join("\n")
            };
            eprintln!(
                "{}\n{}",
                tail(self.path("monitor.log")),
                tail(self.state().join("events.jsonl"))
            );
        }
        for point in self.mounts.iter().rev() {
            let _ = mount::unmount(point, UnmountFlags::DETACH);
        }
    }
}

impl World {
    pub fn new(mode: Mode, signs: &[Sign]) -> Self {
        if mode != Mode::All {
            need_source(mode.name());
        }
        let unaided = signs.iter().any(|sign| mode.reports(*sign));
        Self { mode, unaided, mounts: Vec::new(), sandbox: Sandbox::new(presenced_binary()) }
    }

    /// Writes the configuration file, with the periodic check either frequent or in effect off.
    pub fn write_config(&self, text: &str) -> PathBuf {
        self.configure(&format!(
            "sweep_interval = '{}'\n{text}",
            if self.unaided { "1h" } else { "50ms" }
        ))
    }

    /// Starts a monitor with this configuration, and waits until its first scan is done.
    pub fn start(&self, config: &str) -> Monitor {
        self.start_with(self.presenced(), config, &[])
    }

    /// Does the same as `start`, with `command` in place of `presenced`, and further arguments.
    pub fn start_with(&self, command: Command, config: &str, arguments: &[&str]) -> Monitor {
        self.write_config(config);
        let forced =
            if self.mode == Mode::All { vec![] } else { vec!["--sources", self.mode.name()] };
        Monitor::launch(self, command, &[&forced, arguments].concat()).ready()
    }

    pub fn presenced_as(&self, uid: u32) -> Command {
        let mut command = self.program(self.public_binary());
        command.uid(uid).gid(uid);
        command
    }

    /// Runs `presenced` with these arguments, and waits for it to end.
    pub fn cli(&self, arguments: &[&str]) -> Ran {
        Ran::of(self.presenced().args(arguments))
    }

    /// Starts an actor that runs as this user.
    pub fn actor_of(&self, uid: u32) -> Actor {
        need_root();
        let mut actor = self.actor();
        actor.run(Op::User(uid));
        actor
    }

    /// Starts an actor that listens on `reg/ID.sock`, and names it in `reg/ID.json`. The record has
    /// no pid, so the monitor must find out who holds the socket.
    pub fn serve(&self, id: &str) -> Actor {
        self.serve_by(self.actor(), id)
    }

    /// Does the same as `serve`, with an actor that already runs.
    pub fn serve_by(&self, mut actor: Actor, id: &str) -> Actor {
        actor.listen(&self.socket(id));
        actor.publish(&self.record(id), json!({ "endpoint": self.socket(id) }));
        actor
    }

    /// Does the same as `serve`, but the record also has the actor's pid.
    pub fn serve_with_pid(&self, id: &str) -> Actor {
        let mut actor = self.actor();
        actor.listen(&self.socket(id));
        actor.publish(&self.record(id), json!({ "pid": actor.pid, "endpoint": self.socket(id) }));
        actor
    }

    /// Starts an actor whose record has a pid and no endpoint.
    pub fn announce(&self, id: &str) -> Actor {
        let mut actor = self.actor();
        actor.publish(&self.record(id), json!({ "pid": actor.pid }));
        actor
    }

    /// Leaves the record and the socket file of a server that has been killed.
    pub fn leave_dead_files(&self, id: &str) {
        let server = self.serve(id);
        server.kill();
    }

    /// Returns a pid that no process has. Its actor is dropped, and so killed, at once.
    pub fn dead_pid(&self) -> u32 {
        self.actor().pid
    }

    /// Returns the logged events of this type for the session `id`.
    pub fn events(&self, kind: &str, id: &str) -> Vec<Value> {
        self.log().into_iter().filter(|event| event["type"] == kind && event["id"] == id).collect()
    }

    /// Waits for an event that has all the fields of `pattern`. Reading the log makes the monitor
    /// check nothing, so it cannot stand in for a source.
    #[track_caller]
    pub fn expect(&self, pattern: Value) -> Value {
        wait_for(&format!("the event {pattern}"), || {
            self.log().into_iter().find(|event| fits(event, &pattern))
        })
    }

    /// Counts the events logged so far that have all the fields of `pattern`.
    pub fn count(&self, pattern: Value) -> usize {
        self.log().iter().filter(|event| fits(event, &pattern)).count()
    }

    #[track_caller]
    pub fn expect_alive(&self, id: &str, owner: &Actor) -> Value {
        self.expect(json!({ "type": "alive", "id": id, "pid": owner.pid }))
    }

    /// Waits to learn whether a file of the session that had this `ending` is `kept` or `removed`.
    #[track_caller]
    pub fn fate_of(&self, kind: &str, ending: &Value) -> Value {
        self.expect(json!({ "kind": kind, "generation": ending["generation"] }))
    }

    /// Waits for the session to die and its files to go. Asserts that it ended once, for `reason`,
    /// and returns that event.
    #[track_caller]
    pub fn expect_reclaimed(&self, id: &str, reason: &str) -> Value {
        self.expect(json!({ "type": "dead", "id": id }));
        self.expect_gone(&[self.record(id), self.socket(id)]);
        let endings = [self.events("dead", id), self.events("withdrawn", id)].concat();
        assert_eq!(endings.len(), 1, "{endings:?}");
        assert_eq!(endings[0]["reason"], reason, "{}", endings[0]);
        endings[0].clone()
    }

    #[track_caller]
    pub fn expect_gone(&self, paths: &[PathBuf]) {
        wait_until(&format!("{paths:?} to go"), || {
            paths.iter().all(|path| path.symlink_metadata().is_err())
        });
    }

    /// Waits until `dir` holds exactly these sorted names. Hidden files count too.
    #[track_caller]
    pub fn expect_only(&self, dir: &str, names: &[&str]) {
        wait_until(&format!("{dir} to hold only {names:?}"), || names_in(&self.path(dir)) == names);
    }

    /// Makes the monitor check the session until it is alive, or is indeterminate for `reason` if
    /// one is given. Asserts that it was never called dead and lost no file, and returns it.
    #[track_caller]
    pub fn expect_unharmed(&self, monitor: &Monitor, id: &str, reason: Option<&str>) -> Value {
        let state = if reason.is_some() { "indeterminate" } else { "alive" };
        let session = wait_for(&format!("{id} to be {state} ({reason:?})"), || {
            let (_, session) = monitor.call("GET", &format!("/v1/sessions/reg/{id}"), "");
            assert_ne!(session["state"], "dead", "{session}");
            let expected = json!({ "state": state, "reason": reason });
            if fits(&session, &expected) { Some(session) } else { None }
        });
        for harm in ["dead", "removed"] {
            assert_eq!(self.count(json!({ "type": harm, "generation": session["generation"] })), 0);
        }
        assert!(
            session["record"].as_str().is_none_or(|record| fs::symlink_metadata(record).is_ok())
        );
        session
    }

    /// Mounts a filesystem that only this thread, and the processes that it starts, can see.
    pub fn mount(&mut self, filesystem: &str, source: &str, point: &Path, options: &CStr) {
        self.unshare_mounts();
        fs::create_dir_all(point).unwrap();
        if let Err(error) = mount::mount(source, point, filesystem, MountFlags::empty(), options) {
            skip(filesystem, format!("cannot mount it: {error}"));
        }
        self.mounted(point);
    }

    /// Notes a mount point, so that it is unmounted when the test ends.
    pub fn mounted(&mut self, point: &Path) {
        self.mounts.push(point.to_owned());
    }

    /// Moves this thread into a private mount namespace, unless it has mounted something already.
    pub fn unshare_mounts(&self) {
        need_root();
        if self.mounts.is_empty() {
            mounts::unshare().unwrap_or_else(|error| skip("namespaces", error));
        }
    }

    /// Mounts a filesystem of this user's that never answers.
    pub fn hang(&mut self, name: &str, uid: u32) -> HungMount {
        self.unshare_mounts();
        self.mounted(&self.path(name));
        HungMount::new(&self.path(name), uid).unwrap_or_else(|error| skip("fuse", error))
    }

    /// Shows `backing` at `point` through FUSE, and returns the server.
    pub fn bindfs(&mut self, backing: &Path, point: &Path, options: &[&str]) -> Process {
        let bindfs = need_program_for("fuse", "bindfs");
        // This trial mount skips the test where FUSE does not work.
        drop(self.hang("trial", 0));
        let device = || fs::metadata(point).unwrap().dev();
        let before = device();
        let server =
            Process::spawn(self.program(bindfs).arg("-f").args(options).args([backing, point]));
        self.mounted(point);
        wait_until("the mount", || device() != before);
        server
    }
}

/// Whether `value` has every field of `pattern`, at any depth. A missing field counts as null.
pub fn fits(value: &Value, pattern: &Value) -> bool {
    match pattern {
        Value::Object(fields) => {
            value.is_object() && fields.iter().all(|(key, field)| fits(&value[key], field))
        }
        _ => value == pattern,
    }
}

#[track_caller]
pub fn assert_fits(value: &Value, pattern: Value) {
    assert!(fits(value, &pattern), "{value} does not fit {pattern}");
}

/// Makes a socket file that nothing is bound to.
pub fn dead_socket(path: &Path) {
    use rustix::fs::{CWD, FileType, Mode, mknodat};
    mknodat(CWD, path, FileType::Socket, Mode::from_raw_mode(0o755), 0).unwrap();
}

pub fn listener(path: &Path) -> UnixListener {
    UnixListener::bind(path).unwrap()
}

/// Returns a configuration for nginx with this `server` block. It has no worker processes, so that
/// a test that fails leaves none behind.
pub fn nginx_config(server: &str) -> String {
    let scratch = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|module| format!("{module}_temp_path scratch;"))
        .concat();
    format!(
        "daemon off; master_process off; pid nginx.pid; error_log error.log notice; events {{}}
        http {{ access_log off; {scratch} server {{ {server} }} }}"
    )
}

/// The exit code and the output of a command that has finished.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let Output { status, stdout, stderr } = command.output().unwrap();
        Self {
            code: status.code(),
            out: String::from_utf8(stdout).unwrap(),
            err: String::from_utf8_lossy(&stderr).into(),
        }
    }

    /// Asserts the exit code, and that the output has each of `phrases`.
    #[track_caller]
    pub fn says(self, code: i32, phrases: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        for phrase in phrases {
            assert!(
                self.out.contains(phrase) || self.err.contains(phrase),
                "no {phrase:?} in {self:#?}"
            );
        }
        self
    }

    /// Parses each line of standard output as JSON.
    pub fn lines(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
