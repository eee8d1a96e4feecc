//! Runs our programs as root on Debian's kernels, under QEMU.

pub mod cargo;
mod guest;
mod kernel;
mod qemu;

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use xshell::{Shell, cmd};

pub use self::{
    cargo::Executables,
    guest::{Guest, archive},
    kernel::Series,
};

/// Downloads are kept here between runs.
pub const CACHE: &str = "target/vm";

const MONITOR: &str = "/usr/local/bin/presenced";

#[derive(clap::Args)]
pub struct TestArgs {
    /// Boot only this kernel [default: each in turn]
    #[arg(long)]
    kernel: Option<Series>,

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
    /// Give a guest up after this long
    #[arg(long, default_value_t = 1800, value_name = "SECONDS")]
    timeout: u64,
}

impl From<Limit> for Duration {
    fn from(limit: Limit) -> Self {
        Self::from_secs(limit.timeout)
    }
}

/// A program of this machine, to be run in a guest that has busybox, Node, bindfs and the monitor.
pub struct Job<'a> {
    pub monitor: &'a Path,
    pub program: &'a Path,
    pub args: &'a [String],
    pub timeout: Duration,
}

pub fn test(sh: &Shell, TestArgs { kernel, limit, args }: TestArgs) -> Result<()> {
    let built = Executables::build(sh, "test --no-run --package presenced --test suite")?;
    let (monitor, program) = (built.get("presenced")?, built.get("suite")?);
    let job = Job { monitor, program, args: &args, timeout: limit.into() };
    let mut failed = Vec::new();
    for &series in kernel.as_ref().map_or(Series::value_variants(), std::slice::from_ref) {
        let began = Instant::now();
        match job.run(sh, series) {
            Ok(()) => eprintln!("Linux {series}: passed in {:.0?}", began.elapsed()),
            Err(error) => {
                eprintln!("Linux {series}: {error:#}");
                failed.push(series.to_string());
            }
        }
    }
    ensure!(failed.is_empty(), "the suite failed on Linux {}", failed.join(" and "));
    Ok(())
}

pub fn run(sh: &Shell, RunArgs { kernel, limit, args }: RunArgs) -> Result<()> {
    let built = Executables::build(sh, "build --package presenced --package xtask")?;
    let (monitor, program) = (built.get("presenced")?, built.get("xtask")?);
    Job { monitor, program, args: &args, timeout: limit.into() }.run(sh, kernel)
}

impl Job<'_> {
    /// Streams the program's output, and fails unless it exits with 0.
    pub fn run(&self, sh: &Shell, series: Series) -> Result<()> {
        let guest = Guest::new(sh, series)?;
        let program = Path::new("/usr/local/bin")
            .join(self.program.file_name().context("the program has no name")?);
        guest.add_program(self.program, &program)?;
        guest.add_program(self.monitor, MONITOR)?;
        if let Ok(node) = cmd!(sh, "node --print process.execPath").ignore_stderr().read() {
            guest.add_program(Path::new(&node), "/usr/local/bin/node")?;
        }
        if let Ok(bindfs) = cmd!(sh, "sh -c 'command -v bindfs'").read() {
            guest.add_program(Path::new(&bindfs), "/usr/local/bin/bindfs")?;
        }
        guest.add_file("xtask/guest/bare-init.sh", "/usr/sbin/init")?;
        let (program, args) = (program.to_string_lossy(), self.args.iter().map(String::as_str));
        let command = shlex::try_join([&*program].into_iter().chain(args))?;
        let required = if series.has_9p() { ",9p" } else { "" };
        let variables = format!(
            "PRESENCED_BIN={MONITOR} PRESENCED_REQUIRE=ebpf-exit,ebpf-close,fuse{required}"
        );
        guest.write("/guest/job", &format!("{variables} exec {command}\n"))?;
        guest.boot(None, self.timeout)
    }
}
