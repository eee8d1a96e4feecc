//! Finds which presets have files or processes on this host, for `presenced discover`.
//!
//! Each preset is tried with its own globs. Where the walk found files that look like its records in
//! another directory, such as a project's, a glob for that directory is tried and added too.
//!
//! A *preset* is a built-in configuration for a well-known program. Its *records* are the files,
//! such as pidfiles, in which that program announces itself.

use std::{
    collections::{BTreeSet, HashSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, anyhow};
use presenced_api::text::as_path;
use toml::Table;

use super::{Suggestion, count, file_id, is_printable, walk::Walk};
use crate::{
    cli::{
        home_directories,
        inspect::{Inspection, may_show},
        watchdog::WatchedThread,
    },
    config::{
        PRESETS, Preset, Registry, homes,
        pattern::{Component, Pattern, literal_components, matches_path, to_glob_text},
    },
    evidence::process::{self, Stat},
    registry::inventory::Inventory,
    search::named::matching_arguments,
};

/// For each preset, at most this many directories outside its own globs are tried.
const EXTRA_DIRECTORY_LIMIT: usize = 256;

/// The values of a registry's `records` and `sockets`.
#[derive(Clone, PartialEq)]
struct Globs {
    records: Vec<String>,
    sockets: Vec<String>,
}

/// The files that a preset would take for sessions.
#[derive(Default)]
struct FoundFiles {
    /// Its records and sockets.
    paths: Vec<Arc<Path>>,
    records: usize,
    dead_sockets: usize,
    /// The device and inode of each of those files, and of each socket that a record names.
    covered: HashSet<(u64, u64)>,
    /// There were more extra directories than were tried.
    is_partial: bool,
    /// The program's directories in the users' homes.
    home_directories: Vec<PathBuf>,
    /// How many processes the preset would find by name.
    processes: usize,
}

/// Suggests each preset whose program is used here. The files that these cover are taken out of `walk`.
///
/// `dirs` are the directories that the user asked to look under. If empty, it means the whole host.
pub fn suggest(dirs: &[PathBuf], walk: &mut Walk) -> Vec<Suggestion> {
    // The searches run side by side, so that a hung filesystem is not waited for by each in turn.
    let mut searches = Vec::new();
    for preset in PRESETS {
        let dirs = dirs.to_vec();
        let possible_records = possible_records_of(preset, walk);
        let work = move |progress: &dyn Fn()| search(preset, &dirs, possible_records, progress);
        searches.push((preset, WatchedThread::spawn(work)));
    }

    let presets_own: HashSet<&Path> = walk.possible_records.iter().map(|it| &*it.path).collect();
    walk.pid_records.retain(|record| !presets_own.contains(&*record.path));

    let mut suggestions = Vec::new();
    for (preset, thread) in searches {
        let result = thread.wait().unwrap_or_else(|| Err(anyhow!("a filesystem is not answering")));
        let (globs, found) = match result {
            Ok(result) => result,
            Err(error) => {
                walk.left_out.push(format!("the preset {}: {error}", preset.name));
                continue;
            }
        };
        if found.is_partial {
            walk.left_out.push(format!(
                "the preset {}'s directories past the first {EXTRA_DIRECTORY_LIMIT}",
                preset.name
            ));
        }
        walk.dead_sockets
            .retain(|path| file_id(path).is_none_or(|id| !found.covered.contains(&id)));
        // A program's other files, in its own directories, are left out of its preset on purpose.
        walk.pid_records.retain(|record| {
            !found.home_directories.iter().any(|dir| record.path.starts_with(dir))
                && file_id(&record.path).is_none_or(|id| !found.covered.contains(&id))
        });
        if !found.paths.is_empty() || found.processes > 0 || !found.home_directories.is_empty() {
            suggestions.push(suggest_preset(preset, globs, &found));
        }
    }
    suggestions
}

/// Returns the files that look like this preset's records, each with a glob for such files in its
/// directory.
fn possible_records_of(preset: Preset, walk: &Walk) -> Vec<(PathBuf, String)> {
    let mut possible = Vec::new();
    for record in &walk.possible_records {
        if record.preset == preset.name
            && let Some(dir) = record.path.parent()
        {
            let mut components = literal_components(dir);
            components.push(record.name_glob.clone());
            if let Some(glob) = printable_glob(&components) {
                possible.push((record.path.clone(), glob));
            }
        }
    }
    possible
}

/// Returns the globs to suggest for this preset, and the files that they find.
fn search(
    preset: Preset,
    dirs: &[PathBuf],
    possible_records: Vec<(PathBuf, String)>,
    progress: &dyn Fn(),
) -> Result<(Globs, FoundFiles)> {
    let mut globs = Globs::of(preset).narrowed_to(dirs);
    let mut found = globs.find_files(preset, progress)?;

    let mut extra_globs = BTreeSet::new();
    let mut tried = BTreeSet::new();
    for (path, glob) in possible_records {
        let is_uncovered = file_id(&path).is_some_and(|id| !found.covered.contains(&id));
        if is_uncovered && tried.insert(glob.clone()) && tried.len() <= EXTRA_DIRECTORY_LIMIT {
            let only_this = Globs { records: vec![glob.clone()], sockets: Vec::new() };
            if only_this.find_files(preset, progress)?.records > 0 {
                extra_globs.insert(glob);
            }
        }
    }
    if !extra_globs.is_empty() {
        globs.records.extend(extra_globs);
        found = globs.find_files(preset, progress)?;
    }
    found.is_partial = tried.len() > EXTRA_DIRECTORY_LIMIT;
    // Listing the homes asks the name service, and most presets have no directory there.
    if !preset.about().in_home.is_empty() {
        found.home_directories = home_directories::directories_of(preset, &homes::all(), dirs);
    }
    if dirs.is_empty() {
        found.processes = count_processes(preset, progress)?;
    }
    Ok((globs, found))
}

fn count_processes(preset: Preset, progress: &dyn Fn()) -> Result<usize> {
    let keys: Table = preset.keys().parse()?;
    if !keys.contains_key("processes") {
        return Ok(0);
    }
    let registry = Registry::from_table(keys)?;
    let mut count = 0;
    for pid in process::numbers_in("/proc")? {
        progress();
        if let Some(uid) = process::uid_of(pid).filter(|uid| may_show(*uid))
            && let Ok(stat) = Stat::read(pid)
            && matching_arguments(&stat, uid, &registry).is_some()
        {
            count += 1;
        }
    }
    Ok(count)
}

fn suggest_preset(preset: Preset, globs: Globs, found: &FoundFiles) -> Suggestion {
    let sockets = found.paths.len() - found.records;
    let mut counts = Vec::new();
    if found.records > 0 {
        counts.push(count(found.records, "record"));
    }
    if sockets > 0 {
        counts.push(format!("{} ({} dead)", count(sockets, "socket"), found.dead_sockets));
    }
    let mut comments = vec![format!("For {}.", preset.about().summary)];
    if let Some(example) = found.paths.first() {
        comments.push(format!("Found {}, such as {}", counts.join(" and "), example.display()));
    } else if let Some(directory) = found.home_directories.first() {
        comments.push(format!("Found its directory {}", directory.display()));
    }
    match found.processes {
        0 => {}
        1 => comments.push("Found 1 running process.".to_owned()),
        many => comments.push(format!("Found {many} running processes.")),
    }
    let defaults = Globs::of(preset);
    if defaults.sockets.iter().any(|glob| glob.starts_with("~/")) {
        comments.push("If this host exports its homes, add `reap = false`: others' live sockets look dead here.".to_owned());
    }

    let mut keys = vec![("preset", preset.name.into())];
    // No file was found, so the preset keeps its own globs. Narrower ones could miss its later files.
    if found.paths.is_empty() {
        return Suggestion { comments, keys };
    }
    if globs.records != defaults.records {
        keys.push(("records", globs.records.into()));
    }
    if globs.sockets != defaults.sockets {
        keys.push(("sockets", globs.sockets.into()));
    }
    Suggestion { comments, keys }
}

fn printable_glob(components: &[Component]) -> Option<String> {
    to_glob_text(components).filter(|glob| is_printable(glob))
}

/// Returns globs for just the files that one of `globs` matches under one of `dirs`.
fn narrow(globs: Vec<String>, dirs: &[PathBuf], homes: &[PathBuf]) -> Vec<String> {
    let mut narrowed = Vec::new();
    for pattern in globs.into_iter().flat_map(Pattern::try_from) {
        for components in pattern.expand(homes) {
            for dir in dirs {
                if let Some(glob) = narrow_to_dir(&components, dir)
                    && !narrowed.contains(&glob)
                {
                    narrowed.push(glob);
                }
            }
        }
    }
    narrowed
}

/// If the glob leads through `dir`, returns it with its first components replaced by `dir`.
fn narrow_to_dir(components: &[Component], dir: &Path) -> Option<String> {
    let mut narrowed = literal_components(dir);
    let (start, rest) = components.split_at_checked(narrowed.len())?;
    if rest.is_empty() || !matches_path(start, dir) {
        return None;
    }
    narrowed.extend_from_slice(rest);
    printable_glob(&narrowed)
}

impl Globs {
    /// Returns the preset's own globs.
    fn of(preset: Preset) -> Self {
        let keys: Table = preset.keys().parse().unwrap_or_default();
        let list =
            |key| keys.get(key).and_then(|list| list.clone().try_into().ok()).unwrap_or_default();
        Self { records: list("records"), sockets: list("sockets") }
    }

    /// Narrows the globs to what lies under `dirs`, if any are given.
    fn narrowed_to(self, dirs: &[PathBuf]) -> Self {
        if dirs.is_empty() || dirs.iter().any(|dir| dir == "/") {
            return self;
        }
        let homes = homes::all();
        Self {
            records: narrow(self.records, dirs, &homes),
            sockets: narrow(self.sockets, dirs, &homes),
        }
    }

    /// Finds the files that the preset would take for sessions if it had these globs.
    fn find_files(&self, preset: Preset, progress: &dyn Fn()) -> Result<FoundFiles> {
        let mut found = FoundFiles::default();
        if self.records.is_empty() && self.sockets.is_empty() {
            return Ok(found);
        }
        let mut keys = Table::new();
        keys.insert("preset".to_owned(), preset.name.into());
        keys.insert("records".to_owned(), self.records.clone().into());
        keys.insert("sockets".to_owned(), self.sockets.clone().into());
        let registry = Arc::new(Registry::from_table(keys)?);

        for (path, (uid, role)) in Inventory::take(registry.clone(), progress)?.files {
            if !may_show(uid) {
                continue;
            }
            progress();
            match Inspection::of(&registry, &path, uid, role) {
                Inspection::Record(info, _) => {
                    found.records += 1;
                    if let Some(socket) = &info.endpoint
                        && let Some(id) = file_id(as_path(socket))
                    {
                        found.covered.insert(id);
                    }
                }
                Inspection::Socket { is_dead: true, .. } => found.dead_sockets += 1,
                Inspection::Socket { is_dead: false, .. } => {}
                Inspection::NoSession | Inspection::Unreadable(_) => continue,
            }
            if let Some(id) = file_id(&path) {
                found.covered.insert(id);
            }
            found.paths.push(path);
        }
        Ok(found)
    }
}
