//! The monitor that the demo, the chaos run and the benchmark drive.

use std::path::PathBuf;

use anyhow::Result;
use xshell::Shell;

use crate::vm::cargo::Executables;

pub const AGENT: &str = include_str!("../../examples/agent.js");

/// The release binary: the one that PRESENCED_BIN names, or else a fresh build.
pub fn binary(sh: &Shell) -> Result<PathBuf> {
    if let Some(given) = sh.var_os("PRESENCED_BIN") {
        return Ok(given.into());
    }
    Ok(Executables::build(sh, "build --package presenced")?.get("presenced")?.to_owned())
}
