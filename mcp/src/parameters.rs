//! The tools' parameters. A model reads the doc comments of their fields.
//!
//! Each optional field is described by its plain type, with `#[schemars(with)]`. Some models' APIs
//! refuse the usual schema of an `Option`, which lists two types. `skip_serializing_if` keeps
//! `"default": null` out of the schema.

use std::{path::Path, time::Duration};

use presenced_api::PATH_PREFIX;
use presenced_client::{ClaimTarget, SessionKey};
use presenced_commands::parse_name;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::reply::Failure;

/// No call waits for longer than a day.
const LONGEST_WAIT_SECONDS: f64 = 86_400.0;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListAgents {
    /// Only the agents of this tool, such as `claude-code`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String")]
    pub registry: Option<String>,
    /// Only the agents that work in this directory or below it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String")]
    pub directory: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Why {
    /// The agent, as `list_agents` names it: REGISTRY/ID.
    pub agent: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WaitFor {
    /// The agent, as `list_agents` names it: REGISTRY/ID.
    pub agent: String,
    /// For how long to wait. The default is 50, as some agent tools give up on a call after a minute.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "f64")]
    pub wait_seconds: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListOrphans {
    /// Only those of this agent: REGISTRY/ID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String")]
    pub agent: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Claim {
    /// A name that the agents have agreed on, such as `build`. Give this or `path`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String")]
    pub name: Option<String>,
    /// A file or directory, best given as an absolute path. It need not exist.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String")]
    pub path: Option<String>,
    /// How many may hold this name at once, from 1 to 1024. All who claim it must give the same number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "i64")]
    pub slots: Option<i64>,
    /// If it is held, for how long to wait in turn. The default is 0. Some agent tools give up on a call
    /// after a minute.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "f64")]
    pub wait_seconds: Option<f64>,
    /// A few words for your peers on what you are doing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String")]
    pub note: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Release {
    /// The name that you claimed. Give this or `path`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String")]
    pub name: Option<String>,
    /// The path that you claimed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String")]
    pub path: Option<String>,
}

/// Some models fill in every optional text with an empty one.
pub fn unless_empty(text: Option<String>) -> Option<String> {
    text.filter(|text| !text.is_empty())
}

pub fn agent_key(agent: &str) -> Result<SessionKey, Failure> {
    parse_name(agent).map_err(|_| {
        Failure::bad_request("`agent` is REGISTRY/ID, as `list_agents` gives it: claude-code/4242")
    })
}

pub fn claim_target(name: Option<String>, path: Option<String>) -> Result<ClaimTarget, Failure> {
    match (unless_empty(name), unless_empty(path)) {
        // Such a name would look like a path in every listing, but would not cover what is below it.
        (Some(name), None) if name.starts_with(PATH_PREFIX) => {
            Err(Failure::bad_request("give a path as `path`, and not in `name`"))
        }
        (Some(name), None) => Ok(ClaimTarget::name(name)),
        (None, Some(path)) => path_target(&path),
        _ => Err(Failure::bad_request("give either `name` or `path`")),
    }
}

/// Resolves a path that a model has given. No shell has expanded a `~` at its start.
pub fn path_target(path: &str) -> Result<ClaimTarget, Failure> {
    if !path.starts_with('~') {
        return Ok(ClaimTarget::path(path)?);
    }
    match (Path::new(path).strip_prefix("~"), std::env::home_dir()) {
        (Ok(below), Some(home)) => Ok(ClaimTarget::path(home.join(below))?),
        _ => Err(Failure::bad_request("this `~` cannot be expanded: give an absolute path")),
    }
}

pub fn wait_time(seconds: f64) -> Result<Duration, Failure> {
    if !(0.0..=LONGEST_WAIT_SECONDS).contains(&seconds) {
        let message = format!("`wait_seconds` is from 0 to {LONGEST_WAIT_SECONDS}");
        return Err(Failure::bad_request(message));
    }
    Ok(Duration::from_secs_f64(seconds))
}
