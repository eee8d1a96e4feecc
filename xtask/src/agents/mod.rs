//! `cargo xtask agents-test`: tries the preset `agents` on the real tools, against a mock model.
//!
//! `alone.rs` takes each tool through its life and two deaths, under a monitor that runs as root.
//! `together.rs` runs them all under one that does not. Each has a private host (`host.rs`).

mod alone;
mod host;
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
const TOGETHER: &str = "together";

#[derive(clap::Args)]
pub struct Args {
    /// Only these parts [default: all]
    #[arg(value_parser = PossibleValuesParser::new(TOOLS.iter().map(|tool| tool.preset).chain([TOGETHER])))]
    parts: Vec<String>,
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), "private namespaces and another uid need root");
    for (program, flag) in [("npm", "--version"), ("tmux", "-V"), ("ip", "-V")] {
        cmd!(sh, "{program} {flag}")
            .quiet()
            .read()
            .with_context(|| format!("it needs `{program}`"))?;
    }
    let installed = install(sh)?;
    let is_wanted = |part: &str| args.parts.is_empty() || args.parts.iter().any(|it| it == part);
    let mut failed = Vec::new();
    for tool in TOOLS.iter().filter(|tool| is_wanted(tool.preset)) {
        println!("== {}", tool.package);
        if !passes(&installed, |host| alone::check(host, tool))? {
            failed.push(tool.preset);
        }
    }
    if is_wanted(TOGETHER) {
        println!("== all together, without root");
        if !passes(&installed, together::check)? {
            failed.push(TOGETHER);
        }
    }
    ensure!(failed.is_empty(), "these have failed: {}", failed.join(", "));
    println!("Passed");
    Ok(())
}

/// Returns a directory with the tools, the scripts and a copy of `presenced`.
fn install(sh: &Shell) -> Result<PathBuf> {
    let binary = product::binary(sh)?;
    let dir = sh.create_dir(DIRECTORY)?;
    let packages = TOOLS.iter().map(|tool| tool.package).chain([NODE]);
    cmd!(sh, "npm install --silent --save-exact --prefix {dir} {packages...}").run()?;
    for script in sh.read_dir("xtask/agents")? {
        sh.copy_file(script, &dir)?;
    }
    cmd!(sh, "install {binary} {dir}/presenced").quiet().run()?;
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
