//! Runs the lock probe, which shows in a microsecond that a file has no lock. Reading /proc/locks takes
//! milliseconds, because the kernel first waits for every CPU.

use std::os::fd::{AsRawFd, BorrowedFd};

use aya::{
    Ebpf,
    programs::{Program, RawTracePointRunOptions, TestRun},
};
use presenced_ebpf::NEVER_LOCKED;

pub const PROGRAM: &str = "locks";

/// Whether it is certain that nobody has locked this open file. It is false if the probe cannot run.
pub fn is_never_locked(programs: &Ebpf, file: BorrowedFd) -> bool {
    let Some(Program::RawTracePoint(probe)) = programs.program(PROGRAM) else { return false };
    let mut options = RawTracePointRunOptions::new();
    options.args[0] = file.as_raw_fd() as u64;
    probe.test_run(options).is_ok_and(|result| result.return_value == NEVER_LOCKED)
}
