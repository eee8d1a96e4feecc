//! The page of one session: its state or the story of its ending, and its tree of processes.

use std::collections::{HashMap, HashSet};

use presenced_api::{ListedProcess, reply::Session};
use presenced_client::{Error, SessionKey};
use presenced_commands::{
    list::{Entry, fit::Shrink},
    narrate::{self, text},
    why::Answer,
};

use crate::{
    host::Host,
    table::{Heading, Row, Tone, cpu_cell, memory_cell, ports_cell},
};

/// A process is indented for at most this many of its ancestors.
const DEEPEST_INDENT: usize = 10;
/// No terminal has room for more of a command line than this many characters.
const COMMAND_LIMIT: usize = 500;

pub const HEADINGS: [Heading; 6] = [
    ("PID", Shrink::Never),
    ("MEMORY", Shrink::Never),
    ("CPU", Shrink::Never),
    ("PORTS", Shrink::TruncateEnd),
    ("STATE", Shrink::DropColumn),
    ("COMMAND", Shrink::TruncateEnd),
];

pub struct SessionPage {
    pub key: SessionKey,
    /// This is `None` until the monitor has been asked about the session's ending, and has answered.
    pub story: Option<Result<Answer, Error>>,
    /// The index of the first process on the screen.
    pub first_visible: usize,
}

impl SessionPage {
    pub fn new(key: SessionKey) -> Self {
        Self { key, story: None, first_visible: 0 }
    }

    pub fn generation(&self) -> u64 {
        self.key.generation.unwrap_or_default()
    }

    pub fn name(&self) -> String {
        narrate::name(&self.key.registry, Some(&self.key.id))
    }

    /// Returns the lines above the tree, which are safe to print.
    pub fn lines(&self, host: &Host) -> Vec<String> {
        if let Some(session) = host.sessions().find(|it| it.view.generation == self.generation()) {
            return describe_living(session);
        }
        match &self.story {
            Some(Ok(Answer::Ended(story))) => story.lines(),
            Some(Ok(Answer::Unknown(_))) => vec!["The log no longer has its ending.".to_owned()],
            Some(Err(error)) => vec![text(error)],
            Some(Ok(Answer::NotEnded(_))) | None => vec!["Asking the monitor…".to_owned()],
        }
    }

    /// Returns at most `count` rows of the tree, from the first visible one.
    pub fn rows(&self, host: &Host, count: usize) -> Vec<Row> {
        let members = parents_first(host.usage.tree(self.generation()));
        let visible = members.into_iter().skip(self.first_visible).take(count);
        visible.map(|(depth, listed)| process_row(depth, listed, host)).collect()
    }
}

fn describe_living(session: &Session) -> Vec<String> {
    let entry = Entry::new(session);
    let mut lines = vec![narrate::session(session)];
    let details = [
        ("directory:", entry.directory()),
        ("running for:", entry.age().map(narrate::span)),
        ("meta:", session.view.meta.as_ref().map(narrate::meta)),
    ];
    for (label, value) in details {
        if let Some(value) = value {
            lines.push(format!("  {label:<14}{value}"));
        }
    }
    lines
}

/// Orders the members so that each is followed by its descendants, and gives each its depth.
fn parents_first(members: &[ListedProcess]) -> Vec<(usize, &ListedProcess)> {
    let pids = HashSet::<u32>::from_iter(members.iter().map(|listed| listed.process.pid));
    let mut children = HashMap::<Option<u32>, Vec<&ListedProcess>>::new();
    for listed in members {
        // A member whose parent is outside the tree is one of the roots, which are kept under `None`.
        let parent = listed.process.ppid.filter(|ppid| pids.contains(ppid));
        children.entry(parent).or_default().push(listed);
    }
    let mut take_children = |parent, depth| {
        let found = children.remove(&parent).unwrap_or_default();
        found.into_iter().rev().map(move |child| (depth, child))
    };
    let mut ordered = Vec::new();
    let mut to_visit = Vec::from_iter(take_children(None, 0));
    while let Some((depth, listed)) = to_visit.pop() {
        ordered.push((depth, listed));
        to_visit.extend(take_children(Some(listed.process.pid), depth + 1));
    }
    ordered
}

fn process_row(depth: usize, listed: &ListedProcess, host: &Host) -> Row {
    let process = &listed.process;
    let (state, tone) = match &process.spared {
        Some(reason) => (Some(text(reason)), Tone::Plain),
        None if process.orphan => (Some("orphan".to_owned()), Tone::Warning),
        None => (None, Tone::Plain),
    };
    let command = listed.command.as_ref().or(process.comm.as_ref()).map(|command| {
        let start = String::from_iter(command.chars().take(COMMAND_LIMIT));
        format!("{}{}", "  ".repeat(depth.min(DEEPEST_INDENT)), text(start))
    });
    let cells = vec![
        Some(process.pid.to_string()),
        memory_cell(process.rss_bytes),
        cpu_cell(host.usage.process_cpu(listed)),
        ports_cell([listed]),
        state,
        command,
    ];
    Row { cells, tone }
}
