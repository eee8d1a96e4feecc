//! System calls that need more care than one line. All of the monitor's `unsafe` is here.

pub mod diag;
pub mod dir;
pub mod identity;
pub mod priority;
pub mod raw;

use std::{
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

use rustix::{io::Errno, time::ClockId};

/// The path by which a call that takes no descriptor reaches exactly this open file.
pub fn fd_path(fd: &impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

pub fn clock(id: ClockId) -> Duration {
    rustix::time::clock_gettime(id).try_into().unwrap_or_default()
}

pub fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
