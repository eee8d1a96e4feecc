//! Safe wrappers for the calls that rustix lacks.

#![expect(unsafe_code, reason = "calls into libc")]

use std::{
    os::fd::{AsFd, AsRawFd},
    path::PathBuf,
};

use uzers::os::unix::UserExt;

/// Sets this thread's filesystem ids, and says whether the kernel took them.
pub fn set_fs_ids(uid: u32, gid: u32) -> bool {
    // SAFETY: both calls take and return integers. They report no error, so each is asked again
    // with an invalid id, which returns the id in force.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
        libc::setfsgid(u32::MAX) as u32 == gid && libc::setfsuid(u32::MAX) as u32 == uid
    }
}

/// Moves this thread to the lowest real-time priority, or back, and says whether that worked.
pub fn set_realtime(realtime: bool) -> bool {
    let policy = if realtime { libc::SCHED_FIFO } else { libc::SCHED_OTHER };
    let priority = libc::c_int::from(realtime);
    // SAFETY: the kernel's `sched_param` is one int, which outlives the call.
    unsafe {
        let policy = policy | libc::SCHED_RESET_ON_FORK;
        libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const priority) == 0
    }
}

/// Gives this thread a working directory of its own, and says whether that was permitted.
pub fn unshare_working_dir() -> bool {
    // SAFETY: only an unshared descriptor table is unsound, and that stays shared.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FS) }.is_ok()
}

/// A digest of the file's handle. Unlike an inode number, a handle is not given to a later file.
pub fn handle_digest(fd: impl AsFd) -> Option<u64> {
    #[repr(C)]
    struct FileHandle {
        length: u32,
        kind: i32,
        bytes: [u8; 128],
    }
    // Before Linux 6.5 the flag is unknown; with it, overlayfs has handles too.
    [0, libc::AT_HANDLE_FID].into_iter().find_map(|flag| {
        let mut handle = FileHandle { length: 128, kind: 0, bytes: [0; 128] };
        let mut mount = 0_i32;
        // SAFETY: `handle` has the layout of `file_handle`, and the room that `length` states.
        let result = unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                fd.as_fd().as_raw_fd(),
                c"".as_ptr(),
                &raw mut handle,
                &raw mut mount,
                libc::AT_EMPTY_PATH | flag,
            )
        };
        (result == 0)
            .then(|| presenced_api::text::digest(&[&handle.bytes[..handle.length as usize]]))
    })
}

/// The wait status of a process that has been reaped. Linux 6.15 and later keep it for a pidfd.
pub fn pidfd_exit_status(pidfd: impl AsFd) -> Option<u32> {
    const PIDFD_GET_INFO: u32 = 0xC040_FF0B;
    const PIDFD_INFO_EXIT: u64 = 1 << 3;
    #[repr(C)]
    struct Info {
        mask: u64,
        unused: [u32; 13],
        exit_code: u32,
    }
    let mut info = Info { mask: PIDFD_INFO_EXIT, unused: [0; 13], exit_code: 0 };
    // SAFETY: `info` is the 64 bytes that the request's number encodes.
    let result =
        unsafe { libc::ioctl(pidfd.as_fd().as_raw_fd(), PIDFD_GET_INFO as _, &raw mut info) };
    (result == 0 && info.mask & PIDFD_INFO_EXIT != 0).then_some(info.exit_code)
}

/// The CPU time that all threads of a process have used, in nanoseconds. Anyone may ask.
pub fn cpu_time(pid: u32) -> Option<u64> {
    // What `clock_getcpuclockid` gives, without its system call.
    let clock = (!(pid as libc::clockid_t) << 3) | 2;
    let mut time = std::mem::MaybeUninit::<libc::timespec>::uninit();
    // SAFETY: `time` has room for the result, and is read only if the call has filled it.
    let time = unsafe {
        (libc::clock_gettime(clock, time.as_mut_ptr()) == 0).then(|| time.assume_init())
    }?;
    Some(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// Takes a lease on an open file and gives it up again. `EAGAIN` says that another process has the
/// file open: in any way for an `exclusive` lease, and otherwise for writing.
pub fn try_lease(file: impl AsFd, exclusive: bool) -> rustix::io::Result<()> {
    static IGNORE_BREAKS: std::sync::Once = std::sync::Once::new();
    // SAFETY: sets a disposition, with no handler. An `open` that met the lease would kill us.
    IGNORE_BREAKS.call_once(|| _ = unsafe { libc::signal(libc::SIGIO, libc::SIG_IGN) });
    let set = |lease: libc::c_int| {
        // SAFETY: takes and returns integers.
        match unsafe { libc::fcntl(file.as_fd().as_raw_fd(), libc::F_SETLEASE, lease) } {
            0 => Ok(()),
            _ => Err(super::errno(std::io::Error::last_os_error())),
        }
    };
    set(if exclusive { libc::F_WRLCK } else { libc::F_RDLCK }).and_then(|()| set(libc::F_UNLCK))
}

/// Every account's home directory.
pub fn all_homes() -> Vec<PathBuf> {
    static GETPWENT: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _only_reader = GETPWENT.lock();
    // SAFETY: getpwent has one cursor per process, and this lock guards its only use.
    unsafe { uzers::all_users() }.map(|user| user.home_dir().to_owned()).collect()
}

/// Has each large buffer go back to the kernel when it is freed. Left to itself, glibc raises this
/// threshold after the first such buffer, and keeps the later ones.
pub fn map_large_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: takes integers, and is thread-safe.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// Gives freed memory back to the kernel, which glibc does not do for the middle of its heap.
pub fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: takes an integer, and is thread-safe.
    unsafe {
        libc::malloc_trim(0);
    }
}
