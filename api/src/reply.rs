//! The replies of the routes, as a client reads them.
//!
//! Unknown fields are ignored, and fields that an older server lacks have defaults, so that a
//! client can talk to any release.

use std::collections::BTreeMap;

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, Error},
};
use serde_json::{Map, Value, value::RawValue};

use crate::{LastHolder, State, Time, View, Waiter};

/// A session as a monitor or the fleet returns it.
#[derive(Clone)]
pub struct Session {
    pub view: View,
    /// The host that the session is on. Only the fleet gives it.
    pub host: Option<String>,
    /// For how much longer no other host can get this fleet claim. Only its own host gives it.
    pub held_for_ms: Option<u64>,
    /// Why the session is unresponsive. Unlike `view`, this keeps a reason that a newer server added.
    pub unresponsive: Option<String>,
    /// How its owner ended. Unlike `view`, this keeps an outcome that a newer server added.
    pub outcome: Option<String>,
    /// How the claim's last holder ended. Only the reply to a `PUT` gives it.
    pub last_holder: Option<LastHolder>,
}

impl Session {
    pub fn has_ended(&self) -> bool {
        self.view.state == State::Dead
    }
}

impl<'de> Deserialize<'de> for Session {
    /// Parses the text twice, because `#[serde(flatten)]` cannot read the raw JSON of `meta`.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Rest {
            host: Option<String>,
            held_for_ms: Option<u64>,
            unresponsive: Option<String>,
            outcome: Option<String>,
            last_holder: Option<LastHolder>,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let view = serde_json::from_str(json.get()).map_err(D::Error::custom)?;
        let Rest { host, held_for_ms, unresponsive, outcome, last_holder } =
            serde_json::from_str(json.get()).map_err(D::Error::custom)?;
        Ok(Self { view, host, held_for_ms, unresponsive, outcome, last_holder })
    }
}

/// The reply to `GET /v1/sessions`.
#[derive(Deserialize)]
pub struct Listing {
    /// The last event that the listing reflects.
    pub seq: u64,
    pub sessions: Vec<Session>,
}

/// The reply to `GET /v1/claims`.
#[derive(Deserialize)]
pub struct Claims {
    pub claims: Vec<Claim>,
}

/// A claim that someone holds or waits for.
#[derive(Deserialize)]
pub struct Claim {
    pub id: String,
    pub uid: u32,
    pub slots: u16,
    /// The oldest is first, in both lists.
    pub holders: Vec<Session>,
    pub waiters: Vec<Waiter>,
}

/// The reply to `GET /v1/whoami`. The monitor writes it with a [`View`] as the session.
#[derive(Serialize, Deserialize)]
pub struct Whoami<S = Session> {
    /// The session of the caller, or else of its nearest ancestor that has one.
    pub session: Option<S>,
    /// The pid of that session's owner in the caller's pid namespace, if it has one there.
    pub pid: Option<u32>,
}

/// The reply to `GET /v1/status`.
#[derive(Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub started: Time,
    pub seq: u64,
    pub registries: BTreeMap<String, RegistryStatus>,
    #[serde(default)]
    pub dry_run: bool,
    /// A monitor's sources of reports, by name and in the monitor's order.
    #[serde(default, deserialize_with = "entries_in_order")]
    pub sources: Vec<(String, SourceStatus)>,
    /// How many items each of a monitor's queues has dropped.
    #[serde(default)]
    pub drops: BTreeMap<String, u64>,
    /// The name of the host that answered. This field and those below are the fleet's.
    pub host: Option<String>,
    /// The URL of the etcd member that the host is using.
    pub etcd: Option<String>,
    pub etcd_version: Option<String>,
    /// If this is false, the counts and `hosts` are what was last known.
    pub etcd_reachable: Option<bool>,
    #[serde(default)]
    pub etcd_full: bool,
    /// What needs an operator.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// Why the host is not publishing its sessions.
    pub obstacle: Option<String>,
    pub hosts: Option<BTreeMap<String, HostStatus>>,
}

/// Reads a JSON object as a list of its entries.
fn entries_in_order<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Vec<(String, T)>, D::Error> {
    let mut entries = Vec::new();
    for (name, value) in Map::<String, Value>::deserialize(deserializer)? {
        entries.push((name, T::deserialize(value).map_err(D::Error::custom)?));
    }
    Ok(entries)
}

#[derive(Deserialize)]
pub struct SourceStatus {
    pub active: bool,
    pub detail: String,
}

/// How many sessions of a registry or a host are in each state.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SessionCounts {
    pub alive: u64,
    pub indeterminate: u64,
    pub dead: u64,
    /// The number of unresponsive sessions, by reason.
    pub unresponsive: BTreeMap<String, u64>,
    pub oldest_indeterminate: Option<Time>,
}

/// One registry in a status. The fleet gives only the counts.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RegistryStatus {
    #[serde(flatten)]
    pub counts: SessionCounts,
    /// Whether the registry's filesystem hangs.
    pub stalled: bool,
    /// Whether the monitor removes the files of the registry's dead sessions.
    pub reap: bool,
    pub last_scan: Option<Time>,
    pub errors: Vec<String>,
    /// Signs that the registry's configuration does not fit its program.
    pub warnings: Vec<String>,
}

/// One host in the fleet's status.
#[derive(Deserialize)]
pub struct HostStatus {
    #[serde(flatten)]
    pub counts: SessionCounts,
    pub reachable: bool,
    /// When the host became unreachable.
    pub lost: Option<Time>,
}

/// The reply to `GET /v1/explain`.
#[derive(Deserialize)]
pub struct Explanation {
    pub path: String,
    /// One entry for each registry that covers the file.
    pub registries: Vec<Coverage>,
    /// The registries that could not answer, because a filesystem hangs.
    #[serde(default)]
    pub stalled: Vec<String>,
}

/// What one registry knows of the file that is being explained.
#[derive(Deserialize)]
pub struct Coverage {
    pub registry: String,
    pub kind: String,
    pub session: Option<Session>,
    pub evidence: Vec<String>,
    /// The reason of the `kept` event that applies to the file, if one does.
    pub kept: Option<String>,
    pub why: String,
}

/// The reply to `GET /v1/progress`.
#[derive(Deserialize)]
pub struct Progress {
    /// Whether the first scan is over.
    pub ready: bool,
    /// Whether the first scan is still making progress.
    pub advancing: bool,
}

/// The body of a reply whose status is an error.
#[derive(Default, Deserialize)]
pub struct ErrorBody {
    /// The error's code, such as `unknown-session`.
    pub error: String,
    pub message: String,
    /// With the code `held`, this is the session that holds the claim.
    pub holder: Option<Session>,
}
