//! Decides which of the processes that a search of /proc has found is a record's *owner*, the process
//! whose death ends the session.
//!
//! A record, such as a pidfile, names its owner in one of two ways, and neither is exact. A pid may have
//! been reused, or may be a number in some container's pid namespace. An id in the environment is also
//! inherited by the owner's children. Choosing the wrong process would remove a living program's files
//! when that process exits. So where these rules cannot choose, they give a [`Doubt`].

use alloc::vec::Vec;
use core::time::Duration;

use crate::{Doubt, Process, SearchContext};

/// A process cannot have written a record before it started. But the wall clock may have been stepped
/// in between, so a process counts as late only if it started more than this long after the write.
const CLOCK_MARGIN: Duration = Duration::from_secs(60);

/// The processes that one search of /proc has found.
#[derive(Clone, Debug, PartialEq)]
pub struct Search<T> {
    pub found: Vec<T>,
    /// This says why the search may have missed a process. Only a search with no gap can show that
    /// there is none.
    pub gap: Option<Doubt>,
}

/// The result of a search for the process that a record names.
#[derive(Clone, Debug, PartialEq)]
pub enum OwnerSearch {
    /// The record gives a pid.
    Pid(Search<Candidate>),
    /// The record gives only an id, which its owner has in an environment variable.
    Environment(Search<EnvMatch>),
}

/// A running process that has the record's pid, in any pid namespace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub process: Process,
    /// This says whether it started at the record's start time, and is `None` if the record has none.
    pub start_matches: Option<bool>,
    /// The process started this long after the record was last written, by the wall clock.
    pub lateness: Duration,
    /// This is false only if the registry's `comm` lists command names, and the process has none of them.
    pub name_matches: bool,
    /// The process is pid 1 of the host itself.
    pub is_host_init: bool,
    /// This is false only in a registry with `containers`, if none of its mounts leads to the record.
    pub can_reach_record: bool,
    /// The registry's `processes` match it, so it has a session without this record.
    pub is_found_by_name: bool,
    /// This says whether it has the record's `owner_lock` open. It is `None` if there is no such file, or if
    /// the process's descriptors cannot be read.
    pub has_owner_lock: Option<bool>,
}

impl Candidate {
    /// Whether the process seems to have started too late to have written the record. A start time in
    /// the record is better evidence, so this is false if there is one.
    fn is_late(&self) -> bool {
        self.start_matches.is_none() && self.lateness > CLOCK_MARGIN
    }

    /// Whether the process lacks the owner's lock, and has nothing but its pid to tie it to the record.
    fn fits_by_pid_only(&self) -> bool {
        self.has_owner_lock == Some(false) && !self.is_found_by_name && self.start_matches.is_none()
    }

    /// Returns false only if this process certainly did not write the record.
    pub fn may_be_owner(&self) -> bool {
        match self.start_matches {
            Some(start_matches) => start_matches,
            // The wall clock can be wrong, so a late process is ruled out only if its name is wrong too.
            None => self.name_matches || !self.is_late(),
        }
    }
}

/// A process of the record's user that was started with the record's id in its environment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EnvMatch {
    pub process: Process,
    /// This is the pid of its parent.
    pub parent: u32,
    /// The configuration lists its command as one that only starts owners, so it is never one itself.
    pub is_launcher: bool,
    /// The process that started it has exited.
    pub is_orphan: bool,
}

/// What a search shows about a record's owner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Finding {
    /// This process is the owner.
    Owner(Process),
    /// The search proves that the owner does not run.
    Nobody,
    /// The search cannot tell which process is the owner, if any is.
    Unsure(Doubt),
}

impl OwnerSearch {
    /// Returns what the search shows. `holder` is the process that has the record's socket open.
    /// `contested` says that an earlier search for this version of the record could not choose between
    /// processes with its pid.
    pub(crate) fn conclude(
        &self,
        context: SearchContext,
        holder: Option<Process>,
        contested: bool,
    ) -> Finding {
        if context.is_from_earlier_boot {
            return Finding::Nobody;
        }
        match self {
            Self::Pid(search) => choose_by_pid(search, context, holder, contested),
            Self::Environment(search) => choose_by_environment(search, context),
        }
    }

    /// Whether the search has found this process to match the registry's `processes`.
    pub(crate) fn is_found_by_name(&self, process: Process) -> bool {
        let Self::Pid(search) = self else { return false };
        search.found.iter().any(|found| found.process == process && found.is_found_by_name)
    }
}

fn choose_by_pid(
    search: &Search<Candidate>,
    context: SearchContext,
    holder: Option<Process>,
    contested: bool,
) -> Finding {
    if let Some(doubt) = context.doubt_unless_found
        && !search.found.iter().any(|candidate| candidate.start_matches == Some(true))
    {
        return Finding::Unsure(doubt);
    }
    // A process that has the record's pid, and its socket or its lock, is the owner, whoever else has that pid.
    for candidate in &search.found {
        let has_file = Some(candidate.process) == holder || candidate.has_owner_lock == Some(true);
        if has_file && candidate.start_matches != Some(false) {
            return Finding::Owner(candidate.process);
        }
    }

    // If the registry's `processes` match one candidate, the others count only if more than a pid fits.
    let has_match_by_name = search.found.iter().any(|it| it.is_found_by_name && it.may_be_owner());
    let mut candidates = search
        .found
        .iter()
        .filter(|it| it.may_be_owner() && !(has_match_by_name && it.fits_by_pid_only()));
    let Some(candidate) = candidates.next() else {
        return nobody_unless_missed(search);
    };
    let has_rivals = candidates.next().is_some();
    let has_no_start_time = candidate.start_matches.is_none();

    // With only a pid to go by, a process that the search missed would fit just as well.
    if has_no_start_time && let Some(gap) = search.gap {
        return Finding::Unsure(gap);
    }
    // If there were rivals earlier, the one that is left need not be the one that wrote the record.
    if has_rivals || contested {
        return Finding::Unsure(Doubt::PidAmbiguous);
    }
    // Every container's first process is pid 1, so the host's init fits the records of all dead ones.
    if has_no_start_time && candidate.is_host_init {
        return Finding::Unsure(Doubt::PidAmbiguous);
    }
    // The process lacks the owner's lock, so the writer may be a container's process with the same pid.
    if candidate.fits_by_pid_only() {
        return Finding::Unsure(Doubt::PidAmbiguous);
    }
    // A late process has probably only reused the pid, unless a bound socket shows that the program lives.
    if candidate.is_late() && !context.bound {
        return Finding::Unsure(Doubt::PidReused);
    }
    Finding::Owner(candidate.process)
}

/// The owner's children inherit the variable, so the owner is the topmost process that has it, not
/// counting launchers. Those children can also outlive the owner, so an orphan is never chosen.
fn choose_by_environment(search: &Search<EnvMatch>, context: SearchContext) -> Finding {
    let matches: Vec<_> = search.found.iter().filter(|found| !found.is_launcher).collect();
    let mut topmost = Vec::new();
    for found in &matches {
        let is_child_of_match = matches.iter().any(|other| other.process.pid == found.parent);
        if !is_child_of_match && !found.is_orphan {
            topmost.push(found.process);
        }
    }

    if topmost.len() > 1 {
        return Finding::Unsure(Doubt::OwnerAmbiguous);
    }
    if let Some(&process) = topmost.first() {
        // A process that started while the previous owner lived may be one of its children.
        if context.after.is_some_and(|last_alive| process.start <= last_alive) {
            return Finding::Unsure(Doubt::OwnerUnknown);
        }
        return Finding::Owner(process);
    }
    // The owner may not have been started yet.
    if context.early {
        return Finding::Unsure(Doubt::OwnerUnknown);
    }
    // Only orphans and their children are left. Unless we saw the owner end, it may be one of them.
    if !matches.is_empty() && !context.owner_ended {
        return Finding::Unsure(Doubt::OwnerUnknown);
    }
    nobody_unless_missed(search)
}

/// Returns the finding of a search in which no process can be the owner.
fn nobody_unless_missed<T>(search: &Search<T>) -> Finding {
    match search.gap {
        Some(gap) => Finding::Unsure(gap),
        None => Finding::Nobody,
    }
}
