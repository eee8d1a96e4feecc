//! `presenced sweep`, which removes the files of dead sessions once, with no service running.
//!
//! It starts a monitor inside this process, waits until that has judged every file that exists, and
//! stops it. The report is made from the monitor's events, which are kept only in memory.

use std::{
    collections::BTreeMap,
    io::{BufWriter, Write},
};

use anyhow::anyhow;
use presenced_api::{
    Envelope, Event,
    text::{Escaped, shown},
};

use super::{
    Completion, Exit, Failure,
    narrate::{self, text, text_or_dash},
    usage,
};
use crate::{
    config::{Config, ConfigArgs},
    driver::Services,
    evidence::Host,
    monitor::Monitor,
    sys::identity,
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

/// Starts a monitor for a single pass. It asks the kernel for no reports of deaths, and has no
/// state directory.
pub fn start_once(watched: &ConfigArgs, dry_run: bool) -> Result<Monitor, Failure> {
    let config = Config::load(watched).map_err(usage)?;
    if let Some(dir) = watched.dirs.iter().find(|dir| !dir.exists()) {
        return Err(usage(anyhow!("{}: no such directory", dir.display())));
    }
    Host::check_proc()?;
    let keeps_bpf = false;
    identity::drop_capabilities(keeps_bpf)?;
    let services = Services::for_one_pass(config.settings.limits, dry_run);
    Ok(Monitor::start(services, config)?)
}

pub async fn run(args: Args) -> Completion {
    let monitor = start_once(&args.watched, args.dry_run)?;
    let all_users = None;
    monitor.scanned(all_users).await;
    let is_stalled = monitor.report_stalls();
    // Removed records keep a hidden name for a second, and `stop` waits for that. So what is known by
    // now is printed first.
    let mut report = Report::default();
    print_events(&monitor, args.json, &mut report)?;
    monitor.stop().await;
    print_events(&monitor, args.json, &mut report)?;
    let errors = monitor.registries().into_iter().flat_map(|handle| handle.health().errors);
    report.errors = errors.map(|(_, error)| error).collect();
    if args.json {
        std::io::stderr().write_all(report.text().as_bytes())?;
    } else {
        std::io::stdout().write_all(report.text().as_bytes())?;
    }
    let has_failed = report.kept.contains_key("remove-failed");
    Ok(if has_failed || is_stalled { Exit::No } else { Exit::Yes })
}

/// Prints the events since the last call, and adds them to the report.
fn print_events(monitor: &Monitor, json: bool, report: &mut Report) -> Result<(), Failure> {
    let lines = monitor.services.event_store.lock().take_events();
    let mut out = BufWriter::new(anstream::stdout().lock());
    for line in lines {
        let envelope = Envelope::parse(&line)?;
        if json {
            out.write_all(&line)?;
        } else if matches!(envelope.event, Event::Dead { .. } | Event::Removed { .. }) {
            writeln!(out, "{}", narrate::event(&envelope))?;
        }
        report.add(envelope);
    }
    out.flush()?;
    Ok(())
}

/// Maps a word, such as a reason or a kind of file, to how many times it was seen.
type Tally = BTreeMap<String, usize>;

#[derive(Default)]
struct Report {
    /// The last event that set each session's state, by generation.
    sessions: BTreeMap<Option<u64>, Event>,
    /// The files that were removed, by kind.
    removed: Tally,
    /// The readable files that were kept, by reason.
    kept: Tally,
    kept_lines: Vec<String>,
    unreadable_lines: Vec<String>,
    /// The registries' errors, such as a directory that could not be listed.
    errors: Vec<String>,
}

impl Report {
    fn add(&mut self, envelope: Envelope) {
        match &envelope.event {
            Event::Alive(_)
            | Event::Indeterminate(_)
            | Event::Dead { .. }
            | Event::Withdrawn { .. } => {
                let generation = envelope.about.and_then(|about| about.generation);
                self.sessions.insert(generation, envelope.event);
            }
            Event::Removed { kind, .. } => *self.removed.entry(text(kind)).or_default() += 1,
            Event::Kept { path, reason, detail, .. } => {
                let line =
                    format!("  {}  {}: {}", shown(&path.0), Escaped(reason), Escaped(detail));
                if reason == "unreadable" {
                    self.unreadable_lines.push(line);
                } else {
                    *self.kept.entry(text(reason)).or_default() += 1;
                    self.kept_lines.push(line);
                }
            }
            _ => {}
        }
    }

    fn text(&self) -> String {
        let mut states = Tally::new();
        let mut doubt_lines = Vec::new();
        for event in self.sessions.values() {
            *states.entry(event.type_name().to_owned()).or_default() += 1;
            if let Event::Indeterminate(fields) = event {
                let path = fields.record.as_ref().or(fields.endpoint.as_ref());
                doubt_lines.push(format!(
                    "  {}  {}: {}",
                    text_or_dash(path.map(|path| path.0.as_ref().display())),
                    text_or_dash(fields.reason.as_ref()),
                    text_or_dash(fields.detail.as_ref())
                ));
            }
        }
        let mut lines = vec![
            tally_line("scanned", "session", &states),
            tally_line("removed", "file", &self.removed),
            tally_line("kept", "file", &self.kept),
            format!("unreadable: {}", self.unreadable_lines.len()),
        ];
        lines.extend_from_slice(&self.kept_lines);
        lines.extend_from_slice(&self.unreadable_lines);
        lines.extend(doubt_lines);
        lines.extend(self.errors.iter().map(|error| format!("  {}", Escaped(error))));
        lines.join("\n") + "\n"
    }
}

/// Returns a line such as `removed: 3 files (2 record, 1 socket)`.
fn tally_line(verb: &str, noun: &str, tally: &Tally) -> String {
    let parts: Vec<_> = tally.iter().map(|(label, count)| format!("{count} {label}")).collect();
    match tally.values().sum::<usize>() {
        0 => format!("{verb}: 0 {noun}s"),
        1 => format!("{verb}: 1 {noun} ({})", parts.join(", ")),
        total => format!("{verb}: {total} {noun}s ({})", parts.join(", ")),
    }
}
