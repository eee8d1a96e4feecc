//! `cargo xtask fleet-chaos`: puts three real members of etcd and three hosts through random faults,
//! while supervised leaders write to one ledger.
//!
//! It fails if two leaders overlap, if a token goes back, or if a healthy contender has to wait for more
//! than two leases while etcd has a stable leader.

mod faults;
mod stage;
mod waiting;

use std::{
    collections::BTreeMap,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use fastrand::Rng;
use xshell::Shell;

use self::{faults::Fault, stage::Stage, waiting::Waiting};
use crate::product;

const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 500)]
    faults: usize,
    /// The seed for the random choices. It does not fix the timing
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The hosts' lease, in seconds
    #[arg(long, default_value_t = 4)]
    ttl: u64,
}

struct Chaos {
    stage: Stage,
    waiting: Waiting,
    ttl: Duration,
    rng: Rng,
    started: Instant,
    counts: BTreeMap<&'static str, usize>,
}

pub fn run(sh: &Shell, args: Args) -> Result<()> {
    let ttl = Duration::from_secs(args.ttl);
    let stage = Stage::new(&product::binary(sh)?, &product::fleet_binary(sh)?, ttl)?;
    let mut chaos = Chaos {
        stage,
        waiting: Waiting::new(),
        ttl,
        rng: Rng::with_seed(args.seed),
        started: Instant::now(),
        counts: BTreeMap::new(),
    };
    // The whole of `DECK` is used before it is shuffled again, so that even a short run has every kind.
    let mut kinds = Vec::new();
    while kinds.len() < args.faults {
        let mut deck = faults::DECK.to_vec();
        chaos.rng.shuffle(&mut deck);
        kinds.extend(deck);
    }
    kinds.truncate(args.faults);
    while !kinds.is_empty() {
        let size = chaos.rng.usize(1..=3).min(kinds.len());
        let burst: Vec<_> = kinds.drain(..size).collect();
        if let Err(error) = chaos.burst(&burst) {
            chaos.stage.print_logs();
            return Err(error);
        }
    }
    chaos.report(args.faults);
    Ok(())
}

impl Chaos {
    /// Injects faults that overlap, ends them in random order, and waits until the fleet is whole.
    fn burst(&mut self, kinds: &[faults::Kind]) -> Result<()> {
        for kind in kinds {
            let fault = Fault::aim(*kind, &self.stage, &mut self.rng);
            println!("{:7.1} s: {fault}", self.started.elapsed().as_secs_f64());
            *self.counts.entry(kind.into()).or_default() += 1;
            self.stage.inject(fault);
            self.waiting.start_again();
            self.pass_up_to(0.5)?;
        }
        // Half of the bursts outlast an election and the expiry of a lease, and then any failover that
        // is still under way.
        if self.rng.bool() {
            self.pass(2 * self.ttl)?;
            while self.waiting.is_owed_a_leader() {
                self.pass(POLL)?;
            }
        }
        while !self.stage.faults.is_empty() {
            self.pass_up_to(0.5)?;
            let fault = self.stage.end(self.rng.usize(..self.stage.faults.len()));
            println!("{:7.1} s: end of {fault}", self.started.elapsed().as_secs_f64());
        }
        let ended = Instant::now();
        while !(self.waiting.has_leader() && self.stage.is_whole()) {
            ensure!(ended.elapsed() < presenced_testkit::patience(), "the fleet has not recovered");
            self.pass(POLL)?;
        }
        let violations = self.stage.ledger.violations();
        ensure!(violations.is_empty(), "the ledger shows that {}", violations.join(", and "));
        Ok(())
    }

    /// Lets a random time pass, of up to this many leases.
    fn pass_up_to(&mut self, leases: f64) -> Result<()> {
        let period = self.ttl.mul_f64(leases * self.rng.f64());
        self.pass(period)
    }

    fn pass(&mut self, period: Duration) -> Result<()> {
        let end = Instant::now() + period;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            sleep(left.min(POLL));
            self.stage.restart_contenders();
            let waited = self.waiting.observe(&self.stage);
            ensure!(waited <= 2 * self.ttl, "a healthy contender has waited for {waited:.1?}");
        }
        Ok(())
    }

    fn report(&self, faults: usize) {
        println!("\n| Fault | Count |\n|---|---|");
        for (kind, count) in &self.counts {
            println!("| {kind} | {count} |");
        }
        println!(
            "\n{faults} faults in {:.0} s, on a lease of {:?}: {} leaders, no overlap, and no token \
             went back. A healthy contender waited for {:.1?} at most.",
            self.started.elapsed().as_secs_f64(),
            self.ttl,
            self.stage.ledger.leaders().len(),
            self.waiting.longest,
        );
    }
}
