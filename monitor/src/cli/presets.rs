//! `presenced presets`: lists the built-in presets, or prints one as a configuration.
//!
//! A preset is a ready-made `[[registry]]` table for the files of a well-known program.

use std::io::{Write, stdout};

use super::{Completion, Exit, narrate, usage};
use crate::config::{AGENTS, PRESETS, Preset};

#[derive(clap::Args)]
pub struct Args {
    /// Print this preset's keys, as a table for a configuration file
    name: Option<String>,
}

pub fn run(args: Args) -> Completion {
    match args.name.as_deref() {
        Some(name) if name == AGENTS.name => {
            let tables = Vec::from_iter(AGENTS.members().into_iter().map(table));
            write!(stdout(), "{}", tables.join("\n"))?;
        }
        Some(name) => write!(stdout(), "{}", table(Preset::named(name).map_err(usage)?))?,
        None => {
            let mut rows = vec![[AGENTS.name.to_owned(), AGENTS.summary()]];
            rows.extend(PRESETS.map(|preset| [preset.name.to_owned(), preset.about().summary]));
            narrate::table(["PRESET", "WATCHES"], rows)?;
        }
    }
    Ok(Exit::Yes)
}

fn table(preset: Preset) -> String {
    format!("[[registry]]\n{}", preset.keys())
}
