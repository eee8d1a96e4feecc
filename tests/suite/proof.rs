//! Tests events that look like a death but are not one, such as an `exec` from a second thread, or
//! the close of a socket by someone other than the owner. The monitor must remove nothing then.
//!
//! It also tests kernels before 5.14. There the monitor has no way to wait for a `bind` that is in
//! progress (the barrier), so a refused connect does not prove that a socket is dead.
//!
//! A session's generation is a number that tells it from earlier sessions with the same id. An
//! ending is the one `dead` or `withdrawn` event that a session gets.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`. `REG` configures a registry of the records `reg/ID.json` and the sockets
//! `reg/ID.sock`. An actor is a child process that binds, writes, forks or exits on command.
//! `announce` starts one whose record has only its pid. `leave_dead_files` leaves the files of a
//! killed server. `expect_unharmed` asserts that a session is alive, or `indeterminate` for the
//! given reason, and has lost no file.
//!
//! `suite.each_source` repeats a test with each source of death reports (eBPF, pidfd, inotify and
//! so on). Its first argument says whether the test's deaths show as an exit or a close.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::Path,
    process::Command,
};

use presenced_testkit::{Actor, Monitor, Op, sandbox::names_in, wait_for, wait_until};
use serde_json::json;

use crate::{Suite, moves::Moves, world::*};

pub fn register(suite: &mut Suite) {
    suite.each_source(EITHER, another_users_close_does_not_end_a_running_owner);
    suite.once(the_close_of_a_socket_in_flight_does_not_end_a_running_owner);
    suite.each_source(EXIT, an_exec_from_another_thread_is_no_exit);
    suite.once(a_record_removed_while_threads_hand_over_is_withdrawn);
    suite.once(nothing_is_removed_on_a_kernel_without_the_barrier);
    suite.once(doctor_names_the_kernel_that_removal_needs);
}

/// Has `owner` publish a record that names a socket which someone else holds, until `let_go` closes
/// it. Asserts that the session survives that, and is alive once `owner` binds the socket itself.
fn outlives(world: &World, mut owner: Actor, socket: &Path, let_go: impl FnOnce()) {
    owner.publish(&world.record("a"), json!({ "pid": owner.pid, "endpoint": socket }));
    let monitor = world.start(REG);
    let generation = monitor.get("/v1/sessions/reg/a")["generation"].clone();
    let_go();
    world.expect_unharmed(&monitor, "a", Some("endpoint-unbound"));
    // The test removes the other process's socket file, because the owner may not be allowed to.
    fs::remove_file(socket).unwrap();
    owner.listen(socket);
    assert_eq!(world.expect_unharmed(&monitor, "a", None)["generation"], generation);
}

fn another_users_close_does_not_end_a_running_owner(world: World) {
    let owner = world.actor_of(ALICE);
    let mut stranger = world.actor_of(BOB);
    // The socket is outside the registry, or the monitor would remove it as one that no record
    // names.
    let socket = world.shared_dir("elsewhere").join("a.sock");
    stranger.listen(&socket);
    fs::set_permissions(&socket, fs::Permissions::from_mode(0o777)).unwrap();
    outlives(&world, owner, &socket, || {
        stranger.run(Op::Close);
    });
}

fn the_close_of_a_socket_in_flight_does_not_end_a_running_owner(world: World) {
    let mut stranger = world.actor();
    let mut receiver = world.actor();
    receiver.listen(&world.path("run/courier"));
    stranger.listen(&world.socket("a"));
    // The socket is sent over a connection and never received, so it stays open until the receiver
    // dies.
    stranger.run(Op::SendTo(world.path("run/courier")));
    stranger.kill();
    outlives(&world, world.actor(), &world.socket("a"), || receiver.kill());
}

fn an_exec_from_another_thread_is_no_exit(world: World) {
    let mut owner = world.announce("a");
    let monitor = world.start(REG);
    std::thread::scope(|threads| {
        // The execs come in batches, because in an emulated guest all of them can outlast one
        // reply's timeout.
        let execs = threads.spawn(|| {
            for _ in 0..10 {
                owner.exec_from_threads(10);
            }
        });
        while !execs.is_finished() {
            assert_eq!(monitor.get("/v1/sessions/reg/a")["state"], "alive");
        }
    });
    world.expect_unharmed(&monitor, "a", None);
    assert_eq!(world.count(json!({ "id": "a" })), 1);
    owner.kill();
    let dead = world.expect_reclaimed("a", "process-exit");
    if matches!(world.mode, Mode::EbpfExit | Mode::Pidfd) {
        assert_eq!(dead["source"], world.mode.name());
    }
}

/// The owner's main thread is a zombie, and each of its other threads starts the next and exits. So
/// every thread that /proc lists may have exited by the time that it is read, though the process
/// runs on.
fn a_record_removed_while_threads_hand_over_is_withdrawn(world: World) {
    let monitor = world.start(REG);
    let mut owner = world.actor();
    let ids: Vec<_> = (0..300).map(|n| n.to_string()).collect();
    for id in &ids {
        owner.publish(&world.record(id), json!({ "pid": owner.pid }));
    }
    wait_until("all to be listed", || monitor.sessions().len() == ids.len());
    owner.run(Op::EndMainThread);
    owner.run(Op::Relay);
    for id in &ids {
        fs::remove_file(world.record(id)).unwrap();
        assert_eq!(ending_of(&monitor, id), "withdrawn");
    }
    assert_eq!(world.count(json!({ "type": "withdrawn", "reason": "record-removed" })), ids.len());
}

fn ending_of(monitor: &Monitor, id: &str) -> serde_json::Value {
    wait_for("the ending", || {
        let mut session = monitor.get(&format!("/v1/sessions/reg/{id}"));
        if session["state"] == "dead" { Some(session["reason"].take()) } else { None }
    })
}

/// Returns a command for `presenced`, to which uname(2) reports a kernel version of 2.6.
#[expect(unsafe_code, reason = "a personality is set between fork and exec")]
fn on_an_old_kernel(world: &World) -> Command {
    let mut command = world.presenced();
    // SAFETY: the closure makes one system call.
    unsafe {
        command.pre_exec(|| match libc::personality(libc::UNAME26 as _) {
            -1 => Err(std::io::Error::last_os_error()),
            _ => Ok(()),
        })
    };
    command
}

fn nothing_is_removed_on_a_kernel_without_the_barrier(world: World) {
    let owner = world.announce("pid");
    world.leave_dead_files("socket");
    dead_socket(&world.socket("stray"));
    let files = names_in(&world.path("reg"));
    let moves = Moves::watch(&world.path("reg"));
    let monitor = world.start_with(on_an_old_kernel(&world), REG, &["--sources", "pidfd,inotify"]);
    world.expect_unharmed(&monitor, "socket", Some("old-kernel"));
    owner.kill();
    let dead = world.expect(json!({ "type": "dead", "id": "pid" }));
    assert_fits(&world.fate_of("record", &dead), json!({ "type": "kept", "reason": "old-kernel" }));
    monitor.stop();
    Ran::of(on_an_old_kernel(&world).args(["sweep", "--config", "config.toml"]))
        .says(0, &["old-kernel"]);
    moves.assert_none();
    assert_eq!(names_in(&world.path("reg")), files);
}

fn doctor_names_the_kernel_that_removal_needs(world: World) {
    world.write_config(REG);
    let ran = Ran::of(on_an_old_kernel(&world).args(["doctor", "--config", "config.toml"]));
    assert!(ran.out.contains("5.14"), "{ran:#?}");
}
