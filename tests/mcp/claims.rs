//! Tests the tools that take and release claims, and that a claim ends with its server or its agent.

use std::{fs, os::unix::process::CommandExt};

use presenced_testkit::{actor::Process, suite::Suite, wait_until, world::*};
use serde_json::json;

use crate::agent::*;

pub fn register(suite: &mut Suite) {
    suite.once(a_claim_is_shown_as_the_agents_and_a_refusal_names_it);
    suite.once(slots_are_shared_and_waiters_take_turns);
    suite.once(a_path_excludes_other_agents_and_never_its_own);
    suite.once(a_cancelled_wait_leaves_the_queue_and_holds_nothing);
    suite.once(a_waiter_and_a_release_ride_out_a_restart);
    suite.once(a_claim_ends_with_the_agent_though_the_pipes_stay_open);
    suite.once(a_claim_ends_with_the_server);
    suite.once(a_claim_outlasts_the_record_of_an_agent_that_still_runs);
    suite.once(an_agent_in_a_user_namespace_can_claim);
    suite.once(an_agent_is_told_that_it_has_lost_a_claim);
}

fn a_claim_is_shown_as_the_agents_and_a_refusal_names_it(world: World) {
    let _monitor = world.start(AGENTS);
    let [a, b] = ["a", "b"].map(|id| Agent::start(&world, id));
    let build = json!({ "name": "build" });
    let granted = a.call("claim", json!({ "name": "build", "note": "the docs" }));
    assert_fits(&granted, json!({ "granted": true, "name": "build", "last_holder": null }));
    world.cli(&["claims"]).says(0, &[r#"{"agent":"reg/a","note":"the docs"}"#]);

    let holder = json!({ "agent": "reg/a", "note": "the docs" });
    b.expect(
        "claim",
        build.clone(),
        json!({ "error": "held", "granted": false, "holder": holder }),
    );
    let timed = json!({ "name": "build", "wait_seconds": 0.05 });
    b.expect("claim", timed, json!({ "error": "held", "holder": holder }));
    b.expect("release", build.clone(), json!({ "error": "not-held" }));
    assert_fits(&b.call("list_claims", json!({}))["claims"][0]["holders"][0], holder);
    assert_eq!(a.call("list_claims", json!({}))["claims"][0]["holders"][0]["you"], true);

    a.expect("claim", build.clone(), json!({ "generation": granted["generation"] }));
    a.expect("release", build.clone(), json!({ "released": true }));
    b.expect("claim", build, json!({ "granted": true, "last_holder": null }));
}

fn slots_are_shared_and_waiters_take_turns(world: World) {
    let monitor = world.start(AGENTS);
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|id| Agent::start(&world, id));
    let slot = json!({ "name": "build", "slots": 2, "wait_seconds": 3600 });
    a.expect("claim", slot.clone(), json!({ "slot": 0 }));
    b.expect("claim", slot.clone(), json!({ "slot": 1 }));
    c.expect("claim", json!({ "name": "build" }), json!({ "error": "slots-differ" }));
    let third = c.begin("claim", slot.clone());
    expect_waiters(&monitor, 1);
    let fourth = d.begin("claim", slot);
    expect_waiters(&monitor, 2);
    let waiters = a.call("list_claims", json!({}))["claims"][0]["waiters"].take();
    assert_eq!([&waiters[0]["agent"], &waiters[1]["agent"]], ["reg/c", "reg/d"]);

    b.call("release", json!({ "name": "build" }));
    assert_fits(&third.reply(), json!({ "granted": true, "slot": 1 }));
    a.call("release", json!({ "name": "build" }));
    assert_fits(&fourth.reply(), json!({ "granted": true, "slot": 0 }));
}

fn a_path_excludes_other_agents_and_never_its_own(world: World) {
    let _monitor = world.start(AGENTS);
    let [a, b] = ["a", "b"].map(|id| Agent::start(&world, id));
    std::os::unix::fs::symlink("app", world.path("work/link")).unwrap();
    let app = world.path("work/app");
    a.expect("claim", json!({ "path": "app/" }), json!({ "granted": true, "path": app }));
    a.expect("claim", json!({ "path": "app/web" }), json!({ "granted": true }));
    b.expect(
        "claim",
        json!({ "path": "link/api" }),
        json!({ "holder": { "agent": "reg/a", "path": app } }),
    );
    b.expect("claim", json!({ "path": "apple" }), json!({ "granted": true }));
    a.expect("release", json!({ "path": app }), json!({ "released": true }));
    b.expect("claim", json!({ "path": "link/api" }), json!({ "granted": true }));

    a.expect("claim", json!({ "path": "~/app" }), json!({ "path": world.path("home/app") }));

    // A wait for what a hook has claimed for the agent could never end, so the agent can replace that.
    let pid = a.process.pid.to_string();
    world
        .cli(&["claim", "--path", "work/own/*", "--pid", &pid, "--meta", r#"{"hook":true}"#])
        .says(0, &[]);
    let refusal = a.call("claim", json!({ "path": "own", "wait_seconds": 3600 }));
    assert!(refusal["message"].as_str().unwrap().starts_with("Your own agent"), "{refusal}");
    b.expect("release", json!({ "path": "own" }), json!({ "error": "not-held" }));
    a.expect("release", json!({ "path": "own" }), json!({ "released": true }));
    a.expect("claim", json!({ "path": "own" }), json!({ "granted": true }));
}

fn a_cancelled_wait_leaves_the_queue_and_holds_nothing(world: World) {
    let monitor = world.start(AGENTS);
    let [a, b] = ["a", "b"].map(|id| Agent::start(&world, id));
    let build = json!({ "name": "build", "wait_seconds": 3600 });
    a.call("claim", build.clone());
    let call = b.begin("claim", build.clone());
    expect_waiters(&monitor, 1);
    call.cancel();
    expect_waiters(&monitor, 0);

    // This time the claim is granted while the server is stopped, so that it finds the grant and the
    // cancellation together. It may act on either, but must not hold a claim that it knows nothing of.
    let call = b.begin("claim", build);
    expect_waiters(&monitor, 1);
    b.server.freeze();
    call.cancel();
    a.call("release", json!({ "name": "build" }));
    world.expect(json!({ "type": "alive", "id": "build", "pid": b.server.pid }));
    b.server.thaw();
    wait_until("the claim to be released or owned", || {
        let claims = b.call("list_claims", json!({}))["claims"].take();
        claims == json!([]) || claims[0]["holders"][0]["you"] == true
    });
}

fn a_waiter_and_a_release_ride_out_a_restart(world: World) {
    let monitor = world.start(AGENTS);
    let [a, b] = ["a", "b"].map(|id| Agent::start(&world, id));
    let build = json!({ "name": "build", "wait_seconds": 3600 });
    a.call("claim", build.clone());
    let call = b.begin("claim", build);
    expect_waiters(&monitor, 1);
    drop(monitor);
    let release = a.begin("release", json!({ "name": "build" }));
    a.expect("list_claims", json!({}), json!({ "error": "no-monitor" }));
    let _monitor = world.start(AGENTS);
    assert_fits(&release.reply(), json!({ "released": true }));
    assert_fits(&call.reply(), json!({ "granted": true }));
}

fn a_claim_ends_with_the_agent_though_the_pipes_stay_open(world: World) {
    let monitor = world.start(AGENTS);
    let [a, b] = ["a", "b"].map(|id| Agent::start(&world, id));
    a.call("claim", json!({ "name": "build", "note": "the docs" }));
    let call = b.begin("claim", json!({ "name": "build", "wait_seconds": 3600 }));
    expect_waiters(&monitor, 1);
    a.process.kill();
    let last_holder = json!({ "agent": "reg/a", "note": "the docs" });
    assert_fits(&call.reply(), json!({ "granted": true, "last_holder": last_holder }));
    a.server.await_end();
}

fn a_claim_ends_with_the_server(world: World) {
    let monitor = world.start(AGENTS);
    let killed = Agent::start(&world, "a");
    killed.expect("claim", json!({ "name": "build" }), json!({ "granted": true }));
    killed.server.kill();
    expect_no_claims(&monitor);

    for (releases, status) in [(false, 1), (true, 0)] {
        let mut closed = Agent::of_command(&mut world.program(SERVER));
        closed.expect("claim", json!({ "name": "build" }), json!({ "granted": true }));
        if releases {
            closed.call("release", json!({ "name": "build" }));
        }
        block_on(closed.client.cancel()).unwrap();
        assert_eq!(closed.process.exit_code(), Some(status));
        expect_no_claims(&monitor);
    }
}

/// With its record gone, the agent's nearest ancestor with a session is another agent, which then dies.
fn a_claim_outlasts_the_record_of_an_agent_that_still_runs(world: World) {
    let _monitor = world.start(AGENTS);
    let script = r#"sh -c 'echo $$ > inner.pid; "$0"; exit' "$0"; exit"#;
    let outer = Agent::of_command(world.program("sh").args(["-c", script, SERVER]));
    let pid = fs::read_to_string(world.path("inner.pid")).unwrap();
    let inner = Process::adopt(pid.trim().parse().unwrap());
    announce(&world, "outer", json!({ "pid": outer.process.pid }));
    announce(&world, "inner", json!({ "pid": inner.pid }));
    outer.expect("claim", json!({ "name": "build" }), json!({ "granted": true }));

    fs::remove_file(world.record("inner")).unwrap();
    world.expect(json!({ "type": "withdrawn", "id": "inner" }));
    outer.expect("list_agents", json!({}), json!({ "you": "reg/inner" }));
    outer.process.kill();
    world.expect(json!({ "type": "dead", "id": "outer" }));
    outer.expect("release", json!({ "name": "build" }), json!({ "released": true }));
}

fn an_agent_in_a_user_namespace_can_claim(world: World) {
    need_root();
    let mut server = world.program(need_program("unshare"));
    server
        .args(["--user", "--map-root-user"])
        .arg(world.public_copy(SERVER.as_ref()))
        .uid(ALICE)
        .gid(ALICE);
    let mut trial = world.program("unshare");
    if Ran::of(trial.args(["--user", "--map-root-user", "true"]).uid(ALICE).gid(ALICE)).code
        != Some(0)
    {
        skip("user-namespaces", "a user may not make one here");
    }
    let _monitor = world.start(AGENTS);
    let agent = Agent::of_command(&mut server);
    agent.expect("claim", json!({ "name": "build" }), json!({ "granted": true }));
    assert_eq!(agent.call("list_claims", json!({}))["claims"][0]["holders"][0]["you"], true);
    agent.expect("release", json!({ "name": "build" }), json!({ "released": true }));
}

fn an_agent_is_told_that_it_has_lost_a_claim(world: World) {
    let _monitor = world.start(AGENTS);
    let agent = Agent::start(&world, "a");
    agent.call("claim", json!({ "name": "build" }));
    world.cli(&["release", "build"]).says(0, &[]);
    agent.expect("list_claims", json!({}), json!({ "claims": [], "lost": [{ "name": "build" }] }));
    agent.expect("claim", json!({ "name": "build" }), json!({ "granted": true, "was_lost": true }));
    world.cli(&["release", "build"]).says(0, &[]);
    agent.expect("release", json!({ "name": "build" }), json!({ "error": "lost" }));
}
