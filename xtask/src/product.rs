//! Builds or finds the programs that the demo, the two chaos runs and the benchmark run.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{arch::Arch, cargo::Executables};

/// The source of a Node program that publishes a session as gentle-pi does.
pub const AGENT: &str = include_str!("../../examples/agent.js");

/// Returns the release binary: the one that PRESENCED_BIN names, or else a fresh build.
pub fn binary(sh: &Shell) -> Result<PathBuf> {
    if let Some(given) = sh.var_os("PRESENCED_BIN") {
        return Ok(given.into());
    }
    Executables::release(sh, "presenced", Arch::NATIVE)
}

/// Returns `presenced-mcp` or `presenced-top`: the one beside PRESENCED_BIN, or else a fresh release build.
pub fn client_binary(sh: &Shell, name: &str) -> Result<PathBuf> {
    if let Some(given) = sh.var_os("PRESENCED_BIN") {
        return Ok(PathBuf::from(given).with_file_name(name));
    }
    Executables::release(sh, name, Arch::NATIVE)
}

pub fn can_build_fleet(sh: &Shell) -> Result<()> {
    let found = cmd!(sh, "protoc --version").quiet().read().map(drop);
    found.context("presenced-fleet needs `protoc`: Debian's protobuf-compiler and libprotobuf-dev")
}

/// Returns `presenced-fleet`: the one that PRESENCED_FLEET_BIN names, or else a fresh release build.
pub fn fleet_binary(sh: &Shell) -> Result<PathBuf> {
    if let Some(given) = sh.var_os("PRESENCED_FLEET_BIN") {
        return Ok(given.into());
    }
    can_build_fleet(sh)?;
    Executables::release(sh, "presenced-fleet", Arch::NATIVE)
}
