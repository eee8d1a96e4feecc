//! An event, as the log, the API and `events --json` all carry it.

use std::{fmt, sync::Arc};

use jiff::Timestamp;
use presenced_core::{FileKind, Origin, Symptom, Withdrawal};
use serde::{Deserialize, Serialize, Serializer};

use super::exit::{ExitCause, Outcome};
use crate::{
    registry::meta::Meta,
    sources::Source,
    text::{BytePath, ShownPath, json_line},
};

/// The format of everything in the state directory.
pub const FORMAT: u32 = 1;

/// Microseconds since the epoch, which is the precision that the log has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(from = "Timestamp")]
pub struct Time(i64);

impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        Self(time.as_microsecond())
    }
}

impl Time {
    pub fn now() -> Self {
        Timestamp::now().into()
    }

    /// Zero if the clock has since been set back.
    pub fn age(self) -> std::time::Duration {
        std::time::Duration::from_micros((Self::now().0 - self.0).try_into().unwrap_or(0))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.6}", Timestamp::from_microsecond(self.0).unwrap_or(Timestamp::MAX))
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Whom an event concerns. A file that belongs to no session has only a registry and a uid.
#[derive(Clone, Default, Serialize)]
pub struct About {
    pub registry: Arc<str>,
    pub id: Option<Arc<str>>,
    pub generation: Option<u64>,
    pub uid: u32,
    pub pid: Option<u32>,
    pub comm: Option<Arc<str>>,
}

/// A process that did something: sent a signal, or asked for a removal.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Actor {
    pub pid: Option<u32>,
    pub uid: u32,
    pub comm: Option<String>,
}

#[derive(Serialize)]
pub struct Appearance {
    pub reason: Option<&'static str>,
    pub detail: Option<String>,
    pub predecessor: Option<u64>,
    pub endpoint: Option<ShownPath<BytePath>>,
    pub record: Option<ShownPath>,
}

/// What a reader needs in order to act on a session whose files may be gone.
#[derive(Serialize)]
pub struct Context {
    pub meta: Option<Meta>,
    pub record: Option<ShownPath>,
    pub endpoint: Option<ShownPath<BytePath>>,
}

#[derive(Serialize, strum::IntoStaticStr, strum::VariantNames)]
#[serde(untagged)]
#[strum(serialize_all = "lowercase")]
pub enum What {
    Alive(Appearance),
    Indeterminate(Appearance),
    Dead {
        reason: &'static str,
        source: Source,
        exit: Option<Arc<ExitCause>>,
        outcome: Option<Outcome>,
        lifetime_ms: Option<u64>,
        cgroup: Option<Arc<str>>,
        #[serde(flatten)]
        context: Context,
    },
    Withdrawn {
        reason: Withdrawal,
        #[serde(skip_serializing_if = "Option::is_none")]
        by: Option<Actor>,
        #[serde(flatten)]
        context: Context,
    },
    Exited {
        exit: Option<Arc<ExitCause>>,
        outcome: Option<Outcome>,
        #[serde(flatten)]
        context: Context,
    },
    Unresponsive {
        reason: Symptom,
        detail: String,
        #[serde(flatten)]
        context: Context,
    },
    Responsive {},
    Removed {
        path: ShownPath,
        kind: FileKind,
        origin: Origin,
        #[serde(skip_serializing_if = "Option::is_none")]
        by: Option<Actor>,
    },
    Kept {
        path: ShownPath,
        kind: FileKind,
        reason: &'static str,
        detail: String,
    },
    Stuck {
        reason: Option<std::borrow::Cow<'static, str>>,
        since: Time,
    },
    Started {
        version: &'static str,
        boot_id: String,
        sources: Vec<Source>,
        dry_run: bool,
    },
    Stopped {},
    Gap {
        lost: Option<u64>,
    },
}

impl What {
    pub fn line(&self, seq: u64, about: Option<&About>) -> String {
        #[derive(Serialize)]
        struct Event<'a> {
            v: u32,
            seq: u64,
            time: Time,
            r#type: &'static str,
            #[serde(flatten)]
            about: Option<&'a About>,
            #[serde(flatten)]
            what: &'a What,
        }
        json_line(&Event {
            v: FORMAT,
            seq,
            time: Time::now(),
            r#type: self.into(),
            about,
            what: self,
        })
    }
}
