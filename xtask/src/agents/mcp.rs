//! Adds `presenced-mcp` to one agent tool as the manual says, and has the model use it.

use std::{fs, time::Instant};

use presenced_testkit::{Monitor, wait_for, wait_until};
use serde_json::{Value, json};

use super::{
    alone::{DAEMON, name_of, owner_of},
    host::Host,
    manual,
    tools::{INSTALLED, Tool},
};

pub fn check(host: &Host, tool: &Tool) {
    let monitor = host.start_monitor();
    let is_codex = tool.preset == "codex";
    if is_codex {
        let settings = host.home.join(".codex/config.toml");
        let text = fs::read_to_string(&settings).unwrap();
        fs::write(settings, text.replace("danger-full-access", "workspace-write")).unwrap();
    }
    let program = tool.start.split(' ').next().unwrap();
    host.shell(manual::line_that_adds_server(program));
    host.open_terminal("agent", tool.start);
    host.wait_for_text("agent", tool.ready);
    let session = wait_for("the session that runs the MCP servers", || {
        monitor.sessions().into_iter().find(|session| !is_codex || session["id"] == DAEMON)
    });
    let name = name_of(&session);

    host.call("agent", "list_agents", json!({}), &[&format!(r#""you":"{name}""#)]);
    host.call(
        "agent",
        "claim",
        json!({ "name": "build", "note": "the docs" }),
        &[r#""granted":true"#],
    );
    assert_eq!(holders(&monitor), [json!({ "agent": name, "note": "the docs" })]);
    host.call(
        "agent",
        "claim",
        json!({ "path": "src" }),
        &[&format!("{}/src", host.project.display())],
    );
    host.call("agent", "release", json!({ "path": "src" }), &[r#""released":true"#]);
    if is_codex {
        check_codex(host, tool, &monitor);
    }

    assert_eq!(holders(&monitor).len(), 1);
    owner_of(&session).kill();
    wait_until("the claim to end with its agent", || holders(&monitor).is_empty());
}

/// Only the server can reach the monitor from Codex's sandbox. Each terminal has a server of its own,
/// though one daemon runs them all.
fn check_codex(host: &Host, tool: &Tool, monitor: &Monitor) {
    let refusal = "A sandbox or the socket's permissions forbid this process to connect";
    host.call(
        "agent",
        "exec_command",
        json!({ "cmd": format!("{INSTALLED}/presenced list") }),
        &[refusal],
    );
    host.open_terminal("second", tool.start);
    host.wait_for_text("second", tool.ready);
    host.call("second", "claim", json!({ "name": "build" }), &[r#""error":"held""#, "the docs"]);

    host.call("second", "claim", json!({ "name": "other" }), &[r#""granted":true"#]);
    let mut sessions = monitor.sessions();
    sessions.retain(|session| session["registry"] == "codex");
    owner_of(sessions.iter().max_by_key(|session| session["generation"].as_u64()).unwrap()).kill();
    let killed = Instant::now();
    // This takes about a minute, which is all the patience that one wait has.
    monitor.get("/v1/sessions/local/other?wait=ended&timeout=50s");
    wait_until("the daemon to stop the dead terminal's server", || holders(monitor).len() == 1);
    println!("A killed terminal's claim ended after {} s", killed.elapsed().as_secs());
}

/// Returns the `meta` of each claim's holder.
fn holders(monitor: &Monitor) -> Vec<Value> {
    let claims = monitor.sessions().into_iter().filter(|session| session["registry"] == "local");
    claims.map(|claim| claim["meta"].clone()).collect()
}
