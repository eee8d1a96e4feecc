//! Wrappers for the system calls that need more care than one line. Every other module of the monitor
//! may use them, and they use none of those. All of the monitor's `unsafe` is in [`raw`].

pub mod descriptors;
pub mod diag;
pub mod dir;
mod groups;
pub mod identity;
pub mod mounts;
pub mod notify;
pub mod priority;
pub mod raw;
pub mod waker;

use std::{
    cell::Cell,
    collections::HashMap,
    hash::Hash,
    os::fd::{AsFd, AsRawFd},
    path::Path,
    time::Duration,
};

pub use presenced_api::text::as_path;
use presenced_core::{Doubt, FilePath, Moment, OsError};
use rustix::{io::Errno, time::ClockId};

thread_local! {
    /// Whether this thread's working directory is /proc/self/fd.
    static IN_FD_DIR: Cell<bool> = const { Cell::new(false) };
}

/// Returns a path that leads to exactly this open file, for a system call that takes no descriptor.
pub fn fd_path(fd: &impl AsFd) -> String {
    let dir = if IN_FD_DIR.get() { "" } else { "/proc/self/fd/" };
    format!("{dir}{}", fd.as_fd().as_raw_fd())
}

/// Makes /proc/self/fd this thread's working directory, so that [`fd_path`] is a bare number and each
/// connect probe is spared most of a path walk. The thread must use no relative path of its own.
pub fn enter_fd_dir() {
    if raw::unshare_working_dir() && rustix::process::chdir("/proc/self/fd").is_ok() {
        IN_FD_DIR.set(true);
    }
}

pub fn clock(id: ClockId) -> Duration {
    rustix::time::clock_gettime(id).try_into().unwrap_or_default()
}

/// Reads the monotonic clock, as the type that `monitor-core` uses for time.
pub fn now() -> Moment {
    Moment::ZERO + clock(ClockId::Monotonic)
}

/// Returns the error's number, or `EIO` if it has none.
pub fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

/// Converts an error to the type that `monitor-core` uses for one.
pub fn fault(error: Errno) -> OsError {
    OsError(error.raw_os_error() as u16)
}

/// Turns a failed check into the reason why a session's state cannot be told.
pub fn doubt(error: Errno) -> Doubt {
    Doubt::CheckFailed(fault(error))
}

/// Copies a path into the form that the engine uses. [`as_path`] goes the other way.
pub fn file_path(path: &Path) -> FilePath {
    path.as_os_str().as_encoded_bytes().into()
}

/// Gives back the memory of a hash map that is mostly empty. A map keeps its capacity when entries go.
pub fn shrink_if_sparse<K: Eq + Hash, V>(map: &mut HashMap<K, V>) {
    if map.len() <= map.capacity() / 4 {
        map.shrink_to_fit();
    }
}
