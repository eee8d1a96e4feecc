//! Tests *standbys*: processes that wait for a fleet claim that another host holds. A standby's monitor
//! already watches it, through a `local` claim that is called its *backing claim*.
//!
//! Each test builds a `Lab` (lab.rs): a real etcd, and hosts on a private network.

use std::{process::Stdio, time::Instant};

use presenced_testkit::{Actor, actor::Process, wait_until};
use serde_json::{Value, json};

use super::lab::*;
use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(a_standby_is_watched_early_and_its_claim_starts_at_the_grant);
    suite.once(a_stopped_standby_gets_nothing_and_blocks_nobody);
    suite.once(a_standby_that_dies_is_never_shown_to_the_fleet);
    suite.once(a_standby_that_loses_the_race_stays_a_standby);
    suite.once(a_standby_that_a_restart_has_dropped_still_takes_over);
    suite.once(a_standby_whose_monitor_hangs_keeps_nobody_out);
    suite.once(two_that_wait_on_one_host_each_get_a_turn);
    suite.once(one_that_cannot_be_a_standby_is_still_told_of_the_holder);
}

/// Returns the backing claims of the host that have not ended.
fn backing_claims(host: &Machine) -> Vec<Value> {
    let listing = host.monitor.as_ref().unwrap().get("/v1/sessions?registry=local");
    listing["sessions"].as_array().unwrap().clone()
}

/// Returns the value of the key that `fleet/job` has in etcd.
fn stored_claim(lab: &Lab) -> Value {
    serde_json::from_str(&lab.etcdctl("get --print-value-only /presenced/claims/0/job")).unwrap()
}

/// Starts a standby for `fleet/job`. Returns it with its backing claim, once it has been refused.
fn standby(host: &Machine) -> (Process, Value) {
    let claim = ["claim", "job", "--wait", "--", "sleep", "600"];
    let process = Process::spawn(host.cli(&claim).stdout(Stdio::null()));
    wait_until("a backing claim", || !backing_claims(host).is_empty());
    // The process asks under its command's name, and takes its own back when it is refused.
    let name = format!("/proc/{}/comm", process.pid);
    wait_until("the refusal", || std::fs::read_to_string(&name).unwrap() == "presenced\n");
    (process, backing_claims(host).remove(0))
}

fn a_standby_is_watched_early_and_its_claim_starts_at_the_grant(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let holder = a.actor();
    assert_eq!(a.claim("job", &holder).0, 201);
    let (next, backing) = standby(&b);
    assert_eq!(backing["pid"], next.pid);
    // A change with no event makes the host list its sessions again, which must spare the standby.
    let mut agent = b.announce("agent");
    a.expect_state("agent", "alive");
    agent.publish(&b.record("agent"), json!({ "pid": agent.pid, "task": 2 }));
    wait_until("the change", || a.get("/v1/sessions/reg/agent")["meta"]["task"] == 2);

    let killed = Instant::now();
    holder.kill();
    let claim = a.expect("fleet/job", json!({ "host": "b", "pid": next.pid, "comm": "sleep" }));
    assert_eq!(stored_claim(&lab)["backing"], backing["generation"]);
    next.kill();
    a.expect("fleet/job", json!({ "host": "b", "state": "dead" }));
    let longest_lifetime = killed.elapsed().as_millis() as u64 + 1;
    let events = a.events("id=fleet/job");
    assert_eq!(types(&events), ["alive", "dead", "alive", "dead"]);
    assert!(claim["since"].as_str() > events[1]["time"].as_str());
    assert!(events[3]["lifetime_ms"].as_u64().unwrap() <= longest_lifetime);
}

fn a_stopped_standby_gets_nothing_and_blocks_nobody(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let holder = a.actor();
    assert_eq!(a.claim("job", &holder).0, 201);
    let (stopped, _) = standby(&b);
    stopped.freeze();
    holder.kill();
    b.expect("fleet/job", json!({ "host": "a", "state": "dead" }));
    let other = b.actor();
    assert_eq!(b.claim("job", &other).0, 201);
    stopped.thaw();
    other.kill();
    a.expect("fleet/job", json!({ "state": "alive", "pid": stopped.pid }));
    let pids: Vec<_> = a.events("type=alive").iter().map(|event| event["pid"].clone()).collect();
    assert_eq!(pids, [holder.pid, other.pid, stopped.pid]);
}

fn a_standby_that_dies_is_never_shown_to_the_fleet(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let holder = a.actor();
    assert_eq!(a.claim("job", &holder).0, 201);
    standby(&b).0.kill();
    wait_until("its backing claim to end", || backing_claims(&b).is_empty());
    // This session's event comes after that ending, so both have been read once it is published.
    let _agent = b.announce("agent");
    a.expect_state("agent", "alive");
    let (next, _) = standby(&b);
    holder.kill();
    a.expect("fleet/job", json!({ "state": "alive", "pid": next.pid }));
    assert_eq!(types(&a.events("registry=fleet")), ["alive", "dead", "alive"]);
    assert!(a.events("registry=local").is_empty());
}

fn a_standby_that_loses_the_race_stays_a_standby(world: World) {
    let mut lab = Lab::new(world, 1);
    let [a, b, c] = ["a", "b", "c"].map(|name| lab.host(name, LONG));
    let holder = a.actor();
    assert_eq!(a.claim("job", &holder).0, 201);
    let standbys = [standby(&b), standby(&c)];
    holder.kill();
    wait_until("a new holder", || a.events("type=alive").len() == 2);
    let first = a.get("/v1/sessions/fleet/job");
    let [mut winner, mut loser] = standbys;
    if first["pid"] != winner.0.pid {
        std::mem::swap(&mut winner, &mut loser);
    }
    winner.0.kill();
    a.expect("fleet/job", json!({ "state": "alive", "pid": loser.0.pid }));
    assert_eq!(stored_claim(&lab)["backing"], loser.1["generation"]);
}

fn a_standby_that_a_restart_has_dropped_still_takes_over(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let mut b = lab.host("b", LONG);
    let holder = a.actor();
    assert_eq!(a.claim("job", &holder).0, 201);
    let (next, _) = standby(&b);
    b.launch();
    b.await_joined();
    wait_until("the restart to release it", || backing_claims(&b).is_empty());
    holder.kill();
    a.expect("fleet/job", json!({ "state": "alive", "pid": next.pid }));
    next.kill();
    a.expect("fleet/job", json!({ "state": "dead", "pid": next.pid }));
}

fn a_standby_whose_monitor_hangs_keeps_nobody_out(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let holder = a.actor();
    assert_eq!(a.claim("job", &holder).0, 201);
    let (waiting, _) = standby(&b);
    let monitor = &b.monitor.as_ref().unwrap().process;
    monitor.freeze();
    holder.kill();
    a.expect("fleet/job", json!({ "pid": waiting.pid, "reason": "withdrawn" }));
    assert_fits(&a.events("type=withdrawn")[0], json!({ "reason": "unwatched" }));
    let other = a.actor();
    assert_eq!(a.claim("job", &other).0, 201);
    monitor.thaw();
    other.kill();
    a.expect("fleet/job", json!({ "state": "alive", "pid": waiting.pid, "comm": "sleep" }));
}

fn two_that_wait_on_one_host_each_get_a_turn(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let holder = a.actor();
    assert_eq!(a.claim("job", &holder).0, 201);
    let [first, second] = [b.actor(), b.actor()];
    let ask = |actor: &Actor| {
        let body = json!({ "pid": actor.pid }).to_string();
        b.call("PUT", "/v1/sessions/fleet/job?standby=true", &body)
    };
    assert_eq!([ask(&first).0, ask(&second).0], [409, 409]);
    assert_eq!(backing_claims(&b)[0]["pid"], first.pid);
    holder.kill();
    b.expect("fleet/job", json!({ "state": "dead" }));
    assert_eq!(ask(&second).0, 201);
    assert_eq!(ask(&first).1["holder"]["pid"], second.pid);
    second.kill();
    b.expect("fleet/job", json!({ "state": "dead" }));
    assert_eq!(ask(&first).0, 201);
}

fn one_that_cannot_be_a_standby_is_still_told_of_the_holder(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let holder = a.actor();
    assert_eq!(a.claim("job", &holder).0, 201);
    let waiter = b.actor();
    // The monitor refuses the first, as no socket has that descriptor.
    for body in [
        json!({ "pid": waiter.pid, "inherit": 999 }),
        json!({ "pid": waiter.pid, "heartbeat": "1s" }),
    ] {
        let (status, reply) =
            b.call("PUT", "/v1/sessions/fleet/job?standby=true", &body.to_string());
        assert_eq!((status, &reply["holder"]["pid"]), (409, &json!(holder.pid)));
        assert!(backing_claims(&b).is_empty());
    }
}
