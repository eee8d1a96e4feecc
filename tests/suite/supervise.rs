//! Tests `presenced claim --supervise` on one host. It stays as the command's parent, and no descendant
//! of the command may outlive the claim. `fleet/leaders.rs` tests it across hosts.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real `presenced`.
//! A `Ledger` starts contenders whose command has a worker that is hard to stop, and shows whether two
//! leaders ever ran at once.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::{
        fs::symlink,
        process::{CommandExt, ExitStatusExt},
    },
    process::{Command, Stdio},
};

use presenced_testkit::{
    actor::{Process, stat_field},
    ledger::Ledger,
    wait_for, wait_until,
};
use rustix::{
    process::{Pid, Signal, kill_process_group},
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
};
use serde_json::json;

use crate::{Suite, host::private_host, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(it_ends_as_its_command_does);
    suite.once(the_command_starts_as_it_would_without_a_supervisor);
    suite.once(each_signal_reaches_the_command);
    suite.once(a_signal_to_its_parent_does_not_come_back_to_the_command);
    suite.once(a_pipe_ends_when_the_command_closes_it);
    suite.once(whichever_process_is_killed_the_claim_outlasts_all_the_others);
    suite.once(with_both_supervisors_killed_a_worker_still_holds_the_claim);
    suite.once(a_released_claim_stops_everything_even_while_it_is_stopped);
    suite.once(a_restart_of_the_monitor_stops_nothing_unless_its_state_is_lost);
    suite.once(another_monitor_is_not_asked_while_the_first_restarts);
    suite.once(workers_get_sigterm_and_time_when_the_command_exits);
    suite.once(a_worker_that_keeps_forking_is_caught);
    suite.once(children_from_before_the_exec_are_left_alone);
    suite.once(the_command_has_the_terminal);
    suite.once(ctrl_c_reaches_a_command_in_its_own_process_group);
}

/// Returns the command that runs a shell script under the claim `job`.
fn supervised(world: &World, options: &[&str], script: &str) -> Command {
    let mut command = world.presenced();
    command.args(["claim", "job", "--supervise"]).args(options).args(["--", "sh", "-c", script]);
    command
}

fn need_ledger(world: &World) -> Ledger {
    for program in ["bash", "flock"] {
        need_program(program);
    }
    Ledger::new(world)
}

/// Waits until the file has a whole line, and returns its text.
#[track_caller]
fn await_line(world: &World, name: &str) -> String {
    let read = || fs::read_to_string(world.path(name)).ok().filter(|text| text.ends_with('\n'));
    wait_for(name, read).trim().to_owned()
}

/// Takes charge of the process whose pid a script writes to this file.
fn await_process(world: &World, name: &str) -> Process {
    Process::adopt(await_line(world, name).parse().unwrap())
}

fn it_ends_as_its_command_does(world: World) {
    let monitor = world.start("");
    for (script, outcome) in
        [("exit 0", "clean"), ("exit 7", "failed"), ("kill -KILL $$", "killed")]
    {
        let expected = world.program("sh").args(["-c", script]).status().unwrap();
        assert_eq!(supervised(&world, &[], script).status().unwrap(), expected);
        let ended = monitor.get("/v1/sessions/local/job?wait=exited");
        assert!(ended["outcome"] == outcome || !has_source("ebpf-exit"), "{ended}");
    }
    let crashed = supervised(&world, &[], "ulimit -c 0; kill -SEGV $$").status().unwrap();
    assert_eq!((crashed.signal(), crashed.core_dumped()), (Some(libc::SIGSEGV), false));
    world.cli(&["claim", "job", "--supervise", "--", "./none"]).says(127, &["cannot run ./none"]);
    world.cli(&["claim", "job", "--kill-after", "1s", "--", "true"]).says(2, &["--supervise"]);
}

fn the_command_starts_as_it_would_without_a_supervisor(world: World) {
    let _monitor = world.start("");
    let state = |options: &str| {
        let script = format!(
            r#"trap '' HUP; echo input | exec "$0" claim job {options} -- \
                grep -h -E '^(input|Sig(Blk|Ign)|NSpgid|NSsid)' - /proc/self/status"#
        );
        let mut shell = world.program("sh");
        Ran::of(shell.args(["-c", &script]).arg(world.public_binary())).says(0, &["input"]).out
    };
    assert_eq!(state("--supervise"), state("--wait"));
}

fn each_signal_reaches_the_command(world: World) {
    let _monitor = world.start("");
    let script = "for name in USR1 WINCH TERM; do trap \"echo $name >> got\" $name; done
        echo > ready; while :; do sleep 600 & wait; done";
    let mut supervisor = Process::spawn(&mut supervised(&world, &[], script));
    await_line(&world, "ready");
    let mut expected = Vec::new();
    for (signal, name) in [
        (Signal::USR1, "USR1"),
        (Signal::WINCH, "WINCH"),
        (Signal::TERM, "TERM"),
        (Signal::USR1, "USR1"),
    ] {
        supervisor.signal(signal);
        expected.push(name);
        wait_until(name, || await_line(&world, "got") == expected.join("\n"));
    }
    supervisor.signal(Signal::ALARM);
    supervisor.await_end();
    assert_eq!(supervisor.child.as_mut().unwrap().wait().unwrap().signal(), Some(libc::SIGALRM));
}

fn a_signal_to_its_parent_does_not_come_back_to_the_command(world: World) {
    let _monitor = world.start("");
    let script = "trap 'exit 5' TERM; kill -USR1 $PPID; echo > ready; sleep 600 & wait";
    let mut supervisor = Process::spawn(&mut supervised(&world, &[], script));
    await_line(&world, "ready");
    supervisor.signal(Signal::TERM);
    assert_eq!(supervisor.exit_code(), Some(5));
}

fn a_pipe_ends_when_the_command_closes_it(world: World) {
    let _monitor = world.start("");
    let mut command = supervised(&world, &[], "echo ready; exec sleep 600 >&-");
    let mut supervisor = Process::spawn(command.stdout(Stdio::piped()));
    let mut pipe = supervisor.child.as_mut().unwrap().stdout.take().unwrap();
    rustix::io::ioctl_fionbio(&pipe, true).unwrap();
    let mut output = Vec::new();
    wait_until("the end of the pipe", || pipe.read_to_end(&mut output).is_ok());
    assert_eq!(output, b"ready\n");
    assert!(!supervisor.has_ended());
}

fn whichever_process_is_killed_the_claim_outlasts_all_the_others(world: World) {
    let ledger = need_ledger(&world);
    let _monitor = world.start("");
    let mut holder = ledger.contender(world.presenced().process_group(0));
    for (index, victim) in ["script", "inner", "outer", "process group"].into_iter().enumerate() {
        let leader = ledger.leader(index);
        let [script, inner, worker] =
            [leader.script, leader.supervisor, leader.worker].map(Process::adopt);
        let standby = ledger.contender(world.presenced().process_group(0));
        match victim {
            "script" => script.kill(),
            "inner" => inner.kill(),
            "outer" => holder.kill(),
            _ => {
                kill_process_group(Pid::from_raw(holder.pid as i32).unwrap(), Signal::KILL).unwrap()
            }
        }
        ledger.leader(index + 1);
        assert!([&script, &worker].iter().all(|process| process.has_ended()), "{victim}");
        inner.await_end();
        assert_eq!(holder.exit_code(), None, "{victim}");
        holder = standby;
    }
    ledger.assert_sound();
}

fn with_both_supervisors_killed_a_worker_still_holds_the_claim(world: World) {
    let monitor = world.start("");
    let script = "sleep 600 & echo $! > worker; echo $$ > script; echo $PPID > inner; wait";
    let outer = Process::spawn(&mut supervised(&world, &[], script));
    let [worker, script, inner] =
        ["worker", "script", "inner"].map(|name| await_process(&world, name));
    // Neither may get to act on the other's death. The outer one would wake the inner, so it stops first.
    outer.freeze();
    inner.freeze();
    inner.kill();
    outer.kill();
    script.await_end();
    wait_until("the worker to own it", || {
        monitor.get("/v1/sessions/local/job")["pid"] == worker.pid
    });
    world.cli(&["claim", "job", "--", "true"]).says(1, &["it is held"]);
}

fn a_released_claim_stops_everything_even_while_it_is_stopped(world: World) {
    let ledger = need_ledger(&world);
    let monitor = world.start("");
    let mut holder = ledger.contender(&mut world.presenced());
    let leader = ledger.leader(0);
    let [script, inner, worker] =
        [leader.script, leader.supervisor, leader.worker].map(Process::adopt);
    inner.signal(Signal::STOP);
    wait_until("the inner supervisor to be woken", || stat_field(inner.pid, 3).unwrap() != "T");
    // The outer supervisor stops when the command does, so that a shell sees a stopped job.
    wait_until("the job to stop", || {
        script.signal(Signal::STOP);
        stat_field(holder.pid, 3).unwrap() == "T"
    });
    let route = format!("/v1/sessions/local/job?generation={}", leader.token);
    assert_eq!(monitor.call("DELETE", &route, "").0, 204);
    assert_eq!(holder.exit_code(), Some(3));
    assert!(script.has_ended() && worker.has_ended());
    assert!(ledger.messages().contains("local/job is lost"), "{}", ledger.messages());
}

fn a_restart_of_the_monitor_stops_nothing_unless_its_state_is_lost(world: World) {
    let ledger = need_ledger(&world);
    let monitor = world.start("");
    let mut holder = ledger.contender(&mut world.presenced());
    let leader = ledger.leader(0);
    drop(monitor);
    let monitor = world.start("");
    let held = monitor.get("/v1/sessions/local/job?wait=ended&timeout=500ms");
    assert_fits(&held, json!({ "state": "alive", "generation": leader.token }));
    assert!(!holder.has_ended() && !ledger.was_terminated(leader));

    // The new monitor gives the same generation to another holder, before the supervisor can ask.
    let inner = Process::adopt(leader.supervisor);
    holder.freeze();
    inner.freeze();
    drop(monitor);
    fs::remove_dir_all(world.state()).unwrap();
    let monitor = world.start("");
    let other = world.actor();
    let body = json!({ "pid": other.pid }).to_string();
    assert_eq!(monitor.call("PUT", "/v1/sessions/local/job", &body).1["generation"], leader.token);
    holder.thaw();
    assert_eq!(holder.exit_code(), Some(3));
}

/// A client with no `--socket` tries the user's monitor and then the system's, which knows nothing of
/// the claim.
fn another_monitor_is_not_asked_while_the_first_restarts(world: World) {
    let world = private_host(world);
    let monitor = world.start("");
    let runtime_dir = world.shared_dir("runtime");
    fs::create_dir(runtime_dir.join("presenced")).unwrap();
    symlink(world.api(), runtime_dir.join("presenced/presenced.sock")).unwrap();
    let mut system = world.presenced();
    system.env_remove("PRESENCED_SOCKET").stderr(Stdio::null());
    system.args(["run", "reg", "--sources", "pidfd", "--state-dir", "system-state"]);
    let _system_monitor = Process::spawn(&mut system);
    let ask_system = || world.cli(&["list", "--socket", "/run/presenced/presenced.sock"]);
    wait_until("the system's monitor", || ask_system().code == Some(0));

    let mut command = world.presenced_as(ALICE);
    command.env_remove("PRESENCED_SOCKET").env("XDG_RUNTIME_DIR", &runtime_dir);
    command.args(["claim", "job", "--supervise", "--", "sh", "-c"]);
    let holder = Process::spawn(command.arg("echo > runtime/ready; exec sleep 600"));
    await_line(&world, "runtime/ready");
    drop(monitor);
    world.cli(&["claim", "job", "--wait", "--timeout", "500ms", "--", "true"]).says(3, &[]);
    let monitor = world.start("");
    assert_fits(&monitor.get("/v1/sessions/local/job"), json!({ "pid": holder.pid }));
    assert!(!holder.has_ended());
}

fn workers_get_sigterm_and_time_when_the_command_exits(world: World) {
    let _monitor = world.start("");
    // The worker's parent is still there when the command exits, so only a search finds the worker.
    let script = r#"mkfifo started
        ( trap : TERM
          sh -c 'trap "echo > terminated" TERM; echo > started; until [ -e finish ]; do :; done'
          exit ) &
        read word < started; exit 4"#;
    let mut supervisor = Process::spawn(&mut supervised(&world, &["--kill-after", "1h"], script));
    await_line(&world, "terminated");
    world.cli(&["claim", "job", "--", "true"]).says(1, &["it is held"]);
    fs::write(world.path("finish"), "").unwrap();
    assert_eq!(supervisor.exit_code(), Some(4));
    world.cli(&["claim", "job", "--", "true"]).says(0, &[]);
}

fn a_worker_that_keeps_forking_is_caught(world: World) {
    need_program("flock");
    let _monitor = world.start("");
    // Each of these processes starts the next and exits, and they all share the lock. They also end when
    // the test's directory is removed.
    fs::write(world.path("hop"), "[ -e hop ] && sh hop &").unwrap();
    let script = "exec 9> lock; flock 9; trap '' TERM; sh hop";
    Ran::of(&mut supervised(&world, &["--kill-after", "50ms"], script)).says(0, &[]);
    Ran::of(world.program("flock").args(["--nonblock", "lock", "true"])).says(0, &[]);
}

fn children_from_before_the_exec_are_left_alone(world: World) {
    let _monitor = world.start("");
    let script = r#"mkfifo go
        ( read word < go; sleep 600 & echo $! > orphan ) &
        sleep 600 & echo $! > child
        exec "$0" claim job --supervise -- sh -c 'sleep 600 & echo $! > worker; echo $PPID > inner; wait'"#;
    let mut first =
        Process::spawn(world.program("sh").args(["-c", script]).arg(world.public_binary()));
    let [child, worker, inner] =
        ["child", "worker", "inner"].map(|name| await_process(&world, name));
    fs::write(world.path("go"), "\n").unwrap();
    let orphan = await_process(&world, "orphan");
    inner.kill();
    assert_eq!(first.exit_code(), None);
    assert!(worker.has_ended());
    for process in [&child, &orphan] {
        // A process that has been sent SIGKILL would exit, and never stop.
        process.freeze();
    }
}

/// Starts an interactive bash on a new terminal. Returns it, and the file that types on that terminal.
fn interactive_shell(world: &World) -> (Process, File) {
    need_program("bash");
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap_or_else(|error| skip("pty", error));
    unlockpt(&master).unwrap();
    let terminal = || Stdio::from(ioctl_tiocgptpeer(&master, flags).unwrap());
    // A suite that a script runs in the background has SIGINT ignored, and a shell cannot trap that.
    let mut shell = world.program("env");
    shell.args(["--default-signal", "setsid"]);
    shell.args(["--ctty", "bash", "--norc", "--noediting", "-i"]).env("P", world.public_binary());
    let shell = Process::spawn(shell.stdin(terminal()).stdout(terminal()).stderr(terminal()));
    (shell, File::from(master))
}

fn the_command_has_the_terminal(world: World) {
    let _monitor = world.start("");
    let (_shell, mut keyboard) = interactive_shell(&world);
    let mut type_in = |text: &str| keyboard.write_all(text.as_bytes()).unwrap();

    let job = "trap 'echo INT >> seen' INT; echo $$ > script
        until [ \"$word\" = quit ]; do read word && echo $word >> seen; done; exit 6";
    fs::write(world.path("job"), job).unwrap();
    type_in("$P claim job --supervise -- sh job; echo $? > stopped\n");
    let script = await_process(&world, "script");
    let expect_seen = |words: &[&str]| {
        wait_until(&words.join(", "), || await_line(&world, "seen") == words.join("\n"));
    };
    type_in("one\n");
    expect_seen(&["one"]);
    // A signal that came just before the script's `read` would not interrupt it.
    wait_until("the script to read", || stat_field(script.pid, 3).unwrap() == "S");
    type_in("\x03");
    expect_seen(&["one", "INT"]);
    type_in("\x1a");
    assert!(await_line(&world, "stopped").parse::<i32>().unwrap() > 128);
    type_in("fg; echo $? > status\n");
    wait_until("the job to continue", || stat_field(script.pid, 3).unwrap() != "T");
    type_in("quit\n");
    assert_eq!(await_line(&world, "status"), "6");
    expect_seen(&["one", "INT", "quit"]);
}

fn ctrl_c_reaches_a_command_in_its_own_process_group(world: World) {
    need_program("timeout");
    let _monitor = world.start("");
    let (_shell, mut keyboard) = interactive_shell(&world);
    fs::write(
        world.path("job"),
        "trap 'echo INT > seen; exit' INT; echo > ready; sleep 600 & wait",
    )
    .unwrap();
    keyboard.write_all(b"$P claim job --supervise -- timeout 600 sh job\n").unwrap();
    await_line(&world, "ready");
    keyboard.write_all(b"\x03").unwrap();
    assert_eq!(await_line(&world, "seen"), "INT");
}
