//! Tests `presenced-top` in a real terminal, which is tmux, against a real monitor and real processes.
//! `tests/kit/src/suite.rs` is the harness.

mod killing;
mod lists;
mod manners;
mod terminal;

use presenced_testkit::{cargo, suite};

fn main() {
    suite::run(cargo::presenced, &[lists::register, killing::register, manners::register]);
}
