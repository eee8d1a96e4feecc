//! What is stored in etcd. `docs/fleet.md` has it as a table.

use std::sync::Arc;

use etcd_client::{Compare, CompareOp, TxnOp};
use presenced_api::{Time, View, text::json_line};
use serde::{Deserialize, Serialize};

pub const FORMAT: &str = "1";

/// A transaction is full once it has either. etcd allows 128 operations and 1.5 MiB, and the last
/// session to be added can take 200 KB.
pub const TXN_WRITES: usize = 100;
pub const TXN_BYTES: usize = 256 << 10;

pub struct Keys {
    /// It ends with a slash.
    pub prefix: String,
}

#[derive(Debug, PartialEq)]
pub enum Key<'a> {
    Format,
    /// Every transaction writes its events here, so this key's revisions are the fleet's log.
    Journal,
    Host(&'a str),
    /// The only key with a lease. It holds the host's seat.
    Lease(&'a str),
    /// By host and generation.
    Session(&'a str, u64),
    /// By uid and id.
    Claim(u32, &'a str),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub installation: String,
    /// The last of its monitor's events that has been published.
    pub cursor: Option<u64>,
    pub registries: Vec<Arc<str>>,
    /// Since when it has been unreachable.
    pub lost: Option<Time>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub host: Arc<str>,
    /// The generation of the claim on that host's monitor that watches the holder.
    pub backing: u64,
    /// Its generation is the revision that made the key, and is stored as 0 by that revision.
    pub session: View,
}

impl Keys {
    pub fn new(prefix: &str) -> Self {
        Self { prefix: format!("{}/", prefix.trim_end_matches('/')) }
    }

    pub fn name(&self, key: Key) -> String {
        self.prefix.clone()
            + &match key {
                Key::Format => "format".to_owned(),
                Key::Journal => "journal".to_owned(),
                Key::Host(host) => format!("hosts/{host}"),
                Key::Lease(host) => format!("leases/{host}"),
                Key::Session(host, generation) => format!("sessions/{host}/{generation}"),
                Key::Claim(uid, id) => format!("claims/{uid}/{id}"),
            }
    }

    /// The start of the names of a host's sessions.
    pub fn sessions_of(&self, host: &str) -> String {
        format!("{}sessions/{host}/", self.prefix)
    }

    /// `None` for a key that is not ours.
    pub fn parse<'a>(&self, name: &'a [u8]) -> Option<Key<'a>> {
        let name = str::from_utf8(name).ok()?.strip_prefix(&self.prefix)?;
        Some(match name.splitn(3, '/').collect::<Vec<_>>()[..] {
            ["format"] => Key::Format,
            ["journal"] => Key::Journal,
            ["hosts", host] => Key::Host(host),
            ["leases", host] => Key::Lease(host),
            ["sessions", host, generation] => Key::Session(host, generation.parse().ok()?),
            ["claims", uid, id] => Key::Claim(uid.parse().ok()?, id),
            _ => return None,
        })
    }

    pub fn put(&self, key: Key, value: &impl Serialize) -> TxnOp {
        TxnOp::put(self.name(key), json_line(value).trim_end(), None)
    }

    pub fn delete(&self, key: Key) -> TxnOp {
        TxnOp::delete(self.name(key), None)
    }

    /// `events` has one to a line.
    pub fn log(&self, events: String) -> TxnOp {
        TxnOp::put(self.name(Key::Journal), events, None)
    }

    /// That the key was last written at this revision, or with 0, that it is absent.
    pub fn is_at(&self, key: Key, revision: i64) -> Compare {
        Compare::mod_revision(self.name(key), CompareOp::Equal, revision)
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
