//! Tests of trees: which processes a session has started, which it has left running, and who killed it.
//!
//! A tree is a session's owner with all of its descendants, and an orphan is one of those that outlives
//! the owner. This file has the helpers that the tests in this folder share.

mod following;
mod killing;
mod orphans;
mod story;

use std::collections::BTreeSet;

use presenced_testkit::{Actor, Monitor, wait_for};
use serde_json::{Value, json};

use crate::{Suite, world::*};

/// Configures `reg` to follow trees, and to report orphans soon.
pub const TREES: &str = "[[registry]]\nname = 'reg'\nrecords = ['@/reg/*.json']
    tree = true\norphans_after = '50ms'\n";

pub fn register(suite: &mut Suite) {
    following::register(suite);
    orphans::register(suite);
    killing::register(suite);
    story::register(suite);
}

/// Has the actor publish the record `reg/ID.json`, and waits until its session is alive.
fn announce(world: &World, mut actor: Actor, id: &str) -> Actor {
    actor.publish(&world.record(id), json!({ "pid": actor.pid }));
    world.expect_alive(id, &actor);
    actor
}

fn agent(world: &World, id: &str) -> Actor {
    announce(world, world.actor(), id)
}

/// Kills a session's owner, and waits for its `dead` event.
fn kill(world: &World, owner: &Actor, id: &str) -> Value {
    owner.kill();
    world.expect(json!({ "type": "dead", "id": id, "pid": owner.pid }))
}

fn listing(monitor: &Monitor, id: &str) -> Value {
    monitor.get(&format!("/v1/processes?registry=reg&id={id}"))
}

fn pids(listing: &Value) -> BTreeSet<u64> {
    let processes = listing["processes"].as_array().unwrap();
    processes.iter().map(|process| process["pid"].as_u64().unwrap()).collect()
}

fn pids_of(actors: &[&Actor]) -> BTreeSet<u64> {
    actors.iter().map(|actor| actor.pid.into()).collect()
}

/// Asserts that exactly these are listed under `reg/ID`, and returns the listing.
#[track_caller]
fn assert_tree(monitor: &Monitor, id: &str, members: &[&Actor]) -> Value {
    let listing = listing(monitor, id);
    assert_eq!(pids(&listing), pids_of(members), "{listing}");
    listing
}

/// Asserts the same, and that the listing says that it is complete.
#[track_caller]
fn assert_whole_tree(monitor: &Monitor, id: &str, members: &[&Actor]) -> Value {
    let listing = assert_tree(monitor, id, members);
    if listing["complete"] != true && monitor.get("/v1/status")["drops"]["forks"] != 0 {
        skip(
            "unskipped-forks",
            "the kernel skipped the fork probe, as it may when it preempts one",
        );
    }
    assert_eq!(listing["complete"], true, "{listing}");
    listing
}

#[track_caller]
fn entry(listing: &Value, actor: &Actor) -> Value {
    let mut processes = listing["processes"].as_array().unwrap().iter();
    let found = processes.find(|process| process["pid"] == actor.pid);
    found.unwrap_or_else(|| panic!("no pid {} in {listing}", actor.pid)).clone()
}

/// Returns a descendant of `ancestor` whose list of recorded ancestors has had no room for that one, and
/// all of whose listed ancestors have exited. It makes other new trees of its user incomplete, so that
/// should be a user whom no other test has.
fn far_descendant(ancestor: &mut Actor) -> Actor {
    let mut line = vec![ancestor.fork()];
    while line.len() < 10 {
        let child = line.last_mut().unwrap().fork();
        line.push(child);
    }
    let last = line.pop().unwrap();
    for between in line {
        between.kill();
    }
    last
}

/// Forks a child of `parent` that has the pid of a process which has exited.
fn reuse_pid(parent: &mut Actor, pid: u32) -> Actor {
    // A start time is in hundredths of a second, and the two processes must differ in it.
    std::thread::sleep(std::time::Duration::from_millis(20));
    wait_for("the pid to be free", || parent.fork_as(pid))
}
