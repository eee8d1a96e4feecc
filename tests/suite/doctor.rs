//! Tests `presenced doctor`, which checks the host and a configuration without removing anything.
//! It must name each mistake with a remedy, and show neither a record's content nor another user's
//! files.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. `leave_dead_files` leaves the files of a killed server.

use std::fs;

use presenced_testkit::as_user;
use serde_json::json;

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(each_finding_has_a_remedy);
    suite.once(files_that_cannot_be_read_are_named);
    suite.once(an_id_that_paths_share_is_named);
    suite.once(a_key_that_can_have_no_effect_is_named);
    suite.once(a_mistake_that_shows_only_across_the_records_is_named);
    suite.once(a_key_that_would_remove_too_much_is_refused);
    suite.once(a_user_is_told_only_of_their_own_files);
    suite.once(wsl2_is_told_from_a_container);
}

fn doctor(world: &World, config: &str) -> Ran {
    world.configure(config);
    world.cli(&["doctor", "--config", "config.toml"])
}

fn each_finding_has_a_remedy(world: World) {
    world.leave_dead_files("a");
    world.configure(&format!("{REG}[[registry]]\nname = 'typo'\nrecords = ['@/rge/*.json']"));
    let arguments = ["doctor", "--config", "config.toml"];
    world.cli(&arguments).says(
        0,
        &[
            "ok    pidfd: works",
            "*.json matches 1",
            "rge/*.json matches nothing",
            "cannot reach the monitor",
        ],
    );
    let findings = world.cli(&[&arguments[..], &["--json"]].concat()).lines().remove(0);
    for finding in findings.as_array().unwrap() {
        assert!(finding["subject"].is_string() && finding["finding"].is_string(), "{finding}");
        assert_eq!(finding["remedy"].is_string(), finding["level"] != "ok", "{finding}");
    }
    world.expect_only("reg", &["a.json", "a.sock"]);
    world.configure("nonsense = 1");
    world.cli(&arguments).says(2, &["fail  configuration", "nonsense"]);
}

fn files_that_cannot_be_read_are_named(world: World) {
    fs::write(world.path("reg/postmaster.pid"), "42\n/SECRET\n").unwrap();
    let said = doctor(&world, PIDFILES).says(
        0,
        &["*.pid matches 1, but none can be read as a session", "postmaster.pid: not a pidfile"],
    );
    assert!(!said.out.contains("ok    registry") && !said.out.contains("SECRET"), "{}", said.out);
    for n in 0..7 {
        fs::write(world.path(format!("reg/{n}\x1b.pid")), "").unwrap();
    }
    fs::write(world.path("reg/well.pid"), "42").unwrap();
    let phrases = ["matches 9, of which 1 can be read", "8 unreadable", "and 3 more"];
    assert!(!doctor(&world, PIDFILES).says(0, &phrases).out.contains('\x1b'));
}

fn an_id_that_paths_share_is_named(world: World) {
    for service in ["web", "db"] {
        fs::write(world.shared_dir(&format!("reg/{service}")).join("app.pid"), "42").unwrap();
    }
    let config = PIDFILES.replace("*.pid", "*/app.pid");
    doctor(&world, &config).says(0, &["the id `app` is shared by 2 paths", "db/app.pid", "{dir}"]);
    assert!(!doctor(&world, &format!("{config}id = '{{dir}}'")).out.contains("warn  registry"));
}

fn a_key_that_can_have_no_effect_is_named(world: World) {
    fs::write(world.record("a"), json!({ "pid": 42, "task": 1 }).to_string()).unwrap();
    for (config, finding) in [
        (
            format!("{SOCKETS}start_time = '/start'"),
            "`start_time` has no effect: the registry has no",
        ),
        (format!("{PIDFILES}match = {{ '/a' = [1] }}"), "`match` has no effect: a pidfile holds"),
        (format!("{REG}pattern = 'a'"), "`pattern` has no effect: it needs `format"),
        (format!("{REG}reap = false\ngrace = '1s'"), "`grace` has no effect: `reap = false`"),
        (
            format!("{REG}fields = {{ task = '/tsak' }}"),
            "`fields` has no effect: no record has `/tsak`",
        ),
    ] {
        assert_eq!(doctor(&world, &config).says(0, &[finding]).out.matches("no effect").count(), 1);
    }
}

fn a_mistake_that_shows_only_across_the_records_is_named(world: World) {
    fs::write(world.shared_dir("reg/a").join("lock"), "elsewhere:42").unwrap();
    fs::write(world.path("reg/a/data.db"), "").unwrap();
    let text = |group: &str| {
        let keys = format!("format = 'text'\npattern = '(?<{group}>.+):(?<pid>.+)'\n");
        format!("[[registry]]\nname = 'reg'\nrecords = ['@/reg/*/lock']\n{keys}")
    };
    for (config, finding) in [
        (text("hostname"), "the group `hostname` of `pattern` has no effect"),
        (text("hostname") + "host = '/hostname'", "every record names another host"),
        (text("id") + "endpoint = '{stem}.sokc'", "no record's `endpoint` exists"),
        (text("id") + "lock_directory = true", "reg/a/data.db"),
    ] {
        doctor(&world, &config).says(0, &[finding]);
    }
}

fn a_key_that_would_remove_too_much_is_refused(world: World) {
    let text = PIDFILES.replace("'pidfile'", "'text'\npattern = '(?<pid>.+)'");
    for (config, cause) in [
        (format!("{PIDFILES}endpoint = '~/{{stem}}.sock'"), "must be a plain path"),
        (format!("{PIDFILES}endpoint = '$XDG_RUNTIME_DIR/a.sock'"), "must be a plain path"),
        (format!("{PIDFILES}endpoint = 'unix:/run/a.sock'"), "must be a plain path"),
        (format!("{text}host = '/hostname'"), "`/hostname` names no group"),
        (format!("{REG}id = 'dir'"), "or the template `{dir}`"),
    ] {
        doctor(&world, &config).says(2, &[cause]);
    }
}

fn a_user_is_told_only_of_their_own_files(world: World) {
    need_root();
    fs::write(world.path("reg/roots.pid"), "").unwrap();
    as_user(ALICE, || fs::write(world.path("reg/hers.pid"), "").unwrap());
    world.configure(PIDFILES);
    let said = Ran::of(world.presenced_as(ALICE).args(["doctor", "--config", "config.toml"]));
    assert!(!said.says(0, &["hers.pid"]).out.contains("roots.pid"));
}

/// A WSL2 distribution has a pid namespace of its own, as a container does. Only the kernel's
/// release name differs, so the test mounts a file over that.
fn wsl2_is_told_from_a_container(world: World) {
    need_root();
    world.configure(REG);
    let contained = |world: &World, command: &str| {
        let mut unshare = world.program(need_program("unshare"));
        unshare.args(["--pid", "--fork", "--mount-proc", "sh", "-c"]).arg(format!(
            "mount --bind release /proc/sys/kernel/osrelease && ./presenced {command}"
        ));
        Ran::of(&mut unshare)
    };
    world.public_binary();
    world.unshare_mounts();
    fs::write(world.path("release"), "6.12.0-amd64\n").unwrap();
    contained(&world, "doctor --config config.toml").says(0, &["warn  container"]);
    fs::write(world.path("release"), "6.6.87.2-microsoft-standard-WSL2\n").unwrap();
    contained(&world, "doctor --config config.toml")
        .says(0, &["warn  WSL2", "`assume_local = true`"]);
    contained(&world, "discover reg").says(0, &["`assume_local = true`", "WSL2 distribution"]);
}
