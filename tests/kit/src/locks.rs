//! The file that an actor keeps open, and its locks on it.

#![expect(unsafe_code, reason = "rustix has no OFD locks")]

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::FileExt},
};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum LockKind {
    Flock,
    Posix,
    Ofd,
}

impl LockKind {
    pub const ALL: [Self; 3] = [Self::Flock, Self::Posix, Self::Ofd];

    /// Takes an exclusive lock on the whole file. False if it is another's and we may not `wait`.
    pub(crate) fn take(self, file: &File, wait: bool) -> io::Result<bool> {
        let (fd, pick) = (file.as_raw_fd(), |waiting, trying| if wait { waiting } else { trying });
        let whole =
            libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        // SAFETY: the descriptor is open, and `whole` outlives the call.
        let result = unsafe {
            match self {
                Self::Flock => libc::flock(fd, libc::LOCK_EX | pick(0, libc::LOCK_NB)),
                Self::Posix => libc::fcntl(fd, pick(libc::F_SETLKW, libc::F_SETLK), &whole),
                Self::Ofd => libc::fcntl(fd, pick(libc::F_OFD_SETLKW, libc::F_OFD_SETLK), &whole),
            }
        };
        match io::Error::last_os_error() {
            _ if result == 0 => Ok(true),
            error if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            error => Err(error),
        }
    }
}

/// Through the descriptor that has the lock, since closing any other would drop a POSIX lock.
pub(crate) fn fill(file: &File, content: &str) -> io::Result<()> {
    file.set_len(0)?;
    file.write_all_at(content.as_bytes(), 0)
}
