//! Reads of kernel structures, at offsets that the monitor finds in the running kernel's BTF.

use aya_ebpf::helpers::bpf_probe_read_kernel;
use presenced_ebpf::Layout;

#[unsafe(no_mangle)]
// SAFETY: `Layout` holds integers only.
pub static LAYOUT: Layout = unsafe { core::mem::zeroed() };

macro_rules! offset {
    ($name:ident) => {
        u64::from($crate::kernel::overridden(&$crate::kernel::LAYOUT.$name))
    };
}

macro_rules! field {
    ($base:expr, $name:ident) => {
        $crate::kernel::read($base + $crate::kernel::offset!($name))
    };
}

pub(crate) use {field, offset};

/// Keeps the compiler from folding in the zero that the loader replaces.
#[inline(always)]
pub fn overridden(value: &u32) -> u32 {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(value) }
}

#[inline(always)]
pub fn read<T: zerocopy::FromBytes>(address: u64) -> Option<T> {
    // SAFETY: the helper returns an error for a bad address, and any bytes are a valid `T`.
    unsafe { bpf_probe_read_kernel(address as *const T) }.ok()
}

/// The same value, but unknown to the verifier, which would otherwise follow each value that a loop
/// can give it until it runs out of patience.
#[inline(always)]
pub fn opaque(value: u64) -> Option<u64> {
    read(&raw const value as u64)
}
