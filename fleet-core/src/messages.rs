//! The messages between the engine and its driver.

use std::time::Duration;

use arcstr::ArcStr;
use presenced_api::request::ClaimBody;

use crate::{etcd, keys::Claim, monitor};

/// Pairs a request with its reply. Whoever sends the request picks the number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub u64);

pub enum Input {
    /// Nothing has happened but that time has passed.
    Tick,
    Etcd(RequestId, Result<etcd::Reply, etcd::Failure>),
    Monitor(RequestId, monitor::Reply),
    /// A client asks for something, and will get one [`Action::Answer`].
    Request(RequestId, Request),
    /// That client has left, and gets no answer.
    Cancel(RequestId),
    /// The certificates or the password have changed, and etcd accepts the new ones.
    CredentialsChanged,
}

pub enum Action {
    /// Closes the connection to etcd with all its requests and streams. Later requests go to this URL.
    Connect(String),
    /// The engine times these requests out itself, and then sends `Connect`.
    Etcd(RequestId, etcd::Request),
    /// The driver must reply to each of these, if only with a timeout.
    Monitor(RequestId, monitor::Request),
    Answer(RequestId, Answer),
    /// Stores the highest revision that this host has seen, for the next run's `Config`.
    StoreRevision(i64),
    /// The program cannot go on, for this reason.
    Exit(String),
}

pub enum Request {
    /// Succeeds once the replica has everything that etcd had when this was asked.
    CatchUp,
    /// Brings the replica and the engine's `Health` up to date, as far as etcd allows. It never fails.
    CheckHealth,
    /// Takes a fleet claim, or renews one that the same process holds.
    Claim { uid: u32, id: ArcStr, body: Box<ClaimBody> },
    /// Releases a fleet claim that this host holds, if it still has this generation.
    Release { uid: u32, id: ArcStr, generation: u64 },
    /// Deletes the keys of a host that is lost.
    Forget { host: ArcStr },
}

/// The answer to a [`Request`]. Only a claim has a `Grant`.
pub type Answer = Result<Option<Box<Grant>>, Refusal>;

pub struct Grant {
    pub claim: Claim,
    /// This is false if the same process already held the claim.
    pub is_new: bool,
    /// No other host can get the claim for this long.
    pub held_for: Duration,
}

/// Why a [`Request`] failed. A text is a message for the client.
#[derive(Clone)]
pub enum Refusal {
    /// etcd cannot be reached, or it is full.
    NoEtcd(String),
    /// This host cannot publish.
    NotJoined(String),
    /// etcd is at an earlier revision than this host has seen, so a token could repeat.
    EtcdWentBack(String),
    /// etcd's revision is too high to number events with.
    RevisionLimit(String),
    /// This other claim has the name.
    Held(Box<Claim>),
    /// The claim is this other host's to release.
    OtherHost(ArcStr),
    UnknownClaim,
    TooManyClaims,
    /// The monitor refused the backing claim.
    Monitor(monitor::Refusal),
    UnknownHost(ArcStr),
    /// The host has a lease, and so cannot be forgotten.
    HostIsReachable(ArcStr),
}
