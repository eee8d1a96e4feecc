//! Tests what a claim's new holder learns of the last one, in `PRESENCED_PREDECESSOR`.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real `presenced`.

use std::fs;

use serde_json::{Value, json};

use crate::{Suite, claim_queue::contend, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(a_successor_learns_how_the_last_holder_ended);
    suite.once(a_slots_predecessor_is_the_last_holder_of_that_slot);
    suite.once(a_paths_predecessor_is_a_holder_that_may_have_left_work_there);
    suite.once(a_predecessor_is_known_after_its_session_is_forgotten);
}

/// Takes a claim, exits cleanly, and returns what it was told of its predecessor.
fn predecessor(world: &World, arguments: &[&str]) -> Value {
    let mut command = world.presenced();
    command.env("PRESENCED_PREDECESSOR", "of an outer claim").args(["claim", "--wait"]);
    command.args(arguments).args(["--", "sh", "-c", r#"echo "${PRESENCED_PREDECESSOR-null}""#]);
    Ran::of(&mut command).says(0, &[]).lines().remove(0)
}

fn a_successor_learns_how_the_last_holder_ended(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start("");
    assert_eq!(predecessor(&world, &["job", "--meta", "1"]), Value::Null);
    assert_fits(&predecessor(&world, &["job"]), json!({ "outcome": "clean", "meta": 1 }));
    world.cli(&["claim", "job", "--meta", "2", "--", "false"]).says(1, &[]);
    assert_fits(&predecessor(&world, &["job"]), json!({ "outcome": "failed", "meta": 2 }));

    let holder = contend(&world, &monitor, "holder", &["job", "--meta", "3"]);
    let generation = monitor.get("/v1/sessions/local/job")["generation"].take();
    holder.kill();
    let killed = json!({ "generation": generation, "reason": "process-exit", "outcome": "killed" });
    assert_fits(&predecessor(&world, &["job"]), killed);

    // Its later death says nothing of the work that it did under the claim.
    let holder = contend(&world, &monitor, "holder", &["job", "--meta", "4"]);
    world.cli(&["release", "job"]).says(0, &[]);
    holder.kill();
    world.expect(json!({ "type": "exited", "pid": holder.pid }));
    let released = json!({ "reason": "withdrawn", "outcome": null, "meta": 4 });
    assert_fits(&predecessor(&world, &["job"]), released);
}

fn a_slots_predecessor_is_the_last_holder_of_that_slot(world: World) {
    let monitor = world.start("");
    let [first, _second] = ["0", "1"]
        .map(|meta| contend(&world, &monitor, meta, &["job", "--slots", "2", "--meta", meta]));
    assert_eq!(monitor.get("/v1/sessions/local/job")["predecessor"], Value::Null);
    first.kill();
    assert_fits(
        &predecessor(&world, &["job", "--slots", "2"]),
        json!({ "outcome": "killed", "meta": 0 }),
    );
}

fn a_paths_predecessor_is_a_holder_that_may_have_left_work_there(world: World) {
    let monitor = world.start("");
    let meta_before = |path| predecessor(&world, &["--path", path, "--meta", "0"])["meta"].take();
    let hold = |path, meta| contend(&world, &monitor, "holder", &["--path", path, "--meta", meta]);
    hold("app", "1").kill();
    assert_eq!([meta_before("app/a"), meta_before("app/b"), meta_before("app/a")], [1, 1, 0]);
    assert_eq!(meta_before("apple"), Value::Null);

    hold("lib/a", "2").kill();
    let _released = hold("lib/b", "3");
    world.cli(&["release", "--path", "lib/b"]).says(0, &[]);
    assert_eq!([meta_before("lib"), meta_before("lib"), meta_before("lib/a")], [2, 0, 0]);

    // A crash is not told again to anyone who comes after one that has dealt with all of it.
    hold("src/a/deep", "4").kill();
    assert_eq!([meta_before("src/a"), meta_before("src")], [4, 0]);
    hold("doc", "5").kill();
    let agent = world.actor();
    let take = |path| {
        let arguments =
            ["claim", "--path", path, "--wait", "--json", "--pid", &agent.pid.to_string()];
        world.cli(&arguments).lines()[0]["last_holder"]["meta"].clone()
    };
    assert_eq!([take("doc"), take("doc/a")], [json!(5), Value::Null]);
}

fn a_predecessor_is_known_after_its_session_is_forgotten(world: World) {
    let monitor = world.start("");
    let holder = contend(&world, &monitor, "holder", &["job", "--meta", "1"]);
    holder.kill();
    world.expect(json!({ "type": "dead", "outcome": "killed" }));
    monitor.stop();
    // Each start rewrites the file. Dropping the sessions from it stands for ten minutes passing.
    world.start("").stop();
    let path = world.state().join("sessions.jsonl");
    let text = fs::read_to_string(&path).unwrap();
    let rest: String =
        text.split_inclusive('\n').filter(|it| !it.starts_with("{\"row\"")).collect();
    fs::write(&path, rest).unwrap();

    let monitor = world.start("");
    assert_eq!(monitor.call("GET", "/v1/sessions/local/job", "").0, 404);
    assert_fits(&predecessor(&world, &["job"]), json!({ "outcome": "killed", "meta": 1 }));
}
