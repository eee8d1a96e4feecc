//! Helpers for text and paths that come from users, which may hold any bytes. They make such text
//! safe to print, and store it so that it reads back exactly.

use std::{
    cell::RefCell,
    ffi::OsStr,
    fmt::{self, Display, Write},
    hash::Hasher,
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::Arc,
};

use arcstr::ArcStr;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use presenced_core::FilePath;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Returns whether a character can move a terminal's cursor, break a line, or reorder the text
/// around it.
fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Displays text with its control characters escaped, so that it is safe to print or to log.
pub struct Escaped<'a>(pub &'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for c in self.0.chars() {
            if needs_escape(c) {
                write!(f, "{}", c.escape_default())?;
            } else {
                f.write_char(c)?;
            }
        }
        Ok(())
    }
}

/// Returns a path as text that is safe to print.
pub fn shown(path: &Path) -> String {
    Escaped(&path.to_string_lossy()).to_string()
}

/// Returns one line of JSON that is also safe to print. JSON itself escapes only the C0 control
/// characters.
pub fn json_line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("our types have string keys");
    if json.is_ascii() && !json.contains('\x7f') {
        return json + "\n";
    }
    let mut line = String::with_capacity(json.len() + 1);
    for c in json.chars() {
        if needs_escape(c) {
            line.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            line.push(c);
        }
    }
    line.push('\n');
    line
}

/// Parses JSON that presenced wrote, with no limit on its depth. A user's `meta` may be as deep as
/// the parser usually allows, and we wrap it in a few more levels.
pub fn parse_own_json(text: &[u8]) -> serde_json::Result<serde_json::Value> {
    let mut parser = serde_json::Deserializer::from_slice(text);
    parser.disable_recursion_limit();
    let value = Deserialize::deserialize(&mut parser)?;
    parser.end()?;
    Ok(value)
}

/// Returns a hash that is the same in every release, because it is stored.
pub fn digest(parts: &[&[u8]]) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    for part in parts {
        hasher.write(&(part.len() as u64).to_le_bytes());
        hasher.write(part);
    }
    hasher.finish()
}

/// Returns a counted reference to a text that many sessions have, such as a process's name. A small
/// cache for each thread lets equal texts share one allocation.
pub fn shared(text: &str) -> ArcStr {
    thread_local! {
        static RECENT: RefCell<[ArcStr; 32]> = RefCell::default();
    }
    RECENT.with_borrow_mut(|recent| {
        let slot = &mut recent[digest(&[text.as_bytes()]) as usize % 32];
        if **slot != *text {
            *slot = text.into();
        }
        slot.clone()
    })
}

/// A path as plain bytes, which is how `presenced-core` holds paths, since it does no I/O.
#[derive(Clone, Debug, PartialEq)]
pub struct BytePath(pub FilePath);

impl AsRef<Path> for BytePath {
    fn as_ref(&self) -> &Path {
        as_path(&self.0)
    }
}

impl From<&Path> for BytePath {
    fn from(path: &Path) -> Self {
        Self(path.as_os_str().as_bytes().into())
    }
}

pub fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// A path that is serialised for people and programs to read. Bytes that are not UTF-8 become
/// U+FFFD.
#[derive(Clone, Debug, PartialEq)]
pub struct ShownPath<P = Arc<Path>>(pub P);

impl<P: AsRef<Path>> Serialize for ShownPath<P> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0.as_ref().display())
    }
}

impl<'de, P: for<'a> From<&'a Path>> Deserialize<'de> for ShownPath<P> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(Path::new(&String::deserialize(deserializer)?).into()))
    }
}

/// A path that is serialised percent-encoded, so that it reads back exactly.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredPath<P = Arc<Path>>(pub P);

impl<P: AsRef<Path>> Serialize for StoredPath<P> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        serializer.collect_str(&percent_encode(self.0.as_ref().as_os_str().as_bytes(), ESCAPED))
    }
}

impl<'de, P: for<'a> From<&'a Path>> Deserialize<'de> for StoredPath<P> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self((&*decode_path(&String::deserialize(deserializer)?)).into()))
    }
}

/// Decodes a percent-encoded path.
pub fn decode_path(encoded: &str) -> Arc<Path> {
    let bytes: Vec<u8> = percent_decode_str(encoded).collect();
    as_path(&bytes).into()
}
