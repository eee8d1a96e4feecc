//! Loads the eBPF probes into the kernel and attaches them. `Sources::start` does this once, before
//! the monitor drops its capabilities. Each probe is attached on its own, because a kernel may allow
//! one kind and refuse another. The probes of forks and of names are only loaded here. They cost every
//! process on the host a little, so they are attached when something first needs them.

use std::{fs::File, os::fd::AsFd};

use anyhow::{Context, Result, bail, ensure};
use aya::{
    Btf, Ebpf, EbpfLoader, Endianness,
    maps::{Map, RingBuf},
    programs::{BtfTracePoint, Program, ProgramError, RawTracePoint},
};
use aya_log::EbpfLogger;
use parking_lot::{Mutex, RwLock};
use presenced_ebpf::{Clock, OBJECT};
use rustix::thread::CapabilitySet;
use zerocopy::IntoBytes;

use super::{
    Probes, State,
    closes::CloseWatches,
    drops::{DropCounters, SpilledExits, open_fdinfo},
    exits::ExitWatches,
    forks::ForkProbe,
    layout, locks,
    names::NameProbe,
    subscribers::Subscribers,
};
use crate::evidence::{HOST, is_at_least, process::tick_ns};

/// The kernel describes its own types in this file, in the format called BTF.
const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
const LOG_RING_BYTES: u32 = 16 << 10;
const NAME_RING_BYTES: u32 = 16 << 10;

pub struct Loader {
    ebpf: Ebpf,
    btf: Btf,
    /// The fdinfo file of each program that has been attached.
    fdinfo_files: Vec<File>,
    /// These are the fdinfo files of the programs `fork` and `forget`, if the kernel has accepted both.
    fork_fdinfo_files: Option<[File; 2]>,
    has_name_probes: bool,
}

impl Loader {
    /// Creates the probes' maps, with a ring buffer of `ring_bytes`. It attaches nothing yet.
    pub fn new(ring_bytes: u32) -> Result<Self> {
        let held = rustix::thread::capabilities(None)?.effective;
        ensure!(
            held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON)
                || held.contains(CapabilitySet::SYS_ADMIN),
            "needs root, or CAP_BPF and CAP_PERFMON"
        );
        ensure!(cfg!(target_pointer_width = "64"), "the probes need a 64-bit kernel");
        let kernel_btf =
            std::fs::read(KERNEL_BTF).with_context(|| format!("reading {KERNEL_BTF}"))?;
        let layout = layout::find(&kernel_btf)?;
        let page = rustix::param::page_size() as u32;
        let clock = Clock { offset_ns: HOST.boottime_offset_ns, tick_ns: tick_ns() as u64 };
        let ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("LAYOUT", layout.as_bytes(), true)
            .override_global("CLOCK", clock.as_bytes(), true)
            .map_max_entries("NAMED", NAME_RING_BYTES.max(page))
            .map_max_entries("EVENTS", ring_bytes.max(page))
            .map_max_entries("AYA_LOGS", LOG_RING_BYTES.max(page))
            .load(OBJECT)
            .context("creating the probes' maps")?;
        let btf = Btf::parse(&kernel_btf, Endianness::default())?;
        Ok(Self {
            ebpf,
            btf,
            fdinfo_files: Vec::new(),
            fork_fdinfo_files: None,
            has_name_probes: false,
        })
    }

    /// Attaches the probes of `ebpf-exit`. The text that it returns tells the operator what will not
    /// work because the kernel refused an optional probe. It is empty if all were attached.
    pub fn attach_exit(&mut self) -> Result<String> {
        ensure!(!HOST.in_container(), "the monitor is not in the host's pid namespace");
        let mut missing = Vec::new();
        let mut early_program = "early_exit";
        // The full probe needs `bpf_loop`. Distributions backport it, so the version does not tell.
        if let Err(error) = self.attach("exit", "sched_process_exit") {
            self.attach("exit_plain", "sched_process_exit")?;
            missing.push(format!("a record stays until its socket is unbound: {error}"));
            early_program = "early_exit_plain";
        }
        if let Err(error) = self.attach("signal", "signal_generate") {
            missing.push(format!("senders are unknown: {error}"));
        }
        // Before Linux 6.16, the tracepoint fires only after the process's memory has been freed.
        if !is_at_least(6, 16)
            && let Err(error) = self.attach(early_program, "taskstats_exit")
        {
            missing.push(format!("exits are seen after memory teardown: {error}"));
        }
        match self.load_pair([("fork", "sched_process_fork"), ("forget", "sched_process_exit")]) {
            Ok(files) => self.fork_fdinfo_files = Some(files),
            Err(error) => missing.push(format!("trees are followed by polling: {error}")),
        }
        match self.load_pair([("exec", "sched_process_exec"), ("rename", "task_rename")]) {
            Ok(_) => self.has_name_probes = true,
            Err(error) => missing.push(format!("`processes` are found by polling: {error}")),
        }
        if let Err(error) = self.load_lock_probe() {
            missing.push(format!("a new session waits for /proc/locks: {error}"));
        }
        Ok(missing.join("; "))
    }

    fn load_lock_probe(&mut self) -> Result<()> {
        let program = self.ebpf.program_mut(locks::PROGRAM);
        let probe: &mut RawTracePoint =
            program.context("the object has no lock probe")?.try_into()?;
        if let Err(error) = probe.load() {
            bail!("the kernel refused raw_tp: {}", describe(error));
        }
        Ok(())
    }

    /// Loads two programs, each for its tracepoint, and returns their fdinfo files.
    fn load_pair(&mut self, [first, second]: [(&str, &str); 2]) -> Result<[File; 2]> {
        let mut load = |(name, target): (&str, &str)| {
            let probe = tracepoint(&mut self.ebpf, name)?;
            if let Err(error) = probe.load(target, &self.btf) {
                bail!("the kernel refused tp_btf on {target}: {}", describe(error));
            }
            open_fdinfo(probe.fd()?.as_fd()).context("opening a probe's file in /proc/self/fdinfo")
        };
        Ok([load(first)?, load(second)?])
    }

    /// Attaches the probe of `ebpf-close`.
    pub fn attach_close(&mut self) -> Result<()> {
        self.attach("release", "unix_release")
    }

    /// Loads the program `name`, and attaches it to the tracepoint or kernel function `target`.
    fn attach(&mut self, name: &str, target: &str) -> Result<()> {
        let btf = &self.btf;
        let program = self.ebpf.program_mut(name);
        let program = program.with_context(|| format!("the object has no program `{name}`"))?;
        let (kind, attached) = match program {
            Program::BtfTracePoint(probe) => {
                ("tp_btf", probe.load(target, btf).and_then(|()| probe.attach()).map(drop))
            }
            Program::FEntry(probe) => {
                ("fentry", probe.load(target, btf).and_then(|()| probe.attach()).map(drop))
            }
            Program::FExit(probe) => {
                ("fexit", probe.load(target, btf).and_then(|()| probe.attach()).map(drop))
            }
            _ => bail!("the program `{name}` is of an unexpected kind"),
        };
        if let Err(error) = attached {
            bail!("the kernel refused {kind} on {target}: {}", describe(error));
        }
        let fdinfo = open_fdinfo(program.fd()?.as_fd());
        self.fdinfo_files.push(fdinfo.context("opening a probe's file in /proc/self/fdinfo")?);
        Ok(())
    }

    /// Ends the attaching, and returns the probes ready for use.
    pub fn finish(mut self) -> Result<Probes> {
        let log = EbpfLogger::init(&mut self.ebpf)?;
        let reports = RingBuf::try_from(self.take_map("EVENTS")?)?;
        let exits = ExitWatches::new(
            self.take_map("PROCESSES")?.try_into()?,
            self.take_map("HELD_SOCKETS")?.try_into()?,
            self.take_map("ORIGINS")?.try_into()?,
        );
        let closes = CloseWatches::new(self.take_map("SOCKETS")?.try_into()?);
        let spilled = SpilledExits(self.take_map("SPILLED")?.try_into()?);
        let dropped_map = self.take_map("DROPPED")?.try_into()?;
        let mut forks = None;
        if let Some(fdinfo_files) = self.fork_fdinfo_files.take() {
            forks = Some(ForkProbe::new(
                self.take_map("LINEAGES")?.try_into()?,
                self.take_map("USAGE")?.try_into()?,
                self.take_map("ALLOWANCES")?.try_into()?,
                fdinfo_files,
            ));
        }
        let mut names = None;
        if self.has_name_probes {
            let prefixes = self.take_map("NAME_PREFIXES")?.try_into()?;
            names = Some(NameProbe::new(prefixes, self.take_map("NAMED")?.try_into()?));
        }
        Ok(Probes {
            forks: Mutex::new(forks),
            names: Mutex::new(names),
            report_ring: reports.as_fd().try_clone_to_owned()?,
            log_ring: log.as_fd().try_clone_to_owned()?,
            counters: DropCounters { dropped_map, fdinfo_files: self.fdinfo_files },
            overflows: 0.into(),
            losses: 0.into(),
            skipped_runs: 0.into(),
            state: Mutex::new(State {
                reports,
                log,
                spilled,
                subscribers: Subscribers::default(),
                exits,
                closes,
            }),
            programs: RwLock::new(self.ebpf),
        })
    }

    fn take_map(&mut self, name: &str) -> Result<Map> {
        self.ebpf.take_map(name).with_context(|| format!("the object has no map `{name}`"))
    }
}

pub fn tracepoint<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut BtfTracePoint> {
    let program = ebpf.program_mut(name);
    Ok(program.with_context(|| format!("the object has no program `{name}`"))?.try_into()?)
}

/// Returns the cause of a refusal in one line. The verifier's long output goes to the debug log.
fn describe(error: ProgramError) -> String {
    match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            for line in verifier_log.to_string().lines() {
                log::debug!("verifier: {line}");
            }
            format!("BPF_PROG_LOAD: {io_error}")
        }
        other => format!("{:#}", anyhow::Error::from(other)),
    }
}
