//! Finds out, for the exit probe, which sockets are certain to close with an exiting process.
//!
//! The kernel closes them only after it has freed the process's memory, which can take hundreds of
//! milliseconds. A socket is "doomed" if nothing outside the process refers to it, and the monitor can
//! then remove its record without waiting. If any read fails, the socket does not count as doomed.

use aya_ebpf::helpers::bpf_loop;
use presenced_ebpf::{HeldSockets, SOCKET_SLOTS};

use crate::kernel::{field, file_at, offset, opaque, read};

const SOCKFS_MAGIC: u64 = 0x534F_434B;
const THREAD_LIMIT: u32 = 4096;

/// Returns a mask in which bit N is set if `slots[N]` is doomed. `task` and `signal` are the addresses
/// of the exiting thread's `task_struct` and `signal_struct`.
#[inline(always)]
pub fn sockets(task: u64, signal: u64, slots: &HeldSockets) -> u64 {
    if slots[0].inode == 0 {
        return 0;
    }
    let files = field!(task, task_files).unwrap_or(0);
    // Another thread that drops the table during the count makes it look shared, so count twice.
    if !table_is_private(files, signal) && !table_is_private(files, signal) {
        return 0;
    }
    let mut search = Search { files, slots, doomed: 0 };
    // SAFETY: the callback has the signature that the helper expects, and `search` outlives the call.
    // With an ordinary loop, the verifier would check the body once for each slot, at every start.
    unsafe { bpf_loop(SOCKET_SLOTS as u32, visit_slot as *mut _, (&raw mut search).cast(), 0) };
    search.doomed
}

/// The state of the loop over the sockets.
struct Search<'a> {
    files: u64,
    slots: &'a HeldSockets,
    doomed: u64,
}

/// Examines one socket for `bpf_loop`. It returns 1 to end the loop, and 0 to go on.
extern "C" fn visit_slot(index: u64, search: &mut Search) -> u64 {
    let Some(slot) = search.slots.get(index as usize).filter(|slot| slot.inode != 0) else {
        return 1;
    };
    let is_sole = is_sole_reference(search.files, slot.fd, slot.inode);
    search.doomed = opaque(search.doomed | u64::from(is_sole) << index).unwrap_or(0);
    0
}

/// Whether every user of the descriptor table is a thread of this process.
///
/// The table's count is read first. After that, the dying threads can only drop the table. So if as
/// many of them still use it as the count said, there is no room for a process that shares the table
/// by `CLONE_FILES`.
#[inline(never)]
fn table_is_private(files: u64, signal: u64) -> bool {
    let head = signal + offset!(signal_thread_head);
    let users = field!(files, files_count).unwrap_or(u32::MAX);
    let mut walk = Walk { files, head, node: head, unexplained: users.into() };
    // SAFETY: the callback has the signature that the helper expects, and `walk` outlives the call.
    // An ordinary loop would cost the verifier seconds.
    unsafe { bpf_loop(THREAD_LIMIT, visit_thread as *mut _, (&raw mut walk).cast(), 0) };
    users != 0 && walk.unexplained == 0
}

/// The state of the loop over the process's threads, which the kernel keeps in a circular list.
struct Walk {
    files: u64,
    head: u64,
    node: u64,
    /// The table's users that are not yet known to be threads of this process.
    unexplained: u64,
}

/// Examines the next thread for `bpf_loop`. It returns 1 to end the loop, and 0 to go on.
extern "C" fn visit_thread(_index: u64, walk: &mut Walk) -> u64 {
    walk.node = read(walk.node).unwrap_or(walk.head);
    if walk.node == walk.head || walk.unexplained == 0 {
        return 1;
    }
    if field!(walk.node - offset!(task_thread_node), task_files) == Some(walk.files) {
        walk.unexplained = opaque(walk.unexplained - 1).unwrap_or(u64::MAX);
    }
    0
}

/// Whether descriptor `fd` is still the socket with this inode, and is the only reference to it. A
/// forked child, a descriptor in flight and an io_uring registration each hold another.
#[inline(never)]
fn is_sole_reference(files: u64, fd: u32, socket: u32) -> bool {
    let check = || {
        if socket == 0 {
            return None;
        }
        let file = file_at(files, fd)?;
        let inode: u64 = field!(file, file_inode)?;
        let filesystem: u64 = field!(inode, inode_sb)?;
        let magic: u64 = field!(filesystem, sb_magic)?;
        let number: u64 = field!(inode, inode_ino)?;
        let references: u64 = field!(file, file_refs)?;
        let is_same_socket = magic == SOCKFS_MAGIC && number == u64::from(socket);
        Some(is_same_socket && references == offset!(file_refs_sole))
    };
    check().unwrap_or(false)
}
