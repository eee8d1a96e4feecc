//! Tests that today's monitor reads the state directories that earlier releases wrote, and loses
//! none of their events, sessions or claims. tests/fixtures/README.md lists what is in them. This
//! file has the first release's tests and the shared helpers, and upgrade/second_release.rs the rest.
//!
//! The stored sessions name processes and files that no longer exist. So each test makes real ones,
//! and edits a copy of the fixture to describe them in that release's format.
//!
//! A session's generation is a number that tells it from earlier sessions with the same id.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record, and `announce` starts one whose record has only
//! its pid.

mod second_release;

use std::{
    fs::{self, File},
    hash::Hasher,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::Path,
};

use presenced_testkit::{Actor, Monitor, Op, sandbox::names_in};
use serde_json::{Value, json};

use crate::{Suite, faults::assert_seq_only_rises, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(the_first_releases_state_opens_in_the_same_boot);
    suite.once(the_first_releases_state_opens_after_a_reboot);
    second_release::register(suite);
}

macro_rules! fixture {
    ($name:literal) => {
        ($name, include_bytes!(concat!("../fixtures/state-0.1.0/", $name)))
    };
}

const FILES: [(&str, &[u8]); 5] = [
    fixture!("events.jsonl"),
    fixture!("events.jsonl.1"),
    fixture!("events.jsonl.2"),
    fixture!("sequence.json"),
    fixture!("sessions.jsonl"),
];
/// These sessions were alive when the fixture was made.
const LIVE: [&str; 3] = ["reg/named", "reg/held", "local/leader"];
/// These sessions had ended, and had no files left.
const FINISHED: [&str; 6] = ["dead0", "dead1", "dead2", "dead3", "dead4", "withdrawn"];

fn config() -> String {
    format!("{REG}protected = ['kept']")
}

/// Computes the first release's hash. It and its uses below are part of the stored format, so they
/// are not taken from the monitor's code.
fn digest(parts: &[&[u8]]) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    for part in parts {
        hasher.write(&(part.len() as u64).to_le_bytes());
        hasher.write(part);
    }
    hasher.finish()
}

/// Computes the number by which the first release knew one version of a record.
fn file_version(record: &Path) -> u64 {
    let file = fs::metadata(record).unwrap();
    let numbers = [file.ino(), file.mtime() as u64, file.mtime_nsec() as u64, file.size()];
    digest(&[numbers.map(u64::to_le_bytes).as_flattened(), &fs::read(record).unwrap()])
}

/// Computes how the first release identified a socket file: by its inode number and a hash of its
/// file handle, which differs when the number is reused.
#[expect(unsafe_code, reason = "rustix has no name_to_handle_at")]
fn socket_id(socket: &Path) -> Value {
    use std::os::unix::fs::OpenOptionsExt;
    #[repr(C)]
    struct Handle {
        length: u32,
        kind: i32,
        bytes: [u8; 128],
    }
    let file = File::options().read(true).custom_flags(libc::O_PATH).open(socket).unwrap();
    let handle_hash = [0, libc::AT_HANDLE_FID].into_iter().find_map(|flag| {
        let mut handle = Handle { length: 128, kind: 0, bytes: [0; 128] };
        let mut mount = 0_i32;
        let call = libc::SYS_name_to_handle_at;
        let flags = libc::AT_EMPTY_PATH | flag;
        // SAFETY: `handle` has the layout of `file_handle`, and the room that it states.
        let result = unsafe {
            libc::syscall(
                call,
                file.as_raw_fd(),
                c"".as_ptr(),
                &raw mut handle,
                &raw mut mount,
                flags,
            )
        };
        if result == 0 { Some(digest(&[&handle.bytes[..handle.length as usize]])) } else { None }
    });
    let handle_hash =
        handle_hash.unwrap_or_else(|| skip("file-handles", "the sandbox's filesystem has none"));
    json!({ "inode": file.metadata().unwrap().ino(), "birth": handle_hash, "unique": true })
}

/// Changes a stored row so that it describes the sandbox's files and a process of this test.
fn adapt_row(row: &mut Value, (pid, start): (u32, u64), same_boot: bool) {
    row["session"]["pid"] = pid.into();
    // The keys `memory` and `stamp` are the stored format's names for a session's private details
    // and its record's version.
    let details = &mut row["memory"];
    if details["named_pid"].is_u64() {
        details["named_pid"] = pid.into();
    }
    if details["kind"] == "record" {
        details["stamp"] = file_version(details["path"].as_str().unwrap().as_ref()).into();
    }
    if let Some(socket) = details["endpoint"].as_str() {
        details["socket"] = socket_id(socket.as_ref());
    }
    let owner = &mut details["owner"];
    if owner.is_null() {
        return;
    }
    owner["process"] = json!({ "pid": pid, "start": start });
    owner["pid_namespace"] = fs::metadata("/proc/self/ns/pid").unwrap().ino().into();
    if same_boot {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
        owner["boot"] = digest(&[boot.trim().as_bytes()]).into();
    }
}

/// Writes the state directory, and makes the files that it describes. Returns the owner of the live
/// sessions. After a reboot, that stands for an unrelated process with the same pid and start time.
fn install(world: &World, same_boot: bool) -> Actor {
    let mut owner = world.serve("held");
    let mut dead = world.serve_with_pid("kept");
    owner.publish(&world.record("named"), json!({ "pid": owner.pid }));
    let [living, killed] =
        [&mut owner, &mut dead].map(|actor| (actor.pid, actor.run(Op::StartTime)));
    drop(dead);
    if !same_boot {
        owner.run(Op::Close);
    }
    write_state(world, &FILES, |id, row| match id {
        "named" | "held" | "leader" => adapt_row(row, living, same_boot),
        "kept" => adapt_row(row, killed, same_boot),
        _ => {}
    });
    owner
}

/// Copies a fixture into the sandbox. `adapt` gets each stored row, with its session's id.
fn write_state(world: &World, files: &[(&str, &[u8])], adapt: impl Fn(&str, &mut Value)) {
    fs::create_dir(world.state()).unwrap();
    for (name, content) in files {
        let root = world.path("");
        let mut text =
            str::from_utf8(content).unwrap().replace("/srv/fixture/", root.to_str().unwrap());
        // Root wrote the fixture. The escaped key is how an event appears inside a session's line.
        for key in [r#""uid":"#, r#"\"uid\":"#] {
            let uid = rustix::process::geteuid().as_raw();
            text = text.replace(&format!("{key}0"), &format!("{key}{uid}"));
        }
        if *name == "sessions.jsonl" {
            let adapted = text.lines().map(|line| {
                let mut entry: Value = serde_json::from_str(line).unwrap();
                if let Some(id) = entry["row"]["session"]["id"].as_str().map(str::to_owned) {
                    adapt(&id, &mut entry["row"]);
                }
                format!("{entry}\n")
            });
            text = adapted.collect();
        }
        fs::write(world.state().join(name), text).unwrap();
    }
}

/// Returns the generation that the fixture's events give this session.
fn generation(stored: &[Value], name: &str) -> Value {
    let id = name.rsplit('/').next().unwrap();
    stored.iter().find(|event| event["id"] == id).unwrap()["generation"].clone()
}

/// Starts the monitor, and checks what holds in any boot. Also returns the fixture's events.
fn start_and_check(world: &World) -> (Monitor, Vec<Value>) {
    let stored = world.log();
    assert_eq!(stored.len(), 33);
    let offline =
        || world.cli(&["events", "--json", "--state-dir", "run/state"]).says(0, &[]).lines();
    assert_eq!(offline(), stored);
    // The second start reads what the first has written.
    world.start(&config()).stop();
    assert_eq!(offline()[..stored.len()], stored);
    let monitor = world.start(&config());
    let served: Vec<_> = monitor.open("GET", "/v1/events?since=0", "").collect();
    assert_eq!(served[..stored.len()], stored);
    for name in LIVE.into_iter().chain(["reg/kept"]) {
        let session = monitor.get(&format!("/v1/sessions/{name}"));
        assert_eq!(session["generation"], generation(&stored, name), "{session}");
    }
    assert_eq!(
        monitor.get("/v1/sessions/local/leader")["meta"],
        json!({ "port": 8080, "tags": ["a", "é"] })
    );
    assert_fits(
        &monitor.get("/v1/sessions/reg/kept"),
        json!({ "state": "dead", "reason": "process-exit" }),
    );
    assert!(world.record("kept").exists() && world.socket("kept").exists());
    (monitor, stored)
}

/// Ends what is left, and checks that each of the fixture's sessions has ended once.
fn finish_and_check(world: &World, monitor: &Monitor, stored: &[Value]) {
    world.cli(&["reap", "reg/kept"]).says(0, &[]);
    world.expect_only("reg", &[]);
    // The finished sessions have been forgotten by now, but their successors still name them.
    for id in FINISHED {
        assert_eq!(
            world.expect_alive(id, &world.announce(id))["predecessor"],
            generation(stored, id)
        );
    }
    let (status, claim) = monitor.call("PUT", "/v1/sessions/local/former", "");
    assert_eq!((status, &claim["predecessor"]), (201, &generation(stored, "former")));
    assert_eq!(claim["last_holder"]["generation"], claim["predecessor"]);
    assert!(claim["generation"].as_u64() > stored.last().unwrap()["seq"].as_u64());
    assert_each_ended_once(world, monitor, stored);
}

/// Asserts that each session of the `stored` events has one ending, and that nothing was lost.
fn assert_each_ended_once(world: &World, monitor: &Monitor, stored: &[Value]) {
    for generation in stored.iter().filter_map(|event| event["generation"].as_u64()) {
        let count = |kind| world.count(json!({ "type": kind, "generation": generation }));
        assert_eq!(count("dead") + count("withdrawn"), 1, "generation {generation}");
    }
    assert_seq_only_rises(world);
    assert_eq!(world.count(json!({ "type": "gap" })), 0);
    let left = format!("{:?}{}", names_in(&world.state()), monitor.stderr());
    assert!(!left.contains("damaged"), "{left}");
}

fn the_first_releases_state_opens_in_the_same_boot(world: World) {
    let owner = install(&world, true);
    let (monitor, stored) = start_and_check(&world);
    for name in LIVE {
        let session = monitor.get(&format!("/v1/sessions/{name}"));
        assert_fits(&session, json!({ "state": "alive", "pid": owner.pid }));
    }
    assert_eq!(monitor.call("PUT", "/v1/sessions/local/leader", "").0, 409);
    owner.kill();
    for generation in LIVE.map(|name| generation(&stored, name)) {
        world.expect(json!({ "type": "dead", "generation": generation, "reason": "process-exit" }));
    }
    finish_and_check(&world, &monitor, &stored);
}

fn the_first_releases_state_opens_after_a_reboot(world: World) {
    let _stranger = install(&world, false);
    let (monitor, stored) = start_and_check(&world);
    for generation in LIVE.map(|name| generation(&stored, name)) {
        world.expect(json!({ "type": "dead", "generation": generation, "reason": "found-dead" }));
    }
    finish_and_check(&world, &monitor, &stored);
}
