//! The checks of `presenced doctor` that concern the host: its kernel, the sources that can report a
//! death there, and its resource limits.

use std::path::Path;

use rustix::process::{Resource, getrlimit};

use super::Findings;
use crate::{
    config::Limits,
    evidence::{HOST, Host, is_wsl},
    sources::{Source, Sources},
    sys::{diag::Diag, dir::Dir, raw},
};

/// A limit this high allows a descriptor and a watch for each of 10,000 sessions, with room to spare.
const AMPLE_LIMIT: u64 = 16_384;

pub fn check_host(findings: &mut Findings) {
    if let Err(error) = Host::check_proc() {
        findings.fail("/proc", error, "run with a /proc of the same pid namespace");
    }
    if let Err(error) = Dir::open(Path::new("/")) {
        findings.fail(
            "kernel",
            format!("openat2: {error}"),
            "use Linux 5.14 or later, and let seccomp allow the call",
        );
    }
    if HOST.is_too_old {
        let finding = "it is too old for a safe removal, so the monitor only observes";
        findings.fail("kernel", finding, "use Linux 5.14 or later");
    }
    if HOST.in_container() && is_wsl() {
        findings.warn(
            "WSL2",
            "each distribution has a pid namespace of its own, so a pid alone proves nothing",
            "set `assume_local = true` in each registry, unless a container or another distribution writes to it",
        );
    } else if HOST.in_container() {
        let remedy = "share the host's pid namespace, or set `assume_local` if every writer is in this container";
        findings.warn(
            "container",
            "the host's processes are out of sight, so a pid alone proves nothing",
            remedy,
        );
    }
    match Diag::open().and_then(|diag| diag.query(None, drop)) {
        Ok(()) => findings.ok("sock_diag", "works"),
        Err(error) => findings.warn(
            "sock_diag",
            format!("{error}; a socket's record is removed only after the socket has closed"),
            "modprobe unix_diag",
        ),
    }
    // The only sure test is to take the priority, and then give it back.
    if raw::set_realtime(true) && raw::set_realtime(false) {
        findings.ok("real-time priority", "permitted");
    } else {
        findings.warn(
            "real-time priority",
            "not permitted, which costs a few milliseconds",
            "run as root, or raise RLIMIT_RTPRIO to 1",
        );
    }
}

/// Starts every source (a way for the kernel to report a death) as the monitor would, and reports
/// each one that fails or is limited.
pub fn check_sources(findings: &mut Findings) -> anyhow::Result<()> {
    for (source, availability) in Sources::start(None, Limits::default().ring_bytes)?.status {
        let detail = availability.detail;
        if availability.active && detail.is_empty() {
            findings.ok(source, "works");
            continue;
        }
        let remedy = match source {
            Source::EbpfExit | Source::EbpfClose if detail.contains("CAP_BPF") => {
                "run the system service; until then pidfd and inotify stand in"
            }
            Source::EbpfExit if HOST.in_container() => {
                "share the host's pid namespace; until then pidfd stands in"
            }
            Source::EbpfExit => {
                "use Linux 6.1 or later with BTF and tracing allowed; until then pidfd stands in"
            }
            Source::EbpfClose => {
                "none is needed while inotify works; the eBPF probe needs a kernel that allows fexit programs"
            }
            Source::Pidfd => "let seccomp allow pidfd_open: without it, no exit can be proven",
            _ => "raise the sysctl fs.inotify.max_user_instances",
        };
        findings.warn(source, detail, remedy);
    }
    Ok(())
}

pub fn check_limits(findings: &mut Findings) {
    let watches = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches")
        .ok()
        .and_then(|n| n.trim().parse().ok());
    for (subject, limit, remedy) in [
        (
            "open files",
            getrlimit(Resource::Nofile).maximum,
            "raise the hard limit (LimitNOFILE=); sessions past it are polled",
        ),
        (
            "inotify watches",
            watches,
            "raise the sysctl fs.inotify.max_user_watches; sessions past it are polled",
        ),
    ] {
        match limit {
            Some(limit) if limit < AMPLE_LIMIT => {
                findings.warn(subject, format!("only {limit}"), remedy)
            }
            Some(limit) => findings.ok(subject, limit),
            None => {}
        }
    }
}
