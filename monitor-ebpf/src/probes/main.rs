//! The eBPF probes, which run in the kernel. They report the exit of a watched process and the release
//! of a watched socket. The monitor's `sources::ebpf` loads them, says what to watch through the maps
//! below, and reads their reports from a ring buffer. Each runs for the whole host, so it begins with
//! one map look-up and usually ends there.
//!
//! `forks.rs` and `names.rs` have further probes, which are attached only when something needs them.
//! `locks.rs` has one that is attached to nothing, and that the monitor runs itself.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "only an intrinsic gives the BPF target an atomic addition")]
#![expect(unsafe_code, reason = "BPF helpers and map values are raw pointers")]

mod doomed;
mod forks;
mod job_control;
mod kernel;
mod locks;
mod names;
mod sender;

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    helpers::{bpf_get_current_pid_tgid, bpf_get_current_task, bpf_ktime_get_ns},
    macros::{btf_tracepoint, fentry, fexit, map},
    maps::{HashMap, PerCpuArray, RingBuf},
    programs::{BtfTracePointContext, FEntryContext, FExitContext},
};
use aya_log_ebpf::warn;
use presenced_ebpf::{Exited, HeldSockets, LOSSES, OVERFLOWS, PID_BITS, Released, SignalHistory};

use crate::kernel::{field, offset};

const WATCH_LIMIT: u32 = 1 << 17;
const SPILL_LIMIT: u32 = 1 << 15;

/// The watched processes, by pid. The monitor creates and deletes entries, but never rewrites one,
/// because that would discard whatever the signal probe wrote at the same moment.
#[map]
static PROCESSES: HashMap<u32, SignalHistory> =
    HashMap::with_max_entries(WATCH_LIMIT, BPF_F_NO_PREALLOC);

/// The sockets that the exit probe examines when a process exits, by pid. Only the monitor writes here.
#[map]
static HELD_SOCKETS: HashMap<u32, HeldSockets> =
    HashMap::with_max_entries(WATCH_LIMIT, BPF_F_NO_PREALLOC);

/// The watched sockets. The key is the socket's own inode, which an accepted connection does not
/// share, and the value is unused.
#[map]
static SOCKETS: HashMap<u32, u32> = HashMap::with_max_entries(WATCH_LIMIT, BPF_F_NO_PREALLOC);

/// The reports for the monitor, which sets the size when it loads the probes.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(0, 0);

/// Exits that did not fit the ring buffer wait here, so that a mass kill loses no cause of death.
#[map]
static SPILLED: HashMap<u64, Exited> = HashMap::with_max_entries(SPILL_LIMIT, BPF_F_NO_PREALLOC);

/// The counters `OVERFLOWS` and `LOSSES`.
#[map]
static DROPPED: PerCpuArray<u64> = PerCpuArray::with_max_entries(2, 0);

#[btf_tracepoint(function = "sched_process_exit")]
fn exit(ctx: BtfTracePointContext) -> u32 {
    report_exit::<true, _>(&ctx, may_be_last_thread(&ctx));
    0
}

/// This probe runs before the process frees its memory, on kernels whose tracepoint comes after that.
#[fentry(function = "taskstats_exit")]
fn early_exit(ctx: FEntryContext) -> u32 {
    report_exit::<true, _>(&ctx, ctx.arg::<u32>(1) != 0);
    0
}

/// The two plain probes do not examine sockets. That needs `bpf_loop`, which came in Linux 5.17.
#[btf_tracepoint(function = "sched_process_exit")]
fn exit_plain(ctx: BtfTracePointContext) -> u32 {
    report_exit::<false, _>(&ctx, may_be_last_thread(&ctx));
    0
}

#[fentry(function = "taskstats_exit")]
fn early_exit_plain(ctx: FEntryContext) -> u32 {
    report_exit::<false, _>(&ctx, ctx.arg::<u32>(1) != 0);
    0
}

#[btf_tracepoint(function = "signal_generate")]
fn signal(ctx: BtfTracePointContext) -> u32 {
    note_signal(ctx.arg(0), ctx.arg(1), ctx.arg(2), ctx.arg(4));
    0
}

/// Runs in the sender's context. `info` and `target_task` are the kernel's pointers to the signal's
/// `kernel_siginfo` and to the receiving thread.
#[inline(always)]
fn note_signal(signal: u32, info: u64, target_task: u64, result: u32) -> Option<()> {
    let target_pid: u32 = field!(target_task, task_tgid)?;
    // SAFETY: the value is valid until the program returns, and the target's signal lock, which
    // the kernel holds here, keeps out other writers.
    let history = unsafe { &mut *PROCESSES.get_ptr_mut(target_pid)? };
    job_control::report(history, signal, target_task);
    sender::record(history, signal, info, target_task, target_pid, result)
}

/// This probe runs when the function returns, so that the socket is already unbound when the monitor
/// tries to connect to it.
#[fexit(function = "unix_release")]
fn release(ctx: FExitContext) -> u32 {
    report_release(&ctx);
    0
}

/// Returns the exit tracepoint's argument `group_dead`, or true on a kernel that has no such argument.
/// The verifier knows `LAYOUT`, so it does not object to an argument that is never read.
#[inline(always)]
fn may_be_last_thread(ctx: &BtfTracePointContext) -> bool {
    offset!(has_group_dead) == 0 || ctx.arg::<u32>(1) != 0
}

/// Runs in every exiting thread, and reports if it is the last thread of a watched process.
///
/// Other threads can also see that none is left. But only the last one stores the peak of the
/// process's memory, so `may_be_last` keeps them from reporting before it has.
#[inline(always)]
fn report_exit<const EXAMINES_SOCKETS: bool, C>(ctx: &C, may_be_last: bool) -> Option<()> {
    let pid = (bpf_get_current_pid_tgid() >> 32) as u32;
    // SAFETY: the verifier keeps a map value valid until the program returns.
    let history = unsafe { PROCESSES.get(pid) }?;
    // SAFETY: the helper takes no arguments.
    let task = unsafe { bpf_get_current_task() };
    let signal: u64 = field!(task, task_signal)?;
    let live_threads: u32 = field!(signal, signal_live)?;
    if !may_be_last || live_threads != 0 {
        return None;
    }
    let monotonic_ns = now();
    // The sockets are examined before the event is filled in, which is less work for the verifier.
    let mut sockets = HeldSockets::default();
    let mut doomed = 0;
    if EXAMINES_SOCKETS {
        // SAFETY: the verifier keeps a map value valid until the program returns.
        if let Some(held) = unsafe { HELD_SOCKETS.get(pid) } {
            sockets = *held;
            doomed = doomed::sockets(task, signal, &sockets);
        }
    }
    let leader: u64 = field!(task, task_group_leader)?;
    let oom_mm: u64 = field!(signal, signal_oom_mm)?;
    let status: u32 = field!(signal, signal_group_exit_code)?;
    let fatal_signal = status & 0x7F;
    let event = Exited {
        monotonic_ns,
        start_boottime_ns: field!(leader, task_start_boottime)?,
        pid,
        status,
        oom: u32::from(oom_mm != 0),
        was_signalled: u32::from(!history.is_empty()),
        peak_rss_pages: field!(signal, signal_maxrss)?,
        comm: field!(leader, task_comm)?,
        sender: *history.slot_for(fatal_signal),
        sockets,
        doomed,
    };
    // Racing threads, and both exit probes, can get this far. Only the one that deletes the entry
    // goes on to report.
    PROCESSES.remove(pid).ok()?;
    if EVENTS.output::<Exited>(&event, 0).is_err() {
        // The key includes the start time, since the pid may be reused before the monitor reads this.
        let key = event.start_boottime_ns << PID_BITS | u64::from(pid);
        #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy takes scarce stack")]
        let is_lost = SPILLED.insert(key, &event, 0).is_err();
        note_overflow(ctx, is_lost);
    }
    Some(())
}

/// Runs for every UNIX socket that is released, and reports if it is a watched one.
#[inline(always)]
fn report_release(ctx: &FExitContext) -> Option<()> {
    let socket: u64 = ctx.arg(0);
    let inode: u64 = field!(socket + offset!(socket_inode), inode_ino)?;
    let inode = inode as u32;
    // The look-up comes first because it takes no lock. A deletion takes one even if it finds nothing.
    SOCKETS.get_ptr(inode)?;
    SOCKETS.remove(inode).ok()?;
    let event = Released { monotonic_ns: now(), inode, padding: 0 };
    if EVENTS.output::<Released>(&event, 0).is_err() {
        note_overflow(ctx, true);
    }
    Some(())
}

/// Counts a report that did not fit the ring buffer, and makes sure that the monitor notices.
#[inline(never)]
fn note_overflow<C>(ctx: &C, is_lost: bool) {
    if is_lost {
        let losses = increment(LOSSES);
        if losses % 1024 == 1 {
            warn!(ctx, "the ring buffer is full; all sessions will be rechecked");
        }
    }
    increment(OVERFLOWS);
    // The monitor may have emptied the ring buffer before the counters rose, so this short message
    // tells it to read them. If the buffer is still full, the monitor will read them anyway.
    let _ = EVENTS.output::<u64>(&0, 0);
}

/// Adds one to a counter in `DROPPED`, and returns its new value on this CPU.
#[inline(always)]
fn increment(counter: u32) -> u64 {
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
