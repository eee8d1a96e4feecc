//! Tests what a `dead` event says about the cause: the exit status, the signal and its sender. The
//! monitor's eBPF probes note who sends each signal, and must name the sender of the fatal one.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record, and `announce` starts one whose record has only
//! its pid.
//!
//! `suite.each_source` repeats a test with each source of death reports (eBPF, pidfd, inotify and
//! so on). Its first argument says whether the test's deaths show as an exit or a close.
//! `suite.only` runs a test with just the named source.

use std::fs;

use presenced_testkit::{Actor, Op, actor::Process, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.only(Mode::EbpfExit, the_killer_is_named_and_not_an_earlier_sender);
    suite.only(Mode::EbpfExit, an_exit_and_a_fault_have_no_sender);
    suite.only(Mode::EbpfExit, the_status_is_the_groups_and_not_the_last_threads);
    suite.only(Mode::EbpfExit, a_signal_that_is_raised_again_keeps_its_sender);
    suite.only(Mode::EbpfExit, a_signal_handled_before_the_raise_does_not_change_the_sender);
    suite.only(Mode::EbpfExit, a_handled_signal_before_or_after_the_fatal_one_is_not_the_killer);
    suite.only(Mode::EbpfExit, the_killer_is_named_after_many_different_handled_signals);
    suite.only(Mode::EbpfExit, reloads_lose_no_cause_of_death);
    suite.only(Mode::EbpfExit, skipped_probes_have_a_count_of_their_own);
    suite.only(Mode::EbpfExit, a_core_dump_is_reported);
    suite.only(Mode::EbpfExit, the_killer_is_named_with_or_without_bpf_loop);
    suite.each_source(EITHER, an_out_of_memory_kill_is_reclaimed_and_named);
}

/// Starts a server, and waits until the monitor has found it.
fn watched(world: &World, id: &str) -> Actor {
    let server = world.serve(id);
    world.expect_alive(id, &server);
    server
}

/// Waits for the session to be reclaimed, and returns the `exit` field of its `dead` event.
fn exit_of(world: &World, id: &str) -> Value {
    world.expect_reclaimed(id, "process-exit")["exit"].take()
}

/// This is the one test that also runs on Linux 5.10. Nothing is removed there, so it expects no removal.
fn the_killer_is_named_with_or_without_bpf_loop(world: World) {
    let monitor = world.start(REG);
    let owner = world.announce("a");
    world.expect_alive("a", &owner);
    owner.kill();
    let exit = json!({ "signal": "SIGKILL", "sender": { "pid": std::process::id() } });
    assert_fits(
        &world.expect(json!({ "type": "dead" })),
        json!({ "source": "ebpf-exit", "exit": exit }),
    );
    let detail = monitor.get("/v1/status")["sources"]["ebpf-exit"]["detail"].to_string();
    let btf = fs::read("/sys/kernel/btf/vmlinux").unwrap();
    let has_loop = String::from_utf8_lossy(&btf).contains("\0bpf_loop\0");
    assert_eq!(detail.contains("until its socket is unbound"), !has_loop, "{detail}");
}

fn the_killer_is_named_and_not_an_earlier_sender(world: World) {
    let _monitor = world.start(REG);
    let mut server = watched(&world, "a");
    let mut bystander = world.actor();
    let mut killer = world.actor();
    killer.run(Op::Name(b"killer".to_vec()));
    server.run(Op::Catch(libc::SIGTERM));
    bystander.run(Op::Signal(server.pid, libc::SIGTERM));
    // A reply shows that the server has handled the signal and lives on.
    server.run(Op::Pid);
    killer.run(Op::Signal(server.pid, libc::SIGKILL));
    bystander.run(Op::Signal(server.pid, libc::SIGKILL));
    let sender =
        json!({ "pid": killer.pid, "uid": rustix::process::getuid().as_raw(), "comm": "killer" });
    let exit = exit_of(&world, "a");
    assert_fits(&exit["sender"], sender);
    assert_fits(&exit, json!({ "code": null, "signal": "SIGKILL", "core": false, "oom": false }));
    let dead = &world.events("dead", "a")[0];
    assert!(
        dead["lifetime_ms"].is_u64() && dead["cgroup"].as_str().unwrap().starts_with('/'),
        "{dead}"
    );
    world
        .cli(&["events", "--type", "dead"])
        .says(0, &[&format!("killed by SIGKILL from killer[{}] after ", killer.pid)]);
}

fn an_exit_and_a_fault_have_no_sender(world: World) {
    let _monitor = world.start(REG);
    for (id, survived, end, expected) in [
        ("exit", libc::SIGTERM, Op::Exit(7), json!({ "code": 7, "signal": null, "sender": null })),
        (
            "fault",
            libc::SIGSEGV,
            Op::Crash,
            json!({ "code": null, "signal": "SIGSEGV", "sender": null }),
        ),
    ] {
        let mut server = watched(&world, id);
        server.run(Op::Catch(survived));
        world.actor().run(Op::Signal(server.pid, survived));
        server.run(Op::Pid);
        server.tell(&end);
        assert_fits(&exit_of(&world, id), expected);
    }
}

fn the_status_is_the_groups_and_not_the_last_threads(world: World) {
    let _monitor = world.start(REG);
    let mut server = watched(&world, "a");
    // The extra threads and the main thread end with other statuses than the process does.
    server.run(Op::Threads(16));
    server.run(Op::EndMainThread);
    server.exit(9);
    assert_fits(&exit_of(&world, "a"), json!({ "code": 9, "signal": null }));
}

fn a_signal_that_is_raised_again_keeps_its_sender(world: World) {
    expect_our_sigterm_to_be_named(&world, "trap 'trap - TERM; kill -TERM $$' TERM");
}

fn a_signal_handled_before_the_raise_does_not_change_the_sender(world: World) {
    let traps = "trap : USR1; trap 'kill -USR1 $$; trap - TERM; kill -TERM $$' TERM";
    expect_our_sigterm_to_be_named(&world, traps);
}

/// Sends SIGTERM to a shell that has set these `traps`, and expects this process to be named.
fn expect_our_sigterm_to_be_named(world: &World, traps: &str) {
    let _monitor = world.start(REG);
    let publish = r#"echo {\"pid\":$$} > reg/a.json"#;
    let script = format!("{traps}; {publish}; while :; do read -r _; done");
    let shell = Process::spawn(
        world.program("sh").args(["-c", &script]).stdin(std::process::Stdio::piped()),
    );
    world.expect(json!({ "type": "alive", "pid": shell.pid }));
    shell.signal(Signal::TERM);
    assert_fits(
        &exit_of(world, "a"),
        json!({ "signal": "SIGTERM", "sender": { "pid": std::process::id() } }),
    );
}

fn a_handled_signal_before_or_after_the_fatal_one_is_not_the_killer(world: World) {
    let _monitor = world.start(REG);
    let mut killer = world.actor();
    let mut bystander = world.actor();
    for (id, is_fatal_first) in [("fatal-first", true), ("fatal-last", false)] {
        let mut server = watched(&world, id);
        server.run(Op::Catch(libc::SIGUSR1));
        // While the server is stopped, both signals stay pending.
        server.freeze();
        if is_fatal_first {
            killer.run(Op::Signal(server.pid, libc::SIGTERM));
            bystander.run(Op::Signal(server.pid, libc::SIGUSR1));
        } else {
            bystander.run(Op::Signal(server.pid, libc::SIGUSR1));
            killer.run(Op::Signal(server.pid, libc::SIGTERM));
        }
        server.thaw();
        let expected = json!({ "signal": "SIGTERM", "sender": { "pid": killer.pid } });
        assert_fits(&exit_of(&world, id), expected);
    }
}

/// The signal probe has room for eight different signals. These fill it, and go on to reuse its slots.
fn the_killer_is_named_after_many_different_handled_signals(world: World) {
    use libc::{
        SIGALRM, SIGHUP, SIGINT, SIGIO, SIGPIPE, SIGPROF, SIGPWR, SIGQUIT, SIGUSR1, SIGUSR2,
    };
    let handled =
        [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGPIPE, SIGALRM, SIGPROF, SIGIO, SIGPWR];
    let _monitor = world.start(REG);
    let mut server = watched(&world, "a");
    let mut bystander = world.actor();
    for signal in handled {
        server.run(Op::Catch(signal));
        bystander.run(Op::Signal(server.pid, signal));
        server.run(Op::Pid);
    }
    server.freeze();
    server.signal(Signal::TERM);
    for signal in &handled[..7] {
        bystander.run(Op::Signal(server.pid, *signal));
    }
    server.thaw();
    let expected = json!({ "signal": "SIGTERM", "sender": { "pid": std::process::id() } });
    assert_fits(&exit_of(&world, "a"), expected);
}

/// One server is signalled before any reload, and dies after them all. The others die amid reloads.
fn reloads_lose_no_cause_of_death(world: World) {
    let monitor = world.start(REG);
    let stopped_server = watched(&world, "patient");
    stopped_server.freeze();
    stopped_server.signal(Signal::TERM);
    let servers: Vec<_> = (0..20).map(|number| watched(&world, &number.to_string())).collect();
    for server in &servers {
        monitor.process.signal(Signal::HUP);
        server.kill();
    }
    wait_until("a reload", || monitor.stderr().contains("reloaded the configuration"));
    stopped_server.thaw();
    let sender = json!({ "pid": std::process::id() });
    assert_fits(&exit_of(&world, "patient"), json!({ "signal": "SIGTERM", "sender": sender }));
    for number in 0..servers.len() {
        let expected = json!({ "signal": "SIGKILL", "sender": sender });
        assert_fits(&exit_of(&world, &number.to_string()), expected);
    }
}

/// The kernel may skip a probe at any time, so the count need not be 0. The unit tests make it rise.
fn skipped_probes_have_a_count_of_their_own(world: World) {
    let monitor = world.start(REG);
    assert!(monitor.get("/v1/status")["drops"]["skipped"].is_u64());
    let metrics = monitor.open("GET", "/metrics", "").text();
    assert!(metrics.contains(r#"presenced_drops_total{queue="skipped"} "#), "{metrics}");
}

fn a_core_dump_is_reported(world: World) {
    need_guest("a host may send cores anywhere");
    let _monitor = world.start(REG);
    let mut server = watched(&world, "a");
    server.run(Op::AllowCore(world.path("home")));
    server.signal(Signal::ABORT);
    assert_fits(
        &exit_of(&world, "a"),
        json!({ "signal": "SIGABRT", "core": true, "sender": { "pid": std::process::id() } }),
    );
}

fn an_out_of_memory_kill_is_reclaimed_and_named(world: World) {
    need_guest("it makes a cgroup run out of memory");
    let name = format!("/oom-{}", world.mode.name());
    let cgroup = format!("/sys/fs/cgroup{name}");
    fs::create_dir(&cgroup).unwrap();
    fs::write(format!("{cgroup}/memory.max"), "32M").unwrap();
    let _monitor = world.start(REG);
    let server = world.actor();
    fs::write(format!("{cgroup}/cgroup.procs"), server.pid.to_string()).unwrap();
    let mut server = world.serve_by(server, "a");
    world.expect_alive("a", &server);
    server.tell(&Op::Allocate(128));
    let dead = world.expect_reclaimed("a", "process-exit");
    // Only the exit probe can tell the out-of-memory killer's SIGKILL from another.
    let has_exit_probe = matches!(world.mode, Mode::All | Mode::EbpfExit);
    let oom = if has_exit_probe { Value::Bool(true) } else { Value::Null };
    assert_fits(
        &dead,
        json!({ "cgroup": name, "exit": { "signal": "SIGKILL", "oom": oom, "sender": null } }),
    );
}
