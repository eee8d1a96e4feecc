//! The exit status of a command, and which status each error leads to.

use std::{io, process::Command};

use anyhow::anyhow;
use presenced_client::Error;

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Yes = 0,
    No = 1,
    Usage = 2,
    CannotTell = 3,
    CannotExecute = 126,
    NoSuchCommand = 127,
}

/// An error to print, with the status to exit with.
pub struct Failure(pub Exit, pub anyhow::Error);

impl Failure {
    /// Returns the failure for a program that could not be started, with the status that a shell gives.
    pub(crate) fn to_run(command: &Command, error: &io::Error) -> Self {
        let is_missing = error.kind() == io::ErrorKind::NotFound;
        let exit = if is_missing { Exit::NoSuchCommand } else { Exit::CannotExecute };
        Self(exit, anyhow!("cannot run {}: {error}", command.get_program().display()))
    }
}

/// What a command returns. `Ok(Exit::No)` is an answer that needs no error message.
pub type Completion = Result<Exit, Failure>;

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        match error.downcast_ref::<Error>() {
            Some(request_error) => Self(exit_for(request_error), error),
            None => Self(Exit::No, error),
        }
    }
}

fn exit_for(error: &Error) -> Exit {
    let refusal = match error {
        Error::Unreachable(..) | Error::BadReply(..) => return Exit::CannotTell,
        Error::RequestTooLong | Error::BadPath(..) | Error::NotForFleet => return Exit::Usage,
        Error::EventsLost | Error::ClaimLost => return Exit::No,
        Error::Refused(refusal) => refusal,
    };
    match (refusal.code.as_str(), refusal.status) {
        ("unknown-registry" | "unknown-host", _) | (_, 400 | 413) => Exit::Usage,
        ("ambiguous", _) | (_, 429 | 500..) => Exit::CannotTell,
        _ => Exit::No,
    }
}

/// Marks an error as a mistake in the arguments or the configuration.
pub fn usage(error: anyhow::Error) -> Failure {
    Failure(Exit::Usage, error)
}
