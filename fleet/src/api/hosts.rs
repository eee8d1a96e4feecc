//! The route that forgets a lost host, without waiting for `--forget-after`.

use axum::{
    extract::{Path, State},
    http::StatusCode,
    response::IntoResponse,
};
use presenced_fleet_core::Request;
use presenced_server::{Caller, Error, Reply};

use super::refusals::error_for;
use crate::fleet::WithFleet;

pub async fn forget(State(fleet): WithFleet, caller: Caller, Path(host): Path<String>) -> Reply {
    // Forgetting a host drops every user's sessions, so it is for root. The user that this program runs as
    // is allowed too, since it could do the same in etcd.
    if caller.peer.uid != 0 && caller.peer.uid != rustix::process::geteuid().as_raw() {
        return Err(Error::forbidden("only root may forget a host"));
    }
    fleet.ask(Request::Forget { host: host.into() }).await.map_err(error_for)?;
    Ok(StatusCode::NO_CONTENT.into_response())
}
