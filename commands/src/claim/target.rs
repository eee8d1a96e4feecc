//! The arguments that say which claim `claim` and `release` are about: a name, or a path.

use std::path::PathBuf;

use anyhow::anyhow;
use presenced_client::{ClaimTarget, Client, Server};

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

impl TargetArgs {
    pub fn resolve(&self, client: &Client) -> Result<ClaimTarget, Failure> {
        let Some(path) = &self.path else {
            return Ok(ClaimTarget::name(self.name.clone().unwrap_or_default()));
        };
        if client.server() == Server::Fleet {
            return Err(usage(anyhow!("--path is for one host, so it cannot go with --fleet")));
        }
        ClaimTarget::path(path).map_err(|error| usage(anyhow!("--path {error}")))
    }
}
