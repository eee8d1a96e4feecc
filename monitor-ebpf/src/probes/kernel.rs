//! How the probes read the kernel's structures. The offsets of their fields differ from kernel to
//! kernel, so the monitor finds them in the running kernel's type information (BTF) and passes them in.

use aya_ebpf::helpers::bpf_probe_read_kernel;
use presenced_ebpf::{Clock, Layout, PID_BITS, ProcessKey};

/// The monitor overwrites these zeros with the real offsets when it loads the probes.
#[unsafe(no_mangle)]
// SAFETY: `Layout` holds integers only.
pub static LAYOUT: Layout = unsafe { core::mem::zeroed() };

/// The monitor overwrites this too.
#[unsafe(no_mangle)]
pub static CLOCK: Clock = Clock { offset_ns: 0, tick_ns: 1 };

/// Gives the offset that has this name in `LAYOUT`.
macro_rules! offset {
    ($name:ident) => {
        u64::from($crate::kernel::overridden(&$crate::kernel::LAYOUT.$name))
    };
}

/// Reads a field of the kernel structure at address `$base`, or gives `None` if it cannot be read.
macro_rules! field {
    ($base:expr, $name:ident) => {
        $crate::kernel::read($base + $crate::kernel::offset!($name))
    };
}

pub(crate) use {field, offset};

/// Reads a field of `LAYOUT` or `CLOCK` at run time. The compiler would otherwise assume that it still
/// has its first value.
#[inline(always)]
pub fn overridden<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(value) }
}

/// Copies a value out of kernel memory.
#[inline(always)]
pub fn read<T: zerocopy::FromBytes>(address: u64) -> Option<T> {
    // SAFETY: the helper returns an error for a bad address, and any bytes are a valid `T`.
    unsafe { bpf_probe_read_kernel(address as *const T) }.ok()
}

/// Returns the same value, but hides it from the verifier. The verifier would otherwise follow each
/// value that a loop can produce, until it reached its instruction limit and refused the program.
#[inline(always)]
pub fn opaque(value: u64) -> Option<u64> {
    read(&raw const value as u64)
}

/// Returns the key of the process that this thread belongs to.
#[inline(always)]
pub fn process_of(task: u64) -> Option<ProcessKey> {
    let pid: u32 = field!(task, task_tgid)?;
    let leader: u64 = field!(task, task_group_leader)?;
    let start_ns: u64 = field!(leader, task_start_boottime)?;
    let start_ns = start_ns.wrapping_add_signed(overridden(&CLOCK.offset_ns));
    let start = start_ns.checked_div(overridden(&CLOCK.tick_ns))?;
    Some(start << PID_BITS | u64::from(pid))
}

/// Returns the address of the `struct file` at a descriptor. `files` is that of a `files_struct`.
#[inline(always)]
pub fn file_at(files: u64, fd: u32) -> Option<u64> {
    let table: u64 = field!(files, files_fdt)?;
    let capacity: u32 = field!(table, fdtable_max_fds)?;
    if fd >= capacity {
        return None;
    }
    let array: u64 = field!(table, fdtable_fd)?;
    read(array + u64::from(fd) * 8)
}
