//! Finds the directories that a preset's program keeps in a user's home. They show that the program is used
//! on this host, even if it leaves no record. `presenced discover` and `presenced run` both go by them.

use std::path::PathBuf;

use super::inspect::may_show;
use crate::{
    config::{AGENTS, Preset, homes},
    sys::dir::{Dir, Reached},
};

/// Returns the preset's directories in these homes. Unless `under` is empty, only paths under one of those
/// are looked at. A filesystem that can hang is not entered.
pub fn directories_of(preset: Preset, homes: &[PathBuf], under: &[PathBuf]) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for name in preset.about().in_home {
        for path in homes.iter().map(|home| home.join(&name)) {
            if (under.is_empty() || under.iter().any(|dir| path.starts_with(dir)))
                && let Ok(Reached::Local(dir)) = Dir::open_warily(&path)
                && dir.stat().is_ok_and(|stat| may_show(stat.st_uid))
            {
                found.push(path);
            }
        }
    }
    found
}

/// Logs that the preset `agents` exists, if some tool of that is used here and is not among `watched`.
/// This asks the name service for the homes, which can take a long time.
pub fn mention_unwatched_agents(watched: &[String]) {
    let mut presets = AGENTS.members();
    presets.retain(|preset| !watched.iter().any(|name| name == preset.name));
    if presets.is_empty() {
        return;
    }
    let homes = homes::all();
    presets.retain(|preset| !directories_of(*preset, &homes, &[]).is_empty());
    if !presets.is_empty() {
        let names = Vec::from_iter(presets.iter().map(|preset| preset.name)).join(", ");
        log::info!(
            "this host has files of {names}, which are not watched. Use `--preset agents`, \
            or add a registry with `preset = \"agents\"` to the configuration file"
        );
    }
}
