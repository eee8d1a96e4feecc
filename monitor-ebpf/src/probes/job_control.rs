//! The other half of the signal probe. It tells the monitor when a watched process is stopped or
//! continued, so that the monitor need not poll for that.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_RING_SIZE};
use presenced_ebpf::{JOB_CONTROL_INTERVAL_NS, JobControlSignal, SignalHistory};

use crate::{EVENTS, kernel::process_of, now};

/// SIGSTOP, SIGTSTP and SIGTTIN have the numbers between these two.
const SIGCONT: u32 = 18;
const SIGTTOU: u32 = 22;

/// These reports may fill one part in this many of the ring buffer. The rest is kept for exits.
const RING_SHARE: u64 = 16;

/// `None` only means that nothing was reported.
#[inline(always)]
pub fn report(history: &mut SignalHistory, signal: u32, target_task: u64) -> Option<()> {
    if !(SIGCONT..=SIGTTOU).contains(&signal) {
        return None;
    }
    // Programs such as cpulimit stop and continue a process many times in a second.
    let monotonic_ns = now();
    if monotonic_ns - history.job_control_reported_ns < JOB_CONTROL_INTERVAL_NS {
        return None;
    }
    history.job_control_reported_ns = monotonic_ns;
    if EVENTS.query(BPF_RB_AVAIL_DATA.into()) > EVENTS.query(BPF_RB_RING_SIZE.into()) / RING_SHARE {
        return None;
    }
    let message = JobControlSignal { process: process_of(target_task)?, padding: [0; 2] };
    EVENTS.output::<JobControlSignal>(&message, 0).ok()
}
