//! Turns a `Refusal`, which is the reason why a worker thread did not carry out a request, into the
//! API's error reply: an HTTP status, a code for programs, and a message for people.

use axum::http::StatusCode;
use presenced_core::{Doubt, ReapRefusal};
use presenced_server::Error;

use crate::{events::Reason, pool::Refusal, sys::doubt};

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Stalled => {
                let message = Doubt::RegistryStalled.explanation();
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "registry-stalled", message)
            }
            Refusal::Stopping => {
                let message = "the monitor is stopping, or has just stopped watching this registry";
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "stopping", message)
            }
            Refusal::NotFound => Self::unknown_session(),
            Refusal::Held(holder) => Self::held(&holder, None, &holder),
            Refusal::KeptForWaiter => {
                let message = "it is being kept for an earlier waiter, which has yet to ask again";
                Self::new(StatusCode::CONFLICT, "reserved", message)
            }
            Refusal::SlotsDiffer(slots) => {
                let count = if slots == 1 { "1 slot".to_owned() } else { format!("{slots} slots") };
                let message =
                    format!("it is in use with {count}, and this request asks for another number");
                Self::new(StatusCode::CONFLICT, "slots-differ", message)
            }
            Refusal::SeveralHolders => {
                let message = "it has several holders: name one by its pid or its generation";
                Self::new(StatusCode::CONFLICT, "several-holders", message)
            }
            Refusal::TooManyWaiters => {
                let message =
                    "this user has as many waiters for claims as `limits.waiters_per_user` allows";
                Self::new(StatusCode::TOO_MANY_REQUESTS, "too-many-waiters", message)
            }
            Refusal::NoSuchProcess => {
                Self::new(StatusCode::BAD_REQUEST, "no-such-process", "that process is not running")
            }
            Refusal::OtherUsersProcess => Self::forbidden("that process is another user's"),
            Refusal::NoInheritedSocket => {
                Self::bad_request("`inherit` must be the owner's descriptor of a UNIX socket")
            }
            Refusal::TooMany(limit) => Self::too_many_claims(limit),
            Refusal::NotStored => {
                let message = "the state directory cannot be written, so no claim can be stored";
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "storage-failed", message)
            }
            Refusal::Behind => {
                let message = "some files that could hold the answer have not been read: see `presenced status`";
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "behind", message)
            }
            Refusal::NotReaped(ReapRefusal::Alive) => {
                Self::new(StatusCode::CONFLICT, "alive", "the session is alive")
            }
            Refusal::NotReaped(ReapRefusal::Kept(keep)) => {
                Self::new(StatusCode::CONFLICT, keep.name(), keep.explanation())
            }
            Refusal::Failed(error) => Self::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "check-failed",
                doubt(error).explanation(),
            ),
        }
    }
}
