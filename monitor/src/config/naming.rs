//! What a file's path says of its session: its id, its endpoint, and the files that go with it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{Format, Registry, template::Template};

impl Registry {
    /// Tells the templates in `id` and `endpoint` from pointers.
    pub(super) fn take_templates(&mut self) {
        let has_placeholder = |text: &str| Template(text.to_owned()).placeholders().count() > 0;
        self.id_template = self.id.take_if(|id| has_placeholder(id)).map(Template);
        let (endpoint, is_json) = (&self.endpoint, self.format == Format::Json);
        let is_template = has_placeholder(endpoint)
            || match endpoint.strip_prefix('/') {
                // No socket is right in `/`, so that is a pointer, such as the default.
                Some(rest) => !is_json && rest.contains('/'),
                // A bare word is likelier a pointer that lacks its `/`.
                None if is_json => endpoint.contains('.'),
                None => !endpoint.is_empty(),
            };
        self.endpoint_template = is_template.then(|| Template(std::mem::take(&mut self.endpoint)));
    }

    /// The id of a session whose record gives none.
    pub fn id_at(&self, path: &Path) -> Arc<str> {
        let id =
            self.id_template.as_ref().and_then(|id| id.expand(path, self.path_pattern.as_ref()));
        // The `.0` of `nvim.77.0` is no extension: it tells one session from another.
        let has_extension = path.extension().is_some_and(|suffix| {
            !suffix.is_empty() && suffix.as_encoded_bytes().iter().all(u8::is_ascii_alphabetic)
        });
        let default = if has_extension { path.file_stem() } else { path.file_name() };
        id.as_deref().or(default).unwrap_or_default().to_string_lossy().into()
    }

    /// The endpoint of a record that gives none.
    pub fn endpoint_at(&self, record: &Path) -> Option<PathBuf> {
        let name = self.endpoint_template.as_ref()?.expand(record, self.path_pattern.as_ref())?;
        Some(record.parent()?.join(name).components().collect())
    }

    pub fn companions_of(&self, record: &Path) -> impl Iterator<Item = PathBuf> {
        self.beside(record, &self.companions)
    }

    pub fn socket_companions_of(&self, socket: &Path) -> impl Iterator<Item = PathBuf> {
        self.beside(socket, &self.socket_companions)
    }

    fn beside(&self, file: &Path, names: &[Template]) -> impl Iterator<Item = PathBuf> {
        let names = names.iter().filter_map(|name| name.expand(file, self.path_pattern.as_ref()));
        // A group of `path_pattern` can span directories.
        let names = names.filter(|name| Path::new(name).file_name() == Some(name));
        names.map(|name| file.with_file_name(name)).filter(move |companion| companion != file)
    }

    /// A file's stem counts too where it has no other id, as that is what a glob may have been written for.
    pub fn protects(&self, id: &str, path: &Path) -> bool {
        let stem = || path.file_stem().filter(|_| path.file_name().is_some_and(|name| name == id));
        !self.protected.is_empty()
            && (self.protected.contains(id)
                || stem().is_some_and(|stem| self.protected.contains(stem)))
    }

    pub fn removes_directory_of(&self, socket: &Path) -> bool {
        let name = socket.parent().and_then(Path::file_name);
        self.remove_empty_dir && name.is_some_and(|name| !self.keep_dirs.contains(name))
    }
}
