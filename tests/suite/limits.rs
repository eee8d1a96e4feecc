//! Tests the limits on each user's sessions and connections, and on the size and the duration of a
//! request. A user who exceeds one is refused, and the others are still served.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record.
//!
//! `suite.each_source` repeats a test with each source of death reports (eBPF, pidfd, inotify and
//! so on). Its first argument says whether the test's deaths show as an exit or a close.

use std::{
    fs,
    io::{Read, Write},
    os::unix::net::UnixStream,
    time::Instant,
};

use presenced_server::CLIENT_TIMEOUT;
use presenced_testkit::{as_user, http::Response, patience, wait_until};
use rustix::event::{PollFd, PollFlags, poll};
use serde_json::{Value, json};

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.each_source(EITHER, a_flood_of_records_is_refused_and_others_go_on);
    suite.once(a_flood_of_connections_is_refused_and_others_go_on);
    suite.once(oversized_requests_are_refused);
    suite.once(dawdlers_are_cut_off_and_a_slow_reader_misses_nothing);
}

fn a_flood_of_records_is_refused_and_others_go_on(world: World) {
    let mut flooder = world.actor_of(BOB);
    let monitor = world.start(&format!("limits.sessions_per_user = 5\n{REG}"));
    for n in 0..50 {
        flooder.publish(&world.record(&n.to_string()), json!({ "pid": flooder.pid }));
    }
    let server = world.serve_by(world.actor_of(ALICE), "a");
    world.expect_alive("a", &server);
    server.kill();
    world.expect_reclaimed("a", "process-exit");
    // The other user's session has not had to wait for the flood, which may still be under way.
    let refusal = json!({ "type": "kept", "reason": "limit", "uid": BOB });
    world.expect(refusal.clone());
    wait_until("the sessions that fit", || monitor.sessions().len() >= 5);
    assert_eq!((world.count(refusal), monitor.sessions().len()), (1, 5));
    world.cli(&["status"]).says(0, &["past limits.sessions_per_user"]);
}

fn a_flood_of_connections_is_refused_and_others_go_on(world: World) {
    need_root();
    let monitor = world.start(&format!("limits.connections_per_user = 4\n{REG}"));
    let held: Vec<_> = as_user(BOB, || {
        (0..4).map(|_| monitor.open("GET", "/v1/events?follow=true", "")).collect()
    });
    let (status, refusal) = as_user(BOB, || monitor.call("GET", "/v1/status", ""));
    assert_eq!((status, &refusal["error"]), (429, &json!("too-many-connections")));
    assert_eq!(as_user(ALICE, || monitor.call("GET", "/v1/status", "").0), 200);
    drop(held);
    wait_until("room again", || as_user(BOB, || monitor.call("GET", "/v1/status", "").0) == 200);
}

fn oversized_requests_are_refused(world: World) {
    let monitor = world.start("limits.sessions_per_user = 1");
    let claim =
        |id: &str, body: String| monitor.call("PUT", &format!("/v1/sessions/local/{id}"), &body).0;
    assert_eq!(claim("a", json!({ "meta": "x".repeat(5000) }).to_string()), 413);
    assert_eq!(claim("a", " ".repeat(100_000)), 413);
    assert_eq!(claim(&"a".repeat(256), String::new()), 400);
    assert!(matches!(claim(&"a".repeat(100_000), String::new()), 414 | 431));
    assert_eq!([claim("a", String::new()), claim("b", String::new())], [201, 429]);
}

/// Two clients never finish their requests, and one subscriber stops reading. The monitor must hang
/// up on all three after `CLIENT_TIMEOUT`. A subscriber that reads late must still get every event.
fn dawdlers_are_cut_off_and_a_slow_reader_misses_nothing(world: World) {
    const EVENTS: usize = 4000;
    let monitor = world.start(REG);
    let send_partly = |request: &str| {
        let mut stream = UnixStream::connect(world.api()).unwrap();
        stream.write_all(request.as_bytes()).map(|()| stream).unwrap()
    };
    let head = send_partly("GET /v1/sta");
    let mut body = send_partly("PUT /v1/sessions/local/a HTTP/1.0\r\nContent-Length: 9\r\n\r\n{");
    let [not_reading, slow] = [(); 2].map(|()| monitor.open("GET", "/v1/events?follow=true", ""));
    let staging = world.shared_dir("staging");
    for n in 0..EVENTS {
        dead_socket(&staging.join(format!("{n}.sock")));
    }
    // This reads every event, and resumes if the stream is cut off. It returns whether it was.
    let catch_up = |stream: Response| {
        let number = |event: Value| event["seq"].as_u64().unwrap();
        let mut numbers: Vec<_> = stream.take(EVENTS).map(number).collect();
        let missing = EVENTS - numbers.len();
        let route = format!("/v1/events?follow=true&since={}", numbers.last().unwrap());
        numbers.extend(monitor.open("GET", &route, "").take(missing).map(number));
        assert_eq!(numbers, (2..).take(EVENTS).collect::<Vec<u64>>());
        missing > 0
    };
    let began = Instant::now();
    // Moving all the dead sockets into the registry at once makes a burst of events.
    fs::rename(&staging, world.path("reg")).unwrap();
    wait_until("a backlog", || monitor.get("/v1/status")["seq"].as_u64() > Some(EVENTS as u64 / 2));
    // On a slow machine, the wait for the backlog alone can outlast the monitor's patience.
    assert!(!catch_up(slow) || began.elapsed() >= CLIENT_TIMEOUT);

    for stream in [&head, &body, not_reading.body.get_ref()] {
        let hung_up =
            poll(&mut [PollFd::new(stream, PollFlags::RDHUP)], patience().try_into().ok().as_ref());
        assert_eq!(hung_up, Ok(1));
    }
    let mut reply = String::new();
    body.read_to_string(&mut reply).unwrap();
    assert!(reply.contains(" 408 "), "{reply}");
    assert!(catch_up(not_reading));
}
