//! Tests `presenced whoami`, which tells a process under which session it runs.

use std::process::Command;

use serde_json::json;

use crate::{Suite, world::*};

pub fn register(suite: &mut Suite) {
    suite.once(it_names_the_nearest_ancestor_that_has_a_session);
    suite.once(a_claim_is_no_answer_and_nor_is_another_users_record);
    suite.once(the_pid_is_the_one_that_the_caller_sees);
}

/// Returns a shell that announces itself as `reg/ID`, and then runs `command` as its child. That follows
/// at once, so the monitor has had no time to read the record.
fn agent_that_runs(id: &str, command: &str) -> String {
    let record = format!("reg/{id}");
    let pid = "read -r pid _ < /proc/self/stat";
    format!(
        r#"{pid}; echo "{{\"pid\": $pid}}" > {record}; mv {record} {record}.json; {command}; exit $?"#
    )
}

fn shell(world: &World, script: &str) -> Command {
    let mut command = world.program("sh");
    command.args(["-c", script]).env("PRESENCED", world.public_binary());
    command
}

fn it_names_the_nearest_ancestor_that_has_a_session(world: World) {
    let _monitor = world.start(REG);
    world.cli(&["whoami"]).says(1, &["neither this process nor any of its ancestors"]);

    let mut nested =
        shell(&world, &agent_that_runs("outer", r#"sh -c "$INNER"; $PRESENCED whoami"#));
    nested.env("INNER", agent_that_runs("inner", "$PRESENCED whoami"));
    assert_eq!(Ran::of(&mut nested).says(0, &[]).out, "reg/inner\nreg/outer\n");
}

fn a_claim_is_no_answer_and_nor_is_another_users_record(world: World) {
    let _monitor = world.start(REG);
    let script = agent_that_runs("a", "$PRESENCED claim job -- $PRESENCED whoami");
    assert_eq!(Ran::of(&mut shell(&world, &script)).says(0, &[]).out, "reg/a\n");

    world.actor_of(ALICE).publish(&world.record("forged"), json!({ "pid": std::process::id() }));
    world.expect(json!({ "id": "forged", "pid": std::process::id() }));
    let reply = world.cli(&["whoami", "--json"]).says(1, &[]).lines().remove(0);
    assert_eq!(reply, json!({ "session": null, "pid": null }));
}

fn the_pid_is_the_one_that_the_caller_sees(world: World) {
    need_root();
    let unshare = need_program("unshare");
    let _monitor = world.start(REG);
    let contained = format!("{} --pid --fork", unshare.display());

    // The agent is the init of a container, whose /proc is still the host's.
    let mut inside = shell(&world, &format!(r#"{contained} sh -c "$AGENT""#));
    inside.env("AGENT", agent_that_runs("inside", "$PRESENCED whoami --json"));
    let reply = Ran::of(&mut inside).says(0, &[]).lines().remove(0);
    assert_fits(&reply, json!({ "session": { "id": "inside" }, "pid": 1 }));

    let outside = agent_that_runs("outside", &format!("{contained} $PRESENCED whoami --json"));
    let reply = Ran::of(&mut shell(&world, &outside)).says(0, &[]).lines().remove(0);
    assert_fits(&reply, json!({ "session": { "id": "outside" }, "pid": null }));
}
