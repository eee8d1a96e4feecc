//! Checks what `presenced kill-orphans` signals, and above all what it does not.

use std::os::unix::net::UnixStream;

use presenced_testkit::{Op, as_user, wait_until};

use super::*;

pub fn register(suite: &mut Suite) {
    suite.once(orphans_get_sigterm_and_then_sigkill);
    suite.once(a_living_session_is_refused_and_a_generation_picks_the_dead_one);
    suite.once(a_shared_server_is_spared_with_its_descendants);
    suite.once(a_real_tmux_server_is_spared_and_an_agent_inside_it_is_not);
    suite.once(a_server_is_spared_while_it_has_a_client);
    suite.once(a_client_that_is_an_orphan_too_does_not_count);
    suite.once(the_owner_of_another_session_is_spared);
    suite.once(an_owner_that_has_changed_its_user_is_spared);
    suite.once(a_process_that_may_be_an_owner_is_spared);
    suite.only(Mode::Pidfd, a_job_that_a_sandboxs_init_has_adopted_is_no_orphan);
    suite.once(the_init_of_a_living_sessions_namespace_is_spared);
    suite.once(its_own_ancestors_are_spared);
    suite.once(it_refuses_to_run_in_another_pid_namespace);
    suite.once(a_hook_can_run_it);
    suite.once(it_all_works_without_root);
}

/// Lists the tree before it kills the owner, so that the tests also work where parents are polled.
fn orphan_all(world: &World, monitor: &Monitor, owner: &Actor, id: &str) {
    listing(monitor, id);
    kill(world, owner, id);
}

#[track_caller]
fn assert_running(actors: &mut [&mut Actor]) {
    for actor in actors {
        // A process with a fatal signal on its way would not reply.
        actor.run(Op::Pid);
    }
}

fn orphans_get_sigterm_and_then_sigkill(world: World) {
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let mut stranger = world.actor();
    let [mut meek, mut stubborn] = [owner.fork(), owner.fork()];
    stubborn.run(Op::Catch(libc::SIGTERM));
    orphan_all(&world, &monitor, &owner, "a");

    let ran = world.cli(&["kill-orphans", "reg/a", "--dry-run"]).says(0, &[]);
    assert_eq!(ran.out.matches("would kill").count(), 2);
    assert_running(&mut [&mut meek, &mut stubborn]);

    let ran = world.cli(&["kill-orphans", "reg/a", "--timeout", "2s"]).says(0, &[]);
    assert!(meek.has_ended() && stubborn.has_ended());
    assert_eq!(ran.out.matches("sent SIGTERM").count(), 2, "{ran:?}");
    let killed: Vec<_> = ran.out.lines().filter(|line| line.contains("SIGKILL")).collect();
    assert!(
        matches!(killed[..], [line] if line.contains(&format!("[{}]", stubborn.pid))),
        "{ran:?}"
    );
    assert_running(&mut [&mut stranger]);
    world.cli(&["kill-orphans", "reg/a"]).says(0, &["there are no orphans"]);
    world.cli(&["kill-orphans", "reg/never"]).says(1, &["no such session"]);
    world.cli(&["kill-orphans"]).says(2, &["REGISTRY/ID|--all"]);
}

fn a_living_session_is_refused_and_a_generation_picks_the_dead_one(world: World) {
    let monitor = world.start(TREES);
    let mut first = agent(&world, "a");
    let mut orphan = first.fork();
    listing(&monitor, "a");
    let generation = kill(&world, &first, "a")["generation"].to_string();
    world.expect_gone(&[world.record("a")]);
    let mut second = agent(&world, "a");
    let mut seconds_child = second.fork();

    world.cli(&["kill-orphans", "reg/a", "--force"]).says(1, &["reg/a is alive"]);
    assert_running(&mut [&mut orphan]);
    world.cli(&["kill-orphans", "reg/a", "--generation", &generation]).says(0, &["SIGTERM"]);
    assert!(orphan.has_ended());
    world.cli(&["kill-orphans", "--all", "--force"]).says(0, &["there are no orphans"]);
    assert_running(&mut [&mut second, &mut seconds_child]);
}

fn a_shared_server_is_spared_with_its_descendants(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start(&format!("{TREES}spare = ['cache?', '* --shared']"));
    let mut owner = announce(&world, world.actor_of(unused_uid()), "a");
    let mut by_name = owner.spawn(&world.actor_named("cached"), &[], true);
    let mut by_command = owner.spawn(&world.actor_named("tool"), &["--shared"], true);
    let mut job = by_name.spawn(&world.actor_named("job"), &[], true);
    let mut detached = job.daemonize();
    // None of this one's recorded ancestors is left to show that it descends from a shared server.
    listing(&monitor, "a");
    let mut far = far_descendant(&mut job);
    let plain = owner.spawn(&world.actor_named("tool"), &[], true);
    orphan_all(&world, &monitor, &owner, "a");

    let ran = world.cli(&["kill-orphans", "reg/a", "--force"]).says(0, &[]);
    assert_eq!(ran.out.matches(": shared-server").count(), 5, "{ran:?}");
    assert!(plain.has_ended());
    assert_running(&mut [&mut by_name, &mut by_command, &mut job, &mut detached, &mut far]);
}

fn a_real_tmux_server_is_spared_and_an_agent_inside_it_is_not(world: World) {
    need_source("ebpf-exit");
    let tmux = need_program("tmux");
    let monitor = world.start(TREES);
    let pane =
        format!("sleep 300 & echo '{{\"pid\":'$$'}}' > {}; wait", world.record("inner").display());
    let start = [
        "-S",
        "run/tmux",
        "-f",
        "/dev/null",
        "new-session",
        "-d",
        "sleep 300",
        ";",
        "new-window",
        &pane,
    ];
    let claim = ["claim", "outer", "--tree", "--", tmux.to_str().unwrap()];
    Ran::of(world.presenced().env("SHELL", "/bin/sh").args(claim).args(start)).says(0, &[]);
    let inner = world.expect(json!({ "type": "alive", "id": "inner" }));
    let listed = monitor.get("/v1/processes");
    let adopt = |pid: u64| presenced_testkit::actor::Process::try_adopt(pid as u32);
    let all: Vec<_> = pids(&listed).into_iter().flat_map(adopt).collect();

    world.cli(&["kill-orphans", "--all"]).says(0, &["spared tmux: server[", "spared sleep["]);
    assert_eq!(monitor.get("/v1/sessions/reg/inner")["state"], "alive");
    let inners = listing(&monitor, "inner");
    assert!(
        inners["processes"].as_array().unwrap().iter().all(|it| it["spared"].is_null()),
        "{inners}"
    );
    assert!(pids(&inners).contains(&inner["pid"].as_u64().unwrap()));
    drop(all);
}

fn a_server_is_spared_while_it_has_a_client(world: World) {
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let [mut web, mut local, idle] = [(); 3].map(|()| owner.fork());
    let mut worker = web.fork();
    let port = web.run(Op::ListenTcp) as u16;
    let browser = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    wait_until("the connection", || web.run(Op::Accept) == 1);
    // A server that drains has closed its listener.
    web.run(Op::Close);
    local.listen(&world.path("run/local.sock"));
    let client = UnixStream::connect(world.path("run/local.sock")).unwrap();
    local.run(Op::Accept);
    // A connection that an orphan has made itself is no reason to spare it.
    let outside = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut caller = owner.fork();
    caller.run(Op::ConnectTcp(outside.local_addr().unwrap().port()));
    let _accepted = outside.accept().unwrap();
    orphan_all(&world, &monitor, &owner, "a");

    let ran = world.cli(&["kill-orphans", "reg/a"]).says(0, &[]);
    assert_eq!(ran.out.matches(": in-use").count(), 3, "{ran:?}");
    assert!(idle.has_ended() && caller.has_ended());
    assert_running(&mut [&mut web, &mut worker, &mut local]);

    // A child that another test has just forked can keep our end open for a moment.
    drop(client);
    wait_until("the client to be gone", || {
        entry(&listing(&monitor, "a"), &local)["spared"].is_null()
    });
    world.cli(&["kill-orphans", "reg/a"]).says(0, &[]);
    assert!(local.has_ended());
    assert_running(&mut [&mut web, &mut worker]);
    world.cli(&["kill-orphans", "reg/a", "--force"]).says(0, &[]);
    assert!(web.has_ended() && worker.has_ended());
    drop(browser);
}

fn a_client_that_is_an_orphan_too_does_not_count(world: World) {
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let [mut web, mut local, mut client, mut needed] = [(); 4].map(|()| owner.fork());
    let mut shared = owner.spawn(&world.actor_named("sccache"), &[], true);
    client.run(Op::ConnectTcp(web.run(Op::ListenTcp) as u16));
    local.listen(&world.path("run/local.sock"));
    client.run(Op::Connect(world.path("run/local.sock")));
    shared.run(Op::ConnectTcp(needed.run(Op::ListenTcp) as u16));
    for server in [&mut web, &mut local, &mut needed] {
        wait_until("the connection", || server.run(Op::Accept) == 1);
    }
    orphan_all(&world, &monitor, &owner, "a");

    world.cli(&["kill-orphans", "reg/a"]).says(0, &[": in-use", ": shared-server"]);
    assert!(web.has_ended() && local.has_ended() && client.has_ended());
    assert_running(&mut [&mut shared, &mut needed]);
}

fn the_owner_of_another_session_is_spared(world: World) {
    let treeless = "[[registry]]\nname = 'plain'\nrecords = ['@/home/*.json']";
    let monitor = world.start(&format!("{TREES}{treeless}"));
    let mut owner = agent(&world, "a");
    let [mut nested, mut plain, mut holder] = [(); 3].map(|()| owner.fork());
    let [mut nesteds_child, mut plains_child] = [nested.fork(), plain.fork()];
    let claim = json!({ "pid": holder.pid }).to_string();
    assert_eq!(monitor.call("PUT", "/v1/sessions/local/job", &claim).0, 201);
    orphan_all(&world, &monitor, &owner, "a");

    // These two sessions appear only just before the command.
    nested.publish(&world.record("nested"), json!({ "pid": nested.pid }));
    plain.publish(&world.path("home/plain.json"), json!({ "pid": plain.pid }));
    let ran = world.cli(&["kill-orphans", "--all", "--force"]).says(0, &[]);
    assert_eq!(ran.out.matches(": living-session").count(), 3, "{ran:?}");
    assert_running(&mut [
        &mut nested,
        &mut nesteds_child,
        &mut plain,
        &mut plains_child,
        &mut holder,
    ]);
}

fn the_init_of_a_living_sessions_namespace_is_spared(world: World) {
    need_root();
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let mut launcher = owner.fork();
    let mut init = launcher.contain(libc::CLONE_NEWPID);
    let [mut inner, unwanted] = [init.fork(), init.fork()];
    let claim = json!({ "pid": inner.pid, "tree": true }).to_string();
    assert_eq!(monitor.call("PUT", "/v1/sessions/local/inner", &claim).0, 201);
    orphan_all(&world, &monitor, &owner, "a");

    world.cli(&["kill-orphans", "reg/a", "--force", "--timeout", "100ms"]).says(0, &["spared"]);
    assert!(launcher.has_ended() && unwanted.has_ended());
    assert_running(&mut [&mut init, &mut inner]);
}

fn its_own_ancestors_are_spared(world: World) {
    need_source("ebpf-exit");
    let _monitor = world.start(TREES);
    let presenced = world.public_binary();
    let presenced = presenced.display();
    let job = format!(
        "({presenced} wait local/job; sleep 300 >/dev/null 2>&1 & {presenced} kill-orphans local/job; echo lives $?) &"
    );
    let ran = world.cli(&["claim", "job", "--tree", "--", "sh", "-c", &job]);
    ran.says(0, &["sent SIGTERM to ", "spared sh[", "it runs this command", "lives 0"]);
}

fn it_refuses_to_run_in_another_pid_namespace(world: World) {
    need_root();
    let unshare = need_program_for("namespaces", "unshare");
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let mut orphan = owner.fork();
    orphan_all(&world, &monitor, &owner, "a");
    for flags in [&["--pid", "--fork"][..], &["--pid", "--fork", "--mount-proc"]] {
        let mut command = world.program(&unshare);
        command.args(flags).arg(world.public_binary()).args(["kill-orphans", "--all"]);
        Ran::of(&mut command).says(3, &["another pid namespace"]);
    }
    assert_running(&mut [&mut orphan]);
}

/// The hook is the one in the manual.
fn a_hook_can_run_it(world: World) {
    need_program("jq");
    let manual = include_str!("../../../docs/trees.md");
    let line =
        manual.lines().find(|line| line.starts_with("presenced events --type orphans")).unwrap();
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let orphan = owner.fork();
    orphan_all(&world, &monitor, &owner, "a");
    world.expect(json!({ "type": "orphans" }));

    let directory = world.public_binary().parent().unwrap().to_owned();
    let path = format!("{}:{}", directory.display(), std::env::var("PATH").unwrap());
    let mut shell = world.program("sh");
    shell.env("PATH", path).args(["-c", &format!("exec {line} --since 0 >/dev/null 2>&1")]);
    let _runner = presenced_testkit::actor::Process::spawn(&mut shell);
    orphan.await_end();
}

fn it_all_works_without_root(world: World) {
    let _monitor = world.start_with(world.presenced_as(ALICE), TREES, &[]);
    let mut owner = announce(&world, world.actor_of(ALICE), "a");
    let mut server = owner.spawn(&world.actor_named("server"), &[], true);
    let port = server.run(Op::ListenTcp);
    let run = |arguments: &[&str]| Ran::of(world.presenced_as(ALICE).args(arguments));
    run(&["ps"]).says(0, &[&format!("tcp:127.0.0.1:{port}")]);

    kill(&world, &owner, "a");
    world.expect(json!({ "type": "orphans", "count": 1, "complete": false }));
    run(&["kill-orphans", "reg/a"]).says(0, &[&format!("sent SIGTERM to server[{}]", server.pid)]);
    assert!(server.has_ended());
}

fn an_owner_that_has_changed_its_user_is_spared(world: World) {
    need_root();
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let mut holder = owner.fork();
    holder.run(Op::EffectiveUser(ALICE));
    let claim = json!({ "pid": holder.pid }).to_string();
    assert_eq!(as_user(ALICE, || monitor.call("PUT", "/v1/sessions/local/job", &claim).0), 201);
    holder.run(Op::EffectiveUser(0));
    orphan_all(&world, &monitor, &owner, "a");

    world.cli(&["kill-orphans", "--all", "--force"]).says(0, &[": living-session"]);
    assert_running(&mut [&mut holder]);
}

fn a_process_that_may_be_an_owner_is_spared(world: World) {
    need_root();
    let treeless = "[[registry]]\nname = 'plain'\nrecords = ['@/home/*.json']";
    let monitor = world.start(&format!("{TREES}{treeless}"));
    let mut owner = agent(&world, "a");
    let mut launcher = owner.fork();
    let mut contained = launcher.contain(libc::CLONE_NEWPID);
    contained.publish(&world.path("home/one.json"), json!({ "pid": 1 }));
    world.expect(json!({ "type": "indeterminate", "id": "one", "reason": "pid-ambiguous" }));
    orphan_all(&world, &monitor, &owner, "a");

    let arguments = ["kill-orphans", "--all", "--force", "--timeout", "100ms"];
    world.cli(&arguments).says(0, &[": unverifiable"]);
    assert!(launcher.has_ended());
    assert_running(&mut [&mut contained]);
}

fn a_job_that_a_sandboxs_init_has_adopted_is_no_orphan(world: World) {
    need_root();
    let nsenter = need_program("nsenter");
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let mut launcher = owner.fork();
    launcher.run(Op::NewSession);
    let mut init = launcher.contain(libc::CLONE_NEWPID);
    let own_child = init.fork();
    // The job ends with the init, when the test is over.
    let job = ["--pid", "--target", &init.pid.to_string(), "sh", "-c", "sleep 300 >&- 2>&- &"];
    Ran::of(world.program(nsenter).args(job)).says(0, &[]);
    assert_tree(&monitor, "a", &[&owner, &launcher, &init, &own_child]);
    kill(&world, &owner, "a");

    world.cli(&["kill-orphans", "reg/a", "--timeout", "100ms"]).says(0, &[": unverifiable"]);
    assert!(own_child.has_ended());
    assert_running(&mut [&mut init]);
}
