//! Tests claims on paths. Such a claim excludes other claimants from the path, and from all above and
//! below it.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real `presenced`.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink},
};

use serde_json::json;

use crate::{
    Suite,
    claim_queue::{contend, expect_ran, pids_of},
    world::*,
};

pub fn register(suite: &mut Suite) {
    suite.once(every_way_to_name_a_held_path_is_refused);
    suite.once(a_waiter_for_a_directory_is_not_starved_by_claims_below_it);
    suite.once(a_holder_may_claim_below_its_path_whoever_waits);
    suite.once(a_name_that_looks_like_a_path_is_only_a_name);
    suite.once(a_path_that_cannot_be_claimed_is_named);
}

fn try_path(world: &World, path: &str) -> Ran {
    world.cli(&["claim", "--path", path, "--", "true"])
}

fn every_way_to_name_a_held_path_is_refused(world: World) {
    fs::create_dir_all(world.path("app/src")).unwrap();
    for (link, target) in [("link", "app"), ("deep", "app/src"), ("dangling", "app/new/file")] {
        symlink(target, world.path(link)).unwrap();
    }
    let holder = contend(&world, &world.start(""), "holder", &["--path", "app", "--meta", "7"]);
    // A restart must not turn the path into a mere name.
    let monitor = world.start("");
    let app = world.path("app").canonicalize().unwrap().display().to_string();
    assert_eq!(monitor.get("/v1/claims")["claims"][0]["id"], format!("path:{app}"));

    let refusal = format!("{app} is held by pid {}", holder.pid);
    let long = format!("app/{}", "a-rather-long-name/".repeat(200));
    let spellings = ["app", "app/", "./app//.", "link", "deep/..", "missing/../app", &app];
    for path in spellings.into_iter().chain(["app/web", "link/a/b", "dangling", &long, ".", "/"]) {
        try_path(&world, path).says(1, &[&refusal, "with meta 7"]);
    }
    for path in ["apple", "app.old", "deep/../../other"] {
        try_path(&world, path).says(0, &[]);
    }
    world.cli(&["release", "--path", "link/"]).says(0, &[]);
    try_path(&world, &long).says(0, &[]);
}

fn a_waiter_for_a_directory_is_not_starved_by_claims_below_it(world: World) {
    let monitor = world.start("");
    let first = contend(&world, &monitor, "first", &["--path", "app/a"]);
    let directory = contend(&world, &monitor, "directory", &["--path", "app"]);
    let later = contend(&world, &monitor, "later", &["--path", "app/b"]);
    assert_eq!(pids_of(&monitor, "waiters"), [directory.pid, later.pid]);
    try_path(&world, "app/c")
        .says(1, &[&format!("app/a is held by pid {}", first.pid), "earlier waiter"]);
    expect_ran(&world, &["first"]);
    first.kill();
    expect_ran(&world, &["first", "directory"]);
    directory.kill();
    expect_ran(&world, &["first", "directory", "later"]);
}

fn a_holder_may_claim_below_its_path_whoever_waits(world: World) {
    let monitor = world.start("");
    let agent = world.actor();
    let pid = agent.pid.to_string();
    world.cli(&["claim", "--path", "app", "--pid", &pid]).says(0, &[]);
    let waiter = contend(&world, &monitor, "waiter", &["--path", "app/web"]);
    world.cli(&["claim", "--path", "app/web", "--pid", &pid]).says(0, &[]);
    world.cli(&["release", "--path", "app", "--pid", &pid]).says(0, &[]);
    assert_eq!(pids_of(&monitor, "waiters"), [waiter.pid]);
    agent.kill();
    expect_ran(&world, &["waiter"]);

    // `claim` keeps its pid, so one that runs another is one claimant.
    let presenced = world.presenced().get_program().to_str().unwrap().to_owned();
    let inner = [&presenced, "claim", "--path", "lib/x", "--", "true"];
    Ran::of(world.presenced().args(["claim", "--path", "lib", "--"]).args(inner)).says(0, &[]);
    // A child is another claimant, unless it names the owner. Under a supervisor, that is not its parent.
    let script =
        r#"! "$0" claim --path lib/x -- true && "$0" claim --path lib/x --pid "$PRESENCED_OWNER""#;
    let outer =
        ["claim", "--path", "lib", "--wait", "--supervise", "--", "sh", "-c", script, &presenced];
    world.cli(&outer).says(0, &[]);
}

/// An earlier release let a program choose any name, and such a program must go on working.
fn a_name_that_looks_like_a_path_is_only_a_name(world: World) {
    let monitor = world.start("");
    let _holder = contend(&world, &monitor, "holder", &["path:/a"]);
    world.cli(&["claim", "path:/a/b", "--", "true"]).says(0, &[]);
    let (status, refusal) = monitor.call("PUT", "/v1/sessions/local/path", r#"{"path": "/a/"}"#);
    assert_eq!((status, &refusal["holder"]["id"]), (409, &json!("path:/a")));
}

fn a_path_that_cannot_be_claimed_is_named(world: World) {
    let _monitor = world.start("");
    symlink("loop", world.path("loop")).unwrap();
    try_path(&world, "loop/a").says(2, &["--path loop/a", "os error 40"]);
    try_path(&world, &"a/".repeat(3000)).says(2, &["os error 36"]);
    let mut command = world.presenced();
    command.args(["claim", "--path"]).arg(OsStr::from_bytes(b"caf\xe9")).args(["--", "true"]);
    Ran::of(&mut command).says(2, &["not UTF-8"]);
}
