//! A temporary world for one monitor: its own home, configuration, state, socket and registry.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use serde_json::Value;

use crate::{Actor, actor::Stage};

pub struct Sandbox {
    root: tempfile::TempDir,
    binary: PathBuf,
    stage: Arc<Stage>,
}

impl Sandbox {
    /// Runs `binary`, unless PRESENCED_BIN names another.
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self::of(std::env::var_os("PRESENCED_BIN").map_or(binary.into(), PathBuf::from))
    }

    /// Runs this very binary.
    pub fn of(binary: PathBuf) -> Self {
        let root = tempfile::Builder::new().prefix("presenced-").tempdir().unwrap();
        fs::set_permissions(root.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let sandbox = Self { stage: Stage::new(root.path()), root, binary };
        ["reg", "home", "run"].into_iter().for_each(|name| drop(sandbox.shared_dir(name)));
        sandbox
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(name)
    }

    /// A directory that every user may write to, like /tmp.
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
        let (path, root) = (self.path("config.toml"), format!("{}/", self.root.path().display()));
        fs::write(&path, text.replace("@/", &root)).unwrap();
        path
    }

    pub fn actor(&self) -> Actor {
        self.stage.spawn(&[])
    }

    pub fn actor_with(&self, environment: &[(&str, &str)]) -> Actor {
        self.stage.spawn(environment)
    }

    /// Any program, kept away from the real home and the real monitor.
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

    /// A copy of the binary that other users can reach.
    pub fn public_binary(&self) -> PathBuf {
        self.copy_as(&self.binary, "presenced".as_ref())
    }

    pub fn public_copy(&self, program: &Path) -> PathBuf {
        self.copy_as(program, program.file_name().unwrap().as_ref())
    }

    fn copy_as(&self, program: &Path, name: &Path) -> PathBuf {
        let copy = self.path(name);
        if !copy.exists() && fs::hard_link(program, &copy).is_err() {
            // By another process: a child of ours could inherit the open file and make it busy.
            assert!(Command::new("cp").args([program, &copy]).status().unwrap().success());
        }
        copy
    }

    /// The stored log, oldest first.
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

/// The names in a directory, hidden ones too, in order.
pub fn names_in(dir: &Path) -> Vec<String> {
    let mut names: Vec<String> = fs::read_dir(dir)
        .unwrap()
        .map(|e| e.unwrap().file_name().to_string_lossy().into())
        .collect();
    names.sort();
    names
}
