//! Loads the configuration, from its file, from `--preset` and from `DIR` arguments.
//!
//! The commands call [`Config::load`] when they start, and the monitor calls it again on a reload.
//! This file reads the top-level keys, and `registry.rs` reads each `[[registry]]` table.
//!
//! A *registry* is one set of files to watch: globs for sockets and for *records* (pidfiles and the
//! like), with the rules for reading and removing them. A *preset* is a built-in registry for a
//! well-known program.

mod checks;
pub mod homes;
mod naming;
pub mod paths;
pub mod pattern;
mod presets;
mod processes;
mod registry;
mod template;

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use presenced_api::{LOCAL, Period};
pub use presenced_core::Role;
pub use presets::{AGENTS, PRESETS, Preset};
pub use registry::{Format, Registry};
use serde::Deserialize;

const FILE_SIZE_LIMIT: u64 = 1 << 20;
/// With a shorter `sweep_interval`, the periodic check would take a whole core.
const MIN_SWEEP_INTERVAL: Duration = Duration::from_millis(10);

/// Where the configuration comes from. A reload reads it again.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct ConfigArgs {
    /// Watch DIR as a registry named after it, with DIR/*.json as records and DIR/*.sock as sockets
    #[arg(value_name = "DIR")]
    pub dirs: Vec<PathBuf>,

    /// Watch a well-known program, or with `agents` seven agent tools. `presenced presets` lists them. It can be repeated
    #[arg(long = "preset", value_name = "NAME")]
    pub presets: Vec<String>,

    /// The configuration file [default: /etc/presenced/config.toml, or its XDG equivalent]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl ConfigArgs {
    pub fn is_empty(&self) -> bool {
        self.dirs.is_empty() && self.presets.is_empty() && self.config.is_none()
    }
}

pub struct Config {
    pub file: Option<PathBuf>,
    pub settings: Settings,
    pub registries: Vec<Arc<Registry>>,
    /// The built-in registry `local`, which holds the claims.
    pub claims: Arc<Registry>,
    /// The uids that may read what root may.
    pub observers: Vec<u32>,
}

/// The settings that apply to every registry.
#[derive(Clone, Copy)]
pub struct Settings {
    pub sweep_interval: Option<Duration>,
    pub stuck_after: Duration,
    pub limits: Limits,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub sessions_per_user: usize,
    pub connections_per_user: usize,
    pub waiters_per_user: usize,
    pub processes_per_user: usize,
    pub log_bytes: u64,
    pub ring_bytes: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            sessions_per_user: 20_000,
            connections_per_user: 256,
            waiters_per_user: 4096,
            processes_per_user: 10_000,
            log_bytes: 64 << 20,
            ring_bytes: 64 << 10,
        }
    }
}

/// The configuration file, as it is written.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TopLevel {
    sweep_interval: Option<Period>,
    stuck_after: Option<Period>,
    unresponsive_after: Option<Period>,
    observers: Vec<toml::Value>,
    limits: Limits,
    registry: Vec<toml::Table>,
}

impl Config {
    pub fn load(args: &ConfigArgs) -> Result<Self> {
        let has_arguments = !args.dirs.is_empty() || !args.presets.is_empty();
        let mut path = args.config.clone();
        if path.is_none() && !has_arguments {
            path = paths::config_file().filter(|default| default.exists());
        }
        let mut config = match &path {
            Some(path) => {
                let text = read(path).with_context(|| format!("cannot read {}", path.display()))?;
                Self::parse(&text).with_context(|| path.display().to_string())?
            }
            None if has_arguments => Self::parse("")?,
            None => Self::parse("[[registry]]\npreset = 'gentle-pi'")?,
        };
        config.file = path;
        config.add_presets(&args.presets)?;
        for dir in &args.dirs {
            let registry =
                Registry::for_directory(dir).with_context(|| dir.display().to_string())?;
            config.registries.push(Arc::new(registry));
        }
        let mut names = HashSet::new();
        for registry in &config.registries {
            let name = &registry.name;
            ensure!(&**name != LOCAL, "the registry name `{LOCAL}` is reserved for claims");
            ensure!(names.insert(name), "two registries are named `{name}`");
        }
        config.share_globs_between_registries();
        Ok(config)
    }

    /// Adds a registry for each `--preset`.
    fn add_presets(&mut self, names: &[String]) -> Result<()> {
        let mut of_group = Vec::new();
        for name in BTreeSet::from_iter(names) {
            let table = toml::Table::from_iter([("preset".to_owned(), name.as_str().into())]);
            self.add_table(table, &mut of_group).with_context(|| format!("--preset {name}"))?;
        }
        self.add_unless_replaced(of_group);
        Ok(())
    }

    /// Adds a table's registry, or puts the registries of a group of presets into `of_group`.
    fn add_table(&mut self, table: toml::Table, of_group: &mut Vec<Registry>) -> Result<()> {
        if table.get("preset").and_then(toml::Value::as_str) == Some(AGENTS.name) {
            ensure!(of_group.is_empty(), "two registries have the preset `{}`", AGENTS.name);
            *of_group = AGENTS.registries(&table)?;
        } else {
            self.registries.push(Arc::new(Registry::from_table(table)?));
        }
        Ok(())
    }

    /// A tool's own table replaces the group's registry of that name, so that one tool can have other keys.
    fn add_unless_replaced(&mut self, of_group: Vec<Registry>) {
        for registry in of_group {
            if self.registries.iter().all(|other| other.name != registry.name) {
                self.registries.push(Arc::new(registry));
            }
        }
    }

    /// Companions and the files in a lock directory are removed with a record, unless they are another
    /// registry's. To check that, each registry that has either gets a copy of the others' globs.
    fn share_globs_between_registries(&mut self) {
        for index in 0..self.registries.len() {
            let registry = &self.registries[index];
            let removes_other_files = registry.lock_directory
                || !registry.companions.is_empty()
                || !registry.socket_companions.is_empty();
            if !removes_other_files {
                continue;
            }
            let mut globs = Vec::new();
            for (other_index, other) in self.registries.iter().enumerate() {
                if other_index != index {
                    globs.extend(other.patterns().map(|(_, glob)| glob.clone()));
                }
            }
            let registry = Arc::get_mut(&mut self.registries[index]).expect("it is not shared yet");
            registry.other_registries_globs = globs;
        }
    }

    fn parse(text: &str) -> Result<Self> {
        let TopLevel {
            sweep_interval,
            stuck_after,
            unresponsive_after,
            observers,
            limits,
            registry,
        } = toml::from_str(text)?;
        let stuck_after = stuck_after.map_or(Duration::from_secs(600), |period| period.0);
        let sweep_interval = sweep_interval.map(|period| period.0);
        ensure!(sweep_interval != Some(Duration::ZERO), "sweep_interval must be longer than zero");
        if sweep_interval.is_some_and(|interval| interval < MIN_SWEEP_INTERVAL) {
            log::warn!("sweep_interval is raised to its floor of {MIN_SWEEP_INTERVAL:?}");
        }
        let sweep_interval = sweep_interval.map(|interval| interval.max(MIN_SWEEP_INTERVAL));
        ensure!(limits.sessions_per_user > 0, "limits.sessions_per_user must be at least 1");
        ensure!(limits.connections_per_user > 0, "limits.connections_per_user must be at least 1");
        ensure!(limits.processes_per_user > 0, "limits.processes_per_user must be at least 1");
        ensure!(limits.log_bytes >= 4096, "limits.log_bytes must be at least 4096");
        ensure!(
            limits.ring_bytes >= 4096 && limits.ring_bytes.is_power_of_two(),
            "limits.ring_bytes must be a power of two, and at least 4096"
        );
        let unresponsive_after = unresponsive_after.unwrap_or(Period(Duration::from_secs(10)));
        let mut config = Self {
            file: None,
            settings: Settings { sweep_interval, stuck_after, limits },
            registries: Vec::new(),
            claims: Arc::new(Registry::local(unresponsive_after)),
            observers: observers.iter().map(uid_of).collect::<Result<_>>().context("observers")?,
        };
        let mut of_group = Vec::new();
        for (index, table) in registry.into_iter().enumerate() {
            let label = match table.get("name").or(table.get("preset")).and_then(|v| v.as_str()) {
                Some(name) => format!("registry `{name}`"),
                None => format!("registry number {}", index + 1),
            };
            config.add_table(table, &mut of_group).context(label)?;
        }
        config.add_unless_replaced(of_group);
        Ok(config)
    }
}

/// Reads one entry of `observers` or `users`, which is a uid or a user name.
fn uid_of(user: &toml::Value) -> Result<u32> {
    let uid = match user {
        toml::Value::Integer(uid) => u32::try_from(*uid).ok(),
        toml::Value::String(name) => {
            name.parse().ok().or_else(|| uzers::get_user_by_name(name).map(|user| user.uid()))
        }
        _ => None,
    };
    uid.with_context(|| format!("{user} is neither a uid nor the name of a user"))
}

fn read(path: &Path) -> Result<String> {
    let text = io::read_to_string(fs::File::open(path)?.take(FILE_SIZE_LIMIT + 1))?;
    ensure!(text.len() as u64 <= FILE_SIZE_LIMIT, "it is larger than 1 MiB");
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_recipe_in_the_manual_loads_and_has_no_unused_key() {
        let blocks = include_str!("../../../docs/registries.md").split("```toml").skip(1);
        let recipes: String = blocks.flat_map(|block| block.split("```").next()).collect();
        let registries = Config::parse(&recipes).unwrap().registries;
        assert!(registries.len() >= 10);
        for registry in registries {
            assert_eq!(registry.unused_keys(), [].into(), "in {}", registry.name);
            assert_eq!(registry.unused_groups(), [""; 0], "in {}", registry.name);
        }
    }
}
