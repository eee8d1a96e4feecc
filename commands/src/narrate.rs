//! Puts events and sessions into words, for the commands' output and for journald.
//!
//! Names, paths and `meta` come from users, so every function here escapes the characters that
//! could control a terminal.

use std::{
    collections::BTreeSet,
    fmt::Display,
    io::{self, Write},
    time::Duration,
};

use anstyle::{AnsiColor, Style};
use jiff::{Timestamp, Zoned, tz::TimeZone};
use presenced_api::{
    Envelope, Event, ExitCause, Meta, Orphans, Outcome, Time, TreeProcess,
    reply::Session,
    text::{Escaped, parse_own_json, shown},
};
use serde_json::Value;

/// Returns a value as text that is safe to print.
pub fn text(value: impl Display) -> String {
    Escaped(&value.to_string()).to_string()
}

/// Like [`text`], with `-` for a value that is unknown.
pub fn text_or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".to_owned(), text)
}

/// Returns `meta` as compact JSON, or without quotes if it is a single string.
pub fn meta(meta: &Meta) -> String {
    match parse_own_json(meta.as_json().as_bytes()) {
        Ok(Value::String(string)) => text(string),
        Ok(value) => text(value),
        Err(_) => text(meta.as_json()),
    }
}

/// Returns a duration in its two largest units, such as `2h13m`.
pub fn span(duration: Duration) -> String {
    let seconds = duration.as_secs();
    match seconds {
        0 => format!("{}ms", duration.as_millis()),
        1..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        3600..86400 => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
        _ => format!("{}d{}h", seconds / 86400, seconds / 3600 % 24),
    }
}

/// Returns an amount of memory, such as `410 MB`. A megabyte is a million bytes.
pub fn bytes(bytes: u64) -> String {
    match bytes {
        0..999_500 => format!("{:.0} KB", bytes as f64 / 1e3),
        999_500..999_500_000 => format!("{:.0} MB", bytes as f64 / 1e6),
        _ => format!("{:.1} GB", bytes as f64 / 1e9),
    }
}

/// Describes what a session has left running, such as `3 processes (410 MB) on port 3000`.
pub fn orphans(orphans: &Orphans) -> String {
    let noun = if orphans.count == 1 { "process" } else { "processes" };
    let mut words = format!("{} {noun} ({})", orphans.count, bytes(orphans.rss_bytes));
    let ports = Vec::from_iter(tcp_ports(&orphans.processes).iter().map(u16::to_string));
    match &ports[..] {
        [] => {}
        [port] => words += &format!(" on port {port}"),
        [others @ .., last] => words += &format!(" on ports {} and {last}", others.join(", ")),
    }
    words
}

/// Returns the TCP ports on which these processes listen, in order.
pub fn tcp_ports<'a>(processes: impl IntoIterator<Item = &'a TreeProcess>) -> Vec<u16> {
    let mut ports = BTreeSet::new();
    for address in processes.into_iter().flat_map(|process| process.listening.iter().flatten()) {
        if let Some((_, port)) = address.strip_prefix("tcp:").and_then(|it| it.rsplit_once(':')) {
            ports.extend(port.parse::<u16>());
        }
    }
    ports.into_iter().collect()
}

/// Returns how long ago `time` was.
pub fn age(time: Option<Time>) -> String {
    text_or_dash(time.map(|time| span(time.age())))
}

/// Returns `REGISTRY/ID`, or only the registry for a file that belongs to no session.
pub fn name(registry: &str, id: Option<&str>) -> String {
    match id {
        Some(id) => format!("{}/{}", Escaped(registry), Escaped(id)),
        None => text(registry),
    }
}

pub fn session_name(session: &Session) -> String {
    name(&session.view.registry, Some(&session.view.id))
}

/// Names a process, such as `node[4242]`, if its pid is known.
pub fn process(pid: Option<u32>, comm: Option<&str>) -> Option<String> {
    Some(format!("{}[{}]", Escaped(comm.unwrap_or("pid")), pid?))
}

/// Describes a session, such as `gentle-pi/a1 is alive: node[4242]`.
pub fn session(session: &Session) -> String {
    let view = &session.view;
    let mut line = session_name(session);
    if let Some(host) = &session.host {
        line += &format!(" on {}", Escaped(host));
    }
    line += &format!(" is {}", <&str>::from(view.state));
    if let Some(reason) = &view.reason {
        line += &format!(" ({})", Escaped(reason));
    }
    if let Some(symptom) = &session.unresponsive {
        line += &format!(" but unresponsive ({})", Escaped(symptom));
    }
    if let Some(owner) = process(view.pid, view.comm.as_deref()) {
        line += &format!(": {owner}");
    }
    if let Some(cause) = view.exit.as_deref().and_then(exit_cause) {
        line += &format!(" {cause}");
    }
    line
}

/// Describes an event in one line, with its local time and in colour. Write it to `anstream`, which
/// removes the colour unless the output is a terminal.
pub fn event(envelope: &Envelope) -> String {
    let time = Timestamp::from(envelope.time).to_zoned(TimeZone::system());
    let format = if time.date() == Zoned::now().date() { "%T" } else { "%F %T" };
    format!("{} {}", time.strftime(format), describe(envelope, colour(&envelope.event)))
}

/// Describes an event in one line, with no time and no colour.
pub fn plain_event(envelope: &Envelope) -> String {
    describe(envelope, Style::new())
}

fn colour(event: &Event) -> Style {
    if event.outcome() == Some(Outcome::Clean) {
        return Style::new();
    }
    match event {
        Event::Alive(_) | Event::Responsive {} => AnsiColor::Green.on_default(),
        Event::Dead { .. } | Event::Exited { .. } | Event::Gap { .. } => {
            AnsiColor::Red.on_default().bold()
        }
        Event::Indeterminate(_)
        | Event::Stuck { .. }
        | Event::Kept { .. }
        | Event::Orphans { .. }
        | Event::Unresponsive { .. } => AnsiColor::Yellow.on_default(),
        _ => Style::new(),
    }
}

/// `style` applies to the event's type, which is the first word.
fn describe(envelope: &Envelope, style: Style) -> String {
    let event = &envelope.event;
    let mut words = vec![format!("{style}{}{style:#}", Escaped(event.type_name()))];
    if let Some(about) = &envelope.about {
        words.push(name(&about.registry, about.id.as_deref()));
    }
    if let Some(host) = &envelope.host {
        words.push(format!("on {}", Escaped(host)));
    }
    let is_about_a_file = matches!(event, Event::Removed { .. } | Event::Kept { .. });
    if !is_about_a_file
        && let Some(about) = &envelope.about
        && let Some(owner) = process(about.pid, about.comm.as_deref())
    {
        words.push(owner);
    }
    if let Some(details) = details(event) {
        words.push(details);
    }
    if let Event::Withdrawn { by: Some(by), .. } | Event::Removed { by: Some(by), .. } = event {
        let operator = process(by.pid, by.comm.as_deref()).unwrap_or("an operator".to_owned());
        words.push(format!("by {operator} (uid {})", by.uid));
    }
    if let Some(session_meta) = event.context().and_then(|context| context.meta)
        && session_meta.as_json() != "{}"
    {
        words.push(meta(&session_meta));
    }
    words.join(" ")
}

/// Returns the part of the line that depends on the event's type.
fn details(event: &Event) -> Option<String> {
    Some(match event {
        Event::Dead { reason, exit, lifetime_ms, cgroup, .. } => {
            let mut words = match exit.as_deref().and_then(exit_cause) {
                Some(cause) => cause,
                None => death_reason(reason),
            };
            if let Some(lifetime) = lifetime_ms {
                // The comma keeps this apart from `after SIGTERM` and from `run by`.
                if words.contains(" after ") || words.contains(',') {
                    words.push(',');
                }
                words += &format!(" after {}", span(Duration::from_millis(*lifetime)));
            }
            if let Some(cgroup) = cgroup.as_deref()
                && cgroup != "/"
            {
                words += &format!(" in {}", Escaped(cgroup));
            }
            words
        }
        // The line already starts with the word `exited`.
        Event::Exited { exit, .. } => {
            exit_cause(exit.as_deref()?)?.trim_start_matches("exited ").to_owned()
        }
        Event::Orphans { orphans: left, .. } => format!("left {}", orphans(left)),
        Event::Indeterminate(fields) => {
            let reason = text_or_dash(fields.reason.as_ref());
            format!("{reason}: {}", text_or_dash(fields.detail.as_ref()))
        }
        Event::Unresponsive { reason, detail, .. } => text(format!("{reason}: {detail}")),
        Event::Removed { kind, path, .. } => format!("{} {}", Escaped(kind), shown(&path.0)),
        Event::Kept { kind, path, reason, detail } => {
            format!(
                "{} {} ({}: {})",
                Escaped(kind),
                shown(&path.0),
                Escaped(reason),
                Escaped(detail)
            )
        }
        Event::Stuck { reason, since } => {
            format!("{} since {since}", text_or_dash(reason.as_ref()))
        }
        Event::Started { version, sources, .. } => {
            text(format!("presenced {version} with {}", sources.join(", ")))
        }
        Event::Gap { lost: Some(lost) } => format!("{lost} events could not be stored"),
        Event::Gap { lost: None } => "some events could not be stored".to_owned(),
        _ => text(event.reason()?),
    })
}

/// Says how a process ended, such as `killed by SIGKILL from bash[99]`.
pub fn exit_cause(exit: &ExitCause) -> Option<String> {
    let mut words = if exit.oom == Some(true) {
        "killed by the out-of-memory killer".to_owned()
    } else if let Some(signal) = &exit.signal {
        format!("killed by {}", Escaped(signal))
    } else {
        format!("exited with code {}", exit.code?)
    };
    words += &culprit(exit);
    if exit.core {
        words += " (core dumped)";
    }
    Some(words)
}

/// Returns what follows the words for an exit, such as ` after SIGTERM from pkill[99], run by agents/b`.
/// That is empty if no signal was involved, or if its sender is not known.
pub fn culprit(exit: &ExitCause) -> String {
    let mut words = String::new();
    if let Some(caught) = &exit.after_signal
        && exit.signal.as_ref() != Some(&caught.signal)
    {
        words += &format!(" after {}", Escaped(&caught.signal));
    }
    let Some(sender) = exit.culprit() else { return words };
    if let Some(sender) = process(sender.pid, sender.comm.as_deref()) {
        words += &format!(" from {sender}");
    }
    if let Some(session) = &sender.session {
        words += &format!(", run by {}", Escaped(session));
    }
    words
}

/// Says how a session died when its owner's exit status is unknown.
pub fn death_reason(reason: &str) -> String {
    text(match reason {
        "process-exit" => "exited",
        "socket-closed" => "closed its socket",
        "found-dead" => "found dead",
        other => other,
    })
}

/// Prints rows in aligned columns. The cells must already be safe to print.
pub fn table(
    header: impl IntoIterator<Item = impl Into<String>>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> io::Result<()> {
    let mut table = tabwriter::TabWriter::new(io::stdout().lock());
    let header: Vec<String> = header.into_iter().map(Into::into).collect();
    writeln!(table, "{}", header.join("\t"))?;
    for row in rows {
        writeln!(table, "{}", Vec::from_iter(row).join("\t"))?;
    }
    table.flush()
}
