//! An event, as the log, the API and `events --json` all carry it.

use std::{fmt, sync::Arc};

use jiff::Timestamp;
use presenced_core::{FileKind, Origin, Withdrawal};
use serde::{Deserialize, Serialize, Serializer};

use super::exit::ExitCause;
use crate::{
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
#[derive(Clone, Serialize)]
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

#[derive(Serialize, strum::IntoStaticStr, strum::VariantNames)]
#[serde(untagged)]
#[strum(serialize_all = "lowercase")]
pub enum What {
    Alive(Appearance),
    Indeterminate(Appearance),
    Dead {
        reason: &'static str,
        source: Source,
        exit: Option<ExitCause>,
        lifetime_ms: Option<u64>,
        cgroup: Option<Arc<str>>,
    },
    Withdrawn {
        reason: Withdrawal,
        #[serde(skip_serializing_if = "Option::is_none")]
        by: Option<Actor>,
    },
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

/// The fields of a stored line that say who may see it, and whether they want to.
#[derive(Deserialize)]
pub struct Header {
    pub seq: u64,
    pub r#type: String,
    pub registry: Option<String>,
    pub id: Option<String>,
    pub uid: Option<u32>,
}

impl Header {
    pub fn parse(line: &[u8]) -> Option<Self> {
        serde_json::from_slice(line).ok()
    }
}

/// The filters of `GET /v1/events` and of `presenced events`.
#[derive(Clone, Default, Deserialize, clap::Args)]
pub struct Filter {
    /// Only events of this registry
    #[arg(long, value_name = "NAME")]
    pub registry: Option<String>,
    /// Only events of sessions with this id
    #[arg(long)]
    pub id: Option<String>,
    /// Only events of these types, separated by commas
    #[arg(long, value_name = "TYPES")]
    pub r#type: Option<String>,
}

impl Filter {
    pub fn unknown_type(&self) -> Option<String> {
        let known = <What as strum::VariantNames>::VARIANTS;
        let unknown = self.r#type.as_ref()?.split(',').find(|name| !known.contains(name))?;
        Some(format!("there is no event type `{unknown}`: there are {}", known.join(", ")))
    }

    pub fn admits(&self, event: &Header) -> bool {
        // A gap may have swallowed any session's events, so it concerns them all.
        let concerns = |wanted: &Option<String>, found| {
            wanted.is_none() || wanted == found || event.r#type == "gap"
        };
        concerns(&self.registry, &event.registry)
            && concerns(&self.id, &event.id)
            && self
                .r#type
                .as_ref()
                .is_none_or(|types| types.split(',').any(|name| name == event.r#type))
    }
}
