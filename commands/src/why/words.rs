//! Puts the story of a session's ending into sentences.

use std::time::Duration;

use presenced_api::{ExitCause, Sender};

use super::Story;
use crate::narrate::{self, span, text};

/// Returns the story in one line, such as `agents/a exited with 143 after SIGTERM from pkill[99], run by
/// agents/b. It left 3 processes (410 MB) on port 3000.`
pub fn summary(story: &Story) -> String {
    let mut line = story.name();
    if let Some(host) = &story.host {
        line += &format!(" on {}", text(host));
    }
    match &story.exit {
        Some(exit) => line += &format!(" {}.", cause(exit)),
        None => line += &format!(" {}.", ending_without_exit(story)),
    }
    match (&story.orphans, story.still_running) {
        (Some(orphans), _) => line += &format!(" It left {}.", narrate::orphans(orphans)),
        (None, Some(0)) if story.exit.is_some() => line += " It left nothing running.",
        (None, _) => {}
    }
    line
}

fn cause(exit: &ExitCause) -> String {
    let mut words = match (&exit.signal, exit.code) {
        _ if exit.oom == Some(true) => "was killed by the out-of-memory killer".to_owned(),
        (Some(signal), _) if exit.core => format!("dumped core on {}", text(signal)),
        (Some(signal), _) => format!("was killed by {}", text(signal)),
        (None, code) => format!("exited with {}", narrate::text_or_dash(code)),
    };
    words += &narrate::culprit(exit);
    // Without a session to blame, the sender's parent is the best clue.
    if let Some(Sender { session: None, ancestors, .. }) = exit.culprit()
        && let Some(parent) = ancestors.first()
    {
        words += &format!(", run by {}[{}]", text(&parent.comm), parent.pid);
    }
    words
}

fn ending_without_exit(story: &Story) -> String {
    let words = match story.reason.as_deref().unwrap_or_default() {
        "process-exit" => "exited, and its status is not known",
        "socket-closed" => "closed its socket",
        "found-dead" => "was found dead, so how it ended is not known",
        "record-removed" => "had its record removed",
        "stopped-matching" => "stopped matching its registry",
        "replaced" => "was replaced by another session",
        "released" => "was released",
        "reaped" => "was reaped by an operator",
        "unwatched" => "is no longer watched",
        other => return format!("ended: {}", text(other)),
    };
    words.to_owned()
}

/// Returns the lines that follow the summary.
pub fn details(story: &Story) -> Vec<String> {
    let mut ended = format!("  ended:        {} ago", span(story.time.age()));
    if let Some(lifetime) = story.lifetime_ms {
        ended += &format!(", after {}", span(Duration::from_millis(lifetime)));
    }
    let mut lines = vec![ended];
    if let Some(owner) = narrate::process(story.about.pid, story.about.comm.as_deref()) {
        lines.push(format!("  process:      {owner}"));
    }
    let exit = story.exit.as_deref();
    if let Some(peak) = exit.and_then(|exit| exit.peak_rss_bytes) {
        lines.push(format!("  peak memory:  {}", narrate::bytes(peak)));
    }
    if let Some(sender) = exit.and_then(ExitCause::culprit) {
        let mut line = Vec::from_iter(narrate::process(sender.pid, sender.comm.as_deref()));
        line.extend(sender.ancestors.iter().map(|it| format!("{}[{}]", text(&it.comm), it.pid)));
        lines.push(format!("  sender:       {} (uid {})", line.join(" < "), sender.uid));
    }
    if story.orphans.is_some()
        && let Some(count) = story.still_running
    {
        lines.push(format!("  orphans now:  {count}"));
    }
    lines
}
