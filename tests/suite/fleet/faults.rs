//! Tests the fleet through failures of the network, of hosts and of etcd's members. A session on a
//! host that cannot be reached must be `indeterminate` and never dead, and a claim must never have
//! two holders. `lab.cut` disconnects a host or a member, and `lab.heal` connects it again.
//!
//! Each test builds a `Lab` (lab.rs): a real etcd with the given number of members, and hosts on a
//! private network. A host runs a monitor and the `presenced-fleet` daemon, and setting either to
//! `None` kills it. `LONG` and `SHORT` give the length of its lease in etcd. `announce` starts a
//! process that has a session on a host. A `Recorder` notes what subscribers and the contenders for
//! the claim `fleet/job` are told, and `judge` checks that against what the test killed.

use std::{fs, process::Stdio};

use presenced_testkit::{Actor, actor::Process, wait_until};
use serde_json::json;

use super::{lab::*, recorder::Recorder};
use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(a_partition_makes_sessions_indeterminate_until_it_heals);
    suite.once(a_lost_host_loses_its_claims_and_is_forgotten_once);
    suite.once(a_lost_leader_of_etcd_loses_nothing);
    suite.once(with_no_quorum_every_host_refuses_and_nothing_dies);
    suite.once(compaction_under_a_watcher_is_a_410_and_a_true_picture);
    suite.once(a_host_whose_lease_is_revoked_takes_another);
    suite.once(a_second_host_with_one_name_is_refused);
    suite.once(a_host_whose_monitor_is_silent_is_unreachable);
    suite.once(a_paused_host_learns_on_waking_that_its_claim_has_gone);
    suite.once(the_largest_metas_hold_up_no_host_and_no_loss);
    suite.once(with_a_full_etcd_no_host_vouches_for_the_dead);
    suite.once(random_faults_keep_the_guarantees);
}

/// Starts a process on `a` that holds the claim, and one on `b` that stands by.
fn contest(recorder: &Recorder, a: &Machine, b: &Machine) -> (Actor, Actor) {
    let holder = recorder.contender(a);
    assert_eq!(recorder.holder(0), holder.pid);
    (holder, recorder.contender(b))
}

/// Starts two sessions on the host `on`, and waits until `seen_from` shows them.
fn announce(ids: [&str; 2], on: &Machine, seen_from: &Machine) -> [Actor; 2] {
    ids.map(|id| {
        let actor = on.announce(id);
        seen_from.expect_state(id, "alive");
        actor
    })
}

fn expect_unreachable(id: &str, host: &Machine) {
    host.expect(
        &format!("reg/{id}"),
        json!({ "state": "indeterminate", "reason": "host-unreachable" }),
    );
}

fn a_partition_makes_sessions_indeterminate_until_it_heals(world: World) {
    let mut lab = Lab::new(world, 3);
    let a = lab.host("a", SHORT);
    let b = lab.host("b", LONG);
    let recorder = Recorder::of(&[&a, &b]);
    let [_survivor, doomed] = announce(["survivor", "doomed"], &a, &b);
    let (_holder, standby) = contest(&recorder, &a, &b);
    let mut waiter = Process::spawn(a.cli(&["wait", "fleet/job"]).stdout(Stdio::null()));
    let mut stream = a.open("GET", "/v1/events?follow=true&registry=fleet", "").unwrap();
    // The test counts lease renewals to give `wait` time to send its request.
    let renewals = || lab.members.iter().map(|member| member.requests().0).sum::<u64>();
    let before = renewals();
    wait_until("`wait` to have begun", || renewals() > before + 2);
    lab.cut("a");
    recorder.kill(&doomed);
    wait_until("its own monitor to remove its record", || !a.record("doomed").exists());
    let _newcomer = a.announce("newcomer");

    assert_eq!(recorder.holder(1), standby.pid);
    assert!(recorder.records().histories["a"].iter().any(|event| event["reason"] == "lease-lost"));
    assert_fits(&stream.next().unwrap(), json!({ "type": "withdrawn", "reason": "lease-lost" }));
    assert_eq!((stream.next(), waiter.exit_code()), (None, Some(0)));
    for id in ["survivor", "doomed"] {
        expect_unreachable(id, &b);
    }
    b.run(&["check", "reg/survivor"]).says(3, &["host-unreachable"]);
    b.run(&["check", "reg/newcomer", "--host", "a"]).says(3, &["a is unreachable"]);
    b.run(&["status"]).says(0, &["no, for "]);
    for route in ["sessions", "sessions/reg/survivor", "sessions/fleet/job", "events"] {
        assert_eq!(a.call("GET", &format!("/v1/{route}"), "").0, 503, "{route}");
    }
    a.run(&["list"]).says(3, &["cannot reach etcd at http://10.0.0."]);

    lab.heal("a");
    for id in ["survivor", "newcomer"] {
        b.expect_state(id, "alive");
    }
    assert_eq!(types(&b.events("id=doomed")), ["alive", "indeterminate", "dead", "removed"]);
    assert_eq!(types(&b.events("id=survivor")), ["alive", "indeterminate", "alive"]);
    a.expect("fleet/job", json!({ "host": "b" }));
    recorder.judge(&[&b, &a]);
}

fn a_lost_host_loses_its_claims_and_is_forgotten_once(world: World) {
    let mut lab = Lab::new(world, 3);
    let forgetful = [LONG, &["--forget-after", "3s"]].concat();
    let mut a = lab.host("a", SHORT);
    let b = lab.host("b", &forgetful);
    let c = lab.host("c", &forgetful);
    let recorder = Recorder::of(&[&b, &c]);
    let _agents = announce(["x", "y"], &a, &b);
    let (holder, standby) = contest(&recorder, &a, &b);
    let mut waiter = Process::spawn(c.cli(&["wait", "reg/x"]).stderr(Stdio::null()));
    lab.cut("a");
    a.daemon = None;
    a.monitor = None;
    recorder.kill(&holder);
    assert_eq!(recorder.holder(1), standby.pid);
    c.expect("reg/x", json!({ "error": "unknown-session" }));
    assert_eq!(waiter.exit_code(), Some(3));
    c.run(&["check", "reg/x", "--host", "a"]).says(3, &["a is unreachable"]);
    assert_eq!(types(&c.events("id=x")), ["alive", "indeterminate", "forgotten"]);
    let own: Vec<_> =
        c.events("host=a").into_iter().filter(|event| event["id"].is_null()).collect();
    assert_eq!(types(&own), ["unreachable", "forgotten"]);
    assert!(!lab.etcdctl("get --prefix --keys-only /presenced/").contains("/a"));

    lab.heal("a");
    a.restart_monitor();
    a.launch();
    for id in ["x", "y"] {
        c.expect_state(id, "alive");
    }
    recorder.judge(&[&b, &c]);
}

fn a_lost_leader_of_etcd_loses_nothing(world: World) {
    let mut lab = Lab::new(world, 3);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let recorder = Recorder::of(&[&a, &b]);
    let agents = announce(["x", "y"], &a, &b);
    let _contest = contest(&recorder, &a, &b);
    // etcd's leader is killed in the first round, and cut off in the second.
    for (is_killed, agent, id) in [(true, &agents[0], "x"), (false, &agents[1], "y")] {
        let leader = lab.leader();
        if is_killed {
            lab.members[leader].process = None
        } else {
            lab.cut(&format!("m{leader}"))
        }
        recorder.kill(agent);
        for host in [&a, &b] {
            host.expect(&format!("reg/{id}"), json!({ "outcome": "killed" }));
        }
        if is_killed {
            lab.members[leader].restart()
        } else {
            lab.heal(&format!("m{leader}"))
        }
        wait_until("the member", || lab.members[leader].is_healthy());
    }
    recorder.judge(&[&a, &b]);
    assert_eq!(types(&b.events("type=unreachable,withdrawn,gap")), [""; 0]);
    assert_eq!(recorder.records().holdings.len(), 1);
}

fn with_no_quorum_every_host_refuses_and_nothing_dies(world: World) {
    let mut lab = Lab::new(world, 3);
    let a = lab.host("a", SHORT);
    let b = lab.host("b", SHORT);
    let recorder = Recorder::of(&[&a, &b]);
    let [_survivor, doomed] = announce(["survivor", "doomed"], &a, &b);
    let _contest = contest(&recorder, &a, &b);
    lab.members[0].process = None;
    lab.members[1].process = None;
    a.await_cut_off();
    b.await_cut_off();
    wait_until("the holder to be told", || recorder.records().holdings[0].told.is_some());
    assert_eq!(b.claim("other", &b.actor()).0, 503);
    recorder.kill(&doomed);
    wait_until("its own monitor to remove its record", || !a.record("doomed").exists());
    assert_eq!(recorder.records().holdings.len(), 1);

    lab.members[0].restart();
    recorder.holder(1);
    b.expect("reg/doomed", json!({ "outcome": "killed" }));
    b.expect_state("survivor", "alive");
    recorder.judge(&[&a, &b]);
}

fn compaction_under_a_watcher_is_a_410_and_a_true_picture(world: World) {
    let mut lab = Lab::new(world, 3);
    let a = lab.host("a", LONG);
    let b = lab.host("b", SHORT);
    let recorder = Recorder::of(&[&a, &b]);
    let [_survivor, doomed] = announce(["survivor", "doomed"], &a, &b);
    wait_until("the subscriber", || recorder.records().histories["b"].len() == 2);
    lab.cut("b");
    b.await_cut_off();
    recorder.kill(&doomed);
    let _newcomers = announce(["x", "y"], &a, &a);
    lab.compact();
    lab.heal("b");
    wait_until("a 410", || recorder.records().gaps.contains("b"));
    b.await_joined();
    assert_eq!(b.get("/v1/sessions")["sessions"], a.get("/v1/sessions")["sessions"]);
    assert_eq!(b.get("/v1/status")["hosts"]["a"]["alive"], 3);
    recorder.judge(&[&a, &b]);
    assert!(!recorder.records().gaps.contains("a"));
}

fn a_host_whose_lease_is_revoked_takes_another(world: World) {
    let mut lab = Lab::new(world, 3);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let recorder = Recorder::of(&[&a, &b]);
    let [_survivor, doomed] = announce(["survivor", "doomed"], &a, &b);
    let _contest = contest(&recorder, &a, &b);
    for _ in 0..3 {
        lab.revoke_lease_of("a");
        wait_until("a new lease", || lab.key("leases/a")["count"] == 1);
    }
    recorder.kill(&doomed);
    b.expect_state("doomed", "dead");
    b.expect_state("survivor", "alive");
    b.expect("fleet/job", json!({ "state": "alive" }));
    recorder.judge(&[&a, &b]);
}

fn a_second_host_with_one_name_is_refused(world: World) {
    let mut lab = Lab::new(world, 3);
    let a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    let recorder = Recorder::of(&[&a, &b]);
    let _agents = announce(["x", "y"], &a, &b);
    let _contest = contest(&recorder, &a, &b);
    let mut namesake = lab.unstarted("a", LONG);
    let _theirs = namesake.announce("theirs");
    // In the second round the new host has a copy of the first one's identity file, as a cloned
    // disk would.
    for is_clone in [false, true] {
        let installation = |host: &Machine| host.path("run/fleet-state/installation");
        if is_clone {
            fs::copy(installation(&a), installation(&namesake)).unwrap();
        }
        namesake.launch();
        assert_eq!(namesake.daemon.as_mut().unwrap().exit_code(), Some(1));
    }
    assert_eq!(namesake.fleet_log().matches("another host is in the fleet as `a`").count(), 2);
    assert_eq!(types(&b.events("")), ["alive"; 3]);
    recorder.judge(&[&a, &b]);
}

fn a_host_whose_monitor_is_silent_is_unreachable(world: World) {
    let mut lab = Lab::new(world, 3);
    let a = lab.host("a", SHORT);
    let b = lab.host("b", LONG);
    let recorder = Recorder::of(&[&a, &b]);
    let _agents = announce(["x", "y"], &a, &b);
    let (_holder, standby) = contest(&recorder, &a, &b);
    let monitor = &a.monitor.as_ref().unwrap().process;
    monitor.freeze();
    for host in [&a, &b] {
        expect_unreachable("x", host);
    }
    assert_eq!(recorder.holder(1), standby.pid);
    a.run(&["status"]).says(0, &["this host is not publishing: cannot use the monitor"]);
    monitor.thaw();
    b.expect_state("x", "alive");
    recorder.judge(&[&a, &b]);
}

fn a_paused_host_learns_on_waking_that_its_claim_has_gone(world: World) {
    let mut lab = Lab::new(world, 3);
    let a = lab.host("a", SHORT);
    let b = lab.host("b", LONG);
    let holder = a.actor();
    let next = b.actor();
    let old = a.claim("job", &holder).1["generation"].as_u64().unwrap();
    a.daemon.as_ref().unwrap().freeze();
    wait_until("the claim to pass on", || b.claim("job", &next).0 == 201);
    a.daemon.as_ref().unwrap().thaw();
    assert_ne!(
        a.call("GET", &format!("/v1/sessions/fleet/job?generation={old}"), "").1["state"],
        "alive"
    );
    a.await_joined();
    let (status, refusal) = a.claim("job", &holder);
    assert!(status == 409 && refusal["holder"]["generation"].as_u64() > Some(old), "{refusal}");
    assert_eq!(types(&a.events("id=job")), ["alive", "withdrawn", "alive"]);
    a.run(&["wait", "fleet/job", "--generation", &old.to_string()]).says(0, &["withdrawn"]);
}

fn the_largest_metas_hold_up_no_host_and_no_loss(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.host("a", LONG);
    let b = lab.host("b", LONG);
    // Each of these characters is stored as a six-byte escape.
    let holder = a.actor();
    let meta = "\u{7f}".repeat(4000);
    let bare = json!({ "pid": holder.pid });
    let large = json!({ "pid": holder.pid, "meta": meta });
    let claim_locally = |host: &Machine, body: &serde_json::Value| {
        for route in (0..100).map(|n| format!("/v1/sessions/local/{n}")) {
            assert!(host.monitor.as_ref().unwrap().call("PUT", &route, &body.to_string()).0 < 300);
        }
    };
    claim_locally(&a, &bare);
    for n in 0..100 {
        assert_eq!(a.call("PUT", &format!("/v1/sessions/fleet/{n}"), &large.to_string()).0, 201);
    }
    a.daemon = None;
    claim_locally(&a, &large);
    a.launch();
    a.await_joined();
    b.expect("local/99", json!({ "meta": meta }));
    a.daemon = None;
    lab.revoke_lease_of("a");
    wait_until("the claims to end", || b.get("/v1/status")["registries"]["fleet"]["dead"] == 100);
}

fn with_a_full_etcd_no_host_vouches_for_the_dead(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", SHORT);
    let b = lab.host("b", LONG);
    let recorder = Recorder::of(&[&a, &b]);
    let [_survivor, doomed] = announce(["survivor", "doomed"], &a, &b);
    lab.fill();
    recorder.kill(&doomed);
    for host in [&a, &b] {
        host.await_cut_off();
        host.run(&["check", "reg/doomed"]).says(3, &["etcd refuses", "space exceeded"]);
    }
    lab.etcdctl("alarm disarm");
    b.expect_state("doomed", "dead");
    b.expect_state("survivor", "alive");
    recorder.judge(&[&a, &b]);
}

/// Set FLEET_SEED to get another sequence of faults.
fn random_faults_keep_the_guarantees(world: World) {
    let mut rng =
        fastrand::Rng::with_seed(std::env::var("FLEET_SEED").map_or(1, |n| n.parse().unwrap()));
    let mut lab = Lab::new(world, 3);
    let mut hosts = ["a", "b", "c"].map(|name| lab.host(name, SHORT));
    let recorder = Recorder::of(&hosts.each_ref());
    let mut contenders: Vec<_> = hosts.iter().map(|host| recorder.contender(host)).collect();
    let mut living = Vec::new();
    let mut killed = Vec::new();
    let mut faults: Vec<_> = (0..10).collect();
    rng.shuffle(&mut faults);
    for (round, fault) in faults.into_iter().enumerate() {
        let index = rng.usize(..3);
        let id = format!("s{round}");
        let name = hosts[index].name.clone();
        let witness = (index + 1) % 3;
        let agents = announce([&id, &format!("{id}k")], &hosts[index], &hosts[witness]);
        match fault % 5 {
            0 => lab.cut(&name),
            1 => hosts[index].launch(),
            2 => hosts[index].restart_monitor(),
            3 => lab.members[index].restart(),
            _ => lab.cut(&format!("m{index}")),
        }
        recorder.kill(&agents[1]);
        if rng.bool() {
            let host = rng.usize(..3);
            recorder
                .kill(&std::mem::replace(&mut contenders[host], recorder.contender(&hosts[host])));
        }
        if fault == 0 {
            expect_unreachable(&id, &hosts[witness]);
        }
        lab.heal(&name);
        hosts[witness].expect_state(&format!("{id}k"), "dead");
        lab.heal(&format!("m{index}"));
        wait_until("etcd", || lab.members.iter().all(|member| member.is_healthy()));
        killed.push(format!("{id}k"));
        living.push((id, agents));
    }
    for host in &hosts {
        for (id, _) in &living {
            host.expect_state(id, "alive");
        }
        for id in &killed {
            host.expect_state(id, "dead");
        }
        host.expect("fleet/job", json!({ "state": "alive" }));
    }
    recorder.judge(&hosts.each_ref());
}
