//! The state directory. No failure to write it stops the monitor: it opens a gap.

use std::{
    fs::{DirBuilder, File, Permissions, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};

use super::{log::Log, reservation::Reservation, state::StateFile, table::Table};
use crate::sys::{dir::is_named, identity::own_uid};

pub struct Store {
    dir: PathBuf,
    lock: File,
    pub log: Log,
    pub reservation: Arc<Reservation>,
    pub state: StateFile,
    pub size_limit: u64,
}

/// Where the last run left off.
pub struct Resumption {
    pub seq: u64,
    /// The log lacks events, and does not say so.
    pub has_gap: bool,
}

impl Store {
    /// Fills `table`.
    pub fn open(dir: &Path, size_limit: u64, table: &mut Table) -> Result<(Self, Resumption)> {
        let lock = lock(dir).with_context(|| unusable(dir))?;
        let (mut log, (reservation, stored)) = (Log::open(dir)?, Reservation::open(dir)?);
        let (state, last_event) = StateFile::open(dir, table)?;
        let generations = table.rows(None).map(|row| row.session.generation);
        let numbers =
            [log.last_seq, stored.reserved, last_event.as_ref().map_or(0, |(seq, _)| *seq)];
        let seq = generations.chain(numbers).max().unwrap_or(0);
        // An empty log has no hole: a subscriber from before it is told that its events are gone.
        let mut has_gap = stored.gap || (1..stored.logged).contains(&log.last_seq);
        let unlogged = last_event.filter(|(seq, _)| (1..*seq).contains(&log.last_seq));
        if let Some((seq, line)) = unlogged {
            has_gap |= log.append(seq, &line, size_limit).is_err();
        }
        let (dir, reservation) = (dir.to_owned(), Arc::new(reservation));
        Ok((Self { dir, lock, log, reservation, state, size_limit }, Resumption { seq, has_gap }))
    }

    pub fn log(&mut self, seq: u64, line: &str) -> io::Result<()> {
        self.log.append(seq, line, self.size_limit)
    }

    /// Makes the directory again if it has gone. Returns whether the log still has all its events.
    pub fn inspect(&mut self) -> Result<bool> {
        if !is_named(&self.lock, &self.dir) {
            self.lock = lock(&self.dir).with_context(|| unusable(&self.dir))?;
            log::warn!("the state directory {} had gone, and is made again", self.dir.display());
            if let Err(error) = self.log.copy_back() {
                log::error!("cannot copy the event log back: {error}");
            }
        }
        self.state.inspect();
        self.reservation.inspect();
        let is_whole = self.log.is_whole();
        if !is_whole {
            self.log = Log::open(&self.dir)?;
        }
        Ok(is_whole)
    }

    pub fn close(self, seq: u64, gap: bool) -> io::Result<()> {
        self.state.sync().and(self.log.sync())?;
        self.reservation.update(|stored| {
            (stored.reserved, stored.gap, stored.logged) = (seq, gap, self.log.last_seq)
        })
    }
}

fn unusable(dir: &Path) -> String {
    format!("cannot use the state directory {}", dir.display())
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
    if metadata.mode() & 0o777 != 0o700 {
        lock.set_permissions(Permissions::from_mode(0o700))?;
    }
    Ok(lock)
}
