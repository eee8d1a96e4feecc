//! Tests of `presenced-fleet`, the daemon that shares each host's sessions and claims through etcd.
//!
//! `lab.rs` builds several hosts and a real etcd on this machine, and `recorder.rs` checks what
//! their clients were told. The other modules have the tests.
//!
//! Each test gets a `World` (world.rs): a temporary directory in which it runs the real
//! `presenced`.

mod claims;
mod credentials;
mod faults;
mod lab;
mod leaders;
mod operating;
mod recorder;
mod setup;
mod view;

pub fn register(suite: &mut crate::Suite) {
    for register in [
        view::register,
        claims::register,
        faults::register,
        leaders::register,
        setup::register,
        credentials::register,
        operating::register,
    ] {
        register(suite);
    }
}
