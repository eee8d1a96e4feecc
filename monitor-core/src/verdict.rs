//! The table that says whether a session lives.

use crate::{Doubt, Liveness};

/// What is known of the session's socket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Endpoint {
    /// The session has none.
    None,
    Bound,
    /// Still bound, but the kernel has shown that it goes with its exiting owner.
    Doomed,
    /// Nothing is bound to the file, and the owner may be yet to bind it.
    Unbound,
    /// It was the session's own, and is no longer bound.
    Closed,
    Missing,
    /// The file is missing, and nothing is bound to its name.
    Abandoned,
    Unknown(Doubt),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Evidence {
    pub endpoint: Endpoint,
    /// `None` where the socket's holder would be the owner, and none is known.
    pub owner: Option<Liveness>,
    /// The record names its owner. Otherwise the owner is whoever holds the socket.
    pub named: bool,
    /// Why none of this can be trusted.
    pub distrust: Option<Doubt>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Alive,
    Indeterminate(Doubt),
    Dead,
    /// An exit is under way. The state stands until the next look, which is due soon.
    LookAgain,
}

impl Evidence {
    pub fn verdict(self) -> Verdict {
        use Verdict::{Alive, Dead, Indeterminate, LookAgain};
        use {Endpoint as E, Liveness as L};

        if let Some(doubt) = self.distrust {
            return Indeterminate(doubt);
        }
        match (self.endpoint, self.owner) {
            (E::Unknown(doubt), _) => Indeterminate(doubt),
            (E::Doomed | E::Closed | E::Abandoned, _) => Dead,

            (E::Bound | E::None, Some(L::Runs)) | (E::Bound, None) => Alive,
            (E::Bound, Some(L::Exiting)) => LookAgain,
            (E::Bound, Some(L::Gone)) if self.named => Indeterminate(Doubt::SocketOutlivedOwner),
            (E::Bound, Some(L::Gone)) => Alive,

            (E::Unbound, _) if !self.named => Dead,
            (E::Unbound, Some(L::Runs)) => Indeterminate(Doubt::EndpointUnbound),

            (E::Missing, Some(L::Exiting)) if !self.named => LookAgain,
            (E::Missing, Some(L::Gone)) if !self.named => Indeterminate(Doubt::EndpointMissing),
            (E::Missing, Some(L::Runs) | None) => Indeterminate(Doubt::EndpointMissing),

            (_, Some(L::Exiting | L::Gone)) => Dead,
            (_, Some(L::Leaving)) => LookAgain,
            (_, Some(L::Unknown(doubt))) => Indeterminate(doubt),
            (_, None) => Indeterminate(Doubt::OwnerUnknown),
        }
    }
}
