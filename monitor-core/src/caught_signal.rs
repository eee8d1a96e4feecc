//! Decides which signal, if any, made a process exit by itself.
//!
//! Many programs catch SIGTERM, tidy up and exit. Their wait status then names no signal, and they may
//! have had several.

use core::time::Duration;

/// A signal that came longer than this before the exit is not taken for its cause.
const WINDOW: Duration = Duration::from_secs(10);

// These numbers are the same on x86-64 and on arm64.
const SIGHUP: u32 = 1;
const SIGINT: u32 = 2;
const SIGQUIT: u32 = 3;
const SIGTERM: u32 = 15;
const SIGXCPU: u32 = 24;

/// The last delivery of one signal to a process that has now exited.
#[derive(Clone, Copy, Debug)]
pub struct ReceivedSignal {
    pub number: u32,
    pub before_exit: Duration,
    pub source: SignalSource,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SignalSource {
    Itself,
    OtherProcess,
    /// That includes a terminal's signals, such as for Ctrl-C.
    Kernel,
}

/// Returns the index of the signal that began the exit. `status` is the exit code, or 128 more than the
/// number of a signal with which the process has killed itself.
pub fn signal_that_began_exit(signals: &[ReceivedSignal], status: i32) -> Option<usize> {
    let candidates = signals.iter().enumerate().filter(|(_, signal)| may_ask_to_exit(signal));
    let best = candidates.max_by_key(|(_, signal)| {
        let is_in_status = status == 128 + signal.number as i32;
        // SIGHUP and the signals that users define often ask only for a reload.
        let usually_ends = matches!(signal.number, SIGINT | SIGQUIT | SIGTERM);
        (is_in_status, usually_ends, signal.number == SIGHUP, signal.before_exit)
    });
    best.map(|(index, _)| index)
}

/// A process's own signals, such as a SIGPIPE while it tidies up, and its timers are no such request.
fn may_ask_to_exit(signal: &ReceivedSignal) -> bool {
    let is_request = match signal.source {
        SignalSource::Itself => false,
        SignalSource::OtherProcess => true,
        SignalSource::Kernel => {
            matches!(signal.number, SIGHUP | SIGINT | SIGQUIT | SIGTERM | SIGXCPU)
        }
    };
    is_request && signal.before_exit <= WINDOW
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::{SignalSource::*, *};

    const SIGUSR1: u32 = 10;
    const SIGPIPE: u32 = 13;
    const SIGALRM: u32 = 14;

    /// Each signal is its number, the seconds before the exit, and its source.
    fn cause(signals: &[(u32, u64, SignalSource)], status: i32) -> Option<u32> {
        let received = |&(number, seconds, source)| ReceivedSignal {
            number,
            before_exit: Duration::from_secs(seconds),
            source,
        };
        let signals: Vec<_> = signals.iter().map(received).collect();
        signal_that_began_exit(&signals, status).map(|index| signals[index].number)
    }

    #[test]
    fn only_a_recent_request_from_outside_counts() {
        assert_eq!(cause(&[(SIGTERM, 10, OtherProcess)], 0), Some(SIGTERM));
        assert_eq!(cause(&[(SIGTERM, 11, OtherProcess)], 143), None);
        assert_eq!(cause(&[(SIGINT, 1, Kernel)], 1), Some(SIGINT));
        assert_eq!(cause(&[(SIGALRM, 1, Kernel), (SIGPIPE, 1, Itself)], 141), None);
    }

    #[test]
    fn the_first_request_to_end_began_the_exit() {
        let reload = (SIGHUP, 9, OtherProcess);
        let rotation = (SIGUSR1, 10, OtherProcess);
        let term = (SIGTERM, 5, OtherProcess);
        let interrupt = (SIGINT, 1, Kernel);
        assert_eq!(
            cause(&[rotation, reload, interrupt, term, (SIGPIPE, 0, Itself)], 0),
            Some(SIGTERM)
        );
        assert_eq!(cause(&[reload, rotation], 0), Some(SIGHUP));
        assert_eq!(cause(&[rotation], 0), Some(SIGUSR1));
    }

    #[test]
    fn the_status_can_name_a_later_signal() {
        assert_eq!(cause(&[(SIGTERM, 5, OtherProcess), (SIGINT, 1, Kernel)], 130), Some(SIGINT));
    }
}
