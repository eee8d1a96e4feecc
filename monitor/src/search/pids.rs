//! Finds the processes that a record's pid could mean, in any pid namespace.
//!
//! Each is described as a [`Candidate`]. `monitor-core` then decides which of them, if any, is the
//! record's owner.

use std::{num::NonZeroU32, time::Duration};

use presenced_core::{Candidate, Doubt, Process, Search};
use rustix::io::{Errno, Result};

use super::{
    SearchJob,
    named::matching_arguments,
    pid_index::{self, Refresh},
    reach::Reach,
    usage,
};
use crate::{
    evidence::{
        HOST,
        process::{self, Pids, Stat},
    },
    registry::start_time::{self, Plausibility},
    sys::doubt,
};

/// What is known of the process that is sought.
pub struct PidQuery {
    /// The pid in the record, which is in its writer's pid namespace.
    pub pid: u32,
    pub start_time: Option<u64>,
    /// The inode number of that namespace, if the record has it.
    pub namespace: Option<NonZeroU32>,
    pub names_this_host: bool,
    /// The process that holds the record's socket.
    pub holder: Option<Process>,
    /// An earlier owner that has ended, and must not be found again.
    pub except: Option<Process>,
}

impl PidQuery {
    pub fn is_in_our_namespace(&self) -> bool {
        self.namespace.is_some_and(|inode| u64::from(inode.get()) == HOST.pid_namespace)
    }
}

/// Serves one batch of jobs, so that they share the cost of refreshing the pid index.
#[derive(Default)]
pub struct PidSearch {
    /// The widest refresh that this batch has made.
    refreshed: Option<Refresh>,
}

impl PidSearch {
    pub fn candidates(
        &mut self,
        query: &PidQuery,
        job: &SearchJob,
        progress: &dyn Fn(),
    ) -> Search<Candidate> {
        // If the socket's holder has the pid, it is the owner whoever else has it. Nobody else is
        // looked for, so the result has a gap.
        if let Some(holder) = holder_as_candidate(query, job) {
            return Search { found: vec![holder], gap: Some(Doubt::OwnerUnknown) };
        }
        match self.search_index(query, job, progress) {
            Ok(found)
                if !found.iter().any(Candidate::may_be_owner)
                    && may_be_of_other_kernel(query, job) =>
            {
                Search { found, gap: Some(Doubt::PidInvisible) }
            }
            Ok(found) => Search { found, gap: None },
            Err(Errno::SRCH) => Search { found: Vec::new(), gap: Some(Doubt::PidInvisible) },
            Err(error) => Search { found: Vec::new(), gap: Some(doubt(error)) },
        }
    }

    fn search_index(
        &mut self,
        query: &PidQuery,
        job: &SearchJob,
        progress: &dyn Fn(),
    ) -> Result<Vec<Candidate>> {
        let mut found = Vec::new();
        // Finding nobody leads to a removal, so that result must rest on a listing of every process.
        for extent in [Refresh::NewProcesses, Refresh::AllProcesses] {
            if self.refreshed < Some(extent) {
                pid_index::refresh(extent, progress)?;
                self.refreshed = Some(extent);
            }
            let processes = pid_index::processes_with_pid(query.pid)?;
            found = processes.iter().filter_map(|stat| describe(stat, query, job)).collect();
            rule_out_others_if_one_matches(&mut found);
            // A container's pid is shared by many, and the first search must find all of them.
            if found.iter().any(Candidate::may_be_owner) && !job.registry.containers {
                break;
            }
        }
        if job.registry.containers && !found.is_empty() {
            let reach = Reach::of(job.record.as_ref().map_err(|error| *error)?)?;
            for candidate in &mut found {
                candidate.can_reach_record = reach.includes(candidate.process.pid)?;
            }
        }
        Ok(found)
    }
}

/// Returns the socket's holder, if it has the record's pid and its start time does not rule it out.
fn holder_as_candidate(query: &PidQuery, job: &SearchJob) -> Option<Candidate> {
    let holder = query.holder?;
    let has_pid = Pids::read(holder.pid).ok()?.pids.contains(&query.pid);
    let stat = Stat::read(holder.pid).ok()?;
    if !has_pid || stat.process != holder {
        return None;
    }
    describe(&stat, query, job).filter(|candidate| candidate.start_matches != Some(false))
}

/// Whether the record names a pid namespace that is not here, and nothing shows that it ever was. A
/// container that has a kernel of its own can share a directory with this host.
fn may_be_of_other_kernel(query: &PidQuery, job: &SearchJob) -> bool {
    let Some(namespace) = query.namespace else { return false };
    if query.is_in_our_namespace() || query.names_this_host || job.registry.assume_local {
        return false;
    }
    let inits = pid_index::processes_with_pid(1).unwrap_or_default();
    !inits.iter().any(|init| process::pid_namespace(init.process.pid) == Ok(namespace.get().into()))
}

/// Returns false only if the process certainly has the record's pid in another namespace than the
/// record or the registry says.
fn is_in_named_namespace(pid: u32, query: &PidQuery, job: &SearchJob) -> bool {
    if query.namespace.is_none() && !job.registry.containers {
        return true;
    }
    let Ok(Pids { pids }) = Pids::read(pid) else { return true };
    let nested_pids = &pids[1..];
    if job.registry.containers && !nested_pids.contains(&query.pid) {
        return false;
    }
    let Some(named) = query.namespace else { return true };
    // A launcher can write a record for a process that it has put in a sandbox, so only the namespace
    // in which the process has this pid counts. That is known for the outermost and the innermost.
    if query.is_in_our_namespace() {
        return pid == query.pid;
    }
    match nested_pids.split_last() {
        None => false,
        Some((_, between)) if between.contains(&query.pid) => true,
        Some((innermost, _)) => {
            *innermost == query.pid
                && process::pid_namespace(pid).ok().is_none_or(|own| own == u64::from(named.get()))
        }
    }
}

/// Returns `None` for the process that the query excepts, and for one in the wrong namespace.
fn describe(stat: &Stat, query: &PidQuery, job: &SearchJob) -> Option<Candidate> {
    let process = stat.process;
    if query.except == Some(process) || !is_in_named_namespace(process.pid, query, job) {
        return None;
    }
    let started_after_write = process::started(process).as_nanos() as i128 - job.written;
    Some(Candidate {
        process,
        start_matches: query.start_time.and_then(|start| start_matches(process, start, job)),
        lateness: Duration::from_nanos(started_after_write.clamp(0, u64::MAX.into()) as u64),
        name_matches: job.registry.comm.as_ref().is_none_or(|names| names.contains(&stat.comm)),
        is_host_init: process.pid == 1 && !HOST.in_container(),
        can_reach_record: true,
        is_found_by_name: matching_arguments(stat, job.uid, &job.registry).is_some(),
        has_owner_lock: job.owner_lock.and_then(|lock| usage::is_open_in(process.pid, lock)),
    })
}

/// Returns `None` if the process has another start time, but the record's value may not be a start
/// time at all, and also if the process's clock cannot be read. The record is then judged by its pid
/// alone.
fn start_matches(process: Process, start: u64, job: &SearchJob) -> Option<bool> {
    if process::started_at(process, start).ok()? {
        return Some(true);
    }
    let written = start_time::boot_time().saturating_add((job.written / 1_000_000_000) as i64);
    if start_time::judge(start, written) == Plausibility::Plausible { Some(false) } else { None }
}

/// A process that has the record's start time shows that the value is one, however odd it looks.
fn rule_out_others_if_one_matches(candidates: &mut [Candidate]) {
    if candidates.iter().any(|candidate| candidate.start_matches == Some(true)) {
        for candidate in candidates {
            candidate.start_matches.get_or_insert(false);
        }
    }
}
