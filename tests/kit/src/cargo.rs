//! Has cargo build a program that a test needs from another package than its own.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use crate::world::Ran;

/// Returns the workspace's directory.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// Returns a cargo command that runs in the workspace.
pub fn command() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    // Cargo sets these variables for the test. Passing them on would make build scripts run again.
    for (name, _) in env::vars() {
        if name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST") {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(workspace());
    cargo
}

/// Runs a cargo command that builds, and returns the path of the program of this name.
pub fn build(cargo: &mut Command, program: &str) -> PathBuf {
    let messages =
        Ran::of(cargo.arg("--message-format=json-render-diagnostics")).says(0, &[]).lines();
    let built = messages.iter().find(|message| {
        message["target"]["name"] == program
            && message["executable"].is_string()
            && message["profile"]["test"] == false
    });
    built.unwrap_or_else(|| panic!("cargo built no {program}"))["executable"]
        .as_str()
        .unwrap()
        .into()
}

/// Returns `presenced`, for the tests of the programs and libraries that are its clients.
///
/// It is built as a plain `cargo test` builds it, so under that command there is nothing left to do.
pub fn presenced() -> PathBuf {
    static BUILT: LazyLock<PathBuf> =
        LazyLock::new(|| build(command().args(["test", "--locked", "--no-run"]), "presenced"));
    BUILT.clone()
}
