//! `sequence.json`: how far `seq` may have got, on disk before it gets there.
//!
//! A start after a crash or a power loss continues from there, so no number is used twice. The file
//! is overwritten in place, which still works on a full disk.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{event::FORMAT, files};
use crate::sys::dir::is_named;

const BLOCK: u64 = 100_000;
const SIZE: usize = 127;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Reserved {
    v: u32,
    pub reserved: u64,
    /// Events were lost, and the log does not say so yet.
    pub gap: bool,
    /// The log's last event at the last clean stop.
    #[serde(default)]
    pub logged: u64,
}

/// It has a lock of its own, so that the journal's is not held while it is synced.
pub struct Reservation {
    path: PathBuf,
    disk: Mutex<(Option<File>, Reserved)>,
    /// 0 while the file is not known to be there.
    limit: AtomicU64,
}

impl Reservation {
    pub fn open(dir: &Path) -> Result<(Self, Reserved)> {
        let path = dir.join("sequence.json");
        let content = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        files::check_format(&content, &path)?;
        let stored = match content.is_empty() {
            true => Reserved::default(),
            false => serde_json::from_slice(&content)
                .with_context(|| format!("{} is damaged", path.display()))?,
        };
        files::check_seq(stored.reserved, "reserved", &path)?;
        Ok((Self { path, disk: Mutex::new((None, stored)), limit: AtomicU64::new(0) }, stored))
    }

    /// Waits for the disk only if `seq` is not reserved yet.
    pub fn cover(&self, seq: u64) -> io::Result<()> {
        if seq <= self.limit.load(Relaxed) { Ok(()) } else { self.extend(seq) }
    }

    /// Makes sure that a good many numbers after `seq` are reserved.
    pub fn extend(&self, seq: u64) -> io::Result<()> {
        self.update(|stored| {
            if stored.reserved < seq + BLOCK / 2 {
                stored.reserved = seq + BLOCK;
            }
        })
    }

    /// If the file has been deleted or emptied, the next update makes it again.
    pub fn inspect(&self) {
        // Whoever has the lock is writing it.
        let Some(mut disk) = self.disk.try_lock() else { return };
        let is_whole = |file: &File| file.metadata().is_ok_and(|file| file.len() > 0);
        if disk.0.take_if(|file| !(is_named(&*file, &self.path) && is_whole(file))).is_some() {
            self.limit.store(0, Relaxed);
        }
    }

    pub fn update(&self, change: impl FnOnce(&mut Reserved)) -> io::Result<()> {
        let (file, stored) = &mut *self.disk.lock();
        let mut wanted = Reserved { v: FORMAT, ..*stored };
        change(&mut wanted);
        if wanted == *stored && file.is_some() {
            return Ok(());
        }
        let is_new = file.is_none();
        let open = || {
            File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.path)
        };
        let opened = file.take().map_or_else(open, Ok)?;
        let line = format!("{:SIZE$}\n", serde_json::to_string(&wanted)?);
        opened.write_all_at(line.as_bytes(), 0)?;
        opened.sync_data()?;
        if let Some(dir) = self.path.parent().filter(|_| is_new) {
            File::open(dir)?.sync_all()?;
        }
        (*file, *stored) = (Some(opened), wanted);
        self.limit.store(wanted.reserved, Relaxed);
        Ok(())
    }
}
