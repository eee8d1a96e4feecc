//! The checks of `presenced doctor` that try each registry against the files that are there now.
//!
//! They look for mistakes that loading the configuration cannot show, such as a glob that matches
//! nothing, or a pointer that no record has.
//!
//! A *registry* is one configured set of globs, with the rules for reading the files that they
//! match. A *record* is such a file, in which a program announces itself. A *pointer* is a JSON
//! pointer that picks a field out of a record.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use presenced_api::text::{Escaped, as_path, shown};
use presenced_core::{NamedHost, SessionInfo, is_any_hosts_name};

use super::Findings;
use crate::{
    cli::{
        inspect::{Inspection, may_show},
        watchdog::WatchedThread,
    },
    config::{PRESETS, Registry, Role, pattern::Pattern},
    registry::{content::FileError, inventory::Inventory, provenance, start_time},
    sys::dir::Dir,
};

/// How many files or ids one finding names.
const EXAMPLES: usize = 5;

pub fn check(registries: &[Arc<Registry>], findings: &mut Findings) {
    let mut may_watch_something = false;
    for registry in registries {
        let subject = format!("registry {}", registry.name);
        check_unused_keys(registry, &subject, findings);
        if let Some(names) = &registry.processes {
            may_watch_something = true;
            let names = Escaped(&names.written.join(", ")).to_string();
            let which = if registry.has_files() { "include" } else { "are" };
            findings.ok(&subject, format!("its sessions {which} the processes named {names}"));
        }
        if !registry.has_files() {
            continue;
        }
        let registry = registry.clone();
        match WatchedThread::spawn(|progress| check_files(registry, progress)).wait() {
            Some(Ok(report)) => {
                may_watch_something |= report.watches_something;
                findings.append(report.findings);
            }
            Some(Err(error)) => {
                may_watch_something = true;
                let remedy = "raise the sysctl fs.inotify.max_user_instances";
                findings.fail(subject, format!("inotify: {error}"), remedy);
            }
            None => {
                may_watch_something = true;
                let remedy = "repair or unmount that filesystem";
                findings.fail(subject, "its filesystem is not answering", remedy);
            }
        }
    }
    if !may_watch_something {
        let remedy =
            "run `presenced discover`, which prints a configuration for what there is on this host";
        findings.warn("configuration", "nothing that it watches exists", remedy);
    }
}

fn check_unused_keys(registry: &Registry, subject: &str, findings: &mut Findings) {
    for (key, reason) in registry.unused_keys() {
        findings.warn(subject, format!("`{key}` has no effect: {reason}"), "remove the key");
    }
    for group in registry.unused_groups() {
        let remedy = "name it `pid`, `start_time`, `endpoint`, `host` or `id` if it is that, or use it in `fields`";
        findings.warn(subject, format!("the group `{group}` of `pattern` has no effect"), remedy);
    }
}

/// What the checks of one registry's files found.
struct Report {
    findings: Findings,
    /// The registry has a file, or a directory that the user named exists.
    watches_something: bool,
}

/// Lists and reads the registry's files, which hangs if their filesystem does.
fn check_files(registry: Arc<Registry>, progress: &dyn Fn()) -> rustix::io::Result<Report> {
    let inventory = Inventory::take(registry.clone(), progress)?;
    let mut files = Vec::new();
    for (path, &(uid, role)) in &inventory.files {
        if may_show(uid) {
            progress();
            files.push(File { path, uid, inspection: Inspection::of(&registry, path, uid, role) });
        }
    }
    let mut checks = Checks {
        registry: &registry,
        subject: format!("registry {}", registry.name),
        inventory: &inventory,
        files: &files,
        findings: Findings::default(),
    };
    checks.check_globs();
    checks.check_unreadable_files();
    checks.check_versions();
    checks.check_start_times();
    checks.check_shared_ids();
    checks.check_pointers();
    checks.check_endpoint_template();
    checks.check_hosts();
    checks.list_files_in_lock_directories();
    checks.check_obstacles();
    checks.check_network_filesystems();
    let has_directory = registry.has_own_globs() && !inventory.globs_with_directory.is_empty();
    Ok(Report { findings: checks.findings, watches_something: has_directory || !files.is_empty() })
}

/// Formats the first few items, each on a new line.
fn list_examples(items: &[String]) -> String {
    let mut text = String::new();
    for item in items.iter().take(EXAMPLES) {
        text.push('\n');
        text.push_str(item);
    }
    if items.len() > EXAMPLES {
        text.push_str(&format!("\nand {} more", items.len() - EXAMPLES));
    }
    text
}

/// One of the registry's files, as it was read.
struct File<'a> {
    path: &'a Path,
    uid: u32,
    inspection: Inspection,
}

/// The checks of one registry's files. Each method adds to `findings`.
struct Checks<'a> {
    registry: &'a Registry,
    subject: String,
    inventory: &'a Inventory,
    files: &'a [File<'a>],
    findings: Findings,
}

impl<'a> Checks<'a> {
    fn ok(&mut self, finding: impl ToString) {
        self.findings.ok(&self.subject, finding);
    }

    fn warn(&mut self, finding: impl ToString, remedy: &'static str) {
        self.findings.warn(&self.subject, finding, remedy);
    }

    /// Returns the files that could be read as records.
    fn records(&self) -> Vec<(&'a Path, &'a SessionInfo)> {
        let mut records = Vec::new();
        for file in self.files {
            if let Inspection::Record(info, _) = &file.inspection {
                records.push((file.path, info));
            }
        }
        records
    }

    fn check_globs(&mut self) {
        for (index, (role, glob)) in self.registry.patterns().enumerate() {
            let mut matches = 0;
            let mut sessions = 0;
            for file in self.files {
                if self.inventory.plan.pattern_matches(index, file.path) {
                    matches += 1;
                    sessions += usize::from(file.inspection.is_session());
                }
            }
            if matches == 0 {
                self.report_empty_glob(index, role, glob);
            } else if sessions == 0 {
                self.warn(
                    format!("{glob} matches {matches}, but none can be read as a session"),
                    "check `format`, the pointers, `require` and `match`, unless no session is running",
                );
            } else if sessions == matches {
                self.ok(format!("{glob} matches {matches}"));
            } else {
                self.ok(format!(
                    "{glob} matches {matches}, of which {sessions} can be read as sessions"
                ));
            }
        }
        if self.files.is_empty() && !self.registry.has_own_globs() {
            self.ok("its program has no files here now");
        }
    }

    fn report_empty_glob(&mut self, index: usize, role: Role, glob: &Pattern) {
        // A preset lists every path that its program may use, so its globs often match nothing. That
        // is also so if the user has copied one.
        let key = if role == Role::Record { "records" } else { "sockets" };
        let quoted = format!("\"{glob}\"");
        if !self.registry.written_keys.contains(key)
            || PRESETS.iter().any(|preset| preset.keys().contains(&quoted))
        {
            return;
        }
        if self.inventory.globs_with_directory.contains(&index) {
            self.warn(
                format!("{glob} matches nothing, though its directory exists"),
                "check the glob, unless no session is running",
            );
        } else {
            self.warn(
                format!("{glob} matches nothing: there is no such directory"),
                "check the path, unless the tool has not run yet",
            );
        }
    }

    /// Returns a line for each file that is unreadable with an error of the wanted kind.
    fn errors(&self, is_wanted: fn(&FileError) -> bool) -> Vec<String> {
        let mut lines = Vec::new();
        for file in self.files {
            if let Inspection::Unreadable(error) = &file.inspection
                && is_wanted(error)
            {
                lines.push(format!("{}: {error}", shown(file.path)));
            }
        }
        lines
    }

    fn check_unreadable_files(&mut self) {
        // A wrong start time and a later version have findings of their own.
        let unreadable = self
            .errors(|error| !matches!(error, FileError::StartTime(..) | FileError::Unsupported(_)));
        if !unreadable.is_empty() {
            let examples = list_examples(&unreadable);
            self.warn(
                format!("{} unreadable, and so left alone:{examples}", unreadable.len()),
                "correct `format` or the pointers, or `exclude` files that are not sessions",
            );
        }
    }

    fn check_versions(&mut self) {
        let unknown = self.errors(|error| matches!(error, FileError::Unsupported(_)));
        if !unknown.is_empty() {
            let examples = list_examples(&unknown);
            self.warn(
                format!("{} of an unknown version, and so left alone:{examples}", unknown.len()),
                "upgrade presenced, or add the value to `supported` if the other fields still mean the same",
            );
        }
    }

    /// A wrong start time is a mistake in the configuration, so it is a failure and not a warning.
    fn check_start_times(&mut self) {
        let mut wrong = Vec::new();
        let mut suspect = Vec::new();
        for file in self.files {
            match &file.inspection {
                Inspection::Unreadable(error @ FileError::StartTime(..)) => {
                    wrong.push(format!("{}: {error}", shown(file.path)));
                }
                Inspection::Record(info, _)
                    if info.start_time.is_some_and(start_time::may_be_wall_clock_time) =>
                {
                    suspect.push(shown(file.path));
                }
                _ => {}
            }
        }
        let remedy = "point `start_time` at field 22 of /proc/PID/stat, or remove it";
        if !wrong.is_empty() {
            let examples = list_examples(&wrong);
            let finding = format!("`start_time` makes {} unreadable:{examples}", wrong.len());
            self.findings.fail(&self.subject, finding, remedy);
        }
        if !suspect.is_empty() {
            let examples = list_examples(&suspect);
            self.warn(format!("`start_time` may be a Unix time in:{examples}"), remedy);
        }
    }

    fn check_shared_ids(&mut self) {
        // With `processes`, one program can have several records with one id, and is still one session.
        if self.registry.processes.is_some() {
            return;
        }
        let mut paths_by_id = BTreeMap::<_, Vec<_>>::new();
        for file in self.files {
            let id = match &file.inspection {
                Inspection::Record(info, _) => &info.id,
                // A socket is a session by itself only in a registry that has no records.
                Inspection::Socket { id, .. } if self.registry.records.is_empty() => id,
                _ => continue,
            };
            paths_by_id.entry((id, file.uid)).or_default().push(shown(file.path));
        }
        paths_by_id.retain(|_, paths| paths.len() > 1);
        for ((id, _), paths) in paths_by_id.into_iter().take(EXAMPLES) {
            let examples = list_examples(&paths);
            self.warn(
                format!("the id `{}` is shared by {} paths:{examples}", Escaped(id), paths.len()),
                "unless they are one session, set `id` to what differs: \"{name}\", \"{dir}\" or a group of `path_pattern`",
            );
        }
    }

    /// Warns of a pointer that no record has. The monitor cannot treat that as an error, since a
    /// record may leave out any of these fields.
    fn check_pointers(&mut self) {
        let mut contents = Vec::new();
        for file in self.files {
            if let Inspection::Record(_, content) = &file.inspection {
                contents.push(content);
            }
        }
        if contents.is_empty() {
            return;
        }
        let already_reported = self.registry.unused_keys();
        for (key, pointer) in optional_pointers(self.registry) {
            if self.registry.written_keys.contains(key)
                && !already_reported.contains_key(key)
                && contents.iter().all(|content| content.pointer(pointer).is_none())
            {
                let finding = format!("`{key}` has no effect: no record has `{pointer}`");
                self.warn(finding, "check the pointer against a record");
            }
        }
    }

    /// One missing socket is normal. If every record's is missing, the template is probably wrong.
    fn check_endpoint_template(&mut self) {
        if self.registry.endpoint_template.is_none() {
            return;
        }
        let records = self.records();
        let Some((example, info)) = records.first() else { return };
        let has_socket = |info: &SessionInfo| {
            info.endpoint.as_ref().is_some_and(|path| as_path(path).symlink_metadata().is_ok())
        };
        if records.iter().any(|(_, info)| has_socket(info)) {
            return;
        }
        let endpoint = match &info.endpoint {
            Some(path) => shown(as_path(path)),
            None => "nothing".to_owned(),
        };
        self.warn(
            format!("no record's `endpoint` exists: for {}, it is {endpoint}", shown(example)),
            "check the template, or a record may go while its socket serves",
        );
    }

    fn check_hosts(&mut self) {
        let records = self.records();
        let aliases = self.likely_aliases();
        if !aliases.is_empty() {
            let aliases = toml::Value::from(Vec::from_iter(aliases)).to_string();
            self.warn(
                format!("some records name what may be this host, and stay indeterminate without `host_aliases = {}`", Escaped(&aliases)),
                "add that key, unless another host writes there under the same name",
            );
        } else if !records.is_empty()
            && records.iter().all(|(_, info)| info.host == NamedHost::Other)
        {
            let finding = "every record names another host, so all stay indeterminate";
            self.warn(finding, "set `assume_local` if only this host writes there");
        }
    }

    /// Returns the other hosts' names that are any host's own, or are ours with or without a domain.
    fn likely_aliases(&self) -> BTreeSet<&'a str> {
        let ours = provenance::host_name();
        let is_short_for = |short: &str, full: &str| {
            full.split_once('.').is_some_and(|(label, _)| label.eq_ignore_ascii_case(short))
        };
        let mut names = BTreeSet::new();
        for file in self.files {
            if let Inspection::Record(info, content) = &file.inspection
                && info.host == NamedHost::Other
                && let Some(pointer) = &self.registry.host
                && let Some(name) = content.pointer(pointer).and_then(|name| name.as_str())
                && !name.eq_ignore_ascii_case(&ours)
                && !self.registry.host_aliases.iter().any(|alias| alias == name)
                && (is_any_hosts_name(name)
                    || is_short_for(name, &ours)
                    || is_short_for(&ours, name))
                && names.len() < EXAMPLES
            {
                names.insert(name);
            }
        }
        names
    }

    /// Shows the user what else would be deleted with each lock directory.
    fn list_files_in_lock_directories(&mut self) {
        if !self.registry.lock_directory || !self.registry.reap {
            return;
        }
        let mut other_files = Vec::new();
        for (record, _) in self.records() {
            let Some(Ok(entries)) = record.parent().map(Path::read_dir) else { continue };
            for entry in entries.flatten() {
                let path = entry.path();
                if path != record {
                    other_files.push(shown(&path));
                }
            }
        }
        if !other_files.is_empty() {
            let examples = list_examples(&other_files);
            self.ok(format!("these are in lock directories, and can go with them:{examples}"));
        }
    }

    fn check_obstacles(&mut self) {
        for (path, error) in &self.inventory.obstacles {
            let finding = format!("{}: {error}", shown(path));
            self.warn(finding, "let the monitor read it, or narrow the glob");
        }
    }

    /// Warns of the first file that another host may have written, with no way to tell.
    fn check_network_filesystems(&mut self) {
        if self.registry.assume_local {
            return;
        }
        for file in self.files {
            if let Inspection::Record(info, _) = &file.inspection
                && info.host != NamedHost::Unnamed
            {
                continue;
            }
            if Dir::containing(file.path).is_ok_and(|(dir, _)| dir.is_remote() == Ok(true)) {
                let path = shown(file.path);
                self.warn(
                    format!("{path} is on a filesystem that may be shared, so it stays indeterminate"),
                    "set `host` if its records name one, or `assume_local` if only this host writes there",
                );
                return;
            }
        }
    }
}

/// Returns the registry's pointers to fields that a record may leave out, each with its key.
fn optional_pointers(registry: &Registry) -> Vec<(&'static str, &String)> {
    let mut pointers = Vec::new();
    for (key, pointer) in [
        ("id", &registry.id),
        ("start_time", &registry.start_time),
        ("host", &registry.host),
        ("machine_id", &registry.machine_id),
        ("boot_id", &registry.boot_id),
        ("pid_namespace", &registry.pid_namespace),
    ] {
        if let Some(pointer) = pointer {
            pointers.push((key, pointer));
        }
    }
    pointers.push(("pid", &registry.pid));
    pointers.push(("endpoint", &registry.endpoint));
    pointers.extend(registry.fields.values().map(|pointer| ("fields", pointer)));
    pointers.extend(registry.matches.keys().map(|pointer| ("match", pointer)));
    pointers.extend(registry.supported.keys().map(|pointer| ("supported", pointer)));
    pointers
}
