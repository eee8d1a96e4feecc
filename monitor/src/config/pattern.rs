//! Globs, matched one path component at a time.

use std::{
    ffi::{OsStr, OsString},
    fmt,
    path::{self, Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, bail, ensure};
use globset::{Glob, GlobSet};
use serde::Deserialize;

use super::{homes::RUNTIME_DIRS, paths};

/// Four times the longest name. The glob library recurses once for each brace.
const GLOB_LIMIT: usize = 1024;
const SPECIAL: [char; 5] = ['*', '?', '[', '{', '\\'];

fn compile(globs: &[impl AsRef<str>]) -> Result<GlobSet> {
    let parse = |text: &str| {
        ensure!(text.len() <= GLOB_LIMIT, "a glob for one name is at most {GLOB_LIMIT} bytes");
        Ok(Glob::new(text)?)
    };
    Ok(GlobSet::new(globs.iter().map(|text| parse(text.as_ref())).collect::<Result<Vec<_>>>()?)?)
}

#[derive(Clone)]
pub enum Component {
    Literal(OsString),
    /// Shared, because a copy would have to warm up a cache of its own.
    Glob {
        glob: Arc<GlobSet>,
        text: Arc<str>,
    },
}

impl Component {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(text != "**", "`**` is not supported: write one `*` for each level");
        Ok(match text.contains(SPECIAL) {
            true => Self::Glob { glob: compile(&[text])?.into(), text: text.into() },
            false => Self::Literal(text.into()),
        })
    }

    pub fn matches(&self, name: &OsStr) -> bool {
        match self {
            Self::Literal(literal) => literal == name,
            Self::Glob { glob, text } => {
                let hidden = name.as_encoded_bytes().starts_with(b".");
                (!hidden || text.starts_with('.')) && glob.is_match(name)
            }
        }
    }
}

/// The glob that these steps from `/` are, unless a name in it is not text.
pub fn spell(steps: &[Component]) -> Option<String> {
    let spell = |step: &Component| match step {
        Component::Glob { text, .. } => Some(format!("/{text}")),
        Component::Literal(name) => Some(format!("/{}", escape(name.to_str()?))),
    };
    steps.iter().map(spell).collect()
}

/// The glob that matches only this name.
pub fn escape(name: &str) -> String {
    let is_glob = name.contains(SPECIAL);
    let needs_escape = |c| is_glob && (SPECIAL.contains(&c) || c == '}');
    name.chars().flat_map(|c| needs_escape(c).then_some('\\').into_iter().chain([c])).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Anchor {
    Root,
    Home,
    Runtime,
}

const ANCHORS: [(&str, Anchor); 3] =
    [("/", Anchor::Root), ("~/", Anchor::Home), ("$XDG_RUNTIME_DIR/", Anchor::Runtime)];

/// An absolute glob, or one that starts at each user's home or runtime directory.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    text: String,
    anchor: Anchor,
    steps: Vec<Component>,
}

impl TryFrom<String> for Pattern {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let anchored = |(prefix, anchor)| Some((text.strip_prefix(prefix)?, anchor));
        let Some((rest, anchor)) = ANCHORS.into_iter().find_map(anchored) else {
            bail!("`{text}` must start with `/` or `~/`, or with `$XDG_RUNTIME_DIR/`");
        };
        let steps = rest.split('/').filter(|step| !matches!(*step, "" | ".")).map(Component::parse);
        let steps: Vec<_> = steps.collect::<Result<_>>()?;
        ensure!(!steps.is_empty() && !rest.ends_with('/'), "`{text}` must name files");
        Ok(Self { anchor, steps, text })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Pattern {
    /// Takes `dir` literally, whatever characters it has.
    pub fn in_directory(dir: &Path, glob: &str) -> Result<Self> {
        let steps = literal(dir).chain([Component::parse(glob)?]).collect();
        Ok(Self { text: dir.join(glob).display().to_string(), anchor: Anchor::Root, steps })
    }

    pub fn in_home(&self) -> bool {
        self.anchor == Anchor::Home
    }

    /// Whether its files are right in `/`, a home or a runtime directory.
    pub fn is_shallow(&self) -> bool {
        self.steps.len() == 1
    }

    pub fn is_one_per_directory(&self) -> bool {
        matches!(self.steps.last(), Some(Component::Literal(_)))
    }

    /// Any directory is taken for a home or a runtime directory.
    pub fn may_match(&self, path: &Path) -> bool {
        let mut ends = self.steps.iter().rev().zip(path.iter().rev());
        match self.anchor {
            Anchor::Root => leads_to(&self.steps, path),
            _ => ends.all(|(step, name)| step.matches(name)),
        }
    }

    /// The steps from `/`, once for each directory that it can start at.
    pub fn expand(&self, homes: &[PathBuf]) -> Vec<Vec<Component>> {
        let starts: Vec<Vec<_>> = match self.anchor {
            Anchor::Root => vec![Vec::new()],
            Anchor::Home => homes.iter().map(|home| literal(home).collect()).collect(),
            Anchor::Runtime => {
                let is_usual = |dir: &PathBuf| dir.parent() == Some(RUNTIME_DIRS.as_ref());
                let own = paths::runtime_dir().filter(|dir| !is_usual(dir));
                [runtime_dirs()].into_iter().chain(own.map(|dir| literal(&dir).collect())).collect()
            }
        };
        starts.into_iter().map(|start| [start, self.steps.clone()].concat()).collect()
    }
}

/// The steps to every user's runtime directory.
pub fn runtime_dirs() -> Vec<Component> {
    literal(RUNTIME_DIRS.as_ref()).chain(Component::parse("*")).collect()
}

pub fn literal(path: &Path) -> impl Iterator<Item = Component> {
    let names = path.components().filter(|component| *component != path::Component::RootDir);
    names.map(|name| Component::Literal(name.as_os_str().to_owned()))
}

/// Whether `steps` lead from `/` to `path`.
pub fn leads_to(steps: &[Component], path: &Path) -> bool {
    path.iter().count() == steps.len() + 1
        && steps.iter().zip(path.iter().skip(1)).all(|(step, name)| step.matches(name))
}

/// Globs for plain names: ids, and the names of files and processes.
#[derive(Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Names(GlobSet);

impl TryFrom<Vec<String>> for Names {
    type Error = anyhow::Error;

    fn try_from(globs: Vec<String>) -> Result<Self> {
        compile(&globs).map(Self)
    }
}

impl Names {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, name: impl AsRef<OsStr>) -> bool {
        self.0.is_match(name.as_ref())
    }
}
