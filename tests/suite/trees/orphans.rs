//! Checks the `orphans` event: when it comes, what it says, and where it is carried.

use std::fs;

use presenced_testkit::{Op, wait_until};

use super::*;

pub fn register(suite: &mut Suite) {
    suite.once(the_event_has_memory_and_ports_and_no_command_line);
    suite.once(it_follows_a_clean_exit_long_after_the_withdrawal);
    suite.once(a_process_that_ends_in_time_is_no_news);
    suite.once(it_lists_32_and_counts_all);
    suite.once(it_comes_once_across_crashes);
    suite.once(explain_names_who_keeps_a_dead_owners_socket);
}

fn the_event_has_memory_and_ports_and_no_command_line(world: World) {
    let monitor = world.start_with(world.presenced(), TREES, &[]);
    let mut owner = agent(&world, "a");
    let mut server = owner.spawn(&world.actor_named("server"), &["--token=SECRET"], true);
    server.run(Op::Allocate(30));
    let port = server.run(Op::ListenTcp);
    server.listen(&world.path("run/server.sock"));
    assert!(
        entry(&listing(&monitor, "a"), &server)["command"].as_str().unwrap().ends_with("SECRET")
    );

    let dead = kill(&world, &owner, "a");
    let event = world.expect(json!({ "type": "orphans", "generation": dead["generation"] }));
    assert_fits(&event, json!({ "pid": owner.pid, "count": 1, "record": world.record("a") }));
    let addresses = [
        format!("tcp:127.0.0.1:{port}"),
        format!("unix:{}", world.path("run/server.sock").display()),
    ];
    let expected =
        json!({ "comm": "server", "listening": addresses, "orphan": true, "spared": null });
    assert_fits(&entry(&event, &server), expected);
    assert!((30 << 20..100 << 20).contains(&event["rss_bytes"].as_u64().unwrap()), "{event}");

    world
        .cli(&["events", "--type", "orphans"])
        .says(0, &["left 1 process (", &format!("on port {port}")]);
    world.cli(&["events", "--type", "orphans", "--exec", "cat"]).says(0, &["\"count\":1"]);
    let metrics =
        [r#"presenced_orphans_total{registry="reg"} 1"#, r#"presenced_orphans{registry="reg"} 1"#];
    world.cli(&["metrics"]).says(0, &metrics);
    for file in fs::read_dir(world.state()).unwrap() {
        let text = fs::read_to_string(file.unwrap().path()).unwrap_or_default();
        assert!(!text.contains("SECRET"), "{text}");
    }

    server.kill();
    wait_until("the gauge to fall", || {
        world.cli(&["metrics"]).out.contains(r#"presenced_orphans{registry="reg"} 0"#)
    });
    wait_until("the file of trees to go", || !world.state().join("trees.json").exists());
    assert_eq!(world.count(json!({ "type": "orphans" })), 1);
}

fn it_follows_a_clean_exit_long_after_the_withdrawal(world: World) {
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let child = owner.fork();
    owner.run(Op::Unlink(world.record("a")));
    world.expect(json!({ "type": "withdrawn", "id": "a" }));
    assert_eq!(entry(&listing(&monitor, "a"), &child)["orphan"], false);
    world.cli(&["kill-orphans", "reg/a"]).says(1, &["the owner of reg/a still runs"]);
    world.cli(&["kill-orphans", "--all"]).says(0, &["there are no orphans"]);

    // After a restart, no worker watches the owner of a session that has ended.
    monitor.stop();
    let _monitor = world.start(TREES);
    owner.exit(0);
    assert_eq!(pids(&world.expect(json!({ "type": "orphans", "id": "a" }))), pids_of(&[&child]));
}

fn a_process_that_ends_in_time_is_no_news(world: World) {
    let patient = "[[registry]]\nname = 'slow'\nrecords = ['@/home/*.json']\ntree = true\norphans_after = '1h'";
    let monitor = world.start(&format!("{TREES}{patient}"));
    let mut owner = world.actor();
    let child = owner.fork();
    owner.publish(&world.path("home/s.json"), json!({ "pid": owner.pid }));
    world.expect_alive("s", &owner);
    assert_eq!(pids(&monitor.get("/v1/processes")), pids_of(&[&owner, &child]));
    kill(&world, &owner, "s");
    assert_eq!(pids(&monitor.get("/v1/processes?orphans=true")), pids_of(&[&child]));
    child.kill();
    kill(&world, &agent(&world, "childless"), "childless");
    wait_until("both trees to go", || !world.state().join("trees.json").exists());
    assert_eq!(world.count(json!({ "type": "orphans" })), 0);
}

fn it_lists_32_and_counts_all(world: World) {
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let mut children = Vec::from_iter((0..40).map(|_| owner.fork()));
    children[39].run(Op::ListenTcp);
    assert_eq!(pids(&listing(&monitor, "a")).len(), 41);
    kill(&world, &owner, "a");
    let event = world.expect(json!({ "type": "orphans", "count": 40 }));
    assert_eq!(pids(&event).len(), 32);
    assert_eq!(event["processes"][0]["pid"], children[39].pid);
}

fn it_comes_once_across_crashes(world: World) {
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    let child = owner.fork();
    assert_tree(&monitor, "a", &[&owner, &child]);
    let dead = kill(&world, &owner, "a");
    world.expect(json!({ "type": "orphans", "id": "a" }));
    drop(monitor);

    // The file is made to look as if the crash had come right after the event was logged.
    let file = world.state().join("trees.json");
    let text = fs::read_to_string(&file).unwrap();
    let (heading, trees) = text.split_once('\n').unwrap();
    let mut trees: Value = serde_json::from_str(trees).unwrap();
    let generation = dead["generation"].to_string();
    trees["forest"]["sessions"][&generation]["is_reported"] = false.into();
    trees["reports"] = json!({ generation: dead["seq"] });
    fs::write(&file, format!("{heading}\n{trees}\n")).unwrap();

    let monitor = world.start(TREES);
    assert_tree(&monitor, "a", &[&child]);
    // This later report shows that the first one's time has passed again.
    let mut later = agent(&world, "b");
    let later_child = later.fork();
    assert_tree(&monitor, "b", &[&later, &later_child]);
    kill(&world, &later, "b");
    world.expect(json!({ "type": "orphans", "id": "b" }));
    assert_eq!(world.count(json!({ "type": "orphans", "id": "a" })), 1);
}

fn explain_names_who_keeps_a_dead_owners_socket(world: World) {
    let monitor = world.start(TREES);
    let mut owner = world.serve_with_pid("a");
    world.expect_alive("a", &owner);
    let mut worker = owner.fork();
    worker.run(Op::Name("worker".into()));
    assert_tree(&monitor, "a", &[&owner, &worker]);
    owner.kill();
    world.expect_unharmed(&monitor, "a", Some("socket-outlived-owner"));
    for file in [world.record("a"), world.socket("a")] {
        let holder = format!("holder: worker[{}] has the socket open", worker.pid);
        world.cli(&["explain", file.to_str().unwrap()]).says(0, &[&holder]);
    }

    let expected = json!({ "orphan": true, "spared": "living-session" });
    assert_fits(&entry(&listing(&monitor, "a"), &worker), expected);
    world.cli(&["kill-orphans", "reg/a", "--force"]).says(1, &["is indeterminate"]);
    world.cli(&["kill-orphans", "--all", "--force"]).says(0, &["spared worker["]);
    assert!(!worker.has_ended());
}
