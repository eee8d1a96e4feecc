//! File paths as plain bytes. This crate has no `std`, so it cannot use `std::path`.

use alloc::vec::Vec;
use core::{borrow::Borrow, cmp::Ordering, fmt, hash::Hasher, ops::Deref};

/// An absolute path. It is like an `Arc<[u8]>`, but its pointer is half the size. That counts,
/// because a session has five of them.
#[derive(Clone, PartialEq, Eq)]
pub struct FilePath(triomphe::ThinArc<(), u8>);

impl Deref for FilePath {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.slice
    }
}

impl Borrow<[u8]> for FilePath {
    fn borrow(&self) -> &[u8] {
        self
    }
}

impl Ord for FilePath {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.slice.cmp(other)
    }
}

impl PartialOrd for FilePath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl From<&[u8]> for FilePath {
    fn from(bytes: &[u8]) -> Self {
        Self(triomphe::ThinArc::from_header_and_slice((), bytes))
    }
}

impl From<Vec<u8>> for FilePath {
    fn from(bytes: Vec<u8>) -> Self {
        bytes.as_slice().into()
    }
}

impl Default for FilePath {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl fmt::Debug for FilePath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "\"{}\"", self.escape_ascii())
    }
}

/// Returns the directory that contains `path`, or `None` for the root directory.
pub(crate) fn parent(path: &[u8]) -> Option<&[u8]> {
    match path.iter().rposition(|byte| *byte == b'/')? {
        0 if path.len() == 1 => None,
        0 => Some(b"/"),
        slash => Some(&path[..slash]),
    }
}

/// Drops doubled slashes and `.` components, which a record's author may have written.
pub(crate) fn normalize(path: &[u8]) -> FilePath {
    let mut normal = Vec::with_capacity(path.len());
    for name in path.split(|byte| *byte == b'/') {
        if !name.is_empty() && name != b"." {
            normal.push(b'/');
            normal.extend_from_slice(name);
        }
    }
    normal.into()
}

/// Returns the entries of an ordered map whose path is `root` or is below it. `entries_from` returns that
/// map's entries from a given path on.
pub(crate) fn under<'a, Value: 'a, Entries>(
    root: &[u8],
    entries_from: impl Fn(&FilePath) -> Entries,
) -> impl Iterator<Item = (&'a FilePath, &'a Value)>
where
    Entries: Iterator<Item = (&'a FilePath, &'a Value)>,
{
    let at_root = entries_from(&root.into()).next().filter(|(path, _)| path[..] == *root);
    let mut prefix = root.to_vec();
    if !prefix.ends_with(b"/") {
        prefix.push(b'/');
    }
    let from_prefix = entries_from(&prefix.as_slice().into());
    let below = from_prefix.take_while(move |(path, _)| path.starts_with(&prefix));
    at_root.into_iter().chain(below)
}

/// Returns the hashes of `path` cut off at each place in its file name, from none of that to all of it.
pub(crate) fn hashes_of_prefixes(path: &[u8]) -> impl Iterator<Item = u64> {
    let name_start = path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
    (name_start..=path.len()).map(|end| hash(&path[..end]))
}

/// Hashes a path or an id, so that an index needs 8 bytes for it and no copy.
pub(crate) fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(bytes);
    hasher.finish()
}
