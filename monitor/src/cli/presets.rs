//! `presenced presets`.

use std::io::{Write, stdout};

use super::{Completion, Exit, narrate, usage};
use crate::config::{PRESETS, Preset};

#[derive(clap::Args)]
pub struct Args {
    /// Print this one's keys, as a table for a configuration file
    name: Option<String>,
}

pub fn run(args: Args) -> Completion {
    match args.name.as_deref().map(Preset::named).transpose().map_err(usage)? {
        Some(preset) => write!(stdout(), "[[registry]]\n{}", preset.keys())?,
        None => {
            let rows = PRESETS.map(|preset| [preset.name.to_owned(), preset.about().summary]);
            narrate::table(["PRESET", "WATCHES"], rows)?;
        }
    }
    Ok(Exit::Yes)
}
