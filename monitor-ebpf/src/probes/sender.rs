//! One half of the signal probe. It remembers who sent a watched process each signal that could kill
//! it, and who had started that sender, so that the monitor can name the killer.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    helpers::{bpf_get_current_pid_tgid, bpf_get_current_task, bpf_get_current_uid_gid},
    macros::map,
    maps::HashMap,
};
use presenced_ebpf::{ProcessKey, Sender, SignalHistory, SignalOrigin, SignalOrigins};

use crate::{
    forks,
    kernel::{field, process_of},
    now,
};

const ORIGINS_LIMIT: u32 = 1 << 15;

/// Where each signal came from, for the watched processes that have had one. The monitor reads an
/// entry when its process has exited, and deletes it.
#[map]
static ORIGINS: HashMap<ProcessKey, SignalOrigins> =
    HashMap::with_max_entries(ORIGINS_LIMIT, BPF_F_NO_PREALLOC);

/// A new entry is copied from here, because it does not fit a probe's stack.
// SAFETY: `SignalOrigins` holds integers only.
static NO_ORIGINS: SignalOrigins = unsafe { core::mem::zeroed() };

/// A bit for each signal that never kills: SIGCHLD, SIGCONT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU and
/// SIGURG, which are 17 to 23, and SIGWINCH.
const HARMLESS: u64 = 0b111_1111 << 17 | 1 << 28;

/// The tracepoint's two results that mean that the signal was queued.
const TRACE_SIGNAL_DELIVERED: u32 = 0;
const TRACE_SIGNAL_LOSE_INFO: u32 = 4;

/// Node and many others catch a signal, tidy up and raise it again. If that takes less than this
/// time, the first sender still counts as the killer.
const RERAISE_NS: u64 = 250_000_000;

/// `history` is that of the process with `target_pid`. `None` only means that nothing was recorded.
#[inline(always)]
pub fn record(
    history: &mut SignalHistory,
    signal: u32,
    info: u64,
    target_task: u64,
    target_pid: u32,
    result: u32,
) -> Option<()> {
    let was_queued = matches!(result, TRACE_SIGNAL_DELIVERED | TRACE_SIGNAL_LOSE_INFO);
    let is_harmless = signal < 64 && (HARMLESS >> signal) & 1 == 1;
    if !was_queued || is_harmless {
        return None;
    }
    let mut sender = Sender { monotonic_ns: now(), signal, ..Sender::default() };
    if is_sent_by_current_task(info) {
        sender.pid = (bpf_get_current_pid_tgid() >> 32) as u32;
        let previous = history.slot_for(signal);
        let is_raised_again = sender.pid == target_pid
            && previous.signal == signal
            && sender.monotonic_ns - previous.monotonic_ns < RERAISE_NS;
        if is_raised_again {
            return None;
        }
        // SAFETY: the helper takes no arguments.
        let task = unsafe { bpf_get_current_task() };
        let leader: u64 = field!(task, task_group_leader)?;
        sender.uid = bpf_get_current_uid_gid() as u32;
        sender.comm = field!(leader, task_comm)?;
    }
    let index = history.record(sender);
    record_origin(&sender, target_task, target_pid, index)
}

#[inline(always)]
fn record_origin(sender: &Sender, target_task: u64, target_pid: u32, index: usize) -> Option<()> {
    let target = process_of(target_task)?;
    if ORIGINS.get_ptr(target).is_none() {
        #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy takes scarce stack")]
        ORIGINS.insert(target, &NO_ORIGINS, BPF_NOEXIST.into()).ok()?;
    }
    // SAFETY: the value is valid until the program returns, and the target's signal lock is held.
    let origin = unsafe { &mut *ORIGINS.get_ptr_mut(target)? }.get_mut(index)?;
    // However long a process takes to raise a signal again, it is the first sender that began its exit.
    let is_raised_again = sender.pid == target_pid
        && origin.sender.signal == sender.signal
        && origin.sender.pid != target_pid;
    if is_raised_again {
        return None;
    }
    origin.sender = *sender;
    origin.process = 0;
    origin.root = 0;
    for ancestor in &mut origin.ancestors {
        ancestor.process = 0;
    }
    if sender.pid == 0 { None } else { describe_current_task(origin) }
}

/// Fills in the running process's tree and its ancestors.
#[inline(never)]
fn describe_current_task(origin: &mut SignalOrigin) -> Option<()> {
    // SAFETY: the helper takes no arguments.
    let mut task = unsafe { bpf_get_current_task() };
    origin.process = process_of(task)?;
    origin.root = forks::root_of(origin.process);
    for ancestor in &mut origin.ancestors {
        // A task's parent is the thread that forked it, which need not be its process's main thread.
        let parent: u64 = field!(task, task_real_parent)?;
        task = field!(parent, task_group_leader)?;
        // The parent of init is the idle task, which is no process.
        if field!(task, task_tgid) == Some(0_u32) {
            break;
        }
        let credentials: u64 = field!(task, task_real_cred)?;
        ancestor.uid = field!(credentials, cred_uid)?;
        ancestor.comm = field!(task, task_comm)?;
        ancestor.process = process_of(task)?;
    }
    Some(())
}

/// Whether the running task asked for this signal. For a fault, a timer or the out-of-memory killer,
/// it only happens to be running.
#[inline(always)]
fn is_sent_by_current_task(info: u64) -> bool {
    // The kernel passes these two in place of a pointer.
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
