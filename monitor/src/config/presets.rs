//! The registries of well-known programs, which are data in `monitor/presets`.

use anyhow::{Context, Result};
use serde::Deserialize;

macro_rules! presets {
    ($($name:literal),*) => {
        [$(Preset { name: $name, file: include_str!(concat!("../../presets/", $name, ".toml")) }),*]
    };
}

pub const PRESETS: [Preset; 12] = presets![
    "chromium",
    "gajae-code",
    "gentle-pi",
    "instar",
    "jupyter",
    "neovim",
    "postgres",
    "ssh-agent",
    "ssh-control",
    "vscode",
    "x11",
    "zellij"
];

/// What follows this in a preset's file is no part of its registry.
const ABOUT: &str = "\n[about]\n";

#[derive(Clone, Copy)]
pub struct Preset {
    pub name: &'static str,
    file: &'static str,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct About {
    pub summary: String,
    /// The last parts of its records' paths, by which `discover` knows them in any directory.
    #[serde(default)]
    pub anywhere: Vec<String>,
}

impl Preset {
    pub fn named(name: &str) -> Result<Self> {
        PRESETS.into_iter().find(|preset| preset.name == name).with_context(|| {
            let names = PRESETS.map(|preset| preset.name).join(", ");
            format!("unknown preset `{name}`: there are {names}")
        })
    }

    fn halves(self) -> (&'static str, &'static str) {
        self.file.split_once(ABOUT).expect("a test reads each preset")
    }

    /// The keys of its `[[registry]]`, as TOML.
    pub fn keys(self) -> &'static str {
        self.halves().0
    }

    pub fn about(self) -> About {
        toml::from_str(self.halves().1).expect("a test reads each preset")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Registry;

    #[test]
    fn each_preset_is_a_registry_of_its_name_whose_every_key_has_an_effect() {
        let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/presets")).unwrap();
        assert_eq!(files.count(), PRESETS.len());
        for preset in PRESETS {
            let mut keys: toml::Table = preset.keys().parse().unwrap();
            if !keys.contains_key("sockets") && !keys.contains_key("records") {
                let globs = preset.about().anywhere.into_iter().map(|end| format!("/src/{end}"));
                keys.insert("records".to_owned(), globs.collect::<Vec<_>>().into());
            }
            let registry = Registry::from_table(keys).unwrap();
            assert_eq!((&*registry.name, registry.idle_keys()), (preset.name, [].into()));
            assert!(!preset.about().summary.is_empty());
        }
    }
}
