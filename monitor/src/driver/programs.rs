//! Examines the processes that have a name which the registry looks for, so that the engine can tell a
//! program from its wrappers and its helpers.
//!
//! Reading a command line can hang. That is why it is done here, on the worker of the process's own user.

use std::{cmp::Reverse, fs};

use presenced_api::text::digest;
use presenced_core::{FoundProcess, Input, Liveness, Process, ProcessListing};

use super::{Driver, tools::Tools};
use crate::{
    evidence::process::{self, Stat},
    search::named::matching_arguments,
    sys,
};

impl Driver {
    /// With `is_listing`, no other process of this user has a wanted name.
    pub(super) fn take_processes(&mut self, pids: Vec<u32>, is_listing: bool, tools: &mut Tools) {
        let mut found = Vec::new();
        let mut listing = ProcessListing::default();
        for pid in pids {
            tools.inbox.progress.begin_step();
            let Ok(stat) = Stat::read(pid) else { continue };
            let process = stat.process;
            let Some(arguments) = matching_arguments(&stat, self.uid, tools.registry()) else {
                continue;
            };
            // A report from the exec probe can be about a known process that now runs another program.
            if !is_listing || !self.engine.knows_process(process) {
                found.push(describe(&stat, &arguments, tools));
            }
            listing.matching.insert(process);
        }
        found.retain(|found| process::check(found.process).0 == Liveness::Runs);
        self.feed(Input::ProcessesFound(found), tools);
        if is_listing {
            for owner in self.engine.found_owners() {
                if !listing.matching.contains(&owner) && has_changed_user(owner, self.uid) {
                    listing.changed_user.insert(owner);
                }
            }
            self.feed(Input::ProcessesListed(listing), tools);
        }
    }
}

fn describe(stat: &Stat, arguments: &[String], tools: &Tools) -> FoundProcess {
    let process = stat.process;
    let trees = &tools.services.trees;
    let mut ancestors = Vec::new();
    let lineage = trees.lineage_of(process);
    let recorded = lineage.into_iter().flat_map(|it| it.ancestors.into_iter().chain(it.root));
    for ancestor in recorded.chain(process::ancestors(process)) {
        if ancestor != process && ancestor.start <= process.start && !ancestors.contains(&ancestor)
        {
            ancestors.push(ancestor);
        }
    }
    ancestors.sort_by_key(|ancestor| Reverse(ancestor.start));

    // The links are only read, because following one could lead into a filesystem that hangs.
    let [input, output] = [0, 1].map(|fd| {
        fs::read_link(format!("/proc/{}/fd/{fd}", { process.pid }))
            .unwrap_or_default()
            .into_os_string()
    });
    let is_input_terminal = stat.terminal.is_some()
        && input.to_str().is_some_and(|path| {
            path.starts_with("/dev/pts/") || path.starts_with("/dev/tty") || path == "/dev/console"
        });
    let last_word = arguments.last().and_then(|word| word.rsplit('/').next()).unwrap_or_default();
    FoundProcess {
        process,
        started: sys::now() - process::age(process),
        is_in_tree: trees.is_innermost_in(&ancestors, &tools.registry().name),
        ancestors,
        has_execed: stat.has_execed,
        has_parents_name: Stat::read(stat.parent).is_ok_and(|parent| parent.comm == stat.comm),
        terminal: stat.terminal,
        input_and_output: digest(&[input.as_encoded_bytes(), b"\0", output.as_encoded_bytes()]),
        is_input_terminal,
        last_argument: digest(&[last_word.as_bytes()]),
    }
}

fn has_changed_user(owner: Process, uid: u32) -> bool {
    let has_other_uid = process::uid_of(owner.pid).is_some_and(|now| now != uid);
    has_other_uid && process::check(owner).0 == Liveness::Runs
}
