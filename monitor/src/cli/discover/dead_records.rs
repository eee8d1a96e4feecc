//! Suggests registries for the pidfiles and JSON records that `presenced discover` found, whose owners are
//! gone, and that no preset covers.
//!
//! Nothing is known of their programs, which may need them for recovery. So each has `reap = false`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{
    Suggestion, count, is_printable, limit_suggestions,
    naming::{FileNames, Group, RegistryNames},
    walk::Walk,
};
use crate::{
    config::{Format, Registry},
    registry::{content, record::RecordFile},
    search,
    sys::identity::as_user,
};

/// A file that names a pid in one of the two usual ways.
pub struct PidRecord {
    pub path: PathBuf,
    is_json: bool,
    pid: u32,
}

/// Returns the format that a record with this name would have.
pub fn format_of(path: &Path) -> Option<Format> {
    match path.extension().or(path.file_name())?.to_str()? {
        "json" => Some(Format::Json),
        "pid" | ".pid" => Some(Format::Pidfile),
        _ => None,
    }
}

impl PidRecord {
    /// Reads the file as a registry of this format would, with the rights of its owner.
    pub fn read(path: &Path, uid: u32, format: Format) -> Option<Self> {
        let file = as_user(uid, || RecordFile::open(path)).ok()?;
        let pid = match file.to_json(&Registry { format, ..Registry::default() }).ok()? {
            Value::Object(fields) => content::number(fields.get("pid")?, "")?,
            pid if format == Format::Pidfile => pid.as_u64()?,
            _ => return None,
        };
        let pid = content::as_pid(pid)?;
        Some(Self { path: path.to_owned(), is_json: format == Format::Json, pid })
    }
}

pub fn suggest(walk: &mut Walk, names: &mut RegistryNames) -> Vec<Suggestion> {
    let pids = walk.pid_records.iter().map(|record| record.pid);
    let Ok(unused_pids) = search::unused_pids(pids) else {
        walk.left_out.push("pidfiles and JSON records, because /proc cannot be read".to_owned());
        return Vec::new();
    };
    let mut suggestions = Vec::new();
    for is_json in [true, false] {
        let mut by_directory = BTreeMap::<&Path, FileNames>::new();
        for record in &walk.pid_records {
            if record.is_json == is_json
                && unused_pids.contains(&record.pid)
                && record.path.to_str().is_some_and(is_printable)
                && let Some(dir) = record.path.parent()
                && let Some(name) = record.path.file_name().and_then(|name| name.to_str())
            {
                by_directory.entry(dir).or_default().insert(name);
            }
        }
        for group in Group::all(by_directory) {
            suggestions.push(suggest_registry(&group, is_json, names));
        }
    }
    limit_suggestions(&mut suggestions, "records whose owners are gone", &mut walk.left_out);
    suggestions
}

fn suggest_registry(group: &Group, is_json: bool, names: &mut RegistryNames) -> Suggestion {
    let (records, id) = group.globs_and_id(if is_json { "*.json" } else { "*.pid" });
    let mut keys = vec![("name", names.take(group.top).into()), ("records", records.into())];
    if is_json {
        // The glob also matches the program's other JSON files, which must not be reported as unreadable.
        keys.push(("require", vec!["/pid"].into()));
    } else {
        keys.push(("format", "pidfile".into()));
    }
    let files = count(group.file_count(), if is_json { "JSON record" } else { "pidfile" });
    let found = format!("{files} with no living owner, such as {}", group.example());
    Suggestion::for_unknown_program(&found, keys, id)
}
