//! Runs three real engines against models of etcd, of the network and of their monitors, in virtual
//! time. A judge that knows the truth by itself checks them after every step.
//!
//! `random_runs` draws faults from a seed, and `scenarios.rs` stages single ones. Set
//! `SIMULATION_SEED=N` to replay one seed with a trace, or `SIMULATION_RUNS=N` to run more of them.

mod cluster;
mod contender;
mod faults;
mod host;
mod judge;
mod monitor;
mod scenarios;
mod store;
mod world;

use std::time::Duration;

use self::{
    faults::Fault,
    world::{Setup, World},
};

const RUNS: u64 = 100;
const FAULTS_IN_A_RUN: usize = 12;

fn variable(name: &str) -> Option<u64> {
    Some(std::env::var(name).ok()?.parse().unwrap())
}

/// Runs one seed's faults, which may overlap, and returns the world once they have all ended.
fn run(seed: u64) -> World {
    let mut rng = fastrand::Rng::with_seed(seed);
    let ttl = Duration::from_secs(*rng.choice(&[4, 4, 10]).unwrap());
    let mut world = World::new(Setup {
        seed,
        ttl,
        has_faulty_watches: rng.u8(..4) == 0,
        has_one_member_each: rng.u8(..4) == 0,
        contender_churn: *rng.choice(&[0, 0, 1, 5]).unwrap(),
        ..Setup::default()
    });
    for _ in 0..FAULTS_IN_A_RUN {
        let fault = Fault::random(&world, &mut rng);
        world.inject(fault, ttl.mul_f64(rng.f64() * 3.0));
        world.run_for(ttl.mul_f64(rng.f64() * rng.f64() * 4.0));
    }
    world.settle();
    world
}

#[test]
fn random_runs() {
    if let Some(seed) = variable("SIMULATION_SEED") {
        env_logger::builder().filter_level(log::LevelFilter::Info).is_test(true).init();
        run(seed);
        return;
    }
    let mut grants = 0;
    let mut stale_renewals = 0;
    let mut stale_revocations = 0;
    for seed in 0..variable("SIMULATION_RUNS").unwrap_or(RUNS) {
        let world = run(seed);
        grants += world.judge.grants;
        stale_renewals += world.cluster.stale_renewals;
        stale_revocations += world.cluster.stale_revocations;
    }
    println!(
        "{grants} grants. Deposed leaders renewed {stale_renewals} leases and revoked {stale_revocations}"
    );
    assert!(stale_renewals > 0 && stale_revocations > 0, "no run has had a stalled leader at work");
}

#[test]
fn a_seed_always_gives_the_same_run() {
    assert_eq!(run(7).cluster.store.history, run(7).cluster.store.history);
}
