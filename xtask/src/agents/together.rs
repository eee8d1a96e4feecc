//! Runs all the agent tools at once, under a monitor that their user starts with `--preset agents`.

use presenced_testkit::{Monitor, wait_for, wait_until};

use super::{
    alone::{DAEMON, owner_of, wait_for_files},
    host::Host,
    tools::{INSTALLED, TOOLS},
};

pub fn check(host: &Host) {
    let start = |terminal, tool: &super::tools::Tool| {
        host.open_terminal(terminal, tool.start);
        host.wait_for_text(terminal, tool.ready);
    };
    // Half of them are running already when the monitor starts.
    let (early, late) = TOOLS.split_at(3);
    for tool in early {
        start(tool.preset, tool);
    }
    host.sandbox.configure("");
    let presenced = host.as_user(format!("{INSTALLED}/presenced"));
    let socket = host.sandbox.api();
    let arguments = ["--preset", "agents", "--socket", socket.to_str().unwrap()];
    let monitor = Monitor::launch(&host.sandbox, presenced, &arguments).ready();
    for tool in late {
        start(tool.preset, tool);
    }
    start("second-codex", TOOLS.iter().find(|tool| tool.preset == "codex").unwrap());
    for tool in &TOOLS {
        host.prompt(tool.preset, "serve");
    }

    let mut expected = Vec::from_iter(TOOLS.iter().map(|tool| tool.preset).chain(["codex"; 2]));
    expected.sort_unstable();
    let sessions = wait_for(&format!("the sessions {expected:?}"), || {
        let sessions = monitor.sessions();
        let registries = sessions.iter().map(|session| &session["registry"]);
        if registries.eq(&expected) { Some(sessions) } else { None }
    });
    assert_eq!(sessions.iter().filter(|session| session["id"] == DAEMON).count(), 1);
    host.open_terminal("list", "presenced list");
    host.wait_for_text("list", "qwen-code/");
    println!("{}", host.screen("list").trim_end());

    let suggested = host.presenced(&["discover"]);
    for tool in &TOOLS {
        assert!(suggested.contains(&format!("preset = \"{}\"", tool.preset)), "{suggested}");
    }
    assert_eq!(suggested.matches("[[registry]]").count(), TOOLS.len(), "{suggested}");

    for session in &sessions {
        owner_of(session).kill();
    }
    wait_until("the sessions to end", || monitor.sessions().is_empty());
    for tool in &TOOLS {
        wait_for_files(host, tool, false);
    }
    host.presenced(&["kill-orphans", "--all"]);
    wait_until("the MCP servers to end", || host.running("mcp.js").is_empty());
}
