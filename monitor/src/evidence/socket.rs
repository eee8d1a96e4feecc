//! The connect probe, which finds out whether any socket is still bound to a socket file. A file to
//! which nothing is bound was left behind by a server that has gone.
//!
//! The probe connects a datagram socket to the file. The kernel refuses with ECONNREFUSED if nothing is
//! bound, and with another error if a stream socket is. So the server never sees a connection.

use std::{cell::Cell, ffi::OsStr, os::fd::OwnedFd};

use presenced_core::SocketId;
use rustix::{
    fs::{self, AtFlags, FileType, Stat, StatxFlags},
    io::{Errno, Result},
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
};

use crate::sys::{
    self,
    dir::{Dir, file_type},
    raw,
};

/// The result of a connect probe. It keeps the file open with `O_PATH` ("pinned"), so that no other file
/// can get its inode number between the probe and a removal.
pub struct SocketFile {
    pub stat: Stat,
    pub id: SocketId,
    pub bound: bool,
    _pin: OwnedFd,
}

/// Probes the file `name` in `dir`. It fails with `ENOTSOCK` if that is another type of file.
///
/// `settled` names a file whose `bind` is known to have finished. If this is that file, the probe need
/// not wait for a `bind` that might be under way.
pub fn probe(dir: &Dir, name: &OsStr, settled: Option<SocketId>) -> Result<SocketFile> {
    let (pin, stat) = dir.pin(name)?;
    if file_type(&stat) != FileType::Socket {
        return Err(Errno::NOTSOCK);
    }
    let id = identify(&pin, &stat)?;
    let mut bound = is_bound(&pin)?;
    let may_be_in_mid_bind = !id.unique || settled != Some(id);
    if !bound && may_be_in_mid_bind {
        // `bind` makes the file before the socket can be found, so one refusal proves nothing.
        dir.wait_for_binds()?;
        bound = is_bound(&pin)?;
    }
    Ok(SocketFile { stat, id, bound, _pin: pin })
}

/// Identifies the file without probing it.
pub fn identity(dir: &Dir, name: &OsStr) -> Result<SocketId> {
    dir.pin(name).and_then(|(pin, stat)| identify(&pin, &stat))
}

/// Inode numbers are reused at once, so the id also has the file's handle. On a filesystem that has no
/// handles it has the time of creation, which a later file can share, so the id is not `unique`.
fn identify(pin: &OwnedFd, stat: &Stat) -> Result<SocketId> {
    if let Some(birth) = raw::handle_digest(pin) {
        return Ok(SocketId { inode: stat.st_ino, birth, unique: true });
    }
    let born = fs::statx(pin, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME)?.stx_btime;
    let birth = (born.tv_sec as u64) << 32 | u64::from(born.tv_nsec);
    Ok(SocketId { inode: stat.st_ino, birth, unique: false })
}

/// Whether the file still has the inode number in `id`, and is bound. This is a cheaper [`probe`] for
/// the periodic check. False proves nothing, and calls for a full probe.
pub fn is_still_bound(dir: &Dir, name: &OsStr, id: SocketId) -> bool {
    dir.pin(name).is_ok_and(|(pin, stat)| stat.st_ino == id.inode && is_bound(&pin) == Ok(true))
}

fn is_bound(pin: &OwnedFd) -> Result<bool> {
    thread_local! {
        /// The socket of this thread's last probe, which the next one reuses.
        static PROBER: Cell<Option<OwnedFd>> = const { Cell::new(None) };
    }
    let prober = match PROBER.take() {
        Some(prober) => prober,
        None => {
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?
        }
    };
    let connected = net::connect(&prober, &SocketAddrUnix::new(sys::fd_path(pin))?);
    // A socket that has connected is not kept, since it would hold on to its peer.
    if connected.is_err() {
        PROBER.set(Some(prober));
    }
    match connected {
        // These come from a datagram socket, a stream socket, and a datagram socket that has a peer.
        Ok(()) | Err(Errno::PROTOTYPE | Errno::PERM) => Ok(true),
        Err(Errno::CONNREFUSED) => Ok(false),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, os::unix::net::UnixListener, path::Path, sync::mpsc};

    use rustix::{
        fs::inotify::{self, WatchFlags},
        thread::{CpuSet, sched_getaffinity, sched_setaffinity},
    };

    use super::*;

    fn watch(dir: &Path, events: WatchFlags) -> OwnedFd {
        let watcher = inotify::init(inotify::CreateFlags::CLOEXEC).unwrap();
        inotify::add_watch(&watcher, dir, events).unwrap();
        watcher
    }

    fn stay_on(cpu: usize) {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only).unwrap();
    }

    #[test]
    fn the_quick_check_confirms_only_a_bound_socket() {
        let root = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(root.path().join("a")).unwrap();
        let dir = Dir::open(root.path()).unwrap();
        let name = OsStr::new("a");
        let id = probe(&dir, name, None).unwrap().id;
        assert!(is_still_bound(&dir, name, id));
        drop(listener);
        assert!(!is_still_bound(&dir, name, id));
    }

    /// `wait_for_binds` takes the lock by reading the directory, which inotify reports as `ACCESS`.
    #[test]
    fn a_refusal_waits_for_the_directorys_lock() {
        let root = tempfile::tempdir().unwrap();
        let _listener = UnixListener::bind(root.path().join("live")).unwrap();
        let dir = Dir::open(root.path()).unwrap();
        fs::mknodat(&dir, "dead", FileType::Socket, fs::Mode::RWXU, 0).unwrap();
        let readings = watch(root.path(), WatchFlags::ACCESS);
        for (name, is_refused) in [("live", false), ("dead", true)] {
            assert_eq!(probe(&dir, name.as_ref(), None).unwrap().bound, !is_refused);
            let has_waited = rustix::io::ioctl_fionread(&readings).unwrap() > 0;
            assert_eq!(has_waited, is_refused, "{name}");
        }
    }

    /// Counts how often `check` calls a socket unbound, when it runs as soon as `bind` has made the file.
    fn times_fooled(check: fn(&Dir, &OsStr) -> Result<bool>) -> usize {
        let root = tempfile::tempdir().unwrap();
        let path = root.path();
        let dir = Dir::open(path).unwrap();
        // Each watcher is told of the new file before `bind` goes on, which widens the window.
        let _watchers = [(); 40].map(|()| watch(path, WatchFlags::CREATE));
        // A busy host may put both threads on one CPU, where neither can overtake the other.
        let allowed = sched_getaffinity(None).unwrap();
        let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
        let first = cpus[0];
        let last = cpus[cpus.len() - 1];
        std::thread::scope(|threads| {
            let (order, orders) = mpsc::channel();
            let binder = threads.spawn(move || {
                stay_on(first);
                let mut latest = None;
                for name in orders {
                    latest.replace(UnixListener::bind(path.join(name)).unwrap());
                }
            });
            let checker = threads.spawn(move || {
                stay_on(last);
                let seems_unbound = |name: &String| {
                    // A look-up of a cached name takes no lock, so it can overtake `bind`.
                    let _ = dir.pin(name.as_ref());
                    order.send(name.clone()).unwrap();
                    loop {
                        match check(&dir, name.as_ref()) {
                            Err(Errno::NOENT) if !binder.is_finished() => {}
                            bound => return !bound.unwrap(),
                        }
                    }
                };
                (0..500).map(|round| round.to_string()).filter(seems_unbound).count()
            });
            checker.join().unwrap()
        })
    }

    #[test]
    fn a_socket_in_mid_bind_is_never_unbound() {
        assert_eq!(times_fooled(|dir, name| Ok(probe(dir, name, None)?.bound)), 0);
        // The same steps without the wait must be fooled, or else there was no race.
        let without_wait = |dir: &Dir, name: &OsStr| {
            let (pin, stat) = dir.pin(name)?;
            identify(&pin, &stat)?;
            Ok(is_bound(&pin)? || is_bound(&pin)?)
        };
        if times_fooled(without_wait) == 0 {
            // A unit test has no other way to be skipped as it runs. `eprintln` would be captured.
            let why = "skipped: no connect probe overtook a `bind`, as on a single CPU";
            writeln!(std::io::stderr(), "a_socket_in_mid_bind_is_never_unbound {why}").unwrap();
        }
    }
}
