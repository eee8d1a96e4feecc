//! Suggests registries for the dead sockets that `presenced discover` found and no preset covers.
//!
//! The sockets are grouped by directory, and each group gets globs that should also match its
//! program's later sockets. Nothing is known of those programs, so each registry has `reap = false`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::{
    Suggestion, count, is_printable, limit_suggestions,
    naming::{FileNames, Group, RegistryNames},
    walk::Walk,
};

/// These programs deal with their own dead sockets. Each is known by the start of the socket's name,
/// or of its directory's name.
const SELF_CLEANING: [(&str, &str); 2] = [(".s.PGSQL.", "PostgreSQL"), ("tmux-", "tmux")];

pub fn suggest(walk: &mut Walk, names: &mut RegistryNames) -> Vec<Suggestion> {
    let groups = Group::all(group_by_directory(&walk.dead_sockets, &mut walk.left_out));
    let mut suggestions: Vec<_> =
        groups.iter().map(|group| suggest_registry(group, names)).collect();
    limit_suggestions(&mut suggestions, "dead sockets", &mut walk.left_out);
    suggestions
}

/// A socket that should get no registry is described in `left_out` instead.
fn group_by_directory<'a>(
    sockets: &'a [PathBuf],
    left_out: &mut Vec<String>,
) -> BTreeMap<&'a Path, FileNames<'a>> {
    let mut by_directory = BTreeMap::<&Path, FileNames>::new();
    for socket in sockets {
        let shown = socket.display();
        if let Some(program) = self_cleaning_program(socket) {
            left_out.push(format!("the dead socket {shown}, which {program} deals with"));
        } else if socket.to_str().is_some_and(is_printable)
            && let Some(dir) = socket.parent()
            && let Some(name) = socket.file_name().and_then(|name| name.to_str())
        {
            by_directory.entry(dir).or_default().insert(name);
        } else {
            left_out.push(format!("the dead socket {shown}, whose path is not plain text"));
        }
    }
    by_directory
}

fn self_cleaning_program(socket: &Path) -> Option<&'static str> {
    for (prefix, program) in SELF_CLEANING {
        let mut last_two_names = socket.iter().rev().take(2);
        if last_two_names.any(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            return Some(program);
        }
    }
    None
}

fn suggest_registry(group: &Group, names: &mut RegistryNames) -> Suggestion {
    let (sockets, id) = group.globs_and_id("*");
    let keys = vec![("name", names.take(group.top).into()), ("sockets", sockets.into())];
    let found =
        format!("{}, such as {}", count(group.file_count(), "dead socket"), group.example());
    Suggestion::for_unknown_program(&found, keys, id)
}
