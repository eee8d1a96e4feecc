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

/// Four times the longest name. The glob library recurses once for each brace.
const GLOB_LIMIT: usize = 1024;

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
        sees_hidden: bool,
    },
}

impl Component {
    fn parse(text: &str) -> Result<Self> {
        ensure!(text != "**", "`**` is not supported: write one `*` for each level");
        Ok(match text.contains(['*', '?', '[', '{', '\\']) {
            true => {
                Self::Glob { glob: compile(&[text])?.into(), sees_hidden: text.starts_with('.') }
            }
            false => Self::Literal(text.into()),
        })
    }

    pub fn matches(&self, name: &OsStr) -> bool {
        match self {
            Self::Literal(literal) => literal == name,
            Self::Glob { glob, sees_hidden } => {
                let hidden = name.as_encoded_bytes().starts_with(b".");
                (!hidden || *sees_hidden) && glob.is_match(name)
            }
        }
    }
}

/// An absolute glob, or one that starts at `~`.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    text: String,
    in_home: bool,
    steps: Vec<Component>,
}

impl TryFrom<String> for Pattern {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let Some(rest) = text.strip_prefix("~/").or(text.strip_prefix('/')) else {
            bail!("`{text}` must start with `/` or `~/`");
        };
        let steps = rest.split('/').filter(|step| !matches!(*step, "" | ".")).map(Component::parse);
        let steps: Vec<_> = steps.collect::<Result<_>>()?;
        ensure!(!steps.is_empty() && !rest.ends_with('/'), "`{text}` must name files");
        Ok(Self { in_home: text.starts_with('~'), steps, text })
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
        Ok(Self { text: dir.join(glob).display().to_string(), in_home: false, steps })
    }

    pub fn in_home(&self) -> bool {
        self.in_home
    }

    /// The steps from `/`, once for each home if it starts at `~`.
    pub fn expand(&self, homes: &[PathBuf]) -> Vec<Vec<Component>> {
        match self.in_home {
            true => homes.iter().map(|h| literal(h).chain(self.steps.clone()).collect()).collect(),
            false => vec![self.steps.clone()],
        }
    }
}

fn literal(path: &Path) -> impl Iterator<Item = Component> {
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
