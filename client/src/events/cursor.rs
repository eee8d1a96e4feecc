//! The file of `--cursor`: the number of the last event that was dealt with.

use std::{
    fs::{File, TryLockError},
    io::Read,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};

use crate::{Failure, usage};

/// More than any number takes.
const SIZE_LIMIT: u64 = 64;

pub struct Cursor {
    path: PathBuf,
    /// Locked, so that two readers do not share it. For that it is written in place.
    file: File,
    /// `None` while the file is empty.
    pub seq: Option<u64>,
}

impl Cursor {
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let unusable = || format!("cannot use the cursor {}", path.display());
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        let file = options.open(path).with_context(unusable).map_err(usage)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Err(anyhow!("another process is using it")),
            locked => locked.map_err(Into::into),
        }
        .with_context(unusable)?;
        let seq = read(&file).with_context(unusable).map_err(usage)?;
        Ok(Self { path: path.to_owned(), file, seq })
    }

    pub fn move_to(&mut self, seq: u64) -> Result<()> {
        let earlier = self.seq.replace(seq);
        let write = || {
            // Padded, so that no crash leaves the end of a longer number behind it.
            let length = self.file.metadata()?.len() as usize;
            let text = format!("{seq:<width$}\n", width = length.saturating_sub(1));
            self.file.write_all_at(text.as_bytes(), 0)?;
            // After a power loss, an older number only repeats events. An empty file would skip them.
            if earlier.is_none() { self.file.sync_all() } else { Ok(()) }
        };
        let written = if earlier == Some(seq) { Ok(()) } else { write() };
        written.with_context(|| format!("cannot write the cursor {}", self.path.display()))
    }
}

fn read(file: &File) -> Result<Option<u64>> {
    const NOT_A_CURSOR: &str = "it holds something other than an event's number";
    let text = std::io::read_to_string(file.take(SIZE_LIMIT + 1)).context(NOT_A_CURSOR)?;
    anyhow::ensure!(text.len() as u64 <= SIZE_LIMIT, NOT_A_CURSOR);
    let text = text.trim_start_matches('\u{feff}').trim();
    (!text.is_empty()).then(|| text.parse()).transpose().ok().context(NOT_A_CURSOR)
}
