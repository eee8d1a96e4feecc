//! Decides which of the files that a glob of companions matches may go with a dead record or socket.
//!
//! A glob such as `{stem}.*.key` also matches what the next process with the same pid writes, and that
//! may come before its record. So a match needs more evidence than a companion with a known name. One
//! that has it becomes a leftover, and gets all the checks of `leftovers.rs` too.

use alloc::{collections::BTreeMap, format, vec::Vec};

use super::{
    leftovers::{Cause, Leftover},
    queries::Waiter,
    scheduler::Scheduler,
    step::Step,
};
use crate::{
    Action, Doubt, FileKind, FilePath, FileVersion, KeepReason, LoggedFile, Moment, Policy,
    Process, Query, Role, Session,
};

pub(super) type GlobSearchId = u64;

/// The driver lists the directory first, and looks for the pid afterwards. A process that has written
/// one of the listed files is then certain to be seen, unless it has exited too.
#[derive(Clone, Debug)]
pub struct GlobQuery {
    /// The record or socket whose companions are wanted.
    pub main_file: FilePath,
    pub role: Role,
    /// The pid that the record named, in whichever namespace.
    pub pid: Option<u32>,
    /// The session's owner may still show in /proc, in the middle of its exit.
    pub owner: Option<Process>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GlobMatches {
    /// The matches that belong to the engine's user. The listing stops at one more than [`Self::LIMIT`].
    pub files: Vec<GlobMatch>,
    /// Some process has the pid, and is not the session's owner in the middle of its exit.
    pub is_pid_in_use: bool,
    /// A process with the pid may run out of sight, in another container or on another host.
    pub may_miss_processes: bool,
}

impl GlobMatches {
    /// A glob that matches more files than this is probably wider than its author meant.
    pub const LIMIT: usize = 32;
}

#[derive(Clone, Debug, PartialEq)]
pub struct GlobMatch {
    pub path: FilePath,
    pub version: FileVersion,
    /// When it was last made, written or renamed.
    pub changed_at: Moment,
}

struct Search {
    main_file: FilePath,
    role: Role,
    cause: Cause,
    policy: Policy,
    died_at: Moment,
}

/// The searches for matches that are under way.
#[derive(Default)]
pub(super) struct CompanionGlobs {
    searches: BTreeMap<GlobSearchId, Search>,
    last_id: GlobSearchId,
}

impl CompanionGlobs {
    pub fn is_empty(&self) -> bool {
        self.searches.is_empty()
    }

    /// Asks for the matches of `main_file`, which is the record or the socket of this ended session.
    pub fn search(
        &mut self,
        main_file: &FilePath,
        role: Role,
        cause: Cause,
        session: &Session,
        died_at: Moment,
        scheduler: &mut Scheduler,
    ) {
        if let Some(key) = cause.session {
            scheduler.retain(key);
        }
        let query = GlobQuery {
            main_file: main_file.clone(),
            role,
            pid: session.info().pid,
            owner: session.owner(),
        };
        let search = Search {
            main_file: main_file.clone(),
            role,
            cause,
            policy: session.policy().clone(),
            died_at,
        };
        self.last_id += 1;
        self.searches.insert(self.last_id, search);
        scheduler.ask(Waiter::CompanionGlobs(self.last_id), Query::CompanionGlobs(query));
    }

    pub fn take_answer(
        &mut self,
        id: GlobSearchId,
        found: Result<GlobMatches, Doubt>,
        scheduler: &mut Scheduler,
    ) {
        let Some(search) = self.searches.remove(&id) else { return };
        let mut steps = search.judge(found, scheduler);
        // The leftovers come first, so that the session is not forgotten before they have begun.
        steps.extend(search.cause.session.map(Step::Release));
        scheduler.do_all_first(steps);
    }
}

impl Search {
    /// Returns a leftover for each match that may go, and logs why the others stay.
    fn judge(&self, found: Result<GlobMatches, Doubt>, scheduler: &mut Scheduler) -> Vec<Step> {
        let mut keep = |path: &FilePath, why, detail: &str| {
            let session = self.cause.session;
            let file = LoggedFile { session, path: path.clone(), kind: FileKind::Companion };
            scheduler.emit(Action::LogKept(file, why, Some(detail.into())));
        };
        let Ok(GlobMatches { files, is_pid_in_use, may_miss_processes }) = found else {
            let detail = "this file's companions stay, because the search for them has failed";
            keep(&self.main_file, KeepReason::Unverifiable, detail);
            return Vec::new();
        };
        if files.len() > GlobMatches::LIMIT {
            let limit = GlobMatches::LIMIT;
            let detail =
                format!("it is one of more than {limit} matches of a glob, which all stay");
            keep(&files[0].path, KeepReason::Limit, &detail);
            return Vec::new();
        }

        // The dead owner accounts for one match. A second may be that of an unseen process with its pid.
        let may_be_shared = may_miss_processes && files.len() > 1;
        let mut steps = Vec::new();
        for GlobMatch { path, version, changed_at } in files {
            if is_pid_in_use {
                keep(&path, KeepReason::Successor, "a process has the record's pid");
            } else if may_be_shared {
                keep(
                    &path,
                    KeepReason::Unverifiable,
                    "an unseen process may have the record's pid",
                );
            } else if changed_at > self.died_at {
                keep(&path, KeepReason::Successor, "it has changed since the session's death");
            } else {
                let leftover =
                    Leftover::companion(path, &self.main_file, self.role, self.cause, &self.policy);
                steps.push(leftover.at_version(version).into_step());
            }
        }
        steps
    }
}
