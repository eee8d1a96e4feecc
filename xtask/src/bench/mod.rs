//! `cargo xtask bench`: measures presenced, and compares the figures with their targets.
//!
//! Other ways to learn of a death, such as a pidfd, D-Bus and etcd, are measured in the same run. These
//! are called its peers. Each part of the benchmark has a module, and prints a Markdown table for
//! `docs/performance.md`.

mod agents;
mod claims;
mod cost;
mod dbus;
mod delay;
mod discovery;
mod etcd;
mod fleet;
mod forks;
mod isolation;
mod plot;
mod restart;
mod scale;
mod swarm;
mod sweep;
mod top;
mod unresponsive;
mod usage;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::Shell;

#[derive(clap::Args)]
pub struct Args {
    /// Run only these parts [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Kills for each peer with no extra memory, and under each load. Each larger size gets a third as many
    #[arg(long, default_value_t = 200)]
    samples: usize,
    /// The largest extra memory of a dying process, in MiB
    #[arg(long, default_value_t = 2048)]
    memory: usize,
    /// An earlier presenced to measure the delay against. The target is set for the release c2a8859
    #[arg(long, value_name = "BINARY")]
    baseline: Option<PathBuf>,
    /// An earlier presenced to measure the start-up against. The target is set for the release 6d5b96f
    #[arg(long, value_name = "BINARY")]
    startup_baseline: Option<PathBuf>,
    /// Write the plot of delay against memory to this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Delay,
    Memory,
    Discovery,
    Agents,
    Scale,
    /// The same as `scale`, and 100,000 sessions too
    Huge,
    Restart,
    Unresponsive,
    Sweep,
    Isolation,
    Cost,
    Forks,
    Claims,
    Top,
    Fleet,
}

/// The figures that have a target. Each is a table row, with whether it met the target.
#[derive(Default)]
struct Scores(Vec<(String, bool)>);

impl Scores {
    fn at_least(&mut self, measure: &str, value: f64, unit: &str, target: f64) {
        self.0.push((
            format!("| {measure} | {value:.2}{unit} | at least {target}{unit} |"),
            value >= target,
        ));
    }

    fn at_most(&mut self, measure: &str, value: f64, unit: &str, target: f64) {
        self.0.push((
            format!("| {measure} | {value:.2}{unit} | at most {target}{unit} |"),
            value <= target,
        ));
    }
}

fn percentile(samples: &[f64], percent: usize) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

fn median(samples: &[f64]) -> f64 {
    percentile(samples, 50)
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "the benchmark needs root, for eBPF and real-time priority"
    );
    // The path must be absolute, because a monitor is started in its sandbox.
    let find = |path: &PathBuf| {
        path.canonicalize().with_context(|| format!("cannot find the baseline {}", path.display()))
    };
    let baseline = args.baseline.as_ref().map(find).transpose()?;
    let startup_baseline = args.startup_baseline.as_ref().map(find).transpose()?;
    let binary = crate::product::binary(sh)?;
    let cpu = sh.read_file("/proc/cpuinfo")?;
    let cpu = cpu
        .lines()
        .find_map(|line| line.strip_prefix("model name"))
        .unwrap_or_default()
        .trim_matches([' ', '\t', ':']);
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    println!("Linux {kernel}, {} cores of {cpu}", std::thread::available_parallelism()?);

    let wanted = |part| args.only.contains(&part) || args.only.is_empty();
    let mut scores = Scores::default();
    if wanted(Part::Delay) {
        delay::idle(&binary, baseline.as_deref(), args.samples, &mut scores)?;
    }
    if wanted(Part::Memory) {
        let curves = delay::by_memory(
            &binary,
            baseline.as_deref(),
            args.samples.div_ceil(3),
            args.memory,
            &mut scores,
        )?;
        if let Some(path) = &args.plot {
            sh.write_file(path, plot::svg(&curves))?;
        }
    }
    if wanted(Part::Discovery) {
        discovery::measure(&binary, args.samples, &mut scores)?;
    }
    if wanted(Part::Agents) {
        agents::measure(&binary, &mut scores)?;
    }
    if wanted(Part::Scale) || wanted(Part::Huge) {
        scale::measure(&binary, startup_baseline.as_deref(), wanted(Part::Huge), &mut scores)?;
    }
    if wanted(Part::Restart) {
        restart::measure(&binary, &mut scores)?;
    }
    if wanted(Part::Unresponsive) {
        unresponsive::measure(&binary, &mut scores)?;
    }
    if wanted(Part::Sweep) {
        sweep::measure(&binary, &mut scores)?;
    }
    if wanted(Part::Isolation) {
        isolation::measure(&binary, args.samples, &mut scores)?;
    }
    if wanted(Part::Cost) {
        cost::measure(&binary, &mut scores)?;
    }
    if wanted(Part::Forks) {
        forks::measure(&binary, &mut scores)?;
    }
    if wanted(Part::Claims) {
        claims::measure(&binary, args.samples, &mut scores)?;
    }
    if wanted(Part::Top) {
        top::measure(&binary, &crate::product::client_binary(sh, "presenced-top")?, &mut scores)?;
    }
    if wanted(Part::Fleet) {
        fleet::measure(&binary, &crate::product::fleet_binary(sh)?, args.samples, &mut scores)?;
    }
    println!("\n| Measure | Result | Target | Met |\n|---|---|---|---|");
    for (row, met) in &scores.0 {
        println!("{row} {} |", if *met { "yes" } else { "NO" });
    }
    ensure!(scores.0.iter().all(|(_, met)| *met), "a target was missed");
    Ok(())
}
