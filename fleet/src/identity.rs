//! What tells this host from another of the same name.

use std::{
    fs::{self, File, TryLockError},
    io::Write,
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::{Context, Result, bail};

pub struct Identity {
    /// Lasts as long as the state directory. Only the same installation takes up a host's sessions.
    pub installation: String,
    /// Differs between copies of the state directory, and between boots. The lock lets only one
    /// process have it, so a lease under this seat is a predecessor's and not a clone's.
    pub seat: String,
    _lock: File,
}

impl Identity {
    pub fn open(dir: &Path) -> Result<Self> {
        Self::read(dir).with_context(|| format!("cannot use the state directory {}", dir.display()))
    }

    fn read(dir: &Path) -> Result<Self> {
        fs::create_dir_all(dir)?;
        let path = dir.join("installation");
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another presenced-fleet is using it"),
            locked => locked?,
        }
        let mut installation = std::io::read_to_string(&file)?.trim().to_owned();
        if installation.is_empty() {
            installation = format!("{:032x}", fastrand::u128(..));
            writeln!(file, "{installation}")?;
            file.sync_all()?;
        }
        let (boot, stat) =
            (fs::read_to_string("/proc/sys/kernel/random/boot_id")?, file.metadata()?);
        let seat = format!("{}:{}:{}", boot.trim(), stat.dev(), stat.ino());
        Ok(Self { installation, seat, _lock: file })
    }
}
