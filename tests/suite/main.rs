//! The end-to-end suite, which drives the real `presenced` against real processes, sockets and
//! kernels.
//!
//! This file is its harness. A test is a function that takes a `World` (world.rs), which is a
//! temporary directory with helpers. Each module's `register` adds its tests to the `Suite`, and
//! chooses which sources the monitor may use. A source is a way to learn of a death: an eBPF probe,
//! a pidfd or inotify. The monitor's periodic check finds deaths too, so it is off in most tests,
//! where it could hide a broken source.
//!
//! A test that cannot run here is ignored, with the reason. PRESENCED_REQUIRE lists the features
//! whose absence is a failure instead, separated by commas.

mod agents;
mod api;
mod causes;
mod claim_paths;
mod claim_queue;
mod claims;
mod client_errors;
mod clock;
mod closing;
mod commands;
mod companion_globs;
mod containers;
mod counting;
mod discover;
mod doctor;
mod early;
mod faults;
mod fields;
mod fileless;
mod filesystems;
mod fleet;
mod freezer;
mod handover;
mod hard_to_see;
mod hidden;
mod homes;
mod hooks;
mod host;
mod hung_disk;
mod in_use;
mod isolation;
mod jobs;
mod journald;
mod limits;
mod list;
mod lock_directories;
mod locks;
mod moves;
mod observers;
mod openapi;
mod outcomes;
mod owners;
mod policy;
mod predecessors;
mod presets;
mod proof;
mod reclaim;
mod records;
mod refusals;
mod restarts;
mod schedule;
mod shapes;
mod supervise;
mod survive;
mod tools;
mod trees;
mod unresponsive;
mod upgrade;
mod upkeep;
mod users;
mod world;
mod writers;

use std::panic::resume_unwind;

use libtest_mimic::{Arguments, Completion, Trial};
use world::{Mode, Sign, Skip, World};

#[derive(Default)]
struct Suite(Vec<Trial>);

impl Suite {
    /// Runs the test with all sources together, and then with each one alone. `signs` says how the
    /// test's deaths show. The periodic check is on only for a source that reports none of them.
    fn each_source<F: Fn(World) + Copy + Send + 'static>(
        &mut self,
        signs: &'static [Sign],
        test: F,
    ) {
        for mode in Mode::ALL {
            self.add(mode, signs, format!("::{}", mode.name()), test);
        }
    }

    /// Runs the test with one source alone, and with the periodic check off.
    fn only<F: Fn(World) + Copy + Send + 'static>(&mut self, mode: Mode, test: F) {
        self.add(mode, &[Sign::Exit, Sign::Close], format!("::{}", mode.name()), test);
    }

    /// Runs the test with every source that works here, and with the periodic check off.
    fn once<F: Fn(World) + Copy + Send + 'static>(&mut self, test: F) {
        self.add(Mode::All, &[Sign::Exit, Sign::Close], String::new(), test);
    }

    /// Runs the test with every source that works here, and with the periodic check on.
    fn polled<F: Fn(World) + Copy + Send + 'static>(&mut self, test: F) {
        self.add(Mode::All, world::SILENT, String::new(), test);
    }

    /// Adds a test that is named after its function, followed by `suffix`.
    fn add<F: Fn(World) + Send + 'static>(
        &mut self,
        mode: Mode,
        signs: &'static [Sign],
        suffix: String,
        test: F,
    ) {
        let name = std::any::type_name::<F>().trim_start_matches("suite::").to_owned() + &suffix;
        self.named(name, mode, signs, test);
    }

    /// Adds a test under this name. If it calls `skip`, it is reported as ignored.
    fn named(
        &mut self,
        name: String,
        mode: Mode,
        signs: &'static [Sign],
        test: impl Fn(World) + Send + 'static,
    ) {
        self.0.push(Trial::ignorable_test(name.clone(), move || {
            // Each test gets a thread of its own, so that it can enter a private mount namespace.
            let thread = std::thread::Builder::new().name(name).spawn(move || {
                clock::rely_on();
                test(World::new(mode, signs));
            });
            match thread?.join().map_err(|panic| panic.downcast::<Skip>()) {
                Ok(()) => Ok(Completion::Completed),
                Err(Ok(skip)) if skip.is_required() => {
                    Err(format!("required, but skipped: {skip}").into())
                }
                Err(Ok(skip)) => Ok(Completion::ignored_with(skip)),
                Err(Err(panic)) => resume_unwind(panic),
            }
        }));
    }
}

fn main() {
    // The tests' child processes are copies of this binary. In those, this call never returns.
    presenced_testkit::act_if_asked();
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: descriptors.maximum, ..descriptors };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    let mut suite = Suite::default();
    for register in [
        reclaim::register,
        survive::register,
        proof::register,
        locks::register,
        closing::register,
        owners::register,
        schedule::register,
        records::register,
        shapes::register,
        lock_directories::register,
        in_use::register,
        companion_globs::register,
        writers::register,
        early::register,
        causes::register,
        outcomes::register,
        trees::register,
        fileless::register,
        counting::register,
        fields::register,
        unresponsive::register,
        freezer::register,
        containers::register,
        hard_to_see::register,
        filesystems::register,
        users::register,
        faults::register,
        hidden::register,
        upgrade::register,
        upkeep::register,
        hung_disk::register,
        limits::register,
        isolation::register,
        api::register,
        openapi::register,
        claims::register,
        claim_queue::register,
        claim_paths::register,
        predecessors::register,
        handover::register,
        restarts::register,
        jobs::register,
        supervise::register,
        hooks::register,
        journald::register,
        observers::register,
        policy::register,
        refusals::register,
        commands::register,
        list::register,
        client_errors::register,
        doctor::register,
        discover::register,
        homes::register,
        tools::register,
        presets::register,
        agents::register,
        fleet::register,
    ] {
        register(&mut suite);
    }
    libtest_mimic::run(&Arguments::from_args(), suite.0).exit();
}
