//! Four Node agents, one `kill -9`, in a temporary directory.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use presenced_testkit::{Monitor, Sandbox, actor::Process, sandbox::names_in, wait_until};
use xshell::{Shell, cmd};

use crate::product;

const CONFIG: &str = "[[registry]]\npreset = 'gentle-pi'\nrecords = ['@/presence/*.json']\nsockets = ['@/sockets/*.sock']";

pub fn play(sh: &Shell) -> Result<()> {
    cmd!(sh, "node --version").quiet().read().context("the demo needs Node.js")?;
    let binary = product::binary(sh)?;
    let sandbox = Sandbox::new(&binary);
    sandbox.configure(CONFIG);
    fs::write(sandbox.path("agent.js"), product::AGENT)?;
    let monitor = Monitor::start(&sandbox, &[]);
    let agents = ["a1", "a2", "a3", "a4"].map(|id| {
        Process::spawn(sandbox.program("node").args(["agent.js", "presence", "sockets", id]))
    });
    wait_until("four sessions", || monitor.sessions().len() == 4);

    let inherited = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::join_paths(
        binary.parent().map(PathBuf::from).into_iter().chain(std::env::split_paths(&inherited)),
    )?;
    let show = |line: &str| {
        println!("$ {line}");
        ensure!(
            sandbox.program("sh").args(["-c", line]).env("PATH", &path).status()?.success(),
            "`{line}` failed"
        );
        Ok(())
    };
    let end = |signal: &str, agent: &Process, left: usize| {
        show(&format!("kill -{signal} {}", agent.pid))?;
        let is_reclaimed = |dir| {
            names_in(&sandbox.path(dir)).iter().filter(|name| !name.starts_with('.')).count()
                == left
        };
        wait_until("the files to go", || is_reclaimed("presence") && is_reclaimed("sockets"));
        anyhow::Ok(())
    };
    show("presenced list")?;
    end("9", &agents[2], 3)?;
    show("presenced list")?;
    if cmd!(sh, "curl --version").quiet().read().is_ok() {
        show(
            r#"curl -s --unix-socket "$PRESENCED_SOCKET" http://localhost/v1/sessions | grep -o '"id":"a."' | xargs"#,
        )?;
    }
    println!("# On SIGUSR2, an agent closes its socket and keeps running.");
    end("USR2", &agents[0], 2)?;
    show("ls presence")?;
    show("presenced events --type dead")?;
    monitor.stop();
    Ok(())
}
