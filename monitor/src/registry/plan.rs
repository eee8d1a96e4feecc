//! A registry's globs, with `~` spelled out.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::{
    config::{
        Registry, Role, paths,
        pattern::{Component, leads_to},
    },
    sys::identity,
};

const ACCOUNTS: &str = "/etc/passwd";

/// The steps from `/` to the files of one glob, for one home.
pub struct Trail {
    /// `None` leads to the list of accounts, where new homes show up.
    pub role: Option<Role>,
    /// Its index among the registry's globs.
    pub pattern: usize,
    pub steps: Vec<Component>,
}

pub struct Plan {
    pub registry: Arc<Registry>,
    pub trails: Vec<Trail>,
    homes: Vec<PathBuf>,
}

fn homes_for(registry: &Registry) -> Vec<PathBuf> {
    match registry.patterns().any(|(_, pattern)| pattern.in_home()) {
        true => paths::homes(),
        false => Vec::new(),
    }
}

impl Plan {
    /// It asks the name service for the homes, which can take long.
    pub fn new(registry: Arc<Registry>) -> Arc<Self> {
        let homes = homes_for(&registry);
        Self::with_homes(registry, homes)
    }

    pub fn with_homes(registry: Arc<Registry>, homes: Vec<PathBuf>) -> Arc<Self> {
        let mut trails = Vec::new();
        for (pattern, (role, glob)) in registry.patterns().enumerate() {
            let expanded = glob.expand(&homes).into_iter();
            trails.extend(expanded.map(|steps| Trail { role: Some(role), pattern, steps }));
        }
        if !homes.is_empty() && identity::is_root() {
            let steps = Path::new(ACCOUNTS).iter().skip(1).map(|s| Component::Literal(s.into()));
            trails.push(Trail { role: None, pattern: 0, steps: steps.collect() });
        }
        Arc::new(Self { registry, trails, homes })
    }

    /// A new plan, if the homes have changed.
    pub fn renewed(&self) -> Option<Arc<Self>> {
        let homes = homes_for(&self.registry);
        (homes != self.homes).then(|| Self::with_homes(self.registry.clone(), homes))
    }

    pub fn role_of(&self, path: &Path) -> Option<Role> {
        let excluded = self.excludes(path.file_name()?);
        self.trails.iter().filter(|t| !excluded && leads_to(&t.steps, path)).find_map(|t| t.role)
    }

    pub fn excludes(&self, name: &OsStr) -> bool {
        !self.registry.exclude.is_empty() && self.registry.exclude.contains(name)
    }

    /// Whether the registry's glob with this index matches `path`.
    pub fn pattern_matches(&self, index: usize, path: &Path) -> bool {
        self.trails.iter().any(|trail| trail.pattern == index && leads_to(&trail.steps, path))
    }
}
