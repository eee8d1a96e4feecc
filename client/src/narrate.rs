//! Events and sessions in words. They are read as plain JSON, so a newer monitor's still print.

use std::{io::Write, time::Duration};

use anstyle::{AnsiColor, Style};
use jiff::{Timestamp, Zoned, tz::TimeZone};
use presenced_api::text::Inert;
use serde_json::{Value, json};

/// A value as inert text, with `-` for one that is unknown.
pub fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => Inert(text).to_string(),
        other => Inert(&other.to_string()).to_string(),
    }
}

pub fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}

/// The two largest units: `2h13m`.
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

pub fn age(value: &Value) -> String {
    time(value).map_or("-".to_owned(), |time| span(presenced_api::Time::from(time).age()))
}

pub fn name(session: &Value) -> String {
    match &session["id"] {
        Value::Null => text(&session["registry"]),
        id => format!("{}/{}", text(&session["registry"]), text(id)),
    }
}

/// `on web1`, in a fleet.
fn host(value: &Value) -> Option<String> {
    Some(format!("on {}", Inert(value["host"].as_str()?)))
}

/// `node[4242]`
fn process(value: &Value) -> Option<String> {
    let comm = value["comm"].as_str().map_or("pid".to_owned(), |comm| Inert(comm).to_string());
    Some(format!("{comm}[{}]", value["pid"].as_u64()?))
}

/// `gentle-pi/a1 is alive: node[4242]`
pub fn session(session: &Value) -> String {
    let reason =
        session["reason"].as_str().map_or(String::new(), |reason| format!(" ({})", Inert(reason)));
    let owner = process(session).map_or(String::new(), |owner| format!(": {owner}"));
    let host = host(session).map_or(String::new(), |host| format!(" {host}"));
    let mut line = format!("{}{host} is {}{reason}", name(session), text(&session["state"]));
    line.extend(
        session["unresponsive"].as_str().map(|why| format!(" but unresponsive ({})", Inert(why))),
    );
    line += &owner;
    line.extend(exit(&session["exit"]).map(|exit| format!(" {exit}")));
    line
}

/// One line, with colours for a stream that strips them unless it is a terminal.
pub fn event(event: &Value) -> String {
    let kind = event["type"].as_str().unwrap_or_default();
    let style = match kind {
        "alive" | "responsive" => AnsiColor::Green.on_default(),
        _ if event["outcome"] == "clean" => Style::new(),
        "dead" | "exited" | "gap" => AnsiColor::Red.on_default().bold(),
        "indeterminate" | "stuck" | "kept" | "unresponsive" => AnsiColor::Yellow.on_default(),
        _ => Style::new(),
    };
    let local = time(&event["time"]).map(|time| time.to_zoned(TimeZone::system()));
    let clock = local.map(|t| {
        t.strftime(if t.date() == Zoned::now().date() { "%T" } else { "%F %T" }).to_string()
    });
    clock.map_or(String::new(), |clock| clock + " ") + &styled_account(event, style)
}

/// The same, with no time and no colour.
pub fn account(event: &Value) -> String {
    styled_account(event, Style::new())
}

fn styled_account(event: &Value, style: Style) -> String {
    let kind = event["type"].as_str().unwrap_or_default();
    let words = [
        Some(format!("{style}{}{style:#}", Inert(kind))),
        event["registry"].is_string().then(|| name(event)),
        host(event),
        process(event).filter(|_| !matches!(kind, "removed" | "kept")),
        story(kind, event),
        event["by"].is_object().then(|| {
            format!(
                "by {} (uid {})",
                process(&event["by"]).unwrap_or("an operator".to_owned()),
                event["by"]["uid"]
            )
        }),
        Some(text(&event["meta"]))
            .filter(|_| !event["meta"].is_null() && event["meta"] != json!({})),
    ];
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn story(kind: &str, event: &Value) -> Option<String> {
    let field = |name: &str| text(&event[name]);
    Some(match kind {
        "dead" => death(event),
        "exited" => exit(&event["exit"])?.trim_start_matches("exited ").to_owned(),
        "indeterminate" | "unresponsive" => format!("{}: {}", field("reason"), field("detail")),
        "removed" => format!("{} {}", field("kind"), field("path")),
        "kept" => format!(
            "{} {} ({}: {})",
            field("kind"),
            field("path"),
            field("reason"),
            field("detail")
        ),
        "stuck" => format!("{} since {}", field("reason"), field("since")),
        "started" => {
            let sources: Vec<_> = event["sources"].as_array()?.iter().map(text).collect();
            format!("presenced {} with {}", field("version"), sources.join(", "))
        }
        "gap" => format!(
            "{} events could not be stored",
            event["lost"].as_u64().map_or("some".to_owned(), |n| n.to_string())
        ),
        _ => Inert(event["reason"].as_str()?).to_string(),
    })
}

/// `killed by SIGKILL from bash[99]`
fn exit(exit: &Value) -> Option<String> {
    let mut story = match (&exit["signal"], &exit["code"]) {
        _ if exit["oom"] == true => "killed by the out-of-memory killer".to_owned(),
        (signal @ Value::String(_), _) => format!("killed by {}", text(signal)),
        (_, Value::Number(code)) => format!("exited with code {code}"),
        _ => return None,
    };
    story.extend(process(&exit["sender"]).map(|sender| format!(" from {sender}")));
    story.extend((exit["core"] == true).then_some(" (core dumped)"));
    Some(story)
}

fn death(event: &Value) -> String {
    let mut story = exit(&event["exit"]).unwrap_or_else(|| match event["reason"].as_str() {
        Some("process-exit") => "exited".to_owned(),
        Some("socket-closed") => "closed its socket".to_owned(),
        Some("found-dead") => "found dead".to_owned(),
        _ => text(&event["reason"]),
    });
    story.extend(
        event["lifetime_ms"]
            .as_u64()
            .map(|ms| format!(" after {}", span(Duration::from_millis(ms)))),
    );
    story.extend(
        event["cgroup"]
            .as_str()
            .filter(|path| *path != "/")
            .map(|path| format!(" in {}", Inert(path))),
    );
    story
}

/// Prints rows of inert cells in aligned columns.
pub fn table(
    header: impl IntoIterator<Item = impl Into<String>>,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> std::io::Result<()> {
    let mut table = tabwriter::TabWriter::new(std::io::stdout().lock());
    let header: Vec<String> = header.into_iter().map(Into::into).collect();
    for row in [header].into_iter().chain(rows.into_iter().map(Vec::from_iter)) {
        writeln!(table, "{}", row.join("\t"))?;
    }
    table.flush()
}
