//! Makes the names and the globs of the registries that `presenced discover` suggests for unknown programs.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use presenced_api::LOCAL;

use crate::config::{
    AGENTS, PRESETS,
    pattern::{escape, literal_components, to_glob_text},
};

/// A directory that would need more globs than this gets one wide glob.
const GLOB_LIMIT: usize = 8;
/// If this many sibling directories hold files of the same names, they are taken for one program's.
const MIN_SIBLINGS: usize = 3;

/// The names of the files that were found in one directory.
pub type FileNames<'a> = BTreeSet<&'a str>;

/// The files that are taken for one program's: those called `names`, in each of `dirs`.
pub struct Group<'a> {
    /// This is the only one of `dirs`, or else the parent of them all.
    pub top: &'a Path,
    pub dirs: Vec<&'a Path>,
    pub names: FileNames<'a>,
}

impl<'a> Group<'a> {
    pub fn all(by_directory: BTreeMap<&'a Path, FileNames<'a>>) -> Vec<Self> {
        // Directories are siblings if they have the same parent and the same file names.
        let mut siblings = BTreeMap::<(Option<&Path>, FileNames), Vec<&Path>>::new();
        for (dir, names) in by_directory {
            // The glob `parent/*` would not match a directory whose name starts with a dot.
            let has_dot =
                dir.file_name().is_none_or(|name| name.as_encoded_bytes().starts_with(b"."));
            let parent = if has_dot { None } else { dir.parent() };
            siblings.entry((parent, names)).or_default().push(dir);
        }
        let mut groups = Vec::new();
        for ((parent, names), dirs) in siblings {
            match parent {
                Some(top) if dirs.len() >= MIN_SIBLINGS => groups.push(Self { top, dirs, names }),
                _ => {
                    for dir in dirs {
                        groups.push(Self { top: dir, dirs: vec![dir], names: names.clone() });
                    }
                }
            }
        }
        groups
    }

    pub fn file_count(&self) -> usize {
        self.dirs.len() * self.names.len()
    }

    pub fn example(&self) -> String {
        self.dirs[0].join(self.names.first().unwrap_or(&"")).display().to_string()
    }

    /// Returns globs that should also match the program's later files, and the `id` that these need.
    /// `widest` is the glob for names that have too little in common.
    pub fn globs_and_id(&self, widest: &str) -> (Vec<String>, Option<&'static str>) {
        let has_siblings = self.dirs != [self.top];
        let mut name_globs = BTreeSet::new();
        for name in &self.names {
            name_globs.insert(if has_siblings { escape(name) } else { generalise(name) });
        }
        if name_globs.len() > GLOB_LIMIT {
            name_globs = BTreeSet::from([widest.to_owned()]);
        }
        let mut dir_glob = to_glob_text(&literal_components(self.top)).unwrap_or_default();
        if has_siblings {
            dir_glob.push_str("/*");
        }
        // The default id is the file's stem, which these files could share.
        let id = if has_siblings {
            Some(if self.names.len() == 1 { "{dir}" } else { "{dir}/{name}" })
        } else if name_globs.len() > 1 || name_globs.contains("*") {
            Some("{name}")
        } else {
            None
        };
        (name_globs.iter().map(|glob| format!("{dir_glob}/{glob}")).collect(), id)
    }
}

/// Returns a glob for this file's name, and for the names that its program is likely to use later.
fn generalise(name: &str) -> String {
    if !name.starts_with('.')
        && let Some((_, suffix @ ("sock" | "socket" | "json" | "pid"))) = name.rsplit_once('.')
    {
        return format!("*.{suffix}");
    }
    // A run of digits is probably a pid or a counter.
    let mut glob = String::new();
    for character in name.chars() {
        match character {
            '0'..='9' if glob.ends_with("[0-9]*") => {}
            '0'..='9' => glob.push_str("[0-9]*"),
            '}' => glob.push_str("[}]"),
            _ => glob.push_str(&escape(&character.to_string())),
        }
    }
    glob
}

/// The names that registries have, or must not have.
pub struct RegistryNames(BTreeSet<String>);

impl RegistryNames {
    pub fn new() -> Self {
        let presets = PRESETS.iter().map(|preset| preset.name);
        Self(presets.chain([AGENTS.name, LOCAL]).map(str::to_owned).collect())
    }

    /// Names a registry after its directory, with a number added if that name is taken.
    pub fn take(&mut self, dir: &Path) -> String {
        let base = dir.file_name().map_or("root".into(), |name| name.to_string_lossy());
        let mut name = base.to_string();
        let mut number = 1;
        while !self.0.insert(name.clone()) {
            number += 1;
            name = format!("{base}-{number}");
        }
        name
    }
}
