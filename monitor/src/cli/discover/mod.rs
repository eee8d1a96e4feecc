//! `presenced discover`: prints a configuration for the programs that have files on this host.
//!
//! It walks the usual directories, suggests each preset that has files or processes, and then suggests
//! registries for the dead sockets and records that are left. It changes nothing.
//!
//! A *registry* is one `[[registry]]` table of the configuration, and a *preset* is a built-in one
//! for a well-known program. A socket file is *dead* if nothing is bound to it.

mod dead_records;
mod dead_sockets;
mod naming;
mod presets;
mod walk;

use std::{
    fmt,
    io::{Write, stdout},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use presenced_api::text::Escaped;

use self::{naming::RegistryNames, walk::Walk};
use super::{Completion, Exit, usage};
use crate::evidence::{HOST, is_wsl};

/// At most this many registries are suggested for dead sockets, and as many for dead records.
const REGISTRY_LIMIT: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// Look only under these [default: the presets' paths, /tmp, /run, /var/tmp, /dev/shm and the homes]
    #[arg(value_name = "DIR")]
    dirs: Vec<PathBuf>,
}

/// One `[[registry]]` table to print.
struct Suggestion {
    /// These lines are printed above the table, to say why it is suggested.
    comments: Vec<String>,
    keys: Vec<(&'static str, toml::Value)>,
}

impl Suggestion {
    /// Nothing is known of such a program, which may need its stale files. So they are only observed.
    fn for_unknown_program(
        found: &str,
        mut keys: Vec<(&'static str, toml::Value)>,
        id: Option<&str>,
    ) -> Self {
        if let Some(id) = id {
            keys.push(("id", id.into()));
        }
        keys.push(("reap", false.into()));
        let advice =
            "No preset knows their program. Delete `reap = false` if it does not need them.";
        Self { comments: vec![format!("Found {found}"), advice.to_owned()], keys }
    }
}

/// Drops the suggestions past the limit, and says so in `left_out`. `files` is what their directories have.
fn limit_suggestions(suggestions: &mut Vec<Suggestion>, files: &str, left_out: &mut Vec<String>) {
    if suggestions.len() > REGISTRY_LIMIT {
        left_out
            .push(format!("{} more directories with {files}", suggestions.len() - REGISTRY_LIMIT));
        suggestions.truncate(REGISTRY_LIMIT);
    }
}

impl fmt::Display for Suggestion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for line in &self.comments {
            writeln!(f, "# {}", Escaped(line))?;
        }
        writeln!(f, "[[registry]]")?;
        for (key, value) in &self.keys {
            writeln!(f, "{key} = {value}")?;
        }
        Ok(())
    }
}

pub fn run(args: Args) -> Completion {
    let mut dirs = Vec::new();
    for dir in &args.dirs {
        let resolved = resolve_directory(dir).with_context(|| dir.display().to_string());
        dirs.push(resolved.map_err(usage)?);
    }
    let mut walk = Walk::over(if dirs.is_empty() { walk::default_roots() } else { dirs.clone() });
    let mut suggestions = presets::suggest(&dirs, &mut walk);
    let mut names = RegistryNames::new();
    suggestions.extend(dead_sockets::suggest(&mut walk, &mut names));
    suggestions.extend(dead_records::suggest(&mut walk, &mut names));

    let mut out = stdout().lock();
    if suggestions.is_empty() {
        writeln!(
            out,
            "# presenced discover found no preset's files and no dead socket or record."
        )?;
        writeln!(out, "# docs/registries.md says how to describe a program's files.")?;
    } else {
        writeln!(
            out,
            "# From presenced discover. To try it: presenced sweep --dry-run --config FILE"
        )?;
    }
    if HOST.in_container() {
        let environment = if is_wsl() { "WSL2 distribution" } else { "container" };
        writeln!(
            out,
            "# Here a pid alone proves nothing. Add `assume_local = true` to each registry"
        )?;
        writeln!(out, "# that only this {environment} writes to.")?;
    }
    for note in &walk.left_out {
        writeln!(out, "# Left out: {}.", Escaped(note))?;
    }
    for suggestion in &suggestions {
        write!(out, "\n{suggestion}")?;
    }
    Ok(Exit::Yes)
}

/// Returns the canonical path of a `DIR` argument. Fails unless it is a directory that can be listed.
fn resolve_directory(path: &Path) -> std::io::Result<PathBuf> {
    path.read_dir()?;
    path.canonicalize()
}

/// Returns the file's device and inode, which are the same by whatever path it is reached.
fn file_id(path: &Path) -> Option<(u64, u64)> {
    path.symlink_metadata().ok().map(|file| (file.dev(), file.ino()))
}

/// Whether a glob has no character that would have to be escaped for a terminal.
fn is_printable(glob: &str) -> bool {
    Escaped(glob).to_string() == glob
}

/// Writes a number with its noun, as in `1 socket` and `2 sockets`.
fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
