//! `presenced doctor`: checks the host, the configuration and the running monitor, and prints each
//! finding with a remedy. It tries things for real, such as loading the eBPF probes, and changes nothing.

mod host;
mod registries;

use std::io::{Write, stdout};

use presenced_api::text::{Escaped, json_line};

use serde::Serialize;

use super::{Client, Completion, Exit};
use crate::config::{Config, ConfigArgs};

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

/// The result of one check.
#[derive(Serialize)]
struct Finding {
    level: Level,
    /// What was checked, such as `kernel` or `registry workers`.
    subject: String,
    finding: String,
    /// What the user can do about it. Every finding has one, unless it is `Ok`.
    remedy: Option<&'static str>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, subject: impl ToString, finding: impl ToString) {
        self.add(Level::Ok, subject.to_string(), finding.to_string(), None);
    }

    fn warn(&mut self, subject: impl ToString, finding: impl ToString, remedy: &'static str) {
        self.add(Level::Warn, subject.to_string(), finding.to_string(), Some(remedy));
    }

    /// Adds a finding that makes the command exit with a failure.
    fn fail(&mut self, subject: impl ToString, finding: impl ToString, remedy: &'static str) {
        self.add(Level::Fail, subject.to_string(), finding.to_string(), Some(remedy));
    }

    fn add(
        &mut self,
        level: Level,
        subject: String,
        finding: String,
        remedy: Option<&'static str>,
    ) {
        self.0.push(Finding { level, subject, finding, remedy });
    }

    fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    fn has_failure(&self) -> bool {
        self.0.iter().any(|finding| finding.level == Level::Fail)
    }

    /// A finding can quote a user's file names, so its text is escaped for the terminal.
    fn print(&self, out: &mut impl Write) -> std::io::Result<()> {
        for Finding { level, subject, finding, remedy } in &self.0 {
            let lines: Vec<_> = finding.lines().map(|line| Escaped(line).to_string()).collect();
            writeln!(out, "{level:<4}  {}: {}", Escaped(subject), lines.join("\n      "))?;
            if let Some(remedy) = remedy {
                writeln!(out, "      remedy: {remedy}")?;
            }
        }
        Ok(())
    }
}

pub async fn run(client: &Client, args: Args) -> Completion {
    let mut findings = Findings::default();
    host::check_host(&mut findings);
    host::check_sources(&mut findings)?;
    host::check_limits(&mut findings);
    let config = Config::load(&args.watched);
    match &config {
        Ok(config) => {
            findings.ok(
                "configuration",
                config.file.as_ref().map_or("no file".into(), |file| file.to_string_lossy()),
            );
            registries::check(&config.registries, &mut findings);
        }
        Err(error) => findings.fail(
            "configuration",
            format!("{error:#}"),
            "correct it; the monitor will not start with it",
        ),
    }
    check_monitor(client, &mut findings).await;

    let mut out = stdout().lock();
    if args.json {
        out.write_all(json_line(&findings.0).as_bytes())?;
    } else {
        findings.print(&mut out)?;
    }
    if config.is_err() {
        Ok(Exit::Usage)
    } else if findings.has_failure() {
        Ok(Exit::No)
    } else {
        Ok(Exit::Yes)
    }
}

async fn check_monitor(client: &Client, findings: &mut Findings) {
    let status = match client.status().await {
        Ok(reply) => reply.value,
        Err(error) => {
            findings.warn("monitor", error, "systemctl start presenced, or presenced run");
            return;
        }
    };
    findings.ok("monitor", format!("running as pid {}", status.pid));
    if let Some(lost @ 1..) = status.drops.get("log") {
        findings.warn(
            "monitor",
            format!("{lost} events could not be stored"),
            "make room in the state directory",
        );
    }
    for (name, registry) in &status.registries {
        let subject = format!("registry {name}");
        if registry.stalled {
            findings.fail(
                &subject,
                "the monitor is stalled in it",
                "repair or unmount its filesystem",
            );
        }
        if registry.counts.indeterminate != 0 {
            findings.warn(
                &subject,
                format!("{} indeterminate", registry.counts.indeterminate),
                "see presenced list --state indeterminate, then explain or reap",
            );
        }
        for warning in &registry.warnings {
            let remedy = "correct the registry or its program, or set `reap = false`";
            findings.warn(&subject, warning, remedy);
        }
        for error in &registry.errors {
            findings.warn(
                &subject,
                error,
                "correct the permissions, or raise the limit that it names",
            );
        }
    }
}
