//! Tests how a record's writer is known: by a pid in the record or its path, and by its host, its boot and
//! its pid namespace. A record whose writer may be out of sight must stay.
//!
//! `REG` configures a registry of the records `reg/ID.json`, and `PIDFILES` one of `reg/ID.pid`.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime},
};

use libc::{CLONE_NEWNS, CLONE_NEWPID};
use presenced_testkit::{Actor, Op, actor::Process, mounts, wait_until};
use serde_json::{Value, json};

use crate::{Suite, containers::container, host::overwrite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(a_pid_can_be_in_the_path_alone);
    suite.once(the_environment_outranks_a_pid_in_the_path);
    suite.once(a_record_that_gains_its_holders_pid_is_the_same_session);
    suite.once(another_boot_proves_a_death_only_if_it_was_this_hosts);
    suite.once(a_shared_state_directory_knows_each_hosts_boots_apart);
    suite.once(another_machines_record_stays);
    suite.once(on_a_network_filesystem_a_machine_id_counts_only_with_the_owner);
    suite.once(a_namespace_tells_two_pid_1s_apart);
    suite.once(a_namespace_that_was_never_here_may_be_another_kernels);
    suite.once(a_monitor_in_a_container_can_judge_its_own_namespace);
    suite.each_source(EXIT, a_containers_pidfile_goes_with_the_last_that_could_write_it);
    suite.once(a_host_can_have_other_names);
    suite.once(doctor_suggests_no_alias_from_another_domain);
    suite.once(owners_that_keep_exiting_at_once_draw_a_warning);
    suite.once(jupyters_pid_may_be_another_programs_after_a_reboot);
}

pub const OUR_MACHINE: &str = "0123456789abcdef0123456789abcdef";
pub const OTHER_MACHINE: &str = "fedcba9876543210fedcba9876543210";
pub const OTHER_BOOT: &str = "4b80c1de-0000-4000-8000-00000000000a";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub fn boot_id() -> String {
    fs::read_to_string(BOOT_ID).unwrap().trim().to_owned()
}

pub fn pid_namespace_of(process: &Process) -> u64 {
    fs::metadata(format!("/proc/{}/ns/pid", process.pid)).unwrap().ino()
}

/// Gives the host this machine id, in the test's own mount namespace.
pub fn set_machine_id(world: &mut World, id: &str) {
    let file = Path::new("/etc/machine-id");
    if !file.exists() {
        skip("machine-id", "there is no /etc/machine-id to mount over");
    }
    world.unshare_mounts();
    overwrite(world, file, &format!("{id}\n"));
}

/// Makes it seem, in the test's own mount namespace, that the host has booted again.
fn set_boot_id(world: &mut World, id: &str) {
    world.unshare_mounts();
    overwrite(world, BOOT_ID.as_ref(), &format!("{id}\n"));
}

fn write(world: &World, id: &str, record: Value) {
    fs::write(world.record(id), record.to_string()).unwrap();
}

fn a_pid_can_be_in_the_path_alone(world: World) {
    let keys = "[[registry]]\nname = 'reg'\nrecords = ['@/reg/.in_use/*']\nformat = 'none'\n";
    let owner = world.actor();
    let dir = world.shared_dir("reg/.in_use");
    let [id, dead] = [owner.pid, world.dead_pid()].map(|pid| pid.to_string());
    fs::write(dir.join(&id), "").unwrap();
    fs::write(dir.join(&dead), vec![0; 300_000]).unwrap();
    fs::write(dir.join("README"), "").unwrap();
    let _monitor = world.start(&format!("{keys}path_pattern = '/(?<pid>\\d+)$'"));
    world.expect_alive(&id, &owner);
    world.expect_only("reg/.in_use", &[&id, "README"]);
    assert!(
        !world.cli(&["doctor", "--config", "config.toml"]).says(0, &[]).out.contains("no effect")
    );
    owner.kill();
    world.expect_only("reg/.in_use", &["README"]);

    world.configure(keys);
    world.cli(&["sweep", "--config", "config.toml"]).says(2, &["needs a `path_pattern`"]);
}

fn the_environment_outranks_a_pid_in_the_path(world: World) {
    let id = format!("job-{}", world.dead_pid());
    let owner = Process::spawn(world.program("sleep").arg("600").env("PRESENCED_TEST_JOB", &id));
    write(&world, &id, json!({}));
    let keys = "owner_env = 'PRESENCED_TEST_JOB'\npath_pattern = '-(?<pid>\\d+)\\.json$'";
    let monitor = world.start(&format!("{REG}{keys}"));
    assert_eq!(world.expect_unharmed(&monitor, &id, None)["pid"], owner.pid);
}

fn a_record_that_gains_its_holders_pid_is_the_same_session(world: World) {
    let mut owner = world.actor();
    let id = owner.pid.to_string();
    owner.listen(&world.socket(&id));
    owner.publish(&world.record(&id), json!({ "endpoint": world.socket(&id) }));
    let monitor = world.start(REG);
    let generation = world.expect_alive(&id, &owner)["generation"].take();
    monitor.stop();
    let monitor = world.start(&format!("{REG}path_pattern = '/(?<pid>\\d+)\\.json$'"));
    assert_eq!(world.expect_unharmed(&monitor, &id, None)["generation"], generation);
}

fn another_boot_proves_a_death_only_if_it_was_this_hosts(mut world: World) {
    let config = format!("{REG}start_time = '/start'\nboot_id = '/boot'");
    let this_boot = boot_id();
    set_boot_id(&mut world, OTHER_BOOT);
    mounts::rename_host("one").unwrap();
    world.start(&config).stop();
    set_boot_id(&mut world, &this_boot);

    // This process has the pid and the start time of every record, so only the boot can tell them apart.
    let mut twin = world.actor();
    let ticks = twin.run(Op::StartTime);
    let unknown_boot = OTHER_BOOT.replace('a', "b");
    for (name, boot) in [("this", &*this_boot), ("earlier", OTHER_BOOT), ("unknown", &unknown_boot)]
    {
        write(&world, name, json!({ "pid": twin.pid, "start": ticks, "boot": boot }));
        write(
            &world,
            &format!("{name}2"),
            json!({ "pid": twin.pid, "start": format!("{boot}:{ticks}") }),
        );
    }
    write(&world, "garbled", json!({ "pid": world.dead_pid(), "boot": "yesterday" }));
    // A sweep has no state directory, and so knows of no earlier boot.
    world
        .cli(&["sweep", "--config", "config.toml"])
        .says(0, &["2 alive, 4 indet", "/boot is not a boot id"]);

    let monitor = world.start(&config);
    for suffix in ["", "2"] {
        world.expect_unharmed(&monitor, &format!("this{suffix}"), None);
        world.expect_reclaimed(&format!("earlier{suffix}"), "found-dead");
    }
    twin.kill();
    for suffix in ["", "2"] {
        world.expect_reclaimed(&format!("this{suffix}"), "process-exit");
        world.expect_unharmed(&monitor, &format!("unknown{suffix}"), Some("other-host"));
    }
}

fn a_shared_state_directory_knows_each_hosts_boots_apart(mut world: World) {
    let config = format!("{REG}boot_id = '/boot'");
    let this_boot = boot_id();
    set_boot_id(&mut world, OTHER_BOOT);
    mounts::rename_host("one").unwrap();
    world.start(&config).stop();
    set_boot_id(&mut world, &this_boot);
    mounts::rename_host("two").unwrap();
    write(&world, "a", json!({ "pid": world.dead_pid(), "boot": OTHER_BOOT }));
    world.expect_unharmed(&world.start(&config), "a", Some("other-host"));
}

fn another_machines_record_stays(mut world: World) {
    set_machine_id(&mut world, OUR_MACHINE);
    let pid = world.dead_pid();
    write(&world, "ours", json!({ "pid": pid, "machine": OUR_MACHINE.to_uppercase() + "\r\n" }));
    write(&world, "theirs", json!({ "pid": pid, "machine": format!("linux:{OTHER_MACHINE}:x") }));
    write(&world, "blank", json!({ "pid": pid, "machine": "" }));
    let monitor = world.start(&format!("{REG}machine_id = '/machine'"));
    world.expect_reclaimed("ours", "found-dead");
    for id in ["theirs", "blank"] {
        world.expect_unharmed(&monitor, id, Some("other-host"));
    }
}

fn on_a_network_filesystem_a_machine_id_counts_only_with_the_owner(mut world: World) {
    let backing = world.shared_dir("backing");
    let _server = world.bindfs(&backing, &world.path("reg"), &[]);
    set_machine_id(&mut world, OUR_MACHINE);
    let mut owner = world.actor();
    let start = owner.run(Op::StartTime);
    write(&world, "here", json!({ "pid": owner.pid, "start": start, "machine": OUR_MACHINE }));
    // A host that was cloned from the same image has been up for longer, and has a process with this pid.
    let later = start + 100_000_000;
    write(&world, "clone", json!({ "pid": owner.pid, "start": later, "machine": OUR_MACHINE }));
    write(
        &world,
        "booted",
        json!({ "pid": world.dead_pid(), "start": format!("{}:5", boot_id()) }),
    );
    let monitor = world.start(&format!("{REG}machine_id = '/machine'\nstart_time = '/start'"));
    world.expect_reclaimed("booted", "found-dead");
    world.expect_unharmed(&monitor, "here", None);
    owner.kill();
    world.expect_reclaimed("here", "process-exit");
    world.expect_unharmed(&monitor, "clone", Some("network-filesystem"));
}

fn a_namespace_tells_two_pid_1s_apart(world: World) {
    let monitor = world.start(&format!("{REG}pid_namespace = '/ns'"));
    let (first, _runtime) = container(&world);
    let (second, _runtime) = container(&world);
    write(&world, "first", json!({ "pid": 1, "ns": pid_namespace_of(&first) }));
    write(
        &world,
        "second",
        json!({ "pid": 1, "ns": format!("pid:[{}]", pid_namespace_of(&second)) }),
    );
    world.expect_alive("first", &first);
    world.expect_alive("second", &second);
    first.kill();
    world.expect_reclaimed("first", "process-exit");
    world.expect_unharmed(&monitor, "second", None);

    // A process of the host has this pid, but none in the container, which still runs.
    write(&world, "gone", json!({ "pid": std::process::id(), "ns": pid_namespace_of(&second) }));
    world.expect_reclaimed("gone", "found-dead");
}

fn a_namespace_that_was_never_here_may_be_another_kernels(world: World) {
    let pid = world.dead_pid();
    write(&world, "anywhere", json!({ "pid": pid, "ns": 7 }));
    write(&world, "here", json!({ "pid": pid, "ns": 7, "boot": boot_id() }));
    let monitor = world.start(&format!("{REG}pid_namespace = '/ns'\nboot_id = '/boot'"));
    world.expect_reclaimed("here", "found-dead");
    world.expect_unharmed(&monitor, "anywhere", Some("pid-invisible"));
}

fn a_monitor_in_a_container_can_judge_its_own_namespace(world: World) {
    need_root();
    world.configure(&format!("{REG}pid_namespace = '/ns'"));
    write(&world, "outside", json!({ "pid": 999, "ns": pid_namespace_of(&world.actor()) }));
    let script = r#"echo "{\"pid\":999,\"ns\":\"$(readlink /proc/self/ns/pid)\"}" >reg/inside.json
        exec "$0" sweep --config config.toml"#;
    let mut unshare = world.program(need_program("unshare"));
    unshare
        .args(["--pid", "--fork", "--mount-proc", "sh", "-c", script])
        .arg(world.public_binary());
    Ran::of(&mut unshare).says(0, &["dead reg/inside", "outside.json  pid-invisible"]);
    world.expect_only("reg", &["outside.json"]);
}

fn a_containers_pidfile_goes_with_the_last_that_could_write_it(mut world: World) {
    // Other tests' containers have a pid 1, and one that is exiting cannot be ruled out as a writer.
    // None of them has this pid.
    let on_host = world.actor();
    let pid = on_host.pid;
    let contain = |world: &World| -> (Actor, [Actor; 2]) {
        let mut runtime = world.actor();
        let mut init = runtime.contain(CLONE_NEWPID | CLONE_NEWNS);
        (init.fork_as(pid).unwrap(), [init, runtime])
    };
    // Only the containers that start after this mount have the volume.
    world.unshare_mounts();
    let (_stranger, _container) = contain(&world);
    world.mount("tmpfs", "volume", &world.path("reg"), c"mode=777");
    let monitor = world.start(&format!("{PIDFILES}containers = true"));
    let pidfile = world.path("reg/app.pid");

    let (mut app, _container) = contain(&world);
    app.publish(&pidfile, format!("{pid}\n"));
    world.expect_alive("app", &app);
    app.kill();
    world.expect_gone(std::slice::from_ref(&pidfile));

    let (mut app, _container) = contain(&world);
    let (sidecar, _container) = contain(&world);
    app.publish(&pidfile, format!("{pid}\n"));
    world.expect_unharmed(&monitor, "app", Some("pid-ambiguous"));
    let (_newcomer, _container) = contain(&world);
    sidecar.kill();
    world.expect_unharmed(&monitor, "app", Some("pid-ambiguous"));
    app.kill();
    world.expect_gone(&[pidfile]);
}

fn a_host_can_have_other_names(world: World) {
    let config = format!("{REG}host = '/host'\n");
    write(&world, "a", json!({ "pid": world.dead_pid(), "host": "127.0.0.1" }));
    write(&world, "b", json!({ "pid": world.dead_pid(), "host": "192.0.2.7" }));
    world.configure(&config);
    world
        .cli(&["doctor", "--config", "config.toml"])
        .says(0, &[r#"`host_aliases = ["127.0.0.1"]`"#]);
    let monitor = world.start(&format!("{config}host_aliases = ['127.0.0.1']"));
    world.expect_reclaimed("a", "found-dead");
    world.expect_unharmed(&monitor, "b", Some("other-host"));
    assert!(
        !world
            .cli(&["doctor", "--config", "config.toml"])
            .says(0, &[])
            .out
            .contains("host_aliases")
    );
}

fn doctor_suggests_no_alias_from_another_domain(world: World) {
    world.unshare_mounts();
    mounts::rename_host("web1.east").unwrap();
    for host in ["web1", "web1.west"] {
        write(&world, host, json!({ "pid": world.dead_pid(), "host": host }));
    }
    world.configure(&format!("{REG}host = '/host'"));
    world.cli(&["doctor", "--config", "config.toml"]).says(0, &[r#"`host_aliases = ["web1"]`"#]);
}

fn owners_that_keep_exiting_at_once_draw_a_warning(world: World) {
    const WARNING: &str = "died just after they wrote their records";
    let monitor = world.start(PIDFILES);
    let doctor = || world.cli(&["doctor", "--config", "config.toml"]).says(0, &[]).out;
    assert!(!doctor().contains(WARNING));
    wait_until("the warning", || {
        Ran::of(world.program("sh").args(["-c", "echo $$ >reg/.new; mv reg/.new reg/job.pid"]))
            .says(0, &[]);
        world.expect_gone(&[world.path("reg/job.pid")]);
        monitor.stderr().contains(WARNING)
    });
    assert!(world.count(json!({ "type": "removed" })) >= 2 && doctor().contains(WARNING));
    world.cli(&["status"]).says(0, &["warning in reg: the last"]);
}

fn jupyters_pid_may_be_another_programs_after_a_reboot(world: World) {
    let mut stranger = world.actor();
    let mut server = world.actor();
    stranger.run(Op::Name("cupsd".into()));
    server.run(Op::Name("jupyter-lab".into()));
    for (id, pid) in [("jpserver-1", stranger.pid), ("jpserver-2", server.pid)] {
        write(&world, id, json!({ "pid": pid }));
        let yesterday = SystemTime::now() - Duration::from_secs(86_400);
        fs::File::open(world.record(id)).unwrap().set_modified(yesterday).unwrap();
    }
    let monitor =
        world.start("[[registry]]\npreset = 'jupyter'\nname = 'reg'\nrecords = ['@/reg/*.json']");
    world.expect_reclaimed("jpserver-1", "found-dead");
    world.expect_unharmed(&monitor, "jpserver-2", Some("pid-reused"));
}
