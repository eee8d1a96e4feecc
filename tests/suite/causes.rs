//! What a `dead` event says of the cause.

use std::fs;

use presenced_testkit::{Actor, Op, actor::Process};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.only(Mode::EbpfExit, the_killer_is_named_and_not_an_earlier_sender);
    suite.only(Mode::EbpfExit, an_exit_and_a_fault_have_no_sender);
    suite.only(Mode::EbpfExit, the_status_is_the_groups_and_not_the_last_threads);
    suite.only(Mode::EbpfExit, a_signal_that_is_raised_again_keeps_its_sender);
    suite.only(Mode::EbpfExit, a_core_dump_is_reported);
    suite.only(Mode::EbpfExit, the_killer_is_named_with_or_without_bpf_loop);
    suite.each_source(EITHER, an_out_of_memory_kill_is_reclaimed_and_named);
}

fn watched(world: &World, id: &str) -> Actor {
    let server = world.serve(id);
    world.expect_alive(id, &server);
    server
}

fn exit_of(world: &World, id: &str) -> Value {
    world.expect_reclaimed(id, "process-exit")["exit"].take()
}

/// The one test that is also run on Linux 5.10, where nothing is removed.
fn the_killer_is_named_with_or_without_bpf_loop(world: World) {
    let (monitor, owner) = (world.start(REG), world.announce("a"));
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
    let (mut server, mut bystander, mut killer) =
        (watched(&world, "a"), world.actor(), world.actor());
    killer.run(Op::Name(b"killer".to_vec()));
    server.run(Op::Catch(libc::SIGTERM));
    bystander.run(Op::Signal(server.pid, libc::SIGTERM));
    server.run(Op::Pid);
    killer.run(Op::Signal(server.pid, libc::SIGKILL));
    bystander.run(Op::Signal(server.pid, libc::SIGKILL));
    let sender =
        json!({ "pid": killer.pid, "uid": rustix::process::getuid().as_raw(), "comm": "killer" });
    assert_eq!(
        exit_of(&world, "a"),
        json!({ "code": null, "signal": "SIGKILL", "core": false, "oom": false, "sender": sender })
    );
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
    server.run(Op::Threads(16));
    server.run(Op::EndMainThread);
    server.exit(9);
    assert_fits(&exit_of(&world, "a"), json!({ "code": 9, "signal": null }));
}

fn a_signal_that_is_raised_again_keeps_its_sender(world: World) {
    let _monitor = world.start(REG);
    let script = "trap 'trap - TERM; kill -TERM $$' TERM; echo {\\\"pid\\\":$$} > reg/a.json; while :; do read -r _; done";
    let shell = Process::spawn(
        world.program("sh").args(["-c", script]).stdin(std::process::Stdio::piped()),
    );
    world.expect(json!({ "type": "alive", "pid": shell.pid }));
    shell.signal(Signal::TERM);
    assert_fits(
        &exit_of(&world, "a"),
        json!({ "signal": "SIGTERM", "sender": { "pid": std::process::id() } }),
    );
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
    let (_monitor, server) = (world.start(REG), world.actor());
    fs::write(format!("{cgroup}/cgroup.procs"), server.pid.to_string()).unwrap();
    let mut server = world.serve_by(server, "a");
    world.expect_alive("a", &server);
    server.tell(&Op::Allocate(128));
    let dead = world.expect_reclaimed("a", "process-exit");
    let oom = matches!(world.mode, Mode::All | Mode::EbpfExit).then_some(true);
    assert_fits(
        &dead,
        json!({ "cgroup": name, "exit": { "signal": "SIGKILL", "oom": oom, "sender": null } }),
    );
}
