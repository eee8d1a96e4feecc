//! The arguments that say which claim `claim` and `release` are about: a name, or a path.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use presenced_api::id_of_path;
use presenced_client::{Client, Server};
use realpath_ext::{RealpathFlags, realpath};

use crate::{Failure, usage};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct TargetArgs {
    /// The claim's name, among this user's processes
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,

    /// The claim on this file or directory, which need not exist
    #[arg(long, value_name = "PATH")]
    path: Option<PathBuf>,
}

pub struct Target {
    pub id: String,
    /// The absolute path, with its links resolved.
    pub path: Option<String>,
}

impl TargetArgs {
    pub fn resolve(&self, client: &Client) -> Result<Target, Failure> {
        let Some(given) = &self.path else {
            return Ok(Target { id: self.name.clone().unwrap_or_default(), path: None });
        };
        if client.server() == Server::Fleet {
            return Err(usage(anyhow!("--path is for one host, so it cannot go with --fleet")));
        }
        let target = target_of(given).with_context(|| format!("--path {}", given.display()));
        target.map_err(usage)
    }
}

/// The monitor opens nothing, and may have another view of the files. So the links are resolved here.
fn target_of(given: &Path) -> Result<Target> {
    let absolute = std::path::absolute(given)?;
    let resolved = realpath(absolute, RealpathFlags::ALLOW_MISSING).context("cannot resolve it")?;
    let Some(path) = resolved.to_str() else { bail!("{} is not UTF-8", resolved.display()) };
    let id = id_of_path(path).map_err(anyhow::Error::msg)?;
    Ok(Target { id, path: Some(path.to_owned()) })
}
