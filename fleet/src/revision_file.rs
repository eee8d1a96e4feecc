//! Keeps the highest etcd revision that this host has seen, in the file `revision` of the state
//! directory. With it, the next run notices an etcd that has been restored from a backup.
//!
//! A thread of its own writes the file, so that a slow disk never holds up the lease. The file is not
//! synced, so after a power loss it can be half a minute behind.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::mpsc::{Receiver, Sender, channel},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};

const BATCH_PERIOD: Duration = Duration::from_millis(20);

pub struct RevisionFile(Sender<i64>);

impl RevisionFile {
    /// Opens the file, and returns it with the revision that it has. That is 0 for a new one.
    pub fn open(state_dir: &Path) -> Result<(Self, i64)> {
        let path = state_dir.join("revision");
        let (file, revision) =
            read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let (sender, revisions) = channel();
        thread::Builder::new()
            .name("revision-file".to_owned())
            .spawn(move || write_each(&revisions, &file, &path))?;
        Ok((Self(sender), revision))
    }

    pub fn store(&self, revision: i64) {
        let _ = self.0.send(revision);
    }
}

fn read(path: &Path) -> Result<(File, i64)> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    let text = io::read_to_string(&file)?;
    // A power loss can leave a new file full of zero bytes.
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
    let revision = if text.is_empty() { 0 } else { text.parse().context("it is not a number")? };
    Ok((file, revision))
}

fn write_each(revisions: &Receiver<i64>, file: &File, path: &Path) {
    let mut has_warned = false;
    while let Ok(first) = revisions.recv() {
        // Passing a claim to another host makes several revisions in quick succession. Pausing first
        // stores them in one write, and keeps this thread from delaying that handover.
        thread::sleep(BATCH_PERIOD);
        let text = format!("{}\n", revisions.try_iter().last().unwrap_or(first));
        let written =
            file.write_all_at(text.as_bytes(), 0).and_then(|()| file.set_len(text.len() as u64));
        if let Err(error) = &written
            && !has_warned
        {
            log::warn!("cannot write {}: {error}", path.display());
        }
        has_warned = written.is_err();
    }
}
