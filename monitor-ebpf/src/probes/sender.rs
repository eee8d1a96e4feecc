//! Remembers who last sent a watched process a signal that could end it.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_current_task, bpf_get_current_uid_gid};
use presenced_ebpf::Sender;

use crate::{PROCESSES, kernel::field, now};

/// SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG and SIGWINCH never kill.
const HARMLESS: u64 = 0b111_1111 << 17 | 1 << 28;

const TRACE_SIGNAL_DELIVERED: u32 = 0;
const TRACE_SIGNAL_LOSE_INFO: u32 = 4;

/// Node and many others catch a signal, tidy up and raise it again. Within this time, the first
/// sender stays the killer.
const RERAISE_NS: u64 = 250_000_000;

#[inline(always)]
pub fn note(signal: u32, info: u64, target: u64, result: u32) -> Option<()> {
    let target: u32 = field!(target, task_tgid)?;
    // SAFETY: the value is valid until the program returns, and the target's signal lock, which
    // the kernel holds here, keeps out other writers.
    let last = unsafe { &mut (*PROCESSES.get_ptr_mut(target)?).sender };
    let queued = matches!(result, TRACE_SIGNAL_DELIVERED | TRACE_SIGNAL_LOSE_INFO);
    if !queued || (signal < 64 && HARMLESS >> signal & 1 == 1) {
        return None;
    }
    let monotonic_ns = now();
    if !comes_from_current(info) {
        *last = Sender { monotonic_ns, signal, ..Sender::default() };
        return Some(());
    }
    let pid = (bpf_get_current_pid_tgid() >> 32) as u32;
    if pid == target && signal == last.signal && monotonic_ns - last.monotonic_ns < RERAISE_NS {
        return None;
    }
    // SAFETY: the helper takes no arguments.
    let task = unsafe { bpf_get_current_task() };
    let leader: u64 = field!(task, task_group_leader)?;
    *last = Sender {
        monotonic_ns,
        signal,
        pid,
        uid: bpf_get_current_uid_gid() as u32,
        padding: 0,
        comm: field!(leader, task_comm)?,
    };
    Some(())
}

/// For a fault, a timer or the out-of-memory killer, the current task is a bystander.
#[inline(always)]
fn comes_from_current(info: u64) -> bool {
    const SEND_SIG_NOINFO: u64 = 0;
    const SEND_SIG_PRIV: u64 = 1;
    const SI_USER: i32 = 0;
    const SI_QUEUE: i32 = -1;
    const SI_TKILL: i32 = -6;
    match info {
        SEND_SIG_NOINFO => true,
        SEND_SIG_PRIV => false,
        _ => matches!(field!(info, siginfo_code), Some(SI_USER | SI_QUEUE | SI_TKILL)),
    }
}
