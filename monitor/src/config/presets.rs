//! The presets: ready-made registries for well-known programs.
//!
//! Each is a TOML file in `monitor/presets`, compiled into the binary. The file starts with the keys
//! of a `[[registry]]` table. An `[about]` table follows, for `presenced presets` and `discover`.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::Registry;

macro_rules! presets {
    ($($name:literal),*) => {
        [$(Preset { name: $name, file: include_str!(concat!("../../presets/", $name, ".toml")) }),*]
    };
}

pub const PRESETS: [Preset; 18] = presets![
    "chromium",
    "claude-code",
    "codex",
    "copilot",
    "gajae-code",
    "gemini",
    "gentle-pi",
    "instar",
    "jupyter",
    "neovim",
    "opencode",
    "postgres",
    "qwen-code",
    "ssh-agent",
    "ssh-control",
    "vscode",
    "x11",
    "zellij"
];

pub const AGENTS: PresetGroup = PresetGroup {
    name: "agents",
    members: &["claude-code", "codex", "copilot", "gemini", "gentle-pi", "opencode", "qwen-code"],
};

/// These keys mean the same for every tool, so they can be given once for a group of presets.
const GROUP_KEYS: [&str; 10] = [
    "users",
    "tree",
    "orphans_after",
    "spare",
    "unresponsive_after",
    "reap",
    "grace",
    "close_grace",
    "protected",
    "assume_local",
];

/// One name for several presets. Each of them becomes a registry of its own name.
pub struct PresetGroup {
    pub name: &'static str,
    members: &'static [&'static str],
}

impl PresetGroup {
    pub fn members(&self) -> Vec<Preset> {
        PRESETS.into_iter().filter(|preset| self.members.contains(&preset.name)).collect()
    }

    /// Returns a registry for each member, with the keys of the group's table.
    pub fn registries(&self, table: &toml::Table) -> Result<Vec<Registry>> {
        for key in table.keys() {
            ensure!(
                key == "preset" || GROUP_KEYS.contains(&key.as_str()),
                "`{key}` needs a registry with one tool's preset. Beside `{}`, there can be {}",
                self.name,
                GROUP_KEYS.join(", ")
            );
        }
        let mut registries = Vec::new();
        for preset in self.members() {
            let mut table = table.clone();
            table.insert("preset".to_owned(), preset.name.into());
            // The group may forbid removals, but must not allow them where a tool needs its stale files.
            if table.get("reap") == Some(&true.into()) {
                table.remove("reap");
            }
            let mut registry = Registry::from_table(table)?;
            // A key is worth writing for the group even if some of its members have no use for it.
            registry.written_keys.clear();
            registries.push(registry);
        }
        Ok(registries)
    }

    pub fn summary(&self) -> String {
        format!("all of {}", self.members.join(", "))
    }
}

/// This line ends the registry's keys in a preset's file.
const ABOUT: &str = "\n[about]\n";

#[derive(Clone, Copy)]
pub struct Preset {
    pub name: &'static str,
    file: &'static str,
}

/// A preset's `[about]` table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct About {
    pub summary: String,
    /// Globs for the ends of its records' paths. `discover` recognises them in any directory by these.
    #[serde(default)]
    pub anywhere: Vec<String>,
    /// The directories that its program makes in a user's home, which show that the program is used.
    #[serde(default)]
    pub in_home: Vec<String>,
}

impl Preset {
    pub fn named(name: &str) -> Result<Self> {
        PRESETS.into_iter().find(|preset| preset.name == name).with_context(|| {
            let names = PRESETS.map(|preset| preset.name).join(", ");
            format!("unknown preset `{name}`: there are {}, {names}", AGENTS.name)
        })
    }

    fn keys_and_about(self) -> (&'static str, &'static str) {
        self.file.split_once(ABOUT).expect("a test reads each preset")
    }

    /// Returns the keys of its `[[registry]]`, as TOML.
    pub fn keys(self) -> &'static str {
        self.keys_and_about().0
    }

    pub fn about(self) -> About {
        toml::from_str(self.keys_and_about().1).expect("a test reads each preset")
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
        assert_eq!(AGENTS.members().len(), AGENTS.members.len());
        for preset in PRESETS {
            let mut keys: toml::Table = preset.keys().parse().unwrap();
            if !["records", "sockets", "processes"].iter().any(|key| keys.contains_key(*key)) {
                let globs = preset.about().anywhere.into_iter().map(|end| format!("/src/{end}"));
                keys.insert("records".to_owned(), globs.collect::<Vec<_>>().into());
            }
            let registry = Registry::from_table(keys).unwrap();
            assert_eq!((&*registry.name, registry.unused_keys()), (preset.name, [].into()));
            assert!(!preset.about().summary.is_empty());
        }
    }

    #[test]
    fn an_agent_is_found_by_its_command_line_and_a_mention_of_it_is_not() {
        let cases = [
            ("gemini", true, "node /usr/local/bin/gemini"),
            ("gemini", true, "/n/node --max-old-space-size=12052 /a/node_modules/.bin/gemini -y"),
            ("gemini", true, "node /a/@google/gemini-cli/bundle/gemini.js --resume"),
            ("gemini", false, "node server.js /usr/local/bin/gemini"),
            ("gemini", false, "node /usr/local/bin/gemini-proxy"),
            ("copilot", true, "copilot --continue"),
            ("copilot", true, "/my tools/node_modules/@github/copilot-linux-x64/copilot"),
            ("copilot", false, "node /usr/local/bin/copilot"),
            ("copilot", false, "/a/copilot-language-server --stdio"),
            ("codex", true, "/a/bin/codex"),
            ("codex", true, "codex exec restart the app-server"),
            ("codex", false, "/a/bin/codex app-server --listen unix:// --managed-daemon"),
            ("codex", false, "/a/bin/codex app-server daemon pid-update-loop"),
        ];
        for (preset, expected, line) in cases {
            let keys = Preset::named(preset).unwrap().keys().parse().unwrap();
            assert_eq!(Registry::from_table(keys).unwrap().has_command(line), expected, "{line}");
        }
    }
}
