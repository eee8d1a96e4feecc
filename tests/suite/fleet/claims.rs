//! Tests fleet claims. Such a claim is a name that at most one process on any host holds, until it
//! exits. Each new holder gets a higher generation, which serves as a fencing token.
//!
//! Each test builds a `Lab` (lab.rs): a real etcd with the given number of members, and hosts on a
//! private network. A host runs a monitor and the `presenced-fleet` daemon, and setting either to
//! `None` kills it. `LONG` and `SHORT` give the length of its lease in etcd. A `Recorder` notes
//! what subscribers and the contenders for the claim `fleet/job` are told, and `judge` checks that
//! against what the test killed.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::Stdio,
    thread,
    time::Instant,
};

use presenced_testkit::{actor::Process, as_user, patience, wait_until};
use serde_json::json;

use super::{lab::*, recorder::Recorder};
use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(a_standby_on_another_host_takes_over_with_a_higher_token);
    suite.once(of_many_contenders_one_holds_it_at_a_time);
    suite.once(each_user_has_their_own_and_can_name_only_their_processes);
    suite.once(only_its_own_host_releases_it);
    suite.once(an_inherited_claim_lasts_until_the_last_child_is_gone);
    suite.once(restarts_within_the_lease_lose_none);
    suite.once(wait_tells_a_holder_whose_daemon_is_gone);
    suite.once(a_holder_without_etcd_is_answered_at_every_moment);
}

/// Starts a standby for `fleet/job`. Once it has the claim, it prints its token and keeps running.
fn standby(host: &Machine) -> Process {
    let claim =
        ["claim", "job", "--wait", "--", "sh", "-c", "echo $PRESENCED_GENERATION; exec sleep 600"];
    Process::spawn(host.cli(&claim).stdout(Stdio::piped()))
}

/// Waits for the first line that the process prints, and parses it as a number.
fn first_number(process: &mut Process) -> u64 {
    let output = BufReader::new(process.child.as_mut().unwrap().stdout.take().unwrap());
    output.lines().next().unwrap().unwrap().parse().unwrap()
}

fn a_standby_on_another_host_takes_over_with_a_higher_token(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let mut leader = standby(&a);
    let first = first_number(&mut leader);
    b.expect(
        "fleet/job",
        json!({ "host": "a", "generation": first, "pid": leader.pid, "comm": "sleep" }),
    );
    let refusal = format!("held by pid {} on a, as generation {first}", leader.pid);
    for host in [&a, &b] {
        host.run(&["claim", "job", "--", "true"]).says(1, &[&refusal]);
    }
    let mut next = standby(&b);
    leader.kill();
    let second = first_number(&mut next);
    assert!(second > first);
    a.expect("fleet/job", json!({ "host": "b", "generation": second, "predecessor": first }));
    let events = a.events("id=fleet/job");
    assert_eq!(types(&events), ["alive", "dead", "alive"]);
    assert_fits(&events[1], json!({ "generation": first, "uid": 0, "outcome": "killed" }));
    assert_eq!(a.get("/v1/sessions")["sessions"].as_array().unwrap().len(), 1);
    assert!(a.events("registry=local").is_empty());

    next.kill();
    let told = a.run(&["claim", "job", "--wait", "--", "printenv", "PRESENCED_PREDECESSOR"]);
    assert_fits(&told.lines()[0], json!({ "generation": second, "outcome": "killed" }));
}

fn of_many_contenders_one_holds_it_at_a_time(world: World) {
    let mut lab = Lab::new(world, 1);
    let hosts = ["a", "b", "c"].map(|name| lab.host(name, LONG));
    let recorder = Recorder::of(&hosts.each_ref());
    let contenders: Vec<_> = (0..12).map(|n| recorder.contender(&hosts[n % 3])).collect();
    for holding in 0..contenders.len() {
        let holder = recorder.holder(holding);
        recorder.kill(contenders.iter().find(|actor| actor.pid == holder).unwrap());
    }
    recorder.judge(&hosts.each_ref());
    // Each fleet claim is backed by a claim on the holder's own monitor, which must end with it.
    let backings =
        |host: &Machine| host.monitor.as_ref().unwrap().get("/v1/sessions?registry=local");
    wait_until("no backing claim to be left", || {
        hosts.iter().all(|host| backings(host)["sessions"] == json!([]))
    });
}

fn each_user_has_their_own_and_can_name_only_their_processes(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let hers = a.actor_of(ALICE);
    let his = b.actor_of(BOB);
    assert_fits(&as_user(BOB, || b.claim("job", &his)).1, json!({ "uid": BOB, "host": "b" }));
    as_user(ALICE, || {
        assert_eq!(b.claim("job", &his).0, 403);
        assert_eq!([a.claim("job", &hers).0, a.claim("job", &hers).0], [201, 200]);
        let put = |route: &str, body: &str| a.call("PUT", &format!("/v1/sessions/{route}"), body).0;
        assert_eq!(put("fleet/job", &json!({ "pid": hers.pid, "meta": [1] }).to_string()), 200);
        b.expect("fleet/job", json!({ "pid": hers.pid, "meta": [1] }));
        let proxy = json!({ "proxy": { "uid": BOB, "pid": his.pid } }).to_string();
        assert_eq!(a.monitor.as_ref().unwrap().call("PUT", "/v1/sessions/local/x", &proxy).0, 403);
        for (route, body, status) in [
            ("fleet/x", &*proxy, 400),
            ("fleet/x", r#"{"endpoint":"/a.sock"}"#, 400),
            ("fleet/x", r#"{"pid":"none"}"#, 400),
            ("fleet/x", r#"{"slots":2}"#, 400),
            ("fleet/x", r#"{"path":"/a"}"#, 400),
            (&format!("fleet/{}", "x".repeat(201)), "", 400),
            (&format!("fleet/x?uid={BOB}"), "", 403),
            ("local/x", "", 405),
        ] {
            assert_eq!(put(route, body), status, "{route} {body}");
        }
    });
    assert_eq!(a.call("GET", "/v1/sessions/fleet/job", "").1["error"], "ambiguous");
    hers.kill();
    as_user(ALICE, || b.expect("fleet/job", json!({ "state": "dead", "outcome": "killed" })));
}

fn only_its_own_host_releases_it(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let mut holder = a.actor();
    let next = b.actor();
    let token = a.claim("a%2Fb", &holder).1["generation"].as_u64().unwrap();
    let release = |host: &Machine, token| {
        host.call("DELETE", &format!("/v1/sessions/fleet/a%2Fb?generation={token}"), "")
    };
    assert_eq!(release(&b, token).1["error"], "other-host");
    assert_eq!(release(&a, token - 1).1["error"], "held");
    assert_eq!([release(&a, token).0, release(&a, token).0], [204, 404]);
    assert_eq!(b.claim("a%2Fb", &next).0, 201);
    holder.exit(0);
    b.expect(&format!("fleet/a%2Fb?generation={token}"), json!({ "reason": "withdrawn" }));
    assert_fits(&b.events("type=withdrawn")[0], json!({ "id": "a/b", "reason": "released" }));
    b.expect("fleet/a%2Fb", json!({ "state": "alive", "pid": next.pid }));

    a.run(&["release", "a/b"]).says(1, &["only b can release it"]);
    b.run(&["release", "a/b", "--pid", "1"]).says(1, &["another process holds it"]);
    b.run(&["release", "a/b", "--pid", &next.pid.to_string()]).says(0, &[]);
    b.run(&["release", "a/b"]).says(1, &["nobody holds it"]);
}

fn an_inherited_claim_lasts_until_the_last_child_is_gone(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let mut command = a.program(a.public_binary());
    command.args([
        "--fleet",
        "claim",
        "job",
        "--inherit",
        "--",
        "sh",
        "-c",
        "sleep 600 & echo $!; wait",
    ]);
    let mut shell = Process::spawn(command.uid(ALICE).gid(ALICE).stdout(Stdio::piped()));
    let worker = Process::adopt(first_number(&mut shell) as u32);
    let token = b.expect("fleet/job", json!({ "pid": shell.pid }))["generation"].take();
    shell.kill();
    b.expect("fleet/job", json!({ "state": "alive", "pid": worker.pid, "generation": token }));
    worker.kill();
    b.expect("fleet/job", json!({ "state": "dead", "generation": token }));
}

fn restarts_within_the_lease_lose_none(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let recorder = Recorder::of(&[&a, &b]);
    let holder = recorder.contender(&a);
    recorder.holder(0);
    let standby = recorder.contender(&b);
    let held = b.get("/v1/sessions/fleet/job");
    // The test restarts the daemon, then the monitor, and then both.
    for (daemon, monitor) in [(true, false), (false, true), (true, true)] {
        if daemon {
            a.daemon = None;
        }
        if monitor {
            a.restart_monitor();
        }
        if daemon {
            a.launch();
        }
        wait_until("the holder's own request", || a.claim("job", &holder).0 == 200);
        assert_eq!(b.get("/v1/sessions/fleet/job"), held);
    }
    a.daemon = None;
    recorder.kill(&holder);
    a.launch();
    assert_eq!(recorder.holder(1), standby.pid);
    assert_eq!(types(&b.events("id=job")), ["alive", "dead", "alive"]);
    recorder.judge(&[&a, &b]);
}

fn wait_tells_a_holder_whose_daemon_is_gone(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.host("a", SHORT);
    let b = lab.host("b", LONG);
    let holder = a.actor();
    let next = b.actor();
    assert!(a.claim("job", &holder).1["held_for_ms"].as_u64().unwrap() <= 3600);
    let stderr = fs::File::create(a.path("wait.log")).unwrap();
    let mut waiter = Process::spawn(a.cli(&["wait", "fleet/job"]).stderr(stderr));
    // The test counts the lease's renewals to learn that time has passed.
    let renewals = lab.members[0].requests().0;
    wait_until("a whole lease to pass", || lab.members[0].requests().0 > renewals + 7);
    assert!(waiter.child.as_mut().unwrap().try_wait().unwrap().is_none());
    a.daemon = None;
    wait_until("the claim to pass on", || b.claim("job", &next).0 == 201);
    let told = waiter.child.as_mut().unwrap().try_wait().unwrap();
    assert_eq!(told.and_then(|status| status.code()), Some(3));
    assert!(fs::read_to_string(a.path("wait.log")).unwrap().contains("fleet/job may be lost"));
}

/// A claim's guarantee runs out up to a timer tick before the claim is withdrawn. A look-up in
/// between must get the withdrawal, and must not wait for etcd.
fn a_holder_without_etcd_is_answered_at_every_moment(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", SHORT);
    let holder = a.actor();
    let (status, granted) = a.claim("job", &holder);
    assert_eq!(status, 201, "{granted}");
    let token = &granted["generation"];
    lab.cut("a");
    // Each thread asks with no pause, so that some request falls into that tick.
    let ask_until_ended = |query: &str| {
        let route = format!("/v1/sessions/fleet/job?generation={token}{query}");
        let began = Instant::now();
        loop {
            assert!(began.elapsed() < patience(), "the claim was never withdrawn");
            let claim = a.get(&route);
            if claim["state"] != "alive" {
                assert_fits(&claim, json!({ "state": "dead", "reason": "withdrawn" }));
                return;
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| ask_until_ended(""));
        scope.spawn(|| ask_until_ended("&wait=ended&timeout=1ms"));
    });
}
