//! Tests that the fleet's API and commands show every host's sessions and events, also after
//! restarts and lost logs. Where events were lost, a `gap` event must say so, and the sessions must
//! be right again.
//!
//! Each test builds a `Lab` (lab.rs): a real etcd with the given number of members, and hosts on a
//! private network. A host runs a monitor and the `presenced-fleet` daemon, and setting either to
//! `None` kills it. `LONG` gives the length of its lease in etcd. `announce` starts a process that
//! has a session on a host.

use std::{fs, process::Stdio};

use presenced_testkit::{Op, actor::Process, as_user, fleet::FLEET_USER, wait_for, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::lab::*;
use crate::{
    Suite,
    openapi::{Auditor, SESSION},
    world::*,
};

pub fn register(suite: &mut Suite) {
    suite.once(a_death_on_one_host_is_told_on_another_with_its_cause);
    suite.once(the_commands_work_as_for_one_host);
    suite.once(it_answers_as_the_openapi_document_says);
    suite.once(a_user_sees_only_their_own_on_every_host);
    suite.once(orphans_are_told_on_another_host);
    suite.once(a_full_backlog_is_stored_as_an_earlier_release_can_read_it);
    suite.once(a_change_that_has_no_event_arrives_too);
    suite.once(a_stream_resumes_on_any_host_and_across_restarts);
    suite.once(what_the_monitors_log_has_lost_is_a_gap_and_is_made_good);
    suite.once(a_monitor_with_a_new_log_is_a_gap_and_is_made_good);
    suite.once(a_cursor_notices_that_etcd_has_been_wiped);
    suite.once(a_host_at_rest_sends_two_requests_for_each_renewal);
}

fn a_death_on_one_host_is_told_on_another_with_its_cause(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let agent = a.announce("agent");
    let mut leaver = a.announce("leaver");
    let shown = b
        .expect("reg/agent", json!({ "host": "a", "pid": agent.pid, "meta": { "task": "agent" } }));
    let mut own = a.monitor.as_ref().unwrap().get("/v1/sessions/reg/agent");
    own["host"] = "a".into();
    own["since"] = shown["since"].clone();
    assert_eq!(shown, own);

    b.expect_state("leaver", "alive");
    let mut stream =
        b.open("GET", "/v1/events?follow=true&type=dead,withdrawn,exited", "").unwrap();
    agent.kill();
    let death = json!({ "type": "dead", "host": "a", "outcome": "killed", "exit": { "signal": "SIGKILL" } });
    assert_fits(&stream.next().unwrap(), death);
    b.expect("reg/agent", json!({ "state": "dead", "outcome": "killed" }));
    fs::remove_file(a.record("leaver")).unwrap();
    assert_fits(
        &stream.next().unwrap(),
        json!({ "type": "withdrawn", "reason": "record-removed" }),
    );
    leaver.exit(3);
    assert_fits(&stream.next().unwrap(), json!({ "type": "exited", "outcome": "failed" }));
    assert_eq!(b.get("/v1/sessions/reg/leaver?wait=exited")["exit"]["code"], 3);
    assert_eq!(b.get("/v1/sessions")["sessions"], json!([]));
}

fn the_commands_work_as_for_one_host(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let first = a.announce("x");
    let second = b.announce("x");
    for host in ["a", "b"] {
        b.expect(&format!("reg/x?host={host}"), json!({ "state": "alive" }));
    }
    b.run(&["list"]).says(0, &["HOST  SESSION", "a     reg/x", "b     reg/x"]);
    assert!(!b.run(&["list", "--host", "a"]).says(0, &["a     reg/x"]).out.contains("\nb "));
    b.run(&["status"]).says(0, &["presenced-fleet", "on b", "REACHABLE", "reg       2"]);
    b.run(&["metrics"]).says(0, &[r#"presenced_fleet_host_reachable{host="a"} 1"#]);
    b.run(&["check", "reg/x", "--host", "a"]).says(0, &["reg/x on a is alive"]);
    b.run(&["wait", "reg/x", "--timeout", "50ms"]).says(3, &["timed out"]);
    let mut waiter = Process::spawn(b.cli(&["wait", "reg/x", "--host", "a"]).stdout(Stdio::null()));
    first.kill();
    assert_eq!(waiter.exit_code(), Some(0));
    b.run(&["check", "reg/x", "--host", "a"]).says(1, &["killed by SIGKILL"]);
    a.run(&["check", "reg/x"]).says(0, &["on b"]);
    second.kill();
    a.expect_state("x", "dead");
    a.run(&["events", "--type", "dead", "--host", "b"]).says(0, &["dead reg/x on b"]);
    assert_eq!(a.run(&["events", "--summary", "--json"]).lines()[0]["killed"], 2);
    a.run(&["check", "reg/never"]).says(1, &["not known"]);
    a.run(&["list", "--host", "c"]).says(2, &["no host `c`"]);
    a.run(&["list", "--registry", "gre"]).says(2, &["there are fleet, local, reg"]);
    a.run(&["reap", "reg/x"]).says(2, &["without --fleet"]);
    Ran::of(a.presenced().args(["list", "--host", "a"])).says(2, &["needs --fleet"]);
    assert_eq!(a.call("POST", "/v1/sessions/reg/x/reap", "").0, 405);
}

fn it_answers_as_the_openapi_document_says(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let mut api = Auditor::new(b.fleet_socket());
    let _agent = a.announce("x");
    b.expect_state("x", "alive");
    a.daemon = None;
    lab.revoke_lease_of("a");
    b.expect_state("x", "indeterminate");
    api.ask("PUT", SESSION, "/v1/sessions/fleet/job", Value::Null, 201);
    api.ask("GET", SESSION, "/v1/sessions/reg/other?host=a", Value::Null, 503);
    for route in ["/v1/sessions?host=a", "/v1/events", "/v1/status", "/v1/progress", "/metrics"] {
        api.get(route);
    }
    api.ask("DELETE", "/v1/hosts/{host}", "/v1/hosts/b", Value::Null, 409);
    api.ask("DELETE", "/v1/hosts/{host}", "/v1/hosts/a", Value::Null, 204);
}

fn a_user_sees_only_their_own_on_every_host(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let hers = a.announce_by(a.actor_of(ALICE), "hers");
    let _his = a.announce_by(a.actor_of(BOB), "his");
    for id in ["hers", "his"] {
        b.expect_state(id, "alive");
    }
    hers.kill();
    let sender = b.expect_state("hers", "dead")["exit"]["sender"].take();
    assert_eq!(sender.is_object(), has_source("ebpf-exit"));
    as_user(ALICE, || {
        assert_eq!(b.get("/v1/sessions")["sessions"], json!([]));
        assert_eq!(b.call("GET", "/v1/sessions/reg/his", "").0, 404);
        assert_eq!(b.call("GET", &format!("/v1/sessions?uid={BOB}"), "").0, 403);
        assert_eq!(b.get("/v1/sessions/reg/hers")["exit"]["sender"], Value::Null);
        assert_fits(&b.get("/v1/status")["hosts"]["a"], json!({ "alive": 0, "dead": 1 }));
        let events = b.events("");
        assert!(
            events.iter().all(|event| event["uid"] != BOB && event["exit"]["sender"].is_null())
        );
        assert!(types(&events).contains(&"dead"));
        assert_eq!(a.monitor.as_ref().unwrap().call("GET", "/v1/outline", "").0, 403);
    });
    assert_eq!(as_user(FLEET_USER, || b.get("/v1/sessions")), b.get("/v1/sessions"));
}

fn orphans_are_told_on_another_host(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let config = fs::read_to_string(a.path("config.toml")).unwrap();
    a.configure(&format!("{config}tree = true\norphans_after = '50ms'"));
    a.restart_monitor();
    let mut agent = a.actor();
    let mut hers = agent.fork();
    hers.run(Op::User(ALICE));
    let mut his = agent.fork();
    his.run(Op::User(BOB));
    // The two are the owner's children, so /proc shows them if there is no eBPF.
    agent.run(Op::User(ALICE));
    let agent = a.announce_by(agent, "x");
    assert!(b.expect_state("x", "alive")["started"].is_string());
    a.monitor.as_ref().unwrap().get("/v1/processes");

    agent.kill();
    let event = wait_for("the orphans event", || b.events("type=orphans").pop());
    assert_fits(&event, json!({ "host": "a", "id": "x", "count": 2 }));
    let uids = |event: &Value| {
        let processes = event["processes"].as_array().unwrap();
        let uid_of = |pid| processes.iter().find(|it| it["pid"] == pid).unwrap()["uid"].as_u64();
        [uid_of(hers.pid), uid_of(his.pid)]
    };
    assert_eq!(uids(&event), [Some(ALICE.into()), Some(BOB.into())]);
    let her_view = as_user(ALICE, || b.events("type=orphans").remove(0));
    assert_eq!(uids(&her_view), [Some(ALICE.into()), None]);
    b.run(&["why", "reg/x"]).says(0, &["reg/x on a was killed", "It left 2 processes"]);

    assert_eq!(b.call("GET", "/v1/processes", "").0, 405);
    b.run(&["ps"]).says(2, &["without --fleet"]);
    b.run(&["kill-orphans", "--all"]).says(2, &["without --fleet"]);
    let (status, refusal) = b.call("PUT", "/v1/sessions/fleet/job", r#"{"tree":true}"#);
    assert_eq!(status, 400, "{refusal}");
}

fn a_full_backlog_is_stored_as_an_earlier_release_can_read_it(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.host("a", LONG);
    let mut b = lab.host("b", LONG);
    let config = fs::read_to_string(a.path("config.toml")).unwrap();
    a.configure(&format!("{config}\nunresponsive_after = '200ms'"));
    a.restart_monitor();
    // The listener has two holders, so its idle owner is not taken for one that is not accepting.
    let mut server = a.actor();
    server.listen(&a.socket("x"));
    let mut worker = server.fork();
    server.publish(&a.record("x"), json!({ "pid": server.pid, "endpoint": a.socket("x") }));
    for _ in 0..2 {
        drop(std::os::unix::net::UnixStream::connect(a.socket("x")).unwrap());
    }
    b.expect("reg/x", json!({ "unresponsive": "backlog-full" }));
    assert_eq!(b.events("type=unresponsive")[0]["reason"], "backlog-full");
    let stored = lab.etcdctl("get --prefix --print-value-only /presenced/sessions/");
    assert_eq!(serde_json::from_str::<Value>(&stored).unwrap()["unresponsive"], "not-accepting");

    b.launch();
    b.await_joined();
    b.expect("reg/x", json!({ "unresponsive": "backlog-full" }));
    worker.run(Op::Accept);
    b.expect("reg/x", json!({ "unresponsive": null }));
}

fn a_change_that_has_no_event_arrives_too(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let mut agent = a.announce("x");
    let generation = b.expect_state("x", "alive")["generation"].take();
    agent.publish(&a.record("x"), json!({ "pid": agent.pid, "task": "next" }));
    b.expect("reg/x", json!({ "meta": { "task": "next" }, "generation": generation }));
    assert_eq!(types(&b.events("id=x")), ["alive"]);

    let config = fs::read_to_string(a.path("config.toml")).unwrap();
    a.configure(
        &(config + "unresponsive_after = '100ms'\n[[registry]]\nname = 'new'\nsockets = ['@/n/*']"),
    );
    a.monitor.as_ref().unwrap().process.signal(Signal::HUP);
    wait_until("the new registry", || b.call("GET", "/v1/sessions?registry=new", "").0 == 200);
    agent.freeze();
    b.expect("reg/x", json!({ "state": "alive", "unresponsive": "stopped" }));
    agent.thaw();
    b.expect("reg/x", json!({ "state": "alive", "unresponsive": null }));
}

fn a_stream_resumes_on_any_host_and_across_restarts(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.host("a", LONG);
    let mut b = lab.host("b", LONG);
    let since = format!("type=alive,dead&since={}", b.get("/v1/sessions")["seq"]);
    a.daemon = None;
    b.daemon = None;
    // These are more sessions than one transaction holds.
    let mut owner = a.actor();
    for n in 0..300 {
        owner.publish(&a.record(&format!("s{n}")), json!({ "pid": owner.pid }));
    }
    wait_until("the monitor", || a.monitor.as_ref().unwrap().sessions().len() == 300);
    owner.kill();
    a.launch();
    b.launch();
    wait_until("the events", || {
        b.open("GET", &format!("/v1/events?{since}"), "").is_ok_and(|e| e.count() == 600)
    });
    let events = b.events(&since);
    assert_eq!(a.events(&since), events);
    assert_eq!(a.events(&format!("type=alive,dead&since={}", events[449]["seq"])), events[450..]);

    lab.compact();
    b.launch();
    b.await_joined();
    assert_eq!(b.call("GET", &format!("/v1/events?{since}"), "").1["error"], "gone");
    assert_eq!(b.call("GET", "/v1/events?since=9000000000000000", "").0, 410);
}

fn what_the_monitors_log_has_lost_is_a_gap_and_is_made_good(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.unstarted("a", LONG);
    let b = lab.host("b", LONG);
    a.configure(
        &("limits.log_bytes = 4096\n".to_owned()
            + &fs::read_to_string(a.path("config.toml")).unwrap()),
    );
    a.restart_monitor();
    let doomed = a.announce("doomed");
    let _survivor = a.announce("survivor");
    a.launch();
    for id in ["doomed", "survivor"] {
        b.expect_state(id, "alive");
    }
    a.daemon = None;
    doomed.kill();
    let late: Vec<_> = (0..40).map(|n| a.announce(&format!("late{n}"))).collect();
    wait_until("the monitor", || a.monitor.as_ref().unwrap().sessions().len() == late.len() + 1);
    a.launch();
    b.expect("reg/doomed", json!({ "state": "dead", "outcome": "killed" }));
    wait_until("the rest", || b.get("/v1/status")["hosts"]["a"]["alive"] == 41);
    assert_eq!(types(&b.events("id=doomed")), ["alive", "gap", "dead"]);
    assert_eq!(types(&b.events("id=survivor")), ["alive", "gap"]);
}

fn a_monitor_with_a_new_log_is_a_gap_and_is_made_good(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.host("a", LONG);
    let _survivor = a.announce("survivor");
    a.expect_state("survivor", "alive");
    a.daemon = None;
    a.monitor = None;
    fs::remove_dir_all(a.state()).unwrap();
    a.restart_monitor();
    // The new log grows past the cursor that etcd has.
    let _late = ["x", "y", "z"].map(|id| a.announce(id));
    wait_until("the monitor", || a.monitor.as_ref().unwrap().sessions().len() == 4);
    a.launch();
    a.await_joined();
    assert_eq!(a.get("/v1/status")["hosts"]["a"]["alive"], 4);
    assert_eq!(types(&a.events("type=gap")), ["gap"]);

    // The same log after a restart is no gap.
    a.restart_monitor();
    a.launch();
    a.await_joined();
    assert_eq!(types(&a.events("type=gap")), ["gap"]);
}

fn a_cursor_notices_that_etcd_has_been_wiped(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.host("a", LONG);
    let _old = a.announce("old");
    a.expect_state("old", "alive");
    let read = ["events", "--cursor", "run/cursor"];
    a.run(&read).says(0, &["alive reg/old"]);
    // A restart, and another host's joining, keep the log's id.
    a.launch();
    a.await_joined();
    drop(lab.host("b", LONG));
    assert_eq!(a.run(&read).says(0, &[]).err, "");
    let old_seq = a.get("/v1/status")["seq"].as_u64();

    a.daemon = None;
    lab.members[0].process = None;
    fs::remove_dir_all(lab.world.path("m0.etcd")).unwrap();
    lab.members[0].restart();
    a.launch();
    a.await_joined();
    // The new log must grow past the cursor's number, so that only the log's id shows the change.
    let mut late = Vec::new();
    while a.get("/v1/status")["seq"].as_u64() <= old_seq {
        let id = format!("late{}", late.len());
        late.push(a.announce(&id));
        a.expect_state(&id, "alive");
    }
    a.run(&read).says(0, &["events were lost", "another log", "alive reg/old", "alive reg/late0"]);
}

fn a_host_at_rest_sends_two_requests_for_each_renewal(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", &["--ttl", "5s"]);
    let _agents: Vec<_> = (0..20).map(|n| a.announce(&n.to_string())).collect();
    let _stream = a.open("GET", "/v1/events?follow=true", "").unwrap();
    wait_until("the sessions", || a.get("/v1/status")["hosts"]["a"]["alive"] == 20);
    let etcd = &lab.members[0];
    wait_until("three renewals with one other request each", || {
        let (renewals, others) = etcd.requests();
        wait_until("three renewals", || etcd.requests().0 >= renewals + 3);
        let (later_renewals, later_others) = etcd.requests();
        later_others - others <= later_renewals - renewals
    });
    // etcd counts a stream that is dropped as a failed request, which its own alerts fire on.
    assert_eq!(etcd.metric("grpc_server_started_total", "\"LeaseKeepAlive\""), 1);
    assert_eq!(etcd.metric("grpc_server_handled_total", "\"Unavailable\""), 0);
}
