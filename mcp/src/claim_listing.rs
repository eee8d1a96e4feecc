//! Puts the monitor's listing of claims into the reply of `list_claims`.

use std::collections::{HashMap, HashSet};

use presenced_api::{
    PATH_PREFIX,
    reply::{Claim, Session},
};
use presenced_client::Client;
use serde_json::{Value, json};

use crate::{
    claimants::Claimants,
    reply::{LIST_LIMIT, omitted, shortened, true_or_null},
};

/// A listing shows at most this many holders of one claim, and as many waiters.
const CLAIMANT_LIMIT: usize = 8;

/// `granted` has the generation of each claim that this server believes it holds, by its id.
pub async fn describe(
    client: &Client,
    mut claims: Vec<Claim>,
    granted: &HashMap<String, u64>,
    agent: Option<&Session>,
) -> Value {
    // Root sees other users' claims too, but those are never in its way.
    if let Some(agent) = agent {
        claims.retain(|claim| claim.uid == agent.view.uid);
    }
    let is_granted =
        |holder: &Session| granted.get(&*holder.view.id) == Some(&holder.view.generation);
    let is_own = |holder: &Session| {
        is_granted(holder) || agent.is_some_and(|agent| agent.view.pid == holder.view.pid)
    };

    let mut lost = Vec::new();
    for id in granted.keys() {
        if !claims.iter().any(|claim| claim.id == *id && claim.holders.iter().any(is_granted)) {
            let mut description = json!({});
            add_target(&mut description, id);
            lost.push(description);
        }
    }

    // The agent's own come first, so that a long list cannot leave them out.
    claims.sort_by_key(|claim| !claim.holders.iter().any(is_own));
    let count = claims.len();
    claims.truncate(LIST_LIMIT);
    let mut pids = HashSet::new();
    for claim in &mut claims {
        claim.holders.sort_by_key(|holder| !is_own(holder));
        pids.extend(claim.holders.iter().filter_map(|holder| holder.view.pid));
        pids.extend(claim.waiters.iter().map(|waiter| waiter.pid));
    }
    let claimants = Claimants::find(client, pids).await;
    json!({
        "claims": Vec::from_iter(claims.iter().map(|it| describe_claim(it, &claimants, is_own))),
        "omitted": omitted(count, LIST_LIMIT),
        "lost": if lost.is_empty() { None } else { Some(lost) },
    })
}

fn describe_claim(
    claim: &Claim,
    claimants: &Claimants,
    is_own: impl Fn(&Session) -> bool,
) -> Value {
    let mut holders = Vec::new();
    for holder in claim.holders.iter().take(CLAIMANT_LIMIT) {
        let mut description = claimants.holder(holder);
        description["you"] = true_or_null(is_own(holder)).into();
        holders.push(description);
    }
    let waiters = claim.waiters.iter().take(CLAIMANT_LIMIT).map(|waiter| claimants.waiter(waiter));
    let mut reply = json!({});
    add_target(&mut reply, &claim.id);
    reply["slots"] = claim.slots.into();
    reply["holders"] = holders.into();
    reply["omitted_holders"] = omitted(claim.holders.len(), CLAIMANT_LIMIT).into();
    reply["waiters"] = waiters.collect();
    reply["omitted_waiters"] = omitted(claim.waiters.len(), CLAIMANT_LIMIT).into();
    reply
}

/// Names a claim as the tools' parameters do, by `path` or by `name`.
pub fn add_target(reply: &mut Value, id: &str) {
    match id.strip_prefix(PATH_PREFIX) {
        Some(path) if path.starts_with('/') => reply["path"] = shortened(path).into(),
        _ => reply["name"] = id.into(),
    }
}
