//! The one place that decides whether a session lives. Pure: evidence in, verdict out.

#[cfg(test)]
mod histories;
mod reason;

pub use reason::Reason;
use serde::{Deserialize, Serialize};

/// What the probe found at the session's socket file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Endpoint {
    /// The session has none.
    None,
    Bound,
    Unbound,
    Missing,
    /// Missing, and `reap_missing` has shown that nothing is bound to its name anywhere.
    Abandoned,
    Unknown(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    /// The record names none, and no holder of the socket is known.
    None,
    Runs,
    /// /proc suggests that it is exiting. A race between its threads can fake that.
    Leaving,
    /// The kernel reported its last thread's exit, and whether the socket goes with it.
    Exiting {
        socket_doomed: bool,
    },
    Gone,
    Unknown(Reason),
}

impl Owner {
    /// Proof that it will never run again.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Exiting { .. } | Self::Gone)
    }

    /// Enough to name the cause of a death, but not to prove one.
    pub fn is_ending(self) -> bool {
        self.has_ended() || self == Self::Leaving
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Evidence {
    pub endpoint: Endpoint,
    pub owner: Owner,
    /// The record names its owner. Otherwise the owner is whoever holds the socket.
    pub named: bool,
    /// Why none of this can be trusted.
    pub distrust: Option<Reason>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Alive,
    Indeterminate(Reason),
    Dead(Reason),
    /// Something is in mid-flight. The state stands until the next look, which is due soon.
    LookAgain,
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
    strum::IntoStaticStr,
    strum::EnumIter,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Alive,
    Indeterminate,
    Dead,
}

/// What earlier looks at one session have established.
#[derive(Clone, Copy, Debug, Default)]
pub struct Life {
    /// This very socket file was bound, under this version of the record.
    pub seen_bound: bool,
    /// It showed a sign of life since the monitor started.
    seen_living: bool,
    ended: bool,
}

impl Life {
    pub fn restored(seen_bound: bool, ended: bool) -> Self {
        Self { seen_bound, seen_living: false, ended }
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// `its_own` is false if the socket may be someone else's, whose close says nothing of this session.
    pub fn saw_bound(&mut self, its_own: bool) {
        self.seen_bound |= its_own;
        self.seen_living = true;
    }

    /// Ends the session. True the first time only, which is what makes an ending unique.
    pub fn end(&mut self) -> bool {
        !std::mem::replace(&mut self.ended, true)
    }

    pub fn cause_of_death(&self, owner: Owner) -> Reason {
        match (self.seen_living, owner.is_ending()) {
            (false, _) => Reason::FoundDead,
            (true, true) => Reason::ProcessExit,
            (true, false) => Reason::SocketClosed,
        }
    }

    /// Judges one look. A session that has ended gets no further verdict.
    pub fn judge(&mut self, evidence: &Evidence) -> Option<Verdict> {
        if self.ended {
            return None;
        }
        let verdict = self.decide(evidence);
        match verdict {
            Verdict::Dead(_) => self.ended = true,
            _ => self.seen_living |= matches!(evidence.owner, Owner::Runs | Owner::Leaving),
        }
        Some(verdict)
    }

    fn decide(&self, evidence: &Evidence) -> Verdict {
        use Verdict::{Alive, Indeterminate, LookAgain};
        use {Endpoint as E, Owner as O};

        let &Evidence { endpoint, owner, named, distrust } = evidence;
        if let Some(reason) = distrust {
            return Indeterminate(reason);
        }
        let dead = Verdict::Dead(self.cause_of_death(owner));
        match (endpoint, owner) {
            (E::Unknown(reason), _) => Indeterminate(reason),

            (E::Bound, O::Runs | O::None) => Alive,
            (E::Bound, O::Exiting { socket_doomed: true }) => dead,
            (E::Bound, O::Exiting { socket_doomed: false }) => LookAgain,
            (E::Bound, O::Gone) if named => Indeterminate(Reason::SocketOutlivedOwner),
            (E::Bound, O::Gone) => Alive,

            (E::Unbound, _) if !named || self.seen_bound => dead,
            (E::Unbound, O::Runs) => Indeterminate(Reason::EndpointUnbound),

            (E::Abandoned, _) if !named => dead,
            (E::Missing | E::Abandoned, O::Runs | O::None) => {
                Indeterminate(Reason::EndpointMissing)
            }

            (E::None, O::Runs) => Alive,
            (E::None | E::Unbound, O::None) => Indeterminate(Reason::OwnerUnknown),

            (_, O::Exiting { .. } | O::Gone) => dead,
            (_, O::Leaving) => LookAgain,
            (_, O::Unknown(reason)) => Indeterminate(reason),
        }
    }
}
