//! Builds the `exit` field of an event, which says how a process ended. The input is either a plain wait
//! status, or the eBPF exit probe's report, which also knows who sent each signal.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus, time::Duration};

use presenced_api::{AfterSignal, Ancestor, ExitCause, Sender};
use presenced_core::{Process, ReceivedSignal, SignalSource, signal_that_began_exit};
use presenced_ebpf::{self as ebpf, SignalOrigin};

use crate::sources::ebpf::{ExitReport, process_with};

/// Given a process and some of its ancestors, with the nearest first, this returns the name and the user
/// of the innermost session whose tree it is in.
pub type FindSession<'a> = &'a dyn Fn(&[Process]) -> Option<(String, u32)>;

/// Pairs each of libc's signal constants with its name.
macro_rules! named {
    ($($name:ident)*) => { &[$((libc::$name, stringify!($name))),*] };
}

/// These are the signals that can end a process, apart from the real-time ones.
const SIGNALS: &[(i32, &str)] = named! {
    SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2 SIGPIPE
    SIGALRM SIGTERM SIGSTKFLT SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGIO SIGPWR SIGSYS
};

/// Returns the cause as far as a wait status tells it.
pub fn cause_in_status(status: u32) -> ExitCause {
    let status = ExitStatus::from_raw(status as i32);
    // The status cannot tell the out-of-memory killer's SIGKILL from anyone else's.
    let oom = if status.signal() == Some(libc::SIGKILL) { None } else { Some(false) };
    ExitCause {
        code: status.code(),
        signal: status.signal().map(signal_name),
        core: status.core_dumped(),
        oom,
        sender: None,
        after_signal: None,
        peak_rss_bytes: None,
    }
}

/// Returns the whole cause, from the exit probe's report.
pub fn cause_in_report(report: &ExitReport, find_session: FindSession) -> ExitCause {
    let exited = &report.exited;
    let status = ExitStatus::from_raw(exited.status as i32);
    let mut sender = None;
    if status.signal() == Some(exited.sender.signal as i32) {
        let is_same = |it: &&SignalOrigin| it.sender.monotonic_ns == exited.sender.monotonic_ns;
        sender = describe(&exited.sender, report.signals().iter().find(is_same), find_session);
    }
    // The out-of-memory killer also marks a process that was dying anyway, to let it free its memory.
    // So the mark counts only if the kernel itself sent a SIGKILL.
    let oom = exited.oom != 0 && status.signal() == Some(libc::SIGKILL) && sender.is_none();

    let own_status = match (status.code(), status.signal()) {
        (_, Some(signal)) if sender.as_ref().is_some_and(|it| it.pid == Some(exited.pid)) => {
            Some(128 + signal)
        }
        (code, _) => code,
    };
    let caught = own_status.and_then(|status| caught_signal(report, status));
    let after_signal = caught.map(|origin| AfterSignal {
        signal: signal_name(origin.sender.signal as i32),
        sender: describe(&origin.sender, Some(origin), find_session),
    });
    let peak_rss_bytes = Some(exited.peak_rss_pages * rustix::param::page_size() as u64);
    ExitCause {
        oom: Some(oom),
        sender,
        after_signal,
        peak_rss_bytes,
        ..cause_in_status(exited.status)
    }
}

/// Returns the signal that led a process to end itself with this status.
fn caught_signal(report: &ExitReport, status: i32) -> Option<&SignalOrigin> {
    let mut received = Vec::new();
    for SignalOrigin { sender, .. } in report.signals() {
        let source = match sender.pid {
            0 => SignalSource::Kernel,
            pid if pid == report.exited.pid => SignalSource::Itself,
            _ => SignalSource::OtherProcess,
        };
        let before_exit = report.exited.monotonic_ns.saturating_sub(sender.monotonic_ns);
        let before_exit = Duration::from_nanos(before_exit);
        received.push(ReceivedSignal { number: sender.signal, before_exit, source });
    }
    report.signals().get(signal_that_began_exit(&received, status)?)
}

/// Returns `None` if the kernel itself sent the signal.
fn describe(
    sender: &ebpf::Sender,
    origin: Option<&SignalOrigin>,
    find_session: FindSession,
) -> Option<Sender> {
    if sender.pid == 0 {
        return None;
    }
    let mut ancestors = Vec::new();
    let mut possible_owners = Vec::new();
    if let Some(origin) = origin {
        possible_owners.extend(process_with(origin.process));
        for ancestor in &origin.ancestors {
            let Some(process) = process_with(ancestor.process) else { break };
            ancestors.push(Ancestor {
                pid: process.pid,
                uid: ancestor.uid,
                comm: comm(&ancestor.comm),
            });
            possible_owners.push(process);
        }
        possible_owners.extend(process_with(origin.root));
    }
    let (session, session_uid) = find_session(&possible_owners).unzip();
    Some(Sender {
        pid: Some(sender.pid),
        uid: sender.uid,
        comm: Some(comm(&sender.comm)),
        ancestors,
        session,
        session_uid,
    })
}

/// Decodes a process's name as the kernel stores it, which ends at the first zero byte.
pub fn comm(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into()
}

fn signal_name(number: i32) -> String {
    match SIGNALS.iter().find(|(known, _)| *known == number) {
        Some((_, name)) => (*name).to_owned(),
        None if number >= libc::SIGRTMIN() => format!("SIGRTMIN+{}", number - libc::SIGRTMIN()),
        None => format!("SIG{number}"),
    }
}
