//! The ways in which a request can fail, and the message for each.

use std::{
    fmt,
    io::{self, ErrorKind},
    path::PathBuf,
};

use bytes::Bytes;
use presenced_api::{reply::Session, request::HEAD_LIMIT, text::Escaped};

use crate::{Server, client::REPLY_TIMEOUT};

/// Why a request has failed. Its `Display` is a message for the user.
#[derive(Debug)]
pub enum Error {
    /// The server gave no answer. A restart looks like this, so the request may succeed later.
    Unreachable(Server, Unreachable),
    /// The server answered with an error.
    Refused(Box<Refusal>),
    /// The reply is not what the route returns.
    BadReply(Server, String),
    /// A name or a path makes the request longer than a server accepts.
    RequestTooLong,
    /// This path cannot be claimed, for the reason given.
    BadPath(PathBuf, String),
    /// The events that a follower has not read yet are no longer all kept. List the sessions again.
    EventsLost,
    /// The claim had ended before its holder released it, so another may have held it since.
    ClaimLost,
    /// A fleet's claim can expire with no reply saying so, which a [`Claim`](crate::Claim) would not notice.
    NotForFleet,
}

/// Why a server gave no answer.
#[derive(Debug)]
pub enum Unreachable {
    /// `connect` failed on each of these sockets.
    CannotConnect(Vec<(PathBuf, io::Error)>),
    /// The connection closed before the reply was complete.
    ConnectionLost,
    /// The server said that it is shutting down.
    Stopping,
    TimedOut,
}

/// A reply whose status is an error. `docs/api.md` lists the codes.
pub struct Refusal {
    pub status: u16,
    /// The code, such as `unknown-session`. It is empty if the reply had no body.
    pub code: String,
    pub message: String,
    /// With the code `held`, this is the session that holds the claim.
    pub holder: Option<Session>,
    /// The reply's body, exactly as the server sent it.
    pub json: Bytes,
}

impl Error {
    /// Returns the server's reply, if it has answered with an error.
    pub fn refusal(&self) -> Option<&Refusal> {
        match self {
            Self::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }

    /// Returns whether the server refused the request with this code.
    pub fn has_code(&self, code: &str) -> bool {
        self.refusal().is_some_and(|refusal| refusal.code == code)
    }

    /// Returns whether the request was sent and its answer is not known, so that it may have been carried out.
    pub fn may_have_had_effect(&self) -> bool {
        match self {
            Self::Unreachable(_, Unreachable::CannotConnect(_)) => false,
            Self::Unreachable(..) | Self::BadReply(..) => true,
            _ => false,
        }
    }

    /// Returns whether the same request may succeed later, once the server is back or less busy.
    pub fn is_temporary(&self) -> bool {
        match self {
            Self::Unreachable(..) | Self::BadReply(..) => true,
            Self::Refused(refusal) => {
                refusal.status >= 500 || refusal.code == "too-many-connections"
            }
            Self::RequestTooLong
            | Self::BadPath(..)
            | Self::EventsLost
            | Self::ClaimLost
            | Self::NotForFleet => false,
        }
    }
}

impl std::error::Error for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unreachable(server, cause) => {
                write!(f, "cannot reach {server}: {cause}")?;
                if let Unreachable::CannotConnect(attempts) = cause {
                    write_advice(f, *server, attempts)?;
                }
                Ok(())
            }
            // The message may quote another program's name or `meta`.
            Self::Refused(refusal) => Escaped(&refusal.message).fmt(f),
            Self::BadReply(server, cause) => write!(f, "cannot read {server}'s reply: {cause}"),
            Self::RequestTooLong => write!(
                f,
                "a name or path is too long: a request can have at most {} KiB",
                HEAD_LIMIT >> 10
            ),
            Self::BadPath(path, cause) => write!(f, "{}: {cause}", path.display()),
            Self::EventsLost => f.write_str(
                "events were lost: the log no longer has all that came after the last one",
            ),
            Self::ClaimLost => f.write_str(
                "the claim was lost: someone else released it, or the monitor lost its state",
            ),
            Self::NotForFleet => {
                f.write_str("hold a fleet's claim with `presenced --fleet claim --supervise`")
            }
        }
    }
}

/// Suggests that the server is down only if nothing listens on any of its sockets.
fn write_advice(
    f: &mut fmt::Formatter,
    server: Server,
    attempts: &[(PathBuf, io::Error)],
) -> fmt::Result {
    let kinds: Vec<_> = attempts.iter().map(|(_, error)| error.kind()).collect();
    let is_absent = |kind: &_| matches!(kind, ErrorKind::NotFound | ErrorKind::ConnectionRefused);
    if kinds.contains(&ErrorKind::PermissionDenied) {
        f.write_str(". A sandbox or the socket's permissions forbid this process to connect")
    } else if kinds.iter().all(is_absent) {
        let command = match server {
            Server::Monitor => "presenced run",
            Server::Fleet => "presenced-fleet",
        };
        write!(f, ". Is `{command}` running?")
    } else {
        Ok(())
    }
}

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::CannotConnect(attempts) => {
                let causes: Vec<_> = attempts
                    .iter()
                    .map(|(socket, error)| format!("{}: {error}", socket.display()))
                    .collect();
                f.write_str(&causes.join("; "))
            }
            Self::ConnectionLost => f.write_str("it closed the connection before it had answered"),
            Self::Stopping => f.write_str("it is stopping"),
            Self::TimedOut => write!(f, "no answer within {} seconds", REPLY_TIMEOUT.as_secs()),
        }
    }
}

impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}: {}", self.status, self.code, self.message)
    }
}
