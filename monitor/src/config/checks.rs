//! What makes a registry's keys wrong, and what makes them useless.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{
    Format, META_LIMIT, Registry,
    pattern::{Names, Pattern},
};

impl Registry {
    pub(super) fn check(&self) -> Result<()> {
        ensure!(!self.name.is_empty(), "it needs a `name` or a `preset`");
        ensure!(!self.name.contains('/'), "a name cannot contain `/`");
        self.check_pointers()?;
        self.check_templates()?;
        let bare: serde_json::Map<_, _> =
            self.fields.keys().map(|name| (name.clone(), Value::Null)).collect();
        ensure!(
            Value::from(bare).to_string().len() <= META_LIMIT,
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
            ensure!(self.pattern.is_some(), "`format = \"text\"` needs a `pattern`");
            ensure!(
                self.reads("pid") || self.has_endpoints() || self.owner_env.is_some(),
                "`pattern` needs a group named `pid` or `endpoint`, as in '(?<pid>\\d+)'"
            );
        }
        if let Some(glob) =
            self.records.iter().find(|glob| self.lock_directory && glob.is_shallow())
        {
            anyhow::bail!("with `lock_directory`, `{glob}` must name the lock's own directory too");
        }
        Ok(())
    }

    fn check_pointers(&self) -> Result<()> {
        let conditions = [&self.matches, &self.supported, &self.starting];
        let pointers = [&self.pid, &self.endpoint]
            .into_iter()
            .filter(|pointer| !pointer.is_empty())
            .chain(self.id.iter().chain(&self.start_time).chain(&self.host))
            .chain(self.require.iter().chain(&self.require_string))
            .chain(self.fields.values())
            .chain(conditions.into_iter().flat_map(BTreeMap::keys));
        for pointer in pointers {
            ensure!(
                pointer.starts_with('/'),
                "`{pointer}` is not a JSON pointer: try `/{pointer}`"
            );
        }
        Ok(())
    }

    fn check_templates(&self) -> Result<()> {
        let templates = self.id_template.iter().chain(&self.endpoint_template);
        for template in templates.chain(&self.companions).chain(&self.socket_companions) {
            template.check(self.path_pattern.as_ref())?;
        }
        let alone = |globs: &[Pattern]| globs.iter().all(Pattern::is_one_per_directory);
        let has_any_socket_name = self.sockets.is_empty() && self.has_endpoints();
        for (companions, is_alone) in [
            (&self.companions, alone(&self.records)),
            (&self.socket_companions, alone(&self.sockets) && !has_any_socket_name),
        ] {
            // Otherwise the first session to die would take it from all the others.
            for companion in companions {
                let is_own = is_alone || companion.placeholders().any(|part| part != "dir");
                ensure!(
                    is_own && !companion.0.contains('/'),
                    "the companion `{}` must be a file name that contains {{stem}}, unless each glob ends in a plain name",
                    companion.0
                );
            }
        }
        Ok(())
    }

    /// Whether a record's content can give this part of its statement.
    fn reads(&self, part: &str) -> bool {
        match self.format {
            Format::Json => !if part == "pid" { &self.pid } else { &self.endpoint }.is_empty(),
            Format::Pidfile => part == "pid",
            Format::Text => {
                self.pattern.iter().any(|regex| regex.groups().any(|name| name == part))
            }
        }
    }

    fn has_endpoints(&self) -> bool {
        self.endpoint_template.is_some() || self.reads("endpoint")
    }

    /// The keys that the user gave and that can have no effect, each with the reason.
    pub fn idle_keys(&self) -> BTreeMap<&str, &'static str> {
        let has_records = !self.records.is_empty();
        let has_sockets = !self.sockets.is_empty() || (has_records && self.has_endpoints());
        let mut templates = self
            .id_template
            .iter()
            .chain(&self.endpoint_template)
            .chain(&self.companions)
            .chain(&self.socket_companions);
        let uses_group = |name: &str| {
            self.path_pattern.iter().any(|regex| regex.groups().any(|group| group == name))
        };
        let rules = [
            (
                !has_records,
                "the registry has no `records`",
                "format pattern pid endpoint start_time host comm require require_string match supported \
                starting owner_env owner_launchers companions lock_directory reap_missing fields heartbeat",
            ),
            (!has_records && self.id.is_some(), "a socket has no JSON to point into", "id"),
            (
                self.format == Format::Pidfile,
                "a pidfile holds a pid and nothing else",
                "start_time host require require_string match supported starting owner_env owner_launchers \
                reap_missing fields",
            ),
            (self.format != Format::Json, "only a JSON record has pointers", "pid start_time host"),
            (
                self.format != Format::Json && self.id.is_some(),
                "only a JSON record has pointers",
                "id",
            ),
            (
                self.format != Format::Json && !self.endpoint.is_empty(),
                "only a JSON record has pointers",
                "endpoint",
            ),
            (self.format != Format::Text, "it needs `format = \"text\"`", "pattern"),
            (
                !templates.any(|template| template.placeholders().any(uses_group)),
                "no template has one of its groups",
                "path_pattern",
            ),
            (!self.reads("pid"), "no pid is read", "start_time comm"),
            (self.owner_env.is_none(), "it needs `owner_env`", "owner_launchers starting"),
            (
                !has_sockets,
                "the registry has no sockets",
                "close_grace remove_empty_dir socket_companions reap_missing",
            ),
            (!self.remove_empty_dir, "it needs `remove_empty_dir`", "keep_dirs"),
            (self.lock_directory, "they go with the lock's directory", "companions"),
            (self.assume_local, "`assume_local` overrides it", "host"),
            (
                !self.reap,
                "`reap = false` removes nothing",
                "grace close_grace protected companions socket_companions remove_empty_dir lock_directory",
            ),
        ];
        let mut idle = BTreeMap::new();
        for (_, why, keys) in rules.into_iter().filter(|(applies, ..)| *applies) {
            for key in keys.split(' ').filter(|key| self.given.contains(*key)) {
                idle.entry(key).or_insert(why);
            }
        }
        idle
    }
}
