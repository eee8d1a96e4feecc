//! `sequence.json`: how far `seq` may have got, on disk before it gets there.
//!
//! A start after a crash or a power loss continues from there, so no number is used twice. The file
//! is overwritten in place, which still works on a full disk.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{event::FORMAT, files};

const BLOCK: u64 = 100_000;
const SIZE: usize = 127;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Reserved {
    v: u32,
    pub reserved: u64,
    /// Events were lost, and the log does not say so yet.
    pub gap: bool,
}

pub struct Reservation {
    file: Option<File>,
    path: Box<Path>,
    pub stored: Reserved,
}

impl Reservation {
    pub fn open(dir: &Path) -> Result<Self> {
        let path = dir.join("sequence.json");
        let mut content = Vec::new();
        if path.exists() {
            let read = files::open(&path).and_then(|mut file| file.read_to_end(&mut content));
            read.with_context(|| format!("cannot read {}", path.display()))?;
        }
        files::check_format(&content, &path)?;
        let stored = match content.is_empty() {
            true => Reserved::default(),
            false => serde_json::from_slice(&content)
                .with_context(|| format!("{} is damaged", path.display()))?,
        };
        Ok(Self { file: None, path: path.into(), stored })
    }

    /// Makes sure that a good many numbers after `seq` are reserved.
    pub fn renew(&mut self, seq: u64, gap: bool) -> io::Result<()> {
        let enough = self.stored.reserved >= seq + BLOCK / 2;
        self.write(if enough { self.stored.reserved } else { seq + BLOCK }, gap)
    }

    pub fn write(&mut self, reserved: u64, gap: bool) -> io::Result<()> {
        let stored = Reserved { v: FORMAT, reserved, gap };
        if stored == self.stored {
            return Ok(());
        }
        let (file, is_new) = match self.file.take() {
            Some(file) => (file, false),
            None => (files::open(&self.path)?, true),
        };
        file.write_all_at(format!("{:SIZE$}\n", serde_json::to_string(&stored)?).as_bytes(), 0)?;
        file.sync_data()?;
        if let Some(dir) = self.path.parent().filter(|_| is_new) {
            File::open(dir)?.sync_all()?;
        }
        (self.file, self.stored) = (Some(file), stored);
        Ok(())
    }
}
