//! Many hosts, on real etcd.

mod claims;
mod faults;
mod lab;
mod ledger;
mod setup;
mod view;

pub fn register(suite: &mut crate::Suite) {
    for register in [view::register, claims::register, faults::register, setup::register] {
        register(suite);
    }
}
