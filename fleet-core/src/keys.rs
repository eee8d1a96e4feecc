//! The names and values of the keys that the fleet stores in etcd. `docs/fleet.md` has them as a
//! table.
//!
//! A *generation* is a number that tells one session from an earlier one of the same name. A
//! *revision* is etcd's number for a transaction.

use anyhow::{Context, Result};
use arcstr::ArcStr;
use presenced_api::{Time, View, text::json_line};
use serde::{Deserialize, Serialize};

use crate::{
    etcd::{Condition, Get, KeyValue, Op},
    symptom_compat,
};

/// The version of the layout of these keys.
pub const FORMAT: &str = "1";

/// A transaction is full once it reaches either limit. etcd allows 128 operations and 1.5 MiB, and
/// the last session to be added can take 200 KB.
pub const TXN_WRITES: usize = 100;
pub const TXN_BYTES: usize = 256 << 10;

/// Builds and parses the names of the keys under one prefix.
#[derive(Clone)]
pub struct Keys {
    /// The start of every key. It ends with a slash.
    pub prefix: String,
}

#[derive(Debug, PartialEq)]
pub enum Key<'a> {
    Format,
    /// A random id, written once. If etcd is wiped, its revisions start again under a new id.
    LogId,
    /// Every transaction writes its events to this key, so its revisions are the fleet's log.
    Events,
    /// This key is present unless a host has found etcd to be full. `full_etcd.rs` explains it.
    Writable,
    Host(&'a str),
    /// A host's registration. It is the only key with a lease, so it disappears when the host is
    /// lost.
    Lease(&'a str),
    /// A session that has not ended, by host and generation.
    Session(&'a str, u64),
    /// A fleet claim, by uid and id.
    Claim(u32, &'a str),
}

/// The value of a host's key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// A random id from the host's state directory. It tells the host from another that had its
    /// name.
    pub installation: String,
    /// The `seq` of the last event of the host's monitor that has been published.
    pub cursor: Option<u64>,
    /// The id of the monitor's log that `cursor` belongs to. Older releases do not give it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    pub registries: Vec<ArcStr>,
    /// When the host was marked as unreachable, if it is.
    pub lost: Option<Time>,
}

/// The value of a claim's key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub host: ArcStr,
    /// The generation of the backing claim, which is the claim on that host's monitor that watches
    /// the holder.
    pub backing: u64,
    /// The claim's generation is the revision that created the key. That is not known until the key
    /// is written, so the first write stores 0.
    pub session: View,
}

impl Claim {
    pub(crate) fn parse(stored: &KeyValue) -> Result<Self> {
        let mut claim: Self = serde_json::from_slice(&stored.value).context("it is not a claim")?;
        claim.session.generation = stored.created as u64;
        symptom_compat::decode(&mut claim.session, &stored.value);
        Ok(claim)
    }

    /// Returns the line to store.
    pub(crate) fn encode(&self) -> String {
        symptom_compat::encode(self, |claim| &mut claim.session)
    }

    pub(crate) fn key(&self) -> Key<'_> {
        Key::Claim(self.session.uid, &self.session.id)
    }
}

impl Keys {
    pub fn new(prefix: &str) -> Self {
        Self { prefix: format!("{}/", prefix.trim_end_matches('/')) }
    }

    pub fn name(&self, key: Key) -> String {
        let suffix = match key {
            Key::Format => "format".to_owned(),
            Key::LogId => "log".to_owned(),
            Key::Events => "journal".to_owned(),
            Key::Writable => "writable".to_owned(),
            Key::Host(host) => format!("hosts/{host}"),
            Key::Lease(host) => format!("leases/{host}"),
            Key::Session(host, generation) => format!("sessions/{host}/{generation}"),
            Key::Claim(uid, id) => format!("claims/{uid}/{id}"),
        };
        format!("{}{suffix}", self.prefix)
    }

    /// Returns the prefix of the keys of a host's sessions.
    pub fn sessions_of(&self, host: &str) -> String {
        format!("{}sessions/{host}/", self.prefix)
    }

    /// Returns the prefix of the keys of all claims.
    pub fn all_claims(&self) -> String {
        format!("{}claims/", self.prefix)
    }

    /// Returns `None` for a key that this release does not know.
    pub fn parse<'a>(&self, name: &'a [u8]) -> Option<Key<'a>> {
        let name = str::from_utf8(name).ok()?.strip_prefix(&self.prefix)?;
        Some(match name.splitn(3, '/').collect::<Vec<_>>()[..] {
            ["format"] => Key::Format,
            ["log"] => Key::LogId,
            ["journal"] => Key::Events,
            ["writable"] => Key::Writable,
            ["hosts", host] => Key::Host(host),
            ["leases", host] => Key::Lease(host),
            ["sessions", host, generation] => Key::Session(host, generation.parse().ok()?),
            ["claims", uid, id] => Key::Claim(uid.parse().ok()?, id),
            _ => return None,
        })
    }

    pub fn get(&self, key: Key) -> Op {
        Op::Get(Get { key: self.name(key), ..Get::default() })
    }

    pub fn put(&self, key: Key, value: &impl Serialize) -> Op {
        self.put_text(key, json_line(value).trim_end().to_owned())
    }

    pub fn put_text(&self, key: Key, value: String) -> Op {
        Op::Put { key: self.name(key), value, lease: None }
    }

    /// Returns the write that publishes `events`, which has one event on each line.
    pub fn put_events(&self, events: String) -> Op {
        self.put_text(Key::Events, events)
    }

    pub fn delete(&self, key: Key) -> Op {
        Op::Delete { key: self.name(key), is_prefix: false }
    }

    /// Returns the condition that the key was last written at this revision, or with 0, that it is
    /// absent.
    pub fn is_at(&self, key: Key, revision: i64) -> Condition {
        Condition::WrittenAt { key: self.name(key), revision }
    }
}

#[test]
fn a_key_reads_back_whatever_its_id_holds() {
    let keys = Keys::new("/p/");
    for id in ["a", "a/b/c", "/", "..", "é \n"] {
        assert_eq!(keys.parse(keys.name(Key::Claim(7, id)).as_bytes()), Some(Key::Claim(7, id)));
    }
    assert_eq!(keys.parse(b"/p/sessions/web1/9"), Some(Key::Session("web1", 9)));
    assert_eq!(keys.parse(b"/p/other/journal"), None);
    assert_eq!(keys.parse(b"/pp/journal"), None);
}
