//! Everything on the model host except the monitor: the kernel, the files, the programs and the
//! clock.
//!
//! The monitor announces each of its system calls with [`World::call`]. That is where the programs
//! can act in between, and where a call can fail.

mod claimants;
mod files;
mod kernel;
mod lock_scripts;
pub mod paths;
pub mod programs;
pub mod random_steps;
pub mod registry;

use std::time::Duration;

use fastrand::Rng;
use presenced_core::{Doubt, Moment, OsError};

pub use self::{
    files::{Access, Change, FileId, FileSystem, FileType, Tick},
    kernel::{INIT, Kernel, Namespace, Report, State, TaskId},
    programs::{Program, ProgramId, Step},
    registry::{Format, Registry},
};
use crate::{judge::Notes, trace::trace};

pub const ROOT: u32 = 0;
pub const USER: u32 = 1000;

/// Every call that fails does so with EMFILE.
pub const ERROR: OsError = OsError(24);
pub const CHECK_FAILED: Doubt = Doubt::CheckFailed(ERROR);

/// The kinds of system call that the monitor makes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Open,
    CheckProcess,
    Connect,
    ListDirectory,
    SearchProcesses,
    SearchForUsers,
    ReadLocks,
    /// The reaper's last check before it changes anything.
    Verify,
    Hide,
    Unlink,
    PutBack,
    WriteStore,
}

/// What a scripted test has arranged to happen at one of the monitor's calls.
#[derive(Clone, Debug)]
pub enum Interruption {
    Program(ProgramId, Vec<Step>),
    Failure,
    /// The monitor is killed at its next action, or in the middle of a removal.
    Crash,
}

/// What is unusual about the host. The default is an ordinary one.
#[derive(Clone, Debug, Default)]
pub struct Conditions {
    /// The files are on a shared filesystem, where every socket looks unbound.
    pub is_remote: bool,
    /// Some programs are on other hosts, and the records say where.
    pub has_other_hosts: bool,
    /// Some of those records do not say, and all are on a network filesystem. The sockets are not.
    pub has_shared_records: bool,
    /// The sockets are in an overlay's upper directory, where all look unbound.
    pub is_overlay_upper: bool,
    pub lacks_leases: bool,
    /// The programs lock their records.
    pub has_lock_files: bool,
    /// The eBPF lock probe works.
    pub has_lock_probe: bool,
    /// The kernel's reports can be lost or repeated, and the directory watcher's queue can
    /// overflow.
    pub loses_news: bool,
}

/// How often things go wrong by chance. Each is "one time in this many", and 0 is never.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Odds {
    pub failure: u32,
    /// A program acts between two of the monitor's calls.
    pub race: u32,
    pub crash: u32,
}

pub struct World {
    pub now: Moment,
    pub kernel: Kernel,
    pub programs: Vec<Program>,
    pub registry: Registry,
    pub conditions: Conditions,
    pub odds: Odds,
    pub rng: Rng,
    /// Each of these happens once, at the monitor's next call of that kind.
    pub interruptions: Vec<(Call, Interruption)>,
    must_crash: bool,
    /// The programs whose request for a claim, or for its release, has not reached the monitor yet.
    pub claim_calls: Vec<(ProgramId, Step)>,
    pub notes: Notes,
    pub is_traced: bool,
}

impl World {
    pub fn new(registry: Registry, conditions: Conditions, rng: Rng) -> Self {
        Self {
            now: Moment::ZERO + Duration::from_secs(1000),
            kernel: Kernel::default(),
            programs: Vec::new(),
            registry,
            conditions,
            odds: Odds::default(),
            rng,
            interruptions: Vec::new(),
            must_crash: false,
            claim_calls: Vec::new(),
            notes: Notes::default(),
            is_traced: false,
        }
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        odds > 0 && self.rng.u32(..odds) == 0
    }

    /// Whether nothing goes wrong by chance, and the programs do only what they are told.
    pub fn is_quiet(&self) -> bool {
        self.odds == Odds::default()
    }

    /// Lets the programs act, and then says whether the monitor's call fails.
    pub fn call(&mut self, call: Call) -> Result<(), OsError> {
        while self.one_in(self.odds.race) {
            random_steps::take_one(self);
        }
        let mut fails = self.one_in(self.odds.failure);
        if let Some(index) = self.interruptions.iter().position(|(at, _)| *at == call) {
            match self.interruptions.remove(index).1 {
                Interruption::Program(program, steps) => {
                    programs::perform_all(self, program, &steps)
                }
                Interruption::Failure => fails = true,
                Interruption::Crash => self.must_crash = true,
            }
        }
        if fails {
            trace!(self, "    {call:?} fails");
            return Err(ERROR);
        }
        Ok(())
    }

    pub fn monitor_crashes(&mut self) -> bool {
        std::mem::take(&mut self.must_crash) || self.one_in(self.odds.crash)
    }

    pub fn advance_to(&mut self, moment: Moment) {
        if moment > self.now {
            programs::finish_writes_before(self, moment);
            self.now = moment;
        }
    }

    /// Whether a connect probe finds something bound to this socket file.
    pub fn seems_bound(&self, socket: FileId) -> bool {
        self.kernel.files[socket].is_open()
            && !self.conditions.is_remote
            && !self.conditions.is_overlay_upper
    }

    pub fn author_of(&self, file: FileId) -> &Program {
        &self.programs[self.kernel.files[file].author]
    }
}
