//! The plain types that cross between the probes and the monitor.

#![no_std]

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The built probes. `cargo xtask build-ebpf` makes this file from `src/probes`.
#[cfg(not(target_arch = "bpf"))]
pub static OBJECT: &[u8] = {
    #[repr(C, align(8))]
    struct Aligned<T: ?Sized>(T);
    static ALIGNED: &Aligned<[u8]> = &Aligned(*include_bytes!("../probes.bpf.o"));
    &ALIGNED.0
};

/// How many of one process's sockets the exit probe can prove doomed.
pub const SOCKET_SLOTS: usize = 8;

/// The counters of the `DROPPED` map: reports that did not fit the ring, and those of them that are
/// not in `SPILLED` either.
pub const OVERFLOWS: u32 = 0;
pub const LOSSES: u32 = 1;

/// Where the running kernel keeps the fields that the probes read, in bytes.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Layout {
    pub task_tgid: u32,
    pub task_signal: u32,
    pub task_files: u32,
    pub task_group_leader: u32,
    pub task_thread_node: u32,
    pub task_start_boottime: u32,
    pub task_comm: u32,
    pub signal_live: u32,
    pub signal_thread_head: u32,
    pub signal_group_exit_code: u32,
    pub signal_oom_mm: u32,
    pub siginfo_code: u32,
    pub files_count: u32,
    pub files_fdt: u32,
    pub fdtable_max_fds: u32,
    pub fdtable_fd: u32,
    pub file_inode: u32,
    pub file_refs: u32,
    /// What `file_refs` holds for one reference: 1 in `f_count`, 0 in `f_ref`.
    pub file_refs_sole: u32,
    pub inode_ino: u32,
    pub inode_sb: u32,
    pub sb_magic: u32,
    /// From a `struct socket` to the inode that is allocated with it.
    pub socket_inode: u32,
}

/// A socket that a watched process holds. An `inode` of 0 marks a free slot.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Slot {
    pub fd: u32,
    pub inode: u32,
}

/// Who last sent a signal that could end the process. A `pid` of 0 is the kernel.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Sender {
    pub monotonic_ns: u64,
    pub signal: u32,
    pub pid: u32,
    pub uid: u32,
    pub padding: u32,
    pub comm: [u8; 16],
}

/// The value of the `PROCESSES` map, whose key is a pid.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Watch {
    pub sockets: [Slot; SOCKET_SLOTS],
    pub sender: Sender,
}

/// The last thread of a watched process is exiting.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Exited {
    pub monotonic_ns: u64,
    pub start_boottime_ns: u64,
    pub pid: u32,
    /// As wait(2) would report it.
    pub status: u32,
    pub oom: u32,
    pub padding: u32,
    pub comm: [u8; 16],
    pub sender: Sender,
    pub sockets: [Slot; SOCKET_SLOTS],
    /// A bit for each of `sockets` to which nothing else has a reference.
    pub doomed: u64,
}

impl Exited {
    /// Whether the socket with this inode goes with the process.
    pub fn dooms(&self, socket: u32) -> bool {
        let mut slots = self.sockets.iter().enumerate();
        slots.any(|(index, slot)| slot.inode == socket && self.doomed >> index & 1 == 1)
    }
}

/// A watched socket was released. The ring buffer's messages differ in size.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Released {
    pub monotonic_ns: u64,
    pub inode: u32,
    pub padding: u32,
}
