//! Release builds, since a guest is usually emulated.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

/// What one cargo command built, by target name.
pub struct Executables(HashMap<String, PathBuf>);

impl Executables {
    pub fn build(sh: &Shell, command: &str) -> Result<Self> {
        let messages = cmd!(sh, "cargo")
            .args(command.split(' '))
            .args(["--release", "--locked", "--message-format=json-render-diagnostics"])
            .read()?;
        let executables = messages.lines().filter_map(|line| {
            let message: Value = serde_json::from_str(line).ok()?;
            let name = message["target"]["name"].as_str()?;
            Some((name.to_owned(), message["executable"].as_str()?.into()))
        });
        Ok(Self(executables.collect()))
    }

    pub fn get(&self, name: &str) -> Result<&Path> {
        self.0.get(name).map(PathBuf::as_path).with_context(|| format!("cargo built no `{name}`"))
    }
}
