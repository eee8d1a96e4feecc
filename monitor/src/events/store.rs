//! The state directory. No failure to write it stops the monitor: it opens a gap.

use std::{
    fs::{DirBuilder, File, Permissions, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};

use super::{Row, log::Log, reservation::Reservation, state::StateFile, table::Table};
use crate::sys::identity::own_uid;

pub struct Store {
    pub log: Log,
    pub reservation: Reservation,
    state: StateFile,
    pub size_limit: u64,
    _lock: File,
}

impl Store {
    /// Fills `table`, and returns the number that `seq` continues from.
    pub fn open(dir: &Path, size_limit: u64, table: &mut Table) -> Result<(Self, u64)> {
        let lock = lock(dir)
            .with_context(|| format!("cannot use the state directory {}", dir.display()))?;
        let (mut log, mut reservation) = (Log::open(dir)?, Reservation::open(dir)?);
        let (state, last_event) = StateFile::open(dir, table)?;
        let generations = table.rows().map(|row| row.session.generation);
        let numbers = [
            log.last_seq,
            reservation.stored.reserved,
            last_event.as_ref().map_or(0, |(seq, _)| *seq),
        ];
        let seq = generations.chain(numbers).max().unwrap_or(0);
        let unlogged = last_event.filter(|(seq, _)| *seq > log.last_seq && !log.is_absent());
        if let Some((seq, line)) = unlogged {
            reservation.stored.gap |= log.append(seq, &line, size_limit).is_err();
        }
        let mut store = Self { log, reservation, state, size_limit, _lock: lock };
        if let Err(error) = store.catch_up(table) {
            log::warn!("cannot write to {}: {error}", dir.display());
        }
        Ok((store, seq))
    }

    /// Stores an event, with the change that it reports. Unless both are stored, the log has neither.
    pub fn append(&mut self, seq: u64, line: &str, row: Option<&Row>) -> io::Result<()> {
        if let Some(row) = row {
            self.state.append(row, Some(line))?;
        }
        self.log.append(seq, line, self.size_limit)
    }

    /// Stores a change that is no event. If that fails, the next `catch_up` makes up for it.
    pub fn remember(&mut self, row: &Row) {
        let _ = self.state.append(row, None);
    }

    pub fn skip(&mut self) {
        self.state.fall_behind();
    }

    /// Rewrites the sessions if they are behind or mostly out of date.
    pub fn catch_up(&mut self, table: &Table) -> io::Result<()> {
        if self.state.is_current() && !self.state.is_bloated(table) {
            return Ok(());
        }
        self.state
            .rewrite(table)
            .or_else(|error| if self.state.is_current() { Ok(()) } else { Err(error) })
    }

    pub fn sync(&self) -> io::Result<()> {
        self.state.sync().and(self.log.sync())
    }
}

fn lock(dir: &Path) -> Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let lock = File::open(dir)?;
    let metadata = lock.metadata()?;
    ensure!(metadata.uid() == own_uid(), "it belongs to uid {}", metadata.uid());
    ensure!(metadata.mode() & 0o1000 == 0, "it is shared with other users: name one of its own");
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another monitor is using it"),
        locked => locked?,
    }
    if metadata.mode() & 0o077 != 0 {
        lock.set_permissions(Permissions::from_mode(0o700))?;
    }
    Ok(lock)
}
