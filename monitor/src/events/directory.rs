//! The state directory: its lock, and its three kinds of file.
//!
//! `EventStore::open` opens it and finishes what a crash left undone. From then on, only the writer
//! uses it.

use std::{
    fs::{DirBuilder, File, Permissions, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};

use super::{log::Log, reservation::Reservation, session_file::SessionFile, table::Table};
use crate::sys::{dir::is_still_at, identity::own_uid};

pub struct StateDirectory {
    path: PathBuf,
    lock: Lock,
    /// Whether `path` led to our directory at the last check.
    is_in_place: bool,
    pub log: Log,
    pub reservation: Arc<Reservation>,
    pub sessions: SessionFile,
}

/// The directory itself, open and locked so that no second monitor uses it.
struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough: a child that another thread forks shares the lock until it execs.
        let _ = self.0.unlock();
    }
}

/// Where the last run of the monitor left off.
pub struct LastRun {
    /// No event of any earlier run has a higher number.
    pub seq: u64,
    /// The log lacks events, and does not say so.
    pub has_gap: bool,
    pub log_id: Option<String>,
}

impl StateDirectory {
    /// Opens the directory, and fills `table` with the stored sessions.
    pub fn open(path: &Path, log_bytes: u64, table: &mut Table) -> Result<(Self, LastRun)> {
        let lock = create_and_lock(path).with_context(|| unusable(path))?;
        let mut log = Log::open(path)?;
        let (reservation, stored) = Reservation::open(path)?;
        let (sessions, unlogged) = SessionFile::open(path, table, log.last_seq)?;

        let last_generation = table.rows(None).map(|row| row.session.generation).max().unwrap_or(0);
        let last_unlogged = unlogged.last().map_or(0, |event| event.seq);
        let seq = log.last_seq.max(stored.reserved).max(last_generation).max(last_unlogged);

        let mut has_gap = stored.gap;
        // An empty log needs no repair: a subscriber from before it is told that its events are gone.
        if log.last_seq > 0 {
            // Another program has cut the log since the last clean stop.
            has_gap |= log.last_seq < stored.logged;
            // A crash came between writing these events to `sessions.jsonl` and to the log.
            has_gap |= log.append(&unlogged, log_bytes).is_err();
        }
        let directory = Self {
            path: path.to_owned(),
            lock,
            is_in_place: true,
            log,
            reservation: Arc::new(reservation),
            sessions,
        };
        Ok((directory, LastRun { seq, has_gap, log_id: stored.log_id() }))
    }

    pub fn is_in_place(&self) -> bool {
        self.is_in_place
    }

    /// Makes the directory again if it has gone, and notices if `sessions.jsonl` or `sequence.json`
    /// has. Fails if there is no directory to write to.
    pub fn check(&mut self) -> Result<()> {
        self.is_in_place = is_still_at(&self.lock.0, &self.path);
        if !self.is_in_place {
            self.lock = create_and_lock(&self.path).with_context(|| unusable(&self.path))?;
            self.is_in_place = true;
            log::warn!("the state directory {} had gone, and is made again", self.path.display());
            if let Err(error) = self.log.copy_back() {
                log::error!("cannot copy the event log back: {error}");
            }
        }
        self.sessions.check();
        self.reservation.check();
        Ok(())
    }

    /// Syncs the files, and notes that the next start may go on right after `seq`.
    pub fn close(self, seq: u64, has_gap: bool) -> io::Result<()> {
        let sessions_synced = self.sessions.sync();
        self.log.sync()?;
        sessions_synced?;
        self.reservation.update(|stored| {
            stored.reserved = seq;
            stored.gap = has_gap;
            stored.logged = self.log.last_seq;
        })
    }
}

fn unusable(path: &Path) -> String {
    format!("cannot use the state directory {}", path.display())
}

fn create_and_lock(path: &Path) -> Result<Lock> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let directory = File::open(path)?;
    let metadata = directory.metadata()?;
    ensure!(metadata.uid() == own_uid(), "it belongs to uid {}", metadata.uid());
    // The sticky bit marks a directory such as /tmp, whose permissions we must not change.
    ensure!(metadata.mode() & 0o1000 == 0, "it is shared with other users: name one of its own");
    match directory.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another monitor is using it"),
        locked => locked?,
    }
    if metadata.mode() & 0o777 != 0o700 {
        directory.set_permissions(Permissions::from_mode(0o700))?;
    }
    Ok(Lock(directory))
}

#[cfg(test)]
mod tests {
    use super::create_and_lock;

    #[test]
    fn a_copy_of_the_descriptor_does_not_keep_the_directory_locked() {
        let dir = tempfile::tempdir().unwrap();
        let lock = create_and_lock(dir.path()).unwrap();
        let _copy = lock.0.try_clone().unwrap();
        assert!(create_and_lock(dir.path()).is_err());
        drop(lock);
        assert!(create_and_lock(dir.path()).is_ok());
    }
}
