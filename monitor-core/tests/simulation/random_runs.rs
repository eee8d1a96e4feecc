//! The seeded runs. Each begins with a busy time, in which programs come and go, calls fail and the
//! monitor is disturbed. Then the host falls quiet, every process is killed, and an operator reaps
//! what is left. After each of those, the judge checks what remains.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use fastrand::Rng;
use presenced_core::{KeepReason, Request, Role};
use strum::{EnumCount, VariantArray};

use crate::{
    host::Host,
    judge::{self, Count},
    monitor::{Monitor, Sources},
    trace::trace,
    world::{
        Conditions, Format, Namespace, Odds, ROOT, Registry, State, USER, World, paths, programs,
        random_steps,
        registry::{IDS, PATH_IDS},
    },
};

/// The monitor's own deadlines must do all the work within this time, unless something was lost.
const USUAL_PATIENCE: Duration = Duration::from_secs(12);
/// This leaves time for the periodic check, and for the retry of a removal that has failed.
const LONGEST_PATIENCE: Duration = Duration::from_secs(100);

/// The runs from this seed on all have claims.
const FIRST_SEED_OF_CLAIMS: u64 = 1_000_000_000;

fn random_world(seed: u64) -> World {
    let mut rng = Rng::with_seed(seed);
    let mut conditions = Conditions { loses_news: rng.bool(), ..Conditions::default() };
    conditions.has_lock_probe = seed % 2 == 1;
    let mut registry = Registry::new(Format::Records);
    match rng.u32(..10) {
        _ if seed >= FIRST_SEED_OF_CLAIMS => registry = Registry::new(Format::Claims),
        0 => registry = Registry::new(Format::LockDirectories),
        1 => registry = Registry::new(Format::Sockets),
        2 => registry = Registry::new(Format::Claims),
        3 => registry.policy.owner_env = true,
        4 => conditions.has_lock_files = true,
        _ => {
            registry.has_socket_glob = rng.bool();
            registry.has_companions = rng.u32(..4) > 0;
            registry.policy.reap_missing = rng.bool();
            registry.policy.is_pidfile = rng.u32(..3) == 0;
            conditions.has_other_hosts = rng.u32(..6) == 0;
            conditions.has_shared_records = conditions.has_other_hosts && rng.bool();
        }
    }
    registry.has_comm = rng.bool();
    if rng.u32(..8) == 0 {
        registry.session_limit = rng.usize(1..3);
    }
    if rng.u32(..30) == 0 {
        registry.check_interval = Some(Duration::from_secs(2));
    }
    let mut namespace = Namespace::Usual;
    if registry.format != Format::Claims {
        registry.policy.remove_empty_dir = rng.bool();
        conditions.lacks_leases = rng.u32(..8) == 0;
        match rng.u32(..40) {
            0 => namespace = Namespace::Container,
            1 => conditions.is_remote = true,
            2 => conditions.is_overlay_upper = true,
            _ => {}
        }
    }
    let failure = [8, 40, 1000][rng.usize(..3)];
    let odds = Odds { failure, race: [3, 10, 1000][rng.usize(..3)], crash: failure * 30 };
    let mut world = World::new(registry, conditions, rng);
    world.odds = odds;
    world.kernel.namespace = namespace;
    world
}

fn play(world: World) -> Host {
    trace!(world, "{:?}\n{:?}\n{:?}", world.registry, world.conditions, world.odds);
    let mut host = Host::on(world);
    choose_sources(&mut host);
    host.crash_and_restart();
    while host.world.programs.len() < random_steps::programs_in_a_run(&host.world) {
        take_busy_step(&mut host);
    }

    fall_quiet(&mut host);
    wait_until(&mut host, judge::check_at_rest);
    if host.world.one_in(8) {
        reap_everything(&mut host);
        wait_until(&mut host, judge::check_at_rest);
    }

    trace!(host.world, "EVERY PROCESS IS KILLED");
    host.world.notes.removed.clear();
    for task in 0..host.world.kernel.tasks.len() {
        host.world.kernel.kill(task);
    }
    wait_until(&mut host, judge::check_after_deaths);

    if host.world.registry.session_limit != Registry::USUAL_LIMIT {
        host.reload(|registry| registry.session_limit = Registry::USUAL_LIMIT);
        wait_until(&mut host, judge::check_at_rest);
    }
    reap_everything(&mut host);
    wait_until(&mut host, judge::check_after_reaps);
    // A companion that has waited long for its evidence is tried again only after a long pause.
    wait_at_most(&mut host, LONGEST_PATIENCE, judge::check_nothing_remembered);
    judge::check_endings(&host.world, &host.monitor);
    host
}

fn take_busy_step(host: &mut Host) {
    let world = &mut host.world;
    // A long pause is one in which the monitor does not get to run.
    let pause = if world.one_in(100) { world.rng.u64(..70_000) } else { world.rng.u64(..3) };
    world.advance_to(world.now + Duration::from_millis(pause));
    match world.rng.u32(..400) {
        0..3 => restart(host),
        3..6 => reload(host),
        6..16 => send_request(host),
        16 => host.cancel_a_request(),
        17..21 => host.settle(),
        21..140 => random_steps::take_one(world),
        _ => {
            host.step();
        }
    }
}

fn choose_sources(host: &mut Host) {
    let rng = &mut host.world.rng;
    host.sources = Sources { exit_probe: rng.bool(), pidfd: rng.bool(), close_probe: rng.bool() };
}

fn restart(host: &mut Host) {
    if host.world.one_in(3) {
        host.stop();
    }
    let world = &mut host.world;
    match world.rng.u32(..12) {
        0 => {
            trace!(world, "THE HOST REBOOTS");
            world.kernel.reboot();
        }
        1 => world.kernel.namespace = Namespace::Outer,
        2 => world.kernel.namespace = Namespace::Container,
        3..6 => world.kernel.namespace = Namespace::Usual,
        _ => {}
    }
    world.kernel.is_boot_id_unreadable = world.one_in(10);
    choose_sources(host);
    host.crash_and_restart();
}

fn reload(host: &mut Host) {
    let world = &mut host.world;
    let mut next = world.registry.clone();
    next.policy.ban = if world.one_in(4) { Some(KeepReason::ObserveOnly) } else { None };
    next.policy.grace = Duration::from_secs(if world.one_in(3) { 2 } else { 0 });
    next.policy.protected = world.one_in(4);
    host.reload(|registry| *registry = next);
}

fn send_request(host: &mut Host) {
    let world = &mut host.world;
    let id = IDS[world.rng.usize(..IDS.len())];
    let uid = if world.one_in(5) { ROOT } else { USER };
    let request = match world.rng.u32(..8) {
        0 => Request::FinishAll,
        1 => Request::CheckId(id.into()),
        2 => Request::CheckFile {
            sessions: Vec::new(),
            file: Some((world.registry.record_path(id), Role::Record)),
        },
        _ => Request::Reap(id.into()),
    };
    host.send(uid, request);
}

/// Ends all faults and races, and lifts whatever keeps the monitor from removing files.
fn fall_quiet(host: &mut Host) {
    let world = &mut host.world;
    trace!(world, "THE HOST FALLS QUIET");
    world.odds = Odds::default();
    programs::finish_writes_before(world, world.now + Duration::MAX);
    let kernel = &mut world.kernel;
    for task in 0..kernel.tasks.len() {
        if kernel.tasks[task].state == State::Exiting {
            kernel.finish_exit(task);
        }
    }
    for file in kernel.files.all() {
        if std::mem::take(&mut kernel.files[file].is_forbidden) {
            kernel.files.touch(file);
        }
    }
    let policy = &world.registry.policy;
    if policy.ban.is_some() || policy.protected || world.registry.excluded.is_some() {
        host.reload(|registry| {
            registry.policy.ban = None;
            registry.policy.protected = false;
            registry.excluded = None;
        });
    }
}

fn reap_everything(host: &mut Host) {
    trace!(host.world, "AN OPERATOR REAPS EVERYTHING");
    for uid in [ROOT, USER] {
        for id in IDS.into_iter().chain(PATH_IDS) {
            if !host.monitor.engine(uid).sessions_with_id(id).is_empty() {
                host.send(uid, Request::Reap(id.into()));
            }
        }
    }
}

/// One of the judge's checks, which fails with its complaint.
type Check = fn(&World, &Monitor) -> Result<(), String>;

/// Lets the monitor run until the judge is content, and fails if that takes too long.
fn wait_until(host: &mut Host, check: Check) {
    let world = &host.world;
    let has_hidden_files =
        world.kernel.files.names().iter().any(|(path, _)| paths::hidden_number(path).is_some());
    let may_be_slow = world.conditions.loses_news || has_hidden_files;
    wait_at_most(host, if may_be_slow { LONGEST_PATIENCE } else { USUAL_PATIENCE }, check);
}

fn wait_at_most(host: &mut Host, patience: Duration, check: Check) {
    let world = &mut host.world;
    let deadline = world.now + patience;
    // Some runs go on for longer than they need to, in case the monitor does harm late.
    let mut wait = Duration::from_secs(if world.one_in(50) { 35 } else { 0 });
    loop {
        host.run_for(wait);
        let Err(complaint) = check(&host.world, &host.monitor) else { return };
        assert!(host.world.now < deadline, "{complaint}");
        wait += Duration::from_secs(1);
    }
}

/// These seeds once found a fault that only one run in 100,000 meets. They replay the same runs until
/// the model changes, and are merely more runs after that.
const RARE_SEEDS: [u64; 6] = [784_813, 1_047_632, 1_111_056, 1_133_847, 1_181_277, 1_607_777];

#[test]
fn the_runs_that_found_rare_faults_stay_clean() {
    for seed in RARE_SEEDS {
        play(random_world(seed));
    }
}

/// Only the runs that all have claims are sure to reach these.
const QUEUE_COUNTS: [Count; 5] = [
    Count::WaitersServed,
    Count::WaitersServedAfterRestart,
    Count::StandbysServed,
    Count::SlotsShared,
    Count::HoldersGoneAhead,
];

/// What the threads that play the runs share.
#[derive(Default)]
struct Progress {
    next_seed: AtomicU64,
    sessions: AtomicUsize,
    counts: [AtomicUsize; Count::COUNT],
    has_failed: AtomicBool,
}

fn play_seeds(progress: &Progress, wanted_sessions: usize) {
    while progress.sessions.load(Relaxed) < wanted_sessions && !progress.has_failed.load(Relaxed) {
        let seed = progress.next_seed.fetch_add(1, Relaxed);
        let host = match catch_unwind(AssertUnwindSafe(|| play(random_world(seed)))) {
            Ok(host) => host,
            Err(_) => {
                progress.has_failed.store(true, Relaxed);
                panic!("replay this with SIMULATION_SEED={seed}");
            }
        };
        progress.sessions.fetch_add(host.monitor.store().session_count(), Relaxed);
        for (total, count) in progress.counts.iter().zip(host.world.notes.counts) {
            total.fetch_add(count, Relaxed);
        }
    }
}

#[test]
fn the_living_stay_the_dead_go_and_each_session_ends_once() {
    if let Some(seed) = crate::variable("SIMULATION_SEED") {
        let mut world = random_world(seed);
        world.is_traced = true;
        play(world);
        return;
    }
    let counts = play_from(0);
    for (what, count) in Count::VARIANTS.iter().zip(counts) {
        assert!(count > 0 || QUEUE_COUNTS.contains(what), "the runs are too tame: {what:?}");
    }
}

#[test]
fn claims_are_granted_in_turn_and_never_overlap() {
    if crate::variable::<u64>("SIMULATION_SEED").is_none() {
        let counts = play_from(FIRST_SEED_OF_CLAIMS);
        for what in QUEUE_COUNTS {
            assert!(counts[what as usize] > 0, "the runs are too tame: {what:?}");
        }
    }
}

/// Plays the runs from this seed on, and returns how often the judge has counted each thing.
fn play_from(first_seed: u64) -> [usize; Count::COUNT] {
    let progress = Progress { next_seed: first_seed.into(), ..Progress::default() };
    let wanted_sessions = crate::wanted_sessions();
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| play_seeds(&progress, wanted_sessions));
        }
    });
    let runs = progress.next_seed.into_inner() - first_seed;
    println!("{} sessions in {runs} runs", progress.sessions.into_inner());
    let counts = progress.counts.map(AtomicUsize::into_inner);
    for (what, count) in Count::VARIANTS.iter().zip(counts) {
        println!("{what:?}: {count}");
    }
    counts
}
