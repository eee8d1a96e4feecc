//! Finds the processes that were started with a session's id in their environment.
//!
//! This serves a registry with `owner_env`, whose records name no pid. It reads `/proc/PID/environ`
//! for each of the user's processes. `monitor-core` then decides which match, if any, is the owner.

use std::collections::HashMap;

use arcstr::ArcStr;
use presenced_core::{EnvMatch, Search};
use rustix::io::{Errno, Result};

use super::SearchJob;
use crate::{
    evidence::process::{self, Stat},
    sys::doubt,
};

/// One user's processes that have one variable set.
#[derive(Default)]
struct Listing {
    by_value: HashMap<Vec<u8>, Vec<Stat>>,
    /// Some process's environment could not be read.
    is_partial: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Attempt {
    First,
    Second,
}

/// Serves one batch of jobs, so that they share the listings. Each is made when it is first needed.
#[derive(Default)]
pub struct EnvSearch {
    /// The key is the variable's name, the uid and the attempt.
    listings: HashMap<(ArcStr, u32, Attempt), Result<Listing>>,
}

impl EnvSearch {
    /// Returns the user's processes that have the registry's variable set to `id`.
    pub fn matches(&mut self, id: &str, job: &SearchJob, progress: &dyn Fn()) -> Search<EnvMatch> {
        let first = self.search(id, job, Attempt::First, progress);
        // A process shows no environment in the middle of an `exec`. So a result of nobody, which
        // leads to a removal, must be confirmed by a second listing.
        if first.found.is_empty() && first.gap.is_none() {
            self.search(id, job, Attempt::Second, progress)
        } else {
            first
        }
    }

    fn search(
        &mut self,
        id: &str,
        job: &SearchJob,
        attempt: Attempt,
        progress: &dyn Fn(),
    ) -> Search<EnvMatch> {
        let variable = job.registry.owner_env.clone().unwrap_or_default();
        let entry = self.listings.entry((variable.clone(), job.uid, attempt));
        let listing = match entry.or_insert_with(|| list(&variable, job.uid, progress)) {
            Ok(listing) => listing,
            Err(error) => return Search { found: Vec::new(), gap: Some(doubt(*error)) },
        };
        let launchers = &job.registry.owner_launchers;
        let mut found = Vec::new();
        let mut gap = if listing.is_partial { Some(doubt(Errno::ACCESS)) } else { None };
        if let Some(processes) = listing.by_value.get(id.as_bytes()) {
            for stat in processes {
                // An orphan is never the owner. So if this may not be one, finding no owner proves nothing.
                let is_orphan = is_orphan(stat, launchers).unwrap_or_else(|error| {
                    gap = Some(doubt(error));
                    true
                });
                found.push(EnvMatch {
                    process: stat.process,
                    parent: stat.parent,
                    is_launcher: launchers.contains(&stat.comm),
                    is_orphan,
                });
            }
        }
        Search { found, gap }
    }
}

fn list(variable: &str, uid: u32, progress: &dyn Fn()) -> Result<Listing> {
    let mut listing = Listing::default();
    let prefix = format!("{variable}=");
    for pid in process::numbers_in("/proc")? {
        progress();
        if process::uid_of(pid) != Some(uid) {
            continue;
        }
        match read_environment(pid) {
            Ok((environment, stat)) => {
                let mut entries = environment.split(|byte| *byte == 0);
                if let Some(value) = entries.find_map(|entry| entry.strip_prefix(prefix.as_bytes()))
                {
                    listing.by_value.entry(value.to_vec()).or_default().push(stat);
                }
            }
            Err(Errno::SRCH) => {}
            // Init starts before any session does, so it owns none.
            Err(Errno::ACCESS | Errno::PERM) if pid == 1 || process::is_over(pid)? => {}
            Err(Errno::ACCESS | Errno::PERM) => listing.is_partial = true,
            Err(error) => return Err(error),
        }
    }
    Ok(listing)
}

fn read_environment(pid: u32) -> Result<(Vec<u8>, Stat)> {
    let stat = Stat::read(pid)?;
    // A main thread that has exited shows no environment, but the process's other threads do.
    let thread = if stat.exiting { process::running_thread(pid)?.unwrap_or(pid) } else { pid };
    Ok((process::read(pid, &format!("task/{thread}/environ"))?, stat))
}

/// Whether the process that started this one has exited, so that another has adopted it.
fn is_orphan(stat: &Stat, launchers: &[String]) -> Result<bool> {
    // Where a launcher starts every owner, a child of init is not one that it started.
    if stat.parent == 1 && !launchers.is_empty() {
        return Ok(true);
    }
    // A child stays in its parent's POSIX session unless it calls `setsid`. So a process that leads
    // no session, and is not in its parent's, was adopted.
    if stat.session == stat.process.pid {
        return Ok(false);
    }
    match process::unless_over(stat.parent, || Stat::read(stat.parent))? {
        Some(parent) => Ok(parent.session != stat.session),
        None => Ok(true),
    }
}
