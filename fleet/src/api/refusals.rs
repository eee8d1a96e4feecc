//! Turns the engine's refusals into the API's errors.

use axum::http::StatusCode;
use presenced_fleet_core::{CLAIM_LIMIT, Claim, Refusal};
use presenced_server::Error;

use super::session::FleetSession;

pub fn unavailable(code: &'static str, message: impl Into<String>) -> Error {
    Error::new(StatusCode::SERVICE_UNAVAILABLE, code, message)
}

pub fn error_for(refusal: Refusal) -> Error {
    match refusal {
        Refusal::NoEtcd(message) => unavailable("etcd-unreachable", message),
        Refusal::NotJoined(message) => unavailable("not-joined", message),
        Refusal::EtcdWentBack(message) => unavailable("etcd-went-back", message),
        Refusal::RevisionLimit(message) => unavailable("revision-limit", message),
        Refusal::Held(claim) => {
            let Claim { host, session, .. } = &*claim;
            Error::held(session, Some(host), &FleetSession { host, session, held_for_ms: None })
        }
        Refusal::OtherHost(host) => {
            let message =
                format!("only {host} can release it, as only that host can tell its holder");
            Error::new(StatusCode::CONFLICT, "other-host", message)
        }
        Refusal::UnknownClaim => Error::unknown_session(),
        Refusal::TooManyClaims => Error::too_many_claims(CLAIM_LIMIT),
        Refusal::Monitor(refusal) => {
            let status = StatusCode::from_u16(refusal.status).unwrap_or(StatusCode::BAD_GATEWAY);
            Error::new(status, refusal.code, refusal.message)
        }
        Refusal::UnknownHost(host) => {
            let message =
                format!("there is no host `{host}`: `presenced --fleet status` lists them");
            Error::new(StatusCode::NOT_FOUND, "unknown-host", message)
        }
        Refusal::HostIsReachable(host) => {
            let message = format!(
                "{host} is not lost: stop its presenced-fleet, and wait for its lease to lapse"
            );
            Error::new(StatusCode::CONFLICT, "host-reachable", message)
        }
    }
}
