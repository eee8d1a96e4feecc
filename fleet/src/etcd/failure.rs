//! Sorts the etcd client's errors into the kinds that the engine tells apart, and words them.

use std::error::Error as _;

use etcd_client::Error;
use presenced_fleet_core::etcd::Failure;
use tonic::Code;

/// What to do about an X.509 version 1 certificate, which `openssl x509 -req` makes by default.
pub const REISSUE_AS_V3: &str = "is an X.509 version 1 certificate, and only version 3 can be used: \
    issue it again with an extension, such as subjectAltName";

/// etcd gives one code to several errors, so some are told apart by their text.
pub fn classify(error: Error, has_login: bool) -> Failure {
    if is_version_1(&error) {
        return Failure::Unreachable(format!("etcd's own certificate {REISSUE_AS_V3}"));
    }
    let Error::GRpcStatus(status) = &error else { return Failure::Unreachable(root_cause(&error)) };
    let text = status.message().to_owned();
    match status.code() {
        Code::OutOfRange => Failure::NoSuchRevision,
        Code::ResourceExhausted if text.contains("database space exceeded") => Failure::Full,
        // This member is behind with its log.
        Code::ResourceExhausted if text.contains("too many requests") => Failure::Unreachable(text),
        Code::InvalidArgument if text.contains("authentication failed") => {
            Failure::LoginFailed(text)
        }
        Code::InvalidArgument if text.contains("user name is empty") && !has_login => {
            Failure::LoginFailed("it wants a login: give --user and --password-file".to_owned())
        }
        // etcd's users have changed since the login, so a new connection will cure these.
        Code::InvalidArgument
            if text.contains("user name is empty") || text.contains("auth store") =>
        {
            Failure::Unreachable(text)
        }
        Code::InvalidArgument
        | Code::NotFound
        | Code::PermissionDenied
        | Code::ResourceExhausted => Failure::Refused(text),
        _ => Failure::Unreachable(root_cause(&error)),
    }
}

/// Returns whether the TLS library has refused a certificate for its version.
pub fn is_version_1(error: &Error) -> bool {
    root_cause(error).contains("UnsupportedCertVersion")
}

/// Returns the innermost cause of an error, which is the one that tells an operator what to fix.
pub fn root_cause(error: &Error) -> String {
    let (summary, cause) = match error {
        Error::GRpcStatus(status) => (status.message().to_owned(), status.source()),
        Error::TransportError(transport) => (error.to_string(), transport.source()),
        _ => (error.to_string(), None),
    };
    let innermost = std::iter::successors(cause, |cause| (*cause).source()).last();
    innermost.map_or(summary, |cause| cause.to_string())
}
