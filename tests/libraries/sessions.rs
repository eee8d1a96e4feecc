//! The scenarios about finding the monitor, asking it about sessions, and the errors of both.

use std::{fs, path::Path};

use presenced_testkit::{Monitor, suite::Suite, wait_until, world::*};
use serde_json::json;

use crate::{driver::Driver, in_each_language, install::Language};

pub fn register(suite: &mut Suite) {
    in_each_language(suite, it_lists_and_looks_up_sessions);
    in_each_language(suite, an_error_names_its_cause);
    in_each_language(suite, it_finds_the_socket_as_the_command_does);
}

fn it_lists_and_looks_up_sessions(world: World, language: Language) {
    let _monitor = world.start(&format!("{REG}tree = true"));
    let mut driver = Driver::start(&world, language);
    assert_eq!(driver.call("whoami", json!({})), json!(null));
    let id = "a b%2F?é";
    let mut owner = world.announce(id);
    world.expect_alive(id, &owner);
    let child = owner.fork();
    fs::write(world.record("self"), json!({ "pid": driver.process.pid }).to_string()).unwrap();

    assert_eq!(driver.call("whoami", json!({})), "self");
    assert_eq!(driver.call("sessions", json!({})), json!([id, "self"]));
    assert_eq!(driver.call("processes", json!({ "id": id })), json!([owner.pid, child.pid]));
    let session = driver.call("session", json!({ "registry": "reg", "id": id }));
    assert_eq!(session, json!({ "state": "alive", "pid": owner.pid }));

    let waiting = driver.begin("wait", json!({ "id": id }));
    owner.kill();
    assert_eq!(driver.value(waiting), "dead");
}

fn an_error_names_its_cause(world: World, language: Language) {
    let mut driver = Driver::start(&world, language);
    let calls = [
        ("sessions", json!({})),
        ("follow", json!({})),
        ("claim", json!({ "name": "a", "wait": true })),
    ];
    for (op, arguments) in calls {
        let error = driver.fail(op, arguments, "unreachable", "Is `presenced run` running?");
        assert!(error["message"].as_str().unwrap().contains(world.api().to_str().unwrap()));
    }
    let _monitor = world.start(REG);
    let refusals = [
        ("session", json!({ "registry": "reg", "id": "a" }), "unknown-session", "session"),
        ("session", json!({ "registry": "x", "id": "a" }), "unknown-registry", "reg"),
        ("claim", json!({ "name": "a", "slots": 2000 }), "bad-request", "`slots`"),
        ("claim", json!({ "name": "a", "meta": "m".repeat(5000) }), "too-large", "`meta`"),
    ];
    for (op, arguments, code, message) in refusals {
        assert_eq!(driver.fail(op, arguments, "refused", message)["code"], code);
    }
}

fn it_finds_the_socket_as_the_command_does(mut world: World, language: Language) {
    let driver = language.driver(&world);
    let setpriv = need_program("setpriv");
    world.mount("tmpfs", "tmpfs", Path::new("/run"), c"mode=755");
    // Each monitor has one session, whose id says where that monitor listens.
    let places = [
        ("system", "/run/presenced/presenced.sock".into()),
        ("runtime", world.path("runtime/presenced/presenced.sock")),
        ("state", world.path("state/presenced/presenced.sock")),
        ("home", world.path("home/.local/state/presenced/presenced.sock")),
    ];
    let owner = world.actor_of(ALICE);
    let _monitors = places.each_ref().map(|(name, socket)| {
        let other = World::new(Mode::All, EITHER);
        other.write_config(REG);
        fs::write(other.record(name), json!({ "pid": owner.pid }).to_string()).unwrap();
        std::os::unix::fs::chown(other.record(name), Some(ALICE), None).unwrap();
        fs::create_dir_all(socket.parent().unwrap()).unwrap();
        let monitor =
            Monitor::launch(&other, other.presenced(), &["--socket", socket.to_str().unwrap()]);
        wait_until("the monitor", || {
            socket.exists() && other.count(json!({ "type": "alive" })) == 1
        });
        (monitor, other)
    });

    let [runtime, state, missing] = ["runtime", "state", "missing"].map(|name| world.path(name));
    let cases: [(&[(&str, &Path)], &str); 6] = [
        (&[("PRESENCED_SOCKET", &places[2].1), ("XDG_RUNTIME_DIR", &runtime)], "state"),
        (&[("XDG_RUNTIME_DIR", &runtime), ("XDG_STATE_HOME", &state)], "runtime"),
        (&[("XDG_RUNTIME_DIR", &missing)], "system"),
        (&[("XDG_STATE_HOME", &state)], "state"),
        (&[("XDG_RUNTIME_DIR", Path::new("runtime"))], "home"),
        (&[], "home"),
    ];
    for (variables, expected) in cases {
        // The user keeps the right to read any file, since the interpreter may be in root's home.
        let as_user = |program: &std::ffi::OsStr| {
            let mut command = world.program(&setpriv);
            command.args(["--reuid", &ALICE.to_string(), "--inh-caps=+dac_read_search"]);
            command.arg("--ambient-caps=+dac_read_search").arg(program);
            command.env_remove("PRESENCED_SOCKET").envs(variables.iter().copied());
            command
        };
        let listed = Ran::of(as_user(world.public_binary().as_os_str()).args(["list", "--json"]));
        assert!(listed.out.contains(&format!(r#""id":"{expected}""#)), "{variables:?}: {listed:?}");
        let mut library = Driver::of_command(as_user(driver.get_program()).args(driver.get_args()));
        assert_eq!(library.call("sessions", json!({})), json!([expected]), "{variables:?}");
    }
}
