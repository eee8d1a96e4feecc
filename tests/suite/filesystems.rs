//! Tests registries on other filesystems. A local one must work like any other. Where a socket may
//! be in use though it looks dead, as on a network filesystem or in an overlay's upper directory,
//! the session must be `indeterminate`. A filesystem that hangs must stall only its own registry.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `serve` starts one with a socket and a record. `leave_dead_files` leaves the files of a killed
//! server. `expect_unharmed` asserts that a session is alive, or `indeterminate` for the given
//! reason, and has lost no file.
//!
//! `suite.each_source` repeats a test with each source of death reports (eBPF, pidfd, inotify and
//! so on). Its first argument says whether the test's deaths show as an exit or a close.
//! `suite.only` runs a test with just the named source.

use std::{ffi::CString, fs};

use presenced_testkit::Op;
use serde_json::json;

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.each_source(EITHER, tmpfs_is_as_good_as_ext4);
    suite.each_source(EITHER, btrfs_is_as_good_as_ext4);
    suite.each_source(EITHER, overlayfs_is_as_good_as_ext4);
    suite.each_source(EITHER, an_overlays_upper_directory_is_indeterminate);
    suite.once(an_overlay_that_only_a_container_sees_is_noticed);
    suite.each_source(EITHER, a_fuse_registry_is_indeterminate_unless_assumed_local);
    suite.each_source(EITHER, a_hung_filesystem_stalls_only_its_own_registry);
    suite.only(Mode::EbpfExit, a_9p_share_is_indeterminate_unless_assumed_local);
    suite.once(a_filesystem_mounted_later_is_followed);
}

/// Checks that a session that is already dead and one that is killed later both lose their files.
fn lives_and_dies(world: &World) {
    world.leave_dead_files("old");
    let monitor = world.start(REG);
    world.expect_reclaimed("old", "found-dead");
    let server = world.serve("a");
    world.expect_alive("a", &server);
    world.expect_unharmed(&monitor, "a", None);
    server.kill();
    world.expect_reclaimed("a", "process-exit");
}

fn tmpfs_is_as_good_as_ext4(mut world: World) {
    world.mount("tmpfs", "tmpfs", &world.path("reg"), c"");
    lives_and_dies(&world);
}

fn btrfs_is_as_good_as_ext4(mut world: World) {
    let mkfs = need_program("mkfs.btrfs");
    let image = world.path("image");
    let point = world.path("reg");
    world.unshare_mounts();
    fs::File::create(&image).unwrap().set_len(128 << 20).unwrap();
    Ran::of(world.program(mkfs).arg(&image)).says(0, &[]);
    let mounted = Ran::of(world.program("mount").args(["-o", "loop"]).args([&image, &point]));
    if mounted.code != Some(0) {
        skip("btrfs", mounted.err);
    }
    world.mounted(&point);
    lives_and_dies(&world);
}

/// Mounts an overlay at `point`, with `upper` as its upper directory.
pub fn overlay(world: &mut World, upper: &str, point: &str) {
    let [lower, upper, work] =
        ["lower", upper, "work"].map(|name| world.shared_dir(name).display().to_string());
    let options =
        CString::new(format!("lowerdir={lower},upperdir={upper},workdir={work}")).unwrap();
    world.mount("overlay", "overlay", &world.path(point), &options);
}

fn overlayfs_is_as_good_as_ext4(mut world: World) {
    overlay(&mut world, "upper", "reg");
    lives_and_dies(&world);
}

/// A socket that is bound through the overlay refuses connections through the upper directory.
fn an_overlays_upper_directory_is_indeterminate(mut world: World) {
    overlay(&mut world, "reg", "merged");
    let mut server = world.actor();
    server.listen(&world.path("merged/a.sock"));
    let monitor = world.start(SOCKETS);
    world.expect_unharmed(&monitor, "a", Some("overlay-upper"));
    world.cli(&["reap", "reg/a"]).says(1, &["cannot be trusted"]);
    assert!(world.socket("a").exists());
}

fn an_overlay_that_only_a_container_sees_is_noticed(mut world: World) {
    overlay(&mut world, "reg", "merged");
    let mut server = world.actor();
    server.run(Op::Unshare(libc::CLONE_NEWNS));
    server.listen(&world.path("merged/a.sock"));
    rustix::mount::unmount(world.path("merged"), rustix::mount::UnmountFlags::DETACH).unwrap();
    let monitor = world.start(SOCKETS);
    world.expect_unharmed(&monitor, "a", Some("overlay-upper"));
    server.kill();
    monitor.get("/v1/sessions/reg/a");
    world.expect_reclaimed("a", "found-dead");
}

/// A 9p share is hard to recognise, because its `statfs` gives the type of the host's filesystem.
fn a_9p_share_is_indeterminate_unless_assumed_local(mut world: World) {
    need_guest("it mounts a directory of QEMU's host");
    world.mount("9p", "share", &world.path("reg"), c"trans=virtio,version=9p2000.L");
    fs::write(world.record("a"), json!({ "pid": world.dead_pid() }).to_string()).unwrap();
    let monitor = world.start(REG);
    world.expect_unharmed(&monitor, "a", Some("network-filesystem"));
    monitor.stop();
    let _monitor = world.start(&format!("{REG}assume_local = true"));
    world.expect_reclaimed("a", "found-dead");
}

fn a_fuse_registry_is_indeterminate_unless_assumed_local(mut world: World) {
    let backing = world.shared_dir("backing");
    fs::write(backing.join("a.json"), json!({ "pid": world.dead_pid() }).to_string()).unwrap();
    let _server = world.bindfs(&backing, &world.path("reg"), &[]);
    let monitor = world.start(REG);
    world.expect_unharmed(&monitor, "a", Some("network-filesystem"));
    monitor.stop();
    let _monitor = world.start(&format!("{REG}assume_local = true"));
    world.expect_reclaimed("a", "found-dead");
}

fn a_hung_filesystem_stalls_only_its_own_registry(mut world: World) {
    let _hung = world.hang("hung", 0);
    let monitor =
        world.start(&format!("{REG}[[registry]]\nname = 'hung'\nrecords = ['@/hung/*.json']"));
    let server = world.serve("a");
    world.expect_alive("a", &server);
    server.kill();
    world.expect_reclaimed("a", "process-exit");
    assert_fits(
        &monitor.get("/v1/status")["registries"],
        json!({ "hung": { "stalled": true }, "reg": { "stalled": false } }),
    );
    world.cli(&["check", "hung/x"]).says(3, &["not answering"]);
    monitor.stop();
}

fn a_filesystem_mounted_later_is_followed(mut world: World) {
    // The first mount enters a private mount namespace, which the monitor then shares with the
    // test.
    world.mount("tmpfs", "tmpfs", &world.path("first"), c"");
    let _monitor = world.start(REG);
    world.mount("tmpfs", "tmpfs", &world.path("reg"), c"");
    let server = world.serve("a");
    world.expect_alive("a", &server);
}
