//! Validates a registry's keys.
//!
//! [`Registry::check`] runs when the configuration is loaded, and refuses keys that are wrong or
//! unsafe. [`Registry::unused_keys`] and [`Registry::unused_groups`] find what is harmless but can have
//! no effect, which `presenced doctor` warns of.
//!
//! A *record* is a pidfile or the like, whose fields are picked out by JSON *pointers*. Its
//! *endpoint* is its program's socket, and its *companions* are files that are removed with it. A
//! *template* such as `{stem}.sock` makes a name from a file's path.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use presenced_api::META_LIMIT;
use serde_json::Value;

use super::{
    Format, Registry, Role,
    pattern::{Names, Pattern},
    template::{BUILT_IN, Regex, Template},
};

/// These keys say how to read or remove a record.
const RECORD_KEYS: &[&str] = &[
    "format",
    "pattern",
    "pid",
    "endpoint",
    "start_time",
    "host",
    "host_aliases",
    "machine_id",
    "boot_id",
    "pid_namespace",
    "containers",
    "comm",
    "owner_lock",
    "require",
    "require_string",
    "match",
    "supported",
    "starting",
    "owner_env",
    "owner_launchers",
    "companions",
    "lock_directory",
    "reap_missing",
    "fields",
    "heartbeat",
    "heartbeat_file",
];
/// These keys need a record that holds more than a pid.
const CONTENT_KEYS: &[&str] = &[
    "start_time",
    "host",
    "host_aliases",
    "machine_id",
    "boot_id",
    "pid_namespace",
    "require",
    "require_string",
    "match",
    "supported",
    "starting",
    "owner_env",
    "owner_launchers",
    "reap_missing",
    "fields",
];
/// These keys apply only to sockets.
const SOCKET_KEYS: &[&str] =
    &["close_grace", "remove_empty_dir", "socket_companions", "reap_missing"];
/// These keys say what is removed, or when.
const REMOVAL_KEYS: &[&str] = &[
    "grace",
    "close_grace",
    "protected",
    "companions",
    "socket_companions",
    "remove_empty_dir",
    "lock_directory",
];

impl Registry {
    pub(super) fn check(&self) -> Result<()> {
        ensure!(!self.name.is_empty(), "it needs a `name` or a `preset`");
        ensure!(!self.name.contains('/'), "a name cannot contain `/`");
        ensure!(self.command.is_none() || self.processes.is_some(), "`command` needs `processes`");
        ensure!(
            self.exclude_command.is_none() || self.processes.is_some(),
            "`exclude_command` needs `processes`"
        );
        self.check_pointers()?;
        self.check_templates()?;
        // A value that does not fit `meta` becomes null, so the names must fit with null values.
        let smallest_meta: serde_json::Map<_, _> =
            self.fields.keys().map(|name| (name.clone(), Value::Null)).collect();
        ensure!(
            Value::from(smallest_meta).to_string().len() <= META_LIMIT,
            "the names in `fields` do not fit the 4 KiB of `meta`"
        );
        ensure!(
            !self.comm.as_ref().is_some_and(Names::is_empty),
            "`comm` must list at least one name"
        );
        if let Some(name) = &self.owner_env {
            ensure!(!name.is_empty() && !name.contains('='), "`owner_env` must name a variable");
        }
        if self.format == Format::Text {
            self.check_text_format()?;
        }
        if self.format == Format::None {
            ensure!(
                self.has_pid_in_path() || self.endpoint_template.is_some(),
                "`format = \"none\"` needs a `path_pattern` with a group named `pid`, or an `endpoint`"
            );
        }
        if self.lock_directory
            && let Some(glob) = self.records.iter().find(|glob| glob.is_shallow())
        {
            bail!("with `lock_directory`, `{glob}` must name the lock's own directory too");
        }
        Ok(())
    }

    fn check_pointers(&self) -> Result<()> {
        for pointer in self.pointers() {
            if pointer.starts_with('/') {
                continue;
            }
            let word = pointer.trim_matches(['{', '}']);
            let message = format!("`{pointer}` is not a JSON pointer: try `/{word}`");
            if Some(pointer) == self.id.as_ref() && BUILT_IN.contains(&word) {
                bail!("{message}, or the template `{{{word}}}`");
            }
            bail!(message);
        }
        Ok(())
    }

    fn check_templates(&self) -> Result<()> {
        for template in self.templates() {
            template.check(self.path_pattern.as_ref())?;
        }
        // `~/x` or `unix:/x` would be taken for a relative path, at which there is no socket. The
        // record could then be removed while its real socket still serves.
        if let Some(Template(text)) = &self.endpoint_template {
            let has_scheme = text.split_once(':').is_some_and(|(scheme, rest)| {
                scheme.eq_ignore_ascii_case("unix") || rest.starts_with("//")
            });
            ensure!(
                !text.starts_with(['~', '$']) && !has_scheme,
                "the endpoint `{text}` must be a plain path, absolute or relative to the record's directory"
            );
        }
        for Template(text) in self.owner_lock.iter().chain(&self.heartbeat_file) {
            ensure!(
                !text.is_empty() && !text.starts_with(['~', '$']),
                "`{text}` must be a plain path, absolute or relative to the record's directory"
            );
        }
        self.check_companions(&self.companions, Role::Record)?;
        self.check_companions(&self.socket_companions, Role::Socket)
    }

    /// A companion must belong to one session. If all the sessions in a directory shared it, the
    /// first to die would take it from the others.
    fn check_companions(&self, companions: &[Template], role: Role) -> Result<()> {
        for companion in companions {
            let belongs_to_one_session = self.has_one_per_directory(role)
                || companion.placeholders().any(|placeholder| placeholder != "dir");
            ensure!(
                belongs_to_one_session && !companion.0.contains('/'),
                "the companion `{}` must be a file name that contains {{stem}}, unless each glob ends in a plain name",
                companion.0
            );
        }
        Ok(())
    }

    /// In the text format, the pointer `/name` refers to the group `name` of `pattern`.
    fn check_text_format(&self) -> Result<()> {
        ensure!(self.pattern.is_some(), "`format = \"text\"` needs a `pattern`");
        for pointer in self.pointers() {
            ensure!(
                self.pattern_groups().any(|group| pointer[1..] == *group),
                "`{pointer}` names no group of `pattern`"
            );
        }
        ensure!(
            self.reads_pid() || self.has_endpoints() || self.owner_env.is_some(),
            "`pattern` needs a group named `pid` or `endpoint`, as in '(?<pid>\\d+)'"
        );
        Ok(())
    }

    fn pattern_groups(&self) -> impl Iterator<Item = &str> {
        self.pattern.iter().flat_map(Regex::groups)
    }

    /// Returns every JSON pointer in the registry's keys.
    fn pointers(&self) -> impl Iterator<Item = &String> {
        let conditions = [&self.matches, &self.supported, &self.starting];
        [&self.pid, &self.endpoint]
            .into_iter()
            .filter(|pointer| !pointer.is_empty())
            .chain(self.id.iter().chain(&self.start_time).chain(&self.host))
            .chain(self.machine_id.iter().chain(&self.boot_id).chain(&self.pid_namespace))
            .chain(self.require.iter().chain(&self.require_string))
            .chain(self.fields.values())
            .chain(conditions.into_iter().flat_map(BTreeMap::keys))
    }

    /// Returns every template in the registry's keys.
    fn templates(&self) -> impl Iterator<Item = &Template> {
        self.id_template
            .iter()
            .chain(&self.endpoint_template)
            .chain(&self.owner_lock)
            .chain(&self.heartbeat_file)
            .chain(&self.companions)
            .chain(&self.socket_companions)
    }

    fn reads_pid(&self) -> bool {
        let has_pid_in_content =
            self.format == Format::Pidfile || (self.has_fields() && !self.pid.is_empty());
        has_pid_in_content || self.has_pid_in_path()
    }

    /// Whether a record can have an endpoint, from its content or from the template.
    fn has_endpoints(&self) -> bool {
        let reads_endpoint = self.has_fields() && !self.endpoint.is_empty();
        reads_endpoint || self.endpoint_template.is_some()
    }

    /// Whether a directory can hold at most one of the registry's records, or one of its sockets.
    pub(super) fn has_one_per_directory(&self, role: Role) -> bool {
        match role {
            Role::Record => self.records.iter().all(Pattern::is_one_per_directory),
            // With no glob for them, the sockets are wherever the records say.
            Role::Socket if self.sockets.is_empty() => !self.has_endpoints(),
            Role::Socket => self.sockets.iter().all(Pattern::is_one_per_directory),
        }
    }

    /// Returns the groups of `pattern` that no pointer refers to. The user may have meant one of
    /// them for the host or the endpoint.
    pub fn unused_groups(&self) -> Vec<&str> {
        self.pattern_groups()
            .filter(|group| !self.pointers().any(|pointer| pointer[1..] == **group))
            .collect()
    }

    /// Returns the keys that the user wrote and that can have no effect, each with the first reason.
    pub fn unused_keys(&self) -> BTreeMap<&'static str, &'static str> {
        let mut unused = BTreeMap::new();
        let mut mark_unused = |keys: &[&'static str], reason: &'static str| {
            for key in keys {
                if self.written_keys.contains(*key) {
                    unused.entry(*key).or_insert(reason);
                }
            }
        };
        if !self.has_files() {
            let reason = "the registry has no files";
            mark_unused(
                &["id", "exclude", "path_pattern", "assume_local", "grace", "protected"],
                reason,
            );
        }
        if !self.tree {
            mark_unused(&["orphans_after", "spare"], "it needs `tree`");
        }
        if self.records.is_empty() {
            mark_unused(RECORD_KEYS, "the registry has no `records`");
            if self.id.is_some() {
                mark_unused(&["id"], "a socket has no JSON to point into");
            }
        }
        if !self.has_fields() {
            let reason = if self.format == Format::Pidfile {
                "a pidfile holds a pid and nothing else"
            } else {
                "the content is not read"
            };
            mark_unused(CONTENT_KEYS, reason);
            mark_unused(&["pid"], reason);
            if self.id.is_some() {
                mark_unused(&["id"], reason);
            }
            if !self.endpoint.is_empty() {
                mark_unused(&["endpoint"], reason);
            }
        }
        if self.format != Format::Text {
            mark_unused(&["pattern"], "it needs `format = \"text\"`");
        }
        let names_owner = !self.records.is_empty() && self.has_pid_in_path();
        if !names_owner && !self.uses_path_pattern() {
            mark_unused(&["path_pattern"], "no template has one of its groups");
        }
        if !self.reads_pid() {
            let keys = ["start_time", "comm", "pid_namespace", "containers"];
            mark_unused(&keys, "no pid is read");
        }
        if self.owner_env.is_none() {
            mark_unused(&["owner_launchers", "starting"], "it needs `owner_env`");
        }
        let records_name_sockets = !self.records.is_empty() && self.has_endpoints();
        if self.sockets.is_empty() && !records_name_sockets {
            mark_unused(SOCKET_KEYS, "the registry has no sockets");
        }
        if !self.remove_empty_dir {
            mark_unused(&["remove_dir_pattern", "keep_dirs"], "it needs `remove_empty_dir`");
        }
        if self.lock_directory {
            mark_unused(&["companions"], "they go with the lock's directory");
        }
        if self.assume_local {
            let keys = ["host", "host_aliases", "machine_id", "boot_id"];
            mark_unused(&keys, "`assume_local` overrides it");
        }
        if self.host.is_none() {
            mark_unused(&["host_aliases"], "it needs `host`");
        }
        if self.heartbeat.0.is_zero() {
            mark_unused(&["heartbeat_file"], "it needs `heartbeat`");
        }
        if !self.reap {
            mark_unused(REMOVAL_KEYS, "`reap = false` removes nothing");
        }
        unused
    }

    /// Whether some template uses a group of `path_pattern`.
    fn uses_path_pattern(&self) -> bool {
        let Some(path_pattern) = &self.path_pattern else { return false };
        let mut placeholders = self.templates().flat_map(Template::placeholders);
        placeholders.any(|placeholder| path_pattern.groups().any(|group| group == placeholder))
    }
}
