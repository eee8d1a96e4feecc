//! The development tasks, which `cargo xtask --help` lists. Each has a module of its own.

mod agents;
mod arch;
mod bench;
mod cargo;
mod chaos;
mod deb;
mod demo;
mod depends;
mod ebpf;
mod fleet_chaos;
mod mutants;
mod product;
mod systemd;
mod vm;

use std::path::Path;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

/// Development tasks for presenced
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Kill one of four Node agents, in a temporary directory
    Demo {
        /// Show a failover between two hosts instead. Needs etcd and protoc
        #[arg(long)]
        fleet: bool,
    },
    /// Judge the monitor against processes that live and die at random
    Chaos(chaos::Args),
    /// One of the processes that `chaos` has compete for claims
    #[command(hide = true)]
    Contend(chaos::claims::contender::Args),
    /// Judge the fleet's leaders under random faults. Needs root, etcd and strace
    FleetChaos(fleet_chaos::Args),
    /// Try the preset `agents` and presenced-mcp on the real tools, against a mock model. Needs root, npm, tmux, ip and jq
    AgentsTest(agents::Args),
    /// Measure the monitor beside its peers. Needs root
    Bench(bench::Args),
    /// Take out each safeguard in turn, and see a test catch it. Needs root
    Mutants {
        /// Only the safeguards in these directories [default: all]
        dirs: Vec<std::path::PathBuf>,
    },
    /// Rebuild the committed eBPF object
    BuildEbpf {
        /// Lint the probes, and fail if the object is stale
        #[arg(long)]
        check: bool,
    },
    /// Run the test suite as root on Debian's kernels, under QEMU
    VmTest(vm::TestArgs),
    /// Run another task in that guest
    VmRun(vm::RunArgs),
    /// Build the Debian packages in target/debian
    Deb {
        #[arg(long, default_value_t = arch::Arch::NATIVE)]
        arch: arch::Arch,
    },
    /// Try the packages under systemd, in a QEMU guest. Needs root, for debootstrap
    SystemdTest(systemd::Args),
}

fn main() -> Result<()> {
    // Tasks start this binary again as a process to watch. In that case this call never returns.
    presenced_testkit::act_if_asked();
    let task = Task::parse();
    // Tasks run from the workspace's root, except in a QEMU guest, which has no workspace.
    if let Some(root) = Path::new(env!("CARGO_MANIFEST_DIR")).parent().filter(|dir| dir.exists()) {
        std::env::set_current_dir(root)?;
    }
    let sh = Shell::new()?;
    match task {
        Task::Demo { fleet: false } => demo::run(&sh),
        Task::Demo { fleet: true } => demo::run_fleet(&sh),
        Task::Chaos(args) => chaos::run(&sh, args),
        Task::Contend(args) => chaos::claims::contender::run(args),
        Task::FleetChaos(args) => fleet_chaos::run(&sh, args),
        Task::AgentsTest(args) => agents::run(&sh, args),
        Task::Bench(args) => bench::run(&sh, args),
        Task::Mutants { dirs } => mutants::run(&sh, &dirs),
        Task::BuildEbpf { check } => ebpf::build(&sh, check),
        Task::VmTest(args) => vm::test(&sh, args),
        Task::VmRun(args) => vm::run(&sh, args),
        Task::Deb { arch } => deb::build(&sh, arch),
        Task::SystemdTest(args) => systemd::test(&sh, args),
    }
}
