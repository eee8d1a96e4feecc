//! Checks sessions that have no files, and are found by the name of their process. It also checks
//! `users`, which any registry can have.
//!
//! Each test has a uid of its own, and limits the registry to that, so that it matches nothing else on
//! the host. Its processes are actors that run under the name `agent`.

use std::fs::{self, DirEntry};

use presenced_testkit::{Actor, Monitor, Op, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.only(Mode::EbpfExit, the_kernel_reports_an_exec_and_a_new_name);
    suite.only(Mode::EbpfExit, a_detached_helper_is_no_session_even_without_trees);
    for mode in [Mode::EbpfExit, Mode::Pidfd] {
        suite.only(mode, a_wrapper_and_its_program_and_helpers_are_one_session);
    }
    suite.once(a_look_up_finds_a_process_that_has_just_started);
    suite.once(the_command_line_and_the_user_must_match);
    suite.once(a_wrapper_that_outlives_its_program_can_start_the_next);
    suite.once(workers_that_look_like_a_relaunch_give_the_session_back);
    suite.once(a_daemon_that_forks_at_its_start_keeps_a_session);
    suite.once(a_restart_keeps_one_session_and_makes_none_of_an_orphan);
    suite.once(a_reload_ends_the_sessions_that_no_longer_match);
    suite.once(past_the_limit_a_look_up_cannot_tell);
    suite.once(users_limits_a_registry_of_files);
    suite.once(bad_keys_are_named);
}

/// A monitor, and a shell of the test's own user from which agents are started.
struct Lab {
    monitor: Monitor,
    shell: Actor,
    config: String,
    uid: u32,
}

impl Lab {
    fn start(world: &World, keys: &str) -> Self {
        let uid = unused_uid();
        let config =
            format!("[[registry]]\nname = 'reg'\nprocesses = ['agent']\nusers = [{uid}]\n{keys}");
        Self { monitor: world.start(&config), shell: world.actor_of(uid), config, uid }
    }

    fn run(&mut self, world: &World, arguments: &[&str]) -> Actor {
        self.shell.spawn(&world.actor_named("agent"), arguments, false)
    }

    /// Returns each session's id and its owner's pid. The look-up makes the monitor list the processes.
    fn sessions(&self) -> Vec<(u32, u32)> {
        assert_eq!(self.monitor.call("GET", "/v1/sessions/reg/none", "").0, 404);
        let number = |value: &Value| value.to_string().trim_matches('"').parse().unwrap();
        let mut sessions: Vec<_> = self
            .monitor
            .sessions()
            .iter()
            .map(|it| (number(&it["id"]), number(&it["pid"])))
            .collect();
        sessions.sort();
        sessions
    }
}

fn dead(world: &World, first: &Actor) -> Value {
    world.expect(json!({ "type": "dead", "id": first.pid.to_string() }))
}

/// Returns how many bytes the thread that finds processes has read. Each listing of /proc adds to that.
fn bytes_read_by_finder(monitor: &Monitor) -> String {
    let threads = fs::read_dir(format!("/proc/{}/task", monitor.process.pid)).unwrap();
    let read = |thread: &DirEntry, file| fs::read_to_string(thread.path().join(file)).ok();
    let mut threads = threads.flatten();
    let finder = threads.find(|thread| read(thread, "comm").as_deref() == Some("process-finder\n"));
    read(&finder.unwrap(), "io").unwrap().lines().next().unwrap().to_owned()
}

/// Starts agents until one becomes a session while /proc is not listed, which only the kernel's report
/// can bring about.
fn found_without_listing(world: &World, lab: &mut Lab, start: impl Fn(&mut Lab) -> Actor) -> Actor {
    wait_for("a process to be found with no listing", || {
        let before = bytes_read_by_finder(&lab.monitor);
        let agent = start(lab);
        world.expect_alive(&agent.pid.to_string(), &agent);
        if bytes_read_by_finder(&lab.monitor) == before {
            return Some(agent);
        }
        agent.kill();
        dead(world, &agent);
        None
    })
}

fn the_kernel_reports_an_exec_and_a_new_name(world: World) {
    let mut lab = Lab::start(&world, "");
    let agent = found_without_listing(&world, &mut lab, |lab| lab.run(&world, &["--resume"]));
    let alive = world.expect_alive(&agent.pid.to_string(), &agent);
    assert_fits(
        &alive,
        json!({ "comm": "agent", "uid": lab.uid, "record": null, "endpoint": null }),
    );
    assert!(alive["cwd"].is_string() && alive["started"].is_string(), "{alive}");
    agent.kill();
    assert_fits(&dead(&world, &agent), json!({ "source": "ebpf-exit", "outcome": "killed" }));

    let mut renamed = found_without_listing(&world, &mut lab, |lab| {
        let mut node = lab.shell.spawn(&world.actor_named("node"), &[], false);
        node.run(Op::Name("agent".into()));
        node
    });
    // A program that takes yet another name is still the same session.
    renamed.run(Op::Name("title".into()));
    assert_eq!(lab.sessions(), [(renamed.pid, renamed.pid)]);
}

fn a_wrapper_and_its_program_and_helpers_are_one_session(world: World) {
    let mut lab = Lab::start(&world, "tree = true\norphans_after = '50ms'");
    let agent = world.actor_named("agent");
    let mut wrapper = lab.run(&world, &["chat"]);
    world.expect_alive(&wrapper.pid.to_string(), &wrapper);
    let mut program = wrapper.spawn(&agent, &["--more-memory", "chat"], false);
    let helpers = [
        program.spawn(&agent, &["lsp"], false),
        program.spawn(&agent, &["chat"], true),
        program.fork(),
    ];
    assert_eq!(lab.sessions(), [(wrapper.pid, program.pid)]);

    wrapper.kill();
    helpers[0].kill();
    assert_eq!(lab.sessions(), [(wrapper.pid, program.pid)]);
    lab.monitor.get("/v1/processes");
    program.kill();
    assert_fits(&dead(&world, &wrapper), json!({ "pid": program.pid, "outcome": "killed" }));
    world.expect(json!({ "type": "orphans", "count": 2 }));
    assert_eq!(lab.sessions(), []);
    assert_eq!(world.count(json!({ "type": "dead" })), 1);
}

fn a_look_up_finds_a_process_that_has_just_started(world: World) {
    let mut lab = Lab::start(&world, "");
    for _ in 0..5 {
        let agent = lab.run(&world, &[]);
        world.cli(&["check", &format!("reg/{}", agent.pid)]).says(0, &["is alive: agent["]);
    }
    world.cli(&["doctor", "--config", "config.toml"]).says(0, &["the processes named agent"]);
    world.cli(&["sweep", "--config", "config.toml"]).says(0, &["scanned: 0 sessions"]);
}

fn the_command_line_and_the_user_must_match(world: World) {
    let mut lab = Lab::start(&world, "command = ' /bin/gemini( |$)'");
    let wanted = lab.run(&world, &["/bin/gemini", "-p", "hello"]);
    let _other_command = lab.run(&world, &["/bin/gemini-lint"]);
    let _other_name = lab.shell.spawn(&world.actor_named("agents"), &["/bin/gemini"], false);
    let mut other_shell = world.actor_of(unused_uid());
    let _other_user = other_shell.spawn(&world.actor_named("agent"), &["/bin/gemini"], false);
    assert_eq!(lab.sessions(), [(wanted.pid, wanted.pid)]);
    assert!(
        !std::fs::read_to_string(world.state().join("sessions.jsonl")).unwrap().contains("hello")
    );
}

fn a_wrapper_that_outlives_its_program_can_start_the_next(world: World) {
    let mut lab = Lab::start(&world, "");
    let mut wrapper = lab.run(&world, &[]);
    let mut first = wrapper.spawn(&world.actor_named("agent"), &[], false);
    assert_eq!(lab.sessions(), [(wrapper.pid, first.pid)]);
    first.exit(199);
    assert_fits(&dead(&world, &wrapper), json!({ "exit": { "code": 199 } }));
    let second = wrapper.spawn(&world.actor_named("agent"), &[], false);
    wait_until("the next run's session", || {
        lab.sessions().iter().any(|(_, pid)| *pid == second.pid)
    });
    assert_eq!(lab.sessions().len(), 1);
}

fn workers_that_look_like_a_relaunch_give_the_session_back(world: World) {
    let mut lab = Lab::start(&world, "");
    let mut primary = lab.run(&world, &["serve"]);
    let workers = [(); 3].map(|()| primary.spawn(&world.actor_named("agent"), &["serve"], false));
    assert_eq!(lab.sessions(), [(primary.pid, primary.pid)]);
    workers[0].kill();
    assert_eq!(lab.sessions(), [(primary.pid, primary.pid)]);
}

fn a_daemon_that_forks_at_its_start_keeps_a_session(world: World) {
    need_source("ebpf-exit");
    let mut lab = Lab::start(&world, "tree = true");
    // The first process must exit soon after its start, which a busy host can prevent.
    let (mut daemon, _first) = wait_for("a quick start", || {
        let began = std::time::Instant::now();
        let mut first = lab.run(&world, &[]);
        let daemon = first.daemonize();
        assert!(lab.sessions().contains(&(first.pid, first.pid)));
        first.exit(0);
        dead(&world, &first);
        if began.elapsed().as_secs() < 2 { Some((daemon, first)) } else { None }
    });
    world.expect_alive(&daemon.pid.to_string(), &daemon);
    let _worker = daemon.fork();
    assert_eq!(lab.sessions(), [(daemon.pid, daemon.pid)]);
    world.cli(&["kill-orphans", "--all"]).says(0, &["there are no orphans"]);
}

fn a_restart_keeps_one_session_and_makes_none_of_an_orphan(world: World) {
    let mut lab = Lab::start(&world, "tree = true");
    let agent = world.actor_named("agent");
    let mut wrapper = lab.run(&world, &[]);
    let mut program = wrapper.spawn(&agent, &[], false);
    let _helper = program.spawn(&agent, &["lsp"], true);
    let mut doomed = lab.run(&world, &[]);
    let orphan = doomed.spawn(&agent, &["lsp"], true);
    assert_eq!(lab.sessions().len(), 2);
    lab.monitor.get("/v1/processes");
    let generation =
        lab.monitor.get(&format!("/v1/sessions/reg/{}", wrapper.pid))["generation"].take();

    lab.monitor.process.kill();
    doomed.kill();
    lab.monitor = world.start(&lab.config);
    assert_eq!(lab.sessions(), [(wrapper.pid, program.pid)]);
    assert_eq!(lab.monitor.sessions()[0]["generation"], generation);
    assert_eq!(dead(&world, &doomed)["reason"], "found-dead");
    assert_eq!(lab.monitor.get("/v1/processes?orphans=true")["processes"][0]["pid"], orphan.pid);
}

fn a_reload_ends_the_sessions_that_no_longer_match(world: World) {
    let mut lab = Lab::start(&world, "");
    let [kept, dropped] = [lab.run(&world, &["keep"]), lab.run(&world, &["drop"])];
    assert_eq!(lab.sessions().len(), 2);
    world.write_config(&format!("{}command = 'keep$'", lab.config));
    lab.monitor.process.signal(Signal::HUP);
    world.expect(json!({ "type": "withdrawn", "pid": dropped.pid, "reason": "unwatched" }));
    assert_eq!(lab.sessions(), [(kept.pid, kept.pid)]);
    world.write_config(REG);
    lab.monitor.process.signal(Signal::HUP);
    world.expect(json!({ "type": "withdrawn", "pid": kept.pid, "reason": "unwatched" }));
}

fn past_the_limit_a_look_up_cannot_tell(world: World) {
    let mut lab = Lab::start(&world, "[limits]\nsessions_per_user = 1");
    let first = lab.run(&world, &[]);
    world.expect_alive(&first.pid.to_string(), &first);
    let second = lab.run(&world, &[]);
    world.cli(&["check", &format!("reg/{}", second.pid)]).says(3, &["have not been read"]);
    first.kill();
    wait_until("room for the second", || {
        world.cli(&["check", &format!("reg/{}", second.pid)]).code == Some(0)
    });
}

fn users_limits_a_registry_of_files(world: World) {
    let monitor = world.start(&format!("{REG}users = ['{ALICE}']"));
    let [alices, bobs] =
        [(ALICE, "a"), (BOB, "b")].map(|(uid, id)| world.serve_by(world.actor_of(uid), id));
    world.expect_alive("a", &alices);
    bobs.kill();
    assert_eq!(monitor.call("GET", "/v1/sessions/reg/b", "").0, 404);
    world.cli(&["sweep", "--config", "config.toml"]).says(0, &["scanned: 1 session", "removed: 0"]);
    assert!(world.record("b").exists() && world.socket("b").exists());

    world.write_config(&format!("{REG}users = [{BOB}]"));
    monitor.process.signal(Signal::HUP);
    world.expect(json!({ "type": "withdrawn", "id": "a", "reason": "unwatched" }));
    world.expect_reclaimed("b", "found-dead");
    assert!(world.record("a").exists());
}

fn bad_keys_are_named(world: World) {
    let name = "[[registry]]\nname = 'reg'\n";
    for (config, phrase) in [
        (format!("{name}processes = []"), "at least one name"),
        (format!("{name}processes = ['a']\ncommand = '('"), "unclosed group"),
        (format!("{REG}command = 'a'"), "`command` needs `processes`"),
        (format!("{REG}exclude_command = 'a'"), "`exclude_command` needs `processes`"),
        (format!("{REG}users = []"), "at least one user"),
        (format!("{REG}users = ['no-such-user']"), "\"no-such-user\" is neither a uid nor"),
        (format!("{REG}spare = ['[']"), "unclosed character class"),
        (format!("limits.processes_per_user = 0\n{REG}"), "processes_per_user must be at least 1"),
    ] {
        world.configure(&config);
        world.cli(&["sweep", "--config", "config.toml"]).says(2, &[phrase]);
    }
    world.configure(&format!("{REG}spare = ['a']"));
    world
        .cli(&["doctor", "--config", "config.toml"])
        .says(0, &["`spare` has no effect: it needs `tree`"]);
}

fn a_detached_helper_is_no_session_even_without_trees(world: World) {
    let mut lab = Lab::start(&world, "");
    let mut agent = lab.run(&world, &["chat"]);
    world.expect_alive(&agent.pid.to_string(), &agent);
    // The monitor first sees the helper when /proc no longer shows where it comes from.
    lab.monitor.process.freeze();
    let mut middle = agent.fork();
    let _helper = middle.spawn(&world.actor_named("agent"), &["lsp"], true);
    middle.exit(0);
    lab.monitor.process.thaw();
    assert_eq!(lab.sessions(), [(agent.pid, agent.pid)]);
}
