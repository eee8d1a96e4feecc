//! What the files of the state directory have in common.

use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::event::FORMAT;

pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Writes all of `line` or none of it.
pub fn append(file: &File, length: &mut u64, line: &str) -> io::Result<()> {
    if let Err(error) = file.write_all_at(line.as_bytes(), *length) {
        file.set_len(*length)?;
        return Err(error);
    }
    *length += line.len() as u64;
    Ok(())
}

/// Refuses a line from a later release, whatever else has changed in it.
pub fn check_format(line: &[u8], path: &Path) -> Result<()> {
    #[derive(Deserialize)]
    struct Versioned {
        v: u64,
    }
    let version = serde_json::from_slice(line).map_or(0, |line: Versioned| line.v);
    ensure!(
        version <= FORMAT.into(),
        "{} has format version {version}, and this presenced reads only version {FORMAT}: upgrade it",
        path.display()
    );
    Ok(())
}
