//! Finds, signals and waits for all the descendants of this process.
//!
//! A scan of `/proc` can miss a process that forks at the wrong moment, so it never proves that all are
//! gone. The proof is that this process, a subreaper, has no child left.

use std::{
    collections::HashMap,
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    process::{Signal, WaitId, WaitIdOptions, WaitOptions, wait, waitid},
};

use crate::process::ProcEntry;

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The children are watched closely for this long after one of them has exited.
const WAIT_FOR_NEXT_EXIT: Duration = Duration::from_millis(50);
/// A process that survives SIGKILL for this long is named in a warning.
const WARN_AFTER: Duration = Duration::from_secs(2);

/// Returns whether this process has a child, even one that has exited and not been waited for.
pub fn any_left() -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::All, options), Err(Errno::CHILD))
}

/// Returns the descendants, each after its parent.
fn find() -> Vec<ProcEntry> {
    let Ok(this) = ProcEntry::current() else { return Vec::new() };
    let mut by_parent = HashMap::<u32, Vec<ProcEntry>>::new();
    for process in ProcEntry::all() {
        by_parent.entry(process.parent).or_default().push(process);
    }
    let mut found = vec![this];
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        next += 1;
        // A pid can be reused during the scan. A child is this parent's only if the parent is the older
        // of the two, and is still there after the scan. If it is not, its orphans are ours by now.
        let is_still_there = parent.refresh().is_some();
        for child in by_parent.remove(&parent.pid).unwrap_or_default() {
            let is_adopted = || child.refresh().is_some_and(|child| child.parent == this.pid);
            if (is_still_there && parent.start <= child.start) || is_adopted() {
                found.push(child);
            }
        }
    }
    found.split_off(1)
}

/// Sends SIGTERM to each descendant, and wakes those that are stopped so that they can act on it.
pub fn terminate_all() {
    for process in find() {
        process.signal(Signal::TERM);
        process.signal(Signal::CONT);
    }
}

/// Sends SIGKILL to each descendant, again and again, and returns when none is left.
pub fn kill_all() {
    let began = Instant::now();
    let mut has_warned = false;
    loop {
        while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
        if !any_left() {
            return;
        }
        let left = find();
        for process in &left {
            process.signal(Signal::KILL);
        }
        if began.elapsed() > WARN_AFTER && !has_warned {
            let pids: Vec<_> = left.iter().map(|process| process.pid).collect();
            log::warn!("waiting for processes that have survived SIGKILL: {pids:?}");
            has_warned = true;
        }
        kill_children_while_they_exit();
        if any_left() {
            sleep((began.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
    }
}

/// Keeps sending SIGKILL to this process's own children, until none is left or none has exited lately.
///
/// A process that keeps forking and exiting can outrun a scan of `/proc` for ever. But each of its forks
/// soon becomes our child, and the kernel lists those far more quickly.
fn kill_children_while_they_exit() {
    let mut last_exit = Instant::now();
    while last_exit.elapsed() < WAIT_FOR_NEXT_EXIT {
        // A child keeps its pid until it is waited for, so each of these pids is still the child's.
        let children = fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
        for pid in children.split_whitespace().flat_map(str::parse) {
            if let Ok(child) = ProcEntry::read(pid) {
                child.signal(Signal::KILL);
            }
        }
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {
                while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {}
                last_exit = Instant::now();
            }
            Ok(None) => sleep(SHORTEST_PAUSE),
            Err(_) => return,
        }
    }
}
