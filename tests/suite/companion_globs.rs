//! Tests companions that are named by a glob. A match goes with a dead record only if nothing suggests
//! that it is someone else's.
//!
//! `REG` configures a registry of the records `reg/ID.json`. `announce` starts a process with such a record.

use std::{
    fs,
    os::unix::fs::chown,
    time::{Duration, Instant},
};

use presenced_testkit::{Op, sandbox::names_in, wait_until};
use serde_json::json;

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.each_source(EITHER, the_matches_go_with_their_record);
    suite.once(text_from_the_name_is_no_wildcard);
    suite.once(a_match_that_another_session_may_have_stays);
    suite.once(a_match_that_is_newer_than_the_death_stays);
    suite.once(a_restart_does_not_move_the_time_of_death);
    suite.once(two_matches_stay_if_processes_are_out_of_sight);
    suite.once(a_match_that_is_open_or_another_users_stays);
    suite.once(none_goes_if_there_are_too_many);
    suite.once(none_goes_while_a_process_has_the_pid);
    suite.once(a_socket_can_have_them_too);
}

fn config() -> String {
    format!("{REG}companions = ['{{stem}}.*.key']\n")
}

fn touch(world: &World, names: &[&str]) {
    for name in names {
        fs::write(world.path("reg").join(name), "token").unwrap();
    }
}

fn write_dead_record(world: &World, id: &str) {
    fs::write(world.record(id), json!({ "pid": world.dead_pid() }).to_string()).unwrap();
}

fn sweep(world: &World) -> Ran {
    world.configure(&config());
    world.cli(&["sweep", "--config", "config.toml"])
}

fn the_matches_go_with_their_record(world: World) {
    let _monitor = world.start(&config());
    let owner = world.serve_with_pid("a");
    world.expect_alive("a", &owner);
    touch(&world, &["a.1.key", "a.two.key", "a.key", "ab.1.key"]);
    world.cli(&["explain", "reg/a.1.key"]).says(0, &["companion", "is alive"]);
    owner.kill();
    world.expect_only("reg", &["a.key", "ab.1.key"]);
    world.expect(json!({ "type": "removed", "id": "a", "path": world.path("reg/a.two.key") }));
}

fn text_from_the_name_is_no_wildcard(world: World) {
    touch(&world, &["*.1.key", "[a-z].1.key", "\\a.1.key", "a.1.key"]);
    for id in ["*", "[a-z]", "\\a"] {
        write_dead_record(&world, id);
    }
    sweep(&world).says(0, &["3 companion"]);
    world.expect_only("reg", &["a.1.key"]);
}

fn a_match_that_another_session_may_have_stays(world: World) {
    touch(&world, &["a.1.key", "a.live.1.key", "a.unreadable.1.key", "a.unreadable.json"]);
    let _owner = world.announce("a.live");
    write_dead_record(&world, "a");
    sweep(&world).says(0, &["2 in-use"]);
    world.expect_only(
        "reg",
        &["a.live.1.key", "a.live.json", "a.unreadable.1.key", "a.unreadable.json"],
    );
}

fn a_match_that_is_newer_than_the_death_stays(world: World) {
    let _monitor = world.start(&format!("{}protected = ['a']", config()));
    let owner = world.announce("a");
    world.expect_alive("a", &owner);
    touch(&world, &["a.old.key", "a.rewritten.key"]);
    owner.kill();
    world.expect(json!({ "type": "kept", "reason": "protected" }));
    // A file's time can be one tick of the kernel's clock behind, so this waits until it is certainly later.
    let logged = std::time::SystemTime::now();
    presenced_testkit::wait_until("a later time", || {
        touch(&world, &["a.rewritten.key", "a.new.key"]);
        world.path("reg/a.rewritten.key").metadata().unwrap().modified().unwrap() > logged
    });
    world.cli(&["reap", "reg/a"]).says(0, &[]);
    world.expect_only("reg", &["a.new.key", "a.rewritten.key"]);
    world.expect(
        json!({ "type": "kept", "path": world.path("reg/a.new.key"), "reason": "successor" }),
    );
}

fn a_restart_does_not_move_the_time_of_death(world: World) {
    let monitor = world.start(&format!("{}reap = false", config()));
    let owner = world.announce("a");
    world.expect_alive("a", &owner);
    touch(&world, &["a.old.key"]);
    // File times are coarse and events' times are rounded, so both files keep their distance from the death.
    let pass_some_time = || {
        let began = Instant::now();
        wait_until("a later time", || began.elapsed() > Duration::from_millis(50));
    };
    pass_some_time();
    owner.kill();
    world.expect(json!({ "type": "dead", "id": "a" }));
    pass_some_time();
    touch(&world, &["a.new.key"]);
    monitor.stop();
    let _monitor = world.start(&config());
    world.expect(json!({ "type": "kept", "path": world.path("reg/a.new.key") }));
    world.expect_only("reg", &["a.new.key"]);
}

fn two_matches_stay_if_processes_are_out_of_sight(world: World) {
    need_root();
    world.configure(&format!("{}pid_namespace = '/ns'", config()));
    touch(&world, &["one.1.key", "two.1.key", "two.2.key"]);
    let script = r#"echo "{\"pid\":999,\"ns\":\"$(readlink /proc/self/ns/pid)\"}" | tee reg/one.json >reg/two.json
        exec "$0" sweep --config config.toml"#;
    let mut unshare = world.program(need_program("unshare"));
    unshare.args(["--pid", "--fork", "--mount-proc", "sh", "-c", script]);
    Ran::of(unshare.arg(world.public_binary())).says(0, &["2 unverifiable"]);
    world.expect_only("reg", &["two.1.key", "two.2.key"]);
}

fn a_match_that_is_open_or_another_users_stays(world: World) {
    need_root();
    touch(&world, &["a.open.key", "a.alices.key", "a.free.key"]);
    fs::create_dir(world.path("reg/a.dir.key")).unwrap();
    chown(world.path("reg/a.alices.key"), Some(ALICE), None).unwrap();
    let mut reader = world.actor();
    reader.run(Op::OpenToRead(world.path("reg/a.open.key")));
    write_dead_record(&world, "a");
    sweep(&world).says(0, &["1 in-use"]);
    world.expect_only("reg", &["a.alices.key", "a.dir.key", "a.open.key"]);
}

fn none_goes_if_there_are_too_many(world: World) {
    for (id, count) in [("few", 32), ("many", 33)] {
        for number in 0..count {
            touch(&world, &[&format!("{id}.{number}.key")]);
        }
        write_dead_record(&world, id);
    }
    sweep(&world).says(0, &["32 companion", "more than 32 matches"]);
    let left = names_in(&world.path("reg"));
    assert!(left.len() == 33 && left.iter().all(|name| name.starts_with("many.")), "{left:?}");
}

fn none_goes_while_a_process_has_the_pid(world: World) {
    let mut successor = world.actor();
    touch(&world, &["a.1.key"]);
    let record = json!({ "pid": successor.pid, "start": successor.run(Op::StartTime) - 1 });
    fs::write(world.record("a"), record.to_string()).unwrap();
    let _monitor = world.start(&format!("{}start_time = '/start'", config()));
    world.expect(json!({ "type": "kept", "kind": "companion", "reason": "successor" }));
    world.expect_only("reg", &["a.1.key"]);
}

fn a_socket_can_have_them_too(world: World) {
    let _monitor = world.start(&format!("{SOCKETS}socket_companions = ['{{stem}}-*.info']"));
    let mut servers = [world.actor(), world.actor()];
    for (server, id) in servers.iter_mut().zip(["a", "a-b"]) {
        server.listen(&world.socket(id));
        world.expect_alive(id, server);
    }
    touch(&world, &["a-1.info", "a-b-1.info"]);
    servers[0].kill();
    world.expect(json!({ "type": "kept", "kind": "companion", "reason": "in-use" }));
    world.expect_only("reg", &["a-b-1.info", "a-b.sock"]);
}
