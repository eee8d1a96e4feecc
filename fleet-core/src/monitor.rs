//! What the engine asks of this host's monitor and what it is told, as plain data.

use presenced_api::{Outline, State, View, request::ClaimBody};

pub enum Request {
    Outline,
    /// Lists the sessions in this state, or with `None` those that have not ended.
    List(Option<State>),
    /// Opens a stream of the events after `since` in the log with this id, in place of any earlier one.
    Follow {
        since: u64,
        log: Option<String>,
    },
    /// Waits for the stream's next events. The end of the stream is an error.
    NextEvents,
    Claim {
        id: String,
        body: Box<ClaimBody>,
    },
    /// Releases a claim. It also succeeds if that claim has already ended.
    Release {
        id: String,
        generation: u64,
    },
}

/// The reply to each kind of [`Request`], in the same order. An error is a message for the operator.
pub enum Reply {
    Outline(Result<Outline, String>),
    List(Result<Listing, String>),
    /// The value is false if those events are no longer all kept, or if the monitor has another log.
    Follow(Result<bool, String>),
    /// The value is one or more whole lines.
    NextEvents(Result<Vec<u8>, String>),
    Claim(Result<Claimed, String>),
    Release(Result<(), String>),
}

/// The monitor's sessions as of one event.
#[derive(Default)]
pub struct Listing {
    pub seq: u64,
    /// The id of the log that `seq` belongs to. An older monitor gives none.
    pub log: Option<String>,
    pub sessions: Vec<View>,
}

pub enum Claimed {
    /// The claim is new, or the same process already held it.
    Granted(Box<View>),
    /// Another process holds it, with this generation.
    Held {
        generation: u64,
    },
    Refused(Refusal),
}

/// An error reply of the monitor, which is passed on to the client.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: u16,
    pub code: String,
    pub message: String,
}
