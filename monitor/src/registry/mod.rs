//! From files to claims: which files a registry covers, and what each one says.

pub mod pattern;
pub mod record;
pub mod tree;

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use crate::config::Registry;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Role {
    Record,
    Socket,
}

impl Registry {
    /// Records first, so that a socket is not taken for a stray while its record waits to be read.
    pub fn patterns(&self) -> impl Iterator<Item = (Role, &pattern::Pattern)> {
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
}
