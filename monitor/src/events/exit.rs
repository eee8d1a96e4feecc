//! The cause of a death, from what the kernel says.

use std::{os::unix::process::ExitStatusExt, process::ExitStatus};

use presenced_api::{Actor, ExitCause};
use presenced_ebpf::Exited;

macro_rules! named {
    ($($name:ident)*) => { &[$((libc::$name, stringify!($name))),*] };
}

/// Those that can end a process.
const SIGNALS: &[(i32, &str)] = named! {
    SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2 SIGPIPE
    SIGALRM SIGTERM SIGSTKFLT SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGIO SIGPWR SIGSYS
};

/// From a wait status alone, which cannot tell the out-of-memory killer's SIGKILL from another.
pub fn cause_in_status(status: u32) -> ExitCause {
    let status = ExitStatus::from_raw(status as i32);
    ExitCause {
        code: status.code(),
        signal: status.signal().map(signal_name),
        core: status.core_dumped(),
        oom: (status.signal() != Some(libc::SIGKILL)).then_some(false),
        sender: None,
    }
}

pub fn cause_in_report(exited: &Exited) -> ExitCause {
    let signal = ExitStatus::from_raw(exited.status as i32).signal();
    let last = exited.sender;
    let sender = (signal == Some(last.signal as i32) && last.pid != 0).then(|| Actor {
        pid: Some(last.pid),
        uid: last.uid,
        comm: Some(comm(&last.comm)),
    });
    // The kernel also marks a process that was dying anyway, to let it free its memory.
    let oom = exited.oom != 0 && signal == Some(libc::SIGKILL) && sender.is_none();
    ExitCause { oom: Some(oom), sender, ..cause_in_status(exited.status) }
}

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
