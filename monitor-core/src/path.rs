//! File paths as plain bytes. This crate has no `std`, so it cannot use `std::path`.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};
use core::hash::Hasher;

/// An absolute path.
pub type FilePath = Arc<[u8]>;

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

/// Returns the entries of `map` whose path is `root` or is below it.
pub(crate) fn under<'a, V>(
    map: &'a BTreeMap<FilePath, V>,
    root: &[u8],
) -> impl Iterator<Item = (&'a FilePath, &'a V)> + use<'a, V> {
    let mut prefix = root.to_vec();
    if !prefix.ends_with(b"/") {
        prefix.push(b'/');
    }
    let from_prefix = map.range(FilePath::from(&*prefix)..);
    let below = from_prefix.take_while(move |(path, _)| path.starts_with(&prefix));
    map.get_key_value(root).into_iter().chain(below)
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
