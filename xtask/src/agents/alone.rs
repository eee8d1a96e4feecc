//! Takes one agent tool through its life, a SIGKILL and a SIGTERM, and checks what the monitor makes of it.

use std::{collections::BTreeSet, fs};

use presenced_testkit::{Monitor, actor::Process, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::Value;

use super::{host::Host, tools::Tool};

/// This is the id of the session of Codex's daemon, which runs the commands and MCP servers of every terminal.
pub const DAEMON: &str = "daemon";
const DAEMON_RECORD: &str = "*/app-server-daemon/daemon.pid";
const SCRIPTS: [&str; 2] = ["mcp.js", "server.js"];

struct Trial<'a> {
    host: &'a Host,
    tool: &'a Tool,
    monitor: Monitor,
    /// The tokens that the tool has written into its files.
    secrets: BTreeSet<String>,
}

pub fn check(host: &Host, tool: &Tool) {
    let monitor = host.start_monitor();
    let mut trial = Trial { host, tool, monitor, secrets: BTreeSet::new() };
    for (signal, name) in [(Signal::KILL, "SIGKILL"), (Signal::TERM, "SIGTERM")] {
        let session = trial.live(name);
        trial.die(&session, signal, name);
        trial.resume(&format!("after-{name}"));
    }
    let session = trial.start("last", tool.start);
    host.prompt("last", "chat");
    trial.die(&session, Signal::KILL, "SIGKILL");
    trial.check_no_secret_is_stored();
}

/// Waits until the tool has all of its files, or with `are_wanted` false, none.
pub fn wait_for_files(host: &Host, tool: &Tool, are_wanted: bool) {
    for (pattern, count) in tool.files {
        let count = if are_wanted { *count } else { 0 };
        wait_until(&format!("{count} files at {pattern}"), || host.files(pattern).len() == count);
    }
}

pub fn name_of(session: &Value) -> String {
    format!("{}/{}", session["registry"].as_str().unwrap(), session["id"].as_str().unwrap())
}

pub fn owner_of(session: &Value) -> Process {
    Process::adopt(session["pid"].as_u64().unwrap() as u32)
}

impl Trial<'_> {
    fn has_daemon(&self) -> bool {
        self.tool.preset == "codex"
    }

    /// Waits for a session, and returns it. It must be the only one, besides Codex's daemon.
    fn only_session(&self) -> Value {
        let sessions = wait_for("a session", || {
            let mut sessions = self.monitor.sessions();
            sessions.retain(|session| session["id"] != DAEMON);
            if sessions.is_empty() { None } else { Some(sessions) }
        });
        let [session] = &sessions[..] else { panic!("more than one session: {sessions:#?}") };
        assert_eq!(session["registry"], self.tool.preset);
        assert_eq!(session["state"], "alive");
        assert_eq!(session["cwd"], *self.host.project.to_string_lossy());
        session.clone()
    }

    fn daemon(&self) -> Value {
        let find = || self.monitor.sessions().into_iter().find(|session| session["id"] == DAEMON);
        wait_for("the daemon's session", find)
    }

    fn start(&self, terminal: &str, command: &str) -> Value {
        self.host.open_terminal(terminal, command);
        self.host.wait_for_text(terminal, self.tool.ready);
        self.only_session()
    }

    /// Has the agent start a server, clear its conversation and resume that. Returns its session.
    fn live(&mut self, terminal: &str) -> Value {
        let Self { host, tool, .. } = *self;
        let events_before = host.sandbox.log().len();
        let generation = self.start(terminal, tool.start)["generation"].take();
        let first_answer = host.prompt(terminal, "serve");
        wait_for_files(host, tool, true);
        self.note_secrets();

        host.submit(terminal, tool.clear);
        wait_until("a clear screen", || !host.screen(terminal).contains(&first_answer));
        host.prompt(terminal, "chat");
        assert_eq!(self.only_session()["generation"], generation);

        let (command, keys) = tool.pick;
        host.submit(terminal, command);
        for key in keys {
            host.press(terminal, key);
        }
        host.wait_for_text(terminal, &first_answer);
        host.prompt(terminal, "chat");
        let session = self.only_session();
        assert_eq!(session["generation"], generation);

        for field in tool.meta {
            assert!(session["meta"][field].is_string(), "no {field} in {session}");
        }
        for event in &host.sandbox.log()[events_before..] {
            // Codex's new daemon takes the record of a dead one, which is logged for that one.
            let is_of_earlier_run = event["generation"].as_u64() < generation.as_u64();
            assert!(
                event["type"] == "alive" || (is_of_earlier_run && event["type"] == "kept"),
                "{event}"
            );
        }
        let parent = if self.has_daemon() { self.daemon() } else { session.clone() };
        for script in SCRIPTS {
            let running = host.running(script);
            assert!(!running.is_empty(), "{script} does not run");
            let tree = self.processes(&parent, "");
            assert!(running.iter().all(|pid| tree.contains(pid)), "{script} is not in the tree");
        }
        session
    }

    fn processes(&self, session: &Value, more: &str) -> Vec<u32> {
        let listing =
            self.monitor.get(&format!("/v1/processes?generation={}{more}", session["generation"]));
        assert_eq!(listing["complete"], true);
        let processes = listing["processes"].as_array().unwrap();
        processes.iter().map(|process| process["pid"].as_u64().unwrap() as u32).collect()
    }

    fn die(&self, session: &Value, signal: Signal, name: &str) {
        let servers = self.host.running("server.js");
        self.signal(session, signal, name);
        wait_for_files(self.host, self.tool, false);
        if !self.has_daemon() {
            self.kill_orphans(session, &servers);
            return;
        }
        // The end of a terminal must cost the daemon and its children nothing.
        let daemon = self.daemon();
        self.host.presenced(&["kill-orphans", &name_of(session)]);
        assert_eq!(self.daemon()["generation"], daemon["generation"]);
        assert_eq!(self.host.running("server.js"), servers);

        self.signal(&daemon, signal, name);
        self.kill_orphans(&daemon, &servers);
        assert!(signal != Signal::KILL || self.host.files(DAEMON_RECORD).len() == 1);
        assert!(self.host.sandbox.log().iter().all(|event| event["type"] != "removed"));
    }

    /// Signals the session's owner, and checks that the monitor tells of that signal and of its sender.
    fn signal(&self, session: &Value, signal: Signal, name: &str) {
        let owner = owner_of(session);
        owner.signal(signal);
        owner.await_end();
        let route =
            format!("/v1/sessions/{}?generation={}", name_of(session), session["generation"]);
        let exit = wait_for("its exit", || {
            Some(self.monitor.get(&route)["exit"].take()).filter(Value::is_object)
        });
        let cause = if exit["after_signal"].is_object() { &exit["after_signal"] } else { &exit };
        assert_eq!(cause["signal"], name, "{exit}");
        assert_eq!(cause["sender"]["pid"], std::process::id(), "{exit}");
    }

    /// Checks that whichever of the two scripts have outlived the session are its orphans, and kills them.
    /// An MCP server may end with its agent, but the `servers` in the background must have survived.
    fn kill_orphans(&self, session: &Value, servers: &[u32]) {
        assert_eq!(self.host.running("server.js"), servers);
        let survivors = || SCRIPTS.iter().flat_map(|script| self.host.running(script));
        let orphans = self.processes(session, "&orphans=true");
        assert!(survivors().all(|pid| orphans.contains(&pid)), "{orphans:?} lacks a survivor");
        if survivors().count() > 0 {
            let is_report =
                |it: &Value| it["type"] == "orphans" && it["generation"] == session["generation"];
            wait_until("the `orphans` event", || self.host.sandbox.log().iter().any(is_report));
        }
        let story = self.host.presenced(&["why", &name_of(session)]);
        println!("{}", story.lines().next().unwrap_or_default());
        self.host.presenced(&["kill-orphans", &name_of(session)]);
        assert_eq!(survivors().count(), 0);
    }

    /// Checks that the tool takes up an earlier conversation, and ends it again.
    fn resume(&self, terminal: &str) {
        let session = self.start(terminal, self.tool.resume);
        self.host.wait_for_text(terminal, "finished-");
        // Copilot has no lock on a conversation until its first prompt.
        assert_eq!(self.host.files("*/session-state/*inuse.*"), [""; 0]);
        self.host.prompt(terminal, "chat");
        wait_for_files(self.host, self.tool, true);
        assert_eq!(self.only_session()["generation"], session["generation"]);
        self.die(&self.only_session(), Signal::KILL, "SIGKILL");
    }

    fn note_secrets(&mut self) {
        for path in self.tool.files.iter().flat_map(|(pattern, _)| self.host.files(pattern)) {
            let content = fs::read(path).unwrap_or_default();
            let Ok(Value::Object(fields)) = serde_json::from_slice(&content) else { continue };
            for (_, token) in fields.iter().filter(|(name, _)| name.ends_with("Token")) {
                self.secrets.insert(token.as_str().unwrap().to_owned());
            }
        }
    }

    fn check_no_secret_is_stored(&self) {
        // The two tools whose sessions have names are those that have tokens.
        assert_eq!(self.secrets.is_empty(), self.tool.meta.is_empty());
        for file in fs::read_dir(self.host.sandbox.state()).unwrap() {
            let content = fs::read_to_string(file.unwrap().path()).unwrap_or_default();
            assert!(
                !content.contains("dummy-key")
                    && self.secrets.iter().all(|it| !content.contains(it))
            );
        }
    }
}
