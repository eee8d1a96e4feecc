//! Safe wrappers for the system calls and libc functions that the rustix crate lacks. This is the only
//! file of the monitor that has `unsafe` code.

#![expect(unsafe_code, reason = "calls into libc")]

use std::{
    ffi::CStr,
    os::fd::{AsFd, AsRawFd},
    path::PathBuf,
};

use aya::maps::{HashMap, IterableMap, MapData};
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

/// Whether a file name matches a glob, as in a shell. Nothing is compiled, so this is cheap even for
/// a glob that is used only once.
pub fn fnmatch(glob: &CStr, name: &CStr) -> bool {
    // SAFETY: both strings end in a zero byte, and outlive the call.
    unsafe { libc::fnmatch(glob.as_ptr(), name.as_ptr(), libc::FNM_PERIOD) == 0 }
}

/// Gives this thread a working directory of its own, and says whether that was permitted.
pub fn unshare_working_dir() -> bool {
    // SAFETY: only an unshared descriptor table is unsound, and that stays shared.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::FS) }.is_ok()
}

/// Returns a hash of the file's handle, from name_to_handle_at(2), or `None` if its filesystem has no
/// handles. Unlike an inode number, a handle is not given to a later file.
pub fn handle_digest(fd: impl AsFd) -> Option<u64> {
    #[repr(C)]
    struct FileHandle {
        length: u32,
        kind: i32,
        bytes: [u8; 128],
    }
    // Overlayfs has handles only with `AT_HANDLE_FID`, but kernels before 6.5 refuse that flag.
    for flag in [0, libc::AT_HANDLE_FID] {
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
        if result == 0 {
            return Some(presenced_api::text::digest(&[&handle.bytes[..handle.length as usize]]));
        }
    }
    None
}

/// Returns the wait status of a process that has been reaped. Only Linux 6.15 and later keep it, for a
/// pidfd that was opened before the process was reaped.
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
    if result == 0 && info.mask & PIDFD_INFO_EXIT != 0 { Some(info.exit_code) } else { None }
}

/// Returns the CPU time that all threads of a process have used, in nanoseconds. It needs no privilege.
pub fn cpu_time(pid: u32) -> Option<u64> {
    // This is the clock id that `clock_getcpuclockid` would give, at the cost of a system call.
    let clock = (!(pid as libc::clockid_t) << 3) | 2;
    let mut time = std::mem::MaybeUninit::<libc::timespec>::uninit();
    // SAFETY: `time` has room for the result.
    if unsafe { libc::clock_gettime(clock, time.as_mut_ptr()) } != 0 {
        return None;
    }
    // SAFETY: the call succeeded, so it has filled `time`.
    let time = unsafe { time.assume_init() };
    Some(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// Finds out whether anyone else has a file open, by taking a lease on it and giving that up again.
///
/// `EAGAIN` means that someone has it open: in any way for an `exclusive` lease, and otherwise for
/// writing. Any other error means that we cannot tell, as on a filesystem that has no leases.
pub fn try_lease(file: impl AsFd, exclusive: bool) -> rustix::io::Result<()> {
    static IGNORE_BREAKS: std::sync::Once = std::sync::Once::new();
    // If someone opens the file during the lease, the kernel sends us SIGIO, which would kill us.
    IGNORE_BREAKS.call_once(|| {
        // SAFETY: sets a disposition, with no handler.
        unsafe { libc::signal(libc::SIGIO, libc::SIG_IGN) };
    });
    let set = |lease: libc::c_int| {
        // SAFETY: takes and returns integers.
        match unsafe { libc::fcntl(file.as_fd().as_raw_fd(), libc::F_SETLEASE, lease) } {
            0 => Ok(()),
            _ => Err(super::errno(std::io::Error::last_os_error())),
        }
    };
    set(if exclusive { libc::F_WRLCK } else { libc::F_RDLCK })?;
    set(libc::F_UNLCK)
}

/// Returns the home directory of every account. It can wait for a name service.
pub fn all_homes() -> Vec<PathBuf> {
    /// This lock guards libc's one cursor in the list of accounts. No other lock of ours is taken
    /// while it is held.
    static GETPWENT: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _only_reader = GETPWENT.lock();
    // SAFETY: getpwent has one cursor per process, and this lock guards its only use.
    unsafe { uzers::all_users() }.map(|user| user.home_dir().to_owned()).collect()
}

/// Makes glibc return each large buffer to the kernel when it is freed. By default, glibc raises its
/// threshold for "large" after the first such buffer, and keeps the memory of the later ones.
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

/// Returns the values of an eBPF hash map whose keys are `u64`. Unlike a walk from key to key, this
/// never starts again when entries are deleted under it, and it needs few system calls.
pub fn map_values<const SIZE: usize>(
    map: &HashMap<MapData, u64, [u8; SIZE]>,
) -> rustix::io::Result<Vec<[u8; SIZE]>> {
    const BPF_MAP_LOOKUP_BATCH: libc::c_int = 24;
    const BATCH: usize = 512;
    #[repr(C)]
    struct Attributes {
        in_batch: u64,
        out_batch: u64,
        keys: u64,
        values: u64,
        count: u32,
        map_fd: u32,
        flags: [u64; 2],
    }
    let mut all = Vec::new();
    let mut keys = vec![0_u64; BATCH];
    let mut values = vec![[0; SIZE]; BATCH];
    // The kernel stores here where the next call must go on.
    let mut position = 0_u64;
    let mut in_batch = 0;
    loop {
        let mut attributes = Attributes {
            in_batch,
            out_batch: &raw mut position as u64,
            keys: keys.as_mut_ptr() as u64,
            values: values.as_mut_ptr() as u64,
            count: BATCH as u32,
            map_fd: map.map().fd().as_fd().as_raw_fd() as u32,
            flags: [0; 2],
        };
        // SAFETY: both buffers have room for `count` items. aya has checked the items' sizes.
        let result = unsafe {
            libc::syscall(
                libc::SYS_bpf,
                BPF_MAP_LOOKUP_BATCH,
                &raw mut attributes,
                size_of::<Attributes>(),
            )
        };
        let error = super::errno(std::io::Error::last_os_error());
        // ENOENT comes with the last batch.
        if result != 0 && error != rustix::io::Errno::NOENT {
            return Err(error);
        }
        all.extend_from_slice(&values[..attributes.count as usize]);
        if result != 0 {
            return Ok(all);
        }
        in_batch = attributes.out_batch;
    }
}
