//! Finds the files that a dead record's or socket's globs of companions match, and whether the record's
//! pid is in use again. `monitor-core` decides from that which of them may go.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
};

use presenced_core::{GlobMatch, GlobMatches, GlobQuery};
use rustix::{
    fs::{FileType, Stat},
    io::{Errno, Result},
};

use super::{
    may_miss_processes,
    pid_index::{self, Refresh},
};
use crate::{
    config::Registry,
    evidence::process,
    registry::{hidden, record::RecordFile},
    sys::{
        self, as_path,
        dir::{Dir, file_type, is_absent},
        file_path,
        identity::as_user,
    },
};

pub struct GlobJob {
    pub query: GlobQuery,
    pub registry: Arc<Registry>,
    pub uid: u32,
}

/// Answers the jobs in their order. They share one listing of each directory, and one of /proc.
pub fn search(jobs: &[GlobJob], progress: &dyn Fn()) -> Vec<Result<GlobMatches>> {
    let mut listings = BTreeMap::<(u32, PathBuf), Result<Vec<OsString>>>::new();
    let mut found = Vec::new();
    for job in jobs {
        progress();
        let dir = as_path(&job.query.main_file).parent().unwrap_or(Path::new("/"));
        let listing = listings.entry((job.uid, dir.to_owned()));
        found.push(match listing.or_insert_with(|| sorted_names(dir, job.uid, progress)) {
            Ok(names) => matches_among(names, dir, job),
            Err(error) => Err(*error),
        });
    }

    let has_matches = found.iter().flatten().any(|files| !files.is_empty());
    let refreshed =
        if has_matches { pid_index::refresh(Refresh::AllProcesses, progress) } else { Ok(()) };
    jobs.iter().zip(found).map(|(job, files)| answer(job, files?, refreshed)).collect()
}

/// Adds what is known of the record's pid to its matches. `refreshed` says whether /proc could be listed.
fn answer(job: &GlobJob, files: Vec<GlobMatch>, refreshed: Result<()>) -> Result<GlobMatches> {
    let mut matches = GlobMatches { files, ..GlobMatches::default() };
    if let Some(pid) = job.query.pid
        && let Some(first) = matches.files.first()
    {
        refreshed?;
        matches.is_pid_in_use = is_in_use(pid, &job.query)?;
        let file = as_user(job.uid, || RecordFile::open(as_path(&first.path)));
        let is_local = job.registry.assume_local || file.is_ok_and(|file| file.filesystem.is_local);
        matches.may_miss_processes = !is_local || may_miss_processes(&job.registry);
    }
    Ok(matches)
}

fn sorted_names(dir: &Path, uid: u32, progress: &dyn Fn()) -> Result<Vec<OsString>> {
    let listed = as_user(uid, || Dir::open(dir)?.names()?.inspect(|_| progress()).collect());
    let mut names: Vec<OsString> = match listed {
        Err(error) if is_absent(error) => Vec::new(),
        listed => listed?,
    };
    names.sort_unstable();
    Ok(names)
}

fn matches_among(names: &[OsString], dir: &Path, job: &GlobJob) -> Result<Vec<GlobMatch>> {
    let main_file = as_path(&job.query.main_file);
    let mut files = Vec::<GlobMatch>::new();
    for glob in job.registry.companion_globs_of(main_file, job.query.role) {
        let prefix = glob.prefix.as_encoded_bytes();
        let from_prefix = &names[names.partition_point(|name| *name < glob.prefix)..];
        let with_prefix =
            from_prefix.iter().take_while(|it| it.as_encoded_bytes().starts_with(prefix));
        for name in with_prefix.filter(|name| glob.matches(name)) {
            let path = dir.join(name);
            let is_listed = files.iter().any(|file| as_path(&file.path) == path);
            if is_listed || path == main_file || hidden::is_hidden(&path) {
                continue;
            }
            files.extend(read_match(&path, job.uid)?);
            if files.len() > GlobMatches::LIMIT {
                return Ok(files);
            }
        }
    }
    Ok(files)
}

/// Returns `None` unless this is a regular file or a symbolic link of the user's.
fn read_match(path: &Path, uid: u32) -> Result<Option<GlobMatch>> {
    let is_own_file = |stat: &Stat| {
        stat.st_uid == uid && matches!(file_type(stat), FileType::RegularFile | FileType::Symlink)
    };
    let opened = as_user(uid, || {
        if is_own_file(&Dir::stat_at(path)?) { RecordFile::open(path) } else { Err(Errno::NOENT) }
    });
    let file = match opened {
        Err(error) if is_absent(error) => return Ok(None),
        opened => opened?,
    };
    // The age is read before the present time, so that a delay between the two makes the file seem newer.
    let age = file.time_since_change();
    Ok(Some(GlobMatch {
        path: file_path(path),
        version: file.version,
        changed_at: sys::now() - age,
    }))
}

fn is_in_use(pid: u32, query: &GlobQuery) -> Result<bool> {
    let is_dying_owner = |found| query.owner == Some(found) && process::check(found).0.is_ending();
    Ok(pid_index::processes_with_pid(pid)?.iter().any(|stat| !is_dying_owner(stat.process)))
}
