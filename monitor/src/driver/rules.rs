//! Answers the engine's questions about a registry's configuration: which paths it covers, which
//! files go together, and what may be removed.
//!
//! The engine makes the decisions, but knows nothing of globs or templates, and has paths only as
//! bytes. So it asks through the `Rules` trait, which this file implements.

use arcstr::ArcStr;
use presenced_api::text::digest;
use presenced_core::{FilePath, KeepReason, Policy, Role, Rules, SessionInfo};

use crate::{
    config::{Format, Registry},
    evidence::HOST,
    pool::WatchConfig,
    registry::hidden,
    sys::{as_path, file_path},
};

pub struct RegistryRules {
    pub config: WatchConfig,
    /// The registry's `users` has the engine's user, or is not set.
    pub covers_user: bool,
    pub dry_run: bool,
    pub is_one_pass: bool,
}

impl RegistryRules {
    fn registry(&self) -> &Registry {
        &self.config.plan.registry
    }

    /// Returns why nothing at all may be removed, if that is so.
    fn ban(&self) -> Option<KeepReason> {
        if !self.registry().reap || !self.covers_user {
            Some(KeepReason::ObserveOnly)
        } else if self.dry_run {
            Some(KeepReason::DryRun)
        } else if HOST.is_too_old {
            Some(KeepReason::OldKernel)
        } else {
            None
        }
    }
}

impl Rules for RegistryRules {
    fn role_of(&self, path: &[u8]) -> Option<Role> {
        if self.covers_user { self.config.plan.role_of(as_path(path)) } else { None }
    }

    fn has_globs(&self, role: Role) -> bool {
        match role {
            Role::Record => !self.registry().records.is_empty(),
            Role::Socket => !self.registry().sockets.is_empty(),
        }
    }

    fn is_excluded(&self, path: &[u8]) -> bool {
        as_path(path).file_name().is_some_and(|name| self.config.plan.excludes(name))
    }

    fn is_in_other_registry(&self, path: &[u8]) -> bool {
        self.registry().other_registries_globs.iter().any(|glob| glob.may_match(as_path(path)))
    }

    fn path_before_hiding(&self, path: &[u8]) -> Option<FilePath> {
        let path = as_path(path);
        if hidden::is_hidden(path) { Some(file_path(&hidden::original_of(path))) } else { None }
    }

    fn id_of_socket(&self, path: &[u8]) -> ArcStr {
        self.registry().id_at(as_path(path))
    }

    fn companions_of(&self, role: Role, path: &[u8]) -> Vec<FilePath> {
        self.registry().companions_of(as_path(path), role).map(|path| file_path(&path)).collect()
    }

    fn companion_glob_prefixes(&self, role: Role, path: &[u8]) -> Vec<FilePath> {
        let path = as_path(path);
        let globs = self.registry().companion_globs_of(path, role);
        globs.map(|glob| file_path(&path.with_file_name(glob.prefix))).collect()
    }

    fn matches_companion_glob(&self, role: Role, path: &[u8], companion: &[u8]) -> bool {
        let path = as_path(path);
        let companion = as_path(companion);
        let Some(name) = companion.file_name() else { return false };
        path != companion
            && path.parent() == companion.parent()
            && self.registry().companion_globs_of(path, role).any(|glob| glob.matches(name))
    }

    fn policy(&self, info: &SessionInfo, path: &[u8]) -> Policy {
        let registry = self.registry();
        let endpoint = info.endpoint.as_deref().map(as_path);
        Policy {
            ban: self.ban(),
            old_kernel: HOST.is_too_old,
            protected: registry.protects(&info.id, as_path(path)),
            grace: registry.grace.0,
            close_grace: registry.close_grace.0,
            stuck_after: self.config.settings.stuck_after,
            // The engine needs to know only that owners are found by a variable, and not by which.
            owner_env: registry.owner_env.is_some(),
            reap_missing: registry.reap_missing,
            remove_empty_dir: endpoint.is_some_and(|socket| registry.removes_directory_of(socket)),
            // Scripts read such a record to signal its process, so it stays while that runs.
            is_pidfile: registry.format != Format::Json || registry.lock_directory,
            lock_directory: registry.lock_directory,
            assume_local: registry.assume_local,
            containers: registry.containers,
            record_may_be_link: registry.format == Format::Text,
            has_state_directory: !self.is_one_pass,
        }
    }

    fn process_patterns(&self) -> Option<u64> {
        let registry = self.registry();
        let names = registry.processes.as_ref()?.written.iter().map(String::as_str);
        let commands = [&registry.command, &registry.exclude_command]
            .map(|command| command.as_ref().map_or("", |command| command.0.as_str()));
        let patterns = names.chain(commands).map(str::as_bytes);
        if self.covers_user { Some(digest(&Vec::from_iter(patterns))) } else { None }
    }
}
