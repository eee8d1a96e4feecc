//! The registry keys that choose processes and users: `processes`, `users` and `spare`.

use std::{collections::BTreeSet, ffi::OsStr, path::Path};

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::{
    pattern::{Names, SPECIAL, escape},
    uid_of,
};

/// The kernel keeps this many bytes of a process's name.
const NAME_LIMIT: usize = 15;

/// The default of `spare`. These are servers that whoever needs one first starts, for everyone to use.
const SHARED_SERVERS: &[&str] = &[
    // Terminal multiplexers.
    "tmux*",
    "{screen,SCREEN}",
    "{zellij,dtach,abduco,mosh-server,wezterm-mux-server}",
    // Key agents and the desktop session's services.
    "{ssh-agent,gpg-agent,dirmngr,keyboxd,scdaemon,gnome-keyring-daemon,dbus-daemon}",
    "*git*credential-cache--daemon*",
    // The master of shared ssh connections.
    "ssh: * [[]mux[]]",
    // Build servers.
    "{sccache,watchman,buck2,buck2-daemon,bazel(*),mvnd,VBCSCompiler}",
    "*{GradleDaemon,KotlinCompileDaemon,VBCSCompiler.dll,fsmonitor--daemon}*",
    "adb *fork-server*",
    "emacs* --{daemon,bg-daemon,fg-daemon}*",
    // Databases and container engines.
    "{postgres,postmaster,mysqld,mysqld_safe,mariadbd,mariadbd-safe,mongod,etcd,memcached}",
    "{redis-server,valkey-server,dockerd,containerd,rootlesskit,conmon}",
    // The agent tools' own daemons.
    "{codex* app-server,claude daemon,opencode serve,ollama serve}*",
];

/// The key `processes`: globs for the names of processes.
#[derive(Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct ProcessNames {
    pub names: Names,
    /// Every name that matches begins with one of these. A whole name ends with a zero byte here.
    pub prefixes: BTreeSet<Vec<u8>>,
    pub written: Vec<String>,
}

impl TryFrom<Vec<String>> for ProcessNames {
    type Error = anyhow::Error;

    fn try_from(written: Vec<String>) -> Result<Self> {
        ensure!(!written.is_empty(), "it must list at least one name");
        let mut globs = Vec::new();
        let mut prefixes = BTreeSet::new();
        for glob in &written {
            let literal = glob.split(SPECIAL).next().unwrap_or_default();
            if literal.len() > NAME_LIMIT {
                // The kernel cuts a longer name, and only what is left can be compared.
                let kept = &literal[..literal.floor_char_boundary(NAME_LIMIT)];
                globs.push(escape(kept) + "*");
                prefixes.insert(kept.into());
            } else {
                globs.push(glob.clone());
                let end: &[u8] = if literal == glob { b"\0" } else { b"" };
                prefixes.insert([literal.as_bytes(), end].concat());
            }
        }
        Ok(Self { names: globs.try_into()?, prefixes, written })
    }
}

/// The key `users`.
#[derive(Deserialize)]
#[serde(try_from = "Vec<toml::Value>")]
pub struct Users(pub BTreeSet<u32>);

impl TryFrom<Vec<toml::Value>> for Users {
    type Error = anyhow::Error;

    fn try_from(users: Vec<toml::Value>) -> Result<Self> {
        ensure!(!users.is_empty(), "it must list at least one user");
        Ok(Self(users.iter().map(uid_of).collect::<Result<_>>()?))
    }
}

/// The key `spare`: globs for the names or the command lines of shared servers.
#[derive(Default, Deserialize)]
pub struct Spare(Option<Names>);

impl Spare {
    pub fn matches(&self, comm: &str, arguments: &[String]) -> bool {
        // Compiling these takes memory, which a monitor that follows no tree should not spend.
        static DEFAULT: std::sync::LazyLock<Names> = std::sync::LazyLock::new(|| {
            let globs = Vec::from_iter(SHARED_SERVERS.iter().map(|glob| (*glob).to_owned()));
            globs.try_into().expect("a test uses these")
        });
        let globs = self.0.as_ref().unwrap_or_else(|| &DEFAULT);
        let Some((program, rest)) = arguments.split_first() else { return globs.contains(comm) };
        // The program's file has its whole name, of which `comm` may be only the beginning.
        let file = Path::new(program).file_name().unwrap_or(OsStr::new("")).to_string_lossy();
        let with_arguments = |program: &str| [&[program.to_owned()], rest].concat().join(" ");
        [comm, &file, &with_arguments(program), &with_arguments(&file)]
            .into_iter()
            .any(|text| globs.contains(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_shared_server(comm: &str, command: &[&str]) -> bool {
        let arguments: Vec<_> = command.iter().map(|word| (*word).to_owned()).collect();
        Spare::default().matches(comm, &arguments)
    }

    #[test]
    fn the_default_spares_servers_and_not_their_clients() {
        for (comm, command) in [
            ("tmux: server", &["tmux", "new", "-d"][..]),
            ("ssh", &["ssh: /home/a/.ssh/cm-host [mux]"]),
            ("gnome-keyring-d", &["/usr/bin/gnome-keyring-daemon", "--start"]),
            (
                "java",
                &["/usr/bin/java", "-cp", "/a/b.jar", "org.gradle.launcher.GradleDaemon", "9"],
            ),
            ("postgres", &["postgres: checkpointer"]),
            ("emacs", &["/usr/bin/emacs", "--daemon"]),
            ("emacs", &["emacs", "--fg-daemon=work"]),
            ("bazel(app)", &["bazel(app)", "-jar", "server.jar"]),
            ("codex", &["/opt/bin/codex", "app-server", "--listen"]),
        ] {
            assert!(is_shared_server(comm, command), "{command:?}");
        }
        for (comm, command) in [
            ("psql", &["psql", "-U", "postgres"][..]),
            ("ssh", &["ssh", "host", "tmux"]),
            ("node", &["node", "/home/a/.claude/plugins/server.js"]),
            ("node", &["node", "/home/a/.config/opencode/mcp.js", "server"]),
            ("sleep", &[]),
        ] {
            assert!(!is_shared_server(comm, command), "{command:?}");
        }
    }

    #[test]
    fn the_kernels_filter_lets_every_matching_name_through() {
        let written = ["node", "py*", "{a,b}sh", "a-very-long-program-name"].map(String::from);
        let ProcessNames { names, prefixes, .. } = written.to_vec().try_into().unwrap();
        let expected = [&b""[..], b"a-very-long-pro", b"node\0", b"py"].map(Vec::from);
        assert_eq!(prefixes, expected.into());
        assert!(["node", "python3", "ash", "a-very-long-pro"].iter().all(|it| names.contains(it)));
        assert!(!names.contains("nodejs"));
    }
}
