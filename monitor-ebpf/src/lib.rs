//! The data that the eBPF probes and the monitor exchange: map values, ring buffer messages, and the
//! kernel's structure offsets. Both sides compile this crate, so they agree on every layout.

#![no_std]

mod forks;
mod signals;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::{forks::*, signals::*};

/// The compiled probes. `cargo xtask build-ebpf` makes this file from `src/probes`.
#[cfg(not(target_arch = "bpf"))]
pub static OBJECT: &[u8] = {
    #[repr(C, align(8))]
    struct Aligned<T: ?Sized>(T);
    static ALIGNED: &Aligned<[u8]> = &Aligned(*include_bytes!("../probes.bpf.o"));
    &ALIGNED.0
};

/// The exit probe examines at most this many sockets of one process.
pub const SOCKET_SLOTS: usize = 8;

/// The index in the `DROPPED` map that counts the reports that did not fit the ring buffer.
pub const OVERFLOWS: u32 = 0;
/// The index that counts those of them that are lost, because they are not in `SPILLED` either.
pub const LOSSES: u32 = 1;

/// What the lock probe returns for a file that nobody has locked. Any other result means "cannot tell".
pub const NEVER_LOCKED: u32 = 1;

/// A pid fits in this many bits.
pub const PID_BITS: u32 = 22;

/// One process, as a number. Its pid is in the low [`PID_BITS`] bits. Above them is its start time as
/// the monitor reads it in /proc, so a later process with the same pid has another key.
pub type ProcessKey = u64;

/// How to turn the kernel's start times into those that /proc shows the monitor.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Clock {
    /// What the monitor's time namespace adds to them.
    pub offset_ns: i64,
    pub tick_ns: u64,
}

/// The byte offsets of the kernel's fields that the probes read. Each name is a structure and then
/// its member. The monitor fills this in for the running kernel before it loads the probes.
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
    pub task_pid: u32,
    pub task_real_parent: u32,
    pub task_real_cred: u32,
    pub cred_uid: u32,
    pub signal_maxrss: u32,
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
    /// This is no offset, but the value that `file_refs` holds when a file has one reference: 1 on
    /// kernels that have `f_count`, and 0 on those that have `f_ref`.
    pub file_refs_sole: u32,
    pub inode_ino: u32,
    pub inode_sb: u32,
    pub inode_flctx: u32,
    pub sb_magic: u32,
    /// The distance from a `struct socket` to the inode that is allocated together with it.
    pub socket_inode: u32,
    /// This is no offset either. It is 1 if the exit tracepoint has the argument `group_dead`.
    pub has_group_dead: u32,
}

/// A socket that a watched process holds, and the descriptor at which it was seen. An `inode` of 0
/// means that there is no socket.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
pub struct HeldSocket {
    pub fd: u32,
    pub inode: u32,
}

/// The value of the `HELD_SOCKETS` map, whose key is a pid. The unused slots come last.
pub type HeldSockets = [HeldSocket; SOCKET_SLOTS];

/// The exit probe's report that the last thread of a watched process is exiting.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Exited {
    pub monotonic_ns: u64,
    pub start_boottime_ns: u64,
    pub pid: u32,
    /// The status as wait(2) would report it.
    pub status: u32,
    /// This is 1 if the out-of-memory killer has marked the process.
    pub oom: u32,
    /// This is 1 if the process may have an entry in the `ORIGINS` map.
    pub was_signalled: u32,
    /// Its highest resident memory, in pages.
    pub peak_rss_pages: u64,
    pub comm: [u8; 16],
    /// This is the killer only if its `signal` is the signal in `status`.
    pub sender: Sender,
    pub sockets: HeldSockets,
    /// Bit N is set if only this process refers to `sockets[N]`, which must therefore close with it.
    pub doomed: u64,
}

impl Exited {
    /// Whether the socket with this inode is certain to close when the process has finished exiting.
    pub fn dooms(&self, socket: u32) -> bool {
        let mut slots = self.sockets.iter().enumerate();
        slots.any(|(index, slot)| slot.inode == socket && (self.doomed >> index) & 1 == 1)
    }
}

/// The close probe's report that a watched socket was released. The monitor tells the ring buffer's
/// messages apart by their size, so no two kinds of message may have the same size.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Released {
    pub monotonic_ns: u64,
    pub inode: u32,
    pub padding: u32,
}

/// The report that a process has taken a name which the monitor looks for. It has a ring buffer of its
/// own, so that a flood of these cannot crowd out a death.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Named {
    pub pid: u32,
    pub comm: [u8; 16],
}
