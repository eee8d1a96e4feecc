//! A session as the API shows it, and the parts of it that events and status replies carry.
//!
//! A *session* is one running program that a monitor watches, known by its *record* (a pidfile or
//! the like), its *endpoint* (a UNIX socket file) or a claim on a name. A *registry* is one
//! configured set of such files.

use std::{borrow::Cow, collections::BTreeMap, fmt, num::NonZeroU64, sync::Arc};

use arcstr::ArcStr;
use jiff::Timestamp;
use presenced_core::Symptom;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    ExitCause, Label, Meta, Outcome,
    text::{BytePath, ShownPath},
};

/// A time in microseconds since the epoch, which is the precision of the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(from = "Timestamp")]
pub struct Time(i64);

impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        Self(time.as_microsecond())
    }
}

impl From<Time> for Timestamp {
    fn from(time: Time) -> Self {
        Self::from_microsecond(time.0).unwrap_or(Self::MAX)
    }
}

impl Time {
    pub fn now() -> Self {
        Timestamp::now().into()
    }

    /// Returns the time that was this long ago.
    pub fn ago(age: std::time::Duration) -> Self {
        Self(Self::now().0.saturating_sub_unsigned(age.as_micros() as u64))
    }

    /// Returns how long ago this was, or zero if the clock has since been set back.
    pub fn age(self) -> std::time::Duration {
        Self::now().since(self)
    }

    /// Returns how much later this is than `earlier`, or zero if it is not later.
    pub fn since(self, earlier: Self) -> std::time::Duration {
        std::time::Duration::from_micros((self.0 - earlier.0).try_into().unwrap_or(0))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.6}", Timestamp::from(*self))
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::EnumString,
    strum::VariantNames,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Alive,
    Indeterminate,
    Dead,
}

/// A session, with the fields that `docs/api.md` lists under Session. The monitor and the fleet
/// also store sessions in this form.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct View {
    pub registry: ArcStr,
    pub id: ArcStr,
    /// The `seq` of the session's first event. It is 0 until that event is logged.
    pub generation: u64,
    /// The generation of the previous session that had this id.
    pub predecessor: Option<NonZeroU64>,
    pub state: State,
    pub reason: Option<ArcStr>,
    pub uid: u32,
    pub pid: Option<u32>,
    pub comm: Option<ArcStr>,
    /// The owner's working directory when it was last checked.
    pub cwd: Option<ArcStr>,
    /// When the owner started.
    pub started: Option<Time>,
    pub endpoint: Option<ShownPath<BytePath>>,
    pub record: Option<ShownPath<BytePath>>,
    /// When the session entered its state.
    pub since: Time,
    pub meta: Option<Meta>,
    /// Which slot a claim has, if it was taken with `slots`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slot: Option<u16>,
    #[serde(default, deserialize_with = "none_if_unknown")]
    pub unresponsive: Option<Symptom>,
    pub exit: Option<Arc<ExitCause>>,
    #[serde(default, deserialize_with = "none_if_unknown")]
    pub outcome: Option<Outcome>,
}

/// Reads an enum's name. A name that a newer release added becomes `None`, so that the rest of the
/// session can still be read.
pub(crate) fn none_if_unknown<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    let name = Option::<String>::deserialize(deserializer)?;
    Ok(name.and_then(|name| T::deserialize(Value::String(name)).ok()))
}

/// The session that an event is about. For a file that belongs to no session, only the registry and
/// the uid are set.
#[derive(Clone, Default, Serialize)]
pub struct About {
    pub registry: ArcStr,
    pub id: Option<ArcStr>,
    pub generation: Option<u64>,
    pub uid: u32,
    pub pid: Option<u32>,
    pub comm: Option<ArcStr>,
}

/// The fields that an event repeats from its session, so that a reader can act on it after the
/// session's files are gone.
#[derive(Clone, Default, Serialize)]
pub struct Context {
    pub meta: Option<Meta>,
    pub record: Option<ShownPath<BytePath>>,
    pub endpoint: Option<ShownPath<BytePath>>,
}

impl View {
    /// Returns the `reason` in the form that an event has it.
    pub fn reason_label(&self) -> Option<Label> {
        self.reason.as_deref().map(|reason| reason.to_owned().into())
    }

    pub fn about(&self) -> About {
        About {
            registry: self.registry.clone(),
            id: Some(self.id.clone()),
            generation: Some(self.generation),
            uid: self.uid,
            pid: self.pid,
            comm: self.comm.clone(),
        }
    }

    pub fn context(&self) -> Context {
        Context {
            meta: self.meta.clone(),
            record: self.record.clone(),
            endpoint: self.endpoint.clone(),
        }
    }

    pub fn set_exit(&mut self, exit: Option<ExitCause>) {
        self.outcome = exit.as_ref().map(ExitCause::outcome);
        self.exit = exit.map(Arc::new);
    }

    /// Returns the session as its own user may see it. See [`ExitCause::redacted_for`].
    pub fn redacted(&self) -> Cow<'_, Self> {
        match &self.exit {
            None => Cow::Borrowed(self),
            Some(exit) => {
                Cow::Owned(Self { exit: Some(exit.redacted_for(self.uid).into()), ..self.clone() })
            }
        }
    }
}

/// How many sessions are in each state.
#[derive(Default, Serialize)]
pub struct Counts {
    pub alive: u64,
    pub indeterminate: u64,
    pub dead: u64,
    /// The number of unresponsive sessions, by reason.
    pub unresponsive: BTreeMap<&'static str, u64>,
    pub oldest_indeterminate: Option<Time>,
}

impl Counts {
    pub fn add(&mut self, view: &View) {
        if let Some(symptom) = view.unresponsive {
            *self.unresponsive.entry(symptom.into()).or_default() += 1;
        }
        match view.state {
            State::Alive => self.alive += 1,
            State::Dead => self.dead += 1,
            State::Indeterminate => {
                self.indeterminate += 1;
                let oldest = self.oldest_indeterminate.get_or_insert(view.since);
                *oldest = view.since.min(*oldest);
            }
        }
    }
}

/// The reply to `GET /v1/outline`. It has what `presenced-fleet` needs to copy a monitor's
/// sessions, and cannot learn from events.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Outline {
    pub registries: Vec<ArcStr>,
    /// The uids that may read every user's sessions.
    pub observers: Vec<u32>,
    /// How many times since the monitor started a session has changed without an event, as its
    /// `meta` can.
    pub edits: u64,
}
