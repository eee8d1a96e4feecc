//! `cargo xtask agents-test`: tries the preset `agents` on the real tools, against a mock model.
//!
//! `alone.rs` takes each tool through its life and two deaths, under a monitor that runs as root.
//! `together.rs` runs them all under one that does not. `mcp.rs` has each use `presenced-mcp`, and
//! `sharing.rs` has two follow the guide and use the hook. Each part has a private host (`host.rs`).

mod alone;
mod host;
mod manual;
mod mcp;
mod sharing;
mod together;
mod tools;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use xshell::{Shell, cmd};

use self::{
    host::Host,
    tools::{NODE, TOOLS},
};
use crate::product;

const DIRECTORY: &str = "target/agents";

type Check = Box<dyn Fn(&Host) + Send>;

#[derive(clap::Args)]
pub struct Args {
    /// Only these parts [default: all]
    #[arg(value_parser = PossibleValuesParser::new(parts().into_iter().map(|(name, _)| &*name.leak())))]
    parts: Vec<String>,
}

fn parts() -> Vec<(String, Check)> {
    let mut parts = Vec::<(String, Check)>::new();
    for tool in &TOOLS {
        parts.push((tool.preset.to_owned(), Box::new(|host| alone::check(host, tool))));
        parts.push((format!("{}-mcp", tool.preset), Box::new(|host| mcp::check(host, tool))));
    }
    parts.push(("together".to_owned(), Box::new(together::check)));
    parts.push(("guide".to_owned(), Box::new(sharing::check_guide)));
    parts.push(("hook".to_owned(), Box::new(sharing::check_hook)));
    parts
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "private namespaces and another uid need root");
    for (program, flag) in [("npm", "--version"), ("tmux", "-V"), ("ip", "-V"), ("jq", "-V")] {
        cmd!(sh, "{program} {flag}")
            .quiet()
            .read()
            .with_context(|| format!("it needs `{program}`"))?;
    }
    let installed = install(sh)?;
    let mut failed = Vec::new();
    for (name, check) in parts() {
        if args.parts.is_empty() || args.parts.contains(&name) {
            println!("== {name}");
            if !passes(&installed, check)? {
                failed.push(name);
            }
        }
    }
    ensure!(failed.is_empty(), "these have failed: {}", failed.join(", "));
    println!("Passed");
    Ok(())
}

/// Returns a directory with the tools, the scripts and copies of our programs.
fn install(sh: &Shell) -> Result<PathBuf> {
    let programs = [
        product::client_binary(sh, "presenced-mcp")?,
        product::client_binary(sh, "presenced-top")?,
        "examples/edit-guard.sh".into(),
    ];
    let binary = product::binary(sh)?;
    let dir = sh.create_dir(DIRECTORY)?;
    let packages = TOOLS.iter().map(|tool| tool.package).chain([NODE]);
    cmd!(sh, "npm install --silent --save-exact --prefix {dir} {packages...}").run()?;
    for script in sh.read_dir("xtask/agents")? {
        sh.copy_file(script, &dir)?;
    }
    cmd!(sh, "install {binary} {dir}/presenced").quiet().run()?;
    cmd!(sh, "install {programs...} {dir}").quiet().run()?;
    cmd!(sh, "chmod -R go+rX {dir}").quiet().run()?;
    Ok(dir)
}

/// Runs the checks on a private host, which takes a thread of its own. They fail by panicking.
fn passes(installed: &Path, check: impl FnOnce(&Host) + Send) -> Result<bool> {
    let on_host = || Host::enter(installed).map(|host| check(&host));
    match std::thread::scope(|threads| threads.spawn(on_host).join()) {
        Ok(entered) => entered.map(|()| true),
        Err(_) => Ok(false),
    }
}
