//! The two probes that report a process which takes a name that the monitor looks for. That is how it
//! finds a program that announces itself with no file.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    helpers::bpf_probe_read_kernel_str_bytes,
    macros::{btf_tracepoint, map},
    maps::{LpmTrie, RingBuf, lpm_trie::Key},
    programs::BtfTracePointContext,
};
use presenced_ebpf::Named;

use crate::kernel::field;

const PREFIX_LIMIT: u32 = 1024;

/// The beginnings of the names that are wanted. The value is unused. A whole name is entered with the
/// zero byte that ends it.
#[map]
static NAME_PREFIXES: LpmTrie<[u8; 16], u32> =
    LpmTrie::with_max_entries(PREFIX_LIMIT, BPF_F_NO_PREALLOC);

/// The monitor sets the size when it loads the probes.
#[map]
static NAMED: RingBuf = RingBuf::with_byte_size(0, 0);

/// This probe runs when the new program's command line is in place.
#[btf_tracepoint(function = "sched_process_exec")]
fn exec(ctx: BtfTracePointContext) -> u32 {
    report_exec(ctx.arg(0));
    0
}

/// Some programs set their own name after they have started, as Node's `process.title` does.
#[btf_tracepoint(function = "task_rename")]
fn rename(ctx: BtfTracePointContext) -> u32 {
    report_rename(ctx.arg(0), ctx.arg(1));
    0
}

#[inline(always)]
fn report_exec(task: u64) -> Option<()> {
    report_if_wanted(task, field!(task, task_comm)?)
}

#[inline(always)]
fn report_rename(task: u64, new_name: u64) -> Option<()> {
    let mut comm = [0; 16];
    // SAFETY: the helper returns an error for a bad address.
    unsafe { bpf_probe_read_kernel_str_bytes(new_name as *const u8, &mut comm) }.ok()?;
    report_if_wanted(task, comm)
}

#[inline(always)]
fn report_if_wanted(task: u64, comm: [u8; 16]) -> Option<()> {
    NAME_PREFIXES.get(Key::new(8 * comm.len() as u32, comm))?;
    let pid: u32 = field!(task, task_tgid)?;
    // A process has the name of its main thread.
    if field!(task, task_pid) != Some(pid) {
        return None;
    }
    // A report that does not fit is dropped. The monitor lists /proc soon after any report.
    NAMED.output::<Named>(Named { pid, comm }, 0).ok()
}
