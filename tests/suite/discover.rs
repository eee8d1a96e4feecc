//! Tests the commands that help a new user to a configuration: `discover`, `presets` and
//! `--preset`.
//!
//! `discover` searches the host for stale files and prints a configuration. That must be safe to
//! use as it is, so most tests pass it to `sweep`. `private_host` gives a test its own /tmp and
//! /run.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
    process::Stdio,
};

use presenced_testkit::{actor::Process, as_user, wait_until};
use serde_json::json;

use crate::{Suite, host::*, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(what_it_prints_removes_the_files_of_the_killed_and_no_others);
    suite.once(it_finds_a_presets_records_in_any_project);
    suite.once(other_dead_sockets_are_only_observed);
    suite.once(other_records_whose_owners_are_gone_are_only_observed);
    suite.once(a_user_is_shown_only_their_own);
    suite.once(the_walk_is_bounded_and_follows_no_link);
    suite.once(a_hung_filesystem_is_not_entered);
    suite.once(no_name_can_add_to_the_configuration);
    suite.once(with_nothing_to_watch_run_and_doctor_point_to_it);
    suite.once(a_printed_preset_is_a_configuration);
}

/// Runs `discover`, and writes what it prints to the configuration file.
fn discover(world: &World, dirs: &[&str]) -> Ran {
    let ran = world.cli(&[&["discover"], dirs].concat()).says(0, &[]);
    fs::write(world.path("config.toml"), &ran.out).unwrap();
    ran
}

fn sweep(world: &World) -> Ran {
    world.cli(&["sweep", "--config", "config.toml"])
}

fn what_it_prints_removes_the_files_of_the_killed_and_no_others(world: World) {
    let [nvim, xvfb, chromium] = ["nvim", "Xvfb", "chromium"].map(need_program);
    let world = private_host(world);
    let files = || BTreeSet::from_iter(files_named(&["nvim.", "X70", "X71", "Singleton"]));
    // This starts Neovim, an X server and Chromium, and waits until there are `count` files in all.
    let start = |display: &str, profile: &str, count| {
        let profile = format!("--user-data-dir={}", world.path(profile).display());
        let browser = [&HEADLESS[..], &[&profile]].concat();
        let commands =
            [(&nvim, &["--headless", "--clean"][..]), (&xvfb, &[display]), (&chromium, &browser)];
        let started = commands.map(|(program, arguments)| {
            Process::spawn(logged_in(&world, program).args(arguments).stderr(Stdio::null()))
        });
        wait_until("their files", || files().len() == count);
        started
    };
    let _live = start(":70", "home/.config/chromium", 8);
    let files_of_the_living = files();
    for process in &start(":71", "home/profiles/work", 16) {
        process.kill();
    }
    // The killed browser's children keep its socket for a moment. The living browser's socket is
    // counted twice, since a link also leads to it.
    wait_until("the children of the killed", || {
        let sockets = files().into_iter().filter(|file| file.ends_with("SingletonSocket"));
        sockets.filter(|it| std::os::unix::net::UnixStream::connect(it).is_ok()).count() == 2
    });

    // In a pid namespace of its own, it cannot see this machine's agent tools.
    let mut unshare = world.program(need_program("unshare"));
    unshare.args(["--pid", "--fork", "--mount-proc"]).arg(world.public_binary()).arg("discover");
    let found =
        Ran::of(&mut unshare).says(0, &["2 sockets (1 dead)", "profiles/work/SingletonLock"]);
    fs::write(world.path("config.toml"), &found.out).unwrap();
    let presets: Vec<_> = found.out.lines().filter_map(|it| it.strip_prefix("preset = ")).collect();
    assert_eq!(presets, ["\"chromium\"", "\"neovim\"", "\"x11\""], "{}", found.out);
    assert_eq!((found.out.matches("[[registry]]").count(), files().len()), (3, 16));
    let narrow =
        world.cli(&["discover", "home/profiles"]).says(0, &["work/SingletonLock", "sockets = []"]);
    assert!(!narrow.out.contains("Left out"), "{}", narrow.out);
    sweep(&world).says(0, &["6 sessions (3 alive, 3 dead"]);
    assert_eq!(files(), files_of_the_living);
}

fn it_finds_a_presets_records_in_any_project(world: World) {
    let live = world.actor();
    for (dir, pid) in
        [("src/a/.gjc/state/sdk", world.dead_pid()), ("src/[b]/.gjc/state/chat/sdk", live.pid)]
    {
        let record = json!({ "version": 1, "sessionId": pid, "pid": pid, "url": "ws://", "token": "SECRET" });
        fs::write(world.shared_dir(dir).join("s.json"), record.to_string()).unwrap();
    }
    fs::write(world.shared_dir("src/c/.gjc/state/sdk").join("broker.json"), "{}").unwrap();
    let found = discover(&world, &["src"]).says(0, &["gajae-code's sessions", "Found 2 records"]);
    assert!(!found.out.contains("SECRET") && !found.out.contains("src/c"), "{}", found.out);
    sweep(&world).says(0, &["(1 alive, 1 dead", "kept: 1 file (1 grace)"]);
    fs::write(world.path("config.toml"), found.out + "grace = '0s'").unwrap();
    sweep(&world).says(0, &["removed: 1 file"]);
    world.expect_only("src/a/.gjc/state/sdk", &[]);
}

fn other_dead_sockets_are_only_observed(world: World) {
    let mut dead = vec![world.shared_dir("data/app").join("worker.12")];
    dead.extend(
        ["a", "b", "c"].map(|hash| world.shared_dir(&format!("data/rsp/{hash}")).join("rsp.sock")),
    );
    for socket in &dead {
        dead_socket(socket);
    }
    dead_socket(&world.shared_dir("data/tmux-0").join("default"));
    let _live = listener(&world.shared_dir("data/well").join("a.sock"));
    let changed = || dead.iter().map(|it| it.metadata().unwrap().ctime_nsec()).collect::<Vec<_>>();
    let before = changed();
    let found = discover(&world, &["data"]).says(
        0,
        &[
            "Found 1 dead socket",
            "app/worker.[0-9]*\"",
            "Found 3 dead sockets",
            "default, which tmux deals with",
            "rsp/*/rsp.sock",
            "{dir}",
        ],
    );
    assert!(!found.out.contains("well"), "{}", found.out);
    sweep(&world).says(0, &["kept: 4 files (4 observe-only)"]);
    assert_eq!(changed(), before);
    fs::write(world.path("config.toml"), found.out.replace("\nreap = false", "")).unwrap();
    sweep(&world).says(0, &["removed: 4 files"]);
}

fn other_records_whose_owners_are_gone_are_only_observed(world: World) {
    let live = world.actor();
    let write = |name: &str, content: String| {
        let (dir, name) = name.rsplit_once('/').unwrap();
        fs::write(world.shared_dir(&format!("data/{dir}")).join(name), content).unwrap();
    };
    write("workers/a.json", json!({ "pid": world.dead_pid(), "token": "SECRET" }).to_string());
    write("workers/b.json", json!({ "pid": live.pid }).to_string());
    write("workers/settings.json", "{}".into());
    for service in ["x", "y", "z"] {
        write(&format!("services/{service}/app.pid"), format!("\"{}\"\r\n", world.dead_pid()));
    }
    write("well/a.pid", live.pid.to_string());
    write("docs/count.json", world.dead_pid().to_string());
    let expected =
        ["1 JSON record with no", "workers/*.json", "3 pidfiles with no", "services/*/app.pid"];
    let found = discover(&world, &["data"]).says(0, &expected);
    assert!(found.out.matches("[[registry]]").count() == 2 && !found.out.contains("SECRET"));
    sweep(&world)
        .says(0, &["(1 alive, 4 dead)", "kept: 4 files (4 observe-only)", "unreadable: 0"]);
}

fn a_user_is_shown_only_their_own(world: World) {
    need_root();
    for (uid, name) in [(ALICE, "alices"), (BOB, "bobs")] {
        let dir = world.shared_dir(&format!("data/{name}"));
        let record = json!({ "pid": world.dead_pid() });
        as_user(uid, || {
            dead_socket(&dir.join("a.sock"));
            fs::write(dir.join("jpserver-1.json"), record.to_string()).unwrap();
        });
        fs::set_permissions(
            dir.join("a.sock"),
            std::os::unix::fs::PermissionsExt::from_mode(0o777),
        )
        .unwrap();
    }
    let hers = Ran::of(world.presenced_as(ALICE).args(["discover", "data"]));
    assert!(!hers.says(0, &["alices/*.sock", "alices/jpserver-"]).out.contains("bobs"));
    discover(&world, &["data"]).says(0, &["alices/*.sock", "bobs/*.sock", "Found 2 records"]);
}

fn the_walk_is_bounded_and_follows_no_link(world: World) {
    dead_socket(&world.shared_dir(&format!("data/{}", "d/".repeat(9))).join("deep.sock"));
    dead_socket(&world.shared_dir("outside").join("a.sock"));
    symlink(world.path("outside"), world.path("data/link")).unwrap();
    symlink(world.path("data"), world.path("data/loop")).unwrap();
    discover(&world, &["data"])
        .says(0, &["found no preset's files", "more than 8 directories deep"]);
    discover(&world, &["data/d"]).says(0, &["deep.sock"]);
    world.cli(&["discover", "absent"]).says(2, &["absent: No such file"]);
    world.cli(&["discover", "config.toml"]).says(2, &["Not a directory"]);
}

fn a_hung_filesystem_is_not_entered(mut world: World) {
    dead_socket(&world.shared_dir("data/well").join("a.sock"));
    let _hung = world.hang("data/hung", 0);
    discover(&world, &["data"]).says(0, &["well/*.sock"]);
}

fn no_name_can_add_to_the_configuration(world: World) {
    let names = ["a\nreap = true", "\x1b[2J", "quote\"'", "{x,y}*", "**"];
    let sockets: Vec<PathBuf> =
        names.iter().map(|name| world.shared_dir(&format!("data/{name}")).join(name)).collect();
    for socket in &sockets {
        dead_socket(socket);
    }
    let found = discover(&world, &["data"]).says(0, &["whose path is not plain text"]);
    assert!(!found.out.contains('\x1b') && !found.out.contains("\nreap = true"), "{}", found.out);
    sweep(&world).says(0, &["kept: 3 files (3 observe-only)"]);
    assert!(sockets.iter().all(|socket| Path::exists(socket)));
}

fn with_nothing_to_watch_run_and_doctor_point_to_it(world: World) {
    for (dir, suggests_discover) in [("absent", true), ("reg", false)] {
        let monitor = world.start(&REG.replace("@/reg", &format!("@/{dir}")));
        let doctor = world.cli(&["doctor", "--config", "config.toml"]).out;
        monitor.stop();
        let said = fs::read_to_string(world.path("monitor.log")).unwrap();
        for text in [doctor, said] {
            assert_eq!(text.contains("`presenced discover`"), suggests_discover, "{text}");
        }
        fs::remove_file(world.path("monitor.log")).unwrap();
    }
}

fn a_printed_preset_is_a_configuration(world: World) {
    let world = private_host(world);
    world.cli(&["presets"]).says(0, &["PRESET", "neovim", "postgres", "(observe only)"]);
    world.cli(&["presets", "vim"]).says(2, &["unknown preset `vim`: there are agents, chromium"]);
    world.cli(&["sweep", "--preset", "instar"]).says(2, &["--preset instar", "needs `records`"]);
    let make_dead_files = || {
        dead_socket("/run/user/0/nvim.1.0".as_ref());
        fs::write("/tmp/.X5-lock", format!("{:>10}\n", world.dead_pid())).unwrap();
    };
    make_dead_files();
    let printed = ["neovim", "x11"].map(|name| world.cli(&["presets", name]).says(0, &[]).out);
    fs::write(world.path("config.toml"), printed.concat()).unwrap();
    sweep(&world).says(0, &["removed: 2 files"]);
    make_dead_files();
    world.cli(&["sweep", "--preset", "neovim", "--preset", "x11"]).says(0, &["removed: 2 files"]);
    world
        .cli(&["sweep", "--config", "config.toml", "--preset", "x11"])
        .says(2, &["two registries"]);
}
