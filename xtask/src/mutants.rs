//! Shows that the tests can fail: takes out one safeguard at a time, in a copy of the tree.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

struct Mutant {
    safeguard: &'static str,
    file: &'static str,
    from: &'static str,
    to: &'static str,
    /// Arguments for `cargo test`.
    test: &'static str,
}

const MUTANTS: &[Mutant] = &[
    Mutant {
        safeguard: "the directory barrier",
        file: "monitor/src/evidence/socket.rs",
        from: "dir.wait_for_binds()?;",
        to: "",
        test: "--lib a_socket_in_mid_bind_is_never_unbound",
    },
    Mutant {
        safeguard: "the identity check on a socket",
        file: "monitor/src/reaper/removal.rs",
        from: "same_file(&moved, &file.stat)",
        to: "true",
        test: "--lib a_socket_rebound_after_the_verdict_stays",
    },
    Mutant {
        safeguard: "the identity check on a record",
        file: "monitor/src/reaper/removal.rs",
        from: ".stamp == self.stamp",
        to: ".stamp != 0",
        test: "--test suite a_record_rewritten_in_place_after_retraction_is_put_back::all",
    },
    Mutant {
        safeguard: "the verdict's need for proof",
        file: "monitor/src/verdict/mod.rs",
        from: "socket_doomed: false }) => LookAgain",
        to: "socket_doomed: false }) => dead",
        test: "--lib the_living_stay",
    },
    Mutant {
        safeguard: "the last-thread check through /proc",
        file: "monitor/src/evidence/process.rs",
        from: "match is_over(self.pid) {",
        to: "match Result::Ok(true) {",
        test: "--test suite threads_come_and_go_and_the_main_one_exits_first::probe",
    },
    Mutant {
        safeguard: "the last-thread check in the exit probe",
        file: "monitor-ebpf/src/probes/main.rs",
        from: "live_threads != 0",
        to: "live_threads == u32::MAX",
        test: "--test suite threads_come_and_go_and_the_main_one_exits_first::ebpf-exit",
    },
    Mutant {
        safeguard: "the check for a shared descriptor table",
        file: "monitor-ebpf/src/probes/doomed.rs",
        from: "opaque(walk.unexplained - 1)",
        to: "opaque(0)",
        test: "--test suite a_shared_descriptor_table_defeats_the_proof",
    },
    Mutant {
        safeguard: "the socket's reference count",
        file: "monitor-ebpf/src/probes/doomed.rs",
        from: "references == offset!",
        to: "references >= offset!",
        test: "--test suite a_forked_child_defeats_the_proof",
    },
];

pub fn run(sh: &Shell) -> Result<()> {
    let (root, copy) = (sh.current_dir(), sh.create_dir("target/mutants")?);
    for file in cmd!(sh, "git ls-files").quiet().read()?.lines() {
        sh.write_file(copy.join(file), sh.read_binary_file(file)?)?;
    }
    let _inside = sh.push_dir(&copy);
    let _required = sh.push_env("PRESENCED_REQUIRE", "ebpf-exit");
    let mut survivors = 0;
    for Mutant { safeguard, file, from, to, test } in MUTANTS {
        let original = sh.read_file(root.join(file))?;
        ensure!(original.matches(from).count() == 1, "{file} no longer has `{from}` exactly once");
        let passes = || {
            let arguments = test.split(' ');
            cmd!(sh, "cargo test --quiet --no-run")
                .args(arguments.clone())
                .quiet()
                .ignore_stderr()
                .run()?;
            let output =
                cmd!(sh, "cargo test --quiet").args(arguments).quiet().ignore_status().output()?;
            anyhow::Ok(output.status.success())
        };
        ensure!(passes()?, "`cargo test {test}` fails with {safeguard} in place");
        sh.write_file(file, original.replace(from, to))?;
        if file.starts_with("monitor-ebpf") {
            crate::ebpf::build(sh, false)?;
        }
        let survived = passes()?;
        println!(
            "without {safeguard}: {} by `cargo test {test}`",
            if survived { "NOT CAUGHT" } else { "caught" }
        );
        survivors += u32::from(survived);
        sh.write_file(file, original)?;
        sh.copy_file(root.join(crate::ebpf::OBJECT), crate::ebpf::OBJECT)?;
    }
    ensure!(survivors == 0, "{survivors} safeguards can be taken out unnoticed");
    Ok(())
}
