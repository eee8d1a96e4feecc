//! The scenarios about following the events.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
};

use presenced_testkit::{suite::Suite, world::*};
use serde_json::{Value, json};

use crate::{driver::Driver, in_each_language, install::Language};

pub fn register(suite: &mut Suite) {
    in_each_language(suite, a_stream_gives_each_event_once_across_restarts);
    in_each_language(suite, a_stream_can_start_in_the_past_and_be_filtered);
    in_each_language(suite, unwanted_events_can_rotate_the_log_without_an_error);
    in_each_language(suite, a_history_that_is_cut_off_is_an_error);
    in_each_language(suite, a_new_log_is_an_error_and_never_a_silent_skip);
}

/// Follows the events from a listing, which the driver confirms with a first result.
fn follow_from_listing(driver: &mut Driver) -> (u64, Value) {
    let stream = driver.begin("follow", json!({ "from_listing": true }));
    (stream, driver.value(stream))
}

fn a_stream_gives_each_event_once_across_restarts(world: World, language: Language) {
    let monitor = world.start(REG);
    let mut driver = Driver::start(&world, language);
    let (stream, listed_at) = follow_from_listing(&mut driver);
    let first = world.announce("a");
    let mut seen = vec![driver.value(stream)];

    monitor.stop();
    first.kill();
    let monitor = world.start(REG);
    // The driver misses all of this monitor's run, which ends with SIGKILL.
    driver.process.freeze();
    let second = world.announce("b");
    world.expect_alive("b", &second);
    drop(monitor);
    let _monitor = world.start(REG);
    driver.process.thaw();
    let last = world.announce("last");
    let end = world.expect_alive("last", &last)["seq"].as_u64();

    while seen.last().unwrap()["seq"].as_u64() < end {
        seen.push(driver.value(stream));
    }
    let mut logged = world.log();
    logged
        .retain(|event| event["seq"].as_u64() > listed_at.as_u64() && event["seq"].as_u64() <= end);
    let outline =
        |event: &Value| json!({ "seq": event["seq"], "type": event["type"], "id": event["id"] });
    assert_eq!(seen, Vec::from_iter(logged.iter().map(outline)));
}

fn a_stream_can_start_in_the_past_and_be_filtered(world: World, language: Language) {
    let _monitor = world.start(REG);
    let [a, b] = ["a", "b"].map(|id| {
        let owner = world.announce(id);
        world.expect_alive(id, &owner);
        owner
    });
    a.kill();
    world.expect(json!({ "type": "removed", "id": "a" }));
    let mut driver = Driver::start(&world, language);
    assert_eq!(driver.call("history", json!({ "type": "alive" })), json!(["a", "b"]));

    let stream = driver.begin("follow", json!({ "since": 0, "type": "dead" }));
    assert_fits(&driver.value(stream), json!({ "type": "dead", "id": "a" }));
    b.kill();
    assert_fits(&driver.value(stream), json!({ "type": "dead", "id": "b" }));
    driver.fail("follow", json!({ "since": 1_000_000 }), "events-lost", "events were lost");
    driver.fail("follow", json!({ "type": "died" }), "refused", "no event type `died`");
}

fn unwanted_events_can_rotate_the_log_without_an_error(world: World, language: Language) {
    let config = format!("limits.log_bytes = 65536\n{REG}");
    let monitor = world.start(&config);
    let mut driver = Driver::start(&world, language);
    let stream = driver.begin("follow", json!({ "since": 0, "type": "started,dead" }));
    assert_eq!(driver.value(stream)["type"], "started");
    let claim = json!({ "meta": "m".repeat(2000) }).to_string();
    while monitor.open("GET", "/v1/events?since=1&type=dead", "").status != 410 {
        monitor.call("PUT", "/v1/sessions/local/job", &claim);
        monitor.call("DELETE", "/v1/sessions/local/job?any=true", "");
    }
    monitor.stop();
    let _monitor = world.start(&config);
    assert_eq!(driver.value(stream)["type"], "started");
}

/// A mock of the monitor sends whole chunks, and hangs up before the last.
fn a_history_that_is_cut_off_is_an_error(world: World, language: Language) {
    let mut driver = Driver::start(&world, language);
    let listener = listener(&world.api());
    std::thread::spawn(move || {
        for mut connection in listener.incoming().map_while(Result::ok) {
            let request = BufReader::new(&connection).lines().map_while(Result::ok);
            let head = String::from_iter(request.take_while(|line| !line.is_empty()));
            let mut reply = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n".to_owned();
            if !head.contains("since=1") {
                let event = json!({ "seq": 1, "time": "2026-01-01T00:00:00Z", "type": "dead", "registry": "reg", "uid": 0 });
                let line = format!("{event}\n");
                reply += &format!("{:x}\r\n{line}\r\n", line.len());
            }
            let _ = connection.write_all(reply.as_bytes());
        }
    });
    driver.fail("history", json!({ "type": "dead" }), "unreachable", "closed the connection");
}

fn a_new_log_is_an_error_and_never_a_silent_skip(world: World, language: Language) {
    let monitor = world.start(REG);
    let mut driver = Driver::start(&world, language);
    let (stream, _) = follow_from_listing(&mut driver);
    let _first = world.announce("a");
    assert_eq!(driver.value(stream)["id"], "a");

    // The new log has passed the driver's place before the driver can ask.
    driver.process.freeze();
    drop(monitor);
    fs::remove_dir_all(world.state()).unwrap();
    let _monitor = world.start(REG);
    let second = world.announce("b");
    world.expect_alive("b", &second);
    driver.process.thaw();
    driver.error(stream, "events-lost", "events were lost");
}
