//! Tests what an operator sees and can do when etcd is down, full, old or restored, or a host is lost.
//!
//! Each test builds a `Lab` (lab.rs): a real etcd with the given number of members, and hosts on a
//! private network. A host runs a monitor and the `presenced-fleet` daemon, and setting either to
//! `None` kills it. `LONG` and `SHORT` give the length of its lease in etcd.

use std::fs::{self, File};

use presenced_testkit::{as_user, wait_for, wait_until};
use serde_json::json;

use super::lab::*;
use crate::{Suite, world::*};

const ALERTS: &str = include_str!("../../../packaging/fleet/alerts.yml");

pub fn register(suite: &mut Suite) {
    suite.once(status_and_metrics_answer_while_etcd_is_down);
    suite.once(status_and_metrics_answer_while_etcd_is_full);
    suite.once(status_warns_of_a_version_whose_watches_are_faulty);
    suite.once(promtool_accepts_the_metrics_and_the_alert_rules);
    suite.once(root_can_forget_a_lost_host);
    suite.once(after_a_restore_no_token_is_given_again);
    suite.once(the_last_revision_is_warned_of_and_then_refused);
}

fn status_and_metrics_answer_while_etcd_is_down(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.host("a", SHORT);
    a.run(&["metrics"]).says(0, &["_etcd_reachable 1", "_publishing 1"]);
    lab.members[0].process = None;
    // In the second round the daemon has never seen etcd.
    for last_known in ["REACHABLE\na ", "REACHABLE\n\n"] {
        let phrases = ["etcd cannot be used", "not publishing: cannot reach etcd", last_known];
        a.run(&["status"]).says(0, &phrases);
        assert_fits(&a.get("/v1/status?host=b"), json!({ "etcd_reachable": false }));
        let metrics = a.run(&["metrics"]).says(0, &["_etcd_reachable 0", "_publishing 0"]);
        assert!(!metrics.out.contains("host_reachable"));
        a.launch();
        a.await_cut_off();
    }
    lab.members[0].restart();
    a.await_joined();
    assert_fits(&a.get("/v1/status"), json!({ "etcd_reachable": true, "obstacle": null }));
}

fn status_and_metrics_answer_while_etcd_is_full(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let mut b = lab.host("b", LONG);
    lab.fill();
    a.run(&["status"]).says(0, &["etcd is full", "space exceeded"]);
    a.run(&["claim", "job", "--", "true"]).says(3, &["space exceeded"]);
    b.daemon = None;
    lab.revoke_lease_of("b");
    wait_until("the lost host", || a.get("/v1/status")["hosts"]["b"]["reachable"] == false);
    a.run(&["metrics"]).says(0, &["_etcd_full 1", "_etcd_reachable 1", r#"{host="b"} 0"#]);
    lab.etcdctl("alarm disarm");
    wait_until("it to be marked", || a.get("/v1/status")["hosts"]["b"]["lost"].is_string());
    a.await_joined();
    a.run(&["metrics"]).says(0, &["_etcd_full 0", "_publishing 1"]);
}

fn status_warns_of_a_version_whose_watches_are_faulty(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let version = lab.members[0].post("maintenance/status", &json!({}))["version"].take();
    assert_eq!(a.get("/v1/status")["etcd_version"], version);
    let numbers: Vec<u32> = version.as_str().unwrap().split('.').flat_map(str::parse).collect();
    let is_faulty = matches!(numbers[..], [3, 4, ..36] | [3, 5, ..18]);
    assert_eq!(a.run(&["status"]).says(0, &[]).out.contains("warning: etcd 3."), is_faulty);
}

fn promtool_accepts_the_metrics_and_the_alert_rules(world: World) {
    let promtool = need_program("promtool");
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let metrics = a.run(&["metrics"]).says(0, &[]).out;
    fs::write(a.path("metrics"), &metrics).unwrap();
    let input = File::open(a.path("metrics")).unwrap();
    Ran::of(a.program(&promtool).args(["check", "metrics"]).stdin(input)).says(0, &[]);
    fs::write(a.path("alerts.yml"), ALERTS).unwrap();
    Ran::of(a.program(&promtool).args(["check", "rules", "alerts.yml"])).says(0, &["SUCCESS"]);
    let words = ALERTS.split(|c: char| !c.is_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("presenced_fleet_")) {
        assert!(metrics.contains(&format!("# TYPE {name} ")), "no metric is named {name}");
    }
}

fn root_can_forget_a_lost_host(world: World) {
    let mut lab = Lab::new(world, 1);
    let a = lab.host("a", LONG);
    let mut b = lab.host("b", LONG);
    let agent = b.announce("x");
    a.expect_state("x", "alive");
    b.claim("job", &agent);
    a.run(&["forget", "b"]).says(1, &["b is not lost"]);
    a.run(&["forget", "c"]).says(2, &["no host `c`"]);
    Ran::of(a.presenced().args(["forget", "b"])).says(2, &["needs --fleet"]);
    b.daemon = None;
    lab.revoke_lease_of("b");
    a.expect_state("x", "indeterminate");
    assert_eq!(as_user(ALICE, || a.call("DELETE", "/v1/hosts/b", "")).0, 403);
    a.run(&["forget", "b"]).says(0, &[]);
    assert_eq!(types(&a.events("id=x")), ["alive", "indeterminate", "forgotten"]);
    assert!(!a.run(&["metrics"]).out.contains(r#"host="b""#));
    assert!(!lab.etcdctl("get --prefix --keys-only /presenced/").contains("/b"));
    // A host that was forgotten by mistake comes back whole.
    b.launch();
    a.expect_state("x", "alive");
}

fn after_a_restore_no_token_is_given_again(world: World) {
    let mut lab = Lab::new(world, 1);
    let running = lab.host("running", LONG);
    let mut restarted = lab.host("restarted", LONG);
    let take =
        |host: &Machine| host.run(&["claim", "job", "--", "printenv", "PRESENCED_GENERATION"]);
    let take_when_free =
        |host: &Machine| -> u64 { wait_for("the claim", || take(host).out.trim().parse().ok()) };
    lab.etcdctl("snapshot save backup.db");
    let last_token = (0..15).map(|_| take_when_free(&running)).max().unwrap();
    let holder = running.actor();
    wait_until("the claim", || running.claim("held", &holder).0 == 201);
    let token = restarted.expect("fleet/held", json!({ "state": "alive" }))["generation"].take();
    wait_until("the revision to be stored", || {
        let stored = fs::read_to_string(restarted.path("run/fleet-state/revision")).unwrap();
        stored.trim().parse().ok() >= token.as_u64()
    });
    restarted.daemon = None;
    lab.restore("backup.db");
    restarted.launch();

    for host in [&running, &restarted] {
        wait_until("a refusal", || take(host).says(3, &[]).err.contains("etcd has gone back"));
        host.run(&["status"]).says(0, &["warning: etcd has gone back", "tokens would repeat"]);
        host.run(&["metrics"]).says(0, &["_etcd_went_back 1"]);
        host.await_joined();
    }
    // The restored etcd does not have that claim, so its holder must be told.
    running.run(&["wait", "fleet/held", "--generation", &token.to_string()]).says(0, &[]);
    while lab.key("format")["header"]["revision"].as_u64() <= token.as_u64().map(|token| token + 5)
    {
        lab.etcdctl("put /elsewhere x");
    }
    for host in [&running, &restarted] {
        assert!(take_when_free(host) > last_token);
    }
}

fn the_last_revision_is_warned_of_and_then_refused(world: World) {
    let mut lab = Lab::new(world, 1);
    // etcd 3.4.23 cannot be told to skip revisions, so its one key gets a new one in a backup.
    lab.etcdctl("put /elsewhere x");
    lab.etcdctl("snapshot save backup.db");
    let stored_as = |revision: u64| [&revision.to_be_bytes()[..], b"_", &[0; 8]].concat();
    let mut backup = fs::read(lab.world.path("backup.db")).unwrap();
    while let Some(at) = backup.windows(17).position(|bytes| bytes == stored_as(2)) {
        backup[at..at + 17].copy_from_slice(&stored_as(9_007_199_240));
    }
    fs::write(lab.world.path("backup.db"), backup).unwrap();
    lab.restore("backup.db --skip-hash-check");

    let a = lab.host("a", LONG);
    a.run(&["status"]).says(0, &["warning: etcd is past revision 7000000000"]);
    a.run(&["claim", "job", "--", "printenv", "PRESENCED_GENERATION"]).says(0, &["90071992"]);
    let _agents: Vec<_> = (0..20).map(|n| a.announce(&n.to_string())).collect();
    for _ in 0..14 {
        lab.etcdctl("put /elsewhere x");
    }
    for command in [&["list"][..], &["events"], &["claim", "job", "--", "true"]] {
        a.run(command).says(3, &["etcd has reached revision 9007199254", "2^53"]);
    }
    a.run(&["status"]).says(0, &["not publishing: etcd has reached revision"]);
    assert!(a.get("/v1/status")["seq"].as_u64().unwrap() < 1 << 53);
}
