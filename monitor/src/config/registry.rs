//! One `[[registry]]` table of the configuration: which files to watch, how to read them, and what
//! to remove when their owner dies.
//!
//! This file has the keys, their defaults, and how a table is merged with its preset. The fields of
//! [`Registry`] are named after the keys, which `docs/registries.md` describes.
//!
//! A *record* is a pidfile or the like, and its *endpoint* is its program's socket. *Companions*
//! are files that are removed with either. A *preset* is a built-in table for a well-known program.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use arcstr::ArcStr;
use presenced_api::Period;
use presenced_core::Role;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Preset,
    pattern::{Names, Pattern},
    processes::{ProcessNames, Spare, Users},
    template::{Regex, Template},
};

/// How a record's content is read.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Json,
    Pidfile,
    Text,
    /// The content means nothing, and the pid is in the path.
    None,
}

/// Maps a JSON pointer to the values that a record may have there.
pub type Conditions = BTreeMap<String, Vec<Value>>;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    pub name: ArcStr,
    pub records: Vec<Pattern>,
    pub sockets: Vec<Pattern>,
    pub processes: Option<ProcessNames>,
    pub command: Option<Regex>,
    pub exclude_command: Option<Regex>,
    pub users: Option<Users>,
    pub tree: bool,
    pub orphans_after: Period,
    pub spare: Spare,
    pub exclude: Names,
    pub format: Format,
    pub pattern: Option<Regex>,
    pub path_pattern: Option<Regex>,
    /// A JSON pointer. If the user wrote a template, that is in `id_template` and this is `None`.
    pub id: Option<String>,
    /// A JSON pointer, or empty for none. If the user wrote a template, that is in `endpoint_template`.
    pub endpoint: String,
    #[serde(skip)]
    pub id_template: Option<Template>,
    #[serde(skip)]
    pub endpoint_template: Option<Template>,
    /// A JSON pointer, or empty for none.
    pub pid: String,
    pub start_time: Option<String>,
    pub host: Option<String>,
    pub host_aliases: Vec<String>,
    pub machine_id: Option<String>,
    pub boot_id: Option<String>,
    pub pid_namespace: Option<String>,
    pub containers: bool,
    pub comm: Option<Names>,
    pub owner_lock: Option<Template>,
    pub require: Vec<String>,
    pub require_string: Vec<String>,
    #[serde(rename = "match")]
    pub matches: Conditions,
    pub supported: Conditions,
    pub starting: Conditions,
    pub owner_env: Option<ArcStr>,
    pub owner_launchers: Vec<String>,
    pub companions: Vec<Template>,
    pub socket_companions: Vec<Template>,
    pub remove_empty_dir: bool,
    pub remove_dir_pattern: Option<Regex>,
    pub keep_dirs: Names,
    pub lock_directory: bool,
    pub reap: bool,
    pub grace: Period,
    pub close_grace: Period,
    pub protected: Names,
    pub reap_missing: bool,
    pub assume_local: bool,
    /// Maps each name in a session's `meta` to the JSON pointer of its value.
    pub fields: BTreeMap<String, String>,
    pub unresponsive_after: Period,
    pub heartbeat: Period,
    pub heartbeat_file: Option<Template>,
    /// The keys that the user wrote, as opposed to those that come from a preset or a default.
    #[serde(skip)]
    pub written_keys: BTreeSet<String>,
    /// The globs of all other registries. They are filled in only with `lock_directory` or companions.
    #[serde(skip)]
    pub other_registries_globs: Vec<Pattern>,
}

impl Default for Registry {
    fn default() -> Self {
        Self {
            name: "".into(),
            records: Vec::new(),
            sockets: Vec::new(),
            processes: None,
            command: None,
            exclude_command: None,
            users: None,
            tree: false,
            orphans_after: Period(Duration::from_secs(5)),
            spare: Spare::default(),
            exclude: Names::default(),
            format: Format::Json,
            pattern: None,
            path_pattern: None,
            id: None,
            id_template: None,
            endpoint_template: None,
            host: None,
            pid: "/pid".to_owned(),
            endpoint: "/endpoint".to_owned(),
            start_time: None,
            host_aliases: Vec::new(),
            machine_id: None,
            boot_id: None,
            pid_namespace: None,
            containers: false,
            comm: None,
            owner_lock: None,
            require: Vec::new(),
            require_string: Vec::new(),
            matches: Conditions::new(),
            supported: Conditions::new(),
            starting: Conditions::new(),
            owner_env: None,
            owner_launchers: Vec::new(),
            companions: Vec::new(),
            socket_companions: Vec::new(),
            remove_empty_dir: false,
            remove_dir_pattern: None,
            keep_dirs: Names::default(),
            lock_directory: false,
            reap: true,
            grace: Period::default(),
            close_grace: Period(Duration::from_secs(1)),
            protected: Names::default(),
            reap_missing: false,
            assume_local: false,
            fields: BTreeMap::new(),
            unresponsive_after: Period::default(),
            heartbeat: Period::default(),
            heartbeat_file: None,
            written_keys: BTreeSet::new(),
            other_registries_globs: Vec::new(),
        }
    }
}

impl Registry {
    /// Makes the registry that holds claims. It has no files, and its pids come from the kernel.
    pub fn local(unresponsive_after: Period) -> Self {
        Self { name: super::LOCAL.into(), unresponsive_after, ..Self::default() }
    }

    /// Makes the registry for a `DIR` argument, with `DIR/*.json` and `DIR/*.sock`.
    pub fn for_directory(dir: &Path) -> Result<Self> {
        // Events should show the path as the user gave it. So it is resolved only if it has no name
        // to give the registry, like `.` and `..`.
        let dir =
            if dir.file_name().is_some() { std::path::absolute(dir)? } else { dir.canonicalize()? };
        match dir.metadata() {
            Ok(metadata) => ensure!(metadata.is_dir(), "not a directory"),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
        Ok(Self {
            name: dir
                .file_name()
                .context("has no name to give a registry")?
                .to_string_lossy()
                .into(),
            records: vec![Pattern::in_directory(&dir, "*.json")?],
            sockets: vec![Pattern::in_directory(&dir, "*.sock")?],
            written_keys: ["records", "sockets"].map(String::from).into(),
            ..Self::default()
        })
    }

    /// Reads and validates one table. Its keys override those of the preset that it names.
    pub fn from_table(mut table: toml::Table) -> Result<Self> {
        let preset = table.remove("preset");
        let mut keys = match &preset {
            Some(name) => {
                let preset = Preset::named(name.as_str().context("`preset` must be a string")?)?;
                toml::from_str(preset.keys())?
            }
            None => toml::Table::new(),
        };
        let written_keys = table.keys().cloned().collect();
        keys.extend(table);
        let mut registry = Self { written_keys, ..keys.try_into()? };
        if !registry.has_files() && registry.processes.is_none() {
            ensure!(
                preset.is_none(),
                "this preset's paths are per project, so it needs `records`: `presenced discover` finds them"
            );
            bail!("it needs `records` or `sockets`, or else `processes`");
        }
        registry.separate_templates_from_pointers();
        if registry.format == Format::Text {
            registry.default_pointers_to_groups();
        }
        registry.check()?;
        Ok(registry)
    }

    /// `id` and `endpoint` can each be a JSON pointer or a template. This moves the templates to
    /// fields of their own.
    fn separate_templates_from_pointers(&mut self) {
        self.id_template = self.id.take_if(|id| has_placeholder(id)).map(Template);
        if is_endpoint_template(&self.endpoint, self.format) {
            self.endpoint_template = Some(Template(std::mem::take(&mut self.endpoint)));
        }
    }

    /// In the text format, a key such as `pid` defaults to the group of `pattern` with its name.
    fn default_pointers_to_groups(&mut self) {
        let groups: Vec<_> = self.pattern.iter().flat_map(Regex::groups).collect();
        let pointer_to =
            |name| if groups.contains(&name) { Some(format!("/{name}")) } else { None };
        if self.id.is_none() {
            self.id = pointer_to("id");
        }
        if self.start_time.is_none() {
            self.start_time = pointer_to("start_time");
        }
        if self.host.is_none() {
            self.host = pointer_to("host");
        }
        if !self.written_keys.contains("pid") {
            self.pid = pointer_to("pid").unwrap_or_default();
        }
        if !self.written_keys.contains("endpoint") || self.endpoint_template.is_some() {
            self.endpoint = pointer_to("endpoint").unwrap_or_default();
        }
    }

    pub fn has_files(&self) -> bool {
        !self.records.is_empty() || !self.sockets.is_empty()
    }

    /// Whether `users` lets this user have sessions here.
    pub fn covers_user(&self, uid: u32) -> bool {
        self.users.as_ref().is_none_or(|users| users.0.contains(&uid))
    }

    /// Whether `processes` has this name, for a process of this user.
    pub fn has_process_name(&self, comm: impl AsRef<std::ffi::OsStr>, uid: u32) -> bool {
        self.covers_user(uid) && self.processes.as_ref().is_some_and(|it| it.names.contains(comm))
    }

    /// Whether `command` and `exclude_command` let a process with this command line be a session.
    pub fn has_command(&self, line: &str) -> bool {
        let is_match = |pattern: &Regex| pattern.0.is_match(line.as_bytes());
        self.command.as_ref().is_none_or(is_match)
            && !self.exclude_command.as_ref().is_some_and(is_match)
    }

    /// Whether a record has fields that the registry's pointers can refer to.
    pub fn has_fields(&self) -> bool {
        matches!(self.format, Format::Json | Format::Text)
    }

    /// Whether `path_pattern` can name the owner of a record whose content does not.
    pub fn has_pid_in_path(&self) -> bool {
        // With `owner_env`, the group is often the pid of a launcher that exits.
        let reads_no_pid =
            self.owner_env.is_some() || (self.pid.is_empty() && self.written_keys.contains("pid"));
        let has_group = self.path_pattern.iter().flat_map(Regex::groups).any(|name| name == "pid");
        match self.format {
            Format::None => has_group,
            Format::Json | Format::Text => has_group && !reads_no_pid,
            Format::Pidfile => false,
        }
    }

    /// Whether the user said where its files are. If not, it means little that their directory
    /// exists, since every host has a preset's directories such as `/tmp`.
    pub fn has_own_globs(&self) -> bool {
        ["records", "sockets"].iter().any(|key| self.written_keys.contains(*key))
    }

    /// Returns all of its globs. Those for records come first, so that a socket does not seem to have
    /// no record while its record waits to be read.
    pub fn patterns(&self) -> impl Iterator<Item = (Role, &Pattern)> {
        let records = self.records.iter().map(|pattern| (Role::Record, pattern));
        records.chain(self.sockets.iter().map(|pattern| (Role::Socket, pattern)))
    }
}

fn has_placeholder(text: &str) -> bool {
    Template(text.to_owned()).placeholders().next().is_some()
}

/// Tells a path or a template in `endpoint` from a JSON pointer, which looks much the same.
fn is_endpoint_template(endpoint: &str, format: Format) -> bool {
    if has_placeholder(endpoint) {
        return true;
    }
    match endpoint.strip_prefix('/') {
        // No socket is directly in `/`, so `/endpoint` is a pointer. Only JSON has deeper pointers.
        Some(rest) => format != Format::Json && rest.contains('/'),
        // A bare word is more likely a pointer that lacks its `/`, which validation will report.
        None if format == Format::Json => endpoint.contains('.'),
        None => !endpoint.is_empty(),
    }
}
