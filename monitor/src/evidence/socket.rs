//! The connect probe: is anything bound to this file?
//!
//! It connects a datagram socket, which the kernel answers without the listener ever knowing.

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

/// A probed socket file. It stays pinned, from the verdict to the removal, until this is dropped.
pub struct SocketFile {
    pub stat: Stat,
    pub id: SocketId,
    pub bound: bool,
    _pin: OwnedFd,
}

/// Fails with `ENOTSOCK` for a file of another type. `settled` is a file whose `bind` is known to
/// have finished.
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

pub fn identity(dir: &Dir, name: &OsStr) -> Result<SocketId> {
    dir.pin(name).and_then(|(pin, stat)| identify(&pin, &stat))
}

fn identify(pin: &OwnedFd, stat: &Stat) -> Result<SocketId> {
    if let Some(birth) = raw::handle_digest(pin) {
        return Ok(SocketId { inode: stat.st_ino, birth, unique: true });
    }
    let born = fs::statx(pin, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME)?.stx_btime;
    let birth = (born.tv_sec as u64) << 32 | u64::from(born.tv_nsec);
    Ok(SocketId { inode: stat.st_ino, birth, unique: false })
}

/// The sweep's shortcut. It can only confirm life: anything else calls for a full probe.
pub fn confirms(dir: &Dir, name: &OsStr, id: SocketId) -> bool {
    dir.pin(name).is_ok_and(|(pin, stat)| stat.st_ino == id.inode && is_bound(&pin) == Ok(true))
}

/// The kernel finds a socket by walking one of 256 lists, picked by its file's inode number.
/// Probing one list's sockets together keeps that list in the cache.
pub fn list_of(inode: u64) -> u8 {
    inode as u8
}

fn is_bound(pin: &OwnedFd) -> Result<bool> {
    thread_local! {
        static PROBER: Cell<Option<OwnedFd>> = const { Cell::new(None) };
    }
    let new =
        || net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    let prober = PROBER.take().map_or_else(new, Ok)?;
    let connected = net::connect(&prober, &SocketAddrUnix::new(sys::fd_path(pin))?);
    // One that has connected is not kept, since it would hold on to its peer.
    PROBER.set(connected.is_err().then_some(prober));
    match connected {
        // A datagram socket, a stream socket, and a datagram socket that has a peer.
        Ok(()) | Err(Errno::PROTOTYPE | Errno::PERM) => Ok(true),
        Err(Errno::CONNREFUSED) => Ok(false),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Write, iter::repeat_with, os::unix::net::UnixListener, path::Path, sync::Barrier,
    };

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
    fn the_shortcut_confirms_only_a_bound_socket() {
        let root = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(root.path().join("a")).unwrap();
        let (dir, name) = (Dir::open(root.path()).unwrap(), OsStr::new("a"));
        let id = probe(&dir, name, None).unwrap().id;
        assert!(confirms(&dir, name, id));
        drop(listener);
        assert!(!confirms(&dir, name, id));
    }

    /// The kernel reports the reading that takes the lock, so this needs no race.
    #[test]
    fn a_refusal_waits_for_the_directorys_lock() {
        let root = tempfile::tempdir().unwrap();
        let _listener = UnixListener::bind(root.path().join("live")).unwrap();
        let (dir, mode) = (Dir::open(root.path()).unwrap(), fs::Mode::RWXU);
        fs::mknodat(&dir, "dead", FileType::Socket, mode, 0).unwrap();
        let readings = watch(root.path(), WatchFlags::ACCESS);
        for (name, is_bound) in [("live", true), ("dead", false)] {
            assert_eq!(probe(&dir, name.as_ref(), None).unwrap().bound, is_bound);
            let has_waited = rustix::io::ioctl_fionread(&readings).unwrap() > 0;
            assert_eq!(has_waited, !is_bound, "{name}");
        }
    }

    #[test]
    fn a_socket_in_mid_bind_is_never_unbound() {
        let root = tempfile::tempdir().unwrap();
        // Each watcher is told of the new file before `bind` goes on, which widens the window.
        let _watchers = [(); 40].map(|()| watch(root.path(), WatchFlags::CREATE));
        let dir = Dir::open(root.path()).unwrap();
        // A busy host would put both threads on one CPU, where neither can overtake the other.
        let allowed = sched_getaffinity(None).unwrap();
        let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
        let (turn, rounds) = (Barrier::new(2), 0..2000);
        let overtake = |round: usize| {
            let name = round.to_string();
            // A look-up of a cached name takes no lock, so it can overtake `bind`.
            let _ = dir.pin(name.as_ref());
            turn.wait();
            let look = || match round % 2 {
                0 => probe(&dir, name.as_ref(), None).map(|file| file.bound),
                // The control, which does not wait for the lock, shows that the window is hit.
                _ => dir.pin(name.as_ref()).and_then(|(pin, _)| is_bound(&pin)),
            };
            let seemed_bound = repeat_with(look).flatten().next();
            turn.wait();
            seemed_bound == Some(false)
        };
        let (probes, controls): (Vec<_>, Vec<_>) = std::thread::scope(|threads| {
            threads.spawn(|| {
                stay_on(cpus[0]);
                for round in rounds.clone() {
                    turn.wait();
                    let _listener =
                        UnixListener::bind(root.path().join(round.to_string())).unwrap();
                    turn.wait();
                }
            });
            let prober = threads.spawn(|| {
                stay_on(cpus[cpus.len() - 1]);
                rounds.clone().filter(|round| overtake(*round)).partition(|round| round % 2 == 0)
            });
            prober.join().unwrap()
        });
        assert_eq!(probes.len(), 0, "live sockets were probed as unbound");
        if controls.is_empty() {
            // A unit test has no other way to be skipped as it runs. `eprintln` would be captured.
            let why = "skipped: nothing overtook a `bind`, which takes two CPUs";
            writeln!(std::io::stderr(), "a_socket_in_mid_bind_is_never_unbound {why}").unwrap();
        }
    }
}
