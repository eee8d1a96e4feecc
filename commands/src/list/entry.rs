//! What an overview says of one session: its status, its directory and its age. Each `String` that is
//! returned here is safe to print.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use presenced_api::{State, View, reply::Session, text::parse_own_json};
use serde_json::Value;

use crate::narrate::{text, text_or_dash};

/// One session, with its `meta` parsed.
pub struct Entry<'a> {
    pub session: &'a Session,
    pub view: &'a View,
    meta: Value,
}

impl<'a> Entry<'a> {
    pub fn new(session: &'a Session) -> Self {
        let meta = session.view.meta.as_ref();
        let meta = meta.and_then(|meta| parse_own_json(meta.as_json().as_bytes()).ok());
        Self { session, view: &session.view, meta: meta.unwrap_or_default() }
    }

    /// Returns a text in `meta`, exactly as the session's program wrote it.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.meta[name].as_str().filter(|text| !text.is_empty())
    }

    /// What the program says of itself counts only while the monitor has nothing worse to say.
    pub fn status(&self) -> String {
        let reason = self.view.reason.as_deref();
        match self.view.state {
            State::Dead => {
                format!("dead: {}", text_or_dash(self.session.outcome.as_deref().or(reason)))
            }
            State::Indeterminate => format!("{}?", text_or_dash(reason)),
            State::Alive => text(
                self.session.unresponsive.as_deref().or(self.field("status")).unwrap_or("alive"),
            ),
        }
    }

    /// Returns the owner's working directory, or else the one that `meta` names, exactly as it is.
    pub fn cwd(&self) -> Option<&str> {
        self.view.cwd.as_deref().or(self.field("cwd"))
    }

    /// Returns the working directory with `~` for the reader's home.
    pub fn directory(&self) -> Option<String> {
        let directory = Path::new(self.cwd()?);
        let is_own = self.view.uid == rustix::process::getuid().as_raw();
        if is_own
            && let Some(home) = std::env::home_dir().filter(|home| home != Path::new("/"))
            && let Ok(below) = directory.strip_prefix(home)
        {
            return Some(text(Path::new("~").iter().chain(below).collect::<PathBuf>().display()));
        }
        Some(text(directory.display()))
    }

    /// Returns for how long the owner has run, or had run when it died.
    pub fn age(&self) -> Option<Duration> {
        let started = self.view.started?;
        Some(if self.session.has_ended() { self.view.since.since(started) } else { started.age() })
    }

    /// Returns the rest of `meta`, for a session that has no name to be known by.
    pub fn details(&self) -> Option<String> {
        let fields = match &self.meta {
            Value::Object(fields) if self.field("name").is_none() => fields,
            Value::Object(_) | Value::Null => return None,
            other => return Some(plain(other)),
        };
        let mut pairs = Vec::new();
        for (name, value) in fields {
            let is_shown = matches!(name.as_str(), "status" | "cwd") && value.is_string();
            if !is_shown && !value.is_null() {
                pairs.push(format!("{}={}", text(name), plain(value)));
            }
        }
        if pairs.is_empty() { None } else { Some(pairs.join(" ")) }
    }
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(string) => text(string),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain)).join(","),
        other => text(other),
    }
}
