//! Shows that the tests can fail. It takes out one safeguard at a time, in a copy of the tree, and
//! checks that a test notices. The code with one safeguard taken out is called a mutant.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

struct Mutant {
    safeguard: &'static str,
    file: &'static str,
    /// This text must occur exactly once in the file, and is replaced by `to`.
    from: &'static str,
    to: &'static str,
    /// Arguments for `cargo test`. The test must not depend on a race, which a busy host may never run.
    test: &'static str,
}

const MUTANTS: &[Mutant] = &[
    Mutant {
        safeguard: "the connect probe's wait for a `bind` that is under way",
        file: "monitor/src/evidence/socket.rs",
        from: "dir.wait_for_binds()?;",
        to: "",
        test: "--lib a_refusal_waits_for_the_directorys_lock",
    },
    Mutant {
        safeguard: "the check that the renamed socket is the one that was judged",
        file: "monitor/src/reaper/mod.rs",
        from: "same_file(&moved, &judged.stat)",
        to: "true",
        test: "--lib a_socket_rebound_after_the_verdict_stays",
    },
    Mutant {
        safeguard: "the check that the renamed record is the one that was judged",
        file: "monitor/src/reaper/mod.rs",
        from: "judged.is_at(file_name(&hidden.path)) == Ok(false)",
        to: "false",
        test: "--lib a_record_republished_after_the_verdict_stays",
    },
    Mutant {
        safeguard: "the check that the renamed lock directory is the one that was judged",
        file: "monitor/src/reaper/mod.rs",
        from: "!same_file(&moved, &judged))",
        to: "!same_file(&moved, &moved))",
        test: "--lib a_lock_directory_made_after_the_verdict_stays",
    },
    Mutant {
        safeguard: "the check of a hidden lock directory's inode before it is removed",
        file: "monitor-core/src/engine/hold.rs",
        from: "judged_inode == Some(listing.inode as u32)",
        to: "true",
        test: "--lib a_lock_directory_made_after_the_verdict_stays",
    },
    Mutant {
        safeguard: "the check for a network filesystem",
        file: "monitor/src/driver/observer.rs",
        from: "is_remote && !self.tools.registry().assume_local",
        to: "false",
        test: "--test suite a_fuse_registry_is_indeterminate_unless_assumed_local::all",
    },
    Mutant {
        safeguard: "the rule that an unknown boot may be another host's",
        file: "monitor-core/src/host.rs",
        from: "self.known_boots.contains(&theirs)",
        to: "true",
        test: "--test suite another_boot_proves_a_death_only_if_it_was_this_hosts",
    },
    Mutant {
        safeguard: "the check of the owner's lock",
        file: "monitor-core/src/session/observe.rs",
        from: "match observer.owner_lock() {",
        to: "match Usage::Unused {",
        test: "--test suite copilots_lock_stays_while_its_hold_is_locked",
    },
    Mutant {
        safeguard: "the check that no process has the pid of a record whose glob matches",
        file: "monitor-core/src/engine/companion_globs.rs",
        from: "if is_pid_in_use {",
        to: "if false {",
        test: "--test suite none_goes_while_a_process_has_the_pid",
    },
    Mutant {
        safeguard: "the check that a glob's match is older than the death",
        file: "monitor-core/src/engine/companion_globs.rs",
        from: "changed_at > self.died_at",
        to: "false",
        test: "--test suite a_match_that_is_newer_than_the_death_stays",
    },
    Mutant {
        safeguard: "the reaper's use of the user's rights in place of root's",
        file: "monitor/src/reaper/mod.rs",
        from: "as_user(proof.uid(),",
        to: "as_user(0,",
        test: "--test suite sweep_fails_if_a_removal_does",
    },
    Mutant {
        safeguard: "the check that a process has no thread left",
        file: "monitor/src/evidence/process.rs",
        from: "let liveness = match is_over(process.pid) {",
        to: "let liveness = match Ok(true) {",
        test: "--test suite threads_come_and_go_and_the_main_one_exits_first::probe",
    },
    Mutant {
        safeguard: "the rule that a holder who was not found is not the owner's",
        file: "monitor-core/src/session/socket.rs",
        from: "process == Some(owner) ||",
        to: "process.is_none_or(|process| process == owner) ||",
        test: "--test simulation random_runs",
    },
    Mutant {
        safeguard: "the rule that a refused reap ends nothing",
        file: "monitor-core/src/session/judge.rs",
        from: "if let Err(why) = self.reap_despite_doubt(found, step) {",
        to: "self.end(Ending::Withdrawn(Withdrawal::Reaped), 0, step); \
             if let Err(why) = self.reap_despite_doubt(found, step) {",
        test: "--test simulation random_runs",
    },
    Mutant {
        safeguard: "the doubt about another host's record",
        file: "monitor-core/src/session/observe.rs",
        from: "return Whereabouts::Unknown(Doubt::OtherHost);",
        to: "return Whereabouts::Here;",
        test: "--test simulation random_runs",
    },
    Mutant {
        safeguard: "the need for a doomed socket before an early retraction",
        file: "monitor-core/src/verdict.rs",
        from: "(E::Bound, Some(L::Exiting)) => LookAgain",
        to: "(E::Bound, Some(L::Exiting)) => Dead",
        test: "--test simulation random_runs",
    },
    Mutant {
        safeguard: "the rule that a file whose use cannot be told is not unused",
        file: "monitor-core/src/proof.rs",
        from: "Openers::Unknown => Some(Removal::UseUnknown),",
        to: "Openers::Unknown => None,",
        test: "--test simulation random_runs",
    },
    Mutant {
        safeguard: "the check that nobody uses a lock directory",
        file: "monitor-core/src/proof.rs",
        from: "Usage::InUse => return Err(KeepReason::SharedDirectory),",
        to: "Usage::InUse => {}",
        test: "--test simulation random_runs",
    },
    Mutant {
        safeguard: "the check that nobody has a companion open",
        file: "monitor-core/src/proof.rs",
        from: "let file = PlainFile { path: path.clone(), version, allowed, was_found_unused };",
        to: "let allowed = AllowedOpeners::Anyone; \
             let file = PlainFile { path: path.clone(), version, allowed, was_found_unused };",
        test: "--test simulation random_runs",
    },
    Mutant {
        safeguard: "the check that no other session has a companion",
        file: "monitor-core/src/engine/route_inputs.rs",
        from: "!self.sessions_using(companion).is_empty()",
        to: "false",
        test: "--test simulation random_runs",
    },
    Mutant {
        safeguard: "the doubt about a claim from another pid namespace",
        file: "monitor-core/src/session/restore.rs",
        from: "if kind == Kind::Claim => Owner::OutOfSight,",
        to: "if kind == Kind::Claim => Owner::FromEarlierBoot,",
        test: "--test simulation random_runs",
    },
    Mutant {
        safeguard: "the rule that a claim on a path excludes those above and below it",
        file: "monitor-core/src/engine/claims/queue.rs",
        from: "free == 0 || self.holders_of_other_paths(waiter).next().is_some()",
        to: "free == 0",
        test: "--test simulation claims_are_granted_in_turn",
    },
    Mutant {
        safeguard: "the rule that nobody takes what an earlier waiter needs",
        file: "monitor-core/src/engine/claims/queue.rs",
        from: "ahead.nth(spare).is_some()",
        to: "ahead.nth(spare + 1).is_some()",
        test: "--test simulation claims_are_granted_in_turn",
    },
    Mutant {
        safeguard: "the rule that a holder goes ahead of the waiters that it blocks",
        file: "monitor-core/src/engine/claims/queue.rs",
        from: "let mut obstacles = self.holdings_of(claimant);",
        to: "let mut obstacles = BTreeSet::new();",
        test: "--test simulation claims_are_granted_in_turn",
    },
    Mutant {
        safeguard: "the rule that an orphan which owns a living session is spared",
        file: "monitor-core/src/tree/spare.rs",
        from: "|| process.owns_living_session == Some(true)",
        to: "",
        test: "--test simulation trees_are_true",
    },
    Mutant {
        safeguard: "the rule that a spared process keeps its descendants",
        file: "monitor-core/src/tree/spare.rs",
        from: "spared[index].max(spared[*ancestor])",
        to: "spared[index].min(spared[*ancestor].max(spared[index]))",
        test: "--test simulation trees_are_true",
    },
    Mutant {
        safeguard: "the doubt about an orphan that may be a living nested session's",
        file: "monitor-core/src/tree/spare.rs",
        from: "if *may_be_nested",
        to: "if *may_be_nested && false",
        test: "--test simulation trees_are_true",
    },
    Mutant {
        safeguard: "the doubt about a tree whose owner is older than the fork probe",
        file: "monitor-core/src/tree/forest/completeness.rs",
        from: "process.start <= recorded_after",
        to: "process.start == 0",
        test: "--test simulation trees_are_true",
    },
    Mutant {
        safeguard: "the quorum's proof of a renewal",
        file: "fleet-core/src/lease.rs",
        from: "check_number: quorum.ask(), renewal: Some(*sent)",
        to: "check_number: CheckNumber::default(), renewal: Some(*sent)",
        test: "--test fleet_simulation a_holder_that_has_only_a_stalled_leader",
    },
    Mutant {
        safeguard: "the new lease after each of etcd's elections",
        file: "fleet-core/src/lease.rs",
        from: "|lease| lease.term != check.term",
        to: "|lease| lease.term > check.term",
        test: "--test fleet_simulation a_deposed_leader_cannot_revoke",
    },
    Mutant {
        safeguard: "a holder's time to stop, before its loss is published",
        file: "fleet-core/src/guarantee.rs",
        from: "self.holders_stopped_at = cx.after(TIME_TO_STOP);",
        to: "",
        test: "--test fleet_simulation a_holder_that_is_told_of_its_loss",
    },
    Mutant {
        safeguard: "the eBPF exit probe's check that no thread is left",
        file: "monitor-ebpf/src/probes/main.rs",
        from: "!may_be_last || live_threads != 0",
        to: "!may_be_last && live_threads == u32::MAX",
        test: "--test suite threads_come_and_go_and_the_main_one_exits_first::ebpf-exit",
    },
    Mutant {
        safeguard: "the eBPF exit probe's check for a shared descriptor table",
        file: "monitor-ebpf/src/probes/doomed.rs",
        from: "opaque(walk.unexplained - 1)",
        to: "opaque(0)",
        test: "--test suite a_shared_descriptor_table_defeats_the_proof",
    },
    Mutant {
        safeguard: "the eBPF exit probe's check of the socket's reference count",
        file: "monitor-ebpf/src/probes/doomed.rs",
        from: "references == offset!",
        to: "references >= offset!",
        test: "--test suite a_forked_child_defeats_the_proof",
    },
];

pub fn run(sh: &Shell, dirs: &[PathBuf]) -> Result<()> {
    let root = sh.current_dir();
    let copy = sh.create_dir("target/mutants")?;
    // An earlier copy may have files that have since been renamed, and would break the build.
    for entry in sh.read_dir(&copy)? {
        if !entry.ends_with("target") {
            sh.remove_path(entry)?;
        }
    }
    for file in cmd!(sh, "git ls-files").quiet().read()?.lines() {
        sh.write_file(copy.join(file), sh.read_binary_file(file)?)?;
    }
    // A copy of our build spares compiling the dependencies again. Our own crates are newer, so cargo
    // rebuilds them.
    if !copy.join("target").exists() {
        let seed = sh.create_dir(copy.join("target"))?;
        cmd!(sh, "cp --archive target/debug {seed}").quiet().run()?;
    }
    let _inside = sh.push_dir(&copy);
    let _required = sh.push_env("PRESENCED_REQUIRE", "root,ebpf-exit,fuse");
    let is_wanted = |mutant: &&Mutant| {
        dirs.is_empty() || dirs.iter().any(|dir| Path::new(mutant.file).starts_with(dir))
    };
    ensure!(MUTANTS.iter().any(|it| is_wanted(&it)), "no safeguard is in {dirs:?}");
    // Each test must pass with no mutant. They are all run first, because each edit means another build.
    let tests: BTreeSet<_> = MUTANTS.iter().filter(is_wanted).map(|mutant| mutant.test).collect();
    for test in tests {
        ensure!(passes(sh, test)?, "`cargo test {test}` fails with every safeguard in place");
    }
    let mut survivors = Vec::new();
    for Mutant { safeguard, file, from, to, test } in MUTANTS.iter().filter(is_wanted) {
        let original = sh.read_file(root.join(file))?;
        ensure!(original.matches(from).count() == 1, "{file} no longer has `{from}` exactly once");
        sh.write_file(file, original.replace(from, to))?;
        if file.starts_with("monitor-ebpf") {
            crate::ebpf::build(sh, false)?;
        }
        let survived = passes(sh, test)?;
        println!(
            "without {safeguard}: {} by `cargo test {test}`",
            if survived { "NOT CAUGHT" } else { "caught" }
        );
        if survived {
            survivors.push(*safeguard);
        }
        sh.write_file(file, original)?;
        sh.copy_file(root.join(crate::ebpf::OBJECT), crate::ebpf::OBJECT)?;
    }
    ensure!(survivors.is_empty(), "the tests pass without {}", survivors.join(", or "));
    Ok(())
}

/// Whether the test passes. A mutant that does not compile is an error, since no test has caught it.
fn passes(sh: &Shell, test: &str) -> Result<bool> {
    let cargo_test = || cmd!(sh, "cargo test --quiet").args(test.split(' ')).quiet();
    cargo_test().arg("--no-run").ignore_stderr().run()?;
    Ok(cargo_test().ignore_status().output()?.status.success())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// The mutants run only before a release, so this tells of a change that has outdated one.
    #[test]
    fn each_mutants_text_is_in_its_file_once() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        for Mutant { file, from, .. } in MUTANTS {
            let source = fs::read_to_string(root.join(file)).unwrap();
            assert_eq!(source.matches(from).count(), 1, "`{from}` in {file}");
        }
    }
}
