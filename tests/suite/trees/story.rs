//! Checks the story of a death: the sender's ancestors and session, a caught signal, the peak of memory,
//! and how `presenced why` tells it.

use presenced_testkit::{Op, as_user};
use rustix::process::Signal;

use super::*;

pub fn register(suite: &mut Suite) {
    suite.only(Mode::EbpfExit, a_caught_signal_is_traced_to_the_agent_that_sent_it);
    suite.once(a_detached_killer_is_traced_after_it_has_gone);
    suite.once(a_later_signal_does_not_replace_the_one_that_began_the_exit);
    suite.once(a_user_sees_only_their_own_ancestors_and_sessions);
    suite.once(why_tells_of_a_withdrawal);
    suite.only(Mode::Pidfd, why_says_what_it_can_without_ebpf);
    suite.once(a_session_has_its_owners_directory_and_start);
    suite.once(the_directory_of_an_owner_that_has_changed_its_user_is_not_shown);
}

fn named(mut actor: Actor, name: &str) -> Actor {
    actor.run(Op::Name(name.into()));
    actor
}

fn a_caught_signal_is_traced_to_the_agent_that_sent_it(world: World) {
    let _monitor = world.start(TREES);
    let mut victim = agent(&world, "victim");
    let mut server = victim.daemonize();
    let port = server.run(Op::ListenTcp);
    victim.run(Op::Allocate(50));
    victim.run(Op::Threads(8));
    victim.run(Op::ExitOn(libc::SIGTERM));
    let mut rival = named(agent(&world, "rival"), "rival");
    let mut shell = named(rival.fork(), "bash");
    let mut pkill = named(shell.fork(), "pkill");
    pkill.run(Op::Signal(victim.pid, libc::SIGTERM));

    let dead = world.expect(json!({ "type": "dead", "id": "victim", "outcome": "failed" }));
    let sender = json!({ "pid": pkill.pid, "comm": "pkill", "session": "reg/rival" });
    let caught = json!({ "signal": "SIGTERM", "sender": sender });
    assert_fits(&dead["exit"], json!({ "code": 143, "sender": null, "after_signal": caught }));
    let ancestors = &dead["exit"]["after_signal"]["sender"]["ancestors"];
    assert_fits(&ancestors[0], json!({ "pid": shell.pid, "comm": "bash" }));
    assert_fits(&ancestors[1], json!({ "pid": rival.pid, "comm": "rival" }));
    assert_eq!(ancestors[2]["pid"], std::process::id());
    assert!(
        (50 << 20..150 << 20).contains(&dead["exit"]["peak_rss_bytes"].as_u64().unwrap()),
        "{dead}"
    );

    let cause = format!(
        "reg/victim exited with 143 after SIGTERM from pkill[{}], run by reg/rival.",
        pkill.pid
    );
    let phrases =
        [&format!("{cause} It left 1 process ("), &format!(") on port {port}.\n"), "peak memory:"];
    world.cli(&["why", "reg/victim"]).says(0, &phrases);
    world.expect(json!({ "type": "orphans" }));
    server.kill();
    world.cli(&["why", "reg/victim"]).says(0, &phrases).says(0, &["orphans now:  0"]);
    let story = world.cli(&["why", "reg/victim", "--json"]).lines().remove(0);
    assert_fits(
        &story,
        json!({ "ending": "dead", "exit": dead["exit"], "orphans": { "count": 1 } }),
    );
    world.cli(&["why", "reg/rival"]).says(1, &["reg/rival is alive"]);
    world.cli(&["why", "reg/never"]).says(1, &["reg/never is not known"]);
}

fn a_detached_killer_is_traced_after_it_has_gone(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start(TREES);
    let uid = unused_uid();
    let [victim, mut rival] =
        ["victim", "rival"].map(|id| announce(&world, world.actor_of(uid), id));
    listing(&monitor, "rival");
    let mut line = vec![rival.daemonize()];
    for _ in 0..9 {
        let child = line.last_mut().unwrap().fork();
        line.push(child);
    }
    // The monitor is stopped, so that it reads the report only when the sender's whole line is gone.
    monitor.process.freeze();
    line[9].run(Op::Signal(victim.pid, libc::SIGKILL));
    victim.await_end();
    let expected: Vec<_> = line[1..9].iter().rev().map(|actor| actor.pid).collect();
    drop((line, rival));
    monitor.process.thaw();

    let dead = world.expect(json!({ "type": "dead", "id": "victim" }));
    assert_fits(
        &dead["exit"],
        json!({ "after_signal": null, "sender": { "session": "reg/rival" } }),
    );
    let ancestors = dead["exit"]["sender"]["ancestors"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(ancestors.iter().map(|it| it["pid"].as_u64().unwrap() as u32)),
        expected
    );
    world
        .cli(&["why", "reg/victim"])
        .says(0, &["was killed by SIGKILL from", "It left nothing running."]);
}

fn a_later_signal_does_not_replace_the_one_that_began_the_exit(world: World) {
    need_source("ebpf-exit");
    let _monitor = world.start(REG);
    let mut victim = agent(&world, "a");
    for signal in [libc::SIGUSR1, libc::SIGTERM, libc::SIGPIPE] {
        victim.run(Op::Catch(signal));
    }
    victim.signal(Signal::USR1);
    victim.signal(Signal::TERM);
    victim.run(Op::Signal(victim.pid, libc::SIGPIPE));
    victim.run(Op::Signal(victim.pid, libc::SIGTERM));
    victim.exit(0);
    let sender = json!({ "pid": std::process::id(), "session": null });
    let exit = json!({ "after_signal": { "signal": "SIGTERM", "sender": sender } });
    world.expect(json!({ "type": "dead", "id": "a", "outcome": "clean", "exit": exit }));

    agent(&world, "b").exit(0);
    world.expect(json!({ "type": "dead", "id": "b", "exit": { "code": 0, "after_signal": null } }));
}

fn a_user_sees_only_their_own_ancestors_and_sessions(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start(TREES);
    let mut roots = agent(&world, "roots");
    let mut shell = roots.fork();
    shell.run(Op::User(ALICE));
    let mut killer = shell.fork();
    let [by_herself, by_root] = ["own", "other"].map(|id| {
        let mut victim = announce(&world, world.actor_of(ALICE), id);
        victim.run(Op::ExitOn(libc::SIGTERM));
        victim
    });
    killer.run(Op::Signal(by_herself.pid, libc::SIGTERM));
    roots.run(Op::Signal(by_root.pid, libc::SIGTERM));

    let caught = |exit: &Value| exit["exit"]["after_signal"].clone();
    let whole = caught(&world.expect(json!({ "type": "dead", "id": "own" })));
    assert_eq!(whole["sender"]["session"], "reg/roots");
    assert_eq!(whole["sender"]["ancestors"][1]["pid"], roots.pid);
    world.expect(json!({ "type": "dead", "id": "other" }));
    let alices_views = |id: &str| {
        let run = |arguments: &[&str]| {
            Ran::of(world.presenced_as(ALICE).args(arguments)).lines().remove(0)
        };
        [
            as_user(ALICE, || monitor.get(&format!("/v1/sessions/reg/{id}"))),
            run(&["events", "--json", "--type", "dead", "--id", id]),
            run(&["why", "--json", &format!("reg/{id}")]),
        ]
    };
    for view in alices_views("own") {
        let ancestors = [&whole["sender"]["ancestors"][0]];
        let sender = json!({ "pid": killer.pid, "ancestors": ancestors, "session": null, "session_uid": null });
        assert_fits(&caught(&view), json!({ "sender": sender }));
    }
    for view in alices_views("other") {
        assert_eq!(caught(&view), json!({ "signal": "SIGTERM", "sender": null }));
    }
}

fn why_tells_of_a_withdrawal(world: World) {
    need_source("ebpf-exit");
    let monitor = world.start(TREES);
    let mut owner = agent(&world, "a");
    owner.run(Op::Catch(libc::SIGTERM));
    owner.signal(Signal::TERM);
    owner.run(Op::Unlink(world.record("a")));
    world.expect(json!({ "type": "withdrawn", "id": "a" }));
    world.cli(&["why", "reg/a"]).says(0, &["reg/a had its record removed.\n"]);
    owner.exit(0);
    world.expect(json!({ "type": "exited", "id": "a" }));
    world.cli(&["why", "reg/a"]).says(0, &["reg/a exited with 0 after SIGTERM from "]);

    // The log still has the story when the table of sessions no longer does.
    monitor.stop();
    std::fs::remove_file(world.state().join("sessions.jsonl")).unwrap();
    let _monitor = world.start(TREES);
    let story = world.cli(&["why", "reg/a", "--json"]).says(0, &[]).lines().remove(0);
    assert_fits(
        &story,
        json!({ "ending": "withdrawn", "reason": "record-removed", "outcome": "clean" }),
    );
}

fn why_says_what_it_can_without_ebpf(world: World) {
    let _monitor = world.start(REG);
    let owner = agent(&world, "a");
    let dead = kill(&world, &owner, "a");
    assert_fits(&dead["exit"], json!({ "signal": "SIGKILL", "peak_rss_bytes": null }));
    world.cli(&["why", "reg/a"]).says(0, &["reg/a was killed by SIGKILL.\n"]);
}

fn a_session_has_its_owners_directory_and_start(world: World) {
    let before = jiff::Timestamp::now();
    let mut owner = world.actor();
    let after = jiff::Timestamp::now();
    owner.run(Op::AllowCore(world.path("home")));
    let monitor = world.start(REG);
    let mut owner = announce(&world, owner, "a");
    let session = monitor.get("/v1/sessions/reg/a");
    assert_eq!(session["cwd"], json!(world.path("home")));
    let started: jiff::Timestamp = session["started"].as_str().unwrap().parse().unwrap();
    let tick = jiff::SignedDuration::from_millis(20);
    assert!(before - tick <= started && started <= after + tick, "{before} {started} {after}");

    owner.run(Op::AllowCore(world.path("run")));
    let expected = json!({ "cwd": world.path("run"), "started": session["started"] });
    assert_fits(&monitor.get("/v1/sessions/reg/a"), expected);
}

fn the_directory_of_an_owner_that_has_changed_its_user_is_not_shown(world: World) {
    need_root();
    let monitor = world.start(REG);
    let mut owner = world.actor();
    owner.run(Op::AllowCore(world.path("home")));
    owner.run(Op::EffectiveUser(ALICE));
    let mut owner = announce(&world, owner, "a");
    owner.run(Op::EffectiveUser(0));
    owner.run(Op::AllowCore(world.path("run")));
    assert_fits(
        &monitor.get("/v1/sessions/reg/a"),
        json!({ "uid": ALICE, "cwd": world.path("home") }),
    );
}
