//! Users' text, made safe to print and to store.

use std::{
    cell::RefCell,
    ffi::OsStr,
    fmt::{self, Display, Write},
    hash::Hasher,
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::Arc,
};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Characters that move a terminal's cursor, break a line or reorder the text around them.
fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Displays text with its active characters escaped.
pub struct Inert<'a>(pub &'a str);

impl Display for Inert<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.chars().try_for_each(|c| match is_active(c) {
            true => write!(f, "{}", c.escape_default()),
            false => f.write_char(c),
        })
    }
}

/// A path as inert text.
pub fn shown(path: &Path) -> String {
    Inert(&path.to_string_lossy()).to_string()
}

/// One line of JSON that is also inert on a terminal: JSON itself escapes only the C0 controls.
pub fn json_line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("our types have string keys");
    if json.is_ascii() && !json.contains('\x7f') {
        return json + "\n";
    }
    let mut line = String::with_capacity(json.len() + 1);
    for c in json.chars() {
        match is_active(c) {
            true => line.push_str(&format!("\\u{:04x}", u32::from(c))),
            false => line.push(c),
        }
    }
    line.push('\n');
    line
}

/// Reads our own output, which puts a few levels around a `meta` that may be as deep as the
/// parser's usual limit.
pub fn parse_own_json(text: &[u8]) -> serde_json::Result<serde_json::Value> {
    let mut parser = serde_json::Deserializer::from_slice(text);
    parser.disable_recursion_limit();
    let value = Deserialize::deserialize(&mut parser)?;
    parser.end().map(|()| value)
}

/// A hash that is the same in every release, because it is stored.
pub fn digest(parts: &[&[u8]]) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    for part in parts {
        hasher.write(&(part.len() as u64).to_le_bytes());
        hasher.write(part);
    }
    hasher.finish()
}

/// A text that many sessions have, such as a process's name, in one allocation where that is cheap.
pub fn shared(text: &str) -> Arc<str> {
    thread_local! {
        static RECENT: RefCell<[Arc<str>; 32]> = RefCell::default();
    }
    RECENT.with_borrow_mut(|recent| {
        let slot = &mut recent[digest(&[text.as_bytes()]) as usize % 32];
        if **slot != *text {
            *slot = text.into();
        }
        slot.clone()
    })
}

/// A path in the form that the session machine has, which knows of no files.
#[derive(Clone, Debug, PartialEq)]
pub struct BytePath(pub Arc<[u8]>);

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

/// A path for people and programs to read. Bytes that are not UTF-8 become U+FFFD.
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

/// A path that must come back exactly, stored percent-encoded.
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

pub fn decode_path(encoded: &str) -> Arc<Path> {
    let bytes: Vec<u8> = percent_decode_str(encoded).collect();
    as_path(&bytes).into()
}
