//! Reads an event that any release may have written, older or newer.
//!
//! This is written by hand because serde's derived code for a tagged or flattened type cannot read
//! `meta`, which is kept as raw JSON text.

use std::collections::BTreeMap;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};
use serde_json::{Result, value::RawValue};

use super::{Appearance, Envelope, Event};
use crate::{About, Context, Orphans, Outcome};

/// The keys that belong to the envelope and not to the event in it.
const ENVELOPE_KEYS: [&str; 5] = ["v", "seq", "time", "type", "host"];
const ABOUT_KEYS: [&str; 6] = ["registry", "id", "generation", "uid", "pid", "comm"];

impl Envelope {
    /// Reads one line. It fails only if the line lacks a valid `seq`, `time` or `type`, or has an
    /// invalid `host`. Whatever else cannot be interpreted gives [`Event::Unknown`].
    pub fn parse(line: &[u8]) -> Result<Self> {
        serde_json::from_slice(line)
    }
}

impl<'de> Deserialize<'de> for Envelope {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let fields = Fields(BTreeMap::deserialize(deserializer)?);
        fields.into_envelope().map_err(D::Error::custom)
    }
}

/// The fields of a line, each still as JSON text.
struct Fields(BTreeMap<String, Box<RawValue>>);

impl Fields {
    fn into_envelope(mut self) -> Result<Envelope> {
        let seq = self.get("seq")?;
        let time = self.get("time")?;
        let host = self.get("host")?;
        let r#type: String = self.get("type")?;
        let about = self.about();
        let event = match self.event(&r#type) {
            Ok(Some(event)) => event,
            Ok(None) | Err(_) => {
                self.0.retain(|key, _| !ENVELOPE_KEYS.contains(&key.as_str()));
                if about.is_some() {
                    self.0.retain(|key, _| !ABOUT_KEYS.contains(&key.as_str()));
                }
                Event::Unknown { r#type, fields: self.0 }
            }
        };
        Ok(Envelope { seq, time, host, about, event })
    }

    /// Reads one field. A missing field counts as null, because an older release wrote fewer.
    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        let text = self.0.get(key).map_or("null", |value| value.get());
        serde_json::from_str(text).map_err(|error| Error::custom(format!("`{key}`: {error}")))
    }

    fn about(&self) -> Option<About> {
        Some(About {
            registry: self.get("registry").ok()?,
            id: self.get("id").ok()?,
            generation: self.get("generation").ok()?,
            uid: self.get("uid").ok()?,
            pid: self.get("pid").ok()?,
            comm: self.get("comm").ok()?,
        })
    }

    /// Returns `None` for a type that this release does not know.
    fn event(&self, r#type: &str) -> Result<Option<Event>> {
        let event = match r#type {
            "alive" => Event::Alive(self.appearance()?),
            "indeterminate" => Event::Indeterminate(self.appearance()?),
            "dead" => Event::Dead {
                reason: self.get("reason")?,
                source: self.get("source")?,
                exit: self.get("exit")?,
                outcome: self.outcome(),
                lifetime_ms: self.get("lifetime_ms")?,
                cgroup: self.get("cgroup")?,
                context: self.context()?,
            },
            "withdrawn" => Event::Withdrawn {
                reason: self.get("reason")?,
                by: self.get("by")?,
                context: self.context()?,
            },
            "exited" => Event::Exited {
                exit: self.get("exit")?,
                outcome: self.outcome(),
                context: self.context()?,
            },
            "orphans" => Event::Orphans { orphans: self.orphans()?, context: self.context()? },
            "unresponsive" => Event::Unresponsive {
                reason: self.get("reason")?,
                detail: self.get("detail")?,
                context: self.context()?,
            },
            "responsive" => Event::Responsive {},
            "removed" => Event::Removed {
                path: self.get("path")?,
                kind: self.get("kind")?,
                origin: self.get("origin")?,
                by: self.get("by")?,
            },
            "kept" => Event::Kept {
                path: self.get("path")?,
                kind: self.get("kind")?,
                reason: self.get("reason")?,
                detail: self.get("detail")?,
            },
            "stuck" => Event::Stuck { reason: self.get("reason")?, since: self.get("since")? },
            "started" => Event::Started {
                version: self.get("version")?,
                boot_id: self.get("boot_id")?,
                sources: self.get("sources")?,
                dry_run: self.get("dry_run")?,
            },
            "stopped" => Event::Stopped {},
            "gap" => Event::Gap { lost: self.get("lost")? },
            "unreachable" => Event::Unreachable {},
            "reachable" => Event::Reachable {},
            "forgotten" if self.0.contains_key("id") => {
                Event::Forgotten { context: Some(self.context()?) }
            }
            "forgotten" => Event::Forgotten { context: None },
            _ => return Ok(None),
        };
        Ok(Some(event))
    }

    fn appearance(&self) -> Result<Appearance> {
        Ok(Appearance {
            reason: self.get("reason")?,
            detail: self.get("detail")?,
            predecessor: self.get("predecessor")?,
            endpoint: self.get("endpoint")?,
            record: self.get("record")?,
            meta: self.get("meta")?,
            cwd: self.get("cwd")?,
            started: self.get("started")?,
            slot: self.get("slot")?,
        })
    }

    fn orphans(&self) -> Result<Orphans> {
        Ok(Orphans {
            count: self.get("count")?,
            rss_bytes: self.get("rss_bytes")?,
            other_users_rss_bytes: self.get("other_users_rss_bytes")?,
            complete: self.get("complete")?,
            processes: self.get("processes")?,
        })
    }

    fn context(&self) -> Result<Context> {
        Ok(Context {
            meta: self.get("meta")?,
            record: self.get("record")?,
            endpoint: self.get("endpoint")?,
        })
    }

    /// An outcome that this release does not know counts as none, so that the death is still read.
    fn outcome(&self) -> Option<Outcome> {
        self.get("outcome").ok()
    }
}
