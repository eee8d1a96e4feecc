//! Tells whether a process is one that a registry finds by its name and its command line.

use crate::{
    config::Registry,
    evidence::process::{self, Stat},
};

/// Returns the process's arguments, if it is this user's and the registry matches it. Reading them can
/// hang, so only a thread that works for that user may call this.
pub fn matching_arguments(stat: &Stat, uid: u32, registry: &Registry) -> Option<Vec<String>> {
    let pid = stat.process.pid;
    if !registry.has_process_name(&stat.comm, uid) || process::uid_of(pid) != Some(uid) {
        return None;
    }
    let thread = if stat.exiting { process::running_thread(pid).ok()?? } else { pid };
    // A kernel thread has no command line, and nor has a process in the middle of an `exec`.
    let arguments = process::arguments(thread).ok().filter(|arguments| !arguments.is_empty())?;
    if registry.has_command(&arguments.join(" ")) { Some(arguments) } else { None }
}
