//! Names that are made from the parts of a file's path, such as `{stem}.sock`.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use anyhow::{Result, ensure};
use serde::Deserialize;

pub const BUILT_IN: [&str; 3] = ["name", "stem", "dir"];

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
    /// Each run of plain text, with the placeholder that follows it.
    fn pieces(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.0.split_inclusive('}').map(|piece| {
            let split = piece.strip_suffix('}').and_then(|piece| piece.rsplit_once('{'));
            split.map_or((piece, None), |(text, placeholder)| (text, Some(placeholder)))
        })
    }

    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.pieces().filter_map(|(_, placeholder)| placeholder)
    }

    pub fn check(&self, path_pattern: Option<&Regex>) -> Result<()> {
        let groups = path_pattern.into_iter().flat_map(Regex::groups);
        let known: Vec<_> = BUILT_IN.into_iter().chain(groups).collect();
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

    /// Whether some of it comes from the last component of `path`.
    pub fn draws_on_name(&self, path: &Path, path_pattern: Option<&Regex>) -> bool {
        let whole = path.as_os_str().as_bytes();
        let name_start = whole.len() - path.file_name().map_or(0, OsStr::len);
        let end_of = |group| Some(path_pattern?.0.captures(whole)?.name(group)?.end());
        self.placeholders()
            .any(|part| matches!(part, "name" | "stem") || end_of(part) > Some(name_start))
    }

    /// `None` if `path` has nothing for one of the placeholders.
    pub fn expand(&self, path: &Path, path_pattern: Option<&Regex>) -> Option<OsString> {
        let value_of = |placeholder| match placeholder {
            "name" => path.file_name(),
            "stem" => path.file_stem(),
            "dir" => path.parent()?.file_name(),
            group => {
                let found = path_pattern?.0.captures(path.as_os_str().as_bytes())?.name(group)?;
                Some(OsStr::from_bytes(found.as_bytes()))
            }
        };
        let mut expanded = OsString::new();
        for (text, placeholder) in self.pieces() {
            expanded.push(text);
            expanded.push(placeholder.map_or(Some("".as_ref()), value_of)?);
        }
        Some(expanded).filter(|expanded| !expanded.is_empty())
    }
}
