//! Real processes and sandboxed monitors, for the test suite, `cargo xtask chaos` and the benchmark.
//!
//! A [`Sandbox`] is a temporary directory that holds all of one [`Monitor`]'s files. An [`Actor`] is a
//! child process that binds sockets, writes records, forks and dies when a test sends it an [`Op`].

pub mod actor;
pub mod cargo;
pub mod clock;
pub mod etcd;
pub mod fleet;
pub mod fuzz;
pub mod http;
pub mod layers;
pub mod ledger;
pub mod loads;
mod locks;
pub mod monitor;
pub mod mounts;
pub mod network;
mod ops;
pub mod sandbox;
pub mod suite;
pub mod world;

use std::time::{Duration, Instant};

pub use actor::Actor;
pub use locks::LockKind;
pub use monitor::Monitor;
pub use ops::{Op, Publish, SocketKind, act_if_asked, set_realtime};
pub use sandbox::Sandbox;

/// Whether this is one of xtask's QEMU guests.
pub fn in_guest() -> bool {
    std::env::var_os("PRESENCED_GUEST").is_some()
}

/// Returns after how long a wait counts as a hang. An emulated guest that is busy with other tests can take
/// a minute to remove thousands of files, so it gets several times that.
pub fn patience() -> Duration {
    Duration::from_secs(if in_guest() { 300 } else { 60 })
}

/// Polls until `condition` gives a value. Panics, naming `what`, if that takes longer than [`patience`].
#[track_caller]
pub fn wait_for<T>(what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(started.elapsed() < patience(), "timed out waiting for {what}");
        std::thread::sleep(
            (started.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)),
        );
    }
}

/// Polls until `condition` is true, as [`wait_for`] does.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || if condition() { Some(()) } else { None });
}

/// Runs `work` on a thread that has only the rights of `uid`.
pub fn as_user<T: Send>(uid: u32, work: impl FnOnce() -> T + Send) -> T {
    let run = || {
        ops::become_user(uid).expect("changing user");
        work()
    };
    std::thread::scope(|threads| threads.spawn(run).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
