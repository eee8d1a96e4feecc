//! Tests the preset `agents` with stand-ins, which write and do what the real tools were seen to in
//! `cargo xtask agents-test`.
//!
//! Each test has a private host, where the presets' paths lead to nothing real, and a uid of its own, to
//! which it limits the registries.

use std::{fs, path::PathBuf};

use presenced_testkit::{
    Actor, LockKind, Monitor, Op, actor::Process, as_user, sandbox::names_in, wait_until,
};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Suite, containers::container, host::*, world::*, writers::*};

pub fn register(suite: &mut Suite) {
    suite.each_source(EITHER, claude_code_loses_its_record_its_socket_and_its_key);
    suite.once(claude_code_that_tidies_up_is_withdrawn);
    suite.once(qwen_code_is_one_session_before_and_after_it_has_a_socket);
    suite.once(qwen_code_is_one_session_while_it_shuts_down);
    suite.once(qwen_codes_records_can_share_a_socket);
    suite.once(each_codex_terminal_is_a_session_and_its_daemon_one_more);
    suite.once(copilot_is_found_before_its_lock_and_loses_it);
    suite.once(a_copilot_that_died_unseen_is_one_death);
    suite.once(copilots_lock_stays_while_its_hold_is_locked);
    suite.once(a_hold_that_is_taken_after_the_death_keeps_the_lock);
    suite.once(a_stranger_with_the_locks_pid_is_not_its_owner);
    suite.once(copilot_in_a_container_is_one_session);
    suite.once(gemini_and_opencode_have_no_files);
    suite.once(records_from_elsewhere_and_of_later_versions_stay);
    suite.once(claude_code_in_a_container_is_told_from_the_hosts_process);
    suite.once(it_works_for_one_user_without_root);
    suite.once(discover_and_run_know_the_tools);
    suite.once(one_tool_can_have_keys_of_its_own);
}

const SECRET: &str = "5ec2e7";

/// A user with a home and a shell, on a private host.
struct Dev {
    shell: Actor,
    uid: u32,
    home: PathBuf,
    runtime_dir: PathBuf,
    world: World,
}

impl Dev {
    fn new(world: World) -> Self {
        let uid = unused_uid();
        let mut world = private_host_with_user(world, "dev", uid);
        set_machine_id(&mut world, OUR_MACHINE);
        let runtime_dir = PathBuf::from(format!("/run/user/{uid}"));
        fs::create_dir(&runtime_dir).unwrap();
        std::os::unix::fs::chown(&runtime_dir, Some(uid), None).unwrap();
        Self { shell: world.actor_of(uid), uid, home: world.path("dev"), runtime_dir, world }
    }

    fn config(&self) -> String {
        format!("[[registry]]\npreset = 'agents'\nusers = [{}]\norphans_after = '50ms'\n", self.uid)
    }

    fn start_monitor(&self) -> Monitor {
        self.world.start(&self.config())
    }

    fn run(&mut self, program: &str, arguments: &[&str]) -> Actor {
        self.shell.spawn(&self.world.actor_named(program), arguments, false)
    }

    /// Makes the directory of this file as the user, and returns the file's path.
    fn prepare(&self, path: PathBuf) -> PathBuf {
        as_user(self.uid, || fs::create_dir_all(path.parent().unwrap()).unwrap());
        path
    }

    fn in_home(&self, name: &str) -> PathBuf {
        self.prepare(self.home.join(name))
    }

    fn expect_only(&self, dir: &str, names: &[&str]) {
        self.world.expect_only(&format!("dev/{dir}"), names);
    }

    /// Has the agent write Claude Code's files, and returns their record.
    fn be_claude(&self, agent: &mut Actor, machine_id: &str) -> Value {
        let pid = agent.run(Op::Pid);
        let socket = self.prepare(self.runtime_dir.join(format!("cc-socks/{pid}.sock")));
        agent.listen(&socket);
        let key = self.in_home(&format!(".claude/sessions/{pid}.{}.key", "c".repeat(64)));
        agent.publish(&key, json!({ "peerToken": SECRET }));
        let record = json!({
            "pid": pid, "sessionId": "first", "cwd": "/src/app", "peerProtocol": 1,
            "procStart": agent.run(Op::StartTime).to_string(),
            "pidDomain": format!("linux:{machine_id}:pid:[{}]", pid_namespace_of(agent)),
            "messagingSocketPath": socket, "name": "app-0c",
        });
        agent.publish(&self.in_home(&format!(".claude/sessions/{pid}.json")), &record);
        record
    }

    fn claude(&mut self) -> (Actor, Value) {
        let mut agent = self.run("claude", &[]);
        let record = self.be_claude(&mut agent, OUR_MACHINE);
        (agent, record)
    }

    /// Returns the record that Qwen Code writes before it has bound its socket.
    fn qwen_record(agent: &mut Actor) -> Value {
        json!({
            "schemaVersion": 1, "pid": agent.pid, "pidNs": pid_namespace_of(agent), "name": "app-10",
            "procStart": format!("{}:{}", boot_id(), agent.run(Op::StartTime)), "sessionId": "first",
        })
    }

    /// Copilot takes its name from Node, a moment after it has started.
    fn copilot(&mut self) -> Actor {
        let mut agent = self.run("copilot", &["--continue"]);
        agent.run(Op::Name("MainThread".into()));
        agent
    }

    /// Has the agent write Copilot's two files for this pid into a directory.
    fn lock_as_copilot(&self, agent: &mut Actor, dir: &str, pid: u32) {
        let hold = self.in_home(&format!("{dir}/inuse.{pid}.hold"));
        assert!(agent.open_and_lock(&hold, LockKind::Flock));
        agent.publish(&hold.with_extension("lock"), format!("{pid}\n"));
    }

    /// Returns the sessions' names, once the monitor has read every file and listed the processes.
    fn sessions(&self, monitor: &Monitor, registry: &str) -> Vec<String> {
        // A look-up makes the monitor catch up, even if the session does not exist.
        assert_eq!(monitor.call("GET", &format!("/v1/sessions/{registry}/none"), "").0, 404);
        let name = |it: &Value| format!("{}/{}", it["registry"], it["id"]).replace('"', "");
        let mut names = Vec::from_iter(monitor.sessions().iter().map(name));
        names.sort();
        names
    }

    fn assert_no_secret_is_stored(&self) {
        for name in names_in(&self.world.state()) {
            let content = fs::read_to_string(self.world.state().join(&name)).unwrap_or_default();
            assert!(!content.contains(SECRET), "{name} has the secret");
        }
    }
}

/// A listing makes the monitor read /proc, so that it knows every child even without eBPF.
fn update_trees(monitor: &Monitor) {
    monitor.get("/v1/processes");
}

fn claude_code_loses_its_record_its_socket_and_its_key(world: World) {
    let mut dev = Dev::new(world);
    let monitor = dev.start_monitor();
    let (_other, _) = dev.claude();
    let others_files = names_in(&dev.home.join(".claude/sessions"));
    let (mut agent, mut record) = dev.claude();
    let id = agent.pid.to_string();
    let alive = dev.world.expect_alive(&id, &agent);
    let mut server = agent.fork();
    server.run(Op::Close);

    // This is what /clear and /rename do.
    record["sessionId"] = "second".into();
    record["name"] = "renamed".into();
    record["status"] = "busy".into();
    agent.publish(&dev.in_home(&format!(".claude/sessions/{id}.json")), &record);
    let meta = json!({ "name": "renamed", "status": "busy", "sessionId": "second" });
    let expected = json!({ "generation": alive["generation"], "meta": meta });
    wait_until("the new name", || {
        fits(&monitor.get(&format!("/v1/sessions/claude-code/{id}")), &expected)
    });

    update_trees(&monitor);
    agent.kill();
    dev.world.expect(json!({ "type": "dead", "registry": "claude-code", "id": id }));
    dev.expect_only(".claude/sessions", &Vec::from_iter(others_files.iter().map(String::as_str)));
    dev.world.expect_gone(&[record["messagingSocketPath"].as_str().unwrap().into()]);
    dev.world.expect(json!({ "type": "orphans", "id": id, "count": 1 }));
    dev.world.cli(&["kill-orphans", &format!("claude-code/{id}")]).says(0, &[]);
    assert!(server.has_ended());
    dev.assert_no_secret_is_stored();
}

fn claude_code_that_tidies_up_is_withdrawn(world: World) {
    need_source("ebpf-exit");
    let mut dev = Dev::new(world);
    let _monitor = dev.start_monitor();
    let (mut agent, _) = dev.claude();
    let id = agent.pid.to_string();
    dev.world.expect_alive(&id, &agent);
    agent.run(Op::Catch(libc::SIGTERM));
    agent.signal(Signal::TERM);
    agent.run(Op::Unlink(dev.in_home(&format!(".claude/sessions/{id}.json"))));
    dev.world.expect(json!({ "type": "withdrawn", "id": id }));
    agent.exit(143);
    let after_signal = json!({ "signal": "SIGTERM", "sender": { "pid": std::process::id() } });
    dev.world
        .expect(json!({ "type": "exited", "exit": { "code": 143, "after_signal": after_signal } }));
}

fn qwen_code_is_one_session_before_and_after_it_has_a_socket(world: World) {
    let mut dev = Dev::new(world);
    let monitor = dev.start_monitor();
    let mut agent = dev.run("node", &["cli.js"]);
    let id = agent.pid.to_string();
    let path = dev.in_home(&format!(".qwen/sessions/{id}.json"));
    let mut record = Dev::qwen_record(&mut agent);
    agent.publish(&path, &record);
    let alive = dev.world.expect_alive(&id, &agent);

    // With no runtime directory, it makes a directory of its own.
    let socket = dev.prepare(format!("/tmp/qwen-socks-f3a25e97cab652c6/{id}.sock").into());
    agent.listen(&socket);
    record["ipcPath"] = json!(socket);
    record["ipcToken"] = SECRET.into();
    agent.publish(&path, &record);
    let expected =
        json!({ "generation": alive["generation"], "endpoint": socket, "state": "alive" });
    wait_until("its socket", || {
        fits(&monitor.get(&format!("/v1/sessions/qwen-code/{id}")), &expected)
    });

    agent.kill();
    dev.world.expect(json!({ "type": "dead", "generation": alive["generation"] }));
    dev.world.expect_gone(&[path, socket.parent().unwrap().to_owned()]);
    assert_eq!(dev.world.count(json!({ "type": "withdrawn" })), 0);
    dev.assert_no_secret_is_stored();
}

fn qwen_code_is_one_session_while_it_shuts_down(world: World) {
    let mut dev = Dev::new(world);
    let monitor = dev.start_monitor();
    let mut agent = dev.run("node", &["cli.js"]);
    let id = agent.pid.to_string();
    let path = dev.in_home(&format!(".qwen/sessions/{id}.json"));
    let socket = dev.prepare(dev.runtime_dir.join(format!("qwen-socks/{id}.sock")));
    let without_socket = Dev::qwen_record(&mut agent);
    let mut record = without_socket.clone();
    record["ipcPath"] = json!(socket);
    agent.listen(&socket);
    agent.publish(&path, &record);
    let alive = dev.world.expect_alive(&id, &agent);

    // This is what it does on SIGTERM.
    agent.run(Op::Unlink(socket));
    agent.run(Op::Close);
    agent.publish(&path, &without_socket);
    let expected = json!({ "generation": alive["generation"], "endpoint": null, "state": "alive" });
    wait_until("its record to have no socket", || {
        fits(&monitor.get(&format!("/v1/sessions/qwen-code/{id}")), &expected)
    });
    agent.run(Op::Unlink(path));
    dev.world.expect(json!({ "type": "withdrawn", "generation": alive["generation"] }));
    assert_eq!(dev.world.count(json!({ "type": "dead" })), 0);
}

fn qwen_codes_records_can_share_a_socket(world: World) {
    let mut dev = Dev::new(world);
    let _monitor = dev.start_monitor();
    let mut agent = dev.run("node", &["cli.js", "--acp"]);
    let socket = dev.prepare(dev.runtime_dir.join(format!("qwen-socks/{}.sock", agent.pid)));
    agent.listen(&socket);
    let mut record = Dev::qwen_record(&mut agent);
    record["ipcPath"] = json!(socket);
    let ids = ["0000000a", "0000000b", "0000000c"].map(|suffix| format!("{}-{suffix}", agent.pid));
    for id in &ids {
        agent.publish(&dev.in_home(&format!(".qwen/sessions/{id}.json")), &record);
        dev.world.expect_alive(id, &agent);
    }
    agent.run(Op::Unlink(dev.in_home(&format!(".qwen/sessions/{}.json", ids[0]))));
    dev.world.expect(json!({ "type": "withdrawn", "id": ids[0] }));
    assert!(socket.exists());
    agent.kill();
    dev.expect_only(".qwen/sessions", &[]);
    dev.world.expect_gone(&[socket]);
    assert!(dev.runtime_dir.join("qwen-socks").exists());
}

fn each_codex_terminal_is_a_session_and_its_daemon_one_more(world: World) {
    let mut dev = Dev::new(world);
    let monitor = dev.start_monitor();
    let codex = dev.world.actor_named("codex");
    let mut first = dev.run("codex", &["resume"]);
    dev.world.expect_alive(&first.pid.to_string(), &first);
    // A terminal runs a copy of itself to read what that prints, and starts the daemon.
    let mut helper = first.spawn_with_own_output(&codex, &["resume"]);
    let mut daemon = first.spawn(&codex, &["app-server", "--listen", "unix://"], true);
    let identity = json!({ "bootId": boot_id(), "startTicks": daemon.run(Op::StartTime) });
    let record = dev.in_home(".codex/app-server-daemon/daemon.pid");
    daemon.publish(&record, json!({ "pid": daemon.pid, "processIdentity": identity }));
    dev.world.expect_alive("daemon", &daemon);
    let second = dev.run("codex", &[]);
    let mut expected = [first.pid, second.pid].map(|pid| format!("codex/{pid}")).to_vec();
    expected.push("codex/daemon".into());
    expected.sort();
    assert_eq!(dev.sessions(&monitor, "codex"), expected);
    helper.exit(0);

    let server = daemon.spawn(&dev.world.actor_named("node"), &["mcp.js"], true);
    update_trees(&monitor);
    first.kill();
    dev.world.expect(json!({ "type": "dead", "pid": first.pid }));
    dev.world.cli(&["kill-orphans", "--all"]).says(0, &[]);
    assert!(!daemon.has_ended() && !server.has_ended());

    daemon.kill();
    dev.world.expect(json!({ "type": "kept", "id": "daemon", "reason": "observe-only" }));
    dev.world.cli(&["kill-orphans", "codex/daemon"]).says(0, &[]);
    assert!(server.has_ended() && record.exists());
    assert_eq!(dev.world.count(json!({ "type": "dead" })), 2);
}

const CONVERSATION: &str = ".copilot/session-state/a67f66b4";
const PACKAGE: &str = ".cache/copilot/pkg/linux-x64/1.0.102";

fn copilot_is_found_before_its_lock_and_loses_it(world: World) {
    let mut dev = Dev::new(world);
    let monitor = dev.start_monitor();
    let mut agent = dev.copilot();
    let pid = agent.pid;
    assert_eq!(dev.sessions(&monitor, "copilot"), [format!("copilot/{pid}")]);

    // After /clear it has a lock in another conversation's directory.
    dev.lock_as_copilot(&mut agent, ".copilot/session-state/0ld", pid);
    for suffix in ["lock", "hold"] {
        agent.run(Op::Unlink(
            dev.home.join(format!(".copilot/session-state/0ld/inuse.{pid}.{suffix}")),
        ));
    }
    dev.lock_as_copilot(&mut agent, PACKAGE, pid);
    dev.lock_as_copilot(&mut agent, CONVERSATION, pid);
    agent.publish(&dev.in_home(&format!("{CONVERSATION}/events.jsonl")), "{}");
    let lock = format!("dev/{CONVERSATION}/inuse.{pid}.lock");
    wait_until("the lock's verdict", || {
        dev.world.cli(&["explain", &lock]).out.contains("is alive")
    });
    assert_eq!(dev.sessions(&monitor, "copilot"), [format!("copilot/{pid}")]);

    agent.kill();
    dev.expect_only(CONVERSATION, &["events.jsonl"]);
    dev.expect_only(PACKAGE, &[]);
    for kind in ["alive", "dead"] {
        dev.world.expect(json!({ "type": kind, "pid": pid }));
        assert_eq!(dev.world.count(json!({ "type": kind })), 1);
    }
}

fn a_copilot_that_died_unseen_is_one_death(world: World) {
    let mut dev = Dev::new(world);
    let mut agent = dev.copilot();
    let pid = agent.pid;
    dev.lock_as_copilot(&mut agent, CONVERSATION, pid);
    let monitor = dev.start_monitor();
    assert_eq!(dev.sessions(&monitor, "copilot"), [format!("copilot/{pid}")]);
    monitor.stop();
    agent.kill();
    let monitor = dev.start_monitor();
    dev.expect_only(CONVERSATION, &[]);
    monitor.stop();
    assert_eq!(dev.world.count(json!({ "type": "dead" })), 1);
}

fn copilots_lock_stays_while_its_hold_is_locked(world: World) {
    let mut dev = Dev::new(world);
    // The holder stands for a Copilot that has this pid where the monitor cannot see it.
    let mut holder = dev.run("gofer", &[]);
    let pid = dev.world.dead_pid();
    dev.lock_as_copilot(&mut holder, CONVERSATION, pid);
    let mut second_holder = dev.run("gofer", &[]);
    dev.lock_as_copilot(&mut second_holder, PACKAGE, pid);
    let monitor = dev.start_monitor();
    assert_eq!(dev.sessions(&monitor, "copilot"), [format!("copilot/{pid}")]);
    let route = format!("/v1/sessions/copilot/{pid}");
    assert_fits(
        &monitor.get(&route),
        json!({ "state": "indeterminate", "reason": "pid-invisible" }),
    );
    assert_eq!(names_in(&dev.home.join(CONVERSATION)).len(), 2);
    holder.kill();
    second_holder.kill();
    assert_eq!(monitor.get(&route)["state"], "dead");
    dev.expect_only(CONVERSATION, &[]);
    dev.expect_only(PACKAGE, &[]);
}

fn a_hold_that_is_taken_after_the_death_keeps_the_lock(world: World) {
    let mut dev = Dev::new(world);
    let pid = dev.world.dead_pid();
    let lock = dev.in_home(&format!("{CONVERSATION}/inuse.{pid}.lock"));
    dev.shell.publish(&lock, "");
    let monitor = dev.world.start(&format!("{}reap = false", dev.config()));
    dev.world.expect(json!({ "type": "kept", "reason": "observe-only" }));
    let mut holder = dev.run("gofer", &[]);
    assert!(holder.open_and_lock(&lock.with_extension("hold"), LockKind::Flock));
    monitor.stop();

    let monitor = dev.start_monitor();
    let route = format!("/v1/sessions/copilot/{pid}");
    monitor.get(&route);
    assert!(lock.exists());
    holder.kill();
    monitor.get(&route);
    dev.expect_only(CONVERSATION, &[]);
}

fn a_stranger_with_the_locks_pid_is_not_its_owner(world: World) {
    let mut dev = Dev::new(world);
    let stranger = dev.run("node", &[]);
    let mut writer = dev.run("gofer", &[]);
    dev.lock_as_copilot(&mut writer, CONVERSATION, stranger.pid);
    writer.kill();
    let session = dev.start_monitor().get(&format!("/v1/sessions/copilot/{}", stranger.pid));
    assert_fits(&session, json!({ "reason": "pid-ambiguous", "comm": null }));
}

fn copilot_in_a_container_is_one_session(world: World) {
    let dev = Dev::new(world);
    let mut runtime = dev.world.actor();
    let mut init = runtime.contain(libc::CLONE_NEWPID);
    init.run(Op::User(dev.uid));
    // Another container has a process with the same pid.
    let (mut other_init, _other_runtime) = container(&dev.world);
    let _rival = other_init.fork();
    let mut agent = init.spawn(&dev.world.actor_named("copilot"), &[], false);
    agent.run(Op::Name("MainThread".into()));
    let pid = agent.run(Op::Pid) as u32;
    for dir in [CONVERSATION, PACKAGE] {
        dev.lock_as_copilot(&mut agent, dir, pid);
    }
    let monitor = dev.start_monitor();
    assert_eq!(dev.sessions(&monitor, "copilot"), [format!("copilot/{}", agent.pid)]);
    agent.kill();
    dev.expect_only(CONVERSATION, &[]);
    dev.expect_only(PACKAGE, &[]);
}

fn gemini_and_opencode_have_no_files(world: World) {
    let mut dev = Dev::new(world);
    let monitor = dev.start_monitor();
    let node = dev.world.actor_named("node");
    let mut wrapper = dev.run("node", &["/usr/bin/gemini"]);
    let id = wrapper.pid.to_string();
    dev.world.expect_alive(&id, &wrapper);
    let mut inner = wrapper.spawn(&node, &["--max-old-space-size=12052", "/usr/bin/gemini"], false);
    let _mcp_server = inner.spawn(&node, &["mcp.js"], true);
    let _other_script = dev.run("node", &["lint.js", "/usr/bin/gemini"]);
    let opencode = dev.run("opencode", &[]);
    dev.world.expect_alive(&id, &inner);
    let both = [format!("gemini/{id}"), format!("opencode/{}", opencode.pid)];
    assert_eq!(dev.sessions(&monitor, "opencode"), both);

    wrapper.kill();
    assert_eq!(dev.sessions(&monitor, "gemini"), both);
    update_trees(&monitor);
    for agent in [&inner, &opencode] {
        agent.kill();
        dev.world.expect(json!({ "type": "dead", "pid": agent.pid }));
    }
    dev.world.expect(json!({ "type": "orphans", "id": id, "count": 1 }));
}

fn records_from_elsewhere_and_of_later_versions_stay(world: World) {
    let mut dev = Dev::new(world);
    let mut kept = Vec::new();
    for (machine_id, protocol) in [(OTHER_MACHINE, 1), ("", 1), (OUR_MACHINE, 2)] {
        let mut agent = dev.run("claude", &[]);
        let mut record = dev.be_claude(&mut agent, machine_id);
        record["peerProtocol"] = protocol.into();
        agent.publish(&dev.in_home(&format!(".claude/sessions/{}.json", agent.pid)), record);
        kept.push(agent.pid);
        agent.kill();
    }
    let mut agent = dev.run("node", &[]);
    let record = Dev::qwen_record(&mut agent);
    let changes = [
        ("procStart", json!(format!("{OTHER_BOOT}:222100"))),
        ("pidNs", Value::Null),
        ("schemaVersion", json!(2)),
    ];
    for (number, (field, value)) in changes.into_iter().enumerate() {
        let mut record = record.clone();
        record[field] = value;
        agent.publish(&dev.in_home(&format!(".qwen/sessions/{number}.json")), record);
    }
    agent.kill();

    let monitor = dev.start_monitor();
    for name in [
        format!("claude-code/{}", kept[0]),
        format!("claude-code/{}", kept[1]),
        "qwen-code/0".into(),
    ] {
        assert_eq!(monitor.get(&format!("/v1/sessions/{name}"))["reason"], "other-host");
    }
    let findings = [
        "/peerProtocol is not a supported",
        "/schemaVersion is not a supported",
        "unknown version",
    ];
    dev.world.cli(&["doctor", "--config", "config.toml"]).says(0, &findings);
    monitor.stop();
    assert_eq!(names_in(&dev.home.join(".claude/sessions")).len(), 6);
    assert_eq!(names_in(&dev.home.join(".qwen/sessions")).len(), 3);
}

fn claude_code_in_a_container_is_told_from_the_hosts_process(world: World) {
    let dev = Dev::new(world);
    let _monitor = dev.start_monitor();
    let (mut init, _runtime) = container(&dev.world);
    init.run(Op::User(dev.uid));
    // Most images have no machine id.
    dev.be_claude(&mut init, "");
    dev.world.expect_alive("1", &init);
    init.kill();
    dev.world.expect(json!({ "type": "removed", "id": "1", "kind": "record" }));
    // The host's init has the pid 1 too, so nothing shows that the key is not a new run's.
    dev.world
        .expect(json!({ "type": "kept", "id": "1", "kind": "companion", "reason": "successor" }));
}

fn it_works_for_one_user_without_root(world: World) {
    let mut dev = Dev::new(world);
    let (claude, _) = dev.claude();
    let mut copilot = dev.copilot();
    let pid = copilot.pid;
    dev.lock_as_copilot(&mut copilot, CONVERSATION, pid);
    let mut presenced = dev.world.presenced_as(dev.uid);
    presenced.env("HOME", &dev.home).env("XDG_RUNTIME_DIR", &dev.runtime_dir);
    let monitor = dev.world.start_with(presenced, "", &["--preset", "agents"]);
    let opencode = dev.run("opencode", &[]);
    for agent in [&claude, &copilot, &opencode] {
        wait_until("its session", || {
            dev.sessions(&monitor, "opencode")
                .iter()
                .any(|it| it.ends_with(&format!("/{}", agent.pid)))
        });
        agent.kill();
        dev.world.expect(json!({ "type": "dead", "pid": agent.pid }));
    }
    dev.expect_only(".claude/sessions", &[]);
    dev.expect_only(CONVERSATION, &[]);
}

fn discover_and_run_know_the_tools(world: World) {
    let mut dev = Dev::new(world);
    let (claude, _) = dev.claude();
    claude.kill();
    let helper = json!({ "pid": dev.world.dead_pid() });
    dev.shell.publish(&dev.home.join(".claude/daemon.json"), helper);
    dev.in_home(".gemini/settings.json");
    let _opencode = dev.run("opencode", &[]);
    // Without root, both commands look only at the user's own files and processes.
    let as_dev = |command| {
        let mut presenced = dev.world.presenced_as(dev.uid);
        presenced.arg(command).env("HOME", &dev.home).env("XDG_RUNTIME_DIR", &dev.runtime_dir);
        presenced
    };
    let found =
        ["1 record and 1 socket (1 dead)", "Found its directory", "Found 1 running process"];
    let printed = Ran::of(&mut as_dev("discover")).says(0, &found).out;
    let presets: Vec<_> = printed.lines().filter_map(|it| it.strip_prefix("preset = ")).collect();
    assert_eq!(presets, ["\"claude-code\"", "\"gemini\"", "\"opencode\""]);
    assert_eq!(printed.matches("[[registry]]").count(), 3, "{printed}");

    let log = dev.world.path("monitor.log");
    let _monitor = Process::spawn(as_dev("run").stderr(fs::File::create(&log).unwrap()));
    for line in [
        "files of claude-code, gemini, which are not watched. Use `--preset agents`",
        "watching gentle-pi, local with",
    ] {
        wait_until(line, || fs::read_to_string(&log).unwrap().contains(line));
    }
    assert_eq!(names_in(&dev.home.join(".claude/sessions")).len(), 2);
}

fn one_tool_can_have_keys_of_its_own(world: World) {
    let dev = Dev::new(world);
    let own = format!("[[registry]]\npreset = 'qwen-code'\nusers = [{}]\nreap = false", dev.uid);
    let monitor = dev.world.start(&format!("{}reap = true\n{own}", dev.config()));
    let registries = monitor.get("/v1/status")["registries"].take();
    let reaps =
        ["claude-code", "codex", "gentle-pi", "qwen-code"].map(|it| &registries[it]["reap"]);
    assert_eq!(reaps, [true, false, true, false]);
    assert_eq!(registries.as_object().unwrap().len(), 8);

    dev.world.configure(&format!("{}name = 'mine'", dev.config()));
    dev.world
        .cli(&["sweep", "--config", "config.toml"])
        .says(2, &["`name` needs a registry with one"]);
    dev.world.configure(&dev.config().repeat(2));
    dev.world
        .cli(&["sweep", "--config", "config.toml"])
        .says(2, &["two registries have the preset"]);
    dev.world.cli(&["presets"]).says(0, &["agents ", "all of claude-code"]);
    assert_eq!(dev.world.cli(&["presets", "agents"]).out.matches("[[registry]]").count(), 7);
}
