//! One `[[registry]]` table, checked and compiled.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use presenced_core::FileKind;
use serde::Deserialize;
use serde_json::Value;

use super::{
    META_LIMIT, Period,
    pattern::{Names, Pattern},
};

const PRESETS: [(&str, &str); 5] = [
    ("gajae-code", include_str!("../../presets/gajae-code.toml")),
    ("gentle-pi", include_str!("../../presets/gentle-pi.toml")),
    ("instar", include_str!("../../presets/instar.toml")),
    ("jupyter", include_str!("../../presets/jupyter.toml")),
    ("ssh-agent", include_str!("../../presets/ssh-agent.toml")),
];

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Json,
    Pidfile,
}

/// What a glob's files are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    Record,
    Socket,
}

impl From<Role> for FileKind {
    fn from(role: Role) -> Self {
        match role {
            Role::Record => Self::Record,
            Role::Socket => Self::Socket,
        }
    }
}

/// JSON pointers, each with the values that it may have.
pub type Conditions = BTreeMap<String, Vec<Value>>;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    pub name: Arc<str>,
    pub records: Vec<Pattern>,
    pub sockets: Vec<Pattern>,
    pub exclude: Names,
    pub format: Format,
    pub id: Option<String>,
    pub pid: String,
    pub endpoint: String,
    pub start_time: Option<String>,
    pub comm: Option<Names>,
    pub require: Vec<String>,
    pub require_string: Vec<String>,
    #[serde(rename = "match")]
    pub matches: Conditions,
    pub supported: Conditions,
    pub starting: Conditions,
    pub owner_env: Option<Arc<str>>,
    pub owner_launchers: Vec<String>,
    pub companions: Vec<String>,
    pub remove_empty_dir: bool,
    pub reap: bool,
    pub grace: Period,
    pub close_grace: Period,
    pub protected: Names,
    pub reap_missing: bool,
    pub assume_local: bool,
    /// Names, each with a JSON pointer.
    pub fields: BTreeMap<String, String>,
    pub unresponsive_after: Period,
    pub heartbeat: Period,
}

impl Default for Registry {
    fn default() -> Self {
        Self {
            name: "".into(),
            records: Vec::new(),
            sockets: Vec::new(),
            exclude: Names::default(),
            format: Format::Json,
            id: None,
            pid: "/pid".to_owned(),
            endpoint: "/endpoint".to_owned(),
            start_time: None,
            comm: None,
            require: Vec::new(),
            require_string: Vec::new(),
            matches: Conditions::new(),
            supported: Conditions::new(),
            starting: Conditions::new(),
            owner_env: None,
            owner_launchers: Vec::new(),
            companions: Vec::new(),
            remove_empty_dir: false,
            reap: true,
            grace: Period::default(),
            close_grace: Period(Duration::from_secs(1)),
            protected: Names::default(),
            reap_missing: false,
            assume_local: false,
            fields: BTreeMap::new(),
            unresponsive_after: Period::default(),
            heartbeat: Period::default(),
        }
    }
}

impl Registry {
    /// The registry of claims. It has no files, and its pids come from the kernel.
    pub fn local(unresponsive_after: Period) -> Self {
        Self { name: super::LOCAL.into(), unresponsive_after, ..Self::default() }
    }

    pub fn for_directory(dir: &Path) -> Result<Self> {
        // Not made canonical otherwise, so that the paths in events are the ones the user gave.
        let dir = match dir.file_name() {
            Some(_) => std::path::absolute(dir)?,
            None => dir.canonicalize()?,
        };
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
            ..Self::default()
        })
    }

    pub fn from_table(mut table: toml::Table) -> Result<Self> {
        let preset = table.remove("preset");
        let mut keys = match &preset {
            Some(name) => preset_table(name.as_str().context("`preset` must be a string")?)?,
            None => toml::Table::new(),
        };
        keys.extend(table);
        let registry: Self = keys.try_into()?;
        if registry.records.is_empty() && registry.sockets.is_empty() {
            ensure!(preset.is_none(), "this preset's paths are per project, so it needs `records`");
            bail!("it needs `records` or `sockets`");
        }
        registry.check()?;
        Ok(registry)
    }

    /// Records first, so that a socket is not taken for a stray while its record waits to be read.
    pub fn patterns(&self) -> impl Iterator<Item = (Role, &Pattern)> {
        let records = self.records.iter().map(|pattern| (Role::Record, pattern));
        records.chain(self.sockets.iter().map(|pattern| (Role::Socket, pattern)))
    }

    pub fn companions_of(&self, record: &Path) -> impl Iterator<Item = PathBuf> {
        let stem = record.file_stem().unwrap_or_default().to_string_lossy();
        self.companions.iter().map(move |name| record.with_file_name(name.replace("{stem}", &stem)))
    }

    /// The id of a session whose record gives none.
    pub fn default_id(role: Role, path: &Path) -> &OsStr {
        // `agent.4242` and `nvim.77.0` have no extension: the number is what tells them apart.
        let numbered =
            path.extension().is_some_and(|e| e.as_encoded_bytes().iter().all(u8::is_ascii_digit));
        let id = if role == Role::Socket && numbered { path.file_name() } else { path.file_stem() };
        id.unwrap_or_default()
    }

    fn check(&self) -> Result<()> {
        ensure!(!self.name.is_empty(), "it needs a `name` or a `preset`");
        ensure!(!self.name.contains('/'), "a name cannot contain `/`");
        let conditions = [&self.matches, &self.supported, &self.starting];
        let pointers = [&self.pid, &self.endpoint]
            .into_iter()
            .filter(|pointer| !pointer.is_empty())
            .chain(self.id.iter().chain(&self.start_time))
            .chain(self.require.iter().chain(&self.require_string))
            .chain(self.fields.values())
            .chain(conditions.into_iter().flat_map(BTreeMap::keys));
        for pointer in pointers {
            ensure!(
                pointer.starts_with('/'),
                "`{pointer}` is not a JSON pointer: try `/{pointer}`"
            );
        }
        let bare: serde_json::Map<_, _> =
            self.fields.keys().map(|name| (name.clone(), Value::Null)).collect();
        ensure!(
            Value::from(bare).to_string().len() <= META_LIMIT,
            "the names in `fields` do not fit the 4 KiB of `meta`"
        );
        for companion in &self.companions {
            ensure!(
                companion.contains("{stem}") && !companion.contains('/'),
                "the companion `{companion}` must be a file name that contains {{stem}}"
            );
        }
        ensure!(
            !self.comm.as_ref().is_some_and(Names::is_empty),
            "`comm` must list at least one name"
        );
        if let Some(name) = &self.owner_env {
            ensure!(!name.is_empty() && !name.contains('='), "`owner_env` must name a variable");
        }
        Ok(())
    }
}

fn preset_table(name: &str) -> Result<toml::Table> {
    let Some((_, text)) = PRESETS.iter().find(|(preset, _)| *preset == name) else {
        bail!("unknown preset `{name}`: there are {}", PRESETS.map(|(name, _)| name).join(", "));
    };
    Ok(toml::from_str(text)?)
}
