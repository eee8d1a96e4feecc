//! The scenarios about claims.

use std::{fs, os::unix::fs::symlink};

use presenced_testkit::{Monitor, suite::Suite, wait_until, world::*};
use rustix::process::Signal;
use serde_json::json;

use crate::{driver::Driver, in_each_language, install::Language};

pub fn register(suite: &mut Suite) {
    in_each_language(suite, two_claims_of_one_process_exclude_each_other);
    in_each_language(suite, slots_go_to_the_waiters_in_turn);
    in_each_language(suite, a_path_is_resolved_as_the_command_resolves_it);
    in_each_language(suite, a_holder_learns_of_a_loss_and_a_restart_is_none);
    in_each_language(suite, a_monitor_that_has_lost_its_state_has_lost_the_claim);
    in_each_language(suite, a_waiter_and_a_release_ride_out_a_restart);
    in_each_language(suite, a_wait_that_is_given_up_holds_nothing);
}

fn expect_waiters(monitor: &Monitor, count: usize) {
    wait_until(&format!("{count} waiters"), || {
        monitor.get("/v1/claims")["claims"][0]["waiters"].as_array().map(Vec::len) == Some(count)
    });
}

fn two_claims_of_one_process_exclude_each_other(world: World, language: Language) {
    let monitor = world.start("");
    let mut driver = Driver::start(&world, language);
    let meta = json!({ "task": "\u{9b}2J docs" });
    let first = driver.hold(json!({ "name": "a/b", "meta": meta }));
    let held = monitor.get("/v1/sessions/local/a%2Fb");
    assert_fits(&held, json!({ "pid": driver.process.pid, "meta": meta }));
    assert_eq!(driver.call("claims", json!({})), json!({ "a/b": [driver.process.pid] }));

    let by_pid = format!("held by pid {}", driver.process.pid);
    for again in [json!({ "name": "a/b" }), json!({ "name": "a/b", "timeout_ms": 50 })] {
        let error = driver.fail("claim", again, "held", &by_pid);
        assert_eq!(error["holder"], held["generation"]);
        assert!(!error["message"].as_str().unwrap().contains(char::is_control), "{error}");
    }
    driver.call("release", first);
    let second = driver.call("claim", json!({ "name": "a/b" }));
    assert!(second["generation"].as_u64() > held["generation"].as_u64());
    assert_eq!(second["last_holder"], "withdrawn");
}

fn slots_go_to_the_waiters_in_turn(world: World, language: Language) {
    let monitor = world.start("");
    let [mut driver, mut doomed] = [(); 2].map(|()| Driver::start(&world, language));
    let slot = json!({ "name": "build", "slots": 2, "wait": true });
    let first = driver.hold(slot.clone());
    assert_eq!(doomed.call("claim", slot.clone())["slot"], 1);
    let third = driver.begin("claim", slot.clone());
    expect_waiters(&monitor, 1);
    let fourth = driver.begin("claim", slot);
    expect_waiters(&monitor, 2);

    doomed.process.kill();
    assert_fits(&driver.value(third), json!({ "slot": 1, "last_holder": "process-exit" }));
    driver.call("release", first);
    assert_fits(&driver.value(fourth), json!({ "slot": 0, "last_holder": "withdrawn" }));
}

fn a_path_is_resolved_as_the_command_resolves_it(world: World, language: Language) {
    let _monitor = world.start("");
    let mut driver = Driver::start(&world, language);
    fs::create_dir_all(world.path("app/web")).unwrap();
    symlink("app/web", world.path("link")).unwrap();
    symlink(world.path("app/missing"), world.path("dangling")).unwrap();
    for (given, resolved) in [
        ("link/", "app/web"),
        ("link/../api//./new", "app/api/new"),
        ("dangling/new", "app/missing/new"),
        ("none/../link/é", "app/web/é"),
    ] {
        let claim = driver.hold(json!({ "path": given }));
        let refusal = format!("{} is held", world.path(resolved).display());
        world.cli(&["claim", "--path", given, "--", "true"]).says(1, &[&refusal]);
        driver.fail("claim", json!({ "path": "app" }), "held", &refusal);
        driver.call("release", claim);
    }
}

fn a_holder_learns_of_a_loss_and_a_restart_is_none(world: World, language: Language) {
    let monitor = world.start("");
    let mut driver = Driver::start(&world, language);
    let claim = driver.hold(json!({ "name": "leader" }));
    let loss = driver.begin("lost", claim.clone());
    monitor.stop();
    drop(world.start(""));
    let monitor = world.start("");
    driver.call("sessions", json!({}));
    assert!(!driver.has_result(loss));

    world.cli(&["release", "leader"]).says(0, &[]);
    assert_eq!(driver.value(loss), "lost");
    // The release must not hit the next holder, though that is this very process.
    driver.hold(json!({ "name": "leader" }));
    driver.fail("release", claim, "claim-lost", "someone else released it");
    assert_eq!(monitor.get("/v1/sessions/local/leader")["state"], "alive");
}

fn a_monitor_that_has_lost_its_state_has_lost_the_claim(world: World, language: Language) {
    let monitor = world.start("");
    let mut driver = Driver::start(&world, language);
    let claim = driver.hold(json!({ "name": "leader" }));
    let generation = monitor.get("/v1/sessions/local/leader")["generation"].take();
    let loss = driver.begin("lost", claim.clone());

    // The new monitor gives the same generation to another holder, before the driver can ask it.
    driver.process.freeze();
    monitor.stop();
    fs::remove_dir_all(world.state()).unwrap();
    let monitor = world.start("");
    assert_eq!(monitor.call("PUT", "/v1/sessions/local/leader", "").1["generation"], generation);
    driver.process.thaw();
    assert_eq!(driver.value(loss), "lost");
    driver.fail("release", claim, "claim-lost", "lost its state");
    assert_eq!(monitor.get("/v1/sessions/local/leader")["state"], "alive");
}

fn a_waiter_and_a_release_ride_out_a_restart(world: World, language: Language) {
    let monitor = world.start("");
    let mut driver = Driver::start(&world, language);
    let first = driver.hold(json!({ "name": "build" }));
    let second = driver.begin("claim", json!({ "name": "build", "wait": true }));
    expect_waiters(&monitor, 1);
    drop(monitor);
    let release = driver.begin("release", first);
    driver.fail("sessions", json!({}), "unreachable", "cannot reach the monitor");
    let _monitor = world.start("");
    driver.value(release);
    assert_eq!(driver.value(second)["last_holder"], "withdrawn");
}

fn a_wait_that_is_given_up_holds_nothing(world: World, language: Language) {
    let monitor = world.start("");
    let mut driver = Driver::start(&world, language);
    let holder = world.actor();
    world.cli(&["claim", "build", "--pid", &holder.pid.to_string()]).says(0, &[]);
    let wait = json!({ "name": "build", "wait": true, "cancellable": true });
    let call = driver.begin("claim", wait.clone());
    expect_waiters(&monitor, 1);
    driver.process.signal(Signal::INT);
    driver.error(call, "cancelled", "");
    expect_waiters(&monitor, 0);

    // This time the claim is granted while the driver is stopped, so that it finds the grant and the
    // cancellation together. It may take either, but must not hold a claim that it has not returned.
    let call = driver.begin("claim", wait);
    expect_waiters(&monitor, 1);
    driver.process.freeze();
    holder.kill();
    wait_until("the grant", || {
        monitor.get("/v1/sessions/local/build")["pid"] == driver.process.pid
    });
    driver.process.signal(Signal::INT);
    driver.process.thaw();
    if driver.result(call)["error"].is_null() {
        driver.call("release", json!({ "claim": call }));
    }
    world.expect(json!({ "type": "withdrawn", "id": "build", "pid": driver.process.pid }));
}
