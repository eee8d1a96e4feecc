//! The lock probe. It tells the monitor whether one of the monitor's own open files can have a lock.
//!
//! The kernel gives an inode a list of locks when anyone first takes a lock or a lease on it, and keeps
//! the list for as long as the inode. So an inode that has no list has no lock of any kind.

use core::ffi::c_void;

use aya_ebpf::{helpers::bpf_get_current_task, programs::RawTracePointContext};
use presenced_ebpf::NEVER_LOCKED;

use crate::kernel::{field, file_at};

/// This is attached to no tracepoint. The monitor runs it with `BPF_PROG_TEST_RUN`, on the calling
/// thread, and passes a descriptor as its argument. aya's macro is not used, since that always returns 0.
#[unsafe(no_mangle)]
#[unsafe(link_section = "raw_tp")]
extern "C" fn locks(arguments: *mut c_void) -> u32 {
    let fd = RawTracePointContext::new(arguments).arg(0);
    if address_of_lock_list(fd) == Some(0) { NEVER_LOCKED } else { 0 }
}

#[inline(always)]
fn address_of_lock_list(fd: u32) -> Option<u64> {
    // SAFETY: the helper takes no arguments.
    let task = unsafe { bpf_get_current_task() };
    let file = file_at(field!(task, task_files)?, fd)?;
    let inode: u64 = field!(file, file_inode)?;
    field!(inode, inode_flctx)
}
