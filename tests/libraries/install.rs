//! Installs each library from its package, as a user would, and returns the command that runs its driver.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use presenced_testkit::{cargo, world::*};

/// The client's crate, and those of this workspace that it needs.
const CRATES: [&str; 3] = ["presenced-core", "presenced-api", "presenced-client"];

#[derive(Clone, Copy, Debug)]
pub enum Language {
    Python,
    Node,
    Rust,
}

impl Language {
    /// Returns the command that runs the driver in this test's sandbox.
    pub fn driver(self, world: &World) -> Command {
        static INSTALLED: [OnceLock<Vec<PathBuf>>; 3] = [const { OnceLock::new() }; 3];
        let words = INSTALLED[self as usize].get_or_init(|| match self {
            Self::Python => install_python(),
            Self::Node => install_node(),
            Self::Rust => install_rust(),
        });
        let mut command = world.program(&words[0]);
        command.args(&words[1..]);
        command
    }
}

/// Returns an empty directory for one library. It has this process's pid in its name, because some test
/// runners give each test a process of its own.
fn empty_dir(name: &str) -> PathBuf {
    let all = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libraries");
    for entry in fs::read_dir(&all).into_iter().flatten().flatten() {
        let is_in_use = Path::new("/proc").join(entry.file_name()).exists();
        if !is_in_use {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
    let dir = all.join(std::process::id().to_string()).join(name);
    let _ = fs::remove_dir_all(&dir);
    fs::create_dir_all(&dir).unwrap();
    dir
}

fn driver_source(name: &str) -> PathBuf {
    cargo::workspace().join("tests/libraries/drivers").join(name)
}

fn install_python() -> Vec<PathBuf> {
    let python = need_program("python3");
    let dir = empty_dir("python");
    let made = Ran::of(Command::new(python).args(["-m", "venv"]).arg(&dir));
    if made.code != Some(0) {
        skip("pip", format!("python3 cannot make a virtual environment: {}{}", made.out, made.err));
    }
    let pip = |arguments: &[&str]| {
        Ran::of(Command::new(dir.join("bin/pip")).args(arguments).current_dir(&dir))
    };
    let fetched = pip(&["download", "--retries=1", "flit_core"]);
    if fetched.code != Some(0) {
        skip("pip", format!("pip cannot fetch the tool that builds the package: {}", fetched.err));
    }
    pip(&["install", cargo::workspace().join("clients/python").to_str().unwrap()]).says(0, &[]);
    assert!(
        pip(&["show", "--files", "presenced"]).says(0, &["py.typed"]).out.contains("Requires: \n")
    );
    vec![dir.join("bin/python"), driver_source("driver.py")]
}

fn install_node() -> Vec<PathBuf> {
    let node = need_program("node");
    let npm = need_program("npm");
    let dir = empty_dir("node");
    // With this flag npm packs the library and installs that, where it would otherwise only make a link.
    let mut install = Command::new(npm);
    install.args(["install", "--install-links", "--offline", "--prefix"]).arg(&dir);
    Ran::of(install.arg(cargo::workspace().join("clients/node"))).says(0, &["added 1 package"]);
    assert!(dir.join("node_modules/presenced/index.d.ts").is_file());
    fs::copy(driver_source("driver.mjs"), dir.join("driver.mjs")).unwrap();
    vec![node, dir.join("driver.mjs")]
}

/// Builds the driver as a project of its own, from the crates as `cargo package` would publish them.
fn install_rust() -> Vec<PathBuf> {
    let dir = empty_dir("rust");
    let mut package = cargo::command();
    package.args(["package", "--offline", "--no-verify", "--allow-dirty", "--exclude-lockfile"]);
    package.args(CRATES.map(|name| format!("--package={name}"))).arg("--target-dir").arg(&dir);
    Ran::of(&mut package).says(0, &[]);

    let version = env!("CARGO_PKG_VERSION");
    let mut manifest = format!(
        "package = {{ name = 'driver', edition = '2024' }}
        bin = [{{ name = 'driver', path = 'driver.rs' }}]
        profile.dev.debug = 'line-tables-only'
        workspace = {{}}
        [dependencies]
        presenced-client = '{version}'
        serde_json = '1'
        tokio = '1'
        [patch.crates-io]\n"
    );
    for name in CRATES {
        let archive = format!("package/{name}-{version}.crate");
        Ran::of(Command::new("tar").args(["-xmf", &archive]).current_dir(&dir)).says(0, &[]);
        manifest += &format!("{name} = {{ path = '{name}-{version}' }}\n");
    }
    fs::write(dir.join("Cargo.toml"), manifest).unwrap();
    fs::copy(driver_source("driver.rs"), dir.join("driver.rs")).unwrap();
    // The workspace's versions of the other crates have been fetched, and many of them built.
    fs::copy(cargo::workspace().join("Cargo.lock"), dir.join("Cargo.lock")).unwrap();
    let mut build = cargo::command();
    build
        .args(["build", "--offline", "--target-dir"])
        .arg(Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap());
    let built = cargo::build(build.current_dir(&dir), "driver");
    Ran::of(Command::new("cp").arg(built).arg(&dir)).says(0, &[]);
    vec![dir.join("driver")]
}
