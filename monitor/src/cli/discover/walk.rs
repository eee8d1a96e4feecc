//! Walks directories for `presenced discover`, within limits of depth, size and time.
//!
//! It collects the dead sockets, the files whose paths end as some preset's records do, and the pidfiles
//! and JSON files that name a pid.

use std::{
    collections::{HashSet, VecDeque},
    env,
    fs::{self, DirEntry},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use super::dead_records::{PidRecord, format_of};
use crate::{
    cli::inspect::{is_dead_socket, may_show},
    config::{PRESETS, homes, paths, pattern::Component},
    sys::dir::{Dir, DirId, Reached},
};

const DEPTH_LIMIT: usize = 8;
/// This limit applies to each root separately, so that one huge directory does not hide the others.
const NAME_LIMIT: usize = 200_000;
const TIME_LIMIT: Duration = Duration::from_secs(20);
/// Once this many files in a directory have named no pid, it is taken to hold data, and no more are read.
const MISSES_LIMIT: usize = 64;
/// Directories with these names are large, and hold no sessions.
const SKIPPED: [&str; 2] = [".git", "node_modules"];

/// What the walk has found.
#[derive(Default)]
pub struct Walk {
    pub dead_sockets: Vec<PathBuf>,
    pub possible_records: Vec<PossibleRecord>,
    pub pid_records: Vec<PidRecord>,
    /// Phrases that tell the user what was not searched, or gets no suggestion.
    pub left_out: Vec<String>,
    /// Each is a preset's name, with a glob for the end of its records' paths.
    record_endings: Vec<(&'static str, Vec<Component>)>,
    visited: HashSet<DirId>,
}

/// A file whose path ends as a preset's records do. It has not been read.
pub struct PossibleRecord {
    pub preset: &'static str,
    pub path: PathBuf,
    /// The glob that its file name matched.
    pub name_glob: Component,
}

/// Returns the directories to walk if the user names none.
pub fn default_roots() -> Vec<PathBuf> {
    let mut roots = Vec::from(["/tmp", "/run", "/var/tmp", "/dev/shm"].map(PathBuf::from));
    let own = [paths::runtime_dir(), Some(env::temp_dir()), env::home_dir()];
    roots.extend(own.into_iter().flatten());
    roots.extend(homes::all().into_iter().filter(|home| is_users_home(home)));
    roots.retain(|root| root.is_absolute() && root != "/");
    roots
}

/// System accounts have homes such as `/` and `/usr/sbin`, which root owns and nobody works in.
fn is_users_home(home: &Path) -> bool {
    match Dir::open_warily(home) {
        Ok(Reached::Local(dir)) => dir.stat().is_ok_and(|stat| stat.st_uid != 0),
        Ok(Reached::MayHang(_)) => true,
        Err(_) => false,
    }
}

impl Walk {
    pub fn over(roots: Vec<PathBuf>) -> Self {
        let mut walk = Self::default();
        for preset in PRESETS {
            for ending in preset.about().anywhere {
                let components = ending.split('/').flat_map(Component::parse).collect();
                walk.record_endings.push((preset.name, components));
            }
        }
        let deadline = Instant::now() + TIME_LIMIT;
        for root in &roots {
            if let Err(reason) = walk.search(root, deadline) {
                walk.left_out.push(format!("the rest of {}, which {reason}", root.display()));
            }
        }
        walk
    }

    /// Searches breadth first, and follows no link below `root`. An error says which limit was met.
    fn search(&mut self, root: &Path, deadline: Instant) -> Result<(), String> {
        let mut queue = VecDeque::from([(root.to_owned(), 0)]);
        let mut names = 0;
        while let Some((dir, depth)) = queue.pop_front() {
            if depth > DEPTH_LIMIT {
                return Err(format!("is more than {DEPTH_LIMIT} directories deep"));
            }
            let Some(entries) = self.list(&dir, depth) else { continue };
            let mut misses = 0;
            for entry in entries.flatten() {
                names += 1;
                if names > NAME_LIMIT {
                    return Err(format!("has more than {NAME_LIMIT} names"));
                }
                if Instant::now() > deadline {
                    return Err(format!("was not reached in {TIME_LIMIT:?}"));
                }
                if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    self.examine_file(&entry);
                    if misses < MISSES_LIMIT {
                        self.read_pid(&entry, &mut misses);
                    }
                } else if !SKIPPED.iter().any(|name| entry.file_name() == *name) {
                    queue.push_back((entry.path(), depth + 1));
                }
            }
        }
        Ok(())
    }

    /// Returns `None` for a directory that was listed before, cannot be listed, or might hang.
    fn list(&mut self, path: &Path, depth: usize) -> Option<fs::ReadDir> {
        let Reached::Local(dir) = Dir::open_warily(path).ok()? else {
            let note = format!("{}, which is not on a local filesystem", path.display());
            if depth == 0 && !self.left_out.contains(&note) {
                self.left_out.push(note);
            }
            return None;
        };
        if !self.visited.insert(DirId::of(&dir.stat().ok()?)) {
            return None;
        }
        path.read_dir().ok()
    }

    fn read_pid(&mut self, entry: &DirEntry, misses: &mut usize) {
        let path = entry.path();
        let Some(format) = format_of(&path) else { return };
        let Some(uid) = owner_if_shown(entry) else { return };
        match PidRecord::read(&path, uid, format) {
            Some(record) => self.pid_records.push(record),
            None => *misses += 1,
        }
    }

    fn examine_file(&mut self, entry: &DirEntry) {
        let path = entry.path();
        if entry.file_type().is_ok_and(|kind| kind.is_socket()) {
            if let Some(uid) = owner_if_shown(entry)
                && is_dead_socket(&path, uid) == Ok(true)
            {
                self.dead_sockets.push(path);
            }
            return;
        }
        for (preset, ending) in &self.record_endings {
            if has_ending(&path, ending)
                && owner_if_shown(entry).is_some()
                && let Some(name_glob) = ending.last()
            {
                let record =
                    PossibleRecord { preset, path: path.clone(), name_glob: name_glob.clone() };
                self.possible_records.push(record);
            }
        }
    }
}

/// Returns the file's owner, unless their files may not be shown to the caller.
fn owner_if_shown(entry: &DirEntry) -> Option<u32> {
    entry.metadata().ok().map(|file| file.uid()).filter(|uid| may_show(*uid))
}

/// Whether the last components of `path` match the glob `ending`.
fn has_ending(path: &Path, ending: &[Component]) -> bool {
    let mut names = path.iter().rev();
    ending.iter().rev().all(|component| names.next().is_some_and(|name| component.matches(name)))
}
