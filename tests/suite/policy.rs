//! Tests the settings that keep a dead session's files (`protected`, `grace`, `reap = false` and
//! `--dry-run`), the command `reap` with which an operator overrides some of them, and reloads of
//! the configuration on SIGHUP.
//!
//! A session's generation is a number that tells it from earlier sessions with the same id.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record. `leave_dead_files` leaves the files of a killed
//! server. `expect_unharmed` asserts that a session is alive, or `indeterminate` for the given
//! reason, and has lost no file.

use std::fs;

use presenced_testkit::wait_until;
use rustix::process::Signal;
use serde_json::json;

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(each_policy_keeps_the_files_and_says_so_once);
    suite.once(grace_runs_out);
    suite.once(a_successor_within_the_grace_keeps_the_files);
    suite.once(a_lasting_doubt_is_stuck_once);
    suite.once(the_operator_overrides_protection_and_doubt_but_not_life);
    suite.once(a_user_can_reap_only_their_own);
    suite.once(a_reload_loses_nothing);
    suite.once(a_reload_applies_before_it_is_reported);
}

fn each_policy_keeps_the_files_and_says_so_once(world: World) {
    for (reason, keys, flags) in [
        ("protected", "protected = ['prot*']", &[][..]),
        ("grace", "grace = '1h'", &[]),
        ("observe-only", "reap = false", &[]),
        ("dry-run", "", &["--dry-run"]),
    ] {
        let server = world.serve(reason);
        let monitor = world.start_with(world.presenced(), &format!("{REG}{keys}"), flags);
        server.kill();
        for kind in ["record", "socket"] {
            let kept = json!({ "type": "kept", "id": reason, "reason": reason, "kind": kind });
            world.expect(kept.clone());
            assert_eq!(monitor.get(&format!("/v1/sessions/reg/{reason}"))["state"], "dead");
            assert_eq!(world.count(kept), 1);
        }
        assert!(world.record(reason).exists() && world.socket(reason).exists());
        world
            .cli(&["explain", &format!("reg/{reason}.json")])
            .says(0, &[&format!("[{reason}]"), "nothing is bound"]);
    }
    let _monitor = world.start(REG);
    world.expect_only("reg", &[]);
    assert_eq!(world.count(json!({ "type": "dead" })), 4);
}

fn grace_runs_out(world: World) {
    let server = world.serve("a");
    let _monitor = world.start(&format!("{REG}grace = '200ms'"));
    server.kill();
    let kept = world.expect(json!({ "type": "kept", "reason": "grace" }));
    assert!(world.expect(json!({ "type": "removed" }))["seq"].as_u64() > kept["seq"].as_u64());
    world.expect_reclaimed("a", "process-exit");
}

fn a_successor_within_the_grace_keeps_the_files(world: World) {
    let first = world.serve_with_pid("a");
    let monitor = world.start(&format!("{REG}grace = '1h'"));
    first.kill();
    let generation = world.expect(json!({ "type": "dead" }))["generation"].clone();
    let second = world.serve_with_pid("a");
    assert_eq!(world.expect_alive("a", &second)["predecessor"], generation);
    world.expect_unharmed(&monitor, "a", None);
}

/// A session that stays indeterminate gets one `stuck` event, even across a restart.
fn a_lasting_doubt_is_stuck_once(world: World) {
    let _server = world.serve("a");
    fs::remove_file(world.socket("a")).unwrap();
    let config = format!("stuck_after = '50ms'\n{REG}");
    let monitor = world.start(&config);
    world.expect(json!({ "type": "stuck", "id": "a", "reason": "endpoint-missing" }));
    monitor.stop();
    world.expect_unharmed(&world.start(&config), "a", Some("endpoint-missing"));
    assert_eq!(world.events("stuck", "a").len(), 1);
}

fn the_operator_overrides_protection_and_doubt_but_not_life(world: World) {
    world.leave_dead_files("main");
    let _live = world.serve("live");
    let mut parent = world.serve_with_pid("outlived");
    let child = parent.fork();
    parent.kill();
    fs::write(world.path("home/seen.json"), json!({ "pid": world.dead_pid() }).to_string())
        .unwrap();
    let observed = "[[registry]]\nname = 'observed'\nrecords = ['@/home/*.json']\nreap = false";
    let _monitor = world.start(&format!("{REG}protected = ['main']\n{observed}"));
    world.cli(&["reap", "reg/live"]).says(1, &["alive"]);
    world.cli(&["reap", "observed/seen"]).says(1, &["reap = false"]);
    world.cli(&["reap", "reg/nope"]).says(1, &["no such session"]);
    world.cli(&["reap", "reg/main"]).says(0, &["reaped reg/main"]);
    world.cli(&["reap", "reg/outlived"]).says(0, &[]);
    let by = json!({ "uid": rustix::process::geteuid().as_raw(), "comm": "presenced" });
    assert_eq!(world.count(json!({ "type": "removed", "origin": "operator", "by": by })), 3);
    world.expect(json!({ "type": "withdrawn", "id": "outlived", "reason": "reaped", "by": by }));
    world.expect_only("reg", &["live.json", "live.sock", "outlived.sock"]);
    child.kill();
    world.expect_only("reg", &["live.json", "live.sock"]);
    assert!(world.events("dead", "outlived").is_empty());
}

fn a_user_can_reap_only_their_own(world: World) {
    world.serve_by(world.actor_of(ALICE), "a").kill();
    let _monitor = world.start(&format!("{REG}protected = ['*']"));
    Ran::of(world.presenced_as(BOB).args(["reap", "reg/a"])).says(1, &["no such session"]);
    assert!(world.record("a").exists());
    Ran::of(world.presenced_as(ALICE).args(["reap", "reg/a"])).says(0, &[]);
    world.expect(json!({ "type": "removed", "kind": "socket", "by": { "uid": ALICE } }));
}

fn a_reload_loses_nothing(world: World) {
    let extra =
        |name: &str| format!("[[registry]]\nname = '{name}'\nrecords = ['@/home/{name}*.json']\n");
    let live = world.serve("live");
    let mut other = world.actor();
    world.leave_dead_files("spared");
    for name in ["old", "new"] {
        other.publish(&world.path(format!("home/{name}.json")), json!({ "pid": other.pid }));
    }
    let monitor = world.start(&format!("{REG}protected = ['spared']\n{}", extra("old")));
    let follower = monitor.open("GET", "/v1/events?since=0&follow=true", "");
    let reload = |config: &str, outcome: &str| {
        world.write_config(config);
        monitor.process.signal(Signal::HUP);
        wait_until(outcome, || monitor.stderr().contains(outcome));
    };
    reload(&format!("{REG}protekted = []"), "protekted");
    assert!(world.record("spared").exists() && monitor.sessions().len() == 2);
    reload(&format!("{REG}{}", extra("new")), "reloaded");
    world.expect_reclaimed("spared", "found-dead");
    world.expect_alive("new", &other);
    world.expect(json!({ "type": "withdrawn", "id": "old", "reason": "unwatched" }));
    assert_eq!(monitor.call("GET", "/v1/sessions?registry=old", "").0, 404);
    live.kill();
    world.expect_reclaimed("live", "process-exit");
    assert_eq!(world.events("alive", "live").len(), 1);
    monitor.stop();
    assert_eq!(follower.collect::<Vec<_>>(), world.log());
}

fn a_reload_applies_before_it_is_reported(world: World) {
    let server = world.serve("a");
    let monitor = world.start(REG);
    let dead_record = json!({ "pid": world.dead_pid() }).to_string();
    // These records give the monitor a backlog. A death is served ahead of that, so the new
    // configuration must be too.
    monitor.process.freeze();
    for n in 0..3000 {
        fs::write(world.record(&n.to_string()), &dead_record).unwrap();
    }
    world.write_config(&format!("{REG}protected = ['a']"));
    monitor.process.signal(Signal::HUP);
    monitor.process.thaw();
    wait_until("the reload", || monitor.stderr().contains("reloaded"));
    server.kill();
    let dead = world.expect(json!({ "type": "dead", "id": "a" }));
    assert_fits(&world.fate_of("record", &dead), json!({ "type": "kept", "reason": "protected" }));
    world.expect_only("reg", &["a.json", "a.sock"]);
}
