//! `presenced doctor`. It tries things for real, and changes nothing.

use std::{
    collections::BTreeSet,
    io::{Write, stdout},
    path::Path,
    sync::Arc,
    time::Duration,
};

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use super::{
    Completion, Exit, Failure,
    client::{Client, Route},
};
use crate::{
    config::{Config, ConfigArgs, Limits, Registry},
    evidence::{HOST, Host},
    registry::{
        plan::Plan,
        tree::{Change, Notice, Relist, Tree},
    },
    sources::{Source, Sources},
    sys::{bell::Bell, diag::Diag, dir::Dir, notify::Hub, raw},
    text::{Inert, json_line},
};

/// A descriptor and a watch for each of 10,000 sessions, with room to spare.
const AMPLE: u64 = 16_384;
/// For one step of a scan.
const SCAN_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    watched: ConfigArgs,

    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Level {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Diagnosis {
    level: Level,
    subject: String,
    finding: String,
    remedy: Option<&'static str>,
}

#[derive(Default)]
struct Diagnoses(Vec<Diagnosis>);

impl Diagnoses {
    fn ok(&mut self, subject: impl ToString, finding: impl ToString) {
        self.0.push(Diagnosis {
            level: Level::Ok,
            subject: subject.to_string(),
            finding: finding.to_string(),
            remedy: None,
        });
    }

    fn problem(
        &mut self,
        level: Level,
        subject: impl ToString,
        finding: impl ToString,
        remedy: &'static str,
    ) {
        self.0.push(Diagnosis {
            level,
            subject: subject.to_string(),
            finding: finding.to_string(),
            remedy: Some(remedy),
        });
    }

    fn warn(&mut self, subject: impl ToString, finding: impl ToString, remedy: &'static str) {
        self.problem(Level::Warn, subject, finding, remedy);
    }
}

pub async fn run(client: &Client, args: Args) -> Completion {
    let mut findings = Diagnoses::default();
    check_host(&mut findings);
    check_sources(&mut findings)?;
    check_limits(&mut findings);
    let config = Config::load(&args.watched);
    match &config {
        Ok(config) => {
            findings.ok(
                "configuration",
                config.file.as_ref().map_or("no file".into(), |file| file.to_string_lossy()),
            );
            config.registries.iter().for_each(|registry| check_registry(registry, &mut findings));
        }
        Err(error) => findings.problem(
            Level::Fail,
            "configuration",
            format!("{error:#}"),
            "correct it; the monitor will not start with it",
        ),
    }
    check_monitor(client, &mut findings).await;

    let mut out = stdout().lock();
    if args.json {
        out.write_all(json_line(&findings.0).as_bytes())?;
    }
    for Diagnosis { level, subject, finding, remedy } in findings.0.iter().filter(|_| !args.json) {
        let lines: Vec<_> = finding.lines().map(|line| Inert(line).to_string()).collect();
        writeln!(out, "{level:<4}  {}: {}", Inert(subject), lines.join("\n      "))?;
        remedy.iter().try_for_each(|remedy| writeln!(out, "      remedy: {remedy}"))?;
    }
    Ok(match findings.0.iter().any(|finding| finding.level == Level::Fail) {
        _ if config.is_err() => Exit::Usage,
        true => Exit::No,
        false => Exit::Yes,
    })
}

fn check_host(findings: &mut Diagnoses) {
    if let Err(error) = Host::check_proc() {
        findings.problem(Level::Fail, "/proc", error, "run with a /proc of the same pid namespace");
    }
    if let Err(error) = Dir::open(Path::new("/")) {
        findings.problem(
            Level::Fail,
            "kernel",
            format!("openat2: {error}"),
            "use Linux 5.14 or later, and let seccomp allow the call",
        );
    }
    if HOST.is_too_old {
        let finding = "it is too old for a safe removal, so the monitor only observes";
        findings.problem(Level::Fail, "kernel", finding, "use Linux 5.14 or later");
    }
    if HOST.in_container() {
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
            format!("{error}; a socket's record is retracted only after the unbind"),
            "modprobe unix_diag",
        ),
    }
    match raw::set_realtime(true) && raw::set_realtime(false) {
        true => findings.ok("real-time priority", "permitted"),
        false => findings.warn(
            "real-time priority",
            "not permitted, which costs a few milliseconds",
            "run as root, or raise RLIMIT_RTPRIO to 1",
        ),
    }
}

fn check_sources(findings: &mut Diagnoses) -> anyhow::Result<()> {
    for (source, availability) in Sources::start(None, Limits::default().ring_bytes)?.status {
        let detail = availability.detail;
        let remedy = match source {
            _ if availability.active && detail.is_empty() => {
                findings.ok(source, "works");
                continue;
            }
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
                "none is needed while inotify works; the probe needs a kernel that allows fexit programs"
            }
            Source::Pidfd => "let seccomp allow pidfd_open: without it, no exit can be proven",
            _ => "raise the sysctl fs.inotify.max_user_instances",
        };
        findings.warn(source, detail, remedy);
    }
    Ok(())
}

fn check_limits(findings: &mut Diagnoses) {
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
            Some(limit) if limit < AMPLE => findings.warn(subject, format!("only {limit}"), remedy),
            Some(limit) => findings.ok(subject, limit),
            None => {}
        }
    }
}

/// Scans on a thread of its own, which a hung filesystem may keep.
fn check_registry(registry: &Arc<Registry>, findings: &mut Diagnoses) {
    let (report, scanned) = std::sync::mpsc::channel();
    let (subject, registry) = (format!("registry {}", registry.name), registry.clone());
    let name = subject.clone();
    std::thread::spawn(move || {
        report.send(Some(scan(&name, registry, || drop(report.send(None)))))
    });
    match std::iter::from_fn(|| scanned.recv_timeout(SCAN_PATIENCE).ok()).flatten().next() {
        Some(Ok(found)) => findings.0.extend(found.0),
        Some(Err(error)) => findings.problem(
            Level::Fail,
            subject,
            format!("inotify: {error}"),
            "raise the sysctl fs.inotify.max_user_instances",
        ),
        None => findings.problem(
            Level::Fail,
            subject,
            "its filesystem is not answering",
            "repair or unmount that filesystem",
        ),
    }
}

fn scan(subject: &str, registry: Arc<Registry>, pulse: impl Fn()) -> rustix::io::Result<Diagnoses> {
    let mut findings = Diagnoses::default();
    let plan = Plan::new(registry.clone());
    let mut tree = Tree::new(plan.clone(), usize::MAX, Hub::new()?.feed(&Bell::new()?), false);
    tree.scan(Relist::All, true);
    while tree.is_busy() {
        tree.step();
        pulse();
    }
    let files: BTreeSet<_> = (tree.take_changes().into_iter())
        .filter_map(|(_, change)| match change {
            Change::File { path, notice: Notice::Listed, .. } => Some(path),
            _ => None,
        })
        .collect();
    for (index, (_, pattern)) in registry.patterns().enumerate() {
        match files.iter().filter(|path| plan.pattern_matches(index, path)).count() {
            0 if tree.reaches(index) => findings.warn(
                subject,
                format!("{pattern} matches nothing, though its directory exists"),
                "check the glob, unless no session is running",
            ),
            0 => findings.warn(
                subject,
                format!("{pattern} matches nothing: there is no such directory"),
                "check the path, unless the tool has not run yet",
            ),
            count => findings.ok(subject, format!("{pattern} matches {count}")),
        }
    }
    for obstacle in tree.obstacles() {
        findings.warn(
            subject,
            format!("{}: {}", obstacle.path.display(), obstacle.error),
            "let the monitor read it, or narrow the glob",
        );
    }
    let remote = files
        .iter()
        .find(|path| Dir::containing(path).is_ok_and(|(dir, _)| dir.is_remote() == Ok(true)));
    if let Some(path) = remote.filter(|_| !registry.assume_local) {
        let finding = format!(
            "{} is on a filesystem that may be shared, so it stays indeterminate",
            path.display()
        );
        findings.warn(subject, finding, "set `assume_local` if only this host writes there");
    }
    Ok(findings)
}

async fn check_monitor(client: &Client, findings: &mut Diagnoses) {
    let status = match client
        .get(&Route::new("/v1/status"))
        .await
        .and_then(|answer| answer.success())
    {
        Ok(answer) => answer.json,
        Err(Failure(_, error)) => {
            return findings.warn("monitor", error, "systemctl start presenced, or presenced run");
        }
    };
    findings.ok("monitor", format!("running as pid {}", status["pid"]));
    if status["drops"]["log"] != 0 {
        findings.warn(
            "monitor",
            format!("{} events could not be stored", status["drops"]["log"]),
            "make room in the state directory",
        );
    }
    for (name, registry) in status["registries"].as_object().into_iter().flatten() {
        let subject = format!("registry {name}");
        if registry["stalled"] == true {
            findings.problem(
                Level::Fail,
                &subject,
                "the monitor is stalled in it",
                "repair or unmount its filesystem",
            );
        }
        if registry["indeterminate"] != 0 {
            findings.warn(
                &subject,
                format!("{} indeterminate", registry["indeterminate"]),
                "see presenced list --state indeterminate, then explain or reap",
            );
        }
        for error in
            registry["errors"].as_array().into_iter().flatten().filter_map(|error| error.as_str())
        {
            findings.warn(
                &subject,
                error,
                "correct the permissions, or raise the limit that it names",
            );
        }
    }
}
