//! Tests the monitor while the disk that holds its state directory hangs. It must still remove dead
//! files and answer requests, but must not grant a claim or publish an event that it cannot store.
//!
//! The state directory is on a FUSE mount here, and the test stops that mount's server.
//!
//! An ending is the one `dead` or `withdrawn` event that a session gets.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record. Dropping a monitor kills it, as a crash would.

use std::{fs, io::ErrorKind, io::Read, path::PathBuf};

use presenced_testkit::{Monitor, actor::Process, http, wait_until};
use serde_json::{Value, json};

use crate::{Suite, faults::assert_seq_only_rises, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(deaths_are_reclaimed_and_the_api_answers_while_the_disk_hangs);
    suite.once(a_claim_is_refused_while_the_disk_hangs);
    suite.once(the_first_tree_blocks_nobody_while_the_disk_hangs);
    suite.once(a_reader_of_the_log_blocks_nobody_while_the_disk_hangs);
    suite.once(an_ending_that_a_crash_kept_from_the_disk_is_reported_once_after_it);
}

/// Puts the state directory on a FUSE mount. Returns the server, and the directory behind the mount.
fn mount_state_directory(world: &mut World) -> (Process, PathBuf) {
    let backing = world.path("disk");
    fs::create_dir(&backing).unwrap();
    let state = world.state();
    fs::create_dir_all(&state).unwrap();
    (world.bindfs(&backing, &state, &["-o", "direct_io"]), backing)
}

/// The disk hangs until this is dropped. A test that fails drops it before it kills the monitor,
/// which could not exit otherwise.
struct Hang<'a>(&'a Process);

impl<'a> Hang<'a> {
    fn begin(server: &'a Process) -> Self {
        server.freeze();
        Self(server)
    }
}

impl Drop for Hang<'_> {
    fn drop(&mut self) {
        self.0.thaw();
    }
}

fn claim(monitor: &Monitor, id: &str, pid: u32) -> (u16, Value) {
    monitor.call("PUT", &format!("/v1/sessions/local/{id}"), &json!({ "pid": pid }).to_string())
}

fn deaths_are_reclaimed_and_the_api_answers_while_the_disk_hangs(mut world: World) {
    let (disk, _) = mount_state_directory(&mut world);
    let ids = ["a", "b", "c"];
    let servers = ids.map(|id| world.serve(id));
    let monitor = world.start(REG);
    let mut follower = monitor.open("GET", "/v1/events?follow=true&type=dead", "");

    let hang = Hang::begin(&disk);
    for (id, server) in ids.into_iter().zip(servers) {
        server.kill();
        world.expect_gone(&[world.record(id), world.socket(id)]);
        assert_eq!(monitor.get(&format!("/v1/sessions/reg/{id}"))["state"], "dead");
    }
    let newcomer = world.serve("newcomer");
    assert_eq!(monitor.get("/v1/sessions/reg/newcomer")["state"], "alive");
    assert_eq!(monitor.get("/v1/status")["registries"]["reg"]["stalled"], false);
    let seq = monitor.get("/v1/sessions")["seq"].clone();
    let mut resumed = monitor.open("GET", &format!("/v1/events?follow=true&since={seq}"), "");
    assert_eq!(resumed.status, 200);
    newcomer.kill();
    world.expect_only("reg", &[]);
    // A subscriber is told nothing that is not written yet.
    follower.body.get_ref().set_nonblocking(true).unwrap();
    assert_eq!(follower.body.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    follower.body.get_ref().set_nonblocking(false).unwrap();
    drop(hang);

    for id in ["a", "b", "c", "newcomer"] {
        assert_eq!(follower.next().unwrap()["id"], id);
        world.expect_reclaimed(id, "process-exit");
    }
    assert_eq!(resumed.next().unwrap()["seq"], seq.as_u64().unwrap() + 1);
    monitor.stop();
    let numbers: Vec<_> = world.log().iter().map(|event| event["seq"].as_u64().unwrap()).collect();
    assert_eq!(numbers, (1..=numbers.len() as u64).collect::<Vec<_>>());
    assert_eq!(world.count(json!({ "type": "gap" })), 0);
}

fn a_claim_is_refused_while_the_disk_hangs(mut world: World) {
    let (disk, _) = mount_state_directory(&mut world);
    let monitor = world.start("");
    let holder = world.actor();
    let rival = world.actor();
    assert_eq!(claim(&monitor, "held", holder.pid).0, 201);

    let hang = Hang::begin(&disk);
    // The first claim finds out that the disk hangs, and the second is refused at once.
    for _ in 0..2 {
        assert_eq!(claim(&monitor, "new", holder.pid).1["error"], "storage-failed");
    }
    assert_eq!(claim(&monitor, "held", holder.pid).0, 200);
    assert_eq!(claim(&monitor, "held", rival.pid).0, 409);
    wait_until("the warning", || monitor.stderr().contains("state directory is not answering"));
    drop(hang);

    wait_until("a claim to be granted", || claim(&monitor, "new", rival.pid).0 == 201);
    assert_seq_only_rises(&world);
}

fn a_reader_of_the_log_blocks_nobody_while_the_disk_hangs(mut world: World) {
    let (disk, _) = mount_state_directory(&mut world);
    let _server = world.serve("a");
    let monitor = world.start(REG);

    let hang = Hang::begin(&disk);
    let reader = monitor.open("GET", "/v1/events?since=0", "");
    // These readers give up, which must not make the API's thread close the log's files.
    for _ in 0..10 {
        drop(http::send(&world.api(), "GET", "/v1/events?since=0", "").unwrap());
    }
    assert_eq!(monitor.sessions().len(), 1);
    drop(hang);

    assert_eq!(reader.collect::<Vec<_>>(), world.log());
}

fn an_ending_that_a_crash_kept_from_the_disk_is_reported_once_after_it(mut world: World) {
    let (disk, backing) = mount_state_directory(&mut world);
    let server = world.serve("a");
    let monitor = world.start(REG);

    let hang = Hang::begin(&disk);
    server.kill();
    world.expect_only("reg", &[]);
    let seq_shown = monitor.get("/v1/status")["seq"].as_u64().unwrap();
    let names = ["events.jsonl", "sessions.jsonl"];
    let at_the_crash = names.map(|name| fs::read(backing.join(name)).unwrap());
    monitor.process.signal(rustix::process::Signal::KILL);
    drop(hang);
    drop(monitor);
    // The write that was stuck may have gone through since, which a real crash need not allow.
    for (name, content) in names.into_iter().zip(at_the_crash) {
        fs::write(world.state().join(name), content).unwrap();
    }

    let _monitor = world.start(REG);
    let endings = [world.events("dead", "a"), world.events("withdrawn", "a")].concat();
    assert_eq!(endings.len(), 1, "{endings:?}");
    assert!(endings[0]["seq"].as_u64().unwrap() > seq_shown);
    assert_seq_only_rises(&world);
}

fn the_first_tree_blocks_nobody_while_the_disk_hangs(mut world: World) {
    let (disk, _) = mount_state_directory(&mut world);
    let monitor = world.start(REG);
    let owner = world.announce("a");
    world.expect_alive("a", &owner);

    let _hang = Hang::begin(&disk);
    let body = json!({ "pid": owner.pid, "tree": true }).to_string();
    assert_eq!(monitor.call("PUT", "/v1/sessions/local/job", &body).1["error"], "storage-failed");
    world.write_config(&format!("{REG}tree = true"));
    monitor.process.signal(rustix::process::Signal::HUP);
    wait_until("the tree", || monitor.get("/v1/processes")["processes"][0]["pid"] == owner.pid);
}
