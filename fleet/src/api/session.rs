//! A session as the fleet's replies show it.

use presenced_api::View;
use serde::Serialize;

/// A `FleetSession` adds the fleet's own fields to a monitor's session.
#[derive(Serialize)]
pub struct FleetSession<'a> {
    pub host: &'a str,
    #[serde(flatten)]
    pub session: &'a View,
    /// For a claim held on this host, this is for how much longer no other host can be given it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_for_ms: Option<u128>,
}
