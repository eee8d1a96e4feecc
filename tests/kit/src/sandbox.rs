//! A temporary directory for one test, with its own home, configuration, state, API socket and registry.
//!
//! Every program that a test starts goes through [`Sandbox::program`], so none touches the real ones.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use serde_json::Value;

use crate::{Actor, actor::ControlSocket};

pub struct Sandbox {
    root: tempfile::TempDir,
    binary: PathBuf,
    control: Arc<ControlSocket>,
}

impl Sandbox {
    /// Makes a sandbox whose `presenced` is `binary`, unless PRESENCED_BIN names another.
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self::of(std::env::var_os("PRESENCED_BIN").map_or(binary.into(), PathBuf::from))
    }

    /// Makes a sandbox whose `presenced` is `binary`, whatever PRESENCED_BIN says.
    pub fn of(binary: PathBuf) -> Self {
        let root = tempfile::Builder::new().prefix("presenced-").tempdir().unwrap();
        fs::set_permissions(root.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let sandbox = Self { control: ControlSocket::new(root.path()), root, binary };
        for name in ["reg", "home", "run"] {
            sandbox.shared_dir(name);
        }
        sandbox
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(name)
    }

    /// Makes a directory that every user may write to, like /tmp.
    pub fn shared_dir(&self, name: &str) -> PathBuf {
        let dir = self.path(name);
        fs::create_dir_all(&dir).unwrap();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o1777)).unwrap();
        dir
    }

    pub fn record(&self, id: &str) -> PathBuf {
        self.path(format!("reg/{id}.json"))
    }

    pub fn socket(&self, id: &str) -> PathBuf {
        self.path(format!("reg/{id}.sock"))
    }

    pub fn api(&self) -> PathBuf {
        self.path("run/api")
    }

    pub fn state(&self) -> PathBuf {
        self.path("run/state")
    }

    /// Writes the configuration file. `@/` in it stands for the sandbox.
    pub fn configure(&self, text: &str) -> PathBuf {
        let path = self.path("config.toml");
        let root = format!("{}/", self.root.path().display());
        fs::write(&path, text.replace("@/", &root)).unwrap();
        path
    }

    pub fn actor(&self) -> Actor {
        self.control.spawn(&[])
    }

    pub fn actor_with(&self, environment: &[(&str, &str)]) -> Actor {
        self.control.spawn(environment)
    }

    /// Returns a program that any user can run to get an actor with this process name.
    pub fn actor_named(&self, name: &str) -> PathBuf {
        let binary = self.copy_as(&std::env::current_exe().unwrap(), "actor".as_ref());
        let link = self.shared_dir("bin").join(name);
        if !link.exists() {
            std::os::unix::fs::symlink(binary, &link).unwrap();
        }
        link
    }

    /// Returns a command for any program, which is kept away from the real home and the real monitor.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env("HOME", self.path("home"))
            .env("PRESENCED_SOCKET", self.api())
            .env("PRESENCED_FLEET_SOCKET", self.path("run/fleet"))
            .stdin(Stdio::null());
        for variable in [
            "XDG_CONFIG_HOME",
            "XDG_STATE_HOME",
            "XDG_DATA_HOME",
            "XDG_RUNTIME_DIR",
            "NOTIFY_SOCKET",
            "CLICOLOR_FORCE",
        ] {
            command.env_remove(variable);
        }
        command.current_dir(self.root.path());
        command
    }

    pub fn presenced(&self) -> Command {
        self.program(&self.binary)
    }

    /// Returns a copy of `presenced` that other users can reach.
    pub fn public_binary(&self) -> PathBuf {
        self.copy_as(&self.binary, "presenced".as_ref())
    }

    pub fn public_copy(&self, program: &Path) -> PathBuf {
        self.copy_as(program, program.file_name().unwrap().as_ref())
    }

    fn copy_as(&self, program: &Path, name: &Path) -> PathBuf {
        let copy = self.path(name);
        if !copy.exists() && fs::hard_link(program, &copy).is_err() {
            // Another process makes the copy. If we had it open to write, a child that another test
            // forks could inherit it, and running the copy would fail with ETXTBSY.
            assert!(Command::new("cp").args([program, &copy]).status().unwrap().success());
        }
        copy
    }

    /// Returns the events in the stored log, oldest first. A line that is still being written is left out.
    pub fn log(&self) -> Vec<Value> {
        let files =
            [".3", ".2", ".1", ""].map(|age| self.state().join(format!("events.jsonl{age}")));
        let text: String = files.iter().filter_map(|path| fs::read_to_string(path).ok()).collect();
        let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole
            .map(|line| {
                serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"))
            })
            .collect()
    }
}

/// Returns the sorted names in a directory, with those that start with a dot.
pub fn names_in(dir: &Path) -> Vec<String> {
    let mut names: Vec<String> = fs::read_dir(dir)
        .unwrap()
        .map(|e| e.unwrap().file_name().to_string_lossy().into())
        .collect();
    names.sort();
    names
}
