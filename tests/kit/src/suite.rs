//! The harness of the end-to-end tests, in `tests/suite` and the folders beside it.
//!
//! A test is a function that takes a `World` (world.rs), which is a temporary directory with helpers. Each
//! module's `register` adds its tests to the `Suite`, and chooses which sources the monitor may use. A
//! source is a way to learn of a death: an eBPF probe, a pidfd or inotify. The monitor's periodic check
//! finds deaths too, so it is off in most tests, where it could hide a broken source.
//!
//! A test that cannot run here is ignored, with the reason. PRESENCED_REQUIRE lists the features
//! whose absence is a failure instead, separated by commas.

use std::{panic::resume_unwind, path::PathBuf, sync::OnceLock};

use libtest_mimic::{Arguments, Completion, Trial};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{
    clock,
    world::{EITHER, Mode, SILENT, Sign, Skip, World},
};

static FIND_BINARY: OnceLock<fn() -> PathBuf> = OnceLock::new();

/// Returns the `presenced` that the running tests use.
pub(crate) fn presenced_binary() -> PathBuf {
    FIND_BINARY.get().expect("a `World` is for the tests that `run` runs")()
}

/// Runs the tests that these functions register, and exits. Call it first in `main`.
pub fn run(find_binary: fn() -> PathBuf, modules: &[fn(&mut Suite)]) -> ! {
    // The tests' child processes are copies of this binary. In those, this call never returns.
    crate::act_if_asked();
    FIND_BINARY.get_or_init(|| find_binary);
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors }).unwrap();
    let mut suite = Suite::default();
    for register in modules {
        register(&mut suite);
    }
    libtest_mimic::run(&Arguments::from_args(), suite.0).exit()
}

#[derive(Default)]
pub struct Suite(Vec<Trial>);

impl Suite {
    /// Runs the test with all sources together, and then with each one alone. `signs` says how the
    /// test's deaths show. The periodic check is on only for a source that reports none of them.
    pub fn each_source<F: Fn(World) + Copy + Send + 'static>(
        &mut self,
        signs: &'static [Sign],
        test: F,
    ) {
        for mode in Mode::ALL {
            self.add(mode, signs, format!("::{}", mode.name()), test);
        }
    }

    /// Runs the test with one source alone, and with the periodic check off.
    pub fn only<F: Fn(World) + Copy + Send + 'static>(&mut self, mode: Mode, test: F) {
        self.add(mode, EITHER, format!("::{}", mode.name()), test);
    }

    /// Runs the test with every source that works here, and with the periodic check off.
    pub fn once<F: Fn(World) + Copy + Send + 'static>(&mut self, test: F) {
        self.add(Mode::All, EITHER, String::new(), test);
    }

    /// Runs the test with every source that works here, and with the periodic check on.
    pub fn polled<F: Fn(World) + Copy + Send + 'static>(&mut self, test: F) {
        self.add(Mode::All, SILENT, String::new(), test);
    }

    /// Adds a test that is named after its function, followed by `suffix`.
    pub fn add<F: Fn(World) + Send + 'static>(
        &mut self,
        mode: Mode,
        signs: &'static [Sign],
        suffix: String,
        test: F,
    ) {
        let (_crate_name, path) = std::any::type_name::<F>().split_once("::").unwrap();
        self.named(format!("{path}{suffix}"), mode, signs, test);
    }

    /// Adds a test under this name. If it calls `skip`, it is reported as ignored.
    pub fn named(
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
