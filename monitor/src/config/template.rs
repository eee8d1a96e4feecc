//! Templates such as `{stem}.sock`, which make a name from the parts of a file's path.
//!
//! A registry uses them for `id`, `endpoint`, the companions and the like. A placeholder is one of
//! [`BUILT_IN`], or a named group of the registry's `path_pattern`.

use std::{
    ffi::{CString, OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::sys::raw;

/// These stand for the file's name, that name without its last suffix, and its directory's name.
pub const BUILT_IN: [&str; 3] = ["name", "stem", "dir"];
/// A companion's template is a glob if it has one of these outside its placeholders.
const WILDCARDS: [char; 3] = ['*', '?', '['];

/// A regular expression from the configuration. It matches bytes, since a path need not be UTF-8.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Regex(pub regex::bytes::Regex);

impl TryFrom<String> for Regex {
    type Error = regex::Error;

    fn try_from(text: String) -> Result<Self, regex::Error> {
        regex::bytes::Regex::new(&text).map(Self)
    }
}

impl Regex {
    /// Returns the names of its named groups.
    pub fn groups(&self) -> impl Iterator<Item = &str> {
        self.0.capture_names().flatten()
    }
}

#[derive(Deserialize)]
#[serde(from = "String")]
pub struct Template(pub String);

impl From<String> for Template {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl Template {
    /// Splits the template into runs of plain text, each with the placeholder that follows it.
    fn pieces(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.0.split_inclusive('}').map(|piece| {
            match piece.strip_suffix('}').and_then(|piece| piece.rsplit_once('{')) {
                Some((text, placeholder)) => (text, Some(placeholder)),
                None => (piece, None),
            }
        })
    }

    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.pieces().filter_map(|(_, placeholder)| placeholder)
    }

    /// Fails if a placeholder is neither built in nor a group of `path_pattern`.
    pub fn check(&self, path_pattern: Option<&Regex>) -> Result<()> {
        let mut known = BUILT_IN.to_vec();
        if let Some(path_pattern) = path_pattern {
            known.extend(path_pattern.groups());
        }
        for placeholder in self.placeholders() {
            ensure!(
                known.contains(&placeholder),
                "`{}` has an unknown `{{{placeholder}}}`: there are {{{}}}",
                self.0,
                known.join("}, {")
            );
        }
        Ok(())
    }

    /// Whether the result uses some part of the file name of `path`, and not only its directories.
    pub fn uses_file_name(&self, path: &Path, path_pattern: Option<&Regex>) -> bool {
        let name_start = path.as_os_str().len() - path.file_name().map_or(0, OsStr::len);
        self.placeholders().any(|placeholder| match placeholder {
            "name" | "stem" => true,
            group => {
                find_group(path, path_pattern, group).is_some_and(|found| found.end() > name_start)
            }
        })
    }

    /// Fills in the placeholders from `path`. Returns `None` if one has no value there, or if the
    /// result is empty.
    pub fn expand(&self, path: &Path, path_pattern: Option<&Regex>) -> Option<OsString> {
        let mut expanded = OsString::new();
        for (text, placeholder) in self.pieces() {
            expanded.push(text);
            if let Some(placeholder) = placeholder {
                expanded.push(value_of(placeholder, path, path_pattern)?);
            }
        }
        if expanded.is_empty() { None } else { Some(expanded) }
    }

    pub fn is_glob(&self) -> bool {
        self.pieces().any(|(text, _)| text.contains(WILDCARDS))
    }

    /// Fills in the placeholders of a template that is a glob. Their values are no wildcards, whatever
    /// characters they have.
    pub fn expand_glob(&self, path: &Path, path_pattern: Option<&Regex>) -> Option<NameGlob> {
        let mut pattern = Vec::new();
        let mut prefix = OsString::new();
        let mut is_past_wildcard = false;
        for (text, placeholder) in self.pieces() {
            pattern.extend(text.replace('\\', r"\\").bytes());
            if !is_past_wildcard {
                prefix.push(text.split(WILDCARDS).next().unwrap_or_default());
                is_past_wildcard = text.contains(WILDCARDS);
            }
            let Some(placeholder) = placeholder else { continue };
            let value = value_of(placeholder, path, path_pattern)?;
            pattern.extend(value.as_bytes().iter().flat_map(|byte| [b'\\', *byte]));
            if !is_past_wildcard {
                prefix.push(value);
            }
        }
        // A group of `path_pattern` can contain a slash, which would lead to another directory.
        if pattern.contains(&b'/') {
            return None;
        }
        Some(NameGlob { prefix, pattern: CString::new(pattern).ok()? })
    }
}

/// A glob for file names, with a template's placeholders filled in.
pub struct NameGlob {
    /// Every name that matches begins with this.
    pub prefix: OsString,
    pattern: CString,
}

impl NameGlob {
    pub fn matches(&self, name: &OsStr) -> bool {
        CString::new(name.as_bytes()).is_ok_and(|name| raw::fnmatch(&self.pattern, &name))
    }
}

fn value_of<'a>(
    placeholder: &str,
    path: &'a Path,
    path_pattern: Option<&Regex>,
) -> Option<&'a OsStr> {
    match placeholder {
        "name" => path.file_name(),
        "stem" => path.file_stem(),
        "dir" => path.parent()?.file_name(),
        group => Some(OsStr::from_bytes(find_group(path, path_pattern, group)?.as_bytes())),
    }
}

/// Returns the part of `path` that the named group of `path_pattern` matches.
pub(super) fn find_group<'a>(
    path: &'a Path,
    path_pattern: Option<&Regex>,
    group: &str,
) -> Option<regex::bytes::Match<'a>> {
    path_pattern?.0.captures(path.as_os_str().as_bytes())?.name(group)
}
