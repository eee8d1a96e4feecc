//! Checks that a command names the real cause when it gets no proper answer, and that it copes with
//! the replies of a newer monitor. Most tests use a mock server that sends fixed replies.
//!
//! A session's generation is a number that tells it from earlier sessions with the same id.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`.

use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::{
        net::{UnixListener, UnixStream},
        process::CommandExt,
    },
    process::Command,
    thread::{self, JoinHandle},
};

use serde_json::{Value, json};

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(a_sandbox_that_forbids_connect_is_named);
    suite.once(a_user_with_too_many_connections_is_told_so);
    suite.once(a_refusal_that_comes_before_the_request_is_read);
    suite.once(a_name_that_is_too_long_is_a_usage_error);
    suite.once(a_monitor_that_is_stopping_or_hangs_up_is_named);
    suite.once(a_standby_rides_out_a_monitor_that_is_stopping);
    suite.once(wait_rides_out_a_monitor_that_is_stopping);
    suite.once(a_newer_monitors_events_and_sessions_pass_through);
}

/// Returns `presenced` under a seccomp filter that makes `connect` fail with EPERM.
#[expect(unsafe_code, reason = "a seccomp filter is installed between fork and exec")]
fn presenced_without_connect(world: &World) -> Command {
    let instruction =
        |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        // The system call's number is at offset 0.
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, libc::SYS_connect as u32, 1),
        instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let mut command = world.presenced();
    // SAFETY: the closure makes two system calls, and `program` outlives the one that reads it.
    unsafe {
        command.pre_exec(move || {
            rustix::thread::set_no_new_privs(true)?;
            let program =
                libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
            match libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) {
                -1 => Err(std::io::Error::last_os_error()),
                _ => Ok(()),
            }
        });
    }
    command
}

/// The sandbox here is a seccomp filter. The command must not blame a monitor that is running.
fn a_sandbox_that_forbids_connect_is_named(world: World) {
    world.cli(&["list"]).says(3, &["Is `presenced run` running?"]);
    let _monitor = world.start(REG);
    let ran = Ran::of(presenced_without_connect(&world).arg("list"))
        .says(3, &["Operation not permitted", "A sandbox"]);
    assert!(!ran.err.contains("running?"), "{ran:?}");
}

fn a_user_with_too_many_connections_is_told_so(world: World) {
    let monitor = world.start(&format!("limits.connections_per_user = 4\n{REG}"));
    let mut streams = Vec::new();
    // The connection that waited for the monitor to start may still count for a moment.
    presenced_testkit::wait_until("four streams", || {
        let stream = monitor.open("GET", "/v1/events?follow=true", "");
        if stream.status == 200 {
            streams.push(stream);
        }
        streams.len() == 4
    });
    for command in [&["list"][..], &["events"], &["claim", "x", "--", "true"]] {
        world.cli(command).says(3, &["a user may have 4 connections open"]);
    }
}

/// Whether the refusal or the request comes first is a race, so this tries many times. The mock
/// also closes at once, as the monitor does under a flood.
fn a_refusal_that_comes_before_the_request_is_read(world: World) {
    const TRIES: usize = 40;
    let listener = UnixListener::bind(world.api()).unwrap();
    let server = thread::spawn(move || {
        let refusal = error_reply(429, "too-many-connections");
        for stream in listener.incoming().take(TRIES) {
            stream.unwrap().write_all(refusal.as_bytes()).unwrap();
        }
    });
    for _ in 0..TRIES {
        world.cli(&["list"]).says(3, &["the mock says too-many-connections"]);
    }
    server.join().unwrap();
}

fn a_name_that_is_too_long_is_a_usage_error(world: World) {
    let _monitor = world.start(REG);
    for length in [40_000, 100_000] {
        let id = "x".repeat(length);
        world.cli(&["check", &format!("reg/{id}")]).says(2, &["too long", "32 KiB"]);
        world.cli(&["claim", &id, "--wait", "--", "true"]).says(2, &["too long", "32 KiB"]);
    }
}

/// The mocks close each connection after one reply. The reply says so, or else a client that keeps its
/// connection could send its next request there, and the mock would never see that request.
fn reply(status: u16, body: &str) -> String {
    let length = body.len();
    format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}")
}

fn error_reply(status: u16, code: &str) -> String {
    let body = json!({ "error": code, "message": format!("the mock says {code}") });
    reply(status, &body.to_string())
}

fn session(state: &str, generation: u64) -> Value {
    json!({ "registry": "local", "id": "x", "generation": generation, "state": state, "uid": 7,
        "since": "2027-01-05T10:00:00Z" })
}

/// Answers one request with each of `replies`, in order. The thread returns the requests' methods.
fn mock_monitor(world: &World, replies: Vec<String>) -> JoinHandle<Vec<String>> {
    let listener = UnixListener::bind(world.api()).unwrap();
    thread::spawn(move || {
        let mut methods = Vec::new();
        for reply in replies {
            let (mut stream, _) = listener.accept().unwrap();
            methods.push(read_request(&stream));
            stream.write_all(reply.as_bytes()).unwrap();
        }
        methods
    })
}

/// Reads a whole request, and returns its method.
fn read_request(stream: &UnixStream) -> String {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    if let Some(length) = head.iter().find_map(|line| line.strip_prefix("content-length: ")) {
        reader.read_exact(&mut vec![0; length.parse().unwrap()]).unwrap();
    }
    head[0].split(' ').next().unwrap().to_owned()
}

fn a_monitor_that_is_stopping_or_hangs_up_is_named(world: World) {
    // An empty reply makes the mock hang up without answering.
    let stopping = error_reply(503, "stopping");
    let server = mock_monitor(&world, vec![stopping.clone(), stopping, String::new()]);
    for command in [&["check", "local/x"][..], &["claim", "x", "--", "true"]] {
        world.cli(command).says(3, &["cannot reach the monitor: it is stopping"]);
    }
    world.cli(&["list"]).says(3, &["it closed the connection"]);
    server.join().unwrap();
}

fn a_standby_rides_out_a_monitor_that_is_stopping(world: World) {
    let held = json!({ "error": "held", "message": "it is held", "holder": session("alive", 2) });
    let server = mock_monitor(
        &world,
        vec![
            reply(409, &held.to_string()),
            error_reply(503, "stopping"),
            reply(200, &session("dead", 2).to_string()),
            error_reply(503, "stopping"),
            String::new(),
            reply(201, &session("alive", 9).to_string()),
        ],
    );
    world
        .cli(&["claim", "x", "--wait", "--", "sh", "-c", "echo token $PRESENCED_GENERATION"])
        .says(0, &["token 9", "waiting for the monitor", "it is stopping"]);
    assert_eq!(server.join().unwrap(), ["PUT", "GET", "GET", "PUT", "PUT", "PUT"]);
}

fn wait_rides_out_a_monitor_that_is_stopping(world: World) {
    let server = mock_monitor(
        &world,
        vec![
            reply(200, &session("alive", 2).to_string()),
            error_reply(503, "stopping"),
            String::new(),
            reply(200, &session("dead", 2).to_string()),
        ],
    );
    world.cli(&["wait", "local/x"]).says(0, &["local/x is dead"]);
    server.join().unwrap();
}

fn a_newer_monitors_events_and_sessions_pass_through(world: World) {
    let about = r#""time":"2027-01-05T10:00:00Z","registry":"reg","id":"a","uid":7"#;
    let lines = format!(
        "{{\"seq\":1,\"type\":\"moved\",{about},\"reason\":\"tide\",\"to\":1.50}}\n\
         {{\"seq\":2,\"type\":\"dead\",{about},\"reason\":\"ebb\",\"outcome\":\"new\",\"new\":[]}}\n"
    );
    let mut hung = session("alive", 2);
    hung["unresponsive"] = "asleep".into();
    hung["new"] = true.into();
    let mut replies = vec![reply(200, &lines); 4];
    replies.extend(vec![reply(200, &hung.to_string()); 2]);
    let server = mock_monitor(&world, replies);

    world.cli(&["events"]).says(0, &["moved reg/a tide\n", "dead reg/a ebb\n"]);
    assert_eq!(world.cli(&["events", "--json"]).says(0, &[]).out, lines);
    // A hook makes two requests, and the first only checks its filters.
    assert_eq!(world.cli(&["events", "--exec", "cat"]).says(0, &[]).out, lines);
    world.cli(&["check", "local/x", "--responsive"]).says(1, &["unresponsive (asleep)"]);
    assert_eq!(world.cli(&["check", "local/x", "--json"]).says(0, &[]).lines(), [hung]);
    server.join().unwrap();
}
