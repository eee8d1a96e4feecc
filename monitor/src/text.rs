//! Users' text, made safe to print and to store.

use std::{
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

/// One line of JSON that is also inert on a terminal: JSON itself escapes only the C0 controls.
pub fn json_line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("our types have string keys");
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

/// A hash that is the same in every release, because it is stored.
pub fn digest(parts: &[&[u8]]) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    for part in parts {
        hasher.write(&(part.len() as u64).to_le_bytes());
        hasher.write(part);
    }
    hasher.finish()
}

/// A path for people and programs to read. Bytes that are not UTF-8 become U+FFFD.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct ShownPath(pub Arc<Path>);

impl Serialize for ShownPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0.display())
    }
}

/// A path that must come back exactly, stored percent-encoded.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredPath(pub Arc<Path>);

impl Serialize for StoredPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        serializer.collect_str(&percent_encode(self.0.as_os_str().as_bytes(), ESCAPED))
    }
}

impl<'de> Deserialize<'de> for StoredPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(decode_path(&String::deserialize(deserializer)?)))
    }
}

pub fn decode_path(encoded: &str) -> Arc<Path> {
    let bytes: Vec<u8> = percent_decode_str(encoded).collect();
    Path::new(OsStr::from_bytes(&bytes)).into()
}
