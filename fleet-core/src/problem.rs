//! A problem that persists across retries, and that is logged once and not at every attempt.

use std::fmt::Display;

/// How many different messages a [`Problem`] remembers.
const REMEMBERED_MESSAGES: usize = 16;

/// The recent messages, newest last.
#[derive(Default)]
pub struct Problem(Vec<String>);

impl Problem {
    /// Makes a problem that is present from the start, and is not logged.
    pub fn initially(text: &str) -> Self {
        Self(vec![text.to_owned()])
    }

    /// Notes that the problem has happened, and logs it unless it was logged lately.
    pub fn raise(&mut self, cause: impl Display) {
        let text = format!("{cause:#}");
        if !self.0.contains(&text) {
            log::warn!("{text}");
        }
        self.0.retain(|earlier| *earlier != text);
        self.0.push(text);
        let surplus = self.0.len().saturating_sub(REMEMBERED_MESSAGES);
        self.0.drain(..surplus);
    }

    /// Marks the problem as solved, and returns whether there was one.
    pub fn clear(&mut self) -> bool {
        !std::mem::take(&mut self.0).is_empty()
    }

    pub fn latest(&self) -> Option<&str> {
        self.0.last().map(String::as_str)
    }
}
