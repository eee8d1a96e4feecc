//! `cargo xtask vm-test` and `vm-run`: run the test suite, or another task, as root in a QEMU guest.
//!
//! The guests boot Debian's kernels, so the eBPF probes are tried on kernels other than this machine's.

mod apt;
mod guest;
mod kernel;
mod qemu;

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

pub use self::{
    apt::{Apt, SUITE},
    guest::{Guest, archive},
    kernel::Series,
};
use crate::{arch::Arch, cargo::Executables};

/// Downloads are kept here between runs.
pub const CACHE: &str = "target/vm";

const MONITOR: &str = "/usr/local/bin/presenced";
/// The programs that tests run and busybox lacks. Each has the features that it adds to
/// `PRESENCED_REQUIRE`, so that the tests that need it cannot be skipped.
const TOOLS: [(&str, &str); 9] = [
    ("bash", "bash"),
    ("bindfs", "fuse"),
    ("curl", "curl"),
    ("flock", "flock"),
    ("getent", "nscd"),
    ("mkfs.btrfs", "mkfs.btrfs,btrfs"),
    // busybox has these three, but not the options or the behaviour that the supervisor's tests need.
    ("env", "env"),
    ("setsid", "setsid"),
    ("timeout", "timeout"),
];

#[derive(clap::Args)]
pub struct TestArgs {
    /// The kernels to boot, in turn [default: 6.1 and 6.12; on arm64, 6.12]
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<Series>,

    #[arg(long, default_value_t = Arch::NATIVE)]
    arch: Arch,

    #[command(flatten)]
    limit: Limit,

    /// Arguments for the suite
    #[arg(last = true, value_name = "SUITE_ARGS", default_values = ["--test-threads", "2"])]
    args: Vec<String>,
}

#[derive(clap::Args)]
pub struct RunArgs {
    /// The kernel to boot
    #[arg(long, default_value = "6.12")]
    kernel: Series,

    #[command(flatten)]
    limit: Limit,

    /// The task and its arguments
    #[arg(last = true, required = true)]
    args: Vec<String>,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Limit {
    /// Give up on a guest after this long
    #[arg(long, default_value_t = 3600, value_name = "SECONDS")]
    timeout: u64,
}

impl From<Limit> for Duration {
    fn from(limit: Limit) -> Self {
        Self::from_secs(limit.timeout)
    }
}

/// A program to run in a guest. The guest has busybox and the monitor. If it has this machine's
/// architecture, it also has [`TOOLS`] and Node.
pub struct Job<'a> {
    pub monitor: &'a Path,
    pub program: &'a Path,
    pub args: &'a [String],
    pub arch: Arch,
    pub timeout: Duration,
}

pub fn test(sh: &Shell, TestArgs { kernel, arch, limit, args }: TestArgs) -> Result<()> {
    // The tests themselves would take longer to optimise than that saves.
    let command = "rustc --profile guest --package presenced --test suite -- -Copt-level=0";
    let built = Executables::build(sh, command, arch)?;
    let monitor = built.get("presenced")?;
    let program = built.get("suite")?;
    let job = Job { monitor, program, args: &args, arch, timeout: limit.into() };
    let mut failed = Vec::new();
    let kernels = match arch {
        _ if !kernel.is_empty() => kernel,
        Arch::Amd64 => vec![Series::V6_1, Series::V6_12],
        // On arm64, Linux has had fentry only since 6.4.
        Arch::Arm64 => vec![Series::V6_12],
    };
    for series in kernels {
        let began = Instant::now();
        match job.run(sh, series) {
            Ok(()) => eprintln!("Linux {series} on {arch}: passed in {:.0?}", began.elapsed()),
            Err(error) => {
                eprintln!("Linux {series} on {arch}: {error:#}");
                failed.push(series.to_string());
            }
        }
    }
    ensure!(failed.is_empty(), "the suite failed on Linux {}", failed.join(" and "));
    Ok(())
}

pub fn run(sh: &Shell, RunArgs { kernel, limit, args }: RunArgs) -> Result<()> {
    let built = Executables::build(
        sh,
        "build --release --package presenced --package xtask",
        Arch::NATIVE,
    )?;
    let monitor = built.get("presenced")?;
    let program = built.get("xtask")?;
    Job { monitor, program, args: &args, arch: Arch::NATIVE, timeout: limit.into() }.run(sh, kernel)
}

impl Job<'_> {
    /// Streams the program's output, and fails unless it exits with 0.
    pub fn run(&self, sh: &Shell, series: Series) -> Result<()> {
        let guest = Guest::new(sh, series, self.arch)?;
        let program = Path::new("/usr/local/bin")
            .join(self.program.file_name().context("the program has no name")?);
        guest.add_program(self.program, &program)?;
        guest.add_program(self.monitor, MONITOR)?;
        let mut required = vec!["ebpf-exit", "ebpf-close", "namespaces", "overlay"];
        if guest.kernel.has_9p {
            required.push("9p");
        }
        if self.arch == Arch::NATIVE {
            let path = sh.var("PATH")? + ":/usr/sbin:/sbin";
            for (tool, features) in TOOLS {
                let found = cmd!(sh, "which {tool}").env("PATH", &path).quiet().read();
                let found = found.with_context(|| format!("the guest needs {tool}, from PATH"))?;
                guest.add_program(Path::new(&found), format!("/usr/local/bin/{tool}"))?;
                required.push(features);
            }
            if let Ok(node) = cmd!(sh, "node --print process.execPath").ignore_stderr().read() {
                guest.add_program(Path::new(&node), "/usr/local/bin/node")?;
                required.push("node");
            }
        }
        guest.add_file("xtask/guest/bare-init.sh", "/usr/sbin/init")?;
        let program = program.to_string_lossy();
        let args = self.args.iter().map(String::as_str);
        let command = shlex::try_join([&*program].into_iter().chain(args))?;
        let variables = format!("PRESENCED_BIN={MONITOR} PRESENCED_REQUIRE={}", required.join(","));
        guest.write("/guest/job", &format!("{variables} exec {command}\n"))?;
        guest.boot(None, self.timeout)
    }
}
