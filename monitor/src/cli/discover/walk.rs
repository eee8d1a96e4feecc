//! A bounded search for dead sockets, and for presets' records in unusual places.

use std::{
    collections::{HashSet, VecDeque},
    env,
    fs::{self, DirEntry},
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use super::may_show;
use crate::{
    cli::trial::is_dead_socket,
    config::{PRESETS, homes, paths, pattern::Component},
    sys::dir::{Dir, DirId, Reached},
};

const DEPTH_LIMIT: usize = 8;
/// Under each root, so that one crowded directory does not hide the others.
const NAME_LIMIT: usize = 200_000;
const TIME_LIMIT: Duration = Duration::from_secs(20);
/// Large, and no place for a session.
const SKIPPED: [&str; 2] = [".git", "node_modules"];

#[derive(Default)]
pub struct Walk {
    pub dead_sockets: Vec<PathBuf>,
    pub records: Vec<Sighting>,
    /// What was not searched, in words.
    pub gaps: Vec<String>,
    /// Each preset's name, with the last steps to its records.
    endings: Vec<(&'static str, Vec<Component>)>,
    visited: HashSet<DirId>,
}

/// A file whose path ends as a preset's records do.
pub struct Sighting {
    pub preset: &'static str,
    pub path: PathBuf,
    /// The glob that its name matched.
    pub name: Component,
}

pub fn usual_roots() -> Vec<PathBuf> {
    // System accounts have homes such as / and /usr/sbin.
    let is_lived_in = |home: &PathBuf| match Dir::open_warily(home) {
        Ok(Reached::Local(dir)) => dir.stat().is_ok_and(|stat| stat.st_uid != 0),
        reached => reached.is_ok(),
    };
    let own = [paths::runtime_dir(), Some(env::temp_dir()), env::home_dir()].into_iter().flatten();
    let shared = ["/tmp", "/run", "/var/tmp", "/dev/shm"].map(PathBuf::from);
    let roots = shared.into_iter().chain(own).chain(homes::all().into_iter().filter(is_lived_in));
    roots.filter(|root| root.is_absolute() && root != "/").collect()
}

impl Walk {
    pub fn over(roots: Vec<PathBuf>) -> Self {
        let mut walk = Self::default();
        for preset in PRESETS {
            for ending in preset.about().anywhere {
                walk.endings
                    .push((preset.name, ending.split('/').flat_map(Component::parse).collect()));
            }
        }
        let deadline = Instant::now() + TIME_LIMIT;
        for root in &roots {
            if let Err(gap) = walk.search(root, deadline) {
                walk.gaps.push(format!("the rest of {}, which {gap}", root.display()));
            }
        }
        walk
    }

    /// The nearest directories come first. It follows no link below `root`.
    fn search(&mut self, root: &Path, deadline: Instant) -> Result<(), String> {
        let (mut queue, mut names) = (VecDeque::from([(root.to_owned(), 0)]), 0);
        while let Some((dir, depth)) = queue.pop_front() {
            if depth > DEPTH_LIMIT {
                return Err(format!("is more than {DEPTH_LIMIT} directories deep"));
            }
            for entry in self.enter(&dir, depth).into_iter().flatten().flatten() {
                names += 1;
                if names > NAME_LIMIT {
                    return Err(format!("has more than {NAME_LIMIT} names"));
                } else if Instant::now() > deadline {
                    return Err(format!("was not reached in {TIME_LIMIT:?}"));
                } else if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    self.examine(&entry);
                } else if !SKIPPED.iter().any(|name| entry.file_name() == *name) {
                    queue.push_back((entry.path(), depth + 1));
                }
            }
        }
        Ok(())
    }

    fn enter(&mut self, path: &Path, depth: usize) -> Option<fs::ReadDir> {
        let Reached::Local(dir) = Dir::open_warily(path).ok()? else {
            let gap = format!("{}, which is not on a local filesystem", path.display());
            self.gaps.extend((depth == 0 && !self.gaps.contains(&gap)).then_some(gap));
            return None;
        };
        self.visited.insert(DirId::of(&dir.stat().ok()?)).then(|| path.read_dir().ok())?
    }

    fn examine(&mut self, entry: &DirEntry) {
        let path = entry.path();
        let owner = || entry.metadata().ok().map(|file| file.uid()).filter(|uid| may_show(*uid));
        if entry.file_type().is_ok_and(|kind| kind.is_socket()) {
            let is_dead = owner().is_some_and(|uid| is_dead_socket(&path, uid) == Ok(true));
            return self.dead_sockets.extend(is_dead.then_some(path));
        }
        let fits = |steps: &[Component]| {
            let mut names = path.iter().rev();
            steps.iter().rev().all(|step| names.next().is_some_and(|name| step.matches(name)))
        };
        for (preset, steps) in
            self.endings.iter().filter(|(_, steps)| fits(steps) && owner().is_some())
        {
            let sighting =
                |name: &Component| Sighting { preset, path: path.clone(), name: name.clone() };
            self.records.extend(steps.last().map(sighting));
        }
    }
}
