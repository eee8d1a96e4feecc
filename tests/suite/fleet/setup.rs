//! Tests of setting a fleet up: what an operator is told when a part is missing or wrong.
//!
//! Each test builds a `Lab` (lab.rs): a real etcd with the given number of members, and hosts on a
//! private network. A host runs a monitor and the `presenced-fleet` daemon, and setting either to
//! `None` kills it. `LONG` gives the length of its lease in etcd. `announce` starts a process that
//! has a session on a host.

use std::fs;

use presenced_testkit::fleet::FLEET_USER;
use rustix::process::Signal;

use super::lab::*;
use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(a_bad_argument_is_refused_with_its_cause);
    suite.once(it_names_what_it_waits_for);
    suite.once(keys_of_a_later_format_are_left_alone);
    suite.once(a_new_host_with_a_lost_ones_name_forgets_its_sessions);
    suite.once(a_host_that_reboots_within_its_lease_waits_it_out);
}

fn a_bad_argument_is_refused_with_its_cause(world: World) {
    for (arguments, cause) in [
        ("", "--etcd"),
        ("--etcd=https://localhost:1", "needs --cacert"),
        ("--etcd=https://localhost:1 --cacert=none.pem", "cannot read none.pem"),
        ("--etcd=localhost:1,", "cannot use etcd at ``"),
        ("--etcd=localhost:1 --cert=a", "--key"),
        ("--etcd=localhost:1 --user=a", "--password-file"),
        ("--etcd=localhost:1 --user=a --password-file=none", "cannot read none"),
        ("--etcd=localhost:1 --user=a --password-file=/dev/null", "/dev/null has no password"),
        ("--etcd=localhost:1 --ttl=1500ms", "2 or more whole seconds"),
        ("--etcd=localhost:1 --host=a/b", "letters, digits"),
    ] {
        let mut command = world.program(binary());
        Ran::of(command.arg("--state-dir=state").args(arguments.split_whitespace()))
            .says(2, &[cause]);
    }
    world
        .cli(&["--fleet", "list"])
        .says(3, &["run/fleet: No such file", "Is `presenced-fleet` running?"]);
}

fn it_names_what_it_waits_for(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.unstarted("a", LONG);
    let config = fs::read_to_string(a.path("config.toml")).unwrap();
    a.monitor = None;
    lab.members[0].process = None;
    a.launch();
    a.expect_logged("cannot reach etcd at http://10.0.0.1:2379: Connection refused");
    a.run(&["list"]).says(3, &["cannot reach etcd"]);
    lab.members[0].restart();
    a.expect_logged("cannot use the monitor at");
    // This drops the first line, which lets the daemon's user read all sessions as an observer.
    a.configure(config.split_once('\n').unwrap().1);
    a.restart_monitor();
    a.expect_logged(&format!("uid {FLEET_USER} is not among the `observers`"));
    a.run(&["claim", "job", "--", "true"]).says(3, &["not among the `observers`"]);
    a.configure(&config);
    a.monitor.as_ref().unwrap().process.signal(Signal::HUP);
    a.await_joined();
    assert!(a.fleet_log().lines().count() < 20, "{}", a.fleet_log());

    let again = ["--etcd=10.0.0.1:2379", "--state-dir=run/fleet-state"];
    Ran::of(a.program(binary()).args(again)).says(1, &["another presenced-fleet is using it"]);
    a.daemon.as_ref().unwrap().signal(Signal::TERM);
    assert_eq!(a.daemon.as_mut().unwrap().exit_code(), Some(0));
    assert!(!a.fleet_socket().exists());
}

fn keys_of_a_later_format_are_left_alone(world: World) {
    let mut lab = Lab::new(world, 1);
    lab.etcdctl("put /presenced/format 2");
    let mut a = lab.unstarted("a", LONG);
    a.launch();
    assert_eq!(a.daemon.as_mut().unwrap().exit_code(), Some(1));
    a.expect_logged("have format 2, and this release reads 1");
    assert_eq!(lab.etcdctl("get --prefix /").trim(), "/presenced/format\n2");
    lab.host("a", &["--prefix", "/other/"]);
    assert_eq!(lab.etcdctl("get --print-value-only /other/format").trim(), "1");
}

fn a_new_host_with_a_lost_ones_name_forgets_its_sessions(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut old = lab.host("a", LONG);
    let _agent = old.announce("x");
    let holder = old.actor();
    old.expect_state("x", "alive");
    old.claim("job", &holder);
    old.daemon = None;
    lab.revoke_lease_of("a");
    let new = lab.host("a", LONG);
    assert_eq!(types(&new.events("id=x")), ["alive", "indeterminate", "forgotten"]);
    assert_eq!(new.claim("job", &new.actor()).0, 201);
}

fn a_host_that_reboots_within_its_lease_waits_it_out(world: World) {
    let mut lab = Lab::new(world, 1);
    let mut a = lab.host("a", LONG);
    a.daemon = None;
    // Replacing the file with a copy changes its inode, so the host registers as it would after a
    // reboot.
    let file = a.path("run/fleet-state/installation");
    let copy = a.path("copy");
    fs::copy(&file, &copy).and_then(|_| fs::rename(&copy, &file)).unwrap();
    std::os::unix::fs::chown(file, Some(FLEET_USER), None).unwrap();
    a.launch();
    a.expect_logged("last boot");
    lab.revoke_lease_of("a");
    a.await_joined();
}
