//! How the ids of claims on paths relate to each other. Such an id is `path:` and an absolute path that
//! has no empty, `.` or `..` component, so comparing the text is enough.

use alloc::{format, string::String};

pub const PATH_PREFIX: &str = "path:";

/// Returns the ids of the directories above this one's path, the root first.
pub fn ids_above(id: &str) -> impl Iterator<Item = &str> {
    // A directory's id ends just before a slash, except that the root's includes its slash.
    let root_length = PATH_PREFIX.len() + 1;
    let ends = id.match_indices('/').map(move |(slash, _)| slash.max(root_length));
    ends.filter(|end| *end < id.len()).filter_map(|end| id.get(..end))
}

/// Returns what the ids of all the paths below this one's begin with. For the root, that is its own id.
pub fn prefix_below(id: &str) -> String {
    format!("{}/", id.trim_end_matches('/'))
}

#[test]
fn a_path_is_below_whole_names_only() {
    assert!(ids_above("path:/a/bc").eq(["path:/", "path:/a"]));
    assert_eq!(ids_above("path:/").count(), 0);
    assert!(!"path:/ab".starts_with(&prefix_below("path:/a")));
    assert!("path:/a".starts_with(&prefix_below("path:/")));
}
