//! The globs in a registry's configuration.
//!
//! A [`Pattern`] is a glob for whole paths, as in `records` and `sockets`. It is kept as a list of
//! [`Component`]s, so that the directory watcher can match one directory level at a time. [`Names`]
//! is a list of globs for plain names, as in `exclude`.

use std::{
    ffi::{OsStr, OsString},
    fmt,
    path::{self, Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, bail, ensure};
use arcstr::ArcStr;
use globset::{Glob, GlobSet};
use serde::Deserialize;

use super::{homes::RUNTIME_DIRS, paths};

/// The glob library recurses once for each brace, so a glob's length needs a limit. This one is four
/// times the longest file name.
const GLOB_LIMIT: usize = 1024;
/// Text with one of these characters is a glob. Any other text is a literal name.
pub(super) const SPECIAL: [char; 5] = ['*', '?', '[', '{', '\\'];

fn compile(texts: &[impl AsRef<str>]) -> Result<GlobSet> {
    let mut globs = Vec::new();
    for text in texts {
        let text = text.as_ref();
        ensure!(text.len() <= GLOB_LIMIT, "a glob for one name is at most {GLOB_LIMIT} bytes");
        globs.push(Glob::new(text)?);
    }
    Ok(GlobSet::new(globs)?)
}

/// The part of a glob between two slashes.
#[derive(Clone)]
pub enum Component {
    Literal(OsString),
    Glob {
        /// Clones share the compiled glob, because a copy would have to fill a cache of its own.
        glob: Arc<GlobSet>,
        text: ArcStr,
    },
}

impl Component {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(text != "**", "`**` is not supported: write one `*` for each level");
        if text.contains(SPECIAL) {
            Ok(Self::Glob { glob: compile(&[text])?.into(), text: text.into() })
        } else {
            Ok(Self::Literal(text.into()))
        }
    }

    /// As in a shell, a name that starts with a dot matches only a glob that starts with one.
    pub fn matches(&self, name: &OsStr) -> bool {
        match self {
            Self::Literal(literal) => literal == name,
            Self::Glob { glob, text } => {
                let is_dotfile = name.as_encoded_bytes().starts_with(b".");
                (!is_dotfile || text.starts_with('.')) && glob.is_match(name)
            }
        }
    }
}

/// Writes the components of an absolute glob as text. Returns `None` if a name is not UTF-8.
pub fn to_glob_text(components: &[Component]) -> Option<String> {
    let mut glob = String::new();
    for component in components {
        glob.push('/');
        match component {
            Component::Glob { text, .. } => glob.push_str(text),
            Component::Literal(name) => glob.push_str(&escape(name.to_str()?)),
        }
    }
    Some(glob)
}

/// Returns the glob that matches only this name.
pub fn escape(name: &str) -> String {
    if !name.contains(SPECIAL) {
        return name.to_owned();
    }
    let mut escaped = String::new();
    for character in name.chars() {
        if SPECIAL.contains(&character) || character == '}' {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

/// The directory at which a pattern starts.
#[derive(Clone, Copy, PartialEq)]
enum Anchor {
    Root,
    Home,
    RuntimeDir,
}

/// An absolute glob, or one that starts at each user's home or runtime directory.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    text: String,
    anchor: Anchor,
    /// The components that follow the anchor.
    components: Vec<Component>,
}

impl TryFrom<String> for Pattern {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let (anchor, rest) = if let Some(rest) = text.strip_prefix('/') {
            (Anchor::Root, rest)
        } else if let Some(rest) = text.strip_prefix("~/") {
            (Anchor::Home, rest)
        } else if let Some(rest) = text.strip_prefix("$XDG_RUNTIME_DIR/") {
            (Anchor::RuntimeDir, rest)
        } else {
            bail!("`{text}` must start with `/` or `~/`, or with `$XDG_RUNTIME_DIR/`");
        };
        let mut components = Vec::new();
        for part in rest.split('/') {
            if !matches!(part, "" | ".") {
                components.push(Component::parse(part)?);
            }
        }
        ensure!(!components.is_empty() && !rest.ends_with('/'), "`{text}` must name files");
        Ok(Self { anchor, components, text })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Pattern {
    /// Makes the pattern `dir/glob`. It takes `dir` literally, whatever characters that has.
    pub fn in_directory(dir: &Path, glob: &str) -> Result<Self> {
        let mut components = literal_components(dir);
        components.push(Component::parse(glob)?);
        Ok(Self { text: dir.join(glob).display().to_string(), anchor: Anchor::Root, components })
    }

    pub fn starts_at_home(&self) -> bool {
        self.anchor == Anchor::Home
    }

    /// Whether its files are directly in `/`, in a home or in a runtime directory.
    pub fn is_shallow(&self) -> bool {
        self.components.len() == 1
    }

    /// Whether it ends in a plain name, and so matches at most one file in each directory.
    pub fn is_one_per_directory(&self) -> bool {
        matches!(self.components.last(), Some(Component::Literal(_)))
    }

    /// Whether it would match `path` if any directory could be a home or a runtime directory.
    pub fn may_match(&self, path: &Path) -> bool {
        if self.anchor == Anchor::Root {
            return matches_path(&self.components, path);
        }
        let mut from_the_end = self.components.iter().rev().zip(path.iter().rev());
        from_the_end.all(|(component, name)| component.matches(name))
    }

    /// Replaces the anchor with each directory that it stands for. Returns the components of each
    /// absolute glob that results.
    pub fn expand(&self, homes: &[PathBuf]) -> Vec<Vec<Component>> {
        let mut prefixes = Vec::new();
        match self.anchor {
            Anchor::Root => prefixes.push(Vec::new()),
            Anchor::Home => prefixes.extend(homes.iter().map(|home| literal_components(home))),
            Anchor::RuntimeDir => {
                prefixes.push(all_runtime_dirs());
                if let Some(own) = paths::runtime_dir()
                    && own.parent() != Some(RUNTIME_DIRS.as_ref())
                {
                    prefixes.push(literal_components(&own));
                }
            }
        }
        prefixes.into_iter().map(|prefix| [prefix, self.components.clone()].concat()).collect()
    }
}

/// Returns the components of the glob that matches every user's runtime directory.
pub fn all_runtime_dirs() -> Vec<Component> {
    let mut components = literal_components(RUNTIME_DIRS.as_ref());
    components.push(Component::parse("*").expect("`*` is a valid glob"));
    components
}

/// Returns the components of the glob that matches only this absolute path.
pub fn literal_components(path: &Path) -> Vec<Component> {
    let names = path.components().filter(|component| *component != path::Component::RootDir);
    names.map(|name| Component::Literal(name.as_os_str().to_owned())).collect()
}

/// Whether the absolute glob with these components matches the absolute `path`.
pub fn matches_path(components: &[Component], path: &Path) -> bool {
    // The first item of an absolute path is `/`, which has no component in the glob.
    path.iter().count() == components.len() + 1
        && components.iter().zip(path.iter().skip(1)).all(|(part, name)| part.matches(name))
}

/// A list of globs for plain names: session ids, and the names of files and processes.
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

    /// Whether any of the globs matches `name`.
    pub fn contains(&self, name: impl AsRef<OsStr>) -> bool {
        self.0.is_match(name.as_ref())
    }
}
