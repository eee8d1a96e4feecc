//! The fields that every event has, and how an event is written as a line of JSON.

use arcstr::ArcStr;
use serde::{Serialize, Serializer};

use super::Event;
use crate::{About, Time, text::json_line};

/// The version of the format of the events, and of the event store's other files. Each gives it as `v`.
pub const FORMAT: u32 = 1;

/// An event with its number, its time and the session that it is about.
///
/// Reading one drops the fields that this release does not know. So a program that passes events
/// on should pass on the original line.
#[derive(Clone)]
pub struct Envelope {
    pub seq: u64,
    pub time: Time,
    /// Only the fleet's events name a host.
    pub host: Option<ArcStr>,
    /// An event about the monitor itself, or about a whole host, has none.
    pub about: Option<About>,
    pub event: Event,
}

/// An envelope that borrows its parts, with the fields in the order in which they are written.
#[derive(Serialize)]
struct Line<'a> {
    v: u32,
    seq: u64,
    time: Time,
    r#type: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<&'a str>,
    #[serde(flatten)]
    about: Option<&'a About>,
    #[serde(flatten)]
    event: &'a Event,
}

impl Serialize for Envelope {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let line = Line {
            v: FORMAT,
            seq: self.seq,
            time: self.time,
            r#type: self.event.type_name(),
            host: self.host.as_deref(),
            about: self.about.as_ref(),
            event: &self.event,
        };
        line.serialize(serializer)
    }
}

impl Event {
    /// Returns the line that a monitor logs for this event, with the current time. It copies
    /// nothing into an [`Envelope`], because the handling of a death waits for it.
    pub fn line(&self, seq: u64, about: Option<&About>) -> String {
        json_line(&Line {
            v: FORMAT,
            seq,
            time: Time::now(),
            r#type: self.type_name(),
            host: None,
            about,
            event: self,
        })
    }
}
