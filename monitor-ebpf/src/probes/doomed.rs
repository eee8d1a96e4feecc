//! The proof that an exiting process takes a socket with it. Any doubt answers "no".

use presenced_ebpf::{SOCKET_SLOTS, Slot};

use crate::kernel::{field, offset, read};

const SOCKFS_MAGIC: u64 = 0x534F_434B;
const THREAD_LIMIT: u32 = 256;

#[inline(always)]
pub fn sockets(task: u64, signal: u64, slots: &[Slot; SOCKET_SLOTS]) -> [u32; SOCKET_SLOTS] {
    let mut doomed = [0; SOCKET_SLOTS];
    if slots[0].inode == 0 {
        return doomed;
    }
    let files = field!(task, task_files).unwrap_or(0);
    // A sibling that lets go in mid-count spoils a count, so a refusal gets a second try.
    if !table_is_private(files, signal) && !table_is_private(files, signal) {
        return doomed;
    }
    for (slot, doomed) in slots.iter().zip(&mut doomed) {
        if slot.inode != 0 && is_sole_reference(files, slot.fd, slot.inode) {
            *doomed = slot.inode;
        }
    }
    doomed
}

/// Whether every user of the descriptor table is a thread of this process.
///
/// The table's count is read first. The dying threads can only let go after that, so finding as
/// many of them as the count leaves no room for a process that shares the table by `CLONE_FILES`.
#[inline(never)]
fn table_is_private(files: u64, signal: u64) -> bool {
    let mut users: u32 = field!(files, files_count).unwrap_or(0);
    let head = signal + offset!(signal_thread_head);
    let mut node = head;
    for _ in 0..THREAD_LIMIT {
        node = read(node).unwrap_or(head);
        if node == head || users == 0 {
            return false;
        }
        let thread = node - offset!(task_thread_node);
        if field!(thread, task_files) == Some(files) {
            users -= 1;
            if users == 0 {
                return true;
            }
        }
    }
    false
}

/// A forked child, a descriptor in flight and an io_uring registration each hold a reference.
#[inline(never)]
fn is_sole_reference(files: u64, fd: u32, socket: u32) -> bool {
    let check = || {
        let table: u64 = field!(files, files_fdt)?;
        let capacity: u32 = field!(table, fdtable_max_fds)?;
        if fd >= capacity {
            return None;
        }
        let array: u64 = field!(table, fdtable_fd)?;
        let file: u64 = read(array + u64::from(fd) * 8)?;
        let inode: u64 = field!(file, file_inode)?;
        let filesystem: u64 = field!(inode, inode_sb)?;
        let magic: u64 = field!(filesystem, sb_magic)?;
        let number: u64 = field!(inode, inode_ino)?;
        let references: u64 = field!(file, file_refs)?;
        let is_ours = magic == SOCKFS_MAGIC && number == u64::from(socket);
        Some(is_ours && references == offset!(file_refs_sole))
    };
    check().unwrap_or(false)
}
