//! What the engine can say about itself and about etcd, for `/v1/status` and `/metrics`.

#[derive(Debug)]
pub struct Health {
    /// The URL of the member that is in use.
    pub member: String,
    pub etcd_version: Option<String>,
    /// etcd's revision when a quorum last answered.
    pub etcd_revision: Option<i64>,
    /// Why etcd's quorum is not answering. The replica then shows what was last known.
    pub etcd_problem: Option<String>,
    pub is_etcd_full: bool,
    /// Why no claim is granted, if etcd is at an earlier revision than this host has seen.
    pub went_back: Option<String>,
    /// Why this host is not publishing its sessions.
    pub obstacle: Option<String>,
    /// What works today, and needs an operator all the same.
    pub warnings: Vec<String>,
    /// How often this host has moved away from a member that failed.
    pub member_failures: u64,
    /// How many claims this host has withdrawn because it could not guarantee them.
    pub lost_claims: u64,
}
