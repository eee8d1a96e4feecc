//! Tests what the server offers, how it finds the monitor, and what it says when it cannot.

use std::{fs, os::unix::process::CommandExt, path::Path};

use presenced_testkit::{Monitor, suite::Suite, world::*};
use serde_json::json;

use crate::agent::*;

pub fn register(suite: &mut Suite) {
    suite.once(it_has_seven_tools_and_none_that_kills);
    suite.once(it_offers_no_version_in_which_conversations_may_share_it);
    suite.once(with_no_monitor_each_call_says_how_to_start_one);
    suite.once(bad_parameters_are_refused_by_name);
    suite.once(it_finds_the_users_monitor_without_the_variable_that_tools_hide);
}

fn it_has_seven_tools_and_none_that_kills(world: World) {
    let agent = Agent::of_command(&mut world.program(SERVER));
    let tools = block_on(agent.client.list_all_tools()).unwrap();
    let mut names = Vec::from_iter(tools.iter().map(|tool| tool.name.as_ref()));
    names.sort_unstable();
    assert_eq!(
        names,
        ["claim", "list_agents", "list_claims", "list_orphans", "release", "wait", "why"]
    );
    for tool in &tools {
        let schema = json!(tool.input_schema);
        assert!(tool.description.is_some() && schema["type"] == "object", "{tool:?}");
        // Some models' APIs refuse a list of types.
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            assert!(property["type"].is_string() && property["description"].is_string(), "{name}");
            assert!(property.get("default").is_none(), "{name}");
        }
    }
    let claim = tools.iter().find(|tool| tool.name == "claim").unwrap();
    assert_eq!(claim.input_schema.get("required"), None);
}

fn it_offers_no_version_in_which_conversations_may_share_it(world: World) {
    let meta = json!({
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    });
    let request = json!({ "jsonrpc": "2.0", "id": 0, "method": "server/discover", "params": { "_meta": meta } });
    fs::write(world.path("input"), format!("{request}\n")).unwrap();
    let mut server = world.program(SERVER);
    let reply =
        Ran::of(server.stdin(fs::File::open(world.path("input")).unwrap())).lines().remove(0);
    let offered =
        reply["error"]["data"]["supported"].as_array().unwrap_or_else(|| panic!("{reply}"));
    assert_eq!(offered.iter().flat_map(|version| version.as_str()).max(), Some("2025-11-25"));
}

fn with_no_monitor_each_call_says_how_to_start_one(world: World) {
    let agent = Agent::of_command(&mut world.program(SERVER));
    let calls = [
        ("list_agents", json!({})),
        ("why", json!({ "agent": "reg/a" })),
        ("wait", json!({ "agent": "reg/a" })),
        ("list_orphans", json!({})),
        ("claim", json!({ "name": "build", "wait_seconds": 3600 })),
        ("release", json!({ "name": "build" })),
        ("list_claims", json!({})),
    ];
    for (tool, arguments) in calls {
        let reply = agent.expect(tool, arguments, json!({ "error": "no-monitor" }));
        assert!(reply["message"].as_str().unwrap().contains("`presenced run --preset agents`"));
    }
    let _monitor = world.start(AGENTS);
    assert_eq!(agent.call("list_agents", json!({})), json!({ "agents": [] }));
}

fn bad_parameters_are_refused_by_name(world: World) {
    let monitor = world.start(AGENTS);
    let agent = Agent::start(&world, "a");
    let mistakes = [
        ("claim", json!({}), "`name` or `path`"),
        ("claim", json!({ "name": "a", "path": "b" }), "`name` or `path`"),
        ("claim", json!({ "name": "a", "slots": 0 }), "`slots`"),
        ("claim", json!({ "path": "a", "slots": 2 }), "`slots`"),
        ("claim", json!({ "name": "a", "wait_seconds": -1 }), "`wait_seconds`"),
        ("claim", json!({ "name": "a", "wait_seconds": 1e300 }), "`wait_seconds`"),
        ("claim", json!({ "name": "a", "note": "n".repeat(301) }), "`note`"),
        ("claim", json!({ "name": "n".repeat(256) }), "255 bytes"),
        ("claim", json!({ "name": "a", "wait": true }), "`wait`"),
        ("claim", json!({ "name": "path:/a" }), "`path`"),
        ("claim", json!({ "path": "~bob/a" }), "`~`"),
        ("why", json!({ "agent": "a" }), "REGISTRY/ID"),
        ("wait", json!({ "agent": "reg/a" }), "is you"),
    ];
    for (tool, arguments, cause) in mistakes {
        let reply = agent.expect(tool, arguments, json!({ "error": "bad-request" }));
        assert!(reply["message"].as_str().unwrap().contains(cause), "{reply}");
    }
    expect_no_claims(&monitor);
    agent.expect("why", json!({ "agent": "reg/never" }), json!({ "error": "unknown-session" }));
    agent.expect("list_agents", json!({ "registry": "x" }), json!({ "error": "unknown-registry" }));
    agent.expect(
        "claim",
        json!({ "name": "a", "path": "", "note": null }),
        json!({ "granted": true }),
    );
}

fn it_finds_the_users_monitor_without_the_variable_that_tools_hide(mut world: World) {
    world.mount("tmpfs", "tmpfs", Path::new("/run"), c"mode=755");
    let runtime_dir = Path::new("/run/user").join(ALICE.to_string());
    fs::create_dir_all(&runtime_dir).unwrap();
    std::os::unix::fs::chown(&runtime_dir, Some(ALICE), None).unwrap();
    world.write_config(AGENTS);
    let mut presenced = world.presenced_as(ALICE);
    presenced.env_remove("PRESENCED_SOCKET").env("XDG_RUNTIME_DIR", &runtime_dir);
    let _monitor = Monitor::launch(&world, presenced, &[]);
    world.expect(json!({ "type": "started" }));

    let mut server = world.program(world.public_copy(SERVER.as_ref()));
    let agent = Agent::of_command(server.env_remove("PRESENCED_SOCKET").uid(ALICE).gid(ALICE));
    presenced_testkit::wait_until("an answer", || {
        agent.call("list_claims", json!({}))["claims"].is_array()
    });
}
