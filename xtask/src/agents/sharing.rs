//! Has two real agents share a build slot as the guide says, and a directory through the hook.

use std::fs;

use presenced_testkit::{Monitor, wait_for, wait_until};
use serde_json::{Value, json};

use super::{
    alone::{name_of, owner_of},
    host::Host,
    manual::{GUIDE, MCP_PAGE, block_with},
    tools::TOOLS,
};

/// Starts Claude Code in a new terminal, and returns its session.
fn start_claude(host: &Host, monitor: &Monitor, terminal: &str) -> Value {
    let earlier = monitor.sessions();
    let claude = TOOLS.iter().find(|tool| tool.preset == "claude-code").unwrap();
    host.open_terminal(terminal, claude.start);
    host.wait_for_text(terminal, claude.ready);
    wait_for("its session", || {
        let is_new = |session: &Value| earlier.iter().all(|it| it["id"] != session["id"]);
        monitor.sessions().into_iter().find(is_new)
    })
}

pub fn check_guide(host: &Host) {
    let monitor = host.start_monitor();
    host.shell(block_with(GUIDE, "mcp add"));
    host.shell(block_with(GUIDE, "CLAUDE.md"));
    let [first, second] =
        ["first", "second"].map(|terminal| start_claude(host, &monitor, terminal));
    host.open_terminal("top", block_with(GUIDE, "\npresenced-top\n"));

    let build = json!({ "name": "build", "wait_seconds": 50 });
    host.call("first", "claim", build.clone(), &[r#""granted":true"#]);
    let waiting = host.begin_call("second", "claim", build);
    for (state, session) in [("holds", &first), ("waits #1", &second)] {
        wait_until(&format!("the line that says {state:?}"), || {
            host.screen("top")
                .lines()
                .any(|line| line.contains(state) && line.contains(&name_of(session)))
        });
    }
    owner_of(&first).kill();
    let result = host.result_of("second", &waiting);
    assert!(result.contains(r#""granted":true"#) && result.contains(&name_of(&first)), "{result}");
    host.wait_for_text("top", "killed by SIGKILL");
    for line in host.screen("top").lines().filter(|line| !line.is_empty()) {
        println!("{line}");
    }
}

pub fn check_hook(host: &Host) {
    let monitor = host.start_monitor();
    host.shell("mkdir -p ~/.claude");
    fs::write(host.home.join(".claude/settings.json"), block_with(MCP_PAGE, "PreToolUse")).unwrap();
    let [first, _] = ["first", "second"].map(|terminal| start_claude(host, &monitor, terminal));
    let write = |file: &str| json!({ "file_path": host.project.join(file), "content": "text" });

    // The model keeps the first agent's turn open for as long as this file exists.
    let pause = host.sandbox.path("calls/01.pause");
    fs::write(&pause, "").unwrap();
    let editing = host.begin_call("first", "Write", write("web/a.js"));
    wait_until("the first edit", || host.project.join("web/a.js").exists());
    host.call(
        "second",
        "Write",
        write("web/b.js"),
        &["Another agent is working there", &name_of(&first)],
    );
    assert!(!host.project.join("web/b.js").exists());
    host.call("second", "Write", write("api/b.js"), &[]);
    assert!(host.project.join("api/b.js").exists());

    fs::remove_file(pause).unwrap();
    host.result_of("first", &editing);
    wait_until("the turn's claims to end", || monitor.get("/v1/claims")["claims"] == json!([]));
    host.call("second", "Write", write("web/b.js"), &[]);
    assert!(host.project.join("web/b.js").exists());
}
