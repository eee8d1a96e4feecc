//! The events that a monitor logs and that `presenced-fleet` adds to them. `docs/api.md` describes
//! each one.
//!
//! An [`Event`] says what happened. An [`Envelope`] adds when it happened and to whom, and is one
//! line of the log, of `GET /v1/events` and of `presenced events --json`.

mod envelope;
mod read;

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use arcstr::ArcStr;
pub use envelope::{Envelope, FORMAT};
use serde::Serialize;
use serde_json::value::RawValue;

use crate::{
    Actor, Context, ExitCause, Meta, Orphans, Outcome, Time,
    text::{BytePath, ShownPath},
};

/// A word from a list that later releases may extend, such as a reason or a source. It is text and
/// not an enum, so that a reader keeps a word that it does not know.
pub type Label = Cow<'static, str>;

/// Makes a label from one of the monitor's enums, without allocating.
pub fn label(value: impl Into<&'static str>) -> Label {
    Cow::Borrowed(value.into())
}

/// The value of `type` for each variant of [`Event`] except `Unknown`.
pub const EVENT_TYPES: &[&str] = {
    let variants = <Event as strum::VariantNames>::VARIANTS;
    variants.split_at(variants.len() - 1).0
};

/// What happened. On its own it serialises to its fields only, because [`Envelope`] writes `type`.
#[derive(Clone, Serialize, strum::IntoStaticStr, strum::VariantNames)]
#[serde(untagged)]
#[strum(serialize_all = "lowercase")]
pub enum Event {
    /// A session appeared alive or became alive, or its owner changed.
    Alive(Appearance),
    /// The monitor cannot tell whether a session is alive.
    Indeterminate(Appearance),
    /// A session ended, and its owner is proven to be gone.
    Dead {
        reason: Label,
        /// The source that reported it first. The fleet has none when it learns of a death from a
        /// listing.
        source: Option<Label>,
        exit: Option<Arc<ExitCause>>,
        outcome: Option<Outcome>,
        lifetime_ms: Option<u64>,
        cgroup: Option<ArcStr>,
        #[serde(flatten)]
        context: Context,
    },
    /// A session ended with no proof of death.
    Withdrawn {
        reason: Label,
        #[serde(skip_serializing_if = "Option::is_none")]
        by: Option<Actor>,
        #[serde(flatten)]
        context: Context,
    },
    /// The owner of a session that had already ended has exited.
    Exited {
        exit: Option<Arc<ExitCause>>,
        outcome: Option<Outcome>,
        #[serde(flatten)]
        context: Context,
    },
    /// Processes that a session's owner started still run after its exit.
    Orphans {
        #[serde(flatten)]
        orphans: Orphans,
        #[serde(flatten)]
        context: Context,
    },
    /// A session's owner runs, but seems to hang.
    Unresponsive {
        reason: Label,
        detail: String,
        #[serde(flatten)]
        context: Context,
    },
    /// A session's owner no longer seems to hang.
    Responsive {},
    /// The monitor removed a file.
    Removed {
        path: ShownPath,
        kind: Label,
        origin: Label,
        #[serde(skip_serializing_if = "Option::is_none")]
        by: Option<Actor>,
    },
    /// The monitor left a file where it is.
    Kept { path: ShownPath, kind: Label, reason: Label, detail: String },
    /// A session has been indeterminate for longer than its registry's `stuck_after`.
    Stuck { reason: Option<Label>, since: Time },
    /// The monitor started.
    Started { version: Label, boot_id: String, sources: Vec<Label>, dry_run: bool },
    /// The monitor stopped cleanly.
    Stopped {},
    /// Some events could not be stored. `lost` is their number, if that is known.
    Gap { lost: Option<u64> },
    /// In a fleet, a host's etcd lease expired.
    Unreachable {},
    /// In a fleet, a host joined or came back.
    Reachable {},
    /// The fleet dropped a host that stayed unreachable, or one of that host's sessions.
    Forgotten {
        /// The context is present only when the event is about a session.
        #[serde(flatten)]
        context: Option<Context>,
    },
    /// An event that this release cannot interpret. This variant must stay last, for `EVENT_TYPES`.
    Unknown {
        #[serde(skip)]
        r#type: String,
        /// The fields that are not the envelope's, as JSON text.
        #[serde(flatten)]
        fields: BTreeMap<String, Box<RawValue>>,
    },
}

/// The fields of `alive` and `indeterminate`.
#[derive(Clone, Serialize)]
pub struct Appearance {
    pub reason: Option<Label>,
    pub detail: Option<String>,
    pub predecessor: Option<u64>,
    pub endpoint: Option<ShownPath<BytePath>>,
    pub record: Option<ShownPath<BytePath>>,
    pub meta: Option<Meta>,
    pub cwd: Option<ArcStr>,
    pub started: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<u16>,
}

impl Event {
    /// Returns the value of the `type` field.
    pub fn type_name(&self) -> &str {
        match self {
            Self::Unknown { r#type, .. } => r#type,
            known => known.into(),
        }
    }

    /// Returns the event's `reason`, if it has one.
    pub fn reason(&self) -> Option<Label> {
        match self {
            Self::Alive(fields) | Self::Indeterminate(fields) => fields.reason.clone(),
            Self::Dead { reason, .. }
            | Self::Withdrawn { reason, .. }
            | Self::Unresponsive { reason, .. }
            | Self::Kept { reason, .. } => Some(reason.clone()),
            Self::Stuck { reason, .. } => reason.clone(),
            Self::Unknown { fields, .. } => serde_json::from_str(fields.get("reason")?.get()).ok(),
            _ => None,
        }
    }

    /// Returns how the owner's process ended, if the event says so.
    pub fn exit(&self) -> Option<&ExitCause> {
        match self {
            Self::Dead { exit, .. } | Self::Exited { exit, .. } => exit.as_deref(),
            _ => None,
        }
    }

    /// Returns the one-word summary of [`Self::exit`].
    pub fn outcome(&self) -> Option<Outcome> {
        match self {
            Self::Dead { outcome, .. } | Self::Exited { outcome, .. } => *outcome,
            _ => None,
        }
    }

    /// Returns the session's `meta` and paths, if the event carries them.
    pub fn context(&self) -> Option<Context> {
        match self {
            Self::Alive(fields) | Self::Indeterminate(fields) => Some(Context {
                meta: fields.meta.clone(),
                record: fields.record.clone(),
                endpoint: fields.endpoint.clone(),
            }),
            Self::Dead { context, .. }
            | Self::Withdrawn { context, .. }
            | Self::Exited { context, .. }
            | Self::Orphans { context, .. }
            | Self::Unresponsive { context, .. } => Some(context.clone()),
            Self::Forgotten { context } => context.clone(),
            _ => None,
        }
    }
}
