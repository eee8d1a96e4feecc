//! Runs one set of scenarios against the Python, Node and Rust clients, each installed from its package.
//! `tests/kit/src/suite.rs` is the harness.
//!
//! For each language, `drivers` has a small program that makes whatever call it is told to.

mod claims;
mod driver;
mod events;
mod install;
mod sessions;

use presenced_testkit::{
    cargo,
    suite::{self, Suite},
    world::{EITHER, Mode, World},
};

use crate::install::Language;

/// Adds a scenario once for each language.
fn in_each_language<F: Fn(World, Language) + Copy + Send + 'static>(
    suite: &mut Suite,
    scenario: F,
) {
    let (_crate_name, path) = std::any::type_name::<F>().split_once("::").unwrap();
    for language in [Language::Python, Language::Node, Language::Rust] {
        let name = format!("{path}::{language:?}");
        suite.named(name, Mode::All, EITHER, move |world| scenario(world, language));
    }
}

fn main() {
    suite::run(cargo::presenced, &[sessions::register, claims::register, events::register]);
}
