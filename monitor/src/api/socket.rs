//! The API's socket file, and the lock beside it.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    os::{
        fd::OwnedFd,
        unix::{
            fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
            net::UnixListener,
        },
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;

use crate::{
    evidence::socket,
    sys::{
        dir::{Dir, is_named},
        identity::is_root,
    },
};

pub struct ApiSocket {
    pub listener: UnixListener,
    path: PathBuf,
    /// The file that was bound.
    pin: OwnedFd,
    lock: File,
}

impl ApiSocket {
    pub fn bind(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        Self::bind_with(&path, None).with_context(|| format!("cannot listen on {}", path.display()))
    }

    /// A new one, if the file is gone or is another.
    pub fn renewed(&self) -> Option<Result<Self>> {
        let renew = || {
            let is_locked = is_named(&self.lock, &self.path.with_added_extension("lock"));
            Self::bind_with(&self.path, is_locked.then(|| self.lock.try_clone()).transpose()?)
        };
        let failure = || format!("cannot listen on {} again", self.path.display());
        (!is_named(&self.pin, &self.path)).then(|| renew().with_context(failure))
    }

    fn bind_with(path: &Path, lock: Option<File>) -> Result<Self> {
        let (dir_mode, mode) = if is_root() { (0o755, 0o666) } else { (0o700, 0o600) };
        if let Some(dir) = path.parent().filter(|dir| !dir.exists()) {
            DirBuilder::new().recursive(true).mode(dir_mode).create(dir)?;
            fs::set_permissions(dir, Permissions::from_mode(dir_mode))?;
        }
        let lock = lock.map_or_else(|| take_lock(&path.with_added_extension("lock")), Ok)?;
        let (dir, name) = Dir::containing(path)?;
        match socket::probe(&dir, name, None) {
            Ok(file) => {
                ensure!(!file.bound, "another program is listening on it");
                fs::remove_file(path)?;
            }
            Err(Errno::NOENT) => {}
            Err(Errno::NOTSOCK) => bail!("a file that is not a socket is in the way"),
            Err(error) => return Err(error.into()),
        }
        // By the mask and not by chmod, which would follow a link that was swapped in.
        let mask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(!mode & 0o777));
        let listener = UnixListener::bind(path);
        rustix::process::umask(mask);
        let listener = listener?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, path: path.to_owned(), pin: dir.pin(name)?.0, lock })
    }
}

fn take_lock(path: &Path) -> Result<File> {
    let mut options = File::options();
    let lock =
        options.append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).open(path)?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another monitor is using it"),
        locked => Ok(locked.map(|()| lock)?),
    }
}

impl Drop for ApiSocket {
    fn drop(&mut self) {
        if is_named(&self.pin, &self.path) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
