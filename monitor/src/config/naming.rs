//! What a registry's keys make of a file's path: the session's id, its endpoint, the companion files
//! that are removed with it, and whether a file or a directory must stay.
//!
//! The record parser and the workers call these methods. None of them touches the filesystem.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use arcstr::ArcStr;

use super::{
    Registry, Role,
    template::{NameGlob, Template, find_group},
};

impl Registry {
    /// Returns the id of a session whose record gives none, or that has only a socket.
    pub fn id_at(&self, path: &Path) -> ArcStr {
        if let Some(template) = &self.id_template
            && let Some(id) = template.expand(path, self.path_pattern.as_ref())
        {
            return id.to_string_lossy().into();
        }
        // Only letters make an extension. The `.0` of `nvim.77.0` tells one session from another.
        let has_extension = path.extension().is_some_and(|suffix| {
            !suffix.is_empty() && suffix.as_encoded_bytes().iter().all(u8::is_ascii_alphabetic)
        });
        let id = if has_extension { path.file_stem() } else { path.file_name() };
        id.unwrap_or_default().to_string_lossy().into()
    }

    /// Returns the endpoint that the registry's template gives to a record that names none.
    pub fn endpoint_at(&self, record: &Path) -> Option<PathBuf> {
        self.path_beside(record, self.endpoint_template.as_ref()?)
    }

    /// Returns the file that this record's owner keeps locked.
    pub fn owner_lock_at(&self, record: &Path) -> Option<PathBuf> {
        self.path_beside(record, self.owner_lock.as_ref()?)
    }

    /// Returns the file whose changes are this record's heartbeat, if that is not the record itself.
    pub fn heartbeat_file_at(&self, record: &Path) -> Option<PathBuf> {
        self.path_beside(record, self.heartbeat_file.as_ref()?)
    }

    /// Expands a template for a path, which may be relative to the record's directory.
    fn path_beside(&self, record: &Path, template: &Template) -> Option<PathBuf> {
        let name = template.expand(record, self.path_pattern.as_ref())?;
        Some(record.parent()?.join(name).components().collect())
    }

    /// Returns the text of the group `pid` of `path_pattern`.
    pub fn pid_at<'a>(&self, record: &'a Path) -> Option<&'a str> {
        str::from_utf8(find_group(record, self.path_pattern.as_ref(), "pid")?.as_bytes()).ok()
    }

    /// Returns this record's or socket's companions that have a fixed name. Globs are left out.
    pub fn companions_of(&self, file: &Path, role: Role) -> impl Iterator<Item = PathBuf> {
        let templates = self.companion_templates(file, role).filter(|it| !it.is_glob());
        templates.filter_map(|template| self.companion_path(file, template))
    }

    /// Returns the globs for the names of this record's or socket's other companions.
    pub fn companion_globs_of(&self, file: &Path, role: Role) -> impl Iterator<Item = NameGlob> {
        let templates = self.companion_templates(file, role).filter(|it| it.is_glob());
        templates.filter_map(|template| template.expand_glob(file, self.path_pattern.as_ref()))
    }

    /// Whether this record or socket has a companion of this name in its directory.
    pub fn has_companion_named(&self, file: &Path, role: Role, name: &OsStr) -> bool {
        if file.file_name() == Some(name) {
            return false;
        }
        self.companions_of(file, role).any(|companion| companion.file_name() == Some(name))
            || self.companion_globs_of(file, role).any(|glob| glob.matches(name))
    }

    /// Returns the templates whose companion belongs to `file` alone. Any other template names a file
    /// that the directory's other sessions share, and they may be alive.
    fn companion_templates(&self, file: &Path, role: Role) -> impl Iterator<Item = &Template> {
        let templates = match role {
            Role::Record => &self.companions,
            Role::Socket => &self.socket_companions,
        };
        templates.iter().filter(move |template| {
            self.has_one_per_directory(role)
                || template.uses_file_name(file, self.path_pattern.as_ref())
        })
    }

    /// Returns `None` unless the template names another file in the same directory.
    fn companion_path(&self, file: &Path, template: &Template) -> Option<PathBuf> {
        let name = template.expand(file, self.path_pattern.as_ref())?;
        // A group of `path_pattern` can contain a slash, which would lead to another directory.
        if Path::new(&name).file_name() != Some(&name) {
            return None;
        }
        let companion = file.with_file_name(name);
        if companion == file { None } else { Some(companion) }
    }

    /// Whether `protected` covers the session with this id, whose file is at `path`.
    pub fn protects(&self, id: &str, path: &Path) -> bool {
        if self.protected.is_empty() {
            return false;
        }
        if self.protected.contains(id) {
            return true;
        }
        // Where the id is the file's whole name, the glob may have been written for its stem.
        path.file_name().is_some_and(|name| name == id)
            && path.file_stem().is_some_and(|stem| self.protected.contains(stem))
    }

    /// Whether this socket's directory is removed too, if the socket's removal empties it.
    pub fn removes_directory_of(&self, socket: &Path) -> bool {
        let Some(dir_name) = socket.parent().and_then(Path::file_name) else { return false };
        if !self.remove_empty_dir || self.keep_dirs.contains(dir_name) {
            return false;
        }
        let path = socket.as_os_str().as_encoded_bytes();
        self.remove_dir_pattern.as_ref().is_none_or(|pattern| pattern.0.is_match(path))
    }
}
