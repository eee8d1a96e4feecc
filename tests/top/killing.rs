//! Tests that the screen kills only what the user has seen and confirmed.

use presenced_testkit::{Op, suite::Suite, wait_until, world::*};
use serde_json::json;

use crate::terminal::*;

pub fn register(suite: &mut Suite) {
    suite.once(orphans_are_killed_only_after_a_yes);
    suite.once(what_was_shown_as_spared_is_not_killed_when_its_client_has_left);
    suite.once(a_living_agent_and_its_children_are_never_killed);
    suite.once(the_selection_stays_on_its_session_when_others_die);
}

fn orphans_are_killed_only_after_a_yes(world: World) {
    let monitor = world.start(AGENTS);
    let mut owner = agent(&world, "a", json!({}));
    let orphan = owner.fork();
    let mut shared = owner.fork();
    shared.run(Op::Name(b"ssh-agent".to_vec()));
    kill(&world, &monitor, &owner);
    let terminal = Terminal::with_top(&world);
    terminal.expect_line(&["Orphans (2)"]);
    terminal.keys(&["BTab"]);

    for refusal in ["n", "Enter", "k"] {
        terminal.keys(&["k"]);
        terminal.expect_line(&["Kill 1 orphan of reg/a?"]);
        terminal.expect_line(&["would kill", &format!("[{}]", orphan.pid)]);
        terminal.expect_line(&["spared ssh-agent"]);
        terminal.keys(&[refusal]);
        terminal.expect_no("Kill 1 orphan");
    }
    assert!(!orphan.has_ended());

    terminal.keys(&["k"]);
    terminal.expect_line(&["Kill 1 orphan of reg/a?"]);
    terminal.keys(&["y"]);
    terminal.expect_line(&["sent SIGTERM to", &format!("[{}]", orphan.pid)]);
    assert!(orphan.has_ended() && !shared.has_ended());
    terminal.keys(&["Space"]);
    terminal.expect_line(&["Orphans (1)"]);
}

fn what_was_shown_as_spared_is_not_killed_when_its_client_has_left(world: World) {
    let monitor = world.start(AGENTS);
    let mut owner = agent(&world, "a", json!({}));
    let [idle, mut server] = [(); 2].map(|()| owner.fork());
    let port = server.run(Op::ListenTcp) as u16;
    let mut client = world.actor();
    client.run(Op::ConnectTcp(port));
    server.run(Op::Accept);
    kill(&world, &monitor, &owner);
    let terminal = Terminal::with_top(&world);
    terminal.expect_line(&["Orphans (2)"]);
    terminal.keys(&["BTab", "k"]);
    terminal.expect_line(&["spared", &format!("[{}]", server.pid), "in-use"]);

    client.kill();
    wait_until("the server to be idle", || {
        !monitor.get("/v1/processes").to_string().contains("in-use")
    });
    terminal.keys(&["y"]);
    terminal.expect_line(&["sent SIGTERM to", &format!("[{}]", idle.pid)]);
    assert!(!server.has_ended());
}

fn a_living_agent_and_its_children_are_never_killed(world: World) {
    let _monitor = world.start(AGENTS);
    let mut owner = agent(&world, "a", json!({}));
    let child = owner.fork();
    let terminal = Terminal::with_top(&world);
    terminal.expect_line(&["> reg/a"]);
    terminal.keys(&["k"]);
    terminal.expect_line(&["nothing is killed: reg/a is alive"]);
    terminal.keys(&["y"]);
    terminal.expect_no("nothing is killed");
    assert!(!owner.has_ended() && !child.has_ended());
}

fn the_selection_stays_on_its_session_when_others_die(world: World) {
    let monitor = world.start(AGENTS);
    let [mut earlier, mut later] = ["earlier", "later"].map(|id| agent(&world, id, json!({})));
    let orphans = [earlier.fork(), later.fork()];
    kill(&world, &monitor, &earlier);
    let terminal = Terminal::with_top(&world);
    terminal.expect_line(&["Orphans (1)"]);
    terminal.keys(&["BTab", "Home"]);
    terminal.expect_line(&["> reg/earlier"]);
    kill(&world, &monitor, &later);
    terminal.expect_line(&["Orphans (2)"]);
    terminal.keys(&["k"]);
    terminal.expect_line(&["Kill 1 orphan of reg/earlier?"]);
    terminal.keys(&["y"]);
    terminal.expect_line(&["sent SIGTERM"]);
    assert_eq!(orphans.each_ref().map(|orphan| orphan.has_ended()), [true, false]);
}
