//! What the signal probe notes in its maps when a watched process is signalled, and what it reports.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{ANCESTOR_SLOTS, ProcessKey};

/// The signal probe remembers the senders of this many different signals for each process.
pub const SENDER_SLOTS: usize = 8;

/// Linux numbers its signals from 1 to this.
pub const SIGNAL_COUNT: usize = 64;

/// The signal probe reports a stop or a continuation of one process at most once in this time.
pub const JOB_CONTROL_INTERVAL_NS: u64 = 100_000_000;

/// The signal probe's report that a watched process has been sent SIGCONT, or a signal that stops it.
/// It proves nothing, and is left out whenever it could take room from the report of an exit.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct JobControlSignal {
    pub process: ProcessKey,
    /// This gives the message a size that no other kind has.
    pub padding: [u64; 2],
}

/// The process that sent a signal, and when it did. A `pid` of 0 means that the kernel sent it.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
pub struct Sender {
    pub monotonic_ns: u64,
    pub signal: u32,
    pub pid: u32,
    pub uid: u32,
    pub padding: u32,
    pub comm: [u8; 16],
}

/// The latest sender of each signal that a process has received. This is the value of the `PROCESSES`
/// map, whose key is a pid, and it starts as all zeros.
///
/// Nobody knows which signal was fatal until the process exits, because it may block a signal, or
/// catch it and raise it again. So each signal number keeps a sender of its own.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct SignalHistory {
    senders: [Sender; SENDER_SLOTS],
    /// For each signal number, the index in `senders` that it used last. An index spares the probes a
    /// loop, each path through which the verifier would have to follow.
    slot_of_signal: [u8; SIGNAL_COUNT],
    /// How often a signal has taken a new slot. The slots are handed out in rotation.
    slots_taken: u64,
    /// When a stop or a continuation was last reported.
    pub job_control_reported_ns: u64,
}

impl SignalHistory {
    /// Returns the slot that `signal` used last. It holds that signal's sender only if its `signal`
    /// field says so: the signal may never have come, or another may have taken the slot since.
    #[inline(always)]
    pub fn slot_for(&self, signal: u32) -> &Sender {
        &self.senders[self.index_for(signal)]
    }

    /// Whether the process has received no signal that can kill.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.slots_taken == 0
    }

    /// Stores `sender` in place of the previous sender of the same signal. Returns the slot's index.
    #[inline(always)]
    pub fn record(&mut self, sender: Sender) -> usize {
        let mut index = self.index_for(sender.signal);
        if self.senders[index].signal != sender.signal {
            index = self.slots_taken as usize % SENDER_SLOTS;
            self.slots_taken = self.slots_taken.wrapping_add(1);
            self.slot_of_signal[sender.signal as usize % SIGNAL_COUNT] = index as u8;
        }
        self.senders[index] = sender;
        index
    }

    /// The remainders show the verifier that both indexes are in bounds.
    #[inline(always)]
    fn index_for(&self, signal: u32) -> usize {
        usize::from(self.slot_of_signal[signal as usize % SIGNAL_COUNT]) % SENDER_SLOTS
    }
}

/// One of a sender's ancestors, as it was when the signal was sent. An unused slot is all zeros.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct Ancestor {
    pub process: ProcessKey,
    pub uid: u32,
    pub padding: u32,
    pub comm: [u8; 16],
}

/// A signal, with the place of its sender among the host's processes.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
pub struct SignalOrigin {
    pub sender: Sender,
    /// The sender itself, and the root of the tree that it was in. Either is 0 if there is none.
    pub process: ProcessKey,
    pub root: ProcessKey,
    /// The sender's parent comes first.
    pub ancestors: [Ancestor; ANCESTOR_SLOTS],
}

/// The value of the `ORIGINS` map, whose key is a [`ProcessKey`]. The indexes are those of the process's
/// [`SignalHistory`]. This is several times as large, so a process gets one only when it is signalled.
pub type SignalOrigins = [SignalOrigin; SENDER_SLOTS];
