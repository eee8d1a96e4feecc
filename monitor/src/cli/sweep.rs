//! `presenced sweep`: the monitor's first scan, and nothing after it.

use std::{collections::BTreeMap, io::Write, sync::Arc};

use anyhow::anyhow;
use serde_json::Value;

use super::{
    Completion, Exit, Failure,
    narrate::{self, text},
    usage,
};
use crate::{
    config::{Config, ConfigArgs},
    events::Journal,
    evidence::Host,
    monitor::Monitor,
    sys::identity,
    text::Inert,
    worker::Services,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    watched: ConfigArgs,

    /// Judge and report, but remove nothing
    #[arg(long)]
    dry_run: bool,

    /// Print the events as JSON lines, and the report on standard error
    #[arg(long)]
    json: bool,
}

/// Workers with no sources and no state directory, for one pass.
pub fn start_once(watched: &ConfigArgs, dry_run: bool) -> Result<Monitor, Failure> {
    let config = Config::load(watched).map_err(usage)?;
    if let Some(dir) = watched.dirs.iter().find(|dir| !dir.exists()) {
        return Err(usage(anyhow!("{}: no such directory", dir.display())));
    }
    Host::check_proc()?;
    identity::drop_capabilities()?;
    let journal = Arc::new(Journal::in_memory(config.settings.limits));
    Ok(Monitor::start(Services { journal, sources: Arc::default(), dry_run, once: true }, config)?)
}

pub async fn run(args: Args) -> Completion {
    let monitor = start_once(&args.watched, args.dry_run)?;
    monitor.scanned(None).await;
    let is_stalled = monitor.report_stalls();
    monitor.stop().await;
    let lines = monitor.services.journal.close();
    let events: Vec<Value> =
        lines.iter().map(|line| serde_json::from_slice(line)).collect::<Result<_, _>>()?;
    let errors: Vec<_> = monitor
        .registries()
        .iter()
        .flat_map(|handle| handle.health().errors)
        .map(|(_, e)| e)
        .collect();

    let mut out = anstream::stdout().lock();
    let report = report(&events, &errors);
    if args.json {
        lines.iter().try_for_each(|line| std::io::stdout().write_all(line))?;
        std::io::stderr().write_all(report.as_bytes())?;
    } else {
        let mut notable = events
            .iter()
            .filter(|event| matches!(event["type"].as_str(), Some("dead" | "removed")));
        notable.try_for_each(|event| writeln!(out, "{}", narrate::event(event)))?;
        out.write_all(report.as_bytes())?;
    }
    let failed = events.iter().any(|event| event["reason"] == "remove-failed");
    Ok(if failed || is_stalled { Exit::No } else { Exit::Yes })
}

fn report(events: &[Value], errors: &[String]) -> String {
    let of = |kind: &'static str| events.iter().filter(move |event| event["type"] == kind);
    let mut sessions = BTreeMap::new();
    for event in events.iter().filter(|e| {
        matches!(e["type"].as_str(), Some("alive" | "indeterminate" | "dead" | "withdrawn"))
    }) {
        sessions.insert(event["generation"].as_u64(), event);
    }
    let (unreadable, kept): (Vec<_>, Vec<_>) =
        of("kept").partition(|event| event["reason"] == "unreadable");
    let mut lines = vec![
        tally("scanned", "session", sessions.values().map(|event| &event["type"])),
        tally("removed", "file", of("removed").map(|event| &event["kind"])),
        tally("kept", "file", kept.iter().map(|event| &event["reason"])),
        format!("unreadable: {}", unreadable.len()),
    ];
    let retained = |path: &Value, event: &Value| {
        format!("  {}  {}: {}", text(path), text(&event["reason"]), text(&event["detail"]))
    };
    lines.extend(kept.iter().chain(&unreadable).map(|event| retained(&event["path"], event)));
    for event in sessions.values().filter(|event| event["type"] == "indeterminate") {
        lines.push(retained(
            if event["record"].is_null() { &event["endpoint"] } else { &event["record"] },
            event,
        ));
    }
    lines.extend(errors.iter().map(|error| format!("  {}", Inert(error))));
    lines.join("\n") + "\n"
}

/// `removed: 3 files (2 record, 1 socket)`
fn tally<'a>(verb: &str, noun: &str, labels: impl Iterator<Item = &'a Value>) -> String {
    let mut counts = BTreeMap::<String, usize>::new();
    labels.for_each(|label| *counts.entry(text(label)).or_default() += 1);
    let parts: Vec<_> = counts.iter().map(|(label, count)| format!("{count} {label}")).collect();
    match counts.values().sum::<usize>() {
        0 => format!("{verb}: 0 {noun}s"),
        total => format!(
            "{verb}: {total} {noun}{} ({})",
            if total == 1 { "" } else { "s" },
            parts.join(", ")
        ),
    }
}
