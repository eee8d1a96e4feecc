//! The kernel side: report the exit of watched processes and the release of watched sockets.
//!
//! Every hook runs for the whole host, so each begins with one map look-up and usually ends there.

#![no_std]
#![no_main]
#![expect(unsafe_code, reason = "BPF helpers and map values are raw pointers")]

mod doomed;
mod kernel;
mod sender;

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    helpers::{bpf_get_current_pid_tgid, bpf_get_current_task, bpf_ktime_get_ns},
    macros::{btf_tracepoint, fentry, fexit, map},
    maps::{HashMap, PerCpuArray, RingBuf},
    programs::{BtfTracePointContext, FEntryContext, FExitContext},
};
use aya_log_ebpf::warn;
use presenced_ebpf::{Exited, LOSSES, OVERFLOWS, Released, Watch};

use crate::kernel::{field, offset};

const WATCH_LIMIT: u32 = 1 << 17;
const SPILL_LIMIT: u32 = 1 << 15;

#[map]
static PROCESSES: HashMap<u32, Watch> = HashMap::with_max_entries(WATCH_LIMIT, BPF_F_NO_PREALLOC);

/// Keyed by the socket's own inode, which an accepted connection does not share.
#[map]
static SOCKETS: HashMap<u32, u32> = HashMap::with_max_entries(WATCH_LIMIT, BPF_F_NO_PREALLOC);

/// The monitor sets the size.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(0, 0);

/// Exits that did not fit the ring, so that a mass kill loses no cause of death.
#[map]
static SPILLED: HashMap<u64, Exited> = HashMap::with_max_entries(SPILL_LIMIT, BPF_F_NO_PREALLOC);

#[map]
static DROPPED: PerCpuArray<u64> = PerCpuArray::with_max_entries(2, 0);

#[btf_tracepoint(function = "sched_process_exit")]
fn exit(ctx: BtfTracePointContext) -> u32 {
    report_exit::<true, _>(&ctx);
    0
}

/// Runs before memory teardown on kernels whose tracepoint comes after it.
#[fentry(function = "taskstats_exit")]
fn early_exit(ctx: FEntryContext) -> u32 {
    report_exit::<true, _>(&ctx);
    0
}

/// These two are for kernels before 5.17, which lack the `bpf_loop` that the proof needs.
#[btf_tracepoint(function = "sched_process_exit")]
fn exit_plain(ctx: BtfTracePointContext) -> u32 {
    report_exit::<false, _>(&ctx);
    0
}

#[fentry(function = "taskstats_exit")]
fn early_exit_plain(ctx: FEntryContext) -> u32 {
    report_exit::<false, _>(&ctx);
    0
}

#[btf_tracepoint(function = "signal_generate")]
fn signal(ctx: BtfTracePointContext) -> u32 {
    sender::note(ctx.arg(0), ctx.arg(1), ctx.arg(2), ctx.arg(4));
    0
}

/// On return, so that the socket is already unbound when the monitor probes it.
#[fexit(function = "unix_release")]
fn release(ctx: FExitContext) -> u32 {
    report_release(&ctx);
    0
}

#[inline(always)]
fn report_exit<const PROVES: bool, C>(ctx: &C) -> Option<()> {
    let pid = (bpf_get_current_pid_tgid() >> 32) as u32;
    // SAFETY: the verifier keeps a map value valid until the program returns.
    let watch = unsafe { PROCESSES.get(pid) }?;
    // SAFETY: the helper takes no arguments.
    let task = unsafe { bpf_get_current_task() };
    let signal: u64 = field!(task, task_signal)?;
    let live_threads: u32 = field!(signal, signal_live)?;
    if live_threads != 0 {
        return None;
    }
    let leader: u64 = field!(task, task_group_leader)?;
    let oom_mm: u64 = field!(signal, signal_oom_mm)?;
    let Watch { sockets, sender } = *watch;
    let event = Exited {
        monotonic_ns: now(),
        start_boottime_ns: field!(leader, task_start_boottime)?,
        pid,
        status: field!(signal, signal_group_exit_code)?,
        oom: u32::from(oom_mm != 0),
        padding: 0,
        comm: field!(leader, task_comm)?,
        sender,
        sockets,
        doomed: if PROVES { doomed::sockets(task, signal, &sockets) } else { 0 },
    };
    // Racing threads, and both exit hooks, can get this far. Only one of them deletes the entry.
    PROCESSES.remove(pid).ok()?;
    if EVENTS.output::<Exited>(&event, 0).is_err() {
        // With the start time, since the pid may be reused before this is read.
        let key = event.start_boottime_ns << 22 | u64::from(pid);
        #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy takes scarce stack")]
        overflow(ctx, SPILLED.insert(key, &event, 0).is_err());
    }
    Some(())
}

#[inline(always)]
fn report_release(ctx: &FExitContext) -> Option<()> {
    let socket: u64 = ctx.arg(0);
    let inode: u64 = field!(socket + offset!(socket_inode), inode_ino)?;
    let inode = inode as u32;
    // A look-up takes no lock, which a deletion would for every socket on the host.
    SOCKETS.get_ptr(inode)?;
    SOCKETS.remove(inode).ok()?;
    let event = Released { monotonic_ns: now(), inode, padding: 0 };
    if EVENTS.output::<Released>(&event, 0).is_err() {
        overflow(ctx, true);
    }
    Some(())
}

#[inline(never)]
fn overflow<C>(ctx: &C, is_lost: bool) {
    if is_lost && count(LOSSES) % 1024 == 1 {
        warn!(ctx, "the ring buffer is full; all sessions will be rechecked");
    }
    count(OVERFLOWS);
    // The ring may have been emptied since. If it is still full, its reader is yet to come.
    let _ = EVENTS.output::<u64>(&0, 0);
}

#[inline(always)]
fn count(counter: u32) -> u64 {
    let Some(count) = DROPPED.get_ptr_mut(counter) else { return 0 };
    // SAFETY: the slot is this CPU's own, and valid until the program returns.
    let count = unsafe { &mut *count };
    *count += 1;
    *count
}

#[inline(always)]
fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
