//! Registries for the dead sockets that no preset covers. They only observe, since nothing is known of
//! their programs.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use presenced_api::LOCAL;

use super::{Suggestion, count, is_printable, walk::Walk};
use crate::config::{
    PRESETS,
    pattern::{escape, literal, spell},
};

const REGISTRY_LIMIT: usize = 32;
/// With more, a directory gets `*`.
const GLOB_LIMIT: usize = 8;
/// This many directories side by side, with the same names in each, are one program's.
const FAMILY: usize = 3;

/// Programs that deal with their own dead sockets, by the start of a socket's or its directory's name.
const SELF_CLEANING: [(&str, &str); 2] = [(".s.PGSQL.", "PostgreSQL"), ("tmux-", "tmux")];

type Names<'a> = BTreeSet<&'a str>;

pub fn suggest(walk: &mut Walk) -> Vec<Suggestion> {
    let mut by_dir = BTreeMap::<&Path, Names>::new();
    for socket in &walk.dead_sockets {
        let has_name = |start: &str| {
            socket
                .iter()
                .rev()
                .take(2)
                .any(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
        };
        if let Some((_, program)) = SELF_CLEANING.iter().find(|(start, _)| has_name(start)) {
            walk.gaps
                .push(format!("the dead socket {}, which {program} deals with", socket.display()));
            continue;
        }
        let parts = socket.parent().zip(socket.file_name().and_then(|name| name.to_str()));
        match parts.filter(|_| socket.to_str().is_some_and(is_printable)) {
            Some((dir, name)) => _ = by_dir.entry(dir).or_default().insert(name),
            None => walk.gaps.push(format!(
                "the dead socket {}, whose path is not plain text",
                socket.display()
            )),
        }
    }
    let mut families = BTreeMap::<_, Vec<&Path>>::new();
    for (dir, names) in by_dir {
        // `*` would not match it.
        let is_hidden =
            dir.file_name().is_none_or(|name| name.as_encoded_bytes().starts_with(b"."));
        let parent = dir.parent().filter(|_| !is_hidden);
        families.entry((parent, names)).or_default().push(dir);
    }
    let mut taken: BTreeSet<_> =
        PRESETS.map(|preset| preset.name).into_iter().chain([LOCAL]).map(String::from).collect();
    let mut suggestions = Vec::new();
    for ((parent, names), dirs) in families {
        match parent.filter(|_| dirs.len() >= FAMILY) {
            Some(parent) => suggestions.push(suggestion(parent, &dirs, &names, &mut taken)),
            None => suggestions
                .extend(dirs.iter().map(|dir| suggestion(dir, &[dir], &names, &mut taken))),
        }
    }
    if suggestions.len() > REGISTRY_LIMIT {
        let more = suggestions.drain(REGISTRY_LIMIT..).count();
        walk.gaps.push(format!("{more} more places with dead sockets"));
    }
    suggestions
}

/// `dirs` is `top` itself, or a family of directories in it.
fn suggestion(
    top: &Path,
    dirs: &[&Path],
    names: &Names,
    taken: &mut BTreeSet<String>,
) -> Suggestion {
    let (prefix, is_family) =
        (spell(&literal(top).collect::<Vec<_>>()).unwrap_or_default(), dirs != [top]);
    let mut globs: BTreeSet<_> =
        names.iter().map(|name| if is_family { escape(name) } else { glob_for(name) }).collect();
    if globs.len() > GLOB_LIMIT {
        globs = ["*".to_owned()].into();
    }
    let id = match is_family {
        true if names.len() == 1 => Some("{dir}"),
        true => Some("{dir}/{name}"),
        false => (globs.len() > 1 || globs.contains("*")).then_some("{name}"),
    };
    let base = top.file_name().map_or("root".into(), |name| name.to_string_lossy());
    let name = [base.to_string()]
        .into_iter()
        .chain((2..).map(|n| format!("{base}-{n}")))
        .find(|name| taken.insert(name.clone()));
    let between = if is_family { "/*/" } else { "/" };
    let sockets: Vec<_> = globs.iter().map(|glob| format!("{prefix}{between}{glob}")).collect();
    let mut keys = vec![("name", name.unwrap_or_default().into()), ("sockets", sockets.into())];
    keys.extend(id.map(|id| ("id", id.into())));
    keys.push(("reap", false.into()));
    let example = dirs[0].join(names.first().unwrap_or(&""));
    let why = vec![
        format!(
            "Found {}, such as {}",
            count(dirs.len() * names.len(), "dead socket"),
            example.display()
        ),
        "No preset knows their program. Delete `reap = false` if it does not need them.".to_owned(),
    ];
    Suggestion { why, keys }
}

/// For this socket, and those that its program will make later.
fn glob_for(name: &str) -> String {
    if let Some((_, suffix @ ("sock" | "socket"))) =
        name.rsplit_once('.').filter(|_| !name.starts_with('.'))
    {
        return format!("*.{suffix}");
    }
    let mut glob = String::new();
    for c in name.chars() {
        match c {
            '0'..='9' if glob.ends_with("[0-9]*") => {}
            '0'..='9' => glob.push_str("[0-9]*"),
            _ => glob.push_str(&escape(&c.to_string()).replace('}', "[}]")),
        }
    }
    glob
}
