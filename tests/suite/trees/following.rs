//! Checks which processes are listed under a session, and when the listing says that it is complete.

use presenced_testkit::{Op, as_user, wait_until};
use rustix::process::Signal;

use super::*;

pub fn register(suite: &mut Suite) {
    suite.only(Mode::EbpfExit, no_way_of_detaching_escapes);
    suite.only(Mode::EbpfExit, past_the_limit_only_that_users_trees_are_incomplete);
    suite.once(a_daemon_from_before_the_record_is_found);
    suite.once(a_process_too_far_from_the_owner_makes_the_tree_incomplete);
    suite.once(a_process_is_listed_under_its_innermost_session);
    suite.once(a_reused_pid_is_a_stranger);
    suite.once(a_tree_that_is_older_than_the_monitor_is_seeded_from_proc);
    suite.once(what_was_known_survives_a_crash);
    suite.once(a_tree_that_only_seems_empty_is_not_complete);
    suite.once(a_damaged_file_of_trees_is_set_aside);
    suite.only(Mode::Pidfd, without_ebpf_parents_are_polled);
    suite.once(a_claim_can_ask_for_a_tree);
    suite.once(a_tree_stays_with_a_session_that_changes_its_owner);
    suite.once(a_service_manager_is_no_root);
    suite.once(a_user_learns_only_the_pid_of_another_users_process);
    suite.once(a_reload_turns_trees_on_and_off);
    suite.once(ps_prints_text_as_text);
}

fn no_way_of_detaching_escapes(world: World) {
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let _stranger = world.actor();
    let mut child = owner.fork();
    let sibling = owner.fork_sibling();
    let daemon = owner.daemonize();
    let without_environment = owner.spawn(&world.actor_named("other"), &[], true);
    let mut other_user = child.daemonize();
    other_user.run(Op::User(BOB));
    let contained = child.contain(libc::CLONE_NEWPID);
    let mut threaded = owner.daemonize();
    threaded.run(Op::Churn(20));
    threaded.exec_from_threads(2);
    threaded.run(Op::EndMainThread);
    let mut launcher = owner.fork();
    launcher.run(Op::User(unused_uid()));
    listing(&monitor, "a");
    let far = far_descendant(&mut launcher);
    launcher.kill();
    let mut members = vec![
        &child,
        &sibling,
        &daemon,
        &without_environment,
        &other_user,
        &contained,
        &threaded,
        &far,
    ];
    let before = assert_whole_tree(&monitor, "a", &[&members[..], &[&owner]].concat());
    assert_fits(&entry(&before, &child), json!({ "ppid": owner.pid, "uid": 0, "orphan": false }));
    assert!(entry(&before, &threaded)["rss_bytes"].as_u64().unwrap() > 0);

    kill(&world, &owner, "a");
    members.retain(|member| member.pid != daemon.pid);
    daemon.kill();
    let after = assert_whole_tree(&monitor, "a", &members);
    assert!(members.iter().all(|member| entry(&after, member)["orphan"] == true), "{after}");
}

fn past_the_limit_only_that_users_trees_are_incomplete(world: World) {
    let monitor = world.start(&format!("limits.processes_per_user = 4\n{TREES}"));
    let mut alices = announce(&world, world.actor_of(ALICE), "a");
    let mut bobs = announce(&world, world.actor_of(BOB), "b");
    assert_whole_tree(&monitor, "a", &[&alices]);
    // Processes that come and go do not add up.
    for _ in 0..10 {
        alices.fork().exit(0);
    }
    let within = [(); 3].map(|()| alices.fork());
    assert_whole_tree(&monitor, "a", &[&alices, &within[0], &within[1], &within[2]]);

    let _past = [(); 3].map(|()| alices.daemonize());
    let bobs_child = bobs.daemonize();
    let listing = listing(&monitor, "a");
    assert_eq!((pids(&listing).len(), &listing["complete"]), (4, &json!(false)));
    assert_whole_tree(&monitor, "b", &[&bobs, &bobs_child]);
    assert_eq!(monitor.get("/v1/processes")["complete"], false);
    assert_eq!(as_user(BOB, || monitor.get("/v1/processes"))["complete"], true);
}

fn a_daemon_from_before_the_record_is_found(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start(TREES);
    let mut owner = world.actor();
    let mut daemon = owner.daemonize();
    // Each of these forks and exits, many more times than the probe has room for ancestors.
    for _ in 0..12 {
        let child = daemon.fork();
        std::mem::replace(&mut daemon, child).kill();
    }
    let _strangers_daemon = world.actor().daemonize();
    let owner = announce(&world, owner, "a");
    let later = daemon.daemonize();
    assert_whole_tree(&monitor, "a", &[&owner, &daemon, &later]);
}

fn a_process_too_far_from_the_owner_makes_the_tree_incomplete(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start(TREES);
    let bobs = world.actor_of(BOB);
    let mut owner = world.actor_of(unused_uid());
    let _far = far_descendant(&mut owner);
    let owner = announce(&world, owner, "a");
    assert_eq!(assert_tree(&monitor, "a", &[&owner])["complete"], false);
    let bobs = announce(&world, bobs, "b");
    assert_whole_tree(&monitor, "b", &[&bobs]);
}

fn a_process_is_listed_under_its_innermost_session(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start(TREES);
    let mut outer = world.actor();
    outer.run(Op::AdoptOrphans);
    let mut middle = outer.fork();
    let mut inner = middle.fork();
    let [outers, middles, inners] = [&mut outer, &mut middle, &mut inner].map(Actor::daemonize);
    // The sessions appear in an order that is neither that of the processes nor its reverse.
    let outer = announce(&world, outer, "outer");
    let inner = announce(&world, inner, "inner");
    assert_whole_tree(&monitor, "outer", &[&outer, &outers, &middle, &middles]);
    let middle = announce(&world, middle, "middle");
    assert_whole_tree(&monitor, "outer", &[&outer, &outers]);
    assert_whole_tree(&monitor, "middle", &[&middle, &middles]);
    assert_whole_tree(&monitor, "inner", &[&inner, &inners]);

    // A second session of the same owner shares its tree, which is still listed once.
    let inner = announce(&world, inner, "twin");
    assert_whole_tree(&monitor, "inner", &[&inner, &inners]);
    assert_eq!(monitor.get("/v1/processes")["processes"].as_array().unwrap().len(), 6);

    kill(&world, &middle, "middle");
    assert_eq!(pids(&monitor.get("/v1/processes?orphans=true")), pids_of(&[&middles]));
}

fn a_reused_pid_is_a_stranger(world: World) {
    need_root();
    let monitor = world.start(TREES);
    let mut outside = world.actor();
    let mut owner = agent(&world, "a");
    let [kept, gone] = [owner.fork(), owner.fork()];
    assert_tree(&monitor, "a", &[&owner, &kept, &gone]);
    gone.kill();
    kill(&world, &owner, "a");
    let pids = [gone.pid, owner.pid];
    drop(owner);
    let mut strangers = pids.map(|pid| reuse_pid(&mut outside, pid));
    let _their_children = strangers.each_mut().map(Actor::fork);
    assert_tree(&monitor, "a", &[&kept]);
}

fn a_tree_that_is_older_than_the_monitor_is_seeded_from_proc(world: World) {
    need_source("ebpf-exit");
    let mut owner = world.announce("a");
    let mut child = owner.fork();
    let grandchild = child.fork();
    let _escaped = owner.daemonize();
    let monitor = world.start(TREES);
    let listing = assert_tree(&monitor, "a", &[&owner, &child, &grandchild]);
    assert_eq!(listing["complete"], false);
    let daemon = child.daemonize();
    child.kill();
    assert_tree(&monitor, "a", &[&owner, &grandchild, &daemon]);
}

fn what_was_known_survives_a_crash(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start(TREES);
    let mut living = agent(&world, "living");
    let mut dying = agent(&world, "dying");
    let mut daemon = living.daemonize();
    let orphan = dying.daemonize();
    // Nobody asks for a listing, so the monitor must store these by itself.
    wait_until("the trees to be stored", || {
        let stored = std::fs::read_to_string(world.state().join("trees.json")).unwrap_or_default();
        [daemon.pid, orphan.pid].iter().all(|pid| stored.contains(&format!("\"pid\":{pid},")))
    });
    drop(monitor);
    let born_meanwhile = daemon.fork();
    dying.kill();

    let monitor = world.start(TREES);
    let listing = assert_tree(&monitor, "living", &[&living, &daemon, &born_meanwhile]);
    assert_eq!(listing["complete"], false);
    let later = daemon.daemonize();
    assert_tree(&monitor, "living", &[&living, &daemon, &born_meanwhile, &later]);
    let event = world.expect(json!({ "type": "orphans", "id": "dying", "complete": false }));
    assert_eq!(pids(&event), pids_of(&[&orphan]));
}

fn a_damaged_file_of_trees_is_set_aside(world: World) {
    let monitor = world.start(TREES);
    let owner = agent(&world, "a");
    monitor.stop();
    let file = world.state().join("trees.json");
    let text = std::fs::read_to_string(&file).unwrap();
    std::fs::write(&file, &text[..text.len() - 20]).unwrap();
    let monitor = world.start(TREES);
    assert_tree(&monitor, "a", &[&owner]);
    assert!(monitor.stderr().contains("trees.json is damaged"), "{}", monitor.stderr());
    assert!(world.state().join("trees.damaged").exists());
}

fn without_ebpf_parents_are_polled(world: World) {
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let mut child = owner.fork();
    let mut grandchild = child.fork();
    assert_eq!(assert_tree(&monitor, "a", &[&owner, &child, &grandchild])["complete"], false);
    child.exit(0);
    let last = grandchild.fork();
    kill(&world, &owner, "a");
    let event = world.expect(json!({ "type": "orphans", "id": "a", "complete": false }));
    assert_eq!(pids(&event), pids_of(&[&grandchild, &last]));
    world.cli(&["kill-orphans", "reg/a"]).says(0, &["may be missing"]);
    assert!(grandchild.has_ended() && last.has_ended());
}

/// No registry has `tree`, so the fork probe is attached only when the claim's process already runs.
fn a_claim_can_ask_for_a_tree(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start(REG);
    let start_daemon = "(sleep 300 >/dev/null 2>&1 & echo $!)";
    let ran = world.cli(&["claim", "job", "--tree", "--", "sh", "-c", start_daemon]).says(0, &[]);
    let daemon = presenced_testkit::actor::Process::adopt(ran.out.trim().parse().unwrap());
    let listing = monitor.get("/v1/processes?registry=local&id=job");
    assert_fits(&listing["processes"][0], json!({ "pid": daemon.pid, "orphan": true }));
    assert!(listing["complete"] == true || monitor.get("/v1/status")["drops"]["forks"] != 0);

    let holder = world.actor();
    let body = json!({ "pid": holder.pid }).to_string();
    assert_eq!(monitor.call("PUT", "/v1/sessions/local/plain", &body).0, 201);
    let listing = monitor.get("/v1/processes?registry=local&id=plain");
    assert_fits(&listing, json!({ "complete": false, "processes": [] }));
    world.cli(&["ps", "local/never"]).says(1, &["no such session"]);
    world.cli(&["ps", "nowhere/a"]).says(2, &["no registry `nowhere`"]);
}

fn a_tree_stays_with_a_session_that_changes_its_owner(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start(TREES);
    let mut first = world.actor();
    let helper = first.daemonize();
    let mut first = world.serve_by(first, "a");
    world.expect_alive("a", &first);
    let second = first.fork();
    first.exit(0);
    world.expect_alive("a", &second);
    let listing = assert_whole_tree(&monitor, "a", &[&second, &helper]);
    assert_eq!(entry(&listing, &helper)["orphan"], false);
    kill(&world, &second, "a");
    assert_eq!(pids(&world.expect(json!({ "type": "orphans", "id": "a" }))), pids_of(&[&helper]));
}

fn a_service_manager_is_no_root(world: World) {
    let monitor = world.start(TREES);
    let mut manager = world.actor();
    manager.run(Op::Name("systemd".into()));
    let _service = manager.fork();
    let manager = world.serve_by(manager, "a");
    world.expect_alive("a", &manager);
    assert_fits(&listing(&monitor, "a"), json!({ "complete": false, "processes": [] }));
}

fn a_user_learns_only_the_pid_of_another_users_process(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start(&format!("observers = [61003]\n{TREES}"));
    let mut owner = world.actor();
    let mut bobs = owner.fork();
    bobs.run(Op::User(BOB));
    bobs.run(Op::Name("secret-name".into()));
    let port = bobs.run(Op::ListenTcp);
    owner.run(Op::User(ALICE));
    let own = owner.fork();
    let mut owner = announce(&world, owner, "a");
    // A record that names another user's process gives no tree.
    owner.publish(&world.record("prying"), json!({ "pid": bobs.pid }));
    world.expect(json!({ "type": "alive", "id": "prying" }));
    assert_eq!(pids(&as_user(ALICE, || listing(&monitor, "prying"))), [].into());
    assert_eq!(pids(&as_user(BOB, || monitor.get("/v1/processes"))), [].into());

    kill(&world, &owner, "a");
    let logged = world.expect(json!({ "type": "orphans", "id": "a", "count": 2 }));
    let events =
        |uid| Ran::of(world.presenced_as(uid).args(["events", "--json", "--type", "orphans"]));
    let alices_event = events(ALICE).lines().remove(0);
    assert_eq!(alices_event["rss_bytes"], entry(&logged, &own)["rss_bytes"]);
    assert_eq!(alices_event.get("other_users_rss_bytes"), None);
    for seen in [as_user(ALICE, || listing(&monitor, "a")), alices_event] {
        let fields = entry(&seen, &bobs).as_object().unwrap().clone();
        let known: Vec<_> =
            fields.iter().filter(|(_, it)| !it.is_null()).map(|(key, _)| key).collect();
        assert_eq!(known, ["registry", "id", "generation", "pid", "orphan"]);
        assert_eq!(entry(&seen, &own)["uid"], ALICE);
    }
    let whole = json!({ "uid": BOB, "comm": "secret-name", "listening": [format!("tcp:127.0.0.1:{port}")] });
    for seen in [as_user(61003, || listing(&monitor, "a")), events(61003).lines().remove(0)] {
        assert_fits(&entry(&seen, &bobs), whole.clone());
    }

    let killed = Ran::of(world.presenced_as(ALICE).args(["kill-orphans", "reg/a"]));
    killed.says(1, &[&format!("cannot kill pid[{}] of reg/a: it is another user's", bobs.pid)]);
    assert!(own.has_ended() && !bobs.has_ended());
}

fn a_reload_turns_trees_on_and_off(world: World) {
    let monitor = world.start(REG);
    let mut owner = agent(&world, "a");
    let child = owner.fork();
    assert_eq!(pids(&listing(&monitor, "a")), [].into());
    for (config, members) in
        [(TREES, &[&owner, &child][..]), (REG, &[]), (TREES, &[&owner, &child])]
    {
        let reloads = || monitor.stderr().matches("reloaded").count();
        let before = reloads();
        world.write_config(config);
        monitor.process.signal(Signal::HUP);
        wait_until("the reload", || reloads() > before);
        assert_tree(&monitor, "a", members);
    }
}

fn ps_prints_text_as_text(world: World) {
    let _monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let mut child = owner.spawn(&world.actor_named("tool"), &["\x1b[2J\nx"], true);
    let port = child.run(Op::ListenTcp);
    let ran = world
        .cli(&["ps"])
        .says(0, &["SESSION", r"tool \u{1b}[2J\nx", &format!("tcp:127.0.0.1:{port}")]);
    assert_eq!(ran.out.lines().count(), 3, "{ran:?}");
    assert_eq!(world.cli(&["ps", "reg/a", "--orphans"]).says(0, &[]).out.lines().count(), 1);
}

/// The daemon is started while the monitor is down, so nothing connects it with the session.
fn a_tree_that_only_seems_empty_is_not_complete(world: World) {
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    listing(&monitor, "a");
    drop(monitor);
    let _daemon = owner.daemonize();
    let monitor = world.start(TREES);
    let generation = kill(&world, &owner, "a")["generation"].take();
    wait_until("the tree to be dropped", || !world.state().join("trees.json").exists());
    for query in ["", "registry=reg", &format!("generation={generation}"), "generation=999"] {
        let listing = monitor.get(&format!("/v1/processes?{query}"));
        assert_fits(&listing, json!({ "complete": false, "processes": [] }));
    }
    world.cli(&["kill-orphans", "--all"]).says(0, &["may be missing"]);
}
